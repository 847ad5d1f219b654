//! `verify`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use base::clock::SystemClock;
use base::sys::signal::Signals;
use base::{Code, Error, Kind, Result, printable};
use commit_log::{Chunks, needed_chunks};
use daemon::config::{Database, Replication, parse_duration};
use datastore::Datastore;
use datastore::StateCache;
use datastore::copy::LocalCopy;
use datastore::decide::freshness;
use engine::restore::Target;
use engine::verify::{Check, Inspect, Report, Verdict};
use jiff::{SignedDuration, Timestamp};
use replica::Replica;
use serde_json::json;
use store::{Location, RetryPolicy, SharedStore};

use crate::checkout::{DB_VAR, REPLICA_VAR};
use crate::cli::{ConfigArgs, Source, explain_empty};
use crate::output;
use crate::progress::Progress;

/// Prove that a replica restores to the right bytes
///
/// Restores to a temporary file, and checks the checksum of every file, the digest of the whole
/// database, SQLite's integrity and, where the database is at hand, that the replica equals it. The
/// database may be written meanwhile. Nothing is written to the replica.
///
/// With no arguments, it verifies every replica of every database in the config.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar verify s3://bucket/app
  swamp-sidecar verify --quick --max-age 1h s3://bucket/app
  swamp-sidecar verify -config litestream.yml /path/to/db
  swamp-sidecar verify --db commits.db --replica s3://bucket/datastore")]
pub struct Args {
    #[command(flatten)]
    pub config: ConfigArgs,

    /// The database to compare with a REPLICA_URL, or a checkout's copy of a datastore
    #[arg(long, value_name = "PATH")]
    db: Option<PathBuf>,

    /// A datastore, whose published head is verified; with -config or DB_PATH, the name of one replica
    #[arg(long, value_name = "URL|NAME")]
    replica: Option<String>,

    /// Read only the files that a restore needs, and only list the chunks of a commit log
    #[arg(long)]
    quick: bool,

    /// How long replication may take to bring the replica level with the database
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    wait: Duration,

    /// Fail if the replica's newest commit is older than this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_age: Option<Duration>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// For a process in which something other than SQLite may be writing the database.
    #[arg(skip)]
    pub leaves_database_alone: bool,

    /// A database in the config, or a replica
    #[arg(value_name = "DB_PATH|REPLICA_URL")]
    source: Option<PathBuf>,
}

/// One replica to verify.
struct Subject {
    name: String,
    /// If the database has several.
    replica_name: Option<String>,
    replica: Replica,
    /// `None` for a lineage of a datastore.
    location: Option<Location>,
    target: Target,
    live: Option<PathBuf>,
    /// Why the replica is not compared with a database, where the user might expect that.
    uncompared: Option<&'static str>,
    /// The datastore, if the database is a commit log whose chunks are there.
    chunks: Option<SharedStore>,
}

impl Subject {
    fn new(name: String, replica: Replica, location: Option<Location>) -> Self {
        let target = Target::Latest;
        Self {
            name,
            replica_name: None,
            replica,
            location,
            target,
            live: None,
            uncompared: None,
            chunks: None,
        }
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)?;
        self.replica_name.iter().try_for_each(|name| write!(f, ", replica {name}"))
    }
}

impl From<Replication> for Subject {
    fn from(database: Replication) -> Self {
        let (replica, db) = (database.replica(), database.settings.db);
        let name = db.display().to_string();
        let live = Some(db).filter(|db| db.metadata().is_ok_and(|file| file.len() > 0));
        let uncompared = live.is_none().then_some("the database does not exist");
        Self {
            live,
            uncompared,
            replica_name: database.name,
            ..Self::new(name, replica, Some(database.location))
        }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        biased;
        outcome = args.verify_all() => outcome.map(|()| ExitCode::SUCCESS),
        _ = signals.next() => Err(Error::failed("interrupted")),
    }
}

impl Args {
    async fn verify_all(&self) -> Result<()> {
        let subjects = self.subjects().await?;
        let (mut items, mut failures) = (Vec::new(), Vec::new());
        for subject in &subjects {
            let needed = Arc::new(OnceLock::new());
            let found = needed.clone();
            let inspect: Inspect = Arc::new(move |db| drop(found.set(needed_chunks(db))));
            let inspect = subject.chunks.is_some().then_some(inspect);
            let (mut verdict, report, mut failure) =
                explain(self.verify(subject, inspect).await, self.max_age);
            let mut chunks = None;
            if let (Some(store), Some(_), Some(needed)) = (&subject.chunks, report, needed.get()) {
                let line = Progress::new("Verifying chunks");
                let progress = Arc::new(move |done, total| line.bytes(done, total));
                let all = Chunks { store: store.clone(), progress };
                match async { all.verify(&needed.clone()?, !self.quick).await }.await {
                    Ok(count) => chunks = Some(count),
                    Err(error) if error.kind == Kind::Damaged => {
                        (verdict, failure) = ("broken", Some(error))
                    }
                    Err(error) => (verdict, failure) = ("not checked", Some(error)),
                }
            }
            if self.json {
                items.push(item(subject, verdict, report, chunks, failure.as_ref()));
            } else {
                let mut details =
                    report.map(|report| describe(&report, subject)).unwrap_or_default();
                if let Some(count) = chunks.filter(|&count| count > 0) {
                    let how = if self.quick { "of the right size" } else { "right" };
                    details += &format!("\n  chunks:     {count} {how}");
                }
                output::line(format!("{}: {verdict}{details}", printable(&subject.to_string())))?;
            }
            failures.extend(failure.map(|error| error.during(subject)));
        }
        if self.json {
            output::json(&items)?;
        }
        output::last_of(failures)
    }

    async fn verify(&self, subject: &Subject, inspect: Option<Inspect>) -> Verdict {
        // The database's own disk is the likeliest to have room for another copy of it.
        let beside = subject.live.as_ref().and_then(|db| std::path::absolute(db).ok());
        let scratch_dir = beside.and_then(|db| Some(db.parent()?.to_owned()));
        let progress = Progress::new("Verifying");
        let check = Check {
            target: subject.target,
            every_file: !self.quick,
            live: subject.live.clone().filter(|_| !self.leaves_database_alone),
            wait: self.wait,
            progress: Some(Arc::new(move |done, total| progress.bytes(done, total))),
            inspect,
            ..Check::new(scratch_dir.unwrap_or_else(std::env::temp_dir))
        };
        match engine::verify::verify(&subject.replica, check, &SystemClock::shared()).await {
            Verdict::Unchecked(error)
                if subject.target != Target::Latest
                    && (error.has_code(Code::ReplicaLacksRestorePoint)
                        || error.has_code(Code::ReplicaEmpty)) =>
            {
                Verdict::Broken(error.during("the published head does not restore"))
            }
            Verdict::Unchecked(error) if error.has_code(Code::ReplicaEmpty) => {
                let advice =
                    "check the URL; what `write` has stored is verified with --replica URL";
                Verdict::Unchecked(match &subject.location {
                    Some(location) => explain_empty(error, location, advice).await,
                    None => error,
                })
            }
            verdict => verdict,
        }
    }

    async fn subjects(&self) -> Result<Vec<Subject>> {
        if let Some(source) = &self.source {
            let subject = |Source { replica, location, database }| match (database, self.db.clone())
            {
                (Some(_), Some(_)) => Err(Error::usage("--db needs a replica URL")),
                (Some(database), None) => Ok(database.into()),
                (None, live) => {
                    Ok(Subject { live, ..Subject::new(location.url(), replica, Some(location)) })
                }
            };
            let sources = self.config.resolve(source)?.each(self.replica.as_deref())?;
            return sources.into_iter().map(subject).collect();
        }
        let inherited = |name| {
            std::env::var_os(name).filter(|value| !value.is_empty() && self.config.config.is_none())
        };
        let url = inherited(REPLICA_VAR).map(|url| url.to_string_lossy().into_owned());
        if let Some(url) = self.replica.clone().or(url).filter(|_| self.config.config.is_none()) {
            let db = self.db.clone().or(inherited(DB_VAR).map(PathBuf::from));
            return Ok(vec![published_head(&url, db).await?]);
        }
        if self.db.is_some() || !self.config.is_present() {
            return Err(Error::usage("nothing to verify")
                .with_hint("give a replica URL, -config FILE, or --db PATH --replica URL"));
        }
        let databases = self.config.load()?.databases();
        if databases.is_empty() {
            return Err(Error::usage("nothing to verify: the config has no databases"));
        }
        let Some(name) = self.replica.as_deref() else {
            return Ok(databases
                .iter()
                .flat_map(Database::replications)
                .map(Subject::from)
                .collect());
        };
        let named: Vec<_> =
            databases.iter().filter_map(|it| it.replication(Some(name)).ok()).collect();
        if named.is_empty() {
            databases[0].replication(Some(&base::redact(name)))?;
        }
        Ok(named.into_iter().map(Subject::from).collect())
    }
}

async fn published_head(url: &str, db: Option<PathBuf>) -> Result<Subject> {
    let location = Location::parse(url)?;
    let datastore = Datastore::open(&location, SystemClock::shared())?;
    datastore.open_for_restore();
    let mut cache = StateCache::default();
    cache.list_replica_unless_held(None);
    let view = match datastore::state::read(&datastore, &mut cache).await {
        Err(error) if error.has_code(Code::NotADatastore) && is_plain_replica(&location).await => {
            return Err(error.with_hint(
                "it is a replica of `replicate` or Litestream: use `verify URL`, without --replica",
            ));
        }
        view => view?,
    };
    let head = view.current().ok_or_else(|| {
        Error::of(Code::ReplicaEmpty, format!("nothing has been published in {}", datastore.root()))
    })?;
    let datastore = datastore.with_listing(cache.take_listing(&view));
    let replica = datastore.replica(head.fence);
    let mut target = Target::Txid(head.txid);
    // A commit log is cut back to the head's mark, so any later state serves as well.
    if head.mark != Default::default() {
        let catalog = datastore.replica(head.fence).list().await?;
        if catalog.newest() > Some(head.txid) && catalog.plan(head.txid).is_err() {
            target = Target::Latest;
        }
    }
    let copy = db.map(|db| LocalCopy::locate(&db)).transpose()?;
    let behind =
        copy.as_ref().is_some_and(|copy| freshness(&view, &copy.state(), true).needs_restore());
    let name = format!("lineage {} of {}", head.fence, datastore.root());
    Ok(Subject {
        target,
        live: copy.filter(|_| !behind).map(|copy| copy.db().into()),
        uncompared: behind.then_some("the copy is not current"),
        chunks: (head.mark.cursor > 0).then(|| datastore.store().clone()),
        ..Subject::new(name, replica, None)
    })
}

async fn is_plain_replica(location: &Location) -> bool {
    let replica = Replica::new(location.open(RetryPolicy::Brief), "");
    replica.list_with_generations().await.is_ok_and(|it| !(it.0.is_empty() && it.1.is_empty()))
}

/// The verdict in a word, what was found right, and what was not.
fn explain(
    verdict: Verdict,
    max_age: Option<Duration>,
) -> (&'static str, Option<Report>, Option<Error>) {
    let found = |error: Error, code| Some(Error { kind: Kind::Damaged, ..error }.with_code(code));
    if let Verdict::Sound(report) | Verdict::Flawed(report, _) = verdict
        && let Some(error) = max_age.and_then(|limit| too_old(report.time, limit))
    {
        return ("stale", Some(report), Some(error));
    }
    match verdict {
        Verdict::Sound(report) => ("ok", Some(report), None),
        Verdict::Flawed(report, error) => {
            let hint = "the newest state restores; older restore points may not";
            ("flawed", Some(report), found(error.with_hint(hint), Code::ReplicaHasDamagedFiles))
        }
        Verdict::Broken(error) => ("broken", None, found(error, Code::ReplicaBroken)),
        Verdict::Differs(error) => {
            let hint = "if replication is running and has caught up, it lost a commit: \
                        restart it to have every page compared";
            ("differs", None, found(error.with_hint(hint), Code::ReplicaDiffers))
        }
        Verdict::Unchecked(error) => {
            let code = error.code.unwrap_or(Code::ReplicaUnchecked);
            ("not checked", None, Some(error.with_code(code)))
        }
    }
}

fn too_old(time: Timestamp, limit: Duration) -> Option<Error> {
    let age = Timestamp::now().duration_since(time);
    (age.is_positive() && age.unsigned_abs() > limit).then(|| {
        let age = SignedDuration::from_secs(age.as_secs());
        let message =
            format!("the newest commit is from {time:.0}, {age:#} ago, which is beyond --max-age");
        Error::of(Code::ReplicaStale, message).with_hint(
            "check that the sidecar is running, and that the application has committed since",
        )
    })
}

fn describe(report: &Report, subject: &Subject) -> String {
    let Report { time, database_bytes, files, digest_checked, integrity_checked, compared, .. } =
        report;
    let state = report.place.map_or(format!("TXID {}", report.txid), |place| place.to_string());
    let digest = if *digest_checked { "matches" } else { "none in the replica" };
    let integrity = if *integrity_checked {
        "ok"
    } else {
        "no damage found, but what depends on the application's code could not be checked"
    };
    let mut text = format!(
        "\n  restored:   {state} of {time}, {database_bytes} bytes\
         \n  checksums:  {files} right\
         \n  digest:     {digest}\
         \n  integrity:  {integrity}"
    );
    if *compared {
        text.push_str("\n  database:   equal");
    } else if let Some(why) = subject.uncompared {
        text.push_str(&format!("\n  database:   not compared: {why}"));
    }
    text
}

fn item(
    subject: &Subject,
    verdict: &str,
    report: Option<Report>,
    chunks: Option<usize>,
    error: Option<&Error>,
) -> serde_json::Value {
    let mut item = json!({
        "name": subject.name,
        "verdict": verdict,
        "restored": report.map(|report| json!({
            "txid": report.place.is_none().then(|| report.txid.to_string()),
            "time": report.time,
            "bytes": report.database_bytes,
            "files": report.files,
            "digestChecked": report.digest_checked,
            "integrityChecked": report.integrity_checked,
            "compared": report.compared,
            "chunks": chunks,
        })),
        "error": error.map(|error| json!({ "code": error.code, "message": error.message })),
    });
    if let Some(place) = report.and_then(|report| report.place) {
        item["restored"]["point"] = place.to_string().into();
    }
    subject.replica_name.iter().for_each(|name| item["replica"] = json!(name));
    item
}
