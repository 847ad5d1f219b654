//! What `write --stdio` gives a long-lived caller: the lease's state, notices, and a lease retaken.

use serde_json::json;

use super::*;
use crate::supervisor::fixture::{confirm, next};

fn ask(session: &mut Daemon, op: &str) -> Value {
    session.send_line(&json!({ "op": op }).to_string());
    next(session)
}

fn serve(sb: &Sandbox, datastore: &Backend, interval: &str) -> (Daemon, Value) {
    let command = sb.on_copy("write --stdio --serve", db("a"), datastore);
    let mut session = command
        .env("SWAMP_SIDECAR_PUBLISH_INTERVAL", interval)
        .env("SWAMP_SIDECAR_LEASE_TTL_MS", "600")
        .spawn();
    let ready = next(&mut session);
    (session, ready)
}

#[test]
fn the_holder_learns_of_its_renewals_and_a_follower_of_the_holder() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let (mut session, _) = serve(&sb, &datastore, "0s");
    let first = ask(&mut session, "lease")["lease"].take();
    let renewed = first["renewedAtMs"].as_u64().unwrap();
    assert_eq!((&first["ours"], &first["fence"]), (&json!(true), &json!(1)));
    assert_eq!(first["expiresAtMs"], renewed + 600 + 10_000);
    wait_until("a renewal", || {
        ask(&mut session, "lease")["lease"]["renewedAtMs"].as_u64() > Some(renewed)
    });

    let follower = sb.on_copy("write --stdio --lease-wait=0s", db("b"), &datastore).run();
    let busy = follower.assert_code(75).json()["error"].take();
    assert_eq!(
        (&busy["code"], &busy["commits"]),
        (&json!("datastore_v3_writer_busy"), &json!("nothingWritten"))
    );
    assert_eq!(busy["lease"]["record"], datastore.get_json("_control/writer/fence-000000000001"));
    assert!(busy["lease"]["expiresAtMs"].as_u64() > first["expiresAtMs"].as_u64());
}

#[test]
fn a_lost_lease_is_retaken_and_nothing_is_confirmed_until_the_caller_resumes() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let (mut session, ready) = serve(&sb, &datastore, "0s");

    // With no other writer, the commit survives the loss.
    sql(&sb, db("a"), &add_sql("two"));
    operate(&sb, "lease release", &datastore).ok();
    assert_eq!(next(&mut session)["notice"], "lost");
    let retaken = next(&mut session);
    assert_eq!((&retaken["notice"], &retaken["fence"]), (&json!("retaken"), &json!(3)));
    assert_eq!((&retaken["dropped"], &retaken["epoch"]), (&json!(false), &ready["epoch"]));
    assert_eq!(ask(&mut session, "resume"), json!({"resumed": true}));
    assert_eq!(confirm(&mut session)["fence"], 3);
    assert_eq!(words(&sb, "b", &datastore), "one two");

    sql(&sb, db("a"), &add_sql("dropped"));
    session.signal(Signal::SIGSTOP);
    operate(&sb, "lease release", &datastore).ok();
    let mut rival = hold(sb.on_copy("write", db("b"), &datastore));
    session.signal(Signal::SIGCONT);
    let lost = next(&mut session);
    assert_eq!(
        (&lost["notice"], &lost["cause"]["commits"]),
        (&json!("lost"), &json!("savedLocally"))
    );
    assert_eq!(ask(&mut session, "lease")["lease"]["record"]["pid"], rival.pid());
    assert_eq!(ask(&mut session, "resume")["error"]["code"], "datastore_v3_writer_fenced");
    sql(&sb, db("b"), &add_sql("three"));
    rival.close_stdin();
    rival.wait().assert_ok();

    let retaken = next(&mut session);
    assert!(retaken["dropped"] == true && retaken["epoch"] != ready["epoch"], "{retaken}");
    assert_eq!(confirm(&mut session)["error"]["code"], "datastore_v3_writer_fenced");
    ask(&mut session, "resume");
    sql(&sb, db("a"), &add_sql("four"));
    session.close_stdin();
    session.wait().assert_ok();
    assert_eq!(words(&sb, "c", &datastore), "one two three four");
    assert_eq!(kept_words(&sb, "a"), ["one two dropped"]);
}

#[test]
fn a_lineage_that_is_found_broken_is_replaced_during_the_turn() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let verdict = sb.path("a/.app.db-replication/replica-verify.json");
    let (mut session, _) = serve(&sb, &datastore, "100ms");
    // The sidecar's own first verification may overwrite it.
    wait_until("the notice", || {
        let broken =
            r#"{"lineageFence":1,"txid":1,"checkedAt":"2026-10-28T12:00:00.000Z","ok":false}"#;
        fs::write(&verdict, broken).unwrap();
        session.stdout().contains("notice")
    });
    assert_eq!(next(&mut session), json!({"notice": "advanced", "fence": 3, "lineage": 3}));
    wait_until("the collection", || lineages(&datastore) == [3]);
    assert_eq!(confirm(&mut session)["fence"], 3);
    assert_eq!(words(&sb, "b", &datastore), "one");
}

#[test]
fn a_snapshot_interval_reaches_the_sidecar_and_replaces_one_that_has_another() {
    let sb = Sandbox::new();
    let a = crate::supervisor::fixture::Checkout::new(&sb, &sb.backend(Kind::Folder));
    let pid_with = |flags: &[&str]| {
        write_nothing(&sb, "a", &a.store, flags).ok();
        a.pid()
    };
    let (first, hourly) = (a.pid(), pid_with(&["--snapshot-interval=1h"]));
    assert_ne!(first, hourly);
    let config = fs::read_to_string(a.private("litestream.yml")).unwrap();
    assert!(config.contains("snapshot:\n  interval: 60m\n"), "{config}");
    assert_eq!([pid_with(&["--snapshot-interval=60m"]), pid_with(&[])], [hourly; 2]);
    for bad in ["4m", "330s", "25h"] {
        let refused = write_nothing(&sb, "a", &a.store, &["--snapshot-interval", bad]).run();
        refused.assert_code(2).assert_says("from 5m to 24h");
    }
}

#[test]
fn changes_that_are_made_while_the_lease_is_lost_are_not_published_at_the_retake() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let (mut session, _) = serve(&sb, &datastore, "0s");
    session.signal(Signal::SIGSTOP);
    operate(&sb, "lease release", &datastore).ok();
    let held = json!({
        "holder": "ann@far", "hostname": "far", "pid": 1, "fence": 3, "nonce": "n", "ttlMs": 600_000,
        "acquiredAt": jiff::Timestamp::now().to_string(),
    });
    datastore.put("_control/writer/fence-000000000003", held.to_string());
    session.signal(Signal::SIGCONT);
    assert_eq!(next(&mut session)["notice"], "lost");
    assert_eq!(ask(&mut session, "lease")["lease"]["fence"], 3);

    sql(&sb, db("a"), "DELETE FROM t");
    operate(&sb, "lease release", &datastore).ok();
    assert_eq!(next(&mut session)["error"]["code"], "local_changes");
    assert_eq!(words(&sb, "b", &datastore), "one");
}
