//! Reading rows straight from a page of a SQLite database, with no schema and no connection.
//!
//! A page may be free or hold anything, so what cannot be read is passed over.

use base::Pgno;

use crate::db_header;

const INDEX_INTERIOR: u8 = 2;
const INDEX_LEAF: u8 = 10;
const TABLE_LEAF: u8 = 13;

/// A row of a table or an entry of an index.
pub struct Row<'a> {
    /// Zero in an index.
    pub rowid: u64,
    /// The length of the whole record.
    pub bytes: u64,
    /// As much of the record as is in the page.
    pub record: &'a [u8],
}

/// Whether the page holds the application's data: it is a leaf with cells, or looks like overflow.
/// The other kinds come out the same in unrelated databases.
pub fn holds_data(page: Pgno, content: &[u8]) -> bool {
    match content[0] {
        _ if page == Pgno::FIRST => false,
        TABLE_LEAF | INDEX_LEAF => content[3..5] != [0, 0],
        // A trunk page of the freelist has a small count here.
        0 => content[4..6] != [0, 0],
        _ => false,
    }
}

/// If the page could be a trunk of the freelist: the next trunk, and the free pages that it lists.
pub fn as_trunk(content: &[u8]) -> Option<(u32, Vec<u32>)> {
    let mut words = content.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word));
    let (next, count) = (words.next()?, words.next()? as usize);
    let is_plausible = content[0] == 0 && count <= words.len() && (next, count) != (0, 0);
    is_plausible.then(|| (next, words.take(count).collect()))
}

/// `reserved` is the number of bytes that end each page and are not SQLite's.
pub fn rows(page: Pgno, content: &[u8], reserved: u8) -> impl Iterator<Item = Row<'_>> {
    let header = &content[if page == Pgno::FIRST { db_header::BYTES } else { 0 }..];
    let (kind, cells) = (header[0], usize::from(u16::from_be_bytes([header[3], header[4]])));
    let pointers = match kind {
        TABLE_LEAF | INDEX_LEAF => &header[8..],
        INDEX_INTERIOR => &header[12..],
        _ => &[],
    };
    let usable = content.len() as u64 - u64::from(reserved);
    pointers.as_chunks().0.iter().take(cells).map_while(move |&pointer| {
        let child_bytes = if kind == INDEX_INTERIOR { 4 } else { 0 };
        let cell = &mut content.get(usize::from(u16::from_be_bytes(pointer)) + child_bytes..)?;
        let bytes = varint(cell)?;
        let rowid = if kind == TABLE_LEAF { varint(cell)? } else { 0 };
        Some(Row { rowid, bytes, record: cell.get(..local_bytes(kind, bytes, usable) as usize)? })
    })
}

impl<'a> Row<'a> {
    /// Each column's serial type and bytes, up to and including one that overflows the page.
    pub fn values(&self) -> impl Iterator<Item = (u64, &'a [u8])> + use<'a> {
        let mut types = self.record;
        let header_bytes = varint(&mut types).unwrap_or(0) as usize;
        let (header, mut body) = self.record.split_at_checked(header_bytes).unwrap_or_default();
        let mut types = header.get(self.record.len() - types.len()..).unwrap_or_default();
        std::iter::from_fn(move || {
            let serial_type = varint(&mut types)?;
            let value;
            (value, body) = body.split_at(body.len().min(value_bytes(serial_type) as usize));
            Some((serial_type, value))
        })
        .filter(|(_, value)| !value.is_empty())
    }
}

pub fn value_bytes(serial_type: u64) -> u64 {
    match serial_type {
        0..=4 => serial_type,
        5 => 6,
        6 | 7 => 8,
        8..=11 => 0,
        _ => (serial_type - 12) / 2,
    }
}

/// How much of a record SQLite keeps in the cell, by the rule in its file format.
fn local_bytes(kind: u8, record: u64, usable: u64) -> u64 {
    let most = if kind == TABLE_LEAF { usable - 35 } else { (usable - 12) * 64 / 255 - 23 };
    let least = (usable - 12) * 32 / 255 - 23;
    if record <= most {
        return record;
    }
    Some(least + (record - least) % (usable - 4)).filter(|&fill| fill <= most).unwrap_or(least)
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        value = value << 7 | u64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value << 8 | u64::from(*bytes.split_off_first()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_of_a_real_table_are_found_in_its_pages() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.db");
        let sql = "PRAGMA page_size = 512; CREATE TABLE t(id INTEGER PRIMARY KEY, n, s);
                   INSERT INTO t VALUES (300, 70000, 'short'), (301, NULL, printf('%.2000c', 'x'))";
        rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        let file = std::fs::read(path).unwrap();
        let found: Vec<_> = rows(Pgno::new(2).unwrap(), &file[512..1024], 0)
            .map(|row| (row.rowid, row.values().collect::<Vec<_>>()))
            .collect();
        assert_eq!(found[0], (300, vec![(3, &[1, 0x11, 0x70][..]), (23, b"short")]));
        let (rowid, values) = &found[1];
        assert_eq!((*rowid, value_bytes(values[0].0), found.len()), (301, 2000, 2));
        assert!(values[0].1.len() < 512 && values[0].1.iter().all(|&byte| byte == b'x'));
    }

    #[test]
    fn no_page_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut page: Vec<_> = (0..512).map(|at| random.u8(..) >> (7 * (1 - at % 2))).collect();
            page[0] = random.choice([INDEX_INTERIOR, INDEX_LEAF, TABLE_LEAF]).unwrap();
            for row in rows(Pgno::new(2).unwrap(), &page, random.u8(..)) {
                assert!(
                    row.values().map(|(_, value)| value.len()).sum::<usize>() <= row.record.len()
                );
            }
        }
    }
}
