//! `verify`.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn a_row_that_litestream_lost_is_found_though_the_integrity_check_passes() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let app = two_tables_replicated_by_litestream(&sandbox, &replica);
    let compare =
        || sandbox.sidecar(["verify", "-wait=0s", "-db"]).arg(&app.path).arg(replica.url());
    compare().ok().assert_says("equal").assert_says("none in the replica");

    lose_a_row_to_litestream(&sandbox, &app, &replica);
    let restored = sandbox.restore(Tool::Ours, &replica, &["-integrity-check", "full"]);
    let count = |table| sqlite::query(&restored, &format!("SELECT * FROM {table}")).len();
    assert_eq!((count("a"), count("b")), (0, 1));

    sandbox.sidecar(["verify", &replica.url()]).ok();
    compare().run().assert_code(1).assert_says("replica_differs").assert_says("1 of its pages");
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    compare().ok().assert_says("matches");
}

#[test]
fn a_database_that_is_being_written_equals_its_replica_until_replication_stops() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let db = sandbox.path("app.db");
    let mut app = App::open(&db);
    app.insert(500);
    let mut replicator = sandbox.replicate(Tool::Ours, &db, &replica, "      sync-interval: 100ms");
    replicator.ack();
    let verify =
        |wait| sandbox.sidecar(["verify", "--json", wait, "-config"]).arg(&replicator.config);
    let (patient, hasty) = ([0; 3].map(|_| verify("-wait=100s")), verify("-wait=300ms"));

    let done = AtomicBool::new(false);
    let runs = std::thread::scope(|scope| {
        scope.spawn(|| {
            let (app, started) = (&mut app, std::time::Instant::now());
            while !done.load(Ordering::SeqCst) && started.elapsed() < PATIENCE {
                app.update(3);
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        let level = patient.map(Cmd::run);
        replicator.kill();
        App::open(&db).step();
        let behind = hasty.run();
        done.store(true, Ordering::SeqCst);
        (level, behind)
    });
    for run in runs.0 {
        assert_eq!(run.assert_ok().json()[0]["restored"]["compared"], true);
    }
    assert_eq!(runs.1.assert_code(1).json()[0]["verdict"], "differs");
}

#[test]
fn a_corrupt_database_is_broken_and_a_missing_replica_is_unchecked() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let verdict = || sandbox.sidecar(["verify", "-json", &replica.url()]).run();
    assert_eq!(verdict().assert_code(1).json()[0]["verdict"], "not checked");

    let app = App::open(sandbox.path("app.db"));
    app.execute(
        "CREATE TABLE t (x, y); CREATE INDEX i ON t (x); INSERT INTO t VALUES (1, 2);
         PRAGMA writable_schema = on;
         UPDATE sqlite_schema SET sql = 'CREATE INDEX i ON t (y)' WHERE name = 'i'",
    );
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    verdict().assert_code(1).assert_says("replica_broken").assert_says("missing from index i");
    let output = sandbox.path("out/o");
    let run = restore(&sandbox, &replica, &output, &["-integrity-check", "full"]).run();
    run.assert_code(1).assert_says("integrity check failed");
    assert!(beside(&output).is_empty());
}

#[test]
fn a_datastore_is_verified_at_its_head_and_left_untouched() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    sandbox.write_sql("a/db", &datastore, "CREATE TABLE t (x); INSERT INTO t VALUES (1)").ok();
    sandbox.write_sql("b/db", &datastore, "INSERT INTO t VALUES (2)").ok();
    sandbox.read_sql("c/db", &datastore, "SELECT 1").ok();
    for copy in ["a/db", "b/db"] {
        sandbox.sidecar(["shutdown", "--db", copy]).ok();
    }
    let before = datastore.listing();
    let verify = |copy| sandbox.on_copy("verify --wait 0s", copy, &datastore).run();
    verify("a/db").assert_ok().assert_says("the copy is not current");
    verify("b/db").assert_ok().assert_says("equal");
    verify("c/db").assert_ok().assert_says("equal");
    assert_eq!(datastore.listing(), before);

    sandbox.command("sqlite3").args(["c/db", "DELETE FROM t"]).ok();
    verify("c/db").assert_code(1).assert_says("replica_differs");
    // A compaction may have fallen due, so the uploads go from every level but the snapshots.
    let is_upload = |key: &&String| key.contains("/ltx/") && !key.contains("/ltx/9/");
    before.keys().filter(is_upload).for_each(|key| datastore.delete(key));
    verify("a/db").assert_code(1).assert_says("the published head does not restore");
}
