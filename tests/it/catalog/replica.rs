//! Files vanish from the replica behind the sidecar's back.

use std::thread::sleep;
use std::time::Duration;

use super::scene::*;
use crate::support::*;

/// A loss is noticed within half of `l0-retention`, or 30 s if that is less. Nothing is compacted.
const NOTICES_IN_A_SECOND: &str = "l0-retention: 2s\nlevels: [{interval: 876000h}]";
const SECOND: Duration = Duration::from_secs(1);
const LOSS: &str = "the replica has lost files";

#[test]
fn emptied_while_running() {
    let cases = Kind::ALL.into_iter().flat_map(|kind| [(kind, true), (kind, false)]);
    side_by_side(cases, |(kind, writes_again)| {
        let mut scene = Scene::new(kind);
        let replicator = scene.start(NOTICES_IN_A_SECOND);
        let before = scene.steps(&replicator, 4);
        scene.replica.clear();
        sleep(SECOND);
        if writes_again {
            scene.app.step();
        }
        assert!(recovers(&replicator) >= before, "TXIDs do not start again");
        scene.assert_equal();
        assert_warns(&replicator, LOSS);
        assert_same_bytes(
            &scene.app.path,
            scene.sandbox.restore(Tool::Litestream, &scene.replica, &[]),
        );
    });
}

#[test]
fn emptied_between_two_runs_it_uses_no_txid_twice_and_a_new_replica_starts_at_1() {
    let mut scene = Scene::new(Kind::Folder);
    let before = scene.steps(&scene.start(""), 4);
    scene.replica.clear();
    scene.app.step();
    let again = scene.start("").ack();
    scene.replica.clear();
    std::fs::remove_file(scene.state_dir().join("pages")).unwrap();
    let replicator = scene.start("");
    assert!(before < again && again < replicator.ack());
    scene.assert_equal();
    let by_litestream = scene.sandbox.restore(Tool::Litestream, &scene.replica, &[]);
    assert_same_bytes(&scene.app.path, by_litestream);

    drop(replicator);
    scene.replica = scene.sandbox.backend(Kind::Folder);
    assert_eq!(scene.start("").ack(), 2);
}

#[test]
fn emptied_while_running_is_noticed_within_30_seconds_by_default() {
    let mut scene = Scene::new(Kind::Folder);
    let replicator = scene.start("");
    scene.steps(&replicator, 4);
    let (sandbox, datastore) = (&scene.sandbox, scene.sandbox.backend(Kind::S3));
    sandbox
        .write_sql("a/commits.db", &datastore, "create table t(x); insert into t values(1)")
        .ok();

    std::fs::remove_dir_all(scene.replica.folder()).unwrap();
    datastore.at("_litestream").clear();
    sleep(SECOND * 30);

    sandbox.write_sql("a/commits.db", &datastore, "insert into t values(2)").ok();
    assert_eq!(
        sandbox.read_sql("b/commits.db", &datastore, "select x from t").ok().stdout,
        "1\n2\n"
    );
    scene.app.step();
    recovers(&replicator);
    scene.assert_equal();
}

#[derive(Clone, Copy, Debug)]
enum Lost {
    Base,
    Middle,
    Newest,
}

#[test]
fn one_file_lost_while_running() {
    let cases = [Kind::Folder, Kind::S3]
        .map(|kind| [Lost::Base, Lost::Middle, Lost::Newest].map(|lost| (kind, lost)));
    side_by_side(cases.concat(), |(kind, lost)| {
        let mut scene = Scene::new(kind);
        let mut replicator = scene.start(NOTICES_IN_A_SECOND);
        let before = scene.steps(&replicator, 5);
        scene.replica.delete(&key_of(&scene, lost));
        sleep(SECOND);
        scene.app.step();
        assert!(recovers(&replicator) > before);
        scene.assert_equal();
        assert_warns(&replicator, LOSS);

        replicator.stop().assert_ok();
        let replicator = scene.start(QUICK_CLEANUP);
        let repaired = scene.steps(&replicator, 1);
        scene.step_past_cleanup_of(&replicator, repaired);
        scene.assert_equal();
        assert_same_bytes(
            &scene.app.path,
            scene.sandbox.restore(Tool::Litestream, &scene.replica, &[]),
        );
    });
}

#[test]
fn one_file_lost_while_stopped() {
    for lost in [Lost::Base, Lost::Middle, Lost::Newest] {
        let mut scene = Scene::new(Kind::Folder);
        let mut replicator = scene.start("");
        let before = scene.steps(&replicator, 5);
        replicator.stop().assert_ok();
        scene.replica.delete(&key_of(&scene, lost));
        assert!(scene.start("").ack() >= before, "{lost:?}");
        scene.assert_equal();
    }
}

fn key_of(scene: &Scene, lost: Lost) -> String {
    let level0 = scene.replica.ltx_keys(0);
    match lost {
        Lost::Base => scene.replica.ltx_keys(9).remove(0),
        Lost::Middle => level0[level0.len() - 3].clone(),
        Lost::Newest => level0[level0.len() - 1].clone(),
    }
}

#[test]
fn new_empty_destination() {
    let mut scene = Scene::new(Kind::Folder);
    let mut replicator = scene.start(QUICK_CLEANUP);
    let txid = scene.steps(&replicator, 3);
    scene.step_past_cleanup_of(&replicator, txid);
    // The last is the first again, which is behind by then.
    let first = scene.replica.clone();
    for replica in [first.with_prefix("moved"), scene.sandbox.backend(Kind::S3), first] {
        replicator.stop().assert_ok();
        scene.replica = replica;
        replicator = scene.start(QUICK_CLEANUP);
        replicator.ack();
        scene.assert_equal();
        scene.steps(&replicator, 2);
        scene.assert_equal();
    }
}
