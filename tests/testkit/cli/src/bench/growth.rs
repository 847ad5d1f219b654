//! Ten times the database: time is linear, and memory flat apart from what is kept for each page.

use std::fs;
use std::time::Instant;

use testkit::{Kind, Replicator, Tool, wait_until};

use super::Effort;
use super::rig::{Cost, MB, NO_COMPACTION, Rig, durable_write, interleaved, usage};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, medians};

/// What still counts as linear, or as the same.
pub const TOLERANCE: f64 = 1.25;
/// A hash in the page table, and an entry in an LTX file's page index.
const BYTES_FOR_A_PAGE: f64 = 32.0;
const PAGE_BYTES: f64 = 4096.0;

pub fn tenfold(effort: Effort) -> Vec<Line> {
    let sizes = [1, 10].map(|times| times * effort.pick(1, 20, 200) * MB);
    let mut rigs = sizes.map(|size| Rig::new(Tool::Ours, Kind::Folder, size));
    let rounds = effort.pick(1, 3, 5);

    let snapshots = typical(&rigs, rounds, |rig| {
        for folder in [rig.replica.folder(), rig.sandbox.path(".app.db-litestream")] {
            fs::remove_dir_all(folder).ok();
        }
        let cost = rig.upload();
        rig.restore();
        cost
    });
    let replicators = rigs.each_ref().map(|rig| rig.start(NO_COMPACTION));
    let syncs = interleaved(effort.pick(5, 100, 300), |side| rigs[side].sync(&replicators[side]));
    let warm_syncs = medians(&syncs, |cost| cost.seconds);
    let [first, second] = replicators;
    let compactions = [compaction(&rigs[0], first), compaction(&rigs[1], second)];
    let restores = typical(&rigs, rounds, Rig::restore);

    let [small, large] = sizes.map(|size| format!("at {}", Bytes.show(size as f64)));
    let per_page = (sizes[1] - sizes[0]) as f64 / PAGE_BYTES * BYTES_FOR_A_PAGE;
    let mut lines = Vec::new();
    for (what, [first, second]) in [
        ("Snapshot", snapshots),
        ("Start, and compaction of a tenth of the rows", compactions),
        ("Restore", restores),
    ] {
        lines.extend([
            Line::new(format!("{what}, {small}; folder"), Seconds, first.seconds),
            Line::new(format!("… {large}"), Seconds, second.seconds)
                .at_most(first.seconds * 10.0 * TOLERANCE),
            Line::new(format!("… peak memory {small}"), Bytes, first.peak()),
            Line::new(format!("… peak memory {large}"), Bytes, second.peak())
                .at_most(first.peak() + per_page),
        ]);
    }
    lines.extend([
        Line::new(format!("A warm sync, {small}; folder"), Seconds, warm_syncs[0]),
        Line::new(format!("… {large}"), Seconds, warm_syncs[1]).at_most(warm_syncs[0] * TOLERANCE),
    ]);
    lines
}

fn compaction(rig: &Rig, mut replicator: Replicator) -> Cost {
    let share = rig.app.number("SELECT max(id) FROM records") / 100;
    let mut newest = 0;
    for part in 0..10 {
        let rows = format!("id > {} AND id <= {}", part * share, (part + 1) * share);
        rig.app.execute(&format!("UPDATE records SET body = upper(body) WHERE {rows}"));
        newest = replicator.ack();
    }
    replicator.stop().assert_ok();

    let start = Instant::now();
    let replicator = rig.spawn("levels: [{interval: 1ms}]");
    let compacted = format!("-{newest:016x}.ltx");
    wait_until("the compaction", || {
        rig.replica.ltx_keys(1).iter().any(|key| key.ends_with(&compacted))
    });
    Cost {
        seconds: start.elapsed().as_secs_f64(),
        usage: usage(replicator.pid()),
        traffic: Default::default(),
        stdout: String::new(),
    }
}

/// Each size's run with the median time. A virtual machine may hand unused memory back to its host, and is
/// then ten times slower to fill the page cache. A file is written and removed before each run, so
/// that the large size finds its memory as ready as the small one does.
fn typical(rigs: &[Rig; 2], rounds: usize, work: impl Fn(&Rig) -> Cost) -> [Cost; 2] {
    let costs = interleaved(rounds, |side| {
        durable_write(&rigs[side].sandbox, 2 * rigs[side].app.size());
        work(&rigs[side])
    });
    costs.map(|mut costs| {
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        costs.swap_remove(rounds / 2)
    })
}
