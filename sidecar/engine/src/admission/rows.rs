//! Comparing a database with the rows that a replica's files brought and took away.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use base::{Pgno, Txid};

use super::items::{Item, Kind, each_item};
use super::rules::{LatestRows, RowEvidence};

/// Bounds the memory. Files come newest first, so it is the oldest rows that go uncounted.
const ITEMS_MAX: usize = 400_000;
/// Two copies may well write the same small value or row, so less than this proves nothing.
const TELLING_VALUE_BYTES: u64 = 8;
const TELLING_ROW_BYTES: u64 = 32;
/// Two databases of one application share its constants, which are less than one part in this many.
const TRACE_RATIO: u64 = 50;
/// An application may well replace this much, or any number of small rows, while we are stopped.
const TURNOVER_BYTES: u64 = 16 << 10;
const TURNOVER_ROWS: u64 = 50;
/// Unrelated tables may by chance have the same number of rows, if it is less than this.
const REWRITTEN_ROWS: u64 = 20;

/// The place of a file in the order of reading. The newest is 0.
pub type Age = u32;

struct Sighting {
    item: Item,
    /// The oldest file that has it.
    came: Age,
    /// The file that replaced the last page to have it. `None` if the newest state has it.
    went: Option<Age>,
    /// Where it was last.
    page: Pgno,
    in_database: bool,
    /// The database has that very page, so the item says nothing about what has changed.
    on_shared_page: bool,
}

#[derive(Default)]
pub struct RowHistory {
    sightings: HashMap<u64, Sighting>,
    /// The database's records, and how much of them the replica has or had.
    known: Share,
    /// By kind, the rows and index entries of the database that the newest state lacks.
    own: [u64; 2],
    own_rowids: HashSet<u64>,
    has_new_schema: bool,
}

/// Some items, and how many of their bytes the database holds.
#[derive(Clone, Copy, Default)]
struct Share {
    held: u64,
    all: u64,
    count: u64,
    missing: u64,
}

impl Share {
    fn add(&mut self, item: Item, held: bool) {
        self.all += u64::from(item.bytes);
        self.held += u64::from(item.bytes) * u64::from(held);
        self.count += 1;
        self.missing += u64::from(!held);
    }

    fn is_mostly_held(self) -> bool {
        self.held > 0 && self.held * 2 >= self.all
    }

    fn is_mostly_lost(self) -> bool {
        self.all > 0 && !self.is_mostly_held()
    }
}

/// What one file did to the records, and how much of that the database has.
#[derive(Clone, Copy, Default)]
struct Step {
    records: Share,
    values: Share,
    removed: Share,
    /// The database has a row of the file's that it can hardly have written by chance.
    has_telling_row: bool,
    /// The highest rowid, which was likely inserted last, and whether the database lacks that row.
    last_row: (u64, bool),
}

impl Step {
    fn inserts(&self) -> bool {
        self.records.count > self.removed.count
    }

    fn has_all_values(&self) -> bool {
        self.values.count > 0 && self.values.missing == 0
    }
}

impl RowHistory {
    /// A version of a page in the file of this `age`, which the file of age `replaced` replaced.
    pub fn see_replica(
        &mut self,
        page: Pgno,
        content: &[u8],
        reserved: u8,
        age: Age,
        replaced: Option<Age>,
        is_shared: bool,
    ) {
        each_item(page, content, reserved, |item| {
            if is_shared && item.is_record() {
                self.known.add(item, true);
            }
            let is_full = self.sightings.len() >= ITEMS_MAX && item.kind != Kind::Schema;
            if is_full && !self.sightings.contains_key(&item.hash) {
                return;
            }
            let new = Sighting {
                item,
                came: age,
                went: replaced,
                page,
                in_database: false,
                on_shared_page: false,
            };
            let seen = self.sightings.entry(item.hash).or_insert(new);
            seen.page = if replaced < seen.went { page } else { seen.page };
            (seen.came, seen.went) = (age, seen.went.min(replaced));
            seen.in_database |= is_shared;
            seen.on_shared_page |= is_shared;
        });
    }

    /// A page of the database that the replica's newest state lacks.
    pub fn see_database(&mut self, page: Pgno, content: &[u8], reserved: u8) {
        each_item(page, content, reserved, |item| {
            let seen = self.sightings.get_mut(&item.hash);
            let is_own = seen.as_ref().is_none_or(|seen| seen.went.is_some());
            if item.is_record() {
                self.known.add(item, seen.is_some());
                self.own[item.kind as usize] += u64::from(is_own);
                if is_own && self.own_rowids.len() < ITEMS_MAX {
                    self.own_rowids.insert(item.rowid);
                }
            }
            self.has_new_schema |= is_own && item.kind == Kind::Schema;
            seen.into_iter().for_each(|seen| seen.in_database = true);
        });
    }

    /// `files` has the TXIDs of each file, by age, and `free` the newest state's free pages.
    /// `was_rebuilt` says that a migration or a VACUUM may have rewritten the rows.
    pub fn evidence(
        &self,
        files: &[RangeInclusive<Txid>],
        free: &HashSet<u32>,
        was_rebuilt: bool,
    ) -> RowEvidence {
        let is_telling = |bytes| was_rebuilt || bytes >= TELLING_VALUE_BYTES;
        let live = || {
            self.sightings.values().filter(|it| it.went.is_none() && !free.contains(&it.page.get()))
        };
        let mut steps = vec![Step::default(); files.len()];
        for seen in self.sightings.values().filter(|seen| seen.item.is_record()) {
            seen.went
                .iter()
                .for_each(|&age| steps[age as usize].removed.add(seen.item, seen.in_database));
        }
        let [mut changed, mut values, mut schema] = [Share::default(); 3];
        let mut by_kind = [Share::default(); 2];
        for &Sighting { item, came, in_database, on_shared_page, .. } in live() {
            let step = &mut steps[came as usize];
            match item.kind {
                Kind::Schema => schema.add(item, in_database),
                Kind::Value => {
                    step.values.add(item, in_database);
                    values.add(item, in_database && is_telling(item.bytes.into()));
                }
                Kind::Row | Kind::IndexEntry => {
                    step.records.add(item, in_database);
                    step.last_row = step.last_row.max((item.rowid, item.rowid > 0 && !in_database));
                    step.has_telling_row |=
                        in_database && item.rowid > 0 && u64::from(item.bytes) >= TELLING_ROW_BYTES;
                    by_kind[item.kind as usize].add(item, in_database);
                    if !on_shared_page {
                        changed.add(item, in_database);
                    }
                }
            }
        }

        // A table WITHOUT ROWID is stored as an index.
        let kind = usize::from(by_kind[Kind::Row as usize].count == 0);
        let rows = by_kind[kind];
        let is_a_trace = |share: Share| share.held * TRACE_RATIO <= share.all;
        let has_gap = |step: &Step| {
            step.removed.held > 0
                || (step.records.missing > 0 && !(was_rebuilt && step.has_all_values()))
        };
        let (latest, age) = latest_rows(&steps, files, is_telling);
        let decisive = steps.get(age).copied().unwrap_or_default();

        let records = || live().filter(|seen| seen.item.is_record());
        let emptied: HashSet<_> = records()
            .filter(|it| it.came as usize == age && !it.in_database)
            .map(|it| it.page)
            .collect();
        let mut neighbours = Share::default();
        for seen in records().filter(|it| it.came as usize > age && emptied.contains(&it.page)) {
            neighbours.add(seen.item, seen.in_database);
        }
        RowEvidence {
            latest,
            newest_gap: steps.iter().position(has_gap).map(|age| *files[age].end()),
            lacks_last_insert: decisive.inserts() && decisive.last_row.1 && has_gap(&decisive),
            is_empty: rows.count == 0,
            any_shared: rows.held > 0 || values.held > 0,
            is_alien: self.known.is_mostly_lost() && is_a_trace(rows) && is_a_trace(values),
            are_many: rows.count >= TURNOVER_ROWS,
            is_substantial: rows.count >= TURNOVER_ROWS
                && rows.all >= TURNOVER_BYTES.max(rows.count * TELLING_ROW_BYTES),
            mostly_known: self.known.is_mostly_held(),
            is_rewritten: rows.missing >= REWRITTEN_ROWS
                && (rows.missing..=rows.missing + rows.missing / 10).contains(&self.own[kind])
                && self.own_rowids.contains(&decisive.last_row.0),
            has_fewer: rows.missing > self.own[kind],
            most_lost: changed.is_mostly_lost() && !neighbours.is_mostly_held(),
            lost_older: steps
                .iter()
                .skip_while(|step| step.records.held == 0)
                .any(|step| step.records.missing > 0),
            lacks_schema: schema.missing > 0,
            has_new_schema: self.has_new_schema,
        }
    }
}

/// Walks back from the newest file to the first that the database plainly has or plainly lacks, and
/// also gives that file's age.
fn latest_rows(
    steps: &[Step],
    files: &[RangeInclusive<Txid>],
    is_telling: impl Fn(u64) -> bool,
) -> (LatestRows, usize) {
    let (mut latest, mut held_bytes) = (None, 0);
    for (age, (step, txids)) in steps.iter().zip(files).enumerate() {
        let Step { records, values, removed, .. } = step;
        // A merged file or a snapshot spans too much time for one row to speak for the rest.
        let is_brief = txids.start() == txids.end() && *txids.start() > Txid::FIRST;
        if (step.has_telling_row && is_brief)
            || records.is_mostly_held()
            || (values.is_mostly_held() && is_telling(values.held))
        {
            let latest = *latest.get_or_insert(LatestRows::Held(*txids.start()));
            held_bytes += records.held.max(values.held);
            if step.inserts() || held_bytes >= TELLING_ROW_BYTES {
                return (latest, age);
            }
        } else if step.inserts() || removed.is_mostly_held() {
            return (LatestRows::Missing, age);
        } else if records.count > 0 {
            latest.get_or_insert(LatestRows::Overwritten);
        }
    }
    (latest.unwrap_or(LatestRows::Overwritten), steps.len())
}
