//! `restore -f`.

use std::sync::atomic::{AtomicBool, Ordering};

use rusqlite::{Connection, OpenFlags};

use super::*;

fn follower(sandbox: &Sandbox, replica: &Backend, output: &Path) -> Daemon {
    restore(sandbox, replica, output, &["-f", "-follow-interval", "20ms"]).spawn()
}

#[track_caller]
fn wait_for_txid(output: &Path, txid: u64) {
    let noted = || fs::read_to_string(sqlite::companion(output, "-txid")).ok();
    wait_until("the follower", || noted() >= Some(format!("{}\n", hex(txid))));
}

#[test]
fn follower_restarted() {
    let sandbox = Sandbox::new();
    // Litestream's files have no digest to resume by.
    for writer in [Tool::Ours, Tool::Litestream] {
        let replica = sandbox.backend(Kind::S3);
        let (proxy, counted) = replica.proxied();
        let mut app = App::open(sandbox.fresh_path(".db"));
        app.insert(900);
        // Else Litestream writes a snapshot a moment after its start, which a follower must fetch.
        let once = sandbox.tool(writer, ["replicate", "-once", "-force-snapshot"]);
        once.arg(&app.path).arg(replica.url()).on(&replica).ok();
        let settings = format!("    min-checkpoint-page-count: 100000\n{NO_MAINTENANCE}");
        let replicator = sandbox.replicate(writer, &app.path, &replica, &settings);
        replicator.ack();
        let output = sandbox.fresh_path(".db");
        for round in 0..3 {
            app.commit();
            let txid = replicator.ack();
            let mut follower = follower(&sandbox, &counted, &output);
            wait_for_txid(&output, txid);
            app.commit();
            wait_for_txid(&output, replicator.ack());
            if round == 1 {
                follower.kill();
            } else {
                follower.stop().assert_ok();
            }
            assert_same_rows(&app.path, &output);
            let traffic = proxy.take_traffic();
            let fetched = traffic.count(|request| request.target.contains("/0000000000000001-"));
            assert_eq!(
                fetched > 0,
                round == 0,
                "{writer:?} in round {round}: {:?}",
                traffic.requests
            );
        }
    }
}

#[test]
fn a_follower_restarted_at_a_snapshot_of_litestreams_does_not_fetch_it_again() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::S3));
    let (proxy, counted) = replica.proxied();
    app.insert(900);
    for flags in [&[][..], &["-force-snapshot"]] {
        app.commit();
        replicate_once(&sandbox, Tool::Litestream, &app, &replica, flags);
    }
    for round in 0..3 {
        let mut follower = follower(&sandbox, &counted, &sandbox.path("follower.db"));
        follower.wait_for_log("following the replica");
        follower.stop().assert_ok();
        let bytes = proxy.take_traffic().bytes_down;
        assert_eq!(bytes > 200_000, round == 0, "{bytes} bytes in round {round}");
    }
}

#[test]
fn follower_left_behind() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("follower.db");
    let follower = follower(&sandbox, &replica, &output);
    wait_for_txid(&output, 2);

    follower.signal(Signal::SIGSTOP);
    for flags in [&[][..], &[], &["-force-snapshot"]] {
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, flags);
    }
    let newest = [0, 9].map(|level| replica.ltx_keys(level).pop().unwrap());
    replica.keys().iter().filter(|key| !newest.contains(key)).for_each(|key| replica.delete(key));
    follower.signal(Signal::SIGCONT);
    wait_for_txid(&output, 5);
    assert_same_rows(&app.path, &output);
    assert!(kept_copies(&output).is_empty());

    replica.delete(&newest[1]);
    follower.wait_for_log("cannot follow the replica");
}

#[test]
fn a_follower_keeps_local_commits_unless_forced_and_notices_another_history() {
    let sandbox = Sandbox::new();
    let [(first, replica), (second, other)] = [1, 2].map(|rows| {
        let (mut app, replica) =
            (App::open(sandbox.fresh_path(".db")), sandbox.backend(Kind::Folder));
        app.insert(rows);
        replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
        (app, replica)
    });
    let output = sandbox.path("follower.db");
    let mut stopped = follower(&sandbox, &replica, &output);
    wait_for_txid(&output, 2);
    stopped.stop().assert_ok();

    Connection::open(&output).unwrap().execute_batch("CREATE TABLE promoted (x)").unwrap();
    let promoted = fs::read(&output).unwrap();
    follower(&sandbox, &replica, &output).wait().assert_code(1).assert_says("has been written to");
    assert!(fs::read(&output).unwrap() == promoted);

    let flags = ["-f", "-follow-interval", "20ms", "-force"];
    let forced = restore(&sandbox, &replica, &output, &flags).spawn();
    forced.wait_for_log("following the replica");
    assert_same_rows(&first.path, &output);
    let kept = beside(&output).into_iter().find(|name| name.starts_with("follower.db.kept-"));
    assert!(fs::read(sandbox.path(kept.unwrap())).unwrap() == promoted);

    fs::remove_dir_all(replica.folder()).unwrap();
    fs::rename(other.folder(), replica.folder()).unwrap();
    let count = |db: &Path| sqlite::query(db, "SELECT count(*) FROM records");
    wait_until("the other history", || count(&output) == count(&second.path));
}

#[test]
fn a_running_follower_stops_at_a_local_commit() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("follower.db");
    let mut follower = follower(&sandbox, &replica, &output);
    wait_for_txid(&output, 2);
    App::open(&output).execute("CREATE TABLE promoted AS SELECT 1");
    let promoted = sqlite::rows(&output);
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    follower.wait().assert_code(1).assert_says("has been written to");
    sqlite::assert_rows(&promoted, &output);
}

#[test]
fn a_follower_resumes_on_what_another_restore_left() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
    let output = sandbox.path("follower.db");
    let mut commit = || {
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, &["-force-snapshot"]);
    };
    let follow_to = |txid| {
        let mut follower = follower(&sandbox, &replica, &output);
        wait_for_txid(&output, txid);
        follower.stop().assert_ok();
    };
    commit();
    follow_to(2);

    commit();
    restore(&sandbox, &replica, &output, &["-force"]).ok();
    commit();
    follow_to(4);

    commit();
    let theirs =
        sandbox.tool(Tool::Litestream, ["restore", "-f", "-follow-interval", "20ms", "-o"]);
    let mut theirs = theirs.arg(&output).arg(replica.url()).spawn();
    wait_for_txid(&output, 5);
    theirs.stop();
    commit();
    follow_to(6);
    assert_same_rows(sandbox.path("app.db"), &output);
}

#[test]
fn a_follower_takes_the_snapshot_that_mends_what_litestream_lost() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let app = two_tables_replicated_by_litestream(&sandbox, &replica);
    lose_a_row_to_litestream(&sandbox, &app, &replica);
    let output = sandbox.path("follower.db");
    let _follower = follower(&sandbox, &replica, &output);
    wait_for_txid(&output, 2);
    assert!(sqlite::query(&output, "SELECT * FROM a").is_empty());

    for flags in [&["-force-snapshot"][..], &[]] {
        app.execute("INSERT INTO b VALUES ('later')");
        replicate_once(&sandbox, Tool::Litestream, &app, &replica, flags);
    }
    wait_for_txid(&output, 4);
    assert_same_rows(&app.path, &output);
}

#[test]
fn a_reader_of_a_follower_sees_whole_transactions() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let app = App::open(sandbox.path("app.db"));
    app.execute(
        "CREATE TABLE ledger AS WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300)
         SELECT 1000 AS round, zeroblob(1000) FROM n",
    );
    let replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, NO_MAINTENANCE);
    let first = replicator.ack();
    let output = sandbox.path("follower.db");
    let _follower = follower(&sandbox, &replica, &output);
    wait_for_txid(&output, first);

    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| {
            let reader =
                Connection::open_with_flags(&output, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
            reader.busy_timeout(PATIENCE).unwrap();
            let (mut seen, started) = (1000, std::time::Instant::now());
            loop {
                let last = done.load(Ordering::SeqCst) || started.elapsed() > PATIENCE;
                let sql = "SELECT min(round), max(round) FROM ledger";
                let (low, high): (i64, i64) =
                    reader.query_row(sql, [], |row| row.try_into()).unwrap();
                assert!(low == high && low >= seen, "{low} to {high} after {seen}");
                seen = low;
                if last {
                    return seen;
                }
            }
        });
        for round in 0..20 {
            app.execute(&format!("UPDATE ledger SET round = round + 1; CREATE TABLE t{round} (x)"));
            wait_for_txid(&output, replicator.ack());
        }
        done.store(true, Ordering::SeqCst);
        assert_eq!(reading.join().unwrap(), 1020);
    });
}

#[test]
fn a_follower_keeps_its_output_when_a_longer_history_replaces_the_replica() {
    // With the state folder left in place, both histories are from one writer.
    for (writer, keeps_state) in
        [(Tool::Ours, false), (Tool::Ours, true), (Tool::Litestream, false)]
    {
        let sandbox = Sandbox::new();
        let (db, output) = (sandbox.path("in/app.db"), sandbox.path("out/follower.db"));
        let replica = sandbox.backend(Kind::Folder);
        let history = |word: &str, commits| {
            let app = App::open(&db);
            app.execute("CREATE TABLE words (word)");
            for _ in 0..commits {
                app.execute(&format!("INSERT INTO words VALUES ('{word}')"));
                replicate_once(&sandbox, writer, &app, &replica, &[]);
            }
            sqlite::rows(&db)
        };
        let old = history("old", 1);
        let mut follower = follower(&sandbox, &replica, &output);
        follower.wait_for_log("following the replica");

        follower.signal(Signal::SIGSTOP);
        fs::remove_dir_all(replica.folder()).unwrap();
        let gone = if keeps_state { "rm in/app.db*" } else { "rm -r in/app.db* in/.app.db-*" };
        sandbox.command("sh").args(["-c", gone]).ok();
        let new = history("new", 3);
        follower.signal(Signal::SIGCONT);
        follower.wait_for_log("kept the old output");
        // Our first history has two TXIDs, from which its state folder counts on.
        let earlier = if keeps_state { 2 } else { matches!(writer, Tool::Ours).into() };
        wait_for_txid(&output, earlier + 3);
        follower.stop().assert_ok();
        let [kept] = &kept_copies(&output)[..] else { panic!("{:?}", beside(&output)) };
        sqlite::assert_rows(&old, kept);
        sqlite::assert_rows(&new, &output);
    }
}

#[test]
fn a_follower_that_was_killed_before_its_receipt_keeps_its_output_from_another_history() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("out/follower.db");
    let follow = |replica| {
        let mut follower = follower(&sandbox, replica, &output);
        follower.wait_for_log("following the replica");
        follower.stop().assert_ok();
    };
    follow(&replica);
    fs::remove_file(sandbox.path("out/.follower.db-litestream/restored")).unwrap();

    let (stranger, other) = (App::open(sandbox.path("other.db")), sandbox.backend(Kind::Folder));
    stranger.execute("CREATE TABLE other AS SELECT 1");
    replicate_once(&sandbox, Tool::Ours, &stranger, &other, &[]);
    follow(&other);
    assert_same_rows(&app.path, &kept_copies(&output)[0]);
    assert_same_rows(&stranger.path, &output);
}

#[test]
fn an_ordinary_update_reads_no_older_file_and_a_new_writer_causes_no_kept_copy() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::S3));
    let (proxy, counted) = replica.proxied();
    app.step();
    let mut replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, NO_MAINTENANCE);
    let (mut txid, output) = (replicator.ack(), sandbox.path("out/follower.db"));
    let _follower = follower(&sandbox, &counted, &output);
    wait_for_txid(&output, txid);
    for _ in 0..3 {
        proxy.take_traffic();
        app.commit();
        let old = format!("-{}.ltx", hex(txid));
        txid = replicator.ack();
        wait_for_txid(&output, txid);
        // Only an idle poll looks at the old file, and that follows a listing.
        let requests = proxy.take_traffic().requests;
        let looks_back = requests
            .windows(2)
            .any(|it| it[0].target.contains(".ltx") && it[1].target.contains(&old));
        assert!(!looks_back, "{requests:?}");
    }
    replicator.stop().assert_ok();

    let mut successor = App::open(sandbox.restore(Tool::Ours, &replica, &[]));
    successor.step();
    let replicator = sandbox.replicate(Tool::Ours, &successor.path, &replica, NO_MAINTENANCE);
    wait_for_txid(&output, replicator.ack());
    assert_same_rows(&successor.path, &output);
    assert!(kept_copies(&output).is_empty());
}

#[test]
fn a_follower_keeps_the_wal_of_an_output_that_was_moved_away() {
    for is_running in [false, true] {
        let sandbox = Sandbox::new();
        let (mut app, replica) = replicated(&sandbox, Kind::Folder);
        let (output, moved) = (sandbox.path("out/follower.db"), sandbox.path("moved.db"));
        let mut following = follower(&sandbox, &replica, &output);
        following.wait_for_log("following the replica");
        if is_running {
            following.signal(Signal::SIGSTOP);
        } else {
            following.stop().assert_ok();
        }
        let shell = sandbox.command("sqlite3").arg(&output).arg(".dbconfig no_ckpt_on_close on");
        shell.arg("PRAGMA journal_mode = wal; CREATE TABLE mine AS SELECT 1").ok();
        fs::rename(&output, &moved).unwrap();
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
        if is_running {
            following.signal(Signal::SIGCONT);
        } else {
            following = follower(&sandbox, &replica, &output);
        }
        wait_for_txid(&output, 3);
        following.stop().assert_ok().assert_says("kept the WAL");
        assert_same_rows(&app.path, &output);
        fs::rename(&kept_copies(&output)[0], sqlite::companion(&moved, "-wal")).unwrap();
        assert_eq!(sqlite::query(&moved, "SELECT * FROM mine").len(), 1);
    }
}
