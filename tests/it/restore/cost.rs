//! Requests and bytes follow the change, not the database.

use super::*;

#[test]
fn a_restore_lists_once_and_force_fetches_only_what_the_copy_lacks() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let (proxy, counted) = replica.proxied();
    let mut app = App::open(sandbox.path("app.db"));
    app.grow_to(3 << 20);
    let replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, NO_MAINTENANCE);
    for _ in 0..20 {
        app.commit();
        replicator.ack();
    }
    let output = sandbox.path("out/copy.db");
    restore(&sandbox, &counted, &output, &[]).ok();
    let full = proxy.take_traffic();
    assert_eq!(full.count(Request::is_list), 1);
    assert_eq!(full.count(Request::is_download), full.requests.len() - 1);
    assert!(full.requests.len() <= 1 + replica.keys().len());

    for commits in [3, 0, 1] {
        for _ in 0..commits {
            app.commit();
            replicator.ack();
        }
        restore(&sandbox, &counted, &output, &["-force"]).ok();
        assert_same_bytes(&app.path, &output);
        let bytes = proxy.take_traffic().bytes();
        assert!(bytes < full.bytes() / 8, "{bytes} of {} after {commits} commits", full.bytes());
    }
    assert_eq!(beside(&output), ["copy.db"]);
}

#[test]
fn two_checkouts_take_turns_on_20_mb_for_under_400_kb_each() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::S3);
    let (proxy, counted) = datastore.proxied();
    App::open(sandbox.path("a/db")).grow_to(20 << 20);
    sandbox.write_sql("a/db", &counted, "CREATE TABLE turns (n)").ok();
    sandbox.read_sql("b/db", &counted, "SELECT 1").ok();
    // An image is downloaded once to be verified. Lineages that are seeded from it inherit that.
    wait_until("a verdict", || sandbox.path("a/.db-replication/replica-verify.json").exists());
    proxy.take_traffic();

    for (turn, copy) in ["b/db", "a/db"].into_iter().cycle().take(12).enumerate() {
        let sql = format!("INSERT INTO turns VALUES ({turn}); SELECT count(*) FROM turns");
        assert_eq!(sandbox.write_sql(copy, &counted, &sql).ok().stdout, format!("{}\n", turn + 1));
        let traffic = proxy.take_traffic();
        assert!(
            traffic.bytes() <= 400_000,
            "turn {turn}: {} {:?}",
            traffic.bytes(),
            traffic.requests
        );
    }
    sandbox.sidecar(["shutdown", "--db", "a/db"]).ok();
    sandbox.sidecar(["shutdown", "--db", "b/db"]).ok();

    // Litestream restores the last lineage without its parents, and goes on in it.
    let newest = datastore.keys().into_iter().rfind(|key| key.starts_with("_litestream/")).unwrap();
    let path = newest.rsplitn(3, '/').last().unwrap();
    let others = datastore.keys().into_iter().filter(|key| !key.starts_with(path));
    others.for_each(|key| datastore.delete(&key));
    let replica = datastore.at(path);
    assert!(replica.keys().len() <= 24, "{:?}", replica.keys());
    let restored = sandbox.restore(Tool::Litestream, &replica, &[]);
    assert_same_bytes(sandbox.path("a/db"), &restored);

    let mut app = App::open(&restored);
    let mut litestream = sandbox.replicate(Tool::Litestream, &restored, &replica, "");
    app.step();
    litestream.ack();
    assert!(!litestream.stop().assert_ok().stdout.contains("level=ERROR"));
    sandbox.assert_restores(&restored, &replica);
}
