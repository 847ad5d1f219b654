//! `status` for a database that `replicate` serves, with a socket and without.

use super::{problems, report};
use crate::drop_in::{replica_of_another_database, replicate};
use crate::support::*;

/// The status in Litestream's table, which must agree with the exit status.
#[track_caller]
fn in_table(sb: &Sandbox) -> String {
    let output = sb.sidecar(["status", "-json", "-config", "plain.yml"]).run();
    let status = output.json()[0]["status"].as_str().unwrap().to_owned();
    output.assert_code(if status == "ok" { 0 } else { 1 });
    status
}

fn configure(sb: &Sandbox, replica: &Backend, keys: &str) {
    sb.write_file(
        "plain.yml",
        format!("dbs: [{{path: a.db, {keys} replica: {{url: '{}'}}}}]", replica.url()),
    );
}

#[test]
fn a_stalled_a_frozen_and_a_missing_daemon_are_not_healthy() {
    let sb = Sandbox::new();
    let (proxy, replica) = sb.backend(Kind::S3).proxied();
    let mut app = App::open(sb.path("a.db"));
    app.step();
    configure(&sb, &replica, "");
    let status = || sb.sidecar(["status", "--db", "a.db"]);
    let mut daemon = sb.sidecar(["replicate", "-config", "plain.yml"]).spawn();
    let is_uploaded = || {
        let status = report(status());
        status["healthy"] == true
            && status["copies"][0]["localChanges"] == false
            && status["copies"][0]["replicatedTxid"].is_string()
    };
    wait_until("the upload", is_uploaded);
    status().ok().assert_says(&format!("replicate  pid {}", daemon.pid()));
    assert_eq!(in_table(&sb), "ok");

    let denied = proxy.rule(When::upload(), Fault::Status(403));
    app.step();
    daemon.wait_for_log("403");
    assert_eq!(problems(status()), ["replication_stalled"]);
    status().run().assert_says("403");
    assert_eq!(in_table(&sb), "error");
    drop(denied);
    wait_until("the recovery", is_uploaded);

    daemon.signal(Signal::SIGSTOP);
    app.step();
    assert_eq!(problems(status()), ["sidecar_frozen"]);
    daemon.kill();
    assert_eq!(problems(status()), ["replication_stalled"]);
    replicate(&sb, &["-once"], "a.db", &replica).ok();
    status().ok().assert_says("not running");
    assert_eq!(in_table(&sb), "ok");
}

#[test]
fn a_commit_that_the_daemon_has_not_noticed_yet_is_shown() {
    let sb = Sandbox::new();
    let mut app = App::open(sb.path("a.db"));
    app.commit();
    let replica = sb.backend(Kind::Folder);
    let daemon = sb.replicate(Tool::Ours, sb.path("a.db"), &replica, "    monitor-interval: 0s");
    let has_changes = || {
        let status = report(sb.sidecar(["status", "--db", "a.db"]));
        status["copies"][0]["localChanges"].as_bool().unwrap()
    };
    for _ in 0..2 {
        daemon.ack();
        wait_until("the upload to show", || !has_changes());
        app.commit();
        assert!(has_changes());
    }
}

#[test]
fn a_refusal_shows_until_the_database_is_restored() {
    let sb = Sandbox::new();
    let replica = replica_of_another_database(&sb, sb.backend(Kind::Folder));
    App::open(sb.path("a.db")).commit();
    configure(&sb, &replica, "meta-path: elsewhere,");
    let status = || sb.sidecar(["status", "--db", "a.db"]).env("LITESTREAM_CONFIG", "plain.yml");
    let assert_refused = || {
        status().run().assert_code(1).assert_says("allow-bury");
        assert_eq!(in_table(&sb), "error");
        sb.sidecar(["status", "-config", "plain.yml"]).run().assert_says("allow-bury");
    };
    let mut daemon = sb.sidecar(["replicate", "-config", "plain.yml"]).spawn();
    wait_until("the refusal", || status().run().stdout.contains("allow-bury"));
    assert_refused();
    daemon.stop();
    assert_refused();

    sb.sidecar(["restore", "-force", "-config", "plain.yml", "a.db"]).ok();
    status().ok().assert_says("last error none").assert_says("a.db.kept-");
    assert_eq!(in_table(&sb), "ok");
    App::open(sb.path("a.db")).commit();
    assert_eq!(problems(status()), ["replication_stalled"]);
    sb.sidecar(["status", "-config", "plain.yml"]).run().assert_says("the replica lacks commits");
    sb.sidecar(["replicate", "-once", "-config", "plain.yml"]).ok();
    assert_eq!(in_table(&sb), "ok");
}

#[test]
fn a_restore_under_the_daemon_that_refused_asks_for_a_restart() {
    let sb = Sandbox::new();
    let replica = replica_of_another_database(&sb, sb.backend(Kind::Folder));
    // While it is open, a restore changes the counters in page 1.
    let mut app = App::open(sb.path("a.db"));
    app.commit();
    configure(&sb, &replica, "");
    let status = || sb.sidecar(["status", "--db", "a.db"]);
    let mut daemon = sb.sidecar(["replicate", "-config", "plain.yml"]).spawn();
    wait_until("the refusal", || status().run().stdout.contains("allow-bury"));
    sb.sidecar(["restore", "-force", "-config", "plain.yml", "a.db"]).ok();
    for form in [status(), sb.sidecar(["status", "-config", "plain.yml"])] {
        form.run().assert_code(1).assert_says("restart `replicate`");
    }
    status().run().assert_says("a.db.kept-");
    daemon.stop();
    status().ok().assert_says("last error none");
    assert_eq!(in_table(&sb), "ok");
}

#[test]
fn a_rollback_shows_until_it_is_allowed() {
    let sb = Sandbox::new();
    let replica = sb.backend(Kind::Folder);
    configure(&sb, &replica, "");
    let status = || sb.sidecar(["status", "--db", "a.db"]);
    let upload = || {
        App::open(sb.path("a.db")).commit();
        replicate(&sb, &["-once"], "a.db", &replica).ok();
        report(status())["copies"][0]["localTxid"].as_str().unwrap().to_owned()
    };
    let earlier = upload();
    assert_ne!(upload(), earlier);
    sb.sidecar(["restore", "-force", "-txid", &earlier, "-config", "plain.yml", "a.db"]).ok();

    assert_eq!(problems(status()), ["replica_would_be_buried"]);
    assert_eq!(report(status())["copies"][0]["localTxid"], earlier);
    let table = sb.sidecar(["status", "-json", "-config", "plain.yml"]).run();
    assert_eq!(table.assert_code(1).assert_says("allow-bury").json()[0]["local_txid"], earlier);
    replicate(&sb, &["-once"], "a.db", &replica).run().assert_code(1);
    assert_eq!(problems(status()), ["replica_would_be_buried"]);

    replicate(&sb, &["-once", "-allow-bury"], "a.db", &replica).ok();
    status().ok();
    assert_eq!(in_table(&sb), "ok");
}

#[test]
fn a_database_that_is_deleted_under_the_daemon_is_to_be_restored() {
    let sb = Sandbox::new();
    App::open(sb.path("a.db")).commit();
    configure(&sb, &sb.backend(Kind::Folder), "");
    let status = || sb.sidecar(["status", "--db", "a.db"]);
    let _daemon = sb.sidecar(["replicate", "-config", "plain.yml"]).spawn();
    wait_until("the upload", || report(status())["copies"][0]["replicatedTxid"].is_string());
    std::fs::remove_file(sb.path("a.db")).unwrap();
    assert_eq!(in_table(&sb), "error");
    assert_eq!(problems(status()), ["copy_missing"]);
    status().run().assert_says("`restore` it from");
}

#[test]
fn a_database_that_was_never_opened_is_stalled() {
    let sb = Sandbox::new();
    sb.write_file("a.db", "no database, whatever its name");
    configure(&sb, &sb.backend(Kind::Folder), "");
    let _daemon = sb.sidecar(["replicate", "-config", "plain.yml"]).spawn();
    wait_until("the stall", || {
        problems(sb.sidecar(["status", "--db", "a.db"])) == ["replication_stalled"]
    });
    assert_eq!(in_table(&sb), "error");
}

#[test]
fn a_long_sync_interval_is_no_stall() {
    let sb = Sandbox::new();
    let replica = sb.backend(Kind::Folder);
    let mut app = App::open(sb.path("a.db"));
    configure(&sb, &replica, "");
    let daemon = sb.replicate(Tool::Ours, "a.db", &replica, "      sync-interval: 1h");
    daemon.ack();
    app.step();
    assert_eq!(in_table(&sb), "ok");
}

#[test]
fn a_replica_shows_its_newest_state_and_is_not_healthy_once_that_is_lost() {
    let sb = Sandbox::new();
    let mut app = App::open(sb.path("a.db"));
    for _ in 0..2 {
        app.step();
        sb.sidecar([
            "replicate",
            "-once",
            "a.db",
            &format!("file://{}", sb.path("backup").display()),
        ])
        .ok();
    }
    let status = || sb.sidecar(["status", "--replica", "backup"]);
    status().ok().assert_says("TXID 0000000000000003, captured");
    assert_eq!(report(status())["datastore"]["newest"]["txid"], "0000000000000003");

    sb.sidecar(["restore", "-o", "b.db", "backup"]).ok();
    sqlite::assert_same_rows(sb.path("a.db"), sb.path("b.db"));

    for level in ["1", "2", "3", "9"] {
        drop(std::fs::remove_dir_all(sb.path("backup/ltx").join(level)));
    }
    assert_eq!(problems(status()), ["replica_has_gap"]);
}
