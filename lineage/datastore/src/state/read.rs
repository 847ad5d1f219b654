//! Reading a state: one listing, with the records that we expect to need fetched beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base::{Code, Error, Result};
use bytes::Bytes;
use engine::replicator::{self, Standing};
use futures::future::{OptionFuture, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use replica::Listed;
use replica::encryption::{Record, is_about_keys};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{DatastoreState, Lineage, THE_DATASTORE};
use crate::copy::Local;
use crate::record::{Confirmation, ENCRYPTION_KEY, Head, LINEAGES, Part, Start, decode};
use crate::{Datastore, Fence, marker};

const LISTINGS_MAX: usize = 4;
const LINEAGES_AT_ONCE: usize = 8;
/// How many invalid heads of one lineage are passed over in search of a valid one.
const HEADS_TRIED_MAX: usize = 16;

/// Records from an earlier read, and a guess at the head. It saves round trips, and never changes
/// the result.
#[derive(Clone, Debug, Default)]
pub struct StateCache {
    /// The lineage and the writer of the head that is probably current.
    likely: Option<(Fence, Fence)>,
    records: BTreeMap<(Fence, Part), Bytes>,
    /// Whether to list the current replica beside the records, unless its head is the one `held`.
    lists_replica: bool,
    held: Option<(Fence, Fence)>,
    listed: Option<(Fence, Listed)>,
    /// Read only what decides the standing of this lineage.
    only_for: Option<Fence>,
    /// Is cancelled when a look at the lease has ended.
    lease_look: Option<CancellationToken>,
    is_after_lease_look: bool,
}

impl StateCache {
    /// What the bucket holds if nothing has happened since this copy last looked.
    pub fn for_copy(local: &Local) -> Self {
        let covered = local.provenance.covered.as_ref();
        let likely = covered.map(|covered| (covered.position.lineage_fence, covered.writer_fence));
        Self { likely, ..Self::default() }
    }

    /// Has the next read also list the current replica, for a restore or a seeding. It does not if
    /// the head is still the one that `copy` holds.
    pub fn list_replica_unless_held(&mut self, copy: Option<&Local>) {
        let copy = copy.filter(|local| local.file.is_some());
        (self.lists_replica, self.held) = (true, copy.and_then(|it| Self::for_copy(it).likely));
    }

    /// Has the next read wait until `ended` is cancelled, before it reads an unexpected head and lists
    /// its replica. That takes a second round trip anyway.
    pub fn follow_lease_look(&mut self, ended: CancellationToken) {
        self.lease_look = Some(ended);
    }

    /// Whether the last read had such a head, and so waited.
    pub fn is_after_lease_look(&self) -> bool {
        self.is_after_lease_look
    }

    /// The replica's listing, if it has the head of `state`, which may be newer.
    pub fn take_listing(&mut self, state: &DatastoreState) -> Option<(Fence, Listed)> {
        self.lists_replica = false;
        let (listed, head) = (self.listed.take(), state.current()?);
        listed.filter(|(of, listed)| *of == head.fence && listed.catalog.plan(head.txid).is_ok())
    }

    /// The lineage to list, if `head` is the current one.
    fn replica_to_list(&self, head: Option<(Fence, Fence)>) -> Option<Fence> {
        Some(head.filter(|_| self.lists_replica && head != self.held)?.0)
    }
}

/// Whether a listing may be believed. `vanished` is the highest lineage that lost a record under it.
///
/// A folder is not listed in one step: the walk can miss both a lineage that is being collected and
/// its successor. It then finds no lineage, or only a kept one, and only a second look proves that.
fn is_settled(state: &DatastoreState, vanished: Option<Fence>, seen_twice: bool) -> bool {
    let current = state.current().map(|head| &state.lineages[&head.fence]);
    let is_whole = vanished.is_none_or(|lost| current.is_some_and(|current| lost < current.fence));
    is_whole && (seen_twice || current.is_some_and(|current| !current.is_kept()))
}

struct LineageRead {
    lineage: Lineage,
    /// Its valid records that never change.
    lasting: Vec<(Part, Bytes)>,
    /// A listed record was gone, so the listing is out of date.
    vanished: bool,
}

/// Reads the marker and the lineages, and refuses what no turn may build on.
pub async fn read(datastore: &Datastore, cache: &mut StateCache) -> Result<DatastoreState> {
    let state = read_unchecked(datastore, cache).await?;
    check(datastore, &state).await?;
    Ok(state)
}

/// Fails only if the prefix is no datastore or cannot be read, as with the wrong key.
pub async fn read_unchecked(
    datastore: &Datastore,
    cache: &mut StateCache,
) -> Result<DatastoreState> {
    let (marker, state) =
        tokio::join!(biased; marker::read(datastore), read_lineages(datastore, cache));
    let state = DatastoreState { marker: marker?, ..state? };
    let record = state.encryption_or_unknown();
    record.iter().try_for_each(|it| it.check_reader(datastore.keys(), THE_DATASTORE))?;
    Ok(state)
}

/// Reads the lineages again, and checks them. The marker tells nothing new.
pub async fn refresh(
    datastore: &Datastore,
    state: &mut DatastoreState,
    cache: &mut StateCache,
) -> Result<()> {
    *state =
        DatastoreState { marker: state.marker.clone(), ..read_lineages(datastore, cache).await? };
    check(datastore, state).await
}

/// Refuses another root, unusable records, a filesystem datastore and a fork.
pub async fn check(datastore: &Datastore, state: &DatastoreState) -> Result<()> {
    if let Some(refusal) = state.refusal() {
        return Err(refusal);
    }
    if state.lineages.is_empty() {
        marker::refuse_unreplicated(datastore).await?;
    }
    state.forked(&forks(datastore, state).await?).map_or(Ok(()), Err)
}

/// The suspected forks that still restore. One that does not is what an interrupted collection
/// left, since that deletes the replica first.
pub async fn forks(datastore: &Datastore, state: &DatastoreState) -> Result<Vec<Fence>> {
    let mut forks = Vec::new();
    for head in state.suspected_forks() {
        if datastore.restorable(head.fence).await? >= Some(head.txid) {
            forks.push(head.fence);
        }
    }
    Ok(forks)
}

pub async fn read_lineages(
    datastore: &Datastore,
    cache: &mut StateCache,
) -> Result<DatastoreState> {
    let mut earlier = None;
    for listing in 1..=LISTINGS_MAX {
        let (state, vanished) = list_once(datastore, cache).await?;
        let seen_twice = earlier.as_ref() == Some(&state.lineages) || listing == LISTINGS_MAX;
        let is_enough = cache.only_for.is_some_and(|own| state.lineages.contains_key(&own));
        if is_settled(&state, vanished, seen_twice) || (is_enough && vanished.is_none()) {
            return Ok(state);
        }
        earlier = Some(state.lineages);
    }
    Err(Error::of(
        Code::StorageUnreachable,
        format!("the lineages of {} keep changing", datastore.root()),
    ))
}

/// Also returns the highest lineage that lost a record while it was being read.
async fn list_once(
    datastore: &Datastore,
    cache: &mut StateCache,
) -> Result<(DatastoreState, Option<Fence>)> {
    let expected = (cache.likely.into_iter())
        .flat_map(|(lineage, writer)| {
            [Part::Started, Part::Confirmed, Part::Head(writer)].map(|part| (lineage, part))
        })
        .filter(|name| !cache.records.contains_key(name));
    let prefetch = try_join_all(expected.map(|(lineage, part)| async move {
        let bytes = datastore.fetch(&part.key(lineage)).await?;
        Ok::<_, Error>(bytes.map(|bytes| ((lineage, part), bytes)))
    }));
    let list_replica = async |lineage: Option<Fence>| {
        let Some(lineage) = lineage else { return Ok(None) };
        Ok(datastore.replica(lineage).list_ahead().await.map(|listed| (lineage, listed)))
    };
    let likely = cache.replica_to_list(cache.likely);
    let listing = datastore.ask(datastore.records().list(LINEAGES));
    let read_record = async |is_likely: bool| match is_likely {
        true => datastore.ask(Record::read(datastore.records(), ENCRYPTION_KEY)).await,
        false => Ok(None),
    };
    let has_keys = !datastore.keys().is_empty();
    let (entries, prefetched, early, mut encryption) =
        tokio::try_join!(biased; listing, prefetch, list_replica(likely), read_record(has_keys))?;
    if encryption.is_none() {
        encryption = read_record(entries.iter().any(|entry| entry.key == ENCRYPTION_KEY)).await?;
    }
    encryption.iter().try_for_each(|it| it.check_reader(datastore.keys(), THE_DATASTORE))?;
    let mut cached = std::mem::take(&mut cache.records);
    cached.extend(prefetched.into_iter().flatten());

    let mut listed = BTreeMap::<Fence, BTreeSet<Part>>::new();
    for (lineage, part) in entries.iter().filter_map(|entry| Part::of_key(&entry.key)) {
        listed.entry(lineage).or_default().insert(part);
    }
    let only_for = cache.only_for;
    let listed: Vec<_> = (listed.into_iter())
        .filter(|&(fence, _)| Some(fence) >= only_for)
        .map(|(fence, parts)| Lineage::listed(fence, parts))
        .collect();
    let newest = listed.iter().rfind(|it| it.parts.contains(&Part::Confirmed));
    let newest = newest.and_then(|it| Some((it.fence, it.writers().next_back()?)));
    let newest = cache.replica_to_list(newest).filter(|&it| Some(it) != likely);
    let lease_look = cache.lease_look.take().filter(|_| newest.is_some());
    let waited = OptionFuture::from(lease_look.map(CancellationToken::cancelled_owned)).await;
    cache.is_after_lease_look = waited.is_some();
    let readings = stream::iter(listed)
        .map(|lineage| read_lineage(datastore, lineage, only_for.is_some(), &cached))
        .buffered(LINEAGES_AT_ONCE)
        .try_collect::<Vec<_>>();
    let (readings, late) = tokio::try_join!(biased; readings, list_replica(newest))?;
    cache.listed = late.or(early);

    let (root, lineages) = (datastore.root().clone(), BTreeMap::new());
    let mut state = DatastoreState { root, marker: None, lineages, encryption };
    let mut highest_vanished = None;
    for LineageRead { lineage, lasting, vanished } in readings {
        let fence = lineage.fence;
        cache.records.extend(lasting.into_iter().map(|(part, bytes)| ((fence, part), bytes)));
        highest_vanished = vanished.then_some(fence).or(highest_vanished);
        state.lineages.insert(fence, lineage);
    }
    cache.likely = state.current().map(|head| (head.fence, head.writer_fence));
    Ok((state, highest_vanished))
}

async fn read_lineage(
    datastore: &Datastore,
    lineage: Lineage,
    only_with_head: bool,
    cached: &BTreeMap<(Fence, Part), Bytes>,
) -> Result<LineageRead> {
    let fence = lineage.fence;
    let fetch = |part: Part| async move {
        match cached.get(&(fence, part)) {
            Some(bytes) => Ok::<_, Error>((part, Some(bytes.clone()))),
            None => Ok((part, datastore.fetch(&part.key(fence)).await?)),
        }
    };
    let heads: Vec<_> = lineage.writers().rev().take(HEADS_TRIED_MAX).map(Part::Head).collect();
    let mut wanted = vec![Part::Started, Part::Confirmed];
    wanted.retain(|part| lineage.parts.contains(part) && !(only_with_head && heads.is_empty()));
    wanted.extend(heads.first());

    let mut reading = LineageRead { lineage, lasting: Vec::new(), vanished: false };
    for (part, bytes) in try_join_all(wanted.into_iter().map(fetch)).await? {
        reading.take(part, bytes);
    }
    for &older in heads.iter().skip(1) {
        if reading.lineage.head.is_some() || reading.vanished {
            break;
        }
        reading.take(older, fetch(older).await?.1);
    }
    Ok(reading)
}

/// Lets the sidecar of `lineage` ask for its head, and whether a later lineage has replaced it.
pub fn standing_of(
    datastore: &Datastore,
    lineage: Fence,
    local: &Local,
) -> Arc<dyn replicator::Lineage> {
    let mut cache = StateCache::for_copy(local);
    cache.likely.take_if(|(likely, _)| *likely != lineage);
    // Elsewhere only the lower lineages show whether a listing has missed a higher one.
    cache.only_for = datastore.records().capabilities().lists_atomically.then_some(lineage);
    Arc::new(Watcher { datastore: datastore.clone(), lineage, cache: Mutex::new(cache) })
}

impl LineageRead {
    fn take(&mut self, part: Part, bytes: Option<Bytes>) {
        let Some(bytes) = bytes else {
            self.vanished = true;
            return;
        };
        let fence = self.lineage.fence;
        let valid = match part {
            Part::Started => {
                self.lineage.start = decode(&bytes).filter(|start: &Start| start.fence == fence);
                self.lineage.start_hash = Some(start_hash(&bytes));
                self.lineage.start.is_some()
            }
            Part::Confirmed => {
                self.lineage.confirmed =
                    decode(&bytes).is_some_and(|record: Confirmation| record.fence == fence);
                self.lineage.confirmed
            }
            Part::Head(writer) => {
                let fits = |head: &Head| (head.fence, head.writer_fence) == (fence, writer);
                self.lineage.head = decode(&bytes).filter(fits);
                self.lineage.head.is_some()
            }
            Part::Kept => true,
        };
        match (valid, part) {
            (false, _) => self.lineage.invalid.push(part),
            (true, Part::Head(_)) => {}
            (true, _) => self.lasting.push((part, bytes)),
        }
    }
}

pub(crate) fn start_hash(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

struct Watcher {
    datastore: Datastore,
    lineage: Fence,
    cache: Mutex<StateCache>,
}

#[async_trait]
impl replicator::Lineage for Watcher {
    async fn standing(&self) -> Result<Standing> {
        let lock = || self.cache.lock().expect("nothing panics under this lock");
        let mut cache = lock().clone();
        let state = read_lineages(&self.datastore, &mut cache).await;
        *lock() = cache;
        match state.and_then(|state| state.check_keys(self.datastore.keys()).map(|()| state)) {
            Ok(state) => Ok(state.standing_of(self.lineage)),
            // `encrypt` has taken a fence, so the next turn starts another lineage anyway.
            Err(error) if is_about_keys(&error) => {
                tracing::warn!(%error, "the datastore's keys have changed");
                Ok(Standing::Superseded)
            }
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::{DIRECT, fence, kept, published, state};

    #[test]
    fn a_listing_that_may_have_missed_the_current_lineage_is_repeated() {
        let three = || published(3, 0, DIRECT);
        for (lineages, vanished, at_once, at_last) in [
            (vec![three()], None, true, true),
            (vec![three()], Some(2), true, true),
            (vec![three()], Some(3), false, false),
            (vec![], None, false, true),
            (vec![], Some(3), false, false),
            (vec![kept(three())], None, false, true),
            (vec![kept(three()), published(5, 0, DIRECT)], None, true, true),
        ] {
            let state = state(lineages);
            let settled = [false, true].map(|twice| is_settled(&state, vanished.map(fence), twice));
            assert_eq!(settled, [at_once, at_last], "{state:?} {vanished:?}");
        }
    }
}
