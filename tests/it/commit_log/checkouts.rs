//! The `data` commands of the real binary, on several checkouts of one datastore.

use std::path::PathBuf;

use rusqlite::Connection;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::fixture::{self, MODEL, delete_ops, plant, save_ops};
use crate::support::*;
use crate::swamp_checker::check_backend;

/// When it is dropped, swamp must be able to read the datastore.
pub struct Team {
    pub sandbox: Sandbox,
    pub datastore: Backend,
    /// The same past any proxy, unless the test has damaged it on purpose.
    to_check: Option<Backend>,
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Some(datastore) = self.to_check.as_ref().filter(|_| !std::thread::panicking()) {
            check_backend(&self.sandbox, datastore).expect("swamp reads the datastore");
        }
    }
}

impl Team {
    pub fn on(kind: Kind) -> Self {
        let sandbox = Sandbox::new();
        let datastore = sandbox.backend(kind);
        Self { to_check: Some(datastore.clone()), datastore, sandbox }
    }

    #[track_caller]
    fn assert_swamp_objects(mut self) {
        check_backend(&self.sandbox, &self.to_check.take().unwrap()).unwrap_err();
    }

    pub fn db(&self, checkout: &str) -> PathBuf {
        self.sandbox.path(format!("{checkout}/commits.db"))
    }

    pub fn command(&self, checkout: &str, words: &str) -> Cmd {
        self.sandbox.on_copy(words, self.db(checkout), &self.datastore)
    }

    pub fn data(&self, checkout: &str, words: &str) -> String {
        self.command(checkout, &format!("data {words}")).ok().stdout
    }

    pub fn put(&self, checkout: &str, words: &str, content: &str) -> u64 {
        let output = self.command(checkout, &format!("data put {words}")).stdin(content).ok();
        output.stdout.trim_end().parse().unwrap()
    }

    /// The key of the newest head, and its record.
    pub fn head(&self) -> (String, Value) {
        let key = self.datastore.keys().into_iter().rfind(|key| key.contains("/head-")).unwrap();
        (key.clone(), self.datastore.get_json(&key))
    }

    /// Leaves the head as swamp does when commits arrive between its mark and its sync.
    pub fn publish_mark(&self, mark: &Value) {
        let (key, mut head) = self.head();
        head["mark"] = mark.clone();
        self.datastore.put(&key, head.to_string());
    }

    /// A put that reaches the replica, in a turn that is killed before it publishes a head.
    fn upload_and_crash(&self, checkout: &str, name: &str) -> u64 {
        let mut turn = self.command(checkout, "write --stdio --publish-interval=0s").spawn();
        let ready: Value = serde_json::from_str(&turn.next_line()).unwrap();
        let put = self.command(checkout, &format!("data put {name}")).stdin("never acknowledged");
        let version = put.env("SWAMP_SIDECAR_FENCE", ready["fence"].to_string()).ok().stdout;

        let db = self.db(checkout);
        let id = hex::encode(&Sha256::digest(db.to_str().unwrap())[..8]);
        let socket = self.sandbox.private_root().join(id).join("ls.sock");
        self.sandbox.sidecar(["sync", "-wait", "-socket"]).arg(socket).arg(db).ok();
        turn.kill();
        version.trim_end().parse().unwrap()
    }

    pub fn shutdown(&self, checkout: &str) {
        self.sandbox.sidecar(["shutdown", "--db"]).arg(self.db(checkout)).ok();
    }

    /// As `cp` does: the file keeps its inode.
    fn overwrite(&self, checkout: &str, image: Vec<u8>) {
        self.shutdown(checkout);
        let db = self.db(checkout);
        Connection::open(&db).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        std::fs::write(db, image).unwrap();
    }

    /// A version that only this checkout's copy ever holds.
    fn commit_locally(&self, checkout: &str, name: &str, version: u64) {
        self.shutdown(checkout);
        plant(&Connection::open(self.db(checkout)).unwrap(), save_ops(name, version, "only here"));
    }
}

#[test]
fn an_emptied_name_goes_on_above_its_old_versions_on_another_checkout() {
    for kind in [Kind::Folder, Kind::S3] {
        let team = Team::on(kind);
        let large = "0123456789".repeat(1000);
        assert_eq!([team.put("a", "n", "one"), team.put("a", "n", &large)], [1, 2]);
        assert_eq!(team.data("behind", "get n"), large);
        assert_eq!(team.data("a", "delete n"), "Deleted 2 versions\n");
        assert_eq!(team.put("b", "n", "three"), 3);

        assert_eq!(team.data("b", "gc --older-than 1d"), "Deleted 0 versions, emptying 0 names\n");
        assert_eq!(team.data("b", "gc --older-than 0s"), "Deleted 1 version, emptying 1 name\n");
        assert_eq!(team.put("behind", "n", "four"), 4);

        team.data("behind", "delete n --version 4");
        assert_eq!(team.data("behind", "compact --keep 0"), "Folded 7 commits\n");
        assert_eq!(team.head().1["mark"], json!({ "cursor": 7 }));
        assert_eq!(
            team.data("a", "list --all"),
            "name  latest  versions  high_water\nn     -       -         4\n"
        );
        assert_eq!([team.put("a", "n", "five"), team.put("b", "n --append", " and more")], [5, 5]);

        // Their collections end with them.
        ["behind", "a", "b"].into_iter().for_each(|checkout| team.shutdown(checkout));
        let before = team.datastore.listing();
        assert_eq!(team.data("new", "get n --version 5"), "five and more");
        team.command("new", "data get n --version 4")
            .run()
            .assert_code(1)
            .assert_says("data_not_found");
        assert_eq!(
            team.data("new", "audit"),
            "Replayed 2 commits in 1 partition: no reused version, no damage\n"
        );
        assert_eq!(team.datastore.listing(), before, "readers leave the bucket untouched");
    }
}

#[test]
fn a_version_dropped_by_one_truncation_or_by_two_in_a_row_is_not_used_again() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    let mark = team.head().1["mark"].clone();
    assert_eq!((&mark["cursor"], &mark["commit"]["seq"]), (&json!(1), &json!(1)));
    team.put("a", "n", "two");
    team.publish_mark(&mark);

    assert_eq!(team.put("b", "other", "x"), 1);
    team.publish_mark(&mark);
    assert_eq!(team.data("c", "get n"), "one");
    assert_eq!([team.put("c", "n", "three"), team.put("c", "other", "y")], [3, 2]);
    assert_eq!(
        team.data("b", "list"),
        "name   latest  versions  high_water\nn      3       1,3       3\nother  2       2         2\n"
    );
    team.data("b", "audit");
}

#[test]
fn versions_in_uploads_that_no_head_covers_are_not_used_again() {
    let team = Team::on(Kind::Folder);
    assert_eq!(team.upload_and_crash("first", "n"), 1, "before anything is published");
    assert_eq!(team.put("a", "n", "two"), 2);

    assert_eq!(team.upload_and_crash("a", "n"), 3, "past the head of the current lineage");
    assert_eq!(team.data("b", "get n"), "two");
    assert_eq!(team.put("b", "n", "four"), 4);

    assert_eq!(team.upload_and_crash("c", "n"), 5, "in a lineage that never gets a head");
    assert_eq!(team.put("b", "n", "six"), 6);

    let listed = team.command("c", "data list --json").ok().json();
    assert_eq!(listed, json!([{ "name": "n", "versions": [2, 4, 6], "highWater": 6 }]));
    let removed = "SELECT count(*) FROM partition_snapshots WHERE instr(body, 'removed')";
    assert_eq!(fixture::query(&Connection::open(team.db("c")).unwrap(), removed), ["0"]);
    team.data("c", "audit");
}

#[test]
fn the_first_version_is_not_used_again_when_its_upload_follows_a_blank_head() {
    let team = Team::on(Kind::Folder);
    team.data("a", "gc --older-than 1d");
    assert_eq!([team.upload_and_crash("a", "n"), team.put("b", "n", "two")], [1, 2]);
}

#[test]
fn the_first_version_is_not_used_again_when_the_next_writer_has_nothing_to_commit() {
    let team = Team::on(Kind::Folder);
    assert_eq!(team.upload_and_crash("a", "n"), 1);
    team.data("b", "gc --older-than 1d");
    assert_eq!(team.put("c", "n", "two"), 2);
}

#[test]
fn a_blank_copy_is_cut_back_to_the_mark_like_any_other() {
    let team = Team::on(Kind::Folder);
    team.data("a", "gc --older-than 1d");
    team.data("blank", "list");
    team.put("a", "n", "past the mark");
    team.publish_mark(&json!({ "cursor": 0 }));
    assert_eq!(team.command("blank", "data list --json").ok().json(), json!([]));
}

#[test]
fn another_history_in_the_copys_place_does_not_pass_for_a_wholly_compacted_log() {
    // In place, it keeps the copy's inode. Compacted as far, only its inode gives it away.
    for in_place in [true, false] {
        let (team, others) = (Team::on(Kind::Folder), Team::on(Kind::Folder));
        team.put("a", "n", "acknowledged");
        team.data("a", "compact --keep 0");
        others.put("a", "n", "another");
        if !in_place {
            others.data("a", "compact --keep 0");
        }
        others.data("a", "gc --older-than 1d");
        team.overwrite("a", sqlite::image(others.db("a")));
        if !in_place {
            std::fs::copy(team.db("a"), team.sandbox.path("other.db")).unwrap();
            std::fs::rename(team.sandbox.path("other.db"), team.db("a")).unwrap();
        }

        team.command("a", "data put n").ok().assert_says("they are kept in");
        assert_eq!(team.data("b", "get n --version 1"), "acknowledged");
    }
}

#[test]
fn an_older_log_that_is_put_back_is_not_published() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    team.sandbox.write_file("backup.db", sqlite::image(team.db("a")));
    team.put("b", "n", "two");
    let put_back = team.sandbox.write_sql(team.db("a"), &team.datastore, ".restore backup.db");
    put_back.run().assert_code(1).assert_says("commit_log_went_back");
    assert_eq!(team.put("a", "n", "three"), 3);
    assert_eq!(team.data("b", "get n --version 2"), "two");
}

#[test]
fn nor_is_one_from_earlier_in_the_same_turn() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    let mut turn = team.command("a", "write --stdio --publish-interval=0s").spawn();
    let ready: Value = serde_json::from_str(&turn.next_line()).unwrap();
    team.sandbox.write_file("backup.db", sqlite::image(team.db("a")));
    let mut put_and_confirm = |content| {
        let put = team.command("a", "data put n").stdin(content);
        put.env("SWAMP_SIDECAR_FENCE", ready["fence"].to_string()).ok();
        turn.send_line(r#"{"op":"confirm"}"#);
        turn.next_line()
    };
    assert!(put_and_confirm("two").contains("txid"));
    team.sandbox
        .command("sqlite3")
        .arg(team.db("a"))
        .args([".timeout 60000", ".restore backup.db"])
        .ok();
    assert!(put_and_confirm("two again").contains("commit_log_went_back"));
    turn.close_stdin();
    turn.wait().assert_code(1);
    assert_eq!(team.data("a", "get n --version 2"), "two");
}

#[test]
fn a_kept_copy_that_is_compacted_as_far_does_not_pass_for_the_log() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    let script = r#""$0" data put n && "$0" data compact --keep 0 && "$0" lease release"#;
    let fenced = team.command("a", "write").args(["--", "sh", "-c", script]);
    fenced.arg(Tool::Ours.path()).run().assert_code(1).assert_says("writer_fenced");
    let unpublished = sqlite::image(team.db("a"));
    team.put("b", "other", "acknowledged");
    team.data("b", "compact --keep 0");
    team.data("a", "list");

    team.overwrite("a", unpublished);
    assert_eq!(team.put("a", "other", "later"), 2);
}

#[test]
fn choosing_a_lineage_keeps_the_numbers_of_the_others_spent() {
    let team = Team::on(Kind::Folder);
    for content in ["one", "two", "three"] {
        team.put("a", "n", content);
    }
    team.shutdown("a");
    // A writer that cannot see lineage 1 starts a second history, as an older swamp would.
    let folders = ["_control/lineage", "_litestream"].map(|folder| {
        let seen = team.datastore.folder().join(folder).join("000000000001");
        (seen, team.sandbox.fresh_path(".hidden"))
    });
    folders.iter().for_each(|(seen, hidden)| std::fs::rename(seen, hidden).unwrap());
    assert_eq!(team.put("b", "n", "the other side"), 1);
    folders.iter().for_each(|(seen, hidden)| std::fs::rename(hidden, seen).unwrap());
    let choose = |lineage| {
        team.sandbox
            .sidecar(["lineage", "choose", lineage, "--replica", &team.datastore.url()])
            .ok()
    };

    choose("4");
    assert_eq!([team.put("b", "n", "four"), team.put("c", "later", "first")], [4, 1]);
    assert_eq!(team.data("c", "get n --version 1"), "the other side");

    // Where the last upload is damaged, the head still tells.
    team.upload_and_crash("c", "unacknowledged");
    team.shutdown("c");
    let last = team.datastore.keys().into_iter().rfind(|key| key.contains("/ltx/0/")).unwrap();
    // A compaction that fell due has the upload too.
    let (lineage, name) = (last.split("/ltx/").next().unwrap(), last.rsplit('-').next().unwrap());
    let holds_it = |key: &String| key.starts_with(lineage) && key.ends_with(name);
    for key in team.datastore.keys().into_iter().filter(holds_it) {
        team.datastore.put(&key, "cut short");
    }
    choose("1").assert_says("may be used again");
    assert_eq!([team.put("d", "n", "five"), team.put("d", "later", "second")], [5, 2]);
    assert_eq!(team.data("c", "get n --version 3"), "three");
    team.data("c", "audit");
}

#[test]
fn versions_in_a_replaced_copy_are_not_used_again_even_after_reads() {
    let team = Team::on(Kind::Folder);
    let n = format!("n --model {MODEL}");
    team.put("a", &n, "one");
    team.commit_locally("a", "n", 7);
    assert_eq!(team.put("b", &n, "two"), 2);
    assert_eq!(team.put("a", &n, "eight"), 8);

    team.commit_locally("a", "n", 20);
    for (version, content) in [(9, "nine"), (10, "ten")] {
        assert_eq!(team.put("b", &n, content), version);
        assert_eq!(team.data("a", &format!("get {n}")), content);
    }
    team.command("a", "write").args(["--", "true"]).ok();
    assert_eq!(team.put("b", &n, "after the writer that was told"), 21);
    team.data("b", "audit");
}

#[test]
fn an_interrupted_put_prints_no_number_and_gives_the_lease_back() {
    let team = Team::on(Kind::S3);
    let (proxy, proxied) = team.datastore.proxied();
    let upload = proxy.rule(When::upload().path("_blobs/"), Fault::Swallow);
    let mut put = team.sandbox.on_copy("data put n", team.db("a"), &proxied).spawn();
    put.send_line(&"x".repeat(9000));
    put.close_stdin();
    upload.wait_hit();
    let output = put.stop();
    assert_eq!(output.assert_code(143).assert_says("interrupted").stdout, "");
    assert!(team.datastore.get("_control/writer/released-000000000001").is_some());
}

#[test]
fn commands_inside_one_write_share_its_turn_and_never_a_number() {
    let team = Team::on(Kind::Folder);
    let script = r#"for i in 1 2 3 4 5 6; do
        echo $i | "$0" data put n & echo $i | "$0" data put log --append >/dev/null &
    done; wait"#;
    let output =
        team.command("a", "write").args(["--", "sh", "-c", script]).arg(Tool::Ours.path()).ok();
    let sorted = |text: &str| {
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort();
        lines.concat()
    };
    assert_eq!((sorted(&output.stdout).as_str(), output.stderr.as_str()), ("123456", ""));
    assert_eq!(team.head().1["writerFence"], 1);
    assert_eq!(sorted(&team.data("b", "get log --version 1")), "123456");
    team.data("b", "audit");
}

#[test]
fn a_log_of_swamps_keeps_its_fence_and_its_claim_and_is_audited() {
    let team = Team::on(Kind::Folder);
    let db = fixture::create(&team.db("a"), 14);
    for ops in [save_ops("n", 1, "first"), delete_ops("n", 1), save_ops("n", 1, "second")] {
        plant(&db, ops);
    }
    db.execute_batch("INSERT INTO writer_fence VALUES (1, 40)").unwrap();
    let n = format!("n --model {MODEL}");
    assert_eq!(team.put("a", &n, "two"), 2);
    assert_eq!(fixture::query(&db, "SELECT fence FROM writer_fence"), ["41"]);
    team.command("b", "data compact").run().assert_code(1).assert_says("left to swamp");
    team.command("b", "data audit")
        .run()
        .assert_code(1)
        .assert_says("version 1 of \"n\" again, with different content");

    let claim =
        "INSERT INTO datastore_owner VALUES (1, 'ws://serve:9090', '2026-11-02T09:30:00.000Z', 4)";
    team.sandbox.write_sql(team.db("a"), &team.datastore, claim).ok();
    for words in [format!("data put {n}"), "data gc --older-than 0s --owner ws://other".into()] {
        team.command("b", &words).run().assert_code(1).assert_says("datastore_claimed");
    }
    assert_eq!(team.put("b", &format!("{n} --owner ws://serve:9090"), "three"), 3);
    team.assert_swamp_objects();
}

#[test]
fn a_newer_schema_replicates_until_a_restore_would_have_to_truncate_it() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", "one");
    let older = team.head().1["mark"].clone();
    team.data("b", "list");
    team.put("a", "n", "two");
    team.sandbox.write_sql(team.db("a"), &team.datastore, "PRAGMA user_version = 15").ok();
    team.command("c", "read").ok();
    sqlite::assert_same_rows(team.db("a"), team.db("c"));

    team.publish_mark(&older);
    let before = sqlite::rows(team.db("b"));
    team.command("b", "read").run().assert_code(1).assert_says("datastore_v3_schema_newer");
    sqlite::assert_rows(&before, team.db("b"));
    team.assert_swamp_objects();
}

#[test]
fn bad_arguments_and_other_databases_are_refused_before_any_turn() {
    let team = Team::on(Kind::Folder);
    for (words, says) in [
        ("put a/b", "not a data name"),
        ("put LaTeSt", "not a data name"),
        ("put n --namespace Team_A", "up to 64 of a-z"),
        ("put n --namespace _default", "not a namespace"),
        ("put n --namespace secrets", "swamp reserves it"),
        ("put n --model ::/3f8a2c10-7b4e-4d59-9c61-0e5d7a1b2c34", "refuses the model type"),
        ("put n --model shell", "TYPE/ID"),
        ("put n --namespace ..", "not a namespace"),
        ("delete n --version 0", "whole number from 1"),
        ("gc --older-than 30", "a number and a unit"),
        ("gc --older-than=-1d", "a number and a unit"),
    ] {
        team.command("a", &format!("data {words}")).run().assert_code(2).assert_says(says);
    }
    App::open(team.db("app")).commit();
    team.command("app", "data put n").run().assert_code(1).assert_says("not_a_commit_log");
    assert_eq!(team.command("a", "data list --json").ok().json(), json!([]));
    assert!(team.datastore.keys().is_empty() && !team.db("a").exists());
}
