//! The sidecar process: swamp's supervisor and its Litestream in one.
//!
//! It takes `supervisor.lock`, announces itself in `presence.json`, replicates one copy into one
//! lineage and answers on its socket. It ends when it is idle, signalled or superseded, or when its
//! files are deleted. All that it needs is in swamp's arguments and in `litestream.yml`.

mod collector;
mod historian;
mod idle;
pub mod life;
mod schedule;
mod standby;
mod verifier;

use std::io::Write;
use std::time::Duration;

use axum::Json;
use axum::routing::{get, post};
use base::Result;
use base::clock::SystemClock;
use base::lock::{Access, FileLock};
use base::sys::process;
use daemon::config::Replication;
use daemon::control::Server;
use daemon::control::wire::Failure;
use datastore::copy::LocalCopy;
use datastore::{Datastore, Fence, files, marker};
use engine::state_dir::StateDir;
use store::{Connections, Location};
use tokio::time::{Instant, sleep};
use tracing::{error, info};

use self::idle::IdleTimer;
use self::life::{Exit, Sidecar, Timing};
use self::standby::Standby;
use crate::identity::System;
use crate::sidecars::about::{
    ABOUT_ROUTE, About, COLLECT_ROUTE, SUPERSEDED_ROUTE, build_of, network_of,
};
use crate::sidecars::carry::{CARRY_ROUTE, relay};
use crate::sidecars::environment::{Environment, add_secrets};
use crate::sidecars::presence::Presence;
use crate::sidecars::{
    Arguments, CappedLog, HandOver, PrivateDir, Serve, SidecarLocks, config, pause,
};

/// swamp keeps `supervisor.lock` until its call to spawn the supervisor has returned.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const HISTORY_DELAY: Duration = Duration::from_secs(10);
/// swamp deletes and overwrites heads with no regard for the history.
const HISTORY_DELAY_UNDER_SWAMP: Duration = Duration::from_secs(1);
const LOOK_AT_FILES_EVERY: Duration = Duration::from_millis(500);
/// The most requests that a turn sends at once when it looks at the datastore.
const LOOK_REQUESTS: usize = 8;

/// Runs the sidecar until it ends, or until `signalled` resolves. `log_to` is given the log file.
pub async fn run(
    arguments: Arguments,
    log_to: impl FnOnce(CappedLog),
    signalled: impl Future<Output = ()>,
) -> Result<()> {
    let started = Running::start(&arguments, log_to).await;
    if arguments.hand_over.is_some() {
        let outcome = started.as_ref().map(drop).map_err(|error| Failure::from(error.clone()));
        // A launcher that has died in the meantime is no reason to stop.
        let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(outcome));
        process::close_stdout()?;
    }
    let ended = match started {
        Ok(Some(running)) => running.serve(signalled).await,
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

fn open(
    configured: &Replication,
    copy: &LocalCopy,
    lineage: Fence,
) -> Result<(Location, Datastore)> {
    let mut location = config::datastore_of(&configured.location, lineage)?.like(copy.db());
    add_secrets(&mut location)?;
    let datastore = Datastore::open(&location, SystemClock::shared())?;
    datastore.open_ahead(LOOK_REQUESTS);
    Ok((location, datastore))
}

struct Running {
    sidecar: Sidecar,
    idle: IdleTimer,
    server: Server,
    /// Last, so that the lock is released last.
    lock: SupervisorLock,
}

impl Running {
    /// `None` if another sidecar has the copy, or a standby is not needed.
    async fn start(arguments: &Arguments, log_to: impl FnOnce(CappedLog)) -> Result<Option<Self>> {
        let parent = process::parent_pid();
        process::detach()?;
        let copy = LocalCopy::locate(&arguments.db)?;
        StateDir::beside(copy.db()).read_table_ahead();
        let private = PrivateDir::new(arguments.private_root.clone(), copy.db());
        let locks = SidecarLocks { copy, table: System::shared(), private };
        let owner = Serve::from_arguments(&arguments.unknown, parent, &*locks.table);
        locks.copy.prepare_dir()?;
        locks.private.prepare()?;
        let lineage = arguments.lineage;
        let mut early = None;
        if arguments.hand_over == Some(HandOver::Standby) {
            let (standby, config) = Standby::read().await?;
            let (_, datastore) = open(&config::parse(&config)?, &locks.copy, lineage)?;
            // A first request finds the credentials and the server. Its answer does not matter.
            let first = early.insert(datastore).clone();
            tokio::spawn(async move { marker::read(&first).await });
            if !standby.wait_for_call().await {
                return Ok(None);
            }
        }
        let has_lock = arguments.hand_over == Some(HandOver::Lock);
        let Some(lock) = SupervisorLock::take(&locks, has_lock).await? else {
            return Ok(None);
        };
        log_to(CappedLog::open(&locks.private.log())?);
        locks.clear_leftovers()?;
        lock.announce(arguments, owner.clone())?;
        locks.note_use();
        base::files::remove(&locks.private.socket())?;

        let configured = config::load(&locks.private.config())?;
        let (location, datastore) = open(&configured, &locks.copy, lineage)?;
        let connections = Connections::of(&location);
        let timing = Timing {
            tick: arguments.tick,
            verify_interval: arguments.verify_interval.unwrap_or(schedule::INTERVAL_DEFAULT),
            history_delay: if arguments.hand_over.is_some() {
                HISTORY_DELAY
            } else {
                HISTORY_DELAY_UNDER_SWAMP
            },
            stop_wait: arguments.stop_wait,
        };
        let (copy, scratch_dir) = (&locks.copy, locks.scratch_dir());
        let sidecar =
            Sidecar::start(copy, configured.settings, &datastore, lineage, scratch_dir, timing);

        let about = About {
            pid: locks.table.me().pid,
            build: build_of(&std::env::current_exe()?).unwrap_or_default(),
            route: Environment::for_sidecar(&location).route(),
            network: connections.as_ref().map(network_of),
        };
        let asked = sidecar.verifier.clone();
        let superseded = move || async move { Json(asked.is_superseded().await) };
        let collector = sidecar.collector.clone();
        let collect = move || async move {
            collector.request();
            Json(())
        };
        let carry = move |Json(sent)| async move { Json(relay(connections, sent).await) };
        let routes = sidecar
            .database
            .routes()
            .route(ABOUT_ROUTE, get(Json(about)))
            .route(CARRY_ROUTE, post(carry))
            .route(COLLECT_ROUTE, post(collect))
            .route(SUPERSEDED_ROUTE, get(superseded));
        let server = Server::start(&locks.private.socket(), 0o600, routes).await?;
        sidecar.attached().await?;
        if arguments.hand_over.is_none() {
            // swamp has started this sidecar, and is about to delete the lineages before it.
            let sidecar = sidecar.clone();
            tokio::spawn(async move { sidecar.historian.keep(&sidecar.database.replicator).await });
        }
        info!(pid = locks.table.me().pid, %lineage, datastore = %location, "sidecar started");
        let idle = IdleTimer::new(locks, owner, arguments.idle);
        Ok(Some(Self { sidecar, idle, server, lock }))
    }

    async fn serve(self, signalled: impl Future<Output = ()>) -> Result<()> {
        let Self { sidecar, idle, server, lock } = self;
        let files_deleted = async {
            while lock.is_intact() && lock.locks.private.socket().exists() {
                sleep(LOOK_AT_FILES_EVERY).await;
            }
            if lock.is_intact() { Exit::SocketDeleted } else { Exit::LockDeleted }
        };
        let stop = async {
            tokio::select! {
                biased;
                () = signalled => Exit::Signalled,
                exit = files_deleted => exit,
            }
        };
        let ended = sidecar.run(idle, stop).await?;
        info!(reason = ended.exit.reason(), "sidecar stopped");
        server.close().await;
        drop(lock);
        ended.final_sync
    }
}
