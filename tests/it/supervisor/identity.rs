//! Whose sidecar it is, and whose lease.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use super::fixture::{Checkout, assert_confirms, rename};
use crate::support::*;

#[test]
fn a_rename_changes_nothing_between_writes_or_during_a_session() {
    let sb = Sandbox::new();
    rename(&sb, "first");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let pid = a.pid();

    rename(&sb, "second");
    a.insert().ok();
    let (mut session, ready) = a.session();
    assert_eq!(ready["sidecarPid"], pid);
    assert_eq!(a.store.get_json("_control/writer/fence-000000000003")["hostname"], "second");

    rename(&sb, "third");
    a.commit();
    assert_confirms(&mut session);
    assert_eq!((a.pid(), &a.presence()["hostname"]), (pid, &json!("first")));

    // The session keeps the identity that it began with, and its new sidecar has the new name.
    a.kill_sidecar();
    a.commit();
    assert_confirms(&mut session);
    assert_eq!(a.presence()["hostname"], "third");
    assert_eq!(a.published_rows(), 3);
}

#[test]
fn a_holder_that_crashed_before_a_rename_is_taken_over_only_by_its_own_checkout() {
    let sb = Sandbox::new();
    rename(&sb, "old");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    a.session().0.kill();

    rename(&sb, "new");
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    let impatient = |write: Cmd| write.env("SWAMP_LOCK_TIMEOUT_MS", "0").run();
    impatient(b.insert()).assert_code(75).assert_says("@old").assert_says("writer_busy");
    impatient(a.insert()).assert_ok();
}

#[test]
fn another_owners_sidecar_is_named_and_neither_used_nor_killed() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let (pid, own) = (a.pid(), a.presence());
    let forge = |changes: &[(&str, Value)]| {
        let mut presence = own.clone();
        for (field, value) in changes {
            *presence.pointer_mut(field).unwrap() = value.clone();
        }
        a.set_presence(&presence);
    };
    // A mark would have any sidecar of ours replaced.
    let mark = a.shared(&format!("replace-{pid}"));
    fs::write(&mark, "").unwrap();
    for (changes, who) in [
        (vec![("/uid", json!(4242))], "uid 4242"),
        (vec![("/process/host", json!("box#pid:[77]"))], "pid namespace (pid:[77])"),
        (vec![("/process/bootId", json!("boot-id:other"))], "another machine"),
        (vec![("/process", json!("legacy")), ("/hostname", json!("far"))], "on far"),
    ] {
        forge(&changes);
        for refused in [a.insert().run(), a.local("shutdown").run()] {
            refused.assert_code(1).assert_says(who).assert_says(&format!("pid {pid}"));
            refused.assert_says("datastore_v3_replication_unavailable");
        }
    }
    fs::remove_file(mark).unwrap();

    forge(&[("/process", json!("legacy"))]);
    a.insert().ok();
    assert_eq!((a.pid(), a.published_rows()), (pid, 1));
}

#[test]
fn a_recycled_pid_is_never_signalled_and_a_reboots_record_binds_nobody() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let mut stale = a.presence();
    a.kill_sidecar();
    // Only its start time tells it from the sidecar.
    let mut bystander = sb
        .command("sh")
        .args(["-c", "read line", "__swamp_v3_replication_supervisor", "--db"])
        .arg(&a.db)
        .args(["--private-root", "/nowhere"])
        .spawn();
    stale["supervisorPid"] = bystander.pid().into();
    stale["litestreamPid"] = bystander.pid().into();
    a.set_presence(&stale);
    fs::write(a.shared(&format!("replace-{}", bystander.pid())), "").unwrap();

    let lock = a.lock_file("supervisor.lock");
    lock.lock().unwrap();
    a.local("status").run().assert_code(1).assert_says("another start time");
    let mut write = a.insert().spawn();
    wait_until("the write to look at the sidecar", || {
        a.is_locked("use.lock") || !write.is_running()
    });
    std::thread::sleep(Duration::from_millis(300));
    assert!(write.is_running(), "it waits for whoever holds the lock");
    lock.unlock().unwrap();
    write.wait().assert_ok();

    a.kill_sidecar();
    stale["process"]["bootId"] = "boot-id:before".into();
    a.set_presence(&stale);
    a.insert().ok();
    assert!(bystander.is_running());
    assert_eq!(a.published_rows(), 2);
}

#[test]
fn every_spelling_of_a_path_finds_the_one_sidecar() {
    let sb = Sandbox::new();
    let store = sb.backend(Kind::Folder).at("data \"störe\" $HOME");
    let real = Checkout::at(&sb, &store, "my --lineage 2 données/日本 #1: 'x'.db");
    real.sql("create table t(x)").ok();
    let pid = real.pid();
    std::os::unix::fs::symlink(real.db.parent().unwrap(), sb.path("folder")).unwrap();
    std::os::unix::fs::symlink(&real.db, sb.path("link.db")).unwrap();
    for spelling in ["link.db", "folder/../folder/日本 #1: 'x'.db"] {
        Checkout::at(&sb, &store, spelling).insert().ok();
    }
    assert_eq!((real.pid(), real.published_rows()), (pid, 2));
    sb.sidecar(["shutdown", "--db", "link.db"]).ok().assert_says(&format!("pid {pid}"));
}
