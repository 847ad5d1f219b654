//! Proving that a replica restores to the right bytes.

mod compare;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::{Code, Error, Kind, Result, Txid};
use jiff::Timestamp;
use replica::generations::{Place, Plan};
use replica::point::captured;
use replica::{Level, ReadAhead, Replica, check_files};

use self::compare::{Live, live_damage};
use crate::generations::build::Builder;
use crate::generations::translation::{Detail, translate};
use crate::generations::{Pick, Source, choose};
use crate::replicator::Replicator;
use crate::restore::draft::Draft;
use crate::restore::scratch::Scratch;
use crate::restore::{Finding, Integrity, examine};
use crate::restore::{Progress, Target};
use replica::assemble::Assembler;

#[derive(Clone)]
pub struct Check {
    /// A folder with room for the database.
    pub scratch_dir: PathBuf,
    pub target: Target,
    /// Read every file, and not only those that restore the target.
    pub every_file: bool,
    /// The database that the replica should equal. It may be written meanwhile.
    pub live: Option<PathBuf>,
    /// The replicator of `live`. With it, syncs are forced, which tells a lost commit from a late one.
    pub replicator: Option<Replicator>,
    /// Without a replicator, how long a difference may take to go away.
    pub wait: Duration,
    pub progress: Option<Progress>,
    /// Reads the restored database, unless SQLite finds that damaged.
    pub inspect: Option<Inspect>,
}

pub type Inspect = Arc<dyn Fn(&rusqlite::Connection) + Send + Sync>;

impl Check {
    pub fn new(scratch_dir: impl Into<PathBuf>) -> Self {
        Self {
            scratch_dir: scratch_dir.into(),
            target: Target::Latest,
            every_file: false,
            live: None,
            replicator: None,
            wait: Duration::from_secs(5),
            progress: None,
            inspect: None,
        }
    }
}

/// What was found to be right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// The last file, if Litestream 0.3 wrote the state. The TXID then means nothing.
    pub place: Option<Place>,
    pub txid: Txid,
    /// When that state was captured.
    pub time: Timestamp,
    pub database_bytes: u64,
    /// How many had their checksums verified.
    pub files: usize,
    /// False where Litestream wrote the last file, which then has no digest.
    pub digest_checked: bool,
    /// False where part of SQLite's check needs the application's collations, functions or modules.
    pub integrity_checked: bool,
    /// Whether the replica was compared with a live database.
    pub compared: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Sound(Report),
    /// The target restores, but another file is damaged. A new snapshot would not mend it.
    Flawed(Report, Error),
    /// A file of the plan is damaged or missing, or the result is wrong. A new snapshot mends it.
    Broken(Error),
    /// The live database has changes that the replica lacks. Without its replicator, a commit that
    /// was lost cannot be told from one that is not yet uploaded.
    Differs(Error),
    /// The check could not run, or the live database is damaged. That says nothing of the replica.
    Unchecked(Error),
}

/// Restores to a temporary file, and checks file checksums, the digest, equality with the live
/// database and SQLite's integrity. It writes nothing to the replica, except through `replicator`.
pub async fn verify(replica: &Replica, check: Check, clock: &SharedClock) -> Verdict {
    // Trouble with the live database says nothing of the replica, even if that is damage.
    let live = match Live::observe(&check, clock).await {
        Ok(live) => live,
        Err(error) => return Verdict::Unchecked(error),
    };
    run(replica, &check, live, clock).await.unwrap_or_else(|error| {
        let emptied = error.has_code(Code::ReplicaEmpty) && check.replicator.is_some();
        if emptied || error.kind == Kind::Damaged {
            Verdict::Broken(error)
        } else {
            Verdict::Unchecked(error)
        }
    })
}

async fn run(
    replica: &Replica,
    check: &Check,
    live: Option<Live>,
    clock: &SharedClock,
) -> Result<Verdict> {
    // A translation never grows, so a running Litestream 0.3 is waited for between two of them.
    let mut wait = check.wait;
    loop {
        let plan = match choose(replica, check.target, Pick::default(), &check.scratch_dir).await? {
            Source::Ltx(replica) => return run_on_ltx(&replica, check, live, clock).await,
            Source::Generation(plan) => Plan { fallback: None, ..plan },
        };
        let builder = Builder { progress: check.progress.clone(), ..Builder::new(replica) };
        let translation = translate(builder, &plan, Detail::LastState, &check.scratch_dir).await?;
        let at_once = Check { wait: Duration::ZERO, progress: None, ..check.clone() };
        match run_on_ltx(&translation, &at_once, live.clone(), clock).await? {
            Verdict::Sound(report) => {
                let (place, files) = (Some(plan.end()), plan.files().count());
                return Ok(Verdict::Sound(Report {
                    place,
                    files,
                    digest_checked: false,
                    ..report
                }));
            }
            Verdict::Differs(_) if !wait.is_zero() => {
                tokio::time::sleep(std::mem::take(&mut wait)).await
            }
            verdict => return Ok(verdict),
        }
    }
}

async fn run_on_ltx(
    replica: &Replica,
    check: &Check,
    live: Option<Live>,
    clock: &SharedClock,
) -> Result<Verdict> {
    let mut assembler = Assembler::start(replica, clock, check.target).await?;
    assembler.progress = check.progress.clone();
    if check.replicator.is_some() {
        assembler.read_ahead = ReadAhead::narrow();
    }
    let dir = check.scratch_dir.clone();
    let scratch = blocking(move || Scratch::create(&dir)).await?;
    let assembly = assembler.assemble(&scratch.path("db")?, check.target, None).await?;
    if let Some((_, damage)) = assembly.avoided.first() {
        return Err(damage.clone());
    }
    let draft = Draft::new(&assembly, None)?;
    let path = draft.path.clone();
    let finding = blocking(move || examine(&path, Integrity::Full)).await?;
    // On `Broken` a sidecar uploads the live database again. If that has the same damage, this would
    // mend nothing, so the database is blamed instead.
    let shared_damage = match &finding {
        Finding::Damaged(error) => Some(live_damage(check).await.ok_or_else(|| error.clone())?),
        _ => None,
    };
    if let Some(inspect) = check.inspect.clone().filter(|_| shared_damage.is_none()) {
        let path = draft.path.clone();
        blocking(move || crate::restore::local::connect(&path).map(|db| inspect(&db))).await?;
    }

    let header = assembly.header;
    let compared = live.is_some();
    let integrity_checked = matches!(finding, Finding::Sound);
    if let Some(live) = live
        && let Some(verdict) = live.compare(replica, header, draft, check).await?
    {
        let damage = if integrity_checked { live_damage(check).await } else { None };
        return Ok(damage.map_or(verdict, Verdict::Unchecked));
    }
    if let Some(error) = shared_damage {
        return Ok(Verdict::Unchecked(error));
    }
    drop(scratch);

    let planned: BTreeSet<_> = assembly.plan.iter().map(|file| file.id).collect();
    let others = assembler.catalog.iter().filter(|file| !planned.contains(&file.id));
    let others: Vec<_> = others.filter(|_| check.every_file).copied().collect();
    let damaged = check_files(replica, &others, assembler.read_ahead).await?;
    // A snapshot has the time at which it was written, which may be long after its last commit.
    let last = assembly.plan[assembly.plan.len() - 1];
    let time = match last.id.level {
        Level::SNAPSHOT => {
            captured(replica, &assembler.catalog, &last).await.unwrap_or(header.time)
        }
        _ => header.time,
    };
    let report = Report {
        place: None,
        txid: header.max,
        time,
        database_bytes: header.commit.bytes(header.page_size),
        files: planned.len() + others.len() - damaged.len(),
        digest_checked: header.digest.is_some(),
        integrity_checked,
        compared,
    };
    Ok(match &damaged[..] {
        [] => Verdict::Sound(report),
        [(_, only)] => Verdict::Flawed(report, only.clone()),
        [(_, first), more @ ..] => {
            let message = format!("{first}; {} more files are damaged", more.len());
            Verdict::Flawed(report, Error::damaged(message))
        }
    })
}
