//! Ordinary mistakes with `restore`, none of which may lose a commit.

use std::os::unix::fs::MetadataExt;

use super::*;

#[test]
fn force_keeps_commits_that_the_replica_lacks_and_replication_goes_on() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let (db, replicated) = (app.path.clone(), sqlite::rows(&app.path));
    app.step();
    let local = sqlite::rows(&db);
    drop(app);

    let run = restore(&sandbox, &replica, &db, &["-force", "-json"]).ok();
    let [kept] = &kept_copies(&db)[..] else { panic!("{run}") };
    run.assert_says(&format!("kept as {}", kept.display()));
    assert_eq!(run.json()["kept_path"], kept.to_str().unwrap());
    sqlite::assert_rows(&local, kept);
    sqlite::assert_rows(&replicated, &db);

    let mut app = App::open(&db);
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    sandbox.assert_restores(&db, &replica);
    restore(&sandbox, &replica, &db, &["-force"]).ok();
    assert_eq!(kept_copies(&db).len(), 1, "a database that the replica has is not kept");
}

#[test]
fn forcing_again_and_again_does_not_pile_up_kept_copies() {
    for (writer, kept) in [(Tool::Ours, 0), (Tool::Litestream, 1)] {
        let sandbox = Sandbox::new();
        let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
        let output = sandbox.path("out/copy.db");
        for _ in 0..4 {
            app.step();
            replicate_once(&sandbox, writer, &app, &replica, &[]);
            restore(&sandbox, &replica, &output, &["-force"]).ok();
        }
        // Litestream's files have no digest, so the first old copy cannot be recognised.
        assert_eq!(kept_copies(&output).len(), kept, "{writer:?}");
    }
}

#[test]
fn force_refuses_a_database_that_is_being_replicated_but_not_one_that_was_refused() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, "");
    app.step();
    replicator.ack();
    let rows = sqlite::rows(&app.path);
    for flags in [&["-force", "-txid", &hex(2)][..], &["-force", "-f"]] {
        let run = restore(&sandbox, &replica, &app.path, flags).run();
        run.assert_code(1).assert_says("a sidecar is replicating");
    }
    sqlite::assert_rows(&rows, &app.path);

    let other = App::open(sandbox.path("other.db"));
    other.execute("CREATE TABLE other AS SELECT 1");
    let refused = sandbox.replicate(Tool::Ours, &other.path, &replica, "");
    refused.wait_for_log("restore -force");
    restore(&sandbox, &replica, &other.path, &["-force"]).ok();
    sqlite::assert_rows(&rows, &other.path);
}

#[test]
fn force_leaves_other_hard_links_alone() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let (output, backup) = (sandbox.path("out/copy.db"), sandbox.path("backup.db"));
    restore(&sandbox, &replica, &output, &[]).ok();
    fs::hard_link(&output, &backup).unwrap();
    let before = fs::read(&backup).unwrap();
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    restore(&sandbox, &replica, &output, &["-force"]).ok();
    assert_same_bytes(&app.path, &output);
    assert!(fs::read(&backup).unwrap() == before);
}

#[test]
fn no_command_writes_through_a_hard_link() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let datastore = sandbox.backend(Kind::Folder);
    let write = |sql| sandbox.write_sql("writer/app.db", &datastore, sql).ok();
    let outputs = ["follow", "replicate", "read"].map(|it| sandbox.path(format!("{it}/app.db")));
    let [followed, served, read] = &outputs;
    let start = || {
        [
            restore(&sandbox, &replica, followed, &["-f", "-force"]).spawn(),
            sandbox.sidecar(["replicate", "-once"]).arg(served).arg(replica.url()).spawn(),
            sandbox.on_copy("read", read, &datastore).spawn(),
        ]
    };
    write("CREATE TABLE one AS SELECT 1");
    sandbox.on_copy("read", read, &datastore).ok();
    for output in [followed, served] {
        restore(&sandbox, &replica, output, &[]).ok();
    }
    write("CREATE TABLE two AS SELECT 2");
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);

    let links = outputs.each_ref().map(|output| {
        let link = sandbox.fresh_path(".backup");
        fs::hard_link(output, &link).unwrap();
        (fs::read(&link).unwrap(), link)
    });
    let readers = outputs.each_ref().map(|output| {
        let reader = rusqlite::Connection::open(output).unwrap();
        reader.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(())).unwrap();
        reader
    });
    for mut refused in start() {
        let run = refused.wait();
        run.assert_says("hard links");
        assert_ne!(run.code(), Some(0), "{run}");
    }
    drop(readers);

    let [mut follower, mut replicate, mut turn] = start();
    follower.wait_for_log("following the replica");
    for run in [follower.stop(), replicate.wait(), turn.wait()] {
        run.assert_ok();
    }
    assert_same_rows(&app.path, followed);
    assert_same_rows(&app.path, served);
    assert_same_rows(sandbox.path("writer/app.db"), read);
    for (before, link) in links {
        assert!(fs::read(link).unwrap() == before);
    }
}

#[test]
fn the_wal_of_a_database_that_was_moved_away_is_kept() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    app.step();
    let output = sandbox.path("out/app.db");
    let wal = sqlite::companion(&output, "-wal");
    sqlite::copy(sqlite::companion(&app.path, "-wal"), &wal);
    let content = fs::read(&wal).unwrap();
    restore(&sandbox, &replica, &output, &[]).ok().assert_says("kept the WAL");
    assert!(fs::read(&kept_copies(&output)[0]).unwrap() == content && !wal.exists());
}

#[test]
fn the_hot_journal_of_a_database_that_was_moved_away_is_kept() {
    let sandbox = Sandbox::new();
    let (_app, replica) = replicated(&sandbox, Kind::Folder);
    let (source, moved) = (sandbox.path("crashed.db"), sandbox.path("moved.db"));
    let crashed = rusqlite::Connection::open(&source).unwrap();
    let fill = "CREATE TABLE t AS WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 200)
                SELECT randomblob(3000) x FROM n";
    crashed.execute_batch(fill).unwrap();
    crashed.execute_batch("PRAGMA cache_size = 5; BEGIN; UPDATE t SET x = zeroblob(3000)").unwrap();

    let datastore = sandbox.backend(Kind::Folder);
    let commands = [
        ("out/app.db", restore(&sandbox, &replica, &sandbox.path("out/app.db"), &[])),
        ("new/app.db", sandbox.on_copy("write", "new/app.db", &datastore).args(["--", "true"])),
    ];
    for (db, command) in commands {
        let db = sandbox.path(db);
        sqlite::copy(&source, &moved);
        sqlite::copy(sqlite::companion(&source, "-journal"), sqlite::companion(&db, "-journal"));
        command.ok().assert_says("-journal");
        fs::rename(&kept_copies(&db)[0], sqlite::companion(&moved, "-journal")).unwrap();
        let sql = "SELECT count(*) FROM t WHERE x != zeroblob(3000)";
        let recovered = rusqlite::Connection::open(&moved).unwrap();
        assert_eq!(recovered.query_row(sql, [], |row| row.get(0)), Ok(200));
    }
}

#[test]
fn a_failed_restore_leaves_no_folder_that_it_made() {
    let sandbox = Sandbox::new();
    let (_app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.dir().join("new/deep/app.db");
    flip_bit(&replica, &replica.ltx_keys(9)[0]);
    for flags in [&[][..], &["-f"]] {
        restore(&sandbox, &replica, &output, flags).run().assert_code(1).assert_says("checksum");
        assert!(!sandbox.dir().join("new").exists());
    }
}

#[test]
fn a_database_that_appears_during_a_restore_is_left_alone() {
    let sandbox = Sandbox::new();
    let (_app, replica) = replicated(&sandbox, Kind::S3);
    let (proxy, slow) = replica.proxied();
    for (line, code, says) in [
        ("restore -o", 1, "was created while"),
        ("restore -f -o", 1, "was created while"),
        ("restore -if-db-not-exists -o", 0, "skipping"),
        ("replicate -once -restore-if-db-not-exists", 1, "created meanwhile"),
    ] {
        let db = sandbox.fresh_path(".db");
        let hold = proxy.rule(When::download(), Fault::HoldBefore);
        let mut restoring =
            sandbox.sidecar(line.split(' ')).arg(&db).arg(slow.url()).on(&slow).spawn();
        hold.wait_hit();
        let app = App::open(&db);
        app.execute("CREATE TABLE mine (x); INSERT INTO mine VALUES (1)");
        let rows = sqlite::rows(&db);
        drop(hold);
        restoring.wait().assert_code(code).assert_says(says);
        sqlite::assert_rows(&rows, &db);
    }
}

#[test]
fn an_empty_file_counts_as_absent_and_stays_the_same_file() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    for line in
        ["restore -o", "restore -if-db-not-exists -o", "replicate -once -restore-if-db-not-exists"]
    {
        let db = sandbox.fresh_path(".db");
        let inode = fs::File::create(&db).unwrap().metadata().unwrap().ino();
        sandbox.sidecar(line.split(' ')).arg(&db).arg(replica.url()).ok();
        assert_same_rows(&app.path, &db);
        assert_eq!(db.metadata().unwrap().ino(), inode, "{line}");
    }
}
