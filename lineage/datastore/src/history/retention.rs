//! How long points stay. The setting is in the datastore, so that no checkout can disagree.

use std::time::Duration;

use base::{Error, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::names::{Place, RETENTION};
use crate::Datastore;
use crate::record::decode;

/// Thinning leaves one point for each span of this length.
const THINNED: Duration = Duration::from_hours(1);

/// Both times count from when a point was followed by the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Retention {
    /// Every point stays this long.
    pub all: Duration,
    /// The last point of each hour stays this long.
    pub hourly: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    all_ms: u64,
    hourly_ms: u64,
}

impl From<Stored> for Retention {
    fn from(Stored { all_ms, hourly_ms }: Stored) -> Self {
        Self { all: Duration::from_millis(all_ms), hourly: Duration::from_millis(hourly_ms) }
    }
}

impl From<Retention> for Stored {
    fn from(Retention { all, hourly }: Retention) -> Self {
        Self { all_ms: all.as_millis() as u64, hourly_ms: hourly.as_millis() as u64 }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { all: Duration::from_hours(24), hourly: Duration::from_hours(7 * 24) }
    }
}

impl Retention {
    /// A damaged setting is an error, since the default may be shorter than what it said.
    pub async fn read(datastore: &Datastore) -> Result<Self> {
        let Some(bytes) = datastore.fetch(RETENTION).await? else { return Ok(Self::default()) };
        decode(&bytes).ok_or_else(|| {
            Error::damaged(format!("{RETENTION} in {} is damaged", datastore.root()))
                .with_hint("`swamp-sidecar lineage retention --all 24h --hourly 7d` sets it again")
        })
    }

    pub fn longest(self) -> Duration {
        self.all.max(self.hourly)
    }

    /// No points are made.
    pub fn is_off(self) -> bool {
        self.longest().is_zero()
    }

    /// Whether a point may have expired between two moments.
    pub(super) fn is_sweep_due(self, last: Timestamp, now: Timestamp) -> bool {
        let shortest = [self.all, self.hourly].into_iter().filter(|it| !it.is_zero());
        let period = shortest.fold(THINNED, Duration::min);
        span_of(last, period) != span_of(now, period)
    }

    /// Whether `point` stays, given that `next` followed it `age` ago.
    pub(super) fn keeps(self, point: &Place, next: &Place, age: Duration) -> bool {
        let ends_an_hour = span_of(point.head.time, THINNED) != span_of(next.head.time, THINNED);
        age < self.all || (ends_an_hour && age < self.hourly)
    }
}

fn span_of(time: Timestamp, length: Duration) -> i128 {
    time.as_nanosecond().div_euclid(length.as_nanos() as i128)
}

/// Zero if `time` is later.
pub fn age(time: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(time).try_into().unwrap_or_default()
}
