//! Deleting the lineages that the sidecar's own has superseded, so that no turn waits for that.

use std::convert::Infallible;
use std::sync::Arc;

use datastore::collect::{Expendable, collect};
use datastore::{Datastore, Event, Events, Fence, StateCache};
use engine::replicator::Replicator;
use tokio::sync::watch;
use tracing::warn;

use super::historian::Historian;

#[derive(Clone)]
pub struct Collector {
    datastore: Datastore,
    lineage: Fence,
    historian: Arc<Historian>,
    /// How many requests no run has yet served.
    requests: watch::Sender<usize>,
}

impl Collector {
    pub(super) fn new(datastore: &Datastore, lineage: Fence, historian: Arc<Historian>) -> Self {
        Self { datastore: datastore.clone(), lineage, historian, requests: watch::Sender::new(0) }
    }

    /// For a turn that has been acknowledged in this lineage. It returns at once.
    pub fn request(&self) {
        self.requests.send_modify(|count| *count += 1);
    }

    pub(super) async fn run(&self, replicator: &Replicator) -> Infallible {
        let events: Events = Arc::new(|event| {
            if let Event::Warning(warning) = event {
                warn!("{warning}");
            }
        });
        let Self { datastore, lineage, historian, requests } = self;
        loop {
            let served = self.wait_for(|count| *count > 0).await;
            let run =
                collect(datastore, *lineage, Expendable::new(), StateCache::default(), &events);
            let run = historian.in_place_of_a_pass(replicator, datastore.watched(run));
            if let Err(error) = Box::pin(run).await {
                warn!(%error, "old lineages are left for a later write");
            }
            requests.send_modify(|count| *count -= served);
        }
    }

    /// Resolves when no run is wanted or under way.
    pub(super) async fn finished(&self) {
        self.wait_for(|count| *count == 0).await;
    }

    async fn wait_for(&self, is_wanted: fn(&usize) -> bool) -> usize {
        *self.requests.subscribe().wait_for(is_wanted).await.expect("we hold the sender")
    }
}
