//! Holders that die, freeze or are cut off, and what they find when they return.

use std::fs;

use super::{PATIENT, release, sql};
use crate::support::cluster::{Cluster, Failure, STANDING_BY, tokens};
use crate::support::*;

fn survives(failure: Failure) {
    let cluster = Cluster::new(Kind::S3, "lease-ttl: 3s");
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    for _ in 0..2 {
        cluster.fail_over(&mut instances, failure);
    }
    cluster.finish(&mut instances);
}

#[test]
fn a_killed_holder_is_replaced() {
    survives(Failure::Kill);
}

#[test]
fn a_frozen_holder_is_replaced_and_its_application_ends_without_it() {
    survives(Failure::Freeze);
}

#[test]
fn a_holder_that_is_cut_off_is_replaced_and_ends_its_application() {
    survives(Failure::Cut);
}

#[test]
fn the_children_of_an_application_end_with_a_killed_or_frozen_holder() {
    for how in [Signal::SIGKILL, Signal::SIGSTOP] {
        let cluster = Cluster::new(Kind::Folder, "lease-ttl: 3s");
        let stubborn = "sh -c 'trap \"\" TERM; sleep 600 & echo $! >>children; wait'";
        let holder = cluster.start("a", &["-exec", stubborn]);
        let children = || fs::read_to_string(cluster.sandbox.path("children")).unwrap_or_default();
        wait_until("a child", || children().ends_with('\n'));
        holder.daemon.signal(how);
        wait_until("it to end", || children().lines().all(|pid| !is_running(pid.parse().unwrap())));
    }
}

/// With a TTL that has not run out, the holder's clock gives it no reason to doubt.
#[test]
fn a_holder_that_wakes_up_replaced_writes_and_acknowledges_nothing() {
    for has_commit in [false, true] {
        let mut cluster = Cluster::new(Kind::S3, PATIENT);
        cluster.pace = 0.0;
        let old = cluster.holder("a", &[]);
        let link = old.proxy.as_ref().unwrap();
        old.daemon.signal(Signal::SIGSTOP);
        release(&cluster);
        let new = cluster.holder("b", &[]);
        if has_commit {
            sql(&cluster, &old.db, "INSERT INTO told VALUES ('stale')");
        }
        link.take_traffic();
        old.daemon.signal(Signal::SIGCONT);
        old.control.try_ack(&old.db, 60).unwrap_err();
        wait_until("it to stand by", || old.daemon.log().matches(STANDING_BY).count() == 2);
        // Only level 0 is counted, since a compaction may have passed its check before the freeze.
        assert_eq!(link.traffic().count(|it| it.is_upload() && it.target.contains("/0000/")), 0);
        assert_eq!(old.kept_copies().iter().any(|it| tokens(it).contains("stale")), has_commit);
        cluster.finish(&mut [old, new]);
        assert!(
            !tokens(&cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[])).contains("stale")
        );
    }
}

#[test]
fn an_upload_that_lands_after_the_takeover_finds_its_name_taken() {
    let mut cluster = Cluster::new(Kind::S3, PATIENT);
    cluster.pace = 0.0;
    let mut old = cluster.holder("a", &[]);
    let late = old.proxy.as_ref().unwrap().rule(When::upload().path("/0000/"), Fault::HoldBefore);
    sql(&cluster, &old.db, "INSERT INTO told VALUES ('late')");
    late.wait_hit();
    old.daemon.kill();
    release(&cluster);

    // The new application has uploaded nothing when the old upload arrives.
    let new = cluster.start("b", &["-exec", "sleep 600"]);
    new.daemon.wait_for_log("started the exec process");
    late.release();
    wait_until("the upload's refusal", || {
        old.proxy
            .as_ref()
            .unwrap()
            .traffic()
            .count(|it| it.status == Some(412) && it.target.contains("/0000/"))
            > 0
    });
    sql(&cluster, &new.db, "INSERT INTO told VALUES ('new')");
    new.control.ack(&new.db);
    let rows = tokens(&cluster.sandbox.restore(Tool::Litestream, &cluster.replica, &[]));
    assert!(rows.contains("new") && !rows.contains("late"), "{rows:?}");

    let old = cluster.standby("a");
    assert!(matches!(&old.kept_copies()[..], [kept] if tokens(kept).contains("late")));
    assert_eq!(tokens(&old.db), rows);
}

/// If it did, it could overwrite a renewal, and a standby would take the lease of a living holder.
#[test]
fn a_heartbeat_that_lands_late_does_not_repeat_the_one_that_was_sent_in_its_place() {
    let cluster = Cluster::new(Kind::S3, PATIENT);
    let mut first = cluster.holder("a", &[]);
    first.daemon.stop().assert_ok();
    let key = "_lease/heartbeat-000000000002";
    let late =
        first.proxy.as_ref().unwrap().rule(When::upload().path(key).once(), Fault::HoldBefore);
    let _holder = cluster.sandbox.sidecar(["replicate", "-config"]).arg(&first.config).spawn();
    late.wait_hit();
    let seen = wait_for("a second attempt", || cluster.replica.get(key));
    late.release();
    wait_until("another content", || cluster.replica.get(key).is_some_and(|it| it != seen));
}

/// It can land once the successor's own first file has expired. The files are put there by hand.
#[test]
fn a_first_upload_that_lands_after_the_takeover_is_no_proof_of_its_commits() {
    let mut cluster = Cluster::new(Kind::Folder, PATIENT);
    cluster.pace = 0.0;
    let (replica, idle) = (&cluster.replica, ["-exec", "sleep 600"]);
    let hold_once = |name: &str| {
        let row = format!("CREATE TABLE told(token); INSERT INTO told VALUES ('{name}')");
        sql(&cluster, &cluster.db(name), &row);
        let mut holder = cluster.start(name, &idle);
        holder.daemon.wait_for_log("started the exec process");
        holder.control.ack(&holder.db);
        holder.daemon.stop().assert_ok();
    };
    let first_files =
        || replica.keys().into_iter().filter(|it| it.ends_with("-0000000000000001.ltx"));
    hold_once("a");
    let late: Vec<_> = first_files().map(|key| (replica.get(&key).unwrap(), key)).collect();
    replica.at("ltx").clear();
    hold_once("b");
    sql(&cluster, &cluster.db("b"), "INSERT INTO told VALUES ('since')");
    let snapshot = cluster.sandbox.sidecar(["replicate", "-once", "-force-snapshot"]);
    snapshot.arg(cluster.db("b")).arg(replica.url()).ok();
    first_files().for_each(|key| replica.delete(&key));
    late.iter().for_each(|(bytes, key)| replica.put(key, bytes));

    let old = cluster.start("a", &idle);
    old.daemon.wait_for_log("started the exec process");
    assert!(matches!(&old.kept_copies()[..], [kept] if tokens(kept).contains("a")));
    assert_eq!(Vec::from_iter(tokens(&old.db)), ["b", "since"]);
}

#[test]
fn a_holder_that_nobody_has_replaced_goes_on_with_its_last_commits() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let mut first = cluster.holder("a", &[]);
    first.daemon.kill();
    wait_until("its application to end", || !is_running(cluster.journal()[0].pid));
    sql(&cluster, &first.db, "INSERT INTO told VALUES ('unshipped')");
    release(&cluster);
    let mut again = [cluster.holder("a", &[])];
    assert_eq!((cluster.finish(&mut again), again[0].kept_copies()), (0, Vec::new()));
    assert!(
        tokens(&cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[])).contains("unshipped")
    );
}

#[test]
fn of_two_first_starts_with_data_of_their_own_one_is_replicated_and_one_is_kept() {
    let cluster = Cluster::new(Kind::S3, PATIENT);
    for name in ["a", "b"] {
        sql(
            &cluster,
            &cluster.db(name),
            &format!("CREATE TABLE told(token); INSERT INTO told VALUES ('{name}')"),
        );
    }
    let mut instances = ["a", "b"].map(|name| cluster.start(name, &[]));
    let winner = cluster.acknowledged(0, |_| true).instance;
    let loser = instances.iter().position(|it| it.name != winner).unwrap();
    cluster.fail_over(&mut instances, Failure::Terminate);
    let kept: Vec<_> = instances[loser].kept_copies().iter().flat_map(|it| tokens(it)).collect();
    assert_eq!(kept, [instances[loser].name.clone()]);
    assert_eq!((cluster.finish(&mut instances), cluster.overlaps()), (0, 0));
    let rows = tokens(&cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[]));
    assert!(rows.contains(&winner) && !rows.contains(&instances[loser].name));
}

#[test]
fn a_write_to_a_standbys_file_is_kept_and_never_replicated() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    sql(&cluster, &instances[1].db, "INSERT INTO told VALUES ('stray')");
    cluster.fail_over(&mut instances, Failure::Terminate);
    assert_eq!(cluster.finish(&mut instances), 0);
    assert!(matches!(&instances[1].kept_copies()[..], [kept] if tokens(kept).contains("stray")));
    assert!(!tokens(&cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[])).contains("stray"));
}

#[test]
fn a_last_holders_file_that_was_spoilt_is_kept_and_replaced() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let mut instances = [cluster.holder("a", &[])];
    let older = cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[]);
    sql(&cluster, &older, "DELETE FROM told; INSERT INTO told VALUES ('other')");
    for (count, file) in [(1, cluster.sandbox.write_file("garbage", [7; 8192])), (2, older)] {
        instances[0].daemon.stop().assert_ok();
        fs::rename(file, &instances[0].db).unwrap();
        instances = [cluster.holder("a", &[])];
        assert_eq!(instances[0].kept_copies().len(), count);
    }
    instances[0].daemon.stop().assert_ok();
    assert!(cluster.check_restore(Tool::Ours).is_empty());
}
