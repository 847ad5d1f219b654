//! Telling a monitoring service, at intervals, that all is well. Silence is the alarm.

use std::time::Duration;

use jiff::Timestamp;
use tracing::{debug, error};

use crate::config::Heartbeat;
use crate::daemon::Daemon;
use crate::status::DatabaseStatus;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_TIME_MAX: Duration = Duration::from_secs(30);

pub async fn run(daemon: Daemon, Heartbeat { url, interval }: Heartbeat) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if !is_well(&daemon.statuses(), daemon.now(), interval) {
            continue;
        }
        match send(url.expose()).await {
            Ok(()) => debug!("heartbeat sent"),
            Err(error) => error!(%error, "heartbeat ping failed"),
        }
        tokio::time::sleep(interval.saturating_sub(CHECK_INTERVAL)).await;
    }
}

async fn send(url: &url::Url) -> base::Result<()> {
    let failed = |error: reqwest::Error| base::Error::failed(format!("{:?}", error.without_url()));
    let client = store::client_builder(url)?.timeout(REQUEST_TIME_MAX).build().map_err(failed)?;
    let reply = client.get(url.clone()).send().await;
    reply.and_then(reqwest::Response::error_for_status).map(drop).map_err(failed)
}

fn is_well(databases: &[DatabaseStatus], now: Timestamp, interval: Duration) -> bool {
    let is_recent = |time| now.duration_since(time).unsigned_abs() <= interval;
    let mut running = databases.iter().filter(|database| database.running).peekable();
    running.peek().is_some()
        && running.all(|db| db.stall(now).is_none() && db.state.last_sync.is_some_and(is_recent))
}

#[cfg(test)]
mod tests {
    use base::Error;
    use engine::replicator::State;

    use super::*;

    fn database(running: bool, synced_at: Option<i64>) -> DatabaseStatus {
        let last_sync = synced_at.map(|second| Timestamp::from_second(second).unwrap());
        let state = State { last_sync, ..State::default() };
        DatabaseStatus { running, state, ..DatabaseStatus::default() }
    }

    #[test]
    fn all_is_well_only_when_every_running_database_is_current() {
        let now = Timestamp::from_second(100).unwrap();
        let well = |databases: &[DatabaseStatus]| is_well(databases, now, Duration::from_secs(60));
        assert!(well(&[database(true, Some(40)), database(false, None)]));
        assert!(!well(&[database(true, Some(99)), database(true, Some(39))]));
        assert!(!well(&[database(true, None)]));
        assert!(!well(&[database(false, Some(99))]));
        let mut stalled = database(true, Some(99));
        stalled.state.error = Some((now, Error::unavailable("down")));
        assert!(!well(&[stalled]));
    }
}
