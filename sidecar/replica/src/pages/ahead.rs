//! Guessing which pages SQLite will read next.
//!
//! A table that grew at its end lies in order in the file, which [`Runs`] notices. An index on
//! random keys lies anywhere, but its interior pages say where, which [`Walk`] uses.

use std::collections::VecDeque;
use std::ops::Range;

use base::Pgno;

/// Enough for a join of a few tables.
const RUNS_MAX: usize = 4;
/// A run may skip this much, since other tables and indexes have pages in between.
const SKIP_BYTES_MAX: u64 = 128 << 10;
const RUN_READS_MIN: u32 = 8;
/// Reading runs ahead by this many times the length of the run so far.
const RUN_GROWTH: u64 = 4;

/// More than the depth of a b-tree.
const PARENTS_MAX: usize = 12;
/// A look-up may read two neighbouring children, but not three.
const NEIGHBOURS_MIN: u32 = 3;
const INTERIOR_INDEX_PAGE: u8 = 2;
const INTERIOR_TABLE_PAGE: u8 = 5;
const DATABASE_HEADER_BYTES: usize = 100;

/// The latest runs of ascending reads in one file, most recent first.
#[derive(Clone, Default)]
pub struct Runs(VecDeque<Run>);

#[derive(Clone)]
struct Run {
    read: Range<u64>,
    reads: u32,
    requested_to: u64,
}

impl Runs {
    /// The bytes to fetch ahead, if any are due.
    pub fn after_reading(&mut self, record: &Range<u64>, bytes_max: u64) -> Option<Range<u64>> {
        let goes_on =
            |run: &Run| (run.read.end..run.read.end + SKIP_BYTES_MAX).contains(&record.start);
        let found = self.0.iter().position(goes_on).and_then(|at| self.0.remove(at));
        let mut run = found.unwrap_or(Run { read: record.clone(), reads: 0, requested_to: 0 });
        (run.read.end, run.reads) = (record.end, run.reads + 1);

        let window = ((run.read.end - run.read.start) * RUN_GROWTH).min(bytes_max);
        // Waiting until a quarter of the window is used up keeps the requests large.
        let is_due = run.reads >= RUN_READS_MIN && run.requested_to < record.end + window * 3 / 4;
        let due = is_due.then(|| run.requested_to.max(record.end)..record.end + window);
        run.requested_to = due.as_ref().map_or(run.requested_to, |due| due.end);

        // Scattered reads must not push out a run that is under way.
        if self.0.len() == RUNS_MAX {
            let shortest = self.0.iter().rposition(|run| run.reads < RUN_READS_MIN);
            self.0.remove(shortest.unwrap_or(RUNS_MAX - 1));
        }
        self.0.push_front(run);
        due
    }
}

/// The interior b-tree pages that were read last, most recent first.
#[derive(Clone, Default)]
pub struct Walk(VecDeque<Parent>);

#[derive(Clone)]
struct Parent {
    children: Vec<Pgno>,
    /// The child that was read last, and how many neighbours in a row that makes.
    last: Option<(usize, u32)>,
    is_scanned: bool,
}

impl Walk {
    /// The pages that are likely to be read next, in that order.
    pub fn after_reading(&mut self, page: Pgno, content: &[u8]) -> Vec<Pgno> {
        let children = children(page, content);
        let mut next = Vec::new();
        let mut parents = self.0.iter().enumerate();
        let found = parents.find_map(|(number, parent)| {
            // A leaf of a scan has been requested already, and teaches nothing.
            let is_of_use = !parent.is_scanned || children.is_some();
            let at = is_of_use.then(|| parent.children.iter().position(|&it| it == page))??;
            Some((number, at))
        });
        let mut is_scanned = false;
        if let Some((number, at)) = found {
            let mut parent = self.0.remove(number).expect("it was just found");
            next = parent.visit(at);
            is_scanned = parent.is_scanned;
            self.0.push_front(parent);
        }
        if let Some(children) = children {
            if is_scanned {
                next.splice(..0, children.iter().copied());
            }
            self.0.push_front(Parent { children, last: None, is_scanned });
            self.0.truncate(PARENTS_MAX);
        }
        next
    }
}

impl Parent {
    /// The children that lie ahead, at the moment when the visits turn out to be a scan.
    fn visit(&mut self, at: usize) -> Vec<Pgno> {
        let neighbour = self.last.filter(|&(last, _)| last.abs_diff(at) == 1);
        let neighbours = neighbour.map_or(1, |(_, count)| count + 1);
        self.last = Some((at, neighbours));
        if self.is_scanned || neighbours < NEIGHBOURS_MIN {
            return Vec::new();
        }
        self.is_scanned = true;
        match neighbour.is_some_and(|(last, _)| last < at) {
            true => self.children[at + 1..].to_vec(),
            false => self.children[..at].iter().rev().copied().collect(),
        }
    }
}

/// `None` unless it is an interior page of a b-tree. A wrong guess costs only bytes.
fn children(page: Pgno, content: &[u8]) -> Option<Vec<Pgno>> {
    let header = content.get(if page == Pgno::FIRST { DATABASE_HEADER_BYTES } else { 0 }..)?;
    let (&[kind, _, _, high, low, _, _, _, last @ ..], pointers) =
        header.split_first_chunk::<12>()?;
    if !matches!(kind, INTERIOR_INDEX_PAGE | INTERIOR_TABLE_PAGE) {
        return None;
    }
    let pointers = pointers.as_chunks().0.get(..u16::from_be_bytes([high, low]).into())?;
    let cell = |&pointer| content.get(u16::from_be_bytes(pointer).into()..)?.first_chunk().copied();
    let numbers = pointers.iter().map(cell).chain([Some(last)]);
    numbers.map(|number| Pgno::new(u32::from_be_bytes(number?))).collect()
}
