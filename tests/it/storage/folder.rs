//! What only a folder has: modes, links and temporary files.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use futures::channel::mpsc;
use futures::{SinkExt, StreamExt};
use store::{Folder, Location, Put, RetryPolicy, Store, Written};

use super::WHOLE;
use crate::support::*;

#[tokio::test]
async fn reading_creates_nothing_and_no_key_leaves_the_folder() {
    let sandbox = Sandbox::new();
    let root = sandbox.path("replica");
    let store = Folder::new(&root);
    assert_eq!(store.list("a/").await, Ok(vec![]));
    assert_eq!(store.get("a/b", WHOLE).await, Ok(None));
    store.delete(&["a/b".into()]).await.unwrap();
    assert!(!root.exists());

    let precious = sandbox.write_file("home/precious", "x");
    for key in ["../home/precious", precious.to_str().unwrap()] {
        store.put(key, "y".into(), Put::OVERWRITE).await.unwrap_err();
    }
    fs::create_dir(&root).unwrap();
    symlink(sandbox.path("home"), root.join("link")).unwrap();
    store.delete(&["link/precious".into()]).await.unwrap_err();
    assert_eq!(fs::read(&precious).unwrap(), b"x");
    assert!(Folder::new(&precious).list("").await.unwrap_err().message.contains("precious"));
}

#[tokio::test]
async fn files_take_the_mode_of_their_database_and_copies_are_links() {
    let sandbox = Sandbox::new();
    let (root, database) = (sandbox.path("replica"), sandbox.write_file("app.db", ""));
    let store = Location::folder(&root).like(&database).open(RetryPolicy::Long);
    for mode in [0o600, 0o660] {
        fs::set_permissions(&database, Permissions::from_mode(mode)).unwrap();
        assert_eq!(store.put("a/x", "x".into(), Put::OVERWRITE).await, Ok(Written::Stored));
        assert_eq!(fs::metadata(root.join("a/x")).unwrap().mode() & 0o777, mode);
    }
    store.copy(&store.list("").await.unwrap()[0], "b/c/x").await.unwrap();
    assert_eq!(fs::metadata(root.join("b/c/x")).unwrap().nlink(), 2);
    store.delete(&["a/x".into(), "b/c/x".into()]).await.unwrap();
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[tokio::test]
async fn the_temporary_file_of_a_dead_writer_goes_and_that_of_a_live_one_stays() {
    let sandbox = Sandbox::new();
    let (root, store) = (sandbox.path("replica"), Folder::new(sandbox.path("replica")));
    let (mut feed, content) = mpsc::channel(0);
    let meanwhile = async {
        feed.send(Ok("slow".into())).await.unwrap();
        let dead = sandbox.write_file("replica/a/.swamp-sidecar-dead.tmp", "half");
        assert_eq!(store.children("").await, Ok(vec![]));
        assert_eq!(
            Folder::new(&root).put("a/y", "y".into(), Put::CREATE).await,
            Ok(Written::Stored)
        );
        assert!(!dead.exists());
        drop(feed);
    };
    let (written, ()) =
        tokio::join!(store.put_chunks("a/x", content.boxed(), Put::CREATE), meanwhile);
    assert_eq!(written, Ok(Written::Stored));
    assert_eq!(fs::read_dir(root.join("a")).unwrap().count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_survives_the_removal_of_its_empty_directory() {
    let sandbox = Sandbox::new();
    let workers = (0..4).map(async |worker| {
        let (store, key) = (Folder::new(sandbox.path("replica")), format!("a/b/{worker}"));
        for _ in 0..100 {
            assert_eq!(store.put(&key, "x".into(), Put::CREATE).await, Ok(Written::Stored));
            assert!(store.list("").await.unwrap().iter().any(|entry| entry.key == key));
            store.delete(std::slice::from_ref(&key)).await.unwrap();
        }
    });
    futures::future::join_all(workers).await;
}

/// As on a FUSE mount that has neither no-replace renames nor hard links.
#[test]
fn a_mount_without_create_only_takes_replicate_and_refuses_write_under_strace() {
    let sandbox = Sandbox::new();
    let (place, mut app) = (sandbox.backend(Kind::Folder), App::open(sandbox.path("app.db")));
    app.commit();
    let on_the_mount = |words: &str| {
        let faults = "-einject=renameat2:error=EINVAL -einject=linkat:error=EPERM";
        let strace =
            sandbox.command("strace").args(["-f", "-o", "/dev/null", "-etrace=renameat2,linkat"]);
        strace.args(faults.split(' ')).arg(Tool::Ours.path()).args(words.split(' '))
    };
    on_the_mount("replicate -once app.db").arg(place.url()).ok().assert_says("create-only");
    sandbox.assert_restores("app.db", &place);

    let datastore = place.with_prefix("datastore");
    let write = on_the_mount("write --db copy.db --replica").arg(datastore.url());
    write.args(["--", "touch", "ran"]).run().assert_code(1).assert_says("bucket_lacks_create_only");
    assert!(datastore.keys().is_empty() && !sandbox.path("ran").exists());
}

#[tokio::test]
async fn a_failure_keeps_the_systems_error() {
    let sandbox = Sandbox::new();
    let store = Folder::new(sandbox.write_file("file", ""));
    let error = store.put("a/b", "x".into(), Put::CREATE).await.unwrap_err();
    assert_eq!(
        error.find_source::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::NotADirectory
    );
}
