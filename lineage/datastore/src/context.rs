//! What every step of a turn works with.

use std::sync::Arc;

use base::Result;
use engine::restore::{Progress, Request};
use rusqlite::Connection;

use crate::contents::{Contents, ContentsOf};
use crate::copy::{Covered, LocalCopy};
use crate::record::REPLICAS;
use crate::{Datastore, DatastoreState, Event, Events};

/// A copy, its datastore, and the state in which the turn last saw that datastore.
#[derive(Clone, Copy)]
pub struct TurnContext<'a> {
    pub datastore: &'a Datastore,
    pub copy: &'a LocalCopy,
    pub contents_of: ContentsOf,
    pub state: &'a DatastoreState,
    pub events: &'a Events,
}

impl TurnContext<'_> {
    pub(crate) async fn with_contents<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Contents, &Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.copy.with_contents(self.contents_of, work).await
    }

    /// A restore that fetches only the pages that the copy lacks.
    pub(crate) fn restore_request(&self) -> Request {
        let hint = self.copy.position().map(|position| position.txid);
        Request {
            hint,
            progress: Some(progress(self.events)),
            stamps: true,
            // A new lineage starts with copies of the files of the one that is then collected.
            successors: Some(REPLICAS.into()),
            ..Request::new(self.copy.db())
        }
    }

    /// The same for a published state, which lacks whatever the copy has committed since its last.
    pub(crate) fn request_for_head(&self) -> Request {
        let hint_digest =
            self.copy.state().provenance.covered.as_ref().and_then(Covered::parsed_digest);
        Request { hint_digest, ..self.restore_request() }
    }
}

pub(crate) fn progress(events: &Events) -> Progress {
    let events = events.clone();
    Arc::new(move |done, total| events(Event::Restoring { done, total }))
}
