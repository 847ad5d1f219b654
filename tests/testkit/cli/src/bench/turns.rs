//! What a turn on a shared datastore costs.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use testkit::{Backend, Kind, Proxy, Sandbox, sqlite, wait_until};

use super::Effort;
use super::rig::{MB, check, filled, interleaved};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median, medians, percentile};

const A: &str = "a/commits.db";
const B: &str = "b/commits.db";

fn one_row() -> String {
    let mut random = fastrand::Rng::new();
    format!(
        "INSERT INTO records(key, body) VALUES ('{}', '{}')",
        random.u64(..),
        sqlite::row(&mut random)
    )
}

/// Checkout A publishes a database of `size`.
fn publish(sandbox: &Sandbox, datastore: &Backend, size: u64) {
    drop(filled(&sandbox.path(A), size));
    sandbox.write_sql(A, datastore, &one_row()).ok();
}

/// A new checkout reads what `db` has.
fn finish(sandbox: &Sandbox, datastore: &Backend, db: &str) {
    sandbox.on_copy("read", "reader/commits.db", datastore).ok();
    check(testkit::Tool::Ours, &sandbox.path(db), &sandbox.path("reader/commits.db"));
}

pub fn bytes(effort: Effort) -> Vec<Line> {
    let lines = |&megabytes: &u64| {
        let sandbox = Sandbox::new();
        let (proxy, datastore) = sandbox.backend(Kind::Minio).proxied();
        publish(&sandbox, &datastore, megabytes * MB);
        sandbox.on_copy("read", B, &datastore).ok();
        let turn = |db| {
            proxy.take_traffic();
            let seconds = sandbox.write_sql(db, &datastore, &one_row()).ok().elapsed.as_secs_f64();
            (seconds, proxy.traffic())
        };
        let turns: Vec<_> = [B, A].repeat(effort.pick(1, 3, 10)).into_iter().map(turn).collect();
        finish(&sandbox, &datastore, A);
        let bytes = turns.iter().map(|(_, traffic)| traffic.bytes() as f64);
        let measure =
            format!("Two checkouts alternating one-row writes on {megabytes} MB: bytes a turn, S3");
        [
            Line::new(measure, Bytes, median(bytes.clone())).at_most(400e3),
            Line::new("… in the costliest turn", Bytes, percentile(bytes, 100)).at_most(400e3),
            Line::new(
                "… requests",
                Count,
                median(turns.iter().map(|(_, traffic)| traffic.requests.len() as f64)),
            ),
            Line::new("… time", Seconds, median(turns.iter().map(|(seconds, _)| *seconds))),
        ]
    };
    effort.pick(&[1][..], &[20], &[20, 200]).iter().flat_map(lines).collect()
}

const LATENCY: Duration = Duration::from_millis(150);

/// A datastore of 1 MB behind a proxy.
struct Far {
    sandbox: Sandbox,
    proxy: Proxy,
    datastore: Backend,
    runs: usize,
}

impl Far {
    fn write(&self, db: &str) {
        self.sandbox.write_sql(db, &self.datastore, &one_row()).ok();
    }

    fn read(&self, db: &str) {
        self.sandbox.on_copy("read", db, &self.datastore).ok();
    }

    fn shut_down(&self, db: &str) {
        self.sandbox.sidecar(["shutdown", "--db", db]).ok();
    }

    /// A write by each checkout in order, each with the sidecar's collection.
    fn take_turns(&self, checkouts: [&str; 2]) {
        for db in checkouts {
            self.write(db);
            let is_start = |key: &&String| key.ends_with("started.json");
            let lineages = || self.datastore.keys().iter().filter(is_start).count();
            wait_until("the collection", || lineages() == 1);
        }
    }

    /// The wall time at `LATENCY` less the wall time with none, and the requests until the turn ends.
    fn measure(&self, name: &str, target: f64, prepare: impl Fn(), turn: impl Fn()) -> [Line; 2] {
        let samples = interleaved(self.runs, |side| {
            prepare();
            self.proxy.set_latency(LATENCY * side as u32);
            self.proxy.take_traffic();
            let began = Instant::now();
            turn();
            let (took, traffic) = (began.elapsed(), self.proxy.take_traffic());
            self.proxy.set_latency(Duration::ZERO);
            (took.div_duration_f64(LATENCY), traffic.until_released(LATENCY).requests.len() as f64)
        });
        let [near, far] = medians(&samples, |sample| sample.0);
        [
            Line::new(format!("{name}: round trips, S3 at 150 ms"), Count, (far - near).round())
                .at_most(target),
            Line::new("… requests", Count, medians(&samples, |sample| sample.1)[1]),
        ]
    }
}

pub fn round_trips(effort: Effort) -> Vec<Line> {
    const READER: &str = "c/commits.db";
    let sandbox = Sandbox::new();
    let (proxy, datastore) = sandbox.backend(Kind::Minio).proxied();
    publish(&sandbox, &datastore, MB);
    let far = Far { sandbox, proxy, datastore, runs: effort.pick(1, 3, 7) };
    let (write, read) = (|| far.write(A), || far.read(A));

    let mut lines = Vec::new();
    lines.extend(far.measure("`write` that continues its lineage", 4.0, || {}, write));
    lines.extend(far.measure("`read` of a current copy", 1.0, || {}, read));
    lines.extend(far.measure(
        "`write` that must start its sidecar",
        8.0,
        || far.shut_down(A),
        write,
    ));

    let stdio = far.sandbox.on_copy("write", A, &far.datastore);
    let stdio = RefCell::new(stdio.args(["--stdio", "--publish-interval=0s"]).spawn());
    stdio.borrow_mut().next_line();
    for callers in [1, 8] {
        let commit = || drop(far.sandbox.command("sqlite3").args([A, &one_row()]).ok());
        let confirm = || {
            let mut stdio = stdio.borrow_mut();
            stdio.send_line(&vec![r#"{"op":"confirm"}"#; callers].join("\n"));
            (0..callers).for_each(|_| assert!(stdio.next_line().contains("txid")));
        };
        let name = format!("`confirm` under `--stdio`, {callers} at once");
        lines.extend(far.measure(&name, 3.0, commit, confirm));
    }
    stdio.borrow_mut().close_stdin();
    stdio.borrow_mut().wait().assert_ok();

    let alternate = || far.take_turns([A, B]);
    let [trips, requests] = far.measure("`write` after another checkout's", 12.0, alternate, write);
    lines.extend([trips, requests.at_most(35.0)]);
    let without_sidecar = || {
        alternate();
        far.shut_down(A);
    };
    let [trips, _] = far.measure("… with no sidecar running", 12.0, without_sidecar, write);
    lines.push(trips);
    lines.extend(far.measure("`read` that is one turn behind", 3.0, alternate, read));
    lines.extend(far.measure("… with no sidecar running", 5.0, without_sidecar, read));
    let forget = || drop(std::fs::remove_dir_all(far.sandbox.dir().join("c")));
    lines.extend(far.measure("First `read` of 1 MB", 6.0, forget, || far.read(READER)));
    finish(&far.sandbox, &far.datastore, B);
    lines
}

pub fn overhead_on_a_folder(effort: Effort) -> Vec<Line> {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    publish(&sandbox, &datastore, MB);
    // Its connection stays open, as the sidecar's does, so that the shell's exit is no checkpoint.
    let plain = filled(&sandbox.path("plain.db"), MB);
    // A program that must be looked up is started by `fork`, which is slow once we are large.
    let shell = sandbox.command("sh").args(["-c", "command -v sqlite3"]).ok().stdout;
    let samples = interleaved(effort.pick(2, 30, 200), |side| {
        let command = match side {
            0 => sandbox.write_sql(A, &datastore, &one_row()),
            _ => sandbox.command(shell.trim_end()).arg(&plain.path).arg(one_row()),
        };
        command.ok().elapsed.as_secs_f64()
    });
    finish(&sandbox, &datastore, A);
    let [within, alone] = medians(&samples, |seconds| *seconds);
    vec![
        Line::new(
            "A warm `write` on a folder, over the command's own time",
            Seconds,
            within - alone,
        )
        .at_most(0.030),
        Line::new("… p99", Seconds, percentile(samples[0].iter().copied(), 99) - alone),
    ]
}
