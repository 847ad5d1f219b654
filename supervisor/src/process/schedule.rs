//! When the replica is checked: swamp's schedule, as a pure function.

use std::time::Duration;

use base::Txid;

/// A sound replica whose head has moved on is checked again after this long.
pub const INTERVAL_DEFAULT: Duration = Duration::from_hours(4);
const RETRY_AFTER: Duration = Duration::from_mins(10);

/// What has been published and verified in the sidecar's lineage.
#[derive(Clone, Copy, Debug)]
pub struct History {
    /// The head, as `copy.json` has it.
    pub head: Txid,
    pub verdict: Option<Checked>,
    /// The TXID of the newest snapshot.
    pub snapshot: Option<Txid>,
    /// The TXID and the age of the last check that reached no verdict.
    pub attempt: Option<(Txid, Duration)>,
    /// The sidecar is about to exit.
    pub idle: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Checked {
    pub txid: Txid,
    pub snapshot: Option<Txid>,
    pub age: Duration,
}

pub fn is_due(seen: &History, interval: Duration) -> bool {
    let is_held_back = seen.attempt.is_some_and(|(txid, age)| match seen.idle {
        true => txid == seen.head,
        false => age < RETRY_AFTER,
    });
    let is_triggered = seen.verdict.is_none_or(|last| {
        let has_new_snapshot = seen.snapshot > last.snapshot && seen.snapshot <= Some(seen.head);
        last.txid < seen.head && (has_new_snapshot || last.age >= interval)
    });
    is_triggered && !is_held_back
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swamps_schedule() {
        let txid = |number| Txid::new(number).unwrap();
        let checked = |at, minutes| {
            Some(Checked {
                txid: txid(at),
                snapshot: Txid::new(1),
                age: Duration::from_mins(minutes),
            })
        };
        let tried = |at, minutes| Some((txid(at), Duration::from_mins(minutes)));
        for (verdict, snapshot, attempt, idle, expected) in [
            (None, 1, None, false, true),
            (checked(9, 999), 8, None, true, false),
            (checked(5, 239), 1, None, true, false),
            (checked(5, 240), 1, None, false, true),
            (checked(5, 0), 9, None, false, true),
            (checked(5, 0), 10, None, false, false),
            (None, 1, tried(8, 9), false, false),
            (None, 1, tried(9, 10), false, true),
            (None, 1, tried(8, 0), true, true),
            (None, 1, tried(9, 99), true, false),
        ] {
            let seen =
                History { head: txid(9), verdict, snapshot: Txid::new(snapshot), attempt, idle };
            assert_eq!(is_due(&seen, INTERVAL_DEFAULT), expected, "{seen:?}");
        }
    }
}
