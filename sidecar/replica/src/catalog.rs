//! The files of a replica in memory: which of them lead to a state, and why none do.

use std::collections::BTreeMap;

use base::{Code, Error, Result, Txid};
use jiff::Timestamp;

use crate::layout::{FileId, FileInfo, Level};
use crate::routes::Routes;

/// swamp and scripts written for Litestream look for these words.
const NO_MATCH: &str = "no matching backup files available";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// For each level, by last and then first TXID.
    levels: [BTreeMap<(Txid, Txid), FileInfo>; 10],
}

impl Catalog {
    pub fn insert(&mut self, file: FileInfo) {
        self.levels[usize::from(file.id.level.get())].insert((file.id.max, file.id.min), file);
    }

    pub fn remove(&mut self, id: FileId) -> Option<FileInfo> {
        self.levels[usize::from(id.level.get())].remove(&(id.max, id.min))
    }

    pub fn get(&self, id: FileId) -> Option<&FileInfo> {
        self.levels[usize::from(id.level.get())].get(&(id.max, id.min))
    }

    pub fn len(&self) -> usize {
        self.levels.iter().map(BTreeMap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The files of a level, oldest first.
    pub fn files(&self, level: Level) -> impl DoubleEndedIterator<Item = &FileInfo> + Clone {
        self.levels[usize::from(level.get())].values()
    }

    /// The file of a level that has its highest TXID.
    pub fn last(&self, level: Level) -> Option<&FileInfo> {
        self.files(level).next_back()
    }

    /// Every file, level by level.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &FileInfo> + Clone {
        self.levels.iter().flat_map(BTreeMap::values)
    }

    /// The highest TXID at any level, whether or not it can be restored.
    pub fn newest(&self) -> Option<Txid> {
        Level::all().filter_map(|level| self.last(level)).map(|file| file.id.max).max()
    }

    /// The files that end at a TXID, lowest level first.
    pub fn ending_at(&self, txid: Txid) -> impl Iterator<Item = &FileInfo> {
        let range = (txid, Txid::FIRST)..=(txid, txid);
        self.levels.iter().flat_map(move |files| files.range(range.clone()).map(|(_, file)| file))
    }

    /// One file for each TXID at which any ends, ascending. Of several, the lowest level's.
    pub fn ends(&self) -> Vec<FileInfo> {
        let mut files: Vec<_> = self.iter().copied().collect();
        files.sort_by_key(|file| file.id.max);
        files.dedup_by_key(|file| file.id.max);
        files
    }

    /// The files that build the state at `goal` from nothing, in the order in which they apply.
    pub fn plan(&self, goal: Txid) -> Result<Vec<FileInfo>> {
        self.plan_from(None, goal)
    }

    /// The cheapest files that lead from the state at `position` to `goal`: none if it is there
    /// already, and a plan from nothing if it lies beyond.
    pub fn plan_from(&self, position: Option<Txid>, goal: Txid) -> Result<Vec<FileInfo>> {
        self.latest()?;
        if position == Some(goal) {
            return Ok(Vec::new());
        }
        let usable = self.iter().filter(|file| file.id.max <= goal);
        let route = match position.filter(|&position| position < goal) {
            Some(position) => Routes::explore(Some(position), usable).to(goal),
            None => {
                // Always start at the newest snapshot. It was read from the live database, so it
                // has any commit that the files before it missed.
                let snapshot = (usable.clone())
                    .rfind(|file| file.id.level == Level::SNAPSHOT && file.id.is_image());
                let base = snapshot.map(|file| file.id.max);
                let later = usable.filter(|file| Some(file.id.max) > base);
                Routes::explore(None, later.chain(snapshot)).to(goal)
            }
        };
        route.ok_or_else(|| self.why_unreachable(goal))
    }

    /// Every TXID that can be restored, ascending.
    pub fn points(&self) -> Vec<Txid> {
        Routes::explore(None, self.iter()).reachable()
    }

    /// As [`Self::newest`], but an empty replica is an error.
    pub fn latest(&self) -> Result<Txid> {
        self.newest().ok_or_else(|| {
            Error::of(Code::ReplicaEmpty, format!("{NO_MATCH}: the replica is empty"))
        })
    }

    /// Accepts `found`, the last TXID from before `time`, unless lost files may hide a later one.
    pub fn last_before(&self, time: Timestamp, found: Option<Txid>) -> Result<Txid> {
        let Some(txid) = found else {
            return Err(Error::of(Code::ReplicaLacksRestorePoint, format!(
                "{NO_MATCH}: timestamp does not exist: the replica has nothing from before {time}"
            ))
            .with_hint(self.nearest_points(None)));
        };
        match self.first_after(found) {
            Some(next) if next > txid.next() => {
                Err(gap(found, next).with_hint(self.nearest_points(found)))
            }
            _ => Ok(txid),
        }
    }

    /// The lowest first TXID among the files that end after `position`.
    fn first_after(&self, position: Option<Txid>) -> Option<Txid> {
        self.iter().filter(|file| Some(file.id.max) > position).map(|file| file.id.min).min()
    }

    fn why_unreachable(&self, goal: Txid) -> Error {
        let reached = self.points().into_iter().rfind(|&point| point < goal);
        let error = match self.first_after(reached) {
            Some(next) if next > Txid::after(reached) => {
                let error = gap(reached, next);
                let latest = self.newest() == Some(goal) && reached.is_some();
                if latest { error } else { error.during(NO_MATCH) }
            }
            next => {
                let why = match next {
                    None => "is beyond the replica's newest",
                    Some(_) if self.ending_at(goal).next().is_some() => {
                        "needs earlier files that have expired or are lost"
                    }
                    Some(_) => "was compacted or has expired",
                };
                Error::of(Code::ReplicaLacksRestorePoint, format!("{NO_MATCH}: TXID {goal} {why}"))
            }
        };
        error.with_hint(self.nearest_points(Some(goal)))
    }

    fn nearest_points(&self, wanted: Option<Txid>) -> String {
        let points = self.points();
        let (before, after) =
            points.split_at(points.partition_point(|&point| Some(point) <= wanted));
        let named: Vec<_> = (before.last().into_iter().chain(after.first()))
            .filter_map(|&point| self.ending_at(point).next())
            .map(|file| format!("TXID {} ({})", file.id.max, file.time))
            .collect();
        match &named[..] {
            [] => "the replica has no restorable point".into(),
            [only] => format!("the nearest restorable point is {only}"),
            _ => format!("the nearest restorable points are {}", named.join(" and ")),
        }
    }
}

fn gap(reached: Option<Txid>, next: Txid) -> Error {
    let have = reached.map_or(0, Txid::get);
    Error::of(
        Code::ReplicaHasGap,
        format!(
            "non-contiguous ltx files: have up to {have:016x} but next file starts at {next}: \
         transactions {}-{:016x} are missing from the replica",
            Txid::after(reached),
            next.get() - 1
        ),
    )
}

impl FromIterator<FileInfo> for Catalog {
    fn from_iter<I: IntoIterator<Item = FileInfo>>(files: I) -> Self {
        let mut catalog = Self::default();
        files.into_iter().for_each(|file| catalog.insert(file));
        catalog
    }
}
