//! Turns, their sidecar, the history and large content.

use super::*;

const TABLE: &str = "CREATE TABLE IF NOT EXISTS t(x);";

struct Team {
    datastore: Backend,
    sandbox: Sandbox,
}

impl Team {
    fn new(kind: Kind) -> Self {
        let sandbox = sandbox();
        Self { datastore: sandbox.backend(kind), sandbox }
    }

    fn insert(&self, db: &str, value: u32) -> Cmd {
        self.sandbox.write_sql(
            db,
            &self.datastore,
            &format!("{TABLE} INSERT INTO t VALUES ({value})"),
        )
    }

    fn read(&self, db: &str) -> Cmd {
        self.sandbox.read_sql(db, &self.datastore, "SELECT group_concat(x) FROM t")
    }

    fn command(&self, words: &str) -> Cmd {
        self.sandbox.sidecar(words.split(' ')).args(["--replica", &self.datastore.url()])
    }

    fn data(&self, words: &str, db: &str) -> Cmd {
        self.sandbox.on_copy(&format!("data {words}"), db, &self.datastore)
    }

    /// The sidecar makes its points before it exits.
    fn shut_down(&self, db: &str) {
        self.sandbox.sidecar(["shutdown", "--db", db]).ok();
    }

    fn change_key(&self) -> Cmd {
        let both = format!("{}\n{}", ONE.secret, TWO.secret);
        self.command("encrypt").args(["--age-recipient", TWO.public]).env(IDENTITY_VAR, both)
    }
}

fn with(key: Key, command: Cmd) -> Cmd {
    command.env(IDENTITY_VAR, key.secret)
}

#[test]
fn checkouts_take_turns_and_one_without_the_key_gets_none() {
    let team = Team::new(Kind::S3);
    for (db, value) in [("a.db", 1), ("b.db", 2), ("a.db", 3), ("a.db", 4)] {
        with(ONE, team.insert(db, value)).ok();
    }
    for db in ["a.db", "new.db"] {
        assert_refused(team.insert(db, 9), MISSING);
        assert_refused(with(TWO, team.insert(db, 9)), WRONG);
        assert_refused(with(TWO, team.read(db)), WRONG);
    }
    let for_both = format!("{} {}", ONE.public, TWO.public);
    let more = with(ONE, team.insert("a.db", 9)).env("SWAMP_SIDECAR_AGE_RECIPIENT", for_both);
    assert_refused(more, "but these keys are for");
    team.shut_down("a.db");

    let points = with(ONE, team.command("history --json")).ok().json();
    let second = points["points"][2]["id"].as_str().unwrap();
    with(ONE, team.command(&format!("rollback --db b.db --to {second}"))).ok();
    assert_eq!(with(ONE, team.read("c.db")).ok().stdout, "1,2\n");
    team.shut_down("b.db");
    with(ONE, team.command("verify")).ok();
    assert_all_for(&team.datastore, ONE);
    assert!(team.datastore.keys().iter().any(|key| key.starts_with("_history/files/")));
    // swamp takes only format 3.
    assert_eq!(team.datastore.get_json("_control/datastore-format")["format"], 1003);
}

#[test]
fn a_plain_datastore_is_encrypted_under_a_sidecar_that_has_no_key() {
    let team = Team::new(Kind::Folder);
    team.insert("a.db", 1).ok();
    team.shut_down("a.db");
    team.insert("a.db", 2).ok();
    assert_refused(with(ONE, team.insert("b.db", 9)), "is not encrypted");
    assert_eq!(with(ONE, team.read("b.db")).ok().stdout, "1,2\n");

    let old = team.sandbox.sidecar_pid("a.db").unwrap();
    with(ONE, team.command("encrypt")).ok();
    team.sandbox.command("sqlite3").args(["-cmd", ".timeout 60000", "a.db", "DELETE FROM t"]).ok();
    wait_until("the old sidecar's exit", || !is_running(old));
    assert_refused(team.insert("a.db", 9), MISSING);
    // It may have been making a point, of what was plain then.
    with(ONE, team.command("encrypt")).ok();

    with(ONE, team.insert("b.db", 3)).ok();
    team.shut_down("b.db");
    assert_all_for(&team.datastore, ONE);
    let points = with(ONE, team.command("history --json")).ok().json();
    assert_eq!(points["points"].as_array().unwrap().len(), 3);
    for (point, rows) in points["points"].as_array().unwrap().iter().zip(["1,2,3", "1,2", "1"]) {
        let query = team.command(&format!("query --at {}", point["id"].as_str().unwrap()));
        with(ONE, query.arg("SELECT group_concat(x) FROM t")).ok().assert_says(rows);
    }
}

#[test]
fn large_content_and_its_history_outlive_an_interrupted_change_of_key() {
    let mut team = Team::new(Kind::S3);
    let (proxy, proxied) = team.datastore.proxied();
    team.datastore = proxied;
    // Content that only looks encrypted.
    let old = format!("age-encryption.org/v1\n{}", "old ".repeat(50_000));
    let new = "new ".repeat(600_000);
    team.data("put report", "a.db").stdin(old.clone()).ok();
    team.command("tag first").ok();
    team.shut_down("a.db");
    assert!(with(ONE, team.data("get report", "b.db")).ok().stdout == old);

    with(ONE, team.command("encrypt")).ok();
    for _ in 0..2 {
        with(ONE, team.data("put report", "b.db")).stdin(new.clone()).ok();
    }
    team.shut_down("b.db");
    assert_all_for(&team.datastore, ONE);

    let refusal = proxy.rule(When::upload().path("_blobs").skip(1), Fault::Status(403));
    team.change_key().run().assert_code(1);
    refusal.release();
    assert_refused(with(TWO, team.data("put other", "b.db")).stdin("x"), "only partly encrypted");
    assert_refused(with(ONE, team.data("put other", "b.db")).stdin("x"), WRONG);
    team.command("encrypt --check").run().assert_code(1);
    // Without the old key it stays unfinished, or the next turn would pass over what needs that.
    assert_refused(with(TWO, team.command("encrypt")), "give the old identity too");
    with(TWO, team.command("status")).run().assert_code(1).assert_says("only partly encrypted");
    team.change_key().ok();

    assert_all_for(&team.datastore, TWO);
    assert!(with(TWO, team.data("get report", "c.db")).ok().stdout == new);
    with(TWO, team.data("audit", "c.db")).ok();
    with(TWO, team.command("verify")).ok();
    // As swamp's sweep would, which leaves only the history's copies.
    let chunks = team.datastore.keys().into_iter().filter(|key| key.starts_with("_blobs/"));
    chunks.for_each(|key| team.datastore.delete(&key));
    assert!(with(TWO, team.data("get report --at first", "c.db")).ok().stdout == old);
}

#[test]
fn a_command_inside_a_turn_has_the_keys_of_the_turn_or_stores_nothing() {
    let content = "shared ".repeat(50_000);
    for (outer, inner, cause) in [
        (Some(ONE), None, MISSING),
        (Some(ONE), Some(TWO), WRONG),
        (None, Some(TWO), "not encrypted"),
    ] {
        let team = Team::new(Kind::Folder);
        let keyed = |command| match outer {
            Some(key) => with(key, command),
            None => command,
        };
        keyed(team.data("put first", "a.db")).stdin(content.clone()).ok();
        let write = team.sandbox.on_copy("write", "a.db", &team.datastore);
        let write = write.args(["--", "env", "-u", IDENTITY_VAR]).arg(peers::product());
        let flag = inner.into_iter().flat_map(|_| ["--age-identity", "two.key"]);
        let put = write.args(["data", "put", "second"]).args(flag).stdin(content.clone());
        assert_refused(keyed(put), cause);
        assert!(keyed(team.data("get first", "a.db")).ok().stdout == content);
        outer.iter().for_each(|&key| assert_all_for(&team.datastore, key));
    }
}
