//! What a turn moves, and how often it waits for the bucket.

use std::cell::RefCell;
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

/// Of each attempt. Requests that go out together must arrive within it, so a busy machine needs more.
/// Three times the longest is still less than a command waits for its sidecar's answer.
const LATENCIES_MS: [u64; 12] = [200, 200, 300, 300, 400, 400, 450, 450, 450, 450, 450, 450];

/// A datastore behind a slow proxy, to which checkout `a` has written.
struct Far {
    sb: Sandbox,
    datastore: Backend,
    proxy: Proxy,
    via: Backend,
}

impl Far {
    fn new(kind: Kind) -> Self {
        let sb = Sandbox::new();
        let datastore = sb.backend(kind);
        let (proxy, via) = datastore.proxied();
        add(&sb, "a", &via, "first").ok();
        Self { sb, datastore, proxy, via }
    }

    fn write(&self, checkout: &str) {
        add(&self.sb, checkout, &self.via, checkout).ok();
    }

    fn read(&self, checkout: &str) {
        self.sb.on_copy("read", db(checkout), &self.via).ok();
    }

    /// The same, and the sidecar has finished its collection.
    fn take_over(&self, checkout: &str) {
        self.write(checkout);
        wait_until("the collection", || lineages(&self.datastore).len() == 1);
    }

    /// A busy machine and the sidecar's own chores only ever add, so one run within a bound is proof.
    /// The copies of a seeding are not counted as requests: there is one for each file.
    #[track_caller]
    fn assert_costs(&self, trips: usize, requests: usize, prepare: impl Fn(), turn: impl Fn()) {
        let mut runs = Vec::new();
        for latency in LATENCIES_MS.map(Duration::from_millis) {
            self.proxy.set_latency(Duration::ZERO);
            prepare();
            self.proxy.set_latency(latency);
            self.proxy.take_traffic();
            turn();
            let traffic = self.proxy.take_traffic().until_released(latency);
            let is_copy = |it: &Request| {
                it.header("x-amz-copy-source").is_some() || it.target.contains("/rewriteTo/")
            };
            // Only the first look waits for the marker, and that has other requests too.
            let mut awaited = traffic.clone();
            awaited.requests.retain(|it| !it.target.contains("datastore-format"));
            let cost = (awaited.round_trips(latency), traffic.count(|it| !is_copy(it)));
            runs.push((cost, traffic));
            let costs = || runs.iter().map(|(cost, _)| cost);
            if costs().any(|cost| cost.0 <= trips) && costs().any(|cost| cost.1 <= requests) {
                return;
            }
        }
        runs.sort_by_key(|(cost, _)| *cost);
        let costs: Vec<_> = runs.iter().map(|(cost, _)| cost).collect();
        let start = runs[0].1.requests[0].arrived;
        let line = |it: &Request| format!("{:?} after {:?}: {it:?}", it.arrived - start, it.waited);
        let best: Vec<_> = runs[0].1.requests.iter().map(line).collect();
        panic!("{costs:?} is over {trips} round trips or {requests} requests: {best:#?}");
    }
}

#[test]
fn with_a_sidecar_a_write_takes_four_round_trips_and_a_read_one() {
    for kind in [Kind::S3, Kind::Gcs] {
        let far = Far::new(kind);
        far.assert_costs(4, 14, || {}, || far.write("a"));
        far.assert_costs(1, 5, || {}, || far.read("a"));
    }
}

#[test]
fn without_a_sidecar_a_write_takes_seven_round_trips() {
    let far = Far::new(Kind::S3);
    far.assert_costs(7, 21, || shut_down(&far.sb, "a"), || far.write("a"));
}

#[test]
fn a_write_after_another_checkouts_takes_ten_round_trips_and_two_more_to_connect() {
    let far = Far::new(Kind::S3);
    let prepare = || ["a", "b"].into_iter().for_each(|checkout| far.take_over(checkout));
    far.assert_costs(10, 35, prepare, || far.write("a"));
    let without_sidecar = || {
        prepare();
        shut_down(&far.sb, "a");
    };
    far.assert_costs(12, 36, without_sidecar, || far.write("a"));
}

#[test]
fn a_read_that_is_one_turn_behind_takes_three_round_trips_and_two_more_to_connect() {
    let far = Far::new(Kind::S3);
    let prepare = || ["a", "b"].into_iter().for_each(|checkout| far.take_over(checkout));
    far.assert_costs(3, 12, prepare, || far.read("a"));
    let prepare = || {
        far.read("reader");
        far.write("b");
    };
    far.assert_costs(5, 9, prepare, || far.read("reader"));
}

#[test]
fn a_first_read_takes_five_round_trips() {
    let far = Far::new(Kind::S3);
    ["a", "b", "b", "a"].into_iter().for_each(|checkout| far.take_over(checkout));
    let prepare = || drop(fs::remove_dir_all(far.sb.dir().join("new")));
    far.assert_costs(5, 14, prepare, || far.read("new"));
}

#[test]
fn confirms_that_are_sent_together_share_three_round_trips() {
    let far = Far::new(Kind::S3);
    let turn = RefCell::new(hold(far.sb.on_copy("write", db("a"), &far.via)));
    let confirm = || {
        let mut turn = turn.borrow_mut();
        turn.send_line(&[r#"{"op":"confirm"}"#; 8].join("\n"));
        let answers = [(); 8].map(|()| turn.next_line());
        assert!(answers.iter().all(|it| it.contains("txid") && *it == answers[0]), "{answers:?}");
    };
    far.assert_costs(3, 6, || drop(sql(&far.sb, db("a"), &add_sql("more"))), confirm);
}

#[test]
fn a_confirm_that_is_sent_during_another_gets_its_own() {
    let Far { sb, datastore, proxy, via } = &Far::new(Kind::S3);
    let mut turn = hold(sb.on_copy("write", db("a"), via));
    let head = proxy.rule(When::upload().path("head-").once(), Fault::HoldAfter);
    for word in ["one", "two"] {
        sql(sb, db("a"), &add_sql(word));
        turn.send_line(r#"{"op":"confirm"}"#);
        head.wait_hit();
    }
    head.release();
    assert!(turn.next_line() < turn.next_line());
    assert_eq!(words(sb, "b", datastore), "first one two");
}
