//! The manual, its example program and the release archive, held against the built binary.

mod alerts;
mod archive;
mod client;
mod codes;
mod examples;
mod figures;
mod links;
mod pages;
mod platforms;
mod readme;
mod released;
mod slips;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::support::*;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A sandbox in which `swamp-sidecar` is on the `PATH`.
fn sandbox_with_product() -> Sandbox {
    let sandbox = Sandbox::new();
    symlink(peers::product(), sandbox.path("bin/swamp-sidecar")).unwrap();
    // It stands for the application in the examples of `-exec`.
    let app = sandbox.write_file("bin/myapp", "#!/bin/sh\necho myapp is running\nexec sleep 600\n");
    fs::set_permissions(app, fs::Permissions::from_mode(0o755)).unwrap();
    let inherited = sandbox.command("printenv").arg("PATH").ok().stdout;
    sandbox.set_env("PATH", format!("{}:{}", sandbox.path("bin").display(), inherited.trim_end()));
    sandbox
}

fn shell(sandbox: &Sandbox, script: &str) -> Cmd {
    sandbox.command("bash").args(["-euo", "pipefail", "-c", script])
}

fn read(path: impl AsRef<Path>) -> String {
    let path = repository().join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Turns the buckets and system folders that the manual names into folders of the sandbox.
fn confine(text: &str, sandbox: &Sandbox) -> String {
    let dir = sandbox.dir().display();
    let mut text = text.to_owned();
    for folder in ["/etc/", "/run/", "/var/", "/srv/", "/mnt/"] {
        for before in [" ", "\""] {
            text = text.replace(&format!("{before}{folder}"), &format!("{before}{dir}{folder}"));
        }
    }
    text.replace("s3://", &format!("file://{dir}/")).replace("gs://", &format!("file://{dir}/"))
}
