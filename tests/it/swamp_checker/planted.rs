//! The checker reads what the product writes, and objects to each fault that is planted in it.

use std::fmt::Debug;
use std::fs;

use rusqlite::Connection;
use serde_json::{Value, json};

use super::view::View;
use super::{Verdict, check_backend};
use crate::commit_log::checkouts::Team;
use crate::commit_log::fixture::*;
use crate::support::*;

#[track_caller]
fn assert_objects(verdict: Verdict<impl Debug>, words: &str) {
    let objection = verdict.expect_err(words).to_string();
    assert!(objection.contains(words), "{objection:?} lacks {words:?}");
}

#[tokio::test]
async fn it_reads_each_live_version_and_sweeps_only_released_chunks() {
    let log = Fixture::at(13);
    log.put("gone", vec![1; 9000]).await;
    log.delete("gone").await;
    // Each is something else than a string if YAML is written carelessly.
    let names = ["1e3", "a: b #c", "null", "true", "é \"b\""];
    for name in names {
        log.put(name, vec![2; 9000]).await;
    }
    let (seen, metadata) = (log.read_as_swamp().unwrap(), last_metadata(&log.db));
    assert_eq!((seen.versions.len(), seen.chunks_swept), (names.len(), 0));
    assert_eq!(seen.versions.values().next_back(), Some(&metadata));

    log.compact(0).await;
    let compacted = log.read_as_swamp().unwrap();
    assert_eq!((compacted.versions, compacted.chunks_swept), (seen.versions, 1));
}

#[tokio::test]
async fn it_objects_to_each_fault_in_a_log() {
    let sound = Fixture::at(13);
    sound.put("n", vec![1; 9000]).await;
    let changed = |change: fn(&mut Vec<Value>)| {
        let mut ops = save_ops("n", 2, "two");
        change(&mut ops);
        ops
    };
    let (typed, lower) =
        (format!("model--AWS%3A%3AEC2%3A%3AVPC--{ID}"), PARTITION.replace("%2F", "%2f"));
    let step =
        changed(|ops| ops[2]["metadata"]["ownerDefinition"]["ownerType"] = "workflow-step".into());
    for (namespace, partition, ops, words) in [
        ("", &*typed, retyped("AWS::EC2::VPC", save_ops("n", 1, "x")), "does not parse"),
        ("", &*lower, save_ops("n", 1, "x"), "does not parse"),
        ("Team_A", PARTITION, save_ops("n", 1, "x"), "cannot use the namespace"),
        ("secrets", PARTITION, save_ops("n", 1, "x"), "cannot use the namespace"),
        ("", PARTITION, save_ops("Latest", 1, "x"), "swamp cannot save it"),
        ("", PARTITION, old_save_ops("command/shell", "n", 2, "x"), "locks the model out"),
        ("", PARTITION, step, "which locks (\"model-method\""),
        ("", PARTITION, retyped("other", save_ops("n", 2, "x")), "another partition"),
        ("", PARTITION, save_ops("n", 1, "x"), "version-live"),
        ("", PARTITION, [delete_ops("n", 1), save_ops("n", 1, "x")].concat(), "version-reused"),
        ("", PARTITION, delete_ops("n", 1), "latest is 1"),
        ("", PARTITION, changed(|ops| ops[0]["novel"] = 1.into()), "unknown field"),
        ("", PARTITION, changed(|ops| ops[3]["expect"] = "absent".into()), "expect-failed"),
        ("", PARTITION, changed(|ops| ops[2]["metadata"]["size"] = 4.into()), "wrong size"),
    ] {
        let log = sound.copy();
        plant_in(&log.db, namespace, partition, ops);
        assert_objects(log.read_as_swamp(), words);
        log.assert_swamp_objects();
    }

    let uncounted = sound.copy();
    uncounted.sql("DELETE FROM chunk_refs");
    assert_objects(uncounted.read_as_swamp(), "is missing or swept");
    uncounted.assert_swamp_objects();
}

#[test]
fn it_objects_to_each_fault_in_a_buckets_records() {
    let team = Team::on(Kind::S3);
    team.put("a", "n", "one");
    team.put("b", "n", &"two".repeat(3000));
    // The collection ends with the sidecar.
    ["a", "b"].into_iter().for_each(|checkout| team.shutdown(checkout));
    let (bucket, check) = (&team.datastore, || check_backend(&team.sandbox, &team.datastore));
    assert_eq!(check().unwrap().versions.len(), 2);

    let record = |lineage: u64, name: &str| format!("_control/lineage/{lineage:012}/{name}.json");
    let (start, head) = (record(2, "started"), record(2, "head-000000000002"));
    let with = |key: &str, pointer: &str, value: Value| {
        let mut body = bucket.get_json(key);
        *body.pointer_mut(pointer).unwrap() = value;
        Some(body.to_string())
    };
    let mut older = bucket.get_json(&start);
    older["fence"] = 1.into();
    older.as_object_mut().unwrap().shift_remove("follows");
    bucket.put(&record(1, "kept"), "{}");
    let chunk = bucket.keys().into_iter().find(|key| key.starts_with("_blobs/")).unwrap();
    for (key, body, words) in [
        (&*record(1, "started"), Some(older.to_string()), "the kept lineage 1 stops the sweep"),
        (&start, with(&start, "/replicaRoot", json!("s3::other:data")), "root_mismatch"),
        (&start, with(&start, "/follows", Value::Null), "holds a null"),
        (&head, with(&head, "/txid", json!("00000000000000ff")), "cannot restore the head"),
        (&head, with(&head, "/mark/commit/seq", json!(1)), "does not pass through the mark"),
        (&head, with(&head, "/publishedAt", json!("2026-11-02T09:30:00Z")), "is no time"),
        ("_control/writer/released-000000000002", None, "still held"),
        ("_control/writer/fence-000000000002", None, "would repeat a fence"),
        ("_control/writer/fence-3", Some("{}".into()), "3 is no fence"),
        ("_control/datastore-format", None, "format 2"),
        (&chunk, Some("other bytes".into()), "is damaged"),
    ] {
        let set = |body: Option<Vec<u8>>| match body {
            Some(body) => bucket.put(key, body),
            None => bucket.delete(key),
        };
        let before = bucket.get(key);
        set(body.map(String::into_bytes));
        assert_objects(check(), words);
        set(before);
    }
}

#[test]
fn a_checkout_shows_dropped_commits_unless_our_restore_marks_its_view() {
    const COPY: &str = "repo/.swamp/_datastore_v3_copies/0123456789abcdef";
    let team = Team::on(Kind::Folder);
    let (copy, put) = (team.db(COPY), format!("n --model {MODEL}"));
    let mut view = View::of(&team.sandbox.path("repo"));
    team.put(COPY, &put, "first");
    team.shutdown(COPY);
    let show_and_drop = |view: &mut View, name| {
        plant(&Connection::open(&copy).unwrap(), save_ops(name, 1, "never published"));
        view.catch_up(&copy).unwrap();
        team.put("other", &put, "takes that seq");
        team.command(COPY, "read").ok();
    };

    show_and_drop(&mut view, "marked");
    view.catch_up(&copy).unwrap();

    show_and_drop(&mut view, "unmarked");
    fs::write(&view.file, r#"{"rebuilding":false}"#).unwrap();
    assert_objects(view.catch_up(&copy), "shows dropped commits");
}
