//! The page table on disk, so that a restart ships only what differs.
//!
//! It is a cache, written without fsync and believed only when its digest is the replica's.
//! The file `pages` is a magic, the page size, then records; all integers are big-endian:
//!
//! ```text
//! TXID u64, size in pages u32, entries u32, digest u128, then for each entry: page u32, hash u128
//! ```
//!
//! The first record has every page. Each upload appends one, so a sync costs the same on any size
//! of database, and a kill can tear only the last.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use base::{Context, PageCount, PageSize, Pgno, Result, Txid};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;

const MAGIC: [u8; 8] = *b"SSPAGES1";
const ENTRY_BYTES: u64 = 20;
/// Appended records may grow to the size of the table, or to this.
const APPENDED_BYTES_MIN: u64 = 256 << 10;
/// More entries than this are not appended on the path of an acknowledgement.
const APPENDED_ENTRIES_MAX: usize = 4096;

/// Which state the replica had at which TXID.
pub struct SavedTable {
    pub txid: Txid,
    pub table: PageTable,
}

fn field<const N: usize>(from: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).ok().map(|()| bytes)
}

impl SavedTable {
    /// `None` if the file is missing or damaged.
    pub(super) fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let mut left = file.metadata().ok()?.len().checked_sub(12)?;
        let from = &mut BufReader::with_capacity(64 << 10, file);
        field(from).filter(|magic| *magic == MAGIC)?;
        let mut table = PageTable::new(PageSize::new(u32::from_be_bytes(field(from)?))?);
        let mut newest = None;
        while left >= 32 {
            let txid = Txid::new(u64::from_be_bytes(field(from)?))?;
            let pages = PageCount(u32::from_be_bytes(field(from)?));
            let entries = u32::from_be_bytes(field(from)?);
            let digest = Digest(u128::from_be_bytes(field(from)?));
            let Some(rest) = left.checked_sub(32 + u64::from(entries) * ENTRY_BYTES) else { break };
            left = rest;
            // Every new page but the lock page has an entry, which bounds the allocation.
            if pages.0.saturating_sub(table.pages().0) > entries.saturating_add(1) {
                return None;
            }
            table.resize(pages);
            for _ in 0..entries {
                let page = Pgno::new(u32::from_be_bytes(field(from)?))
                    .filter(|&page| pages.holds(page))?;
                table.set(page, PageHash(u128::from_be_bytes(field(from)?)));
            }
            newest = Some((table.digest() == digest).then_some(txid)?);
        }
        Some(Self { txid: newest?, table })
    }

    pub(super) fn write(&self, path: PathBuf) -> Result<AppendBudget> {
        let Self { txid, table } = self;
        let write = || {
            let unfinished = path.with_extension("new");
            let mut to = BufWriter::with_capacity(64 << 10, File::create(&unfinished)?);
            to.write_all(&MAGIC)?;
            to.write_all(&table.page_size().get().to_be_bytes())?;
            write_record(&mut to, *txid, table, table.pages().pages(table.page_size()))?;
            let end = to.into_inner()?.metadata()?.len();
            fs::rename(unfinished, &path).map(|()| end)
        };
        let end = write().during(|| format!("write {}", path.display()))?;
        Ok(AppendBudget { path, bytes: end.max(APPENDED_BYTES_MIN), end })
    }
}

fn write_record(
    to: &mut impl Write,
    txid: Txid,
    table: &PageTable,
    pages: impl Iterator<Item = Pgno> + Clone,
) -> io::Result<()> {
    to.write_all(&txid.get().to_be_bytes())?;
    to.write_all(&table.pages().0.to_be_bytes())?;
    to.write_all(&(pages.clone().count() as u32).to_be_bytes())?;
    to.write_all(&table.digest().0.to_be_bytes())?;
    for page in pages {
        to.write_all(&page.get().to_be_bytes())?;
        to.write_all(&table.get(page).unwrap_or_default().0.to_be_bytes())?;
    }
    Ok(())
}

/// How much may still be appended to a file that we wrote whole.
pub(crate) struct AppendBudget {
    path: PathBuf,
    bytes: u64,
    /// The file's length, by which we know that nobody has replaced it.
    end: u64,
}

impl AppendBudget {
    /// One small write. `None` means that the file must be written whole.
    pub fn append(self, txid: Txid, table: &PageTable, changed: &[Pgno]) -> Option<Self> {
        if changed.len() > APPENDED_ENTRIES_MAX {
            return None;
        }
        let mut record = Vec::new();
        write_record(&mut record, txid, table, changed.iter().copied()).ok()?;
        let bytes = self.bytes.checked_sub(record.len() as u64)?;
        let mut file = OpenOptions::new().append(true).open(&self.path).ok()?;
        file.metadata().ok().filter(|file| file.len() == self.end)?;
        file.write_all(&record).ok()?;
        Some(Self { bytes, end: self.end + record.len() as u64, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file of three records, and the state after each.
    fn history(dir: &Path) -> Vec<(Txid, PageTable)> {
        let mut table = PageTable::new(PageSize::new(512).unwrap());
        let mut states = Vec::new();
        let mut room: Option<AppendBudget> = None;
        for (txid, size, changed) in
            [(1, 4, vec![1, 2, 3, 4]), (2, 6, vec![2, 5, 6]), (3, 3, vec![1])]
        {
            let changed: Vec<Pgno> = changed.into_iter().filter_map(Pgno::new).collect();
            table.resize(PageCount(size));
            changed.iter().for_each(|&page| table.set(page, PageHash::of(page, &[txid as u8])));
            let txid = Txid::new(txid).unwrap();
            room = Some(match room {
                Some(room) => room.append(txid, &table, &changed).unwrap(),
                None => SavedTable { txid, table: table.clone() }.write(dir.join("pages")).unwrap(),
            });
            states.push((txid, table.clone()));
        }
        states
    }

    #[test]
    fn a_file_cut_anywhere_loads_as_its_last_whole_record() {
        let dir = tempfile::tempdir().unwrap();
        let states = history(dir.path());
        let whole = fs::read(dir.path().join("pages")).unwrap();
        let mut loaded = Vec::new();
        for end in 0..=whole.len() {
            fs::write(dir.path().join("pages"), &whole[..end]).unwrap();
            let saved =
                SavedTable::read(&dir.path().join("pages")).map(|saved| (saved.txid, saved.table));
            assert!(
                saved.is_some() || loaded.is_empty(),
                "a torn record at byte {end} lost the earlier ones"
            );
            loaded.extend(saved);
        }
        loaded.dedup();
        assert_eq!(loaded, states);
    }

    #[test]
    fn a_damaged_file_never_loads_as_a_table_that_was_not_saved() {
        let dir = tempfile::tempdir().unwrap();
        let states = history(dir.path());
        let whole = fs::read(dir.path().join("pages")).unwrap();
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x41;
            fs::write(dir.path().join("pages"), damaged).unwrap();
            if let Some(saved) = SavedTable::read(&dir.path().join("pages")) {
                assert!(states.iter().any(|(_, table)| *table == saved.table), "byte {at}");
            }
        }
    }
}
