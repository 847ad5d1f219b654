//! `write -- COMMAND`.

use std::fs::{self, File};
use std::io::Read;
use std::time::Duration;

use super::fixture::Checkout;
use crate::support::*;

const INSERT: &str =
    r#"sqlite3 -cmd ".timeout 60000" "$SWAMP_SIDECAR_DB" "insert into t values (1)""#;

/// A write whose command has committed a row and waits for a line of input, and that command's pid.
fn waiting(a: &Checkout) -> (Daemon, u32) {
    let write = a.shell(&format!("{INSERT}; echo $$; read line"));
    let mut write = write.env("SWAMP_SIDECAR_PUBLISH_INTERVAL", "0s").spawn();
    let command = write.next_line().parse().unwrap();
    (write, command)
}

#[test]
fn the_command_keeps_its_streams_and_its_status_and_its_commits_are_confirmed() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let script = format!("cat; echo $SWAMP_SIDECAR_FENCE >&2; {INSERT}; exit 7");
    let told = "Warning: the command failed (exit status: 7); the commits were published";
    let failed = a.shell(&script).stdin("input").run();
    assert_eq!(
        (failed.code(), &*failed.stdout, &*failed.stderr),
        (Some(7), "input", &*format!("2\n{told}\n"))
    );
    a.shell(&format!("{INSERT}; kill -9 $$")).run().assert_code(137);
    assert_eq!(a.published_rows(), 2);

    let missing = a.run("write").args(["--", "no-such-program"]).run();
    missing.assert_code(1).assert_says("no-such-program");
    assert!(a.is_released(4));
    a.run("write").run().assert_code(2);
}

#[test]
fn a_nested_command_joins_the_turn_and_a_background_one_does_not_keep_it() {
    let sb = Sandbox::new();
    sb.set_env("SWAMP_LOCK_TIMEOUT_MS", "0");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let script = format!(
        r#"set -e; cd /; "$SELF" write -- {INSERT}; "$SELF" read -- true; "$SELF" status
        if "$SELF" write --stdio; then exit 1; fi; sleep 600 &"#
    );
    a.shell(&script).ok().assert_says("held by").assert_says("cannot confirm inside");
    a.insert().ok();
    assert!(a.is_released(3) && !a.is_released(4));
    assert_eq!(a.published_rows(), 2);
}

#[tokio::test]
async fn a_signal_stops_the_command_confirms_and_releases_the_lease() {
    // The suite may run under nohup. Children inherit an ignored signal, but not a handled one.
    let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let signals = [(Signal::SIGTERM, 143), (Signal::SIGINT, 130), (Signal::SIGHUP, 143)];
    for (fence, (which, status)) in (2..).zip(signals) {
        let (mut write, command) = waiting(&a);
        write.signal(which);
        write.wait().assert_code(status);
        assert!(a.is_released(fence) && !is_running(command));
    }
    assert_eq!(a.published_rows(), 3);
}

#[test]
fn under_nohup_a_hangup_ends_neither_the_turn_nor_the_command() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let write = sb.command("nohup").arg(Tool::Ours.path()).args(["write", "--db"]).arg(&a.db);
    let script = format!("kill -HUP $PPID $$; {INSERT}");
    write.args(["--replica", &a.store.url(), "--", "sh", "-c", &script]).ok();
    assert_eq!(a.published_rows(), 1);
}

#[test]
fn a_wait_for_the_lease_names_the_holder_on_a_terminal_and_ends_on_ctrl_c() {
    let sb = Sandbox::new();
    sb.set_env("USER", "ann");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let _holder = a.session();
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    let piped = b.insert().env("SWAMP_LOCK_TIMEOUT_MS", "1000").run();
    assert!(piped.assert_code(75).stderr.starts_with("Error: "), "{piped}");

    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut write =
        b.insert().env("TERM", "xterm").into_std().stderr(terminal.slave).spawn().unwrap();
    let (mut screen, mut shown) = (File::from(terminal.master), Vec::new());
    while !String::from_utf8_lossy(&shown).contains("ann@") {
        let mut chunk = [0; 256];
        let length = screen.read(&mut chunk).expect("a line of progress");
        shown.extend(&chunk[..length]);
    }
    assert!(String::from_utf8_lossy(&shown).contains("Waiting for"));
    signal(write.id(), Signal::SIGINT);
    assert_eq!(write.wait().unwrap().code(), Some(130));
}

#[test]
fn a_lost_lease_stops_the_command() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    sb.set_env("SWAMP_SIDECAR_LEASE_TTL_MS", "300");
    let (mut write, command) = waiting(&a);
    sb.sidecar(["lease", "release", "--replica", &a.store.url()]).ok();
    let stopped = write.wait();
    stopped.assert_says("the command was stopped");
    assert!(!stopped.status.success() && !is_running(command));
    assert_eq!(a.published_rows(), 0);
}

#[test]
fn nothing_is_restored_under_a_command_whose_write_was_killed() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let (write, command) = waiting(&a);
    // The daemon keeps the command's input open.
    write.signal(Signal::SIGKILL);
    wait_until("the write's death", || !is_running(write.pid()));
    Checkout::at(&sb, &a.store, "b/app.db").sql("insert into t values (8), (9)").ok();

    a.insert().env("SWAMP_LOCK_TIMEOUT_MS", "200").run().assert_code(75);
    assert_eq!(sqlite::query(&a.db, "select * from t").len(), 1);
    signal(command, Signal::SIGKILL);
    a.insert().ok();
    assert_eq!(a.published_rows(), 3);
}

#[test]
fn an_outage_of_replica_traffic_ends_a_write_within_ten_seconds() {
    let sb = Sandbox::new();
    let (proxy, store) = sb.backend(Kind::S3).proxied();
    let a = Checkout::new(&sb, &store);
    let (mut write, _) = waiting(&a);
    let cut = proxy.rule(When::matching(|it| it.target.contains("_litestream")), Fault::Swallow);
    a.commit();
    let since = std::time::Instant::now();
    write.send_line("");
    write.wait().assert_code(75).assert_says("datastore_v3_replication_unconfirmed");
    assert!(since.elapsed() < Duration::from_secs(10), "it took {:?}", since.elapsed());
    assert!(fs::exists(a.shared(&format!("replace-{}", a.pid()))).unwrap());

    drop(cut);
    a.insert().ok();
    assert_eq!(a.published_rows(), 3);
}
