//! An acknowledgement and a restore on Azure, SFTP, WebDAV, NATS and OSS.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::Kind;

use super::Effort;
use super::rig::{FAR, MB, Rig, check};
use super::syncs::{NEAR, warm_syncs};
use super::table::Unit::Seconds;
use super::table::{Line, medians};
use super::transfers::with_uncompacted_files;

/// On SFTP and NATS, Litestream takes minutes.
const PEER_TIME_MAX: Duration = Duration::from_secs(25);

pub fn azure(effort: Effort) -> Vec<Line> {
    on(Kind::Azure, "Azurite", effort)
}

pub fn sftp(effort: Effort) -> Vec<Line> {
    on(Kind::Sftp, "OpenSSH's SFTP", effort)
}

pub fn webdav(effort: Effort) -> Vec<Line> {
    on(Kind::WebDav, "rclone's WebDAV", effort)
}

pub fn nats(effort: Effort) -> Vec<Line> {
    on(Kind::Nats, "NATS", effort)
}

pub fn oss(effort: Effort) -> Vec<Line> {
    on(Kind::Oss, "a mock of OSS", effort)
}

fn on(kind: Kind, server: &str, effort: Effort) -> Vec<Line> {
    let mut rigs = Rig::both(kind, MB);
    rigs.iter().for_each(|rig| rig.proxy().set_latency(NEAR));
    let syncs = warm_syncs(&mut rigs, effort.pick(3, 20, 40));

    let files = effort.pick(3, 100, 100);
    let rigs = with_uncompacted_files(kind, files);
    rigs.iter().for_each(|rig| rig.proxy().set_latency(FAR));
    let (ours, theirs) = (rigs[0].restore().seconds, restore_within(&rigs[1], PEER_TIME_MAX));
    let stopped = if theirs.is_none() { " (Litestream was stopped unfinished)" } else { "" };
    let restores = [ours, theirs.unwrap_or(PEER_TIME_MAX.as_secs_f64())];
    let sync = format!("Commit, then `/sync` with `wait`; {server} at 20 ms");
    let restore = format!("Restore of {files} uncompacted files; {server} at 50 ms{stopped}");
    vec![
        Line::pair(sync, Seconds, medians(&syncs, |cost| cost.seconds)).ratio_at_most(1.0),
        Line::pair(restore, Seconds, restores).ratio_at_most(0.25),
    ]
}

/// The seconds that a restore takes, unless that is more than `limit`.
fn restore_within(rig: &Rig, limit: Duration) -> Option<f64> {
    let (output, start) = (rig.sandbox.path("restored.db"), Instant::now());
    let mut restore = rig.sandbox.restore_command(rig.tool, &rig.replica, &output, &[]).spawn();
    while restore.is_running() {
        if start.elapsed() > limit {
            restore.kill();
            return None;
        }
        sleep(Duration::from_millis(2));
    }
    let seconds = start.elapsed().as_secs_f64();
    restore.wait().assert_ok();
    check(rig.tool, &rig.app.path, &output);
    Some(seconds)
}
