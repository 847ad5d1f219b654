//! The config, and what the commands, the socket and the metrics say of each replica.

use super::*;

#[test]
fn several_urls_on_the_command_line_are_each_a_replica_that_litestream_restores() {
    let story = Story::new();
    story.commit(DB);
    story.sandbox.sidecar(["replicate", "-once", DB, &story.near.url(), &story.far.url()]).ok();
    for replica in [&story.near, &story.far] {
        assert_same_rows(
            story.sandbox.path(DB),
            story.sandbox.restore(Tool::Litestream, replica, &[]),
        );
    }
}

#[test]
fn a_list_of_replicas_that_cannot_work_is_refused() {
    let story = Story::new();
    let (near, far) = (&story.near, &story.far);
    std::fs::create_dir_all(near.folder()).unwrap();
    let link = near.at("../link");
    std::os::unix::fs::symlink(near.folder(), near.folder().with_file_name("link")).unwrap();
    for (replicas, words) in [
        ([("a", near, ""), ("a", far, "")], r#"two replicas are named "a""#),
        ([("a", near, ""), ("b", near, "")], "are the same place"),
        ([("a", near, ""), ("b", &link, "")], "are the same place"),
        ([("a", near, "wait: no"), ("b", far, "wait: no")], "no commit could be acknowledged"),
    ] {
        story.configure_as(&replicas);
        story.command(DB, "databases").run().assert_code(1).assert_says(words);
    }
}

#[test]
fn each_replica_has_its_own_retention() {
    let story = Story::new();
    for keys in
        ["snapshot: {interval: 1ms, retention: 1ms}", "snapshot-interval: 1ms, retention: 1ms"]
    {
        story.configure(keys);
        for _ in 0..2 {
            story.commit(DB);
            story.command(DB, "replicate -once -force-snapshot -enforce-retention").ok();
        }
        assert!(story.near.ltx_keys(9).len() >= 2);
        wait_until("the old snapshots to expire", || {
            story.command(DB, "replicate -once -enforce-retention").ok();
            story.far.ltx_keys(9).len() == 1
        });
        story.assert_both_have(DB);
    }
}

#[test]
fn every_report_shows_each_replica() {
    let (story, proxy) = Story::with_a_bucket();
    story.configure("wait: false");
    story.commit(DB);
    let running = story.start(DB);
    running.ack();
    running.ack_of("far");
    let column = |output: &Output, key: &str| -> Vec<String> {
        let items = output.json().as_array().unwrap().clone();
        items.iter().map(|it| format!("{} {}", it["replica"], it[key]).replace('"', "")).collect()
    };
    let run = |words: &str| story.command(DB, words).run();
    assert_eq!(column(run("verify -json").assert_ok(), "verdict"), ["near ok", "far ok"]);
    assert_eq!(column(&run("verify -json -replica far"), "verdict"), ["far ok"]);
    assert_eq!(column(&run(&format!("ltx -json -level 9 {DB}")), "level"), ["near 9", "far 9"]);
    assert_eq!(column(run("status -json").assert_ok(), "status"), ["near ok", "far ok"]);

    let _fault = proxy.rule(When::any(), Fault::Status(403));
    story.commit(DB);
    let reply = running.control.post("/sync", &json!({ "path": running.db, "wait": true })).json();
    assert_eq!(reply["replicas"], json!({ "near": reply["txid"] }));
    running.daemon.wait_for_log("replication is stalled");
    let statuses = column(run("status -json").assert_code(1), "status");
    assert_eq!(statuses, ["near ok", "far error"]);
    let verdicts = column(run("verify -json").assert_code(1), "verdict");
    assert_eq!(verdicts, ["near ok", "far not checked"]);
    assert_eq!(
        column(run(&format!("ltx -json -level 9 {DB}")).assert_code(1), "level"),
        ["near 9"]
    );
    let shown = story.sandbox.sidecar(["status", "--db", DB]).run();
    shown
        .assert_code(1)
        .assert_says("Replica near at")
        .assert_says("replica far: replication is stalled");
    let listed = &running.control.get("/list").json()["databases"][0];
    assert!(listed["stall"].as_str().unwrap().starts_with("replica far: "), "{listed}");
    assert_eq!(listed["replicas"][0]["status"], "replicating");

    running.daemon.wait_for_log("serving metrics on");
    let log = running.daemon.log();
    let address = log.split("url=http://").nth(1).unwrap().split('/').next().unwrap();
    let get = |target| http::request(address.parse().unwrap(), "GET", target, &[], b"").unwrap();
    let (metrics, db) = (get("/metrics").text(), running.db.display());
    for line in [
        format!(r#"replication_stalled{{db="{db}",replica="near"}} 0"#),
        format!(r#"replication_stalled{{db="{db}",replica="far"}} 1"#),
        format!(r#"db_size{{db="{db}"}}"#),
    ] {
        assert!(metrics.contains(&line), "{line} is not in {metrics}");
    }
    assert_eq!(get("/healthz").status, 200);
}
