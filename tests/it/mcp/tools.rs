//! What the tools give.

use super::*;

#[test]
fn the_official_client_uses_every_tool_of_a_running_sidecar() {
    let mut scene = Scene::new(Kind::S3, "mcp-token: open-sesame");
    let (first, earlier) =
        (format!("{:016x}", scene.replicator.ack()), sqlite::rows(&scene.app.path));
    scene.app.insert(2);
    scene.replicator.ack();
    let url = format!("http://{}/mcp", scene.address);
    let mut client = Client::start(&scene.sandbox, &[&url, "open-sesame"]);
    let (path, config) =
        (scene.app.path.to_str().unwrap(), scene.replicator.config.to_str().unwrap());

    // The tools and arguments of Litestream 0.5.17.
    for (tool, arguments, required) in [
        ("version", "", ""),
        ("databases", "config", ""),
        ("info", "config", ""),
        ("status", "config path", ""),
        ("ltx", "config path", "path"),
        ("reset", "config path", "path"),
        (
            "restore",
            "config if_db_not_exists if_replica_exists o parallelism path timestamp txid",
            "path",
        ),
    ] {
        let schema = &client.schemas[format!("litestream_{tool}")];
        assert!(
            arguments.split_whitespace().all(|it| schema["properties"][it].is_object()),
            "{schema}"
        );
        assert_eq!(schema["required"], json!(Vec::from_iter(required.split_whitespace())));
    }

    let printed = |words: &[&str]| Ok(scene.sandbox.sidecar(words).ok().stdout);
    assert_eq!(client.call("version", json!({})), printed(&["version"]));
    let databases = client.call("databases", json!({ "config": config }));
    assert_eq!(databases, printed(&["databases", "-config", config]));
    let files = client.call("ltx", json!({ "path": scene.replica.url() }));
    assert_eq!(files, printed(&["ltx", "-config", config, path]));
    let info = client.call("info", json!({})).unwrap();
    assert!(info.contains(&databases.unwrap()) && info.contains(&files.unwrap()), "{info}");
    assert!(client.call("status", json!({ "path": path })).unwrap().contains(" ok "));
    assert_eq!(
        client.call("history", json!({})),
        printed(&["history", "--replica", &scene.replica.url()])
    );
    let changes = client.call("history", json!({ "sql": COUNT })).unwrap();
    assert_eq!(
        Vec::from_iter(changes.lines().filter_map(|it| it.rsplit(' ').next())),
        ["RESULT", "5", "3"]
    );
    assert_eq!(client.call("query", json!({ "sql": COUNT })).unwrap(), "[{\"n\":5}]\n");
    assert_eq!(
        client.call("query", json!({ "sql": COUNT, "at": first })).unwrap(),
        "[{\"n\":3}]\n"
    );
    assert!(client.call("verify", json!({})).unwrap().contains("database:   equal"));
    assert!(
        client.call("reset", json!({ "path": path })).unwrap().contains("No files were removed")
    );

    client
        .call("restore", json!({ "path": path, "o": "old.db", "txid": first, "parallelism": "2" }))
        .unwrap();
    sqlite::assert_rows(&earlier, scene.sandbox.path("old.db"));
    let skipped = client.call(
        "restore",
        json!({ "path": path, "if_db_not_exists": true, "if_replica_exists": true }),
    );
    assert!(skipped.unwrap().contains("already exists"));

    // Had a tool dropped the sidecar's locks, this last connection would delete the WAL as it closes.
    drop(scene.app);
    assert!(scene.sandbox.path("app.db-wal").exists());
    let log = scene.replicator.stop().assert_ok().stdout.clone();
    assert!(log.lines().all(|line| line.starts_with("time=")) && !log.contains("sesame"), "{log}");
}

#[test]
fn a_datastore_is_served_on_standard_input() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    sandbox
        .write_sql("copy.db", &datastore, "create table records(x); insert into records values (1)")
        .ok();
    let server = [
        peers::product().display().to_string(),
        "mcp".into(),
        format!("--replica={}", datastore.url()),
    ];
    let mut client = Client::start(&sandbox, &server.each_ref().map(String::as_str));
    assert_eq!(client.call("query", json!({ "sql": COUNT })).unwrap(), "[{\"n\":1}]\n");
    assert!(client.call("verify", json!({})).unwrap().contains(": ok"));
    client
        .call("restore", json!({ "path": datastore.url(), "o": "out.db", "at": "latest" }))
        .unwrap();
    assert_same_rows(sandbox.path("copy.db"), sandbox.path("out.db"));
    let elsewhere = client.call("history", json!({ "path": sandbox.dir() }));
    assert!(elsewhere.unwrap_err().contains("the server has only"));
    client.process.close_stdin();
    client.process.wait().assert_ok();
    assert_eq!(sandbox.command(&server[0]).args(&server[1..]).ok().stdout, "");
}

#[test]
fn a_missing_database_is_restored_and_then_replicated() {
    let mut scene = Scene::new(Kind::Folder, "");
    scene.replicator.stop().assert_ok();
    let lost = scene.sandbox.path("moved/app.db");
    scene.replicator = scene.sandbox.replicate(Tool::Ours, &lost, &scene.replica, SETTINGS);
    scene.address = Scene::address_of(&scene.replicator);
    scene.call("restore", json!({ "path": lost })).unwrap();
    assert_same_rows(&scene.app.path, &lost);
    App::open(&lost).commit();
    wait_until("an acknowledgement", || scene.replicator.try_ack(10).is_ok());
    scene.sandbox.assert_restores(&lost, &scene.replica);
}
