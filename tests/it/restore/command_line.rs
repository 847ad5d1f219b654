//! The same command lines through both binaries.

use super::*;

/// What a script could see of a run. Our errors may say more after Litestream's words.
fn observe(sandbox: &Sandbox, tool: Tool, line: &str) -> (Option<i32>, String, String, Vec<u8>) {
    let out = sandbox.path("out/o");
    fs::remove_dir_all(out.parent().unwrap()).unwrap();
    for (name, content) in [("full", "text"), ("empty", ""), ("blocked", ""), ("blocked-wal", "")] {
        sandbox.write_file(format!("out/{name}"), content);
    }
    let run = sandbox.tool(tool, line.split(' ')).run();
    let steady = |line: &str| match line.split_once(" level=") {
        Some((_, logged)) => Some(format!("{logged}\n")),
        None => (!line.contains("duration_ms")).then(|| format!("{line}\n")),
    };
    // The usage text is each program's own.
    let stdout = run.stdout.lines().filter(|_| !run.stderr.contains("for flag")).filter_map(steady);
    let error = run.stderr.lines().find(|line| line.starts_with("Error: ")).unwrap_or_default();
    // One of Litestream's messages has a no-break space.
    let error = error.replace('\u{a0}', " ");
    let files = ["o", "full", "empty", "deep/er"].map(|name| fs::read(out.with_file_name(name)));
    (run.code(), stdout.collect(), error, files.into_iter().flatten().flatten().collect())
}

#[test]
fn restore_and_ltx_answer_as_litestream_does() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("app.db"));
    for flags in [&[][..], &["-force-snapshot"], &[]] {
        app.step();
        replicate_once(&sandbox, Tool::Litestream, &app, &replica, flags);
    }
    let config =
        format!("dbs:\n  - path: {:?}\n    replica:\n      url: {}\n", app.path, replica.url());
    sandbox.write_file("c.yml", config);

    for line in [
        "ltx URL",
        "ltx -level all -json URL",
        "ltx --level=9 -config c.yml app.db",
        "ltx -level 4 -json URL",
        "wal -level all URL",
        "ltx NONE",
        "ltx",
        "ltx -level 10 URL",
        "ltx -level x URL",
        "ltx -config c.yml URL",
        "ltx -config c.yml other.db",
        "restore -o out/o URL",
        "restore -o out/deep/er -parallelism 1 -json URL",
        "restore -config c.yml -o out/o -txid 0000000000000001 -json app.db",
        "restore -config c.yml -o out/o -timestamp 2999-01-01T00:00:00.5+02:00 app.db",
        "restore -o out/o -txid 0000000000000000 URL",
        "restore -o out/o -integrity-check full URL",
        "restore -o out/o -integrity-check quick -json URL",
        "restore -o out/o -dry-run URL",
        "restore -config c.yml -dry-run -json app.db",
        "restore -o out/empty URL",
        "restore -o out/full -force URL",
        "restore -o out/full -if-db-not-exists URL",
        "restore -o out/full -if-db-not-exists -json URL",
        "restore -o out/o -if-replica-exists NONE",
        "restore -o out/o -if-replica-exists -dry-run NONE",
        "restore",
        "restore URL",
        "restore -o out/o URL extra",
        "restore -o out/o NONE",
        "restore -o out/full URL",
        "restore -o out/blocked URL",
        "restore -o out URL",
        "restore -config c.yml app.db",
        "restore -o out/o -txid 1 URL",
        "restore -o out/o -txid 0000000000000099 URL",
        "restore -o out/o -timestamp yesterday URL",
        "restore -config c.yml -o out/o -timestamp 2001-01-01T00:00:00Z app.db",
        "restore -config c.yml -o out/o -txid 0000000000000001 -timestamp 2999-01-01T00:00:00Z app.db",
        "restore -o out/o -integrity-check deep URL",
        "restore -o out/o -f -txid 0000000000000001 URL",
        "restore -config c.yml -o out/o -f -timestamp 2999-01-01T00:00:00Z app.db",
        "restore -o out/o -f -dry-run URL",
        "restore -o out/full -f URL",
    ] {
        let line = line.replace("URL", &replica.url()).replace("NONE", &replica.at("none").url());
        let (code, stdout, error, files) = observe(&sandbox, Tool::Litestream, &line);
        let ours = observe(&sandbox, Tool::Ours, &line);
        assert_eq!((ours.0, ours.1), (code, stdout), "{line}");
        assert!(ours.2.starts_with(&error), "{line}: {:?} for {error:?}", ours.2);
        assert!(ours.3 == files, "{line}: the files differ");
    }
}

#[test]
fn a_failed_restore_changes_nothing() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("out/app.db");
    restore(&sandbox, &replica, &output, &[]).ok();
    assert_eq!(beside(&output), ["app.db"]);

    app.step();
    for suffix in ["", "-wal", "-shm"] {
        sqlite::copy(sqlite::companion(&app.path, suffix), sqlite::companion(&output, suffix));
    }
    let files = || ["", "-wal"].map(|suffix| fs::read(sqlite::companion(&output, suffix)).unwrap());
    let before = files();
    flip_bit(&replica, &replica.ltx_keys(9)[0]);
    restore(&sandbox, &replica, &output, &["-force"]).run().assert_code(1).assert_says("checksum");
    assert!(files() == before);
    assert_eq!(beside(&output), ["app.db", "app.db-shm", "app.db-wal"]);
}

#[test]
fn force_replaces_an_output_of_a_format_that_sqlite_refuses() {
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    let mut image = sqlite::image(&app.path);
    image[47] = 5;
    let output = sandbox.write_file("out.db", image);
    restore(&sandbox, &replica, &output, &["-force"]).ok();
    assert_same_rows(&app.path, &output);
}
