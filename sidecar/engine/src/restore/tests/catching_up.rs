use super::*;

/// A few pages of a database of 250.
const SMALL: u64 = 30_000;

#[tokio::test]
async fn a_reader_fetches_only_what_it_lacks_time_after_time() {
    for connected in [false, true] {
        let mut world = World::new(1000).await;
        assert_eq!(world.restore().await, (Existing::Missing, world.files[0].size));
        let reader = connected.then(|| Connection::open(world.copy()).unwrap());
        for round in 0..4 {
            reader.iter().for_each(|reader| assert_eq!(rows(reader), 1000));
            let at = txid(world.files.len() as u64);
            world.steps(round).await;
            let lacked = world.files[at.get() as usize..].iter().map(|file| file.size).sum();
            assert_eq!(world.restore().await, (Existing::Restored(at), lacked));
            world.assert_current();
            assert_eq!(bytes(&world.copy()) == world.latest(), !connected);
        }
    }
}

#[tokio::test]
async fn a_copy_whose_txid_was_merged_away_applies_the_overlapping_file() {
    let mut world = World::new(1000).await;
    world.steps(2).await;
    world.restore().await;
    world.commit("DELETE FROM t WHERE id > 990").await;
    world.steps(1).await;
    let merged = world.history.compact(1, 2, 5).await;
    world.history.compact(9, 1, 5).await;
    let raw: Vec<_> = world.files.iter().map(|file| file.id).collect();
    world.history.replica.delete(&raw).await.unwrap();

    assert_eq!(world.restore().await, (Existing::Restored(txid(3)), merged.size));
    world.assert_current();
}

#[tokio::test]
async fn an_older_copy_with_no_record_is_found_by_its_digest() {
    let mut world = World::new(2000).await;
    world.steps(60).await;
    world.history.compact(9, 1, 61).await;
    for (at, most) in [(61, 0), (58, 70_000), (35, 140_000)] {
        let db = world.path(&format!("{at}.db"));
        std::fs::write(&db, &world.history.states[at - 1]).unwrap();
        let reached = world.force(&db).await.unwrap();
        assert!(reached.bytes <= most, "{} bytes from TXID {at}", reached.bytes);
        assert!(bytes(&db) == world.latest());
    }
}

#[tokio::test]
async fn what_the_caller_alters_before_installing_does_not_cost_the_next_catch_up() {
    let mut world = World::new(1000).await;
    for round in 1..=3 {
        let mut prepared = world.prepare(Target::Latest).await.unwrap();
        if round > 1 {
            assert_eq!(prepared.existing(), Existing::Restored(txid(round - 1)));
            assert!(prepared.reached().bytes < SMALL);
        }
        execute(&prepared.database().await.unwrap(), "DELETE FROM t WHERE id > 900");
        assert!(!world.install(prepared).await.unwrap());
        assert_eq!(rows(&Connection::open(world.copy()).unwrap()), 900);
        let saved = StateDir::beside(&world.copy()).saved_table().unwrap();
        assert!(saved.txid == txid(round) && saved.table == world.history.table(round));
        world.steps(1).await;
    }
    assert!(world.restore().await.1 < SMALL);
    world.assert_current();
}

#[tokio::test]
async fn a_copy_altered_behind_our_back_is_kept_and_restored_in_full() {
    // Before the restore begins, and between its two halves; alone, and with a connection open.
    for (early, connected) in [(true, false), (false, false), (true, true), (false, true)] {
        let mut world = World::new(1000).await;
        world.restore().await;
        world.steps(1).await;
        let reader = connected.then(|| Connection::open(world.copy()).unwrap());
        reader.iter().for_each(|reader| assert_eq!(rows(reader), 1000));
        let alter = || execute(&world.copy(), "UPDATE t SET v = 'mine' WHERE id = 500");

        early.then(alter);
        let prepared = world.prepare(Target::Latest).await.unwrap();
        assert_eq!(prepared.existing() == Existing::Altered, early);
        (!early).then(alter);
        assert!(world.install(prepared).await.unwrap());

        world.assert_current();
        let kept = Connection::open(world.kept().unwrap()).unwrap();
        assert_eq!(number(&kept, "SELECT id FROM t WHERE v = 'mine'"), 500);
    }
}

#[tokio::test]
async fn a_copy_of_another_history_at_the_same_txid_is_not_built_on() {
    let (mut world, other) = (World::new(500).await, World::new(500).await);
    other.force(&world.copy()).await.unwrap();
    world.steps(2).await;
    let (_, fetched) = world.restore().await;
    assert_eq!(fetched, world.files.iter().map(|file| file.size).sum::<u64>());
    world.assert_current();
}
