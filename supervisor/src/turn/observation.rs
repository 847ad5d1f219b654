//! What a turn has seen of its copy and of its datastore.

use base::Result;
use bytes::Bytes;
use datastore::copy::Local;
use datastore::decide::{Freshness, fence_floor, freshness, own_lineage};
use datastore::lease::Listing;
use datastore::record::Head;
use datastore::state::{self, DatastoreState, StateCache};
use datastore::undo::Undo;
use datastore::{Datastore, Fence, TurnContext, ancestry, marker};
use replica::{FileInfo, Listed};
use tokio_util::sync::CancellationToken;

use super::Checkout;

/// The copy is always read before the datastore, so that the head is never the older of the two.
pub(super) struct Observation {
    pub local: Local,
    pub state: DatastoreState,
    pub cache: StateCache,
    /// With what was read ahead, beside `state`.
    datastore: Datastore,
    /// The holder of this fence had released it before the head and its replica were read.
    follows_release: Option<Fence>,
}

impl Observation {
    pub async fn new(checkout: &Checkout) -> Result<Self> {
        Self::read(checkout, None).await
    }

    /// Beside a look at the lease, at whose end the caller cancels `lease_look`. It then passes what
    /// it found to [`Self::with_lease`].
    pub async fn beside(checkout: &Checkout, lease_look: &CancellationToken) -> Result<Self> {
        Self::read(checkout, Some(lease_look.clone())).await
    }

    pub fn with_lease(self, listing: &Listing) -> Self {
        Self {
            follows_release: listing.ended().filter(|_| self.cache.is_after_lease_look()),
            ..self
        }
    }

    async fn read(checkout: &Checkout, lease_look: Option<CancellationToken>) -> Result<Self> {
        marker::refuse_filesystem_datastore(base::paths::parent(checkout.copy.db()))?;
        checkout.copy.check_dir()?;
        let local = checkout.copy.state();
        let mut cache = StateCache::for_copy(&local);
        cache.list_replica_unless_held(Some(&local));
        lease_look.into_iter().for_each(|ended| cache.follow_lease_look(ended));
        if local.file.is_none() {
            checkout.datastore.open_for_restore();
        }
        let state = state::read(&checkout.datastore, &mut cache).await?;
        let datastore = checkout.datastore.with_listing(cache.take_listing(&state));
        Ok(Self { local, state, cache, datastore, follows_release: None })
    }

    /// Reads the copy again. If that has changed, what was seen of the datastore may be older.
    pub fn reread_copy(&mut self, checkout: &Checkout) {
        let local = checkout.copy.state();
        self.follows_release.take_if(|_| local != self.local);
        self.local = local;
    }

    /// As [`Self::refresh`], beside creating the fence after `released`. If the head is that holder's
    /// and was read after its release, no later one can have been stored, so it is not read again.
    pub async fn refresh_after(&mut self, checkout: &Checkout, released: Fence) -> Result<()> {
        let head = self.state.current().filter(|head| head.writer_fence == released).cloned();
        // A change of keys goes on after its head.
        let is_last = self.follows_release == Some(released) && self.state.encryption.is_none();
        let Some((head, listed)) = head.zip(self.datastore.listing()).filter(|_| is_last) else {
            return self.refresh(checkout).await;
        };
        checkout.datastore.clock().reach("turn: the first look stands").await;
        let ahead = Ahead::fetch(checkout, &self.datastore, &self.local, Some(&head)).await?;
        self.datastore = ahead.with_listing(Some(listed));
        Ok(())
    }

    /// Meanwhile it fetches what it would take to go on from another writer's head, as seen so far.
    pub async fn refresh(&mut self, checkout: &Checkout) -> Result<()> {
        (self.local, self.follows_release) = (checkout.copy.state(), None);
        let theirs = self.state.current().filter(|_| self.is_of_another_writer()).cloned();
        if theirs.is_some() {
            self.cache.list_replica_unless_held(None);
        }
        let ahead = Ahead::fetch(checkout, &self.datastore, &self.local, theirs.as_ref());
        let read = state::refresh(&checkout.datastore, &mut self.state, &mut self.cache);
        let refreshed = tokio::try_join!(biased; read, ahead);
        let listed = self.cache.take_listing(&self.state);
        let ((), ahead) = refreshed?;
        self.datastore = match self.state.current() == theirs.as_ref() {
            true => ahead.with_listing(listed),
            false => checkout.datastore.with_listing(listed),
        };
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

/// What it takes to go on from another writer's head.
struct Ahead {
    /// Those that the copy lacks.
    files: Vec<(FileInfo, Bytes)>,
    /// It knows the record of the head's ancestry.
    datastore: Datastore,
}

impl Ahead {
    /// `listed` has a listing of the head's replica.
    async fn fetch(
        Checkout { datastore, .. }: &Checkout,
        listed: &Datastore,
        local: &Local,
        head: Option<&Head>,
    ) -> Result<Self> {
        let Some(head) = head else {
            return Ok(Self { files: Vec::new(), datastore: datastore.clone() });
        };
        let files = async {
            match local.position.as_ref().filter(|_| local.file.is_some()) {
                Some(held) => {
                    Ok(listed.replica(head.fence).fetch_ahead(held.txid, head.txid).await)
                }
                None => Ok(Vec::new()),
            }
        };
        let ancestry = ancestry::read_ahead(datastore, head);
        let (files, datastore) = tokio::try_join!(biased; files, ancestry)?;
        Ok(Self { files, datastore })
    }

    fn with_listing(self, mut listed: Option<(Fence, Listed)>) -> Datastore {
        if let Some((_, listed)) = &mut listed {
            listed.add_files(self.files);
        }
        self.datastore.with_listing(listed)
    }
}
