//! `rollback`.

use std::time::Duration;

use super::*;

fn assert_both_restore(scene: &Scene, rows: &sqlite::Rows) {
    assert!(scene.rows() == *rows, "the database has other rows");
    for tool in [Tool::Ours, Tool::Litestream] {
        sqlite::assert_rows(rows, scene.sandbox.restore(tool, &scene.replica, &[]));
    }
}

#[test]
fn it_works_beside_replicate_and_a_follower_and_can_be_undone() {
    for kind in [Kind::Folder, Kind::S3] {
        let mut scene = Scene::new(kind);
        scene.app.insert(200);
        let mut replicator = scene.replicate(Tool::Ours, NO_COMPACTION);
        let (good, good_rows) = (id(replicator.ack()), scene.rows());
        let follow = ["restore", "-f", "-follow-interval", "50ms", "-o", "follower.db"];
        let mut follower = scene.sandbox.sidecar(follow).arg(scene.replica.url()).spawn();
        let assert_follows = |scene: &Scene, done: &Value| {
            let position = scene.sandbox.path("follower.db-txid");
            let has_it = |txid: String| txid.trim() == done["latest"];
            wait_until("the follower", || std::fs::read_to_string(&position).is_ok_and(has_it));
            assert_same_rows(&scene.app.path, scene.sandbox.path("follower.db"));
        };

        scene.app.execute("DELETE FROM records; ALTER TABLE notes ADD COLUMN x; VACUUM");
        let bad_rows = scene.rows();
        let done = scene.rollback(&good).arg("--json").ok().json();
        assert_eq!(scene.app.number("SELECT count(*) FROM records"), 200);
        assert_both_restore(&scene, &good_rows);
        assert_follows(&scene, &done);

        let before = scene.replica.listing();
        scene.rollback(&good).ok().assert_says("already has the state");
        let on_follower = ["--db", "follower.db", "--to", &good];
        scene.command("rollback", &on_follower).run().assert_code(1).assert_says("restore -f");
        assert_eq!(scene.replica.listing(), before);

        let undone = scene.rollback(text(&done["undoTag"])).arg("--json").ok().json();
        assert_both_restore(&scene, &bad_rows);
        assert_follows(&scene, &undone);
        follower.stop().assert_ok();
        replicator.stop().assert_ok();
        scene.upload("INSERT INTO notes(body, x) VALUES ('later', 0)");
        assert_both_restore(&scene, &scene.rows());
    }
}

#[test]
fn under_a_busy_writer_the_tag_has_every_commit_that_was_undone() {
    let scene = Scene::new(Kind::Folder);
    let mut writer = ledger::start(&scene.app.path, Duration::from_millis(2));
    let replicator = scene.replicate(Tool::Ours, NO_COMPACTION);
    writer.advance(20);
    let good = id(replicator.ack());
    writer.advance(20);
    let done = scene.rollback(&good).arg("--json").ok().json();
    writer.advance(20);
    let commits = writer.stop().iter().filter(|attempt| attempt.committed).count();
    replicator.ack();

    let length = |point: &str| {
        let db = scene.restore_at(point);
        ledger::assert_reaches(&db, 1);
        sqlite::query(db, "SELECT number FROM journal").len()
    };
    assert_eq!(length(text(&done["undoTag"])) + length("latest") - length(&good), commits);
}

#[test]
fn with_no_replicate_it_uploads_by_itself_and_the_next_start_goes_on() {
    let mut scene = Scene::new(Kind::S3);
    scene.app.insert(100);
    let (good, good_rows) = (scene.upload(""), scene.rows());
    scene.upload("DELETE FROM records WHERE id > 10");
    scene.app.execute("INSERT INTO notes VALUES (1, 'never uploaded')");
    let bad_rows = scene.rows();

    let done = scene.rollback(&good).arg("--json").ok().json();
    assert_both_restore(&scene, &good_rows);
    sqlite::assert_rows(&bad_rows, scene.restore_at(text(&done["undoTag"])));
    scene.app.step();
    scene.app.checkpoint("TRUNCATE");
    scene.upload("");
    assert_both_restore(&scene, &scene.rows());
}

#[test]
fn a_failure_before_the_commit_changes_nothing_and_one_after_it_says_so() {
    let mut scene = Scene::new(Kind::S3);
    scene.app.insert(100);
    let (good, good_rows) = (scene.upload(""), scene.rows());
    scene.upload("DELETE FROM records");
    let (bad_rows, (proxy, replica)) = (scene.rows(), scene.replica.proxied());
    let rollback = || scene.sandbox.on_copy("rollback", "app.db", &replica).args(["--to", &good]);

    let no_tag = proxy.rule(When::matching(Request::is_write).path("_tags"), Fault::Status(403));
    rollback().run().assert_code(1).assert_says("bucket_access_denied");
    assert_both_restore(&scene, &bad_rows);
    drop(no_tag);

    let level0 = format!("{}/0000/", replica.prefix);
    let _no_upload = proxy.rule(When::upload().path(&level0), Fault::Status(403));
    rollback().run().assert_code(75).assert_says("the database is rolled back");
    scene.upload("");
    assert_both_restore(&scene, &good_rows);
}

#[test]
fn it_never_becomes_a_second_writer_or_buries_another_database() {
    let mut scene = Scene::new(Kind::Folder);
    scene.app.insert(100);
    let good = scene.upload("");
    App::open(scene.sandbox.path("other.db")).insert(100);
    let before = scene.replica.listing();
    scene.sandbox.sidecar(["restore", "-o", "copy.db", &scene.replica.url()]).ok();
    let cases = [
        ("other.db", &*good, "replica_has_another_writer"),
        ("copy.db", &good, "replica_has_another_writer"),
        ("typo.db", &good, "database_missing"),
        ("app.db", "latest", "an earlier point"),
        ("app.db", "2999-01-01T00:00Z", "in the future"),
    ];
    for (db, to, cause) in cases {
        let refused = scene.command("rollback", &["--db", db, "--to", to]).run();
        assert!(!refused.assert_says(cause).status.success());
    }
    let datastore = scene.sandbox.backend(Kind::Folder);
    scene.sandbox.write_sql("turns/a.db", &datastore, "create table t(x)").ok();
    let elsewhere =
        scene.sandbox.on_copy("rollback", "app.db", &datastore).args(["--to", "latest"]);
    elsewhere.run().assert_code(1).assert_says("is a datastore");
    assert_eq!(scene.replica.listing(), before);

    let litestream = scene.replicate(Tool::Litestream, "");
    scene.app.execute("DELETE FROM records");
    litestream.ack();
    scene.rollback(&good).run().assert_code(1).assert_says("stop Litestream");
    assert_eq!(scene.app.number("SELECT count(*) FROM records"), 0);
}

#[test]
fn the_config_supplies_the_state_folder_and_the_socket() {
    let mut scene = Scene::new(Kind::Folder);
    let settings = format!("    meta-path: {:?}\nsync-interval: 1h", scene.sandbox.path("meta"));
    let replicator = scene.replicate(Tool::Ours, &settings);
    scene.app.insert(10);
    let (good, good_rows) = (id(replicator.ack()), scene.rows());
    scene.app.execute("DELETE FROM records");

    scene.rollback(&good).run().assert_code(1).assert_says("meta-path");
    scene.rollback(&good).arg("--config").arg(&replicator.config).ok();
    assert_both_restore(&scene, &good_rows);
}

#[test]
fn the_undo_tag_is_of_this_history_even_if_an_earlier_one_had_the_same_txids() {
    let mut scene = Scene::new(Kind::Folder);
    for name in ["first.db", "second.db"] {
        let keys = scene.replica.keys().into_iter();
        keys.filter(|key| key.starts_with("ltx/")).for_each(|key| scene.replica.delete(&key));
        scene.app = App::open(scene.sandbox.path(name));
        let good = scene.upload("");
        scene.upload(&format!("INSERT INTO notes VALUES (1, '{name}')"));
        let rows = scene.rows();
        let done = scene.command("rollback", &["--db", name, "--to", &good, "--json"]).ok().json();
        sqlite::assert_rows(&rows, scene.restore_at(text(&done["undoTag"])));
    }
}

#[test]
fn a_commit_log_is_not_wound_back() {
    let scene = Scene::new(Kind::Folder);
    let good = scene.upload(
        "CREATE TABLE commits(x); CREATE TABLE partition_heads(x); CREATE TABLE compaction(x)",
    );
    scene.upload("INSERT INTO commits VALUES (1)");
    scene.rollback(&good).run().assert_code(1).assert_says("commit log");
    assert_eq!(scene.app.number("SELECT count(*) FROM commits"), 1);
}
