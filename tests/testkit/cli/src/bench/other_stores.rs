//! An acknowledgement and a restore on Azure, SFTP, WebDAV, NATS and OSS.

use testkit::Kind;

use super::Effort;
use super::rig::{FAR, MB, Rig, interleaved};
use super::syncs::{NEAR, warm_syncs};
use super::table::Unit::Seconds;
use super::table::{Line, medians};
use super::transfers::with_uncompacted_files;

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
    let restores = interleaved(1, |side| rigs[side].restore());
    [
        (format!("Commit, then `/sync` with `wait`; {server} at 20 ms"), syncs, 1.0),
        (format!("Restore of {files} uncompacted files; {server} at 50 ms"), restores, 0.25),
    ]
    .map(|(measure, costs, ratio)| {
        Line::pair(measure, Seconds, medians(&costs, |cost| cost.seconds)).ratio_at_most(ratio)
    })
    .into()
}
