//! Ordinary mistakes around turns. None of them loses a commit, and no ordinary use is refused.

use serde_json::json;

use super::killed_writers::{kill_both, serving};
use super::*;

const PUBLISH: &[&str] = &["--local-changes=publish"];
pub(super) const DISCARD: &[&str] = &["--local-changes=discard"];

#[track_caller]
pub(super) fn assert_changes_refused(sb: &Sandbox, datastore: &Backend, says: &[&str]) {
    // The second try must not take the first for a turn that may have committed.
    for _ in 0..2 {
        let refused = add(sb, "a", datastore, "refused").run();
        refused
            .assert_code(1)
            .assert_says("Code: local_changes")
            .assert_says("nothing was written");
        for words in says {
            refused.assert_says(words);
        }
    }
}

on_every_backend!(a_used_copy_refuses_an_empty_replica_and_creates_nothing);
fn a_used_copy_refuses_an_empty_replica_and_creates_nothing(kind: Kind) {
    let sb = Sandbox::new();
    let backend = sb.backend(kind);
    let (datastore, typo) = (backend.at("team"), backend.at("taem"));
    add(&sb, "a", &datastore, "one").ok();
    assert_eq!(words(&sb, "reader", &datastore), "one");
    for (verb, checkout) in [("write", "a"), ("read", "a"), ("write", "reader"), ("read", "reader")]
    {
        let refused = sb.on_copy(verb, db(checkout), &typo).args(["--", "echo", "ran"]).run();
        refused.assert_code(1).assert_says("Code: datastore_empty").assert_says("--new-datastore");
        assert!(refused.stderr.contains("team") && refused.stdout.is_empty(), "{refused}");
    }
    assert_eq!(typo.keys(), [""; 0]);
    assert!(kind != Kind::Folder || !typo.folder().exists());

    // The flag is no use in a script, where it would disarm the guard.
    let new = ["--new-datastore"];
    write_nothing(&sb, "a", &datastore, &new).run().assert_code(1).assert_says("datastore_exists");
    write_nothing(&sb, "reader", &typo, &new).ok();
    assert_eq!(words(&sb, "b", &typo), "one");

    for verb in ["write", "read"] {
        let refused = sb.on_copy(verb, db("a"), &typo).args(["--", "true"]).run();
        refused.assert_code(1).assert_says("Code: copy_of_another_datastore").assert_says("team");
    }
    assert!(kept_copies(&sb, "a").is_empty());
}

#[test]
fn an_older_file_that_is_copied_over_the_database_is_published_only_on_request() {
    for sidecar_runs in [false, true] {
        let sb = Sandbox::new();
        let datastore = sb.backend(Kind::Folder);
        add(&sb, "a", &datastore, "one").ok();
        let old = sqlite::image(sb.path(db("a")));
        let put_back = || {
            if !sidecar_runs {
                shut_down(&sb, "a");
                sql(&sb, db("a"), "PRAGMA wal_checkpoint(TRUNCATE)");
                return fs::write(sb.path(db("a")), &old).unwrap();
            }
            sb.write_file("old.db", &old);
            sql(&sb, db("a"), ".restore old.db");
        };
        add(&sb, "a", &datastore, "two").ok();
        put_back();
        assert_changes_refused(
            &sb,
            &datastore,
            &["outside any turn", "table t has 1 rows where 2"],
        );
        let read = sb.read_sql(db("a"), &datastore, "SELECT x FROM t").run();
        read.assert_code(1).assert_says("local_changes").assert_says("move the file away");
        assert_eq!(read.stdout, "");
        assert_eq!(words(&sb, "b", &datastore), "one two");

        write_nothing(&sb, "a", &datastore, DISCARD).ok().assert_says("kept in");
        assert_eq!(
            (words(&sb, "a", &datastore), kept_words(&sb, "a")),
            ("one two".into(), vec!["one".into()])
        );
        assert_eq!(lineages(&datastore).len(), 1);

        put_back();
        write_nothing(&sb, "a", &datastore, PUBLISH).ok();
        assert_eq!(words(&sb, "b", &datastore), "one");
    }
}

#[test]
fn a_change_under_read_is_refused_by_the_next_write() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    add(&sb, "b", &datastore, "one").ok();
    sb.read_sql(db("a"), &datastore, "UPDATE t SET x = 'oops'").ok();
    assert_changes_refused(&sb, &datastore, &["table t has changed rows"]);
    sql(&sb, db("a"), "UPDATE t SET x = 'one'; CREATE INDEX half_done ON t(x)");
    assert_changes_refused(&sb, &datastore, &["its schema has changed"]);
    write_nothing(&sb, "a", &datastore, DISCARD).ok();
    assert_eq!(sql(&sb, db("a"), "SELECT name FROM sqlite_schema"), "t");
}

#[test]
fn what_changes_no_row_is_not_refused() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    // The sqlite3 shell has this collation and this function, and the library has neither.
    let unusual =
        "CREATE TABLE u(k COLLATE uint PRIMARY KEY) WITHOUT ROWID; INSERT INTO u VALUES('a1');
                   CREATE TABLE g(x, y AS (decimal(x))); INSERT INTO g VALUES(1)";
    sb.write_sql(db("b"), &datastore, &format!("{unusual}; {}", add_sql("0"))).ok();
    assert_eq!(words(&sb, "a", &datastore), "0");
    let run = |text: &str| drop(sql(&sb, db("a"), text));
    let remove = |name: &str| {
        shut_down(&sb, "a");
        sb.command("rm").args(["-r", name]).ok();
    };
    let events: [&dyn Fn(); 7] = [
        &|| remove("a/.app.db-litestream"),
        &|| run("PRAGMA wal_checkpoint(PASSIVE)"),
        &|| run("VACUUM; ANALYZE"),
        &|| run("CREATE TABLE _litestream_seq(id, seq); INSERT INTO _litestream_seq VALUES(1, 1)"),
        &|| drop(sb.command("touch").arg(db("a")).ok()),
        &|| remove("a/.app.db-replication/ties.json"),
        &|| {
            let (mut write, command) = serving(&sb, &datastore, "0s", "SELECT 1 WHERE 0", "");
            kill_both(&mut write, command);
        },
    ];
    for (number, event) in (1..).zip(events) {
        event();
        assert_eq!(add(&sb, "a", &datastore, &number.to_string()).ok().stderr, "");
    }
    run("VACUUM");
    shut_down(&sb, "a");
    assert_eq!(add(&sb, "b", &datastore, "8").ok().stderr, "");
    assert_eq!(words(&sb, "c", &datastore), "0 1 2 3 4 5 6 7 8");
    assert_eq!(lineages(&datastore).len(), 1);
}

/// Leaves in `ties.json` only the fields that 0.1.0 wrote.
fn as_the_first_release_left_it(sb: &Sandbox, checkout: &str) {
    let path = sb.path(format!("{checkout}/.app.db-replication/ties.json"));
    let ties: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, json!({"starts": ties["starts"], "covered": ties["covered"]}).to_string())
        .unwrap();
}

#[test]
fn commits_whose_confirmation_failed_go_out_unasked_also_from_the_first_release() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "b", &datastore, "0").ok();
    assert_eq!(words(&sb, "a", &via), "0");
    as_the_first_release_left_it(&sb, "a");
    add(&sb, "a", &via, "1").ok();

    for (word, by_first_release) in [("2", false), ("3", true)] {
        let denied = proxy.rule(When::upload().path("head-"), Fault::Status(403));
        add(&sb, "a", &via, word).run().assert_code(75).assert_says("replication_unconfirmed");
        drop(denied);
        shut_down(&sb, "a");
        sql(&sb, db("a"), "PRAGMA wal_checkpoint(TRUNCATE)");
        if by_first_release {
            as_the_first_release_left_it(&sb, "a");
        }
        write_nothing(&sb, "a", &via, &[]).ok();
        assert!(words(&sb, "b", &datastore).ends_with(word));
    }

    as_the_first_release_left_it(&sb, "a");
    sql(&sb, db("a"), "DELETE FROM t");
    assert_changes_refused(&sb, &via, &["table t has 0 rows where 4"]);
}

#[test]
fn a_failed_command_is_told_whether_its_commits_were_published() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let fail = |checkout, sql: &str| {
        sb.write_sql(db(checkout), &datastore, &format!("{sql}; SELECT no_such_column")).run()
    };
    fail("a", &add_sql("one")).assert_code(1).assert_says("the commits were published");
    for checkout in ["a", "b"] {
        let failed = fail(checkout, LIST_SQL);
        assert!(failed.stdout == "one\n" && !failed.stderr.contains("published"), "{failed}");
    }
}

#[tokio::test]
async fn a_hangup_ends_lineage_choose_with_its_lease_released() {
    // The suite may run under nohup. Children inherit an ignored signal, but not a handled one.
    let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    let sb = Sandbox::new();
    let (proxy, via) = sb.backend(Kind::S3).proxied();
    add(&sb, "a", &via, "one").ok();
    shut_down(&sb, "a");
    via.put("_control/lineage/000000000009/kept.json", "{}");
    let download = proxy.rule(When::download().path(".ltx"), Fault::HoldBefore);
    let mut choose = operate(&sb, "lineage choose 1", &via).spawn();
    download.wait_hit();
    choose.signal(Signal::SIGHUP);
    choose.wait().assert_code(129);
    assert!(via.get("_control/writer/released-000000000010").is_some());
}

fn copy_folder(sb: &Sandbox, from: impl AsRef<Path>, to: &str) {
    sb.command("cp").arg("-a").arg(from.as_ref()).arg(to).ok();
}

/// As a disk's snapshot does: the database keeps its inode.
fn put_checkout_back(sb: &Sandbox, image: &[u8], records: Option<&str>) {
    sql(sb, db("a"), "PRAGMA wal_checkpoint(TRUNCATE)");
    fs::write(sb.path(db("a")), image).unwrap();
    if let Some(saved) = records {
        let script = r#"rm -r a/.app.db-* && cp -a "$0"/.app.db-* a"#;
        sb.command("sh").args(["-c", script, saved]).ok();
    }
}

#[test]
fn uploads_that_the_writers_own_copy_has_lost_are_kept() {
    for records in [None, Some("saved")] {
        let sb = Sandbox::new();
        let datastore = sb.backend(Kind::Folder);
        add(&sb, "a", &datastore, "one").ok();
        shut_down(&sb, "a");
        copy_folder(&sb, "a", "saved");
        let image = sqlite::image(sb.path(db("a")));
        let (mut write, command) = serving(&sb, &datastore, "0s", &add_sql("uploaded"), "");
        kill_both(&mut write, command);
        shut_down(&sb, "a");

        put_checkout_back(&sb, &image, records);
        add(&sb, "a", &datastore, "two").ok().assert_says("lineage export 1");
        assert_eq!(
            [exported(&sb, &datastore, "1"), words(&sb, "b", &datastore)],
            ["one uploaded", "one two"]
        );
    }
}

#[test]
fn a_copy_that_is_ahead_of_a_datastore_and_writer_that_were_put_back_buries_nothing() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    copy_folder(&sb, "a", "saved");
    copy_folder(&sb, datastore.folder(), "store");
    let image = sqlite::image(sb.path(db("a")));
    // One reader is left at the TXID and fence that are used again, and one past them.
    for (word, reader) in [("two", "level"), ("three", "past")] {
        add(&sb, "a", &datastore, word).ok();
        sb.on_copy("read", db(reader), &datastore).ok();
    }
    shut_down(&sb, "a");
    fs::remove_dir_all(datastore.folder()).unwrap();
    fs::rename(sb.path("store"), datastore.folder()).unwrap();
    put_checkout_back(&sb, &image, Some("saved"));

    add(&sb, "a", &datastore, "acknowledged").ok();
    assert_eq!(words(&sb, "past", &datastore), "one acknowledged");
    add(&sb, "level", &datastore, "last").ok();
    assert_eq!(words(&sb, "new", &datastore), "one acknowledged last");
    assert_eq!(
        [kept_words(&sb, "level"), kept_words(&sb, "past")],
        [["one two"], ["one two three"]]
    );
}

#[test]
fn the_wal_of_a_copy_that_was_moved_away_is_kept() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    let shell = sb.command("sqlite3").args([&db("a"), ".dbconfig no_ckpt_on_close on"]);
    shell.arg(add_sql("local")).ok();
    fs::rename(sb.path(db("a")), sb.path("mine.db")).unwrap();

    let read = sb.on_copy("read", db("a"), &datastore).ok();
    let kept = read.stderr.trim().rsplit(' ').next().unwrap();
    fs::rename(kept, sb.path("mine.db-wal")).unwrap();
    assert_eq!(sql(&sb, "mine.db", LIST_SQL), "one local");
}

#[test]
fn a_folder_that_vanishes_during_a_turn_is_not_recreated_and_can_be_brought_back() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let mut turn = hold(sb.on_copy("write", db("a"), &datastore));
    let sidecar = sb.sidecar_pid(db("a")).unwrap();
    fs::rename(datastore.folder(), sb.path("away")).unwrap();
    sql(&sb, db("a"), &add_sql("two"));
    turn.close_stdin();
    turn.wait().assert_code(1);
    wait_until("the sidecar's exit", || !is_running(sidecar));
    assert!(!datastore.folder().exists());

    write_nothing(&sb, "a", &datastore, &["--new-datastore"]).ok();
    assert_eq!(words(&sb, "b", &datastore), "one two");
}

#[test]
fn a_turn_leaves_a_database_alone_that_replicate_serves() {
    let sb = Sandbox::new();
    let (datastore, backup) = (sb.backend(Kind::Folder), sb.backend(Kind::Folder));
    add(&sb, "b", &datastore, "team").ok();
    sql(&sb, db("a"), &add_sql("production"));
    let replicator = sb.replicate(Tool::Ours, db("a"), &backup, "");
    replicator.ack();
    for verb in ["read", "write"] {
        let refused = sb.on_copy(verb, db("a"), &datastore).args(["--", "true"]).run();
        refused.assert_code(1).assert_says("database_has_another_sidecar");
    }
    replicator.ack();
    assert_eq!(sql(&sb, sb.restore(Tool::Ours, &backup, &[]), LIST_SQL), "production");
}

#[test]
fn a_file_that_is_renamed_into_the_copys_place_is_published_on_request() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    sql(&sb, db("a"), "PRAGMA wal_checkpoint(TRUNCATE)");
    sql(&sb, "other.db", &add_sql("other"));
    fs::rename(sb.path("other.db"), sb.path(db("a"))).unwrap();
    write_nothing(&sb, "a", &datastore, PUBLISH).ok();
    assert_eq!(words(&sb, "b", &datastore), "other");
}

#[test]
fn an_unpublished_copy_is_discarded_safely_under_an_open_connection() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    let (mut write, command) = serving(&sb, &datastore, "0s", "CREATE TABLE stray(n)", "");
    kill_both(&mut write, command);
    let app = sqlite::App::open(sb.path(db("a")));
    app.execute("CREATE TABLE later(n); INSERT INTO later VALUES (1)");
    let cookie = app.number("PRAGMA schema_version");

    let refused = write_nothing(&sb, "a", &datastore, &[]).run();
    refused.assert_code(1).assert_says("discard starts from an empty database");
    // A copy that was kept before the lock is taken would lack this row.
    app.execute("BEGIN; INSERT INTO later VALUES (3)");
    write_nothing(&sb, "a", &datastore, DISCARD).run().assert_code(75).assert_says("copy_busy");
    assert!(kept_copies(&sb, "a").is_empty());
    app.execute("COMMIT");

    write_nothing(&sb, "a", &datastore, DISCARD).ok().assert_says("kept in");
    assert_eq!(sql(&sb, &kept_copies(&sb, "a")[0], "SELECT sum(n) FROM later").trim(), "4");
    assert_eq!(sql(&sb, db("a"), "PRAGMA schema_version").trim(), (cookie + 1).to_string());
    sql(&sb, db("a"), "CREATE TABLE later(n); INSERT INTO later VALUES (2)");
    assert_eq!(app.number("SELECT n FROM later"), 2);
}
