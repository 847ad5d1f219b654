//! The holder's application, which ends before the lease can pass on.

use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use base::Result;
use base::clock::SharedClock;
use base::sys::process::{send, send_to_group};
use base::sys::signal::{Signal, Signals};
use daemon::Service;
use daemon::exec::CommandLine;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::term::{Cause, Term};

/// How long an application may take to end, while the lease is being renewed.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(50);

pub(super) enum Outcome {
    StepDown(Cause),
    /// With the application's status, if it failed.
    Exit(Result<Option<ExitStatus>>),
}

/// Resolves when the term, or a database, calls for the application to end.
pub(super) async fn cause(term: &Term, service: &Service) -> Cause {
    let (mut halted, mut uploaded) = (pin!(service.halted()), pin!(upload_all(service)));
    let cause = loop {
        let is_asked = match term.verdict() {
            None => false,
            Some(Cause::Asked) => true,
            Some(cause) => break cause,
        };
        tokio::select! {
            biased;
            (db, error) = &mut halted => break Cause::Halted(db, error),
            () = &mut uploaded, if is_asked => break Cause::Asked,
            () = sleep(TICK) => {}
        }
    };
    announce(&cause);
    cause
}

/// The application is not stopped for a hand-over while its commits cannot be uploaded.
async fn upload_all(service: &Service) {
    let mut has_warned = false;
    while let Err(error) = service.sync_all().await {
        if !std::mem::replace(&mut has_warned, true) {
            warn!(%error, "another instance has asked to take over, and must wait for an upload");
        }
        sleep(RETRY_INTERVAL).await;
    }
}

fn announce(cause: &Cause) {
    match cause {
        Cause::Asked => info!("another instance has asked to take over; handing over"),
        Cause::Lapsed => error!("the lease was not renewed in time; stepping down"),
        Cause::Lost(error) => error!(%error, "stepping down"),
        Cause::NotAdmitted(..) | Cause::Halted(..) => {}
    }
}

/// Runs it until it ends, or until `cause` resolves and it has been ended.
pub(super) async fn run(
    command: &CommandLine,
    term: &Term,
    cause: impl Future<Output = Cause>,
    signals: &mut Signals,
    stop: &CancellationToken,
) -> Outcome {
    let (clock, mut cause): (&SharedClock, _) = (&term.clock, pin!(cause));
    let left = |deadline: Duration| deadline.saturating_sub(clock.uptime());
    // The deadline that the watchdog has. It holds while this process is frozen.
    let mut deadline = term.deadline();
    let mut application = match command.spawn(Some(left(deadline))) {
        Ok(application) => application,
        Err(error) => return Outcome::Exit(Err(error)),
    };
    info!(pid = application.group.id, "started the exec process");
    let (mut stopping, mut must_end_by, mut is_killed) = (None, None, false);
    let ended = loop {
        if stopping.is_some() || stop.is_cancelled() {
            must_end_by.get_or_insert_with(|| clock.uptime() + DRAIN_TIME_MAX);
        }
        let is_slow = must_end_by.is_some_and(|limit| left(limit).is_zero());
        if left(deadline).is_zero() || term.lease().is_lost() || is_slow {
            if !std::mem::replace(&mut is_killed, true) {
                warn!("the exec process has not ended in time; killing it");
            }
            send_to_group(application.group.id, Signal::SIGKILL);
        } else if term.deadline() > deadline {
            deadline = term.deadline();
            application.group.limit_to(left(deadline));
        }
        tokio::select! {
            biased;
            cause = &mut cause, if stopping.is_none() => {
                stopping = Some(cause);
                send(application.group.id, Signal::SIGTERM);
            }
            ended = application.attend(signals) => break ended,
            () = sleep(TICK) => {}
        }
    };
    info!("the exec process has ended");
    let was_killed = left(deadline).is_zero() || term.lease().is_lost();
    if timeout(left(deadline), application.group.stop()).await.is_err() {
        send_to_group(application.group.id, Signal::SIGKILL);
        application.group.stop().await;
    }
    match stopping {
        Some(cause) => Outcome::StepDown(cause),
        None if was_killed => Outcome::StepDown(Cause::Lapsed),
        None => Outcome::Exit(ended),
    }
}
