//! The record of a point.

use base::{Result, Txid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::names::{FILES, POINTS, Place, Step};
use crate::Datastore;
use crate::record::{decode, txid};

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

/// Every point, oldest first, with the time at which the store got its record.
pub async fn list(datastore: &Datastore) -> Result<Vec<(Place, Timestamp)>> {
    let entries = datastore.ask(datastore.records().list(POINTS)).await?;
    let mut places: Vec<_> =
        entries.iter().filter_map(|entry| Some((Place::of_key(&entry.key)?, entry.time))).collect();
    places.sort();
    Ok(places)
}
