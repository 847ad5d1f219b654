//! Changing some pages of a database in place, all or none.
//!
//! The *new* pages are first stored as a rollback journal, in SQLite's documented format. If the
//! process dies while it writes the database, whoever opens it next "rolls back" to the new state.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use base::paths::{companion, parent};
use base::sys::disk;
use base::{Context, Pgno, Result, files};
use bytes::BufMut;
use ltx::batch_pages;

use super::draft::{Draft, write_pages};
use super::scratch::Scratch;

const MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
/// The header fills one sector.
const SECTOR_BYTES: u32 = 512;
/// A record's checksum is the sum of every byte this far apart, counted from the page's end.
const CHECKSUM_STRIDE: usize = 200;

/// Gives `db`, open as `file`, the draft's version of these ascending pages, and its size. The
/// caller holds the exclusive lock, and any WAL is empty.
pub(super) fn replace(
    scratch: &Scratch,
    draft: &Draft,
    pages: &[Pgno],
    db: &Path,
    file: &File,
) -> Result<()> {
    let (size, length) = (draft.page_size(), file.metadata()?.len());
    if length == 0 {
        // SQLite ignores the journal of an empty file, so emptying it again undoes everything.
        commit(scratch, draft, pages, db)?;
        return apply(draft, pages, db, file).inspect_err(|_| {
            let emptied = file.set_len(0).and_then(|()| disk::sync(file));
            let _ = emptied.and_then(|()| fs::remove_file(companion(db, "-journal")));
        });
    }
    let (present, added) =
        pages.split_at(pages.partition_point(|&page| size.offset_of(page) < length));
    // SQLite ignores what lies past the size in the header. So the file grows first, while a full
    // disk can still leave the old state, and not a journal that nobody has the room to finish.
    let grown = write(draft, added, file);
    grown
        .and_then(|()| commit(scratch, draft, pages, db))
        .inspect_err(|_| drop(file.set_len(length)))?;
    apply(draft, present, db, file)
        .during(|| "the restore is in the database's journal, and ends when it is next opened")
}

/// Stores the journal durably. From then on, a crash ends in the new state.
pub(super) fn commit(scratch: &Scratch, draft: &Draft, pages: &[Pgno], db: &Path) -> Result<()> {
    let size = draft.page_size();
    let (path, mut file) = scratch.file("journal")?;
    let mut bytes = MAGIC.to_vec();
    let nonce = 0;
    for field in [pages.len() as u32, nonce, draft.state.table.pages().0, SECTOR_BYTES, size.get()]
    {
        bytes.put_u32(field);
    }
    bytes.resize(SECTOR_BYTES as usize, 0);
    for batch in pages.chunks(batch_pages(size)) {
        for (page, content) in batch.iter().zip(draft.read(batch)?.chunks_exact(size.bytes())) {
            let sampled = content.iter().rev().skip(CHECKSUM_STRIDE - 1).step_by(CHECKSUM_STRIDE);
            bytes.put_u32(page.get());
            bytes.put_slice(content);
            bytes.put_u32(sampled.map(|&byte| u32::from(byte)).sum());
        }
        file.write_all(&std::mem::take(&mut bytes))?;
    }
    // SQLite looks for the name of a super-journal at the end. No page may be mistaken for one.
    bytes.put_bytes(0, 16);
    file.write_all(&bytes)?;

    // Whoever can open the database must be able to finish the change.
    disk::restrict_like(&file, &fs::metadata(db)?)?;
    disk::sync(&file)?;
    fs::rename(path, companion(db, "-journal"))?;
    files::flush(parent(db))
}

/// Writes the pages and removes the journal, so that no reader has to play it back.
fn apply(draft: &Draft, pages: &[Pgno], db: &Path, file: &File) -> Result<()> {
    write(draft, pages, file)?;
    file.set_len(draft.state.table.pages().bytes(draft.page_size()))?;
    disk::sync(file)?;
    fs::remove_file(companion(db, "-journal"))?;
    // A journal that came back after a power cut would undo later commits.
    files::flush(parent(db))
}

fn write(draft: &Draft, pages: &[Pgno], file: &File) -> Result<()> {
    let size = draft.page_size();
    pages
        .chunks(batch_pages(size))
        .try_for_each(|batch| write_pages(file, size, batch, &draft.read(batch)?))
}
