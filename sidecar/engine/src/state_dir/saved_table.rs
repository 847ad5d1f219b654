//! The page table on disk, so that a restart uploads only what differs.
//!
//! It is a cache, written without fsync and believed only when its digest is the replica's.
//! The file `pages` is a magic, the page size, then records; all integers are big-endian:
//!
//! ```text
//! TXID u64, size in pages u32, entries u32, digest u128, then for each entry: page u32, hash u128
//! ```
//!
//! The first record has every page. Each upload appends one, so a sync costs the same on any size
//! of database, and a kill can tear only the last. The records are also the recent history of each
//! page, by which admission knows an older copy of the database.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;

use base::sys::fs::FileExt;
use base::{Context, PageCount, PageSize, Pgno, Result, Txid};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;

const MAGIC: [u8; 8] = *b"SSPAGES1";
const ENTRY_BYTES: u64 = 20;
const ENTRIES_AT_ONCE: u32 = 4096;
const TWO_THREADS_ENTRIES_MIN: u32 = 32 << 10;
/// Appended records may grow to the size of the table, or to this.
const APPENDED_BYTES_MIN: u64 = 256 << 10;
/// More entries than this are not appended on the path of an acknowledgement.
const APPENDED_ENTRIES_MAX: usize = 4096;

/// Which state the replica had at which TXID.
#[derive(Clone)]
pub struct SavedTable {
    pub txid: Txid,
    pub table: PageTable,
}

fn field<const N: usize>(from: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).ok().map(|()| bytes)
}

/// Sets the pages of the next `count` entries, and tells `note` of each.
fn read_entries(
    mut read: impl FnMut(&mut [u8]) -> io::Result<()>,
    count: u32,
    table: &mut PageTable,
    mut note: impl FnMut(Pgno),
) -> Option<()> {
    let (mut bytes, mut hashes) = (Vec::new(), Vec::new());
    for start in (0..count).step_by(ENTRIES_AT_ONCE as usize) {
        bytes.resize((count - start).min(ENTRIES_AT_ONCE) as usize, [0; ENTRY_BYTES as usize]);
        read(bytes.as_flattened_mut()).ok()?;
        hashes.clear();
        for &[a, b, c, d, hash @ ..] in &bytes {
            let page = Pgno::new(u32::from_be_bytes([a, b, c, d]));
            let page = page.filter(|&it| table.pages().holds(it))?;
            hashes.push((page, PageHash(u128::from_be_bytes(hash))));
            note(page);
        }
        table.set_all(&hashes);
    }
    Some(())
}

/// The same into a blank table, on two threads. Most of the time goes into getting its memory.
fn read_in_halves(from: &mut BufReader<File>, count: u32, table: &mut PageTable) -> Option<()> {
    let (start, file) = (from.stream_position().ok()?, from.get_ref());
    let read = |entries: Range<u32>| {
        let (mut part, mut at) = (table.clone(), start + u64::from(entries.start) * ENTRY_BYTES);
        let next =
            |bytes: &mut [u8]| file.read_exact_at(bytes, at).map(|()| at += bytes.len() as u64);
        read_entries(next, entries.end - entries.start, &mut part, drop).map(|()| part)
    };
    let (first, second) = thread::scope(|scope| {
        let second = scope.spawn(|| read(count / 2..count));
        read(0..count / 2).zip(second.join().expect("reading does not panic"))
    })?;
    *table = first.with_pages_of(&second);
    from.seek_relative((u64::from(count) * ENTRY_BYTES).cast_signed()).ok()
}

impl SavedTable {
    /// The last record's table, and the room to append to the file unless its end is torn. `visit`
    /// sees the table after each record. `None` if the file is missing or damaged.
    pub(super) fn read(
        path: PathBuf,
        mut visit: impl FnMut(Txid, &PageTable, &[Pgno]),
    ) -> Option<(Self, Option<AppendBudget>)> {
        let file = File::open(&path).ok()?;
        let end = file.metadata().ok()?.len();
        let mut left = end.checked_sub(12)?;
        let from = &mut BufReader::with_capacity(64 << 10, file);
        field(from).filter(|magic| *magic == MAGIC)?;
        let mut table = PageTable::new(PageSize::new(u32::from_be_bytes(field(from)?))?);
        let (mut newest, mut changed) = (None, Vec::new());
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
            changed.clear();
            if newest.is_none() && entries >= TWO_THREADS_ENTRIES_MIN {
                read_in_halves(from, entries, &mut table)?;
            } else {
                let note = |page| changed.extend(newest.map(|_| page));
                read_entries(|bytes| from.read_exact(bytes), entries, &mut table, note)?;
            }
            newest = Some((table.digest() == digest).then_some(txid)?);
            visit(txid, &table, &changed);
        }
        let budget = AppendBudget { path, end, page_size: table.page_size() };
        Some((Self { txid: newest?, table }, (left == 0).then_some(budget)))
    }

    /// Writes the file afresh. With the `previous` table in it, the last step stays known.
    pub(super) fn write(&self, path: PathBuf, previous: Option<&Self>) -> Result<AppendBudget> {
        let size = self.table.page_size();
        let previous = previous.filter(|previous| previous.table.page_size() == size);
        let write = || {
            let unfinished = path.with_extension("new");
            let mut to = BufWriter::with_capacity(64 << 10, File::create(&unfinished)?);
            to.write_all(&MAGIC)?;
            to.write_all(&size.get().to_be_bytes())?;
            let first = previous.unwrap_or(self);
            write_record(&mut to, first, first.table.pages().pages(size))?;
            if let Some(previous) = previous {
                write_record(&mut to, self, self.table.differing_from(&previous.table))?;
            }
            let end = to.into_inner()?.metadata()?.len();
            fs::rename(unfinished, &path).map(|()| end)
        };
        let end = write().during(|| format!("write {}", path.display()))?;
        Ok(AppendBudget { path, end, page_size: size })
    }
}

/// A record without its entries.
struct Summary {
    txid: Option<Txid>,
    pages: [u8; 4],
    digest: Digest,
}

/// `None` if the file is torn.
fn summaries(file: &File) -> Option<Vec<Summary>> {
    let mut left = file.metadata().ok()?.len().checked_sub(12)?;
    let (from, mut all) = (&mut BufReader::new(file), Vec::new());
    from.seek_relative(12).ok()?;
    while left > 0 {
        let txid = Txid::new(u64::from_be_bytes(field(from)?));
        let (pages, entries) = (field(from)?, field(from)?);
        all.push(Summary { txid, pages, digest: Digest(u128::from_be_bytes(field(from)?)) });
        let bytes = u64::from(u32::from_be_bytes(entries)) * ENTRY_BYTES;
        left = left.checked_sub(32 + bytes)?;
        from.seek_relative(bytes.cast_signed()).ok()?;
    }
    Some(all)
}

pub(super) fn has_record(path: &Path, digest: Digest) -> bool {
    let all = File::open(path).ok().as_ref().and_then(summaries);
    all.is_some_and(|all| all.iter().any(|it| it.digest == digest))
}

/// The digest in the last record, if that has this TXID.
pub(super) fn last_digest(path: &Path, txid: Txid) -> Option<Digest> {
    let last = summaries(&File::open(path).ok()?)?.pop()?;
    (last.txid == Some(txid)).then_some(last.digest)
}

/// Appends a record with no entries, if the file is whole and ends in a table with this digest.
pub(super) fn renumber(path: &Path, digest: Digest, txid: Txid) -> Option<()> {
    let mut file = OpenOptions::new().read(true).append(true).open(path).ok()?;
    let Summary { pages, .. } = summaries(&file)?.pop().filter(|last| last.digest == digest)?;
    let record = [&txid.get().to_be_bytes()[..], &pages, &[0; 4], &digest.0.to_be_bytes()];
    file.write_all(&record.concat()).ok()
}

fn write_record(
    to: &mut impl Write,
    SavedTable { txid, table }: &SavedTable,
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

/// The right to append to a file that is known to be whole, until it has doubled.
pub(crate) struct AppendBudget {
    path: PathBuf,
    /// The file's length, by which we know that nobody has replaced it.
    end: u64,
    /// Of every record in the file.
    page_size: PageSize,
}

impl AppendBudget {
    /// One small write. `None` means that the file must be written afresh.
    pub fn append(self, saved: &SavedTable, changed: &[Pgno]) -> Option<Self> {
        let whole = u64::from(saved.table.pages().0) * ENTRY_BYTES;
        if saved.table.page_size() != self.page_size
            || changed.len() > APPENDED_ENTRIES_MAX
            || self.end > whole + whole.max(APPENDED_BYTES_MIN)
        {
            return None;
        }
        let mut record = Vec::new();
        write_record(&mut record, saved, changed.iter().copied()).ok()?;
        let mut file = OpenOptions::new().append(true).open(&self.path).ok()?;
        file.metadata().ok().filter(|file| file.len() == self.end)?;
        file.write_all(&record).ok()?;
        Some(Self { end: self.end + record.len() as u64, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(dir: &Path) -> Option<SavedTable> {
        Some(SavedTable::read(dir.join("pages"), |_, _, _| ())?.0)
    }

    /// A file of three records, and the state after each.
    fn history(dir: &Path) -> Vec<(Txid, PageTable)> {
        let mut table = PageTable::new(PageSize::new(512).unwrap());
        let mut states = Vec::new();
        let mut budget: Option<AppendBudget> = None;
        for (txid, size, changed) in
            [(1, 4, vec![1, 2, 3, 4]), (2, 6, vec![2, 5, 6]), (3, 3, vec![1])]
        {
            let changed: Vec<Pgno> = changed.into_iter().filter_map(Pgno::new).collect();
            table.resize(PageCount(size));
            changed.iter().for_each(|&page| table.set(page, PageHash::of(page, &[txid as u8])));
            let txid = Txid::new(txid).unwrap();
            let saved = SavedTable { txid, table: table.clone() };
            budget = Some(match budget {
                Some(budget) => budget.append(&saved, &changed).unwrap(),
                None => saved.write(dir.join("pages"), None).unwrap(),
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
            let saved = load(dir.path()).map(|saved| (saved.txid, saved.table));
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
    fn a_table_of_another_page_size_is_not_appended() {
        let dir = tempfile::tempdir().unwrap();
        history(dir.path());
        let (saved, budget) = SavedTable::read(dir.path().join("pages"), |_, _, _| ()).unwrap();
        let mut table = PageTable::new(PageSize::new(4096).unwrap());
        table.set(Pgno::FIRST, PageHash::of(Pgno::FIRST, b"larger"));
        let resized = SavedTable { txid: saved.txid.next(), table };
        assert!(budget.unwrap().append(&resized, &[Pgno::FIRST]).is_none());
    }

    #[test]
    fn a_large_table_loads_as_it_was_saved() {
        let dir = tempfile::tempdir().unwrap();
        // With this page size, the lock page is among them.
        let mut table = PageTable::new(PageSize::new(65536).unwrap());
        table.resize(PageCount(TWO_THREADS_ENTRIES_MIN + 777));
        table.page_numbers().for_each(|it| table.set(it, PageHash::of(it, b"first")));
        let first = SavedTable { txid: Txid::FIRST, table: table.clone() };
        table.set(Pgno::FIRST, PageHash::of(Pgno::FIRST, b"second"));
        let second = SavedTable { txid: Txid::FIRST.next(), table };
        second.write(dir.path().join("pages"), Some(&first)).unwrap();
        assert!(load(dir.path()).unwrap().table == second.table);
    }

    #[test]
    fn only_a_table_with_the_expected_digest_gets_a_new_txid() {
        let dir = tempfile::tempdir().unwrap();
        let states = history(dir.path());
        for (state, txid, expected) in [(1, 8, 3), (2, 9, 9)] {
            renumber(&dir.path().join("pages"), states[state].1.digest(), Txid::new(txid).unwrap());
            let saved = load(dir.path()).unwrap();
            assert_eq!((saved.txid.get(), &saved.table), (expected, &states[2].1));
        }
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
            if let Some(saved) = load(dir.path()) {
                assert!(states.iter().any(|(_, table)| *table == saved.table), "byte {at}");
            }
        }
    }
}
