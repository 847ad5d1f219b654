//! Logs in which version 0.1.0 stored a model type, a namespace or a name that swamp refuses.

use commit_log::{HighWaters, RepairStep};
use rusqlite::Connection;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::checkouts::Team;
use super::fixture::*;
use crate::support::*;

const TYPED: &str = "AWS::EC2::VPC";

fn typed_partition() -> String {
    format!("model--AWS%3A%3AEC2%3A%3AVPC--{ID}")
}

/// Versions 1 and 3 are live, and 2 and 4 deleted.
fn plant_typed(db: &Connection, name: &str) {
    for version in 1..=4 {
        let content = format!("{name} {version}");
        plant_in(db, "", &typed_partition(), old_save_ops(TYPED, name, version, &content));
    }
    for version in [2, 4] {
        plant_in(db, "", &typed_partition(), retyped(TYPED, delete_ops(name, version)));
    }
}

/// The tables in which some row has this text.
fn tables_with(db: &Connection, text: &str) -> Vec<String> {
    let mut tables = query(db, "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY 1");
    tables.retain(|table| query(db, &format!("SELECT * FROM {table}")).concat().contains(text));
    tables
}

#[test]
fn old_data_is_read_and_reported_and_then_moved_with_its_numbers() {
    let team = Team::on(Kind::Folder);
    team.command("a", "write").args(["--", "true"]).ok();
    team.shutdown("a");
    let large = "0123456789".repeat(1000);
    let digest = hex::encode(Sha256::digest(&large));
    team.datastore.put(&format!("_blobs/Team_A/sha256/{}/{digest}", &digest[..2]), &large);
    let old = create(&team.sandbox.path("old.db"), 6);
    let mut ops = old_save_ops("command/shell", "big", 1, &large);
    ops[0].as_object_mut().unwrap().shift_remove("inline");
    ops[0]["blob"] = json!({ "sha256": digest, "size": large.len() });
    plant_in(&old, "Team_A", PARTITION, ops);
    old.execute("INSERT INTO chunk_refs VALUES ('Team_A', ?1, 1)", [&digest]).unwrap();
    plant(&old, old_save_ops("command/shell", "Latest", 7, "seven"));
    let theirs = retyped("aws/ec2/vpc", save_ops("taken", 1, "swamp's"));
    plant_in(&old, "", &format!("model--aws%2Fec2%2Fvpc--{ID}"), theirs);
    for name in ["taken", "taken-1", "n"] {
        plant_typed(&old, name);
    }
    team.sandbox.write_sql(team.db("a"), &team.datastore, ".restore old.db").ok();

    let (typed, shell) = (format!("--model {TYPED}/{ID}"), format!("--model {MODEL}"));
    assert_eq!(team.data("b", &format!("get taken {typed} --version 1")), "taken 1");
    assert_eq!(team.data("b", &format!("get Latest {shell}")), "seven");
    assert_eq!(team.data("b", &format!("get big {shell} --namespace Team_A")), large);
    let put = team.command("a", &format!("data put n {typed}")).run();
    put.assert_code(1).assert_says("commit_log_needs_repair");
    let audit = team.command("b", "data audit --json").run();
    let findings = audit.assert_code(1).assert_says("data repair").json()["findings"].clone();
    let messages = findings.as_array().unwrap().iter().map(|it| (&it["kind"], &it["message"]));
    assert_eq!(
        json!(messages.collect::<Vec<_>>()),
        json!([
            ["refused", "swamp refuses the model type \"AWS::EC2::VPC\""],
            ["refused", "swamp refuses the data name \"Latest\""],
            [
                "refused",
                "swamp refuses the namespace: a namespace is up to 64 of a-z, 0-9 and -, with no - at either end"
            ],
        ])
    );

    let inside = team.command("a", "write").arg("--").arg(Tool::Ours.path());
    inside.args(["data", "repair"]).run().assert_code(2).assert_says("cannot run inside");
    assert_eq!(
        team.data("a", "repair").replace(ID, "ID"),
        r#"Copied "n" of AWS::EC2::VPC/ID to "n" of aws/ec2/vpc/ID
Copied "taken" of AWS::EC2::VPC/ID to "taken-2" of aws/ec2/vpc/ID
Copied "taken-1" of AWS::EC2::VPC/ID to "taken-1" of aws/ec2/vpc/ID
Copied "Latest" of command/shell/ID to "Latest-1" of command/shell/ID
Copied "big" of command/shell/ID in namespace Team_A to "big" of command/shell/ID in namespace team-a
Removed the originals of 5 names
"#
    );

    // This copy still has the old partitions, and must not bring them back.
    for (name, content) in [("n --version 1", "n 1"), ("taken-2", "taken 3"), ("taken", "swamp's")]
    {
        assert_eq!(team.data("b", &format!("get {name} {typed}")), content);
    }
    assert_eq!(team.data("b", &format!("get Latest-1 {shell} --version 7")), "seven");
    assert_eq!(team.data("b", &format!("get big {shell} --namespace team-a")), large);
    for name in ["n", "taken", "taken-2"] {
        assert_eq!(team.put("b", &format!("{name} {typed}"), "next"), 5);
    }
    team.data("c", "audit");
    let repaired = Connection::open(team.db("c")).unwrap();
    assert_eq!(tables_with(&repaired, "AWS"), [""; 0]);
    assert_eq!(tables_with(&repaired, "Team_A"), ["released_chunks"]);
    assert!(team.data("c", "repair").starts_with("No name needs to move"));
}

#[tokio::test]
async fn a_repair_can_be_repeated_after_either_step_and_reaches_compacted_commits() {
    for keep in [0, 3] {
        let log = Fixture::at(13);
        plant_typed(&log.db, "n");
        plant_in(&log.db, "", &typed_partition(), old_save_ops(TYPED, "emptied", 9, "x"));
        plant_in(&log.db, "", &typed_partition(), retyped(TYPED, delete_ops("emptied", 9)));
        log.compact(keep).await;
        let (old, mark, author) = (log.copy(), log.mark(), author(1));
        let repair = async |step| log.data.repair(&author, step).await.map(|moved| moved.len());

        assert_eq!(code(repair(RepairStep::RemoveOriginals).await), "expect-failed");
        assert_eq!(
            [repair(RepairStep::Copy).await, repair(RepairStep::Copy).await],
            [Ok(2), Ok(2)]
        );
        assert_eq!(last_metadata(&log.db)["ownerDefinition"]["ownerType"], "model-method");
        let unpublished = log.copy();
        assert_eq!(unpublished.truncate(&mark), Ok(2));
        let typed = |log: &Fixture| {
            log.data.clone().of("", format!("{TYPED}/{ID}").parse().unwrap()).unwrap()
        };
        assert_eq!(typed(&unpublished).get("n", None).await.unwrap(), b"n 3");
        unpublished.assert_swamp_objects();
        old.assert_swamp_objects();

        assert_eq!(repair(RepairStep::RemoveOriginals).await, Ok(2));
        assert_eq!(repair(RepairStep::RemoveOriginals).await, Ok(0));
        plant_in(&old.db, "", &typed_partition(), old_save_ops(TYPED, "n", 6, "never published"));
        HighWaters::above(&old.db, &log.db).unwrap().leave_beside(&log.path).unwrap();
        HighWaters::raise_pending(&log.db, &log.path).unwrap();
        assert_eq!(
            json!(typed(&log).list().await.unwrap()),
            json!([
                { "name": "emptied", "versions": [], "highWater": 9 },
                { "name": "n", "versions": [1, 3], "highWater": 6 },
            ])
        );
        let point = ["compacted_txn_times", "compacted_txns", "compaction_point_commit"];
        assert_eq!(tables_with(&log.db, "AWS"), point);
        log.assert_sound().await;
    }
}

#[tokio::test]
async fn a_partition_with_other_records_than_versions_is_left_alone() {
    let log = Fixture::at(14);
    let output =
        json!({ "kind": "put", "intent": { "kind": "output.save" }, "key": "k", "inline": "" });
    plant_in(&log.db, "logs", PARTITION, [save_ops("n", 1, "x"), vec![output]].concat());
    let before = dump(&log.db);
    let error = log.data.repair(&author(1), RepairStep::Copy).await.unwrap_err();
    assert!(error.message.contains("k is no data version"), "{error}");
    assert_eq!(dump(&log.db), before);
    log.assert_swamp_objects();
}
