//! Whole databases going up and coming down.

use rusqlite::Connection;
use testkit::{Kind, Signal, sqlite};

use super::Effort;
use super::rig::{Cost, FAR, MB, NO_COMPACTION, Rig, TOOLS, durable_write, interleaved};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median, medians};

fn restores_from_afar(measure: String, rigs: &[Rig; 2], rounds: usize, ratio: f64) -> Vec<Line> {
    rigs.iter().for_each(|rig| rig.proxy().set_latency(FAR));
    let costs = interleaved(rounds, |side| rigs[side].restore());
    // Connecting, one listing, and one round of reads.
    let floor = 4.0 * FAR.as_secs_f64();
    vec![
        Line::pair(measure, Seconds, medians(&costs, |cost| cost.seconds))
            .floor(floor)
            .ratio_at_most(ratio),
        Line::pair("… requests", Count, medians(&costs, Cost::requests)),
        Line::pair("… bytes", Bytes, medians(&costs, Cost::bytes)),
    ]
}

pub fn small_restore(effort: Effort) -> Vec<Line> {
    let rigs = Rig::both(Kind::Minio, MB);
    rigs.iter().for_each(|rig| drop(rig.upload()));
    restores_from_afar("Restore of 1 MB; S3 at 50 ms".into(), &rigs, effort.pick(1, 3, 5), 0.25)
}

pub fn with_uncompacted_files(kind: Kind, files: usize) -> [Rig; 2] {
    let mut rigs = Rig::both(kind, MB);
    for rig in &mut rigs {
        let replicator = rig.start(NO_COMPACTION);
        (0..files).for_each(|_| drop(rig.sync(&replicator)));
        // Either may still compact once, at its start. Only what was uploaded first is kept.
        drop(replicator);
        let base = |key: &String| key.ends_with("-0000000000000001.ltx");
        let compacted = [rig.replica.ltx_keys(1), rig.replica.ltx_keys(9)].concat();
        compacted.iter().filter(|key| !base(key)).for_each(|key| rig.replica.delete(key));
    }
    rigs
}

pub fn restore_of_many_files(effort: Effort) -> Vec<Line> {
    let files = effort.pick(3, 100, 100);
    let rigs = with_uncompacted_files(Kind::Minio, files);
    restores_from_afar(
        format!("Restore of {files} uncompacted files; S3 at 50 ms"),
        &rigs,
        effort.pick(1, 1, 3),
        0.1,
    )
}

pub fn large_upload_and_restore(effort: Effort) -> Vec<Line> {
    let size = effort.pick(2, 157, 157) * MB;
    let mut floors = Vec::new();
    let costs = interleaved(effort.pick(1, 2, 5), |side| {
        let rig = Rig::new(TOOLS[side], Kind::Folder, size);
        let costs = [rig.upload(), rig.restore()];
        if side == 0 {
            floors.push(
                [rig.replica.sizes().values().sum(), size]
                    .map(|bytes| durable_write(&rig.sandbox, bytes)),
            );
        }
        costs
    });
    let lines = |index: usize, what: &str, ratio| {
        let figure = |of: fn(&Cost) -> f64| medians(&costs, |costs| of(&costs[index]));
        [
            Line::pair(
                format!("{what} of {}; folder", Bytes.show(size as f64)),
                Seconds,
                figure(|cost| cost.seconds),
            )
            .floor(median(floors.iter().map(|floors| floors[index])))
            .ratio_at_most(ratio),
            Line::pair("… CPU", Seconds, figure(Cost::cpu)),
            Line::pair("… peak memory", Bytes, figure(Cost::peak)),
        ]
    };
    lines(0, "First upload", 0.33).into_iter().chain(lines(1, "Restore", 0.4)).collect()
}

pub fn restart(effort: Effort) -> Vec<Line> {
    let size = effort.pick(2, 20, 20) * MB;
    let line = |ending| {
        let bytes = Rig::both(Kind::Minio, size).map(|rig| uploaded_on_restart(rig, ending));
        let size = Bytes.show(size as f64);
        let measure = format!(
            "Bytes uploaded on restart after {ending}: {size}, one commit meanwhile, WAL gone"
        );
        Line::pair(measure, Bytes, bytes).ratio_at_most(0.01)
    };
    [Signal::SIGTERM, Signal::SIGKILL].map(line).into()
}

fn uploaded_on_restart(mut rig: Rig, ending: Signal) -> f64 {
    let mut replicator = rig.start(NO_COMPACTION);
    (0..5).for_each(|_| drop(rig.sync(&replicator)));
    // Litestream's first snapshot belongs to its first life.
    testkit::wait_until("the first snapshot", || !rig.replica.ltx_keys(9).is_empty());
    replicator.signal(ending);
    replicator.wait();
    rig.app.commit();

    // Closing the last connection checkpoints the WAL and removes it.
    rig.app.connection = Connection::open_in_memory().expect("a stand-in");
    assert!(!sqlite::companion(&rig.app.path, "-wal").exists());

    rig.proxy().take_traffic();
    let replicator = rig.start(NO_COMPACTION);
    let bytes = rig.proxy().traffic().bytes_up;
    rig.finish(replicator);
    bytes as f64
}
