//! What one seed owns: its chance, its time, its folder, its trace and its verdict.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use base::clock::Clock;
use base::{Error, Kind};
use engine::replicator::Settings;
use jiff::Timestamp;
use replica::maintain::Policy;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::history::History;

const DAWN: Timestamp = Timestamp::constant(1_790_000_000, 0);

pub type Counts = BTreeMap<String, u64>;

/// What a check stands for: one of the promises, or what the run needs besides.
#[derive(Clone, Copy, Debug)]
pub enum Promise {
    Restorable,
    RightBytes,
    OneHistory,
    ReaderOnlyReads,
    VersionsOnce,
    GoBack,
    DatabaseLeftAlone,
    NothingBuried,
    LocalCommitsKept,
    FitsSwamp,
    HistoryIsTrue,
    Progress,
}

impl Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Restorable => "promise 1",
            Self::RightBytes => "promise 2",
            Self::OneHistory => "promise 3",
            Self::ReaderOnlyReads => "promise 4",
            Self::VersionsOnce => "promise 5",
            Self::GoBack => "promise 6",
            Self::DatabaseLeftAlone => "promise 7",
            Self::NothingBuried => "no commit leaves the latest state",
            Self::LocalCommitsKept => "local commits are kept",
            Self::FitsSwamp => "swamp can use the datastore",
            Self::HistoryIsTrue => "a point restores what was published then",
            Self::Progress => "progress",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Breach(pub Promise, pub String);

pub fn stuck(what: &str) -> Breach {
    Breach(Promise::Progress, format!("with no faults, {what}"))
}

pub enum Trace {
    Off,
    Kept(Vec<String>),
    Printed,
}

/// How often things go wrong, in thousandths. Seeds differ, so that each fault also gets runs in
/// which the others are rare.
#[derive(Debug)]
pub struct Weather {
    pub request_fails: u32,
    pub request_crashes: u32,
    pub request_pauses: u32,
    pub point_crashes: u32,
    pub point_pauses: u32,
}

pub struct World {
    pub seed: u64,
    pub dir: PathBuf,
    pub weather: Weather,
    pub policy: Policy,
    pub history: Mutex<History>,
    pub breached: CancellationToken,
    began: Instant,
    calm: AtomicBool,
    pids: AtomicU32,
    chance: Mutex<fastrand::Rng>,
    trace: Mutex<Trace>,
    counts: Mutex<Counts>,
    breach: Mutex<Option<Breach>>,
}

/// A panic ends the run, and must not turn into a second one.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl World {
    pub fn new(seed: u64, dir: &Path, trace: Trace) -> Arc<Self> {
        let mut chance = fastrand::Rng::with_seed(seed);
        let mut pick = |rates: &[u32]| rates[chance.usize(..rates.len())];
        let weather = Weather {
            request_fails: pick(&[0, 10, 40, 120]),
            request_crashes: pick(&[0, 2, 6]),
            request_pauses: pick(&[0, 3, 10]),
            point_crashes: pick(&[0, 150, 350]),
            point_pauses: pick(&[0, 150, 350]),
        };
        let mut span = |spans: &[u32]| seconds(pick(spans).into());
        let policy = Policy {
            levels: vec![span(&[2, 8]), span(&[12, 24]), span(&[48])],
            snapshot_interval: span(&[20, 90, 3600]),
            snapshot_retention: span(&[10, 60]),
            l0_retention: span(&[6, 20]),
            l0_check_interval: seconds(2),
            delete: true,
        };
        Arc::new(Self {
            seed,
            dir: dir.to_owned(),
            weather,
            policy,
            history: Mutex::new(History::new(dir.join("image.db"))),
            breached: CancellationToken::new(),
            began: Instant::now(),
            calm: AtomicBool::new(false),
            pids: AtomicU32::new(100),
            chance: Mutex::new(chance),
            trace: Mutex::new(trace),
            counts: Mutex::default(),
            breach: Mutex::default(),
        })
    }

    /// Thresholds so low that a few commits bring every kind of checkpoint.
    pub fn settings(&self, db: &Path) -> Settings {
        Settings {
            monitor_interval: seconds(4),
            checkpoint_interval: seconds(self.pick(&[5, 60])),
            min_checkpoint_pages: self.pick(&[4, 20, 1000]),
            truncate_pages: self.pick(&[30, 1000]),
            maintenance: Some(self.policy.clone()),
            watch: false,
            place: Some("the bucket".into()),
            ..Settings::new(db.to_owned())
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn new_pid(&self) -> u32 {
        self.pids.fetch_add(1, Relaxed)
    }

    pub fn below(&self, limit: usize) -> usize {
        lock(&self.chance).usize(..limit)
    }

    pub fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(lock(&self.chance).u64(range))
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        lock(&self.chance).shuffle(items);
    }

    /// Whether a fault of this rate strikes now.
    pub fn strikes(&self, thousandths: u32) -> bool {
        !self.is_calm() && lock(&self.chance).u32(..1000) < thousandths
    }

    pub fn is_calm(&self) -> bool {
        self.calm.load(Relaxed)
    }

    pub fn calm_down(&self) {
        self.note(format_args!("the faults stop"));
        self.calm.store(true, Relaxed);
    }

    pub fn note(&self, event: fmt::Arguments<'_>) {
        let line = || format!("{:9.3} {event}", self.elapsed().as_secs_f64());
        match &mut *lock(&self.trace) {
            Trace::Off => {}
            Trace::Kept(lines) => lines.push(line()),
            Trace::Printed => println!("{}", line()),
        }
    }

    /// Notes that the run has reached something that the seeds must reach between them.
    pub fn count(&self, what: impl Into<String>) {
        *lock(&self.counts).entry(what.into()).or_default() += 1;
    }

    /// Ends the run. The first breach stands.
    pub fn fail(&self, promise: Promise, what: impl Display) {
        self.note(format_args!("BREACH of {promise}: {what}"));
        lock(&self.breach).get_or_insert(Breach(promise, what.to_string()));
        self.breached.cancel();
    }

    pub fn require<T>(&self, checked: Result<T, Breach>) -> Option<T> {
        checked.map_err(|Breach(promise, what)| self.fail(promise, what)).ok()
    }

    /// No fault of the simulation calls for a person, so every error must say "try again".
    pub fn excuse(&self, who: impl Display, error: &Error) {
        self.note(format_args!("{who} fails: {:?} {:?}", error.kind, error.code));
        match error.kind {
            Kind::Unavailable => {}
            Kind::Refused => self.fail(Promise::OneHistory, format!("{who} is refused: {error}")),
            _ => self.fail(Promise::Progress, format!("{who} fails for good: {error}")),
        }
    }

    pub fn finish(&self) -> (Option<Breach>, Counts, Trace) {
        let trace = std::mem::replace(&mut *lock(&self.trace), Trace::Off);
        (lock(&self.breach).take(), std::mem::take(&mut *lock(&self.counts)), trace)
    }
}

/// The true time, which the bucket keeps.
impl Clock for World {
    fn now(&self) -> Timestamp {
        DAWN + self.elapsed()
    }

    fn uptime(&self) -> Duration {
        self.elapsed()
    }

    fn random(&self) -> u128 {
        lock(&self.chance).u128(..)
    }
}
