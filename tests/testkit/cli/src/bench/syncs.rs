//! How soon a commit is in the replica.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{Kind, Replicator, Request};

use super::Effort;
use super::rig::{
    Cost, MB, NO_COMPACTION, Rig, TOOLS, durable_write, interleaved, spin_until, timed,
};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median, medians, percentile};

pub const NEAR: Duration = Duration::from_millis(20);

pub fn warm_syncs(rigs: &mut [Rig; 2], rounds: usize) -> [Vec<Cost>; 2] {
    let replicators = rigs.each_ref().map(|rig| rig.start(""));
    let costs = interleaved(rounds, |side| rigs[side].sync(&replicators[side]));
    rigs.iter().zip(replicators).for_each(|(rig, replicator)| rig.finish(replicator));
    costs
}

fn p99(costs: &[Vec<Cost>; 2]) -> [f64; 2] {
    costs.each_ref().map(|costs| percentile(costs.iter().map(|cost| cost.seconds), 99))
}

fn uploads(cost: &Cost) -> f64 {
    cost.traffic.count(Request::is_upload) as f64
}

pub fn on_a_folder(effort: Effort) -> Vec<Line> {
    let mut rigs = Rig::both(Kind::Folder, MB);
    let costs = warm_syncs(&mut rigs, effort.pick(5, 200, 1000));
    let file = median(rigs[0].replica.sizes().into_values().map(|bytes| bytes as f64));
    let floor = median((0..50).map(|_| durable_write(&rigs[0].sandbox, file as u64)));
    vec![
        Line::pair(
            "Commit, then `/sync` with `wait`; folder",
            Seconds,
            medians(&costs, |cost| cost.seconds),
        )
        .floor(floor)
        .ratio_at_most(0.5),
        Line::pair("… p99", Seconds, p99(&costs)),
        Line::pair("… CPU", Seconds, medians(&costs, Cost::cpu)),
    ]
}

pub fn on_s3(effort: Effort) -> Vec<Line> {
    let mut rigs = Rig::both(Kind::Minio, MB);
    rigs.iter().for_each(|rig| rig.proxy().set_latency(NEAR));
    let costs = warm_syncs(&mut rigs, effort.pick(5, 50, 200));
    let [bytes, _] = medians(&costs, Cost::bytes);
    let content = vec![1; bytes as usize];
    let put = median(
        (0..20).map(|number| timed(|| rigs[0].replica.put(&format!("floor/{number}"), &content))),
    );
    vec![
        Line::pair(
            "Commit, then `/sync` with `wait`; S3 at 20 ms",
            Seconds,
            medians(&costs, |cost| cost.seconds),
        )
        .floor(NEAR.as_secs_f64() + put)
        .ratio_at_most(1.0),
        Line::pair("… p99", Seconds, p99(&costs)),
        Line::pair("… requests", Count, medians(&costs, Cost::requests)).at_most(1.0),
        Line::pair("… bytes", Bytes, medians(&costs, Cost::bytes)),
        Line::pair("… CPU", Seconds, medians(&costs, Cost::cpu)),
    ]
}

/// Each quiet spell gives one sample, so several sidecars sit through it together.
pub fn idle_then_one(effort: Effort) -> Vec<Line> {
    // The first compaction after a write is work that the write caused, and falls within `settle`.
    let (settle, quiet) = effort.pick((1, 2), (32, 35), (32, 120));
    let start = |side| {
        let rig = Rig::new(TOOLS[side], Kind::Minio, MB);
        rig.proxy().set_latency(NEAR);
        (rig.start(""), rig)
    };
    let mut sidecars: [Vec<(Replicator, Rig)>; 2] = interleaved(effort.pick(1, 3, 5), start);
    sleep(Duration::from_secs(settle));
    sidecars.iter().flatten().for_each(|(_, rig)| drop(rig.proxy().take_traffic()));
    sleep(Duration::from_secs(quiet));
    let requests = medians(&sidecars, |(_, rig)| {
        rig.proxy().traffic().requests.len() as f64 * 60.0 / quiet as f64
    });
    let costs = sidecars
        .each_mut()
        .map(|side| side.iter_mut().map(|(sidecar, rig)| rig.sync(sidecar)).collect());
    sidecars.into_iter().flatten().for_each(|(sidecar, rig)| rig.finish(sidecar));

    let seconds = medians(&costs, |cost| cost.seconds);
    let measure = format!(
        "Commit, then `/sync` with `wait`, after {} s of quiet; S3 at 20 ms",
        settle + quiet
    );
    vec![
        Line::pair("Bucket requests a minute while idle", Count, requests).at_most(0.0),
        Line::pair(measure, Seconds, seconds).ratio_at_most(1.0),
        Line::pair("… PUTs", Count, medians(&costs, uploads)).at_most(1.0),
        Line::pair(
            "… whole round trips",
            Count,
            seconds.map(|time| (time / NEAR.as_secs_f64()).floor()),
        )
        .at_most(1.0),
    ]
}

pub fn unforced(effort: Effort) -> Vec<Line> {
    let mut rigs = Rig::both(Kind::Folder, MB);
    let replicators = rigs.each_ref().map(|rig| rig.start(NO_COMPACTION));
    let files = |rig: &Rig| {
        let level0 = fs::read_dir(rig.replica.folder().join("ltx/0")).expect("level 0").flatten();
        level0
            .filter(|file| file.path().extension().is_some_and(|extension| extension == "ltx"))
            .count()
    };

    // Sparse: more than `sync-interval` apart, and out of step with any timer.
    let mut random = fastrand::Rng::with_seed(1);
    let mut shipped = [Instant::now(); 2];
    let delays = interleaved(effort.pick(1, 5, 15), |side| {
        sleep(Duration::from_secs(1).saturating_sub(shipped[side].elapsed()));
        sleep(Duration::from_millis(random.u64(50..1050)));
        let before = files(&rigs[side]);
        rigs[side].app.commit();
        let delay = timed(|| spin_until(|| files(&rigs[side]) > before));
        shipped[side] = Instant::now();
        delay
    });

    let (before, start) = (rigs.each_ref().map(files), Instant::now());
    while start.elapsed() < Duration::from_secs(effort.pick(1, 3, 5)) {
        rigs.iter_mut().for_each(|rig| rig.app.commit());
        sleep(Duration::from_millis(20));
    }
    let puts = [0, 1].map(|side| (files(&rigs[side]) - before[side]) as f64);
    let seconds = start.elapsed().as_secs();
    rigs.iter().zip(replicators).for_each(|(rig, replicator)| rig.finish(replicator));
    vec![
        Line::pair(
            "Commit to replica with no forced sync, sparse writes",
            Seconds,
            medians(&delays, |delay| *delay),
        )
        .ratio_at_most(0.1),
        Line::pair(format!("… uploads in {seconds} s of steady writes"), Count, puts)
            .at_most(seconds as f64 + 1.0),
    ]
}
