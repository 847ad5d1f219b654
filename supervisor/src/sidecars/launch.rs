//! Starting a sidecar that outlives its caller.
//!
//! The caller takes `supervisor.lock` and hands it over as the sidecar's standard input, so the
//! lock is never free in between and racing commands start one sidecar. The sidecar closes its
//! standard output when it is ready, which is the event that the caller waits for.
//!
//! Connecting to a bucket takes two round trips, so a turn that expects to need a sidecar starts its
//! process early, on standby. That holds no lock and touches no file, and ends if the turn does.

use std::io::{PipeWriter, Write};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use base::lock::FileLock;
use base::mutex::lock;
use base::{Context, Error, Result};
use daemon::control::wire::Failure;
use datastore::Fence;
use engine::state_dir::StateDir;
use serde_json::json;
use store::Location;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::environment::Environment;
use super::presence::Record;
use super::stop::kill_orphan;
use super::{Arguments, HandOver, SidecarLocks, config};

/// How long a sidecar outlives the last command that used it, in milliseconds.
const IDLE_VAR: &str = "SWAMP_SIDECAR_IDLE_MS";

const IDLE_DEFAULT: Duration = Duration::from_mins(5);
const STOP_WAIT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(5);
const START_WAIT: Duration = Duration::from_secs(15);

pub struct Launcher {
    /// Looked up once, since Linux cannot name a running binary that an upgrade has replaced.
    pub program: PathBuf,
    pub environment: Environment,
    idle: Duration,
    standby: Mutex<Option<Standby>>,
}

struct Standby {
    lineage: Fence,
    child: Child,
    input: PipeWriter,
}

impl Standby {
    /// `None` if it has died.
    fn start(mut self) -> Option<Child> {
        writeln!(self.input).ok().map(|()| self.child)
    }
}

impl Launcher {
    pub fn new(datastore: &Location) -> Result<Self> {
        let idle = match std::env::var(IDLE_VAR).ok().filter(|text| !text.is_empty()) {
            None => IDLE_DEFAULT,
            Some(text) => text
                .parse::<NonZeroU64>()
                .map(|millis| Duration::from_millis(millis.get()))
                .map_err(|_| Error::usage(format!("{IDLE_VAR} must be a positive integer")))?,
        };
        let program = std::env::current_exe().during(|| "find this program")?;
        Ok(Self {
            program,
            environment: Environment::for_sidecar(datastore),
            idle,
            standby: Mutex::default(),
        })
    }

    /// Starts the process that the next [`Self::launch`] for `lineage` will use.
    pub fn stand_by(
        &self,
        locks: &SidecarLocks,
        replica: &Location,
        lineage: Fence,
        config: &str,
    ) -> Result<()> {
        if lock(&self.standby).as_ref().is_some_and(|standby| standby.lineage == lineage) {
            return Ok(());
        }
        locks.private.prepare()?;
        let (reader, mut input) = std::io::pipe()?;
        writeln!(input, "{}", json!(config))?;
        let child = self.spawn(locks, replica, lineage, HandOver::Standby, reader.into())?;
        *lock(&self.standby) = Some(Standby { lineage, child, input });
        Ok(())
    }

    fn spawn(
        &self,
        locks: &SidecarLocks,
        replica: &Location,
        lineage: Fence,
        hand_over: HandOver,
        input: Stdio,
    ) -> Result<Child> {
        let private = &locks.private;
        // A serve that owned the last sidecar would replace one that did not name it too.
        let owner = match locks.record() {
            Record::Valid(last) => last.owner.filter(|serve| serve.is_alive(&*locks.table)),
            _ => None,
        };
        if hand_over == HandOver::Lock {
            base::files::remove(&locks.presence_path())?;
        }
        let arguments = Arguments {
            db: locks.copy.db().into(),
            private_root: private.root().into(),
            lineage,
            replica_path: config::replica_path(replica),
            replica_type: Some(replica.backend().description().swamp_name.into()),
            idle: self.idle,
            stop_wait: STOP_WAIT,
            tick: TICK.min(self.idle),
            verify_interval: None,
            hand_over: Some(hand_over),
            unknown: owner
                .iter()
                .map(|serve| ("--owner".into(), json!(serve).to_string()))
                .collect(),
        };
        Command::new(&self.program)
            .args(arguments.to_words())
            .env_clear()
            .envs(&self.environment.0)
            .current_dir(private.path())
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(base::sys::fs::append_privately(&private.log())?)
            .spawn()
            .during(|| format!("run {}", self.program.display()))
    }

    /// Returns once the sidecar holds its read lock and answers on its socket.
    pub async fn launch(
        &self,
        locks: &SidecarLocks,
        held: FileLock,
        replica: &Location,
        lineage: Fence,
        config: &str,
    ) -> Result<()> {
        let private = &locks.private;
        kill_orphan(locks).await?;
        claim_state_dir(locks, lineage)?;
        base::files::replace(&private.config(), config.as_bytes())?;

        let standby = lock(&self.standby).take().filter(|standby| standby.lineage == lineage);
        let mut child = match standby.and_then(Standby::start) {
            Some(child) => {
                // It takes the lock for itself, as a sidecar that swamp starts does.
                base::files::remove(&locks.presence_path())?;
                drop(held);
                child
            }
            None => {
                self.spawn(locks, replica, lineage, HandOver::Lock, held.hand_over()?.into())?
            }
        };
        let mut report = Vec::new();
        let mut pipe = child.stdout.take().expect("standard output is a pipe");
        let in_time = tokio::time::timeout(START_WAIT, pipe.read_to_end(&mut report)).await.is_ok();
        if let Ok(outcome) = serde_json::from_slice::<Result<(), Failure>>(&report) {
            return outcome.map_err(Error::from);
        }
        child.kill().await?;
        let cause = if in_time { "it ended at once" } else { "it did not get ready in time" };
        Err(Error::failed(cause).with_hint(format!("see {}", private.log().display())))
    }
}

/// Drops what Litestream has cached for another lineage, which it would upload into this one. Our
/// own state can stay, since it is checked against the replica at every start.
fn claim_state_dir(locks: &SidecarLocks, lineage: Fence) -> Result<()> {
    if locks.copy.state_lineage() != Some(lineage) {
        StateDir::beside(locks.copy.db()).remove_litestream_cache()?;
        locks.copy.set_state_lineage(lineage)?;
    }
    Ok(())
}
