//! The last upload of a database.

use std::path::Path;
use std::time::Duration;

use base::{Code, Error, Kind, Result, Txid};
use engine::replicator::Replicator;
use futures::future::join_all;
use tracing::{debug, warn};

use crate::config::FinalSync;
use crate::replicators::{Named, Replicators, timed_out};

/// How long the one last upload to a replica that is not waited for may take.
const UNAWAITED_TIME_MAX: Duration = Duration::from_secs(5);

/// Fails unless every replica that is waited for has every commit. The TXID is that of the first of
/// those, and `None` means no database.
pub async fn finish(all: &Replicators, db: &Path, how: FinalSync) -> Result<Option<Txid>> {
    let finishes = all.0.iter().map(|it| async move {
        if !it.is_waited_for {
            try_once(it, db, how).await;
            return None;
        }
        Some(persist(&it.replicator, db, how).await.map_err(|error| it.named_in(error)))
    });
    let txids: Vec<_> = join_all(finishes).await.into_iter().flatten().collect::<Result<_>>()?;
    Ok(txids[0])
}

/// A replica that is failing already is not tried.
async fn try_once(Named { name, replicator, .. }: &Named, db: &Path, how: FinalSync) {
    let limit =
        if how.timeout.is_zero() { Duration::MAX } else { how.timeout }.min(UNAWAITED_TIME_MAX);
    let failure: Option<Error> = match replicator.state().error.filter(|_| db.exists()) {
        Some((_, error)) => Some(error),
        None => match tokio::time::timeout(limit, replicator.stop()).await {
            Ok(stopped) => stopped.err(),
            Err(_) => Some(timed_out(replicator, limit)),
        },
    };
    replicator.abandon().await;
    if let Some(error) = failure {
        warn!(db = %db.display(), replica = name, %error, "a replica that is not waited for may lack the newest commits");
    }
}

/// Tries until the replica has every commit or the time is up. `None` means no database.
async fn persist(replicator: &Replicator, db: &Path, how: FinalSync) -> Result<Option<Txid>> {
    let patiently = async {
        while db.exists() {
            match replicator.sync().await {
                Err(error) if error.has_code(Code::WriterFenced) => break,
                Err(error) if !matches!(error.kind, Kind::Refused | Kind::Damaged) => {
                    debug!(db = %db.display(), %error, "retrying the final sync");
                }
                _ => break,
            }
            tokio::time::sleep(how.interval).await;
        }
        replicator.stop().await
    };
    let outcome = if how.timeout.is_zero() {
        replicator.stop().await
    } else {
        let outcome = tokio::time::timeout(how.timeout, patiently).await;
        outcome.unwrap_or_else(|_| Err(timed_out(replicator, how.timeout)))
    };
    outcome.map_err(|error| error.during("stopped, but the replica may lack the newest commits"))
}
