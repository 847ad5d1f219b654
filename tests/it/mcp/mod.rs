//! The MCP server, with the official Python client and with plain HTTP.

mod guards;
mod tools;

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::support::*;

const SETTINGS: &str = "levels: [{interval: 876000h}]\nmcp-addr: 127.0.0.1:0";
const COUNT: &str = "select count(*) n from records";

/// An application whose `replicate` serves MCP.
struct Scene {
    replicator: Replicator,
    address: SocketAddr,
    app: App,
    replica: Backend,
    sandbox: Sandbox,
}

impl Scene {
    fn new(kind: Kind, settings: &str) -> Self {
        let sandbox = Sandbox::new();
        let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(kind));
        app.insert(3);
        let replicator =
            sandbox.replicate(Tool::Ours, "app.db", &replica, &format!("{SETTINGS}\n{settings}"));
        replicator.ack();
        Self { address: Self::address_of(&replicator), replicator, app, replica, sandbox }
    }

    fn address_of(replicator: &Replicator) -> SocketAddr {
        wait_for("the MCP server", || {
            replicator.log().split_once("HTTP server\" addr=")?.1.split_once('\n')?.0.parse().ok()
        })
    }

    fn post(&self, headers: &[(&str, &str)], method: &str, params: Value) -> http::Reply {
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let headers = [headers, &[("content-type", "application/json")]].concat();
        http::request(self.address, "POST", "/", &headers, body.to_string().as_bytes()).unwrap()
    }

    /// As a script would, with no handshake.
    fn call(&self, tool: &str, arguments: Value) -> Result<String, String> {
        let params = json!({ "name": format!("litestream_{tool}"), "arguments": arguments });
        let result = &self.post(&[], "tools/call", params).ok().json()["result"];
        let texts = result["content"].as_array().unwrap().iter().map(|it| it["text"].clone());
        outcome(&json!({ "isError": result["isError"], "texts": Vec::from_iter(texts) }))
    }

    #[track_caller]
    fn assert_refuses(&self, tool: &str, arguments: Value, cause: &str) {
        let outcome = self.call(tool, arguments.clone());
        assert!(outcome.as_ref().is_err_and(|it| it.contains(cause)), "{arguments}: {outcome:?}");
    }
}

/// The first text of a success, or all of a failure.
fn outcome(result: &Value) -> Result<String, String> {
    let mut texts = result["texts"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    match result["isError"] == true {
        true => Err(texts.collect()),
        false => Ok(texts.next().unwrap().into()),
    }
}

/// A process that runs `client.py`.
struct Client {
    process: Daemon,
    schemas: Value,
}

impl Client {
    fn start(sandbox: &Sandbox, server: &[&str]) -> Self {
        let python = sandbox.command(peers::mcp_python()).args(["-c", include_str!("client.py")]);
        let mut process = python.args(server).spawn();
        Self { schemas: serde_json::from_str(&process.next_line()).unwrap(), process }
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Result<String, String> {
        self.process.send_line(&json!([format!("litestream_{tool}"), arguments]).to_string());
        outcome(&serde_json::from_str(&self.process.next_line()).unwrap())
    }
}
