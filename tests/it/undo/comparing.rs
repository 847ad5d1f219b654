//! `diff`.

use serde_json::json;

use super::*;

#[test]
fn it_counts_and_lists_what_differs_in_every_kind_of_table() {
    let scene = Scene::new(Kind::Folder);
    scene.app.connection.create_collation("own", |a, b| b.cmp(a)).unwrap();
    let old = scene.upload(
        r#"INSERT INTO notes VALUES (1, 'kept'), (2, 'edited'), (3, 'deleted');
        CREATE TABLE keyed(k TEXT PRIMARY KEY, v COLLATE NOCASE);
        INSERT INTO keyed VALUES ('moved', 1), ('case', 'a'), ('type', 1), (NULL, 1), (NULL, 2);
        CREATE TABLE pairs(a, b, v, PRIMARY KEY (b, a)) WITHOUT ROWID;
        INSERT INTO pairs VALUES (1, 1, NULL), (1, 2, x'00');
        CREATE TABLE "odd "" name"(rowid, x); INSERT INTO "odd "" name" VALUES (7, 1), (7, 1);
        CREATE TABLE collated(k TEXT COLLATE own PRIMARY KEY, v); INSERT INTO collated VALUES ('a', 1);
        CREATE TABLE widened(id INTEGER PRIMARY KEY); INSERT INTO widened VALUES (1), (2);
        CREATE TABLE dropped(x); INSERT INTO dropped VALUES (1), (2);
        CREATE VIRTUAL TABLE search USING fts5(body); INSERT INTO search VALUES ('same')"#,
    );
    let new = scene.upload(
        r#"UPDATE notes SET body = 'it''s new' WHERE id = 2; DELETE FROM notes WHERE id = 3;
        INSERT INTO notes VALUES (4, 'added');
        REPLACE INTO keyed VALUES ('moved', 1), ('case', 'A'), ('type', 1.0);
        UPDATE pairs SET v = 0 WHERE b = 1; INSERT INTO pairs VALUES (2, 1, NULL);
        DELETE FROM "odd "" name" WHERE _rowid_ = 1;
        UPDATE collated SET v = 2;
        ALTER TABLE widened ADD COLUMN extra; UPDATE widened SET extra = 1 WHERE id = 2;
        DROP TABLE dropped; CREATE TABLE created(x); INSERT INTO created VALUES (1);
        DROP INDEX records_by_key; PRAGMA user_version = 3"#,
    );
    let diff = scene.command("diff", &["--json", &old]).ok().json();
    let fields = |list: &str, names: &[&str]| -> Vec<Value> {
        let items = diff[list].as_array().unwrap().iter();
        items.map(|item| names.iter().map(|&name| item[name].clone()).collect()).collect()
    };
    assert_eq!([&diff["from"]["id"], &diff["to"]["id"]], [&old, &new]);
    let tables = json!([
        ["collated", 0, 1, 0],
        ["created", 1, 0, 0],
        ["dropped", 0, 0, 2],
        ["keyed", 0, 2, 0],
        ["notes", 1, 1, 1],
        ["odd \" name", 0, 0, 1],
        ["pairs", 1, 1, 0],
        ["widened", 0, 1, 0],
    ]);
    assert_eq!(json!(fields("tables", &["name", "added", "changed", "removed"])), tables);
    let schema = json!([
        ["removed", "records_by_key"],
        ["changed", "user_version"],
        ["added", "created"],
        ["removed", "dropped"],
        ["changed", "widened"],
    ]);
    assert_eq!(json!(fields("schema", &["change", "name"])), schema);

    let listed = scene.command("diff", &["--rows", &old, &new]).ok().stdout;
    let notes = "- notes (2, 'edited')\n+ notes (2, 'it''s new')\n- notes (3, 'deleted')\n+ notes (4, 'added')\n";
    assert!(listed.contains(notes), "{listed}");
    assert!(listed.contains("- widened (2)\n+ widened (2, 1)\n"), "{listed}");
    let lines = scene.command("diff", &["--rows", "--json", &new, &old]).ok().stdout;
    let lines: Vec<Value> = lines.lines().map(|line| line.parse().unwrap()).collect();
    let back = json!({"change": "added", "table": "notes", "old": null, "new": {"id": 3, "body": "deleted"}});
    assert!(lines.contains(&back), "{lines:#?}");
    scene.command("diff", &[&new]).ok().assert_says("No row differs");
}
