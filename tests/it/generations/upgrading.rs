//! Going on from Litestream 0.3 with its config and at its path.

use std::fs;

use super::*;

const BURIED: &str = "could bury that state";

fn now() -> String {
    jiff::Timestamp::now().to_string()
}

/// Replaces the application's database, and leaves the state folder.
fn replace_database(old: &mut Old, with: Option<&PathBuf>) {
    let path = old.app.path.clone();
    old.app.connection = rusqlite::Connection::open_in_memory().unwrap();
    fs::remove_file(&path).unwrap();
    with.iter().for_each(|copy| sqlite::copy(copy, &path));
    old.app = App::open(path);
}

#[test]
fn the_old_files_are_left_alone_and_a_touch_or_a_copy_does_not_bring_them_back() {
    for kind in [Kind::Folder, Kind::S3] {
        let sandbox = Sandbox::new();
        let more =
            "name: main, retention: 72h, snapshot-interval: 6h, retention-check-interval: 1h";
        let mut old = Old::new(&sandbox, kind, more);
        old.write(&sandbox, 1);
        let (before, then) = (old.replica.listing(), sqlite::rows(&old.app.path));
        let time = now();
        // No count of pages or checkpoints shows which side has this commit.
        old.app.execute("UPDATE notes SET body = upper(body)");
        old.upgrade(&sandbox).assert_ok();
        let Old { app, replica, .. } = &old;
        sandbox.assert_restores(&app.path, replica);
        assert_same_rows(&app.path, sandbox.restore(Tool::Litestream, replica, &[]));
        let mut after = replica.listing();
        after.retain(|key, _| key.starts_with("generations/"));
        assert_eq!(after, before);
        assert_gives(&sandbox, replica, &["-generation", generation_of(&old.states[0].1)], &then);
        if kind == Kind::Folder {
            assert_gives(&sandbox, replica, &["-timestamp", &time], &then);
            let read = |words: &[&str]| sandbox.sidecar(words).args(["--replica", &replica.url()]);
            read(&["history"]).ok().assert_says("restore -timestamp");
            read(&["query", "--at", &time, "SELECT 1"])
                .run()
                .assert_code(1)
                .assert_says("restore -timestamp");
            assert_gives(&sandbox, replica, &["-timestamp", &now()], &sqlite::rows(&app.path));
        }

        before.keys().for_each(|key| replica.put(key, replica.get(key).unwrap()));
        sandbox.assert_restores(&app.path, replica);
        old.upgrade(&sandbox).assert_ok();
    }
}

#[test]
fn an_empty_or_older_database_is_refused_until_that_is_asked_for() {
    let sandbox = Sandbox::new();
    let mut old = Old::written(&sandbox);
    let (before, latest) = (old.replica.listing(), sqlite::rows(&old.app.path));
    let older = sandbox.restore(Tool::Ours, &old.replica, &["-index", "1"]);
    for (with, is_written) in
        [(Some(&older), false), (Some(&older), true), (None, false), (None, true)]
    {
        replace_database(&mut old, with);
        is_written.then(|| old.app.step());
        old.upgrade(&sandbox).assert_code(1).assert_says(BURIED).assert_says("restore -force");
        assert_eq!(old.replica.listing(), before);
    }
    old.command(&sandbox, "replicate -once -allow-bury").ok();
    touch(&old.replica, "");
    sandbox.assert_restores(&old.app.path, &old.replica);
    assert_gives(&sandbox, &old.replica, &["-index", "2"], &latest);
}

#[test]
fn an_older_state_restored_into_the_same_file_is_refused_and_the_latest_goes_on() {
    let sandbox = Sandbox::new();
    let mut old = Old::written(&sandbox);
    old.command(&sandbox, "restore -force -index 1").arg(&old.app.path).ok().assert_says("kept as");
    old.upgrade(&sandbox).assert_code(1).assert_says(BURIED);
    old.command(&sandbox, "restore -force").arg(&old.app.path).ok();
    old.app.step();
    old.upgrade(&sandbox).assert_ok();
    sandbox.assert_restores(&old.app.path, &old.replica);
}

#[test]
fn the_database_that_it_replicated_goes_on_whatever_it_has_deleted_or_the_replica_has_lost() {
    for loses_a_segment in [false, true] {
        let sandbox = Sandbox::new();
        let old = Old::written(&sandbox);
        old.app.execute("DELETE FROM records WHERE id > 500; DELETE FROM notes");
        loses_a_segment.then(|| old.replica.delete(&old.states[0].1));
        assert!(!old.upgrade(&sandbox).assert_ok().to_string().contains("older copy"));
        sandbox.assert_restores(&old.app.path, &old.replica);
    }
}

#[test]
fn a_copy_that_may_have_missed_the_last_commit_gets_a_warning() {
    let sandbox = Sandbox::new();
    let old = Old::written(&sandbox);
    let mut copy = App::open(sandbox.restore(Tool::Ours, &old.replica, &[]));
    copy.commit();
    let replicate = sandbox.sidecar(["replicate", "-once"]).arg(&copy.path).arg(old.replica.url());
    replicate.ok().assert_says(&format!("restore -generation {}", generation_of(&old.states[0].1)));
}

#[test]
fn a_new_machine_restores_it_at_the_start() {
    let sandbox = Sandbox::new();
    let Old { app, replica, .. } = Old::written(&sandbox);
    for (number, flag) in ["-restore-if-db-not-exists", "-lease"].into_iter().enumerate() {
        let replica = copy_of(&sandbox, &replica, Kind::Folder);
        let db = sandbox.path(format!("{number}/app.db"));
        let exec =
            format!("sqlite3 -cmd '.timeout 60000' {} 'CREATE TABLE more (x)'", db.display());
        let run =
            sandbox.sidecar(["replicate", flag, "-exec", &exec]).arg(&db).arg(replica.url()).ok();
        assert_eq!(sqlite::rows(&db)["records"], sqlite::rows(&app.path)["records"], "{run}");
        assert!(!replica.ltx_keys(0).is_empty() && !run.to_string().contains("kept"), "{run}");
        sandbox.assert_restores(&db, &replica);
    }
}

#[test]
fn a_return_to_it_is_the_newer_state_until_the_next_upgrade() {
    for tool in [Tool::Ours, Tool::Litestream] {
        let sandbox = Sandbox::new();
        let mut old = Old::new(&sandbox, Kind::Folder, "");
        old.app.step();
        sandbox.tool(tool, ["replicate", "-once", "app.db", &old.replica.url()]).ok();
        old.reopen();
        let older = sandbox.restore(Tool::Ours, &old.replica, &[]);
        old.write(&sandbox, 1);
        sandbox.assert_restores(&old.app.path, &old.replica);
        let replicate = sandbox.sidecar(["replicate", "-once"]).arg(older).arg(old.replica.url());
        replicate.run().assert_code(1).assert_says(BURIED);

        old.app.step();
        old.upgrade(&sandbox).assert_ok();
        touch(&old.replica, "");
        sandbox.assert_restores(&old.app.path, &old.replica);
    }
}

#[test]
fn after_an_upgrade_by_litestream_the_content_overrules_a_touch() {
    let sandbox = Sandbox::new();
    let mut old = Old::written(&sandbox);
    old.app.insert(100);
    sandbox.litestream(["replicate", "-once", "app.db", &old.replica.url()]).ok();
    touch(&old.replica, "");
    let (run, output) = restore(&sandbox, &old.replica, &[]);
    run.assert_ok().assert_says("hold an earlier state");
    assert_eq!(sqlite::rows(output)["records"], sqlite::rows(&old.app.path)["records"]);
    old.upgrade(&sandbox).assert_ok();
}

#[test]
fn where_nothing_shows_which_is_newer_the_restore_asks() {
    let sandbox = Sandbox::new();
    let old = Old::written(&sandbox);
    old.app.execute("UPDATE notes SET body = upper(body)");
    old.upgrade(&sandbox).assert_ok();
    old.replica.delete("after-litestream-0.3.json");
    touch(&old.replica, "");
    assert_fails(&sandbox, &old.replica, &[], "with -txid 0000000000000002");
    old.upgrade(&sandbox).assert_ok();
    sandbox.assert_restores(&old.app.path, &old.replica);
}

#[test]
fn a_sidecar_stops_if_litestream_still_writes() {
    let sandbox = Sandbox::new();
    let mut old = Old::written(&sandbox);
    let last = segments(&old.replica).pop().unwrap();
    let late = old.replica.get(&last).unwrap();
    old.replica.delete(&last);
    // A short retention makes it list the replica before long.
    let replicator = sandbox.replicate(Tool::Ours, &old.app.path, &old.replica, "l0-retention: 1s");
    replicator.ack();
    old.replica.put(&last, late);
    wait_until("it to notice", || {
        old.app.insert(1);
        replicator.try_ack(60).is_err()
    });
    replicator.wait_for_log("Litestream 0.3 still writes");
}
