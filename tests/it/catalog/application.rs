//! Replication stays out of the application's way.

use std::time::Duration;

use super::scene::*;
use crate::support::*;

const PACE: Duration = Duration::from_millis(1);

#[test]
fn lock_errors_in_the_application() {
    for busy_timeout in [Duration::ZERO, Duration::from_secs(5)] {
        let (scene, proxy) = Scene::proxied(Kind::S3);
        proxy.set_latency(Duration::from_millis(50));
        let replicator = scene.start("sync-interval: 100ms");
        let mut writer = ledger::start_with_timeout(&scene.app.path, PACE, busy_timeout);
        writer.advance(2500);
        // The write lock is never held across the network.
        let held = proxy.rule(When::any(), Fault::HoldBefore);
        held.wait_hit();
        writer.advance(500);
        held.release();
        let attempts = writer.stop();

        // How long a lock is held depends on the machine's load; how often it is taken does not.
        let lockouts =
            attempts.windows(2).filter(|pair| pair[0].committed && !pair[1].committed).count();
        let allowed = if busy_timeout.is_zero() { attempts.len() / 200 } else { 0 };
        assert!(lockouts <= allowed, "locked out {lockouts} times in {} attempts", attempts.len());
        recovers(&replicator);
        scene.assert_equal();
    }
}

#[test]
fn long_reader() {
    let mut scene = Scene::new(Kind::Folder);
    // A sidecar that waited for the reader with the write lock held would outlast the writer's patience.
    let replicator = scene.start(
        "    truncate-page-n: 200\n    min-checkpoint-page-count: 50\n    busy-timeout: 30s",
    );
    scene.app.execute("PRAGMA busy_timeout = 10000");
    scene.steps(&replicator, 1);
    let reader = App::open(&scene.app.path);
    reader.execute("BEGIN");
    let seen = reader.number("SELECT count(*) FROM records");

    scene.steps(&replicator, 60);
    let grown = scene.wal_bytes();
    assert!(grown > 4 * 200 * 4096, "the reader pins the WAL, yet it has only {grown} bytes");
    scene.assert_equal();
    assert_warns(&replicator, "long read transaction");
    assert_eq!(reader.number("SELECT count(*) FROM records"), seen);

    reader.execute("COMMIT");
    wait_until("the WAL to shrink", || {
        scene.steps(&replicator, 1);
        scene.wal_bytes() < grown / 2
    });
    scene.assert_equal();
}
