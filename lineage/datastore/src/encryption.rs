//! An encrypted datastore: every LTX file and chunk is for the same recipients, and records are plain.
//!
//! The [`Record`] lies among the lineages' own, so that each look at those finds it with no further
//! request. The format marker keeps out the programs that know nothing of encryption.

use base::clock::blocking;
use base::{Code, Error, Kind, Result};
use replica::encryption::{Progress, RECORD_NAME, Record, Survey, reseal, rewrite_all};
use sha2::{Digest, Sha256};
use store::encryption::{Envelope, seal};
use store::{Entry, Put, SharedStore};

use crate::copy::LocalCopy;
use crate::lease::Lease;
use crate::record::{ENCRYPTION_KEY, REPLICAS};
use crate::state::{self, StateCache, THE_DATASTORE};
use crate::{Datastore, DatastoreState, files, history, marker};

/// Before a write: refuses the wrong keys, and sets up a datastore that nothing was published in.
pub async fn set_up(datastore: &Datastore, state: &mut DatastoreState) -> Result<()> {
    if state.current().is_none() {
        let marker = marker::set_up(datastore, state.marker.take()).await?;
        let marker = state.marker.insert(marker);
        let (records, keys) = (datastore.records(), datastore.keys());
        if marker.is_encrypted && state.encryption.is_none() && !keys.is_empty() {
            Record::new(keys).write(records, ENCRYPTION_KEY, Put::CREATE).await?;
            state.encryption = Record::read(records, ENCRYPTION_KEY).await?;
        }
    }
    state.check_keys(datastore.keys())
}

/// For a turn that holds the lease: refuses the wrong keys, and notes the right ones beside the
/// copy, for the commands that run inside it.
pub fn begin_turn(datastore: &Datastore, state: &DatastoreState, copy: &LocalCopy) -> Result<()> {
    state.check_keys(datastore.keys())?;
    let path = copy.shared_dir().join(RECORD_NAME);
    match &state.encryption {
        same if *same == files::read_json(&path) => Ok(()),
        Some(record) => files::write_json(&path, record),
        None => base::files::remove(&path),
    }
}

/// Refuses a command whose keys are not those of the turn that it runs in. It sends no request.
pub fn check_inside_turn(datastore: &Datastore, copy: &LocalCopy) -> Result<()> {
    let record = files::read_json(&copy.shared_dir().join(RECORD_NAME));
    Record::check_writer(record.as_ref(), datastore.keys(), THE_DATASTORE)
}

/// It needs no key.
pub async fn survey(datastore: &Datastore) -> Result<(Survey, Option<Record>)> {
    let record = Record::read(datastore.records(), ENCRYPTION_KEY).await?;
    Ok((Survey::of(datastore.store(), entries(datastore).await?).await?, record))
}

/// Refuses what [`rewrite`] would, and takes no lease.
pub(crate) async fn check(datastore: &Datastore) -> Result<marker::Marker> {
    let (state, keys) =
        (state::read_unchecked(datastore, &mut StateCache::default()).await?, datastore.keys());
    keys.check_writable()?;
    state.encryption.iter().try_for_each(|record| record.check_change(keys, THE_DATASTORE))?;
    let empty = || Error::of(Code::NotADatastore, format!("{} is empty", datastore.root()));
    state.marker.ok_or_else(empty)
}

/// Makes the datastore's recipients those of its keys. No turn can write from the first step to the
/// last, even after a crash, so that no copy of an old file is made behind our back.
pub(crate) async fn rewrite(
    datastore: &Datastore,
    lease: &Lease,
    progress: Progress<'_>,
) -> Result<(Survey, Record)> {
    let (store, marker) = (datastore.store(), check(datastore).await?);
    let mut record = Record::new(datastore.keys());
    lease.check().await?;
    marker::set_encrypted(datastore, &marker).await?;
    record.unfinished = true;
    record.write(datastore.records(), ENCRYPTION_KEY, Put::OVERWRITE).await?;

    let rewrite = async |entry: &Entry| match chunk_digest(&entry.key) {
        Some(digest) => reseal_chunk(store, &entry.key, digest).await,
        None => reseal(store, entry, &entry.key).await,
    };
    let survey = async || Survey::of(store, entries(datastore).await?).await;
    let survey = rewrite_all(store, survey, rewrite, progress).await?;
    history::renew_sizes(datastore).await?;

    lease.check().await?;
    // A damaged file is lost anyway. Any other that is left would be lost to the next turns.
    let damaged = survey.failures.iter().filter(|error| error.kind == Kind::Damaged).count();
    record.unfinished = survey.others(&record.recipients()).count() > damaged;
    record.write(datastore.records(), ENCRYPTION_KEY, Put::OVERWRITE).await?;
    Ok((survey, record))
}

/// Every object that holds content.
async fn entries(datastore: &Datastore) -> Result<Vec<Entry>> {
    let mut entries = datastore.ask(datastore.store().list("")).await?;
    let is_file = |key: &str| {
        key.ends_with(".ltx") && (key.starts_with(REPLICAS) || key.starts_with("_history/"))
    };
    entries.retain(|entry| is_file(&entry.key) || chunk_digest(&entry.key).is_some());
    Ok(entries)
}

/// The SHA-256 in the name of a chunk, or of the history's copy of one.
fn chunk_digest(key: &str) -> Option<Vec<u8>> {
    let below = key.strip_prefix("_blobs/").or_else(|| key.strip_prefix("_history/chunks/"))?;
    let name = below.rsplit('/').next()?.split('_').next()?;
    hex::decode(name).ok().filter(|digest| digest.len() == Sha256::output_size())
}

/// A chunk's own content may be an age file, so only its digest tells whether it is plain.
async fn reseal_chunk(store: &SharedStore, key: &str, digest: Vec<u8>) -> Result<()> {
    let Some(stored) = store.get(key, 0..u64::MAX).await? else { return Ok(()) };
    let (is_plain, mut content) =
        blocking(move || (Sha256::digest(&stored)[..] == digest, stored)).await;
    if !is_plain && let Some(it) = Envelope::of(store.keys(), &content, content.len() as u64)? {
        content = it.open(0..it.content_bytes(), 0, vec![content]).await?;
    }
    store.put(key, seal(store.keys(), content).await?, Put::OVERWRITE).await.map(drop)
}
