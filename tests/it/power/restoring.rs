//! A restore by each way of installing, and a follower's updates.

use super::run::{NOTHING, commit};
use super::*;

const RESTORE: &str = "restore -force -o @out/db file://@replica";
/// The old database has a commit that the replica lacks.
const OLD: &str = "ax";
const NEW: &str = "abc";

fn replicate(run: &mut Run, names: &str) {
    run.write("source", names);
    run.succeed("replicate -once @source file://@replica");
}

fn no_database(run: &mut Run) {
    replicate(run, NEW);
}

fn old_database(run: &mut Run) {
    replicate(run, "a");
    run.succeed(RESTORE);
    run.write("out/db", "x");
    replicate(run, "bc");
    run.promise = Promise(vec![OLD]);
}

fn restore(run: &mut Run) {
    run.may_become(NEW);
    run.succeed(RESTORE);
    run.is_promised();
}

fn is_old_or_new(run: &mut Run) {
    run.assert_promised(&run.state("out/db"));
    run.succeed(RESTORE);
    assert_eq!(run.state("out/db"), NEW);
}

fn keeps_the_old(run: &mut Run) {
    is_old_or_new(run);
    assert!(run.kept().contains(&OLD.into()), "no kept copy has the old state");
}

#[test]
fn into_a_new_folder_on_fuse() {
    Scenario { prepare: no_database, act: restore, judge: is_old_or_new }.survives(1);
}

#[test]
fn beside_the_wal_of_a_deleted_database_on_fuse() {
    let prepare = |run: &mut Run| {
        old_database(run);
        run.open("out/db").execute(&commit('y'));
        run.shell("rm out/db");
        run.promise = Promise(vec![NOTHING]);
    };
    Scenario { prepare, act: restore, judge: is_old_or_new }.survives(1);
}

#[test]
fn into_an_empty_file_on_fuse() {
    let act = |run: &mut Run| {
        run.shell("mkdir out; sync .; touch out/db");
        restore(run);
    };
    Scenario { prepare: no_database, act, judge: is_old_or_new }.survives(1);
}

#[test]
fn over_a_file_that_is_no_database_on_fuse() {
    let prepare = |run: &mut Run| {
        no_database(run);
        run.shell("mkdir out; seq 1000 >out/db");
    };
    let judge = |run: &mut Run| {
        let is_old = |bytes: &[u8]| bytes.starts_with(b"1\n2\n") && bytes.ends_with(b"1000\n");
        match is_old(run.machine.disk().files()[std::path::Path::new("out/db")]) {
            true => run.assert_promised(NOTHING),
            false => assert_eq!(run.state("out/db"), NEW),
        }
        run.succeed(RESTORE);
        assert_eq!(run.state("out/db"), NEW);
        let disk = run.machine.disk();
        let mut files = disk.files().into_iter();
        assert!(files.any(|(path, bytes)| engine::restore::is_kept_copy(&path) && is_old(bytes)));
    };
    Scenario { prepare, act: restore, judge }.survives(1);
}

/// SQLite does not sync the deletion of a journal, so the last one may come back.
#[test]
fn by_renaming_over_a_database_on_fuse() {
    let act = |run: &mut Run| {
        run.shell("sqlite3 out/db 'PRAGMA journal_mode = DELETE; UPDATE cells SET ballast = 0'");
        restore(run);
    };
    Scenario { prepare: old_database, act, judge: keeps_the_old }.survives(1);
}

/// Nor does it sync the deletion of a WAL.
#[test]
fn through_a_journal_on_fuse() {
    let act = |run: &mut Run| {
        run.shell("sqlite3 out/db 'UPDATE cells SET ballast = 0'");
        restore(run);
    };
    Scenario { prepare: old_database, act, judge: keeps_the_old }.survives(1);
}

#[test]
fn into_an_open_database_on_fuse() {
    let act = |run: &mut Run| {
        let mut application = run.open("out/db");
        application.execute("UPDATE cells SET ballast = 0;");
        restore(run);
    };
    Scenario { prepare: old_database, act, judge: keeps_the_old }.survives(1);
}

/// Follows until the output has that TXID.
fn follow(run: &mut Run, follower: &mut Option<Daemon>, txid: u64) {
    wait_until("the follower", || {
        let start = || run.sidecar("restore -f -follow-interval 10ms -o @out/db file://@replica");
        let daemon = follower.get_or_insert_with(|| start().spawn());
        if !daemon.is_running() {
            assert!(run.excuses(), "{}", daemon.wait());
            *follower = None;
            return false;
        }
        let (disk, position) = (run.machine.disk(), std::path::Path::new("out/db-txid"));
        daemon.log().contains("following the replica")
            && disk.files().get(position) == Some(&format!("{txid:016x}\n").as_bytes())
    });
}

#[test]
fn a_follower_on_fuse() {
    let prepare = |run: &mut Run| {
        replicate(run, "a");
        follow(run, &mut None, 2);
        // The uploads are made beforehand, so that their syncs are not among the follower's.
        replicate(run, "b");
        replicate(run, "c");
        run.shell("mv replica/ltx/0/*4.ltx .");
        run.promise = Promise(vec!["a"]);
    };
    let act = |run: &mut Run| {
        let follower = &mut None;
        run.may_become("ab");
        follow(run, follower, 3);
        run.is_promised();
        run.may_become(NEW);
        run.shell("mv *4.ltx replica/ltx/0; sync replica/ltx/0");
        follow(run, follower, 4);
        run.is_promised();
    };
    let judge = |run: &mut Run| {
        run.assert_promised(&run.state("out/db"));
        run.shell("[ ! -e *4.ltx ] || mv *4.ltx replica/ltx/0");
        follow(run, &mut None, 4);
        assert_eq!(run.state("out/db"), NEW);
    };
    Scenario { prepare, act, judge }.survives(1);
}
