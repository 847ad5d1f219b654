//! `replicate -lease`: the gap between two applications, and the cost of waiting.

use std::thread::sleep;
use std::time::Duration;

use testkit::cluster::{Cluster, Failure, STANDING_BY};
use testkit::{Kind, Request, wait_until};

use super::Effort;
use super::rig::{MB, filled};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median, percentile};

/// From the last commit of one application to the first of the next, after line `since` of the journal.
fn gap(cluster: &Cluster, since: usize) -> f64 {
    let mut commits = cluster.journal().split_off(since.saturating_sub(2));
    commits.retain(|it| !it.is_acknowledged);
    let pair =
        commits.windows(2).find(|pair| pair[0].pid != pair[1].pid).expect("two applications");
    pair[1].at - pair[0].at
}

/// So that a failure does not always meet the standby at the same point between two looks.
fn settle(round: u64) {
    sleep(Duration::from_millis(1500 + round * 170));
}

fn lines(measure: String, samples: Vec<f64>, limit: f64) -> [Line; 2] {
    [
        Line::new(measure, Seconds, median(samples.clone())),
        Line::new("… the longest", Seconds, percentile(samples, 100)).at_most(limit),
    ]
}

pub fn hand_over(effort: Effort) -> Vec<Line> {
    let (rounds, mut all) = (effort.pick(1, 5, 10), Vec::new());
    for &bytes in effort.pick(&[MB][..], &[MB, 200 * MB], &[MB, 1000 * MB]) {
        let cluster = Cluster::new(Kind::Minio, "");
        drop(filled(&cluster.db("a"), bytes));
        let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
        let stopped = (0..rounds).map(|round| {
            settle(round);
            gap(&cluster, cluster.fail_over(&mut instances, Failure::Terminate).1)
        });
        let size = Bytes.show(bytes as f64);
        let measure = format!("Hand-over on SIGTERM, last commit to first; {size}, S3 on loopback");
        all.extend(lines(measure, stopped.collect(), 1.0));

        let asked = (0..rounds).map(|round| {
            settle(round);
            let since = cluster.journal().len();
            let holder = cluster.acknowledged(since, |_| true).instance;
            let [old, new] = instances
                .get_disjoint_mut(if holder == "a" { [0, 1] } else { [1, 0] })
                .expect("two");
            let stood_by = old.daemon.log().matches(STANDING_BY).count();
            new.daemon.stop().assert_ok();
            *new = cluster.holder(&new.name, &["-take-over"]);
            wait_until("a standby", || old.daemon.log().matches(STANDING_BY).count() > stood_by);
            gap(&cluster, since)
        });
        all.extend(lines("The same with `-take-over`".into(), asked.collect(), 1.0));
        assert_eq!((cluster.finish(&mut instances), cluster.overlaps()), (0, 0));
    }
    all
}

pub fn after_a_failure(effort: Effort) -> Vec<Line> {
    let (ttl, mut all) = (effort.pick(2, 5, 10), Vec::new());
    let cluster = Cluster::new(Kind::Minio, &format!("lease-ttl: {ttl}s"));
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    for (failure, name) in
        [(Failure::Kill, "SIGKILL"), (Failure::Freeze, "SIGSTOP"), (Failure::Cut, "a cut link")]
    {
        let samples = (0..effort.pick(1, 2, 4)).map(|round| {
            settle(round);
            // The worst moment is just after a renewal.
            let heartbeats = || {
                let lease = cluster.replica.at("_lease");
                lease.get(&lease.keys().into_iter().rfind(|key| key.starts_with("heartbeat-"))?)
            };
            let last = heartbeats();
            wait_until("a renewal", || heartbeats() != last);
            let (struck, since) = cluster.fail_over(&mut instances, failure);
            let journal = cluster.journal();
            let first = journal[since..].iter().find(|it| it.pid != journal[since - 1].pid);
            first.expect("a new application").at - struck
        });
        let measure = format!(
            "From {name} of the holder to the next application's first commit; TTL {ttl} s"
        );
        all.extend(lines(measure, samples.collect(), f64::from(ttl) + 1.5));
    }
    cluster.finish(&mut instances);
    all
}

pub fn idle_requests(effort: Effort) -> Vec<Line> {
    let mut cluster = Cluster::new(Kind::Minio, super::rig::NO_COMPACTION);
    cluster.pace = 0.0;
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    let (warm_up, seconds) = effort.pick((0, 1), (9, 10), (9, 60));
    let traffic = |wait| {
        sleep(Duration::from_secs(wait));
        instances.each_ref().map(|it| it.proxy.as_ref().expect("a bucket").take_traffic())
    };
    traffic(warm_up);
    let mut all = Vec::new();
    for (role, traffic) in ["holder", "standby"].into_iter().zip(traffic(seconds)) {
        let hourly = |count: usize| count as f64 * 3600.0 / seconds as f64;
        let measure = format!("Requests an hour of an idle {role}; TTL 10 s");
        all.push(Line::new(measure, Count, hourly(traffic.requests.len())));
        let dear = traffic.count(|it| !Request::is_download(it));
        all.push(Line::new("… of which listings and writes", Count, hourly(dear)));
    }
    cluster.finish(&mut instances);
    all
}
