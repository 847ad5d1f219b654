//! What may not share a replica with `-lease`, and how a plain replica comes under it.

use serde_json::json;

use super::{PATIENT, release, sql};
use crate::support::cluster::{Cluster, tokens};
use crate::support::*;

#[test]
fn a_writer_with_no_lease_is_refused_while_it_is_held_and_admitted_afterwards() {
    let cluster = Cluster::new(Kind::S3, PATIENT);
    let (sandbox, url) = (&cluster.sandbox, cluster.replica.url());
    let mut holder = [cluster.holder("a", &[])];
    sandbox.sidecar(["restore", "-o", "plain.db", &url]).ok();
    sql(&cluster, &sandbox.path("plain.db"), "INSERT INTO told VALUES ('plain')");
    for flags in [&[][..], &["-once"], &["-allow-bury"], &["-exec", "touch ran"]] {
        let refused = sandbox.sidecar(["replicate"]).args(flags).args(["plain.db", &url]).run();
        refused.assert_code(1).assert_says("the replica's lease is held by");
    }
    assert!(!sandbox.path("ran").exists());
    let body =
        json!({"path": sandbox.path("plain.db"), "replica_url": cluster.replica.at("x").url()});
    assert!(holder[0].control.post("/register", &body).text().contains("-lease"));
    assert_eq!(cluster.finish(&mut holder), 0);

    sql(&cluster, &holder[0].db, "INSERT INTO told VALUES ('afterwards')");
    sandbox.sidecar(["replicate", "-once"]).arg(&holder[0].db).arg(&url).ok();
    let rows = tokens(&sandbox.restore(Tool::Ours, &cluster.replica, &[]));
    assert!(rows.contains("afterwards") && !rows.contains("plain"));
}

#[test]
fn the_first_lease_admits_a_database_as_plain_replicate_does() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let (sandbox, url) = (&cluster.sandbox, cluster.replica.url());
    sql(&cluster, &cluster.db("a"), "CREATE TABLE told(token); INSERT INTO told VALUES ('old')");
    sandbox.litestream(["replicate", "-once"]).arg(cluster.db("a")).arg(&url).ok();
    sql(&cluster, &cluster.db("a"), "INSERT INTO told VALUES ('since')");
    sql(&cluster, &cluster.db("b"), "CREATE TABLE other(x); INSERT INTO other VALUES (1)");
    for _ in 0..2 {
        cluster.start("b", &[]).daemon.wait().assert_code(1).assert_says("would bury");
    }
    cluster.finish(&mut [cluster.holder("a", &[])]);
    let rows = tokens(&sandbox.restore(Tool::Ours, &cluster.replica, &[]));
    assert!(rows.contains("old") && rows.contains("since"));
}

#[test]
fn a_first_lease_that_cannot_be_withdrawn_does_not_hide_the_refusal() {
    let cluster = Cluster::new(Kind::S3, PATIENT);
    let (sandbox, url) = (&cluster.sandbox, cluster.replica.url());
    sql(&cluster, &cluster.db("a"), "CREATE TABLE told(token); INSERT INTO told VALUES ('a')");
    sandbox.sidecar(["replicate", "-once"]).arg(cluster.db("a")).arg(&url).ok();
    sql(
        &cluster,
        &cluster.db("b"),
        "CREATE TABLE told(token, x); INSERT INTO told VALUES ('b', 1)",
    );
    let mut refused = cluster.start("b", &[]);
    refused.daemon.wait().assert_code(1);

    let deletion = When::matching(|it| it.method == "DELETE" || it.target.contains("?delete"));
    let _denied = refused.proxy.as_ref().unwrap().rule(deletion, Fault::Status(403));
    let again = sandbox.sidecar(["replicate", "-config"]).arg(&refused.config).run();
    again.assert_code(1).assert_says("-allow-bury` without -lease").assert_says("cannot withdraw");

    release(&cluster);
    let next = cluster.start("b", &["-exec", "sleep 600"]);
    next.daemon.wait_for_log("started the exec process");
    assert!(matches!(&next.kept_copies()[..], [kept] if tokens(kept).contains("b")));
    assert!(tokens(&next.db).contains("a"));
}

#[test]
fn a_store_with_no_create_only_writes_is_refused_on_garage() {
    let cluster = Cluster::new(Kind::Garage, PATIENT);
    cluster.start("a", &[]).daemon.wait().assert_code(1).assert_says("create-only");
    assert_eq!((cluster.replica.keys(), cluster.journal().len()), (Vec::new(), 0));
}

#[test]
fn settings_that_cannot_work_are_named() {
    let sandbox = Sandbox::new();
    let url = sandbox.backend(Kind::Folder).url();
    for (flags, words) in [
        ("-take-over", "-take-over flag without -lease"),
        ("-lease-ttl 5s", "-lease-ttl flag without -lease"),
        ("-lease -once", "-once flag with -lease"),
        ("-lease -lease-ttl 10ms", "from 1s to 1h"),
        ("-lease -allow-bury", "-lease cannot be used with -allow-bury"),
        ("-lease -addr 9090", "must specify port"),
    ] {
        let refused =
            sandbox.sidecar(["replicate"]).args(flags.split(' ')).args(["app.db", &url]).run();
        assert!(!refused.assert_says(words).status.success());
    }
}

#[test]
fn a_mistyped_url_and_a_datastore_start_no_second_application() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let (sandbox, datastore) = (&cluster.sandbox, cluster.replica.with_prefix("team"));
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    wait_until("its role", || sandbox.path("b/.app.db-litestream").join("role.json").exists());
    instances[1].daemon.stop().assert_ok();
    sandbox.write_sql("copy.db", &datastore, "CREATE TABLE t(x)").ok();
    let mistyped = cluster.replica.with_prefix("dtaa");
    for (db, place, words) in [
        ("b/app.db", &mistyped, "was last under the lease"),
        ("c.db", &datastore, "is a datastore"),
    ] {
        let refused =
            sandbox.sidecar(["replicate", "-lease", "-exec", "touch ran", db, &place.url()]);
        refused.run().assert_code(1).assert_says(words);
        assert!(!sandbox.path("ran").exists() && place.get("_lease/place.json").is_none());
    }
    cluster.finish(&mut instances);
}
