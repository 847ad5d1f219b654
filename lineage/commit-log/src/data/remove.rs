//! Deleting versions, by name or by age. Either may empty a name, whose high water then stays.

use std::collections::BTreeMap;
use std::time::Duration;

use base::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::Data;
use super::read::{live_version, not_found};
use crate::Author;
use crate::format::{Action, Metadata, Op, Version};
use crate::log::{Log, NEWEST};
use crate::rules::{State, VersionSet};
use crate::writer::Appender;

/// Keeps a commit at about a thousand ops, and so its transaction short.
const VERSIONS_PER_COMMIT: usize = 400;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Removed {
    pub versions: u64,
    pub names_emptied: u64,
}

impl Data {
    /// Deletes one version of a name, or all of them.
    pub async fn delete(
        &self,
        author: &Author,
        name: &str,
        version: Option<Version>,
    ) -> Result<Removed> {
        let owned = name.to_owned();
        let removed = self.change(author, move |data, log, author| {
            data.appending(log, author, |data, appender| {
                let doomed = |state: &State| -> Result<Vec<_>> {
                    live_version(state, &owned, version)?;
                    let live = state.names[&owned].live.iter();
                    let chosen = live.filter(|&live| version.is_none_or(|asked| asked == live));
                    Ok(chosen.map(|version| (owned.clone(), version)).collect())
                };
                let doomed = log.read(|| appender.tracker.with(doomed))??;
                data.remove(appender, Action::Delete, &doomed)
            })
        });
        removed.await?.ok_or_else(|| not_found(name, version, None))
    }

    /// Deletes every version that was created more than `age` ago, the latest of a name included.
    pub async fn gc(&self, author: &Author, age: Duration) -> Result<Removed> {
        let cutoff = self.clock.now().checked_sub(age).unwrap_or(Timestamp::MIN);
        let removed = self.change(author, move |data, log, author| {
            let doomed = data.created_before(log, cutoff)?;
            data.appending(log, author, |data, appender| data.remove(appender, Action::Gc, &doomed))
        });
        Ok(removed.await?.unwrap_or_default())
    }

    /// The live versions that are known to be older than `cutoff`, in order.
    fn created_before(&self, log: &Log, cutoff: Timestamp) -> Result<Vec<(String, Version)>> {
        let mut old = BTreeMap::new();
        let judge = |of: &Metadata| {
            ((of.name.clone(), of.version), of.created_at.is_some_and(|at| at < cutoff))
        };
        log.each_base_version(&self.partition, |metadata| old.extend([judge(&metadata)]))?;
        for stored in log.commits(&self.partition, 0, NEWEST) {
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

    /// `doomed` is sorted, so a name loses its oldest versions first and stays readable throughout.
    fn remove(
        &self,
        appender: &mut Appender,
        action: Action,
        doomed: &[(String, Version)],
    ) -> Result<Removed> {
        let log = appender.tracker.log;
        let mut removed = Removed::default();
        for batch in doomed.chunks(VERSIONS_PER_COMMIT) {
            log.write(|| {
                let ops = appender.tracker.with(|state| {
                    let names = batch.chunk_by(|a, b| a.0 == b.0);
                    names
                        .flat_map(|name| self.removal_ops(state, action, name, &mut removed))
                        .collect::<Vec<_>>()
                })?;
                // Another command inside the same turn may have deleted them meanwhile.
                if !ops.is_empty() {
                    appender.append(|_| Ok(ops))?;
                }
                Ok(())
            })?;
        }
        Ok(removed)
    }

    /// The ops that delete some versions of one name and keep its `latest` marker true.
    fn removal_ops(
        &self,
        state: &State,
        action: Action,
        doomed: &[(String, Version)],
        removed: &mut Removed,
    ) -> Vec<Op> {
        let name = &doomed[0].0;
        let mut live = state.names.get(name).map_or_else(VersionSet::default, |of| of.live.clone());
        let latest = live.last();
        let tombstone = |key, version| Op::Tombstone {
            intent: self.intent(action, name, version),
            key,
            expect: None,
        };
        let mut ops = Vec::new();
        for &(_, version) in doomed.iter().filter(|(_, version)| live.remove(*version)) {
            ops.push(tombstone(self.model.content_key(name, version), Some(version)));
            ops.push(tombstone(self.model.metadata_key(name, version), Some(version)));
            removed.versions += 1;
        }
        match live.last() {
            unchanged if unchanged == latest => {}
            Some(lower) => ops.push(self.set_latest(self.intent(action, name, None), name, lower)),
            None => {
                ops.push(tombstone(self.model.latest_key(name), None));
                removed.names_emptied += 1;
            }
        }
        ops
    }
}
