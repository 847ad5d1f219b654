//! Checkouts take turns.

use crate::support::*;

fn two_checkouts_alternate(kind: Kind) {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(kind);
    let (a, b) = ("a/commits.db", "b/commits.db");
    let write = |db, sql: &str| {
        let output = sandbox.write_sql(db, &datastore, sql).ok();
        assert_eq!(
            (output.stdout.as_str(), output.stderr.as_str()),
            ("", ""),
            "success is silent in a pipe"
        );
        sandbox.sidecar_pid(db).expect("a sidecar")
    };

    write(a, "create table t(x)");
    let mut expected = String::new();
    for (turn, db) in [a, b, a, b].into_iter().enumerate() {
        let first = write(db, &format!("insert into t values('{turn} first')"));
        let second = write(db, &format!("insert into t values('{turn} second')"));
        assert!(
            first == second && is_running(second),
            "the second write reuses sidecar {first}, not {second}"
        );
        expected += &format!("{turn} first\n{turn} second\n");
        for reader in [a, b, "c/commits.db"] {
            assert_eq!(
                sandbox.read_sql(reader, &datastore, "select x from t").ok().stdout,
                expected,
                "{reader}"
            );
        }
    }

    let pid = sandbox.sidecar_pid(b).unwrap();
    sandbox.sidecar(["status", "--db", b]).ok().assert_says(&pid.to_string());
    sandbox.sidecar(["shutdown", "--db", b]).ok();
    wait_until("the sidecar to exit", || !is_running(pid));
    assert_eq!(
        sandbox.read_sql("d/commits.db", &datastore, "select x from t").ok().stdout,
        expected
    );
}

#[test]
fn two_checkouts_alternate_on_a_folder() {
    two_checkouts_alternate(Kind::Folder);
}

#[test]
fn two_checkouts_alternate_on_s3() {
    two_checkouts_alternate(Kind::S3);
}

#[test]
fn two_checkouts_alternate_on_gcs() {
    two_checkouts_alternate(Kind::Gcs);
}

#[test]
fn relative_paths_and_a_folder_that_does_not_exist_yet_are_enough() {
    let sandbox = Sandbox::new();
    let turn = |verb, db, sql| {
        sandbox.sidecar([verb, "--db", db, "--replica", "shared", "--", "sqlite3", db, sql])
    };
    turn("write", "a/commits.db", "create table t(x); insert into t values(1)").ok();
    assert_eq!(turn("read", "b/commits.db", "select * from t").ok().stdout, "1\n");
}

#[test]
fn what_a_failing_command_committed_is_confirmed_and_its_status_kept() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    let script = r#"sqlite3 "$SWAMP_SIDECAR_DB" "create table t(x); insert into t values('$(cat)')"; exit 42"#;
    let write =
        sandbox.on_copy("write", "a/commits.db", &datastore).args(["--", "sh", "-c", script]);
    write.stdin("from stdin").run().assert_code(42);
    assert_eq!(
        sandbox.read_sql("b/commits.db", &datastore, "select x from t").ok().stdout,
        "from stdin\n"
    );
}
