//! Deleting versions, by name or by age. Either may empty a name, whose high water then stays.

use std::collections::BTreeMap;
use std::time::Duration;

use base::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::Data;
use super::ops::Target;
use super::read::{live_version, not_found};
use crate::Author;
use crate::format::{Action, Metadata, Op, Version};
use crate::log::{Log, NEWEST};
use crate::lookup;
use crate::rules::State;
use crate::writer::Appender;

/// Keeps a commit at about a thousand ops, and so its transaction short.
const VERSIONS_PER_COMMIT: usize = 400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Removed {
    pub versions: u64,
    pub names_emptied: u64,
}

pub async fn delete(
    data: &Data,
    author: &Author,
    name: &str,
    version: Option<Version>,
) -> Result<Removed> {
    let owned = name.to_owned();
    let removed = data.change(author, move |data, log, author| {
        data.appending(log, author, |data, appender| {
            let targets = |state: &State| -> Result<Vec<_>> {
                live_version(state, &owned, version)?;
                let live = state.names[&owned].live.iter();
                let chosen = live.filter(|&live| version.is_none_or(|asked| asked == live));
                Ok(chosen.map(|version| (owned.clone(), version)).collect())
            };
            let targets = log.read(|| appender.cache.with(targets))??;
            remove(data, appender, Action::Delete, &targets)
        })
    });
    removed.await?.ok_or_else(|| not_found(name, version, None))
}

pub async fn gc(data: &Data, author: &Author, age: Duration) -> Result<Removed> {
    let cutoff = data.clock.now().checked_sub(age).unwrap_or(Timestamp::MIN);
    let removed = data.change(author, move |data, log, author| {
        let targets = created_before(data, log, cutoff)?;
        data.appending(log, author, |data, appender| remove(data, appender, Action::Gc, &targets))
    });
    Ok(removed.await?.unwrap_or_default())
}

/// The live versions that are known to be older than `cutoff`, in order.
fn created_before(data: &Data, log: &Log, cutoff: Timestamp) -> Result<Vec<(String, Version)>> {
    let mut old = BTreeMap::new();
    let judge = |of: &Metadata| {
        ((of.name.clone(), of.version), of.created_at.is_some_and(|at| at < cutoff))
    };
    lookup::each_base_version(log, &data.partition, |metadata| old.extend([judge(&metadata)]))?;
    for stored in log.commits(&data.partition, 0, NEWEST) {
        for op in stored?.parse()?.ops {
            if let Op::DataVersion { metadata, .. } = &op {
                old.extend([judge(metadata)]);
            } else if let Some((name, version)) = op.deletes() {
                old.remove(&(name.to_owned(), version));
            }
        }
    }
    Ok(old.into_iter().filter_map(|(version, is_old)| is_old.then_some(version)).collect())
}

/// `targets` is sorted, so a name loses its oldest versions first and stays readable throughout.
pub fn remove(
    data: &Data,
    appender: &mut Appender,
    action: Action,
    targets: &[(String, Version)],
) -> Result<Removed> {
    let log = appender.cache.log;
    let mut removed = Removed::default();
    for batch in targets.chunks(VERSIONS_PER_COMMIT) {
        log.write(|| {
            let mut ops = Vec::new();
            appender.cache.with(|state| {
                for versions in batch.chunk_by(|a, b| a.0 == b.0) {
                    let name = &versions[0].0;
                    let mut live =
                        state.names.get(name).map(|of| of.live.clone()).unwrap_or_default();
                    let (before, target) = (live.len(), Target { model: &data.model, name });
                    ops.extend(target.delete(action, versions.iter().map(|it| it.1), &mut live));
                    removed.versions += before - live.len();
                    removed.names_emptied += u64::from(before > 0 && live.is_empty());
                }
            })?;
            // Another command inside the same turn may have deleted them meanwhile.
            (!ops.is_empty()).then(|| appender.append(|_| Ok(ops))).transpose()
        })?;
    }
    Ok(removed)
}
