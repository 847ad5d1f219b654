//! A sidecar that is not the application's user. Only root can be two users, so for anybody else
//! these tests say so and end.

#![cfg(target_os = "linux")]

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::support::*;

const ROOT: u32 = 0;
const APP: u32 = 41_000;
const SIDECAR: u32 = 42_000;

struct Machine {
    sandbox: Sandbox,
    replica: Backend,
}

fn give(path: impl AsRef<Path>, owner: u32, group: u32, mode: u32) {
    chown(&path, Some(owner), Some(group)).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
}

impl Machine {
    /// `d/a.db` is the application's, is in WAL mode, and is not open.
    fn new(group: u32, folder_mode: u32, db_mode: u32) -> Option<Self> {
        if !nix::unistd::geteuid().is_root() {
            eprintln!("not run: it needs root");
            return None;
        }
        let sandbox = Sandbox::new();
        let replica = sandbox.backend(Kind::Folder);
        fs::create_dir_all(replica.folder()).unwrap();
        for folder in replica.folder().ancestors().take_while(|it| *it != Path::new("/tmp")) {
            give(folder, ROOT, ROOT, 0o777);
        }
        // The build may lie where other users cannot reach it.
        sandbox.command("cp").arg(Tool::Ours.path()).arg("sidecar").ok();
        let db = sandbox.path("d/a.db");
        sandbox.command("sqlite3").arg(&db).arg("pragma journal_mode=wal; create table t(x)").ok();
        give(sandbox.path("d"), APP, group, folder_mode);
        give(db, APP, group, db_mode);
        Some(Self { sandbox, replica })
    }

    /// Each user is in its own group alone.
    fn run_as(&self, user: u32, program: &str) -> Cmd {
        let ids = [format!("--reuid={user}"), format!("--regid={user}")];
        self.sandbox.command("setpriv").args(ids).args(["--clear-groups", program])
    }

    fn replicate(&self, user: u32, flags: &[&str]) -> Cmd {
        let replicate = self.run_as(user, "./sidecar").arg("replicate").args(flags);
        replicate.args(["d/a.db", &self.replica.url()])
    }

    #[track_caller]
    fn assert_the_application_writes(&self) {
        let shell = self.run_as(APP, "sqlite3").args(["-cmd", ".timeout 60000", "d/a.db"]);
        shell.arg("insert into t values (randomblob(8))").ok();
    }
}

#[test]
fn a_sidecar_that_may_write_leaves_the_application_able_to() {
    for (user, group) in [(ROOT, APP), (SIDECAR, SIDECAR)] {
        let Some(machine) = Machine::new(group, 0o770, 0o660) else { return };
        let mut daemon = machine.replicate(user, &[]).spawn();
        daemon.wait_for_log("snapshot complete");
        machine.assert_the_application_writes();
        daemon.stop().assert_ok();
        machine.assert_the_application_writes();
        machine.replicate(user, &["-once"]).ok();
        machine.sandbox.assert_restores("d/a.db", &machine.replica);
    }
}

#[test]
fn a_sidecar_that_may_not_write_stops_at_once_and_leaves_no_file() {
    for (folder_mode, db_mode, named) in [(0o777, 0o644, "a.db ("), (0o755, 0o666, "/d (")] {
        let Some(machine) = Machine::new(APP, folder_mode, db_mode) else { return };
        for flags in [&[][..], &["-exec", "touch started"]] {
            let output = machine.replicate(SIDECAR, flags).run();
            output.assert_code(1).assert_says("uid 42000 cannot write").assert_says(named);
            output.assert_says("owner 41000, group 41000");
        }
        assert_eq!(fs::read_dir(machine.sandbox.path("d")).unwrap().count(), 1);
        assert!(!machine.sandbox.path("started").exists());
    }
}

#[test]
fn status_finds_the_one_database_that_the_sidecar_may_not_write() {
    let Some(machine) = Machine::new(APP, 0o755, 0o644) else { return };
    let sandbox = &machine.sandbox;
    machine.run_as(SIDECAR, "sqlite3").args(["b.db", "create table t(x)"]).ok();
    let entry = |db, name| {
        format!("{{path: {db}, replica: {{url: '{}'}}}}", machine.replica.at(name).url())
    };
    sandbox
        .write_file("two.yml", format!("dbs: [{}, {}]", entry("d/a.db", "a"), entry("b.db", "b")));
    let status = || sandbox.sidecar(["status", "-json", "-config", "two.yml", "d/a.db"]).run();
    assert_eq!(status().assert_ok().json()[0]["status"], "not initialized");
    let _daemon =
        machine.run_as(SIDECAR, "./sidecar").args(["replicate", "-config", "two.yml"]).spawn();
    wait_until("the other's status", || {
        sandbox.dir().join(".b.db-litestream/status.json").exists()
    });
    status().assert_code(1).assert_says("has never replicated this database");
}

#[test]
fn a_state_folder_of_another_user_is_named() {
    let Some(machine) = Machine::new(APP, 0o755, 0o644) else { return };
    fs::create_dir(machine.sandbox.path("d/.a.db-litestream")).unwrap();
    machine.replicate(APP, &[]).run().assert_code(1).assert_says(".a.db-litestream (owner 0");
}

#[test]
fn a_look_by_a_user_who_may_only_read_does_not_lock_the_application_out() {
    let Some(machine) = Machine::new(APP, 0o777, 0o644) else { return };
    machine.run_as(SIDECAR, "./sidecar").args(["status", "--db", "d/a.db"]).run().assert_code(1);
    machine.assert_the_application_writes();
}
