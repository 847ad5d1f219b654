//! Replicas that we compacted and expired, judged by both binaries.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use base::Txid;
use jiff::Timestamp;
use replica::maintain::{Policy, Task, compact, task_before_exit};
use replica::{Catalog, FileId, Level, Replica};
use store::RetryPolicy;
use tokio::runtime::Runtime;

use crate::storage::locate;
use crate::support::*;

const NEVER: &str = "levels: [{interval: 876000h}]\nl0-retention: 876000h";
const HASTY: &str = "levels: [{interval: 1s}, {interval: 2s}, {interval: 3s}]\n\
                     l0-retention: 1s\nl0-retention-check-interval: 1s";

/// A database, its replica, and what it held at each acknowledgement.
struct Scene {
    app: App,
    place: Backend,
    replica: Replica,
    /// By TXID: the rows, and a moment before the next commit.
    states: BTreeMap<u64, (sqlite::Rows, Timestamp)>,
    runtime: Runtime,
    sandbox: Sandbox,
}

fn level(number: u8) -> Level {
    Level::new(number).unwrap()
}

impl Scene {
    fn new(kind: Kind) -> Self {
        let sandbox = Sandbox::new();
        let place = sandbox.backend(kind);
        Self {
            app: App::open(sandbox.path("app.db")),
            replica: Replica::new(locate(&place).open(RetryPolicy::Long), ""),
            place,
            states: BTreeMap::new(),
            runtime: Runtime::new().unwrap(),
            sandbox,
        }
    }

    fn replicate(&self, tool: Tool, settings: &str) -> Replicator {
        self.sandbox.replicate(tool, &self.app.path, &self.place, settings)
    }

    /// Returns the last TXID.
    fn steps(&mut self, replicator: &Replicator, count: usize) -> u64 {
        let mut txid = 0;
        for _ in 0..count {
            self.app.step();
            txid = replicator.ack();
            let after = Timestamp::now() + Duration::from_millis(1);
            self.states.insert(txid, (sqlite::rows(&self.app.path), after));
            wait_until("the next millisecond", || Timestamp::now() > after);
        }
        txid
    }

    /// One life of our sidecar, with no maintenance. Returns the last TXID.
    fn life(&mut self, steps: usize) -> u64 {
        let mut replicator = self.replicate(Tool::Ours, NEVER);
        let txid = self.steps(&replicator, steps);
        replicator.kill();
        txid
    }

    fn catalog(&self) -> Catalog {
        self.runtime.block_on(self.replica.list()).unwrap()
    }

    /// Does what would be due two hours from now, which leaves the day's snapshot alone.
    fn maintain(&self, keep_from: Option<u64>) {
        let (now, policy) = (Timestamp::now() + Duration::from_hours(2), Policy::default());
        let mut catalog = self.catalog();
        while let Some(chore) =
            task_before_exit(&catalog, &policy, now, keep_from.and_then(Txid::new))
        {
            match chore {
                Task::Compact(job) => {
                    let file = self.runtime.block_on(compact(&self.replica, &job)).unwrap();
                    let again = self.runtime.block_on(compact(&self.replica, &job)).unwrap();
                    assert_eq!((again.id, again.size), (file.id, file.size));
                    catalog.insert(file);
                }
                Task::Delete(files) => {
                    self.runtime.block_on(self.replica.delete(&files)).unwrap();
                    catalog = self.catalog();
                }
                Task::Snapshot => panic!("no snapshot is needed"),
            }
        }
    }

    fn once(&self, flags: &[&str], settings: &str) {
        let (db, url) = (&self.app.path, self.place.url());
        let config = format!("dbs: [{{path: {db:?}, replica: {{url: {url:?}}}}}]\n{settings}");
        let config = self.sandbox.write_file("once.yml", config);
        self.sandbox.sidecar(["replicate", "-once"]).args(flags).arg("-config").arg(config).ok();
    }

    fn restore(&self, tool: Tool, flags: &[&str]) -> PathBuf {
        self.sandbox.restore(tool, &self.place, flags)
    }

    fn both_restore_latest(&self) {
        for tool in [Tool::Ours, Tool::Litestream] {
            assert_same_rows(&self.app.path, self.restore(tool, &[]));
        }
    }

    fn both_restore(&self, txid: u64) {
        let (rows, time) = &self.states[&txid];
        for tool in [Tool::Ours, Tool::Litestream] {
            sqlite::assert_rows(rows, self.restore(tool, &["-txid", &format!("{txid:016x}")]));
            // With a URL, Litestream refuses a time outside those of the listing.
            let (db, url) = (&self.app.path, self.place.url());
            let config = format!("dbs: [{{path: {db:?}, replica: {{url: {url:?}}}}}]");
            let config = self.sandbox.write_file("restore.yml", config);
            let output = self.sandbox.fresh_path(".db");
            let command = self.sandbox.tool(tool, ["restore", "-timestamp", &time.to_string()]);
            command.arg("-config").arg(config).arg("-o").arg(&output).arg(db).ok();
            sqlite::assert_rows(rows, output);
        }
    }

    fn assert_no_gaps(&self) {
        let catalog = self.catalog();
        for number in 1..=3 {
            let ids: Vec<_> = catalog.files(level(number)).map(|file| file.id).collect();
            assert!(ids.windows(2).all(|pair| pair[0].max.next() == pair[1].min), "{ids:?}");
        }
    }

    /// Until what it wrote has reached level 3.
    fn litestream_continues(&mut self) {
        let settings = format!("{HASTY}\nverify-compaction: true\nvalidation: {{interval: 1s}}");
        let raw: Vec<_> = self.catalog().files(Level::ZERO).map(|file| file.id).collect();
        let has_hole = raw.windows(2).any(|pair| pair[0].max.next() != pair[1].min);
        let mut litestream = self.replicate(Tool::Litestream, &settings);
        // It attaches on a timer, and on GCS each of its compactions takes a single file.
        wait_until("Litestream to attach", || litestream.try_ack(30).is_ok());
        let txid = self.steps(&litestream, 1);
        let reached = || self.catalog().last(level(3)).map(|file| file.id.max.get());
        wait_until("Litestream's level 3", || reached() >= Some(txid));
        let log = litestream.log();
        litestream.stop();
        // Its validation rightly mentions files that level 0 has lost, until their neighbours expire.
        let mut lines = log.lines().filter(|line| !(has_hole && line.contains("level=0 type=gap")));
        assert!(lines.all(|line| line.contains(" level=INFO ")), "{log}");
        self.assert_no_gaps();
        self.both_restore_latest();
    }
}

fn compacted_expired_and_handed_back(kind: Kind) {
    let mut scene = Scene::new(kind);
    scene.app.insert(1000);
    let expired = scene.life(3);
    scene.maintain(None);
    scene.app.execute("VACUUM");
    scene.life(2);
    scene.once(&["-force-snapshot"], NEVER);
    scene.maintain(None);
    scene.once(&["-enforce-retention"], &format!("{NEVER}\nsnapshot: {{retention: 1ms}}"));
    let compacted = scene.life(3);
    scene.maintain(None);
    let newest = scene.life(3);
    scene.maintain(Some(newest - 1));

    let catalog = scene.catalog();
    assert!(!catalog.points().contains(&Txid::new(expired).unwrap()));
    assert_eq!(catalog.iter().filter(|file| file.id.is_image()).count(), 1);
    assert!(catalog.files(Level::ZERO).all(|file| file.id.max.get() > compacted));
    let header = |number| scene.replica.header(catalog.last(level(number)).unwrap().id);
    let digests =
        [0, 3].map(|number| scene.runtime.block_on(header(number)).unwrap().unwrap().digest);
    assert!(digests[0].is_some() && digests[0] == digests[1]);
    scene.assert_no_gaps();
    scene.both_restore_latest();
    scene.both_restore(compacted);
    scene.both_restore(newest - 1);
    scene.litestream_continues();
}

#[test]
fn both_binaries_use_what_we_compacted_in_a_folder() {
    compacted_expired_and_handed_back(Kind::Folder);
}

#[test]
fn both_binaries_use_what_we_compacted_on_s3() {
    compacted_expired_and_handed_back(Kind::S3);
}

#[test]
fn both_binaries_use_what_we_compacted_on_gcs() {
    compacted_expired_and_handed_back(Kind::Gcs);
}

#[test]
fn a_running_sidecar_compacts_past_a_damaged_file_and_a_lost_one() {
    let mut scene = Scene::new(Kind::Folder);
    scene.life(2);
    scene.maintain(None);
    let newest = scene.life(6);
    let key = |txid| scene.replica.key(FileId::level0(Txid::new(txid).unwrap()));
    let mut damaged = scene.place.get(&key(newest - 4)).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    scene.place.put(&key(newest - 4), damaged);
    scene.place.delete(&key(newest - 2));

    let mut ours = scene.replicate(Tool::Ours, HASTY);
    let txid = scene.steps(&ours, 2);
    wait_until("level 3, and one level 0 file", || {
        let catalog = scene.catalog();
        let reached = catalog.last(level(3)).map(|file| file.id.max.get());
        reached >= Some(txid) && catalog.files(Level::ZERO).count() == 1
    });
    ours.stop().assert_ok();
    scene.both_restore_latest();
    scene.litestream_continues();
}

#[test]
fn litestream_compacts_across_the_hole_that_a_new_base_leaves() {
    let mut scene = Scene::new(Kind::Folder);
    let before = scene.life(2);
    scene.maintain(None);
    let lost = scene.life(3) - 1;
    scene.place.delete(&scene.replica.key(FileId::level0(Txid::new(lost).unwrap())));
    std::fs::remove_dir_all(scene.sandbox.path(".app.db-litestream")).unwrap();
    scene.app.step();

    let mut ours = scene.replicate(Tool::Ours, NEVER);
    ours.ack();
    let end = |number| scene.catalog().last(level(number)).unwrap().id.max.get();
    assert!(end(9) > lost + 1);
    wait_until("the bridge", || end(1) == end(9));
    ours.stop().assert_ok();
    scene.both_restore(before);
    scene.litestream_continues();
}

#[test]
fn a_single_run_mends_and_bridges_a_lost_file_or_an_emptied_one() {
    for (back, is_emptied) in [(0, false), (2, false), (2, true)] {
        let mut scene = Scene::new(Kind::Folder);
        let key = scene.life(5) - back;
        let key = scene.replica.key(FileId::level0(Txid::new(key).unwrap()));
        if is_emptied {
            scene.place.put(&key, "")
        } else {
            scene.place.delete(&key)
        }
        scene.app.step();
        scene.sandbox.sidecar(["replicate", "-once", "app.db", &scene.place.url()]).ok();
        scene.sandbox.assert_restores("app.db", &scene.place);
        scene.litestream_continues();
    }
}

#[test]
fn we_compact_and_expire_what_litestream_left() {
    let mut scene = Scene::new(Kind::Folder);
    let mut litestream = scene.replicate(Tool::Litestream, HASTY);
    wait_until("Litestream to attach", || litestream.try_ack(30).is_ok());
    scene.steps(&litestream, 3);
    wait_until("Litestream's level 1", || scene.catalog().last(level(1)).is_some());
    scene.steps(&litestream, 2);
    litestream.stop();

    let settings = format!("{HASTY}\nsnapshot: {{interval: 1s, retention: 1s}}");
    let mut ours = scene.replicate(Tool::Ours, &settings);
    scene.steps(&ours, 3);
    wait_until("at most one file a level", || {
        let catalog = scene.catalog();
        Level::all().all(|level| catalog.files(level).count() <= 1)
            && catalog.last(Level::SNAPSHOT).map(|file| file.id.max) == catalog.newest()
    });
    ours.stop().assert_ok();
    scene.both_restore_latest();
}

#[test]
fn a_store_that_forbids_deletion_is_still_compacted() {
    let mut scene = Scene::new(Kind::S3);
    let (proxy, via) = scene.place.proxied();
    let denial = proxy.rule(When::delete(), Fault::Status(403));
    let ours = scene.sandbox.replicate(Tool::Ours, &scene.app.path, &via, HASTY);
    scene.steps(&ours, 3);
    denial.wait_hit();
    let txid = scene.steps(&ours, 1);
    wait_until("level 1", || {
        scene.catalog().last(level(1)).is_some_and(|f| f.id.max.get() >= txid)
    });
    ours.wait_for_log("access denied");
}
