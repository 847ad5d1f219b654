//! Under `-exec`, the application does not run with no backup.

use std::fs;

use super::{configure, replica_of_another_database, replicate};
use crate::support::*;

/// A shell wrapper with one child that ends on SIGTERM, and with `stubborn`, one that does not.
fn wrapper(sandbox: &Sandbox, stubborn: bool) -> &'static str {
    let second = if stubborn { "trap '' TERM; " } else { "" };
    let script = format!(
        "sleep 600 & first=$!\nsh -c \"{second}echo $$ $first \\$\\$ >pids; echo running; exec sleep 600\"\nexit"
    );
    sandbox.write_file("app.sh", script);
    "sh app.sh"
}

fn application(sandbox: &Sandbox, daemon: &Daemon) -> Vec<u32> {
    daemon.wait_for_log("running\n");
    let pids = fs::read_to_string(sandbox.path("pids")).unwrap();
    let pids: Vec<u32> = pids.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
    assert!(pids.len() == 3 && pids.iter().all(|&pid| is_running(pid)), "{pids:?}");
    pids
}

#[test]
fn a_refused_database_keeps_the_application_from_starting() {
    let sandbox = Sandbox::new();
    let replica = replica_of_another_database(&sandbox, sandbox.backend(Kind::Folder));
    App::open(sandbox.path("a.db")).commit();
    let before = replica.listing();
    let output = replicate(&sandbox, &["-exec", "touch started"], "a.db", &replica).run();
    output.assert_code(1).assert_says("was not started").assert_says("allow-bury");
    let message = output.stderr.lines().find(|line| line.starts_with("Error:")).unwrap();
    assert_eq!(message.matches("a.db").count(), 1, "{message}");
    assert!(!sandbox.path("started").exists());
    assert_eq!(replica.listing(), before);
}

#[test]
fn a_database_that_the_application_creates_and_that_is_refused_stops_it() {
    let sandbox = Sandbox::new();
    let replica = replica_of_another_database(&sandbox, sandbox.backend(Kind::Folder));
    let exec = wrapper(&sandbox, false);
    let mut daemon = replicate(&sandbox, &["-exec", exec], "a.db", &replica).spawn();
    let pids = application(&sandbox, &daemon);
    App::open(sandbox.path("a.db")).commit();
    daemon.wait().assert_code(1).assert_says("was stopped").assert_says("allow-bury");
    assert!(!pids.into_iter().any(is_running));
    sandbox.assert_restores("another.db", &replica);
}

#[test]
fn another_writer_stops_the_application() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("a.db"));
    app.step();
    let exec = format!("exec: {}", wrapper(&sandbox, false));
    let mut daemon = sandbox.replicate(Tool::Ours, "a.db", &replica, &exec);
    let pids = application(&sandbox, &daemon);
    daemon.ack();

    sandbox.sidecar(["restore", "-o", "b.db", &replica.url()]).ok();
    App::open(sandbox.path("b.db")).commit();
    replicate(&sandbox, &["-once"], "b.db", &replica).ok();
    app.step();
    daemon.wait().assert_code(1).assert_says("was stopped").assert_says("another writer");
    assert!(!pids.into_iter().any(is_running));
    sandbox.assert_restores("b.db", &replica);
}

#[test]
fn a_database_is_caught_up_before_the_application_starts() {
    let sandbox = Sandbox::new();
    let replica = replica_of_another_database(&sandbox, sandbox.backend(Kind::Folder));
    sandbox.sidecar(["restore", "-o", "a.db", &replica.url()]).ok();
    App::open(sandbox.path("another.db")).execute("create table later as select 'seen by the app'");
    replicate(&sandbox, &["-once"], "another.db", &replica).ok();
    let exec = ["-exec", "sqlite3 -cmd '.timeout 60000' a.db 'select * from later'"];
    replicate(&sandbox, &exec, "a.db", &replica).ok().assert_says("seen by the app");
    sandbox.assert_restores("another.db", &replica);
}

#[test]
fn an_outage_does_not_hold_the_application_back() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let (proxy, via) = replica.proxied();
    let mut app = App::open(sandbox.path("a.db"));
    proxy.down();
    let mut daemon =
        replicate(&sandbox, &["-exec", wrapper(&sandbox, false)], "a.db", &via).spawn();
    let pids = application(&sandbox, &daemon);
    app.step();
    proxy.up();
    // Only the shell gets the signal, and leaves its children behind.
    daemon.stop().assert_ok();
    assert!(!pids.into_iter().any(is_running));
    sandbox.assert_restores("a.db", &replica);
}

#[test]
fn one_refused_database_of_a_directory_only_makes_the_daemon_unhealthy() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    replica_of_another_database(&sandbox, replica.at("bad.db"));
    App::open(sandbox.path("d/bad.db")).commit();
    let mut good = App::open(sandbox.path("d/good.db"));
    let dbs = format!("dbs: [{{dir: d, pattern: '*.db', replica: {{url: '{}'}}}}]", replica.url());
    let control = configure(&sandbox, &dbs);
    let daemon = sandbox.sidecar(["replicate", "-exec", wrapper(&sandbox, false)]).spawn();
    let pids = application(&sandbox, &daemon);
    good.step();
    control.ack(&good.path);
    sandbox.assert_restores("d/good.db", &replica.at("good.db"));
    let status = sandbox.sidecar(["status", "-json"]).run();
    let rows = status.assert_code(1).json();
    assert_eq!([&rows[0]["status"], &rows[1]["status"]], ["error", "ok"]);
    assert!(pids.into_iter().all(is_running));
}

#[test]
fn a_killed_sidecar_takes_the_application_and_its_children_along() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut daemon =
        replicate(&sandbox, &["-exec", wrapper(&sandbox, true)], "a.db", &replica).spawn();
    let pids = application(&sandbox, &daemon);
    daemon.kill();
    wait_until("the application's end", || !pids.iter().any(|&pid| is_running(pid)));
}

/// The kernel hands an application's orphans to the sidecar in the same way when that is PID 1.
#[cfg(target_os = "linux")]
#[test]
fn orphans_are_reaped() {
    let sandbox = Sandbox::new();
    sandbox.write_file("app.sh", "(sleep 600 & echo $! >orphan); echo running; exec sleep 600");
    let replica = sandbox.backend(Kind::Folder);
    let mut daemon = replicate(&sandbox, &["-exec", "sh app.sh"], "a.db", &replica).spawn();
    daemon.wait_for_log("running\n");
    let orphan: u32 = fs::read_to_string(sandbox.path("orphan")).unwrap().trim().parse().unwrap();
    let status = || fs::read_to_string(format!("/proc/{orphan}/status"));
    assert!(status().unwrap().contains(&format!("PPid:\t{}\n", daemon.pid())));
    signal(orphan, Signal::SIGKILL);
    wait_until("the zombie to go", || status().is_err());
    daemon.stop().assert_ok();
}
