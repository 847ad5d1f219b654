//! The sidecar process: swamp's supervisor and its Litestream in one.
//!
//! It takes `supervisor.lock`, announces itself in `presence.json`, replicates one copy into one
//! lineage and answers on its socket. It ends when it is idle, signalled or superseded, or when its
//! files are deleted. All that it needs is in swamp's arguments and in `litestream.yml`.

mod idle;
mod schedule;
mod verifier;

use std::io::Write;
use std::time::Duration;

use axum::Json;
use axum::routing::get;
use base::clock::SystemClock;
use base::lock::{Access, FileLock};
use base::sys::process;
use base::{Code, Error, Kind, Result};
use daemon::Supervised;
use daemon::control::Server;
use daemon::control::wire::Failure;
use datastore::copy::LocalCopy;
use datastore::{Datastore, files};
use engine::replicator::Replicator;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info};

use self::verifier::Verifier;
use crate::identity::System;
use crate::sidecars::about::{ABOUT_ROUTE, About, SUPERSEDED_ROUTE, build_of};
use crate::sidecars::environment::{CUSTOMER_KEY_VAR, Environment};
use crate::sidecars::presence::Presence;
use crate::sidecars::{Arguments, CappedLog, PrivateDir, Serve, SidecarLocks, config, pause};

/// swamp keeps `supervisor.lock` until its call to spawn the supervisor has returned.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// A killed sidecar does not let go of all its locks in the same instant.
const PREDECESSOR_WAIT: Duration = Duration::from_secs(1);
const LOOK_AT_FILES_EVERY: Duration = Duration::from_millis(500);
const SUPERSEDED: &str = "its lineage is superseded";

/// Runs the sidecar until it ends, or until `signalled` resolves. `log_to` is given the log file.
pub async fn run(
    arguments: Arguments,
    log_to: impl FnOnce(CappedLog),
    signalled: impl Future<Output = ()>,
) -> Result<()> {
    let started = Running::start(&arguments, log_to).await;
    if arguments.hand_over {
        let outcome = started.as_ref().map(drop).map_err(|error| Failure::from(error.clone()));
        // A launcher that has died in the meantime is no reason to stop.
        let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(outcome));
        process::close_stdout()?;
    }
    let ended = match started {
        Ok(Some(running)) => running.serve(&arguments, signalled).await,
        lost_the_race_or_failed => lost_the_race_or_failed.map(drop),
    };
    ended.inspect_err(|error| error!(%error, "the sidecar failed"))
}

/// `supervisor.lock`, and the presence record that goes with it.
struct SupervisorLock {
    locks: SidecarLocks,
    lock: FileLock,
}

impl SupervisorLock {
    async fn take(locks: &SidecarLocks, hand_over: bool) -> Result<Option<Self>> {
        let since = Instant::now();
        let mut lock = match hand_over {
            true => FileLock::try_on(process::take_stdin()?, Access::Exclusive)?,
            false => None,
        };
        while lock.is_none() && since.elapsed() < LOCK_WAIT {
            pause(since).await;
            lock = locks.try_supervisor_lock()?;
        }
        Ok(lock.map(|lock| Self { locks: locks.clone(), lock }))
    }

    fn is_intact(&self) -> bool {
        self.locks.is_supervisor_lock(&self.lock)
    }

    fn announce(&self, arguments: &Arguments, owner: Option<Serve>) -> Result<()> {
        let (table, me) = (&self.locks.table, self.locks.table.me());
        let presence = Presence {
            supervisor_pid: me.pid,
            uid: Some(me.uid),
            hostname: table.hostname(),
            process: Some(me.process.clone()),
            lineage_fence: arguments.lineage,
            replica_path: arguments.replica_path.clone(),
            litestream_pid: Some(me.pid),
            owner: owner.map(Box::new),
        };
        files::write_json(&self.locks.presence_path(), &presence)
    }
}

impl Drop for SupervisorLock {
    fn drop(&mut self) {
        if self.is_intact() {
            // A record that is left behind is ignored, since the lock is free.
            let _ = base::files::remove(&self.locks.presence_path());
        }
    }
}

struct Running {
    verifier: Verifier,
    owner: Option<Serve>,
    server: Server,
    /// Last, so that the lock is released last.
    lock: SupervisorLock,
}

impl Running {
    /// `None` if another sidecar has the copy.
    async fn start(arguments: &Arguments, log_to: impl FnOnce(CappedLog)) -> Result<Option<Self>> {
        let parent = process::parent_pid();
        process::detach()?;
        let copy = LocalCopy::locate(&arguments.db)?;
        let private = PrivateDir::new(arguments.private_root.clone(), copy.db());
        let locks = SidecarLocks { copy, table: System::shared(), private };
        let owner = Serve::from_arguments(&arguments.unknown, parent, &*locks.table);
        locks.copy.prepare_dir()?;
        locks.private.prepare()?;
        let Some(lock) = SupervisorLock::take(&locks, arguments.hand_over).await? else {
            return Ok(None);
        };
        log_to(CappedLog::open(&locks.private.log())?);
        locks.clear_leftovers()?;
        lock.announce(arguments, owner.clone())?;
        locks.note_use();
        base::files::remove(&locks.private.socket())?;

        let (db, lineage, clock) = (locks.copy.db(), arguments.lineage, SystemClock::shared());
        let configured = config::load(&locks.private.config())?;
        let mut location = config::datastore_of(&configured.location, lineage)?.like(db);
        if let Ok(key) = std::env::var(CUSTOMER_KEY_VAR) {
            location.set_parameter("sse-customer-key", &key)?;
        }
        let datastore = Datastore::open(&location, clock.clone())?;
        let standing = datastore::state::standing_of(&datastore, lineage);
        let replica = datastore.replica(lineage);
        let database = Supervised::start(configured.settings, replica, clock, standing.clone());
        let verifier = Verifier {
            locks: locks.clone(),
            lineage,
            standing,
            database: database.clone(),
            interval: arguments.verify_interval.unwrap_or(schedule::INTERVAL_DEFAULT),
            attempt: None,
        };

        let about = About {
            pid: locks.table.me().pid,
            build: build_of(&std::env::current_exe()?).unwrap_or_default(),
            route: Environment::for_sidecar(&location).route(),
        };
        let asked = verifier.clone();
        let superseded = move || async move { Json(asked.is_superseded().await) };
        let routes = database
            .routes()
            .route(ABOUT_ROUTE, get(Json(about)))
            .route(SUPERSEDED_ROUTE, get(superseded));
        let server = Server::start(&locks.private.socket(), 0o600, routes).await?;
        attach(&database.replicator).await?;
        info!(pid = locks.table.me().pid, %lineage, datastore = %location, "sidecar started");
        Ok(Some(Self { verifier, owner, server, lock }))
    }

    async fn serve(self, arguments: &Arguments, signalled: impl Future<Output = ()>) -> Result<()> {
        let Self { mut verifier, owner, server, lock } = self;
        let (replicator, recorder) = (verifier.database.replicator.clone(), verifier.clone());
        let superseded = async {
            match replicator.halted().await {
                reason if reason.has_code(Code::LineageSuperseded) => return,
                reason if reason.has_code(Code::ReplicaHasAnotherWriter) => {
                    recorder.record_broken(&reason)
                }
                _ => {}
            }
            // The process stays up, so that `status` and the next sync learn the reason.
            std::future::pending().await
        };
        let files_deleted = async {
            while lock.is_intact() && lock.locks.private.socket().exists() {
                sleep(LOOK_AT_FILES_EVERY).await;
            }
        };
        let (reason, may_write, _alone) = tokio::select! {
            biased;
            () = superseded => (SUPERSEDED, false, None),
            () = signalled => ("it was signalled", true, None),
            () = files_deleted => ("its files were deleted", lock.is_intact(), None),
            idle = idle::until_idle(&mut verifier, arguments, owner) => match idle? {
                Some(alone) => ("it is idle", true, Some(alone)),
                None => (SUPERSEDED, false, None),
            },
        };
        let outcome =
            if may_write { final_sync(&replicator, arguments.stop_wait).await } else { Ok(()) };
        info!(reason, "sidecar stopped");
        server.close().await;
        drop(lock);
        outcome
    }
}

/// Fails if a `replicate` has the database. One that is only busy or missing is attached to later.
async fn attach(replicator: &Replicator) -> Result<()> {
    let since = Instant::now();
    loop {
        match replicator.attached().await {
            Err(error) if !error.has_code(Code::DatabaseHasAnotherSidecar) => {
                let is_temporary = matches!(error.kind, Kind::Unavailable | Kind::NotFound);
                return if is_temporary { Ok(()) } else { Err(error) };
            }
            Err(_) if since.elapsed() < PREDECESSOR_WAIT => pause(since).await,
            Err(_) => {
                return Err(Error::refused("another process replicates this database")
                    .with_code(Code::DatabaseHasAnotherSidecar)
                    .with_hint("stop its `replicate`: a copy is replicated by its own sidecar"));
            }
            Ok(()) => return Ok(()),
        }
    }
}

async fn final_sync(replicator: &Replicator, limit: Duration) -> Result<()> {
    let late = Error::unavailable("the time for it ran out");
    match timeout(limit, replicator.stop()).await.unwrap_or(Err(late)) {
        Err(error) if !error.has_code(Code::LineageSuperseded) => {
            Err(error.during("the final sync failed"))
        }
        _ => Ok(()),
    }
}
