//! What a turn has seen of its copy and of its datastore.

use base::Result;
use datastore::copy::Local;
use datastore::decide::{Freshness, fence_floor, freshness, own_lineage};
use datastore::state::{self, DatastoreState, StateCache};
use datastore::undo::Undo;
use datastore::{Datastore, Fence, TurnContext, ancestry, marker};

use super::Checkout;

/// The copy is always read before the datastore, so that the head is never the older of the two.
pub(super) struct Observation {
    pub local: Local,
    pub state: DatastoreState,
    pub cache: StateCache,
    /// With what was read ahead, beside `state`.
    datastore: Datastore,
}

impl Observation {
    pub async fn new(checkout: &Checkout) -> Result<Self> {
        marker::refuse_filesystem_datastore(base::paths::parent(checkout.copy.db()))?;
        checkout.copy.check_dir()?;
        let local = checkout.copy.state();
        let mut cache = StateCache::for_copy(&local);
        cache.list_replica_unless_held(Some(&local));
        if local.file.is_none() {
            checkout.datastore.open_for_restore();
        }
        let state = state::read(&checkout.datastore, &mut cache).await?;
        let datastore = checkout.datastore.with_listing(cache.take_listing(&state));
        Ok(Self { local, state, cache, datastore })
    }

    /// Meanwhile it fetches what it would take to go on from another writer's head, as seen so far.
    pub async fn refresh(&mut self, checkout: &Checkout) -> Result<()> {
        self.local = checkout.copy.state();
        let theirs = self.state.current().filter(|_| self.is_of_another_writer()).cloned();
        let held = self.local.position.as_ref().filter(|_| self.local.file.is_some());
        if theirs.is_some() {
            self.cache.list_replica_unless_held(None);
        }
        let files = async {
            let Some((head, held)) = theirs.as_ref().zip(held) else { return Ok(Vec::new()) };
            Ok(self.datastore.replica(head.fence).fetch_ahead(held.txid, head.txid).await)
        };
        let ancestry = async {
            let Some(head) = &theirs else { return Ok(checkout.datastore.clone()) };
            ancestry::read_ahead(&checkout.datastore, head).await
        };
        let read = state::refresh(&checkout.datastore, &mut self.state, &mut self.cache);
        let refreshed = tokio::try_join!(biased; read, files, ancestry);
        let mut listed = self.cache.take_listing(&self.state);
        let ((), files, mut datastore) = refreshed?;
        if self.state.current() != theirs.as_ref() {
            datastore = checkout.datastore.clone();
        } else if let Some((_, listed)) = &mut listed {
            listed.add_files(files);
        }
        self.datastore = datastore.with_listing(listed);
        Ok(())
    }

    /// Whether the current lineage is not this copy's, so that a write must seed a new one.
    pub fn is_of_another_writer(&self) -> bool {
        self.state.current().is_some() && own_lineage(&self.state, &self.local).is_none()
    }

    pub fn context<'a>(&'a self, checkout: &'a Checkout) -> TurnContext<'a> {
        let (Checkout { copy, contents_of, events, .. }, datastore) = (checkout, &self.datastore);
        TurnContext { datastore, copy, contents_of: *contents_of, state: &self.state, events }
    }

    /// The fence that a new lease must be above, besides those in the lease's own keys.
    pub async fn fence_floor(&self, checkout: &Checkout) -> Result<Option<Fence>> {
        let Checkout { copy, contents_of, .. } = checkout;
        let writer_fence = match self.local.file {
            Some(_) => copy.with_contents(*contents_of, |it, db| it.writer_fence(db)).await?,
            None => None,
        };
        Ok(fence_floor(&self.state, &self.local, writer_fence))
    }

    pub fn is_outdated(&self, checkout: &Checkout) -> bool {
        checkout.copy.state() != self.local
    }

    pub async fn freshness(&self, checkout: &Checkout) -> Result<Freshness> {
        if self.state.current().is_some() && Undo::due(&checkout.copy).is_some() {
            return Ok(Freshness::Behind);
        }
        let holds_mark = self.holds_mark(checkout).await?.unwrap_or(true);
        Ok(freshness(&self.state, &self.local, holds_mark))
    }

    /// Whether a commit log has the head's last commit, and its writer fence has not gone back.
    /// `None` if there is no copy, or it is no commit log.
    pub async fn holds_mark(&self, checkout: &Checkout) -> Result<Option<bool>> {
        let known = self.local.provenance.covered.as_ref().and_then(|covered| covered.log_fence);
        let mark = self.state.current().map(|head| head.mark.clone());
        let mark = mark.filter(|mark| mark.cursor > 0 || known.is_some());
        let Some(mark) = mark.filter(|_| self.local.file.is_some()) else { return Ok(None) };
        let holds = checkout.copy.with_contents(checkout.contents_of, move |contents, db| {
            Ok(contents.holds(db, &mark)? && contents.writer_fence(db)? >= known)
        });
        holds.await.map(Some)
    }
}
