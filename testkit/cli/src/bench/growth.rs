//! Ten times the database: time is linear, and memory flat apart from what is kept for each page.

use std::time::Instant;

use testkit::{Kind, Tool, wait_until};

use super::Effort;
use super::rig::{Cost, MB, NO_COMPACTION, Rig, usage};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, median};

/// What still counts as linear, or as the same.
pub const TOLERANCE: f64 = 1.25;
/// A hash in the page table, and an entry in an LTX file's page index.
const BYTES_FOR_A_PAGE: f64 = 32.0;
const PAGE_BYTES: f64 = 4096.0;

struct Run {
    size: f64,
    /// Snapshot, compaction, restore.
    costs: [Cost; 3],
    warm_sync: f64,
}

pub fn tenfold(effort: Effort) -> Vec<Line> {
    let size = effort.pick(1, 20, 200) * MB;
    let [small, large] = [size, 10 * size].map(|size| run(size, effort.pick(5, 100, 300)));
    let at = |run: &Run| format!("at {}", Bytes.show(run.size));
    let per_page = (large.size - small.size) / PAGE_BYTES * BYTES_FOR_A_PAGE;
    let mut lines = Vec::new();
    for (index, what) in
        ["Snapshot", "Start, and compaction of a tenth of the rows", "Restore"].iter().enumerate()
    {
        let (first, second) = (&small.costs[index], &large.costs[index]);
        lines.extend([
            Line::new(format!("{what}, {}; folder", at(&small)), Seconds, first.seconds),
            Line::new(format!("… {}", at(&large)), Seconds, second.seconds)
                .at_most(first.seconds * 10.0 * TOLERANCE),
            Line::new(format!("… peak memory {}", at(&small)), Bytes, first.peak()),
            Line::new(format!("… peak memory {}", at(&large)), Bytes, second.peak())
                .at_most(first.peak() + per_page),
        ]);
    }
    lines.extend([
        Line::new(format!("A warm sync, {}; folder", at(&small)), Seconds, small.warm_sync),
        Line::new(format!("… {}", at(&large)), Seconds, large.warm_sync)
            .at_most(small.warm_sync * TOLERANCE),
    ]);
    lines
}

fn run(size: u64, syncs: usize) -> Run {
    let mut rig = Rig::new(Tool::Ours, Kind::Folder, size);
    let snapshot = rig.upload();

    let mut replicator = rig.start(NO_COMPACTION);
    let warm_sync = median((0..syncs).map(|_| rig.sync(&replicator).seconds));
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
    let compaction = Cost {
        seconds: start.elapsed().as_secs_f64(),
        usage: usage(replicator.pid()),
        traffic: Default::default(),
    };
    drop(replicator);

    Run { size: size as f64, costs: [snapshot, compaction, rig.restore()], warm_sync }
}
