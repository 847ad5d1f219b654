//! A replica that is slow or down holds nothing else back.

use std::time::Duration;

use super::*;

#[test]
fn a_silent_replica_holds_back_neither_exec_nor_the_other_and_fails_the_exit_only_if_waited_for() {
    let (story, proxy) = Story::with_a_bucket();
    let _fault = proxy.rule(When::any(), Fault::Swallow);
    for (keys, status) in [("wait: false", 0), ("", 1)] {
        story.configure(keys);
        let config = story.sandbox.path(format!("{DB}.yml"));
        let text = std::fs::read_to_string(&config).unwrap();
        let patience = if status == 0 { "1h" } else { "1s" };
        story.sandbox.write_file(&config, format!("{text}shutdown-sync-timeout: {patience}\n"));
        story.commit(DB);
        // The store's own deadline must not be what ends the wait.
        let command =
            story.command(DB, "replicate -exec").arg("sh -c 'touch started; exec sleep 999'");
        let mut daemon = command.env("SWAMP_SIDECAR_STORE_TIMEOUT_MS", "3600000").spawn();
        wait_until("the command", || std::fs::remove_file(story.sandbox.path("started")).is_ok());
        let running =
            Running { daemon, control: Control::new(story.socket(DB)), db: story.sandbox.path(DB) };
        story.commit(DB);
        running.ack_of("near");
        story.sandbox.assert_restores(DB, &story.near);
        if status == 0 {
            running.ack();
        } else {
            assert!(running.control.try_ack(&running.db, 1).unwrap_err().contains("replica "));
        }
        daemon = running.daemon;
        let ended = daemon.stop();
        ended.assert_says("may lack the newest commits");
        assert_eq!(ended.stdout.contains("final sync failed"), status == 1, "{ended}");
    }
}

#[test]
fn after_an_outage_and_a_restart_a_replica_gets_only_what_changed() {
    let (story, proxy) = Story::with_a_bucket();
    story.configure("wait: false");
    let mut app = App::open(story.sandbox.path(DB));
    app.grow_to(2_000_000);
    story.once(DB).assert_ok();

    let denial = proxy.rule(When::any(), Fault::Status(403));
    let mut running = story.start(DB);
    for _ in 0..2 {
        app.commit();
        running.ack();
        running.daemon.stop().assert_ok().assert_says("not waited for");
        app.checkpoint("TRUNCATE");
        running = story.start(DB);
    }
    running.ack();
    proxy.take_traffic();
    denial.release();
    wait_until("the replica to catch up", || {
        let request = json!({ "path": running.db, "replica": "far" });
        running.control.post("/sync", &request).status == 200
    });
    assert!(proxy.traffic().bytes() < 200_000, "{} bytes", proxy.traffic().bytes());
    story.assert_both_have(DB);
}

#[test]
fn a_replica_that_comes_back_with_commits_that_the_database_lacks_keeps_them() {
    let (story, proxy) = Story::with_a_bucket();
    story.configure_as(&[("near", &story.near, LAZY), ("far", &story.far, "")]);
    story.commit(DB);
    let mut first = story.start(DB);
    first.ack_of("near");
    story.commit(DB);
    first.ack();
    first.daemon.kill();

    let denial = proxy.rule(When::any(), Fault::Status(403));
    story.configure("wait: false");
    story.restore(OTHER, "").assert_ok();
    story.commit(OTHER);
    let next = story.start(OTHER);
    next.ack();
    denial.release();
    next.daemon.wait_for_log("replication to one replica has stopped");
    story.commit(OTHER);
    next.ack();
    story.sandbox.assert_restores(OTHER, &story.near);
    story.sandbox.assert_restores(DB, &story.far);
    story.restore(OTHER, "-o out.db").assert_code(1).assert_says("-replica NAME");
}

#[test]
fn an_upload_that_is_stuck_does_not_keep_the_wal_from_restarting() {
    let (story, proxy) = Story::with_a_bucket();
    story.configure("wait: false");
    let mut app = App::open_with(story.sandbox.path(DB), "PRAGMA wal_autocheckpoint = 0");
    app.grow_to(5_000_000);
    app.execute("CREATE TABLE churn AS SELECT zeroblob(1000000) AS x");
    let stuck = proxy.rule(When::upload(), Fault::HoldBefore);
    let running = story.start(DB);
    stuck.wait_hit();
    let wal_bytes = || running.control.get("/state").json()["databases"][0]["wal_bytes"].as_u64();
    let mut longest = None;
    wait_until_within(Duration::from_mins(5), "the WAL to restart", || {
        app.execute("UPDATE churn SET x = randomblob(1000000)");
        running.ack();
        let now = wal_bytes();
        longest = longest.max(now);
        assert!(longest < Some(100 << 20), "the WAL keeps growing");
        now < longest
    });
    stuck.release();
    running.ack_of("far");
    story.assert_both_have(DB);
}

#[test]
fn a_folder_that_goes_away_and_comes_back_restores_after_every_acknowledgement() {
    for count in [1, 2] {
        let story = Story::new();
        story.configure_as(&[("far", &story.far, ""), ("near", &story.near, "")][..count]);
        let (folder, aside) = (story.far.folder(), story.sandbox.path("aside"));
        story.commit(DB);
        let running = story.start(DB);
        running.ack();
        let acknowledge = || {
            running.ack();
            story.sandbox.assert_restores(DB, &story.far);
        };
        std::fs::rename(&folder, &aside).unwrap();
        acknowledge();
        story.commit(DB);
        acknowledge();
        wait_until("the disk to be back", || {
            let _ = std::fs::rename(&folder, story.sandbox.fresh_path(".covered"));
            std::fs::rename(&aside, &folder).is_ok()
        });
        story.commit(DB);
        acknowledge();
    }
}
