//! Waiting on a condition rather than for a time.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take before it counts as hung, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

const PAUSE_MAX: Duration = Duration::from_millis(50);

/// Returns once `holds` does. `what` completes "waited for …".
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    wait_until_within(PATIENCE, what, holds);
}

#[track_caller]
pub fn wait_until_within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    poll(limit, what, || holds().then_some(()));
}

/// Returns the first value that `look` finds.
#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(PATIENCE, what, look)
}

#[track_caller]
fn poll<T>(limit: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), PAUSE_MAX));
    }
}
