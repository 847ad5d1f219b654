//! `validation.interval`: proving that each replica restores, and mending one that does not.

use std::time::Duration;

use base::mutex::lock;
use base::{Error, Kind, Result};
use engine::verify::{Check, Verdict};
use tracing::{error, info, warn};

use super::Daemon;
use super::members::Member;

/// One database at a time, since each costs a whole restore.
pub async fn run(daemon: Daemon, interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        for member in daemon.members() {
            validate(&daemon, &member).await;
        }
    }
}

async fn validate(daemon: &Daemon, member: &Member) {
    let Some(replicator) = member.replicator().filter(|it| it.state().txid.is_some()) else {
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
        replicator: member.replicator(),
        ..Check::new(setup.database.settings.state_dir.path())
    };
    match engine::verify::verify(&setup.replica, check, &daemon.0.clock).await {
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
