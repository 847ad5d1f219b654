//! Loading, opening, the PRAGMAs and functions, and living inside another program.

use std::fs;

use super::*;

const OPEN: &str = ".open file:app.db?vfs=litestream";

#[cfg(target_os = "linux")]
#[test]
fn the_library_has_no_sqlite_and_exports_only_its_entry_points() {
    let sandbox = Sandbox::new();
    let names = |flags: &[&str]| -> Vec<String> {
        let listed = sandbox.command("nm").args(flags).arg(peers::extension()).ok().stdout;
        let name = |line: &str| Some(line.rsplit(' ').next()?.into());
        listed.lines().filter_map(name).collect()
    };
    let entry_points = ["sqlite3_extension_init", "sqlite3_litestreamvfs_init"];
    assert_eq!(names(&["-D", "--defined-only"]), entry_points);
    let of_sqlite = names(&[]).into_iter().filter(|it| it.starts_with("sqlite3"));
    assert_eq!(Vec::from_iter(of_sqlite.filter(|it| !entry_points.contains(&&**it))), [""; 0]);
}

#[test]
fn the_shell_reads_every_kind_of_store_and_prints_nothing_else() {
    for kind in Kind::ALL.into_iter().chain(Kind::others()) {
        let scene = Scene::new(kind);
        let txid = scene.upload();
        let before = scene.replica.listing();
        let lines = [OPEN, SUM, "pragma integrity_check", "pragma litestream_txid"];
        let shown =
            scene.shell(&peers::extension(), &lines).env("LITESTREAM_LOG_LEVEL", "debug").ok();
        assert_eq!(shown.stdout, format!("{}\nok\n{txid}\n", scene.sum()));
        assert_eq!(scene.replica.listing(), before);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_program_for_litestreams_vfs_gets_the_same_answers() {
    let mut scene = Scene::new(Kind::Folder);
    let mut replicator = scene.replicate(Tool::Litestream);
    replicator.ack();
    let earlier = scene.sum();
    // Times are in milliseconds.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
    pause();
    let between: String = (scene.app.connection)
        .query_row("select strftime('%Y-%m-%dT%H:%M:%fZ', 'now')", [], |row| row.get(0))
        .unwrap();
    pause();
    scene.app.commit();
    replicator.ack();
    replicator.stop();

    let set_time = format!("select litestream_set_time('{between}')");
    let statements = [
        SUM,
        "pragma litestream_txid",
        "PRAGMA LITESTREAM_TIME",
        "select litestream_txid(), litestream_time(), typeof(litestream_lag())",
        "pragma litestream_hydration_progress",
        "pragma litestream_hydration_file",
        "pragma litestream_write_enabled",
        "pragma litestream_unknown",
        "pragma journal_mode",
        "pragma database_list",
        "delete from records",
        "select litestream_set_time(null)",
        &set_time,
        SUM,
        "select litestream_txid()",
        "select litestream_set_time('2999-01-02 03:04:05')",
        "select litestream_time()",
        "select litestream_set_time('today')",
        "select litestream_set_time('latest')",
        SUM,
    ];
    let [ours, theirs] = [peers::extension(), peers::litestream_vfs()].map(|library| {
        // As a user would put it in place of theirs.
        let named = scene.sandbox.fresh_path("/litestream-vfs.so");
        std::os::unix::fs::symlink(library, &named).unwrap();
        let mut python = scene.python_with(&named.with_extension(""));
        python.open("a", "poll_interval=1h&cache_size=1000000");
        let pragma = format!("pragma litestream_time = '{between}'");
        let shell =
            scene.shell(&named, &[OPEN, SUM, &pragma, SUM, "pragma litestream_time = latest", SUM]);
        (
            statements.map(|sql| python.try_run("a", sql)),
            shell.env("LITESTREAM_LOG_FILE", "vfs.log").ok().stdout,
        )
    });
    assert_eq!(ours, theirs);
    assert_eq!(ours.1, format!("{0}\n{earlier}\n{0}\n", scene.sum()));
}

#[test]
fn ordinary_databases_open_and_attached_replicas_have_the_functions() {
    let mut scene = Scene::new(Kind::Folder);
    let (first, earlier) = (scene.upload(), scene.sum());
    scene.app.commit();
    let second = scene.upload();
    let mut python = scene.python();
    python.eval("connect('local', 'file:local.db')");
    python.run("local", "create table t(x)");
    assert!(
        python
            .try_run("local", "select litestream_txid()")
            .unwrap_err()
            .contains("not opened with vfs=litestream")
    );

    python.run("local", &format!("attach '{}' as now", uri("")));
    assert_eq!(python.run("local", "select litestream_txid()"), second);
    python.run("local", &format!("attach '{}' as old", uri("")));
    assert!(python.try_run("local", "select litestream_txid()").unwrap_err().contains("several"));
    assert_eq!(python.run("local", &format!("pragma old.litestream_time = '{first}'")), "");
    let both = python.run("local", "select litestream_txid('old'), litestream_txid('now')");
    assert_eq!(both, format!("{first}|{second}"));
    python.run("local", &format!("insert into t {}", SUM.replace("records", "old.records")));
    assert_eq!(python.run("local", "select x from t"), earlier);

    // SQLite hands a plain path to the connection's VFS, which must not answer with the replica.
    python.open("a", "");
    assert!(python.try_run("a", "attach 'local.db' as local").is_err());
    python.0.wait_for_log("vfs=unix");
    python.run("a", "attach 'file:local.db?vfs=unix' as local");
    assert_eq!(python.run("a", "select x from local.t"), earlier);
    python.run("a", "vacuum into 'file:copy.db?vfs=unix'");
    assert_same_rows(&scene.app.path, scene.sandbox.path("copy.db"));

    // With so small a cache, the sort and the table both go to temporary files.
    for sql in ["pragma temp_store = file", "pragma cache_size = 2", "pragma temp.cache_size = 2"] {
        python.run("a", sql);
    }
    python.run("a", "create temp table sorted as select a.body from records a, records b where b.id <= 10 order by a.body");
    assert_eq!(python.run("a", "select count(*) from sorted"), "3120");
}

#[test]
fn write_mode_and_mistakes_are_refused_by_name() {
    let scene = Scene::new(Kind::Folder);
    scene.upload();
    let datastore = scene.sandbox.backend(Kind::Folder);
    scene
        .sandbox
        .on_copy("write", "copy.db", &datastore)
        .args(["--", "sqlite3", "copy.db", "create table t(x)"])
        .ok();
    let mut python = scene.python();
    for (parameters, cause) in [
        ("write_enabled=true", "write_enabled: write mode is not supported"),
        ("cache_size=10MB", "cache_size: expected a number of bytes"),
        ("poll_interval=0s", "poll_interval: must be greater than 0"),
        ("hydration_enabled=maybe", "hydration_enabled: expected true or false"),
        ("replica_url=file:///none&cache=shared", "with cache=shared"),
        (&format!("open_timeout=0&replica_url={}", scene.replica.at("none").url()), "is empty"),
        ("replica_url=bucket/app", "replica url scheme required"),
        (
            "replica_url=s3://b/a?endpoint=http://127.0.0.1:1&region=x",
            "region belongs in the replica's URL",
        ),
        (&format!("replica_url={}", encoded(&datastore.url())), "is a datastore"),
    ] {
        assert!(python.try_open("a", parameters).unwrap_err().contains("unable to open"));
        assert!(python.0.stderr().contains(cause), "{cause}: {}", python.0.stderr());
    }
    python.open("a", "");
    for (sql, cause) in [
        ("pragma litestream_write_enabled = on", "use `swamp-sidecar write`"),
        ("pragma litestream_txid = 1", "cannot be set"),
        ("pragma litestream_time = '14:05'", "is no time"),
        ("pragma litestream_time = '2001-01-31 14:05'", "before 2001-01-31T14:05:00.000Z"),
        ("pragma litestream_time = '2001-01-31 14:05+01:00'", "before 2001-01-31T13:05:00.000Z"),
        ("pragma litestream_time = 'last week'", "has nothing from before"),
        ("select litestream_set_time('1 month ago')", "has nothing from before"),
        ("select litestream_set_time('latest') from records", "while the database is being read"),
    ] {
        let error = python.try_run("a", sql).unwrap_err();
        assert!(error.contains(cause), "{sql}: {error}");
    }
    assert_eq!(python.run("a", "pragma litestream_write_enabled = 0"), "");
    assert_eq!(python.run("a", SUM), scene.sum());

    let shell = || scene.shell(&peers::extension(), &[OPEN, SUM]);
    shell().env_remove("LITESTREAM_REPLICA_URL").run().assert_says("no replica is named");
    let refused =
        shell().env("LITESTREAM_WRITE_ENABLED", "true").env("LITESTREAM_LOG_FILE", "vfs.log").run();
    assert!(!refused.status.success() && !refused.stderr.contains("write mode"), "{refused}");
    assert!(
        fs::read_to_string(scene.sandbox.path("vfs.log")).unwrap().contains("swamp-sidecar write")
    );
}

#[test]
fn an_encrypted_replica_is_read_with_its_identity() {
    let scene = Scene::new(Kind::Folder);
    const IDENTITY: &str = "SWAMP_SIDECAR_AGE_IDENTITY";
    scene.sandbox.write_file("key.txt", keys::ONE.file());
    scene.sandbox.set_env(IDENTITY, "key.txt");
    scene.upload();
    let shell = || scene.shell(&peers::extension(), &[OPEN, SUM]);
    for identity in ["key.txt", keys::ONE.secret] {
        assert_eq!(shell().env(IDENTITY, identity).ok().stdout.trim(), scene.sum());
    }
    for refused in
        [shell().env_remove(IDENTITY).run(), shell().env(IDENTITY, keys::TWO.secret).run()]
    {
        assert!(!refused.status.success() && refused.stderr.contains("encrypted"), "{refused}");
    }
}

#[test]
fn threads_and_forked_children_read_and_follow() {
    let mut scene = Scene::new(Kind::S3);
    let first = scene.upload();
    let (earlier, mut python) = (scene.sum(), scene.python());
    let parameters = "poll_interval=20ms&cache_size=0";
    let read = format!("connect(n, {:?}) or run(n, {SUM:?})", uri(parameters));
    assert_eq!(python.eval(&format!("in_threads(4, lambda n: {read})")), json!(vec![&earlier; 4]));

    python.open("old", parameters);
    python.run("old", &format!("pragma litestream_time = '{first}'"));
    scene.app.commit();
    scene.upload();
    let work = format!("lambda n='new': [{read}, run(0, {SUM:?}), run('old', {SUM:?})]");
    let expected = json!({ "value": [scene.sum(), scene.sum(), earlier] });
    assert_eq!(python.eval(&format!("in_child({work})")), expected);
    assert_eq!(python.eval(&format!("in_child(lambda: in_child({work}))"))["value"], expected);

    // The children have closed what they inherited, and the parent has lost nothing by it.
    python.open("a", parameters);
    scene.app.commit();
    scene.upload();
    python.wait_for("a", SUM, &scene.sum());
    python.0.close_stdin();
    assert_eq!(python.0.wait().assert_ok().stderr, "");
}
