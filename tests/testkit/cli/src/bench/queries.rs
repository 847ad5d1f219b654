//! SQL straight from the bucket, beside a restore and beside Litestream's VFS.

use std::time::Duration;

use testkit::{Cmd, Kind, Tool, peers};

use super::Effort;
use super::rig::{Cost, MB, Rig, interleaved};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, medians};

const SCAN: &str = "select sum(unicode(substr(body, 200))) from records";
const INDEX_SCAN: &str = "select count(*) from records indexed by records_by_key where key > ''";

/// Each program's replica of a database of `size`.
fn uploaded(size: u64) -> [Rig; 2] {
    let rigs = Rig::both(Kind::Minio, size);
    rigs.iter().for_each(|rig| drop(rig.upload()));
    rigs
}

/// A `sqlite3` shell with the extension of the rig's program.
fn shell(rig: &Rig, sql: &str) -> Cmd {
    let library = if rig.tool == Tool::Ours { peers::extension() } else { peers::litestream_vfs() };
    let load = format!(".load {}", library.display());
    let shell = rig.sandbox.command(peers::host("sqlite3"));
    let shell = shell.env("LITESTREAM_REPLICA_URL", rig.replica.url());
    let shell = shell.env("LITESTREAM_LOG_FILE", "vfs.log");
    shell.args([":memory:", &load, ".open file:app.db?vfs=litestream", sql])
}

/// The cost of SQL whose result is one number, which is checked against the database.
fn checked(rig: &Rig, command: Cmd, sql: &str) -> Cost {
    let cost = rig.cost(command);
    assert_eq!(cost.stdout.trim(), rig.app.number(sql).to_string(), "{sql}");
    cost
}

/// By `query`, or by Litestream's VFS.
fn query(rig: &Rig, sql: &str) -> Cost {
    let command = match rig.tool {
        Tool::Ours => rig.sandbox.sidecar(["query", "--replica", &rig.replica.url(), sql]),
        _ => shell(rig, sql),
    };
    checked(rig, command, sql)
}

fn look_up(rig: &Rig) -> String {
    let key: String = (rig.app.connection)
        .query_row("select key from records where id = 777", [], |row| row.get(0))
        .expect("a key");
    format!("select length(body) from records where key = '{key}'")
}

pub fn by_key_and_by_scan(effort: Effort) -> Vec<Line> {
    let (size, rounds) = (effort.pick(2, 60, 60) * MB, effort.pick(1, 3, 5));
    let (rigs, shown) = (uploaded(size), Bytes.show(size as f64));
    let ours = &rigs[0];
    let costs = interleaved(rounds, |side| query(&rigs[side], &look_up(&rigs[side])));
    let mut lines = vec![
        Line::pair(
            format!("Bytes fetched by `query` for a look-up by key in {shown}"),
            Bytes,
            medians(&costs, Cost::bytes),
        )
        .at_most(MB as f64),
        Line::pair("… requests", Count, medians(&costs, Cost::requests)),
    ];
    for latency in [0, 20] {
        ours.proxy().set_latency(Duration::from_millis(latency));
        for (what, sql) in [("table", SCAN), ("index", INDEX_SCAN)] {
            let costs =
                interleaved(
                    rounds,
                    |side| if side == 0 { query(ours, sql) } else { ours.restore() },
                );
            let [scan, restore] = medians(&costs, |cost| cost.seconds);
            let measure = format!(
                "`query` scans the {what} of {shown}; S3 at {latency} ms. The floor is our restore"
            );
            lines.push(Line::new(measure, Seconds, scan).floor(restore).at_most(2.0 * restore));
            lines.push(Line::new("… requests", Count, medians(&costs, Cost::requests)[0]));
        }
    }
    lines
}

pub fn beside_litestreams_vfs(effort: Effort) -> Vec<Line> {
    let size = effort.pick(1, 20, 20) * MB;
    let rigs = uploaded(size);
    let costs = interleaved(effort.pick(1, 1, 3), |side| query(&rigs[side], SCAN));
    let measure = format!("Scan of {} by `query` or the VFS; S3 at 0 ms", Bytes.show(size as f64));
    vec![
        Line::pair(measure, Seconds, medians(&costs, |cost| cost.seconds)).ratio_at_most(0.1),
        Line::pair("… requests", Count, medians(&costs, Cost::requests)),
    ]
}

/// Each figure is of a whole shell: loading the library, opening the replica, and the SQL.
pub fn extension(effort: Effort) -> Vec<Line> {
    let size = effort.pick(2, 20, 20) * MB;
    let (rigs, shown) = (uploaded(size), Bytes.show(size as f64));
    let costs = |rounds, sql: fn(&Rig) -> String| {
        interleaved(rounds, |side| {
            let (rig, sql) = (&rigs[side], sql(&rigs[side]));
            checked(rig, shell(rig, &sql), &sql)
        })
    };
    let scans = costs(effort.pick(1, 1, 3), |_| SCAN.into());
    let measure = format!("Scan of {shown} through the extension; S3 at 0 ms");
    let mut lines = vec![
        Line::pair(measure, Seconds, medians(&scans, |cost| cost.seconds)).ratio_at_most(0.1),
        Line::pair("… requests", Count, medians(&scans, Cost::requests)),
        Line::pair("… peak memory", Bytes, medians(&scans, Cost::peak)),
    ];
    for latency in [0, 20] {
        rigs.iter().for_each(|rig| rig.proxy().set_latency(Duration::from_millis(latency)));
        let look_ups = costs(effort.pick(1, 5, 9), look_up);
        let measure = format!("Cold look-up by key through the extension; S3 at {latency} ms");
        let seconds = medians(&look_ups, |cost| cost.seconds);
        lines.push(Line::pair(measure, Seconds, seconds).ratio_at_most(1.0));
        lines.push(Line::pair("… requests", Count, medians(&look_ups, Cost::requests)));
    }
    lines
}

/// Of a database whose files are several times the cache.
pub fn memory(effort: Effort) -> Vec<Line> {
    let size = effort.pick(2, 200, 600) * MB;
    let rig = Rig::new(Tool::Ours, Kind::Minio, size);
    rig.upload();
    let (scan, restore) = (query(&rig, SCAN), rig.restore());
    let measure =
        format!("`query` scans {}; S3 at 0 ms. The floor is our restore", Bytes.show(size as f64));
    vec![
        Line::new(measure, Seconds, scan.seconds)
            .floor(restore.seconds)
            .at_most(2.0 * restore.seconds),
        Line::new("… peak memory, with a cache of 67 MB", Bytes, scan.peak())
            .at_most(128.0 * MB as f64),
    ]
}
