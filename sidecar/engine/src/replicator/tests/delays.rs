//! Requests that take long, and a wall clock that jumps.

use std::sync::Mutex;

use base::Code;
use base::clock::Clock;
use replica::Level;
use tokio::time::{Instant, sleep};

use super::*;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// It follows the runtime's paused time.
struct PausedClock {
    began: Instant,
    wall_at_start: Mutex<Timestamp>,
}

impl PausedClock {
    fn new() -> Arc<Self> {
        Arc::new(Self { began: Instant::now(), wall_at_start: Timestamp::now().into() })
    }
}

impl Clock for PausedClock {
    fn now(&self) -> Timestamp {
        *self.wall_at_start.lock().unwrap() + self.uptime()
    }

    fn uptime(&self) -> Duration {
        self.began.elapsed()
    }

    fn random(&self) -> u128 {
        SystemClock.random()
    }
}

/// A site whose first uploads meet these faults.
fn site_with(faults: Vec<Fault>) -> Site {
    let faults = Mutex::new(faults.into_iter());
    Site::new(&faulty(memory(), move |call| {
        (call.operation == Operation::Put).then(|| faults.lock().unwrap().next())?
    }))
}

#[tokio::test(start_paused = true)]
async fn a_late_base_of_another_page_size_is_not_built_on() {
    let site = site_with(vec![Fault::Late(seconds(10)), Fault::Slow(seconds(20))]);
    let killed = site.start();
    killed.sync().await.unwrap_err();
    drop(killed);
    tokio::task::yield_now().await;
    site.app
        .execute_batch("PRAGMA journal_mode = DELETE; PRAGMA page_size = 1024; VACUUM")
        .unwrap();

    assert!(site.start().sync().await.unwrap_err().has_code(Code::ReplicaPageSizeDiffers));
}

#[tokio::test(start_paused = true)]
async fn a_base_or_snapshot_sent_from_memory_holds_back_no_checkpoint() {
    for hung in ["the base", "a later snapshot"] {
        let hangs = AtomicBool::new(hung == "the base");
        let site = Site::new(&faulty(memory(), move |call| {
            let is_image = call.operation == Operation::Put && call.key.starts_with("0009/");
            (is_image && hangs.swap(true, Ordering::SeqCst)).then_some(Fault::Hang)
        }));
        let settings = Settings { monitor_interval: seconds(1), watch: false, ..site.settings() };
        let replicator = site.start_with(settings, PausedClock::new());
        let mut snapshot = std::pin::pin!(replicator.snapshot());
        assert!(tokio::time::timeout(seconds(1), &mut snapshot).await.is_err());

        site.app.execute_batch("PRAGMA wal_autocheckpoint = 0").unwrap();
        site.app.execute("INSERT INTO t VALUES (zeroblob(5 << 20))", []).unwrap();
        sleep(seconds(5)).await;
        assert!(std::fs::metadata(&site.db).unwrap().len() > 5 << 20, "{hung}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_base_that_is_lost_before_its_reply_is_written_again() {
    let site = site_with(vec![Fault::SlowReply(seconds(60))]);
    let replicator = site.start_with(site.settings(), PausedClock::new());
    let lose = async {
        sleep(seconds(1)).await;
        let base = FileId { level: Level::SNAPSHOT, ..FileId::level0(Txid::FIRST) };
        assert!(site.replica.header(base).await.unwrap().is_some());
        site.replica.delete(&[base]).await.unwrap();
    };
    let (synced, ()) = tokio::join!(site.commit(&replicator), lose);
    site.assert_is_at(synced.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_jumps_ahead_frees_no_name_under_another_writers_proof() {
    let (site, clock) = (site_with(Vec::new()), PausedClock::new());
    let settings = Settings { maintenance: Some(Default::default()), ..site.settings() };
    let replicator = site.start_with(settings, clock.clone());
    site.commit(&replicator).await.unwrap();
    let young = FileId::level0(site.commit(&replicator).await.unwrap());
    *clock.wall_at_start.lock().unwrap() += seconds(3600);
    site.commit(&replicator).await.unwrap();

    sleep(seconds(29)).await;
    assert!(site.replica.header(young).await.unwrap().is_some());
    sleep(seconds(120)).await;
    assert!(site.replica.header(young).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn an_old_reply_to_a_compaction_hides_no_loss_from_a_listing() {
    let site = Site::new(&faulty(memory(), |call| match call.operation {
        Operation::PutChunks => Some(Fault::SlowReply(seconds(60))),
        Operation::List => Some(Fault::SlowReply(seconds(4))),
        _ => None,
    }));
    let replicator = site.start_with(site.settings(), PausedClock::new());
    site.commit(&replicator).await.unwrap();
    let merged = site.commit(&replicator).await.unwrap();
    site.app.execute_batch("CREATE TABLE later (x)").unwrap();

    let lose_and_sync = async {
        sleep(seconds(54)).await;
        let files = site.replica.list().await.unwrap();
        let lost: Vec<_> = files.ending_at(merged).map(|file| file.id).collect();
        assert_eq!(lost.len(), 2);
        site.replica.delete(&lost).await.unwrap();
        // The reply comes while this sync's listing is under way.
        site.assert_is_at(site.commit(&replicator).await.unwrap()).await;
    };
    tokio::join!(replicator.maintain_before_exit(Default::default()), lose_and_sync).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_that_only_takes_a_snapshot_and_deletes_old_files_stops_no_writer() {
    let store = memory();
    let first = Site::new(&store);
    let writer = first.start_with(first.settings(), PausedClock::new());
    let old = first.commit(&writer).await.unwrap();
    let newest = first.commit(&writer).await.unwrap();

    let second = Site::new(&store);
    let restored = second.db.with_file_name("restored.db");
    let request = crate::restore::Request::new(&restored);
    crate::restore::create(&second.replica, request, &SystemClock::shared()).await.unwrap();
    let second = Site { db: restored, ..second };
    let idle = second.start();
    assert_eq!(idle.sync().await.unwrap().txid, newest);
    idle.snapshot().await.unwrap();
    second.replica.delete(&[FileId::level0(old)]).await.unwrap();

    // By now a listing goes with the upload.
    sleep(seconds(60)).await;
    first.assert_is_at(first.commit(&writer).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_former_writers_late_upload_at_a_freed_name_does_not_stop_its_successor() {
    let store = memory();
    let former = Site::new(&store);
    let running = former.start();
    former.commit(&running).await.unwrap();
    let successor = former.fork(&store);
    former.app.execute("INSERT INTO t VALUES (randomblob(900))", []).unwrap();
    let late = FileId::level0(former.commit(&running).await.unwrap());
    running.stop().await.unwrap();
    let (key, replica) = (former.replica.key(late), &successor.replica);
    let bytes = store.get(&key, 0..u64::MAX).await.unwrap().unwrap();
    replica.delete(&[late]).await.unwrap();

    let running = successor.start_with(successor.settings(), PausedClock::new());
    assert_eq!(successor.commit(&running).await.unwrap(), late.max);
    successor.commit(&running).await.unwrap();
    let policy = Policy { l0_retention: Duration::ZERO, ..Default::default() };
    running.maintain_before_exit(policy).await.unwrap();
    // Like a deletion whose reply is lost, this makes the listing lack a file that it knows.
    replica.delete(&[FileId::level0(late.max.previous().unwrap())]).await.unwrap();
    let _ = store.put(&key, bytes, store::Put::OVERWRITE).await.unwrap();
    sleep(seconds(60)).await;
    successor.assert_is_at(successor.commit(&running).await.unwrap()).await;
}
