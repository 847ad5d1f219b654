//! Hand-overs that lose nothing, and what platforms see of them.

use super::{PATIENT, get, sql};
use crate::support::cluster::{Cluster, Failure, STANDING_BY, tokens};
use crate::support::*;

#[test]
fn sigterm_hands_over_every_commit_on_each_store() {
    for kind in Kind::ALL {
        let cluster = Cluster::new(kind, PATIENT);
        let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
        for _ in 0..2 {
            cluster.fail_over(&mut instances, Failure::Terminate);
        }
        assert_eq!((cluster.finish(&mut instances), cluster.overlaps()), (0, 0), "{kind:?}");
        assert!(instances.iter().all(|it| it.kept_copies().is_empty()), "{kind:?}");
    }
}

#[test]
fn the_holder_hands_over_when_asked_and_stays_as_a_standby() {
    let cluster = Cluster::new(Kind::S3, &format!("{PATIENT}\naddr: 127.0.0.1:0\ntake-over: true"));
    let old = cluster.holder("a", &[]);
    assert_eq!(get(&old, "/readyz").status, 200);
    let mut new = cluster.holder("b", &[]);
    wait_until("the old one to stand by", || old.daemon.log().matches(STANDING_BY).count() == 2);
    assert_eq!([&old, &new].map(|it| get(it, "/readyz").status), [503, 200]);
    wait_until("both to be healthy", || {
        [&old, &new].iter().all(|it| get(it, "/healthz").status == 200)
    });
    for (instance, role) in [(&old, "standby"), (&new, "holder")] {
        let metrics = get(instance, "/metrics").text();
        assert!(
            metrics.contains(&format!("litestream_lease_role{{role=\"{role}\"}} 1")),
            "{metrics}"
        );
        assert_eq!(metrics.contains("litestream_standby_txid{"), role == "standby", "{metrics}");
        assert_eq!(metrics.contains("litestream_txid{"), role == "holder", "{metrics}");
        let status =
            || cluster.sandbox.sidecar(["status", "--json", "--db"]).arg(&instance.db).run();
        let lease = wait_for("its role in `status`", || {
            let report = status().json();
            let lease = report["copies"][0]["lease"].clone();
            (lease["role"] == role && lease["fence"] == 2 && report["healthy"] == true)
                .then_some(lease)
        });
        assert!(lease["holder"].as_str().unwrap().contains(&format!("pid {}", new.daemon.pid())));
    }
    cluster.sandbox.sidecar(["status", "-config"]).arg(&old.config).ok().assert_says("standby");
    assert!(!old.daemon.log().contains("asked the holder"));
    let url = cluster.replica.url();
    let holder = format!("(pid {}) at fence 2", new.daemon.pid());
    cluster.sandbox.sidecar(["status", "--replica", &url]).ok().assert_says(&holder);
    let rollback =
        cluster.sandbox.sidecar(["rollback", "--to", "1 minute ago", "--replica", &url, "--db"]);
    rollback.arg(&old.db).run().assert_code(1).assert_says("roll back on the holder");

    // The new version is withdrawn, and the old one serves again.
    let since = cluster.journal().len();
    new.daemon.stop().assert_ok();
    cluster.acknowledged(since, |name| name == "a");
    assert_eq!((cluster.finish(&mut [old, new]), cluster.overlaps()), (0, 0));
}

#[test]
fn a_standby_follows_an_idle_holder_that_wakes_up() {
    let mut cluster = Cluster::new(Kind::Folder, "lease-ttl: 3s");
    cluster.pace = 0.0;
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    // Commits go to whichever has the lease by then.
    let holder = wait_for("an acknowledged commit", || {
        let holder = instances.iter().position(|it| it.control.answers())?;
        sql(&cluster, &instances[holder].db, "INSERT INTO told VALUES ('later')");
        instances[holder].control.try_ack(&instances[holder].db, 60).ok().map(|_| holder)
    });
    let copy = cluster.sandbox.path("copy.db");
    wait_until("the standby to have it", || {
        let backup = format!("VACUUM INTO '{}'", copy.display());
        drop(std::fs::remove_file(&copy));
        sql(&cluster, &instances[1 - holder].db, &backup);
        tokens(&copy).contains("later")
    });
    cluster.finish(&mut instances);
}

/// Linux counts the bytes that a process reads from files. On a folder, that includes its downloads.
#[cfg(target_os = "linux")]
#[test]
fn a_standby_takes_over_without_reading_or_downloading_the_database() {
    const BYTES: u64 = 12_000_000;
    // A compaction would read the replica.
    let mut cluster = Cluster::new(
        Kind::Folder,
        &format!(
            "{PATIENT}\nlevels: [{{interval: 876000h}}]\nsnapshot: {{interval: 876000h, retention: 876000h}}"
        ),
    );
    cluster.pace = 0.0;
    App::open(cluster.db("a")).grow_to(BYTES);
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    let io = format!("/proc/{}/io", instances[1].daemon.pid());
    let read = || {
        let counts = std::fs::read_to_string(&io).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let before = read();
    instances[0].daemon.stop().assert_ok();
    cluster.acknowledged(0, |name| name == "b");
    assert!(read() - before < BYTES / 4, "{} bytes", read() - before);
    assert_eq!(cluster.finish(&mut instances), 0);
}

#[test]
fn two_instances_may_share_one_file() {
    let cluster = Cluster::new(Kind::Folder, &format!("{PATIENT}\ntake-over: true"));
    let old = cluster.holder("a", &[]);
    std::os::unix::fs::symlink("a", cluster.sandbox.path("b")).unwrap();
    let mut instances = [old, cluster.holder("b", &[])];
    assert_eq!((cluster.finish(&mut instances), cluster.overlaps()), (0, 0));
    assert!(instances[0].kept_copies().is_empty());
}

#[test]
fn an_application_that_fails_releases_the_lease_and_gives_its_status() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let old = cluster.holder("a", &[]);
    let mut broken = cluster.start("b", &["-take-over", "-exec", "sh -c 'exit 7'"]);
    broken.daemon.wait().assert_code(7);
    cluster.acknowledged(cluster.journal().len(), |name| name == "a");
    assert_eq!((cluster.finish(&mut [old]), cluster.overlaps()), (0, 0));
}

#[test]
fn an_encrypted_replica_changes_hands_and_a_standby_with_another_key_is_refused() {
    let cluster = Cluster::new(Kind::Folder, PATIENT);
    let use_key =
        |key: keys::Key| cluster.sandbox.set_env("SWAMP_SIDECAR_AGE_IDENTITY", key.secret);
    use_key(keys::ONE);
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    cluster.fail_over(&mut instances, Failure::Terminate);
    use_key(keys::TWO);
    cluster.start("c", &["-take-over"]).daemon.wait().assert_code(1).assert_says("encrypted");

    use_key(keys::ONE);
    instances.iter_mut().for_each(|it| _ = it.daemon.stop().assert_ok());
    assert!(cluster.check_restore(Tool::Ours).is_empty());
    for key in cluster.replica.keys().iter().filter(|key| key.contains(".ltx")) {
        assert!(cluster.replica.get(key).unwrap().starts_with(b"age-encryption.org/"), "{key}");
    }
}

#[test]
fn a_holder_whose_uploads_fail_does_not_hand_over_until_they_work() {
    let cluster = Cluster::new(Kind::S3, "lease-ttl: 10m\nshutdown-sync-timeout: 0s");
    // Its last commit is made as it ends, which is when the link fails for the second time.
    let script = "sql() { sqlite3 -cmd '.timeout 60000' a/app.db \"$1\"; }
        last() { sql 'insert into told values (hex(randomblob(8)))'; }
        trap 'touch ending; until [ -e cut ]; do sleep 0.05; done; last; exit' TERM
        sql 'create table if not exists told(token)'; echo >>runs
        while :; do sleep 0.05; done";
    cluster.sandbox.write_file("app.sh", script);
    let old = cluster.start("a", &["-exec", "sh app.sh"]);
    let (link, runs) = (old.proxy.as_ref().unwrap(), cluster.sandbox.path("runs"));
    let deny = || link.rule(When::upload().path(".ltx"), Fault::Status(403));
    wait_until("an acknowledgement", || runs.exists() && old.control.try_ack(&old.db, 60).is_ok());

    let denied = deny();
    sql(&cluster, &old.db, "INSERT INTO told VALUES ('first')");
    let new = cluster.start("b", &["-take-over"]);
    wait_until("it to hear of the request", || {
        old.control.try_ack(&old.db, 60).unwrap_err();
        old.daemon.log().contains("must wait for an upload")
    });
    assert!(!cluster.sandbox.path("ending").exists());
    drop(denied);

    wait_until("its application to be stopped", || cluster.sandbox.path("ending").exists());
    let denied = deny();
    cluster.sandbox.write_file("cut", "");
    wait_until("its application to run again", || std::fs::read(&runs).unwrap().len() == 2);
    assert_eq!(
        (cluster.journal().len(), cluster.replica.get("_lease/released-000000000001")),
        (0, None)
    );
    drop(denied);

    cluster.acknowledged(0, |name| name == "b");
    let mut instances = [old, new];
    assert_eq!(cluster.finish(&mut instances), 0);
    let rows = tokens(&cluster.sandbox.restore(Tool::Ours, &cluster.replica, &[]));
    assert_eq!(rows.iter().filter(|it| !it.starts_with("b ")).count(), 3, "{rows:?}");
}

#[test]
fn an_instance_that_cannot_take_over_asks_once_or_not_at_all() {
    let cluster = Cluster::new(Kind::S3, PATIENT);
    let old = cluster.holder("a", &[]);
    let mut mistyped = cluster.start("b", &["-take-over", "-exec", "no-such-program"]);
    mistyped.daemon.wait().assert_code(1).assert_says("no such program");

    let _denied =
        mistyped.proxy.as_ref().unwrap().rule(When::upload().path(".ltx"), Fault::Status(403));
    let asker =
        cluster.sandbox.sidecar(["replicate", "-take-over", "-config"]).arg(&mistyped.config);
    asker.run().assert_code(1).assert_says("cannot take over");
    cluster.acknowledged(cluster.journal().len(), |name| name == "a");
    assert_eq!(old.daemon.log().matches("; handing over").count(), 1);
    assert_eq!((cluster.finish(&mut [old]), cluster.overlaps()), (0, 0));
}
