//! Three replicas in memory, through outages, kills and lost machines, on a paused clock.
//!
//! In every other seed the application also sets a value and sets it back, so that states come round again.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::SystemClock;
use base::{Code, Error, Kind};
use daemon::config::{Database, Replication};
use daemon::newest::{Stragglers, with_newest};
use engine::replicator::{Assignment, Replicator, Settings};
use engine::restore::{self, Request};
use engine::state_dir::StateDir;
use futures::future::join_all;
use replica::Replica;
use rusqlite::Connection;
use store::{Backend, Fault, Memory, faulty};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

const NAMES: [&str; 3] = ["a", "b", "c"];
const STEPS: usize = 40;
const SYNC_WAIT: Duration = Duration::from_secs(20);

/// The number of rows, and the value.
type State = (i64, i64);

struct World {
    random: fastrand::Rng,
    sets_back: bool,
    dir: TempDir,
    db: PathBuf,
    replicas: [Replica; 3],
    faults: [Arc<Mutex<Option<Fault>>>; 3],
    running: Vec<Replicator>,
    /// Every state since the last that any replica acknowledged.
    possible: Vec<State>,
}

fn state_of(db: &Path) -> State {
    let sql = "SELECT (SELECT count(*) FROM t), (SELECT value FROM flag)";
    Connection::open(db).unwrap().query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap()
}

impl World {
    fn new(seed: u64) -> Self {
        let (dir, faults) = (TempDir::new().unwrap(), <[Arc<Mutex<Option<Fault>>>; 3]>::default());
        let replicas = faults.clone().map(|fault| {
            let store = Memory::new(SystemClock::shared(), Backend::S3);
            Replica::new(faulty(store, move |_| fault.lock().unwrap().clone()), "")
        });
        let (random, db) = (fastrand::Rng::with_seed(seed), dir.path().join("0.db"));
        let mut world = Self {
            sets_back: seed.is_multiple_of(2),
            random,
            dir,
            db,
            replicas,
            faults,
            running: Vec::new(),
            possible: Vec::new(),
        };
        world.commit(
            "PRAGMA journal_mode = WAL; CREATE TABLE t(x); CREATE TABLE flag AS SELECT 2 AS value",
        );
        world
    }

    fn commit(&mut self, sql: &str) {
        let connection = Connection::open(&self.db).unwrap();
        connection.execute_batch(&format!("PRAGMA synchronous = OFF; {sql}")).unwrap();
        self.possible.push(state_of(&self.db));
    }

    fn database(&self) -> Database {
        let urls = NAMES.map(|name| format!("s3://{name}/app?endpoint=http://127.0.0.1:1"));
        let mut database =
            Database::from_urls(self.db.clone(), &urls.each_ref().map(|it| &**it)).unwrap();
        database.replicas.iter_mut().zip(NAMES).for_each(|(it, name)| it.name = name.into());
        database
    }

    fn open(&self, replication: &Replication) -> Replica {
        let index = NAMES.iter().position(|it| Some(*it) == replication.name.as_deref());
        self.replicas[index.unwrap()].clone()
    }

    /// The replicas upload only when they are asked, so each has a pace of its own.
    ///
    /// False if the database is refused, which ends the story.
    async fn start(&mut self) -> bool {
        let assign = |it: Replication| Assignment {
            replica: self.open(&it),
            is_waited_for: it.name.as_deref() == Some("a"),
            name: it.name,
            settings: Settings {
                monitor_interval: Duration::ZERO,
                maintenance: None,
                ..it.settings
            },
        };
        let assignments = self.database().replications().into_iter().map(assign).collect();
        self.running = Replicator::start_each(assignments, SystemClock::shared());
        let admitted = join_all(self.running.iter().map(Replicator::admitted));
        let outcomes = timeout(SYNC_WAIT, admitted).await.expect("no replica holds up the start");
        !outcomes.iter().any(|it| it.as_ref().is_err_and(|error| self.is_fair_refusal(error)))
    }

    /// After a restore, admission may take a value that was set back for an old copy of its page, as it
    /// does with one replica. Any other refusal fails the test.
    fn is_fair_refusal(&self, error: &Error) -> bool {
        let is_restored = !self.db.ends_with("0.db");
        let is_fair = self.sets_back && is_restored && error.has_code(Code::ReplicaWouldBeBuried);
        assert!(error.kind != Kind::Refused || is_fair, "{error}");
        is_fair
    }

    async fn kill(&mut self) {
        self.running.clear();
        while StateDir::beside(&self.db).is_locked() {
            sleep(Duration::from_millis(1)).await;
        }
    }

    async fn sync(&mut self, index: usize) -> bool {
        let is_up = self.faults[index].lock().unwrap().is_none();
        match timeout(SYNC_WAIT, self.running[index].sync()).await {
            Ok(Ok(_)) => {
                let state = state_of(&self.db);
                assert!(self.possible.contains(&state), "the database was changed to {state:?}");
                self.possible = vec![state];
            }
            Ok(Err(error)) if self.is_fair_refusal(&error) => return false,
            Ok(Err(error)) => assert!(!is_up, "{index}: {error}"),
            Err(_) => assert!(!is_up, "replica {index} is held back"),
        }
        true
    }

    fn heal(&self) {
        self.faults.iter().for_each(|fault| *fault.lock().unwrap() = None);
    }

    /// False if the replicas could not be put in order, which ends the story.
    async fn lose_the_machine(&mut self, step: usize) -> bool {
        self.kill().await;
        self.heal();
        self.db = self.dir.path().join(format!("{}.db", step + 1));
        let (database, clock) = (self.database(), SystemClock::shared());
        let create = |it: Replication, replica: Replica, _| {
            let request = Request { state_dir: it.settings.state_dir, ..Request::new(&self.db) };
            let clock = clock.clone();
            async move { restore::create(&replica, request, &clock).await }
        };
        match with_newest(&database, &Stragglers::default(), |it| self.open(it), create).await {
            Err(error) if error.has_code(Code::ReplicasDiverged) => return false,
            restored => drop(restored.unwrap()),
        }
        let state = state_of(&self.db);
        assert!(self.possible.contains(&state), "{state:?} is none of {:?}", self.possible);
        self.possible = vec![state];
        true
    }

    async fn step(&mut self, step: usize) -> bool {
        let (index, choice) = (self.random.usize(..3), self.random.u8(..20));
        println!("step {step}: {choice} on {index}, at {:?}", self.possible);
        match choice {
            3..7 if self.sets_back => self.commit("UPDATE flag SET value = 5 - value"),
            0..7 => self.commit("INSERT INTO t VALUES (randomblob(900))"),
            7..14 if !self.sync(index).await => return false,
            7..14 => {}
            14..17 => {
                let faults = [None, Some(Fault::lost_request()), Some(Fault::lost_reply())];
                *self.faults[index].lock().unwrap() = self.random.choice(faults).flatten();
            }
            17..19 => {
                self.kill().await;
                if !self.start().await {
                    return false;
                }
            }
            _ if !(self.lose_the_machine(step).await && self.start().await) => return false,
            _ => {}
        }
        // A commit that no replica has, and that made an earlier state again, may be caught up away.
        let state = state_of(&self.db);
        assert!(self.possible.contains(&state), "the database was changed to {state:?}");
        self.possible.extend(Some(state).filter(|it| Some(it) != self.possible.last()));
        true
    }

    async fn run(mut self) -> bool {
        assert!(self.start().await && self.sync(0).await);
        for step in 0..STEPS {
            if !self.step(step).await {
                return false;
            }
        }
        self.heal();
        for (index, name) in NAMES.into_iter().enumerate() {
            if !self.sync(index).await {
                return false;
            }
            let path = self.dir.path().join(name);
            restore::create(&self.replicas[index], Request::new(&path), &SystemClock::shared())
                .await
                .unwrap();
            assert_eq!(state_of(&path), state_of(&self.db), "replica {name}");
        }
        true
    }
}

/// `REPLICAS_SEEDS=0..500` runs more seeds.
#[tokio::test(start_paused = true)]
async fn no_acknowledged_commit_is_lost_and_no_replica_refuses_or_undoes_the_database() {
    let range = std::env::var("REPLICAS_SEEDS").unwrap_or("0..12".into());
    let (first, end) = range.split_once("..").expect("a range");
    let (first, end): (u64, u64) = (first.parse().unwrap(), end.parse().unwrap());
    let (seeds, mut ended) = (end - first, 0);
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_test_writer();
    let _log = tracing::subscriber::set_default(log.finish());
    for seed in first..end {
        println!("seed {seed}");
        ended += u64::from(World::new(seed).run().await);
    }
    println!("{ended} of {seeds} stories ran to their end");
    assert!(ended * 2 > seeds, "the replicas could seldom be put in order");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_answer_at_once_do_not_cut_short_the_wait_for_one_that_is_waited_for() {
    let mut world = World::new(1);
    let first = world.db.clone();
    assert!(world.start().await && world.sync(0).await && world.sync(1).await);
    assert!(world.lose_the_machine(0).await && world.start().await);
    world.commit("INSERT INTO t VALUES (1)");
    assert!(world.sync(0).await);
    world.kill().await;

    let fault = world.faults[0].clone();
    *fault.lock().unwrap() = Some(Fault::Slow(Duration::from_secs(4)));
    let recover = async {
        sleep(Duration::from_secs(1)).await;
        *fault.lock().unwrap() = None;
    };
    world.db = first;
    assert!(tokio::join!(world.start(), recover).0);
    assert_eq!(state_of(&world.db), (1, 2), "the application would start on the old state");
}
