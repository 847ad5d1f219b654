//! No key, password or token is printed or recorded.

use walkdir::WalkDir;

use crate::support::*;

/// 32 bytes in base64.
const KEY: &str = "hunter2hunter2hunter2hunter2hunter2hunter2A=";
const WORD: &str = "hunter2";

#[track_caller]
fn assert_hidden(output: &Output) {
    let text = format!("{}{}", output.stdout, output.stderr);
    assert!(!text.is_empty() && !text.contains(WORD), "{text}");
}

#[test]
fn a_mistake_with_a_url_does_not_print_its_secrets() {
    let sandbox = Sandbox::new();
    sandbox.write_file("c.yml", "dbs: []");
    for url in [
        format!("s3://b/p?endpoint=http://127.0.0.1:1&sse-customer-key={}", KEY),
        format!("s3://id:12/{WORD}@b/p?endpoint=http://127.0.0.1:1"),
    ] {
        for line in [
            "restore URL",
            "restore -txid URL a.db",
            "reset -config c.yml URL",
            "replicate URL",
            "replicate -once URL file:///dev/null/replica",
            "replicate a.db -URL",
            "sync -socket none.sock -timeout URL",
            "write URL",
            "read --db a.db URL",
            "lineage URL",
            "URL",
        ] {
            assert_hidden(&sandbox.sidecar(line.replace("URL", &url).split(' ')).run());
        }
        for broken in
            [url.replace("s3://", ""), url.replace("://b", ":/b").replace("://id", ":/id")]
        {
            if !broken.starts_with("id") {
                assert_hidden(&sandbox.sidecar(["replicate", "a.db", &broken]).run());
                assert_hidden(&sandbox.sidecar(["ltx", "-config", "c.yml", &broken]).run());
            }
        }
    }
}

#[test]
fn a_mistake_in_a_config_does_not_print_its_secrets() {
    let sandbox = Sandbox::new();
    for replica in [
        format!("path: 's3://b/p?sseCustomerKey={KEY}'"),
        format!("url: 'b/p?sseCustomerKey={KEY}'"),
        format!("url: 'sftp://me:{WORD}/x@127.0.0.1:1/p'"),
        format!("url: 's3://b/p', endpoint: 'http://me:{WORD}@127.0.0.1'"),
        format!("url: 's3://b/p', endpoint: 'http://127.0.0.1?token={WORD}'"),
        format!("url: 's3://b/p', secret-access-key:{WORD}"),
        format!("url: 's3://b/p', secret-access-key: {WORD}"),
        format!("url: 's3://b/p', secret-access-key: *{WORD}"),
        format!("url: 's3://b/p', sse-customer-key: {WORD}"),
        format!("url: 's3://b/p', sse-customer-key-path: {KEY}"),
        format!("path: r, password: {WORD}"),
    ] {
        sandbox.write_file("c.yml", format!("dbs: [{{path: a.db, replica: {{{replica}}}}}]"));
        let output = sandbox.sidecar(["databases", "-config", "c.yml"]).run();
        assert!(!output.stderr.is_empty(), "{replica}");
        assert_hidden(&output);
    }
}

#[test]
fn a_key_that_works_reaches_no_output_log_or_file() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Ministack);
    sandbox.set_env("LOG_LEVEL", "trace");
    sandbox.set_env("LITESTREAM_S3_DEBUG", "all");
    let url = |path| format!("{}&sse-customer-key={}", place.at(path).url(), KEY);
    let run = |line: &str, url: &str| {
        assert_hidden(&sandbox.sidecar(line.split(' ').map(|word| word.replace("URL", url))).ok());
    };
    App::open(sandbox.path("app.db")).commit();
    for line in [
        "replicate -once app.db URL",
        "restore -dry-run -o out.db URL",
        "restore -dry-run -json -o out.db URL",
        "restore -json -o out.db URL",
        "verify --json URL",
    ] {
        run(line, &url("a"));
    }
    let mut daemon = sandbox.replicate(Tool::Ours, "out.db", &place.at("b"), "");
    App::open(sandbox.path("c.db")).commit();
    let socket = daemon.control.path.display().to_string();
    run(&format!("register -socket {socket} -replica URL c.db"), &url("c"));
    run(&format!("sync -socket {socket} -wait c.db"), "");
    assert!(!daemon.control.get("/state").text().contains(WORD));
    assert_hidden(&daemon.stop());

    run("write --db copy.db --replica URL -- sqlite3 copy.db vacuum", &url("d"));
    run("status --json --db copy.db --replica URL", &url("d"));
    let files = [sandbox.dir().into(), sandbox.private_root()].into_iter().flat_map(WalkDir::new);
    let files = files.flatten().filter(|entry| entry.file_type().is_file());
    for content in files.filter_map(|entry| std::fs::read(entry.path()).ok()) {
        assert!(!String::from_utf8_lossy(&content).contains(WORD));
    }
}
