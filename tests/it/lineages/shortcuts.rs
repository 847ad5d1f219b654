//! What saves round trips must change no outcome: borrowed connections, a fence that is created
//! before the look, and a release beside the check.

use serde_json::json;

use super::*;

fn is_lease_listing(request: &Request) -> bool {
    request.is_list() && request.target.contains("_control/writer/")
}

#[test]
fn the_bucket_judges_the_callers_credentials_and_not_the_sidecars_on_minio() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Minio);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &via, "one").ok();
    let sidecar = sb.sidecar_pid(db("a"));
    proxy.take_traffic();
    for verb in ["read", "write"] {
        let command = sb.on_copy(verb, db("a"), &via).env("AWS_SECRET_ACCESS_KEY", "wrong");
        let refused = command.args(["--", "echo", "ran"]).run();
        assert_eq!(refused.assert_code(1).assert_says("bucket_credentials_rejected").stdout, "");
    }
    assert_eq!(proxy.traffic().connections, 0, "the sidecar carried them");
    add(&sb, "a", &via, "two").ok();
    assert_eq!((words(&sb, "b", &datastore), sb.sidecar_pid(db("a"))), ("one two".into(), sidecar));
}

#[test]
fn a_caller_with_other_network_settings_uses_its_own_connections() {
    let sb = Sandbox::new();
    let (proxy, via) = sb.backend(Kind::S3).proxied();
    add(&sb, "a", &via, "one").ok();
    proxy.take_traffic();
    sb.on_copy("read", db("a"), &via).env("SSL_CERT_DIR", sb.dir()).ok();
    assert!(proxy.traffic().connections > 0);
}

#[test]
fn a_turn_outlives_the_sidecar_that_carries_its_requests() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &via, "0").ok();
    let mut all = "0".to_owned();
    for (part, end) in
        [("fence-", Signal::SIGKILL), ("head-", Signal::SIGKILL), ("fence-", Signal::SIGSTOP)]
    {
        let carried = proxy.rule(When::upload().path(part).once(), Fault::HoldAfter);
        let (sidecar, word) = (sb.sidecar_pid(db("a")).unwrap(), all.len().to_string());
        let mut write = add(&sb, "a", &via, &word).spawn();
        carried.wait_hit();
        signal(sidecar, end);
        write.wait().assert_ok();
        all += &format!(" {word}");
        // The next round needs a sidecar too.
        write_nothing(&sb, "a", &via, &[]).ok();
    }
    signal(sb.sidecar_pid(db("a")).unwrap(), Signal::SIGSTOP);
    assert_eq!([words(&sb, "a", &via), words(&sb, "b", &datastore)], [all.clone(), all]);
    assert_eq!(lineages(&datastore), [1]);
}

#[test]
fn a_fence_that_others_have_had_and_deleted_is_no_lease() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    add(&sb, "a", &datastore, "one").ok();
    for word in ["two", "three", "four"] {
        add(&sb, "b", &datastore, word).ok();
    }
    let second = "_control/writer/fence-000000000002";
    assert_eq!(datastore.get(second), None);
    add(&sb, "a", &datastore, "five").ok();
    assert_eq!(words(&sb, "c", &datastore), "one two three four five");
    assert_eq!(datastore.get(second), None);
}

#[test]
fn a_write_to_a_datastore_that_was_deleted_leaves_nothing_there() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    datastore.clear();
    add(&sb, "a", &datastore, "no").run().assert_code(1).assert_says("datastore_empty");
    assert_eq!((datastore.keys(), sb.sidecar_pid(db("a"))), (vec![], None));

    // So a write that is killed at that moment leaves this, which is in nobody's way.
    datastore.put("_control/writer/fence-000000000002", "");
    write_nothing(&sb, "a", &datastore, &["--new-datastore"]).ok();
    assert_eq!(words(&sb, "b", &datastore), "one");
}

/// The last check of a write is held up until its release is stored, and `successor` has run.
fn overtaken_at_the_check(sb: &Sandbox, datastore: &Backend, successor: impl FnOnce()) -> Output {
    let (proxy, via) = datastore.proxied();
    let mut turn = hold(sb.on_copy("write", db("a"), &via));
    sql(sb, db("a"), &add_sql("one"));
    let head = proxy.rule(When::upload().path("head-"), Fault::HoldAfter);
    turn.close_stdin();
    head.wait_hit();
    let check = proxy.rule(When::matching(is_lease_listing), Fault::HoldBefore);
    drop(head);
    check.wait_hit();
    wait_until("the release", || datastore.get("_control/writer/released-000000000001").is_some());
    turn.signal(Signal::SIGSTOP);
    successor();
    drop(check);
    turn.signal(Signal::SIGCONT);
    turn.wait()
}

#[test]
fn a_successor_that_the_release_lets_in_before_the_check_fails_no_write() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    overtaken_at_the_check(&sb, &datastore, || drop(add(&sb, "b", &datastore, "two").ok()))
        .assert_ok();
    assert_eq!(words(&sb, "a", &datastore), "one two");
    assert!(kept_copies(&sb, "a").is_empty());
}

#[test]
fn a_successor_that_may_not_have_seen_the_release_fails_the_check() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let lease = json!({
        "holder": "ann@far", "hostname": "far", "pid": 1,
        "fence": 2, "nonce": "n", "ttlMs": 30_000, "acquiredAt": jiff::Timestamp::now().to_string(),
    });
    let take = || datastore.put("_control/writer/fence-000000000002", lease.to_string());
    overtaken_at_the_check(&sb, &datastore, take).assert_code(1).assert_says("may not have seen");
}

#[test]
fn an_operators_release_never_passes_for_the_holders_own() {
    // The second successor deletes the operator's record, so that the holder's own is stored.
    for successors in [&[][..], &["b"], &["b", "c"]] {
        let sb = Sandbox::new();
        let datastore = sb.backend(Kind::S3);
        let (proxy, via) = datastore.proxied();
        let head = proxy.rule(When::upload().path("head-"), Fault::HoldBefore);
        let mut zombie = add(&sb, "a", &via, "late").spawn();
        head.wait_hit();
        zombie.signal(Signal::SIGSTOP);
        operate(&sb, "lease release", &datastore).ok();
        successors.iter().for_each(|checkout| drop(add(&sb, checkout, &datastore, "on").ok()));
        drop(head);
        zombie.signal(Signal::SIGCONT);
        zombie.wait().assert_code(1).assert_says("datastore_v3_writer_fenced");
    }
}

#[test]
fn a_fence_that_is_created_unseen_claims_no_release() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let mut claims = Vec::new();
    for (fence, checkout) in (1..).zip(["a", "a", "b"]) {
        add(&sb, checkout, &datastore, checkout).ok();
        let record = datastore.get_json(&format!("_control/writer/fence-{fence:012}"));
        claims.push(record["afterRelease"].as_u64());
    }
    assert_eq!(claims, [None, None, Some(2)]);
}

#[test]
fn a_lease_that_has_passed_no_check_is_not_released_beside_the_last() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &via, "one").ok();
    let mut turn =
        hold(sb.on_copy("write", db("a"), &via).env("SWAMP_SIDECAR_LEASE_TTL_MS", "600000"));
    let early = proxy.rule(When::matching(is_lease_listing), Fault::Status(403));
    let head = proxy.rule(When::upload().path("head-"), Fault::HoldBefore);
    turn.close_stdin();
    head.wait_hit();
    turn.signal(Signal::SIGSTOP);

    // As if its fence were an old one: the first holder's successor has seen that one's release.
    let mut next = datastore.get_json("_control/writer/fence-000000000002");
    (next["fence"], next["afterRelease"]) = (3.into(), 2.into());
    datastore.put("_control/writer/fence-000000000003", next.to_string());
    drop((early, head));
    turn.signal(Signal::SIGCONT);
    let fenced = turn.wait();
    assert!(fenced.code() != Some(0) && fenced.stdout.contains("writer_fenced"), "{fenced}");
}
