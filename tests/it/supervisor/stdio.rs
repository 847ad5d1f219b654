//! `write --stdio`.

use serde_json::json;

use super::fixture::{Checkout, assert_confirms, confirm, next};
use crate::support::*;

#[test]
fn each_request_gets_one_line_and_the_end_of_input_confirms_and_releases() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    let (mut session, ready) = b.session();
    let expected = json!({"ready": true, "fence": 2, "lineage": 2, "restored": true, "sidecarPid": b.pid(), "dropped": false, "epoch": b.json("epoch.json")});
    assert_eq!(ready.to_string(), expected.to_string());

    for bad in ["confirm", r#"{"op":"commit"}"#, "{}", &"x".repeat(200_000)] {
        session.send_line(bad);
        assert_eq!(next(&mut session)["error"]["code"], "stdio_bad_request");
    }
    b.commit();
    session.send_line("\r\n{ \"op\": \"confirm\", \"id\": 1 }\r");
    let first = next(&mut session);
    let head = a.store.get_json("_control/lineage/000000000002/head-000000000002.json");
    assert_eq!(first, json!({"txid": head["txid"], "fence": 2}));
    assert_eq!((confirm(&mut session), a.published_rows()), (first.clone(), 1));

    b.commit();
    session.close_stdin();
    assert!(next(&mut session)["txid"].as_str() > first["txid"].as_str());
    assert!(a.is_released(2));
    assert_eq!(session.wait().assert_ok().stdout.lines().count(), 8);
    assert_eq!(a.published_rows(), 2);
}

#[test]
fn a_session_renews_its_lease_survives_a_frozen_sidecar_and_reports_a_lost_lease_unasked() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    sb.set_env("SWAMP_SIDECAR_LEASE_TTL_MS", "300");
    let (mut session, _) = a.session();
    let heartbeat = || a.store.get("_control/writer/heartbeat-000000000002");
    let first = wait_for("a heartbeat", heartbeat);
    wait_until("a renewal", || heartbeat().is_some_and(|later| later != first));

    let refused = a.run("write --stdio").env("SWAMP_LOCK_TIMEOUT_MS", "0").run();
    assert_eq!(refused.assert_code(75).json()["error"]["code"], "datastore_v3_writer_busy");

    let frozen = a.pid();
    signal(frozen, Signal::SIGSTOP);
    a.commit();
    assert_confirms(&mut session);
    assert!(!is_running(frozen));
    assert_eq!(a.published_rows(), 1);

    sb.sidecar(["lease", "release", "--replica", &a.store.url()]).ok();
    let lost = next(&mut session);
    assert!(lost["error"]["message"].as_str().unwrap().contains("lease"), "{lost}");
    assert!(!session.wait().status.success());
}

#[test]
fn a_failed_confirmation_can_be_repeated_and_a_signal_ends_the_session_in_good_order() {
    let sb = Sandbox::new();
    let (proxy, store) = sb.backend(Kind::S3).proxied();
    let a = Checkout::new(&sb, &store);
    let (mut session, _) = a.session();
    let denied = proxy.rule(When::method("PUT").path("head"), Fault::Status(403));
    a.commit();
    assert_eq!(confirm(&mut session)["error"]["code"], "datastore_v3_replication_unconfirmed");
    drop(denied);
    assert_confirms(&mut session);

    a.commit();
    session.stop().assert_code(143);
    assert_eq!(next(&mut session)["error"]["code"], "turn_cancelled");
    a.run("status").ok().assert_says("free; the last fence was");
    assert_eq!(a.published_rows(), 2);
}

#[test]
fn a_standby_keeps_its_copy_current_and_is_ready_when_the_turn_is_its_own() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    let (mut holder, _) = a.session();
    let standby = b.run("write --stdio --standby").env("SWAMP_LOCK_TIMEOUT_MS", "0");
    // Its own TTL only makes it read more often.
    let mut standby = standby.env("SWAMP_SIDECAR_LEASE_TTL_MS", "1500").spawn();
    assert_eq!(confirm(&mut standby)["error"]["code"], "datastore_v3_writer_busy");
    for _ in 0..2 {
        a.commit();
        let txid = confirm(&mut holder)["txid"].clone();
        wait_until("the standby's copy", || {
            b.run("status --json").run().json()["copies"][0]["publishedTxid"] == txid
        });
    }
    holder.close_stdin();
    holder.wait().assert_ok();
    let ready = next(&mut standby);
    assert_eq!([&ready["ready"], &ready["restored"]], [true, true]);
    b.commit();
    assert_confirms(&mut standby);
    assert_eq!(a.published_rows(), 3);

    let mut leaving = a.run("write --stdio --standby").spawn();
    leaving.close_stdin();
    assert_eq!(leaving.wait().assert_code(75).json()["error"]["commits"], "nothingWritten");
}
