//! Listing names and reading versions.

use base::{Code, Error, Result, printable};
use serde::Serialize;

use super::Data;
use crate::format::Version;
use crate::rules::{Name, State};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    pub name: String,
    /// The live versions, in order. A name that has been emptied has none.
    pub versions: Vec<Version>,
    pub high_water: Version,
}

pub async fn list(data: &Data) -> Result<Vec<Listed>> {
    let listed = |(name, of): (&String, &Name)| Listed {
        name: name.clone(),
        versions: of.live.iter().collect(),
        high_water: of.high_water,
    };
    let names = data.run(None, move |data, log| {
        log.read(|| data.look(log, |state| state.names.iter().map(listed).collect()))
    });
    Ok(names.await?.unwrap_or_default())
}

pub async fn get(
    data: &Data,
    name: &str,
    version: Option<Version>,
    write: impl FnMut(&[u8]) -> Result<()> + Send + 'static,
) -> Result<()> {
    let wanted = name.to_owned();
    let content = data.run(None, move |data, log| {
        log.read(|| {
            let version = data.look(log, |state| live_version(state, &wanted, version))??;
            let metadata = data.metadata(log, &wanted, version)?;
            if !metadata.is_marker {
                return data.content(log, &wanted, version);
            }
            let fate =
                metadata.renamed_to.map_or("deleted".into(), |to| format!("renamed to \"{to}\""));
            Err(Error::of(Code::DataNotFound, printable(&format!("\"{wanted}\" was {fate}")))
                .with_hint("--version reads what it held before"))
        })
    });
    let content = content.await?.ok_or_else(|| not_found(name, version, None))?;
    data.chunks.download(&data.partition.namespace, &content, write).await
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
