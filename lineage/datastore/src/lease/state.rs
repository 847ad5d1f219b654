//! Reading the lease from the bucket, and judging whether it may be taken.

use std::fmt::{self, Display};
use std::time::Duration;

use base::{Code, Result, printable};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::TTL;
use super::keys::{Key, Listing, list};
use crate::holder::Machine;
use crate::record::{Heartbeat, LeaseRecord, decode, stamp};
use crate::{Datastore, Fence};

/// How far two machines' clocks may differ before one takes the other's lease early.
const GRACE: Duration = Duration::from_secs(10);
const LEGACY_LOCK_KEY: &str = "_control/writer.lock";

/// The lease at the highest fence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseState {
    pub fence: Fence,
    pub released: bool,
    /// `None` if it is unreadable, or was not read because the lease is released.
    pub record: Option<LeaseRecord>,
    /// The time of a heartbeat that belongs to the record.
    pub renewed_at: Option<Timestamp>,
    /// What that heartbeat [reports](super::Lease::report).
    pub progress: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseStatus {
    Held,
    Released,
    HolderGone,
    Expired,
}

impl LeaseState {
    pub(super) fn taken(record: &LeaseRecord) -> Self {
        Self {
            fence: record.fence,
            released: false,
            record: Some(record.clone()),
            renewed_at: None,
            progress: None,
        }
    }

    /// Takes a heartbeat in place of the last one, if it belongs to the record.
    pub(super) fn with_heartbeat(self, heartbeat: Option<Heartbeat>) -> Self {
        let heartbeat = heartbeat.filter(|beat| {
            beat.fence == self.fence && self.record.as_ref().is_none_or(|it| it.nonce == beat.nonce)
        });
        let renewed_at = heartbeat.as_ref().map(|beat| beat.renewed_at);
        Self { renewed_at, progress: heartbeat.and_then(|beat| beat.progress), ..self }
    }

    pub fn ttl(&self) -> Duration {
        self.record.as_ref().map_or(TTL, |record| Duration::from_millis(record.ttl_ms))
    }

    pub fn status(&self, machine: &dyn Machine, now: Timestamp) -> LeaseStatus {
        let gone = |record: &LeaseRecord| machine.is_gone(&record.holder, self.fence);
        self.judge(self.record.as_ref().is_some_and(gone), now)
    }

    fn judge(&self, holder_gone: bool, now: Timestamp) -> LeaseStatus {
        if self.released {
            LeaseStatus::Released
        } else if holder_gone {
            LeaseStatus::HolderGone
        } else if self.expires_at().is_some_and(|end| now <= end) {
            LeaseStatus::Held
        } else {
            LeaseStatus::Expired
        }
    }

    /// When another writer may take it, unless it is renewed.
    pub fn expires_at(&self) -> Option<Timestamp> {
        Some(self.last_seen()?.checked_add(self.ttl() + GRACE).unwrap_or(Timestamp::MAX))
    }

    /// When the lease was taken or last renewed.
    pub fn last_seen(&self) -> Option<Timestamp> {
        self.record.as_ref().map(|record| record.acquired_at).max(self.renewed_at)
    }
}

/// Names the holder, with control characters escaped.
impl Display for LeaseState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(LeaseRecord { holder, acquired_at, .. }) = &self.record else {
            return write!(f, "an unknown writer (fence {})", self.fence);
        };
        let (name, since) = (printable(&holder.holder), stamp(*acquired_at));
        write!(f, "{name} (pid {}, fence {}, since {since})", holder.pid, self.fence)
    }
}

fn within(since: Timestamp, span: Duration, now: Timestamp) -> bool {
    now.duration_since(since).as_millis() <= span.as_millis() as i128
}

/// The lock that older swamps take on a folder. It has no process identity.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LegacyLock {
    hostname: String,
    pid: u32,
    acquired_at: Timestamp,
    ttl_ms: u64,
}

/// `None` if nobody has ever written.
pub async fn read(datastore: &Datastore) -> Result<Option<LeaseState>> {
    read_listed(datastore, &list(datastore).await?).await
}

pub async fn read_listed(datastore: &Datastore, listing: &Listing) -> Result<Option<LeaseState>> {
    let Some(fence) = listing.highest() else { return Ok(None) };
    let released = !listing.is_unreleased();
    let (record, heartbeat) = tokio::try_join!(
        biased;
        lease_part::<LeaseRecord>(datastore, (!released).then(|| Key::Fence.at(datastore, fence))),
        lease_part::<Heartbeat>(datastore, (!released).then(|| Key::Heartbeat.at(datastore, fence))),
    )?;
    let record = record.filter(|record| record.fence == fence);
    let unrenewed = LeaseState { fence, released, record, renewed_at: None, progress: None };
    Ok(Some(unrenewed.with_heartbeat(heartbeat)))
}

pub(super) async fn lease_part<T: DeserializeOwned>(
    datastore: &Datastore,
    key: Option<String>,
) -> Result<Option<T>> {
    let Some(key) = key else { return Ok(None) };
    match datastore.fetch(&key).await {
        Err(error) if error.has_code(Code::BucketRecordTooLarge) => Ok(None),
        found => Ok(found?.and_then(|bytes| decode(&bytes))),
    }
}

/// Who blocks the lease with swamp's legacy lock, if anybody does.
pub(super) async fn legacy_holder(
    datastore: &Datastore,
    machine: &dyn Machine,
) -> Result<Option<String>> {
    if datastore.records().capabilities().remote {
        return Ok(None);
    }
    let Some(bytes) = datastore.fetch(LEGACY_LOCK_KEY).await? else { return Ok(None) };
    let Some(lock) = decode::<LegacyLock>(&bytes) else {
        return Ok(Some(format!("an older swamp, whose {LEGACY_LOCK_KEY} is unreadable")));
    };
    let live =
        within(lock.acquired_at, Duration::from_millis(lock.ttl_ms), datastore.clock().now())
            && machine.may_be_running(&lock.hostname, lock.pid);
    let (host, pid) = (printable(&lock.hostname), lock.pid);
    Ok(live.then(|| format!("an older swamp on {host} (pid {pid}, {LEGACY_LOCK_KEY})")))
}

#[cfg(test)]
mod tests {
    use super::LeaseStatus::*;
    use super::*;
    use crate::holder::Holder;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn state(ttl_ms: Option<u64>, renewed: Option<i64>) -> LeaseState {
        let record = ttl_ms.map(|ttl_ms| LeaseRecord {
            holder: Holder { holder: "a@b".into(), hostname: "b".into(), pid: 1, process: None },
            fence: Fence::FIRST,
            nonce: "n".into(),
            ttl_ms,
            acquired_at: at(100),
            after_release: None,
        });
        let renewed_at = renewed.map(at);
        LeaseState { fence: Fence::FIRST, released: false, record, renewed_at, progress: None }
    }

    #[test]
    fn the_lease_table() {
        for (ttl_ms, renewed, gone, now, status) in [
            (Some(15_000), None, false, 125, Held),
            (Some(15_000), None, false, 126, Expired),
            (Some(15_000), Some(120), false, 145, Held),
            (Some(15_000), Some(120), false, 146, Expired),
            (Some(15_000), Some(50), false, 125, Held),
            (Some(15_000), None, false, 0, Held),
            (Some(u64::MAX), None, false, 1 << 30, Held),
            (Some(15_000), None, true, 100, HolderGone),
            (None, None, false, 100, Expired),
            (None, Some(100), false, 140, Held),
            (None, Some(100), false, 141, Expired),
        ] {
            let state = state(ttl_ms, renewed);
            assert_eq!(state.judge(gone, at(now)), status, "{state:?} at {now}");
            assert_eq!(LeaseState { released: true, ..state }.judge(gone, at(now)), Released);
        }
    }
}
