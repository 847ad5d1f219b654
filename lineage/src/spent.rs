//! Finding the data version numbers that are spent in a lineage whose uploads are being given up.

use sidecar::clock::blocking;
use sidecar::restore::{self, Request, Target};
use sidecar::{Error, Kind, Result, Txid};

use crate::commit_log::HighWaters;
use crate::copy::database::open;
use crate::{Datastore, Event, Events, Fence};

pub(crate) fn warning(lineage: Fence, cause: &Error) -> Event {
    Event::Warning(format!(
        "data version numbers of the last uploads of lineage {lineage} may be used again: {cause}"
    ))
}

impl Datastore {
    /// The high waters of a lineage's newest upload that are above those of the database `kept.db`,
    /// which is only read. There are none if that upload is no later than `covered`.
    ///
    /// Damage is only a warning, since giving a lineage up is the way out of it.
    pub(crate) async fn spent_in(
        &self,
        lineage: Fence,
        covered: Option<Txid>,
        kept: Request,
        events: &Events,
    ) -> Result<HighWaters> {
        let compare = async {
            let newest = self.restorable(lineage).await?;
            let Some(newest) = newest.filter(|_| newest > covered) else {
                return Ok(HighWaters::default());
            };
            let (db, request) = (kept.db.clone(), Request { target: Target::Txid(newest), ..kept });
            let mut state = restore::prepare(&self.replica(lineage), request, self.clock()).await?;
            let path = state.database().await?;
            blocking(move || HighWaters::above(&open(&path)?, &open(&db)?)).await
        };
        match compare.await {
            Err(error) if error.kind != Kind::Unavailable => {
                events(warning(lineage, &error));
                Ok(HighWaters::default())
            }
            compared => compared,
        }
    }
}
