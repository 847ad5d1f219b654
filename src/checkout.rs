//! `--db` and `--replica`, and the turns that commands take on them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::SystemClock;
use base::{Code, Commits, Error, Result, printable};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use daemon::config::parse_duration;
use datastore::changes::LocalChanges;
use datastore::contents::normalize_address;
use datastore::copy::LocalCopy;
use datastore::{Datastore, Event, Fence};
use store::Location;
use supervisor::identity::ThisMachine;
use supervisor::sidecars::Detached;
use supervisor::turn::{self, Checkout, Options, ReadTurn};

use crate::cli::key_variables;
use crate::output;
use crate::progress::Progress;

pub const DB_VAR: &str = "SWAMP_SIDECAR_DB";
pub const REPLICA_VAR: &str = "SWAMP_SIDECAR_REPLICA";
pub const FENCE_VAR: &str = "SWAMP_SIDECAR_FENCE";
/// swamp's own name for `--lease-wait`.
const LEASE_WAIT_VAR: &str = "SWAMP_LOCK_TIMEOUT_MS";
const LEASE_TTL_VAR: &str = "SWAMP_SIDECAR_LEASE_TTL_MS";

#[derive(clap::Args)]
pub struct ReplicaArg {
    /// The datastore: a folder, file:///dir, s3://bucket/prefix?endpoint=…&region=… or gs://bucket/prefix
    #[arg(long, env = REPLICA_VAR, hide_env_values = true, value_name = "URL")]
    pub replica: String,
}

impl ReplicaArg {
    pub fn location(&self) -> Result<Location> {
        Location::parse(&self.replica)
    }

    pub fn open(&self) -> Result<Datastore> {
        Datastore::open(&self.location()?, SystemClock::shared())
    }
}

#[derive(clap::Args)]
pub struct DatastoreArgs {
    /// This checkout's copy of the database
    #[arg(long, env = DB_VAR, hide_env_values = true, value_name = "PATH")]
    pub db: PathBuf,

    #[command(flatten)]
    pub replica: ReplicaArg,

    /// How long to wait for another writer [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub lease_wait: Option<Duration>,
}

impl DatastoreArgs {
    /// Sends no request and creates nothing.
    pub fn open(&self) -> Result<Opened> {
        self.open_with(None)
    }

    fn open_with(&self, snapshot_interval: Option<Duration>) -> Result<Opened> {
        let copy = LocalCopy::locate(&self.db)?;
        let location = self.replica.location()?;
        let datastore = Datastore::open(&location.clone().like(copy.db()), SystemClock::shared())?;
        // A command may change its directory before it runs one of ours.
        let replica = match location.local_path() {
            Some(_) => location.url(),
            None => self.replica.replica.clone(),
        };
        let screen = Screen::default();
        let (for_events, for_uploads) = (screen.clone(), screen.clone());
        let sidecars = Detached::new(copy.db(), location)?
            .snapshot_interval(snapshot_interval)
            .on_upload(move |done, total| for_uploads.bytes("Uploading", done, total));
        let checkout = Checkout {
            contents_of: commit_log::contents_of,
            machine: Arc::new(ThisMachine::new(copy.db())),
            sidecars: Arc::new(sidecars),
            events: Arc::new(move |event| for_events.show(event)),
            datastore,
            copy,
        };
        let defaults = Options::default();
        let lease_wait = self.lease_wait.or(milliseconds(LEASE_WAIT_VAR)?);
        let lease_ttl = milliseconds(LEASE_TTL_VAR)?.filter(|ttl| !ttl.is_zero());
        let options = Options {
            lease_wait: lease_wait.unwrap_or(defaults.lease_wait),
            lease_ttl: lease_ttl.unwrap_or(defaults.lease_ttl),
            ..defaults
        };
        Ok(Opened { checkout, options, replica, screen })
    }
}

/// The flags of every command that takes a write turn.
#[derive(clap::Args)]
pub struct WriterArgs {
    #[command(flatten)]
    pub datastore: DatastoreArgs,

    /// The address under which this writer has claimed a swamp commit log
    #[arg(long, value_name = "ADDRESS")]
    owner: Option<String>,

    /// What to do with changes that no turn asked to publish; discarding keeps a copy [default: refuse]
    #[arg(long, value_name = "ACTION", value_parser = local_changes_parser())]
    local_changes: Option<LocalChanges>,

    /// Start an empty datastore from this copy, although the copy belonged to another
    #[arg(long)]
    new_datastore: bool,

    /// How often a long turn publishes what is committed so far; 0s publishes only on request and at the end [default: 5s]
    #[arg(long, env = "SWAMP_SIDECAR_PUBLISH_INTERVAL", hide_env_values = true, value_name = "DURATION", value_parser = parse_duration)]
    publish_interval: Option<Duration>,

    /// How often the sidecar uploads a snapshot, in whole minutes from 5m to 24h [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_snapshot_interval)]
    snapshot_interval: Option<Duration>,
}

impl WriterArgs {
    /// Sends no request and creates nothing.
    pub fn open(&self) -> Result<Opened> {
        let mut opened = self.datastore.open_with(self.snapshot_interval)?;
        let options = &mut opened.options;
        let owner = self.owner.as_deref().map(normalize_address).transpose();
        options.owner = owner.map_err(|error| error.during("--owner"))?;
        (options.local_changes, options.new_datastore) = (self.local_changes, self.new_datastore);
        options.publish_interval = self.publish_interval.unwrap_or(options.publish_interval);
        Ok(opened)
    }
}

fn local_changes_parser() -> impl TypedValueParser<Value = LocalChanges> {
    PossibleValuesParser::new(["publish", "discard"])
        .map(|word| if word == "publish" { LocalChanges::Publish } else { LocalChanges::Discard })
}

/// swamp's limits for `snapshotInterval`.
fn parse_snapshot_interval(text: &str) -> Result<Duration> {
    let interval = parse_duration(text)?;
    let minutes = interval.as_secs() / 60;
    let is_valid = (5..=24 * 60).contains(&minutes) && Duration::from_mins(minutes) == interval;
    is_valid
        .then_some(interval)
        .ok_or_else(|| Error::usage("it must be whole minutes, from 5m to 24h"))
}

fn milliseconds(variable: &str) -> Result<Option<Duration>> {
    let text = std::env::var(variable).ok().filter(|text| !text.is_empty());
    let parse = |text: String| {
        let number = text.trim().parse::<u32>().map_err(|_| {
            Error::usage(format!("{variable} is {text:?}, which is no number of milliseconds"))
        })?;
        Ok(Duration::from_millis(number.into()))
    };
    text.map(parse).transpose()
}

/// A checkout whose turns report to the terminal.
pub struct Opened {
    pub checkout: Checkout,
    pub options: Options,
    replica: String,
    screen: Screen,
}

impl Opened {
    /// The fence of the `write` that this process runs inside, if that is on this very copy.
    pub fn enclosing_turn(&self) -> Result<Option<Fence>> {
        let fence = std::env::var(FENCE_VAR).ok().and_then(|text| text.parse().ok());
        let Some(fence) = fence else { return Ok(None) };
        let is_inside = self.checkout.is_inside_turn(fence);
        Ok(is_inside.map_err(|error| error.with_commits(Commits::NothingWritten))?.then_some(fence))
    }

    /// Fails unless the enclosing turn has yet to confirm, and so will cover what we have committed.
    pub fn check_still_inside(&self, fence: Fence) -> Result<()> {
        let ended =
            || format!("the `write` at fence {fence}, which this command ran in, ended before it");
        match self.checkout.is_inside_turn(fence) {
            Ok(true) => return Ok(()),
            Ok(false) => Err(Error::of(Code::TurnOrphaned, ended())),
            Err(died) => Err(died),
        }
        .map_err(|error| error.with_commits(Commits::PerhapsPublished))
    }

    /// Inside a `write` on this copy it does nothing, and returns `None`.
    pub async fn read(&self) -> Result<Option<ReadTurn>> {
        if self.enclosing_turn()?.is_some() {
            return Ok(None);
        }
        self.shown(turn::read(&self.checkout, &self.options)).await.map(Some)
    }

    /// Runs a step of a turn, such as a confirmation, and then erases its progress line.
    pub async fn shown<T>(&self, step: impl Future<Output = T>) -> T {
        let outcome = step.await;
        self.screen.clear();
        outcome
    }

    /// What a command needs in order to run one of ours on the same copy.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        [(DB_VAR, self.checkout.copy.db().into()), (REPLICA_VAR, self.replica.clone().into())]
            .into_iter()
            .chain(key_variables())
    }
}

/// Shows a turn's warnings, and one line of progress for the step at hand.
#[derive(Clone, Default)]
pub struct Screen(Arc<Mutex<Option<(&'static str, Progress)>>>);

impl Screen {
    pub fn show(&self, event: Event) {
        let note = match event {
            Event::Waiting(holder) => {
                return self.on("Waiting", |line| line.waiting(&format!("Waiting for {holder}")));
            }
            Event::Restoring { done, total } => return self.bytes("Restoring", done, total),
            Event::Kept(path) => format!(
                "the copy held changes that the datastore lacks; they are kept in {}",
                path.display()
            ),
            Event::Advanced { .. } => return,
            Event::Warning(warning) => warning,
        };
        self.clear();
        output::note(format!("Warning: {}", printable(&note)));
    }

    fn bytes(&self, label: &'static str, done: u64, total: u64) {
        self.on(label, |line| line.bytes(done, total));
    }

    fn on(&self, label: &'static str, draw: impl FnOnce(&Progress)) {
        let mut shown = self.0.lock().expect("drawing does not panic");
        shown.take_if(|(other, _)| *other != label);
        draw(&shown.get_or_insert_with(|| (label, Progress::new(label))).1);
    }

    fn clear(&self) {
        self.0.lock().expect("drawing does not panic").take();
    }
}
