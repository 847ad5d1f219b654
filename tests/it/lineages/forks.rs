//! Forks that an older swamp has already made, and the way out.

use serde_json::json;

use super::*;

/// What an older swamp leaves when it finds no lineage under its own spelling: Litestream's files,
/// and a start that is not chained.
fn plant_legacy(sb: &Sandbox, datastore: &Backend, fence: u64, endpoint: &str, content: &str) {
    let file = sb.fresh_path(".db");
    sql(sb, &file, &format!("PRAGMA journal_mode = WAL; {content}"));
    let mut litestream = sb.replicate(Tool::Litestream, &file, &replica(datastore, fence), "");
    let txid = wait_for("Litestream's first upload", || litestream.try_ack(30).ok());
    litestream.kill();

    let root = format!("s3:{endpoint}:{}:{}", datastore.bucket, datastore.prefix);
    let time = "2026-10-28T12:00:00.000Z";
    let fields = json!({
        "format": 1, "fence": fence, "holder": "ann@box", "replicaRoot": root, "txid": txid,
        "writerFence": fence, "mark": {"cursor": 0},
        "startedAt": time, "publishedAt": time, "confirmedAt": time,
    });
    for name in ["started", &format!("head-{fence:012}"), "confirmed"] {
        datastore.put(&record(fence, name), fields.to_string());
    }
    datastore.put("_control/datastore-format", r#"{"format":3}"#);
}

fn forked(sb: &Sandbox) -> Backend {
    let datastore = sb.backend(Kind::S3);
    plant_legacy(sb, &datastore, 2, "http://proxy", &add_sql("left"));
    plant_legacy(sb, &datastore, 5, "http://direct", &add_sql("right"));
    datastore
}

#[test]
fn a_head_by_litestream_is_read_though_only_the_application_could_check_it() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    // The sqlite3 shell has this collation, and the library does not.
    let index = "CREATE TABLE files (name); CREATE INDEX by_name ON files (name COLLATE uint)";
    plant_legacy(&sb, &datastore, 2, "http://direct", &format!("{index}; {}", add_sql("old")));
    assert_eq!(words(&sb, "a", &datastore), "old");
}

#[test]
fn a_fork_is_refused_until_a_side_is_chosen() {
    let sb = Sandbox::new();
    let datastore = forked(&sb);
    let sides = ["lineage 2", "http://proxy", "lineage 5", "http://direct"];
    assert_refused(&sb, &datastore, "lineage_forked", &sides);

    let before = datastore.listing();
    for (fence, word) in [(2, "left"), (5, "right")] {
        operate(&sb, &format!("lineage export {fence}"), &datastore).ok();
        assert_eq!(sql(&sb, format!("lineage-{fence}.db"), LIST_SQL), word);
    }
    for (mistake, says) in [
        ("lineage export 2 -o lineage-5.db", "exists"),
        ("lineage choose 3", "it has 2, 5"),
        ("lineage drop 2", "not a kept one"),
    ] {
        operate(&sb, mistake, &datastore).run().assert_code(1).assert_says(says);
    }
    assert_eq!(datastore.listing(), before);

    operate(&sb, "lineage choose 5", &datastore).ok().assert_says("Lineage 2 is kept");
    assert_eq!(records(&datastore, 2), ["kept.json"], "any other record stops swamp's sweep");
    add(&sb, "a", &datastore, "on").ok();
    assert_eq!(words(&sb, "b", &datastore), "right on");
    wait_for_lineages(&datastore, &[2, 7]);

    // A change of mind loses neither side.
    operate(&sb, "lineage choose 2", &datastore).ok().assert_says("Lineage 7 is kept");
    add(&sb, "a", &datastore, "over").ok();
    shut_down(&sb, "a");
    assert_eq!(words(&sb, "b", &datastore), "left over");
    operate(&sb, "lineage export 7", &datastore).ok();
    assert_eq!(sql(&sb, "lineage-7.db", LIST_SQL), "right on");

    operate(&sb, "lineage drop 9", &datastore).run().assert_code(1);
    operate(&sb, "lineage drop 2", &datastore).ok();
    operate(&sb, "lineage drop 7", &datastore).ok();
    assert_eq!((words(&sb, "c", &datastore), lineages(&datastore)), ("left over".into(), vec![9]));
}

#[test]
fn a_lineage_whose_replica_was_collected_is_no_fork() {
    let sb = Sandbox::new();
    let datastore = forked(&sb);
    replica(&datastore, 2).clear();
    add(&sb, "a", &datastore, "on").ok();
    assert_eq!(words(&sb, "b", &datastore), "right on");
}
