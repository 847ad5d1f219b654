//! A busy application, and the sidecar beside it.

use std::iter::successors;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode};
use testkit::{Attempt, Kind, Tool, Writer, sqlite};

use super::Effort;
use super::rig::{MB, Rig, TOOLS, begin_load, interleaved, usage};
use super::table::Unit::{Bytes, Seconds, Share};
use super::table::{Line, percentile};

const PACE: Duration = Duration::from_millis(1);

pub fn memory_under_load(effort: Effort) -> Vec<Line> {
    let mut rigs = Rig::both(Kind::Minio, effort.pick(1, 20, 20) * MB);
    let replicators = rigs.each_ref().map(|rig| rig.start(""));
    let (span, start) = (begin_load(effort), Instant::now());
    for commit in 1..=50 * span.as_secs() as u32 {
        for (rig, replicator) in rigs.iter_mut().zip(&replicators) {
            rig.app.commit();
            if commit % 10 == 0 {
                replicator.ack();
            }
        }
        sleep((Duration::from_millis(20) * commit).saturating_sub(start.elapsed()));
    }
    let usages = replicators.each_ref().map(|replicator| usage(replicator.pid()));
    rigs.iter().zip(replicators).for_each(|(rig, replicator)| rig.finish(replicator));
    let measure = "Peak memory, one S3 database at 50 commits and 5 forced syncs a second";
    vec![
        Line::pair(measure, Bytes, usages.map(|usage| usage.peak_bytes as f64)).ratio_at_most(0.5),
        Line::pair("… CPU", Seconds, usages.map(|usage| usage.cpu.as_secs_f64())),
    ]
}

pub fn commit_latency_and_lock_errors(effort: Effort) -> Vec<Line> {
    let (rounds, span) = effort.pick((1, 1), (1, 3), (6, 4));
    let span = Duration::from_secs(span);
    let beside_each = |busy_timeout| {
        let runs = interleaved(rounds, |side| {
            let rig = Rig::new(TOOLS[side], Kind::Folder, MB);
            let replicator = rig.start("");
            let attempts = write_for(span, &rig, busy_timeout);
            rig.finish(replicator);
            attempts
        });
        runs.map(|runs| runs.concat())
    };
    let (patient, hasty) = (beside_each(Duration::from_secs(5)), beside_each(Duration::ZERO));
    let alone = write_for(span, &Rig::new(Tool::Ours, Kind::Folder, MB), Duration::ZERO);

    let took = |attempts: &Vec<Attempt>, percent| {
        percentile(attempts.iter().map(|it| it.took.as_secs_f64()), percent)
    };
    let latency = |measure, percent| {
        Line::pair(measure, Seconds, patient.each_ref().map(|side| took(side, percent)))
            .floor(took(&alone, percent))
    };
    let errors = |attempts: &Vec<Attempt>| {
        attempts.iter().filter(|it| !it.committed).count() as f64 / attempts.len() as f64
    };
    vec![
        latency("The application's commit p99, 1,000 one-row commits a second", 99)
            .ratio_at_most(1.0),
        Line::pair(
            "… p99, counting the commits that fell due during a stall",
            Seconds,
            patient.each_ref().map(|side| percentile(with_held_back(side), 99)),
        )
        .floor(percentile(with_held_back(&alone), 99))
        .ratio_at_most(1.0),
        latency("… median", 50),
        latency("… slowest", 100),
        Line::pair(
            "… lock errors with a busy timeout of 5 s",
            Share,
            patient.each_ref().map(errors),
        )
        .ratio_at_most(1.0),
        Line::pair("… lock errors with none", Share, hasty.each_ref().map(errors))
            .ratio_at_most(1.0),
    ]
}

/// The writer skips the commits that fall due while it is stalled. Each would have waited for the
/// rest of that stall.
fn with_held_back(attempts: &[Attempt]) -> impl Iterator<Item = f64> {
    let waits = |attempt: &Attempt| successors(Some(attempt.took), |wait| wait.checked_sub(PACE));
    attempts.iter().flat_map(waits).map(|wait| wait.as_secs_f64())
}

fn write_for(span: Duration, rig: &Rig, busy_timeout: Duration) -> Vec<Attempt> {
    let connection = Connection::open(&rig.app.path).expect("the database opens");
    connection
        .execute_batch("PRAGMA wal_autocheckpoint = 0; PRAGMA synchronous = NORMAL")
        .expect("the pragmas");
    connection.busy_timeout(busy_timeout).expect("a busy timeout");
    let mut random = fastrand::Rng::with_seed(2);
    let mut writer = Writer::start(PACE, move || {
        let row = (random.u64(..).to_string(), sqlite::row(&mut random));
        let insert = connection.prepare_cached("INSERT INTO records(key, body) VALUES (?, ?)");
        match insert.and_then(|mut insert| insert.execute(row)) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => false,
            other => other.expect("a commit") == 1,
        }
    });
    sleep(span);
    writer.stop()
}
