//! One generation's files, and which of them lead to a state.

use base::{Code, Error, Result, printable};
use jiff::Timestamp;
use store::Entry;

use super::names::{self, Name, Place, Position};

/// A snapshot or a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub key: String,
    pub at: Position,
    pub size: u64,
    /// The listed time, or that of a later file of its kind if that is earlier. They were uploaded
    /// in order, so one that is out of order has been touched since.
    pub time: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Generation {
    pub name: Name,
    /// The earliest and the latest time that is listed.
    pub began: Timestamp,
    pub written: Timestamp,
    pub snapshots: Vec<Stored>,
    pub segments: Vec<Stored>,
    /// A key in the layout of some other version, without which no state may be whole.
    foreign: Option<String>,
}

/// The files of one state.
#[derive(Clone, Debug)]
pub struct Plan {
    pub generation: Name,
    pub snapshot: Stored,
    pub segments: Vec<Stored>,
    /// The segment after the last, if a lost one between them could hide the state that is wanted.
    pub next: Option<Position>,
    /// The plan from the snapshot before, if that reaches the same state.
    pub fallback: Option<Box<Plan>>,
}

impl Stored {
    /// Whether this snapshot may hold commits from after the segment `last`, which `next` follows.
    /// A replay up to `last` would then mix two states.
    pub fn may_be_ahead(&self, last: Option<&Self>, next: &Self) -> bool {
        next.at.index == self.at.index && last.is_none_or(|last| last.time < self.time)
    }
}

impl Generation {
    /// Each file comes with the part of its key that follows the generation's name.
    pub(super) fn new(name: Name, files: &[(&str, &Entry)]) -> Self {
        let of_kind = |parse: fn(&str) -> Option<Position>| {
            let stored = |&(rest, Entry { key, size, time }): &(&str, &Entry)| {
                Some(Stored { key: key.clone(), at: parse(rest)?, size: *size, time: *time })
            };
            let mut found: Vec<_> = files.iter().filter_map(stored).collect();
            found.sort_by_key(|file| file.at);
            let mut earliest = Timestamp::MAX;
            for file in found.iter_mut().rev() {
                earliest = earliest.min(file.time);
                file.time = earliest;
            }
            found
        };
        let times = || files.iter().map(|(_, entry)| entry.time);
        let is_foreign = |rest| names::snapshot(rest).or(names::segment(rest)).is_none();
        Self {
            name,
            began: times().min().unwrap_or_default(),
            written: times().max().unwrap_or_default(),
            snapshots: of_kind(names::snapshot),
            segments: of_kind(names::segment),
            foreign: files.iter().find(|it| is_foreign(it.0)).map(|it| it.1.key.clone()),
        }
    }

    pub fn end(&self) -> Place {
        let last = self.snapshots.last().into_iter().chain(self.segments.last());
        let at = last.map(|file| file.at).max().unwrap_or(Position::start_of(0));
        Place { generation: self.name, at }
    }

    /// The last state that needs no file from after `last`, nor any from `before` or later.
    pub fn plan(&self, last: Option<Position>, before: Option<Timestamp>) -> Result<Plan> {
        if let Some(key) = &self.foreign {
            let cause = format!("{} is not named as Litestream 0.3.13 names files", printable(key));
            return Err(Error::of(Code::ReplicaLayoutUnsupported, cause)
                .with_hint("restore the replica with the Litestream that wrote it"));
        }
        let count = |files: &[Stored]| {
            files.partition_point(|file| {
                last.is_none_or(|last| file.at <= last) && before.is_none_or(|it| file.time < it)
            })
        };
        let (segments, later) = self.segments.split_at(count(&self.segments));
        let mut snapshots = &self.snapshots[..count(&self.snapshots)];
        if let [earlier @ .., snapshot] = snapshots
            && later.first().is_some_and(|next| snapshot.may_be_ahead(segments.last(), next))
            // What came before a time that follows the snapshot has as a rule been uploaded by then.
            && !(earlier.is_empty() && before.is_some())
        {
            snapshots = earlier;
        }
        let from = |snapshot: &Stored| Plan {
            generation: self.name,
            snapshot: snapshot.clone(),
            segments: segments[segments.partition_point(|it| it.at < snapshot.at)..].to_vec(),
            next: later.first().map(|it| it.at).filter(|&at| before.is_some() && at >= snapshot.at),
            fallback: None,
        };
        let [earlier @ .., snapshot] = snapshots else { return Err(self.lacks_snapshot()) };
        let plan = from(snapshot).unless_broken()?;
        let end = plan.end().at;
        match last.filter(|&last| before.is_none() && last != end) {
            Some(last) if last.index != end.index => {
                return Err(self.lacks_point(format!("has no index {:08x}", last.index)));
            }
            Some(last) if last != Position::end_of(end.index) => {
                return Err(self.lacks_point(format!("has no segment {last}")));
            }
            _ => {}
        }
        let fallback = earlier.last().filter(|_| !plan.segments.is_empty());
        let fallback = fallback.and_then(|it| from(it).unless_broken().ok()).map(Box::new);
        Ok(Plan { fallback, ..plan })
    }

    fn lacks_snapshot(&self) -> Error {
        match self.snapshots.is_empty() {
            true => {
                Error::of(Code::ReplicaHasGap, format!("generation {} has no snapshot", self.name))
            }
            false => self.lacks_point("has no snapshot from that early".into()),
        }
    }

    fn lacks_point(&self, what: String) -> Error {
        let cause = format!("no matching backup files available: generation {} {what}", self.name);
        Error::of(Code::ReplicaLacksRestorePoint, cause)
    }
}

impl std::fmt::Display for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { name, written, .. }, last) = (self, self.end().at.index);
        match self.snapshots.first() {
            Some(Stored { at, time, .. }) => {
                write!(
                    f,
                    "{name} (index {:08x} at {time:.0} to {last:08x} at {written:.0})",
                    at.index
                )
            }
            None => write!(f, "{name} (no snapshot)"),
        }
    }
}

impl Plan {
    pub fn files(&self) -> impl DoubleEndedIterator<Item = &Stored> {
        [&self.snapshot].into_iter().chain(&self.segments)
    }

    pub fn end(&self) -> Place {
        let last = self.segments.last().unwrap_or(&self.snapshot);
        Place { generation: self.generation, at: last.at }
    }

    pub fn spans_indexes(&self) -> bool {
        self.end().at.index > self.snapshot.at.index
    }

    /// When the last of the files was uploaded.
    pub fn time(&self) -> Timestamp {
        self.files().map(|file| file.time).fold(Timestamp::MIN, Timestamp::max)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|file| file.size).fold(0, u64::saturating_add)
    }

    /// The names alone show a lost index, and the lost first segment of one.
    fn unless_broken(self) -> Result<Self> {
        let mut wanted = self.snapshot.at;
        for of_index in self.segments.chunk_by(|a, b| a.at.index == b.at.index) {
            if of_index[0].at != wanted {
                return Err(self.lost(wanted, "is not in the replica"));
            }
            wanted.index = wanted.index.saturating_add(1);
        }
        Ok(self)
    }

    /// The error for a segment that should start at `at`.
    pub fn lost(&self, at: Position, evidence: &str) -> Error {
        let what = if at.offset == 0 { "index" } else { "segment" };
        let cause =
            format!("missing WAL {what}: {at} of generation {} {evidence}", self.generation);
        Error { hint: self.way_back(at), ..Error::of(Code::ReplicaHasGap, cause) }
    }

    /// Names the last state that needs nothing from `at` on.
    pub fn way_back(&self, at: Position) -> Option<String> {
        let last = self.segments.iter().rfind(|segment| segment.at < at)?;
        let last = Place { generation: self.generation, at: last.at };
        Some(format!("`restore -at {last}` restores the state before it"))
    }
}
