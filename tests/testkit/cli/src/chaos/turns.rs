//! Checkouts race for turns, while their commands and their sidecars are killed and frozen.

use std::collections::BTreeSet;
use std::fs;

use testkit::{Backend, Daemon, Kind, Sandbox, Signal, signal, wait_until};

use super::{BadNetwork, Tally, count, pause_up_to};

const CHECKOUTS: [&str; 3] = ["a/commits.db", "b/commits.db", "c/commits.db"];
const KILLS_BETWEEN_CHECKS: usize = 5;

/// A `write` that inserts `token`.
struct Turn {
    token: u64,
    command: Daemon,
}

struct Race<'a> {
    turns: [Option<Turn>; CHECKOUTS.len()],
    tokens: u64,
    acknowledged: BTreeSet<u64>,
    datastore: Backend,
    sandbox: &'a Sandbox,
    tally: &'a Tally,
}

pub fn run(kills: usize, encrypted: bool, mut random: fastrand::Rng, tally: &Tally) {
    let sandbox = &super::sandbox(encrypted);
    let direct = sandbox.backend(Kind::Minio);
    let (proxy, datastore) = direct.proxied();
    sandbox
        .write_sql(CHECKOUTS[0], &datastore, "create table t(token integer primary key, ballast)")
        .ok();
    let mut race = Race {
        turns: Default::default(),
        tokens: 0,
        acknowledged: BTreeSet::new(),
        datastore,
        sandbox,
        tally,
    };

    for kill in (1..=kills).take_while(|_| !tally.has_failed()) {
        let _network = BadNetwork::start(&proxy, &mut random, tally);
        // Some turns end in peace, or there would be little to lose.
        let goal = race.acknowledged.len() + random.usize(..3);
        wait_until("turns to succeed between the faults", || {
            race.keep_going();
            race.acknowledged.len() >= goal
        });
        pause_up_to(200, &mut random);
        if random.u8(..5) == 0 {
            let frozen = race.victim(&mut random);
            signal(frozen, Signal::SIGSTOP);
            count(&tally.freezes);
            pause_up_to(4000, &mut random);
            // A frozen sidecar may have been replaced by now.
            if sandbox.owns(frozen) {
                signal(frozen, Signal::SIGCONT);
            }
        }
        signal(race.victim(&mut random), Signal::SIGKILL);
        count(&tally.kills);
        if kill % KILLS_BETWEEN_CHECKS == 0 {
            race.check(&direct);
            proxy.take_traffic();
        }
    }

    // With the faults over, every checkout can write again.
    (0..CHECKOUTS.len()).for_each(|checkout| race.finish(checkout));
    for db in CHECKOUTS {
        let mut turn = race.start(db);
        turn.command.wait().assert_ok();
        race.acknowledged.insert(turn.token);
    }
    race.check(&direct);
}

impl Race<'_> {
    fn start(&mut self, db: &str) -> Turn {
        self.tokens += 1;
        let token = self.tokens;
        let sql = format!(
            "begin immediate; insert into t values({token}, randomblob(500));
             update t set ballast = randomblob(500) where token % 50 = {token} % 50; commit"
        );
        // A killed `write` leaves its one transaction in the copy.
        let write = self.sandbox.on_copy("write --local-changes=publish", db, &self.datastore);
        let command = write.args(["--", "sqlite3", "-cmd", ".timeout 60000", db, &sql]).spawn();
        Turn { token, command }
    }

    fn finish(&mut self, checkout: usize) {
        let Some(mut turn) = self.turns[checkout].take() else { return };
        let ending = turn.command.wait();
        assert!(
            matches!(ending.code(), None | Some(0 | 75))
                || ending.stderr.contains("datastore_v3_writer_fenced"),
            "neither done, killed, fenced nor \"try again\": {ending}"
        );
        if ending.status.success() {
            self.acknowledged.insert(turn.token);
            count(&self.tally.acknowledgements);
        }
    }

    /// Gives each checkout whose turn has ended another.
    fn keep_going(&mut self) {
        for (checkout, db) in CHECKOUTS.into_iter().enumerate() {
            if !self.turns[checkout].as_mut().is_some_and(|turn| turn.command.is_running()) {
                self.finish(checkout);
                self.turns[checkout] = Some(self.start(db));
            }
        }
    }

    /// A live `write` or a live sidecar.
    fn victim(&mut self, random: &mut fastrand::Rng) -> u32 {
        loop {
            self.keep_going();
            pause_up_to(30, random);
            let checkout = random.usize(..CHECKOUTS.len());
            let write = self.turns[checkout].as_ref().map(|turn| turn.command.pid());
            let pid =
                if random.bool() { write } else { self.sandbox.sidecar_pid(CHECKOUTS[checkout]) };
            if let Some(pid) = pid.filter(|pid| self.sandbox.owns(*pid)) {
                return pid;
            }
        }
    }

    /// A new checkout has every token that was acknowledged before it began to read.
    fn check(&self, direct: &Backend) {
        let sql = "pragma integrity_check; select token from t";
        let output = self.sandbox.read_sql("reader/commits.db", direct, sql).ok();
        let mut lines = output.stdout.lines();
        assert_eq!(lines.next(), Some("ok"));
        let restored = lines.map(|token| token.parse().expect("a token")).collect();
        let lost: Vec<_> = self.acknowledged.difference(&restored).collect();
        assert!(lost.is_empty(), "acknowledged commits are lost: {lost:?}");
        fs::remove_dir_all(self.sandbox.path("reader")).expect("the reader's checkout");
        count(&self.tally.restores);
    }
}
