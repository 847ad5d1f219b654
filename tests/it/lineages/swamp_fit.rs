//! Turns on a copy that swamp uses too, and on datastores that are swamp's.

use rusqlite::Connection;
use serde_json::json;

use super::*;
use crate::commit_log::fixture::{MODEL, create, plant, save_ops};

const COPY: &str = "repo/.swamp/_datastore_v3_copies/0123456789abcdef";
const VIEW: &str = "repo/.swamp/_read_model_v3/checkout_view.json";

fn put(sb: &Sandbox, checkout: &str, datastore: &Backend) -> Cmd {
    sb.on_copy("data put n", db(checkout), datastore).args(["--model", MODEL]).stdin("content")
}

fn read_json(sb: &Sandbox, datastore: &Backend) -> Value {
    sb.on_copy("read --json", db(COPY), datastore).ok().json()
}

fn commit_by_hand(sb: &Sandbox, name: &str) {
    let log = Connection::open(sb.path(db(COPY))).unwrap();
    log.busy_timeout(PATIENCE).unwrap();
    plant(&log, save_ops(name, 1, "by hand"));
}

#[test]
fn a_restore_that_drops_commits_tells_every_later_caller_and_swamp() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    put(&sb, "b", &datastore).ok();
    let first = read_json(&sb, &datastore);
    let view = sb.write_file(VIEW, r#"{"cursor":1}"#);
    let view = || serde_json::from_slice::<Value>(&fs::read(&view).unwrap()).unwrap();

    put(&sb, "b", &datastore).ok();
    let second = read_json(&sb, &datastore);
    assert_eq!([&second["restored"], &second["dropped"]], [true, false]);
    assert!(second["epoch"].is_string() && second["epoch"] == first["epoch"], "{second}");
    assert_eq!(view(), json!({"cursor": 1}));

    commit_by_hand(&sb, "dropped");
    put(&sb, "b", &datastore).ok();
    let third = read_json(&sb, &datastore);
    assert!(third["dropped"] == true && third["epoch"] != first["epoch"], "{third}");
    assert_eq!(view()["rebuilding"], true);

    // A caller that did not run that restore still finds the epoch changed.
    let later = read_json(&sb, &datastore);
    assert_eq!((&later["restored"], &later["epoch"]), (&json!(false), &third["epoch"]));
    let ready = sb.on_copy("write --stdio", db(COPY), &datastore).stdin("").ok().stdout;
    assert!(ready.lines().next().unwrap().contains(third["epoch"].as_str().unwrap()), "{ready}");
}

#[test]
fn a_commit_log_is_judged_by_its_commits() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    put(&sb, COPY, &datastore).ok();
    let harmless = |index: &str| {
        let change = format!(
            "CREATE INDEX {index} ON partition_heads(seq); UPDATE writer_fence SET fence = fence + 1"
        );
        sql(&sb, db(COPY), &change)
    };
    harmless("first");
    assert_eq!(put(&sb, COPY, &datastore).ok().stderr, "");
    harmless("second");
    shut_down(&sb, COPY);
    assert_eq!(put(&sb, "b", &datastore).ok().stderr, "");
    assert_eq!(put(&sb, COPY, &datastore).ok().stderr, "");
    assert!(kept_copies(&sb, COPY).is_empty() && lineages(&datastore).len() == 1);

    commit_by_hand(&sb, "stray");
    let refused = put(&sb, COPY, &datastore).run();
    refused.assert_code(1).assert_says("Code: local_changes").assert_says("its log ends at cursor");
    put(&sb, COPY, &datastore).args(["--local-changes=discard"]).ok().assert_says("kept in");
    let names =
        || sb.on_copy("data list", db("b"), &datastore).args(["--model", MODEL]).ok().stdout;
    assert!(!names().contains("stray"));

    sql(&sb, db(COPY), "DELETE FROM commits WHERE cursor = 1");
    put(&sb, COPY, &datastore).run().assert_code(1).assert_says("rows were deleted from its log");
    put(&sb, COPY, &datastore).args(["--local-changes=discard"]).ok();

    // Rows that a turn deletes are published, and so are no local change afterwards.
    let in_a_turn = "DELETE FROM commits WHERE cursor = 2";
    let other = sb.backend(Kind::Folder);
    for _ in 0..3 {
        put(&sb, "c", &other).ok();
    }
    sb.sidecar(["tag", "whole", "--replica", &other.url()]).ok();
    sb.write_sql(db("c"), &other, in_a_turn).ok();
    let rollback = sb.on_copy("rollback", db("c"), &other).args(["--to", "whole"]).run();
    rollback.assert_code(1).assert_says("rows were deleted from the log by hand");
    shut_down(&sb, "c");
    sb.write_sql(db("c"), &other, "SELECT 1").ok();

    // A row that a turn puts back counts again.
    let catch_up = || sb.on_copy("read", db("d"), &other).args(["--", "true"]).ok();
    catch_up();
    sb.sidecar(["restore", "-o", "whole.db", "--at", "whole", &other.url()]).ok();
    let put_back = "ATTACH 'whole.db' AS whole; INSERT INTO commits SELECT * FROM whole.commits WHERE cursor = 2";
    sb.write_sql(db("c"), &other, put_back).ok();
    catch_up();
    sql(&sb, db("d"), "DELETE FROM commits WHERE cursor = 1");
    put(&sb, "d", &other).run().assert_code(1).assert_says("rows were deleted from its log");

    // A turn of swamp's own continues the lineage at the next fence, commits, and fails to confirm.
    let path = sb.path(format!("{COPY}/.app.db-replication/lineage.json"));
    let mut writing: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    writing["lastFence"] = (writing["lastFence"].as_u64().unwrap() + 1).into();
    fs::write(path, writing.to_string()).unwrap();
    commit_by_hand(&sb, "unconfirmed");
    put(&sb, COPY, &datastore).ok();
    assert!(names().contains("unconfirmed"));
}

#[test]
fn a_filesystem_datastore_is_refused_as_the_replica_and_as_the_copy() {
    let sb = Sandbox::new();
    let (folder, empty) = (sb.backend(Kind::Folder), sb.backend(Kind::Folder));
    folder.put("datastore-format.json", "");
    assert_refused(&sb, &folder, "not_a_datastore", &["is a swamp filesystem datastore"]);

    let log = folder.folder().join("commits.db");
    sql(&sb, &log, &add_sql("swamp"));
    let before = folder.listing();
    for verb in ["write", "read"] {
        let refused = sb.on_copy(verb, &log, &empty).args(["--", "true"]).run();
        refused.assert_code(1).assert_says("is a swamp filesystem datastore");
    }
    assert_eq!((folder.listing(), empty.keys()), (before, vec![]));
}

#[test]
fn a_claim_is_matched_by_its_normalised_address() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    drop(create(&sb.path(db("a")), 14));
    let claim = "INSERT INTO datastore_owner VALUES (1, 'wss://Serve.example:443/ds/', '2026-11-02T09:30:00.000Z', 1)";
    sb.write_sql(db("a"), &datastore, claim).ok();
    let write = |owner| write_nothing(&sb, "a", &datastore, &["--owner", owner]).run();
    write("https://serve.example/ds?token=1#x").assert_ok();
    for other in ["ws://serve.example/ds", "wss://serve.example:444/ds", "wss://serve.example/DS"] {
        write(other).assert_code(1).assert_says("datastore_claimed");
    }
    write("wss://ann:hunter2@serve.example/ds").assert_code(2).assert_says("credentials");
    write("ftp://serve.example/ds").assert_code(2).assert_says("scheme");
}

#[test]
fn a_fenced_write_says_try_again_only_if_it_committed_nothing() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    sb.set_env("SWAMP_SIDECAR_PUBLISH_INTERVAL", "0s");
    for (work, status, says) in
        [(LIST_SQL.into(), 75, "nothing was written"), (add_sql("two"), 1, "not published")]
    {
        let script = r#"sqlite3 -cmd '.timeout 60000' a/app.db "$1" && "$0" lease release"#;
        let write = sb.on_copy("write", db("a"), &datastore).args(["--", "sh", "-c", script]);
        let fenced = write.arg(Tool::Ours.path()).arg(work).run();
        fenced.assert_code(status).assert_says("datastore_v3_writer_fenced").assert_says(says);
    }
}

#[test]
fn a_lineage_that_was_kept_with_its_records_loses_them_at_the_next_write_and_can_still_be_chosen() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    datastore.put(&record(1, "kept"), "{}");
    add(&sb, "b", &datastore, "two").ok();
    assert_eq!(
        (records(&datastore, 1), exported(&sb, &datastore, "1")),
        (vec!["kept.json".into()], "one".into())
    );
    let status = operate(&sb, "status --json", &datastore).ok().json();
    let kept = &status["datastore"]["lineages"][1];
    assert!(kept["role"] == "kept" && kept["headTxid"].is_string(), "{status}");

    operate(&sb, "lineage choose 1", &datastore).ok();
    assert_eq!(
        (words(&sb, "c", &datastore), records(&datastore, 2)),
        ("one".into(), vec!["kept.json".into()])
    );
}
