//! One replica of a database at one moment, and whether it is in trouble.

use std::path::PathBuf;
use std::time::Duration;

use base::{Error, Kind};
use engine::replicator::State;
use jiff::Timestamp;

use crate::config::format_duration;

/// How long past `sync-interval` a commit may wait before that counts as a stall.
pub const LAG_TOLERANCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct DatabaseStatus {
    pub path: PathBuf,
    /// The replica's name, if the database has several.
    pub replica: Option<String>,
    /// A sync does not wait for it.
    pub is_optional: bool,
    pub running: bool,
    pub state: State,
    pub sync_interval: Duration,
    pub validation: Validation,
}

#[derive(Clone, Debug, Default)]
pub struct Validation {
    pub passed_at: Option<Timestamp>,
    /// Why the latest one did not pass.
    pub error: Option<(Timestamp, Error)>,
    /// How many found the replica broken.
    pub broken_count: u64,
}

impl DatabaseStatus {
    /// Puts the replica's name before words about it, if there are several.
    pub fn named_in(&self, words: String) -> String {
        let is_named = words.contains(": replica ");
        self.replica
            .as_ref()
            .filter(|_| !is_named)
            .map(|name| format!("replica {name}: {words}"))
            .unwrap_or(words)
    }

    /// The age of the oldest commit that the replica lacks.
    pub fn lag(&self, now: Timestamp) -> Duration {
        let age = self.state.behind_since.map(|since| now.duration_since(since));
        age.and_then(|age| age.try_into().ok()).unwrap_or_default()
    }

    /// Why a running database's commits are not safe, if they are not.
    pub fn stall(&self, now: Timestamp) -> Option<String> {
        let damage = self.validation.error.as_ref().filter(|(_, it)| it.kind == Kind::Damaged);
        let lag = self.lag(now);
        let cause = match self.state.error.as_ref().or(damage) {
            _ if !self.running => return None,
            Some((_, error)) => &error.message,
            None if lag <= self.sync_interval + LAG_TOLERANCE => return None,
            None => "an upload has not finished",
        };
        Some(format!("lag {}: {cause}", format_duration(Duration::from_secs(lag.as_secs()))))
    }

    /// A stall, or else a stop, or that the replica has not yet caught up since the start.
    pub fn why_not_replicating(&self, now: Timestamp) -> Option<String> {
        self.stall(now).or_else(|| match (self.running, self.state.last_sync) {
            (false, _) => Some("stopped".into()),
            (true, None) => Some("starting".into()),
            (true, Some(_)) => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_a_long_wait_and_a_broken_replica_are_each_a_stall() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let sync_interval = Duration::from_secs(10);
        let mut db = DatabaseStatus { running: true, sync_interval, ..DatabaseStatus::default() };
        db.state.behind_since = Some(at(100));
        assert_eq!([db.stall(at(50)), db.stall(at(113))], [None, None]);
        assert_eq!(db.stall(at(114)).unwrap(), "lag 14s: an upload has not finished");
        db.validation.error = Some((at(0), Error::failed("no room to check")));
        assert_eq!(db.stall(at(100)), None);
        db.validation.error = Some((at(0), Error::damaged("bad checksum")));
        assert_eq!(db.stall(at(100)).unwrap(), "lag 0s: bad checksum");
        db.state.error = Some((at(101), Error::unavailable("down")));
        assert_eq!(db.stall(at(101)).unwrap(), "lag 1s: down");
    }
}
