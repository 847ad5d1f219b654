//! Making a point of each head, before collection or compaction takes its files.
//!
//! The files come first, then the record, then the key that names the newest point. So a process
//! that dies leaves nothing that a reader could take for a point, and the next one goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base::{Error, Kind, Result};
use bytes::Bytes;
use futures::future::try_join_all;
use replica::Catalog;
use replica::encryption::is_about_keys;
use store::Put;

use super::backlog::{Backlog, Pending, read_tip};
use super::chain::{Previous, Source};
use super::names::{Place, Published, RETENTION};
use super::record::Record;
use super::retention::Retention;
use super::{chunks, sweep};
use crate::record::{Head, PRUNE_EVERY};
use crate::{Datastore, DatastoreState, Fence};

/// The records of this many points are written at once.
const BATCH_MAX: usize = 16;

/// Lets a head that is about to be overwritten become a point all the same.
pub async fn note_head(datastore: &Datastore, head: &Head) -> Result<()> {
    mark(datastore, &Published::of(head).note_key()).await
}

/// After a success, each head in `state` is a point, or cannot be restored and shows as a gap. It
/// also deletes the points that have expired.
pub async fn keep(datastore: &Datastore, state: &DatastoreState) -> Result<()> {
    state.check_keys(datastore.keys())?;
    loop {
        let backlog = Backlog::read(datastore, state).await?;
        let Some(newest) = backlog.heads.last().map(|it| it.head) else { return Ok(()) };
        let retention = match backlog.keys.iter().any(|entry| entry.key == RETENTION) {
            true => Retention::read(datastore).await?,
            false => Retention::default(),
        };
        if retention.is_off() {
            let has_leftovers = backlog.tip.is_some() || backlog.keys.len() > 1;
            let is_due = has_leftovers || newest.id.writer.get().is_multiple_of(PRUNE_EVERY);
            return if is_due { sweep::sweep(datastore, retention).await } else { Ok(()) };
        }
        if newest.id.cursor > 0 {
            chunks::save(datastore, backlog.heads[0].head.id..=newest.id).await?;
        }
        let mut pass = Pass { datastore, state, retention, tip: backlog.tip, passed: Vec::new() };
        if !pass.add_all(&backlog.heads).await? {
            continue;
        }

        let old_tips = backlog.keys.iter().filter(|it| Place::of_tip_key(&it.key).is_some());
        let now = datastore.clock().now();
        let is_due = old_tips.clone().any(|tip| retention.is_sweep_due(tip.time, now));
        let is_done = |key: &&String| match Place::of_tip_key(key) {
            Some(place) => Some(place) < pass.tip,
            None => Published::of_note_key(key)
                .is_some_and(|head| pass.tip.is_some_and(|tip| head.id <= tip.head.id)),
        };
        let keys = backlog.keys.iter().map(|entry| &entry.key).chain(&pass.passed);
        // After the sweep, so that one which is cut short stays due.
        let done: Vec<_> = keys.filter(is_done).cloned().collect();
        if is_due && let Err(error) = sweep::sweep(datastore, retention).await {
            tracing::warn!(%error, "expired points are left for later");
        }
        return datastore.delete(&done).await;
    }
}

async fn mark(datastore: &Datastore, key: &str) -> Result<()> {
    datastore.ask(datastore.records().put(key, Bytes::new(), Put::CREATE)).await.map(drop)
}

struct Pass<'a> {
    datastore: &'a Datastore,
    state: &'a DatastoreState,
    retention: Retention,
    tip: Option<Place>,
    /// The keys by which this pass has named the newest point.
    passed: Vec<String>,
}

impl Pass<'_> {
    /// False if another process has got ahead, and has perhaps deleted what this one needs.
    async fn add_all(&mut self, mut heads: &[Pending]) -> Result<bool> {
        let (datastore, tip) = (self.datastore, self.tip);
        let read_last = async {
            let Some(place) = tip else { return Ok(None) };
            let record = Record::read(datastore, place).await?;
            Result::<_>::Ok(record.map(|record| Previous { place, record, is_fresh: false }))
        };
        let lineages = BTreeSet::from_iter(heads.iter().map(|it| it.head.lineage));
        let list = async |lineage| Ok((lineage, or_lost(self.list(lineage).await)?));
        let listings = try_join_all(lineages.into_iter().map(list));
        let (mut last, catalogs): (_, Vec<_>) = tokio::try_join!(biased; read_last, listings)?;
        let catalogs = BTreeMap::from_iter(catalogs);

        // A sweep deletes the record of a newest point that has lost files.
        let mut has_skipped = tip.is_some() && last.is_none();
        // A process that dies has lost one batch, so the first ones are small.
        let (mut newest, mut batch_size) = (tip, 1);
        while !heads.is_empty() {
            let batch;
            (batch, heads) = heads.split_at(batch_size.min(heads.len()));
            batch_size = BATCH_MAX.min(2 * batch_size);
            let open = async |Pending { head, .. }: &Pending| match &catalogs[&head.lineage] {
                Some(catalog) => or_lost(self.open(*head, catalog.clone()).await),
                None => Ok(None),
            };
            let sources = try_join_all(batch.iter().map(open).collect::<Vec<_>>()).await?;
            let mut made = Vec::new();
            for (&Pending { head, follows_gap }, source) in batch.iter().zip(sources) {
                let place = Place::after(newest, head, follows_gap || has_skipped);
                match self.make_files(place, source, last.as_ref()).await {
                    Ok(record) => {
                        made.push((place.key(), record.clone()));
                        last = Some(Previous { place, record, is_fresh: true });
                        (newest, has_skipped) = (Some(place), false);
                    }
                    Err(error) if !is_lost(&error) => return Err(error),
                    Err(_) if read_tip(datastore).await?.1 > self.tip => return Ok(false),
                    Err(error) => {
                        tracing::warn!(point = %head.id, %error, "a head is left out of the history");
                        has_skipped = true;
                    }
                }
            }
            let Some(place) = newest.filter(|_| !made.is_empty()) else { continue };
            datastore.clock().reach("history: files stored, not yet recorded").await;
            // A record that is there already names other files for the same state.
            let writes: Vec<_> = made.iter().map(|(key, it)| datastore.ensure(key, it)).collect();
            try_join_all(writes).await?;
            mark(datastore, &place.tip_key()).await?;
            self.passed.push(place.tip_key());
            self.tip = newest;
        }
        Ok(true)
    }

    async fn list(&self, lineage: Fence) -> Result<Arc<Catalog>> {
        self.datastore.replica(lineage).list_settled().await.map(Arc::new)
    }

    async fn open(&self, head: Published, catalog: Arc<Catalog>) -> Result<Source> {
        let start = self.state.lineages[&head.lineage].start.as_ref();
        Source::open(self.datastore, head, start.map(|it| it.holder.clone()), catalog).await
    }

    /// Compaction may replace a file under the first attempt, so the others list the lineage again.
    /// The chain may turn out to be damaged, so the last attempt starts a new one.
    async fn make_files(
        &self,
        place: Place,
        mut source: Option<Source>,
        last: Option<&Previous>,
    ) -> Result<Record> {
        let mut attempts = [last, last, None].into_iter().peekable();
        loop {
            let (last, source) = (attempts.next().flatten(), source.take());
            let attempt = async {
                let source = match source {
                    Some(source) => source,
                    None => self.open(place.head, self.list(place.head.lineage).await?).await?,
                };
                source.make_files(place, last, self.retention).await
            };
            match Box::pin(attempt).await {
                Err(error) if is_lost(&error) && attempts.peek().is_some() => {}
                outcome => return outcome,
            }
        }
    }
}

fn or_lost<T>(outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| if is_lost(&error) { Ok(None) } else { Err(error) })
}

/// Whether the error says that files are gone or unusable, so that waiting will not help.
pub fn is_lost(error: &Error) -> bool {
    matches!(error.kind, Kind::NotFound | Kind::Damaged | Kind::Refused) && !is_about_keys(error)
}
