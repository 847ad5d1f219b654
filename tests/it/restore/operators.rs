//! Restoring in containers, in pipes and from cron.

use std::os::unix::fs::{MetadataExt, chown};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};

use super::*;

/// Runs a shell script, to which `$0` is the program and `$1` the replica's URL.
fn script(sandbox: &Sandbox, prefix: &[&str], text: &str, replica: &Backend) -> Cmd {
    let words = [prefix, &["sh", "-ec", text]].concat();
    sandbox.command(words[0]).args(&words[1..]).arg(Tool::Ours.path()).arg(replica.url())
}

#[cfg(target_os = "linux")]
const NAMESPACE: [&str; 3] = ["unshare", "--map-root-user", "--mount"];

#[cfg(target_os = "linux")]
fn has_namespaces(sandbox: &Sandbox, replica: &Backend) -> bool {
    let is_allowed = script(sandbox, &NAMESPACE, "true", replica).run().code() == Some(0);
    if !is_allowed {
        eprintln!("skipped: this user may not create a mount namespace");
    }
    is_allowed
}

#[test]
fn a_new_file_has_mode_0660_less_the_umask() {
    let sandbox = Sandbox::new();
    let (_app, replica) = replicated(&sandbox, Kind::Folder);
    let datastore = sandbox.backend(Kind::Folder);
    sandbox.write_sql("writer/app.db", &datastore, "CREATE TABLE t (x)").ok();
    for (umask, mode) in [("000", 0o660), ("022", 0o640), ("077", 0o600)] {
        sandbox.write_file(format!("{umask}/beside-wal.db-wal"), "left by a deleted database");
        let text = format!(
            r#"umask {umask}; cd {umask}
            "$0" restore -o plain.db "$1"
            "$0" restore -o beside-wal.db "$1"
            "$0" read --db turn.db --replica "$2"
            exec "$0" restore -f -o follower.db "$1""#
        );
        let mut follower = script(&sandbox, &[], &text, &replica).arg(datastore.url()).spawn();
        follower.wait_for_log("following the replica");
        follower.stop().assert_ok();
        for name in ["plain.db", "beside-wal.db", "turn.db", "follower.db"] {
            let file = sandbox.dir().join(umask).join(name).metadata().unwrap();
            assert_eq!(file.mode() & 0o777, mode, "{name} under umask {umask}");
        }
    }
}

#[test]
fn what_a_restore_creates_belongs_to_the_owner_of_the_folder() {
    let sandbox = Sandbox::new();
    let (_app, replica) = replicated(&sandbox, Kind::Folder);
    let folder = sandbox.path("data/x").parent().unwrap().to_owned();
    // Only root can give it away. Any other user checks the modes, and that nothing is refused.
    let _ = chown(&folder, Some(1234), Some(5678));
    let config = format!(
        "dbs:\n  - path: {:?}\n    replica:\n      url: {}\n",
        folder.join("deep/app.db"),
        replica.url()
    );
    sandbox.write_file("c.yml", config);
    let text = r#"umask 002; "$0" restore -config c.yml data/deep/app.db; umask 077; "$0" restore -o data/own.db "$1""#;
    script(&sandbox, &[], text, &replica).ok();

    let owner = |path: &Path| path.metadata().map(|it| (it.uid(), it.gid())).unwrap();
    for entry in walkdir::WalkDir::new(&folder) {
        let path = entry.unwrap().into_path();
        assert_eq!(owner(&path), owner(&folder), "{}", path.display());
    }
    let mode = |name| folder.join(name).metadata().unwrap().mode() & 0o777;
    let names = [
        "deep/app.db",
        "deep/.app.db-litestream",
        "deep/.app.db-litestream/pages",
        "deep/.app.db-litestream/restored",
        "own.db",
    ];
    assert_eq!(names.map(mode), [0o660, 0o770, 0o660, 0o660, 0o600]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_that_is_mounted_by_itself_is_restored_in_place() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    if !has_namespaces(&sandbox, &replica) {
        return;
    }
    let other = |mode| {
        let db = sandbox.fresh_path(".db");
        let sql = format!("PRAGMA journal_mode = {mode}; CREATE TABLE mine AS SELECT 1");
        rusqlite::Connection::open(&db).unwrap().execute_batch(&sql).unwrap();
        fs::read(db).unwrap()
    };
    for (content, flag) in [
        (Vec::new(), ""),
        (b"notes".to_vec(), "-force"),
        (other("wal"), "-force"),
        (other("delete"), "-force"),
    ] {
        let host = sandbox.write_file("host.db", &content);
        let inside = sandbox.write_file("container/app.db", "");
        let text = format!(
            r#"mount --bind host.db container/app.db; "$0" restore {flag} -o container/app.db "$1""#
        );
        script(&sandbox, &NAMESPACE, &text, &replica).ok();
        assert_same_rows(&app.path, &host);
        let kept = beside(&inside).into_iter().find(|name| name.contains(".kept-"));
        assert!(
            kept.map(|name| fs::read(inside.with_file_name(name)).unwrap()).unwrap_or_default()
                == content
        );
        fs::remove_dir_all(inside.parent().unwrap()).unwrap();
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_leaves_an_empty_output_empty() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    if !has_namespaces(&sandbox, &replica) {
        return;
    }
    app.execute("CREATE TABLE big AS SELECT zeroblob(2000000)");
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    // Room for the temporary file and the journal, and for half of the output.
    let text = r#"mkdir m; mount -t tmpfs -o size=5200k none m; touch m/app.db
                  "$0" restore -o m/app.db "$1" || find m -mindepth 1 -printf '%f %s\n'"#;
    let run = script(&sandbox, &NAMESPACE, text, &replica).ok();
    assert_eq!(run.assert_says("No space left").stdout, "app.db 0\n");
}

#[test]
fn a_dash_sends_the_database_to_standard_output_once_it_is_verified() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("out/piped.db");
    let text = r#"TMPDIR=out "$0" restore -integrity-check full -o - "$1" > out/piped.db"#;
    script(&sandbox, &[], text, &replica).ok();
    assert_same_bytes(&app.path, &output);
    assert_eq!(beside(&output), ["piped.db"]);
    restore(&sandbox, &replica, "-".as_ref(), &["-json"]).run().assert_code(1).assert_says("-o -");

    flip_bit(&replica, &replica.ltx_keys(9)[0]);
    script(&sandbox, &[], text, &replica).run().assert_code(1).assert_says("checksum");
    assert_eq!(output.metadata().unwrap().len(), 0);
}

#[test]
fn the_last_second_of_the_year_9999_means_the_latest() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    for time in ["9999-12-31T23:59:59Z", "9999-12-31T23:59:59.999999999-08:00"] {
        assert_same_bytes(&app.path, sandbox.restore(Tool::Ours, &replica, &["-timestamp", time]));
    }
    for time in ["9999-12-32T00:00:00Z", "9999-12-31"] {
        let run = restore(&sandbox, &replica, &sandbox.path("o"), &["-timestamp", time]).run();
        run.assert_code(1).assert_says("invalid -timestamp");
    }
}

/// Makes every file of the replica two hours older.
fn backdate(replica: &Backend) {
    for key in replica.keys() {
        let (header, pages, content) = ltx::decode(replica.get(&key).unwrap().into()).unwrap();
        let header =
            ltx::Header { time: Timestamp::now() - SignedDuration::from_hours(2), ..header };
        replica.put(&key, ltx::encode(&header, &pages, &content).unwrap());
    }
}

#[test]
fn max_age_notices_a_replica_that_gets_no_commits() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let verify =
        |age| sandbox.sidecar(["verify", "--json", "--max-age", age, &replica.url()]).run();
    verify("1h").assert_ok();
    backdate(&replica);
    verify("3h").assert_ok();
    assert_eq!(
        verify("1h").assert_code(1).assert_says("replica_stale").json()[0]["verdict"],
        "stale"
    );
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    verify("1h").assert_ok();
}

#[test]
fn newer_files_of_litestream_0_3_are_never_passed_over() {
    let sandbox = Sandbox::new();
    for kind in [Kind::Folder, Kind::S3] {
        let (mut app, replica) = (App::open(sandbox.fresh_path(".db")), sandbox.backend(kind));
        let replicate = |app: &App| {
            sandbox
                .sidecar(["replicate", "-once"])
                .arg(&app.path)
                .arg(replica.url())
                .on(&replica)
                .run()
        };
        app.step();
        replicate(&app).assert_ok();
        backdate(&replica);
        let segment = "generations/0123456789abcdef/wal/00000000_00000000.wal.lz4";
        replica.put(segment, "newer");
        let output = sandbox.fresh_path(".db");
        let verify = sandbox.sidecar(["verify", &replica.url()]).on(&replica);
        for run in [restore(&sandbox, &replica, &output, &[]).run(), verify.run(), replicate(&app)]
        {
            run.assert_code(1).assert_says("Litestream 0.3");
        }

        // After a move from 0.3, its files are the older ones.
        if kind == Kind::Folder {
            let file = fs::File::open(replica.folder().join(segment)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_hours(3)).unwrap();
            restore(&sandbox, &replica, &output, &[]).ok();
            assert_same_bytes(&app.path, &output);
        }
    }
}

#[test]
fn an_empty_replica_is_named_with_one_that_lies_above_below_or_beside_it() {
    let sandbox = Sandbox::new();
    for kind in [Kind::Folder, Kind::S3] {
        let (app, root) = (App::open(sandbox.fresh_path(".db")), sandbox.backend(kind));
        let real = root.at("team/prod/app");
        sandbox.sidecar(["replicate", "-once"]).arg(&app.path).arg(real.url()).on(&real).ok();
        let output = sandbox.path("o");
        for typo in ["team", "team/prod/app/db", "team/prod/ap"] {
            let replica = root.at(typo);
            let command = |name: &str| sandbox.sidecar([name, &replica.url()]).on(&replica);
            for (command, code) in [
                (restore(&sandbox, &replica, &output, &[]), 1),
                (restore(&sandbox, &replica, &output, &["-dry-run"]), 1),
                (restore(&sandbox, &replica, &output, &["-if-replica-exists"]), 0),
                (command("verify"), 1),
                (command("ltx"), 0),
            ] {
                let run = command.run();
                let said =
                    |words| run.assert_code(code).stderr.split(words).nth(1).unwrap_or_default();
                let place = |words| said(words).split([' ', ',', ';', '\n']).next().unwrap();
                assert!(place("no LTX files at ").ends_with(typo), "{run}");
                assert!(place("is a replica at ").ends_with("team/prod/app"), "{run}");
            }
        }
        let run = restore(&sandbox, &root.at("other/place/x/y"), &output, &[]).run();
        assert!(!run.assert_code(1).stderr.contains("a replica at"), "{run}");
    }
}
