//! The test kit for shell scripts.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use clap::{Parser, ValueEnum};
use testkit::{Kind, REGION, Sandbox};

#[derive(Parser)]
enum Job {
    /// Runs COMMAND beside an S3 server that has one empty bucket and a proxy in front of it.
    ///
    /// COMMAND gets TESTKIT_BUCKET, TESTKIT_ENDPOINT, TESTKIT_PROXY_ENDPOINT, AWS credentials, and
    /// TESTKIT_DIR, a folder that is removed afterwards. Both ends are on loopback.
    WithS3 {
        #[arg(long, default_value = "ministack")]
        server: Server,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Server {
    Ministack,
    Minio,
}

fn main() -> ExitCode {
    match Job::parse() {
        Job::WithS3 { server: Server::Ministack, command } => with_s3(Kind::Ministack, &command),
        Job::WithS3 { server: Server::Minio, command } => with_s3(Kind::Minio, &command),
    }
}

fn with_s3(kind: Kind, command: &[String]) -> ExitCode {
    let sandbox = Sandbox::new();
    let bucket = sandbox.backend(kind);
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
