//! A reader that stays open while the replica changes under it.

use std::time::Duration;

use super::*;

const FAST: &str = "poll_interval=20ms";
/// Every page comes from the replica, unless it is held.
const UNCACHED: &str = "poll_interval=20ms&cache_size=0";

#[test]
fn a_transaction_keeps_its_state_and_the_next_gets_the_latest() {
    for tool in [Tool::Ours, Tool::Litestream] {
        let mut scene = Scene::new(Kind::Folder);
        let replicator = scene.replicate(tool);
        let (first, before) = (format!("{:016x}", replicator.ack()), scene.sum());
        let mut python = scene.python();
        python.open("a", FAST);
        python.open("b", FAST);
        python.open("frozen", &format!("{FAST}&immutable=2"));
        python.run("a", "begin");
        assert_eq!(python.run("a", "select count(*) from notes"), "0");
        let time = python.run("b", "pragma litestream_time");

        scene.app.update(100);
        scene.app.execute("delete from records where id > 200; create table more(x); vacuum");
        replicator.ack();
        python.wait_for("b", SUM, &scene.sum());
        assert_ne!(python.run("b", "pragma litestream_time"), time);
        for name in ["a", "frozen"] {
            assert_eq!(python.run(name, SUM), before);
            assert_eq!(python.run(name, "select litestream_txid()"), first);
        }
        python.run("a", "commit");
        assert_eq!(python.run("a", SUM), scene.sum());
        python.wait_for("a", "select count(*) from more", "0");
        assert_eq!(python.run("a", "pragma integrity_check"), "ok");

        // It shares a follower that has not polled yet, and must still see the commit.
        python.open("slow", "poll_interval=1h");
        scene.app.commit();
        replicator.ack();
        python.open("new", "poll_interval=1h");
        assert_eq!(python.run("new", SUM), scene.sum());
    }
}

#[test]
fn opening_waits_for_the_first_upload_and_says_so() {
    let scene = Scene::new(Kind::Folder);
    let open = format!(".open {}", uri(FAST));
    let mut shell = scene.shell(&peers::extension(), &[&open, SUM]).spawn();
    shell.wait_for_log("waiting for the first upload");
    scene.upload();
    assert_eq!(shell.wait().assert_ok().stdout.trim(), scene.sum());
}

#[test]
fn a_long_reader_outlives_compaction_and_a_rollback() {
    let mut scene = Scene::new(Kind::Folder);
    let (first, original) = (scene.upload(), scene.sum());
    scene.app.update(20);
    let (second, held) = (scene.upload(), scene.sum());
    let mut python = scene.python();
    let parameters = format!("{FAST}&cache_size=200000");
    python.open("long", &parameters);
    python.open("a", &parameters);
    python.run("long", "begin");
    python.run("long", "pragma cache_size = 1");
    assert_eq!(python.run("long", SUM), held);

    scene.sandbox.sidecar(["tag", "--replica", &scene.replica.url(), "start", &first]).ok();
    scene.app.update(300);
    scene.upload();
    let settings =
        "levels: [{interval: 100ms}]\nl0-retention: 100ms\nl0-retention-check-interval: 50ms";
    let mut replicator = scene.sandbox.replicate(Tool::Ours, "app.db", &scene.replica, settings);
    wait_until("the reader's file to go", || {
        !scene.replica.ltx_keys(0).iter().any(|it| it.contains(&second))
    });
    replicator.stop().assert_ok();
    python.wait_for("a", SUM, &scene.sum());
    assert_eq!(python.run("long", SUM), held);

    let latest = scene.sum();
    python.run("a", "select litestream_set_time('start')");
    assert_eq!(python.run("a", SUM), original);
    python.run("a", "select litestream_set_time('latest')");
    assert_eq!(python.run("a", SUM), latest);

    let replicator = scene.replicate(Tool::Ours);
    replicator.ack();
    let rollback =
        ["rollback", "--db", "app.db", "--to", "start", "--replica", &scene.replica.url()];
    scene.sandbox.sidecar(rollback).ok();
    python.wait_for("a", SUM, &original);
}

#[test]
fn another_database_in_the_replicas_place_is_never_mixed_with_the_first() {
    // The two have files of the same names and sizes, and the same schema cookie.
    let table = |column: &str, fill: &str| {
        format!(
            "create table t({column}); insert into t select printf('%.3000c', '{fill}') from (values (1), (2), (3))"
        )
    };
    let mut scene = Scene::new(Kind::Folder);
    scene.start_afresh("one.db", &table("x", "a"));
    scene.upload();
    let mut python = scene.python();
    python.open("a", UNCACHED);
    python.open("long", UNCACHED);
    python.open("slow", "poll_interval=1h&cache_size=0");
    assert_eq!(python.run("a", "select distinct substr(x, 1, 1) from t"), "a");
    python.run("long", "begin");
    python.run("long", "select count(*) from notes");

    scene.start_afresh("two.db", &table("y", "b"));
    python.0.wait_for_log("following the replica fails");
    assert!(
        python.try_run("a", "pragma litestream_time = latest").unwrap_err().contains("is empty")
    );
    scene.upload();
    python.wait_for("a", "select distinct substr(y, 1, 1) from t", "b");
    // A file is trusted for this long after it was last seen.
    std::thread::sleep(Duration::from_millis(250));
    assert_eq!(
        python.try_run("long", "select * from t"),
        Err("OperationalError: disk I/O error".into())
    );
    python.0.wait_for_log("another history has replaced");
    assert!(python.try_run("slow", "select * from t").is_err());
    assert_eq!(python.run("slow", "select distinct substr(y, 1, 1) from t"), "b");

    scene.start_afresh("three.db", &format!("pragma page_size = 512; {}", table("z", "c")));
    scene.upload();
    python.wait_for("a", "select distinct substr(z, 1, 1) from t", "c");
}

#[test]
fn a_migration_that_is_undone_and_done_anew_changes_the_schema() {
    let scene = Scene::new(Kind::Folder);
    let before = scene.upload();
    scene.app.execute("create table t(a, b); insert into t(a, b) values ('a', 'b')");
    scene.upload();
    let mut python = scene.python();
    python.open("a", "poll_interval=1h");
    assert_eq!(python.run("a", "select a from t"), "a");

    let url = scene.replica.url();
    scene.sandbox.sidecar(["restore", "-force", "-txid", &before, "-o", "app.db", &url]).ok();
    scene.app.execute("create table t(b, a); insert into t(a, b) values ('new', 'b')");
    // The same cookie as before, whatever the restore has done to it.
    let cookie = python.run("a", "pragma schema_version");
    scene.app.execute(&format!("pragma schema_version = {cookie}"));
    scene.sandbox.sidecar(["replicate", "-once", "-allow-bury", "app.db", &url]).ok();
    python.run("a", "pragma litestream_time = latest");
    assert_eq!(python.run("a", "select a from t"), "new");
}

#[test]
fn an_outage_shows_as_lag_and_passes() {
    let mut scene = Scene::new(Kind::S3);
    scene.upload();
    let (proxy, proxied) = scene.replica.proxied();
    let mut python = scene.python();
    python.open("a", &format!("{FAST}&replica_url={}", encoded(&proxied.url())));
    let before = scene.sum();
    assert_eq!(python.run("a", SUM), before);
    proxy.down();
    scene.app.commit();
    scene.upload();
    python.wait_for("a", "select litestream_lag() >= 1", "1");
    assert_eq!(python.run("a", SUM), before);
    proxy.up();
    python.wait_for("a", SUM, &scene.sum());
    assert_eq!(proxy.traffic().count(Request::is_write), 0);
}
