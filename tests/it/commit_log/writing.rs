//! What the writer stores, what it refuses, and what must still pass.

use commit_log::{Appended, PutOptions, raise_writer_fence, writer_fence};
use rusqlite::Connection;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use store::Put;

use super::fixture::*;

async fn commit(
    log: &Fixture,
    fence: u64,
    txn_id: &str,
    ops: Vec<Value>,
) -> base::Result<Appended> {
    let ops = serde_json::from_str(&Value::from(ops).to_string()).unwrap();
    log.data.commit(&author(fence), txn_id, ops).await
}

#[tokio::test]
async fn a_new_log_has_schema_6_and_a_commit_in_swamps_form() {
    let log = Fixture::made_by(|path| Connection::open(path).unwrap());
    assert_eq!(log.put("result", "{}").await, 1);

    let shape = "SELECT t.name, t.wr, t.strict, c.name, c.type, c.\"notnull\", c.pk
                 FROM pragma_table_list t, pragma_table_info(t.name) c ORDER BY t.name, c.cid";
    assert_eq!(log.query(shape), Fixture::at(6).query(shape));
    assert_eq!(
        log.query("SELECT * FROM pragma_user_version, pragma_journal_mode, writer_fence"),
        ["6|wal|1|1"]
    );

    let row = log.query("SELECT cursor, namespace, partition, seq, fence, at FROM commits");
    assert_eq!(row, [format!("1||{PARTITION}|1|1|2026-11-02T09:30:00.000Z")]);
    let body: Value = serde_json::from_str(&log.query("SELECT body FROM commits")[0]).unwrap();
    let fields = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(
        fields(&body),
        ["v", "seq", "partition", "namespace", "txnId", "writer", "fence", "at", "ops"]
    );
    let theirs = save_ops("result", 1, "{}");
    assert_eq!(body["ops"][0].to_string(), theirs[0].to_string());
    assert_eq!(body["ops"][1]["key"], theirs[1]["key"]);
    assert_eq!(fields(&body["ops"][2]["metadata"]), fields(&theirs[2]["metadata"]));
    assert_eq!(body["ops"][3].to_string(), theirs[3].to_string());
}

#[tokio::test]
async fn every_schema_from_6_to_14_takes_put_delete_and_gc_above_swamps_versions() {
    for schema in 6..=14 {
        let log = Fixture::at(schema);
        plant(&log.db, save_ops("result", 3, "three"));
        plant(&log.db, save_ops("result", 2, "two, late"));
        assert_eq!(log.append("result", " more").await, 3);
        assert_eq!(log.get("result", 3).await, b"three more");

        log.delete("result").await;
        assert_eq!(log.put("result", vec![7; 9000]).await, 4);
        log.clock.advance(2 * DAY);
        assert_eq!(log.put("young", "").await, 1);
        let removed = log.data.gc(&author(1), DAY).await.unwrap();
        assert_eq!((removed.versions, removed.names_emptied), (1, 1));
        assert_eq!(code(log.data.get("result", None).await), "data_not_found");
        assert_eq!(log.put("result", "five").await, 5);

        if schema >= 8 {
            assert_eq!(
                log.query("SELECT partition, refs FROM chunk_partitions"),
                [format!("{PARTITION}|1")]
            );
        }
        assert_eq!(log.query("PRAGMA user_version"), [schema.to_string()]);
        log.assert_sound().await;
    }
}

#[tokio::test]
async fn a_spent_number_is_refused_and_an_append_or_a_retry_is_not() {
    let log = Fixture::at(14);
    assert_eq!(commit(&log, 5, "first", save_ops("n", 1, "one")).await, Ok(Appended::New(1)));
    commit(&log, 5, "skips 2", save_ops("n", 3, "three")).await.unwrap();
    commit(&log, 5, "delete", delete_ops("n", 1)).await.unwrap();

    let before = dump(&log.db);
    let mut unexpected = save_ops("n", 4, "x");
    unexpected[3]["expect"] = json!("absent");
    let mut twice = write_ops("data.append", "n", 3, "x");
    twice.insert(2, twice[2].clone());
    for (fence, ops, refusal) in [
        (5, save_ops("n", 1, "again"), "version-reused"),
        (5, write_ops("data.append", "n", 1, "revived"), "version-reused"),
        (5, save_ops("n", 2, "unused, but below"), "version-reused"),
        (5, save_ops("n", 3, "over"), "version-live"),
        (5, twice, "version-live"),
        (5, [save_ops("other", 1, "fine"), save_ops("n", 1, "not")].concat(), "version-reused"),
        (5, unexpected, "expect-failed"),
        (4, save_ops("n", 4, "late"), "stale-fence"),
    ] {
        assert_eq!(code(commit(&log, fence, "refused", ops).await), refusal);
    }
    assert_eq!(commit(&log, 5, "first", save_ops("n", 1, "one")).await, Ok(Appended::Duplicate(1)));
    assert_eq!(dump(&log.db), before);

    let append = write_ops("data.append", "n", 3, "three, and more");
    assert_eq!(commit(&log, 5, "append", append).await, Ok(Appended::New(4)));
    for fence in [7, 6] {
        raise_writer_fence(&log.db, author(fence).fence).unwrap();
    }
    assert_eq!(writer_fence(&log.db), Ok(Some(author(7).fence)));
    assert_eq!(
        code(commit(&log, 6, "fenced", save_ops("n", 4, "x")).await),
        "datastore_v3_writer_fenced"
    );
    log.assert_sound().await;
}

#[tokio::test]
async fn a_retry_is_known_after_compaction_until_its_txn_id_expires() {
    let log = Fixture::at(13);
    commit(&log, 1, "first", save_ops("n", 1, "one")).await.unwrap();
    let mut delete = delete_ops("n", 1);
    let (intent, key) = (intent("data.delete", "n", None), format!("data/{MODEL}/n/latest"));
    delete.push(json!({ "kind": "tombstone", "intent": intent, "key": key }));
    commit(&log, 1, "second", delete).await.unwrap();
    log.compact(0).await;
    assert_eq!(commit(&log, 1, "first", save_ops("n", 1, "one")).await, Ok(Appended::Duplicate(1)));

    log.clock.advance(9 * DAY);
    log.compact(0).await;
    assert_eq!(log.query("SELECT txn_id FROM compacted_txns"), ["second"]);
    assert_eq!(code(commit(&log, 1, "first", save_ops("n", 1, "one")).await), "version-reused");
}

#[tokio::test]
async fn content_over_the_inline_limit_is_in_blobs_and_is_checked_when_read() {
    let log = Fixture::at(6);
    log.put("fits", vec![1; 8192]).await;
    assert_eq!(log.store.list("").await.unwrap(), []);

    assert_eq!(log.append("fits", [2]).await, 1);
    let grown = [vec![1; 8192], vec![2]].concat();
    let digest = hex::encode(Sha256::digest(&grown));
    let key = format!("_blobs/_default/sha256/{}/{digest}", &digest[..2]);
    assert_eq!(log.store.get(&key, 0..10_000).await.unwrap().unwrap(), grown);

    let _ = log.store.put(&key, vec![1; 8193].into(), Put::OVERWRITE).await.unwrap();
    assert_eq!(code(log.data.get("fits", None).await), "data_blob_damaged");
    log.store.delete(&[key]).await.unwrap();
    assert_eq!(code(log.data.get("fits", None).await), "data_blob_damaged");
    log.put("mends", grown.clone()).await;
    assert_eq!(log.get("fits", 1).await, grown);

    // Three parts, of which the first two are one chunk.
    let large = [vec![3; 32 << 20], vec![4]].concat();
    log.put("large", large.clone()).await;
    assert!(log.get("large", 1).await == large);
    assert_eq!(log.query("SELECT refs FROM chunk_refs ORDER BY refs"), ["1", "1", "2"]);
    log.assert_sound().await;
}

#[tokio::test]
async fn a_database_that_we_cannot_write_is_left_alone() {
    let application = Fixture::made_by(|path| Connection::open(path).unwrap());
    application.sql("CREATE TABLE notes (text)");
    let broken = Fixture::at(14);
    plant(&broken.db, vec![json!({ "kind": "move", "key": "k" })]);
    for (log, refusal) in [
        (application, "not_a_commit_log"),
        (Fixture::at(15), "datastore_v3_schema_newer"),
        (Fixture::at(5), "commit_log_schema_older"),
        (broken, "commit_log_unreadable"),
    ] {
        let before = dump(&log.db);
        let put = log.data.put(&author(1), "n", vec![0; 9000].into(), &PutOptions::default()).await;
        assert_eq!(code(put), refusal);
        assert_eq!(dump(&log.db), before);
        assert_eq!(log.store.list("").await.unwrap(), []);
        if refusal != "not_a_commit_log" {
            log.assert_swamp_objects();
        }
    }
}

/// The snapshot is what makes a large log slow, so it is made unreadable here: a put must not notice.
#[tokio::test]
async fn a_put_in_a_large_log_reads_neither_its_snapshot_nor_its_old_commits() {
    let log = Fixture::at(6);
    log.fill(1100).await;
    assert_eq!(log.snapshot()["seq"], 1000);
    log.sql("UPDATE partition_snapshots SET body = ''; UPDATE commits SET body = '' WHERE cursor < 1100");
    plant(&log.db, save_ops("filler", 1200, "by swamp"));
    assert_eq!(log.put("filler", "x").await, 1201);
    log.assert_swamp_objects();
}

#[tokio::test]
async fn a_model_type_is_stored_as_swamp_spells_it() {
    let log = Fixture::at(14);
    let of =
        |r#type: &str| log.data.clone().of("", format!("{type}/{ID}").parse().unwrap()).unwrap();
    let (author, options) = (author(1), PutOptions::default());
    of("AWS::EC2::VPC").put(&author, "n", "one".into(), &options).await.unwrap();
    assert_eq!(
        of(" aws.ec2 vpc/").put(&author, "n", "two".into(), &options).await.unwrap().get(),
        2
    );
    assert_eq!(
        log.query("SELECT DISTINCT partition, body ->> '$.ops[3].key', body ->> '$.ops[3].intent.model.type' FROM commits"),
        [format!("model--aws%2Fec2%2Fvpc--{ID}|data/aws/ec2/vpc/{ID}/n/latest|aws/ec2/vpc")]
    );
    assert_eq!(of("AWS::EC2::VPC").get("n", None).await.unwrap(), b"two");
    log.assert_sound().await;
}

#[test]
fn a_full_commit_may_have_one_lease_op_more() {
    for (puts, leases, is_valid) in [
        (10_000, 0, true),
        (10_000, 1, true),
        (9_999, 2, true),
        (10_001, 0, false),
        (10_000, 2, false),
        (0, 0, false),
    ] {
        let log = Fixture::at(14);
        let put =
            json!({ "kind": "put", "intent": { "kind": "output.save" }, "key": "k", "inline": "" });
        let lease = json!({ "kind": "lease", "holder": "serve", "fence": 1 });
        plant(&log.db, [vec![put; puts], vec![lease; leases]].concat());
        match is_valid {
            true => drop(log.read_as_swamp().unwrap()),
            false => log.assert_swamp_objects(),
        }
        assert_eq!(log.truncate(&Default::default()).is_ok(), is_valid, "{puts} + {leases}");
    }
}
