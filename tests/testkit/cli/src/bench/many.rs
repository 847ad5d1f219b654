//! One process for hundreds of databases.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{App, Control, Kind, Sandbox, Tool, Usage, sqlite, wait_until};

use super::Effort;
use super::rig::{TOOLS, begin_load, check, filled, interleaved, usage};
use super::table::Unit::{Bytes, Count, Share};
use super::table::{Line, medians};

const COMMITS_A_SECOND: u32 = 100;

struct Phase {
    share_of_a_core: f64,
    usage: Usage,
}

pub fn databases(effort: Effort) -> Vec<Line> {
    let mut lines = Vec::new();
    for &(count, rounds) in effort.pick(&[(5, 1)][..], &[(200, 1)], &[(200, 3), (1000, 1)]) {
        let runs = interleaved(rounds, |side| idle_then_busy(TOOLS[side], count, effort));
        for (index, state) in
            ["idle".into(), format!("{COMMITS_A_SECOND} commits a second")].iter().enumerate()
        {
            let figure = |of: fn(&Phase) -> f64| medians(&runs, |phases| of(&phases[index]));
            lines.extend([
                Line::pair(
                    format!("{count} databases, {state}: CPU"),
                    Share,
                    figure(|it| it.share_of_a_core),
                )
                .ratio_at_most(0.33),
                Line::pair("… peak memory", Bytes, figure(|it| it.usage.peak_bytes as f64))
                    .ratio_at_most(0.33),
                Line::pair("… descriptors", Count, figure(|it| it.usage.descriptors as f64)),
            ]);
        }
    }
    lines
}

fn idle_then_busy(tool: Tool, count: usize, effort: Effort) -> [Phase; 2] {
    let sandbox = Sandbox::new();
    let replicas = sandbox.backend(Kind::Folder);
    let image = sqlite::image(filled(&sandbox.path("template.db"), 100_000).path);
    let dbs: Vec<_> =
        (0..count).map(|number| sandbox.write_file(format!("dbs/{number}.db"), &image)).collect();
    let control = Control::new(sandbox.path("control.sock"));
    let config = serde_json::json!({
        "socket": { "enabled": true, "path": control.path },
        "dbs": [{ "dir": sandbox.path("dbs"), "pattern": "*.db", "replica": { "url": replicas.url() } }],
    });
    let config = sandbox.write_file("config.yml", config.to_string());
    let mut daemon = sandbox.tool(tool, ["replicate", "-config"]).arg(config).spawn();
    let acknowledge_all = || {
        dbs.iter()
            .for_each(|db| wait_until("an acknowledgement", || control.try_ack(db, 60).is_ok()));
    };
    acknowledge_all();
    let rest = Duration::from_secs(effort.pick(1, 5, 10));
    sleep(rest / 3);

    let phase = |work: &dyn Fn()| {
        let (before, start) = (usage(daemon.pid()), Instant::now());
        work();
        let usage = usage(daemon.pid());
        Phase { share_of_a_core: (usage.cpu - before.cpu).div_duration_f64(start.elapsed()), usage }
    };
    let idle = phase(&|| sleep(rest));
    let span = begin_load(effort);
    let busy = phase(&|| {
        let start = Instant::now();
        for (db, commit) in dbs.iter().cycle().zip(1..=COMMITS_A_SECOND * span.as_secs() as u32) {
            App::open_with(db, "PRAGMA wal_autocheckpoint = 0").commit();
            sleep(
                (Duration::from_secs(1) * commit / COMMITS_A_SECOND)
                    .saturating_sub(start.elapsed()),
            );
        }
    });

    acknowledge_all();
    daemon.kill();
    for (number, db) in dbs.iter().enumerate() {
        check(tool, db, &sandbox.restore(tool, &replicas.at(&format!("{number}.db")), &[]));
    }
    [idle, busy]
}
