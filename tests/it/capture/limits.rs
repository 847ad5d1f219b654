//! The edges of SQLite's format, and what replication must leave alone.

use std::fs;
use std::time::Duration;

use rusqlite::Connection;

use super::assert_txid_is;
use crate::support::*;

#[test]
fn a_database_that_grows_past_the_lock_page_restores_whole() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("large.db"), sb.backend(Kind::Folder));
    let connection = Connection::open(&db).unwrap();
    let grow_to = |pages: u32| {
        while connection
            .pragma_query_value(None, "page_count", |row| row.get(0))
            .is_ok_and(|now: u32| now < pages)
        {
            connection
                .execute("INSERT INTO blobs VALUES (randomblob(8), zeroblob(1 << 20))", [])
                .unwrap();
        }
    };
    let quick = "PRAGMA page_size = 65536; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF";
    connection.execute_batch(&format!("{quick}; CREATE TABLE blobs(tag, body); BEGIN")).unwrap();
    grow_to(16_300);
    connection.execute_batch("COMMIT; PRAGMA journal_mode = WAL").unwrap();
    assert!(fs::metadata(&db).unwrap().len() < 1 << 30);

    let mut sidecar = sb.replicate(Tool::Ours, &db, &replica, "");
    sidecar.ack();
    grow_to(16_450);
    sidecar.ack();
    drop(connection);
    sidecar.stop().assert_code(0);

    assert!(fs::metadata(&db).unwrap().len() > 1 << 30);
    for tool in [Tool::Ours, Tool::Litestream] {
        let restored = sb.restore(tool, &replica, &[]);
        sb.command("cmp").arg(&db).arg(&restored).ok();
        fs::remove_file(restored).unwrap();
    }
}

#[test]
fn replication_only_switches_the_database_to_wal_mode() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    sb.command("sqlite3").arg(&db).arg("CREATE TABLE t(x); INSERT INTO t VALUES (1)").ok();
    let before = fs::read(&db).unwrap();

    let mut sidecar = sb.replicate(Tool::Ours, &db, &replica, "");
    let txid = sidecar.ack();
    sidecar.stop().assert_code(0);

    let after = fs::read(&db).unwrap();
    assert_eq!(after[18..20], [2, 2]);
    assert!(before[100..] == after[100..], "something beyond the file's header changed");
    assert!(
        !sqlite::companion(&db, "-wal").exists(),
        "the last connection to close folds the WAL in"
    );
    assert_txid_is(&sb, Tool::Litestream, &replica, txid, &after);
}

#[test]
fn a_program_that_opens_the_database_for_each_command_loses_nothing() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    let sidecar = sb.replicate(Tool::Ours, &db, &replica, "");
    for sql in [
        "CREATE TABLE t(x)",
        "INSERT INTO t VALUES (randomblob(99999))",
        "UPDATE t SET x = 1",
        "VACUUM",
    ] {
        let script = format!("{sql}; PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)");
        sb.command("sqlite3").args(["-cmd", ".timeout 9000"]).arg(&db).arg(script).ok();
        assert_txid_is(&sb, Tool::Ours, &replica, sidecar.ack(), &sqlite::image(&db));
    }
}

#[test]
fn a_database_overwritten_in_place_is_noticed() {
    let sb = Sandbox::new();
    let (db, other, replica) = (sb.path("app.db"), sb.path("other.db"), sb.backend(Kind::Folder));
    App::open(&db).insert(50);
    App::open(&other).insert(50);
    let sidecar = sb.replicate(Tool::Ours, &db, &replica, "");
    let (txid, image) = (sidecar.ack(), sqlite::image(&db));

    sqlite::copy(&other, &db);
    assert!(sidecar.try_ack(30).unwrap_err().contains("replica_would_be_buried"));
    assert_txid_is(&sb, Tool::Ours, &replica, txid, &image);
    assert!(sqlite::image(sb.restore(Tool::Ours, &replica, &[])) == image);
    sidecar.wait_for_log("written from outside SQLite");
}

#[test]
fn the_wal_restarts_under_a_writer_that_never_pauses_while_the_store_is_down() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::S3));
    let (proxy, via) = replica.proxied();
    let mut app = App::open(&db);
    app.execute("PRAGMA wal_autocheckpoint = 0");
    app.insert(100);
    let sidecar = sb.replicate(Tool::Ours, &db, &via, "    min-checkpoint-page-count: 100");
    sidecar.ack();

    proxy.down();
    let mut writer = Writer::start(Duration::from_millis(1), move || {
        app.update(5);
        true
    });
    await_wal_restarts(&db, 5);
    writer.stop();

    proxy.up();
    let txid = wait_for("an acknowledgement", || sidecar.try_ack(5).ok());
    assert_txid_is(&sb, Tool::Ours, &replica, txid, &sqlite::image(&db));
}

/// Before 3.51.3 a checkpoint that raced with a WAL restart could lose commits.
#[test]
fn the_bundled_sqlite_has_the_wal_reset_fix() {
    assert!(rusqlite::version_number() >= 3_051_003, "{}", rusqlite::version());
}

#[test]
fn the_wal_restarts_under_long_transactions_back_to_back() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    let mut app = App::open(&db);
    app.execute("PRAGMA wal_autocheckpoint = 0");
    app.insert(100);
    let sidecar = sb.replicate(Tool::Ours, &db, &replica, "    min-checkpoint-page-count: 10");
    sidecar.ack();

    // Each transaction outlasts the checkpoint of the one before.
    let mut writer = Writer::start(Duration::ZERO, move || {
        app.execute("BEGIN IMMEDIATE; UPDATE records SET key = hex(randomblob(8))");
        std::thread::sleep(Duration::from_millis(60));
        app.execute("COMMIT");
        true
    });
    await_wal_restarts(&db, 3);
    writer.stop();
    assert_txid_is(&sb, Tool::Ours, &replica, sidecar.ack(), &sqlite::image(&db));
}

/// The WAL's header counts its restarts. Reading it is safe: that file carries no locks.
fn await_wal_restarts(db: &std::path::Path, count: u8) {
    let restarts = || fs::read(sqlite::companion(db, "-wal")).unwrap()[15];
    let before = restarts();
    wait_until("restarts of the WAL", || restarts().wrapping_sub(before) >= count);
}

#[test]
fn a_store_that_never_answers_a_large_upload_does_not_keep_the_wal_from_restarting() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::S3));
    let (proxy, via) = replica.proxied();
    let mut app = App::open(&db);
    app.grow_to(6 << 20);
    let held = proxy.rule(When::upload(), Fault::HoldBefore);
    let sidecar = sb.replicate(Tool::Ours, &db, &via, "");
    held.wait_hit();

    let mut writer = Writer::start(Duration::from_millis(1), move || {
        app.update(50);
        true
    });
    await_wal_restarts(&db, 3);
    writer.stop();

    drop(held);
    sidecar.ack();
    sb.assert_restores(&db, &replica);
}

#[test]
fn an_application_that_locks_everybody_out_is_named_as_the_likely_cause() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    let mut app = App::open_with(&db, "PRAGMA locking_mode = EXCLUSIVE");
    app.commit();
    let sidecar = sb.spawn_replicate(Tool::Ours, &db, &replica, "    busy-timeout: 10ms");
    sidecar.wait_for_log("locking_mode=EXCLUSIVE");
    drop(app);
    wait_until("an acknowledgement", || sidecar.try_ack(30).is_ok());
    sb.assert_restores(&db, &replica);
}
