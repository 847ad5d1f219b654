//! What an audit finds, and what it lets pass.

use serde_json::json;

use super::fixture::*;

#[tokio::test]
async fn it_finds_a_planted_reuse_on_either_side_of_the_snapshot() {
    let log = Fixture::at(14);
    for ops in [
        save_ops("n", 1, "first"),
        delete_ops("n", 1),
        save_ops("n", 1, "second"),
        delete_ops("n", 1),
        save_ops("n", 1, "second"),
    ] {
        plant(&log.db, ops);
    }
    assert_eq!(log.put("n", "replay accepts the reuse").await, 2);
    log.fill(1000).await;
    let mark = log.mark();
    log.put("n", "dropped").await;
    log.truncate(&mark).unwrap();
    plant(&log.db, save_ops("n", 3, "again"));

    let reuse = |seq, version, content| {
        format!(
            "reuse: commit {seq} of {PARTITION} uses version {version} of \"n\" again, {content}"
        )
    };
    assert_eq!(
        log.findings().await,
        [
            reuse(3, 1, "with different content"),
            reuse(5, 1, "with the same content"),
            reuse(1007, 3, "and its first content is gone"),
        ]
    );
    log.assert_swamp_objects();
}

#[tokio::test]
async fn it_lets_pass_what_swamp_ordinarily_leaves() {
    let log = Fixture::at(13);
    plant(&log.db, save_ops("n", 5, "numbers are skipped"));
    plant(&log.db, save_ops("n", 2, "and land out of order"));
    plant(&log.db, [delete_ops("n", 2), delete_ops("never written", 1)].concat());
    plant(&log.db, write_ops("data.append", "n", 2, "an append revives one"));
    log.sql("UPDATE sqlite_sequence SET seq = seq + 10");
    plant(&log.db, vec![json!({ "kind": "lease", "holder": "worker", "fence": 3 })]);
    plant(&log.db, delete_ops("n", 5));
    log.assert_sound().await;

    log.compact(0).await;
    let spent = r#"json('{"name":"spent","live":[],"highWater":90,"removed":[[3,80]]}')"#;
    log.sql(&format!(
        "UPDATE partition_snapshots SET body = json_insert(json_remove(body, '$.names[0].removed'), '$.names[#]', {spent});
         INSERT INTO partition_snapshots SELECT '', 'model--t--{ID}', 0,
             json_object('v', 1, 'partition', 'model--t--{ID}', 'seq', 0, 'records', json_array(), 'names', json_array({spent}))"
    ));
    log.assert_sound().await;
}

#[tokio::test]
async fn it_finds_each_kind_of_damage() {
    let sound = Fixture::at(13);
    for name in ["a", "a", "gone"] {
        sound.put(name, vec![1; 9000]).await;
    }
    sound.delete("gone").await;
    sound.compact(0).await;
    sound.fill(3).await;
    sound.assert_sound().await;

    let set = |path: &str, to: &str| {
        format!("UPDATE partition_snapshots SET body = json_set(body, '$.{path}', {to})")
    };
    for (damage, words) in [
        (set("names[0].highWater", "1"), "above its highWater"),
        (set("names[0].removed", "json('[[2,2]]')"), "both live and removed"),
        (set("names[0].live", "json('[2]')"), "live versions of \"a\""),
        (set("novel", "1"), "unknown field"),
        (set("seq", "9") + ", seq = 9", "past its last commit"),
        ("DELETE FROM partition_snapshots".into(), "no snapshot covers"),
        ("DELETE FROM base_records WHERE record_key LIKE '%latest'".into(), "its records are not"),
        ("DELETE FROM commits WHERE seq = 6".into(), "seq 7 stands where 6 is due"),
        ("DELETE FROM commits WHERE seq = 7".into(), "head says seq 7"),
        ("UPDATE partition_heads SET seq = 6".into(), "head says seq 6"),
        ("UPDATE commits SET txn_id = 'x' WHERE seq = 5".into(), "name different commits"),
        ("UPDATE commits SET body = '{\"\\u001b[2J\":1}' WHERE seq = 5".into(), "\\u{1b}[2J"),
        (
            "UPDATE compacted_txns SET txn_id = (SELECT min(txn_id) FROM commits) WHERE seq = 1"
                .into(),
            "repeats",
        ),
        ("UPDATE compaction SET point = 5".into(), "though folded"),
        ("UPDATE chunk_refs SET refs = 1".into(), "has 2 references, not 1"),
        ("UPDATE base_versions SET version = 7 WHERE version = 2".into(), "different versions"),
        ("UPDATE base_records SET sha256 = '00'".into(), "does not match its digest"),
        ("UPDATE partition_heads SET seq = -3".into(), &format!("{PARTITION}: Integer -3")),
        ("UPDATE partition_snapshots SET seq = -3".into(), "the snapshot of"),
        ("UPDATE chunk_refs SET refs = -1".into(), "the table chunk_refs: Integer -1"),
        ("UPDATE commits SET body = CAST(x'ff' AS TEXT) WHERE seq = 5".into(), "invalid utf-8"),
        ("DROP TABLE base_versions".into(), "no such table: base_versions"),
    ] {
        let log = sound.copy();
        log.sql(&damage);
        let findings = log.findings().await;
        assert!(findings.len() == 1 && findings[0].contains(words), "{damage}: {findings:?}");
        log.assert_swamp_objects();
    }

    plant(&sound.db, save_ops("a", 2, "over a live version"));
    assert!(sound.findings().await[0].contains("version 2 of \"a\" is live"));
    sound.assert_swamp_objects();
}

#[tokio::test]
async fn it_finds_a_live_version_that_lacks_a_record() {
    for (lost, file) in [(0, "raw"), (1, "metadata.yaml")] {
        let log = Fixture::at(13);
        let mut ops = save_ops("n", 1, "x");
        ops.remove(lost);
        plant(&log.db, ops);
        let finding = format!(
            "damage: {PARTITION}: version 1 of \"n\" is live, but data/{MODEL}/n/1/{file} is gone"
        );
        assert_eq!(log.findings().await, [&*finding]);
        log.compact(0).await;
        assert_eq!(log.findings().await, [finding]);
        log.assert_swamp_objects();
    }
}
