use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use base::Code;

use super::*;
use crate::state_dir::{Event, Origin};

impl World {
    async fn catch_up(&self, keep: Keep) -> Restored {
        catch_up(&self.history.replica, Request::new(self.copy()), keep, &self.clock).await.unwrap()
    }

    /// Merges every TXID after the first into one file, and deletes level 0.
    async fn compact_all(&self) {
        self.history.compact(1, 2, self.files.len() as u64).await;
        let merged: Vec<_> = self.files[1..].iter().map(|file| file.id).collect();
        self.history.replica.delete(&merged).await.unwrap();
    }
}

#[tokio::test]
async fn only_a_proven_state_of_the_replica_goes_unkept() {
    let mut world = World::new(100).await;
    world.steps(2).await;
    // With no record, the digest is found in a header.
    fs::write(world.copy(), &world.history.states[1]).unwrap();
    assert_eq!(world.catch_up(Keep::UnlessInReplica).await.kept, None);
    world.steps(2).await;
    // With a receipt, the state may have been merged away.
    world.compact_all().await;
    assert_eq!(world.catch_up(Keep::UnlessInReplica).await.kept, None);
    world.assert_current();

    let kept = world.catch_up(Keep::Always).await.kept.unwrap();
    assert!(bytes(&kept) == world.latest());
    fs::write(world.copy(), &world.history.states[1]).unwrap();
    let kept = world.catch_up(Keep::UnlessInReplica).await.kept.unwrap();
    assert!(bytes(&kept) == world.history.states[1]);
    assert_eq!(kept_copies(&world.copy()).len(), 2);
}

#[tokio::test]
async fn a_state_whose_upload_was_never_answered_is_kept() {
    let mut world = World::new(100).await;
    world.steps(2).await;
    fs::write(world.copy(), &world.history.states[1]).unwrap();
    let digest = local_hashes(&world.copy()).unwrap().unwrap().digest;
    let sent = Origin { event: Event::Captured, digest, ..Origin::NONE };
    StateDir::beside(&world.copy()).note_origin(sent, 1);
    let kept = world.catch_up(Keep::UnlessInReplica).await.kept.unwrap();
    assert!(bytes(&kept) == world.history.states[1]);
}

#[tokio::test]
async fn a_receipt_from_another_replica_or_of_a_lost_file_proves_nothing() {
    let (mut world, other) = (World::new(20).await, World::new(30).await);
    other.force(&world.copy()).await.unwrap();
    world.steps(2).await;
    assert!(bytes(&world.force(&world.copy()).await.unwrap().kept.unwrap()) == other.latest());

    world.history.replica.delete(&[world.files[2].id]).await.unwrap();
    assert!(bytes(&world.force(&world.copy()).await.unwrap().kept.unwrap()) == world.latest());
}

#[tokio::test(flavor = "multi_thread")]
async fn no_commit_made_during_a_catch_up_is_lost() {
    let mut world = World::new(200).await;
    world.restore().await;
    let (app, done) = (Connection::open(world.copy()).unwrap(), Arc::new(AtomicBool::new(false)));
    let stop = done.clone();
    let writer = std::thread::spawn(move || {
        app.busy_timeout(Duration::from_secs(60)).unwrap();
        let mut last = 1000;
        while !stop.load(Ordering::SeqCst) {
            let started = std::time::Instant::now();
            last += 1;
            app.execute("INSERT INTO t VALUES (?, 'mine')", [last]).unwrap();
            // Pauses of every length, and longer on a busy machine.
            std::thread::sleep(started.elapsed() * fastrand::u32(..1 << (last % 8)));
        }
        last
    });
    for _ in 0..10 {
        world.steps(1).await;
        world.catch_up(Keep::UnlessInReplica).await;
    }
    done.store(true, Ordering::SeqCst);
    let last = writer.join().unwrap();
    let databases = kept_copies(&world.copy()).into_iter().chain([world.copy()]);
    let mine = "SELECT count(*) FROM t WHERE v = 'mine'";
    let found: i64 = databases.map(|db| number(&Connection::open(db).unwrap(), mine)).sum();
    assert_eq!(found, last - 1000);
}

#[tokio::test(start_paused = true)]
async fn other_hard_links_keep_their_content() {
    for force in [false, true] {
        let mut world = World::new(50).await;
        world.restore().await;
        fs::hard_link(world.copy(), world.path("backup.db")).unwrap();
        world.steps(1).await;
        if force {
            let reader = Connection::open(world.copy()).unwrap();
            assert_eq!(rows(&reader), 50);
            let error = world.force(&world.copy()).await.unwrap_err();
            assert!(
                error.has_code(Code::CopyBusy) && error.message.contains("hard links"),
                "{error}"
            );
            drop(reader);
            world.force(&world.copy()).await.unwrap();
        } else {
            world.restore().await;
        }
        world.assert_current();
        assert!(fs::read(world.path("backup.db")).unwrap() == world.history.states[0]);
    }
}

#[tokio::test]
async fn an_empty_file_is_filled_in_place_unless_the_application_gets_there_first() {
    let world = World::new(50).await;
    let app = Connection::open(world.copy()).unwrap();
    assert_eq!(number(&app, "SELECT count(*) FROM sqlite_schema"), 0);
    let (early, late) = (world.prepare(Target::Latest).await, world.prepare(Target::Latest).await);
    early.unwrap().create().await.unwrap();
    assert!(fs::read(world.copy()).unwrap() == world.latest());
    app.execute_batch("DELETE FROM t WHERE id > 7").unwrap();
    assert!(late.unwrap().create().await.unwrap_err().has_code(Code::OutputExists));
    assert_eq!(rows(&Connection::open(world.copy()).unwrap()), 7);
}
