//! A replicator whose neighbours have spent the process's memory.

use std::sync::Mutex;

use store::{Limits, STREAMS_MAX};
use tokio::time::timeout;

use super::*;

/// A site, and the operations that it has made.
fn recorded() -> (Site, Arc<Mutex<Vec<Operation>>>) {
    let operations = Arc::<Mutex<Vec<_>>>::default();
    let noted = operations.clone();
    let store = faulty(memory(), move |call| {
        noted.lock().unwrap().push(call.operation);
        None
    });
    (Site::new(&store), operations)
}

#[tokio::test(start_paused = true)]
async fn an_image_with_no_room_streams_and_does_not_wait() {
    for is_spent in [false, true] {
        let (site, operations) = recorded();
        let settings = site.settings();
        let _spent: Vec<_> =
            std::iter::from_fn(|| settings.budget.image(4096).filter(|_| is_spent)).collect();
        let txid = site.commit(&site.start_with(settings, SystemClock::shared())).await.unwrap();
        assert_eq!(operations.lock().unwrap().contains(&Operation::PutChunks), is_spent);
        site.assert_is_at(txid).await;
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_a_whole_database_in_level_0() {
    let (site, operations) = recorded();
    site.start().stop().await.unwrap();
    let settings = site.settings();
    std::fs::remove_dir_all(settings.state_dir.path()).unwrap();
    site.app.execute_batch("CREATE TABLE later (x)").unwrap();
    let _spent: Vec<_> = std::iter::from_fn(|| settings.budget.image(4096)).collect();

    operations.lock().unwrap().clear();
    // Under a lineage the replica is not read, so nothing is known of its pages.
    let lineage = Arc::new(Standing::Current { head: None });
    let replicator =
        Replicator::start(settings, site.replica.clone(), SystemClock::shared(), Some(lineage));
    let txid = replicator.sync().await.unwrap().txid;
    assert!(!operations.lock().unwrap().contains(&Operation::Put));
    site.assert_is_at(txid).await;
}

#[tokio::test(start_paused = true)]
async fn chores_that_never_end_leave_a_stream_for_a_large_commit() {
    let (limits, budget) = (Limits::default(), Budget::default());
    let stuck = Arc::new(AtomicBool::new(true));
    let mut neighbours = Vec::new();
    for _ in 0..STREAMS_MAX + 1 {
        let stuck = stuck.clone();
        let site = Site::new(&limits.apply(faulty(memory(), move |call| {
            let hangs = call.operation == Operation::PutChunks && stuck.load(Ordering::SeqCst);
            hangs.then_some(Fault::Hang)
        })));
        let settings = Settings { budget: budget.clone(), ..site.settings() };
        let replicator = site.start_with(settings, SystemClock::shared());
        site.commit(&replicator).await.unwrap();
        site.commit(&replicator).await.unwrap();
        neighbours.push((site, replicator));
    }
    let merges = neighbours[1..].iter().map(|(_, it)| it.maintain_before_exit(Default::default()));
    assert!(timeout(Duration::from_secs(60), futures::future::join_all(merges)).await.is_err());

    stuck.store(false, Ordering::SeqCst);
    let (site, replicator) = &neighbours[0];
    site.app.execute("INSERT INTO t VALUES (zeroblob(5 << 20))", []).unwrap();
    let synced = timeout(Duration::from_secs(1), replicator.sync()).await.unwrap();
    site.assert_is_at(synced.unwrap().txid).await;
}

#[tokio::test(start_paused = true)]
async fn a_merge_with_no_room_waits_a_while_and_holds_up_no_sync() {
    let (site, operations) = recorded();
    let settings = site.settings();
    let _spent = futures::future::join_all([0; 4].map(|_| settings.budget.merge(u64::MAX))).await;
    let replicator = site.start_with(settings, SystemClock::shared());
    site.commit(&replicator).await.unwrap();
    site.commit(&replicator).await.unwrap();

    operations.lock().unwrap().clear();
    let mut merging = std::pin::pin!(replicator.maintain_before_exit(Default::default()));
    assert!(timeout(Duration::from_secs(1), &mut merging).await.is_err());
    let txid = site.commit(&replicator).await.unwrap();
    assert_eq!(*operations.lock().unwrap(), [Operation::Put]);

    timeout(Duration::from_secs(5), merging).await.unwrap().unwrap();
    assert!(operations.lock().unwrap().contains(&Operation::PutChunks));
    site.assert_is_at(txid).await;
}
