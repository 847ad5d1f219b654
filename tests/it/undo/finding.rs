//! `history`, and the ways to name a point.

use serde_json::json;

use super::*;

#[test]
fn one_command_finds_when_the_rows_went_and_every_listed_point_restores() {
    for kind in Kind::ALL {
        let scene = Scene::new(kind);
        let replicator = scene.replicate(Tool::Ours, NO_COMPACTION);
        let steps = [
            "INSERT INTO notes VALUES (1, 'a')",
            "CREATE TABLE pets(name); INSERT INTO pets VALUES ('cat'), ('dog')",
            "INSERT INTO notes VALUES (2, 'b')",
            "DELETE FROM pets",
            "INSERT INTO notes VALUES (3, 'c')",
        ];
        let states = steps.map(|sql| {
            scene.app.execute(&format!("BEGIN; {sql}; COMMIT"));
            (id(replicator.ack()), scene.rows())
        });
        let before = scene.replica.listing();

        let points = scene.points(&[]);
        let newest: Vec<_> = points.iter().map(|point| text(&point["id"])).take(5).collect();
        assert!(newest.iter().eq(states.iter().rev().map(|state| &state.0)), "{newest:?}");
        assert!(text(&points[0]["author"]).starts_with("copy "));
        assert!(points[0]["changedBytes"].as_u64() > Some(0));
        states.iter().for_each(|(id, rows)| sqlite::assert_rows(rows, scene.restore_at(id)));

        let changes = scene.points(&["--sql", "select count(*) as n from pets"]);
        let shown = |at: usize, key: &str| &changes[at][key];
        assert_eq!(changes.len(), 3, "{changes:#?}");
        assert_eq!([shown(0, "id"), shown(0, "until")], [&states[3].0, &states[4].0]);
        assert_eq!([shown(1, "id"), shown(1, "until")], [&states[1].0, &states[2].0]);
        assert_eq!(
            [shown(0, "result"), shown(1, "result")],
            [&json!([{"n": 0}]), &json!([{"n": 2}])]
        );
        assert_eq!(shown(2, "error"), "no such table: pets");

        let deleted_at = text(shown(0, "time"));
        let counted =
            scene.command("query", &["--at", deleted_at, "select count(*) from pets"]).ok();
        assert_eq!(counted.stdout, "2\n");
        assert!(counted.stderr.contains(&states[2].0), "{counted}");
        assert_eq!(scene.points(&["--since", deleted_at]), points[..2]);
        assert_eq!(scene.points(&["--since", "2h"]), points);
        assert_eq!(scene.replica.listing(), before);
    }
}

#[test]
fn a_point_that_cannot_be_had_is_an_error_that_changes_nothing() {
    let scene = Scene::new(Kind::Folder);
    let ids = [1, 2, 3].map(|n| scene.upload(&format!("INSERT INTO notes VALUES ({n}, 'x')")));
    scene
        .sandbox
        .sidecar(["replicate", "-once", "-force-snapshot", "app.db", &scene.replica.url()])
        .ok();
    let lost = scene.points(&[]).into_iter().find(|point| point["id"] == *ids[1]).unwrap();
    let keys = scene.replica.keys().into_iter();
    keys.filter(|key| {
        key.contains(&ids[1]) || !(key.starts_with("ltx/0/") || key.starts_with("ltx/9/"))
    })
    .for_each(|key| scene.replica.delete(&key));
    let (before, rows) = (scene.replica.listing(), scene.rows());

    let gaps = &scene.command("history", &["--json"]).ok().json()["gaps"];
    assert_eq!([&gaps[0]["after"], &gaps[0]["before"]], [&ids[0], &ids[2]], "{gaps}");
    let cases = [
        ("1 day ago", 1, "the oldest point is 0000000000000001"),
        (&ids[1], 1, "no longer restores"),
        (text(&lost["time"]), 1, "is not known"),
        ("00000000000000ff", 1, "has no point"),
        ("befor-lunch", 1, "there is no tag"),
        ("2026-01-31 14:05", 2, "no time zone"),
    ];
    for (point, status, cause) in cases {
        let commands = [
            scene.command("query", &["--at", point, "select 1"]),
            scene.command("diff", &[point]),
            scene.command("tag", &["name", point]),
            scene.rollback(point),
        ];
        for command in commands {
            command.run().assert_code(status).assert_says(cause);
        }
        let restore = ["restore", "-o", "old.db", "--at", point, &scene.replica.url()];
        scene.sandbox.sidecar(restore).run().assert_code(1).assert_says(cause);
    }
    assert!(scene.replica.listing() == before && scene.rows() == rows);
    assert!(!scene.sandbox.path("old.db").exists());

    let mistyped = scene.sandbox.sidecar(["history", "--replica", "nowhere"]).run();
    mistyped.assert_code(1).assert_says("replica_empty");
    assert!(!scene.sandbox.path("nowhere").exists());
}
