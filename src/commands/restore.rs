//! `restore`.

use std::fs::{self, File};
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::clock::{Clock, SystemClock, blocking};
use base::paths::companion;
use base::sys::signal::Signals;
use base::{Code, Error, Result, Txid};
use daemon::config::{Database, Replication, is_url, parse_duration};
use daemon::newest::{Choice, Stragglers, with_newest};
use datastore::history::{PointId, cut_to_point};
use engine::follow::{follow, position_file};
use engine::restore::{self, Integrity, Request, Target};
use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use replica::Replica;
use replica::timeline::{Found, Moment, Timeline, Wanted};
use serde_json::json;
use store::Location;

use super::restore_all::{self, Reporting};
use super::restore_plan;
use crate::cli::{ConfigArgs, Source, Sources, explain_empty, missing_argument, note_empty};
use crate::logging;
use crate::output;
use crate::progress::Progress;
use crate::{datastore_history, timeline};

/// Restore a database from its replica
///
/// The database is built in a temporary file and verified before it takes the output's place, so a
/// restore that fails changes nothing. If a file is damaged or disappears, other files are used
/// where the replica has them.
///
/// Of a database's several replicas, the one with the newest state is used, unless -replica names one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar restore /path/to/db
  swamp-sidecar restore -o app.db s3://bucket/app
  swamp-sidecar restore -all -config /etc/litestream.yml
  swamp-sidecar restore -timestamp 2026-01-31T14:05:00Z -o before.db /path/to/db
  swamp-sidecar restore -at '10 minutes ago' -o before.db s3://bucket/app
  swamp-sidecar restore -o - s3://bucket/app | gzip > app.db.gz
  swamp-sidecar restore -f -o read-replica.db s3://bucket/app")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,

    /// Restore every database of the config that is missing, those of a `dir` too
    #[arg(long)]
    all: bool,

    /// With -all: also those that were deleted from a `dir` on purpose
    #[arg(long, requires = "all")]
    include_deleted: bool,

    /// Where the database goes; - is standard output [default: its path in the config]
    #[arg(short = 'o', value_name = "PATH")]
    output: Option<PathBuf>,

    /// Restore from this one of the database's replicas [default: the one with the newest state]
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,

    /// Restore exactly this TXID, given as 16 hex digits [default: the latest]
    #[arg(long, value_name = "HEX", value_parser = txid)]
    txid: Option<Target>,

    /// Restore the last state captured before this time, and say which that is
    #[arg(long, value_name = "RFC3339")]
    timestamp: Option<String>,

    /// Restore a point of a replica or a datastore: an id from `history`, a tag, a time, or a
    /// phrase such as "10 minutes ago"
    #[arg(long, value_name = "POINT")]
    at: Option<Wanted>,

    /// Do nothing, successfully, if the output exists and is not empty
    #[arg(long)]
    if_db_not_exists: bool,

    /// Do nothing, successfully, if the replica has no files at all
    #[arg(long)]
    if_replica_exists: bool,

    /// Replace the output. Unless it is provably a state of the replica, it is first saved as
    /// OUTPUT.kept-TIME. An older copy of the same database fetches only what it lacks
    #[arg(long)]
    force: bool,

    /// SQLite's check of the result, before it is put in place: none, quick or full
    #[arg(long, value_name = "MODE", default_value = "none")]
    integrity_check: String,

    /// Print the files of a full restore, and write nothing
    #[arg(long)]
    dry_run: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Keep the output up to date for readers, until SIGINT or SIGTERM
    #[arg(short = 'f')]
    follow: bool,

    /// How often -f looks for changes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    follow_interval: Duration,

    /// The most reads under way at once [default: 64 from a bucket, 8 from a folder]
    #[arg(long, value_name = "N")]
    parallelism: Option<usize>,

    /// A database in the config, or a replica
    #[arg(value_name = "DB_PATH|REPLICA_URL")]
    source: Option<PathBuf>,
}

/// As in Litestream, TXID zero means the latest.
fn txid(text: &str) -> Result<Target> {
    if text == "0000000000000000" {
        Ok(Target::Latest)
    } else {
        text.parse::<Txid>().map(Target::Txid).map_err(|error| {
            Error::usage(format!("{error}: it needs 16 hex digits, as `ltx` prints them"))
        })
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    if args.json || args.all || args.is_piped() {
        logging::to_stderr();
    }
    if args.all {
        return args.restore_all().await;
    }
    let force = if args.force { " -force" } else { "" };
    let source = args.source.as_deref().ok_or_else(|| {
        let example = match &args.config.config {
            Some(config) => format!("restore{force} -all -config {}", config.display()),
            None => format!("restore{force} -o /path/to/db s3://bucket/prefix"),
        };
        missing_argument("database path or replica URL required", &example)
    })?;
    let (target, _) = (args.target()?, args.integrity()?);
    if let Some(url) = source.to_str().filter(|text| is_url(text) && args.output.is_none()) {
        args.config.refuse_with_url()?;
        let example = format!("restore{force} -o /path/to/db {url}");
        return Err(missing_argument("-o is required when restoring from a replica URL", &example));
    }
    // A TXID, a point and a follower's position each belong to one replica.
    let wants_newest =
        args.replica.is_none() && target == Target::Latest && args.at.is_none() && !args.follow;
    match args.config.resolve(source)? {
        Sources::Database(database) if wants_newest && database.replicas.len() > 1 => {
            from_newest(&args, source, &database).await
        }
        sources => from_one(&args, source, sources.one(args.replica.as_deref())?, Vec::new()).await,
    }
}

async fn from_newest(args: &Args, source: &Path, database: &Database) -> Result<ExitCode> {
    let output = args.output.as_ref().unwrap_or(&database.settings.db);
    if args.is_needless(output)? {
        return Ok(ExitCode::SUCCESS);
    }
    if !args.dry_run && !args.is_piped() {
        args.check_output(output)?;
    }
    let attempt =
        |it: Replication, _, choice: Choice| from_one(args, source, it.into(), choice.passed_over);
    match with_newest(database, &Stragglers::default(), Replication::replica, attempt).await {
        Err(error) if args.if_replica_exists && error.has_code(Code::ReplicaEmpty) => {
            tracing::info!("no matching backups found");
            for replica in &database.replicas {
                note_empty(&replica.location).await;
            }
            Ok(ExitCode::SUCCESS)
        }
        outcome => outcome,
    }
}

async fn from_one(
    args: &Args,
    source: &Path,
    from: Source,
    passed_over: Vec<String>,
) -> Result<ExitCode> {
    let (mut target, integrity) = (args.target()?, args.integrity()?);
    let Source { mut replica, location, database } = from;
    let (name, settings) = database.map_or((None, None), |it| (it.name, Some(it.settings)));
    let output = args.output.as_ref().or(settings.as_ref().map(|settings| &settings.db));
    let output = output.expect("a URL needs -o");

    if args.is_needless(output)? {
        return Ok(ExitCode::SUCCESS);
    }
    let time = match (target, &args.at) {
        (Target::Time(time), _) => Some(time),
        (_, Some(Wanted::Before(moment))) => Some(moment.at(Timestamp::now())),
        _ => None,
    };
    let wanted = args.at.clone().or(time.map(|time| Wanted::Before(Moment::At(time))));
    let (mut is_earlier, mut head) = (false, None);
    if let Some(wanted) = wanted {
        match find_point(args, &wanted, time, &location, &replica).await {
            Err(error) if args.if_replica_exists && error.has_code(Code::ReplicaEmpty) => {
                tracing::info!("no matching backups found");
                return Ok(ExitCode::SUCCESS);
            }
            found => {
                if let Some((Found { point, state }, is_latest)) = found? {
                    (is_earlier, head) = (!is_latest, PointId::parse(&point.id));
                    (target, replica) = (state.target(), state.replica);
                }
            }
        }
    }
    let advice = "check the URL; `read` fetches what `write` has stored, and `restore -all` the databases of a `dir`";
    if args.dry_run {
        match replica::point::plan(&replica, target).await {
            Err(error) if error.has_code(Code::ReplicaEmpty) => {
                return Err(explain_empty(error, &location, advice).await);
            }
            files => restore_plan::print(args.json, source, output, &replica, &files?)?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    // For standard output, the database is built beside a name that is never created.
    let unused = std::env::temp_dir().join(SystemClock.uuid());
    let output = if args.is_piped() { &unused } else { output };
    args.check_output(output)?;

    let progress = Progress::new("Restoring");
    let mut request = Request {
        target,
        is_earlier,
        remember: args.follow,
        parallelism: args.parallelism.filter(|&reads| reads > 0),
        progress: Some(Arc::new(move |done, total| progress.bytes(done, total))),
        ..Request::new(output)
    };
    // The config's own database will be replicated next, and its state folder saves an upload.
    if let Some(settings) = &settings
        && std::path::absolute(output)? == settings.db
    {
        (request.state_dir, request.remember) = (settings.state_dir.clone(), true);
    }

    match args
        .restore(&replica, request, integrity, head, Choice { replica: name, passed_over })
        .await
    {
        Err(error) if args.if_replica_exists && error.has_code(Code::ReplicaEmpty) => {
            tracing::info!("no matching backups found");
            note_empty(&location).await;
        }
        Err(error) if args.if_db_not_exists && error.has_code(Code::OutputExists) => {
            tracing::info!("database already exists, skipping");
        }
        Err(error) if error.has_code(Code::ReplicaEmpty) => {
            return Err(explain_empty(error, &location, advice).await);
        }
        outcome => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The point, and whether it is the latest. `None` for `-timestamp` on a plain replica, whose files
/// the restore searches by itself.
async fn find_point(
    args: &Args,
    wanted: &Wanted,
    time: Option<Timestamp>,
    location: &Location,
    replica: &Replica,
) -> Result<Option<(Found, bool)>> {
    let history: Box<dyn Timeline> = match datastore_history::open(location, time).await? {
        Some(history) => Box::new(history),
        None if args.at.is_none() => return Ok(None),
        None => Box::new(timeline::open_plain(location, replica).await?),
    };
    let found = timeline::find(&*history, wanted).await?;
    let is_latest = history.latest().await.is_ok_and(|latest| latest.is_same(&found.point));
    if !matches!(wanted, Wanted::Before(_)) {
        output::note(format!("The point is {}", found.point));
    }
    Ok(Some((found, is_latest)))
}

/// Also takes the last hours of the year 9999, which a [`Timestamp`] cannot hold.
fn timestamp(text: &str) -> Result<Timestamp> {
    let is_far_off = |it: Pieces| it.date().year() == 9999 && it.offset().is_some();
    text.parse()
        .ok()
        .or_else(|| Pieces::parse(text).is_ok_and(is_far_off).then_some(Timestamp::MAX))
        .ok_or_else(|| {
            Error::usage(
                "invalid -timestamp, must specify in ISO 8601 format (e.g. 2000-01-01T00:00:00Z)",
            )
        })
}

fn send_to_stdout(mut file: File) -> Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(()),
            length => output::bytes(&buffer[..length])?,
        }
    }
}

impl Args {
    async fn restore_all(self) -> Result<ExitCode> {
        let conflicts = [
            (self.source.is_some(), "a database or a replica URL"),
            (self.output.is_some(), "-o"),
            (self.follow, "-f"),
            (self.txid.is_some(), "-txid"),
            (self.timestamp.is_some(), "-timestamp"),
            (self.at.is_some(), "-at"),
        ];
        if let Some((_, other)) = conflicts.into_iter().find(|conflict| conflict.0) {
            return Err(Error::usage(format!("cannot use -all with {other}")).with_hint(
                "-all restores the latest state of each database of -config to its own path",
            ));
        }
        let options = daemon::recovery::Options {
            force: self.force && !self.if_db_not_exists,
            include_deleted: self.include_deleted,
            integrity: self.integrity()?,
            dry_run: self.dry_run,
            requests: self.parallelism.filter(|&reads| reads > 0),
            replica: self.replica.clone(),
            ..Default::default()
        };
        let how = Reporting { json: self.json, if_replica_exists: self.if_replica_exists };
        restore_all::run(self.config.load()?, options, how).await
    }

    fn is_piped(&self) -> bool {
        self.output.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }

    fn is_needless(&self, output: &Path) -> Result<bool> {
        let is_needless = self.if_db_not_exists && !self.is_piped() && !restore::is_absent(output)?;
        if is_needless {
            tracing::info!("database already exists, skipping");
        }
        Ok(is_needless)
    }

    fn target(&self) -> Result<Target> {
        let txid = self.txid.filter(|&target| target != Target::Latest);
        let time = self.timestamp.as_deref().map(timestamp).transpose()?;
        let is_piped = self.is_piped() && !self.dry_run;
        let conflicts = [
            (self.follow && self.dry_run, "cannot use -dry-run with -f"),
            (self.follow && txid.is_some(), "cannot use follow mode with -txid"),
            (self.follow && time.is_some(), "cannot use follow mode with -timestamp"),
            (self.follow && self.at.is_some(), "cannot use follow mode with -at"),
            (
                self.at.is_some() && (txid.is_some() || time.is_some()),
                "cannot use -at with -txid or -timestamp",
            ),
            (txid.is_some() && time.is_some(), "cannot specify index & timestamp to restore"),
            (is_piped && self.follow, "cannot use follow mode with -o -"),
            (is_piped && self.json, "cannot use -json with -o -"),
            (
                is_piped && std::io::stdout().is_terminal(),
                "cannot use -o - on a terminal; redirect it",
            ),
        ];
        match conflicts.into_iter().find(|conflict| conflict.0) {
            Some((_, message)) => Err(Error::usage(message)),
            None => Ok(txid.or(time.map(Target::Time)).unwrap_or_default()),
        }
    }

    fn integrity(&self) -> Result<Option<Integrity>> {
        match self.integrity_check.as_str() {
            "none" => Ok(None),
            "quick" => Ok(Some(Integrity::Quick)),
            "full" => Ok(Some(Integrity::Full)),
            other => Err(Error::usage(format!("invalid -integrity-check value: {other}"))),
        }
    }

    fn check_output(&self, output: &Path) -> Result<()> {
        let Ok(found) = fs::metadata(output) else { return Ok(()) };
        let path = output.display();
        let beside = ["-wal", "-shm", "-journal"].map(|suffix| companion(output, suffix));
        let refusal = if found.is_dir() {
            return Err(Error::refused(format!(
                "cannot restore, output path is a directory: {path}"
            )));
        } else if self.force || (self.follow && position_file(output).exists()) {
            return Ok(());
        } else if found.len() > 0 && self.follow {
            format!(
                "cannot resume follow mode: database exists but no -txid file found; \
                 delete the database to re-restore: {path}"
            )
        } else if found.len() > 0 {
            format!(
                "cannot restore, output path already exists and is not empty: {path}. \
                 Use -force to overwrite"
            )
        } else if let Some(other) = beside.iter().find(|it| it.exists() && !self.if_db_not_exists) {
            format!(
                "cannot restore, SQLite sidecar path already exists: {}. Use -force to overwrite",
                other.display()
            )
        } else {
            return Ok(());
        };
        Err(Error::of(Code::OutputExists, refusal))
    }

    async fn restore(
        &self,
        replica: &Replica,
        request: Request,
        integrity: Option<Integrity>,
        head: Option<PointId>,
        choice: Choice,
    ) -> Result<()> {
        let (clock, started) = (SystemClock::shared(), Instant::now());
        let mut signals = Signals::listen()?;
        if self.follow {
            let interval = Some(self.follow_interval).filter(|interval| !interval.is_zero());
            let interval = interval.unwrap_or(Duration::from_secs(1));
            let stop = async {
                signals.next().await;
            };
            return follow(replica, request, interval, integrity, self.force, &clock, stop).await;
        }
        let (output, target) = (request.db.clone(), request.target);
        let backend = replica.store.backend().name();
        let prepare = async {
            let mut prepared = restore::prepare(replica, request, &clock).await?;
            if let Some(depth) = integrity
                && prepared.check_integrity(depth).await?
            {
                tracing::info!(replica = backend, "post-restore integrity check passed");
            }
            if let Some(head) = head {
                cut_to_point(&mut prepared, commit_log::contents_of, head, clock.now()).await?;
            }
            Result::<_>::Ok(prepared)
        };
        let prepared = tokio::select! {
            biased;
            prepared = prepare => prepared?,
            _ = signals.next() => return Err(Error::failed("interrupted")),
        };
        let reached = if self.is_piped() {
            let (reached, file) = (prepared.reached(), prepared.into_file().await?);
            signals.unless_interrupted(blocking(move || send_to_stdout(file))).await?;
            reached
        } else {
            let replaces = self.force && !self.if_db_not_exists;
            let install = async {
                if replaces { prepared.overwrite().await } else { prepared.create().await }
            };
            // An error must mean that nothing has changed, so it takes a second signal to stop this.
            signals.unless_repeated(install).await?
        };

        if let Some(kept) = &reached.kept {
            output::note(format!(
                "The old database may hold commits that the replica lacks. It is kept as {}",
                base::printable(&kept.to_string_lossy())
            ));
        }
        if let Target::Time(_) = target {
            output::note(format!("Restored TXID {}, captured at {}", reached.txid, reached.time));
        }
        if self.json {
            let mut result = json!({
                "db_path": output.to_string_lossy(),
                "replica": backend,
                "txid": reached.txid.to_string(),
                "duration_ms": started.elapsed().as_millis() as u64,
                "integrity_check": self.integrity_check,
            });
            if let Some(name) = choice.replica {
                result["replica_name"] = name.into();
                result["passed_over"] = choice.passed_over.into();
            }
            if let Some(kept) = &reached.kept {
                result["kept_path"] = kept.to_string_lossy().into();
            }
            output::json(&result)?;
        }
        Ok(())
    }
}
