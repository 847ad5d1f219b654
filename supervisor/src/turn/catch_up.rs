//! Bringing the copy to the current head, for a reader and a writer alike.

use base::lock::FileLock;
use base::{Code, Error, Kind, Result};
use datastore::copy::Local;
use datastore::decide::{Freshness, freshness};
use datastore::state::{self, DatastoreState, StateCache};
use datastore::update::Update;

use super::Checkout;
use super::wait::Waiter;

/// How often a restore starts over because its lineage was collected, or its copy moved, under it.
const ATTEMPTS_MAX: usize = 10;

/// The copy, and then the datastore. In that order, a head is never older than the copy that it is
/// compared with.
pub(super) struct Observation {
    pub local: Local,
    pub state: DatastoreState,
    pub cache: StateCache,
}

impl Observation {
    pub async fn new(checkout: &Checkout) -> Result<Self> {
        checkout.copy.check_dir()?;
        let local = checkout.copy.state();
        let mut cache = StateCache::for_copy(&local);
        let state = state::read(&checkout.datastore, &mut cache).await?;
        Ok(Self { local, state, cache })
    }

    pub async fn refresh(&mut self, checkout: &Checkout) -> Result<()> {
        self.local = checkout.copy.state();
        state::refresh(&checkout.datastore, &mut self.state, &mut self.cache).await
    }

    pub fn is_outdated(&self, checkout: &Checkout) -> bool {
        checkout.copy.state() != self.local
    }

    pub async fn freshness(&self, checkout: &Checkout) -> Result<Freshness> {
        let holds_mark = self.holds_mark(checkout).await?.unwrap_or(true);
        Ok(freshness(&self.state, &self.local, holds_mark))
    }

    /// Whether the copy has the head's last commit, and is no older than it is known to have been.
    /// `None` with no copy, or nothing to look for.
    pub async fn holds_mark(&self, checkout: &Checkout) -> Result<Option<bool>> {
        let known = self.local.ties.covered.as_ref().and_then(|covered| covered.log_fence);
        let mark = self.state.current().map(|head| head.mark.clone());
        let mark = mark.filter(|mark| mark.cursor > 0 || known.is_some());
        let Some(mark) = mark.filter(|_| self.local.file.is_some()) else { return Ok(None) };
        let holds = checkout.copy.with_contents(checkout.contents_of, move |contents, db| {
            Ok(contents.holds(db, &mark)? && contents.writer_fence(db)? >= known)
        });
        holds.await.map(Some)
    }
}

/// Restores the copy if it needs that, and tells whether it did. The caller holds `_turn`.
pub(super) async fn catch_up(
    checkout: &Checkout,
    _turn: &FileLock,
    seen: &mut Observation,
    waiter: &mut Waiter<'_>,
) -> Result<bool> {
    let Checkout { datastore, copy, sidecars, events, .. } = checkout;
    for _ in 0..ATTEMPTS_MAX {
        if seen.is_outdated(checkout) {
            waiter.unless_cancelled(seen.refresh(checkout)).await?;
        }
        if !seen.freshness(checkout).await?.needs_restore() {
            return Ok(false);
        }
        let _restoring = loop {
            match copy.try_lock_restore()? {
                Some(lock) => break lock,
                None => waiter.pause_for_copy().await?,
            }
        };
        let prepare = Update::prepare(datastore, copy, checkout.contents_of, &seen.state, events);
        let update = match waiter.unless_cancelled(prepare).await {
            Ok(update) => update,
            Err(error) if error.kind == Kind::Unavailable => return Err(error),
            Err(error) => {
                unless_head_moved(error, checkout, seen, waiter).await?;
                continue;
            }
        };
        datastore.clock().reach("turn: restore prepared").await;
        let _stopped = waiter.unless_cancelled(sidecars.stop_for_restore()).await?;
        // swamp knows nothing of the turn's lock, and may have moved the copy meanwhile.
        if !seen.is_outdated(checkout) {
            match update.install(&seen.local).await {
                Ok(()) => {
                    seen.local = copy.state();
                    return Ok(true);
                }
                // An install downloads again if the copy has changed, and the head may have expired.
                Err(error) if error.kind == Kind::NotFound => {
                    unless_head_moved(error, checkout, seen, waiter).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }
    Err(Error::of(
        Code::StorageUnreachable,
        format!("the head moved on {ATTEMPTS_MAX} times before it could be restored"),
    ))
}

/// A failed restore is worth another try only towards a newer head.
async fn unless_head_moved(
    error: Error,
    checkout: &Checkout,
    seen: &mut Observation,
    waiter: &mut Waiter<'_>,
) -> Result<()> {
    let wanted = seen.state.current().cloned();
    waiter.unless_cancelled(seen.refresh(checkout)).await?;
    if seen.state.current() == wanted.as_ref() { Err(error) } else { Ok(()) }
}
