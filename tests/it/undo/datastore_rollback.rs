//! Rolling a datastore back. swamp must be able to read each one afterwards.

use rusqlite::Connection;
use serde_json::{Value, json};

use super::datastore_history::{add, command, ids, words_at, words_in, write};
use super::text;
use crate::commit_log::checkouts::Team;
use crate::commit_log::fixture::{ID, MODEL, plant, plant_in, query, save_ops};
use crate::support::*;
use crate::swamp_checker::check_backend;

fn rollback(team: &Team, checkout: &str, to: &str) -> Value {
    team.command(checkout, "rollback --json").args(["--to", to]).ok().json()
}

fn latest(team: &Team) -> String {
    ids(team).pop().unwrap()
}

/// Compacts the log, sweeps the chunks as swamp would, and lets every untagged point expire.
fn leave_only_what_tags_keep(team: &Team) {
    team.data("a", "compact --keep 0");
    team.shutdown("a");
    team.datastore.at("_blobs").clear();
    for content in ["small", "smaller"] {
        team.put("a", "n", content);
        team.shutdown("a");
    }
    let written = std::time::Instant::now();
    wait_until("the points to pass their retention", || written.elapsed().as_millis() > 2);
    command(team, "lineage retention --all 1ms --hourly 0").ok();
}

#[test]
fn a_rollback_is_a_step_that_others_catch_up_with_and_that_can_be_undone() {
    for kind in [Kind::Folder, Kind::S3] {
        let team = Team::on(kind);
        add(&team, "a", "one");
        let good = latest(&team);
        write(&team, "b", "DROP TABLE t; CREATE TABLE t(x, y); INSERT INTO t VALUES ('bad', 1)");
        assert_eq!(words_in(&team, "reader"), "bad");

        // This checkout has no copy yet.
        let (bad, done) = (latest(&team), rollback(&team, "new", &good));
        assert_eq!(text(&done["undoTag"]), format!("before-rollback-{bad}"));
        assert_eq!([text(&done["to"]), text(&done["latest"])], [&good, &latest(&team)]);
        for checkout in ["a", "b", "reader"] {
            let read = team.command(checkout, "read --json").ok();
            assert_eq!((&read.json()["dropped"], &*read.stderr), (&false.into(), ""));
            assert_eq!(words_in(&team, checkout), "one");
        }
        assert_eq!(rollback(&team, "a", &good)["undoTag"], Value::Null);
        add(&team, "b", "two");
        assert_eq!(words_at(&team, text(&done["latest"])), "one");

        rollback(&team, "b", text(&done["undoTag"]));
        assert_eq!(words_in(&team, "a"), "bad");
        ["new", "a", "b"].into_iter().for_each(|checkout| team.shutdown(checkout));
    }
}

#[test]
fn a_rollback_passes_a_change_of_page_size() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "one");
    let good = latest(&team);
    team.shutdown("a");
    let resize =
        "PRAGMA journal_mode = DELETE; PRAGMA page_size = 1024; VACUUM; PRAGMA journal_mode = WAL";
    team.sandbox.command("sqlite3").arg(team.db("a")).arg(resize).ok();
    add(&team, "a", "two");
    let resized = latest(&team);
    rollback(&team, "b", &good);
    assert_eq!([words_in(&team, "a"), words_at(&team, &resized)], ["one", "one two"]);
}

#[test]
fn a_rollback_that_cannot_be_done_changes_nothing() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "one");
    let good = latest(&team);
    add(&team, "a", "two");
    team.shutdown("a");
    let before = team.datastore.listing();
    for (point, code) in [
        ("9-t9", "point_unknown"),
        ("nope", "point_unknown"),
        ("2 days ago", "point_before_history"),
    ] {
        team.command("a", "rollback").args(["--to", point]).run().assert_code(1).assert_says(code);
    }
    let lineage = team.datastore.at("_litestream/000000000001");
    let direct = team.sandbox.on_copy("rollback --to latest", team.db("a"), &lineage).run();
    direct.assert_code(2).assert_says("URL of the datastore");
    assert_eq!(team.datastore.listing(), before);

    let ours = Tool::Ours.path();
    let nested = team.command("a", "write").arg("--").arg(ours).args(["rollback", "--to", &good]);
    nested.run().assert_code(2).assert_says("inside a `write`");
    team.shutdown("a");
    team.sandbox.command("sqlite3").arg(team.db("a")).arg("INSERT INTO t VALUES ('local')").ok();
    team.command("a", "rollback")
        .args(["--to", &good])
        .run()
        .assert_code(1)
        .assert_says("local_changes");
    assert_eq!(words_in(&team, "b"), "one two");
}

#[test]
fn a_log_gets_its_old_content_under_new_numbers_even_after_swamp_swept_the_chunks() {
    for kind in [Kind::Folder, Kind::S3] {
        let team = Team::on(kind);
        let large = "0123456789".repeat(1000);
        for (name, content) in [("gone", "1"), ("gone", &large), ("grown", "a"), ("newer", "old")] {
            team.put("a", name, content);
        }
        let good = latest(&team);
        team.data("b", "delete gone");
        team.put("b", "grown --append", "b");
        team.put("b", "newer", "new");
        team.put("b", "extra", "x");
        team.data("b", "compact --keep 0");
        team.shutdown("b");
        team.datastore.at("_blobs").clear();

        assert_eq!(team.data("b", &format!("get gone --at {good}")), large);
        assert!(team.data("nowhere", &format!("list --at {good}")).contains("gone   2"));
        let done = team.command("a", "rollback --json").args(["--to", &good]).ok();
        let done = done.assert_says(r#""gone" 1 is now 3, "gone" 2 is now 4"#).json();
        assert_eq!(
            team.data("b", "list --all"),
            "name   latest  versions  high_water\n\
             extra  -       -         1\n\
             gone   4       3-4       4\n\
             grown  2       2         2\n\
             newer  1       1         2\n"
        );
        let contents = ["gone", "gone --version 3", "grown", "newer"];
        assert_eq!(
            contents.map(|it| team.data("b", &format!("get {it}"))),
            [&large, "1", "a", "old"]
        );
        assert_eq!(rollback(&team, "b", &good)["undoTag"], Value::Null);
        assert_eq!(team.put("b", "newer", "newest"), 3);
        team.data("c", "audit");
        team.shutdown("b");
        check_backend(&team.sandbox, &team.datastore).unwrap();

        rollback(&team, "b", text(&done["undoTag"]));
        let contents = ["grown", "newer", "extra"];
        assert_eq!(contents.map(|it| team.data("a", &format!("get {it}"))), ["ab", "new", "x"]);
        team.shutdown("b");
    }
}

#[test]
fn a_tag_keeps_its_chunks_and_a_lost_chunk_stops_the_rollback() {
    let team = Team::on(Kind::Folder);
    let [first, second] = ["a", "b"].map(|it| it.repeat(9000));
    team.put("a", "n", &first);
    command(&team, "tag first").ok();
    team.data("a", "delete n");
    team.shutdown("a");
    team.put("a", "n", &second);
    team.data("a", "delete n");
    leave_only_what_tags_keep(&team);
    let chunks = team.datastore.at("_history/chunks");
    let copies: Vec<_> = chunks.sizes().into_iter().filter(|(_, size)| *size > 0).collect();
    let [(copy, _)] = &copies[..] else { panic!("{copies:?}") };

    chunks.delete(copy);
    let refused = team.command("a", "rollback --to first").run();
    refused.assert_code(1).assert_says("data_blob_damaged");
    assert_eq!(team.data("b", "get n"), "smaller");
    chunks.put(copy, &first);
    rollback(&team, "a", "first");
    assert_eq!(team.data("b", "get n"), first);
}

#[test]
fn a_later_tag_takes_no_chunk_from_an_earlier_one() {
    let team = Team::on(Kind::Folder);
    let large = "a".repeat(9000);
    team.put("a", "large", &large);
    let good = latest(&team);
    team.data("a", "delete large");
    command(&team, "tag later").ok();
    command(&team, "tag earlier").arg(&good).ok();
    command(&team, "tag --delete later").ok();
    leave_only_what_tags_keep(&team);
    rollback(&team, "a", "earlier");
    assert_eq!(team.data("b", "get large"), large);
}

#[test]
fn a_rollback_puts_back_a_lost_chunk_of_a_version_that_it_leaves() {
    let team = Team::on(Kind::Folder);
    let large = "a".repeat(9000);
    team.put("a", "large", &large);
    let good = latest(&team);
    team.put("a", "n", "small");
    team.shutdown("a");
    team.datastore.at("_blobs").clear();
    rollback(&team, "a", &good);
    assert_eq!(team.data("b", "get large"), large);
}

/// Commits in swamp's words, in a turn of checkout `a`.
fn as_swamp(team: &Team, commit: impl FnOnce(&Connection)) {
    let mut turn = team.command("a", "write --stdio").spawn();
    let ready: Value = serde_json::from_str(&turn.next_line()).unwrap();
    let db = Connection::open(team.db("a")).unwrap();
    db.execute("UPDATE partition_heads SET highest_fence = ?", [ready["fence"].as_i64()]).unwrap();
    commit(&db);
    drop(db);
    turn.send_line(r#"{"op":"confirm"}"#);
    turn.next_line();
    turn.close_stdin();
    turn.wait().assert_ok();
}

#[test]
fn swamps_definitions_and_renames_are_rolled_back_but_no_revoked_access() {
    let team = Team::on(Kind::Folder);
    let op = |intent: Value, key: &str, inline: Option<&str>| match inline {
        Some(inline) => {
            vec![json!({ "kind": "put", "intent": intent, "key": key, "inline": inline })]
        }
        None => vec![json!({ "kind": "tombstone", "intent": intent, "key": key })],
    };
    let define = |db: &Connection, name: &str, verb: &str, inline| {
        let intent = json!({ "kind": format!("definition.{verb}"), "definition": { "kind": "model", "name": name } });
        plant_in(
            db,
            "",
            &format!("config--model--{name}"),
            op(intent, &format!("config/{name}.yaml"), inline),
        );
    };
    let grant = |db: &Connection, verb: &str, inline| {
        let intent =
            json!({ "kind": format!("grant.{verb}"), "model": { "type": "grants", "id": ID } });
        plant_in(db, "", &format!("model--grants--{ID}"), op(intent, "grants/ann", inline));
    };
    team.put("a", &format!("n --model {MODEL}"), "one");
    as_swamp(&team, |db| {
        define(db, "edited", "create", Some("b2xk"));
        define(db, "deleted", "create", Some("b2xk"));
        grant(db, "create", Some("b2xk"));
    });
    let good = latest(&team);
    as_swamp(&team, |db| {
        define(db, "edited", "edit", Some("bmV3"));
        define(db, "deleted", "delete", None);
        define(db, "added", "create", Some("bmV3"));
        grant(db, "revoke", None);
        let mut marker = save_ops("n", 2, "");
        marker[2]["metadata"]["lifecycle"] = "deleted".into();
        marker[2]["metadata"]["renamedTo"] = "m".into();
        plant(db, [save_ops("m", 1, "one"), marker].concat());
    });

    team.command("b", "rollback").args(["--to", &good]).ok().assert_says("grants/ann");
    assert_eq!(team.data("b", &format!("get n --model {MODEL}")), "one");
    let log = Connection::open(team.db("b")).unwrap();
    let ops = "SELECT value ->> '$.intent.kind', value ->> 'key', value ->> 'inline'
               FROM commits, json_each(body, '$.ops') WHERE fence = 4 AND partition GLOB 'config*'";
    let expected = [
        "definition.delete|config/added.yaml|",
        "definition.create|config/deleted.yaml|b2xk",
        "definition.edit|config/edited.yaml|b2xk",
    ];
    assert_eq!(query(&log, ops), expected);
    team.data("b", "compact --keep 0");
    assert_eq!(query(&log, "SELECT name, version FROM base_catalog"), ["n|3"]);
    assert_eq!(query(&log, "SELECT * FROM base_forwards"), [""; 0]);
    assert_eq!(query(&log, "SELECT * FROM base_records WHERE record_key GLOB 'grants*'"), [""; 0]);
}

#[test]
fn a_point_of_a_log_ends_at_its_mark() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    let mark = team.head().1["mark"].clone();
    team.put("a", "n", "past the mark");
    team.publish_mark(&mark);
    let point = latest(&team);
    let restored = team.sandbox.restore(Tool::Ours, &team.datastore, &["--at", &point]);
    let piped = format!(
        "{} restore --at {point} -o - {} >piped.db",
        Tool::Ours.path().display(),
        team.datastore.url()
    );
    team.sandbox.command("sh").args(["-c", &piped]).ok();
    for db in [restored, team.sandbox.path("piped.db")] {
        assert_eq!(query(&Connection::open(db).unwrap(), "SELECT count(*) FROM commits"), ["1"]);
    }
    team.put("b", "n", "three");
    rollback(&team, "b", &point);
    assert_eq!(team.data("b", "get n"), "one");
}
