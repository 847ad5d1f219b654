//! Restoring a replica that Litestream 0.3 wrote.

use testkit::litestream03::{self, Writer};
use testkit::{Backend, Kind, Sandbox};

use super::Effort;
use super::rig::{Cost, FAR, MB, TOOLS, check, filled, interleaved};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, medians};

pub fn restore(effort: Effort) -> Vec<Line> {
    let (size, commits) = (effort.pick(2, 50, 50) * MB, effort.pick(10, 100, 100));
    let sandbox = Sandbox::new();
    let (mut app, folder) = (filled(&sandbox.path("app.db"), size), sandbox.backend(Kind::Folder));
    let config = litestream03::config(&app.path, &litestream03::replica(&folder, ""));
    // Its default, where the tests want many indexes.
    let config =
        config.replace(&format!("count: {}", litestream03::FRAMES_OF_AN_INDEX), "count: 1000");
    let config = sandbox.write_file("old.yml", config);
    let writer = Writer::start(&sandbox, &config, &app);
    for _ in 0..commits {
        let before = folder.keys().len();
        app.commit();
        writer.wait_until("a segment", || folder.keys().len() > before);
    }
    writer.wait_for(&app, &[]);
    writer.stop();

    let bucket = sandbox.backend(Kind::Minio);
    folder.keys().iter().for_each(|key| bucket.put(key, folder.get(key).expect("it is listed")));
    let (proxy, bucket) = bucket.proxied();
    proxy.set_latency(FAR);
    let indexes = litestream03::segments(&folder);
    let what = format!(
        "Restore of a 0.3 replica: {}, and {} segments in {} indexes",
        Bytes.show(size as f64),
        indexes.values().flatten().count(),
        indexes.len()
    );
    let lines = |place: &str, replica: &Backend, rounds| {
        let costs = interleaved(rounds, |side| {
            let restore = ["restore", "-o", "restored.db", &replica.url()];
            let cost = Cost::of(sandbox.tool(TOOLS[side], restore));
            check(TOOLS[side], &app.path, &sandbox.path("restored.db"));
            cost
        });
        [
            Line::pair(format!("{what}; {place}"), Seconds, medians(&costs, |it| it.seconds))
                .ratio_at_most(0.5),
            Line::pair("… CPU", Seconds, medians(&costs, Cost::cpu)),
            Line::pair("… peak memory", Bytes, medians(&costs, Cost::peak)),
        ]
    };
    let far = lines("S3 at 50 ms", &bucket, effort.pick(1, 1, 3));
    far.into_iter().chain(lines("folder", &folder, effort.pick(1, 3, 5))).collect()
}
