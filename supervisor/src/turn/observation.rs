//! What a turn has seen of its copy and of its datastore.

use base::Result;
use datastore::copy::Local;
use datastore::decide::{Freshness, freshness};
use datastore::state::{self, DatastoreState, StateCache};
use datastore::{TurnContext, marker};

use super::Checkout;

/// The copy is always read before the datastore, so that the head is never the older of the two.
pub(super) struct Observation {
    pub local: Local,
    pub state: DatastoreState,
    pub cache: StateCache,
}

impl Observation {
    pub async fn new(checkout: &Checkout) -> Result<Self> {
        marker::refuse_filesystem_datastore(base::paths::parent(checkout.copy.db()))?;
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

    pub fn context<'a>(&'a self, checkout: &'a Checkout) -> TurnContext<'a> {
        let Checkout { datastore, copy, contents_of, events, .. } = checkout;
        TurnContext { datastore, copy, contents_of: *contents_of, state: &self.state, events }
    }

    pub fn is_outdated(&self, checkout: &Checkout) -> bool {
        checkout.copy.state() != self.local
    }

    pub async fn freshness(&self, checkout: &Checkout) -> Result<Freshness> {
        let holds_mark = self.holds_mark(checkout).await?.unwrap_or(true);
        Ok(freshness(&self.state, &self.local, holds_mark))
    }

    /// Whether a commit log has the head's last commit, and its writer fence has not gone back.
    /// `None` if there is no copy, or it is no commit log.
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
