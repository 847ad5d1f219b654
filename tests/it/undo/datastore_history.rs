//! A datastore keeps its heads across changes of writer and collection.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::text;
use crate::commit_log::checkouts::Team;
use crate::support::*;

const LIST: &str = "SELECT group_concat(x, ' ') FROM (SELECT x FROM t ORDER BY rowid)";

pub fn write(team: &Team, checkout: &str, sql: &str) {
    team.sandbox.write_sql(team.db(checkout), &team.datastore, sql).ok();
}

pub fn add(team: &Team, checkout: &str, word: &str) {
    write(
        team,
        checkout,
        &format!("CREATE TABLE IF NOT EXISTS t(x); INSERT INTO t VALUES('{word}')"),
    );
}

/// `WORDS… --replica URL`.
pub fn command(team: &Team, words: &str) -> Cmd {
    let command = team.sandbox.sidecar(words.split(' '));
    command.args(["--replica", &team.datastore.url()]).on(&team.datastore)
}

/// Oldest first.
pub fn ids(team: &Team) -> Vec<String> {
    let listed = command(team, "history --json").ok().json();
    listed["points"].as_array().unwrap().iter().rev().map(|it| text(&it["id"]).into()).collect()
}

pub fn words_at(team: &Team, point: &str) -> String {
    command(team, "query").args(["--at", point, LIST]).ok().stdout.trim().into()
}

pub fn words_in(team: &Team, checkout: &str) -> String {
    team.sandbox.read_sql(team.db(checkout), &team.datastore, LIST).ok().stdout.trim().into()
}

/// The list at each point, oldest first.
fn all_words(team: &Team) -> Vec<String> {
    ids(team).iter().map(|id| words_at(team, id)).collect()
}

fn restored(team: &Team, from: &Backend, flags: &[&str]) -> String {
    let db = team.sandbox.restore(Tool::Ours, from, flags);
    team.sandbox.command("sqlite3").arg(db).arg(LIST).ok().stdout.trim().into()
}

fn lineage(team: &Team, fence: u64) -> Backend {
    team.datastore.at(&format!("_litestream/{fence:012}"))
}

fn bytes(datastore: &Backend, prefix: &str) -> u64 {
    datastore.sizes().iter().filter(|(key, _)| key.starts_with(prefix)).map(|(_, size)| size).sum()
}

/// A moment that is later than every head so far, and earlier than the next.
fn now() -> String {
    std::thread::sleep(Duration::from_millis(2));
    Timestamp::now().to_string()
}

#[test]
fn deleted_rows_are_found_after_four_changes_of_writer() {
    for kind in [Kind::Folder, Kind::S3, Kind::Gcs] {
        let team = Team::on(kind);
        let before_all = now();
        add(&team, "a", "one");
        add(&team, "a", "two");
        let last_good = now();
        write(&team, "b", "DELETE FROM t");
        for checkout in ["a", "b", "a", "b"] {
            add(&team, checkout, checkout);
        }
        team.shutdown("a");
        team.shutdown("b");
        assert_eq!(lineage(&team, 1).keys(), [""; 0]);

        let untouched = team.datastore.listing();
        assert_eq!(all_words(&team), ["one", "one two", "", "a", "a b", "a b a", "a b a b"]);
        let listed = command(&team, "history --json").ok().json();
        assert_eq!(listed["gaps"], Value::Array(Vec::new()));
        let oldest = &listed["points"][6];
        assert!(text(&oldest["author"]).contains('@'), "{oldest}");
        for place in [team.datastore.clone(), lineage(&team, 7), lineage(&team, 1)] {
            assert_eq!(restored(&team, &place, &["-timestamp", &last_good]), "one two");
            let too_early = ["restore", "-timestamp", &before_all, "-o", "none.db", &place.url()];
            let refused = team.sandbox.sidecar(too_early).on(&place).run();
            refused.assert_code(1).assert_says(text(&oldest["id"]));
        }
        assert_eq!(restored(&team, &team.datastore, &["--at", text(&oldest["id"])]), "one");
        assert_eq!(team.datastore.listing(), untouched);
    }
}

#[test]
fn every_head_of_a_long_turn_and_of_many_turns_is_a_point() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "0");
    let mut turn = team.command("a", "write --stdio --publish-interval=0s").spawn();
    turn.next_line();
    for word in 1..=3 {
        let insert = format!("INSERT INTO t VALUES ({word})");
        team.sandbox
            .command("sqlite3")
            .args(["-cmd", ".timeout 60000"])
            .arg(team.db("a"))
            .arg(insert)
            .ok();
        turn.send_line(r#"{"op":"confirm"}"#);
        assert!(turn.next_line().contains("txid"));
    }
    turn.close_stdin();
    turn.wait().assert_ok();
    // Enough for heads to be pruned, and for files to be merged.
    (4..=20).for_each(|word| add(&team, "a", &word.to_string()));

    let counts = || {
        let listed =
            command(&team, "history --json").args(["--sql", "SELECT count(*) FROM t"]).ok().json();
        assert_eq!(listed["gaps"], Value::Array(Vec::new()));
        listed["points"].as_array().unwrap().len()
    };
    let before = (ids(&team), counts());
    assert_eq!(before.1, 21);
    team.shutdown("a");
    add(&team, "b", "21");
    team.shutdown("b");
    assert_eq!((&ids(&team)[..before.0.len()], counts()), (&before.0[..], 22));
    assert_eq!(team.datastore.at("_history/state").keys().len(), 1);
}

/// As swamp does it: a lineage that starts from Litestream's image, and nothing kept of the others.
fn write_as_swamp(team: &Team, fence: u64, word: &str) {
    let (sandbox, datastore) = (&team.sandbox, &team.datastore);
    let checkout = format!("swamp{fence}");
    team.command(&checkout, "read").ok();
    let app = App::open(sandbox.path(format!("{checkout}.db")));
    let read = team.db(&checkout);
    rusqlite::Connection::open(read).unwrap().backup("main", &app.path, None::<fn(_)>).unwrap();
    app.execute(&format!("INSERT INTO t VALUES ('{word}')"));
    let mut litestream = sandbox.replicate(Tool::Litestream, &app.path, &lineage(team, fence), "");
    let txid = format!("{:016x}", litestream.ack());
    litestream.stop();

    let old: Vec<_> = datastore.keys();
    let last = old.iter().rfind(|key| key.ends_with("started.json")).unwrap();
    let (mut start, time) = (datastore.get_json(last), format!("{:.3}", Timestamp::now()));
    (start["follows"], start["fence"]) = (start["fence"].clone(), fence.into());
    let head = serde_json::json!({
        "format": 1, "fence": fence, "txid": txid, "writerFence": fence, "mark": { "cursor": 0 },
        "publishedAt": time, "confirmedAt": time,
    });
    let name = format!("head-{fence:012}");
    for (name, record) in [("started", &start), (&name, &head), ("confirmed", &head)] {
        datastore.put(&format!("_control/lineage/{fence:012}/{name}.json"), record.to_string());
    }
    let is_lineages =
        |key: &&String| key.starts_with("_litestream/") || key.starts_with("_control/lineage/");
    let own = format!("/{fence:012}/");
    old.iter()
        .filter(is_lineages)
        .filter(|key| !key.contains(&own))
        .for_each(|key| datastore.delete(key));
}

#[test]
fn swamps_lineages_cost_what_changed_and_what_it_collects_unseen_is_a_gap() {
    let team = Team::on(Kind::Folder);
    App::open(team.db("a")).grow_to(2_000_000);
    add(&team, "a", "ours");
    team.shutdown("a");
    let base = bytes(&team.datastore, "_history/");
    write_as_swamp(&team, 2, "lost");
    let in_gap = now();
    write_as_swamp(&team, 3, "swamp");
    add(&team, "a", "again");
    team.shutdown("a");

    assert_eq!(all_words(&team), ["ours", "ours lost swamp", "ours lost swamp again"]);
    let grown = bytes(&team.datastore, "_history/") - base;
    assert!(base > 500_000 && grown < 50_000, "{base} bytes grew by {grown}");
    let (ids, listed) = (ids(&team), command(&team, "history --json").ok().json());
    let [gap] = &listed["gaps"].as_array().unwrap()[..] else { panic!("{listed}") };
    assert_eq!([text(&gap["after"]), text(&gap["before"])], ids[..2]);
    let restore = ["restore", "-timestamp", &in_gap, "-o", "none.db", &lineage(&team, 4).url()];
    team.sandbox.sidecar(restore).run().assert_code(1).assert_says("is not known");
    assert_same_rows(
        team.db("a"),
        team.sandbox.restore(Tool::Ours, &team.datastore, &["--at", &ids[2]]),
    );
}

#[test]
fn storage_grows_with_what_changed() {
    let team = Team::on(Kind::Folder);
    App::open(team.db("a")).grow_to(4_000_000);
    add(&team, "a", "0");
    team.shutdown("a");
    let base = bytes(&team.datastore, "_history/");
    assert!(base < 4_100_000, "{base}");
    const TURNS: u64 = 34;
    for (turn, checkout) in (1..=TURNS).zip(["b", "a"].iter().cycle()) {
        add(&team, checkout, &turn.to_string());
    }
    team.shutdown("a");
    // At this rate, 1,000 turns take less than a database of 20 MB does.
    let grown = bytes(&team.datastore, "_history/") - base;
    assert!(grown < TURNS * 20_000, "{grown}");
    let newest = team.datastore.keys().into_iter().rfind(|key| key.starts_with("_history/points/"));
    let files = team.datastore.get_json(&newest.unwrap())["files"].as_array().unwrap().len();
    assert!(files <= 6, "{files}");
    let last = ids(&team).pop().unwrap();
    assert_same_rows(
        team.db("a"),
        team.sandbox.restore(Tool::Ours, &team.datastore, &["--at", &last]),
    );
}

#[test]
fn points_expire_by_the_setting_and_a_tag_outlives_them() {
    let team = Team::on(Kind::Folder);
    command(&team, "lineage retention").run().assert_code(1).assert_says("datastore_missing");
    ["one", "two", "three"].into_iter().for_each(|word| add(&team, "a", word));
    team.shutdown("a");
    let old = ids(&team);
    command(&team, "tag keep").arg(&old[1]).ok();
    let default = "Every head stays for 24h, and the last of each hour for 7d\n";
    assert_eq!(command(&team, "lineage retention").ok().stdout, default);
    command(&team, "lineage retention --all soon").run().assert_code(2).assert_says("48h or 7d");

    std::thread::sleep(Duration::from_millis(20));
    command(&team, "lineage retention --all 1ms --hourly 0").ok();
    assert_eq!(ids(&team), old[1..]);
    assert_eq!([words_at(&team, "keep"), words_at(&team, &old[1])], ["one two"; 2]);
    let expired = command(&team, "query").args(["--at", &old[0], LIST]).run();
    expired.assert_code(1).assert_says("point_expired");

    // Another checkout goes by the same setting.
    for word in ["four", "five"] {
        add(&team, "b", word);
        std::thread::sleep(Duration::from_millis(20));
        team.shutdown("b");
    }
    assert!(!ids(&team).contains(&old[2]));
    assert_eq!(words_at(&team, ids(&team).last().unwrap()), "one two three four five");

    assert_eq!(command(&team, "lineage retention --all 0").ok().stdout, "No history is kept\n");
    add(&team, "a", "six");
    team.shutdown("a");
    assert_eq!(words_at(&team, "keep"), "one two");
    command(&team, "tag --delete keep").ok();
    assert_eq!(team.datastore.at("_history").keys(), ["state/retention.json"]);
    assert_eq!(all_words(&team), ["one two three four five six"]);
}

#[test]
fn a_lost_file_shows_as_a_gap_and_the_history_starts_again() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "one");
    add(&team, "b", "two");
    add(&team, "a", "three");
    team.shutdown("a");
    let files = team.datastore.at("_history/files");
    files.delete(files.keys().iter().find(|name| name.starts_with("2_")).unwrap());
    add(&team, "b", "four");
    add(&team, "a", "five");
    team.shutdown("a");
    let listed = command(&team, "history --json").ok().json();
    assert_eq!(listed["gaps"].as_array().unwrap().len(), 1, "{listed}");
    assert_eq!(all_words(&team), ["one", "one two three four five"]);

    command(&team, "lineage retention --all 24h").ok();
    add(&team, "b", "six");
    add(&team, "a", "seven");
    team.shutdown("a");
    assert!(all_words(&team).contains(&"one two three four five six".into()));
}

#[test]
fn a_newest_point_that_a_sweep_finds_broken_is_a_gap() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "one");
    add(&team, "a", "two");
    team.shutdown("a");
    let (then, files) = (now(), team.datastore.at("_history/files"));
    files.delete(files.keys().last().unwrap());
    command(&team, "lineage retention --all 24h").ok();
    add(&team, "a", "three");
    team.shutdown("a");
    let query = command(&team, "query").args(["--at", &then, LIST]).run();
    query.assert_code(1).assert_says("point_in_gap");
}

#[test]
fn no_lineage_is_collected_before_its_heads_are_kept() {
    let mut team = Team::on(Kind::S3);
    let (proxy, proxied) = team.datastore.proxied();
    team.datastore = proxied;
    let denied = proxy.rule(When::method("PUT").path("_history/points/"), Fault::Status(403));
    add(&team, "a", "one");
    add(&team, "b", "two");
    team.shutdown("b");
    assert!(denied.hits() > 0);
    assert_eq!(all_words(&team), ["one", "one two"]);
    drop(denied);
    add(&team, "a", "three");
    team.shutdown("a");
    assert_eq!(lineage(&team, 1).keys(), [""; 0]);
    assert_eq!(all_words(&team), ["one", "one two", "one two three"]);
}

#[test]
fn a_collector_that_dies_before_the_newest_point_leaves_no_gap() {
    let mut team = Team::on(Kind::S3);
    let (proxy, proxied) = team.datastore.proxied();
    team.datastore = proxied;
    add(&team, "a", "one");
    team.shutdown("a");
    let held = proxy.rule(When::method("PUT").path("_history/points/"), Fault::Swallow);
    add(&team, "b", "two");
    held.wait_hit();
    let first = team.datastore.at("_control/lineage/000000000001");
    wait_until("the lineage that the history has is deleted", || first.keys().is_empty());
    signal(team.sandbox.sidecar_pid(team.db("b")).unwrap(), Signal::SIGKILL);
    drop(held);
    add(&team, "a", "three");
    team.shutdown("a");
    assert_eq!(all_words(&team), ["one", "one two", "one two three"]);
    assert_eq!(command(&team, "history --json").ok().json()["gaps"], Value::Array(Vec::new()));
}

#[test]
fn what_another_database_replaces_is_tagged() {
    let team = Team::on(Kind::Folder);
    add(&team, "a", "one");
    team.datastore.put("_control/lineage/000000000001/kept.json", "{}");
    add(&team, "b", "two");
    team.shutdown("b");
    team.sandbox.command("sqlite3").arg(team.db("b")).arg("UPDATE t SET x = 'oops'").ok();
    team.command("b", "write --local-changes=publish").args(["--", "true"]).ok();
    command(&team, "lineage choose 1").ok();

    let tags = command(&team, "tag --json").ok().json();
    let describe = |tag: &Value| {
        assert!(tag["expires"].is_string(), "{tag}");
        let reason = text(&tag["name"]).strip_suffix(text(&tag["id"])).unwrap();
        format!("{reason}: {}", words_at(&team, text(&tag["name"])))
    };
    let tags: Vec<_> = tags["tags"].as_array().unwrap().iter().map(describe).collect();
    assert_eq!(tags, ["before-choose-: oops oops", "before-publish-: one two"]);
    assert_eq!(all_words(&team), ["one", "one two", "oops oops", "one"]);
    assert_eq!(command(&team, "history --json").ok().json()["gaps"], Value::Array(Vec::new()));
}
