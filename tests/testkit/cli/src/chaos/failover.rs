//! Three instances of `replicate -lease`, whose holder fails again and again, with compaction and
//! retention due all the time.

use std::time::Instant;

use testkit::cluster::{Cluster, Failure};
use testkit::{Kind, Tool};

use super::pause_up_to;

const SETTINGS: &str = "lease-ttl: 2s
levels: [{interval: 1s}, {interval: 5s}]
l0-retention: 4s
l0-retention-check-interval: 500ms
snapshot: {interval: 20s, retention: 40s}";

pub fn run(failovers: usize, mut random: fastrand::Rng) {
    let (cluster, start) = (Cluster::new(Kind::Minio, SETTINGS), Instant::now());
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b"), cluster.standby("c")];
    let mut failures: Vec<_> = Failure::ALL.into_iter().cycle().take(failovers).collect();
    random.shuffle(&mut failures);
    for (failure, done) in failures.into_iter().zip(1..) {
        pause_up_to(700, &mut random);
        cluster.fail_over(&mut instances, failure);
        cluster.check_restore(Tool::Ours);
        instances.iter().flat_map(|it| &it.proxy).for_each(|proxy| drop(proxy.take_traffic()));
        if done % 20 == 0 {
            println!("{done} failovers");
        }
    }
    let (kept, overlaps) = (cluster.finish(&mut instances), cluster.overlaps());
    let acknowledged = cluster.journal().iter().filter(|it| it.is_acknowledged).count();
    println!(
        "{failovers} failovers, {acknowledged} acknowledgements, {kept} unacknowledged commits only \
         on their own disk, {overlaps} overlaps of two applications, in {} s",
        start.elapsed().as_secs()
    );
    assert_eq!(overlaps, 0, "two applications ran at once");
}
