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
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use base::mutex::lock;
use base::{Context, PageCount, PageSize, Pgno, Result, Txid};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;

const MAGIC: [u8; 8] = *b"SSPAGES1";
const ENTRY_BYTES: u64 = 20;
const BUFFER_BYTES: usize = 64 << 10;
/// A smaller file is not worth a thread.
const AHEAD_BYTES_MIN: u64 = 1 << 20;
/// Appended records may grow to the size of the table, or to this.
const APPENDED_BYTES_MIN: u64 = 256 << 10;
/// More entries than this are not appended on the path of an acknowledgement.
const APPENDED_ENTRIES_MAX: usize = 4096;

type Entry = [u8; ENTRY_BYTES as usize];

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

/// A record without its entries.
struct Summary {
    txid: Txid,
    pages: PageCount,
    entries: u32,
    digest: Digest,
}

/// The records of a file, one after another.
struct Reader {
    from: BufReader<File>,
    page_size: PageSize,
    /// The file's length, and how much of it lies after the record at hand.
    end: u64,
    left: u64,
}

/// The first record of some file, which a thread is reading before it is needed.
static AHEAD: Mutex<Option<JoinHandle<Option<PageTable>>>> = Mutex::new(None);

impl Reader {
    fn open(path: &Path, buffer_bytes: usize) -> Option<Self> {
        let file = File::open(path).ok()?;
        let end = file.metadata().ok()?.len();
        let mut from = BufReader::with_capacity(buffer_bytes, file);
        field(&mut from).filter(|magic| *magic == MAGIC)?;
        let page_size = PageSize::new(u32::from_be_bytes(field(&mut from)?))?;
        Some(Self { from, page_size, end, left: end.checked_sub(12)? })
    }

    /// `None` at the end, and at a torn record. The caller must then read or skip the entries.
    fn next(&mut self) -> Option<Summary> {
        let from = &mut self.from;
        let txid = Txid::new(u64::from_be_bytes(field(from)?))?;
        let pages = PageCount(u32::from_be_bytes(field(from)?));
        let entries = u32::from_be_bytes(field(from)?);
        let digest = Digest(u128::from_be_bytes(field(from)?));
        self.left = self.left.checked_sub(32 + u64::from(entries) * ENTRY_BYTES)?;
        Some(Summary { txid, pages, entries, digest })
    }

    fn skip(&mut self, record: &Summary) -> Option<()> {
        self.from.seek_relative((u64::from(record.entries) * ENTRY_BYTES).cast_signed()).ok()
    }

    /// The first record has every page but the lock page, in order.
    fn first_table(&mut self, &Summary { pages, entries, .. }: &Summary) -> Option<PageTable> {
        if pages.0 - u32::from(pages.holds(self.page_size.lock_page())) != entries {
            return None;
        }
        let mut bytes = Vec::new();
        PageTable::from_hashes(self.page_size, pages, |count| {
            bytes.resize(count, [0; ENTRY_BYTES as usize]);
            self.from.read_exact(bytes.as_flattened_mut()).ok()?;
            let hash = |&[_, _, _, _, hash @ ..]: &Entry| PageHash(u128::from_be_bytes(hash));
            Some(bytes.iter().map(hash).collect())
        })
    }

    /// Applies a later record, and returns its pages.
    fn apply(&mut self, record: &Summary, table: &mut PageTable) -> Option<Vec<Pgno>> {
        // Every new page but the lock page has an entry, which bounds the allocation.
        if record.pages.0.saturating_sub(table.pages().0) > record.entries.saturating_add(1) {
            return None;
        }
        table.resize(record.pages);
        let mut entry = |_| {
            let [a, b, c, d, hash @ ..]: Entry = field(&mut self.from)?;
            let page = Pgno::new(u32::from_be_bytes([a, b, c, d]));
            page.filter(|&it| record.pages.holds(it)).zip(Some(PageHash(u128::from_be_bytes(hash))))
        };
        let entries: Vec<_> = (0..record.entries).map(&mut entry).collect::<Option<_>>()?;
        table.set_all(&entries);
        Some(entries.into_iter().map(|entry| entry.0).collect())
    }
}

/// Has the next [`SavedTable::read`] find a large table in memory. That of 2 GB takes 7 ms to load.
pub(super) fn read_ahead(path: &Path) {
    let reader = Reader::open(path, BUFFER_BYTES).filter(|it| it.end >= AHEAD_BYTES_MIN);
    let read = |mut reader: Reader| reader.next().and_then(|first| reader.first_table(&first));
    *lock(&AHEAD) = reader.and_then(|it| thread::Builder::new().spawn(move || read(it)).ok());
}

impl SavedTable {
    /// The last record's table, and the room to append to the file unless its end is torn. `visit`
    /// sees the table after each record. `None` if the file is missing or damaged.
    pub(super) fn read(
        path: PathBuf,
        mut visit: impl FnMut(Txid, &PageTable, &[Pgno]),
    ) -> Option<(Self, Option<AppendBudget>)> {
        let mut reader = Reader::open(&path, BUFFER_BYTES)?;
        let (mut record, page_size) = (reader.next()?, reader.page_size);
        let ahead = lock(&AHEAD).take().and_then(|thread| thread.join().ok().flatten());
        let wanted = (page_size, record.pages, record.digest);
        let mut table = match ahead.filter(|it| (it.page_size(), it.pages(), it.digest()) == wanted)
        {
            Some(table) => reader.skip(&record).map(|()| table)?,
            None => reader.first_table(&record)?,
        };
        let mut changed = Vec::new();
        loop {
            if table.digest() != record.digest {
                return None;
            }
            visit(record.txid, &table, &changed);
            let Some(next) = reader.next() else { break };
            (changed, record) = (reader.apply(&next, &mut table)?, next);
        }
        let budget =
            (reader.left == 0).then_some(AppendBudget { path, end: reader.end, page_size });
        Some((Self { txid: record.txid, table }, budget))
    }

    /// Writes the file afresh. With the `previous` table in it, the last step stays known.
    pub(super) fn write(&self, path: PathBuf, previous: Option<&Self>) -> Result<AppendBudget> {
        let size = self.table.page_size();
        let previous = previous.filter(|previous| previous.table.page_size() == size);
        let write = || {
            let unfinished = path.with_extension("new");
            let mut to = BufWriter::with_capacity(BUFFER_BYTES, File::create(&unfinished)?);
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

/// Of every record, without reading its entries. `None` if the file is torn.
fn summaries(path: &Path) -> Option<Vec<Summary>> {
    let (mut reader, mut all) = (Reader::open(path, 8 << 10)?, Vec::new());
    while let Some(record) = reader.next() {
        reader.skip(&record)?;
        all.push(record);
    }
    (reader.left == 0).then_some(all)
}

pub(super) fn has_record(path: &Path, digest: Digest) -> bool {
    summaries(path).is_some_and(|all| all.iter().any(|it| it.digest == digest))
}

/// The digest in the last record, if that has this TXID.
pub(super) fn last_digest(path: &Path, txid: Txid) -> Option<Digest> {
    let last = summaries(path)?.pop()?;
    (last.txid == txid).then_some(last.digest)
}

/// Appends a record with no entries, if the file is whole and ends in a table with this digest.
pub(super) fn renumber(path: &Path, digest: Digest, txid: Txid) -> Option<()> {
    let mut file = OpenOptions::new().append(true).open(path).ok()?;
    let last = summaries(path)?.pop().filter(|last| last.digest == digest)?;
    let pages = last.pages.0.to_be_bytes();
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
        table.resize(PageCount(60_777));
        table.page_numbers().for_each(|it| table.set(it, PageHash::of(it, b"first")));
        let first = SavedTable { txid: Txid::FIRST, table: table.clone() };
        table.set(Pgno::FIRST, PageHash::of(Pgno::FIRST, b"second"));
        let second = SavedTable { txid: Txid::FIRST.next(), table };
        second.write(dir.path().join("pages"), Some(&first)).unwrap();
        assert!(load(dir.path()).unwrap().table == second.table);
        read_ahead(&dir.path().join("pages"));
        assert!(load(dir.path()).unwrap().table == second.table);
        read_ahead(&dir.path().join("pages"));
        second.write(dir.path().join("pages"), None).unwrap();
        assert!(load(dir.path()).unwrap().table == second.table, "the file has been replaced");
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
