//! Deleting the lineages that the sidecar's own has superseded, so that no turn waits for that.

use std::convert::Infallible;
use std::sync::Arc;

use datastore::collect::{Expendable, collect};
use datastore::{Datastore, Event, Events, Fence, StateCache};
use tokio::sync::watch;
use tracing::warn;

#[derive(Clone)]
pub struct Collector {
    datastore: Datastore,
    lineage: Fence,
    /// How many requests no run has yet served.
    requests: watch::Sender<usize>,
}

impl Collector {
    pub(super) fn new(datastore: &Datastore, lineage: Fence) -> Self {
        Self { datastore: datastore.clone(), lineage, requests: watch::Sender::new(0) }
    }

    /// For a turn that has been acknowledged in this lineage. It returns at once.
    pub fn request(&self) {
        self.requests.send_modify(|count| *count += 1);
    }

    pub(super) async fn run(&self) -> Infallible {
        let events: Events = Arc::new(|event| {
            if let Event::Warning(warning) = event {
                warn!("{warning}");
            }
        });
        let Self { datastore, lineage, requests } = self;
        loop {
            let served = self.wait_for(|count| *count > 0).await;
            let run =
                collect(datastore, *lineage, Expendable::new(), StateCache::default(), &events);
            if let Err(error) = Box::pin(datastore.watched(run)).await {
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
