//! The last upload of a database.

use std::path::Path;
use std::time::Duration;

use base::{Code, Error, Kind, Result, Txid};
use engine::replicator::Replicator;
use tracing::debug;

use crate::config::{FinalSync, format_duration};

/// Tries until the replica has every commit or the time is up. `None` means no database.
pub async fn finish(replicator: &Replicator, db: &Path, how: FinalSync) -> Result<Option<Txid>> {
    let patiently = async {
        while db.exists() {
            match replicator.sync().await {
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

pub fn timed_out(replicator: &Replicator, limit: Duration) -> Error {
    let late = format!("no upload finished in {}", format_duration(limit));
    match replicator.state().error {
        Some((_, cause)) => cause.during(late),
        None => Error::of(Code::SyncTimedOut, late),
    }
}
