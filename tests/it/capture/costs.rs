//! What a sync and a restart cost, in requests and bytes.

use std::fs;
use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn a_warm_sync_is_one_put() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::S3));
    let (proxy, via) = replica.proxied();
    let mut app = App::open(&db);
    app.commit();
    let sidecar = sb.replicate(
        Tool::Ours,
        &db,
        &via,
        "      sync-interval: 1h\nlevels:\n  - interval: 876000h",
    );
    sidecar.ack();

    proxy.take_traffic();
    for _ in 0..5 {
        app.commit();
        assert_eq!(sidecar.ack(), sidecar.ack());
    }
    let traffic = proxy.take_traffic();
    assert_eq!(
        (traffic.requests.len(), traffic.count(Request::is_upload), traffic.connections),
        (5, 5, 0)
    );
    sb.assert_restores(&db, &replica);
}

#[test]
fn a_sync_under_a_stale_proof_lists_beside_its_put_and_opens_no_connection() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::S3));
    let (proxy, via) = replica.proxied();
    proxy.set_latency(Duration::from_millis(100));
    let mut app = App::open(&db);
    app.commit();
    let settings = "      sync-interval: 1h\nlevels:\n  - interval: 876000h\nl0-retention: 4s";
    let sidecar = sb.replicate(Tool::Ours, &db, &via, settings);
    sidecar.ack();
    let quiet = Instant::now();
    wait_until("the proof to lapse", || quiet.elapsed() > Duration::from_secs(2));

    proxy.take_traffic();
    let listing = proxy.rule(When::method("GET"), Fault::HoldBefore);
    app.commit();
    std::thread::scope(|scope| {
        scope.spawn(|| sidecar.ack());
        let both = || listing.hits() == 1 && proxy.traffic().count(Request::is_upload) == 1;
        wait_until("an upload beside the listing", both);
        drop(listing);
    });
    assert_eq!(proxy.traffic().connections, 0);
    sb.assert_restores(&db, &replica);
}

#[test]
fn a_commit_ships_on_its_file_event() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    let mut app = App::open(&db);
    app.commit();
    let settings = "      sync-interval: 1ms\n    monitor-interval: 1h";
    let sidecar = sb.replicate(Tool::Ours, &db, &replica, settings);
    let first = sidecar.ack();
    for more in 1..=5 {
        app.commit();
        let name = format!("{:016x}.ltx", first + more);
        wait_until("an upload that nobody asked for", || {
            replica.ltx_keys(0).iter().any(|key| key.ends_with(&name))
        });
    }
    sb.assert_restores(&db, &replica);
}

#[test]
fn a_restart_uploads_only_what_changed() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("app.db"), sb.backend(Kind::Folder));
    App::open(&db).grow_to(5_000_000);
    let table = sb.path(".app.db-litestream/pages");
    // Nothing is compacted, so that the replica grows only by uploads.
    let start = || sb.replicate(Tool::Ours, &db, &replica, "levels:\n  - interval: 876000h");
    let stored = || replica.sizes().values().sum::<u64>();
    let mut sidecar = start();
    sidecar.ack();

    for ending in ["SIGTERM", "SIGKILL", "SIGKILL before the table was saved", "local state lost"] {
        let older_table = fs::read(&table).unwrap();
        App::open(&db).step();
        sidecar.ack();
        match ending {
            "SIGTERM" => drop(sidecar.stop().assert_code(0)),
            _ => sidecar.kill(),
        }
        match ending {
            "local state lost" => fs::remove_dir_all(table.parent().unwrap()).unwrap(),
            "SIGKILL before the table was saved" => fs::write(&table, older_table).unwrap(),
            _ => {}
        }
        // The digest alone recognises a database that has not changed.
        if ending != "local state lost" {
            App::open(&db).commit();
            assert!(!sqlite::companion(&db, "-wal").exists());
        }

        let before = stored();
        sidecar = start();
        sidecar.ack();
        assert!(stored() - before < 90_000, "{} bytes after {ending}", stored() - before);
        sb.assert_restores(&db, &replica);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_database_takes_at_most_five_descriptors_also_after_checkpoints() {
    let sb = Sandbox::new();
    let (db, replica) = (sb.path("data/app.db"), sb.backend(Kind::Folder));
    let mut app = App::open(&db);
    let mut sidecar = sb.replicate(Tool::Ours, &db, &replica, "    checkpoint-interval: 10ms");
    for _ in 0..5 {
        app.commit();
        sidecar.ack();
    }
    wait_until("a checkpoint", || fs::metadata(&db).unwrap().len() == app.size());
    wait_until("at most five descriptors", || {
        let open = fs::read_dir(format!("/proc/{}/fd", sidecar.pid())).unwrap().flatten();
        let files = open.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        (1..=5).contains(&files.filter(|file| file.starts_with(sb.path("data"))).count())
    });
    assert!(!sidecar.stop().stdout.contains("long read transaction"));
}
