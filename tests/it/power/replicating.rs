//! Uploads to a folder, checkpoints, retention, rollbacks and failovers.

use super::run::commit;
use super::*;

const ONCE: &str = "replicate -once @app/db file://@replica";
const HAS_LEASE: &str = "this instance has the lease";

struct Sidecar {
    daemon: Daemon,
    control: Control,
    db: String,
    command: String,
}

/// `settings` is as for [`Sandbox::replicate`].
fn config(run: &Run, db: &str, settings: &str) -> (String, Control) {
    let (sandbox, db, url) =
        (run.machine.sandbox, run.machine.path(db), run.machine.path("replica"));
    let control = Control::new(sandbox.fresh_path(".sock"));
    let text = format!(
        "socket: {{enabled: true, path: {:?}}}\nsync-interval: 1ms\n\
         dbs:\n  - path: {db}\n    replica: {{url: 'file://{url}'}}\n{settings}\n",
        control.path
    );
    (sandbox.write_file(sandbox.fresh_path(".yml"), text).display().to_string(), control)
}

impl Sidecar {
    fn start(run: &Run, db: &str, settings: &str) -> Self {
        let (config, control) = config(run, db, settings);
        let command = format!("replicate -config {config}");
        Self { daemon: run.sidecar(&command).spawn(), control, db: run.machine.path(db), command }
    }

    #[track_caller]
    fn wait_for_log(&mut self, run: &mut Run, words: &str) {
        wait_until(words, || {
            // A lease whose own sync has failed would have to run out first.
            if run.excuses() {
                self.daemon.kill();
                if words == HAS_LEASE {
                    run.expire_lease("replica");
                }
                self.daemon = run.sidecar(&self.command).spawn();
            }
            let is_running = self.daemon.is_running();
            assert!(is_running || run.machine.failed_sync().is_some(), "replicate has exited");
            is_running && self.daemon.log().contains(words)
        });
    }

    #[track_caller]
    fn acknowledge(&mut self, run: &mut Run) {
        wait_until("an acknowledgement", || {
            assert!(self.daemon.is_running(), "replicate has exited");
            self.control.try_ack(self.db.as_ref(), 5).is_ok()
        });
        run.is_promised();
    }
}

fn replicate_two_commits(run: &mut Run) {
    run.shell("mkdir app");
    for (name, state) in [("a", "a"), ("b", "ab")] {
        run.may_become(state);
        run.write("app/db", name);
        run.succeed(ONCE);
    }
    run.is_promised();
}

/// The application comes up first and writes, so a database that went back would now diverge.
fn goes_on(run: &mut Run) {
    run.assert_promised(&run.restored());
    if run.has_lost_writes {
        run.succeed(ONCE);
    }
    let state = run.state("app/db");
    run.assert_promised(&state);
    run.write("app/db", "z");
    run.succeed(ONCE);
    assert_eq!(run.restored(), state + "z");
}

#[test]
fn the_first_uploads_on_fuse() {
    let act = |run: &mut Run| {
        let mut application = run.open("app/db");
        run.may_become("a");
        application.execute(&commit('a'));
        let mut sidecar = Sidecar::start(run, "app/db", "");
        sidecar.acknowledge(run);
        run.may_become("ab");
        application.execute(&commit('b'));
        sidecar.acknowledge(run);
    };
    Scenario { prepare: |run| run.shell("mkdir app"), act, judge: goes_on }.survives(4);
}

#[test]
fn an_upload_into_folders_that_nobody_has_synced_on_fuse() {
    let act = |run: &mut Run| {
        run.may_become("a");
        run.write("app/db", "a");
        run.shell("mkdir -p replica/ltx/0 replica/ltx/9");
        run.succeed(ONCE);
        run.is_promised();
    };
    Scenario { prepare: |run| run.shell("mkdir app"), act, judge: goes_on }.survives(8);
}

#[test]
fn a_checkpoint_on_fuse() {
    let act = |run: &mut Run| {
        let mut application = run.open("app/db");
        let mut sidecar = Sidecar::start(run, "app/db", "    truncate-page-n: 8");
        sidecar.acknowledge(run);
        for (name, state) in [('c', "abc"), ('d', "abcd"), ('e', "abcde")] {
            run.may_become(state);
            application.execute(&commit(name));
            sidecar.acknowledge(run);
            if name == 'd' {
                // A failed sync brings an earlier checkpoint, after which the WAL stays short.
                let is_done = || run.size("app/db-wal") == 0 || run.machine.failed_sync().is_some();
                wait_until("the WAL to be truncated", is_done);
            }
        }
    };
    Scenario { prepare: replicate_two_commits, act, judge: goes_on }.survives(4);
}

#[test]
fn compaction_and_retention_on_fuse() {
    let act = |run: &mut Run| {
        let settings = "levels: [{interval: 1ms}]\nl0-retention: 1ms
l0-retention-check-interval: 1ms\nsnapshot: {retention: 1ms}";
        let config = config(run, "app/db", settings).0;
        run.may_become("abc");
        run.write("app/db", "c");
        let once = format!("replicate -once -enforce-retention -config {config}");
        run.succeed(&format!("{once} -force-snapshot"));
        run.is_promised();
        wait_until("the first snapshot to expire", || {
            run.succeed(&once);
            run.size("replica/ltx/9/0000000000000001-0000000000000001.ltx") == 0
        });
    };
    Scenario { prepare: replicate_two_commits, act, judge: goes_on }.survives(4);
}

#[test]
fn a_rollback_on_fuse() {
    let act = |run: &mut Run| {
        let mut application = run.open("app/db");
        run.may_become("abc");
        application.execute(&commit('c'));
        run.may_become("a");
        run.succeed("rollback --db @app/db --replica file://@replica --to 0000000000000001");
        run.is_promised();
    };
    let judge = |run: &mut Run| {
        if run.state("app/db") == "a" {
            run.succeed("restore --at before-rollback-0000000000000004 -o @undone file://@replica");
            assert_eq!(run.state("undone"), "abc");
        }
        goes_on(run);
    };
    Scenario { prepare: replicate_two_commits, act, judge }.survives(4);
}

#[test]
fn a_failover_on_fuse() {
    fn start(run: &Run, db: &str) -> Sidecar {
        Sidecar::start(run, db, "lease: true\nlease-ttl: 1h")
    }
    let act = |run: &mut Run| {
        let mut first = start(run, "app/db");
        first.wait_for_log(run, HAS_LEASE);
        let mut second = start(run, "standby/db");
        second.wait_for_log(run, cluster::STANDING_BY);
        run.may_become("abc");
        run.open("app/db").execute(&commit('c'));
        first.acknowledge(run);
        let stopped = first.daemon.stop();
        assert!(stopped.status.success() || run.machine.failed_sync().is_some(), "{stopped}");
        second.wait_for_log(run, HAS_LEASE);
        run.may_become("abcd");
        run.open("standby/db").execute(&commit('d'));
        second.acknowledge(run);
    };
    let judge = |run: &mut Run| {
        run.assert_promised(&run.restored());
        run.expire_lease("replica");
        let mut expected = None;
        for (db, name) in [("standby/db", "y"), ("app/db", "z")] {
            let mut instance = start(run, db);
            instance.wait_for_log(run, HAS_LEASE);
            let state = run.state(db);
            match expected {
                None => run.assert_promised(&state),
                Some(expected) => assert_eq!(state, expected),
            }
            run.write(db, name);
            expected = Some(state + name);
            instance.daemon.stop().assert_ok();
        }
        assert_eq!(Some(run.restored()), expected);
    };
    Scenario { prepare: replicate_two_commits, act, judge }.survives(4);
}

/// Here the disk is synced beside the upload, and not before it.
#[test]
fn after_an_upload_to_a_bucket_on_fuse() {
    let sandbox = Sandbox::new();
    let once = format!("replicate -once @db {}", sandbox.backend(Kind::S3).url());
    let mut run = Run::boot(&sandbox, Disk::default(), Promise::default());
    let mut application = run.open("db");
    for name in "abc".chars() {
        application.execute(&commit(name));
        run.succeed(&once);
    }
    let disk = run.machine.disk().after_power_cut(Survivors::None);
    let mut run = Run::boot(&sandbox, disk, Promise::default());
    run.write("db", "z");
    assert_eq!(run.state("db"), "abcz");
    run.succeed(&once);
}
