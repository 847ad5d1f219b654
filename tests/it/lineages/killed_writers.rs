//! What a `write` has published when it is killed, and what becomes of the rest.

use super::accidents::{DISCARD, assert_changes_refused};
use super::*;

/// A `write` whose command has run `sql` and then waits for a line, and that command's pid.
pub(super) fn serving(
    sb: &Sandbox,
    datastore: &Backend,
    interval: &str,
    sql: &str,
    then: &str,
) -> (Daemon, u32) {
    let script =
        format!(r#"sqlite3 -cmd '.timeout 60000' a/app.db "$1"; echo $$; read line; {then}"#);
    let write = sb.on_copy("write", db("a"), datastore).args(["--publish-interval", interval]);
    let mut write = write.args(["--", "sh", "-c", &script]).arg(Tool::Ours.path()).arg(sql).spawn();
    let command = write.next_line().parse().unwrap();
    (write, command)
}

pub(super) fn kill_both(write: &mut Daemon, command: u32) {
    write.signal(Signal::SIGKILL);
    wait_until("the write's death", || !is_running(write.pid()));
    signal(command, Signal::SIGKILL);
    write.wait();
}

fn wait_for_upload(sb: &Sandbox, datastore: &Backend, lineage: u64, list: &str) {
    wait_until("the upload", || {
        let file = sb.fresh_path(".db");
        let export = operate(sb, &format!("lineage export {lineage} --unpublished"), datastore);
        export.arg("-o").arg(&file).run().status.success()
            && sb.command("sqlite3").arg(file).arg(LIST_SQL).run().stdout.trim() == list
    });
}

#[test]
fn half_a_migration_whose_write_was_killed_is_refused() {
    for is_first_write in [false, true] {
        let sb = Sandbox::new();
        let datastore = sb.backend(Kind::Folder);
        if !is_first_write {
            add(&sb, "a", &datastore, "one").ok();
        }
        let (mut write, command) = serving(&sb, &datastore, "0s", &add_sql("half"), "");
        kill_both(&mut write, command);
        assert_changes_refused(&sb, &datastore, &["which did not finish"]);

        write_nothing(&sb, "a", &datastore, DISCARD).ok();
        add(&sb, "a", &datastore, "two").ok();
        let [published, kept] =
            if is_first_write { ["two", "half"] } else { ["one two", "one half"] };
        assert_eq!(words(&sb, "b", &datastore), published);
        assert_eq!(kept_words(&sb, "a"), [kept]);
    }
}

#[test]
fn a_long_turn_publishes_as_it_goes() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let (mut write, _) = serving(&sb, &datastore, "100ms", &add_sql("two"), "");
    wait_until("the first head", || words(&sb, "b", &datastore) == "one two");
    sql(&sb, db("a"), &add_sql("three"));
    wait_until("the second head", || words(&sb, "b", &datastore) == "one two three");
    write.send_line("");
    assert_eq!(write.wait().assert_ok().stderr, "");
}

on_every_backend!(what_a_dead_writer_uploaded_past_its_head_is_kept_and_reported);
fn what_a_dead_writer_uploaded_past_its_head_is_kept_and_reported(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    // The first server continues its lineage. The second starts one that never gets a head.
    add(&sb, "a", &datastore, "one").ok();
    for (lineage, list, word) in [(1, "one lost", "two"), (4, "one two lost", "three")] {
        let (mut write, command) = serving(&sb, &datastore, "0s", &add_sql("lost"), "");
        wait_for_upload(&sb, &datastore, lineage, list);
        operate(&sb, "status", &datastore).ok();
        kill_both(&mut write, command);
        signal(sb.sidecar_pid(db("a")).unwrap(), Signal::SIGKILL);
        fs::rename(sb.path("a"), sb.fresh_path("-dead")).unwrap();

        let export = format!("lineage export {lineage}");
        let status = operate(&sb, "status", &datastore).run();
        status.assert_code(1).assert_says("commits_unpublished").assert_says(&export);
        add(&sb, "b", &datastore, word).ok().assert_says("never published").assert_says(&export);
        operate(&sb, "status", &datastore).ok().assert_says("never published").assert_says(&export);
        assert_eq!(exported(&sb, &datastore, &lineage.to_string()), list);
        assert_eq!(records(&datastore, lineage), ["kept.json"]);
    }
    assert_eq!(add(&sb, "c", &datastore, "four").ok().stderr, "");
    assert_eq!(words(&sb, "d", &datastore), "one two three four");
    wait_for_lineages(&datastore, &[1, 4, 6]);
}

#[test]
fn a_seeding_that_was_cut_short_is_not_taken_for_unpublished_commits() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    for word in ["one", "two"] {
        add(&sb, "a", &datastore, word).ok();
    }
    let increments = When::matching(|it| it.is_upload() && it.target.contains("/0003/"));
    let lost = proxy.rule(increments, Fault::Swallow);
    let mut victim = add(&sb, "b", &via, "lost").spawn();
    lost.wait_hit();
    wait_until("the snapshot's copy", || !replica(&datastore, 3).ltx_keys(9).is_empty());
    victim.signal(Signal::SIGKILL);
    victim.wait();

    operate(&sb, "status", &datastore).ok();
    assert!(!add(&sb, "c", &datastore, "three").ok().stderr.contains("never published"));
    wait_for_lineages(&datastore, &[4]);
    assert_eq!(words(&sb, "d", &datastore), "one two three");
}

#[test]
fn uploads_that_arrive_after_the_next_writer_has_begun_are_kept_too() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let mut successor = hold(sb.on_copy("write", db("b"), &datastore));
    sql(&sb, db("a"), &add_sql("late"));
    shut_down(&sb, "a");
    successor.close_stdin();
    successor.wait().assert_ok().assert_says("lineage export 1");
    assert_eq!(exported(&sb, &datastore, "1"), "one late");
}

#[test]
fn a_command_inside_a_write_that_was_killed_does_not_exit_with_0() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    // The first begins while the outer `write` lives, and kills it.
    let then = r#""$0" write -- sh -c "kill -9 $PPID; read line"; echo $?
        "$0" write -- echo ran; echo $?; "$0" read -- echo ran; echo $?"#;
    let (mut write, _) = serving(&sb, &datastore, "0s", &add_sql("two"), then);
    write.send_line("");
    wait_until("the write's death", || !is_running(write.pid()));
    write.send_line("");
    wait_until("three statuses", || write.stdout().lines().count() == 4);
    assert!(write.stdout().ends_with("\n1\n1\n1\n"), "{}", write.stdout());
    assert_eq!(write.stderr().matches("Code: turn_orphaned").count(), 3, "{}", write.stderr());
}
