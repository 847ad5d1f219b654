//! `validation.interval`: proving that each replica restores, and mending one that does not.

use std::time::Duration;

use base::mutex::lock;
use base::{Error, Kind, Result};
use engine::replicator::Replicator;
use engine::verify::{self, Check, Verdict};
use jiff::Timestamp;
use tracing::{error, info, warn};

use crate::daemon::Daemon;
use crate::member::Setup;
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
            let Ok(all) = member.replicator() else { continue };
            for (setup, it) in member.setups.iter().zip(all.0.iter()) {
                let is_due = is_due(&lock(&setup.validation), interval, daemon.now());
                if is_due && it.replicator.state().last_sync.is_some() {
                    validate(&daemon, setup, &it.replicator).await;
                }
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

async fn validate(daemon: &Daemon, setup: &Setup, replicator: &Replicator) {
    let (db, replica) = (setup.database.settings.db.display(), setup.database.name.as_deref());
    let mut outcome = verify(daemon, setup, replicator).await;
    if let Err(error @ Error { kind: Kind::Damaged, .. }) = &outcome {
        error!(%db, replica, %error, "replica is broken; repairing it from the database");
        lock(&setup.validation).broken_count += 1;
        lock(&setup.validation).error = Some((daemon.now(), error.clone()));
        match replicator.repair().await {
            Ok(txid) => {
                info!(%db, replica, %txid, "replica repaired");
                outcome = verify(daemon, setup, replicator).await;
            }
            Err(error) => error!(%db, replica, %error, "repair failed"),
        }
    }
    let mut validation = lock(&setup.validation);
    match outcome {
        Ok(()) => {
            info!(%db, replica, "validation passed");
            (validation.passed_at, validation.error) = (Some(daemon.now()), None);
        }
        Err(error) => {
            warn!(%db, replica, %error, "validation failed");
            validation.error = Some((daemon.now(), error));
        }
    }
}

/// The error is `Kind::Damaged` exactly when the replica needs a repair.
async fn verify(daemon: &Daemon, setup: &Setup, replicator: &Replicator) -> Result<()> {
    let db = &setup.database.settings.db;
    let check = Check {
        live: Some(db.clone()),
        replicator: Some(replicator.clone()),
        ..Check::new(setup.database.settings.state_dir.path())
    };
    match verify::verify(&setup.replica, check, &daemon.clock).await {
        Verdict::Sound(_) => Ok(()),
        Verdict::Flawed(_, error) => {
            warn!(db = %db.display(), replica = setup.database.name, %error, "the replica restores, around a damaged file");
            Ok(())
        }
        Verdict::Broken(error) => Err(Error { kind: Kind::Damaged, ..error }),
        Verdict::Differs(error) | Verdict::Unchecked(error) => {
            Err(Error { kind: Kind::Failed, ..error })
        }
    }
}
