//! Each of these would bury commits that the replica has.

use super::*;

#[test]
fn a_new_database_beside_the_old_state_folder_is_refused() {
    for commits in [1, 5] {
        for_each_size(|story| {
            story.shell("rm a/app.db*");
            (0..commits).for_each(|_| story.commit(DB));
            story.assert_refused(DB);
        });
    }
}

#[test]
fn a_new_database_with_the_same_first_rows_is_refused() {
    let story = Story::unreplicated(Size::Tiny);
    let seed =
        "CREATE TABLE migrations(name); INSERT INTO migrations VALUES ('0001_create_the_notes')";
    story.sql(DB, seed);
    story.steps(DB, 3);
    story.shell("rm -r a");
    story.sql(DB, seed);
    story.commit(DB);
    story.assert_refused(DB);
    story.sql(DB, "CREATE TABLE of_a_later_version(x)");
    story.assert_refused(DB);
}

#[test]
fn an_unrelated_database_is_refused_however_it_got_there() {
    for how in ["cp b/app.db a/app.db", "mv b/app.db a/app.db", "rm -r a; mv b a"] {
        let story = Story::new(Size::Large);
        App::open(story.path(OTHER)).grow_to(900_000);
        story.shell(how);
        story.assert_refused(DB);
    }
}

#[test]
fn an_old_primary_is_caught_up_if_untouched() {
    for has_state in [true, false] {
        for_each_size(|story| {
            story.restore(Tool::Ours, OTHER, &[]);
            story.steps(OTHER, 3);
            if !has_state {
                story.shell("rm -r a/.app.db-litestream");
            }
            story.assert_caught_up(DB);
            assert_eq!(story.kept_copies(DB).len(), usize::from(!has_state));
        });
    }
}

#[test]
fn an_old_primary_is_caught_up_after_its_state_has_expired() {
    for_each_size(|story| {
        story.restore(Tool::Ours, OTHER, &[]);
        story.steps(OTHER, 2);
        story.once(OTHER, &["-force-snapshot"]).assert_ok();
        let mut expired: Vec<_> = (0..10).flat_map(|level| story.replica.ltx_keys(level)).collect();
        let newest =
            expired.iter().map(|key| key.rsplit('-').next().unwrap().to_owned()).max().unwrap();
        expired.retain(|key| !key.ends_with(&newest));
        expired.iter().for_each(|key| story.replica.delete(key));
        let rows = sqlite::rows(story.path(DB));
        story.assert_caught_up(DB);
        assert!(story.kept_copies(DB) == [rows]);
    });
}

#[test]
fn an_old_primary_with_commits_of_its_own_is_refused_until_it_is_restored() {
    for has_state in [true, false] {
        for_each_size(|story| {
            story.restore(Tool::Ours, OTHER, &[]);
            story.steps(OTHER, 1);
            (0..3).for_each(|_| story.commit(DB));
            if !has_state {
                story.shell("rm -r a/.app.db-litestream");
            }
            story.assert_refused(DB);

            let rows = sqlite::rows(story.path(DB));
            story.restore(Tool::Ours, DB, &["-force"]);
            assert!(story.kept_copies(DB) == [rows]);
            story.commit(DB);
            story.assert_admitted(DB);
        });
    }
}

#[test]
fn a_deploy_that_overlaps_buries_no_commit() {
    for tool in [Tool::Ours, Tool::Litestream] {
        for is_touched in [false, true] {
            for_each_size(|story| {
                story.restore(tool, OTHER, &[]);
                story.steps(DB, 1);
                if is_touched {
                    story.sql(OTHER, "ALTER TABLE notes ADD COLUMN seen");
                    story.commit(OTHER);
                    story.assert_refused(OTHER);
                } else {
                    story.assert_caught_up(OTHER);
                }
            });
        }
    }
}

#[test]
fn an_overlap_is_refused_even_where_both_sides_wrote_only_the_same_row() {
    let story = Story::new(Size::Tiny);
    story.restore(Tool::Ours, OTHER, &["-if-db-not-exists"]);
    story.assert_admitted(OTHER);
    story.sql(DB, "UPDATE notes SET body = 'first' WHERE id = 1");
    story.assert_admitted(DB);
    story.sql(OTHER, "UPDATE notes SET body = 'second' WHERE id = 1");
    story.assert_refused(OTHER);
}

#[test]
fn of_two_copies_of_a_folder_one_stops() {
    for_each_size(|story| {
        story.shell("cp -a a b");
        let (first, second) = (story.start(DB), story.start(OTHER));
        assert_eq!(first.ack(), second.ack());
        let node =
            |db: &str| fs::read(story.path(db).with_file_name(".app.db-litestream/node")).unwrap();
        assert_ne!(node(DB), node(OTHER));

        story.commit(DB);
        first.ack();
        story.commit(OTHER);
        assert!(second.try_ack(30).is_err());
        second.wait_for_log("another writer");
        drop(second);
        assert!(story.latest() == sqlite::rows(story.path(DB)));
        story.assert_refused(OTHER);
    });
}

#[test]
fn an_older_file_put_back_while_stopped_is_caught_up_and_kept() {
    for how in ["cp", "mv"] {
        for_each_size(|story| {
            story.shell("cp a/app.db older");
            let older = sqlite::rows(story.path(DB));
            story.steps(DB, 2);
            story.shell(&format!("{how} older a/app.db"));
            story.assert_caught_up(DB);
            assert!(story.kept_copies(DB) == [older]);
        });
    }
}

#[test]
fn an_older_file_put_back_and_written_to_is_refused() {
    let cases = [
        (Size::Tiny, "cp a/app.db older", "mv"),
        (Size::Tiny, "sqlite3 a/app.db 'VACUUM INTO \"older\"'", "cp"),
        (Size::Large, "sqlite3 a/app.db '.backup older'", "cp"),
        (Size::Large, "cp a/app.db older", "cp"),
        (Size::Large, "cp a/app.db older", "mv"),
    ];
    for (size, save, how) in cases {
        println!("{size:?}: {save}, {how}");
        let story = Story::new(size);
        story.shell(save);
        story.steps(DB, 2);
        story.shell(&format!("{how} older a/app.db"));
        story.commit(DB);
        story.assert_refused(DB);
        // The pages that gave it away are soon written again.
        story.sql(DB, "VACUUM");
        story.assert_refused(DB);
    }
}

#[test]
fn an_older_file_put_back_while_running_is_refused() {
    for how in ["cp", "mv"] {
        for_each_size(|story| {
            story.shell("cp a/app.db older");
            story.steps(DB, 2);
            let (latest, mut replicator) = (story.latest(), story.start(DB));
            replicator.ack();
            story.shell(&format!("rm -f a/app.db-wal a/app.db-shm; {how} older a/app.db"));
            story.commit(DB);
            assert!(replicator.try_ack(30).is_err());
            replicator.wait_for_log("-allow-bury");
            replicator.kill();
            story.assert_refused(DB);
            assert!(story.latest() == latest);
        });
    }
}

#[test]
fn a_restore_to_an_earlier_point_is_neither_undone_nor_replicated_unasked() {
    for_each_size(|story| {
        story.restore(Tool::Ours, DB, &["-force", "-txid", "0000000000000002"]);
        story.assert_refused(DB);
        story.once(DB, &["-allow-bury"]).assert_ok();
        assert!(story.latest() == sqlite::rows(story.path(DB)));
        story.commit(DB);
        story.assert_admitted(DB);
    });
}

#[test]
fn a_database_is_not_caught_up_from_the_replica_of_another() {
    for_each_size(|story| {
        let elsewhere = story.sandbox.backend(Kind::Folder);
        story.commit(OTHER);
        story.sandbox.sidecar(["replicate", "-once", OTHER, &elsewhere.url()]).ok();
        story.assert_refused(OTHER);
    });
}

#[test]
fn a_backup_from_the_middle_of_one_upload_is_refused() {
    for (is_first_upload, loses_state) in [(true, false), (false, false), (false, true)] {
        let story = Story::unreplicated(Size::Tiny);
        story.sql(DB, &format!("{TABLES} {}", insert("orders", 5)));
        if !is_first_upload {
            story.assert_admitted(DB);
        }
        story.sql(DB, &insert("orders", 500));
        story.shell("cp a/app.db older");
        story.sql(DB, &insert("orders", 3));
        story.assert_admitted(DB);
        story.shell(if loses_state {
            "rm -r a/.app*; mv older a/app.db"
        } else {
            "mv older a/app.db"
        });
        story.assert_refused(DB);
    }
}

#[test]
fn a_new_database_is_refused_although_it_has_the_newest_row_and_most_others() {
    for loss in ["rm a/app.db*", "rm -r a"] {
        let story = Story::unreplicated(Size::Tiny);
        let seeds = format!(
            "{TABLES} {}",
            insert("other", 200).replace("hex(randomblob(30))", "'country number ' || i")
        );
        let boot = "INSERT INTO other(body) VALUES ('started by version 1.2.3 of the application')";
        story.sql(DB, &format!("{seeds} {}", insert("orders", 90)));
        story.assert_admitted(DB);
        story.sql(DB, boot);
        story.assert_admitted(DB);
        story.shell(loss);
        story.sql(DB, &format!("{seeds} {boot}"));
        story.assert_refused(DB);
    }
}

#[test]
fn an_old_primary_is_refused_although_it_has_made_the_last_commit_too() {
    let story = Story::unreplicated(Size::Tiny);
    story.sql(DB, TABLES);
    story.assert_admitted(DB);
    story.restore(Tool::Ours, OTHER, &[]);
    let daily = "INSERT INTO other(body) VALUES ('the report of the second of January')";
    for sql in [&insert("orders", 3), daily] {
        story.sql(OTHER, sql);
        story.assert_admitted(OTHER);
    }
    story.sql(DB, &format!("{daily}; {}", insert("orders", 9)));
    story.assert_refused(DB);
}

#[test]
fn a_migration_that_empties_one_table_does_not_excuse_the_rows_of_another() {
    for migration in ["DROP TABLE other; CREATE TABLE new(x)", "DELETE FROM other"] {
        let story = Story::unreplicated(Size::Tiny);
        story.sql(DB, &format!("{TABLES} {} {}", insert("orders", 100), insert("other", 300)));
        story.assert_admitted(DB);
        story.restore(Tool::Ours, OTHER, &[]);
        story.sql(DB, &insert("orders", 5));
        story.assert_admitted(DB);
        story.sql(OTHER, &format!("{migration}; {}", insert("orders", 1)));
        story.assert_refused(OTHER);
    }
}

#[test]
fn a_folder_unpacked_from_a_backup_and_written_to_is_refused() {
    let story = Story::new(Size::Tiny);
    story.shell("tar cf backup.tar a");
    story.sql(DB, "UPDATE notes SET body = 'paid' WHERE id = 1");
    story.assert_admitted(DB);
    story.shell("mv a/app.db was-there; tar xf backup.tar");
    story.sql(DB, "UPDATE notes SET body = 'late' WHERE id = 1");
    story.assert_refused(DB);
}

#[test]
fn a_running_sidecar_does_not_mend_a_replica_that_another_database_has_refilled() {
    let story = Story::new(Size::Tiny);
    let replicator = story.sandbox.replicate(Tool::Ours, DB, &story.replica, "l0-retention: 1ms");
    replicator.ack();
    replicator.signal(Signal::SIGSTOP);
    story.replica.keys().iter().for_each(|key| story.replica.delete(key));
    App::open(story.path(OTHER)).insert(300);
    story.assert_admitted(OTHER);
    replicator.signal(Signal::SIGCONT);
    story.commit(DB);
    assert!(replicator.try_ack(30).unwrap_err().contains("another writer"));
    assert!(story.latest() == sqlite::rows(story.path(OTHER)));
}

#[test]
fn the_application_waits_for_a_catch_up_that_fails_at_first() {
    let story = Story::new(Size::Tiny);
    story.restore(Tool::Ours, OTHER, &[]);
    story.steps(OTHER, 2);
    let writer = Connection::open(story.path(DB)).unwrap();
    writer.execute_batch("BEGIN IMMEDIATE").unwrap();
    let application = "sqlite3 a/app.db \"SELECT 'found ' || count(*) FROM notes\"";
    let mut sidecar = story
        .sandbox
        .sidecar(["replicate", "-exec", application, DB, &story.replica.url()])
        .spawn();
    sidecar.wait_for_log("replication is stalled");
    drop(writer);
    sidecar.wait().assert_ok().assert_says("found 5");
}

#[test]
fn a_deletion_that_looks_like_an_older_copy_is_tagged_or_with_few_rows_refused() {
    let delete_all = |rows_a_time: usize| {
        let sb = Sandbox::new();
        let url = sb.backend(Kind::Folder).url();
        let sql = |db, sql: &str| sb.command("sqlite3").args([db, sql]).ok().stdout;
        let replicate = || sb.sidecar(["replicate", "-once", "app.db", &url]);
        sql("app.db", "CREATE TABLE t(body); CREATE TABLE settings AS SELECT hex(randomblob(40))");
        for _ in 0..2 {
            sql("app.db", &"INSERT INTO t VALUES (hex(randomblob(1200)));".repeat(rows_a_time));
            replicate().ok();
        }
        sql("app.db", ".backup copy.db");
        std::fs::remove_dir_all(sb.path(".app.db-litestream")).unwrap();
        sql("app.db", "DELETE FROM t");
        let output = replicate().run();
        (sb, url, output)
    };
    delete_all(2).2.assert_code(1).assert_says("would bury");
    let (sb, url, output) = delete_all(30);
    output.assert_code(0).assert_says("In case it is an older copy");

    let tags = sb.sidecar(["tag", "--replica", &url]).ok().stdout;
    let tag = tags.split_whitespace().find(|it| it.starts_with("before-")).expect(&tags);
    sb.sidecar(["restore", "-at", tag, "-o", "replaced.db", &url]).ok();
    assert_same_rows(sb.path("copy.db"), sb.path("replaced.db"));
}
