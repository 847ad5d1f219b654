//! Listing names and reading versions.

use base::{Code, Error, Result, printable};
use bytes::Bytes;
use serde::Serialize;

use super::Data;
use super::chunks::load_content;
use crate::format::{Content, Metadata, Version};
use crate::log::{Log, unreadable};
use crate::lookup;
use crate::rules::{Name, State};
use crate::version_cache::VersionCache;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    pub name: String,
    /// The live versions, in order. A name that has been emptied has none.
    pub versions: Vec<Version>,
    pub high_water: Version,
}

/// A live version.
pub(super) struct Found {
    pub metadata: Metadata,
    pub content: Content,
}

pub async fn list(data: &Data) -> Result<Vec<Listed>> {
    let listed = |(name, of): (&String, &Name)| Listed {
        name: name.clone(),
        versions: of.live.iter().collect(),
        high_water: of.high_water,
    };
    let names = data.run(None, move |data, log| {
        log.read(|| look(data, log, |state| state.names.iter().map(listed).collect()))
    });
    Ok(names.await?.unwrap_or_default())
}

pub async fn get(data: &Data, name: &str, version: Option<Version>) -> Result<Bytes> {
    let wanted = name.to_owned();
    let found = data.run(None, move |data, log| {
        log.read(|| {
            let version = look(data, log, |state| live_version(state, &wanted, version))??;
            find(data, log, &wanted, version)
        })
    });
    let Found { metadata, content } = found.await?.ok_or_else(|| not_found(name, version, None))?;
    if metadata.is_marker {
        let fate =
            metadata.renamed_to.map_or("deleted".into(), |to| format!("renamed to \"{to}\""));
        return Err(Error::of(Code::DataNotFound, printable(&format!("\"{name}\" was {fate}")))
            .with_hint("--version reads what it held before"));
    }
    load_content(data, content).await
}

/// Looks at the current versions. Call it inside a transaction.
pub(super) fn look<T>(data: &Data, log: &Log, inspect: impl FnOnce(&State) -> T) -> Result<T> {
    let mut cache = VersionCache::new(log, &data.partition, &data.db)?;
    cache.with(inspect).inspect(|_| cache.save())
}

pub(super) fn find(data: &Data, log: &Log, name: &str, version: Version) -> Result<Found> {
    let (of, key) = (&data.partition, data.model.metadata_key(name, version));
    let metadata = lookup::metadata(log, of, &key, (name, version.get()))?;
    let content = lookup::record(log, of, &data.model.content_key(name, version))?;
    metadata.zip(content).map(|(metadata, content)| Found { metadata, content }).ok_or_else(|| {
        unreadable(of, format!("version {version} of \"{name}\" is live, but its records are gone"))
            .with_hint("look for it in another checkout's copy, or `data delete` that version")
    })
}

/// The version asked for if it is live; by default, the greatest that is.
pub(super) fn live_version(state: &State, name: &str, asked: Option<Version>) -> Result<Version> {
    let known = state.names.get(name);
    let live =
        known.and_then(|known| asked.or(known.live.last()).filter(|&v| known.live.contains(v)));
    live.ok_or_else(|| not_found(name, asked, known))
}

pub(super) fn not_found(name: &str, asked: Option<Version>, known: Option<&Name>) -> Error {
    let name = printable(name);
    let cause = match (asked, known) {
        (_, None) => format!("there is no data named \"{name}\""),
        (None, Some(_)) => format!("\"{name}\" has no version left"),
        (Some(version), Some(_)) => format!("\"{name}\" has no live version {version}"),
    };
    Error::of(Code::DataNotFound, cause)
        .with_hint("`swamp-sidecar data list` shows the names and versions of a model")
}
