//! The same command lines and requests through both binaries.

use super::{configure, serve};
use crate::support::*;

const BOTH: [Tool; 2] = [Tool::Ours, Tool::Litestream];

/// What differs between two runs of one program.
const VOLATILE: [&str; 6] =
    ["pid", "uptime", "started", "duration_ms", "last_sync_at", "last sync"];

fn steady(text: &str) -> String {
    let cut = |line: &str| {
        let starts = VOLATILE.iter().filter_map(|name| line.to_lowercase().find(name));
        format!("{}\n", &line[..starts.min().unwrap_or(line.len())])
    };
    let text: String = text.lines().filter(|line| !line.starts_with("time=")).map(cut).collect();
    // A new replica's first position is 1 for Litestream, and 2 for us: a snapshot comes first.
    text.replace("txid: 2\n", "txid: 1\n")
        .replace("txid\": 2", "txid\": 1")
        .replace("txid\":2", "txid\":1")
}

/// The status and both streams, less the program's name, usage text, advice and log lines.
fn observe(sandbox: &Sandbox, tool: Tool, line: &str) -> String {
    let output = sandbox.tool(tool, line.split_whitespace()).run();
    let is_usage = output.stdout.to_lowercase().contains("usage:");
    let stdout = if is_usage { "usage".into() } else { steady(&output.stdout) };
    let is_advice = |line: &str| line.starts_with("Hint: ") || line.contains(".yml: line ");
    let stderr: Vec<_> = output.stderr.lines().filter(|line| !is_advice(line)).collect();
    format!("$ {line}\n{:?}\n{stdout}--- stderr\n{}", output.code(), stderr.join("\n"))
        .replace(&*sandbox.dir().to_string_lossy(), "")
        .replace("swamp-sidecar", "litestream")
}

#[track_caller]
fn assert_alike([ours, theirs]: [Vec<String>; 2]) {
    let pairs = ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs);
    let shown: Vec<_> =
        pairs.map(|(ours, theirs)| format!("OURS {ours}\nTHEIRS {theirs}")).collect();
    assert!(shown.is_empty() && ours.len() == theirs.len(), "{}", shown.join("\n\n"));
}

const OFFLINE: &str = "
-h
--help
help
-x
unheard-of
version
databases
databases -json
databases --json=false -config=litestream.yml
databases -config missing.yml --config litestream.yml -json=T
databases -no-expand-env
databases -config missing.yml
databases -config empty.yml -json
databases -config merged.yml
databases -json false
databases -json=maybe
databases -config
databases -nope
databases ---json
status
status -json
status /elsewhere.db
status -nope
status -config missing.yml
reset
reset missing.db
reset a.db
reset -dry-run a.db
reset a.db b.db
wal
replicate a.db
replicate -config litestream.yml a.db file://ROOT/r
replicate a.db file://ROOT/r -once
replicate a.db ROOT/r
replicate a.db gcp://bucket/a
replicate -once -exec true
replicate -force-snapshot
replicate -enforce-retention
replicate -once -config dir.yml
replicate -once -force-snapshot -enforce-retention a.db file://ROOT/r
info -socket s extra
info -socket s -timeout 0
info -socket s -timeout soon
list -socket s -timeout -1
sync -socket s
sync -socket s a.db -wait
start -socket s
stop -socket s
register -socket s
register -socket s a.db
unregister -socket s";

#[test]
fn offline_commands_answer_as_litestream_does() {
    assert_alike(BOTH.map(|tool| {
        let sandbox = Sandbox::new();
        App::open(sandbox.path("a.db")).step();
        sandbox.set_env("NAME", "données");
        let dbs = "dbs:\n  - {path: a.db, replica: {path: r}}\n  - path: ${NAME}.db\n    replica: {path: s}";
        configure(&sandbox, dbs);
        let merged = "x-a: &a {path: a, replica: {path: r}}\nx-b: &b {path: b}\ndbs:\n\
            - {<<: [*b, *a]}\n- {<<: *a, path: c}\n- {path: d, <<: *a}";
        sandbox.write_file("merged.yml", merged);
        sandbox.write_file("empty.yml", "dbs:\n");
        sandbox.write_file("dir.yml", "dbs: [{dir: ., pattern: '*.none', replica: {path: r}}]");
        let lines = OFFLINE.replace("ROOT", &sandbox.dir().to_string_lossy());
        lines.lines().map(|line| observe(&sandbox, tool, line)).collect()
    }));
}

#[test]
fn a_bad_config_is_refused_in_litestreams_words() {
    let sandbox = Sandbox::new();
    assert_alike(BOTH.map(|tool| {
        let configs = [
            "dbs: [{path: a, dir: b}]",
            "dbs: [{replica: {path: b}}]",
            "dbs: [{dir: b}]",
            "dbs: [{path: a}]",
            "dbs: [{path: a, watch: true}]",
            "dbs: [{path: a, meta-dir: x}]",
            "dbs: [{dir: a, pattern: x, meta-dir: x, meta-path: y}]",
            "dbs: [{path: a, replica: {path: b}, replicas: [{path: c}]}]",
            "dbs: [{path: a, replica: {path: 'file:///b'}}]",
            "dbs: [{path: a, replica: {url: 'file:///b', path: x}}]",
            "dbs: [{path: a, replica: {type: tape}}]",
            "dbs: [{path: a, replica: {type: file}}]",
            "dbs: [{path: a, replica: {path: b}}, {path: ./a, replica: {path: c}}]",
            "levels: [{interval: 0s}]",
            "snapshot: {interval: 0s}",
            "snapshot: {retention: 0}",
            "heartbeat-interval: 59s",
            "l0-retention-check-interval: 0s",
            "shutdown-sync-interval: 0s",
        ];
        let refusal = |config| {
            sandbox.write_file("bad.yml", config);
            format!("{config}: {}", observe(&sandbox, tool, "databases -config bad.yml"))
        };
        configs.map(refusal).into()
    }));
}

const CLIENTS: &str = "\
info
info -json
list
list -json
sync -wait a.db
sync -json -wait a.db
sync a.db
sync missing.db
start a.db
stop a.db
stop -json a.db
list
sync a.db
start -json a.db
stop missing.db
register -replica file://ROOT/rb b.db
register -replica file://ROOT/rb b.db
register -json -replica file://ROOT/rb b.db
register -replica nowhere c.db
unregister -json b.db
unregister b.db
stop a.db
unregister a.db
list
list -json";

/// Each daemon is driven by each binary's clients.
#[test]
fn socket_clients_and_daemons_are_interchangeable() {
    let session = |server, client| {
        let sandbox = Sandbox::new();
        let mut app = App::open(sandbox.path("a.db"));
        app.step();
        let control = configure(&sandbox, "dbs: [{path: a.db, replica: {path: r}}]");
        let _daemon = serve(&sandbox, server, &control);
        control.ack(&sandbox.path("a.db"));
        wait_until("a first sync", || control.get("/list").text().contains("last_sync_at"));
        let lines = CLIENTS.replace("ROOT", &sandbox.dir().to_string_lossy());
        let observe = |line: &str| {
            let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
            observe(&sandbox, client, &format!("{command} -socket control.sock {rest}"))
        };
        lines.lines().map(observe).collect::<Vec<_>>()
    };
    let expected = session(Tool::Litestream, Tool::Litestream);
    assert!(expected[4].contains("replica_txid: 1"), "{}", expected[4]);
    for [server, client] in [BOTH, [Tool::Litestream, Tool::Ours], [Tool::Ours; 2]] {
        assert_alike([session(server, client), expected.clone()]);
    }
}

#[test]
fn requests_get_litestreams_statuses_and_bodies() {
    assert_alike(BOTH.map(|tool| {
        let sandbox = Sandbox::new();
        let mut app = App::open(sandbox.path("a.db"));
        app.step();
        let control = configure(&sandbox, "dbs: [{path: a.db, replica: {path: r}}]");
        let _daemon = serve(&sandbox, tool, &control);
        control.ack(&sandbox.path("a.db"));
        let exchange = |(method, target, body)| {
            let reply = control.request(method, target, body).unwrap();
            let mut text = reply.text();
            if text.starts_with("{\"error\"") && text.ends_with("}\n") {
                text = reply.json()["error"].to_string();
            }
            let text = steady(&text).replace(&*sandbox.dir().to_string_lossy(), "");
            format!("{method} {target} {body}: {} {text}", reply.status)
        };
        [
            ("GET", "/txid?path=a.db", ""),
            ("GET", "/txid?path=b.db", ""),
            ("GET", "/txid", ""),
            ("GET", "/debug/sync-status?path=b.db", ""),
            ("GET", "/nowhere", ""),
            ("GET", "/sync", ""),
            ("POST", "/info", ""),
            ("POST", "/sync", ""),
            ("POST", "/sync", "{}"),
            ("POST", "/sync", r#"{"path":7}"#),
            ("POST", "/sync", r#"{"path":"b.db"}"#),
            ("POST", "/sync", r#"{"path":"./a.db","wait":true,"timeout":null,"more":1}"#),
            ("POST", "/sync", r#"{"path":"a.db","wait":true,"timeout":4000000000}"#),
            ("POST", "/register", r#"{"path":"b.db"}"#),
            ("POST", "/start", r#"{"path":"b.db"}"#),
            ("POST", "/unregister", r#"{"path":"b.db"}"#),
            ("POST", "/stop", r#"{"path":"a.db"}"#),
            ("POST", "/sync", r#"{"path":"a.db"}"#),
        ]
        .map(exchange)
        .into()
    }));
}
