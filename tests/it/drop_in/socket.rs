//! The socket as a file, and as swamp uses it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use serde_json::json;

use super::{configure, listed, serve};
use crate::support::*;

const ONE: &str = "dbs: [{path: a.db, replica: {path: r}}]";

#[test]
fn a_reply_ends_with_the_connection_and_a_huge_request_is_refused() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("a.db"));
    let daemon = sandbox.replicate(Tool::Ours, "a.db", &replica, "");
    assert_eq!(fs::metadata(&daemon.control.path).unwrap().permissions().mode() & 0o777, 0o600);
    app.step();

    let body = json!({ "path": daemon.db, "wait": true, "timeout": i64::MAX }).to_string();
    let mut stream = UnixStream::connect(&daemon.control.path).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = "POST /sync HTTP/1.1\r\nHost: litestream\r\nConnection: close";
    write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("replicated_txid"), "{reply}");
    sandbox.assert_restores("a.db", &replica);

    let reply = daemon.control.post("/sync", &json!({ "path": "x".repeat(65_536) }));
    assert_eq!(reply.status, 413);
    daemon.ack();
}

#[test]
fn a_live_socket_is_waited_for_a_stale_one_replaced_and_a_file_left_alone() {
    let sandbox = Sandbox::new();
    App::open(sandbox.path("a.db")).step();
    let control = configure(&sandbox, "");
    let mut first = serve(&sandbox, Tool::Ours, &control);
    configure(&sandbox, ONE);
    let mut second = serve(&sandbox, Tool::Ours, &control);
    second.wait_for_log("another process listens there");
    assert_eq!(control.get("/info").json()["pid"], first.pid());
    first.kill();
    wait_until("the second daemon to take over", || control.answers());
    assert_eq!(listed(&sandbox, &control), ["a.db"]);
    second.stop().assert_ok();
    assert!(!control.path.exists());

    fs::write(&control.path, "notes").unwrap();
    sandbox.sidecar(["replicate", "-once"]).ok().assert_says("is not a socket");
    assert_eq!(fs::read(&control.path).unwrap(), b"notes");
}

#[test]
fn a_database_is_held_once_and_a_replica_has_one_database() {
    let sandbox = Sandbox::new();
    App::open(sandbox.path("a.db")).step();
    App::open(sandbox.path("b.db")).step();
    std::os::unix::fs::symlink("a.db", sandbox.path("soft.db")).unwrap();
    fs::hard_link(sandbox.path("a.db"), sandbox.path("hard.db")).unwrap();

    configure(
        &sandbox,
        "dbs: [{path: a.db, replica: {path: r}}, {path: b.db, replica: {path: r}}]",
    );
    sandbox.sidecar(["replicate"]).run().assert_code(1).assert_says("cannot share the replica");
    assert!(!sandbox.path("r").exists());

    let twice = "dbs: [{path: a.db, replica: {path: r}}, {path: soft.db, replica: {path: s}}]";
    let control = configure(&sandbox, twice);
    let daemon = serve(&sandbox, Tool::Ours, &control);
    daemon.wait_for_log("listed twice");
    let register = |db: &str, folder: &str| {
        let url = format!("file://{}", sandbox.path(folder).display());
        control.post("/register", &json!({ "path": db, "replica_url": url }))
    };
    assert_eq!(register("hard.db", "s").json()["status"], "already_registered");
    assert!(register("b.db", "r").text().contains("cannot share the replica"));
    assert_eq!(listed(&sandbox, &control), ["a.db"]);
    assert_eq!(control.ack(&sandbox.path("soft.db")), control.ack(&sandbox.path("a.db")));
    assert!(!sandbox.path("s").exists());
}
