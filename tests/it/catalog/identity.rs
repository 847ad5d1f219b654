//! The database, or the state beside it, is not the one that was there before.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use walkdir::WalkDir;

use super::scene::*;
use crate::support::*;

const DB: &str = "app/app.db";

fn save_a_copy(scene: &Scene) -> PathBuf {
    scene.sandbox.write_file(scene.sandbox.fresh_path(".db"), sqlite::image(&scene.app.path))
}

fn remove_companions(db: &Path) {
    for suffix in ["-wal", "-shm"] {
        let _ = fs::remove_file(sqlite::companion(db, suffix));
    }
}

#[test]
fn file_replaced_while_running() {
    for how in ["mv", "cp"] {
        let mut scene = Scene::new(Kind::Folder);
        let replicator = scene.start("");
        scene.steps(&replicator, 2);
        let older = save_a_copy(&scene);
        scene.steps(&replicator, 3);
        let rows = sqlite::rows(&scene.app.path);
        scene.while_closed(|sandbox| {
            remove_companions(&sandbox.path(DB));
            sandbox.command(how).arg(&older).arg(DB).ok();
        });
        for _ in 0..3 {
            scene.app.step();
            assert!(replicator.try_ack(30).is_err());
        }
        assert_warns(&replicator, "-allow-bury");
        sqlite::assert_rows(&rows, scene.restore());
    }
}

#[test]
fn file_deleted_while_running() {
    let mut scene = Scene::new(Kind::Folder);
    let replicator = scene.start("");
    scene.steps(&replicator, 2);
    let saved = save_a_copy(&scene);
    scene.while_closed(|sandbox| {
        remove_companions(&sandbox.path(DB));
        fs::remove_file(sandbox.path(DB)).unwrap();
        assert!(replicator.try_ack(5).is_err(), "there is no database to acknowledge");
        assert!(!sandbox.path(DB).exists(), "the sidecar does not create one");
        fs::rename(&saved, sandbox.path(DB)).unwrap();
    });
    scene.app.step();
    recovers(&replicator);
    scene.assert_equal();
}

#[test]
fn file_replaced_while_stopped() {
    for (unrelated, old_wal) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut scene = Scene::new(Kind::Folder);
        let mut other = match unrelated {
            true => sqlite::image(&Scene::new(Kind::Folder).app.path),
            false => sqlite::image(&scene.app.path),
        };
        scene.start("").ack();
        // The WAL that the sidecar last saw holds page 1 alone. All else comes from the file.
        scene.app.update(40);
        assert!(scene.app.checkpoint("TRUNCATE"));
        scene.app.execute("PRAGMA user_version = 1");
        let mut replicator = scene.start("");
        let before = replicator.ack();
        replicator.kill();
        let wal = fs::read(scene.wal()).unwrap();
        other.resize(other.len().max(scene.app.size() as usize), 0);

        let Scene { app, replica, sandbox } = scene;
        drop(app);
        let db = sandbox.write_file(DB, other);
        if old_wal {
            fs::write(sqlite::companion(&db, "-wal"), wal).unwrap();
        }
        // A foreign WAL can leave the tables damaged. The replica has what SQLite reads, even so.
        let connection = rusqlite::Connection::open(&db).unwrap();
        connection.busy_timeout(PATIENCE).unwrap();
        connection.execute_batch("PRAGMA user_version = 2").unwrap();
        let files = replica.listing();
        let once = sandbox.sidecar(["replicate", "-once", DB, &replica.url()]);
        once.run().assert_code(1).assert_says("-allow-bury");
        assert_eq!(replica.listing(), files);

        let replicator = sandbox.replicate(Tool::Ours, &db, &replica, "allow-bury: true");
        assert!(replicator.ack() > before);
        assert_same_bytes(&db, sandbox.restore(Tool::Ours, &replica, &[]));
    }
}

#[test]
fn whole_disk_rolled_back() {
    for kind in Kind::ALL {
        let mut scene = Scene::new(kind);
        let mut replicator = scene.start("");
        scene.steps(&replicator, 3);
        replicator.stop().assert_ok();
        scene.sandbox.command("cp").args(["-R", "app", "saved"]).ok();
        let mut replicator = scene.start("");
        let before = scene.steps(&replicator, 3);
        let (files, rows) = (scene.replica.listing(), sqlite::rows(&scene.app.path));
        replicator.kill();

        scene.while_closed(|sandbox| {
            sandbox.command("sh").args(["-c", "rm -r app && mv saved app"]).ok();
        });
        let replicator = scene.start("");
        replicator.wait_for_log("has been caught up");
        sqlite::assert_rows(&rows, &scene.app.path);
        assert!(scene.steps(&replicator, 1) > before);
        scene.assert_equal();
        let now = scene.replica.listing();
        assert!(
            files.iter().all(|(key, object)| now.get(key) == Some(object)),
            "a TXID was used twice"
        );
        let old = scene.sandbox.restore(
            Tool::Ours,
            &scene.replica,
            &["-txid", &format!("{before:016x}")],
        );
        sqlite::assert_rows(&rows, old);
    }
}

#[test]
fn local_state_deleted() {
    side_by_side(
        [("rm", true), ("rm", false), ("reset", true), ("reset", false)],
        |(how, running)| {
            let mut scene = Scene::new(Kind::Folder);
            let mut replicator = scene.start(QUICK_CLEANUP);
            let mut last = scene.steps(&replicator, 4);
            if !running {
                replicator.stop().assert_ok();
            }
            match how {
                "rm" => scene.sandbox.command("rm").arg("-r").arg(scene.state_dir()).ok(),
                _ => scene.sandbox.sidecar(["reset", DB]).ok(),
            };
            if !running {
                scene.app.step();
                replicator = scene.start(QUICK_CLEANUP);
            }
            for _ in 0..5 {
                let txid = scene.steps(&replicator, 1);
                assert!(txid > last, "{txid} follows {last}");
                last = txid;
                scene.assert_equal();
            }
            scene.step_past_cleanup_of(&replicator, last);
            replicator.stop().assert_ok();
            scene.steps(&scene.start(QUICK_CLEANUP), 1);
            scene.assert_equal();
        },
    );
}

#[test]
fn local_state_torn() {
    let tears: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.fill(0xff),
        |bytes| bytes.iter_mut().rev().step_by(97).for_each(|byte| *byte ^= 1),
    ];
    let mut scene = Scene::new(Kind::Folder);
    let mut replicator = scene.start("");
    for tear in tears {
        scene.steps(&replicator, 2);
        replicator.kill();
        let files = WalkDir::new(scene.state_dir())
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        let files: Vec<_> = files.map(walkdir::DirEntry::into_path).collect();
        assert!(!files.is_empty());
        for file in files {
            let mut bytes = fs::read(&file).unwrap();
            tear(&mut bytes);
            fs::write(file, bytes).unwrap();
        }
        scene.app.step();
        replicator = scene.start("");
        replicator.ack();
        scene.assert_equal();
    }
}

#[test]
fn empty_database_over_a_good_replica() {
    side_by_side(
        [(Kind::Folder, "rm -r app"), (Kind::S3, "rm -r app"), (Kind::Folder, "rm app/app.db*")],
        |(kind, loss)| {
            let mut scene = Scene::new(kind);
            let mut replicator = scene.start("");
            scene.steps(&replicator, 3);
            replicator.stop().assert_ok();
            let (files, rows) = (scene.replica.listing(), sqlite::rows(&scene.app.path));
            scene.while_closed(|sandbox| drop(sandbox.command("sh").args(["-c", loss]).ok()));

            let hasty = format!("{QUICK_CLEANUP}\nsnapshot: {{interval: 500ms, retention: 500ms}}");
            let replicator = scene.sandbox.spawn_replicate(Tool::Ours, DB, &scene.replica, &hasty);
            assert_warns(&replicator, "restore");
            assert!(replicator.try_ack(5).is_err());
            // Long enough for every file to have expired.
            std::thread::sleep(Duration::from_secs(2));
            drop(replicator);
            let once = [
                "replicate",
                "-once",
                "-force-snapshot",
                "-enforce-retention",
                DB,
                &scene.replica.url(),
            ];
            scene.sandbox.sidecar(once).run().assert_code(1).assert_says("restore");
            assert_eq!(scene.replica.listing(), files);
            sqlite::assert_rows(&rows, scene.restore());
        },
    );
}

#[test]
fn empty_database_over_a_good_datastore() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    sandbox.write_sql(DB, &datastore, "create table t(x); insert into t values('history')").ok();
    sandbox.sidecar(["shutdown", "--db", DB]).ok();
    // The records beside the copy still say that it is current.
    sandbox
        .command("sh")
        .args(["-c", "rm app/app.db* && sqlite3 app/app.db 'create table t(x)'"])
        .ok();
    sandbox.write_sql(DB, &datastore, "insert into t values('new')").run();
    let rows = sandbox.read_sql("reader/app.db", &datastore, "select x from t").ok().stdout;
    assert!(rows.starts_with("history\n"), "the history is buried under {rows:?}");
}

#[test]
fn two_databases_one_replica_path() {
    for kind in Kind::ALL {
        let mut scene = Scene::new(kind);
        let mut other = App::open(scene.sandbox.path("other/app.db"));
        other.grow_to(scene.app.size());
        let first = scene.start("");
        scene.steps(&first, 1);
        let second = scene.sandbox.spawn_replicate(Tool::Ours, &other.path, &scene.replica, "");
        assert_warns(&second, "would bury");
        for _ in 0..3 {
            other.step();
            assert!(second.try_ack(60).is_err());
            scene.steps(&first, 1);
            scene.assert_equal();
        }
    }
}

#[test]
fn two_sidecars_one_database() {
    for ending in [Signal::SIGTERM, Signal::SIGKILL] {
        let scene = Scene::new(Kind::S3);
        let mut writer = ledger::start(&scene.app.path, Duration::from_millis(2));
        let mut first = scene.start(QUICK_CLEANUP);
        first.ack();
        let second = scene.start(QUICK_CLEANUP);
        assert_warns(&second, "another sidecar");
        assert_shows_stall(&second, "another sidecar");
        for _ in 0..3 {
            let committed = writer.advance(100);
            first.ack();
            ledger::assert_reaches(scene.restore(), committed);
        }
        first.signal(ending);
        first.wait();
        writer.advance(100);
        writer.stop();
        recovers(&second);
        scene.assert_equal();
    }
}
