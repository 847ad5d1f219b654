//! The arguments and the help of the `data` commands.

use std::time::Duration;

use commit_log::{Model, PutOptions, Version};
use jiff::{Span, SpanRelativeTo};
use replica::timeline::Wanted;

use crate::checkout::{DatastoreArgs, WriterArgs};

/// Keep versioned data in swamp's commit log
///
/// A version number is never used twice: not after a delete, a gc, a compaction or a restore, and not
/// from another checkout. Each command is a whole read or write turn; inside the COMMAND of a `write`
/// it joins that turn.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  export SWAMP_SIDECAR_DB=commits.db SWAMP_SIDECAR_REPLICA=s3://acme/team
  echo hello | swamp-sidecar data put greeting
  swamp-sidecar data get greeting")]
pub struct Args {
    #[command(subcommand)]
    pub(super) action: Action,
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// Store standard input as the next version of NAME, and print its number
    ///
    /// The number is above every one that NAME has had. A missing log is created. The version
    /// takes the owner, tags and retention of the one before it.
    #[command(after_help = "Examples:
  swamp-sidecar data put report --db commits.db --replica s3://acme/team < report.json
  date | swamp-sidecar data put log --append --db commits.db --replica s3://acme/team")]
    Put {
        /// The data name
        name: String,
        /// Add to the end of the latest version, if there is one, and keep its number
        #[arg(long)]
        append: bool,
        /// The media type that a new version's metadata gives
        #[arg(long, value_name = "TYPE", default_value_t = PutOptions::default().content_type)]
        content_type: String,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        writer: WriterArgs,
    },

    /// Print the content of NAME
    #[command(after_help = "Examples:
  swamp-sidecar data get report --version 3 --db commits.db --replica s3://acme/team")]
    Get {
        /// The data name
        name: String,
        /// The version to print [default: the greatest live one]
        #[arg(long, value_name = "N")]
        version: Option<Version>,
        /// Read an earlier point of the history, and leave the copy alone
        #[arg(long, value_name = "POINT")]
        at: Option<Wanted>,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        datastore: DatastoreArgs,
    },

    /// List a model's names, their live versions and the greatest number that each has had
    #[command(after_help = "Examples:
  swamp-sidecar data list --all --db commits.db --replica s3://acme/team")]
    List {
        /// Include the names that have no version left
        #[arg(long)]
        all: bool,
        /// Read an earlier point of the history, and leave the copy alone
        #[arg(long, value_name = "POINT")]
        at: Option<Wanted>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        datastore: DatastoreArgs,
    },

    /// Delete every version of NAME, or one. Their numbers stay spent
    #[command(after_help = "Examples:
  swamp-sidecar data delete report --version 3 --db commits.db --replica s3://acme/team")]
    Delete {
        /// The data name
        name: String,
        /// The one version to delete [default: all]
        #[arg(long, value_name = "N")]
        version: Option<Version>,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        writer: WriterArgs,
    },

    /// Delete a model's old versions, even the last one of a name
    #[command(after_help = "Examples:
  swamp-sidecar data gc --older-than 30d --db commits.db --replica s3://acme/team")]
    Gc {
        /// The age, since its creation, above which a version goes: 90m, 12h, 30d, 2w
        #[arg(long, value_name = "DURATION", value_parser = parse_age)]
        older_than: Duration,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        writer: WriterArgs,
    },

    /// Fold the oldest commits of the whole log into its base tables
    ///
    /// Every live version stays, and every spent number stays spent. A log at schema 14 is refused:
    /// swamp compacts that itself.
    #[command(after_help = "Examples:
  swamp-sidecar data compact --keep 500 --db commits.db --replica s3://acme/team")]
    Compact {
        /// How many of the newest commits stay
        #[arg(long, value_name = "N", default_value_t = 2500)]
        keep: u64,
        #[command(flatten)]
        writer: WriterArgs,
    },

    /// Replay the whole log, and report reused versions, damage and what swamp refuses
    ///
    /// It also checks that every chunk is in the datastore and has the right size. The exit status is
    /// 1 if it finds anything.
    #[command(after_help = "Examples:
  swamp-sidecar data audit --db commits.db --replica s3://acme/team")]
    Audit {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        datastore: DatastoreArgs,
    },

    /// Move data out of the model types, namespaces and names that swamp refuses
    ///
    /// Version 0.1.0 stored them as typed. Every live version keeps its number and its content, and
    /// every spent number stays spent. A name that is taken in the new place gets a suffix, such as
    /// -1. Each move is printed. A name that locks its model out gets a new version with the same
    /// content, which the model owns.
    #[command(after_help = "Examples:
  swamp-sidecar data repair --db commits.db --replica s3://acme/team")]
    Repair {
        #[command(flatten)]
        writer: WriterArgs,
    },
}

#[derive(clap::Args, Default)]
pub struct Scope {
    /// The model that owns the names. ID is a UUID; TYPE is normalized as swamp does it
    #[arg(long, value_name = "TYPE/ID", default_value_t)]
    pub model: Model,

    /// swamp's namespace, if the datastore has several
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub namespace: String,
}

/// Unlike Litestream's durations, an age is often days or weeks.
fn parse_age(text: &str) -> Result<Duration, &'static str> {
    let days_are_24_hours = SpanRelativeTo::days_are_24_hours();
    let age = text.parse::<Span>().and_then(|span| span.to_duration(days_are_24_hours));
    age.and_then(Duration::try_from)
        .map_err(|_| "an age is a number and a unit, s, m, h, d or w, as in 30d or 1h30m")
}

impl Args {
    pub fn is_compaction(&self) -> bool {
        matches!(self.action, Action::Compact { .. })
    }
}
