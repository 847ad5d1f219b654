//! What is looked for in a page: rows, single values, and the statements of the schema.
//!
//! Pages say little once they have been written again. Rows outlive that and a VACUUM, and single
//! values outlive a migration that rebuilds their table.

use base::Pgno;
use twox_hash::XxHash3_128;

use super::btree::{Row, rows, value_bytes};

/// A value that overflows its page is known by this much of it, which any layout keeps in the page.
const OVERFLOWING_VALUE_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Row,
    IndexEntry,
    Value,
    /// The text of a CREATE statement.
    Schema,
}

#[derive(Clone, Copy)]
pub struct Item {
    pub kind: Kind,
    pub hash: u64,
    pub bytes: u32,
    pub rowid: u64,
}

impl Item {
    pub fn is_record(self) -> bool {
        matches!(self.kind, Kind::Row | Kind::IndexEntry)
    }

    fn new(kind: Kind, seed: u64, content: &[u8], bytes: u64, rowid: u64) -> Self {
        let hash = XxHash3_128::oneshot_with_seed(seed << 2 | kind as u64, content) as u64;
        Self { kind, hash, bytes: bytes.try_into().unwrap_or(u32::MAX), rowid }
    }

    fn of_value(kind: Kind, (serial_type, value): (u64, &[u8])) -> Self {
        let bytes = value_bytes(serial_type);
        let known = if value.len() as u64 == bytes { value.len() } else { OVERFLOWING_VALUE_BYTES };
        Self::new(kind, serial_type, value.get(..known).unwrap_or(value), bytes, 0)
    }
}

pub fn each_item(page: Pgno, content: &[u8], reserved: u8, mut visit: impl FnMut(Item)) {
    for row in rows(page, content, reserved) {
        match statement(&row) {
            // Litestream adds its own tables to a database that it replicates.
            Some((_, sql)) if sql.starts_with(b"CREATE TABLE _litestream_") => {}
            Some(sql) => visit(Item::of_value(Kind::Schema, sql)),
            None if page == Pgno::FIRST => {}
            None => {
                let kind = if row.rowid == 0 { Kind::IndexEntry } else { Kind::Row };
                visit(Item::new(kind, row.rowid, row.record, row.bytes, row.rowid));
                row.values().for_each(|value| visit(Item::of_value(Kind::Value, value)));
            }
        }
    }
}

/// The CREATE statement, if this is a row of `sqlite_schema`.
fn statement<'a>(row: &Row<'a>) -> Option<(u64, &'a [u8])> {
    let (_, kind) = row.values().next()?;
    let is_of_schema = [&b"table"[..], b"index", b"view", b"trigger"].contains(&kind);
    is_of_schema.then(|| row.values().last())?.filter(|(_, sql)| sql.starts_with(b"CREATE "))
}
