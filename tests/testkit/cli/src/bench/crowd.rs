//! Many checkouts that all want to write.

use std::thread;
use std::time::Instant;

use testkit::{Backend, Kind, Sandbox, sqlite};

use super::Effort;
use super::table::Unit::{Count, Seconds};
use super::table::{Line, percentile};

fn db(checkout: usize) -> String {
    format!("{checkout}/app.db")
}

fn write(sandbox: &Sandbox, datastore: &Backend, checkout: usize) -> f64 {
    let sql = format!("CREATE TABLE IF NOT EXISTS t(x); INSERT INTO t VALUES ({checkout})");
    sandbox.write_sql(db(checkout), datastore, &sql).ok().elapsed.as_secs_f64()
}

pub fn sixteen_writers(effort: Effort) -> Vec<Line> {
    let (checkouts, rounds) = (effort.pick(3, 16, 16), effort.pick(2, 4, 10));
    let turns = checkouts * rounds;
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Minio);
    for checkout in 0..checkouts {
        write(&sandbox, &datastore, checkout);
    }
    let alternating: f64 = (0..turns).map(|turn| write(&sandbox, &datastore, turn % 2)).sum();

    let start = Instant::now();
    let waits: Vec<f64> = thread::scope(|scope| {
        let (sandbox, datastore) = (&sandbox, &datastore);
        let writer = |checkout| {
            scope.spawn(move || {
                (0..rounds).map(|_| write(sandbox, datastore, checkout)).collect::<Vec<_>>()
            })
        };
        let writers: Vec<_> = (0..checkouts).map(writer).collect();
        writers.into_iter().flat_map(|it| it.join().expect("every write succeeds")).collect()
    });
    let crowded = start.elapsed().as_secs_f64();

    sandbox.on_copy("read", db(0), &datastore).ok();
    let order = sqlite::query(sandbox.path(db(0)), "SELECT x FROM t ORDER BY rowid");
    assert_eq!(order.len(), checkouts + 2 * turns, "a turn is lost");
    let order = &order[checkouts + turns..];
    // The turns of others since this checkout's last, or since the start.
    let others = |at: usize| order[..at].iter().rev().take_while(|it| **it != order[at]).count();
    let longest = (0..turns).map(others).max().unwrap_or(0);

    let rate = |seconds: f64| turns as f64 / seconds;
    vec![
        Line::new(
            "Two checkouts in strict alternation: turns a second, S3",
            Count,
            rate(alternating),
        ),
        Line::new(format!("{checkouts} checkouts that all write at once"), Count, rate(crowded))
            .at_least(0.8 * rate(alternating)),
        Line::new("… the most turns of others that one waited for", Count, longest as f64)
            .at_most((checkouts - 1) as f64),
        Line::new("… the longest `write`", Seconds, percentile(waits, 100)),
    ]
}
