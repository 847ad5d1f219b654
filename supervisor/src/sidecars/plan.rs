//! The decision table: start, reuse, wait, replace or refuse.

use std::time::Duration;

use datastore::Fence;

use super::presence::Owner;

/// A sidecar answers on its socket even during an upload, so this much silence means that it hangs.
pub const FROZEN_AFTER: Duration = Duration::from_secs(3);
/// How long an unverified holder of the lock gets to write its presence.
const UNVERIFIED_WAIT: Duration = Duration::from_secs(15);
/// A command that tests the lock holds it for a moment. With a record from before a reboot, that
/// looks like another machine's sidecar.
const STRANGER_WAIT: Duration = Duration::from_millis(250);

/// Who holds `supervisor.lock`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    Nobody,
    Stranger,
    Unverified,
    Ours { lineage: Fence, marked: bool, same_config: bool, answer: Answer },
}

impl From<&Owner> for Observation {
    fn from(not_ours: &Owner) -> Self {
        if matches!(not_ours, Owner::Other(_)) { Self::Stranger } else { Self::Unverified }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Silent,
    Ready,
    /// It runs a binary that has since been replaced.
    OtherBuild,
    /// Its environment leads to another service than the caller's does.
    OtherRoute,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Start,
    Reuse,
    Wait,
    Replace(Reason),
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Marked,
    Lineage,
    Config,
    Upgrade,
    Frozen,
}

/// `waited` is how long the same holder has been seen.
pub fn plan(seen: Observation, wanted: Fence, waited: Duration) -> Plan {
    use Observation::{Nobody, Ours, Stranger, Unverified};
    match seen {
        Nobody => Plan::Start,
        _ if is_refused(seen, waited) => Plan::Refuse,
        Stranger | Unverified => Plan::Wait,
        Ours { marked: true, .. } => Plan::Replace(Reason::Marked),
        Ours { lineage, .. } if lineage != wanted => Plan::Replace(Reason::Lineage),
        Ours { same_config: false, .. } | Ours { answer: Answer::OtherRoute, .. } => {
            Plan::Replace(Reason::Config)
        }
        Ours { answer: Answer::OtherBuild, .. } => Plan::Replace(Reason::Upgrade),
        Ours { answer: Answer::Ready, .. } => Plan::Reuse,
        Ours { .. } if waited >= FROZEN_AFTER => Plan::Replace(Reason::Frozen),
        Ours { .. } => Plan::Wait,
    }
}

/// Whether the holder of the lock is, after that wait, known not to be ours.
pub fn is_refused(seen: Observation, waited: Duration) -> bool {
    match seen {
        Observation::Stranger => waited >= STRANGER_WAIT,
        Observation::Unverified => waited >= UNVERIFIED_WAIT,
        Observation::Nobody | Observation::Ours { .. } => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const WANTED: Fence = Fence::FIRST;

    fn ours(lineage: u64, marked: bool, same_config: bool, answer: Answer) -> Observation {
        Observation::Ours { lineage: lineage.try_into().unwrap(), marked, same_config, answer }
    }

    #[test]
    fn the_decision_table() {
        for (seen, waited_ms, expected) in [
            (Observation::Nobody, 0, Plan::Start),
            (Observation::Stranger, 0, Plan::Wait),
            (Observation::Stranger, 250, Plan::Refuse),
            (Observation::Unverified, 14_999, Plan::Wait),
            (Observation::Unverified, 15_000, Plan::Refuse),
            (ours(2, true, false, Answer::Ready), 0, Plan::Replace(Reason::Marked)),
            (ours(2, false, false, Answer::Ready), 0, Plan::Replace(Reason::Lineage)),
            (ours(1, false, false, Answer::Ready), 0, Plan::Replace(Reason::Config)),
            (ours(1, false, true, Answer::OtherRoute), 0, Plan::Replace(Reason::Config)),
            (ours(1, false, true, Answer::OtherBuild), 0, Plan::Replace(Reason::Upgrade)),
            (ours(1, false, true, Answer::Ready), 60_000, Plan::Reuse),
            (ours(1, false, true, Answer::Silent), 2_999, Plan::Wait),
            (ours(1, false, true, Answer::Silent), 3_000, Plan::Replace(Reason::Frozen)),
        ] {
            assert_eq!(plan(seen, WANTED, Duration::from_millis(waited_ms)), expected, "{seen:?}");
        }
    }

    fn observation() -> impl Strategy<Value = Observation> {
        let answers = vec![Answer::Silent, Answer::Ready, Answer::OtherBuild, Answer::OtherRoute];
        prop_oneof![
            select(vec![Observation::Nobody, Observation::Stranger, Observation::Unverified]),
            (1..3u64, any::<bool>(), any::<bool>(), select(answers))
                .prop_map(|(lineage, marked, same, answer)| ours(lineage, marked, same, answer)),
        ]
    }

    proptest! {
        #[test]
        fn only_ours_is_touched_and_no_wait_is_endless(seen in observation(), waited_ms in 0..30_000u64) {
            let found = plan(seen, WANTED, Duration::from_millis(waited_ms));
            prop_assert_eq!(found == Plan::Reuse, seen == ours(1, false, true, Answer::Ready));
            prop_assert_eq!(found == Plan::Start, seen == Observation::Nobody);
            if matches!(found, Plan::Replace(_)) {
                prop_assert!(matches!(seen, Observation::Ours { .. }), "{:?} was replaced", seen);
            }
            prop_assert!(found != Plan::Wait || waited_ms < 15_000);
        }
    }
}
