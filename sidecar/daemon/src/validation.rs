//! `validation.interval`: proving that each replica restores, and mending one that does not.

use std::time::Duration;

use base::mutex::lock;
use base::{Error, Kind, Result};
use engine::verify::{self, Check, Verdict};
use jiff::Timestamp;
use tracing::{error, info, warn};

use crate::daemon::Daemon;
use crate::member::Member;
use crate::status::Validation;

/// A validation that did not pass is repeated after this long at most.
const RETRY_AFTER: Duration = Duration::from_hours(1);

/// One database at a time, since each costs a whole restore.
pub async fn run(daemon: Daemon, interval: Duration) {
    // The first pause also keeps a validation that is overdue out of the way of the start.
    let pause = (interval / 20).clamp(Duration::from_millis(50), Duration::from_mins(1));
    loop {
        tokio::time::sleep(pause).await;
        for member in daemon.members() {
            if is_due(&member.status().validation, interval, daemon.now()) {
                validate(&daemon, &member).await;
            }
        }
    }
}

/// A time in the future was taken from a wrong clock, and says nothing.
fn is_due(last: &Validation, interval: Duration, now: Timestamp) -> bool {
    let is_within =
        |time, span| Duration::try_from(now.duration_since(time)).is_ok_and(|age| age < span);
    match &last.error {
        Some((failed_at, _)) => !is_within(*failed_at, interval.min(RETRY_AFTER)),
        None => !last.passed_at.is_some_and(|time| is_within(time, interval)),
    }
}

async fn validate(daemon: &Daemon, member: &Member) {
    let Some(replicator) = member.replicator().ok().filter(|it| it.state().last_sync.is_some())
    else {
        return;
    };
    let db = member.path.display();
    let mut outcome = verify(daemon, member).await;
    if let Err(error @ Error { kind: Kind::Damaged, .. }) = &outcome {
        error!(%db, %error, "replica is broken; repairing it from the database");
        lock(&member.validation).broken_count += 1;
        lock(&member.validation).error = Some((daemon.now(), error.clone()));
        match replicator.repair().await {
            Ok(txid) => {
                info!(%db, %txid, "replica repaired");
                outcome = verify(daemon, member).await;
            }
            Err(error) => error!(%db, %error, "repair failed"),
        }
    }
    let mut validation = lock(&member.validation);
    match outcome {
        Ok(()) => {
            info!(%db, "validation passed");
            (validation.passed_at, validation.error) = (Some(daemon.now()), None);
        }
        Err(error) => {
            warn!(%db, %error, "validation failed");
            validation.error = Some((daemon.now(), error));
        }
    }
}

/// The error is `Kind::Damaged` exactly when the replica needs a repair.
async fn verify(daemon: &Daemon, member: &Member) -> Result<()> {
    let setup = member.setup()?;
    let check = Check {
        live: Some(member.path.clone()),
        replicator: member.replicator().ok(),
        ..Check::new(setup.database.settings.state_dir.path())
    };
    match verify::verify(&setup.replica, check, &daemon.clock).await {
        Verdict::Sound(_) => Ok(()),
        Verdict::Flawed(_, error) => {
            warn!(db = %member.path.display(), %error, "the replica restores, around a damaged file");
            Ok(())
        }
        Verdict::Broken(error) => Err(Error { kind: Kind::Damaged, ..error }),
        Verdict::Differs(error) | Verdict::Unchecked(error) => {
            Err(Error { kind: Kind::Failed, ..error })
        }
    }
}
