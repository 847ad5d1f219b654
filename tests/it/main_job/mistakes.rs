//! Each common mistake gets an error that names its cause, and changes nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use walkdir::WalkDir;

use crate::support::*;

const DB: &str = "a/commits.db";

/// The four ways to reach a replica. `write` and `read` would leave a file called `ran`.
fn commands(sandbox: &Sandbox, url: &str) -> [Cmd; 4] {
    [
        sandbox.sidecar(["write", "--db", DB, "--replica", url, "--", "touch", "a/ran"]),
        sandbox.sidecar(["read", "--db", DB, "--replica", url, "--", "touch", "a/ran"]),
        sandbox.sidecar(["replicate", "-once", DB, url]),
        sandbox.sidecar(["restore", "-if-replica-exists", "-o", "a/restored.db", url]),
    ]
}

/// The user's own files in the checkout; our state is in hidden folders.
fn files(sandbox: &Sandbox) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = WalkDir::new(sandbox.path("a")).max_depth(1).into_iter().flatten();
    let files =
        entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path);
    files.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn assert_refused(sandbox: &Sandbox, command: Cmd, cause: &str) {
    let before = files(sandbox);
    let output = command.run();
    assert!(
        matches!(output.code(), Some(1 | 2)),
        "neither success, a crash nor \"try again\": {output}"
    );
    let error = output.stderr.lines().find(|line| line.to_lowercase().starts_with("error"));
    assert!(
        error.is_some_and(|error| error.contains(cause)),
        "expected an error naming {cause:?} from {output}"
    );
    let after = files(sandbox);
    assert!(after == before, "{:?} became {:?} in {output}", before.keys(), after.keys());
    assert_eq!(sandbox.sidecar_pid(DB), None, "{output}");
}

fn checkout_with_a_database() -> Sandbox {
    let sandbox = Sandbox::new();
    App::open(sandbox.path(DB)).step();
    sandbox
}

#[test]
fn an_endpoint_that_is_no_url() {
    let sandbox = checkout_with_a_database();
    for command in commands(&sandbox, "s3://bucket/app?endpoint=ftp://127.0.0.1:1") {
        assert_refused(&sandbox, command, "endpoint");
    }
}

#[test]
fn a_file_that_is_not_a_database() {
    for kind in [Kind::Folder, Kind::S3] {
        let sandbox = Sandbox::new();
        let (empty, used) = (sandbox.backend(kind), sandbox.backend(kind));
        sandbox.write_sql("b/commits.db", &used, "create table t(x)").ok();
        sandbox.sidecar(["shutdown", "--db", "b/commits.db"]).ok();
        for content in ["notes\n".to_owned(), "name,amount\nrent,900\n".repeat(1000)] {
            sandbox.write_file(DB, content);
            let before = used.listing();
            let [write, _, replicate, _] = commands(&sandbox, &empty.url());
            let [write_over_history, read, ..] = commands(&sandbox, &used.url());
            for command in [write, replicate, write_over_history, read] {
                assert_refused(&sandbox, command, "database");
            }
            assert_eq!((empty.keys(), used.listing()), (vec![], before));
        }
    }
}

#[test]
fn a_bad_url() {
    let sandbox = checkout_with_a_database();
    let server = sandbox.backend(Kind::S3);
    let no_bucket = format!("s3:///data?endpoint={}", server.endpoint());
    let bad_endpoint = format!("s3://{}/data?endpoint=http://127.0.0.1:port", server.bucket);
    for (url, cause) in
        [("s4://bucket/data", "s4"), (&no_bucket, "bucket"), (&bad_endpoint, "endpoint")]
    {
        for command in commands(&sandbox, url) {
            assert_refused(&sandbox, command, cause);
        }
    }
    assert_eq!(
        fs::read_dir(sandbox.dir()).unwrap().count(),
        1,
        "no URL is taken for the name of a folder"
    );
    assert_eq!(server.with_prefix("").keys(), [""; 0]);
}

#[test]
fn a_missing_bucket() {
    for kind in [Kind::S3, Kind::Gcs] {
        let sandbox = checkout_with_a_database();
        let server = sandbox.backend(kind);
        for command in commands(&sandbox, &server.url().replace(&server.bucket, "misspelt")) {
            assert_refused(&sandbox, command, "the bucket misspelt does not exist");
        }
    }
}

#[test]
fn wrong_credentials_on_minio() {
    let sandbox = checkout_with_a_database();
    let datastore = sandbox.backend(Kind::Minio);
    for variable in ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"] {
        for command in commands(&sandbox, &datastore.url()) {
            assert_refused(&sandbox, command.env(variable, "not-the-right-one"), "credentials");
        }
    }
    assert_eq!(datastore.keys(), [""; 0]);
}
