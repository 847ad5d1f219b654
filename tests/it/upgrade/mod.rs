//! What 0.1.0 stored opens whole, and goes on. `scripts/record-release` made the data, and says what
//! it holds.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::support::*;

const NUMBERS: &str = "select group_concat(n, ' ') from t";

/// A sandbox with the release's data and manual.
pub fn unpacked() -> Sandbox {
    let sb = Sandbox::new();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/upgrade/0.1.0.tar.gz");
    sb.command("tar").args(["--no-same-owner", "-xzf", archive]).ok();
    sb
}

fn sql(sb: &Sandbox, db: &str, sql: &str) -> String {
    sb.command("sqlite3").args(["-cmd", ".timeout 60000", db, sql]).ok().stdout.trim_end().into()
}

#[track_caller]
fn assert_nothing_was_set_aside(sb: &Sandbox) {
    let paths = WalkDir::new(sb.dir()).into_iter().flatten().map(|entry| entry.into_path());
    let kept: Vec<_> = paths.filter(|path| path.to_string_lossy().contains(".kept-")).collect();
    assert!(kept.is_empty(), "{kept:?}");
}

/// Runs `test` on a datastore twice: with its copies moved to other files, and as if they had stayed.
fn with_datastore(name: &str, test: impl Fn(&Sandbox, &Backend)) {
    let datastore = Backend::named(Kind::S3, "".as_ref(), name.into());
    for has_moved in [true, false] {
        let sb = unpacked();
        let objects = sb.path(format!("{name}/bucket/data"));
        for file in WalkDir::new(sb.dir().join(name)).into_iter().flatten() {
            let path = file.path();
            if let Some(key) = path.strip_prefix(&objects).ok().filter(|_| path.is_file()) {
                datastore.put(key.to_str().unwrap(), fs::read(path).unwrap());
            } else if file.file_name() == "ties.json" && !has_moved {
                let folder = path.parent().unwrap();
                let db = folder.file_name().unwrap().to_str().unwrap();
                let db = db[1..].trim_end_matches("-replication");
                let db = folder.with_file_name(db).metadata().unwrap();
                let mut record: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
                record["covered"]["file"] = json!({"inode": db.ino(), "born": db.created().ok()});
                fs::write(path, record.to_string()).unwrap();
            }
        }
        test(&sb, &datastore);
        assert_nothing_was_set_aside(&sb);
        drop(sb);
        datastore.clear();
    }
}

#[test]
fn a_replica_restores_to_each_txid_and_its_database_and_copies_go_on() {
    let sb = unpacked();
    let url = &format!("file://{}", sb.path("replicate/replica").display());
    let restored = |tool, flags: &[&str]| {
        let output = sb.fresh_path(".db");
        sb.tool(tool, ["restore", "-o"]).arg(&output).args(flags).arg(url).ok();
        output.display().to_string()
    };
    for rows in 1..=5 {
        let state = restored(Tool::Ours, &["-txid", &format!("{:016x}", rows + 1)]);
        assert_eq!(sql(&sb, &state, NUMBERS), "1 2 3 4 5"[..2 * rows - 1]);
    }

    sb.sidecar(["replicate", "-once", "replicate/app.db", url]).ok();
    let upload = sb.path("replicate/replica/ltx/0/0000000000000007-0000000000000007.ltx");
    assert!(upload.metadata().unwrap().len() < 20_000, "it is more than the last row");
    sb.sidecar(["verify", "--db", "replicate/app.db", url]).ok();
    let latest = restored(Tool::Litestream, &[]);
    assert_eq!(sql(&sb, &latest, NUMBERS), "1 2 3 4 5 6");

    sb.sidecar(["restore", "-force", "-o", "replicate/restored.db", url]).ok();
    let mut follower = sb.sidecar(["restore", "-f", "-o", "replicate/follower.db", url]).spawn();
    let position = || fs::read_to_string(sb.path("replicate/follower.db-txid")).unwrap();
    wait_until("the follower", || position().trim_end() == "0000000000000007");
    follower.stop().assert_ok();
    for db in ["app.db", "restored.db", "follower.db"] {
        assert_same_rows(&latest, sb.path(format!("replicate/{db}")));
    }
    assert_nothing_was_set_aside(&sb);
}

#[test]
fn a_datastore_is_read_and_written_from_its_old_copies() {
    with_datastore("turns", |sb, datastore| {
        let db = |checkout| format!("turns/{checkout}/app.db");
        let read = |checkout| sb.read_sql(db(checkout), datastore, NUMBERS).ok().stdout;
        assert_eq!(read("new"), "1 2 3 4\n");
        sb.on_copy("verify", db("new"), datastore).ok();
        for (checkout, n) in [("last", 5), ("behind", 6)] {
            let insert = format!("insert into t values ({n}, '')");
            assert_eq!(sb.write_sql(db(checkout), datastore, &insert).ok().stderr, "");
        }
        assert_eq!(["new", "last"].map(read), ["1 2 3 4 5 6\n"; 2]);
    });
}

#[test]
fn a_commit_log_has_its_versions_and_large_content_and_uses_no_number_again() {
    with_datastore("commit-log", |sb, datastore| {
        let data = |checkout: &str, words: &str| {
            let db = format!("commit-log/{checkout}/commits.db");
            sb.on_copy(&format!("data {words}"), db, datastore)
        };
        let assert_whole = |checkout| {
            assert_eq!(data(checkout, "get report --version 2").ok().stdout, "report 2\n");
            assert_eq!(data(checkout, "get lines").ok().stdout, "first\nsecond\n");
            assert!(data(checkout, "get large").ok().stdout == "a large value\n".repeat(700_000));
            data(checkout, "audit").ok();
        };
        assert_whole("new");
        sb.on_copy("verify", "commit-log/new/commits.db", datastore).ok();
        for (checkout, version) in [("last", "4\n"), ("behind", "5\n")] {
            assert_eq!(data(checkout, "put report").stdin(checkout).ok().stdout, version);
        }
        assert_eq!(data("last", "get report").ok().stdout, "behind");
        assert_whole("last");
    });
}
