//! Building a state from its files, newest first.
//!
//! So the first version of a page that is read is the one that counts. Each page is therefore written
//! once, by whichever thread decodes it, and the work can stop as soon as an older state that is
//! already at hand supplies the rest.

use std::fs::File;
use std::sync::Arc;

use base::{Error, PageCount, Pgno, Result};
use ltx::page_table::PageTable;
use ltx::{Header, Record};

use crate::decode::{Decoder, Hashes};
use crate::fetch::{Fetch, FetchError, ReadAhead};
use crate::merge::check_chain;
use crate::{FileInfo, Replica};

pub(crate) struct Overlay {
    /// Each page is written here, at its offset in the database.
    output: Option<Arc<File>>,
    /// The most pages that the files and the older state can supply, whatever a header claims.
    pages_max: u64,
    /// The header of each file read, newest first.
    headers: Vec<Header>,
    /// The pages that the files supplied. `None` until a file is read.
    table: Option<PageTable>,
    supplied: Vec<bool>,
    /// See [`Fetch::follow`].
    pub successors: Option<String>,
}

impl Overlay {
    /// `files` are all that may be added, and `older` is the size of the older state.
    pub fn new(output: Option<Arc<File>>, files: &[FileInfo], older: PageCount) -> Self {
        let room = files.iter().map(|file| file.size / Record::BYTES_MIN);
        let pages_max = room.fold(older.0.into(), u64::saturating_add);
        Self {
            output,
            pages_max,
            headers: Vec::new(),
            table: None,
            supplied: Vec::new(),
            successors: None,
        }
    }

    pub fn headers(&self) -> &[Header] {
        &self.headers
    }

    /// The pages that the files supplied, ascending.
    pub fn pages(&self) -> impl Iterator<Item = Pgno> {
        (1..).zip(&self.supplied).filter(|(_, has)| **has).filter_map(|(page, _)| Pgno::new(page))
    }

    pub fn has(&self, page: Pgno) -> bool {
        self.supplied.get(page.index()) == Some(&true)
    }

    /// Sets the state that is being built. Needed only if its last file is not read.
    pub fn set_target(&mut self, header: Header) -> Result<()> {
        if header.commit.0 == 0 || header.stored_pages() > self.pages_max {
            return Err(Error::damaged(format!(
                "the replica cannot hold a database of {} pages",
                header.commit.0
            )));
        }
        // No checksum has confirmed the size in the header yet, so the table grows only as pages arrive.
        self.table = Some(PageTable::new(header.page_size));
        self.supplied = vec![false; header.commit.0 as usize];
        self.headers = vec![header];
        Ok(())
    }

    /// Adds `files`, given oldest first, which are older than any added before. `progress` is told
    /// the bytes received. After an error the overlay must be dropped.
    pub async fn add(
        &mut self,
        replica: &Replica,
        files: &[FileInfo],
        read_ahead: ReadAhead,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), FetchError> {
        let mut fetch = Fetch::new(replica, files.iter().rev().copied(), read_ahead);
        let mut decoder = Decoder::default();
        let mut reading = None;
        loop {
            // Only the digest proves that a file from elsewhere had the same content.
            if self.headers.first().is_some_and(|target| target.digest.is_some()) {
                fetch.follow(&self.successors);
            }
            let Some((id, piece)) = fetch.piece().await? else { break };
            if reading.replace(id) != Some(id)
                && let Err(error) = self.add_header(piece.header)
            {
                // The earlier file may be the damaged one, so its checksum is waited for first.
                while decoder.finish_oldest().await?.is_some() {}
                return Err(FetchError::in_file(id, error));
            }
            let wanted = piece.records.iter().map(|record| self.claim(record.page)).collect();
            decoder.start(id, piece, wanted, self.output.clone());
            if decoder.is_full() {
                self.add_hashes(decoder.finish_oldest().await?.unwrap_or_default());
            }
            progress(fetch.received);
        }
        while let Some(hashes) = decoder.finish_oldest().await? {
            self.add_hashes(hashes);
        }
        Ok(())
    }

    /// The table of the state, with the pages that no file supplied taken from `older`.
    pub fn complete(&self, older: Option<&PageTable>) -> Result<PageTable> {
        let read = self.table.as_ref().ok_or_else(|| Error::failed("no file was read"))?;
        let older = older.filter(|older| older.page_size() == read.page_size());
        let (size, held) =
            (self.headers[0].commit, older.map(PageTable::pages).unwrap_or_default());
        if let Some(page) =
            size.pages_above(held.min(size), read.page_size()).find(|&it| !self.has(it))
        {
            return Err(Error::damaged(format!("no file of the replica supplies page {page}")));
        }
        let mut table = older.unwrap_or(read).clone();
        for page in older.iter().flat_map(|_| self.pages()) {
            table.set(page, read.get(page).unwrap_or_default());
        }
        table.resize(size);
        self.headers[0].check_digest(table.digest())?;
        Ok(table)
    }

    fn add_header(&mut self, header: Header) -> Result<()> {
        let Some(newest) = self.headers.first() else { return self.set_target(header) };
        if newest.page_size != header.page_size {
            return Err(Error::damaged("input files have mismatched page sizes"));
        }
        self.headers.push(header);
        Ok(())
    }

    fn claim(&mut self, page: Pgno) -> bool {
        self.supplied.get_mut(page.index()).is_some_and(|taken| !std::mem::replace(taken, true))
    }

    fn add_hashes(&mut self, hashes: Hashes) {
        if let Some(table) = &mut self.table {
            hashes.into_iter().for_each(|(page, hash)| table.set(page, hash));
        }
    }
}

/// Applies a chain of later files to a table, and returns the last header. If that has a digest, the
/// result was checked against it. On an error the table is as it was.
pub async fn roll_forward(
    replica: &Replica,
    files: &[FileInfo],
    table: &mut PageTable,
) -> Result<Header> {
    check_chain(files)?;
    let mut overlay = Overlay::new(None, files, table.pages());
    overlay.add(replica, files, ReadAhead::narrow(), &|_| ()).await?;
    *table = overlay.complete(Some(table))?;
    Ok(overlay.headers[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::History;

    #[tokio::test]
    async fn a_flipped_bit_in_the_size_does_not_size_the_table() {
        let mut history = History::new(512);
        let file = history.push(vec![7; 512]).await;
        let header = history.replica.header(file.id).await.unwrap().unwrap();
        let large = FileInfo { size: 2 << 30, ..file };
        let mut overlay = Overlay::new(None, &[large], PageCount(0));
        overlay.set_target(Header { commit: PageCount((1 << 24) + 1), ..header }).unwrap();
        assert_eq!(overlay.table.as_ref().unwrap().pages(), PageCount(0));
        assert_eq!(overlay.complete(None).unwrap_err().kind, base::Kind::Damaged);
    }
}
