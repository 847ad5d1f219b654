//! What a caller cannot do.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use super::*;

#[test]
fn a_caller_needs_the_right_host_and_no_origin_or_else_the_token() {
    let status_for_host = |scene: &Scene, host: &str, more: &str| {
        let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
        let mut stream = TcpStream::connect(scene.address).unwrap();
        let head = format!(
            "POST / HTTP/1.1\r\nHost: {host}\r\n{more}Content-Type: application/json\r\nContent-Length: {}",
            body.len()
        );
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        String::from_utf8_lossy(&start[9..]).into_owned()
    };
    const ORIGIN: &str = "Origin: http://page.invalid\r\n";
    let open = Scene::new(Kind::Folder, "");
    assert_eq!(status_for_host(&open, "localhost:3001", ""), "200");
    assert_eq!(status_for_host(&open, "page.invalid:3001", ""), "403");
    assert_eq!(status_for_host(&open, "localhost:3001", ORIGIN), "403");
    let client = json!({ "name": "script", "version": "1" });
    let hello =
        json!({ "protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": client });
    assert_eq!(
        open.post(&[], "initialize", hello).json()["result"]["protocolVersion"],
        "2025-03-26"
    );

    let locked = Scene::new(Kind::Folder, "mcp-token: sesame");
    for (token, more, status) in [
        ("Bearer sesame", "", "200"),
        ("Bearer sesame", ORIGIN, "403"),
        ("Bearer sesam", "", "401"),
        ("Bearer sesamE", "", "401"),
        ("Bearer ", "", "401"),
        ("", "", "401"),
    ] {
        let headers = format!("Authorization: {token}\r\n{more}");
        assert_eq!(status_for_host(&locked, "backup.invalid", &headers), status, "{headers}");
    }

    for settings in ["mcp-addr: ':0'", "mcp-addr: 0.0.0.0:0\nmcp-token: ${UNSET}"] {
        open.sandbox.write_file("public.yml", settings);
        open.sandbox
            .sidecar(["replicate", "-config", "public.yml"])
            .run()
            .assert_code(1)
            .assert_says("needs a token");
    }
}

#[test]
fn no_tool_replaces_removes_or_reaches_beyond_the_config() {
    let scene = Scene::new(Kind::S3, "");
    let (sandbox, path) = (&scene.sandbox, &scene.app.path);
    let precious = [
        ("precious.db", "data"),
        ("empty.db", ""),
        ("gone.db-wal", "commits"),
        (".app.db-litestream/ltx/0/x", "upload"),
    ];
    precious.iter().for_each(|(name, content)| drop(sandbox.write_file(name, content)));
    symlink("precious.db", sandbox.path("link.db")).unwrap();
    symlink("profile", sandbox.path("dangling.db")).unwrap();
    for output in ["precious.db", "empty.db", "gone.db", "link.db", "dangling.db", "app.db", ""] {
        scene.assert_refuses("restore", json!({ "path": path, "o": output }), "already exists");
    }
    for output in ["-", "app.db-journal", "profile", "--force"] {
        scene.assert_refuses("restore", json!({ "path": path, "o": output }), "must end in");
    }
    scene.assert_refuses(
        "restore",
        json!({ "path": path, "o": "a.db", "force": true }),
        "has no argument",
    );
    scene.assert_refuses(
        "restore",
        json!({ "path": path, "o": "a.db", "txid": "--force" }),
        "invalid txid",
    );
    scene.assert_refuses("restore", json!({ "o": "a.db" }), "path is required");
    scene.call("reset", json!({ "path": path })).unwrap();
    scene.assert_refuses("reset", json!({ "path": "precious.db" }), "not found in config");

    for sql in [
        "attach 'made.db' as made",
        "vacuum into 'made.db'",
        "delete from records",
        "pragma hard_heap_limit = 1",
        "pragma temp_store_directory = '.'",
        "select load_extension('made.db')",
    ] {
        for tool in ["query", "history"] {
            scene.assert_refuses(tool, json!({ "sql": sql }), "Code: sql_");
        }
    }
    assert!(
        scene
            .call("query", json!({ "sql": "pragma table_info(records)" }))
            .unwrap()
            .contains("body")
    );

    let (proxy, elsewhere) = scene.replica.proxied();
    let config = format!("dbs: [{{path: {path:?}, replica: {{url: {:?}}}}}]", elsewhere.url());
    let config = sandbox.write_file("other.yml", config);
    scene.assert_refuses(
        "ltx",
        json!({ "path": path, "config": config }),
        "no config but the server's",
    );
    for tool in ["ltx", "history", "verify", "restore"] {
        for url in [elsewhere.url(), scene.replica.at("other").url()] {
            scene.assert_refuses(tool, json!({ "path": url }), "no replica at that URL");
        }
    }
    scene.assert_refuses("verify", json!({ "replica": elsewhere.url() }), "replica");
    assert_eq!(proxy.traffic().count(|_| true), 0);

    for (name, content) in precious {
        assert_eq!(fs::read_to_string(sandbox.path(name)).unwrap(), content);
    }
    assert!(["made.db", "profile", "a.db", "gone.db"].iter().all(|it| !sandbox.path(it).exists()));
}

#[test]
fn a_restore_takes_no_place_that_has_another_use() {
    let more = "  - {path: absent.db, replica: {path: absent}}
  - {dir: tenants, pattern: '*.db', watch: true, replica: {path: tenant-replicas}}";
    let sandbox = Sandbox::new();
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
    app.commit();
    symlink(sandbox.path("tenants/x").parent().unwrap(), sandbox.path("alias")).unwrap();
    let replicator =
        sandbox.replicate(Tool::Ours, "app.db", &replica, &format!("{more}\n{SETTINGS}"));
    replicator.ack();
    let scene =
        Scene { address: Scene::address_of(&replicator), replicator, app, replica, sandbox };
    let in_replica = scene.replica.folder().join("ltx/0/x.db").display().to_string();
    for (output, cause) in [
        ("app.db-journal/x.db", "a folder that exists"),
        ("absent.db", "another database"),
        ("tenants/new.db", "another database"),
        ("alias/new.db", "another database"),
        (&in_replica, "of a replica"),
    ] {
        scene.assert_refuses("restore", json!({ "path": "app.db", "o": output }), cause);
    }
    assert!(!scene.sandbox.path("app.db-journal").exists());
    scene.call("restore", json!({ "path": "app.db", "o": "tenants/copy.sqlite" })).unwrap();
}

#[test]
fn sql_is_bounded_and_replication_goes_on() {
    let mut scene = Scene::new(Kind::Folder, "");
    let endless = "with recursive n(i) as (select 1 union all select i + 1 from n)";
    for (sql, timeout, cause) in [
        (format!("{endless} select count(*) from n"), "200ms", "time limit"),
        (format!("{endless} select zeroblob(9000) from n"), "", "cut off at 256 KiB"),
        (
            format!("{endless} select i, zeroblob(99000) || '' from n order by -i"),
            "",
            "over 64 MiB",
        ),
        ("select length(randomblob(900000000))".into(), "", "too big"),
    ] {
        scene.assert_refuses("query", json!({ "sql": sql, "timeout": timeout }), cause);
    }
    let sql = format!("{endless} select count(*) from n");
    scene.assert_refuses("history", json!({ "sql": sql, "timeout": "200ms" }), "time limit");

    scene.app.commit();
    scene.replicator.ack();
    scene.sandbox.assert_restores("app.db", &scene.replica);
}
