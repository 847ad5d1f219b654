//! `write --all-or-nothing`: a command that does not succeed leaves no trace.

use super::*;

/// `script` gets the binary as `$0`.
fn try_script(sb: &Sandbox, checkout: &str, datastore: &Backend, script: &str) -> Cmd {
    let write = sb.on_copy("write", db(checkout), datastore).arg("--all-or-nothing");
    write.args(["--publish-interval=1ms", "--", "sh", "-c", script]).arg(Tool::Ours.path())
}

fn add_then(checkout: &str, word: &str, rest: &str) -> String {
    format!("sqlite3 {} \"{}\"; {rest}", db(checkout), add_sql(word))
}

/// Starts a turn that waits for a line on its input, and returns once its commit is in the lineage.
fn stop_halfway(sb: &Sandbox, checkout: &str, datastore: &Backend, first: &str) -> Daemon {
    let script = format!("{first}; echo $$; read line; exit 3");
    let mut turn = try_script(sb, checkout, datastore, &script).spawn();
    turn.next_line();
    let status = || sb.sidecar(["status", "--json", "--db", &db(checkout)]).run().json();
    wait_until("the upload", || {
        let copy = &status()["copies"][0];
        copy["localChanges"] == false && copy["replicatedTxid"] != copy["publishedTxid"]
    });
    turn
}

on_every_backend!(a_failed_command_is_taken_back_and_a_successful_one_is_published);
fn a_failed_command_is_taken_back_and_a_successful_one_is_published(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    try_script(&sb, "a", &datastore, &add_then("a", "never", "exit 4")).run().assert_code(4);
    try_script(&sb, "a", &datastore, &add_then("a", "one", "true")).ok();
    let epoch =
        || sb.on_copy("read", db("a"), &datastore).arg("--json").ok().json()["epoch"].clone();
    let before = epoch();

    let mut turn = stop_halfway(&sb, "a", &datastore, &add_then("a", "half", "true"));
    assert_eq!(words(&sb, "b", &datastore), "one");
    turn.close_stdin();
    turn.wait().assert_code(3).assert_says("the copy has gone back");
    sb.sidecar(["status", "--db", &db("a")]).ok();
    assert_eq!(sql(&sb, db("a"), LIST_SQL), "one");
    assert_ne!(epoch(), before);

    // This one fails in a lineage that has no head yet.
    try_script(&sb, "b", &datastore, &add_then("b", "killed", "kill -9 $$")).run().assert_code(137);
    for (checkout, word) in [("b", "two"), ("a", "three")] {
        assert_eq!(add(&sb, checkout, &datastore, word).ok().stderr, "");
    }
    assert_eq!(words(&sb, "c", &datastore), "one two three");
    assert_eq!([kept_words(&sb, "a"), kept_words(&sb, "b")].concat(), [""; 0]);
    wait_until("the collection", || lineages(&datastore).len() == 1);
}

#[test]
fn going_back_fetches_only_what_the_command_changed() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    App::open(sb.path(db("founder"))).grow_to(12_000_000);
    add(&sb, "founder", &datastore, "0").ok();
    add(&sb, "a", &via, "1").ok();
    let (before, open) = (sqlite::image(sb.path(db("a"))), App::open(sb.path(db("a"))));
    let rows = open.number("SELECT count(*) FROM records");
    let damage =
        "DELETE FROM records WHERE id % 2000 = 7; CREATE TABLE u AS SELECT zeroblob(30000)";

    for kills_write in [false, true] {
        let mut turn = stop_halfway(&sb, "a", &via, &format!("sqlite3 {} '{damage}'", db("a")));
        assert!(open.number("SELECT count(*) FROM records") < rows);
        proxy.take_traffic();
        if kills_write {
            turn.signal(Signal::SIGKILL);
        }
        turn.close_stdin();
        turn.wait();
        assert_eq!(words(&sb, "a", &via), "0 1");
        let moved = proxy.traffic().bytes();
        assert!(moved < 1_000_000, "{moved} bytes");
        assert_eq!(open.number("SELECT count(*) FROM records"), rows);
        assert!(sqlite::image(sb.path(db("a")))[100..] == before[100..]);
        // Nobody knows what was committed after the `write` died, so that copy is kept.
        assert_eq!(kept_copies(&sb, "a").len(), usize::from(kills_write));
    }
    assert_eq!(add(&sb, "a", &via, "2").ok().stderr, "");
    assert_eq!(words(&sb, "b", &via), "0 1 2");
    assert_same_rows(sb.path(db("a")), sb.path(db("b")));
}

#[test]
fn no_later_write_publishes_what_a_killed_or_stopped_one_left() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let mut killed = stop_halfway(&sb, "a", &datastore, &add_then("a", "killed", "true"));
    killed.signal(Signal::SIGKILL);
    killed.close_stdin();
    killed.wait();
    let status = || sb.sidecar(["status", "--db", &db("a")]).run().stdout;
    wait_until("the command's end", || status().contains("an all-or-nothing write did not finish"));
    write_nothing(&sb, "a", &datastore, &["--local-changes=publish"])
        .ok()
        .assert_says("taken back");

    let tidy = add_then("a", "stopped", "trap 'exit 0' TERM");
    stop_halfway(&sb, "a", &datastore, &tidy).stop().assert_code(143);
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!(words(&sb, "b", &datastore), "one two");
    assert_eq!(kept_words(&sb, "a"), ["one killed"]);
}

#[test]
fn what_the_copy_held_before_the_command_is_not_taken_back() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    sql(&sb, db("a"), &add_sql("earlier"));
    let failing = try_script(&sb, "a", &datastore, &add_then("a", "no", "exit 1"));
    failing.run().assert_code(1).assert_says("local_changes");
    let flags = ["--local-changes=publish", "--all-or-nothing", "--", "sh", "-c"];
    let write = sb.on_copy("write", db("a"), &datastore).args(flags);
    write.arg(add_then("a", "no", "exit 5")).run().assert_code(5);
    assert_eq!([words(&sb, "a", &datastore), words(&sb, "b", &datastore)], ["one earlier"; 2]);

    let inner = sb.on_copy("write", db("a"), &datastore).arg("--").arg(Tool::Ours.path());
    inner.args(["write", "--all-or-nothing", "--", "true"]).run().assert_code(2);
}

#[test]
fn in_an_outage_the_copy_goes_back_at_its_next_turn() {
    let sb = Sandbox::new();
    let (proxy, via) = sb.backend(Kind::S3).proxied();
    add(&sb, "a", &via, "one").ok();
    let mut turn = stop_halfway(&sb, "a", &via, &add_then("a", "half", "true"));
    let denied = proxy.rule(When::list(), Fault::Status(403));
    turn.close_stdin();
    turn.wait().assert_code(3).assert_says("goes back at its next turn");
    drop(denied);
    add(&sb, "a", &via, "two").ok();
    assert_eq!((words(&sb, "b", &via), kept_words(&sb, "a")), ("one two".into(), vec![]));
}

#[test]
fn the_version_numbers_of_a_failed_command_stay_spent_in_every_checkout() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let put = |checkout| sb.on_copy("data put x", db(checkout), &datastore).stdin("kept").ok();
    put("a");
    for (next, failed_as, put_as) in [("b", "2", "3"), ("a", "4", "5")] {
        let failed =
            try_script(&sb, "a", &datastore, "echo lost | \"$0\" data put x; exit 1").run();
        assert_eq!(failed.assert_code(1).stdout.trim(), failed_as);
        assert_eq!(sb.on_copy("data get x", db("a"), &datastore).ok().stdout, "kept");
        let written = put(next);
        assert_eq!((written.stdout.trim(), written.stderr.as_str()), (put_as, ""));
    }
    let listed = sb.on_copy("data list --json", db("c"), &datastore).ok().json();
    assert_eq!(listed[0]["versions"], serde_json::json!([1, 3, 5]));
    sb.on_copy("data audit", db("c"), &datastore).ok();
}

#[test]
fn a_commit_log_with_a_table_of_its_own_is_written_on_after_going_back() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let put = |checkout| sb.on_copy("data put x", db(checkout), &datastore).stdin("kept").ok();
    put("a");
    add(&sb, "a", &datastore, "own").ok();
    try_script(&sb, "a", &datastore, "echo lost | \"$0\" data put x; exit 3").run().assert_code(3);
    sb.sidecar(["status", "--db", &db("a")]).ok();
    assert_eq!(put("a").stdout.trim(), "3");
    try_script(&sb, "a", &datastore, "exit 3").run().assert_code(3);
    assert_eq!([put("b").stderr, put("a").stderr], [""; 2]);
}

#[test]
fn with_the_datastore_gone_the_failed_half_starts_no_new_one_unasked() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let mut turn = stop_halfway(&sb, "a", &datastore, &add_then("a", "half", "true"));
    datastore.clear();
    turn.close_stdin();
    turn.wait().assert_code(3).assert_says("goes back at its next turn");

    let anew = sb.backend(Kind::Folder);
    let refused = write_nothing(&sb, "a", &anew, &["--new-datastore"]).run();
    refused.assert_code(1).assert_says("part of an all-or-nothing write");
    write_nothing(&sb, "a", &anew, &["--new-datastore", "--local-changes=publish"]).ok();
    assert_eq!(sb.on_copy("read", db("a"), &anew).arg("--json").ok().json()["restored"], false);
    assert_eq!(words(&sb, "b", &anew), "one half");
}
