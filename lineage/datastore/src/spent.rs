//! Finding the data version numbers that are spent in a lineage whose uploads are being given up.

use std::collections::BTreeSet;

use base::clock::blocking;
use base::{Context, Error, Kind, Result, Txid};
use engine::restore::{self, Request, Target};

use crate::contents::{ContentsOf, Spent};
use crate::copy::database::open;
use crate::state::Lineage;
use crate::{Datastore, Event, Events, Fence};

pub(crate) fn warning(lineage: Fence, cause: &Error) -> Event {
    Event::Warning(format!(
        "some data version numbers of lineage {lineage} may be used again: {cause}"
    ))
}

/// The high waters that a lineage has beyond the database `kept.db`, which is only read. They are
/// those of its newest upload past the head, or else of its head, if that `is_given_up` too.
///
/// Damage is only a warning, since giving a lineage up is the way out of it.
pub(crate) async fn spent_in(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: &Lineage,
    is_given_up: bool,
    kept: Request,
    events: &Events,
) -> Result<Option<Box<dyn Spent>>> {
    let head = lineage.published().map(|head| head.txid);
    let newest = datastore.restorable(lineage.fence).await?;
    let states = [newest, head].into_iter().filter(|&txid| is_given_up || txid > head);
    for txid in BTreeSet::from_iter(states.flatten()).into_iter().rev() {
        match spent_at(datastore, contents_of, lineage.fence, txid, kept.clone()).await {
            Err(error) if error.kind != Kind::Unavailable => {
                events(warning(lineage.fence, &error));
            }
            spent => return spent,
        }
    }
    Ok(None)
}

async fn spent_at(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: Fence,
    txid: Txid,
    kept: Request,
) -> Result<Option<Box<dyn Spent>>> {
    let (db, request) = (kept.db.clone(), Request { target: Target::Txid(txid), ..kept });
    let compare = async {
        let mut state =
            restore::prepare(&datastore.replica(lineage), request, datastore.clock()).await?;
        let path = state.database().await?;
        blocking(move || {
            let lost = open(&path)?;
            contents_of(&lost)?.spent_beyond(&lost, &open(&db)?)
        })
        .await
    };
    compare.await.during(|| format!("read TXID {txid}"))
}
