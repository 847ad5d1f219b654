//! Every commit is captured, whatever the application and the sidecar's life do.

use std::fs;
use std::time::Duration;

use walkdir::WalkDir;

use super::scene::*;
use crate::support::*;

const MODES: [&str; 4] = ["PASSIVE", "FULL", "RESTART", "TRUNCATE"];
const MILLISECOND: Duration = Duration::from_millis(1);

/// After this the WAL shows only a small write, and the large one before it is in the database file.
fn hide_a_write_behind_a_checkpoint(app: &mut App, mode: &str) {
    app.update(40);
    app.checkpoint(mode);
    app.execute("INSERT INTO notes(body) VALUES ('after the checkpoint')");
}

#[test]
fn checkpoint_while_the_sidecar_is_down() {
    for ending in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut scene = Scene::new(Kind::Folder);
        let mut replicator = scene.start("");
        for mode in MODES {
            scene.steps(&replicator, 5);
            replicator.signal(ending);
            replicator.wait();
            hide_a_write_behind_a_checkpoint(&mut scene.app, mode);
            replicator = scene.start("");
            replicator.ack();
            scene.assert_equal();
        }
    }
}

#[test]
fn checkpoint_while_the_sidecar_is_frozen() {
    let mut scene = Scene::new(Kind::Folder);
    let replicator = scene.start("");
    for mode in MODES {
        scene.steps(&replicator, 2);
        replicator.signal(Signal::SIGSTOP);
        for _ in 0..3 {
            hide_a_write_behind_a_checkpoint(&mut scene.app, mode);
        }
        replicator.signal(Signal::SIGCONT);
        replicator.ack();
        scene.assert_equal();
    }
}

#[test]
fn checkpoint_while_the_sidecar_of_a_write_is_down() {
    let mut scene = Scene::new(Kind::S3);
    let Scene { app, sandbox, replica } = &mut scene;
    let write = || sandbox.on_copy("write", "app/app.db", replica).arg("--stdio").spawn();
    for mode in MODES {
        let mut turn = write();
        let ready: serde_json::Value = serde_json::from_str(&turn.next_line()).unwrap();
        let sidecar = ready["sidecarPid"].as_u64().expect("a sidecar") as u32;
        signal(sidecar, Signal::SIGKILL);
        wait_until("the sidecar's death", || !is_running(sidecar));
        hide_a_write_behind_a_checkpoint(app, mode);
        turn.close_stdin();
        turn.wait().assert_ok();
        sandbox.on_copy("read", "reader/app.db", replica).ok();
        assert_same_rows(&app.path, sandbox.path("reader/app.db"));
    }
}

#[test]
fn repeated_crashes() {
    side_by_side([Kind::Folder, Kind::S3], |kind| {
        let scene = Scene::new(kind);
        let mut writer = ledger::start(&scene.app.path, MILLISECOND);
        for round in 0..15 {
            // Frequent uploads, so that the kill often finds one in flight.
            let mut replicator = scene.start("sync-interval: 1ms");
            let committed = writer.advance(20);
            replicator.ack();
            writer.advance(round * 3);
            replicator.kill();
            ledger::assert_reaches(scene.restore(), committed);
            writer.advance(100);
        }
        writer.stop();
        let mut replicator = scene.start("");
        replicator.ack();
        replicator.stop().assert_ok();
        scene.assert_equal();

        let known = ["node", "origins", "pages", "status.json", "create-only.json"];
        let files = WalkDir::new(scene.state_dir()).min_depth(1).into_iter().flatten();
        let local: Vec<_> =
            files.filter(|file| known.iter().all(|&name| file.file_name() != name)).collect();
        let strays: Vec<_> =
            scene.replica.keys().into_iter().filter(|key| !key.ends_with(".ltx")).collect();
        assert!(local.len() <= 1 && strays.len() <= 1, "files pile up: {local:?} {strays:?}");
    });
}

#[test]
fn writer_racing_the_checkpoint() {
    let scene = Scene::new(Kind::Folder);
    // A checkpoint is due every few commits instead of every few hundred.
    let replicator = scene.start("    min-checkpoint-page-count: 20\nsync-interval: 5ms");
    let mut writer = ledger::start_with_timeout(&scene.app.path, MILLISECOND, Duration::ZERO);
    let mut generations = std::collections::BTreeSet::new();
    for _ in 0..20 {
        let committed = writer.advance(300);
        replicator.ack();
        ledger::assert_reaches(scene.restore(), committed);
        generations.insert(salts(&scene));
    }
    writer.stop();
    replicator.ack();
    scene.assert_equal();
    assert!(generations.len() >= 10, "the WAL restarted in only {} rounds", generations.len());
}

/// They change when the WAL restarts. SQLite locks nothing in this file, so it may be read here.
fn salts(scene: &Scene) -> Option<Vec<u8>> {
    fs::read(scene.wal()).unwrap().get(16..24).map(<[u8]>::to_vec)
}

#[test]
fn wal_reused_at_the_same_size() {
    let mut scene = Scene::new(Kind::Folder);
    let replicator = scene.start("");
    replicator.ack();
    let first = salts(&scene);
    scene.app.insert(4000);
    wait_until("the WAL to restart", || {
        scene.steps(&replicator, 1);
        salts(&scene) != first
    });
    let size = scene.wal_bytes();
    for _ in 0..3 {
        scene.steps(&replicator, 1);
        scene.assert_equal();
    }
    assert_eq!(scene.wal_bytes(), size, "the new commits overwrote old frames");
}

#[test]
fn rollback_of_a_large_transaction() {
    let mut scene = Scene::with_pragmas(Kind::Folder, "PRAGMA cache_size = 5");
    let mut replicator = scene.start("");
    for restart in [false, true] {
        let txid = scene.steps(&replicator, 2);
        let wal_before = scene.wal_bytes();
        scene.app.execute(
            "BEGIN; UPDATE records SET body = 'uncommitted';
             INSERT INTO notes(body) VALUES (hex(randomblob(1000000)))",
        );
        assert!(
            restart || scene.wal_bytes() > wal_before + 1_000_000,
            "the transaction spills into the WAL"
        );
        if restart {
            replicator.kill();
            replicator = scene.start("");
        }
        assert_eq!(replicator.ack(), txid, "nothing was committed, so nothing ships");
        scene.assert_equal();
        scene.app.execute("ROLLBACK");
        scene.steps(&replicator, 1);
        scene.assert_equal();
    }
}

#[test]
fn shrink_and_regrow() {
    let pragmas =
        ["", "PRAGMA auto_vacuum = FULL", "PRAGMA page_size = 512", "PRAGMA page_size = 65536"];
    side_by_side(pragmas, |pragmas| {
        let mut scene = Scene::with_pragmas(Kind::Folder, pragmas);
        let mut replicator = scene.start("");
        for (size, shrink) in [(2_000_000, "VACUUM"), (1_000_000, ""), (1_500_000, "VACUUM")] {
            scene.app.grow_to(size);
            replicator.ack();
            scene.assert_equal();
            scene.app.execute(&format!("DELETE FROM records WHERE id % 10 != 0; {shrink}"));
            replicator.ack();
            scene.assert_equal();
        }
        // Both within one file.
        scene.app.execute("DELETE FROM records; VACUUM");
        scene.app.grow_to(1_200_000);
        let txid = replicator.ack();
        scene.assert_equal();

        replicator.stop().assert_ok();
        let replicator = scene.start(QUICK_CLEANUP);
        scene.step_past_cleanup_of(&replicator, txid);
        scene.assert_equal();
        assert_same_bytes(
            &scene.app.path,
            scene.sandbox.restore(Tool::Litestream, &scene.replica, &[]),
        );
    });
}

#[test]
fn slow_base_image_under_load() {
    for kind in [Kind::S3, Kind::Gcs] {
        let (mut scene, proxy) = Scene::proxied(kind);
        let mut writer = ledger::start(&scene.app.path, MILLISECOND);
        // More than the upload buffers, so that the last pages are read long after the first.
        scene
            .app
            .execute("CREATE TABLE ballast(x); INSERT INTO ballast VALUES (randomblob(40000000))");
        scene.app.execute("CREATE TABLE last(x); INSERT INTO last VALUES (0)");
        scene.app.checkpoint("TRUNCATE");
        let held = proxy.rule(When::upload(), Fault::HoldBefore);
        let replicator = scene.start("");
        held.wait_hit();
        for mode in MODES {
            writer.advance(200);
            scene.app.execute("BEGIN IMMEDIATE; UPDATE last SET x = x + 1; INSERT INTO notes(body) VALUES ('x'); COMMIT");
            scene.app.checkpoint(mode);
        }
        held.release();
        writer.stop();
        scene.app.step();
        recovers(&replicator);

        let base = format!("{:016x}", last_txid(&scene.replica.ltx_keys(9)[0]));
        let image = scene.sandbox.restore(Tool::Ours, &scene.replica, &["-txid", &base]);
        ledger::assert_reaches(&image, 0);
        let count = |sql| sqlite::query(&image, sql);
        assert_eq!(
            count("SELECT x FROM last"),
            count("SELECT count(*) FROM notes WHERE body = 'x'")
        );
        assert_same_bytes(&scene.app.path, scene.restore());
    }
}

#[test]
fn very_short_life_of_a_child() {
    let scene = Scene::new(Kind::S3);
    for (db, status) in [("app/app.db", 0), ("app/app.db", 7), ("made-by-the-child.db", 0)] {
        let replica = scene.replica.at(db);
        let sql = "create table if not exists t(x); insert into t values(random())";
        let child =
            format!("sh -c 'sqlite3 -cmd \".timeout 60000\" {db} \"{sql}\"; exit {status}'");
        scene
            .sandbox
            .sidecar(["replicate", "-exec", &child, db, &replica.url()])
            .run()
            .assert_code(status);
        scene.sandbox.assert_restores(db, &replica);
    }
}

#[test]
fn very_short_life_by_a_signal() {
    let (mut scene, proxy) = Scene::proxied(Kind::S3);
    proxy.set_latency(Duration::from_millis(20));
    for delay in [0, 2, 5, 10, 20, 40, 80] {
        scene.app.step();
        let mut replicator =
            scene.sandbox.spawn_replicate(Tool::Ours, &scene.app.path, &scene.replica, "");
        std::thread::sleep(MILLISECOND * delay);
        if replicator.stop().status.success() {
            scene.assert_equal();
        }
    }
    // Once the socket answers, the signal is handled.
    scene.app.step();
    scene.start("").stop().assert_ok();
    scene.assert_equal();

    let mut replicator = scene.start("shutdown-sync-timeout: 1s");
    proxy.down();
    scene.app.step();
    replicator.stop().assert_code(1);
}

#[test]
fn bookkeeping_tables_dropped() {
    let mut scene = Scene::new(Kind::Folder);
    let schema = |scene: &Scene| sqlite::query(&scene.app.path, "SELECT * FROM sqlite_schema");
    let untouched = schema(&scene);
    // We make none, but a database that Litestream has replicated comes with two.
    scene.sandbox.litestream(["replicate", "-once", "app/app.db", &scene.replica.url()]).ok();
    let replicator = scene.start("    min-checkpoint-page-count: 50");
    scene.steps(&replicator, 1);
    scene.app.execute("DROP TABLE _litestream_seq; DROP TABLE _litestream_lock");
    scene.steps(&replicator, 20);
    scene.assert_equal();
    assert_eq!(schema(&scene), untouched);
}
