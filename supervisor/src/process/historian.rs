//! Putting the heads of the sidecar's lineage into the datastore's history, some seconds after a sync.
//!
//! It goes by the syncs, so it works under swamp's turns as under ours.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use base::mutex::lock;
use base::{Backoff, Result, Txid};
use datastore::collect::keep_history;
use datastore::{Datastore, Fence, StateCache, state};
use engine::replicator::{Lineage, Replicator, Standing};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::warn;

/// While turns follow one another, a pass waits for this many delays at most, or this many syncs.
const DELAYS_MAX: u32 = 6;
const SYNCS_MAX: u64 = 64;
const TICK: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff::new(TICK, Duration::from_mins(5));
/// How often to look again for the head of a sync. Its turn may have failed.
const LOOKS_MAX: usize = 3;

pub struct Historian {
    datastore: Datastore,
    lineage: Fence,
    standing: Arc<dyn Lineage>,
    /// Held during a pass.
    cache: tokio::sync::Mutex<StateCache>,
    /// The last head of this lineage that is known to be in the history.
    kept: Mutex<Option<Txid>>,
    /// The time of the last sync whose head is.
    followed_up: Mutex<Option<Timestamp>>,
}

impl Historian {
    pub(super) fn new(
        datastore: &Datastore,
        lineage: Fence,
        standing: Arc<dyn Lineage>,
    ) -> Arc<Self> {
        let (cache, kept, followed_up) = Default::default();
        Arc::new(Self { datastore: datastore.clone(), lineage, standing, cache, kept, followed_up })
    }

    /// A pass begins once no sync has come for `delay`, so that it takes no connection from a turn.
    pub(super) async fn run(&self, replicator: &Replicator, delay: Duration) -> Infallible {
        let mut last_sync = None;
        loop {
            while replicator.state().last_ack == last_sync {
                sleep(TICK).await;
            }
            let (began, syncs) = (Instant::now(), replicator.state().syncs.count);
            let mut quiet_since = began;
            while quiet_since.elapsed() < delay && began.elapsed() < DELAYS_MAX * delay {
                let now = replicator.state();
                if std::mem::replace(&mut last_sync, now.last_ack) != now.last_ack {
                    quiet_since = Instant::now();
                }
                if now.syncs.count >= syncs + SYNCS_MAX {
                    break;
                }
                sleep(TICK).await;
            }
            let (mut looks, mut retries) = (0, RETRIES);
            while looks < LOOKS_MAX {
                match self.keep(replicator).await {
                    Some(false) if replicator.state().last_ack == last_sync => looks += 1,
                    Some(_) => break,
                    None => {}
                }
                sleep(retries.pause()).await;
            }
        }
    }

    /// Before an exit. It sends nothing if the last sync has been followed up.
    pub(super) async fn catch_up(&self, replicator: &Replicator) {
        let last_sync = replicator.state().last_ack;
        drop(self.cache.lock().await);
        if *lock(&self.followed_up) != last_sync {
            self.keep(replicator).await;
        }
    }

    /// Runs a collection, which keeps the history too, for the turn of the last sync.
    pub(super) async fn in_place_of_a_pass(
        &self,
        replicator: &Replicator,
        collection: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (last_sync, _alone) = (replicator.state().last_ack, self.cache.lock().await);
        collection.await.map(|()| *lock(&self.followed_up) = last_sync)
    }

    /// Returns whether the last sync has a head by now, or `None` after a failure.
    pub(super) async fn keep(&self, replicator: &Replicator) -> Option<bool> {
        let mut cache = self.cache.lock().await;
        let (datastore, synced) = (&self.datastore, replicator.state());
        let pass = async {
            let state = state::read_lineages(datastore, &mut cache).await?;
            // No history is made of a datastore that has been moved or deleted.
            if state.lineages.contains_key(&self.lineage) && state.refusal().is_none() {
                keep_history(datastore, &state).await?;
            }
            Ok(state.current().filter(|head| head.fence == self.lineage).map(|head| head.txid))
        };
        let head = Box::pin(datastore.watched(pass)).await;
        let head = head.inspect_err(|error| warn!(%error, "the history is behind")).ok()?;
        *lock(&self.kept) = head;
        if head >= synced.txid {
            *lock(&self.followed_up) = synced.last_ack;
        }
        Some(head >= synced.txid)
    }
}

#[async_trait]
impl Lineage for Historian {
    async fn standing(&self) -> Result<Standing> {
        self.standing.standing().await
    }

    fn oldest_needed(&self) -> Option<Txid> {
        Some(lock(&self.kept).unwrap_or(Txid::FIRST))
    }
}
