//! `-exec`, `-once`, signals and exit statuses.

use super::{configure, replicate};
use crate::support::*;

#[test]
fn a_childs_last_commits_ship_and_its_status_is_kept() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let run = |db: &str, sql: &str, end: &str| {
        let exec = format!("sh -c 'sqlite3 -cmd \".timeout 60000\" {db} \"{sql}\"; {end}'");
        replicate(&sandbox, &["-restore-if-db-not-exists", "-exec", &exec], db, &replica).run()
    };
    run("a.db", "create table t(x); insert into t values(1)", "exit 0").assert_ok();
    run("b.db", "insert into t values(2)", "exit 7").assert_code(7).assert_says("exit status 7");
    run("c.db", "insert into t values(3)", "kill -KILL $$").assert_code(137);
    let restored = sandbox.restore(Tool::Litestream, &replica, &[]);
    assert_eq!(sqlite::query(restored, "select x from t").len(), 3);

    let missing = replicate(&sandbox, &["-exec", "no-such-program"], "c.db", &replica).run();
    missing.assert_code(1).assert_says("cannot start exec command: exec: \"no-such-program\"");
}

#[test]
fn a_replica_that_was_probably_meant_is_pointed_out() {
    let sandbox = Sandbox::new();
    let folder = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("a.db")).step();
    replicate(&sandbox, &["-once"], "a.db", &folder.at("app")).ok();
    let flags = ["-restore-if-db-not-exists", "-exec", "true"];
    let log = replicate(&sandbox, &flags, "b.db", &folder.at("apq")).ok().stdout;
    let line = log.lines().find(|line| line.contains("starting fresh")).unwrap();
    assert!(line.contains("WARN") && line.contains("/app; check the URL"), "{line}");

    let verify = sandbox.sidecar(["verify", "--replica", &folder.at("app").url()]).run();
    verify.assert_code(1).assert_says("`verify URL`");
}

#[test]
fn a_signal_goes_to_the_child_and_what_it_then_commits_ships() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("a.db")).step();
    let script =
        "trap 'sqlite3 -cmd \".timeout 60000\" a.db \"create table farewell(x)\"; exit' TERM
        echo \"ready with $AWS_ACCESS_KEY_ID\"; while :; do sleep 0.05; done";
    sandbox.write_file("app.sh", script);
    let mut daemon = replicate(&sandbox, &["-exec", "sh app.sh"], "a.db", &replica)
        .env_remove("AWS_ACCESS_KEY_ID")
        .env("LITESTREAM_ACCESS_KEY_ID", "inherited")
        .spawn();
    daemon.wait_for_log("ready with inherited");
    daemon.stop();
    let restored = sandbox.restore(Tool::Ours, &replica, &[]);
    assert!(sqlite::query(restored, "select * from farewell").is_empty());

    let exec = "sh -c 'echo asleep; exec sleep 600'";
    let mut daemon =
        replicate(&sandbox, &["-log-level", "warn", "-exec", exec], "a.db", &replica).spawn();
    daemon.wait_for_log("asleep");
    assert_eq!(daemon.stop().assert_ok().stdout, "asleep\n");
}

#[test]
fn a_final_sync_outlasts_a_short_outage_and_fails_loudly_in_a_long_one() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let (proxy, via) = replica.proxied();
    let mut app = App::open(sandbox.path("a.db"));
    let mut stranded = |timeout: &str| {
        proxy.up();
        let settings = format!("shutdown-sync-timeout: {timeout}");
        let daemon = sandbox.replicate(Tool::Ours, "a.db", &via, &settings);
        daemon.ack();
        proxy.down();
        app.step();
        daemon.signal(Signal::SIGTERM);
        daemon.wait_for_log("shutting down");
        daemon
    };
    stranded("500ms").wait().assert_code(1).assert_says("may lack the newest commits");
    stranded("1h").stop().assert_code(1).assert_says("interrupted by SIGTERM");
    let mut patient = stranded("1h");
    proxy.up();
    patient.wait().assert_ok();
    sandbox.assert_restores("a.db", &replica);
}

#[test]
fn no_signal_ends_replicate_without_its_last_upload() {
    use Signal::*;
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("a.db"));
    for (ending, exec) in [(SIGQUIT, ""), (SIGABRT, "exec: sleep 600"), (SIGINT, "exec: sleep 600")]
    {
        let settings = format!("      sync-interval: 1h\n{exec}");
        let mut daemon = sandbox.replicate(Tool::Ours, "a.db", &replica, &settings);
        for ignored in [SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGXFSZ] {
            daemon.signal(ignored);
        }
        app.step();
        daemon.ack();
        assert!(!daemon.log().contains("signal received"), "{}", daemon.log());
        app.step();
        daemon.signal(ending);
        daemon.wait().assert_ok();
        sandbox.assert_restores("a.db", &replica);
    }
}

#[test]
fn a_second_signal_does_not_cut_short_an_upload_that_works() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let (proxy, via) = replica.proxied();
    let mut app = App::open(sandbox.path("a.db"));
    let mut daemon = sandbox.replicate(Tool::Ours, "a.db", &via, "      sync-interval: 1h");
    daemon.ack();
    let slow = proxy.rule(When::upload(), Fault::Delay(std::time::Duration::from_secs(1)));
    app.step();
    daemon.signal(Signal::SIGTERM);
    slow.wait_hit();
    daemon.stop().assert_ok();
    sandbox.assert_restores("a.db", &replica);
}

#[test]
fn once_uploads_what_it_can_and_fails_for_what_it_cannot() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("a.db")).grow_to(300_000);
    let good = format!("{{path: a.db, replica: {{url: '{}'}}}}", replica.url());
    configure(&sandbox, &format!("dbs: [{{path: 0.db, replica: {{path: r}}}}, {good}]"));
    let output = sandbox.sidecar(["replicate", "-once"]).run();
    output.assert_code(1).assert_says("0.db: no position, waiting for data");
    sandbox.assert_restores("a.db", &replica);

    App::open(sandbox.path("a.db")).step();
    let snapshots = replica.ltx_keys(9).len();
    replicate(&sandbox, &["-once", "-force-snapshot"], "a.db", &replica).ok();
    assert_eq!(replica.ltx_keys(9).len(), snapshots + 1);

    drop(App::open(sandbox.path("empty.db")));
    let before = replica.listing();
    replicate(&sandbox, &["-once"], "empty.db", &replica)
        .run()
        .assert_code(1)
        .assert_says("allow-bury");
    assert_eq!(replica.listing(), before);
    replicate(&sandbox, &["-once", "-allow-bury"], "empty.db", &replica).ok();
    sandbox.assert_restores("empty.db", &replica);

    sandbox.sidecar(["reset", "empty.db"]).ok().assert_says("Reset complete.");
    sandbox.sidecar(["reset", "empty.db"]).ok().assert_says("No local state to reset");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let entry = |number| format!("- {{path: {number}.db, replica: {{path: r{number}}}}}\n");
    configure(&sandbox, &format!("dbs:\n{}", (0..3000).map(entry).collect::<String>()));
    let output = sandbox.sidecar(["databases"]).into_std().stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(141), &b""[..]));
}
