//! Tags: names for points, which keep them restorable.
//!
//! A tag has its own copies of the files that restore its point, so no retention needs to know of
//! it. The copies are made first and deleted last, so a tag that is listed has its files.
//!
//! ```text
//! PREFIX/NAME.json        the record
//! PREFIX/files/FOLDER/    a replica with the files of one plan
//! ```

use std::time::Duration;

use base::clock::SharedClock;
use base::{Code, Context, Error, Kind, Result, Txid, printable};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use store::{Put, SharedStore, Written, put_noting_doubt};

use super::points::{Point, State};
use super::wanted::{Wanted, is_name_character};
use crate::encryption::{self, Record};
use crate::{FileInfo, Replica};

const AUTOMATIC_LIFE: Duration = Duration::from_hours(30 * 24);
/// Copies that no record names may belong to a tag that is still being made, but not for this long.
const ORPHAN_AGE: Duration = Duration::from_hours(24);
const NAME_BYTES_MAX: usize = 100;
const RECORD_BYTES_MAX: u64 = 64 << 10;
const REQUESTS_MAX: usize = 32;
/// How often compaction may replace a file while it is being copied.
const COPY_ATTEMPTS_MAX: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    #[serde(skip)]
    pub name: String,
    pub point: Point,
    pub created: Timestamp,
    /// `None` for a user's tag, which lasts until it is deleted.
    pub expires: Option<Timestamp>,
    txid: u64,
    /// The Unix time at which the copying began, a dash, and a random number.
    folder: String,
    /// A request for this record went unanswered, and may bring it back after it is deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    resent: bool,
}

#[derive(Clone)]
pub struct Tags {
    store: SharedStore,
    prefix: String,
    /// The key of the record of whom copies must be encrypted for.
    encryption: Option<String>,
}

/// A name is a tag's if it can be typed as a point and means nothing else there.
pub fn check_name(name: &str) -> Result<()> {
    let why = match name.parse() {
        Ok(Wanted::Tag(same)) if same == name && name.len() <= NAME_BYTES_MAX => return Ok(()),
        Ok(Wanted::Latest | Wanted::Before(_)) => "it already names a point".into(),
        _ => format!(
            "a name starts with a letter, and has at most {NAME_BYTES_MAX} letters, digits, dots, dashes and underscores"
        ),
    };
    Err(Error::usage(format!("\"{}\" cannot be a tag: {why}", printable(name))))
}

impl Tags {
    /// `prefix` ends in `/`. `encryption` is the key of the [`Record`], if there is one.
    pub fn new(store: SharedStore, prefix: impl Into<String>, encryption: &str) -> Self {
        Self { store, prefix: prefix.into(), encryption: Some(encryption.into()) }
    }

    /// The tags of a plain replica.
    pub fn of(replica: &Replica) -> Self {
        Self::new(replica.store.clone(), format!("{}_tags/", replica.prefix), &replica.record_key())
    }

    /// For the replica's own writer, whose keys are checked, but may not yet be in the record.
    pub fn for_writer(self) -> Self {
        Self { encryption: None, ..self }
    }

    /// Newest point first. A damaged record is left out, with a warning.
    pub async fn list(&self) -> Result<Vec<Tag>> {
        let warn = |error: &Error| tracing::warn!(%error, "passing over a tag");
        let records = self.records().await?.into_iter();
        let mut tags: Vec<_> = records.filter_map(|tag| tag.inspect_err(warn).ok()).collect();
        tags.sort_by_key(|tag| std::cmp::Reverse(tag.point.time));
        Ok(tags)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Tag>> {
        check_name(name)?;
        let Some(bytes) = self.store.get(&self.key(name), 0..RECORD_BYTES_MAX).await? else {
            return Ok(None);
        };
        let tag = serde_json::from_slice::<Tag>(&bytes).ok();
        let tag = tag.filter(|tag| tag.txid > 0 && began(&tag.folder).is_some());
        let damaged = || Error::damaged(format!("the record of the tag {name} is damaged"));
        Ok(Some(Tag { name: name.into(), ..tag.ok_or_else(damaged)? }))
    }

    pub async fn state(&self, tag: &Tag) -> Result<State> {
        let (replica, txid) = (self.copies(&tag.folder), Txid::new(tag.txid).expect("was checked"));
        let catalog = replica.list().await?;
        State::new(replica, &catalog, txid).map_err(|error| {
            let lost = format!("the tag {} has lost files: {}", tag.name, error.message);
            Error::damaged(lost).with_code(Code::ReplicaDamaged)
        })
    }

    /// Makes a tag that lasts until it is deleted. Tagging the same point again changes nothing,
    /// except that an automatic tag then lasts too.
    pub async fn create(
        &self,
        name: &str,
        point: &Point,
        state: &State,
        clock: &SharedClock,
    ) -> Result<Tag> {
        self.put(name, point, state, None, clock).await
    }

    /// Keeps a point for 30 days, under the name `REASON-ID`, with its time added if that is taken.
    pub async fn create_automatic(
        &self,
        reason: &str,
        point: &Point,
        state: &State,
        clock: &SharedClock,
    ) -> Result<Tag> {
        let name = format!("{reason}-{}", point.id.replace(|c| !is_name_character(c), "-"));
        let expires = clock.now().checked_add(AUTOMATIC_LIFE).ok();
        match self.put(&name, point, state, expires, clock).await {
            Err(error) if error.has_code(Code::TagExists) => {
                let name = format!("{name}-{}", point.time.as_millisecond());
                self.put(&name, point, state, expires, clock).await
            }
            tag => tag,
        }
    }

    /// If its record is damaged, or may come back, its copies are left to [`Self::sweep`].
    pub async fn delete(&self, name: &str) -> Result<()> {
        let folder = match self.get(name).await {
            Ok(Some(tag)) => (!tag.resent).then_some(tag.folder),
            Ok(None) => return Err(Error::of(Code::TagUnknown, format!("there is no tag {name}"))),
            Err(error) if error.kind == Kind::Damaged => None,
            Err(error) => return Err(error),
        };
        self.store.delete(&[self.key(name)]).await?;
        match folder {
            Some(folder) => self.delete_copies(&folder).await,
            None => Ok(()),
        }
    }

    /// As [`Self::sweep`], beside other work that its failure must not fail.
    pub async fn tidy(&self, now: Timestamp) {
        if let Err(error) = self.sweep(now).await {
            tracing::warn!(%error, "cannot delete expired tags");
        }
    }

    /// Deletes the tags that have expired, and the copies that a crash left without a record.
    pub async fn sweep(&self, now: Timestamp) -> Result<()> {
        let records = self.records().await?;
        let (expired, kept): (Vec<_>, Vec<_>) =
            records.iter().flatten().partition(|tag| tag.expires.is_some_and(|end| end <= now));
        for tag in expired {
            self.store.delete(&[self.key(&tag.name)]).await?;
            self.delete_copies(&tag.folder).await?;
            tracing::info!(tag = tag.name, "an automatic tag has expired");
        }
        // Any copies may be those of a damaged record.
        if records.iter().any(Result::is_err) {
            return Ok(());
        }
        for folder in self.store.children(&self.copies_prefix()).await? {
            let folder = folder.trim_end_matches('/');
            let is_old = began(folder).is_some_and(|began| {
                now.duration_since(began).try_into().is_ok_and(|age: Duration| age > ORPHAN_AGE)
            });
            if is_old && !kept.iter().any(|tag| tag.folder == folder) {
                self.delete_copies(folder).await?;
            }
        }
        Ok(())
    }

    async fn put(
        &self,
        name: &str,
        point: &Point,
        state: &State,
        expires: Option<Timestamp>,
        clock: &SharedClock,
    ) -> Result<Tag> {
        if let Some(existing) = self.get(name).await? {
            return self.extend(existing, point, expires).await;
        }
        if let Some(key) = &self.encryption {
            Record::check_stored(&self.store, key).await?;
        }
        let created = clock.now();
        let folder = format!("{}-{:016x}", created.as_second().max(0), clock.random() as u64);
        if let Err(error) = self.copy(state, &folder).await {
            let _ = self.delete_copies(&folder).await;
            return Err(error.during(format!("copy the files of the tag {name}")));
        }
        clock.reach("tag: copied, not yet recorded").await;
        let (point, txid) = (point.clone(), state.txid.get());
        let tag = Tag { name: name.into(), point, created, expires, txid, folder, resent: false };
        if self.write(&tag, Put::CREATE).await? == Written::Stored {
            return Ok(tag);
        }
        let deleted = || Error::unavailable(format!("the tag {name} was deleted as it was made"));
        let existing = self.get(name).await?.ok_or_else(deleted)?;
        if existing.folder != tag.folder {
            self.delete_copies(&tag.folder).await?;
        }
        self.extend(existing, &tag.point, expires).await
    }

    /// Makes a tag that is already there last until `expires`, if it is of this point.
    async fn extend(&self, tag: Tag, point: &Point, expires: Option<Timestamp>) -> Result<Tag> {
        if !tag.point.is_same(point) {
            let Tag { name, point, .. } = tag;
            return Err(Error::of(Code::TagExists, format!("the tag {name} marks {point}"))
                .with_hint(format!("choose another name, or first run `tag --delete {name}`")));
        }
        self.state(&tag).await?;
        if tag.expires.is_none() || tag.expires == expires {
            return Ok(tag);
        }
        let tag = Tag { expires, ..tag };
        self.write(&tag, Put::OVERWRITE).await.map(|_| tag)
    }

    async fn copy(&self, state: &State, folder: &str) -> Result<()> {
        let (mut state, copies) = (state.clone(), self.copies(folder));
        let mut attempts = 0;
        loop {
            let copy = |&FileInfo { id, size, time }| {
                let from = store::Entry { key: state.replica.key(id), size, time };
                // Only the state's own store knows where its keys lead.
                let (store, to) = (state.replica.store.clone(), copies.key(id));
                async move { encryption::copy(&store, &from, &to).await }
            };
            let copying: Vec<_> = state.plan.iter().map(copy).collect();
            let outcomes: Vec<_> = stream::iter(copying).buffered(REQUESTS_MAX).collect().await;
            attempts += 1;
            match outcomes.into_iter().collect::<Result<()>>() {
                Err(error) if error.kind == Kind::NotFound && attempts < COPY_ATTEMPTS_MAX => {
                    state = state.listed_again().await?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn write(&self, tag: &Tag, how: Put) -> Result<Written> {
        let key = self.key(&tag.name);
        let record = |tag: &Tag| serde_json::to_vec(tag).map(Into::into).map_err(Error::failed);
        let records = [record(tag)?, record(&Tag { resent: true, ..tag.clone() })?];
        let sent = put_noting_doubt(&self.store, &key, records, how).await;
        Ok(sent.during(|| format!("write the tag {}", tag.name))?.written)
    }

    /// By name. The inner errors are those of damaged records.
    async fn records(&self) -> Result<Vec<Result<Tag>>> {
        let read = |file: String| async move {
            let name = file.strip_suffix(".json").filter(|name| check_name(name).is_ok());
            let Some(name) = name else { return Ok(None) };
            match self.get(name).await {
                Err(error) if error.kind != Kind::Damaged => Err(error),
                tag => Ok(tag.transpose()),
            }
        };
        let files = stream::iter(self.store.children(&self.prefix).await?);
        let records: Vec<_> = files.map(read).buffered(REQUESTS_MAX).try_collect().await?;
        Ok(records.into_iter().flatten().collect())
    }

    async fn delete_copies(&self, folder: &str) -> Result<()> {
        let files = self.store.list(&self.copies(folder).prefix).await?;
        self.store.delete(&files.into_iter().map(|file| file.key).collect::<Vec<_>>()).await
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}.json", self.prefix)
    }

    pub(crate) fn copies_prefix(&self) -> String {
        format!("{}files/", self.prefix)
    }

    fn copies(&self, folder: &str) -> Replica {
        Replica::new(self.store.clone(), format!("{}{folder}/", self.copies_prefix()))
    }
}

/// When the copying into a folder began. `None` for a name that is not one of ours.
fn began(folder: &str) -> Option<Timestamp> {
    let (seconds, random) = folder.split_once('-')?;
    u64::from_str_radix(random, 16).ok()?;
    Timestamp::from_second(seconds.parse().ok()?).ok()
}
