//! What a restore does to a log: the mark, truncation, and the high waters of a history given up.

use commit_log::{HighWaters, contents_of};
use datastore::contents::Since;
use datastore::mark::Mark;
use rusqlite::Connection;
use serde_json::json;

use super::fixture::*;

const RESTORE_FAILED: &str = "datastore_v3_restore_failed";

#[tokio::test]
async fn a_dropped_version_stays_spent_through_two_truncations_in_a_row() {
    for schema in 6..=14 {
        let log = Fixture::at(schema);
        log.put("n", "one").await;
        let first = log.mark();
        log.put("n", "two").await;
        let second = log.mark();
        log.put("n", vec![3; 9000]).await;
        log.delete("n").await;

        assert_eq!(log.truncate(&second), Ok(2));
        let names = json!([{ "name": "n", "live": [1, 2], "highWater": 3, "removed": [[3, 3]] }]);
        assert_eq!(log.snapshot()["names"], names);
        assert_eq!(log.get("n", 2).await, b"two");
        assert_eq!(
            log.query("SELECT (SELECT count(*) FROM chunk_refs), count(*) FROM released_chunks"),
            ["0|1"]
        );
        if schema >= 8 {
            assert_eq!(log.query("SELECT * FROM chunk_partitions"), [""; 0]);
        }

        assert_eq!(log.truncate(&first), Ok(1));
        assert_eq!(log.mark(), first);
        assert_eq!(log.truncate(&Mark::default()), Ok(1));
        assert_eq!(log.query("SELECT * FROM partition_heads"), [""; 0]);
        let names = json!([{ "name": "n", "live": [], "highWater": 3, "removed": [[1, 3]] }]);
        assert_eq!((&log.snapshot()["seq"], &log.snapshot()["names"]), (&json!(0), &names));
        log.assert_sound().await;

        assert_eq!(log.put("n", "four").await, 4);
        assert_eq!(log.query("SELECT cursor, seq FROM commits"), ["5|1"]);
        log.assert_sound().await;
    }
}

#[tokio::test]
async fn a_snapshot_past_the_mark_that_retains_nothing_goes_back_to_a_multiple_of_1000() {
    let log = Fixture::at(14);
    let note = || {
        vec![
            json!({ "kind": "put", "intent": { "kind": "output.save" }, "key": "k", "inline": "" }),
        ]
    };
    let mut marks = Vec::new();
    for seq in 1..=2000 {
        plant(&log.db, note());
        marks.extend([999, 1500].contains(&seq).then(|| log.mark()));
    }
    let body = json!({ "v": 1, "partition": PARTITION, "seq": 2000, "highestFence": 1, "records": [], "names": [] });
    log.sql(&format!("INSERT INTO partition_snapshots VALUES ('', '{PARTITION}', 2000, '{body}')"));

    assert_eq!(log.truncate(&marks[1]), Ok(500));
    assert_eq!(
        log.query("SELECT s.seq, h.seq FROM partition_snapshots s, partition_heads h"),
        ["1000|1500"]
    );
    log.assert_sound().await;
    assert_eq!(log.truncate(&marks[0]), Ok(501));
    assert_eq!(log.query("SELECT * FROM partition_snapshots"), [""; 0]);
}

#[tokio::test]
async fn a_log_that_cannot_be_cut_at_the_mark_is_refused_unchanged() {
    let log = Fixture::at(13);
    log.put("n", "one").await;
    let older = log.mark();
    log.put("n", "two").await;
    let (mark, sibling) = (log.mark(), log.copy());
    log.put("n", vec![3; 9000]).await;
    sibling.put("n", "another three").await;
    let refused = |log: &Fixture, mark: &Mark, code: &str, words: &str| {
        let before = dump(&log.db);
        let error = log.truncate(mark).unwrap_err();
        assert!(
            error.code.map(base::Code::name) == Some(code) && error.message.contains(words),
            "{error:?}"
        );
        assert_eq!(dump(&log.db), before);
    };

    refused(&log, &sibling.mark(), RESTORE_FAILED, "lacks the commit");
    refused(&log, &Mark { cursor: 4, commit: None }, RESTORE_FAILED, "lacks the commit");
    refused(&Fixture::at(13), &mark, RESTORE_FAILED, "lacks the commit");
    refused(
        &Fixture::made_by(|path| Connection::open(path).unwrap()),
        &mark,
        RESTORE_FAILED,
        "lacks",
    );

    for (change, code, words) in [
        ("PRAGMA user_version = 15", "datastore_v3_schema_newer", "schema 15"),
        ("UPDATE commits SET body = json_set(body, '$.novel', 1)", RESTORE_FAILED, "novel"),
        ("DELETE FROM chunk_refs", RESTORE_FAILED, "chunk_refs"),
    ] {
        let changed = log.copy();
        changed.sql(change);
        refused(&changed, &mark, code, words);
        assert_eq!(changed.truncate(&log.mark()), Ok(0), "with nothing to drop, it is not touched");
        changed.assert_swamp_objects();
    }

    log.compact(1).await;
    refused(&log, &older, RESTORE_FAILED, "compacted past");
    assert_eq!(log.copy().truncate(&mark), Ok(1), "the mark's own commit may be folded");
    log.fill(1000).await;
    refused(&log, &mark, RESTORE_FAILED, "compacted past");
}

#[tokio::test]
async fn a_writer_learns_when_a_restore_would_refuse_its_mark() {
    let log = Fixture::at(13);
    let since = |mark: &Mark| {
        let since = commit_log::mark::since(mark, &log.db).unwrap();
        assert_eq!(since == Since::Compaction, log.copy().truncate(mark).is_err());
        since
    };
    log.put("n", "one").await;
    let first = log.mark();
    assert_eq!(since(&first), Since::Nothing);
    log.put("n", "two").await;
    let second = log.mark();
    assert_eq!(since(&first), Since::Commits);
    log.compact(0).await;
    assert_eq!([since(&first), since(&second)], [Since::Compaction, Since::Nothing]);
    log.put("n", "three").await;
    assert_eq!(since(&second), Since::Commits);
    log.fill(1000).await;
    assert_eq!(since(&second), Since::Compaction, "the snapshot at seq 1000 is past it");
}

#[tokio::test]
async fn the_high_waters_of_a_history_given_up_are_raised_and_nothing_is_removed() {
    let kept = Fixture::at(14);
    kept.put("n", "one").await;
    let (behind, first, second) = (kept.copy(), kept.copy(), kept.copy());
    kept.put("n", "acknowledged two").await;
    for name in ["n", "n", "fresh"] {
        first.put(name, "lost").await;
    }
    // Its commits are all in `kept`, and only its snapshot knows more.
    second.put("truncated", "lost").await;
    second.truncate(&behind.mark()).unwrap();

    assert_eq!(HighWaters::above(&behind.db, &kept.db), Ok(HighWaters::default()));
    assert_eq!(HighWaters::raise_pending(&kept.db, &kept.path), Ok(false));
    let mark = kept.mark();
    for lost in [&first, &second] {
        HighWaters::above(&lost.db, &kept.db).unwrap().leave_beside(&kept.path).unwrap();
    }
    assert_eq!(HighWaters::raise_pending(&kept.db, &kept.path), Ok(true));
    assert_eq!(HighWaters::raise_pending(&kept.db, &kept.path), Ok(false));

    assert_eq!(kept.mark(), mark);
    assert!(!kept.snapshot().to_string().contains("removed"));
    kept.assert_sound().await;
    for (name, next) in [("n", 4), ("fresh", 2), ("truncated", 2)] {
        assert_eq!(kept.put(name, "x").await, next);
    }
    assert_eq!(kept.get("n", 2).await, b"acknowledged two");
}

#[tokio::test]
async fn high_waters_wait_for_a_log_that_can_take_them() {
    let lost = Fixture::at(15);
    let mut ops = save_ops("n", 8, "x");
    ops.push(json!({ "kind": "novel" }));
    plant(&lost.db, ops);
    lost.assert_swamp_objects();

    let blank = Fixture::made_by(|path| Connection::open(path).unwrap());
    let newer = Fixture::at(15);
    for kept in [&blank, &newer] {
        let before = dump(&kept.db);
        HighWaters::above(&lost.db, &kept.db).unwrap().leave_beside(&kept.path).unwrap();
        assert_eq!(HighWaters::raise_pending(&kept.db, &kept.path), Ok(false));
        assert_eq!(dump(&kept.db), before);
    }
    assert_eq!(blank.put("n", "x").await, 9);
    newer.sql("PRAGMA user_version = 14");
    assert_eq!(HighWaters::raise_pending(&newer.db, &newer.path), Ok(true));
    assert_eq!(newer.put("n", "x").await, 9);
}

#[tokio::test]
async fn a_log_is_judged_by_its_commits_unless_it_has_tables_of_somebody_elses() {
    let published = Fixture::at(13);
    published.put("n", "one").await;
    let contents = contents_of(&published.db).unwrap();
    let is_ahead = |copy: &Fixture| contents.has_commits_beyond(&copy.db, &published.db).unwrap();

    let (touched, ahead) = (published.copy(), published.copy());
    touched.compact(0).await;
    touched.sql(
        "CREATE INDEX another ON partition_heads (seq); CREATE TABLE _litestream_seq (id, seq);
         REPLACE INTO writer_fence VALUES (1, 9); UPDATE log_identity SET log_id = lower(hex(randomblob(16)))",
    );
    ahead.put("n", "only here").await;
    assert_eq!([&touched, &ahead, &Fixture::at(13)].map(is_ahead), [false, true, false]);

    // The other history passes the same cursor, and then neither log has a row left to compare.
    published.put("n", "two").await;
    published.put("n", "three").await;
    published.compact(0).await;
    assert_eq!([&touched, &ahead].map(is_ahead), [false, true]);
    ahead.compact(0).await;
    assert!(is_ahead(&ahead));

    let is_all_commits = |log: &Fixture| contents.is_all_commits(&log.db).unwrap();
    let newer = Fixture::at(15);
    newer.assert_swamp_objects();
    assert_eq!([&touched, &Fixture::at(14), &newer].map(is_all_commits), [true, true, false]);
    touched.sql("CREATE TABLE notes (text)");
    assert!(!is_all_commits(&touched));
}

#[tokio::test]
async fn swamp_is_told_to_rebuild_its_files_before_commits_that_it_may_show_are_dropped() {
    let published = Fixture::at(13);
    published.put("n", "one").await;
    let (behind, ahead) = (published.copy(), published.copy());
    ahead.put("n", "only here").await;
    published.put("n", "two").await;
    let compacted = published.copy();
    compacted.compact(0).await;

    let swamp = published.path.with_file_name(".swamp");
    let (copy, view) = (
        swamp.join("_datastore_v3_copies/k/commits.db"),
        swamp.join("_read_model_v3/checkout_view.json"),
    );
    let contents = contents_of(&published.db).unwrap();
    assert_eq!(contents.before_install(Some(&ahead.db), &published.db, &copy), Ok(true));
    assert!(!swamp.exists(), "a checkout that has projected nothing is left alone");

    std::fs::create_dir_all(view.parent().unwrap()).unwrap();
    for (old, new, dropped, rebuilding) in [
        (Some(&behind), &published, false, false),
        (Some(&ahead), &published, true, true),
        (Some(&behind), &compacted, false, true),
        (None, &published, false, true),
    ] {
        std::fs::write(&view, r#"{"v":1,"rebuilding":false}"#).unwrap();
        assert_eq!(contents.before_install(old.map(|old| &old.db), &new.db, &copy), Ok(dropped));
        let expected = json!({ "v": 1, "rebuilding": rebuilding }).to_string();
        assert_eq!(std::fs::read_to_string(&view).unwrap(), expected);
    }
}
