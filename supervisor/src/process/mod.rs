//! The sidecar process: swamp's supervisor and its Litestream in one.
//!
//! It takes `supervisor.lock`, announces itself in `presence.json`, replicates one copy into one
//! lineage and answers on its socket. It ends when it is idle, signalled or superseded, or when its
//! files are deleted. All that it needs is in swamp's arguments and in `litestream.yml`.

mod about;
mod arguments;
mod checks;
mod detach;
mod idle;
mod log;
mod schedule;

use std::fs::File;
use std::time::Duration;

use axum::Json;
use axum::routing::get;
use base::clock::SystemClock;
use base::{Code, Error, Kind, Result};
use daemon::Daemon;
use daemon::control::{self, Server};
use datastore::copy::LocalCopy;
use datastore::{Datastore, files};
use engine::replicator::Replicator;
use replica::maintain::Policy;
use store::{Location, Secret};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info};

pub use self::about::{ABOUT_ROUTE, About, SUPERSEDED_ROUTE, build_of};
pub use self::arguments::{Arguments, MARKER};
use self::checks::Checks;
pub use self::log::CappedLog;
use crate::identity::System;
use crate::sidecars::environment::{CUSTOMER_KEY_VAR, Environment};
use crate::sidecars::presence::Presence;
use crate::sidecars::{PrivateDir, Site, config, pause};

/// swamp's launcher holds the lock until its launch call has returned.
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
        detach::report(started.as_ref().map(drop).map_err(Error::clone))?;
    }
    let ended = match started {
        Ok(Some(running)) => running.serve(&arguments, signalled).await,
        lost_the_race_or_failed => lost_the_race_or_failed.map(drop),
    };
    ended.inspect_err(|error| error!(%error, "the sidecar failed"))
}

/// `supervisor.lock`, and the presence record that goes with it.
struct Tenure {
    site: Site,
    lock: File,
}

impl Tenure {
    async fn take(site: &Site, hand_over: bool) -> Result<Option<Self>> {
        let since = Instant::now();
        let mut lock = hand_over.then(detach::take_stdin).transpose()?;
        while lock.is_none() && since.elapsed() < LOCK_WAIT {
            pause(since).await;
            lock = site.try_supervisor_lock()?;
        }
        Ok(lock.map(|lock| Self { site: site.clone(), lock }))
    }

    fn is_intact(&self) -> bool {
        self.site.is_supervisor_lock(&self.lock)
    }

    fn announce(&self, arguments: &Arguments) -> Result<()> {
        let (table, me) = (&self.site.table, self.site.table.me());
        let presence = Presence {
            supervisor_pid: me.pid,
            uid: Some(me.uid),
            hostname: table.hostname(),
            process: Some(me.process.clone()),
            lineage_fence: arguments.lineage,
            replica_path: arguments.replica_path.clone(),
            litestream_pid: Some(me.pid),
        };
        files::write_json(&self.site.presence_path(), &presence)
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        if self.is_intact() {
            // A record under a free lock binds nobody.
            let _ = base::files::remove(&self.site.presence_path());
        }
    }
}

struct Running {
    checks: Checks,
    policy: Option<Policy>,
    server: Server,
    /// Last, so that the lock is released last.
    tenure: Tenure,
}

impl Running {
    /// `None` if another sidecar has the copy.
    async fn start(arguments: &Arguments, log_to: impl FnOnce(CappedLog)) -> Result<Option<Self>> {
        detach::from_caller()?;
        let copy = LocalCopy::locate(&arguments.db)?;
        let private = PrivateDir::new(arguments.private_root.clone(), copy.db());
        let site = Site { copy, table: System::shared(), private };
        site.copy.prepare_dir()?;
        site.private.prepare()?;
        let Some(tenure) = Tenure::take(&site, arguments.hand_over).await? else { return Ok(None) };
        log_to(CappedLog::open(&site.private.log())?);
        site.clear_leftovers()?;
        tenure.announce(arguments)?;
        site.note_use();
        base::files::remove(&site.private.socket())?;

        let (db, lineage, clock) = (site.copy.db(), arguments.lineage, SystemClock::shared());
        let configured = config::load(&site.private.config())?;
        let mut location = config::datastore_of(&configured.location, lineage)?.like(db);
        if let (Location::S3(s3), Ok(key)) = (&mut location, std::env::var(CUSTOMER_KEY_VAR)) {
            s3.sse_customer_key = Some(Secret(key));
        }
        let datastore = Datastore::open(&location, clock.clone())?;
        let (replica, policy) =
            (datastore.replica(lineage), configured.settings.maintenance.clone());
        let standing = datastore.standing_of(lineage);
        let replicator = Replicator::start(
            configured.settings,
            replica.clone(),
            clock.clone(),
            Some(standing.clone()),
        );
        let checks = Checks {
            site: site.clone(),
            lineage,
            standing,
            replica,
            replicator: replicator.clone(),
            clock: clock.clone(),
            interval: arguments.verify_interval.unwrap_or(schedule::INTERVAL_DEFAULT),
            attempt: None,
        };

        let about = About {
            pid: site.table.me().pid,
            build: build_of(&std::env::current_exe()?).unwrap_or_default(),
            route: Environment::for_sidecar(&location).route(),
        };
        let asked = checks.clone();
        let superseded = move || async move { Json(asked.is_superseded().await) };
        let routes = control::routes(Daemon::around(db, replicator.clone(), clock))
            .route(ABOUT_ROUTE, get(Json(about)))
            .route(SUPERSEDED_ROUTE, get(superseded));
        let server = Server::start(&site.private.socket(), 0o600, routes).await?;
        attach(&replicator).await?;
        info!(pid = site.table.me().pid, %lineage, datastore = %location, "sidecar started");
        Ok(Some(Self { checks, policy, server, tenure }))
    }

    async fn serve(self, arguments: &Arguments, signalled: impl Future<Output = ()>) -> Result<()> {
        let Self { mut checks, policy, server, tenure } = self;
        let (replicator, witness) = (checks.replicator.clone(), checks.clone());
        let superseded = async {
            match replicator.halted().await {
                reason if reason.has_code(Code::LineageSuperseded) => return,
                reason if reason.has_code(Code::ReplicaHasAnotherWriter) => {
                    witness.condemn(&reason)
                }
                _ => {}
            }
            // It stays, to give the reason to whoever asks.
            std::future::pending().await
        };
        let uprooted = async {
            while tenure.is_intact() && tenure.site.private.socket().exists() {
                sleep(LOOK_AT_FILES_EVERY).await;
            }
        };
        let (reason, may_write, _alone) = tokio::select! {
            biased;
            () = superseded => (SUPERSEDED, false, None),
            () = signalled => ("it was signalled", true, None),
            () = uprooted => ("its files were deleted", tenure.is_intact(), None),
            idle = idle::until_idle(&mut checks, arguments, policy) => match idle? {
                Some(alone) => ("it is idle", true, Some(alone)),
                None => (SUPERSEDED, false, None),
            },
        };
        let outcome =
            if may_write { final_sync(&replicator, arguments.stop_wait).await } else { Ok(()) };
        info!(reason, "sidecar stopped");
        server.close().await;
        drop(tenure);
        outcome
    }
}

/// A database that is busy or not yet there is attached to later. One that a `replicate` has is not.
async fn attach(replicator: &Replicator) -> Result<()> {
    let since = Instant::now();
    loop {
        match replicator.attached().await {
            Err(error) if !error.has_code(Code::DatabaseHasAnotherSidecar) => {
                let is_passing = matches!(error.kind, Kind::Unavailable | Kind::NotFound);
                return if is_passing { Ok(()) } else { Err(error) };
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
