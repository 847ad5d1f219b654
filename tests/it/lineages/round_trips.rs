//! How often a turn waits for the bucket, on a clock that the machine's speed does not affect.

use std::cell::RefCell;

use testkit::STEP;

use super::*;

const ATTEMPTS: usize = 12;

/// A datastore behind a proxy, to which checkout `a` has written.
struct Far {
    sb: Sandbox,
    datastore: Backend,
    proxy: Proxy,
    via: Backend,
}

impl Far {
    fn new(kind: Kind) -> Self {
        let sb = Sandbox::new();
        // On a busy machine a step is long, and must cause no retry and no renewal.
        sb.set_env("SWAMP_SIDECAR_STORE_TIMEOUT_MS", "60000");
        sb.set_env("SWAMP_SIDECAR_LEASE_TTL_MS", "600000");
        let datastore = sb.backend(kind);
        let (proxy, via) = datastore.proxied();
        add(&sb, "a", &via, "first").ok();
        Self { sb, datastore, proxy, via }
    }

    /// Checkout `b` goes round the proxy, so that its sidecar's chores are never counted.
    fn write(&self, checkout: &str) {
        let way = if checkout == "b" { &self.datastore } else { &self.via };
        add(&self.sb, checkout, way, checkout).ok();
    }

    fn read(&self, checkout: &str) {
        self.sb.on_copy("read", db(checkout), &self.via).ok();
    }

    /// The same, and the sidecar has deleted the older lineages.
    fn take_over(&self, checkout: &str) {
        self.write(checkout);
        wait_until("the collection", || lineages(&self.datastore).len() == 1);
    }

    /// A sidecar's chores only ever add, so one run within a bound is proof.
    #[track_caller]
    fn assert_costs(&self, trips: usize, requests: usize, prepare: impl Fn(), turn: impl Fn()) {
        // The first turn of a kind is the cheapest, since it has no old keys to delete.
        prepare();
        turn();
        let mut runs = Vec::new();
        for _ in 0..ATTEMPTS {
            prepare();
            let traffic = self.proxy.in_steps(&self.sb, &turn).until_released(STEP);
            // Only the first look waits for the marker, and that has other requests too.
            let mut awaited = traffic.clone();
            awaited.requests.retain(|it| !it.target.contains("datastore-format"));
            let cost = (awaited.round_trips(STEP), traffic.requests.len());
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
    // GCS deletes the two old keys of the lease one by one.
    for (kind, requests) in [(Kind::S3, 13), (Kind::Gcs, 14)] {
        let far = Far::new(kind);
        far.assert_costs(4, requests, || {}, || far.write("a"));
        far.assert_costs(1, 5, || {}, || far.read("a"));
    }
}

#[test]
fn without_a_sidecar_a_write_takes_seven_round_trips() {
    let far = Far::new(Kind::S3);
    far.assert_costs(7, 20, || shut_down(&far.sb, "a"), || far.write("a"));
}

#[test]
fn a_write_after_another_checkouts_takes_ten_round_trips_and_two_more_to_connect() {
    let far = Far::new(Kind::S3);
    let prepare = || ["a", "b"].into_iter().for_each(|checkout| far.take_over(checkout));
    far.assert_costs(10, 34, prepare, || far.write("a"));
    let without_sidecar = || {
        prepare();
        shut_down(&far.sb, "a");
    };
    far.assert_costs(12, 35, without_sidecar, || far.write("a"));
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
    far.assert_costs(3, 5, || drop(sql(&far.sb, db("a"), &add_sql("more"))), confirm);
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
