//! What each command does or says on such a replica.

use super::*;

#[test]
fn restore_says_what_it_takes() {
    let sandbox = Sandbox::new();
    let old = Old::written(&sandbox);
    let (keys, replica) = (old.replica.keys(), &old.replica);
    let name = generation_of(&keys[0]);
    let result = restore(&sandbox, replica, &["-json"]).0.json();
    assert_eq!([&result["txid"], &result["generation"], &result["index"]], ["", name, "00000002"]);

    let (plan, output) = restore(&sandbox, replica, &["-dry-run", "-json"]);
    let files = plan.json()["files"].as_array().unwrap().clone();
    assert!(files.iter().map(|file| &file["name"]).eq(&keys) && !output.exists());
    restore(&sandbox, replica, &["-dry-run"]).0.assert_says("index range: 00000000 - 00000002");
    let caveat = "does not record where an index ends";
    restore(&sandbox, replica, &[]).0.assert_ok().assert_says(caveat);
    assert!(
        !restore(&sandbox, replica, &["-index", "0"]).0.assert_ok().to_string().contains(caveat)
    );
    sandbox.sidecar(["generations"]).run().assert_says("history --replica");
    assert_fails(&sandbox, replica, &["-f"], "Litestream 0.3");
}

#[test]
fn restore_all_brings_back_a_listed_database_and_one_of_a_directory() {
    let sandbox = Sandbox::new();
    let Old { app, replica, .. } = Old::written(&sandbox);
    let root = sandbox.backend(Kind::Folder);
    replica
        .keys()
        .iter()
        .for_each(|key| root.put(&format!("b.db/{key}"), replica.get(key).unwrap()));
    let (listed, dir) = (replica.url(), root.url());
    let config = format!(
        "dbs: [{{path: a.db, replicas: [{{url: {listed:?}}}]}}, {{dir: d, pattern: '*.db', replica: {{url: {dir:?}}}}}]"
    );
    sandbox.write_file("all.yml", config);
    let restore = || sandbox.sidecar(["restore", "-all", "-config", "all.yml"]);
    restore().arg("-dry-run").ok().assert_says("2 to restore");
    restore().ok().assert_says("2 restored").assert_says("of Litestream 0.3");
    ["a.db", "d/b.db"].iter().for_each(|db| assert_same_rows(&app.path, sandbox.path(db)));
}

#[test]
fn its_history_can_be_listed_queried_and_restored_but_not_tagged() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let before = replica.listing();
    let command = |words: &[&str]| sandbox.sidecar(words).args(["--replica", &replica.url()]);
    let points = command(&["history", "--json"]).ok().json()["points"].as_array().unwrap().clone();
    let ids: Vec<_> = points.iter().rev().map(|point| point["id"].as_str().unwrap()).collect();
    assert_eq!(ids.len(), segments(&replica).len());
    for (rows, last) in &states {
        let id = ids[segments(&replica).iter().position(|key| key == last).unwrap()];
        let count = command(&["query", "--at", id, "SELECT count(*) FROM records"]).ok();
        assert_eq!(count.stdout.trim(), rows["records"].len().to_string());
        assert_gives(&sandbox, &replica, &["-at", id], rows);
    }
    command(&["diff", ids[0], "latest"]).run().assert_says("records");
    command(&["tag", "old"]).run().assert_code(1).assert_says("Litestream 0.3");
    sandbox.sidecar(["ltx", &replica.url()]).ok().assert_says("files of Litestream 0.3");
    assert_eq!(replica.listing(), before);
}

#[test]
fn verify_compares_it_with_the_database_and_status_names_it() {
    let sandbox = Sandbox::new();
    let mut old = Old::written(&sandbox);
    let report = &old.command(&sandbox, "verify --json").ok().json()[0]["restored"];
    assert_eq!([&report["compared"], &report["digestChecked"]], [true, false]);
    assert_eq!(report["files"], old.replica.keys().len());
    old.app.step();
    old.command(&sandbox, "verify --wait 1ms").run().assert_code(1).assert_says("differs");
    old.command(&sandbox, "status")
        .ok()
        .assert_says("not initialized")
        .assert_says("Litestream 0.3");
}
