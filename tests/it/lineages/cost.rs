//! What a turn moves, and what it leaves to the sidecar.

use std::time::Duration;

use super::*;

#[test]
fn taking_turns_moves_the_change_and_not_the_database() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    App::open(sb.path(db("founder"))).grow_to(20_000_000);
    add(&sb, "founder", &datastore, "0").ok();
    for checkout in ["a", "b", "reader"] {
        sb.on_copy("read", db(checkout), &via).ok();
    }
    assert!(proxy.take_traffic().bytes_down > 3 * 5_000_000);

    let mut all = "0".to_owned();
    for (turn, checkout) in (1..=6).zip(["a", "b"].iter().cycle()) {
        add(&sb, checkout, &via, &turn.to_string()).ok();
        wait_for_lineages(&datastore, &[turn + 1]);
        let traffic = proxy.take_traffic();
        assert!(traffic.bytes() <= 400_000, "turn {turn}: {traffic:#?}");
        all += &format!(" {turn}");
        if turn % 2 == 0 {
            assert_eq!(words(&sb, "reader", &via), all);
            let traffic = proxy.take_traffic();
            assert!(traffic.bytes() <= 400_000, "the read after turn {turn}: {traffic:#?}");
        }
    }
    let verdict = fs::read(sb.path("b/.app.db-replication/replica-verify.json")).unwrap();
    let verdict: Value = serde_json::from_slice(&verdict).unwrap();
    assert_eq!((&verdict["lineageFence"], &verdict["ok"]), (&7.into(), &true.into()));

    // Every ancestor is gone, and the lineage stands on its own.
    assert_eq!(lineages(&datastore), [7]);
    let head = datastore.get_json(&record(7, "head-000000000007"));
    let txid = ["-txid", head["txid"].as_str().unwrap()];
    let restored = sb.restore(Tool::Litestream, &replica(&datastore, 7), &txid);
    assert_same_rows(sb.path(db("b")), restored);
}

#[test]
fn no_write_waits_for_a_collection_until_five_lineages_are_left_over() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "1", &via, "1").ok();
    let collection = When::matching(|it| it.is_list() && it.target.ends_with("_litestream/"));
    let held = proxy.rule(collection, Fault::Swallow);
    for checkout in ["2", "3", "4", "5"] {
        assert_eq!(add(&sb, checkout, &via, checkout).ok().stderr, "");
        held.wait_hit();
        signal(sb.sidecar_pid(db(checkout)).unwrap(), Signal::SIGKILL);
    }
    assert_eq!(lineages(&datastore), [1, 2, 3, 4, 5]);
    drop(held);
    add(&sb, "6", &via, "6").ok();
    assert_eq!(lineages(&datastore), [6]);

    // A sidecar that is shut down finishes first.
    let _slow = proxy.rule(When::delete(), Fault::Delay(Duration::from_millis(200)));
    add(&sb, "1", &via, "7").ok();
    shut_down(&sb, "1");
    assert_eq!(
        (lineages(&datastore), words(&sb, "new", &datastore)),
        (vec![7], "1 2 3 4 5 6 7".into())
    );
}
