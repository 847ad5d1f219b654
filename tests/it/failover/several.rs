//! Several databases, and a directory of them, under one lease.

use super::PATIENT;
use crate::support::cluster::STANDING_BY;
use crate::support::*;

/// `entries` are the names of databases, and `tenants` is a directory.
fn start(sandbox: &Sandbox, bucket: &Backend, name: &str, entries: &[&str]) -> (Daemon, Control) {
    start_with(PATIENT, sandbox, bucket, name, entries)
}

fn start_with(
    settings: &str,
    sandbox: &Sandbox,
    bucket: &Backend,
    name: &str,
    entries: &[&str],
) -> (Daemon, Control) {
    let control = Control::new(sandbox.path(format!("{name}.sock")));
    let entry = |entry: &&str| {
        let (path, url) = (sandbox.path(format!("{name}/{entry}")), bucket.at(entry).url());
        match *entry {
            "tenants" => {
                std::fs::create_dir_all(&path).unwrap();
                format!(
                    "{{dir: {path:?}, pattern: '*.db', watch: true, replica: {{url: {url:?}}}}}"
                )
            }
            _ => format!("{{path: {path:?}, replica: {{url: {url:?}}}}}"),
        }
    };
    let dbs = entries.iter().map(entry).collect::<Vec<_>>().join(", ");
    let config =
        format!("{settings}\nsocket: {{enabled: true, path: {:?}}}\ndbs: [{dbs}]", control.path);
    let config = sandbox.write_file(format!("{name}.yml"), config);
    (
        sandbox
            .sidecar(["replicate", "-lease", "-exec", "sleep 600", "-config"])
            .arg(config)
            .spawn(),
        control,
    )
}

fn commit(sandbox: &Sandbox, db: &str) {
    App::open(sandbox.path(db)).commit();
}

#[test]
fn all_databases_change_hands_together_and_a_deleted_one_stays_deleted() {
    let sandbox = Sandbox::new();
    let bucket = sandbox.backend(Kind::S3);
    let (mut old, control) = start(&sandbox, &bucket, "a", &["main.db", "tenants"]);
    old.wait_for_log("started the exec process");
    for db in ["a/main.db", "a/tenants/x.db", "a/tenants/y.db"] {
        commit(&sandbox, db);
        wait_until("an acknowledgement", || control.try_ack(&sandbox.path(db), 60).is_ok());
    }
    // The next version lists them in another order, after one that is new.
    let (mut new, _) = start(&sandbox, &bucket, "b", &["added.db", "tenants", "main.db"]);
    new.wait_for_log(STANDING_BY);
    assert!(sandbox.path("b/tenants/y.db").exists());
    for (db, replica) in [("b/tenants/x.db", "tenants/x.db"), ("b/main.db", "main.db")] {
        sqlite::copy(sandbox.path(db), sandbox.path("plain.db"));
        let plain =
            sandbox.sidecar(["replicate", "-once", "plain.db", &bucket.at(replica).url()]).run();
        plain.assert_code(1).assert_says("the replica's lease is held by");
    }

    std::fs::remove_file(sandbox.path("a/tenants/y.db")).unwrap();
    wait_until("the deletion's record", || {
        bucket.keys().iter().any(|key| key.contains("y.db/deleted-"))
    });
    let changed = ["main.db", "tenants/x.db", "tenants/z.db"];
    changed.iter().for_each(|db| commit(&sandbox, &format!("a/{db}")));
    assert!(!new.log().contains("started the exec process"));
    old.stop().assert_ok();
    new.wait_for_log("started the exec process");
    new.stop().assert_ok();
    for db in changed {
        assert_same_rows(sandbox.path(format!("a/{db}")), sandbox.path(format!("b/{db}")));
    }
    assert!(!sandbox.path("b/tenants/y.db").exists());

    sandbox.sidecar(["restore", "-o", "b/tenants/y.db", &bucket.at("tenants/y.db").url()]).ok();
    let (_new, control) = start(&sandbox, &bucket, "b", &["tenants"]);
    wait_until("it to be replicated again", || {
        control.try_ack(&sandbox.path("b/tenants/y.db"), 60).is_ok()
    });

    // A former holder that has not followed since cannot tell whether its last upload counted.
    let (deleted, former) = (sandbox.path("b/tenants/x.db"), sandbox.path("a/tenants/x.db"));
    wait_until("an acknowledgement", || control.try_ack(&deleted, 60).is_ok());
    std::fs::remove_file(deleted).unwrap();
    wait_until("its record", || bucket.keys().iter().any(|key| key.contains("x.db/deleted-")));
    let _old = start(&sandbox, &bucket, "a", &["tenants"]);
    wait_until("the removal", || !former.exists());
    assert_eq!(engine::restore::kept_copies(&former).len(), 1);
}

#[test]
fn replicas_under_two_leases_are_not_joined() {
    let sandbox = Sandbox::new();
    let bucket = sandbox.backend(Kind::Folder);
    for (name, db) in [("a", "x.db"), ("b", "y.db")] {
        start(&sandbox, &bucket, name, &[db]).0.wait_for_log("started the exec process");
    }
    let (mut both, _) = start(&sandbox, &bucket, "c", &["x.db", "y.db"]);
    both.wait().assert_code(1).assert_says("under two leases");
}

#[test]
fn an_idle_standby_removes_what_the_holder_has_deleted() {
    let sandbox = Sandbox::new();
    let bucket = sandbox.backend(Kind::Folder);
    let db = |name: &str| sandbox.path(format!("{name}/tenants/y.db"));
    ["a/tenants/x.db", "a/tenants/y.db"].iter().for_each(|db| commit(&sandbox, db));
    let instances = ["a", "b"].map(|name| {
        let (daemon, control) = start_with("lease-ttl: 2s", &sandbox, &bucket, name, &["tenants"]);
        wait_until("its database", || {
            control.try_ack(&db(name), 60).is_ok() || (name == "b" && db(name).exists())
        });
        (name, control, daemon)
    });
    // It is deleted on whichever has the lease.
    wait_until("both to lack it", || {
        let holders =
            instances.iter().filter(|(name, control, _)| control.try_ack(&db(name), 60).is_ok());
        holders.for_each(|(name, ..)| drop(std::fs::remove_file(db(name))));
        !db("a").exists() && !db("b").exists()
    });
}
