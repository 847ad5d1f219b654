//! `--db` and `--replica`, and the turns that commands take on them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::SystemClock;
use base::{Error, Result, printable};
use daemon::config::parse_duration;
use datastore::copy::LocalCopy;
use datastore::{Datastore, Event, Fence};
use store::Location;
use supervisor::identity::ThisMachine;
use supervisor::sidecars::Detached;
use supervisor::turn::{self, Checkout, Options, ReadTurn, WriteTurn};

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
    /// Set `owner` and `cancel` here before a turn.
    pub options: Options,
    replica: String,
    screen: Screen,
}

impl Opened {
    /// The fence of the `write` that this process runs inside, if that is on this very copy.
    pub fn enclosing_turn(&self) -> Option<Fence> {
        let fence = std::env::var(FENCE_VAR).ok()?.parse().ok()?;
        self.checkout.is_inside_turn(fence).then_some(fence)
    }

    pub async fn begin_write(&self) -> Result<WriteTurn> {
        self.shown(WriteTurn::begin(self.checkout.clone(), self.options.clone())).await
    }

    /// Inside a `write` on this copy it does nothing, and returns `None`.
    pub async fn read(&self) -> Result<Option<ReadTurn>> {
        if self.enclosing_turn().is_some() {
            return Ok(None);
        }
        let Checkout { datastore, copy, .. } = &self.checkout;
        let turn = self.shown(turn::read(&self.checkout, &self.options)).await?;
        if turn.head.is_none() && copy.state().file.is_none() {
            self.screen.show(Event::Warning(format!(
                "nothing is published in {}, and there is no copy",
                datastore.root()
            )));
        }
        Ok(Some(turn))
    }

    /// Runs a step of a turn, such as a confirmation, and then erases its progress line.
    pub async fn shown<T>(&self, step: impl Future<Output = T>) -> T {
        let outcome = step.await;
        self.screen.clear();
        outcome
    }

    /// What a command needs in order to run one of ours on the same copy.
    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        [(DB_VAR, self.checkout.copy.db().into()), (REPLICA_VAR, self.replica.clone().into())]
    }
}

/// The progress line of the step at hand, under its label.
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
