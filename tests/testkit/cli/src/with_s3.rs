//! A server and a proxy for the life of one shell script.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use testkit::{Kind, REGION, Sandbox};

#[derive(clap::Args)]
pub struct Args {
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub fn run(Args { command }: Args) -> ExitCode {
    let sandbox = Sandbox::new();
    let bucket = sandbox.backend(Kind::Ministack);
    let (proxy, _) = bucket.proxied();
    let mut child = Command::new(&command[0]);
    // The caller's own AWS settings could send a request elsewhere.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_"))
    {
        child.env_remove(name);
    }
    let status = child
        .args(&command[1..])
        .envs(bucket.env())
        .envs([("AWS_REGION", REGION), ("AWS_EC2_METADATA_DISABLED", "true")])
        .envs(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"].map(|name| (name, "/dev/null")))
        .envs([
            ("TESTKIT_ENDPOINT", bucket.endpoint()),
            ("TESTKIT_PROXY_ENDPOINT", proxy.endpoint()),
        ])
        .env("TESTKIT_BUCKET", &bucket.bucket)
        .env("TESTKIT_DIR", sandbox.dir())
        .env("SWAMP_SIDECAR_PRIVATE_ROOT", sandbox.private_root())
        .status()
        .expect("COMMAND starts");
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
