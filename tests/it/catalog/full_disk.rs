//! A real filesystem of 12 MB runs out of space.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::scene::*;
use crate::support::*;

const NO_SPACE: &str = "No space left";

/// Runs the calling test again in a mount namespace of its own, where `test` gets a tmpfs.
fn with_small_disk(test: impl FnOnce(&Path)) {
    const DISK: &str = "TEST_SMALL_DISK";
    if let Some(disk) = std::env::var_os(DISK) {
        return test(Path::new(&disk));
    }
    let sandbox = Sandbox::new();
    let script = r#"mkdir "$TEST_SMALL_DISK" && mount -t tmpfs -o size=12m tmpfs "$TEST_SMALL_DISK" && exec "$@""#;
    sandbox
        .command("unshare")
        .args(["--mount", "--map-root-user", "sh", "-c", script, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().expect("the test's name")])
        .env(DISK, sandbox.path("disk"))
        .env("SWAMP_SIDECAR_BIN", peers::product())
        .env("TMPDIR", sandbox.dir())
        .deadline(PATIENCE * 2)
        .ok()
        .assert_says("1 passed");
}

/// Takes every free byte, and returns the file to remove.
fn fill(disk: &Path) -> PathBuf {
    let path = disk.join("filler");
    let mut file = File::create(&path).unwrap();
    let error =
        std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    path
}

fn scene_on(disk: &Path) -> Scene {
    let sandbox = Sandbox::new();
    let mut app = App::open(disk.join("app.db"));
    app.grow_to(400_000);
    Scene { app, replica: sandbox.backend(Kind::Folder), sandbox }
}

#[test]
fn replica_disk_full_on_tmpfs() {
    with_small_disk(|disk| {
        let mut scene = Scene::new(Kind::Folder);
        std::os::unix::fs::symlink(disk, scene.replica.folder()).unwrap();
        let replicator = scene.start("");
        scene.steps(&replicator, 3);
        let (acknowledged, files) = (sqlite::rows(&scene.app.path), scene.replica.ltx_keys(0));

        let filler = fill(disk);
        for _ in 0..2 {
            scene.app.step();
            assert!(replicator.try_ack(2).is_err(), "no acknowledgement while the disk is full");
        }
        assert_warns(&replicator, NO_SPACE);
        assert_shows_stall(&replicator, NO_SPACE);
        assert_eq!(scene.replica.ltx_keys(0), files);
        sqlite::assert_rows(&acknowledged, scene.restore());

        fs::remove_file(filler).unwrap();
        wait_until("it to recover unasked", || scene.replica.ltx_keys(0) != files);
        recovers(&replicator);
        scene.assert_equal();
    });
}

#[test]
fn datastore_disk_full_on_tmpfs() {
    with_small_disk(|disk| {
        let sandbox = Sandbox::new();
        let datastore = sandbox.backend(Kind::Folder);
        std::os::unix::fs::symlink(disk, datastore.folder()).unwrap();
        let write = |sql| sandbox.write_sql("a/commits.db", &datastore, sql);
        write("create table t(x); insert into t values('before')").ok();
        let filler = fill(disk);
        let refused = write("insert into t values('refused')").run();
        assert!(!refused.assert_says(NO_SPACE).status.success(), "{refused}");
        fs::remove_file(filler).unwrap();
        write("insert into t values('after')").ok();
        assert_eq!(
            sandbox.read_sql("b/commits.db", &datastore, "select x from t").ok().stdout,
            "before\nafter\n"
        );
    });
}

/// Nothing is staged on the local disk, so a full one does not even stall replication.
#[test]
fn local_disk_full_on_tmpfs() {
    with_small_disk(|disk| {
        let mut scene = scene_on(disk);
        let mut replicator = scene.start("    min-checkpoint-page-count: 10");
        scene.steps(&replicator, 3);
        replicator.signal(Signal::SIGSTOP);
        // A checkpoint of this commit would have to grow the database file.
        scene.app.insert(300);
        let filler = fill(disk);
        replicator.signal(Signal::SIGCONT);
        recovers(&replicator);
        scene.assert_equal();

        // Nor does it keep a sidecar from starting.
        replicator.kill();
        let replicator = scene.start("");
        recovers(&replicator);
        fs::remove_file(filler).unwrap();
        scene.steps(&replicator, 2);
        scene.assert_equal();
    });
}

#[test]
fn restore_onto_a_full_disk_on_tmpfs() {
    with_small_disk(|disk| {
        let scene = Scene::new(Kind::Folder);
        scene.app.execute("INSERT INTO notes(body) VALUES (randomblob(15000000))");
        scene.start("").ack();
        let output = disk.join("app.db");
        App::open(&output).step();
        let before = sqlite::rows(&output);

        let restore = scene
            .sandbox
            .sidecar(["restore", "-force", "-o"])
            .arg(&output)
            .arg(scene.replica.url())
            .run();
        restore.assert_code(1).assert_says(NO_SPACE);
        sqlite::assert_rows(&before, &output);
        let files = walkdir::WalkDir::new(disk)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        assert_eq!(files.map(walkdir::DirEntry::into_path).collect::<Vec<_>>(), [output]);
    });
}

#[test]
fn less_free_space_than_the_database_on_tmpfs() {
    with_small_disk(|disk| {
        let mut scene = scene_on(disk);
        scene.sandbox.set_env("TMPDIR", disk.display().to_string());
        while scene.app.size() < 7_000_000 {
            scene.app.execute("INSERT INTO notes(body) VALUES (randomblob(500000))");
            scene.app.checkpoint("TRUNCATE");
        }
        let mut replicator = scene.start("");
        scene.steps(&replicator, 2);
        scene.assert_equal();
        replicator.stop().assert_ok();

        let datastore = scene.sandbox.backend(Kind::Folder);
        scene.sandbox.write_sql(&scene.app.path, &datastore, "create table t(x)").ok();
        scene.sandbox.on_copy("read", "reader.db", &datastore).ok();
        assert_same_rows(&scene.app.path, scene.sandbox.path("reader.db"));
        scene.sandbox.sidecar(["shutdown", "--db"]).arg(&scene.app.path).ok();
    });
}
