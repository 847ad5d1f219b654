//! `replicate -lease`, with real processes.
//!
//! A test that is not about expiry has a TTL that no machine is too slow for. One that is asserts
//! only what holds however often the lease changes hands.

mod failures;
mod handing_over;
mod refusals;
mod several;

use std::net::SocketAddr;

use crate::support::cluster::{Cluster, Instance};
use crate::support::*;

pub const PATIENT: &str = "lease-ttl: 10m";

fn get(instance: &Instance, target: &str) -> http::Reply {
    let address: SocketAddr = wait_for("its address", || {
        let log = instance.daemon.log();
        log.split_once("url=http://")?.1.split_once("/metrics")?.0.parse().ok()
    });
    http::request(address, "GET", target, &[], b"").unwrap()
}

fn release(cluster: &Cluster) {
    let release =
        cluster.sandbox.sidecar(["lease", "release", "--replica", &cluster.replica.url()]);
    release.ok().assert_says("Released the lease");
}

fn sql(cluster: &Cluster, db: &std::path::Path, sql: &str) {
    cluster.sandbox.command("sqlite3").args(["-cmd", ".timeout 60000"]).arg(db).arg(sql).ok();
}
