//! Bytes, requests, CPU and memory follow what changed.

use std::thread::sleep;
use std::time::Duration;

use super::scene::*;
use crate::support::*;

#[test]
fn upload_growth() {
    let (mut scene, proxy) = Scene::proxied(Kind::S3);
    scene.app.grow_to(10_000_000);
    let replicator = scene.start("levels: [{interval: 1s}, {interval: 2s}, {interval: 4s}]");
    replicator.ack();
    let base = proxy.take_traffic().bytes_up;
    let size = scene.app.size();

    let mut writer = ledger::start(&scene.app.path, Duration::from_millis(1));
    writer.advance(7000);
    writer.stop();
    replicator.ack();
    wait_until("compaction into every level", || !scene.replica.ltx_keys(3).is_empty());
    let (shipped, grown) = (proxy.traffic().bytes_up, scene.app.size() - size);
    // Once for each of four levels, and the rewritten cells again in each file.
    let files = proxy.traffic().count(Request::is_upload) as u64;
    assert!(shipped < 4 * grown + files * 60_000, "{shipped} bytes in {files} files for {grown}");
    let copies = scene.replica.sizes().into_values().filter(|bytes| *bytes > base / 2).count();
    assert_eq!(copies, 1, "the base is stored once");
    scene.assert_equal();
}

#[test]
fn idle_cost() {
    const MINUTE: Duration = Duration::from_secs(60);
    let sandbox = Sandbox::new();
    sandbox.set_env("SWAMP_SIDECAR_IDLE_MS", "600000");
    let (proxy, bucket) = sandbox.backend(Kind::S3).proxied();
    let mut one = App::open(sandbox.path("one.db"));
    let single = sandbox.replicate(Tool::Ours, &one.path, &bucket.at("one"), QUICK_CLEANUP);
    for _ in 0..3 {
        one.step();
        single.ack();
    }
    let image = sqlite::image(&one.path);
    for number in 0..200 {
        sandbox.write_file(format!("many/{number}.db"), &image);
    }
    let config = format!(
        "dbs:\n  - dir: many\n    pattern: '*.db'\n    replica:\n      url: {}",
        bucket.at("many").url()
    );
    let many = sandbox
        .sidecar(["replicate", "-config"])
        .arg(sandbox.write_file("many.yml", config))
        .spawn();
    sandbox.write_sql("a/commits.db", &bucket.at("datastore"), "create table t(x)").ok();

    wait_until("200 replicas", || {
        bucket.at("many").keys().iter().filter(|key| key.contains("/0000/")).count() >= 200
    });
    wait_until("the turn's point", || !bucket.at("datastore/_history/points").keys().is_empty());
    wait_until("the work that those writes made due", || {
        proxy.take_traffic();
        sleep(Duration::from_secs(3));
        proxy.traffic().requests.is_empty()
    });
    let pids = [single.pid(), sandbox.sidecar_pid("a/commits.db").unwrap(), many.pid()];
    let cpu = || pids.map(|pid| Usage::of(pid).expect("it still runs").cpu);
    let (before, files) = (cpu(), bucket.keys());
    sleep(MINUTE);

    // Shares of one core, for a debug build.
    for ((before, after), limit) in before.into_iter().zip(cpu()).zip([0.005, 0.005, 0.03]) {
        assert!(
            after - before < MINUTE.mul_f64(limit),
            "{:?} of CPU in a quiet minute",
            after - before
        );
    }
    let requests = proxy.traffic().requests;
    assert!(requests.is_empty(), "{} requests, from {:?}", requests.len(), requests[0]);
    assert_eq!(bucket.keys(), files);
    sandbox.assert_restores("many/199.db", &bucket.at("many/199.db"));
}

/// The peaks of the sidecar and of a restore, for a database of `bytes` in 512-byte pages.
fn peaks(bytes: u64) -> [u64; 2] {
    let mut scene = Scene::with_pragmas(Kind::Folder, "PRAGMA page_size = 512");
    let ballast = format!(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})
         INSERT INTO notes(body) SELECT randomblob(10000) FROM n",
        bytes / 10_000
    );
    scene.app.execute(&ballast);
    let replicator = scene.start(QUICK_CLEANUP);
    scene.steps(&replicator, 1);
    // One huge transaction, which compaction then has to merge.
    scene.app.execute("UPDATE notes SET body = randomblob(10000)");
    let txid = scene.steps(&replicator, 1);
    scene.step_past_cleanup_of(&replicator, txid);

    let mut restore =
        scene.sandbox.sidecar(["restore", "-o", "restored.db", &scene.replica.url()]).spawn();
    let restoring = Usage::until_exit(restore.pid());
    restore.wait().assert_ok();
    assert_same_bytes(&scene.app.path, scene.sandbox.path("restored.db"));
    [Usage::of(replicator.pid()).unwrap().peak_bytes, restoring.peak_bytes]
}

#[test]
fn memory_growth() {
    let (small, large) = (peaks(10_000_000), peaks(100_000_000));
    // Tables with an entry for each page may grow; a third of the added 90 MB would be the pages themselves.
    for (what, (small, large)) in
        ["the sidecar", "a restore"].into_iter().zip(small.into_iter().zip(large))
    {
        assert!(
            large < small + 30_000_000,
            "the peak of {what} grew from {small} to {large} bytes"
        );
    }
}
