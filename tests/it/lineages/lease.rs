//! Writers that meet: racing, waiting, taking over, and losing the lease.

use std::thread;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::*;

on_every_backend!(eight_writers_in_four_checkouts_lose_nothing);
fn eight_writers_in_four_checkouts_lose_nothing(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    // Each row counts those before it, so a write on a stale copy shows even if nothing is lost.
    let count = "CREATE TABLE IF NOT EXISTS t(x); INSERT INTO t SELECT count(*) FROM t";
    thread::scope(|scope| {
        for writer in 0..8 {
            let (sb, datastore, checkout) = (&sb, &datastore, (writer % 4).to_string());
            scope.spawn(move || {
                for _ in 0..2 {
                    let written = sb.write_sql(db(&checkout), datastore, count).ok();
                    assert!(!written.stderr.contains("kept"), "{written}");
                }
            });
        }
    });
    let all: Vec<_> = (0..16).map(|number| number.to_string()).collect();
    for checkout in ["0", "1", "2", "3", "new"] {
        assert_eq!(words(&sb, checkout, &datastore), all.join(" "));
    }
}

on_every_backend!(a_writer_waits_for_a_live_holder_until_it_is_released);
fn a_writer_waits_for_a_live_holder_until_it_is_released(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    add(&sb, "a", &datastore, "one").ok();
    operate(&sb, "lease release", &datastore).ok().assert_says("Nobody");
    let script =
        format!("sqlite3 {} \"{}\" && echo $$ && exec sleep 600", db("a"), add_sql("lost"));
    let holder = sb.on_copy("write", db("a"), &datastore).env("SWAMP_SIDECAR_LEASE_TTL_MS", "900");
    let mut holder = holder.args(["--publish-interval=0s", "--", "sh", "-c", &script]).spawn();
    let command: u32 = holder.next_line().trim().parse().unwrap();
    wait_until("a renewal", || datastore.get("_control/writer/heartbeat-000000000002").is_some());

    for checkout in ["a", "b"] {
        let busy = add(&sb, checkout, &datastore, "no").env("SWAMP_LOCK_TIMEOUT_MS", "100").run();
        busy.assert_code(75).assert_says("datastore_v3_writer_busy");
        busy.assert_says(&format!("pid {}", holder.pid()));
    }
    let mut waiting = add(&sb, "b", &datastore, "two").spawn();
    operate(&sb, "lease release", &datastore).ok().assert_says("fence 2");
    waiting.wait().assert_ok();

    let lost = holder.wait();
    lost.assert_code(1).assert_says("datastore_v3_writer_fenced").assert_says("not published");
    assert!(!is_running(command));
    assert_eq!(words(&sb, "a", &datastore), "one two");
    assert_eq!(kept_words(&sb, "a"), ["one lost"]);
}

#[test]
fn another_machines_lease_is_taken_only_once_it_has_expired() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    sb.set_env("SWAMP_LOCK_TIMEOUT_MS", "0");
    add(&sb, "a", &datastore, "one").ok();
    let ago = |seconds| (Timestamp::now() - SignedDuration::from_secs(seconds)).to_string();
    let lease = json!({
        "holder": "ann@\u{1b}[2Jfar", "hostname": "far", "pid": 1,
        "fence": 7, "nonce": "n", "ttlMs": 600_000, "acquiredAt": ago(700),
    });
    datastore.put("_control/writer/fence-000000000007", lease.to_string());
    let renew = |nonce: &str| {
        let heartbeat = json!({"fence": 7, "nonce": nonce, "renewedAt": ago(0)});
        datastore.put("_control/writer/heartbeat-000000000007", heartbeat.to_string());
    };
    renew("n");
    add(&sb, "a", &datastore, "no").run().assert_code(75).assert_says(r"ann@\u{1b}[2Jfar");

    renew("of another holder");
    let legacy = json!({"hostname": "far", "pid": 1, "ttlMs": 600_000, "acquiredAt": ago(0)});
    datastore.put("_control/writer.lock", legacy.to_string());
    add(&sb, "a", &datastore, "no").run().assert_code(75).assert_says("writer.lock");

    datastore.delete("_control/writer.lock");
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!((words(&sb, "b", &datastore), lineages(&datastore)), ("one two".into(), vec![8]));
}

#[test]
fn old_heads_and_lease_keys_are_pruned_and_fences_outlive_them() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    datastore.put("_control/datastore-format", r#"{"format":3}"#);
    datastore.put("_control/writer/fence-000000000012", "");
    for word in ["13", "14", "15", "16"] {
        add(&sb, "a", &datastore, word).ok();
    }
    // The sidecar prunes them, once they are in the history.
    shut_down(&sb, "a");
    let names = |prefix: &str| datastore.at(prefix).keys().join(" ").replace("0000000000", "");
    assert_eq!(
        names("_control/lineage/000000000013"),
        "confirmed.json head-15.json head-16.json started.json"
    );
    assert_eq!(names("_control/writer"), "fence-15 fence-16 released-15 released-16");

    datastore.at("_control/writer").clear();
    add(&sb, "b", &datastore, "17").ok();
    assert_eq!(
        (words(&sb, "c", &datastore), lineages(&datastore)),
        ("13 14 15 16 17".into(), vec![17])
    );
}

fn confirm_twice(sb: &Sandbox, mut turn: Daemon) {
    for word in ["one", "two"] {
        sql(sb, db("a"), &add_sql(word));
        turn.send_line(r#"{"op":"confirm"}"#);
        assert!(turn.next_line().contains("txid"));
    }
    turn.close_stdin();
    turn.wait().assert_ok();
}

#[test]
fn a_head_on_gcs_is_written_at_most_once_a_second() {
    let sb = Sandbox::new();
    let (proxy, via) = sb.backend(Kind::Gcs).proxied();
    confirm_twice(&sb, hold(sb.on_copy("write", db("a"), &via)));
    let mut heads = proxy.traffic().requests;
    heads.retain(|request| request.is_upload() && request.target.contains("head-"));
    let [first, second] = &heads[..] else { panic!("{heads:#?}") };
    assert!((second.arrived - first.arrived).as_millis() >= 1200);
}

#[test]
fn a_head_that_lands_late_takes_back_nothing() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    let turn = hold(sb.on_copy("write", db("a"), &via));
    let late = proxy.rule(When::upload().path("head-").once(), Fault::HoldBefore);
    confirm_twice(&sb, turn);

    late.release();
    let is_unanswered = |it: &Request| it.target.contains("head-") && it.status.is_none();
    wait_until("the late head", || proxy.traffic().count(is_unanswered) == 0);
    assert_eq!(words(&sb, "b", &datastore), "one two");
    add(&sb, "a", &via, "three").ok();
    assert_eq!(lineages(&datastore), [1]);
}

#[test]
fn a_read_is_never_stale_for_the_record_of_a_writer_that_cannot_be_judged() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    add(&sb, "b", &datastore, "two").ok();

    // The machine went down after a writer had taken the lease, and before its restore.
    let writer = json!({
        "repoDir": sb.path("a").canonicalize().unwrap(), "holder": "ann@box", "hostname": "box",
        "pid": 1, "process": {"host": "box", "bootId": "boot-id:earlier"},
        "fence": 3, "nonce": "n", "ttlMs": 600_000, "acquiredAt": Timestamp::now().to_string(),
    });
    sb.write_file("a/.app.db-replication/writer.checkout.json", writer.to_string());
    datastore.put("_control/writer/fence-000000000003", writer.to_string());
    let waited = sb.read_sql(db("a"), &datastore, LIST_SQL).env("SWAMP_LOCK_TIMEOUT_MS", "1").run();
    assert_eq!(waited.assert_code(75).assert_says("datastore_v3_writer_busy").stdout, "");

    operate(&sb, "lease release", &datastore).ok();
    assert_eq!(words(&sb, "a", &datastore), "one two");
}

#[test]
fn a_job_that_outlives_its_command_does_not_join_the_ending_turn() {
    let sb = Sandbox::new();
    let (proxy, via) = sb.backend(Kind::S3).proxied();
    let head = proxy.rule(When::upload().path("head-"), Fault::HoldBefore);
    let mut ending = add(&sb, "a", &via, "one").spawn();
    head.wait_hit();
    ending.signal(Signal::SIGSTOP);
    let job = || add(&sb, "a", &via, "late").env("SWAMP_SIDECAR_FENCE", "1");
    job().env("SWAMP_LOCK_TIMEOUT_MS", "0").run().assert_code(75);

    head.release();
    ending.signal(Signal::SIGCONT);
    ending.wait().assert_ok();
    job().ok();
    assert_eq!(words(&sb, "b", &via), "one late");
}

#[test]
fn commits_after_a_failed_check_are_not_said_to_be_published() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    let command = sb.on_copy("write", db("a"), &via).env("SWAMP_SIDECAR_LEASE_TTL_MS", "600000");
    let mut turn = hold(command);
    let mut confirm = |word| {
        sql(&sb, db("a"), &add_sql(word));
        turn.send_line(r#"{"op":"confirm"}"#);
        turn.next_line()
    };
    let checks = When::matching(|request| request.target.contains("_control/writer/"));
    let refusal = proxy.rule(checks, Fault::Status(403));
    let first = confirm("one");
    assert!(first.contains("were published"), "{first}");
    drop(refusal);

    operate(&sb, "lease release", &datastore).ok();
    let second = confirm("two");
    assert!(second.contains("may or may not be published"), "{second}");
    assert_eq!(words(&sb, "b", &datastore), "one");
}
