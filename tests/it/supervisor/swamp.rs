//! Sharing a machine with swamp: its supervisor as ours, and ours as its.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Child;

use serde_json::json;
use supervisor::identity::System;

use super::fixture::Checkout;
use crate::support::*;

const MARKER: &str = "__swamp_v3_replication_supervisor";

/// Stops our sidecar, writes swamp's config for lineage 1, and gives swamp's arguments.
fn prepare_as_swamp(a: &Checkout) -> Vec<String> {
    a.local("shutdown").ok();
    let replica = a.store.folder().join("_litestream/000000000001");
    let config = format!(
        "socket:\n  enabled: true\n  path: {:?}\nlogging:\n  level: warn\nsnapshot:\n  interval: 60m\n\
         dbs:\n  - path: {:?}\n    replica:\n      type: file\n      path: {replica:?}\n",
        a.private("ls.sock"),
        a.db,
    );
    fs::write(a.private("litestream.yml"), config).unwrap();
    let line = format!(
        "{MARKER} --db {} --private-root {} --lineage 1 --replica-path {} --replica-type file \
         --idle-ms 300000 --stop-wait-ms 10000 --tick-ms 5000",
        a.db.display(),
        a.sb.private_root().display(),
        replica.display(),
    );
    line.split(' ').map(String::from).collect()
}

/// A shell with swamp's arguments, lock and presence record, and real Litestream as its child.
struct StandIn {
    shell: Child,
    litestream: u32,
}

impl StandIn {
    fn start(a: &Checkout) -> Self {
        const SCRIPT: &str =
            r#""$LITESTREAM" replicate -config "$CONFIG" -no-expand-env </dev/null >&2 & wait"#;
        let arguments = prepare_as_swamp(a);
        let lock = a.lock_file("supervisor.lock");
        lock.lock().unwrap();
        let shell = (a.sb.command("sh").args(["-c", SCRIPT, "swamp"]).args(arguments))
            .env("LITESTREAM", Tool::Litestream.path())
            .env("CONFIG", a.private("litestream.yml"));
        let shell = shell.into_std().process_group(0).stdin(lock).spawn().unwrap();
        let mut stand_in = Self { shell, litestream: 0 };
        let control = Control::new(a.private("ls.sock"));
        wait_until("Litestream's socket", || control.answers());
        stand_in.litestream = control.get("/info").json()["pid"].as_u64().unwrap() as u32;

        let table = System::shared();
        let mut process = table.me().process.clone();
        process.start_time = table.running(stand_in.shell.id()).unwrap().start_time;
        a.set_presence(&json!({
            "supervisorPid": stand_in.shell.id(), "uid": table.me().uid, "hostname": "any",
            "process": process, "lineageFence": 1, "replicaPath": "_litestream/000000000001",
            "litestreamPid": stand_in.litestream, "owner": {"pid": 7000},
        }));
        stand_in
    }
}

impl Drop for StandIn {
    /// The shell has not been waited for, so its group's id is still its own.
    fn drop(&mut self) {
        let group = nix::unistd::Pid::from_raw(self.shell.id().cast_signed());
        let _ = nix::sys::signal::killpg(group, Signal::SIGKILL);
        let _ = self.shell.wait();
    }
}

#[test]
fn swamps_supervisor_is_reused_and_replaced_and_its_orphan_is_ended() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let swamps = StandIn::start(&a);
    a.insert().ok();
    assert_eq!((a.pid(), a.published_rows()), (swamps.shell.id(), 1));
    let status = sb.sidecar(["status", "--all", "--json"]).ok().json();
    assert_eq!(status["copies"][0]["sidecar"]["litestreamPid"], swamps.litestream);

    fs::write(a.shared(&format!("replace-{}", a.pid())), "").unwrap();
    a.insert().ok();
    assert!(!is_running(swamps.shell.id()) && !is_running(swamps.litestream));
    assert_eq!(a.presence()["litestreamPid"], a.pid());

    let orphaned = StandIn::start(&a);
    a.kill_sidecar();
    assert!(is_running(orphaned.litestream));
    a.insert().ok();
    assert!(!is_running(orphaned.litestream));
    assert_eq!(a.published_rows(), 3);
}

#[test]
fn started_as_swamp_starts_it_the_sidecar_passes_swamps_checks() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let arguments = prepare_as_swamp(&a);
    sb.sidecar(&arguments[..5]).run().assert_code(2).assert_says("--lineage is required");

    let leftovers = [a.shared("replace-1"), a.shared("verify-0.db-wal")];
    leftovers.iter().for_each(|path| fs::write(path, "").unwrap());
    let launchers_lock = a.lock_file("supervisor.lock");
    launchers_lock.lock().unwrap();
    let mut sidecar = sb.sidecar(&arguments).args(["--help", "x", "--owner-pid", "7000"]).spawn();
    launchers_lock.unlock().unwrap();
    let control = Control::new(a.private("ls.sock"));
    wait_until("the socket", || control.answers());
    let mut loser = sb.sidecar(&arguments).spawn();

    let (pid, presence) = (sidecar.pid(), a.presence());
    assert_eq!([&presence["supervisorPid"], &presence["litestreamPid"]], [pid, pid]);
    assert_eq!(control.get("/info").json()["pid"], pid);
    assert_eq!(presence["replicaPath"], arguments[8]);
    #[cfg(target_os = "linux")]
    {
        let read = |path: &str| fs::read_to_string(path).unwrap().trim().to_owned();
        let namespace = fs::read_link(format!("/proc/{pid}/ns/pid")).unwrap();
        let stat = read(&format!("/proc/{pid}/stat"));
        let expected = json!({
            "host": format!("{}#{}", read("/proc/sys/kernel/hostname"), namespace.display()),
            "bootId": format!("boot-id:{}", read("/proc/sys/kernel/random/boot_id")),
            "startTime": format!("linux-ticks:{}", stat.split(' ').nth(21).unwrap()),
        });
        assert_eq!(presence["process"], expected);
    }
    assert!(a.is_locked("supervisor.lock") && !leftovers.iter().any(|path| path.exists()));
    let (mut session, _) = a.session();
    a.commit();
    control.ack(&a.db);
    session.close_stdin();
    session.wait().assert_ok();
    a.insert().ok();
    assert_eq!((a.pid(), a.published_rows()), (pid, 2));

    loser.wait().assert_ok();
    assert_eq!(a.presence(), presence);
    sidecar.stop().assert_ok();
    assert!(!a.shared("presence.json").exists() && !control.path.exists());
}

#[test]
fn a_serves_sidecar_and_its_replacements_name_that_serve_until_it_dies() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let mut serve = sb.command("sleep").arg("600").spawn();
    let table = System::shared();
    let mut process = table.me().process.clone();
    process.start_time = table.running(serve.pid()).unwrap().start_time;
    let owner = json!({ "pid": serve.pid(), "process": process });

    let short = |word: String| if word == "300000" || word == "5000" { "20".into() } else { word };
    let arguments = prepare_as_swamp(&a).into_iter().map(short);
    let _first = sb.sidecar(arguments).args(["--owner-pid", &serve.pid().to_string()]).spawn();
    wait_until("the socket", || Control::new(a.private("ls.sock")).answers());
    let pid = a.pid();
    assert_eq!(a.presence()["owner"], owner);
    // Long past its idle time, a caller with no owner finds and reuses it.
    std::thread::sleep(std::time::Duration::from_millis(200));
    a.insert().ok();
    assert_eq!(a.pid(), pid);

    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "20");
    fs::write(a.shared(&format!("replace-{pid}")), "").unwrap();
    a.insert().ok();
    assert!(a.pid() != pid && a.presence()["owner"] == owner);

    serve.kill();
    wait_until("the idle exit", || !a.is_locked("supervisor.lock"));
    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "60000");
    a.insert().ok();
    assert_eq!((a.presence().get("owner"), a.published_rows()), (None, 3));
}
