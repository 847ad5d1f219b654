//! The rules for a writer in the queue: when to look again, when to take the lease, and when to
//! pass over those ahead.
//!
//! A waiter renews nothing. It is taken for dead when the lease stays free although it is first.

use std::time::Duration;

use datastore::Fence;
use jiff::Timestamp;
use tokio::time::Instant;

const POLL_MIN: Duration = Duration::from_millis(10);
const POLL_MAX: Duration = Duration::from_secs(1);
/// The first in line looks this often in the time that a turn takes.
const POLLS_IN_A_TURN: u32 = 10;
const POLL_WHILE_FREE: Duration = Duration::from_millis(250);
/// How long the first in line may leave a free lease alone: one poll, and its round trips.
const GRACE: Duration = Duration::from_secs(2);
/// After each of these, twice as many more are passed over.
const GRACE_STEP: Duration = Duration::from_millis(500);
/// swamp takes no ticket, and polls every 2 s for a minute. So that it finds the lease free, the
/// queue leaves it alone for this long once in each period of the wall clock.
const OPENING: Duration = Duration::from_millis(2500);
const OPENING_PERIOD_SECONDS: i64 = 30;

#[derive(Clone, Copy)]
pub(super) struct Look {
    pub fence: Option<Fence>,
    pub is_free: bool,
    /// How many waiters came earlier.
    pub ahead: usize,
    pub clock: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Take,
    Wait(Duration),
    /// This many at the front are taken for dead.
    PassOver(usize),
}

pub(super) struct Line {
    /// Zero where no swamp writes.
    opening: Duration,
    watch: Option<Watch>,
}

/// What a writer has seen since it came.
struct Watch {
    came: Instant,
    first_fence: Option<Fence>,
    last: Look,
    /// When the lease was last seen to be taken or freed.
    changed: Instant,
    /// How often waiters have been passed over since then.
    passes: u32,
    /// The period in which the writer came, or last saw the lease free.
    period: i64,
    open_until: Instant,
}

impl Line {
    pub fn new(is_shared_with_swamp: bool) -> Self {
        Self { opening: if is_shared_with_swamp { OPENING } else { Duration::ZERO }, watch: None }
    }

    pub fn step(&mut self, look: Look, now: Instant) -> Step {
        let period = look.clock.as_second() / OPENING_PERIOD_SECONDS;
        let watch = self.watch.get_or_insert(Watch {
            came: now,
            first_fence: look.fence,
            last: look,
            changed: now,
            passes: 0,
            period,
            open_until: now,
        });
        let last = std::mem::replace(&mut watch.last, look);
        if (look.fence, look.is_free) != (last.fence, last.is_free) {
            (watch.changed, watch.passes) = (now, 0);
        }
        if look.ahead < last.ahead {
            // One who saw the opening begin earlier has found it over.
            watch.open_until = now;
        }
        if look.is_free && std::mem::replace(&mut watch.period, period) != period {
            watch.open_until = now + self.opening;
        }

        let unchanged = now - watch.changed;
        let number = |fence: Option<Fence>| fence.map_or(0, Fence::get);
        let turns = number(look.fence).saturating_sub(number(watch.first_fence));
        let turn = unchanged.max((now - watch.came) / u32::try_from(turns + 1).unwrap_or(u32::MAX));
        let pause = match u32::try_from(look.ahead).unwrap_or(u32::MAX) {
            0 => turn / POLLS_IN_A_TURN,
            // Half of the time that those ahead will need.
            ahead => (turn / 2).max(POLL_MIN).saturating_mul(ahead),
        };
        let pause = pause.clamp(POLL_MIN, POLL_MAX);
        match look {
            Look { is_free: false, .. } => Step::Wait(pause),
            Look { ahead: 0, .. } if now >= watch.open_until => Step::Take,
            Look { ahead: 0, .. } => Step::Wait(watch.open_until - now),
            Look { ahead, .. } if unchanged >= self.opening + GRACE + GRACE_STEP * watch.passes => {
                watch.passes += 1;
                Step::PassOver(ahead.min(2_usize.saturating_pow(watch.passes - 1)))
            }
            Look { .. } => Step::Wait(pause.min(POLL_WHILE_FREE)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A writer comes at second `came` of the clock, and finds `lease(time)`: the fence, whether it
    /// is free, and how many are ahead. Returns when it takes the lease, and after how many looks.
    fn wait(is_log: bool, came: i64, lease: impl Fn(f64) -> (u64, bool, usize)) -> (f64, u32) {
        let (mut line, start) = (Line::new(is_log), Instant::now());
        let (mut waited, mut passed) = (Duration::ZERO, 0);
        for looks in 1.. {
            let (fence, is_free, ahead) = lease(waited.as_secs_f64());
            let clock = Timestamp::from_second(came).unwrap() + waited;
            let look = Look { fence: fence.try_into().ok(), is_free, ahead: ahead - passed, clock };
            match line.step(look, start + waited) {
                Step::Take => return (waited.as_secs_f64(), looks),
                Step::Wait(pause) => waited += pause,
                Step::PassOver(count) => passed += count,
            }
        }
        unreachable!()
    }

    #[test]
    fn a_free_lease_that_nobody_waits_for_is_taken_at_once() {
        assert_eq!(wait(true, 29, |_| (1, true, 0)), (0.0, 1));
    }

    #[test]
    fn the_last_of_sixteen_is_on_time_after_few_looks_at_any_pace() {
        for turn in [0.05, 0.15, 1.0] {
            let (taken, looks) = wait(false, 0, |time| {
                let done = ((time / turn) as usize).min(15);
                (1 + done.min(14) as u64, done == 15, 14 - done.min(14))
            });
            assert!(taken - 15.0 * turn <= (turn / 8.0).max(0.011), "{turn}: {taken}");
            assert!(looks <= 35, "{turn}: {looks}");
        }
    }

    #[test]
    fn a_long_turn_is_polled_once_a_second() {
        let (taken, looks) = wait(false, 0, |time| (1, time >= 60.0, 0));
        assert!(taken <= 61.0 && looks <= 115, "{taken}, {looks}");
    }

    #[test]
    fn dead_waiters_cost_seconds_however_many_they_are() {
        for (is_log, dead, seconds) in [(false, 1, 2.3), (false, 100, 5.3), (true, 1, 4.8)] {
            let (taken, _) = wait(is_log, 0, |_| (1, true, dead));
            assert!((2.0..=seconds).contains(&taken), "{dead}: {taken}");
        }
    }

    #[test]
    fn a_commit_logs_lease_is_left_free_for_longer_than_swamps_poll_twice_a_minute() {
        let delay = |is_log, came| wait(is_log, came, |time| (1, time >= 1.0, 0)).0 - 1.0;
        let openings = (0..60).filter(|&came| delay(true, came) > 2.25);
        assert_eq!(openings.collect::<Vec<_>>(), [29, 59]);
        assert!((0..60).all(|came| delay(false, came) < 0.11));
    }
}
