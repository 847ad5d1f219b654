//! Which replica a restore takes.

use std::fs;

use super::*;

#[test]
fn the_newest_state_wins_over_a_higher_txid_and_a_later_file() {
    let story = Story::new();
    story.configure(LAZY);
    story.commit(DB);
    let mut running = story.start(DB);
    for _ in 0..4 {
        story.commit(DB);
        running.ack();
    }
    running.daemon.kill();
    story.commit(DB);
    story.configure_as(&[("far", &story.far, "")]);
    story.once(DB).assert_ok();
    // Another machine writes a snapshot of the older state.
    story.configure_as(&[("near", &story.near, "")]);
    story.restore(OTHER, "").assert_ok();
    story.command(OTHER, "replicate -once -force-snapshot").ok();

    story.configure("");
    assert!(story.near.ltx_keys(0).len() > story.far.ltx_keys(0).len());
    let chosen = story.restore(DB, "-json -o newest.db");
    assert_eq!(chosen.assert_ok().json()["replica_name"], "far");
    assert!(story.rows("newest.db") == story.rows(DB));
}

#[test]
fn a_commit_that_leads_back_to_a_replicas_state_makes_that_replica_the_newest() {
    let story = Story::new();
    story.configure_as(&[("near", &story.near, LAZY), ("far", &story.far, "sync-interval: 1000h")]);
    story.commit(DB);
    let running = story.start(DB);
    running.ack();
    story.sql(DB, "PRAGMA user_version = 1");
    running.ack_of("near");
    story.sql(DB, "PRAGMA user_version = 0");
    running.ack();
    story.restore(OTHER, "").assert_ok();
    assert_eq!(App::open(story.sandbox.path(OTHER)).number("PRAGMA user_version"), 0);
}

#[test]
fn replicas_that_each_have_commits_of_their_own_must_be_told_apart_by_name() {
    for db in [OTHER, DB] {
        let story = Story::new();
        story.leave_far_behind(|_| story.commit(DB));
        story.configure_as(&[("far", &story.far, "")]);
        story.restore(db, "-force").assert_ok();
        story.commit(db);
        story.once(db).assert_ok();

        story.configure("");
        let refused = story.restore(db, "-if-replica-exists -o out.db");
        refused.assert_code(1).assert_says("near is at TXID").assert_says("-replica NAME");
        assert!(!story.sandbox.path("out.db").exists());
        story.restore(db, "-replica far -o out.db").assert_ok();
        assert!(story.rows("out.db") == story.rows(db));
        story.assert_refused(db, "replica near");
    }
}

#[test]
fn a_broken_replica_gives_way_to_the_next_and_is_not_buried_unasked() {
    let story = Story::new();
    story.leave_far_behind(|_| story.commit(DB));
    let newest = story.near.ltx_keys(0).pop().unwrap();
    let mut bytes = story.near.get(&newest).unwrap();
    bytes[150] ^= 1;
    story.near.put(&newest, bytes);
    story
        .restore(OTHER, "")
        .assert_ok()
        .assert_says("replica near is broken")
        .assert_says("replica=far");
    story.sandbox.assert_restores(OTHER, &story.far);
    story.assert_refused(OTHER, "cannot be caught up");
    story.command(OTHER, "replicate -once -allow-bury").ok();
    story.assert_both_have(OTHER);
}

#[test]
fn a_replica_that_cannot_be_read_is_never_taken_for_an_empty_one() {
    let (story, proxy) = Story::with_a_bucket();
    let assert_nothing_starts = || {
        story
            .restore(OTHER, "-if-replica-exists")
            .assert_code(1)
            .assert_says("replica far may have the newest state");
        let start = story.command(OTHER, "replicate -restore-if-db-not-exists -exec true").run();
        start.assert_code(1).assert_says("replica far may have the newest state");
        assert!(!story.sandbox.path(OTHER).exists());
    };
    story.configure("wait: false");
    story.restore(OTHER, "-if-replica-exists").assert_ok().assert_says("no matching backups");
    let denial = proxy.rule(When::any(), Fault::Status(403));
    assert_nothing_starts();

    denial.release();
    story.commit(DB);
    story.once(DB).assert_ok();
    let _fault = proxy.rule(When::any(), Fault::Status(403));
    story.assert_newest_is(DB).assert_says("replica far is not waited for, and cannot be read");
    story.configure("");
    assert_nothing_starts();
    story.restore(OTHER, "-replica near").assert_ok();
}

#[test]
fn what_belongs_to_one_replica_asks_for_its_name() {
    let story = Story::new();
    story.configure("");
    story.commit(DB);
    story.once(DB).assert_ok();
    for flags in ["-txid 0000000000000001", "-timestamp 2999-01-01T00:00:00Z", "-at latest", "-f"] {
        let asked = story.restore(OTHER, flags);
        asked.assert_code(1).assert_says("pass -replica with one of: near, far");
        if flags != "-f" {
            story.restore(OTHER, &format!("-replica far {flags}")).assert_ok();
            assert!(story.rows(OTHER) == story.rows(DB));
            fs::remove_file(story.sandbox.path(OTHER)).unwrap();
        }
    }
    story.restore(OTHER, "-replica fra").assert_code(1).assert_says(r#"no replica named "fra""#);
}

#[test]
fn a_replica_that_looks_empty_is_never_passed_over_in_silence() {
    let story = Story::new();
    story.leave_far_behind(|_| story.commit(DB));
    story.near.clear();
    story.restore(OTHER, "-if-replica-exists").assert_code(1).assert_says("replica near is empty");
    story.command(OTHER, "replicate -once -restore-if-db-not-exists").run().assert_code(1);
    assert!(!story.sandbox.path(OTHER).exists());

    story.configure("");
    let restored = story.restore(OTHER, "-json");
    let why = restored.assert_ok().json()["passed_over"][0].to_string();
    assert!(why.contains("replica near is empty"), "{restored}");
    restored.assert_says("passed over a replica");
}

#[test]
fn restore_all_reports_the_replicas_that_it_passed_over() {
    let story = Story::new();
    story.configure("");
    story.commit(DB);
    story.once(DB).assert_ok();
    let restore_all =
        |flags: &str| story.command(OTHER, &format!("restore -all -force {flags}")).ok();
    let report = restore_all("-json").json();
    assert_eq!((&report[0]["status"], report[0].get("passed_over")), (&json!("restored"), None));

    story.near.clear();
    let report = &restore_all("-json").json()[0];
    let why = format!("replica near is empty, at {}", story.near.folder().display());
    assert_eq!((&report["replica"], &report["passed_over"]), (&json!("far"), &json!([why])));
    assert!(restore_all("").stdout.contains(&format!(", from replica far; {why}")));
    assert!(story.rows(OTHER) == story.rows(DB));
}

#[test]
fn the_newer_replica_is_known_after_the_former_writers_files_have_expired() {
    let story = Story::new();
    story.leave_far_behind(|_| story.commit(DB));
    story.restore(OTHER, "").assert_ok();
    story.configure_as(&[("near", &story.near, "")]);
    story.commit(OTHER);
    story.command(OTHER, "replicate -once -force-snapshot").ok();
    let (snapshot, newest) = (story.near.ltx_keys(9).pop(), story.near.ltx_keys(0).pop());
    let files = (0..10).flat_map(|level| story.near.ltx_keys(level)).map(Some);
    files
        .filter(|key| ![&snapshot, &newest].contains(&key))
        .flatten()
        .for_each(|key| story.near.delete(&key));
    story.configure("");
    story.assert_newest_is(OTHER);
}
