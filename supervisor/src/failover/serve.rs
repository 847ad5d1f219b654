//! The life of `replicate -lease`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SystemClock;
use base::sys::group::reap_orphans;
use base::sys::process::raise_open_files_limit;
use base::sys::signal::Signals;
use base::{Code, Error, Kind, Result};
use daemon::Service;
use daemon::config::{Config, Database, Entry};
use daemon::exec::CommandLine;
use daemon::replicate::{Ended, close};
use datastore::Datastore;
use futures::{FutureExt, TryFutureExt};
use store::Location;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::application::{self, Outcome};
use super::board::Role;
use super::configured::Configured;
use super::endpoints::Endpoints;
use super::instance::Instance;
use super::place::{self, Note};
use super::role_file::{self, RoleFile};
use super::term::{Cause, Term};
use crate::identity::ThisMachine;

const TTL_MIN: Duration = Duration::from_secs(1);
const TTL_MAX: Duration = Duration::from_hours(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

struct Process {
    config: Config,
    command: Option<CommandLine>,
    endpoints: Endpoints,
    /// Cancelled by the first signal, whichever step hears of it too.
    stop: CancellationToken,
    signals: Signals,
}

/// Stands by and holds by turns, until a signal comes or the application ends by itself.
pub async fn serve(
    mut config: Config,
    command: Option<CommandLine>,
    mut first: Signals,
) -> Result<Ended> {
    let locations = check(&config)?;
    match &command {
        // A holder must not stop its application for one that cannot start.
        Some(command) => command.check_exists()?,
        None => warn!(
            "with no -exec, nothing stops an application from writing to a standby's database"
        ),
    }
    raise_open_files_limit();
    let (endpoints, stop, signals) =
        (Endpoints::default(), CancellationToken::new(), Signals::listen()?);
    let mut background = JoinSet::new();
    let (stopping, board) = (stop.clone(), endpoints.board.clone());
    background.spawn(async move {
        let signal = first.next().await;
        info!(%signal, "signal received, shutting down");
        stopping.cancel();
        board.send_modify(|posted| posted.is_ready = false);
    });
    background.spawn(role_file::keep_writing(endpoints.board.clone()));
    if let Some(addr) = config.addr.take() {
        background.spawn(daemon::serve_http(endpoints.routes(), addr));
    }

    let Some(lease) = stop.run_until_cancelled(find_lease(&config, &locations, &endpoints)).await
    else {
        return Ok(Ended::default());
    };
    let machine = Arc::new(ThisMachine::new(&config.entries[0].template().settings.db));
    let (board, databases) = (endpoints.board.clone(), Arc::new(Configured(config.clone())));
    let mut instance = Instance::posting_on(board, lease?, machine, databases, config.lease);
    let mut process = Process { config, command, endpoints, stop, signals };
    loop {
        let Some(term) = instance.stand_by(process.stopped()).await? else {
            return Ok(Ended::default());
        };
        let (outcome, closed) = loop {
            match process.hold(&term).await {
                (Outcome::StepDown(cause), Err(error))
                    if term.goes_on(&cause, &error) && !process.stop.is_cancelled() =>
                {
                    error!("the last upload has failed, so this instance keeps the lease for now");
                }
                held => break held,
            }
        };
        let cause = match &outcome {
            Outcome::StepDown(cause) => Some(cause.clone()),
            Outcome::Exit(_) => None,
        };
        instance.step_down(term, cause).await?;
        match outcome {
            Outcome::Exit(ended) => {
                return Ok(Ended { command_failure: ended?, error: closed.err() });
            }
            _ if process.stop.is_cancelled() => return closed.map(|()| Ended::default()),
            _ if closed.is_err() => {
                error!("the last commits are only on this machine, and are not acknowledged")
            }
            Outcome::StepDown(_) => {}
        }
    }
}

/// Returns the replica of each entry.
fn check(config: &Config) -> Result<Vec<Location>> {
    let location = |entry: &Entry| {
        let Database { settings, replicas, .. } = entry.template();
        let refuse = |what: &str, hint: &str| {
            Err(Error::usage(format!(
                "{}: -lease cannot be used with {what}",
                settings.db.display()
            ))
            .with_hint(hint))
        };
        match &replicas[..] {
            _ if settings.allow_bury => refuse(
                "-allow-bury",
                "stop every instance, and run `replicate -once -allow-bury` on the database that is to be the newest state",
            ),
            [only] => only.location.keys().check_writable().map(|()| only.location.clone()),
            _ => refuse("several replicas", "give the database one replica"),
        }
    };
    if config.lease.ttl.is_some_and(|ttl| !(TTL_MIN..=TTL_MAX).contains(&ttl)) {
        return Err(Error::usage("-lease-ttl must be from 1s to 1h"));
    }
    match config.entries.is_empty() {
        true => Err(Error::usage("-lease needs a database, whose replica keeps the lease")),
        false => config.entries.iter().map(location).collect(),
    }
}

/// Waits out an outage.
async fn find_lease(
    config: &Config,
    locations: &[Location],
    endpoints: &Endpoints,
) -> Result<(Datastore, Note)> {
    loop {
        let found = refuse_a_mistyped_url(config).and_then(|()| place::settle(locations)).await;
        let outage = found.as_ref().err().filter(|error| error.kind == Kind::Unavailable);
        endpoints.board.send_modify(|posted| posted.facts.problem = outage.map(Error::to_string));
        let Some(error) = outage else { return found };
        warn!(%error, "cannot reach the lease; will keep trying");
        sleep(RETRY_INTERVAL).await;
    }
}

/// An instance with another URL would have a lease of its own, and run a second application.
async fn refuse_a_mistyped_url(config: &Config) -> Result<()> {
    for only in config.databases().iter().flat_map(Database::replications) {
        let (db, now) = (&only.settings.db, only.location.to_string());
        let before = RoleFile::last(&only.settings.state_dir).map(|file| file.replica);
        let Some(before) = before.filter(|before| *before != now && db.exists()) else { continue };
        if only.replica().list().await?.is_empty() {
            let cause = format!(
                "{} was last under the lease of {before}, and {now} is empty",
                db.display()
            );
            return Err(Error::of(Code::ReplicaLeaseElsewhere, cause).with_hint(
                "check the URL. To move on purpose, stop every instance, and run `replicate -once` to the new URL on the last holder",
            ));
        }
    }
    Ok(())
}

impl Process {
    async fn stopped(&self) {
        self.stop.run_until_cancelled(reap_orphans(None)).await;
    }

    /// Replicates and runs the application. The second result is that of the last uploads.
    async fn hold(&mut self, term: &Term) -> (Outcome, Result<()>) {
        let mut config = Config { warden: Some(term.warden()), ..self.config.clone() };
        config.entries.iter_mut().for_each(|entry| entry.template_mut().settings.stamps = true);
        let service = match Service::start(config, SystemClock::shared()).await {
            Ok(service) => service,
            Err(error) => return (Outcome::Exit(Err(error)), Ok(())),
        };
        let observer = service.observer();
        self.endpoints.observer.send_replace(Some(observer.clone()));
        let board = self.endpoints.board.clone();
        let report = async {
            loop {
                let is_ready = board.borrow().is_ready;
                observer.progress().filter(|_| is_ready).inspect(|&progress| term.report(progress));
                sleep(REPORT_INTERVAL).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.run(term, &service) => outcome,
            never = report => never,
        };
        self.endpoints.board.send_modify(|posted| posted.is_ready = false);
        let closed = close(service, &mut self.signals).await;
        self.endpoints.observer.send_replace(None);
        (outcome, closed)
    }

    async fn run(&mut self, term: &Term, service: &Service) -> Outcome {
        let board = self.endpoints.board.clone();
        let post = |cause: &Cause| {
            board.send_modify(|posted| {
                posted.is_ready = false;
                // Its last uploads may go on failing long after another has taken over.
                if matches!(cause, Cause::Lapsed | Cause::Lost(_)) {
                    (posted.facts.role, posted.facts.holder) = (Role::Standby, None);
                    posted.facts.problem = Some("it has not been able to keep the lease".into());
                }
            });
        };
        let mut cause = pin!(application::cause(term, service).inspect(post));
        let admitted = tokio::select! {
            biased;
            () = self.stopped() => return Outcome::Exit(Ok(None)),
            admitted = service.admitted() => admitted,
            cause = &mut cause => match cause {
                Cause::Halted(db, error) => Err((db, error)),
                cause => return Outcome::StepDown(cause),
            },
        };
        if let Err((db, error)) = admitted {
            return Outcome::StepDown(Cause::NotAdmitted(db, error));
        }
        if let Some(cause) = term.verdict().filter(|it| !matches!(it, Cause::Asked)) {
            return Outcome::StepDown(cause);
        }
        board.send_modify(|posted| (posted.is_ready, posted.has_held) = (true, true));
        match &self.command {
            Some(command) => {
                application::run(command, term, cause, &mut self.signals, &self.stop).await
            }
            None => tokio::select! {
                () = self.stopped() => Outcome::Exit(Ok(None)),
                cause = cause => Outcome::StepDown(cause),
            },
        }
    }
}
