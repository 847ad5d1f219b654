//! The record of a point.

use std::collections::BTreeMap;

use base::{Result, Txid};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::names::{FILES, POINTS, Place, Step};
use crate::Datastore;
use crate::record::{decode, txid};

const RECORDS_AT_ONCE: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub author: Option<String>,
    pub changed_bytes: Option<u64>,
    /// Of the database. Litestream's files have none.
    pub digest: Option<String>,
    /// When the first file was made.
    pub based_at: Timestamp,
    /// They restore the point, in this order. The first has every page.
    pub files: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    /// The TXIDs in its header, which are the chain's own and not those of any lineage.
    #[serde(with = "txid")]
    pub min: Txid,
    #[serde(with = "txid")]
    pub max: Txid,
    pub size: u64,
    /// Of the point that it was made for. Caches tell files of one name apart by it.
    pub time: Timestamp,
    /// How often its pages have been merged. `None` for a file that is too large to be merged.
    pub merges: Option<u8>,
}

impl File {
    pub fn key(&self) -> String {
        format!("{FILES}{}", self.name)
    }
}

impl Record {
    /// `None` if it is gone or damaged.
    pub async fn read(datastore: &Datastore, place: Place) -> Result<Option<Self>> {
        let record = datastore.fetch(&place.key()).await?.and_then(|bytes| decode::<Self>(&bytes));
        Ok(record.filter(|Self { files, .. }| {
            !files.is_empty() && files.iter().all(|file| Step::of_name(&file.name).is_some())
        }))
    }
}

/// After files have been rewritten: gives each record the sizes that its files have now.
pub async fn renew_sizes(datastore: &Datastore) -> Result<()> {
    let files = datastore.ask(datastore.store().list(FILES)).await?;
    let sizes = &BTreeMap::from_iter(files.into_iter().map(|file| (file.key, file.size)));
    let renew = |(place, _): (Place, _)| async move {
        let Some(mut record) = Record::read(datastore, place).await? else { return Ok(()) };
        let before = record.files.clone();
        for file in &mut record.files {
            file.size = sizes.get(&file.key()).copied().unwrap_or(file.size);
        }
        if record.files == before {
            Ok(())
        } else {
            datastore.overwrite(&place.key(), &record).await
        }
    };
    stream::iter(list(datastore).await?).map(renew).buffered(RECORDS_AT_ONCE).try_collect().await
}

/// Every point, oldest first, with the time at which the store got its record.
pub async fn list(datastore: &Datastore) -> Result<Vec<(Place, Timestamp)>> {
    let entries = datastore.ask(datastore.records().list(POINTS)).await?;
    let mut places: Vec<_> =
        entries.iter().filter_map(|entry| Some((Place::of_key(&entry.key)?, entry.time))).collect();
    places.sort();
    Ok(places)
}
