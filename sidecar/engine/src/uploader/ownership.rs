//! How we know that nobody else writes the replica.
//!
//! Creating the next TXID proves it, but only for a while: another writer's retention frees old
//! names, and a create at a freed name succeeds. So a proof goes stale, and a listing renews it.
//! All times are uptimes, which count suspend, taken when the request was sent.

use std::collections::VecDeque;
use std::time::Duration;

use base::{Code, Error, Txid};

/// We assume that no other writer keeps level 0 files for less than twice this, or less than we do.
const PROOF_LIFE_MAX: Duration = Duration::from_secs(30);

/// The default `l0-retention`: how long another writer is likely to keep a name taken.
const LAPSE: Duration = Duration::from_mins(5);

pub struct Ownership {
    life: Duration,
    proved: Option<Duration>,
    listed: Option<Duration>,
    /// When each recent TXID was first seen, oldest first.
    sightings: VecDeque<(Txid, Duration)>,
}

impl Ownership {
    /// A retention of zero keeps level 0 for ever.
    pub fn new(l0_retention: Duration) -> Self {
        let life = if l0_retention.is_zero() {
            PROOF_LIFE_MAX
        } else {
            PROOF_LIFE_MAX.min(l0_retention / 2)
        };
        Self { life, proved: None, listed: None, sightings: VecDeque::new() }
    }

    pub fn is_young(&self, then: Option<Duration>, now: Duration) -> bool {
        then.is_some_and(|then| now.saturating_sub(then) < self.life)
    }

    pub fn is_fresh(&self, now: Duration) -> bool {
        self.is_young(self.proved, now)
    }

    /// Whether the last proof is so old that a listing must come before an upload, not beside it.
    pub fn has_lapsed(&self, now: Duration) -> bool {
        self.proved.is_some_and(|then| now.saturating_sub(then) >= LAPSE)
    }

    /// A listing also notices lost files, so one is due now and then even under fresh proofs.
    pub fn listing_is_due(&self, now: Duration) -> bool {
        !self.is_young(self.listed, now)
    }

    pub fn listed(&mut self, sent: Duration) {
        (self.listed, self.proved) = (Some(sent), Some(sent));
    }

    pub fn saw(&mut self, newest: Txid, now: Duration) {
        if self.sightings.back().is_none_or(|&(last, _)| last < newest) {
            self.sightings.push_back((newest, now));
        }
        while self.sightings.get(1).is_some_and(|&(_, at)| !self.is_young(Some(at), now)) {
            self.sightings.pop_front();
        }
    }

    /// How long another writer's proof may still rest on this TXID's name being taken. A file's
    /// age by the wall clock does not settle that: ours may be ahead of the one that dated it.
    pub fn wait_before_freeing(&self, txid: Txid, now: Duration) -> Duration {
        let seen = self.sightings.iter().find(|&&(newest, _)| newest >= txid);
        self.life.saturating_sub(seen.map_or(Duration::ZERO, |&(_, at)| now.saturating_sub(at)))
    }

    /// Whether a create that was answered at `now` is a proof.
    pub fn created(&mut self, sent: Duration, now: Duration) -> bool {
        let proves = self.is_fresh(now);
        if proves {
            self.proved = self.proved.max(Some(sent));
        }
        proves
    }
}

pub fn other_writer(txid: Txid) -> Error {
    Error::of(Code::ReplicaHasAnotherWriter, format!(
        "another writer has put TXID {txid} in the replica; commits since the last acknowledgement are only in the local database"
    ))
    .with_hint("give each database a replica path of its own; to take this one back, stop the other writer, then run `restore -force` or pass -allow-bury")
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn a_create_is_a_proof_only_if_answered_while_the_last_proof_is_young() {
        let mut ownership = Ownership::new(at(300));
        assert!(!ownership.created(at(0), at(0)));
        ownership.listed(at(0));
        assert!(ownership.created(at(20), at(29)));
        assert!(ownership.is_fresh(at(49)) && ownership.listing_is_due(at(30)));
        assert!(!ownership.created(at(21), at(50)), "a reply that came after a long pause");
        assert!(!ownership.is_fresh(at(50)));
    }

    #[test]
    fn a_name_is_freed_only_when_it_has_been_seen_for_the_life_of_a_proof() {
        let txid = |value| Txid::new(value).unwrap();
        let mut ownership = Ownership::new(at(300));
        for (newest, now) in [(5, 100), (6, 110), (7, 145)] {
            ownership.saw(txid(newest), at(now));
        }
        let waits = [4, 6, 7, 8].map(|value| ownership.wait_before_freeing(txid(value), at(150)));
        assert_eq!(waits, [0, 0, 25, 30].map(at));
    }

    #[test]
    fn a_short_retention_shortens_the_proof() {
        let mut ownership = Ownership::new(at(4));
        ownership.listed(at(10));
        assert!(ownership.is_fresh(at(11)) && !ownership.is_fresh(at(12)));
    }
}
