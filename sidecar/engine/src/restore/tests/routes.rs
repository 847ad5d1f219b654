use std::sync::atomic::{AtomicUsize, Ordering};

use base::Code;
use ltx::{self, Header};
use replica::{FileId, Level};
use store::Put;

use super::*;

impl World {
    /// Stores a file again, with a right checksum over wrong content.
    async fn forge(&self, id: FileId, change: impl FnOnce(&mut Header, &mut [u8])) {
        let (store, key) = (&self.history.replica.store, self.history.replica.key(id));
        let file = store.get(&key, 0..1 << 30).await.unwrap().unwrap();
        let (mut header, pages, mut content) = ltx::decode(file).unwrap();
        change(&mut header, &mut content);
        let file = ltx::encode(&header, &pages, &content).unwrap();
        let _ = store.put(&key, file, Put::OVERWRITE).await.unwrap();
    }

    async fn verdict(&self, every_file: bool) -> Verdict {
        let check = Check { every_file, ..Check::new(self.dir.path()) };
        verify(&self.history.replica, check, &self.clock).await
    }
}

#[tokio::test]
async fn a_sound_file_with_wrong_pages_is_caught_by_the_digest() {
    let mut world = World::new(100).await;
    world.steps(3).await;
    let merged = world.history.compact(1, 2, 3).await;
    world.forge(merged.id, |_, content| content[2000] ^= 1).await;
    world.restore().await;
    world.assert_current();
    assert!(matches!(world.verdict(false).await, Verdict::Broken(_)));

    std::fs::remove_file(world.copy()).unwrap();
    world.forge(world.files[3].id, |_, content| content[2000] ^= 1).await;
    let error = world.prepare(Target::Latest).await.err().unwrap();
    assert!(error.message.contains("digest mismatch"), "{error}");
    assert_eq!((world.copy().exists(), world.leftovers()), (false, 0));
}

#[tokio::test]
async fn a_header_cannot_ask_for_more_memory_than_its_files_could_fill() {
    let mut world = World::new(10).await;
    world.steps(1).await;
    world.forge(world.files[1].id, |header, _| header.commit.0 = u32::MAX).await;
    let error = world.prepare(Target::Latest).await.err().unwrap();
    assert!(error.message.contains("cannot hold a database of 4294967295 pages"), "{error}");
}

#[tokio::test]
async fn verify_tells_broken_from_flawed_from_unchecked() {
    let mut world = World::new(100).await;
    world.steps(3).await;
    let snapshot = world.history.compact(9, 1, 3).await;
    assert!(matches!(world.verdict(true).await, Verdict::Sound(Report { files: 5, .. })));

    world.history.damage(world.files[1]).await;
    assert!(matches!(world.verdict(false).await, Verdict::Sound(Report { files: 2, .. })));
    assert!(matches!(world.verdict(true).await, Verdict::Flawed(..)));
    world.history.damage(snapshot).await;
    assert!(matches!(world.verdict(false).await, Verdict::Broken(_)));

    let lose_reads =
        |call: &store::Call| (call.operation == Operation::Get).then(Fault::lost_request);
    world.history.replica.store = faulty(world.history.replica.store.clone(), lose_reads);
    assert!(matches!(world.verdict(false).await, Verdict::Unchecked(_)));
    assert_eq!(world.leftovers(), 0);
}

#[tokio::test]
async fn a_time_is_found_in_a_few_reads_of_the_headers() {
    let mut world = World::new(1).await;
    for value in 0..299 {
        world.commit(&format!("UPDATE t SET v = {value}")).await;
    }
    let reads = Arc::new(AtomicUsize::new(0));
    let count = reads.clone();
    let replica = faulty(world.history.replica.store.clone(), move |call| {
        count.fetch_add((call.operation == Operation::Get).into(), Ordering::Relaxed);
        None
    });
    let replica = Replica::new(replica, "db/");
    for second in (2..320).step_by(7) {
        let files = plan(&replica, Target::Time(History::time(second))).await.unwrap();
        assert_eq!(files.last().unwrap().id.max, txid((second - 1).min(300)));
        assert!(reads.swap(0, Ordering::Relaxed) <= 34);
    }
    let unneeded = replica.key(world.files[19].id);
    let _ = replica.store.put(&unneeded, "cut".into(), Put::OVERWRITE).await.unwrap();
    assert_eq!(plan(&replica, Target::Time(History::time(4))).await.unwrap().len(), 3);

    let too_early = plan(&replica, Target::Time(History::time(1))).await.unwrap_err();
    assert!(too_early.has_code(Code::ReplicaLacksRestorePoint));
}

#[tokio::test]
async fn a_damaged_time_is_not_believed() {
    let mut world = World::new(10).await;
    world.steps(7).await;
    world.history.compact(9, 1, 8).await;
    let replica = &world.history.replica;
    let redate = async |at: usize, second| {
        let key = replica.key(world.files[at - 1].id);
        let mut file = replica.store.get(&key, 0..1 << 30).await.unwrap().unwrap().to_vec();
        file[32..40].copy_from_slice(&History::time(second).as_millisecond().to_be_bytes());
        let _ = replica.store.put(&key, file.into(), Put::OVERWRITE).await.unwrap();
    };
    let reached = async |second| {
        let files = plan(replica, Target::Time(History::time(second))).await?;
        Result::<_>::Ok(files.last().unwrap().id.max)
    };

    redate(4, 1000).await;
    assert_eq!(reached(100).await, Ok(txid(8)));
    assert!(reached(5).await.unwrap_err().has_code(Code::ReplicaDamaged));
    assert_eq!(reached(3).await, Ok(txid(2)));
    redate(8, 1).await;
    assert_eq!(reached(8).await, Ok(txid(7)));
}

#[tokio::test]
async fn a_damaged_snapshot_is_avoided_only_where_a_digest_proves_the_other_route() {
    let mut world = World::new(10).await;
    world.steps(2).await;
    world.history.damage(world.history.compact(9, 1, 2).await).await;
    world.restore().await;
    world.assert_current();

    world.forge(world.files[2].id, |header, _| header.digest = None).await;
    assert!(world.prepare(Target::Latest).await.err().unwrap().has_code(Code::ReplicaDamaged));
}

#[tokio::test]
async fn a_snapshot_by_litestream_from_after_the_time_is_not_used() {
    let mut world = World::new(10).await;
    world.steps(2).await;
    let snapshot = world.history.compact(9, 1, 2).await;
    world
        .forge(snapshot.id, |header, _| (header.digest, header.time) = (None, History::time(9)))
        .await;
    let files = plan(&world.history.replica, Target::Time(History::time(3))).await.unwrap();
    assert_eq!(files.iter().map(|file| file.id.level).collect::<Vec<_>>(), [Level::ZERO; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_files_take_three_round_trips() {
    let mut world = World::new(400).await;
    world.steps(99).await;
    let trip = Duration::from_millis(50);
    world.history.replica.store =
        faulty(world.history.replica.store.clone(), move |_| Some(Fault::Slow(trip)));
    let started = tokio::time::Instant::now();
    world.restore().await;
    assert_eq!(started.elapsed(), 3 * trip);
    world.assert_current();
}
