//! Which state a restore takes, and from where.

use std::time::UNIX_EPOCH;

use super::*;
use crate::support::keys::{ONE, TWO};

#[test]
fn every_store_restores_the_bytes_that_litestream_does() {
    let sandbox = Sandbox::new();
    let old = Old::written(&sandbox);
    let theirs = sandbox.path("theirs.db");
    litestream03::command(&sandbox)
        .args(["restore", "-o"])
        .arg(&theirs)
        .arg(old.replica.url())
        .ok();
    for kind in Kind::ALL.into_iter().chain(Kind::others()) {
        let replica = copy_of(&sandbox, &old.replica, kind);
        let before = replica.listing();
        let ours = sandbox.restore(Tool::Ours, &replica, &["-if-replica-exists"]);
        assert_same_bytes(&theirs, &ours);
        assert_same_rows(&old.app.path, &ours);
        assert_eq!(replica.listing(), before, "{kind:?}");
    }
}

#[test]
fn the_smallest_and_largest_pages_restore_after_the_database_has_shrunk() {
    for page_size in [512, 65536] {
        let sandbox = Sandbox::new();
        let pragmas = format!("PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = FULL");
        // More than one read of the snapshot, and more than one block of LZ4.
        App::open_with(sandbox.path("app.db"), &pragmas).grow_to(5 << 20);
        let Old { mut app, replica, config, .. } = Old::new(&sandbox, Kind::Folder, "");
        let writer = Writer::start(&sandbox, &config, &app);
        writer.after(&mut app, |app| app.execute("DELETE FROM records WHERE id % 9 > 0"));
        writer.after(&mut app, |app| app.insert(300));
        writer.stop();
        sandbox.assert_restores(&app.path, &replica);
    }
}

#[test]
fn a_time_or_an_index_gives_the_state_of_then() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let keys = replica.keys();
    let minute = |key: &String| keys.iter().position(|it| it == key).unwrap() as u64;
    keys.iter()
        .for_each(|key| set_time(&replica, key, UNIX_EPOCH + Duration::from_mins(minute(key))));
    // The files after it show when it was uploaded.
    touch(&replica, &states[0].1);
    for (rows, last) in &states[1..] {
        let time = format!("1970-01-01T00:{:02}:30Z", minute(last));
        assert_gives(&sandbox, &replica, &["-timestamp", &time], rows);
        assert_gives(&sandbox, &replica, &["-at", &time], rows);
    }
    assert_fails(&sandbox, &replica, &["-timestamp", "1970-01-01T00:00:00Z"], "does not exist");

    let theirs = sandbox.path("theirs.db");
    let flags = ["-generation", generation_of(&keys[0]), "-index", "1"];
    litestream03::command(&sandbox)
        .arg("restore")
        .args(flags)
        .arg("-o")
        .arg(&theirs)
        .arg(replica.url())
        .ok();
    assert_same_bytes(&theirs, sandbox.restore(Tool::Ours, &replica, &flags));
    assert_same_bytes(&theirs, sandbox.restore(Tool::Ours, &replica, &["-index", "00000001"]));
    restore(&sandbox, &sandbox.backend(Kind::Folder), &["-if-replica-exists", "-index", "1"])
        .0
        .assert_ok();
    assert_fails(&sandbox, &replica, &["-index", "ff"], "has no index 000000ff");
    assert_fails(&sandbox, &replica, &["-generation", "0123456789abcdef"], flags[1]);
    assert_fails(&sandbox, &replica, &["-txid", "0000000000000001"], "have no TXIDs");
    assert_fails(&sandbox, &replica, &["-index", "1", "-at", "latest"], "cannot use");
}

#[test]
fn a_snapshot_is_not_used_for_a_point_from_before_it() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let (first, (rows, segment)) = (&replica.keys()[0], &states[1]);
    // As when it was taken at the end of the second index.
    let image = sqlite::image(sandbox.restore(Tool::Ours, &replica, &["-index", "1"]));
    let snapshot = first.replace("00000000.snapshot", "00000001.snapshot");
    replica.put(&snapshot, compressed(&image));
    touch(&replica, &snapshot);
    let position = segment.rsplit_once('/').unwrap().1.trim_end_matches(".wal.lz4");
    let id = format!("0.3-{}-{position}", generation_of(first));
    let history = || sandbox.sidecar(["history", "--replica", &replica.url()]).ok().stdout;
    assert!(history().contains(&id));
    assert_gives(&sandbox, &replica, &["-at", &id], rows);

    replica.delete(first);
    assert!(!history().contains(&id));
    assert_fails(&sandbox, &replica, &["-at", &id], "no snapshot from that early");
}

#[test]
fn an_earlier_generation_comes_back_only_by_name() {
    let sandbox = Sandbox::new();
    let mut old = Old::new(&sandbox, Kind::Folder, "");
    old.write(&sandbox, 1);
    let (earlier, last) = old.states.pop().unwrap();
    let name = generation_of(&last);
    old.reopen();
    old.app.insert(100);
    old.reopen();
    old.write(&sandbox, 0);
    let Old { app, replica, .. } = old;
    assert_gives(&sandbox, &replica, &["-generation", &name.to_uppercase()], &earlier);

    for part in [last.clone(), format!("{name}/snapshots")] {
        touch(&replica, &part);
        sandbox.assert_restores(&app.path, &replica);
    }
    // As a copy of the replica can leave it.
    touch(&replica, name);
    assert_fails(&sandbox, &replica, &[], "restore one with -generation");
}

#[test]
fn an_encrypted_replica_takes_the_keys_in_its_config() {
    let sandbox = Sandbox::new();
    let age = format!("age: {{identities: [{}], recipients: [{}]}}", ONE.secret, ONE.public);
    App::open(sandbox.path("app.db")).grow_to(3 << 19);
    let mut old = Old::new(&sandbox, Kind::Folder, &age);
    old.write(&sandbox, 1);
    assert!(old.replica.get(&old.states[0].1).unwrap().starts_with(b"age-encryption.org"));
    old.command(&sandbox, "restore -o by-config.db").arg(&old.app.path).ok();
    assert_same_rows(&old.app.path, sandbox.path("by-config.db"));

    sandbox.write_file("one.key", ONE.file());
    sandbox.write_file("two.key", TWO.file());
    assert_fails(&sandbox, &old.replica, &["-if-replica-exists"], "no identity was given");
    assert_fails(&sandbox, &old.replica, &["-age-identity", "two.key"], "wrong key");
    old.app.step();
    old.upgrade(&sandbox).assert_ok();
    assert_gives(
        &sandbox,
        &old.replica,
        &["-age-identity", "one.key"],
        &sqlite::rows(&old.app.path),
    );
}

#[test]
fn of_several_replicas_the_one_that_got_furthest_is_taken() {
    let sandbox = Sandbox::new();
    let mut app = App::open(sandbox.path("app.db"));
    let [near, far] = [(); 2].map(|()| sandbox.backend(Kind::Folder));
    let replicas =
        [(&near, "name: near"), (&far, "name: far")].map(|it| litestream03::replica(it.0, it.1));
    let config =
        sandbox.write_file("old.yml", litestream03::config(&app.path, &replicas.join(", ")));
    let writer = Writer::start(&sandbox, &config, &app);
    for _ in 0..2 {
        app.step();
        ["near", "far"].iter().for_each(|name| writer.wait_for(&app, &["-replica", name]));
    }
    writer.stop();
    near.delete(&segments(&near).pop().unwrap());
    touch(&near, "");
    let restore = |output: &str| {
        let run = sandbox
            .sidecar(["restore", "-json", "-config", "old.yml", "-o", output])
            .arg(&app.path)
            .ok();
        assert_same_rows(&app.path, sandbox.path(output));
        run.json()
    };
    assert_eq!(restore("before.db")["replica_name"], "far");
    sandbox.sidecar(["replicate", "-once", "-config", "old.yml"]).ok();
    assert_ne!(restore("after.db")["txid"], "");
}
