//! Finding out whom stored objects are encrypted for, and rewriting them for the present recipients.

use std::collections::{BTreeMap, BTreeSet};

use base::{Code, Error, Kind, Result, printable};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use store::encryption::{
    Envelope, HEADER_BYTES_MAX, KeyNames, Opener, seal_chunks, stored_bytes_max,
};
use store::{Entry, Pace, Put, SharedStore, ranges_of};

use super::Record;
use crate::duplicate::duplicate;
use crate::timeline::Tags;
use crate::{FileInfo, Replica, listing};

const HEADERS_AT_ONCE: usize = 32;
/// Each holds a part of an upload, or a chunk, in memory.
const REWRITES_AT_ONCE: usize = 4;
/// A process that began before us may add a file behind our back, which the next pass finds.
const PASSES_MAX: usize = 3;

/// Is told the bytes rewritten, and the bytes in all.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Whom objects are encrypted for.
#[derive(Debug, Default)]
pub struct Survey {
    /// `None` has the plain ones.
    pub objects: BTreeMap<Option<KeyNames>, Vec<Entry>>,
    /// How many files it has left beside the replica. They are never touched.
    pub of_litestream_0_3: usize,
    pub rewritten: usize,
    /// Why some could not be rewritten.
    pub failures: Vec<Error>,
}

impl Survey {
    /// It needs no identity.
    pub async fn of(store: &SharedStore, entries: Vec<Entry>) -> Result<Self> {
        let look = async |entry: Entry| {
            let start = store.get(&entry.key, 0..HEADER_BYTES_MAX).await?;
            Result::<_>::Ok(start.map(|start| (KeyNames::in_header(&start), entry)))
        };
        let entries = stream::iter(entries.into_iter().filter(|entry| entry.size > 0));
        let found: Vec<_> = entries.map(look).buffered(HEADERS_AT_ONCE).try_collect().await?;
        let mut survey = Self::default();
        for (names, entry) in found.into_iter().flatten() {
            survey.objects.entry(names).or_default().push(entry);
        }
        Ok(survey)
    }

    /// The objects that are not encrypted for exactly these recipients.
    pub fn others<'a>(&'a self, recipients: &'a KeyNames) -> impl Iterator<Item = &'a Entry> {
        let others =
            self.objects.iter().filter(move |(names, _)| names.as_ref() != Some(recipients));
        others.flat_map(|(_, entries)| entries)
    }
}

/// Of the replica's files, and of the copies that its tags hold.
async fn survey_files(replica: &Replica) -> Result<Survey> {
    let (entries, prefix) = (replica.store.list(&replica.prefix).await?, &replica.prefix);
    let catalog = listing::catalog(replica.store.capabilities().layout, prefix, &entries)?;
    let old = format!("{prefix}{}", crate::generations::FOLDER);
    let of_litestream_0_3 = entries.iter().filter(|it| it.key.starts_with(&old)).count();
    let own = |&FileInfo { id, size, time }| Entry { key: replica.key(id), size, time };
    let copies = Tags::of(replica).copies_prefix();
    let tagged =
        entries.into_iter().filter(|it| it.key.starts_with(&copies) && it.key.ends_with(".ltx"));
    let survey = Survey::of(&replica.store, catalog.iter().map(own).chain(tagged).collect());
    Ok(Survey { of_litestream_0_3, ..survey.await? })
}

/// With the replica's record.
pub async fn survey_replica(replica: &Replica) -> Result<(Survey, Option<Record>)> {
    let key = replica.record_key();
    futures::try_join!(survey_files(replica), Record::read(&replica.store, &key))
}

/// Where a replica `has_writer`, only that changes its recipients, since only a new TXID stops a
/// writer with the old ones.
pub async fn rewrite_replica(
    replica: &Replica,
    has_writer: bool,
    progress: Progress<'_>,
) -> Result<Survey> {
    let (store, keys) = (&replica.store, replica.store.keys());
    let (record, wanted) = (Record::read(store, &replica.record_key()).await?, Record::new(keys));
    keys.check_writable()?;
    record.iter().try_for_each(|record| record.check_change(keys, "it"))?;
    if record.as_ref() != Some(&wanted) {
        if has_writer {
            let state = match record {
                Some(record) => format!("still encrypted for {}", record.recipients()),
                None => "not encrypted".into(),
            };
            return Err(Error::of(Code::EncryptionRecipientsDiffer, format!("it is {state}"))
                .with_hint(
                    "first start `replicate` with these keys; if nothing writes this replica any \
                 more, pass --no-writer",
                ));
        }
        // With no record, only the files tell whether these keys are the replica's.
        let files = replica.list().await?;
        if let Some(newest) = files.ends().pop()
            && let Err(error) = replica.header(newest.id).await
            && error.kind != Kind::Damaged
        {
            return Err(error);
        }
        wanted.write(store, &replica.record_key(), Put::OVERWRITE).await?;
    }
    let rewrite = async |entry: &Entry| reseal(store, entry, &entry.key).await;
    rewrite_all(store, async || survey_files(replica).await, rewrite, progress).await
}

/// Has `rewrite` replace each surveyed object that is not for the store's recipients. It goes on past
/// one that is damaged or that no identity opens.
pub async fn rewrite_all(
    store: &SharedStore,
    survey: impl AsyncFn() -> Result<Survey>,
    rewrite: impl AsyncFn(&Entry) -> Result<()>,
    progress: Progress<'_>,
) -> Result<Survey> {
    let recipients = store.keys().recipient_names();
    let (mut rewritten, mut failures, mut failed) = (0, Vec::new(), BTreeSet::new());
    for pass in 0.. {
        let survey = survey().await?;
        let due: Vec<_> =
            survey.others(&recipients).filter(|it| !failed.contains(&it.key)).collect();
        if due.is_empty() || pass == PASSES_MAX {
            return Ok(Survey { rewritten, failures, ..survey });
        }
        let (mut done, total) = (0, due.iter().map(|entry| entry.size).sum());
        let rewrites = stream::iter(due).map(async |entry| (entry, rewrite(entry).await));
        let mut rewrites = rewrites.buffer_unordered(REWRITES_AT_ONCE);
        while let Some((entry, outcome)) = rewrites.next().await {
            match outcome.map_err(|error| error.during(printable(&entry.key))) {
                Ok(()) => rewritten += 1,
                Err(error) if error.kind == Kind::NotFound => {}
                Err(error) if matches!(error.kind, Kind::Damaged | Kind::Refused) => {
                    failed.insert(entry.key.clone());
                    failures.push(error);
                }
                Err(error) => return Err(error),
            }
            done += entry.size;
            progress(done, total);
        }
    }
    unreachable!("the last pass returns")
}

/// As [`duplicate`], but a store with keys gets no copy that is plain, or is for other keys.
pub async fn copy(store: &SharedStore, from: &Entry, to: &str) -> Result<()> {
    if !store.keys().is_empty()
        && let Some(start) = store.get(&from.key, 0..HEADER_BYTES_MAX).await?
        && KeyNames::in_header(&start) != Some(store.keys().recipient_names())
    {
        return reseal(store, from, to).await;
    }
    duplicate(store, from, to).await
}

/// Stores the content of an LTX file, with its stamp, for the store's recipients. `to` may be the
/// file itself, which is replaced only once all of it has been read and found unaltered.
pub async fn reseal(store: &SharedStore, from: &Entry, to: &str) -> Result<()> {
    let (stamp, mut stored) = (store.stamp(&from.key).await?, ranges_of(store, from));
    let first: Bytes = stored.try_next().await?.unwrap_or_default();
    let envelope = Envelope::of(store.keys(), &first, from.size)?;
    let mut content = stream::iter([Ok(first)]).chain(stored).boxed();
    if let Some(envelope) = envelope {
        let opened = stream::try_unfold((Opener::new(envelope), content), |state| async move {
            let (mut opener, mut stored) = state;
            let Some(piece) = stored.try_next().await? else { return Result::<_>::Ok(None) };
            let pieces = stream::iter(opener.add(piece).await?).map(Ok);
            Ok(Some((pieces, (opener, stored))))
        });
        content = opened.try_flatten().boxed();
    }
    let bytes_max = Some(stored_bytes_max(from.size));
    let how = Put { stamp, pace: Pace::Frugal, bytes_max, ..Put::OVERWRITE };
    store.put_chunks(to, seal_chunks(store.keys(), content)?, how).await.map(drop)
}
