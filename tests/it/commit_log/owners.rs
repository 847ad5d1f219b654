//! A put must leave a name to the model that owns it.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::fixture::*;

/// What swamp goes by when it next saves, looks up or expires a name.
fn settings(metadata: &Value) -> Value {
    json!(
        ["ownerDefinition", "tags", "lifetime", "garbageCollection", "streaming"]
            .map(|field| &metadata[field])
    )
}

/// Plants a version of a workflow step's, and returns the settings that the next one must have.
fn plant_owned(log: &Fixture, name: &str, version: u64, owner: &str, more: Value) -> Value {
    let mut ops = save_ops(name, version, "theirs");
    let metadata = &mut ops[2]["metadata"];
    metadata["ownerDefinition"] = json!({ "ownerType": "workflow-step", "ownerRef": owner });
    metadata["tags"] = json!({ "modelName": "m", "specName": name, "type": "log" });
    (metadata["lifetime"], metadata["streaming"]) = ("10d".into(), true.into());
    metadata.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let expected = settings(metadata);
    metadata["ownerDefinition"]["workflowRunId"] = "only provenance".into();
    plant(&log.db, ops);
    expected
}

#[tokio::test]
async fn a_first_version_is_the_models_own_and_has_a_checksum() {
    let log = Fixture::at(14);
    log.put("n", "one").await;
    let metadata = last_metadata(&log.db);
    assert_eq!(metadata["ownerDefinition"], json!({ "ownerType": "model-method", "ownerRef": ID }));
    assert_eq!(metadata["checksum"], hex::encode(Sha256::digest("one")));
    log.append("n", " more").await;
    let metadata = last_metadata(&log.db);
    assert_eq!(metadata["size"], 8);
    assert_eq!(metadata["checksum"], hex::encode(Sha256::digest("one more")));
}

#[tokio::test]
async fn a_version_takes_the_owner_tags_and_retention_of_the_latest() {
    for is_compacted in [false, true] {
        let log = Fixture::at(13);
        plant_owned(&log, "plain", 1, "earlier", json!({}));
        let marker = json!({ "lifecycle": "deleted", "renamedTo": "new" });
        plant_owned(&log, "old", 1, "before the rename", marker);
        let circle = json!({ "lifecycle": "deleted", "renamedTo": "circle" });
        let long_tags = json!({ "tags": { "a": "x".repeat(9000), "type": "log" } });
        let cases = [
            ("plain", plant_owned(&log, "plain", 2, "a", json!({}))),
            ("deleted", plant_owned(&log, "deleted", 1, "b", json!({ "lifecycle": "deleted" }))),
            ("old", plant_owned(&log, "new", 1, "c", json!({}))),
            ("circle", plant_owned(&log, "circle", 1, "d", circle)),
            ("long", plant_owned(&log, "long", 1, "e", long_tags)),
        ];
        if is_compacted {
            log.compact(0).await;
        }
        for (name, expected) in cases {
            log.put(name, "ours").await;
            let metadata = last_metadata(&log.db);
            assert_eq!(settings(&metadata), expected, "{name}");
            assert!(metadata["lifecycle"].is_null() && metadata["renamedTo"].is_null());
            assert_eq!(log.data.get(name, None).await.unwrap(), b"ours");
        }
        log.assert_sound().await;
    }
}

#[tokio::test]
async fn an_audit_finds_the_locked_names_and_a_repair_gives_them_back() {
    for is_compacted in [false, true] {
        let log = Fixture::at(13);
        let take_over = |name, version| {
            plant(&log.db, old_save_ops("command/shell", name, version, "taken over"));
        };
        let expected = plant_owned(&log, "owned", 1, ID, json!({}));
        [("owned", 2), ("first", 1), ("given back", 1), ("gone", 1)]
            .into_iter()
            .for_each(|(name, version)| take_over(name, version));
        log.put("given back", "by a put").await;
        log.delete("gone").await;
        if is_compacted {
            log.compact(0).await;
        }
        let findings = log.findings().await;
        assert!(
            matches!(&findings[..], [first, owned] if first.contains("version 1 of \"first\"")
                && owned.starts_with("locked: ") && owned.contains("version 2 of \"owned\"")),
            "{findings:?}"
        );
        assert!(log.read_as_swamp().is_err());

        assert_eq!(log.data.unlock(&author(1)).await.unwrap().len(), 2);
        assert_eq!(settings(&last_metadata(&log.db)), expected);
        for (name, version) in [("first", 1), ("first", 2), ("owned", 2), ("owned", 3)] {
            assert_eq!(log.get(name, version).await, b"taken over");
        }
        log.assert_sound().await;
        assert_eq!(log.data.unlock(&author(1)).await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_name_that_an_older_put_took_over_goes_back_to_its_owner() {
    let log = Fixture::at(14);
    plant_owned(&log, "n", 1, "earlier", json!({}));
    let expected = plant_owned(&log, "n", 2, "step", json!({}));
    for (name, version) in [("n", 3), ("n", 4), ("n", 5), ("first", 1)] {
        plant(&log.db, old_save_ops("command/shell", name, version, "taken over"));
    }
    assert_eq!(log.put("n", "given back").await, 6);
    assert_eq!(settings(&last_metadata(&log.db)), expected);
    log.put("first", "given back").await;
    assert_eq!(last_metadata(&log.db)["ownerDefinition"]["ownerType"], "model-method");

    let by_hand = json!({ "ownerDefinition": { "ownerType": "manual", "ownerRef": ID } });
    let expected = plant_owned(&log, "swamps own", 1, "", by_hand);
    log.put("swamps own", "stays manual").await;
    assert_eq!(settings(&last_metadata(&log.db)), expected);
    // No model can save that name, as before.
    log.assert_swamp_objects();
}
