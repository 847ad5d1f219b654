//! `tag`, and the tag that `-allow-bury` leaves.

use super::*;

const NO_RETENTION: &str = "
levels: [{interval: 50ms}]
snapshot: {interval: 50ms, retention: 50ms}
l0-retention: 50ms
l0-retention-check-interval: 50ms";

#[test]
fn a_tag_outlives_retention_until_it_is_deleted() {
    for kind in Kind::ALL {
        let mut scene = Scene::new(kind);
        scene.app.insert(50);
        scene.upload("");
        let (old, rows) = (scene.upload("INSERT INTO notes VALUES (1, 'first')"), scene.rows());
        scene.command("tag", &["v1.0"]).ok().assert_says(&old);
        scene.command("tag", &["v1.0", &old]).ok();

        let mut replicator = scene.replicate(Tool::Ours, NO_RETENTION);
        wait_until("the point to expire", || {
            scene.app.step();
            replicator.ack();
            let plan = ["restore", "-dry-run", "-o", "x", "-txid", &old, &scene.replica.url()];
            !scene.sandbox.sidecar(plan).run().status.success()
        });
        replicator.stop().assert_ok();

        let oldest = scene.points(&["--sql", "select max(id) from records"]).pop().unwrap();
        assert_eq!((text(&oldest["id"]), text(&oldest["tags"][0])), (&*old, "v1.0"));
        sqlite::assert_rows(&rows, scene.restore_at("v1.0"));
        sqlite::assert_rows(&rows, scene.restore_at(&old));
        assert_same_rows(
            &scene.app.path,
            scene.sandbox.restore(Tool::Litestream, &scene.replica, &[]),
        );
        scene.command("tag", &["v1.0"]).run().assert_code(1).assert_says("tag_exists");
        let listed = scene.command("tag", &["list", "--json"]).ok().json();
        assert!(listed["tags"][0]["name"] == "v1.0" && listed["tags"][0]["expires"].is_null());

        scene.command("tag", &["--delete", "v1.0"]).ok();
        assert!(!scene.replica.keys().iter().any(|key| key.contains("_tags")));
        scene.command("tag", &["delete", "v1.0"]).run().assert_code(1).assert_says("tag_unknown");
        scene.command("query", &["--at", &old, "select 1"]).run().assert_says("point_expired");
    }
}

#[test]
fn a_name_that_would_mean_something_else_is_refused() {
    let scene = Scene::new(Kind::Folder);
    scene.upload("");
    let before = scene.replica.listing();
    for name in ["latest", "yesterday", "2026", "a/b", "../x", "a b", "", "é", "delete"] {
        scene.command("tag", &[name]).run().assert_code(2);
    }
    assert_eq!(scene.replica.listing(), before);
}

#[test]
fn what_allow_bury_replaces_is_tagged_for_thirty_days() {
    let mut scene = Scene::new(Kind::Folder);
    scene.app.insert(100);
    let (buried, rows) = (scene.upload(""), scene.rows());
    App::open(scene.sandbox.path("other.db")).insert(1);
    let bury = ["replicate", "-once", "-allow-bury", "other.db", &scene.replica.url()];
    let name = format!("before-bury-{buried}");
    scene.sandbox.sidecar(bury).ok().assert_says(&name);

    let tag = &scene.command("tag", &["--json"]).ok().json()["tags"][0];
    let time = |key| text(&tag[key]).parse::<jiff::Timestamp>().unwrap();
    assert_eq!(time("expires").duration_since(time("created")).as_hours(), 30 * 24);
    let keys = scene.replica.keys().into_iter();
    keys.filter(|key| key.starts_with("ltx/")).for_each(|key| scene.replica.delete(&key));
    sqlite::assert_rows(&rows, scene.restore_at(&name));
}

#[test]
fn a_tag_restored_over_the_database_is_not_taken_for_a_copy_that_is_behind() {
    let mut scene = Scene::new(Kind::Folder);
    scene.upload("INSERT INTO notes VALUES (1, 'a')");
    scene.command("tag", &["good"]).ok();
    let rows = scene.rows();
    scene.upload("INSERT INTO notes VALUES (2, 'b')");
    scene.app = App::open(scene.sandbox.path("unused.db"));

    let url = scene.replica.url();
    scene.sandbox.sidecar(["restore", "-force", "-at", "good", "-o", "app.db", &url]).ok();
    let started = scene.sandbox.sidecar(["replicate", "-once", "app.db", &url]).run();
    started.assert_code(1).assert_says("was restored to the earlier TXID");
    sqlite::assert_rows(&rows, scene.sandbox.path("app.db"));
}
