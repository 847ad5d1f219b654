//! Folding commits into the base.

use commit_log::PutOptions;
use serde_json::json;

use super::fixture::*;

#[tokio::test]
async fn an_emptied_name_keeps_its_high_water_in_the_snapshot() {
    for schema in [6, 7, 8, 13] {
        let log = Fixture::at(schema);
        let (gone, kept) = (vec![1; 9000], vec![2; 9000]);
        log.put("log", gone).await;
        log.put("log", "two").await;
        log.put("result", kept.clone()).await;
        log.delete("log").await;
        log.put("result", "newest").await;
        let mark = log.mark();

        assert_eq!(log.compact(1).await, 4);
        assert_eq!(
            log.snapshot()["names"],
            json!([
                { "name": "log", "live": [], "highWater": 2, "removed": [[1, 2]] },
                { "name": "result", "live": [1], "highWater": 1 },
            ])
        );
        let left =
            "SELECT point, cursor, name, version, refs, (SELECT count(*) FROM released_chunks)
                    FROM compaction, commits, base_versions, chunk_refs";
        assert_eq!(log.query(left), ["4|5|result|1|1|1"]);
        assert_eq!(
            log.query("SELECT present, count(*) FROM base_files GROUP BY 1"),
            ["0|5", "1|3"]
        );
        log.assert_sound().await;

        assert_eq!((log.compact(0).await, log.compact(0).await), (1, 0));
        assert_eq!(serde_json::to_value(log.mark()).unwrap(), json!({ "cursor": 5 }));
        assert_eq!(log.truncate(&mark), Ok(0));
        assert_eq!(log.get("result", 1).await, kept);
        assert_eq!(log.append("result", "!").await, 2);
        assert_eq!(log.put("log", "three").await, 3);

        log.clock.advance(2 * DAY);
        assert_eq!(log.data.gc(&author(1), DAY).await.unwrap().versions, 3);
        log.compact(0).await;
        let counts =
            "SELECT (SELECT count(*) FROM base_records), (SELECT count(*) FROM chunk_refs),
                      (SELECT count(*) FROM released_chunks)";
        assert_eq!(log.query(counts), ["0|0|1"]);
        assert_eq!(log.put("log", "four").await, 4);
        log.assert_sound().await;
    }
}

#[tokio::test]
async fn a_rename_and_an_expiry_hide_live_versions_from_the_catalog() {
    let log = Fixture::at(13);
    plant(&log.db, [save_ops("old", 1, "x"), save_ops("brief", 1, "y")].concat());
    let mut marker = save_ops("old", 2, "");
    marker[2]["metadata"]["lifecycle"] = "deleted".into();
    marker[2]["metadata"]["renamedTo"] = "new".into();
    plant(&log.db, [save_ops("new", 1, "x"), marker].concat());
    let key = format!("data/{MODEL}/brief/latest");
    plant(
        &log.db,
        vec![
            json!({ "kind": "tombstone", "intent": intent("data.gc", "brief", None), "key": key }),
        ],
    );

    log.compact(0).await;
    assert_eq!(
        log.query("SELECT name, version FROM base_versions"),
        ["brief|1", "new|1", "old|1", "old|2"]
    );
    assert_eq!(log.query("SELECT name, version FROM base_catalog"), ["new|1"]);
    assert_eq!(log.query("SELECT name, renamed_to FROM base_forwards"), ["old|new"]);
    assert_eq!(
        log.data.get("old", None).await.unwrap_err().message,
        "\"old\" was renamed to \"new\""
    );
    log.assert_sound().await;
}

#[tokio::test]
async fn a_batch_leaves_what_its_commits_leave_one_by_one() {
    let log = Fixture::at(13);
    let other = log.data.clone().of("team", MODEL.parse().unwrap()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..80 {
        let data = [&log.data, &other][random.usize(..2)];
        let name = ["a", "b", "c"][random.usize(..3)];
        // Few contents, so that the blobs among them are shared.
        let content = vec![random.u8(..3); [5, 9000][random.usize(..2)]];
        let is_live = data.get(name, None).await.is_ok();
        if is_live && random.u8(..4) == 0 {
            data.delete(&author(1), name, None).await.unwrap();
        } else {
            let options = PutOptions { append: is_live && random.bool(), ..Default::default() };
            data.put(&author(1), name, content.into(), &options).await.unwrap();
        }
    }

    let (stepwise, halves) = (log.copy(), log.copy());
    assert_eq!(halves.compact(40).await + halves.compact(5).await, 75);
    for keep in (5..80).rev() {
        assert_eq!(stepwise.compact(keep).await, 1);
    }
    assert_eq!(log.compact(5).await, 75);
    assert_eq!(dump(&log.db), dump(&stepwise.db));
    assert_eq!(dump(&log.db), dump(&halves.db));
    log.assert_sound().await;
}

#[tokio::test]
async fn renames_expiries_and_files_that_change_hands_fold_alike_in_any_batches() {
    for seed in 0..4 {
        let (log, mut random) = (Fixture::at(13), fastrand::Rng::with_seed(seed));
        for version in 1..=30 {
            let name = ["a", "b"][random.usize(..2)];
            let latest = format!("data/{MODEL}/{name}/latest");
            let whole = |kind| {
                vec![
                    json!({ "kind": "tombstone", "intent": intent(kind, name, None), "key": latest }),
                ]
            };
            let mut ops = save_ops(name, version, "x");
            match random.u8(..6) {
                0 => ops[2]["metadata"]["renamedTo"] = "new".into(),
                1 => ops = whole("data.gc"),
                2 => ops = whole("data.delete"),
                3 => ops = delete_ops(name, random.u64(1..=version)),
                _ => {}
            }
            plant(&log.db, ops);

            let file = json!({ "kind": "", "intent": { "kind": "lockfile.write" }, "key": name });
            let ops = (0..random.usize(1..3)).map(|_| file.clone()).collect::<Vec<_>>();
            let ops = ops.into_iter().map(|mut op| {
                op["kind"] = ["put", "tombstone"][random.usize(..2)].into();
                if op["kind"] == "put" {
                    op["inline"] = "".into();
                }
                op
            });
            let ops = ops.collect();
            let owner = ["config--model--one", "config--model--two"][random.usize(..2)];
            plant_in(&log.db, "", owner, ops);
        }
        // The deletions above leave `latest` stale. A data intent here would empty the catalog too.
        let stale = ["a", "b"].map(|name| format!("data/{MODEL}/{name}/latest"));
        let remove =
            |key| json!({ "kind": "tombstone", "intent": { "kind": "output.delete" }, "key": key });
        plant(&log.db, stale.map(remove).into());
        let (stepwise, halves) = (log.copy(), log.copy());
        for keep in (0..61).rev() {
            stepwise.compact(keep).await;
        }
        assert_eq!(halves.compact(30).await + halves.compact(0).await, log.compact(0).await);
        assert_eq!(dump(&log.db), dump(&stepwise.db), "seed {seed}");
        assert_eq!(dump(&log.db), dump(&halves.db), "seed {seed}");
    }
}

#[tokio::test]
async fn schema_14_is_left_to_swamp() {
    let log = Fixture::at(14);
    log.put("n", "x").await;
    let before = dump(&log.db);
    assert_eq!(code(log.data.compact(&author(1), 0).await), "commit_log_compaction_left_to_swamp");
    assert_eq!(dump(&log.db), before);
}

#[tokio::test]
async fn a_compaction_that_stops_between_batches_leaves_a_sound_log() {
    let log = Fixture::at(6);
    log.fill(600).await;
    log.delete("filler").await;
    log.sql(
        "CREATE TRIGGER stop BEFORE DELETE ON commits WHEN old.cursor = 400
             BEGIN SELECT raise(ABORT, 'stopped'); END",
    );
    log.data.compact_in_batches(&author(1), 0, 1).await.unwrap_err();
    assert_eq!(log.query("SELECT point BETWEEN 1 AND 399 FROM compaction"), ["1"]);
    log.assert_sound().await;

    log.sql("DROP TRIGGER stop");
    log.compact(0).await;
    assert_eq!(log.put("filler", "x").await, 601);
    log.assert_sound().await;
}
