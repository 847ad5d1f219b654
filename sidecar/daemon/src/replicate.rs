//! The life of `replicate`: restore what is missing, replicate, and upload the last commits.

use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SystemClock;
use base::sys::group::reap_orphans;
use base::sys::process::raise_open_files_limit;
use base::sys::signal::{Signals, interrupted};
use base::{Code, Context, Error, Kind, Result};
use engine::replicator::Replicator;
use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt};
use replica::maintain::Policy;
use tracing::info;

use crate::config::{Config, Entry};
use crate::exec::CommandLine;
use crate::member::Member;
use crate::recovery::restore_missing;
use crate::service::Service;
use crate::status::DatabaseStatus;

/// How many databases are synced under `-once` at a time.
const DATABASES_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Ended {
    /// Why a replica may lack commits.
    pub error: Option<Error>,
    pub command_failure: Option<ExitStatus>,
}

/// What `-once` does after its upload.
#[derive(Clone, Copy)]
pub struct Once {
    pub force_snapshot: bool,
    pub enforce_retention: bool,
}

/// Replicates until a signal comes, or until the command ends.
pub async fn serve(
    config: Config,
    command: Option<CommandLine>,
    signals: &mut Signals,
) -> Result<Ended> {
    let service = start(config, signals).await?;
    let ended = match command {
        Some(command) => run_command(&service, command, signals).await,
        None => tokio::select! {
            () = wait_for_signal(signals) => Ok(None),
            refusal = all_are_shut_out(&service) => Err(refusal),
        },
    };
    let closed = close(service, signals).await;
    Ok(Ended { command_failure: ended?, error: closed.err() })
}

async fn start(config: Config, signals: &mut Signals) -> Result<Service> {
    raise_open_files_limit();
    signals.unless_interrupted(restore_missing(&config)).await?;
    Service::start(config, SystemClock::shared()).await
}

async fn wait_for_signal(signals: &mut Signals) {
    tokio::select! {
        signal = signals.next() => info!(%signal, "signal received, litestream shutting down"),
        () = reap_orphans(None) => {}
    }
}

/// Resolves if a warden has refused every database.
async fn all_are_shut_out(service: &Service) -> Error {
    let members = service.daemon.members();
    let reasons = join_all(members.iter().map(|member| member.halted())).await;
    let is_shut_out = |reason: &Error| reason.has_code(Code::ReplicaLeaseHeld);
    match reasons.first().filter(|_| reasons.iter().all(is_shut_out)) {
        Some(reason) => reason.clone(),
        None => std::future::pending().await,
    }
}

/// The application does not run on a database that can have no backup. An outage passes, so it is no
/// such case. Nor is one database of a directory, which must not take down all the others.
async fn run_command(
    service: &Service,
    command: CommandLine,
    signals: &mut Signals,
) -> Result<Option<ExitStatus>> {
    let admit = async |member: Arc<Member>| {
        let Ok(replicator) = member.replicator() else { return Ok(()) };
        match replicator.admitted().await {
            Err(error)
                if (error.kind == Kind::Refused || error.has_code(Code::DatabaseNotWritable))
                    && service.listed.iter().any(|listed| Arc::ptr_eq(listed, &member)) =>
            {
                Err(member.named_in(error))
            }
            _ => Ok(()),
        }
    };
    tokio::select! {
        biased;
        () = wait_for_signal(signals) => return Ok(None),
        admitted = try_join_all(service.daemon.members().into_iter().map(admit)) => {
            admitted.during(|| "the exec process was not started")?;
        }
    }
    command.run(signals, service.halted().map(|(_, reason)| reason)).await
}

/// A second signal gives up on the uploads that are failing, but not on one that may yet succeed.
pub async fn close(service: Service, signals: &mut Signals) -> Result<()> {
    let daemon = service.daemon.clone();
    let all_are_failing = || {
        // A replica that has had its last upload is detached, while others may still be trying.
        let is_unfinished =
            |db: &DatabaseStatus| db.running && (db.state.attached || db.state.error.is_some());
        let mut running = daemon.statuses().into_iter().filter(is_unfinished).peekable();
        running.peek().is_some() && running.all(|db| db.state.error.is_some())
    };
    let given_up = async {
        let signal = signals.repeated().await;
        while !all_are_failing() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Err(interrupted(signal))
    };
    tokio::select! {
        biased;
        closed = service.close() => closed,
        given_up = given_up => given_up,
    }
}

/// Uploads what there is, and returns. One database's failure does not hold back the others.
pub async fn once(mut config: Config, args: Once, signals: &mut Signals) -> Result<()> {
    let mut policy = None;
    for database in config.entries.iter_mut().map(Entry::template_mut) {
        policy = database.settings.maintenance.take();
    }
    let service = start(config, signals).await?;
    // Each database is stopped when it is done, which makes room for one that is queued.
    let mut members = service.daemon.members();
    members.sort_by_key(|member| member.is_queued());
    let uploads = futures::stream::iter(members)
        .map(async |member| {
            member.launched().await;
            let uploaded = upload(&member, args, policy.clone()).await;
            let stopped = service.daemon.stop(&member.path, Duration::ZERO).await;
            uploaded
                .and(stopped.map(drop))
                .during(|| format!("sync database {}", member.path.display()))
        })
        .buffered(DATABASES_AT_ONCE)
        .fold(Ok(()), async |all, one| all.and(one));
    let uploaded = signals.unless_interrupted(uploads).await;
    uploaded.and(close(service, signals).await)?;
    info!("one-shot replication complete");
    Ok(())
}

async fn upload(member: &Member, args: Once, policy: Option<Policy>) -> Result<()> {
    if !member.path.exists() {
        return Err(Error::not_found("no position, waiting for data: the database does not exist"));
    }
    let all = member.replicator()?;
    let uploads = all.0.iter().zip(&member.setups).map(async |(it, setup)| {
        let policy = policy.clone().map(|policy| setup.database.snapshots.apply(policy));
        upload_to(&it.replicator, args, policy).await.map_err(|error| it.named_in(error))
    });
    join_all(uploads).await.into_iter().collect()
}

async fn upload_to(replicator: &Replicator, args: Once, policy: Option<Policy>) -> Result<()> {
    replicator.sync().await?;
    if args.force_snapshot {
        replicator.snapshot().await?;
    }
    match policy {
        Some(policy) if args.enforce_retention => replicator.maintain(policy).await,
        Some(policy) => replicator.bridge_holes(policy).await,
        None => Ok(()),
    }
}
