//! Litestream's commands, config and socket, with Litestream as the judge where it can be.

mod daemon;
mod differential;
mod directory;
mod exec;
mod help;
mod process;
mod socket;
mod users;

use crate::support::*;

pub fn replicate(sandbox: &Sandbox, flags: &[&str], db: &str, replica: &Backend) -> Cmd {
    sandbox.sidecar(["replicate"]).args(flags).args([db, &replica.url()])
}

/// Fills the replica from `another.db`, so that it refuses any other database.
pub fn replica_of_another_database(sandbox: &Sandbox, replica: Backend) -> Backend {
    App::open(sandbox.path("another.db")).grow_to(2_000_000);
    replicate(sandbox, &["-once"], "another.db", &replica).ok();
    replica
}

/// Writes `litestream.yml`, with a socket, and makes it every later command's config.
fn configure(sandbox: &Sandbox, yaml: &str) -> Control {
    let control = Control::new(sandbox.path("control.sock"));
    let socket = format!("socket: {{enabled: true, path: {:?}}}", control.path);
    let config = sandbox.write_file("litestream.yml", format!("{socket}\n{yaml}\n"));
    sandbox.set_env("LITESTREAM_CONFIG", config.display().to_string());
    control
}

/// Starts `replicate` on that config.
fn serve(sandbox: &Sandbox, tool: Tool, control: &Control) -> Daemon {
    let mut daemon = sandbox.tool(tool, ["replicate", "-config", "litestream.yml"]).spawn();
    wait_until("the control socket", || {
        assert!(daemon.is_running(), "{}", daemon.log());
        control.answers()
    });
    daemon
}

/// The paths in `/list`, relative to the sandbox.
fn listed(sandbox: &Sandbox, control: &Control) -> Vec<String> {
    let prefix = format!("{}/", sandbox.dir().display());
    let reply = control.get("/list").json();
    let paths = reply["databases"].as_array().unwrap().iter().map(|item| item["path"].as_str());
    paths.map(|path| path.unwrap().replace(&prefix, "")).collect()
}
