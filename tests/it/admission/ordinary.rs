//! A false refusal is an outage. Each of these starts with no flag.

use super::*;

const MIGRATIONS: [&str; 3] = [
    "ALTER TABLE notes ADD COLUMN seen; CREATE INDEX by_body ON notes(body); PRAGMA user_version = 2",
    "ALTER TABLE notes ADD COLUMN seen; UPDATE notes SET seen = 1",
    "CREATE TABLE new(id INTEGER PRIMARY KEY, kind DEFAULT 'note', body);
     INSERT INTO new(id, body) SELECT id, body FROM notes;
     DROP TABLE notes; ALTER TABLE new RENAME TO notes; VACUUM",
];

/// What an application may do to most of its pages or rows.
fn upheavals(story: &Story) -> Vec<String> {
    let records = if story.size == Size::Large { "DELETE FROM records WHERE id > 2;" } else { "" };
    let delete = format!("{records} DELETE FROM notes WHERE id > 1;");
    vec!["VACUUM".into(), format!("{delete} VACUUM"), delete]
}

#[test]
fn a_restart_after_commits_and_checkpoints() {
    for_each_size(|story| {
        for is_killed in [false, true] {
            for keeps_wal in [false, true] {
                let application = Connection::open(story.path(DB)).unwrap();
                application.execute_batch("SELECT count(*) FROM notes").unwrap();
                let mut replicator = story.start(DB);
                story.commit(DB);
                replicator.ack();
                if is_killed {
                    replicator.kill()
                } else {
                    drop(replicator.stop())
                }
                story.commit(DB);
                story.sql(DB, "DELETE FROM notes WHERE id >= (SELECT max(id) - 1 FROM notes)");
                if !keeps_wal {
                    application.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
                }
                story.assert_admitted(DB);
            }
        }
    });
}

#[test]
fn a_row_that_changes_back_and_forth() {
    let story = Story::new(Size::Tiny);
    let replicator = story.start(DB);
    for state in ["on", "no", "on", "no"] {
        story.sql(DB, &format!("UPDATE notes SET body = '{state}' WHERE id = 1"));
        replicator.ack();
    }
    drop(replicator);
    story.shell("sqlite3 a/app.db 'PRAGMA wal_checkpoint(TRUNCATE)'");
    story.sql(DB, "UPDATE notes SET body = 'on' WHERE id = 1");
    story.assert_admitted(DB);
}

#[test]
fn a_restore_followed_by_migrations() {
    for_each_size(|story| {
        let places = [
            (Tool::Ours, "c/app.db"),
            (Tool::Ours, DB),
            (Tool::Litestream, "c/app.db"),
            (Tool::Litestream, DB),
        ];
        for (turn, (tool, to)) in places.into_iter().cycle().take(6).enumerate() {
            println!("{tool:?} to {to}");
            story.shell(if turn % 3 == 0 { "rm -r a; mkdir a" } else { "rm a/app.db*" });
            story.restore(tool, to, &[]);
            if to != DB {
                story.shell("mv c/app.db a/; rm -r c");
            }
            story.sql(
                DB,
                &MIGRATIONS[turn % 3]
                    .replace("by_body", &format!("by_{turn}"))
                    .replace("seen", &format!("seen{turn}")),
            );
            story.assert_admitted(DB);
            story.steps(DB, 1);
        }
    });
}

#[test]
fn a_switch_from_litestream_and_back() {
    for size in [Size::Tiny, Size::Large] {
        let story = Story::unreplicated(size);
        story.commit(DB);
        for keeps_state in [true, false] {
            let mut litestream = story.sandbox.replicate(Tool::Litestream, DB, &story.replica, "");
            for _ in 0..2 {
                story.commit(DB);
                litestream.ack();
            }
            litestream.stop().assert_ok();
            if !keeps_state {
                story.shell("rm -r a/.app.db-litestream");
            }
            story.commit(DB);
            story.assert_admitted(DB);
        }
    }
}

#[test]
fn a_folder_moved_to_another_disk() {
    for_each_size(|story| {
        story.commit(DB);
        story.sql(DB, "DELETE FROM notes WHERE id >= 3");
        story.shell("cp -R a b; rm -r a");
        story.assert_admitted(OTHER);
    });
}

#[test]
fn a_state_folder_that_is_deleted_or_has_only_its_first_files() {
    for_each_size(|story| {
        for lost in ["", "/origins", "/pages"] {
            for is_touched in [false, true] {
                story.shell(&format!("rm -r a/.app.db-litestream{lost}"));
                if is_touched {
                    story.commit(DB);
                }
                story.assert_admitted(DB);
                story.steps(DB, 1);
            }
        }
    });
}

#[test]
fn a_vacuum_or_a_mass_deletion_watched_or_not() {
    for size in [Size::Tiny, Size::Large] {
        for upheaval in 0..3 {
            for is_watched in [true, false] {
                println!("{size:?}, {upheaval}, watched: {is_watched}");
                let story = Story::new(size);
                let replicator = is_watched.then(|| story.start(DB));
                replicator.iter().for_each(|replicator| _ = replicator.ack());
                story.sql(DB, &upheavals(&story)[upheaval]);
                replicator.into_iter().for_each(|replicator| _ = replicator.ack());
                story.assert_admitted(DB);
            }
        }
    }
}

#[test]
fn a_vacuum_or_a_mass_deletion_with_no_state_folder() {
    for upheaval in 0..3 {
        let story = Story::new(Size::Large);
        story.shell("rm -r a/.app.db-litestream");
        story.sql(DB, &upheavals(&story)[upheaval]);
        story.assert_admitted(DB);
    }
}

#[test]
fn counters_and_sessions_that_all_change_while_stopped() {
    let story = Story::unreplicated(Size::Tiny);
    story.sql(DB, &format!("{TABLES} {}", insert("orders", 60)));
    story.assert_admitted(DB);
    for sql in [
        "UPDATE orders SET body = 1000",
        "UPDATE orders SET body = body + 1",
        &format!("DELETE FROM orders; {}", insert("orders", 60)),
    ] {
        story.sql(DB, sql);
        story.assert_admitted(DB);
    }
}

#[test]
fn a_restore_in_place_followed_by_a_migration_and_ordinary_commits() {
    let story = Story::new(Size::Large);
    story.sql(DB, "UPDATE notes SET body = 'first' WHERE id = 1");
    story.assert_admitted(DB);
    story.shell("rm a/app.db*");
    story.restore(Tool::Litestream, DB, &[]);
    story.sql(DB, "CREATE TABLE new(x); UPDATE notes SET body = 'second' WHERE id = 1");
    story.commit(DB);
    story.assert_admitted(DB);
}

#[test]
fn a_return_from_a_mistyped_replica_path() {
    for_each_size(|story| {
        story.commit(DB);
        let typo = story.sandbox.backend(Kind::Folder);
        story
            .sandbox
            .sidecar(["replicate", "-once", DB, &typo.url()])
            .ok()
            .assert_says("Check the path");
        story.assert_admitted(DB);
    });
}

#[test]
fn a_restore_followed_by_a_migration_that_changes_every_row() {
    let story = Story::unreplicated(Size::Tiny);
    story.sql(DB, &format!("{TABLES} {} {}", insert("orders", 50), insert("other", 1)));
    story.assert_admitted(DB);
    story.sql(DB, &insert("orders", 1));
    story.assert_admitted(DB);
    let migration =
        "UPDATE orders SET body = lower(body); CREATE UNIQUE INDEX by_body ON orders(body)";
    story.restore(Tool::Ours, "c/app.db", &["-txid", "0000000000000002"]);
    story.sql("c/app.db", &format!("{migration}; {}", insert("other", 1)));
    story.assert_refused("c/app.db");
    story.restore(Tool::Ours, OTHER, &[]);
    story.sql(OTHER, migration);
    story.assert_admitted(OTHER);
}

/// A connection that stays open raises the change counter only once, so that shows nothing here.
#[test]
fn a_vacuum_by_a_long_lived_connection_is_not_taken_for_a_backup() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
    app.insert(200);
    let mut replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, "");
    replicator.ack();
    app.insert(1);
    replicator.ack();
    replicator.kill();

    app.execute("DELETE FROM records WHERE id > 195");
    app.checkpoint("RESTART");
    app.execute("VACUUM");
    sandbox.sidecar(["replicate", "-once", "app.db", &replica.url()]).ok();
    sandbox.assert_restores(&app.path, &replica);
}

#[test]
fn a_value_that_is_set_back_in_a_restarted_wal_is_no_sign_of_an_older_copy() {
    let sb = Sandbox::new();
    let replica = sb.backend(Kind::Folder);
    let app = App::open(sb.path("app.db"));
    let replicate = || sb.sidecar(["replicate", "-once", "app.db", &replica.url()]).ok();
    app.execute("CREATE TABLE switch AS SELECT 'off' AS state; CREATE TABLE log(entry)");
    replicate();
    app.execute("UPDATE switch SET state = 'set'");
    replicate();
    assert!(app.checkpoint("RESTART"));
    app.execute("UPDATE switch SET state = 'off'; INSERT INTO log VALUES ('since')");
    replicate();
    sb.assert_restores(&app.path, &replica);
}
