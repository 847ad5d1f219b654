//! Start, reuse, replace and exit.

use std::fs;
use std::time::Duration;

use super::fixture::Checkout;
use crate::support::*;

/// Runs a write that must replace the sidecar, and gives the time that it took.
#[track_caller]
fn assert_replaces(a: &Checkout, write: Cmd) -> Duration {
    let old = a.pid();
    let elapsed = write.ok().elapsed;
    assert!(a.pid() != old && is_running(a.pid()) && !is_running(old));
    elapsed
}

#[test]
fn a_killed_a_marked_and_a_frozen_sidecar_are_replaced() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    a.kill_sidecar();
    assert_replaces(&a, a.insert());

    let mark = a.shared(&format!("replace-{}", a.pid()));
    fs::write(&mark, "").unwrap();
    let without_waiting = assert_replaces(&a, a.insert());
    assert!(!mark.exists());

    signal(a.pid(), Signal::SIGSTOP);
    let frozen = assert_replaces(&a, a.insert());
    assert!(frozen < without_waiting + Duration::from_secs(4), "it took {frozen:?}");
    assert_eq!(a.published_rows(), 3);
}

#[test]
fn a_sidecar_that_is_busy_uploading_is_left_alone() {
    let sb = Sandbox::new();
    let (proxy, store) = sb.backend(Kind::S3).proxied();
    let a = Checkout::at(&sb, &store, "a/app.db");
    let slow = When::matching(|request| request.target.contains("_litestream"));
    let _slow = proxy.rule(slow, Fault::Delay(Duration::from_millis(1200)));
    a.sql("create table t as select randomblob(3000000)").ok();
    assert_eq!(a.log().matches("sidecar started").count(), 1);
}

#[test]
fn another_endpoint_another_route_and_an_upgrade_replace_the_sidecar() {
    let sb = Sandbox::new();
    let direct = sb.backend(Kind::S3);
    let a = Checkout::new(&sb, &direct);
    let (proxy, proxied) = direct.proxied();
    let through_proxy = Checkout::at(&sb, &proxied, "a/app.db");
    assert_replaces(&a, through_proxy.insert());
    assert!(proxy.traffic().count(|request| request.is_upload()) > 0);

    sb.set_env("AWS_CONFIG_FILE", sb.write_file("aws.ini", "").to_str().unwrap());
    assert_replaces(&a, through_proxy.insert());

    let upgraded = sb.path("upgraded");
    sb.command("cp").arg(Tool::Ours.path()).arg(&upgraded).ok();
    let write = || {
        let write = sb.command(&upgraded).args(["write", "--db", "a/app.db", "--replica"]);
        write.args([&proxied.url(), "--", "true"])
    };
    assert_replaces(&a, write());
    let pid = a.pid();
    write().ok();
    assert_eq!((a.pid(), a.published_rows()), (pid, 2));
}

#[test]
fn a_sidecar_whose_credentials_have_expired_gives_way_to_the_callers() {
    let sb = Sandbox::new();
    let (proxy, store) = sb.backend(Kind::Ministack).proxied();
    sb.set_env("AWS_SESSION_TOKEN", "yesterday");
    let a = Checkout::new(&sb, &store);
    let pid = a.pid();
    sb.set_env("AWS_SESSION_TOKEN", "today");
    a.insert().ok();
    assert_eq!(a.pid(), pid, "credentials that still work are no reason");

    let old =
        When::matching(|it| it.header("x-amz-security-token").as_deref() == Some("yesterday"));
    let _expired = proxy.rule(old, Fault::Status(403));
    assert_replaces(&a, a.insert());
    assert_eq!(a.published_rows(), 2);
}

#[test]
fn twenty_commands_at_once_give_one_sidecar() {
    let sb = Sandbox::new();
    let a = Checkout::at(&sb, &sb.backend(Kind::Folder), "a/app.db");
    let sql = "create table if not exists t(x); insert into t values (1)";
    let mut writes: Vec<_> = (0..20).map(|_| a.sql(sql).spawn()).collect();
    for write in &mut writes {
        write.wait().assert_ok();
    }
    assert_eq!((a.log().matches("sidecar started").count(), a.published_rows()), (1, 20));
}

#[test]
fn an_idle_exit_never_overlaps_a_command() {
    let sb = Sandbox::new();
    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "20");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let script = r#"set -e; cd a; before=$(cat .app.db-replication/presence.json); sleep "$PAUSE"
        sqlite3 -cmd ".timeout 60000" app.db "insert into t values (1)"
        [ "$before" = "$(cat .app.db-replication/presence.json)" ]"#;
    a.shell(script).env("PAUSE", "0.5").ok();
    // Each write arrives at another moment of the exit.
    for gap in 0..15 {
        std::thread::sleep(Duration::from_millis(gap * 5));
        a.shell(script).env("PAUSE", "0.03").ok();
    }
    wait_until("the idle exit", || !a.shared("presence.json").exists());
    assert!(!a.private("ls.sock").exists());
    assert_eq!(a.published_rows(), 16);
}

#[test]
fn an_idle_exit_and_a_shutdown_end_with_a_final_sync() {
    for idle_ms in ["20", "60000"] {
        let sb = Sandbox::new();
        sb.set_env("SWAMP_SIDECAR_IDLE_MS", idle_ms);
        let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
        let (mut session, _) = a.session();
        let (pid, in_use) = (a.pid(), a.lock_file("use.lock"));
        in_use.lock_shared().unwrap();
        session.close_stdin();
        session.wait().assert_ok();
        // So soon after a sync, nothing but another sync ships it.
        a.commit();
        in_use.unlock().unwrap();
        if idle_ms == "60000" {
            a.local("shutdown").ok().assert_says(&format!("pid {pid}"));
            assert!(!a.is_locked("supervisor.lock"));
        }
        wait_until("the exit", || !is_running(pid));
        assert!(!a.shared("presence.json").exists());
        sb.assert_restores(&a.db, &a.store.at("_litestream/000000000001"));
        a.local("shutdown").ok().assert_says("No sidecar is running");
    }
}

#[test]
fn a_new_lineage_replaces_the_sidecar_and_a_superseded_one_exits_without_writing() {
    let sb = Sandbox::new();
    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "600000");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    b.insert().ok();
    assert_replaces(&a, a.insert());
    assert_eq!(a.presence()["lineageFence"], 3);

    let (pid, before) = (b.pid(), a.store.at("_litestream/000000000002").keys());
    b.commit();
    wait_until("the superseded sidecar's exit", || !is_running(pid));
    assert!(b.log().contains("its lineage is superseded"));
    assert_eq!(a.store.at("_litestream/000000000002").keys(), before);
}

#[test]
fn a_sidecar_does_not_outlive_its_checkout() {
    let sb = Sandbox::new();
    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "600000");
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let pid = a.pid();
    fs::rename(a.db.parent().unwrap(), sb.path("moved away")).unwrap();
    wait_until("the exit", || !is_running(pid));
}

#[test]
fn a_database_that_replicate_has_is_refused_before_the_command_runs() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    a.local("shutdown").ok();
    let other = sb.replicate(Tool::Ours, &a.db, &sb.backend(Kind::Folder), "");
    other.ack();
    a.insert().run().assert_code(1).assert_says("another process replicates");
    assert!(sqlite::query(&a.db, "select * from t").is_empty());
}
