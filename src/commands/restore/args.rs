//! The flags of `restore`, and which of them go together.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Error, Result, Txid};
use daemon::config::{is_url, parse_duration};
use daemon::recovery::Options;
use engine::generations::Pick;
use engine::restore::{Integrity, Target};
use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use replica::generations::{Name, Position};
use replica::timeline::Wanted;

use crate::cli::{ConfigArgs, is_replica_folder, missing_argument};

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
    pub config: ConfigArgs,

    /// Restore every database of the config that is missing, those of a `dir` too
    #[arg(long)]
    pub(super) all: bool,

    /// With -all: also those that were deleted from a `dir` on purpose
    #[arg(long, requires = "all")]
    pub(super) include_deleted: bool,

    /// Where the database goes; - is standard output [default: its path in the config]
    #[arg(short = 'o', value_name = "PATH")]
    pub(super) output: Option<PathBuf>,

    /// Restore from this one of the database's replicas [default: the one with the newest state]
    #[arg(long, value_name = "NAME")]
    pub(super) replica: Option<String>,

    /// Restore exactly this TXID, given as 16 hex digits [default: the latest]
    #[arg(long, value_name = "HEX", value_parser = txid)]
    pub(super) txid: Option<Target>,

    /// Restore the last state captured before this time, and say which that is
    #[arg(long, value_name = "RFC3339")]
    pub(super) timestamp: Option<String>,

    /// Restore a point of a replica or a datastore: an id from `history`, a tag, a time, or a
    /// phrase such as "10 minutes ago"
    #[arg(long, value_name = "POINT")]
    pub(super) at: Option<Wanted>,

    /// Restore this generation of Litestream 0.3 [default: the newest]
    #[arg(long, value_name = "NAME")]
    generation: Option<Name>,

    /// Stop after this WAL index of a generation
    #[arg(long, value_name = "HEX", value_parser = index)]
    index: Option<u32>,

    /// Do nothing, successfully, if the output exists and is not empty
    #[arg(long)]
    pub(super) if_db_not_exists: bool,

    /// Do nothing, successfully, if the replica has no files at all
    #[arg(long)]
    pub(super) if_replica_exists: bool,

    /// Replace the output. Unless it is provably a state of the replica, it is first saved as
    /// OUTPUT.kept-TIME. An older copy of the same database fetches only what it lacks
    #[arg(long)]
    pub(super) force: bool,

    /// SQLite's check of the result, before it is put in place: none, quick or full [default:
    /// none, except for Litestream 0.3's files]
    #[arg(long, value_name = "MODE")]
    pub(super) integrity_check: Option<String>,

    /// Print the files of a full restore, and write nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,

    /// Keep the output up to date for readers, until SIGINT or SIGTERM
    #[arg(short = 'f')]
    pub(super) follow: bool,

    /// How often -f looks for changes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration)]
    pub(super) follow_interval: Duration,

    /// The most reads under way at once [default: 64 from a bucket, 8 from a folder]
    #[arg(long, value_name = "N")]
    pub(super) parallelism: Option<usize>,

    /// A database in the config, or a replica
    #[arg(value_name = "DB_PATH|REPLICA_URL")]
    pub(super) source: Option<PathBuf>,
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

fn index(text: &str) -> Result<u32> {
    u32::from_str_radix(text.trim().trim_start_matches("0x"), 16)
        .map_err(|_| Error::usage("an index has up to 8 hex digits"))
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

impl Args {
    /// The database or the replica, once the other flags are known to fit it.
    pub(super) fn source(&self) -> Result<&Path> {
        let force = if self.force { " -force" } else { "" };
        let source = self.source.as_deref().ok_or_else(|| {
            let example = match &self.config.config {
                Some(config) => format!("restore{force} -all -config {}", config.display()),
                None => format!("restore{force} -o /path/to/db s3://bucket/prefix"),
            };
            missing_argument("database path or replica URL required", &example)
        })?;
        self.target().and(self.integrity())?;
        if let Some(url) = source
            .to_str()
            .filter(|text| (is_url(text) || is_replica_folder(source)) && self.output.is_none())
        {
            self.config.refuse_with_url()?;
            let example = format!("restore{force} -o /path/to/db {url}");
            return Err(missing_argument(
                "-o is required when restoring from a replica URL",
                &example,
            ));
        }
        Ok(source)
    }

    pub(super) fn options_of_all(&self) -> Result<Options> {
        let conflicts = [
            (self.source.is_some(), "a database or a replica URL"),
            (self.output.is_some(), "-o"),
            (self.follow, "-f"),
            (self.txid.is_some(), "-txid"),
            (self.timestamp.is_some(), "-timestamp"),
            (self.at.is_some(), "-at"),
            (self.generation.is_some(), "-generation"),
            (self.index.is_some(), "-index"),
        ];
        if let Some((_, other)) = conflicts.into_iter().find(|conflict| conflict.0) {
            return Err(Error::usage(format!("cannot use -all with {other}")).with_hint(
                "-all restores the latest state of each database of -config to its own path",
            ));
        }
        Ok(Options {
            force: self.replaces(),
            include_deleted: self.include_deleted,
            integrity: self.integrity()?,
            dry_run: self.dry_run,
            requests: self.requests(),
            replica: self.replica.clone(),
            ..Default::default()
        })
    }

    /// A TXID, a point and a follower's position each belong to one replica.
    pub(super) fn wants_newest(&self) -> Result<bool> {
        let names_none = self.replica.is_none() && self.at.is_none() && !self.follow;
        Ok(names_none && self.pick() == Pick::default() && self.target()? == Target::Latest)
    }

    pub(super) fn pick(&self) -> Pick {
        Pick { generation: self.generation, last: self.index.map(Position::end_of) }
    }

    pub(super) fn replaces(&self) -> bool {
        self.force && !self.if_db_not_exists
    }

    pub(super) fn requests(&self) -> Option<usize> {
        self.parallelism.filter(|&reads| reads > 0)
    }

    pub(super) fn is_piped(&self) -> bool {
        self.output.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }

    pub(super) fn target(&self) -> Result<Target> {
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
            (self.index.is_some() && time.is_some(), "cannot specify index & timestamp to restore"),
            (
                self.pick() != Pick::default()
                    && (txid.is_some() || self.at.is_some() || self.follow),
                "cannot use -generation or -index with -txid, -at or -f",
            ),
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

    pub(super) fn integrity(&self) -> Result<Option<Integrity>> {
        match self.integrity_check.as_deref().unwrap_or("none") {
            "none" => Ok(None),
            "quick" => Ok(Some(Integrity::Quick)),
            "full" => Ok(Some(Integrity::Full)),
            other => Err(Error::usage(format!("invalid -integrity-check value: {other}"))),
        }
    }
}
