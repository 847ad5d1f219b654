//! `dir` entries.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::daemon::{health, metrics_addr};
use super::{configure, listed, serve};
use crate::support::*;

/// Whether another process has SQLite's shared lock on a database that this one has closed.
fn is_locked(db: &Path) -> bool {
    const SHARED_BYTES_START: i64 = 0x4000_0002;
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: SHARED_BYTES_START,
        l_len: 1,
        l_pid: 0,
    };
    fcntl(fs::File::open(db).unwrap(), FcntlArg::F_GETLK(&mut lock)).unwrap();
    lock.l_pid != 0
}

#[test]
fn a_watched_directory_follows_databases_as_they_come_and_go() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let first = App::open(sandbox.path("d/first.db"));
    sandbox.write_file("d/notes.db", "not a database, whatever its name");
    App::open(sandbox.path("d/other.sqlite")).step();
    let entry = "dir: d, pattern: '*.db', recursive: true, watch: true, meta-dir: state";
    let yaml = format!("dbs: [{{{entry}, replica: {{url: '{}'}}}}]", replica.url());
    let control = configure(&sandbox, &yaml);
    let mut daemon = serve(&sandbox, Tool::Ours, &control);
    assert_eq!(listed(&sandbox, &control), ["d/first.db"]);

    fs::set_permissions(sandbox.path("d/first.db"), fs::Permissions::from_mode(0o600)).unwrap();
    App::open(sandbox.path("d/eu/new.db")).step();
    let expect = |paths: &[&str]| wait_until("the list", || listed(&sandbox, &control) == paths);
    expect(&["d/eu/new.db", "d/first.db"]);
    control.ack(&sandbox.path("d/eu/new.db"));
    sandbox.assert_restores("d/eu/new.db", &replica.at("eu/new.db"));
    assert!(sandbox.path("state/eu/new.db-litestream").is_dir());

    // That scan looked into the first database too, which must not cost the daemon its lock.
    drop(first);
    assert!(is_locked(&sandbox.path("d/first.db")));
    let mut first = App::open(sandbox.path("d/first.db"));

    fs::rename(sandbox.path("d/eu"), sandbox.path("gone")).unwrap();
    expect(&["d/first.db"]);
    sandbox.assert_restores("gone/new.db", &replica.at("eu/new.db"));

    App::open(sandbox.path("d/last.db")).step();
    first.step();
    daemon.stop().assert_ok();
    sandbox.assert_restores("d/first.db", &replica.at("first.db"));
    sandbox.assert_restores("d/last.db", &replica.at("last.db"));
    sandbox.sidecar(["restore", "-o", "back.db", "d/last.db"]).ok();
    assert_same_rows(sandbox.path("d/last.db"), sandbox.path("back.db"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_directory_that_cannot_be_watched_is_scanned() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let db = sandbox.path("d/new.db");
    let entry =
        format!("dir: d, pattern: '*.db', watch: true, replica: {{url: '{}'}}", replica.url());
    let control = configure(&sandbox, &format!("dbs: [{{{entry}}}]"));
    // The limit is that of the new user namespace alone.
    let script = "echo 0 >/proc/sys/user/max_inotify_instances && exec \"$0\" replicate";
    let unshared = sandbox.command("unshare").args(["--map-root-user", "sh", "-c", script]);
    let daemon = unshared.arg(Tool::Ours.path()).spawn();
    daemon.wait_for_log("control socket listening");
    daemon.wait_for_log("cannot watch directory");
    App::open(&db).step();
    wait_until("the scan", || listed(&sandbox, &control) == ["d/new.db"]);
    control.ack(&db);
    sandbox.assert_restores(&db, &replica.at("new.db"));
}

#[test]
fn a_silent_service_holds_up_no_database_on_another() {
    let sandbox = Sandbox::new();
    let (proxy, silent) = sandbox.backend(Kind::S3).proxied();
    let swallowed = proxy.rule(When::method("GET"), Fault::Swallow);
    let image = sqlite::image(App::open(sandbox.path("template.db")).path);
    for number in 0..40 {
        sandbox.write_file(format!("d/{number}.db"), &image);
    }
    let (mut app, folder) = (App::open(sandbox.path("a.db")), sandbox.backend(Kind::Folder));
    let many = format!("{{dir: d, pattern: '*.db', replica: {{url: '{}'}}}}", silent.url());
    let one = format!("{{path: a.db, replica: {{url: '{}'}}}}", folder.url());
    let control = configure(&sandbox, &format!("dbs: [{many}, {one}]"));
    let _daemon = serve(&sandbox, Tool::Ours, &control);
    wait_until("every request place to be taken", || swallowed.hits() >= 64);

    app.step();
    control.try_ack(&app.path, 20).unwrap();
    sandbox.assert_restores("a.db", &folder);
}

#[test]
fn more_databases_than_the_soft_descriptor_limit_all_replicate() {
    const COUNT: usize = 150;
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("seed.db")).commit();
    for number in 0..COUNT {
        sqlite::copy(sandbox.path("seed.db"), sandbox.path(format!("d/{number}.db")));
    }
    let yaml = format!("dbs: [{{dir: d, pattern: '*', replica: {{url: '{}'}}}}]", replica.url());
    configure(&sandbox, &yaml);
    let script = "ulimit -Sn 128; exec \"$0\" replicate -once";
    sandbox.command("sh").args(["-c", script]).arg(Tool::Ours.path()).ok();
    let status = sandbox.sidecar(["status", "-json"]).ok().json();
    assert_eq!(status.as_array().unwrap().iter().filter(|it| it["status"] == "ok").count(), COUNT);
    sandbox.assert_restores("seed.db", &replica.at("149.db"));
}

#[test]
fn under_a_hard_descriptor_limit_as_many_as_fit_replicate_and_the_rest_are_reported() {
    const COUNT: usize = 40;
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("seed.db")).commit();
    for number in 0..COUNT {
        sqlite::copy(sandbox.path("seed.db"), sandbox.path(format!("d/{number:02}.db")));
    }
    let dbs = format!("dbs: [{{dir: d, pattern: '*.db', replica: {{url: '{}'}}}}]", replica.url());
    let control = configure(&sandbox, &format!("addr: 127.0.0.1:0\n{dbs}"));
    let limited = |limit: u32, flags: &str| {
        let script = format!("ulimit -n {limit}; exec \"$0\" replicate {flags}");
        sandbox.command("sh").args(["-c", &script]).arg(Tool::Ours.path())
    };
    let unhealthy = |daemon: &Daemon| health(metrics_addr(daemon)).1.matches(".db: ").count();

    let mut daemon = limited(212, "").spawn();
    wait_until("half of them to replicate", || unhealthy(&daemon) == COUNT / 2);
    let log = daemon.log();
    let complaints: Vec<_> = log.lines().filter(|line| !line.contains("level=INFO")).collect();
    assert!(
        matches!(complaints[..], [one] if one.contains("20 of 40 databases; raise it to 392")),
        "{log}"
    );
    sandbox.sidecar(["status"]).run().assert_code(1).assert_says("raise it to 392");
    sandbox.sidecar(["status", "--db", "d/39.db"]).run().assert_code(1).assert_says("raise it");
    sandbox.sidecar(["unregister", "-socket", "control.sock", "d/00.db"]).ok();
    control.ack(&sandbox.path("d/20.db"));
    daemon.stop().assert_code(1).assert_says("19 databases failed");

    limited(212, "-once").ok();
    sandbox.assert_restores("seed.db", &replica.at("39.db"));
    let daemon = limited(392, "").spawn();
    wait_until("all of them to replicate", || unhealthy(&daemon) == 0);
}
