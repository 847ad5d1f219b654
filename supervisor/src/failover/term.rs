//! One holder's time with the lease: what it may write, and when its application must end.
//!
//! The lease is listed before each write to a replica, and again between an upload and its
//! acknowledgement. A successor creates its fence before it reads the replica, so it finds all that
//! was acknowledged. A write that has passed its check can still land late, which no bucket can
//! prevent. The successor's claim has taken the name of a late upload, and a late compaction or
//! deletion only concerns states that both share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use base::clock::SharedClock;
use base::{Code, Error, Kind, Result};
use datastore::Fence;
use datastore::lease::Lease;
use datastore::queue::Ticket;
use futures::FutureExt;
use store::{Entry, SharedStore, Warden};
use tokio::sync::Mutex;

use super::place::Note;

/// The share of the TTL after which an application is asked to end, if the lease was not renewed.
const STOP_AFTER: f64 = 0.7;
/// The same for killing it. The rest is for the kill to take effect, and for clocks that drift.
const KILL_AFTER: f64 = 0.9;

/// Why a holder becomes a standby.
#[derive(Clone, Debug)]
pub enum Cause {
    /// Another instance wants to take over.
    Asked,
    /// The lease was not renewed in time.
    Lapsed,
    Lost(Error),
    /// This database was not admitted, so the application was not started.
    NotAdmitted(PathBuf, Error),
    /// This database is no longer replicated.
    Halted(PathBuf, Error),
}

pub struct Term {
    pub(super) permits: Arc<Permits>,
    pub(super) fence: Fence,
    /// With which this instance had asked. It may be stored late.
    pub(super) ticket: Option<Ticket>,
    pub(super) clock: SharedClock,
}

impl Term {
    pub(super) fn lease(&self) -> &Lease {
        &self.permits.lease
    }

    pub fn fence(&self) -> Fence {
        self.fence
    }

    /// For the settings of every replicator.
    pub fn warden(&self) -> Arc<dyn Warden> {
        self.permits.clone()
    }

    /// Tells the standbys a number that changes whenever a replica does. None asks to take over before
    /// the first report, which must wait until the application runs and every database has a replica.
    pub fn report(&self, progress: u64) {
        self.lease().report(progress);
    }

    /// The uptime by which the application must be dead, unless the lease is renewed.
    pub fn deadline(&self) -> Duration {
        self.after(KILL_AFTER)
    }

    fn after(&self, share: f64) -> Duration {
        self.lease().unbroken_since() + self.lease().state().ttl().mul_f64(share)
    }

    /// Whether a holder whose last upload has failed so must keep the lease, and start its application
    /// again. Nothing forces a hand-over, so it must lose nothing that another try could save.
    pub fn goes_on(&self, cause: &Cause, failure: &Error) -> bool {
        let may_pass = !matches!(failure.kind, Kind::Refused | Kind::Damaged);
        let is_sound = matches!(self.verdict(), None | Some(Cause::Asked));
        matches!(cause, Cause::Asked) && may_pass && is_sound
    }

    /// Why the application must end now, if it must. It sends no request.
    pub fn verdict(&self) -> Option<Cause> {
        let asks = |ticket: &Ticket| ticket.came_under(self.fence) && Some(*ticket) != self.ticket;
        if let Some(error) = self.lease().lost().now_or_never() {
            Some(Cause::Lost(error))
        } else if self.clock.uptime() >= self.after(STOP_AFTER) {
            Some(Cause::Lapsed)
        } else {
            self.lease().waiters().tickets().iter().any(asks).then_some(Cause::Asked)
        }
    }
}

/// Checks the lease for any number of callers at a time.
pub(super) struct Permits {
    lease: Lease,
    note: Note,
    begun: AtomicU64,
    /// The number of the last check, and its outcome. It is locked during a check.
    last: Mutex<(u64, Result<()>)>,
}

impl Permits {
    pub fn new(lease: Lease, note: Note) -> Arc<Self> {
        Arc::new(Self { lease, note, begun: AtomicU64::new(0), last: Mutex::new((0, Ok(()))) })
    }
}

#[async_trait]
impl Warden for Permits {
    async fn permit(&self) -> Result<()> {
        if self.lease.has_ended() {
            return Err(Error::unavailable("the lease is released").with_code(Code::WriterFenced));
        }
        // A check that had begun before this call proves nothing about it.
        let too_early = self.begun.load(SeqCst);
        let mut last = self.last.lock().await;
        if last.0 <= too_early {
            let number = self.begun.fetch_add(1, SeqCst) + 1;
            *last = (number, self.lease.check().await);
        }
        last.1.clone()
    }

    fn holds_lease(&self) -> bool {
        true
    }

    /// Each database of a directory gets its note when it is first replicated.
    async fn listed(&self, store: &SharedStore, prefix: &str, entries: &[Entry]) -> Result<()> {
        if prefix.is_empty() && !Note::is_among(entries) {
            self.permit().await?;
            self.note.leave_in(store).await?;
        }
        Ok(())
    }
}
