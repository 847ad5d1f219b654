//! `status` for a copy, a datastore and all sidecars.

mod replicate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::supervisor::fixture::Checkout;
use crate::support::*;

/// The report, whose verdict must agree with the exit status.
#[track_caller]
fn report(status: Cmd) -> Value {
    let output = status.arg("--json").run();
    let report = output.json();
    output.assert_code(if report["healthy"] == true { 0 } else { 1 });
    report
}

#[track_caller]
fn problems(status: Cmd) -> Vec<String> {
    let report = report(status);
    let problems = report["problems"].as_array().unwrap();
    assert_eq!(report["healthy"], problems.is_empty());
    problems.iter().map(|problem| problem["code"].as_str().unwrap().into()).collect()
}

/// Every file, with its size and mtime. Even a reader writes to SQLite's shared memory.
fn files(sb: &Sandbox) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let entries = [sb.dir().into(), sb.private_root()].into_iter().flat_map(WalkDir::new).flatten();
    entries
        .filter(|it| it.file_type().is_file() && !it.path().to_string_lossy().ends_with("-shm"))
        .filter_map(|it| Some((it.metadata().ok()?, it.into_path())))
        .map(|(file, path)| (path, (file.len(), file.modified().unwrap())))
        .collect()
}

#[test]
fn a_healthy_copy_shows_every_fact_and_nothing_changes() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let last_use = || a.shared("use.lock").metadata().unwrap().modified().unwrap();
    let half_way = SystemTime::now() - Duration::from_secs(20);
    a.lock_file("use.lock").set_modified(half_way).unwrap();
    let before = last_use();

    let status = report(a.run("status"));
    let (copy, head) = (&status["copies"][0], a.json("copy.json").unwrap());
    assert_eq!(status["healthy"], true, "{status}");
    for field in ["localTxid", "replicatedTxid", "publishedTxid"] {
        assert_eq!(copy[field], head["txid"]);
    }
    assert_eq!((&copy["root"], &copy["lineage"]), (&head["replicaRoot"], &json!(1)));
    assert_eq!(copy["walBytes"], sqlite::companion(&a.db, "-wal").metadata().unwrap().len());
    assert_eq!((&copy["lagSeconds"], &copy["lastError"]), (&json!(0.0), &Value::Null));
    let sidecar = &copy["sidecar"];
    assert_eq!((&sidecar["pid"], &sidecar["ours"]), (&json!(a.pid()), &json!(true)));
    assert_eq!(sidecar["log"], json!(a.private("sidecar.log")));
    assert!((1..=40).contains(&sidecar["idleSecondsLeft"].as_u64().unwrap()));
    assert!(sidecar["uptimeSeconds"].is_u64());
    assert_eq!(status["datastore"]["lease"]["state"], "released");

    let screen = a.run("status").ok();
    for words in ["Healthy", &format!("pid {}", a.pid()), "ours: its user", "@   1 current"] {
        screen.assert_says(words);
    }
    assert!(screen.stdout.lines().count() <= 24, "{screen}");
    assert_eq!(last_use(), before);

    a.local("shutdown").ok();
    let before = files(&sb);
    a.run("status").ok().assert_says("not running");
    assert_eq!(problems(sb.sidecar(["status", "--db", "typo/app.db"])), ["copy_missing"]);
    assert_eq!(problems(sb.sidecar(["status", "--replica", "typo"])), ["datastore_missing"]);
    assert_eq!(files(&sb), before);
    assert!(!sb.dir().join("typo").exists());
}

#[test]
fn a_stall_is_never_healthy_and_shows_its_cause_and_lag() {
    let sb = Sandbox::new();
    let (proxy, store) = sb.backend(Kind::S3).proxied();
    let a = Checkout::new(&sb, &store);
    let _session = a.session();
    let denied = proxy.rule(When::any(), Fault::Status(403));
    a.commit();
    let stalled = wait_for("the stall", || {
        Some(report(a.local("status"))).filter(|status| status["healthy"] == false)
    });
    assert_eq!(stalled["problems"][0]["code"], "replication_stalled");
    let copy = &stalled["copies"][0];
    assert!(copy["lagSeconds"].as_f64() > Some(0.) && copy["localChanges"] == true, "{copy}");
    assert!(copy["lastError"]["message"].as_str().unwrap().contains("403"), "{copy}");
    assert_eq!(problems(a.run("status")), ["replication_stalled", "bucket_access_denied"]);

    drop(denied);
    wait_until("the recovery", || problems(a.run("status")).is_empty());
}

#[test]
fn commits_that_no_write_has_confirmed_are_a_problem_and_then_a_kept_copy() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    a.commit();
    wait_until("the upload", || problems(a.local("status")) == ["commits_unpublished"]);
    a.local("shutdown").ok();
    assert_eq!(problems(a.local("status")), ["commits_unpublished"]);
    a.run("write --local-changes=publish").args(["--", "true"]).ok();
    a.kill_sidecar();
    assert_eq!(problems(a.local("status")), [""; 0]);
    a.commit();
    a.local("status").run().assert_code(1).assert_says("and later commits");

    Checkout::at(&sb, &a.store, "b/app.db").insert().ok();
    a.run("status").run().assert_says("behind the datastore");
    a.run("read").ok();
    let status = report(a.local("status"));
    assert_eq!(status["healthy"], true, "{status}");
    let kept = status["copies"][0]["keptCopies"][0].as_str().unwrap();
    assert_eq!(sqlite::query(kept, "select * from t").len(), 2);
}

#[test]
fn all_lists_every_sidecar_and_does_not_hang_on_a_frozen_one() {
    let sb = Sandbox::new();
    sb.sidecar(["status", "--all"]).ok().assert_says("No sidecar is running");
    let store = sb.backend(Kind::Folder);
    let [a, b, c] = ["a", "b", "c"].map(|name| {
        let checkout = Checkout::at(&sb, &store.at(name), &format!("{name}/app.db"));
        checkout.sql("create table t(x)").ok();
        checkout
    });
    c.local("shutdown").ok();
    signal(b.pid(), Signal::SIGSTOP);

    let status = report(sb.sidecar(["status"]).deadline(Duration::from_secs(20)));
    let sidecars = status["copies"].as_array().unwrap().iter().map(|copy| &copy["sidecar"]);
    let found: Vec<_> = sidecars.map(|it| json!([it["pid"], it["answers"]])).collect();
    assert_eq!(found, [json!([a.pid(), true]), json!([b.pid(), false])]);
    let problem = &status["problems"][0];
    assert_eq!((&problem["code"], &problem["subject"]), (&json!("sidecar_frozen"), &json!(b.db)));
    assert!(is_running(b.pid()));
}

#[test]
fn a_sidecar_that_is_exiting_is_not_called_frozen() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    // As in the last moments of an exit: the lock is held, and the socket is gone.
    signal(a.pid(), Signal::SIGSTOP);
    std::fs::remove_file(a.private("ls.sock")).unwrap();
    let mut status = a.local("status").spawn();
    std::thread::sleep(Duration::from_millis(300));
    signal(a.pid(), Signal::SIGCONT);
    status.wait().assert_ok().assert_says("not running");
}

#[test]
fn a_datastore_shows_its_lease_holder_and_a_fork_with_the_way_out_of_each_side() {
    let sb = Sandbox::new();
    let store = sb.backend(Kind::S3);
    let a = Checkout::new(&sb, &store);
    let status = || sb.sidecar(["status", "--replica", &store.url()]);
    let (mut session, _) = a.session();
    status().ok().assert_says(&format!("(pid {}) at fence 2", session.pid()));
    session.kill();
    assert_eq!(report(status())["datastore"]["lease"]["state"], "abandoned");
    a.local("shutdown").ok();

    // An older swamp, with another spelling of the endpoint, starts again from nothing.
    for key in store.keys().iter().filter(|key| key.contains("/000000000001/")) {
        let mut content = store.get(key).unwrap();
        if let Ok(Value::Object(mut record)) = serde_json::from_slice(&content) {
            record["fence"] = 5.into();
            record.entry("writerFence").and_modify(|fence| *fence = 5.into());
            if record.remove("chained").is_some() {
                record["replicaRoot"] = format!("s3::{}:{}", store.bucket, store.prefix).into();
                record["holder"] = "eve\u{1b}[2J@old".into();
            }
            content = Value::from(record).to_string().into();
        }
        let key = key.replace("/000000000001/", "/000000000005/");
        store.put(&key.replace("head-000000000001", "head-000000000005"), content);
    }
    assert_eq!(problems(status()), ["lineage_forked"]);
    let screen = status().run();
    for words in ["@   5 current", "x 1 FORK", "lineage export 1", "lineage choose 1", "choose 5"] {
        screen.assert_says(words);
    }
    assert!(screen.stdout.contains("eve") && !screen.stdout.contains('\u{1b}'));
}
