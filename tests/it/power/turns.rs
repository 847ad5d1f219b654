//! Turns on a datastore in a folder.

use super::run::{NOTHING, READ, commit, parse_state};
use super::*;

fn write(run: &Run, flags: &str, checkout: &str, names: &str) -> Output {
    let db = format!("@{checkout}/db");
    let write =
        run.sidecar(&format!("write{flags} --db {db} --replica file://@store -- sqlite3 {db}"));
    let sql =
        format!("PRAGMA synchronous = NORMAL; {}", names.chars().map(commit).collect::<String>());
    write.args([".timeout 120000", &sql]).run()
}

fn read(run: &Run, checkout: &str) -> String {
    let db = format!("@{checkout}/db");
    let read = run.sidecar(&format!("read --db {db} --replica file://@store -- sqlite3 {db}"));
    let output = read.args([".timeout 120000", READ]).run();
    if output.stderr.contains("nothing is published") {
        NOTHING.into()
    } else {
        parse_state(&output)
    }
}

/// A turn that a failed sync has stopped promises nothing, and ends the scenario.
fn turn(run: &mut Run, flags: &str, state: &'static str) -> bool {
    let names = &state[run.promise.0[0].len()..];
    run.may_become(state);
    let output = write(run, flags, "ours", names);
    match output.status.success() {
        true => run.is_promised(),
        false => assert!(run.excuses(), "{output}"),
    }
    output.status.success()
}

/// As after a kill, it is for the user to say whether the commits of half a turn count.
fn write_again(run: &Run, write: impl Fn(&str) -> Output) {
    run.expire_lease("store");
    let mut next = write("");
    if run.promise.0.len() > 1 && next.stderr.contains("Code: local_changes") {
        next = write(" --local-changes=publish");
    }
    next.assert_ok();
}

fn goes_on(run: &mut Run) {
    run.assert_promised(&read(run, "new"));
    write_again(run, |flags| write(run, flags, "ours", "z"));
    run.assert_promised(read(run, "new").strip_suffix('z').expect("the last commit"));
}

#[test]
fn the_first_two_turns_on_fuse() {
    let act = |run: &mut Run| _ = turn(run, "", "a") && turn(run, "", "ab");
    Scenario { prepare: |_| (), act, judge: goes_on }.survives(12);
}

#[test]
fn an_all_or_nothing_turn_on_a_copy_that_is_behind_on_fuse() {
    let prepare = |run: &mut Run| {
        write(run, "", "ours", "a").assert_ok();
        write(run, "", "theirs", "b").assert_ok();
        run.promise = Promise(vec!["ab"]);
    };
    let act = |run: &mut Run| _ = turn(run, " --all-or-nothing", "abcd");
    Scenario { prepare, act, judge: goes_on }.survives(12);
}

#[test]
fn appending_to_a_commit_log_on_fuse() {
    fn data(run: &Run, words: &str, checkout: &str) -> Cmd {
        run.sidecar(&format!("data {words} --db @{checkout}/commits.db --replica file://@store"))
    }
    let prepare = |run: &mut Run| {
        data(run, "put log", "ours").stdin("a").ok();
        run.promise = Promise(vec!["a"]);
    };
    let act = |run: &mut Run| {
        run.may_become("ab");
        let output = data(run, "put log --append", "ours").stdin("b").run();
        match output.status.success() {
            true => run.is_promised(),
            false => assert!(run.excuses(), "{output}"),
        }
    };
    let judge = |run: &mut Run| {
        write_again(run, |flags| {
            data(run, &format!("put log --append{flags}"), "ours").stdin("z").run()
        });
        let content = data(run, "get log", "new").ok().stdout;
        run.assert_promised(content.strip_suffix('z').expect("the last commit"));
    };
    Scenario { prepare, act, judge }.survives(12);
}
