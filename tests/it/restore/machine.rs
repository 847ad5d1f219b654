//! `restore -all`, and `replicate -restore-if-db-not-exists` for a `dir`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use walkdir::WalkDir;

use super::NO_MAINTENANCE;
use crate::support::*;

/// A machine whose databases are under `disk/`.
struct Machine {
    sandbox: Sandbox,
    replica: Backend,
    control: Control,
}

impl Machine {
    /// With the directory `disk/d`, which has these keys too.
    fn new(kind: Kind, keys: &str) -> Self {
        let sandbox = Sandbox::new();
        let (replica, control) =
            (sandbox.backend(kind), Control::new(sandbox.path("control.sock")));
        let machine = Self { sandbox, replica, control };
        machine.configure(&format!("{{dir: disk/d, {keys}, {}}}", to(&machine.replica)));
        machine
    }

    fn configure(&self, entries: &str) {
        let socket = format!("socket: {{enabled: true, path: {:?}}}", self.control.path);
        let yaml = format!("{NO_MAINTENANCE}\n{socket}\ndbs: [{entries}]");
        let config = self.sandbox.write_file("litestream.yml", yaml);
        self.sandbox.set_env("LITESTREAM_CONFIG", config.display().to_string());
    }

    /// Each gets rows of its own, and a copy under `was/`.
    fn create(&self, paths: &[&str]) {
        for path in paths {
            let db = self.sandbox.path(format!("disk/{path}"));
            App::open(&db).commit();
            sqlite::copy(db, self.sandbox.path(format!("was/{path}")));
        }
    }

    fn run(&self, words: &str) -> Output {
        self.sandbox.sidecar(words.split(' ')).run()
    }

    fn replicate_and_lose(&self, paths: &[&str]) {
        self.create(paths);
        self.run("replicate -once").assert_ok();
        self.lose_disk();
    }

    /// Returns once those databases of `disk/d` are in the replica.
    fn serve(&self, names: &[&str]) -> Daemon {
        let daemon = self.sandbox.sidecar(["replicate"]).spawn();
        for name in names {
            let db = self.sandbox.path(format!("disk/d/{name}"));
            wait_until("an acknowledgement", || self.control.try_ack(&db, 60).is_ok());
        }
        daemon
    }

    fn delete(&self, name: &str) {
        fs::remove_file(self.sandbox.path(format!("disk/d/{name}"))).unwrap();
    }

    fn lose_disk(&self) {
        fs::remove_dir_all(self.sandbox.path("disk")).unwrap();
    }

    fn markers(&self) -> Vec<String> {
        let keys = self.replica.keys();
        keys.iter().filter_map(|key| Some(key.split_once("/deleted-")?.0.into())).collect()
    }

    /// The paths under `disk/`, by their status.
    fn restore_all(&self, flags: &str, code: i32) -> BTreeMap<String, Vec<String>> {
        let output = self.run(format!("restore -all -json {flags}").trim_end());
        let (mut paths, disk) = (BTreeMap::<_, Vec<_>>::new(), self.sandbox.path("disk"));
        for line in output.assert_code(code).json().as_array().unwrap() {
            let [status, path] = ["status", "db_path"].map(|key| line[key].as_str().unwrap());
            let path = path.replace(&format!("{}/", disk.display()), "");
            paths.entry(status.into()).or_default().push(path);
        }
        paths
    }

    /// The disk has these databases as they were, and no other file but state folders and WALs.
    #[track_caller]
    fn assert_has(&self, paths: &[&str]) {
        let disk = self.sandbox.path("disk");
        let files = WalkDir::new(&disk).sort_by_file_name().into_iter().flatten();
        let files = files.filter(|file| file.file_type().is_file());
        let names = files.map(|it| it.path().strip_prefix(&disk).unwrap().display().to_string());
        let is_aside =
            |it: &str| ["-litestream/", ".db-wal", ".db-shm"].iter().any(|x| it.contains(x));
        assert_eq!(names.filter(|name| !is_aside(name)).collect::<Vec<_>>(), paths);
        for path in paths {
            // Litestream adds tables of its own.
            let records = |db| sqlite::query(db, "SELECT * FROM records");
            let was = records(self.sandbox.path(format!("was/{path}")));
            assert!(!was.is_empty() && was == records(disk.join(path)), "{path} differs");
        }
    }

    fn copy_replica(&self, from: &str, to: &str) {
        let from = self.replica.at(from);
        for key in from.keys() {
            self.replica.put(&format!("{to}/{key}"), from.get(&key).unwrap());
        }
    }
}

fn to(replica: &Backend) -> String {
    format!("replica: {{url: '{}'}}", replica.url())
}

#[test]
fn every_database_comes_back_on_every_store_and_replication_goes_on() {
    for kind in Kind::ALL {
        let machine = Machine::new(kind, "pattern: x");
        let (root, main, inner) = (
            to(&machine.replica),
            to(&machine.replica.at("main.db")),
            to(&machine.replica.at("e")),
        );
        machine.configure(&format!(
            "{{dir: disk/d, pattern: '*', recursive: true, meta-dir: disk/.s-litestream, {root}}},
             {{path: disk/m.db, {main}}}, {{dir: disk/e, pattern: '*.db', {inner}}}"
        ));
        let all = [
            "d/100%20é ?#.db",
            "d/a.db",
            "d/ltx/0/0000.db",
            "d/x/_tags/files/w.db",
            "e/a.db",
            "m.db",
        ];
        machine.create(&all);
        machine.run("replicate -once").assert_ok();
        machine
            .sandbox
            .sidecar(["tag", "before", "--replica", &machine.replica.at("a.db").url()])
            .ok();
        machine.lose_disk();
        let before = machine.replica.listing();

        assert_eq!(machine.restore_all("-dry-run", 0)["missing"], all);
        assert!(!machine.sandbox.path("disk").exists());
        let report = machine.restore_all("-integrity-check quick", 0);
        assert_eq!((report.len(), &report["restored"]), (1, &all.map(String::from).to_vec()));
        machine.assert_has(&all);
        assert_eq!(machine.restore_all("", 0)["exists"], all);
        machine.run("replicate -once").assert_ok();
        assert_eq!(machine.replica.listing(), before, "nothing had to be uploaded");
    }
}

#[test]
fn a_directory_that_litestream_replicated_comes_back() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db', recursive: true");
    let all = ["d/a b.db", "d/eu/c.db"];
    machine.create(&all);
    machine.sandbox.litestream(["replicate", "-once", "-config", "litestream.yml"]).ok();
    machine.lose_disk();
    machine.run("restore -all").assert_ok().assert_says("2 restored");
    machine.assert_has(&all);
}

#[test]
fn a_small_database_costs_a_listing_and_a_read_of_each_file() {
    let machine = Machine::new(Kind::S3, "pattern: '*.db'");
    let all = ["d/a.db", "d/b.db", "d/c.db", "d/d.db"];
    machine.replicate_and_lose(&all);
    let (proxy, proxied) = machine.replica.proxied();
    machine.configure(&format!("{{dir: disk/d, pattern: '*.db', {}}}", to(&proxied)));

    // No read is answered until every database has asked, so they are restored at once.
    let reads = all.map(|path| proxy.rule(When::download().path(&path[1..]), Fault::HoldAfter));
    let mut restore = machine.sandbox.sidecar(["restore", "-all"]).spawn();
    reads.iter().for_each(Rule::wait_hit);
    reads.iter().for_each(Rule::release);
    restore.wait().assert_ok();
    machine.lose_disk();
    drop(reads);

    proxy.take_traffic();
    machine.run("restore -all").assert_ok();
    machine.assert_has(&all);
    let traffic = proxy.take_traffic();
    assert_eq!(traffic.count(Request::is_list), 1 + all.len());
    assert_eq!(traffic.requests.len(), 1 + 3 * all.len());
    machine.run("restore -all").assert_ok();
    assert_eq!(proxy.traffic().requests.len(), 1);
}

#[test]
fn a_failure_holds_up_no_other_database_but_keeps_the_application_from_starting() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db'");
    machine.replicate_and_lose(&["d/a.db", "d/b.db", "d/c.db"]);
    let key = format!("a.db/{}", machine.replica.at("a.db").ltx_keys(9)[0]);
    let sound = machine.replica.get(&key).unwrap();
    machine.replica.put(&key, &sound[..sound.len() / 2]);
    let start = || {
        let command = ["replicate", "-restore-if-db-not-exists", "-exec", "cp disk/d/a.db seen.db"];
        machine.sandbox.sidecar(command).run()
    };

    let report = machine.restore_all("", 1);
    assert_eq!(report["failed"], ["d/a.db"]);
    fs::remove_file(machine.sandbox.path("disk/d/.swamp-sidecar-incomplete")).unwrap();
    machine.assert_has(&["d/b.db", "d/c.db"]);
    machine.lose_disk();
    start().assert_code(1).assert_says("a.db");
    assert!(machine.sandbox.path("disk/d/c.db").exists());

    // With the replica out of reach, the half restored directory is not taken for a whole one.
    let (folder, away) = (machine.replica.folder(), machine.sandbox.path("away"));
    let with_no_replica = || {
        fs::rename(&folder, &away).unwrap();
        fs::write(&folder, "").unwrap();
        let started = start();
        fs::remove_file(&folder).unwrap();
        fs::rename(&away, &folder).unwrap();
        started
    };
    let config = fs::read_to_string(machine.sandbox.path("litestream.yml")).unwrap();
    machine.sandbox.write_file("litestream.yml", config + "\nshutdown-sync-timeout: 0s");
    with_no_replica().assert_code(1).assert_says("list the databases");
    assert!(!machine.sandbox.path("seen.db").exists());

    machine.replica.put(&key, sound);
    start().assert_ok();
    machine.assert_has(&["d/a.db", "d/b.db", "d/c.db"]);
    assert_same_rows(machine.sandbox.path("was/d/a.db"), machine.sandbox.path("seen.db"));
    fs::remove_file(machine.sandbox.path("seen.db")).unwrap();
    with_no_replica().assert_says("starting with those here");
    assert!(machine.sandbox.path("seen.db").exists());
}

#[test]
fn an_empty_replica_is_a_failure_unless_it_is_expected() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db', watch: true");
    machine.run("restore -all").assert_code(1).assert_says("nothing to restore at");
    assert_eq!(machine.restore_all("-if-replica-exists", 0)["empty"], ["d"]);
    machine.run("replicate -restore-if-db-not-exists -exec true").assert_ok();
    for other in ["-o x.db", "-timestamp 2026-01-01T00:00:00Z", "-f", "disk/d/a.db"] {
        machine.run(&format!("restore -all {other}")).assert_code(1).assert_says("cannot use -all");
    }
}

#[test]
fn what_an_early_application_made_is_neither_overwritten_nor_a_deletion() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db', watch: true");
    machine.replicate_and_lose(&["d/a.db", "d/b.db", "d/c.db"]);
    machine.run("restore disk/d/c.db").assert_ok();
    for name in ["a.db", "b.db"] {
        let stranger = rusqlite::Connection::open(machine.sandbox.path(format!("disk/d/{name}")));
        stranger
            .unwrap()
            .execute_batch("CREATE TABLE early (x); INSERT INTO early VALUES (1)")
            .unwrap();
    }
    let mut daemon = machine.serve(&["c.db"]);
    wait_until("both refusals", || daemon.log().matches("replication has stopped").count() == 2);
    machine.delete("a.db");
    daemon.stop();

    let report = machine.restore_all("", 0);
    assert_eq!((&report["restored"], report["exists"].len()), (&vec!["d/a.db".to_owned()], 2));
    machine.run("restore -all -force").assert_ok().assert_says("b.db.kept-");
    assert_same_rows(machine.sandbox.path("was/d/b.db"), machine.sandbox.path("disk/d/b.db"));
}

#[test]
fn a_deleted_database_stays_away_after_the_machine_is_lost_until_it_is_asked_for() {
    for (kind, watch) in [(Kind::S3, true), (Kind::Folder, false)] {
        let machine = Machine::new(kind, &format!("pattern: '*.db', watch: {watch}"));
        machine.create(&["d/gone.db", "d/last.db", "d/stays.db"]);
        let mut daemon = machine.serve(&["gone.db", "last.db", "stays.db"]);
        machine.delete("gone.db");
        daemon.wait_for_log("recorded the deletion");
        machine.delete("last.db");
        daemon.stop();
        machine.lose_disk();

        assert_eq!(machine.restore_all("", 0)["deleted"], ["d/gone.db", "d/last.db"]);
        machine.lose_disk();
        machine.run("replicate -restore-if-db-not-exists -exec true").assert_ok();
        machine.assert_has(&["d/stays.db"]);
        let theirs = machine.sandbox.restore(Tool::Litestream, &machine.replica.at("gone.db"), &[]);
        assert_same_rows(machine.sandbox.path("was/d/gone.db"), theirs);

        // One comes back with no new commit, and Litestream, which leaves the marker, writes the other.
        machine.run("restore disk/d/gone.db").assert_ok();
        machine.run("replicate -once").assert_ok();
        assert_eq!(machine.markers(), ["last.db"]);
        assert_eq!(machine.restore_all("-include-deleted", 0)["restored"], ["d/last.db"]);
        machine.create(&["d/last.db"]);
        let url = machine.replica.at("last.db").url();
        machine.sandbox.litestream(["replicate", "-once", "disk/d/last.db", &url]).ok();
        machine.lose_disk();
        machine.run("restore -all").assert_ok();
        machine.assert_has(&["d/gone.db", "d/last.db", "d/stays.db"]);
    }
}

#[test]
fn a_database_that_is_moved_away_and_back_is_no_longer_deleted() {
    for watch in [true, false] {
        let machine = Machine::new(Kind::Folder, &format!("pattern: '*.db', watch: {watch}"));
        machine.create(&["d/a.db"]);
        let daemon = machine.serve(&["a.db"]);
        let [db, away] = ["disk/d/a.db", "away.db"].map(|path| machine.sandbox.path(path));
        fs::rename(&db, &away).unwrap();
        daemon.wait_for_log("recorded the deletion");
        assert_eq!(machine.markers(), ["a.db"]);
        fs::rename(&away, &db).unwrap();
        wait_until("the marker to go", || machine.markers().is_empty());
    }
}

#[test]
fn an_emptied_directory_is_lost_though_the_application_makes_a_new_database() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db', recursive: true, watch: true");
    machine.create(&["d/eu/a.db", "d/eu/b.db"]);
    let mut daemon = machine.serve(&["eu/a.db", "eu/b.db"]);
    fs::rename(machine.sandbox.path("disk/d/eu"), machine.sandbox.path("away")).unwrap();
    machine.create(&["d/new.db"]);
    daemon.stop().assert_says("taken for lost");
    machine.run("restore -all").assert_ok();
    machine.assert_has(&["d/eu/a.db", "d/eu/b.db", "d/new.db"]);
}

#[test]
fn a_rename_is_a_deletion_only_if_the_new_name_is_replicated() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db', watch: true");
    machine.create(&["d/a.db", "d/b.db", "d/c.db"]);
    let mut daemon = machine.serve(&["a.db", "b.db", "c.db"]);
    for [from, to] in [["disk/d/a.db", "disk/d/z.db"], ["disk/d/b.db", "disk/d/b.old"]] {
        fs::rename(machine.sandbox.path(from), machine.sandbox.path(to)).unwrap();
    }
    daemon.stop();
    machine.lose_disk();
    let report = machine.restore_all("", 0);
    assert_eq!(report["deleted"], ["d/a.db"]);
    assert_eq!(report["restored"], ["d/b.db", "d/c.db", "d/z.db"]);
}

#[test]
fn deleting_a_database_that_has_moved_on_to_another_machine_hides_nothing() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db'");
    machine.create(&["d/a.db"]);
    let mut daemon = machine.serve(&["a.db"]);
    machine.run("stop -socket control.sock disk/d/a.db").assert_ok();
    let url = machine.replica.at("a.db").url();
    machine.run(&format!("restore -o moved.db {url}")).assert_ok();
    App::open(machine.sandbox.path("moved.db")).commit();
    machine.run(&format!("replicate -once moved.db {url}")).assert_ok();
    machine.delete("a.db");
    daemon.stop().assert_says("recorded the deletion");
    machine.run("restore -all").assert_ok();
    assert_same_rows(machine.sandbox.path("moved.db"), machine.sandbox.path("disk/d/a.db"));
}

#[test]
fn several_encrypted_replicas_each_have_the_marker_and_together_every_database() {
    let machine = Machine::new(Kind::Folder, "pattern: x");
    let (key, other) = (keys::ONE, machine.sandbox.backend(Kind::Folder));
    let age = format!("age: {{identities: ['{}'], recipients: ['{}']}}", key.secret, key.public);
    let [one, two] = [("one", &machine.replica), ("two", &other)]
        .map(|(name, replica)| format!("{{name: {name}, url: '{}', {age}}}", replica.url()));
    machine.configure(&format!("{{dir: disk/d, pattern: '*.db', replicas: [{one}, {two}]}}"));
    machine.create(&["d/a.db", "d/b.db", "d/gone.db"]);
    let mut daemon = machine.serve(&["a.db", "b.db", "gone.db"]);
    machine.delete("gone.db");
    daemon.stop();
    machine.replica.at("a.db").clear();
    other.at("b.db").clear();
    for (flags, back) in [
        ("", &["d/a.db", "d/b.db"][..]),
        ("-replica one", &["d/b.db"]),
        ("-replica two", &["d/a.db"]),
    ] {
        machine.lose_disk();
        assert_eq!(machine.restore_all(flags, 0)["deleted"], ["d/gone.db"]);
        machine.assert_has(back);
    }

    machine.lose_disk();
    machine.replica.clear();
    machine.run("restore -all -dry-run").assert_ok().assert_says("has no databases, though");
    let two = two.replace("name: two", "name: two, wait: false");
    machine.configure(&format!("{{dir: disk/d, pattern: '*.db', replicas: [{one}, {two}]}}"));
    machine.run("restore -all").assert_code(1).assert_says("only replica two has databases");
}

#[test]
fn names_that_are_no_members_are_ignored_and_none_leads_outside() {
    let machine = Machine::new(Kind::Gcs, "pattern: '*.db*', recursive: true");
    machine.replicate_and_lose(&["d/a.db"]);
    let outside = machine.sandbox.path("outside/x.db");
    let names = [
        "../out.db",
        "x/../../out.db",
        outside.to_str().unwrap(),
        "a.db-wal",
        "a.db-wal/b.db",
        "b.txt",
    ];
    names.iter().for_each(|name| machine.copy_replica("a.db", name));
    let report = machine.restore_all("", 0);
    assert_eq!((report["ignored"].len(), report.len()), (names.len(), 2));
    machine.assert_has(&["d/a.db"]);

    machine.lose_disk();
    ["link/b.db", "dangling.db", "same/a.db"]
        .iter()
        .for_each(|it| machine.copy_replica("a.db", it));
    let dir = machine.sandbox.path("disk/d/x").with_file_name("");
    symlink(outside.parent().unwrap(), dir.join("link")).unwrap();
    symlink(&outside, dir.join("dangling.db")).unwrap();
    fs::create_dir(dir.join("same")).unwrap();
    assert_eq!(machine.restore_all("", 1)["failed"], ["d/dangling.db", "d/link/b.db"]);
    assert_eq!(fs::read_dir(outside.parent().unwrap()).unwrap().count(), 0);

    // Two names for one file, as where case is ignored.
    fs::remove_dir_all(dir.join("same")).unwrap();
    symlink(".", dir.join("same")).unwrap();
    machine.run("restore -all").assert_code(1).assert_says("only one of the two is restored");

    machine.lose_disk();
    machine.configure(&format!("{{dir: disk/d, pattern: '[ab].db', {}}}", to(&machine.replica)));
    machine.run("restore -all").assert_ok().assert_says("not recursive");
    machine.assert_has(&["d/a.db"]);
}

#[test]
fn a_replica_that_two_directories_could_own_is_given_to_neither() {
    let machine = Machine::new(Kind::Folder, "pattern: '*.db'");
    machine.replicate_and_lose(&["d/a.db"]);
    let entry = |dir| format!("{{dir: {dir}, pattern: '*.db', {}}}", to(&machine.replica));
    machine.configure(&format!("{}, {}", entry("disk/d"), entry("disk/e")));
    assert_eq!(machine.restore_all("", 1)["failed"], ["d/a.db", "e/a.db"]);
    machine.run("restore disk/d/a.db").assert_ok();
    machine.run("restore -all").assert_ok();
    machine.assert_has(&["d/a.db"]);
}
