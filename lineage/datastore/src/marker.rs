//! The format marker: whether a prefix is a datastore, is empty, or is somebody else's.

use std::path::Path;

use base::{Code, Error, Result, printable};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use store::Entry;
use store::create_only::{self, PROBE_NAME};

use crate::record::{LEASES, MARKER_KEY, decode, encode};
use crate::{Datastore, Root};

/// The file beside a copy that keeps the result of the probe for create-only writes.
pub const CREATE_ONLY_MEMO: &str = "create-only.json";
const FORMAT: u64 = 3;
/// The same with encrypted content. swamp refuses it, and so writes nothing plain there.
const ENCRYPTED_FORMAT: u64 = 1003;
/// Our `writtenBy`. A random id follows, which tells apart services with one bucket and path.
const WRITTEN_BY: &str = "swamp-sidecar ";
/// What file systems and consoles leave in a folder that its owner thinks of as empty.
const IGNORED_NAMES: [&str; 5] = ["", ".DS_Store", ".gitkeep", ".keep", "lost+found/"];
const LEAVE_IT_TO_SWAMP: &str =
    "only swamp can take turns on it; `swamp-sidecar replicate` can back up its commits.db";

#[derive(Clone, Debug)]
pub struct Marker {
    /// Unique to this datastore. A marker that swamp wrote has none.
    pub id: Option<String>,
    pub is_encrypted: bool,
}

impl Marker {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            format: u64,
            min_reader_format: Option<u64>,
            #[serde(default)]
            written_by: serde_json::Value,
        }
        let Some(fields) = decode::<Fields>(&bytes) else {
            return Err(Error::of(
                Code::DatastoreFormatMarkerInvalid,
                format!("{MARKER_KEY} is not a format marker"),
            ));
        };
        let format = fields.min_reader_format.filter(|&min| min > FORMAT).unwrap_or(fields.format);
        if ![FORMAT, ENCRYPTED_FORMAT].contains(&format) {
            return Err(Error::of(
                Code::DatastoreFormatUnsupported,
                format!("the datastore has format {format}, and only format {FORMAT} is supported"),
            ));
        }
        let id = fields.written_by.as_str().and_then(|by| by.strip_prefix(WRITTEN_BY));
        Ok(Self { id: id.map(str::to_owned), is_encrypted: format == ENCRYPTED_FORMAT })
    }
}

/// Whether the prefix is a datastore, and not a plain replica. It takes one request.
pub async fn exists(datastore: &Datastore) -> Result<bool> {
    Ok(datastore.records().get(MARKER_KEY, 0..1).await?.is_some())
}

/// `None` for an empty prefix. One that holds anything but a datastore is refused.
pub async fn read(datastore: &Datastore) -> Result<Option<Marker>> {
    if let Root::Folder(folder) = datastore.root() {
        refuse_filesystem_datastore(folder.as_ref())?;
    }
    let mut found = datastore.fetch(MARKER_KEY).await?;
    if found.is_none()
        && let Some(stranger) = first_foreign_name(datastore).await?
    {
        // A first writer may have set the datastore up since we asked.
        found = datastore.fetch(MARKER_KEY).await?;
        if found.is_none() {
            refuse_unreplicated(datastore).await?;
            return Err(Error::of(
                Code::NotADatastore,
                format!("{} holds {}, but no datastore", datastore.root(), printable(&stranger)),
            )
            .with_hint("check --replica: a new datastore needs an empty folder or prefix"));
        }
    }
    found.map(Marker::parse).transpose().map_err(|error| error.during(datastore.root()))
}

async fn first_foreign_name(datastore: &Datastore) -> Result<Option<String>> {
    let names = datastore.ask(datastore.records().children("")).await?;
    let is_litter =
        |name: &String| IGNORED_NAMES.contains(&name.as_str()) || name.starts_with(PROBE_NAME);
    for name in names.into_iter().filter(|name| !is_litter(name)) {
        // A folder makes `_control/` a moment before the marker appears in it. And a writer that
        // has not yet found its datastore deleted creates its next fence there.
        let is_fence = |entry: &Entry| {
            entry.key.strip_prefix(LEASES).is_some_and(|name| name.starts_with("fence-"))
        };
        if name != "_control/"
            || !datastore.ask(datastore.records().list(&name)).await?.iter().all(is_fence)
        {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Refuses swamp's filesystem datastore, which has no lineage and so would look empty.
pub(crate) async fn refuse_unreplicated(datastore: &Datastore) -> Result<()> {
    if datastore.ask(datastore.records().get("commits.db", 0..1)).await?.is_none() {
        return Ok(());
    }
    Err(Error::of(
        Code::NotADatastore,
        format!(
            "{} is a swamp filesystem datastore: it has a commits.db and no lineage",
            datastore.root()
        ),
    )
    .with_hint(LEAVE_IT_TO_SWAMP))
}

/// Refuses the folder of swamp's filesystem datastore, as a place for lineages or for a copy. swamp
/// guards its `commits.db` with another lease, and looks for its chunks only there.
pub fn refuse_filesystem_datastore(folder: &Path) -> Result<()> {
    // A crash can leave this marker blank, or without the database.
    if !folder.join("datastore-format.json").exists() {
        return Ok(());
    }
    let message = format!("{} is a swamp filesystem datastore", folder.display());
    Err(Error::of(Code::NotADatastore, message).with_hint(LEAVE_IT_TO_SWAMP))
}

/// Before a first write: creates the marker if there is none.
pub async fn set_up(datastore: &Datastore, found: Option<Marker>) -> Result<Marker> {
    require_create_only(datastore, None).await?;
    datastore.keys().check_writable()?;
    match found {
        Some(marker) => Ok(marker),
        None => create(datastore).await,
    }
}

/// The datastore is encrypted from the start if there are keys.
async fn create(datastore: &Datastore) -> Result<Marker> {
    let format = if datastore.keys().is_empty() { FORMAT } else { ENCRYPTED_FORMAT };
    let fresh =
        json!({"format": format, "writtenBy": WRITTEN_BY.to_owned() + &datastore.clock().uuid()});
    match datastore.create(MARKER_KEY, &fresh).await? {
        true => Marker::parse(encode(&fresh)),
        false => Marker::parse(datastore.fetch(MARKER_KEY).await?.unwrap_or_default()),
    }
}

/// It keeps the datastore's id.
pub(crate) async fn set_encrypted(datastore: &Datastore, marker: &Marker) -> Result<()> {
    let written_by = marker.id.as_ref().map(|id| format!("{WRITTEN_BY}{id}"));
    let marked = json!({"format": ENCRYPTED_FORMAT, "writtenBy": written_by});
    datastore.overwrite(MARKER_KEY, &marked).await
}

/// Refuses a store on which two writers could both take the lease. The file `memo` keeps the result
/// of a probe for later commands.
pub async fn require_create_only(datastore: &Datastore, memo: Option<&Path>) -> Result<()> {
    datastore.ask(create_only::require(datastore.records(), memo)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_format_3_is_read() {
        let parse = |text: &'static str| {
            Marker::parse(text.into()).map(|marker| marker.id).map_err(|error| error.code.unwrap())
        };
        assert_eq!(parse(r#"{"format":3,"writtenBy":"20261028.1","x":1}"#), Ok(None));
        assert_eq!(parse(r#"{"format":3,"writtenBy":"swamp-sidecar a"}"#), Ok(Some("a".into())));
        for newer in [r#"{"format":2}"#, r#"{"format":4}"#, r#"{"format":3,"minReaderFormat":4}"#] {
            assert_eq!(parse(newer), Err(Code::DatastoreFormatUnsupported));
        }
        for invalid in ["", "3", r#"{"format":"3"}"#] {
            assert_eq!(parse(invalid), Err(Code::DatastoreFormatMarkerInvalid));
        }
    }
}
