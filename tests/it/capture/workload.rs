//! A seeded application that does everything SQLite allows, and a sidecar that keeps being killed.

use std::path::PathBuf;
use std::time::Duration;

use super::assert_txid_is;
use crate::support::*;

const STEPS: usize = 60;
/// Checkpoints and truncations of ours come every few commits.
const SETTINGS: &str = "      sync-interval: 20ms
    min-checkpoint-page-count: 30
    truncate-page-n: 300";

struct Run {
    random: fastrand::Rng,
    app: App,
    sidecar: Option<Replicator>,
    rival: Option<Writer>,
    db: PathBuf,
    replica: Backend,
    sb: Sandbox,
}

impl Run {
    fn new(seed: u64, page_size: u32) -> Self {
        let sb = Sandbox::new();
        let db = sb.path("app.db");
        let pragmas = format!("PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = {}", seed % 3);
        let app = App::open_with(&db, &pragmas).seeded(seed);
        app.execute("PRAGMA wal_autocheckpoint = 50; CREATE TABLE anchor AS SELECT 1");
        let replica = sb.backend(Kind::Folder);
        Self {
            random: fastrand::Rng::with_seed(seed),
            app,
            sidecar: None,
            rival: None,
            db,
            replica,
            sb,
        }
    }

    fn step(&mut self) {
        match self.random.u8(..17) {
            0..=2 => self.app.step(),
            3 => self.app.insert(self.random.usize(1..300)),
            4 => self.app.update(self.random.usize(1..40)),
            5 => self.app.execute(&format!("DELETE FROM records WHERE id % {} > 0", self.random.u8(2..9))),
            6 => self.app.execute("VACUUM"),
            7 => self.app.execute("PRAGMA incremental_vacuum"),
            8 => self.app.execute(
                "PRAGMA cache_size = 2; BEGIN IMMEDIATE; UPDATE records SET body = body || 'never committed';
                 INSERT INTO notes(body) VALUES (hex(zeroblob(90000))); ROLLBACK; PRAGMA cache_size = -2000",
            ),
            9..=11 => drop(self.app.checkpoint(["PASSIVE", "FULL", "RESTART", "TRUNCATE"][self.random.usize(..4)])),
            12 => self.reopen(),
            13 => self.toggle_rival(),
            14 => {
                if let Some(mut sidecar) = self.sidecar.take() {
                    sidecar.stop().assert_code(0);
                }
            }
            _ => {
                if let Some(mut sidecar) = self.sidecar.take() {
                    sidecar.kill();
                }
            }
        }
    }

    /// With no sidecar running, closing the last connection deletes the WAL.
    fn reopen(&mut self) {
        self.app.connection = rusqlite::Connection::open_in_memory().unwrap();
        self.app = App::open(&self.db).seeded(self.random.u64(..));
    }

    fn toggle_rival(&mut self) {
        if self.rival.take().is_none() {
            let mut rival = App::open(&self.db).seeded(self.random.u64(..));
            self.rival = Some(Writer::start(Duration::from_millis(15), move || {
                rival.step();
                true
            }));
        }
    }

    /// The rival is locked out meanwhile, so that there is one right answer.
    fn ack(&mut self) -> (u64, Vec<u8>) {
        let start = || self.sb.replicate(Tool::Ours, &self.db, &self.replica, SETTINGS);
        let sidecar = self.sidecar.get_or_insert_with(start);
        self.app.execute("BEGIN IMMEDIATE");
        let acknowledged = (sidecar.ack(), sqlite::image(&self.db));
        self.app.execute("ROLLBACK");
        acknowledged
    }
}

#[test]
fn a_random_workload_restores_byte_for_byte_at_every_acknowledgement() {
    for (seed, page_size) in (1..).zip([512, 1024, 2048, 4096, 8192, 16384, 32768, 65536]) {
        println!("seed {seed}, pages of {page_size} bytes");
        let mut run = Run::new(seed, page_size);
        let mut acknowledged = vec![run.ack()];
        for _ in 0..STEPS {
            run.step();
            if run.random.u8(..3) == 0 {
                let (txid, bytes) = run.ack();
                assert_txid_is(&run.sb, Tool::Ours, &run.replica, txid, &bytes);
                acknowledged.push((txid, bytes));
            }
        }
        assert!(acknowledged.is_sorted_by_key(|(txid, _)| *txid) && acknowledged.len() > STEPS / 8);
        for (txid, bytes) in acknowledged.iter().rev().step_by(5) {
            assert_txid_is(&run.sb, Tool::Litestream, &run.replica, *txid, bytes);
        }
    }
}
