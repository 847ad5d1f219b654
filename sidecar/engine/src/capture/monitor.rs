//! Noticing commits and checkpointing the WAL, whether or not the replica can be reached.
//!
//! A file event comes before SQLite publishes the commit, so after one we look again at growing
//! intervals. A busy database is polled instead, since it would send an event for every frame.

use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error};
use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::checkpoint::Access;
use super::live::{Attachment, Capture};
use super::source::WalStatus;
use super::watch::Watch;

const AFTER_EVENT: Duration = Duration::from_millis(1);
const BACKOFF: u32 = 4;
/// Noting this many frames takes less time than waking a thread does.
const FRAMES_IN_PLACE_MAX: u32 = 128;
/// A second commit may have shared the first one's event, so we look again after this long.
const AFTER_CHANGE: Duration = Duration::from_millis(250);
/// Commits closer together than this make a database busy.
const BUSY_GAP: Duration = Duration::from_millis(100);
const BUSY_POLL: Duration = Duration::from_millis(40);

pub async fn run(capture: &Arc<Capture>) -> Error {
    let interval = capture.settings.monitor_interval;
    let mut monitor = Monitor {
        capture,
        seen: None,
        attachment: Attachment::default(),
        watch: None,
        last_change: None,
    };
    let mut pause = interval;
    let mut woken = false;
    loop {
        pause = match monitor.look().await {
            Found::Busy => BUSY_POLL,
            Found::Change => AFTER_CHANGE,
            Found::Nothing if woken => AFTER_EVENT,
            Found::Nothing => pause.saturating_mul(BACKOFF),
        }
        .min(interval);
        woken = tokio::select! {
            biased;
            () = capture.wake.notified() => true,
            () = sleep(in_step(pause, capture)), if !interval.is_zero() => false,
        };
        if woken {
            sleep(AFTER_EVENT).await;
            // The look that follows covers the events of the rest of the transaction.
            capture.wake.notified().now_or_never();
        }
    }
}

/// All idle databases look at the same moment, so that a thousand of them cost one wake-up.
fn in_step(pause: Duration, capture: &Capture) -> Duration {
    if pause.is_zero() || pause < capture.settings.monitor_interval {
        return pause;
    }
    pause - Duration::from_nanos_u128(capture.clock.uptime().as_nanos() % pause.as_nanos())
}

enum Found {
    Nothing,
    Change,
    Busy,
}

struct Monitor<'a> {
    capture: &'a Arc<Capture>,
    seen: Option<WalStatus>,
    attachment: Attachment,
    watch: Option<Watch>,
    last_change: Option<Instant>,
}

impl Monitor<'_> {
    async fn look(&mut self) -> Found {
        let capture = self.capture;
        let mut found = Found::Nothing;
        let now = capture.wal_status();
        if now.is_none() || now != self.seen {
            let before = self.seen.take();
            let is_small = now
                .zip(before)
                .is_some_and(|(now, before)| now.is_near(&before, FRAMES_IN_PLACE_MAX));
            let captured = if is_small {
                capture.catch_up()
            } else {
                capture.off_thread(Capture::catch_up).await
            };
            let (attachment, status) = match captured {
                Ok(captured) => captured,
                Err(error) if error.has_code(Code::CopyBusy) => return found,
                Err(error) => {
                    capture.subscribers().for_each(|it| it.status.stall(&error));
                    return found;
                }
            };
            if std::mem::replace(&mut self.attachment, attachment) != attachment {
                self.watch = None;
            }
            for subscriber in capture.subscribers() {
                let is_behind = subscriber.status.update(|state| state.behind_since.is_some());
                if is_behind && !capture.settings.monitor_interval.is_zero() {
                    subscriber.changed.notify_one();
                }
            }
            if before.is_none_or(|before| !before.index.same_commit(&status.index)) {
                let earlier = self.last_change.replace(Instant::now());
                let is_busy = earlier.is_some_and(|at| at.elapsed() < BUSY_GAP);
                found = if is_busy { Found::Busy } else { Found::Change };
            }
            self.seen = Some(status);
        }
        if matches!(found, Found::Busy) {
            self.watch = None;
        } else if self.watch.is_none() && capture.settings.is_watched() {
            let wake = capture.wake.clone();
            self.watch = capture
                .off_thread(|capture| {
                    Some(Watch::start(&capture.with(|db| Ok(db.wal_path())).ok()?, wake))
                })
                .await;
        }
        let now = capture.clock.now();
        capture.report(|state| {
            if state.behind_since.is_none() && state.error.is_none() && state.txid.is_some() {
                state.last_sync = Some(now);
            }
        });
        if let Some(seen) = self.seen {
            capture.checkpoint_if_due(seen.index).await;
        }
        found
    }
}
