//! Which files lead to a state, and why none do. Pure: it sees only the catalog.

use std::collections::BTreeMap;

use base::{Code, Error, Result, Txid};
use jiff::Timestamp;

use super::{Catalog, FileInfo, Level};

/// swamp and scripts written for Litestream look for these words.
const NO_MATCH: &str = "no matching backup files available";

/// What one more request costs, in bytes.
const REQUEST_COST: u64 = 2048;

impl Catalog {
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
                // A snapshot is read from the live database, so it mends whatever the files before
                // it lost. If the newest leads nowhere, no older one does.
                let snapshot = (usable.clone())
                    .rfind(|file| file.id.level == Level::SNAPSHOT && file.id.is_image());
                let base = snapshot.map(|file| file.id.max);
                let later = usable.filter(|file| Some(file.id.max) > base);
                Routes::explore(None, later.chain(snapshot)).to(goal)
            }
        };
        route.ok_or_else(|| self.explain(goal))
    }

    /// Every TXID that can be restored, ascending.
    pub fn points(&self) -> Vec<Txid> {
        Routes::explore(None, self.iter()).last_steps.into_keys().collect()
    }

    /// [`Self::newest`], for a caller that cannot do with an empty replica.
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
            .with_hint(self.nearest(None)));
        };
        match self.first_after(found) {
            Some(next) if next > txid.next() => {
                Err(gap(found, next).with_hint(self.nearest(found)))
            }
            _ => Ok(txid),
        }
    }

    /// Where the earliest file that reaches beyond `position` starts.
    fn first_after(&self, position: Option<Txid>) -> Option<Txid> {
        self.iter().filter(|file| Some(file.id.max) > position).map(|file| file.id.min).min()
    }

    fn explain(&self, goal: Txid) -> Error {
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
        error.with_hint(self.nearest(Some(goal)))
    }

    fn nearest(&self, wanted: Option<Txid>) -> String {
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

/// The cheapest way to every state that can be reached from one.
struct Routes<'a> {
    start: Option<Txid>,
    /// The last file on the way to a state, and the state that it is applied to.
    last_steps: BTreeMap<Txid, (&'a FileInfo, Option<Txid>)>,
}

impl<'a> Routes<'a> {
    fn explore(start: Option<Txid>, files: impl Iterator<Item = &'a FileInfo>) -> Self {
        let mut files: Vec<_> = files.filter(|file| Some(file.id.max) > start).collect();
        files.sort_by_key(|file| (file.id.max, file.id.min, std::cmp::Reverse(file.id.level)));
        // A file applies to every state from just before its first TXID, so a state is worth
        // building on only while no later one is as cheap. These ascend in both TXID and cost.
        let mut frontier = vec![(start, 0u64)];
        let mut last_steps = BTreeMap::new();
        for rivals in files.chunk_by(|a, b| a.id.max == b.id.max) {
            let steps = rivals.iter().filter_map(|&file| {
                let first = frontier.partition_point(|&(state, _)| !file.id.continues(state));
                let &(state, cost) = frontier.get(first)?;
                Some((cost.saturating_add(file.size).saturating_add(REQUEST_COST), file, state))
            });
            let Some((cost, file, state)) = steps.min_by_key(|step| step.0) else { continue };
            last_steps.insert(file.id.max, (file, state));
            frontier.truncate(frontier.partition_point(|&(_, other)| other < cost));
            frontier.push((Some(file.id.max), cost));
        }
        Self { start, last_steps }
    }

    fn to(&self, goal: Txid) -> Option<Vec<FileInfo>> {
        let (mut state, mut files) = (Some(goal), Vec::new());
        while state != self.start {
            let &(file, before) = self.last_steps.get(&state?)?;
            files.push(*file);
            state = before;
        }
        files.reverse();
        Some(files)
    }
}
