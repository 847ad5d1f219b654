//! Comparing a database with the rows that a replica's files brought and took away.
//!
//! Pages say little once they have been written again. Rows outlive that and a VACUUM, and single
//! values outlive a migration that rebuilds their table. Both are known here only by their hashes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use base::{Pgno, Txid};
use twox_hash::XxHash3_128;

use super::btree::{rows, value_bytes};
use super::rules::{LatestRows, RowEvidence};

/// Bounds the memory. Files come newest first, so it is the oldest rows that go uncounted.
const ITEMS_MAX: usize = 800_000;
/// A value that overflows its page is known by this much of it, which any layout keeps in the page.
const OVERFLOWING_VALUE_BYTES: usize = 16;
/// Two copies may well write the same small number, so less than this proves nothing.
const TELLING_VALUE_BYTES: u64 = 8;
const TELLING_ROW_BYTES: u64 = 32;
/// Two databases of one application share its constants. Among this many rows, one part in this
/// many is no more than that.
const TRACE_ROWS: u64 = 500;
const TRACE_RATIO: u64 = 50;

/// The place of a file in the order of reading. The newest is 0.
pub type Age = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Row,
    IndexEntry,
    Value,
    /// The text of a CREATE statement.
    Schema,
}

struct Item {
    kind: Kind,
    bytes: u32,
    /// The oldest file that has it.
    came: Age,
    /// The file that replaced the last page to have it. `None` if the newest state has it.
    went: Option<Age>,
    in_database: bool,
    /// The database has the very page, so the item says nothing about what has changed.
    on_shared_page: bool,
}

#[derive(Default)]
pub struct RowHistory {
    items: HashMap<u64, Item>,
    /// The bytes of the database's rows that the replica knows, and all of them.
    known: Share,
    has_new_schema: bool,
}

#[derive(Clone, Copy, Default)]
struct Share {
    held: u64,
    all: u64,
    count: u64,
}

impl Share {
    fn add(&mut self, bytes: u32, held: bool) {
        self.all += u64::from(bytes);
        self.held += u64::from(bytes) * u64::from(held);
        self.count += 1;
    }

    fn is_mostly_held(self) -> bool {
        self.held > 0 && self.held * 2 >= self.all
    }
}

/// What one file did to the rows, and how much of that the database has.
#[derive(Clone, Copy, Default)]
struct Step {
    rows: Share,
    values: Share,
    removed: Share,
    /// The database has a row of the file's that it can hardly have written by chance.
    has_telling_row: bool,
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
        each_item(page, content, reserved, |kind, hash, bytes| {
            if is_shared && matches!(kind, Kind::Row | Kind::IndexEntry) {
                self.known.add(bytes, true);
            }
            if self.items.len() >= ITEMS_MAX
                && kind != Kind::Schema
                && !self.items.contains_key(&hash)
            {
                return;
            }
            let new = Item {
                kind,
                bytes,
                came: age,
                went: replaced,
                in_database: false,
                on_shared_page: false,
            };
            let item = self.items.entry(hash).or_insert(new);
            (item.came, item.went) = (age, item.went.min(replaced));
            item.in_database |= is_shared;
            item.on_shared_page |= is_shared;
        });
    }

    /// A page of the database that the replica's newest state lacks.
    pub fn see_database(&mut self, page: Pgno, content: &[u8], reserved: u8) {
        each_item(page, content, reserved, |kind, hash, bytes| {
            let item = self.items.get_mut(&hash);
            match kind {
                Kind::Row | Kind::IndexEntry => self.known.add(bytes, item.is_some()),
                Kind::Schema => {
                    self.has_new_schema |= item.as_ref().is_none_or(|it| it.went.is_some())
                }
                Kind::Value => {}
            }
            item.into_iter().for_each(|item| item.in_database = true);
        });
    }

    /// `files` has the TXIDs of each file, by age. `was_rebuilt` says that a migration or a
    /// VACUUM may have rewritten the rows.
    pub fn evidence(&self, files: &[RangeInclusive<Txid>], was_rebuilt: bool) -> RowEvidence {
        let mut steps = vec![Step::default(); files.len()];
        let mut evidence = RowEvidence {
            mostly_known: self.known.is_mostly_held(),
            has_new_schema: self.has_new_schema,
            ..RowEvidence::default()
        };
        let is_telling = |bytes| was_rebuilt || bytes >= TELLING_VALUE_BYTES;
        let [mut moved, mut rows, mut values] = [Share::default(); 3];
        for item in self.items.values() {
            let Item { kind, bytes, in_database, .. } = *item;
            match (kind, item.went) {
                (Kind::Schema, None) => evidence.lacks_schema |= !in_database,
                (Kind::Value, None) => {
                    steps[item.came as usize].values.add(bytes, in_database);
                    values.add(bytes, in_database && is_telling(bytes.into()));
                }
                (Kind::Row | Kind::IndexEntry, None) => {
                    steps[item.came as usize].has_telling_row |=
                        in_database && kind == Kind::Row && u64::from(bytes) >= TELLING_ROW_BYTES;
                    steps[item.came as usize].rows.add(bytes, in_database);
                    rows.add(bytes, in_database);
                    if !item.on_shared_page {
                        moved.add(bytes, in_database);
                    }
                }
                (Kind::Row | Kind::IndexEntry, Some(went)) => {
                    steps[went as usize].removed.add(bytes, in_database)
                }
                _ => {}
            }
        }
        evidence.count = rows.count;
        evidence.any_shared = rows.held > 0 || values.held > 0;
        let is_a_trace =
            |share: Share| share.held * TRACE_RATIO < share.all && rows.count >= TRACE_ROWS;
        evidence.is_alien = self.known.all > 0
            && !evidence.mostly_known
            && (!evidence.any_shared || (is_a_trace(rows) && is_a_trace(values)));
        evidence.most_lost = moved.all > 0 && !moved.is_mostly_held();
        evidence.lost_older = (steps.iter().skip_while(|step| step.rows.held == 0))
            .any(|step| step.rows.held < step.rows.all);
        evidence.latest = latest_rows(&steps, files, is_telling);
        evidence
    }
}

/// Walks back from the newest file, to the first that the database plainly has or plainly lacks.
fn latest_rows(
    steps: &[Step],
    files: &[RangeInclusive<Txid>],
    is_telling: impl Fn(u64) -> bool,
) -> LatestRows {
    let (mut latest, mut held_bytes) = (None, 0);
    for (Step { rows, values, removed, has_telling_row }, txids) in steps.iter().zip(files) {
        let inserts = rows.count > removed.count;
        // One TXID is all or nothing. A merged file may hold commits from both sides of a fork.
        let is_proven =
            *has_telling_row && txids.start() == txids.end() && *txids.start() > Txid::FIRST;
        if is_proven
            || rows.is_mostly_held()
            || (values.is_mostly_held() && is_telling(values.held))
        {
            latest.get_or_insert(LatestRows::Held(*txids.start()));
            held_bytes += rows.held.max(values.held);
            if inserts || held_bytes >= TELLING_ROW_BYTES {
                break;
            }
        } else if inserts || removed.is_mostly_held() {
            return LatestRows::Missing;
        } else if rows.count > 0 {
            latest.get_or_insert(LatestRows::Overwritten);
        }
    }
    latest.unwrap_or(LatestRows::Overwritten)
}

/// Visits the kind, hash and size of each row and value in a page.
fn each_item(page: Pgno, content: &[u8], reserved: u8, mut visit: impl FnMut(Kind, u64, u32)) {
    let hash = |kind: Kind, seed: u64, bytes| {
        XxHash3_128::oneshot_with_seed(seed << 2 | kind as u64, bytes) as u64
    };
    let size = |bytes: u64| bytes.min(u32::MAX.into()) as u32;
    for row in rows(page, content, reserved) {
        let name = |(serial_type, value): (u64, _)| {
            let value: &[u8] = value;
            let is_whole = value.len() as u64 == value_bytes(serial_type);
            if is_whole { value } else { &value[..value.len().min(OVERFLOWING_VALUE_BYTES)] }
        };
        let is_of_schema = |(_, value): (u64, &[u8])| {
            [&b"table"[..], b"index", b"view", b"trigger"].contains(&value)
        };
        let statement = row.values().last().filter(|(_, sql)| sql.starts_with(b"CREATE "));
        if page == Pgno::FIRST
            || (statement.is_some() && row.values().next().is_some_and(is_of_schema))
        {
            // Litestream adds its own tables to a database that it replicates.
            if let Some((serial_type, sql)) =
                statement.filter(|(_, sql)| !sql.starts_with(b"CREATE TABLE _litestream_"))
            {
                visit(Kind::Schema, hash(Kind::Schema, serial_type, name((serial_type, sql))), 0);
            }
            continue;
        }
        let kind = if row.rowid == 0 { Kind::IndexEntry } else { Kind::Row };
        visit(kind, hash(kind, row.rowid, row.record), size(row.bytes));
        for (serial_type, value) in row.values() {
            let bytes = size(value_bytes(serial_type));
            visit(Kind::Value, hash(Kind::Value, serial_type, name((serial_type, value))), bytes);
        }
    }
}
