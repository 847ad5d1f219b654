//! The store is out of reach, or its answers do not arrive whole.

use std::time::{Duration, Instant};

use walkdir::WalkDir;

use super::scene::*;
use crate::support::*;

const BUCKETS: [Kind; 2] = [Kind::S3, Kind::Gcs];

#[test]
fn outage() {
    let (mut scene, proxy) = Scene::proxied(Kind::S3);
    let replicator = scene.start("    truncate-page-n: 2000");
    scene.steps(&replicator, 3);
    let uploads = scene.replica.ltx_keys(0);
    proxy.down();

    // About 60 MB of frames, for a database that stays under 1 MB.
    let (start, mut local_peak) = (Instant::now(), 0);
    for round in 1..=200 {
        scene.app.update(100);
        let local = WalkDir::new(scene.sandbox.path("app")).into_iter().flatten();
        local_peak = local_peak
            .max(local.filter_map(|entry| entry.metadata().ok()).map(|file| file.len()).sum());
        if round % 50 == 0 {
            assert!(replicator.try_ack(1).is_err(), "no acknowledgement during an outage");
        }
        std::thread::sleep((Duration::from_millis(100) * round).saturating_sub(start.elapsed()));
    }
    assert!(local_peak < 30_000_000u64, "local use grew to {local_peak} bytes");
    assert_warns(&replicator, "connect");
    assert_shows_stall(&replicator, "connect");
    assert_eq!(scene.replica.ltx_keys(0), uploads);

    proxy.up();
    wait_until("it to catch up unasked", || listed(&replicator)["status"] == "replicating");
    replicator.ack();
    scene.assert_equal();
}

#[test]
fn outage_at_start() {
    side_by_side(BUCKETS, |kind| {
        let (mut scene, proxy) = Scene::proxied(kind);
        proxy.down();
        let replicator = scene.start("");
        scene.app.step();
        assert!(replicator.try_ack(2).is_err());
        scene.app.checkpoint("TRUNCATE");
        scene.app.step();
        proxy.up();
        wait_until("the first upload, unasked", || !scene.replica.ltx_keys(0).is_empty());
        recovers(&replicator);
        scene.assert_equal();
    });
}

#[test]
fn request_never_answered() {
    let cases = BUCKETS
        .map(|kind| ["upload", "download", "half a download", "listing"].map(|what| (kind, what)));
    side_by_side(cases.concat(), |(kind, what)| {
        let (mut scene, proxy) = Scene::proxied(kind);
        let replicator = scene.start("");
        scene.steps(&replicator, 2);
        let rule = match what {
            "upload" => proxy.rule(When::upload().once(), Fault::Swallow),
            "download" => proxy.rule(When::download().once(), Fault::Swallow),
            "half a download" => proxy.rule(When::download().once(), Fault::StallReply),
            _ => proxy.rule(When::list().once(), Fault::Swallow),
        };
        scene.app.step();
        recovers(&replicator);
        scene.assert_equal();
        assert_eq!(rule.hits(), 1);
        if what == "upload" {
            assert_warns(&replicator, "timed out");
        }
    });
}

const FAULTS: [Fault; 7] = [
    Fault::Refuse,
    Fault::Status(503),
    Fault::Status(500),
    Fault::Status(429),
    Fault::CutRequest,
    Fault::CutReply,
    Fault::DropReply,
];

#[test]
fn broken_transfer_or_throttling_of_a_sync() {
    side_by_side(BUCKETS, |kind| {
        let (mut scene, proxy) = Scene::proxied(kind);
        let replicator = scene.start("levels: [{interval: 876000h}]");
        scene.steps(&replicator, 1);
        for fault in FAULTS {
            let rule = proxy.rule(When::upload().times(2), fault);
            scene.app.step();
            recovers(&replicator);
            assert!(rule.hits() > 0);
            scene.assert_equal();
        }
        let txids: Vec<_> = scene.replica.ltx_keys(0).iter().map(|key| last_txid(key)).collect();
        assert!(txids.is_sorted_by(|a, b| a + 1 == *b), "a hole in {txids:?}");
        assert_eq!(scene.replica.ltx_keys(9).len(), 1, "no fault costs an image");
    });
}

#[test]
fn throttling_is_met_with_backoff() {
    let (mut scene, proxy) = Scene::proxied(Kind::S3);
    let replicator = scene.start("");
    scene.steps(&replicator, 1);
    let rule = proxy.rule(When::any(), Fault::Status(503));
    scene.app.step();
    assert!(replicator.try_ack(3).is_err());
    let requests = rule.hits();
    assert!((2..=15).contains(&requests), "{requests} requests in 3 s");
    rule.release();
    recovers(&replicator);
    scene.assert_equal();
}

#[test]
fn broken_transfer_or_throttling_of_an_image_and_its_restore() {
    for kind in BUCKETS {
        let (scene, proxy) = Scene::proxied(kind);
        scene.app.execute("INSERT INTO notes(body) VALUES (randomblob(20000000))");
        // Each fault hits once, with a clean request between two of them.
        let in_turn =
            |when: fn() -> When| FAULTS.map(|fault| proxy.rule(when().skip(1).once(), fault));
        let rules = in_turn(When::upload);
        let replicator = scene.start("");
        recovers(&replicator);
        assert!(rules.iter().filter(|rule| rule.hits() > 0).count() >= 3);
        drop(rules);
        let rules = [When::download, When::list]
            .map(|when| FAULTS.map(|fault| proxy.rule(when().once(), fault)));
        // Seven faults in a row may use up its patience, but never yield wrong bytes.
        let restored = scene.sandbox.path("restored.db");
        wait_until("a restore", || {
            let restore =
                scene.sandbox.sidecar(["restore", "-o", "restored.db", &scene.replica.url()]);
            let succeeded = restore.on(&scene.replica).run().status.success();
            assert_eq!(restored.exists(), succeeded);
            succeeded
        });
        assert_same_bytes(&scene.app.path, restored);
        assert!(rules.iter().flatten().all(|rule| rule.hits() == 1));
    }
}

#[test]
fn broken_transfer_or_throttling_of_each_request_of_a_turn() {
    side_by_side(BUCKETS, |kind| {
        let sandbox = Sandbox::new();
        let (proxy, datastore) = sandbox.backend(kind).proxied();
        let write =
            |sql: &str| sandbox.write_sql("a/commits.db", &datastore, sql).on(&datastore).ok();
        write("create table t(x)");
        let mut expected = String::new();
        for fault in [Fault::DropReply, Fault::Status(503)] {
            for nth in 0.. {
                let rule = proxy.rule(When::any().skip(nth).once(), fault);
                write(&format!("insert into t values({nth})"));
                expected += &format!("{nth}\n");
                if rule.hits() == 0 {
                    break;
                }
            }
        }
        assert_eq!(
            sandbox.read_sql("b/commits.db", &datastore, "select x from t").ok().stdout,
            expected
        );
    });
}

#[test]
fn late_upload_of_a_killed_sidecar() {
    for kind in BUCKETS {
        let (mut scene, proxy) = Scene::proxied(kind);
        let mut replicator = scene.start("");
        let before = scene.steps(&replicator, 2);
        let late = proxy.rule(When::upload().once(), Fault::HoldBefore);
        scene.app.step();
        late.wait_hit();
        replicator.kill();

        // The successor has listed the replica and chosen the same TXID when the old upload lands.
        let next = proxy.rule(When::upload().once(), Fault::HoldBefore);
        scene.app.step();
        let replicator = scene.start("");
        next.wait_hit();
        late.release();
        wait_until("the late upload", || {
            scene.replica.ltx_keys(0).iter().any(|key| last_txid(key) > before)
        });
        next.release();
        recovers(&replicator);
        scene.assert_equal();
    }
}

#[test]
fn status_that_misleads() {
    let sandbox = Sandbox::new();
    let (proxy, datastore) = sandbox.backend(Kind::S3).proxied();
    let status = || sandbox.sidecar(["status", "--json", "--db", "a/commits.db"]).run();
    sandbox.write_sql("a/commits.db", &datastore, "create table t(x)").ok();
    assert_eq!(status().assert_ok().json()["healthy"], true);

    // Only the sidecar's uploads fail, so everything else that status looks at is in order.
    for fault in [Fault::Status(500), Fault::Swallow] {
        let rule = proxy.rule(When::upload().path(".ltx"), fault);
        sandbox
            .write_sql("a/commits.db", &datastore, "insert into t values(1)")
            .run()
            .assert_code(75);
        let stalled = status();
        assert!(!stalled.status.success() && stalled.json()["healthy"] == false, "{stalled}");
        if fault != Fault::Swallow {
            stalled.assert_says("HTTP 500");
        }
        rule.release();
        proxy.cut_connections();
        sandbox.write_sql("a/commits.db", &datastore, "insert into t values(2)").ok();
        assert_eq!(status().assert_ok().json()["healthy"], true);
    }
    assert_eq!(
        sandbox.read_sql("b/commits.db", &datastore, "select sum(x) from t").ok().stdout,
        "6\n"
    );
}
