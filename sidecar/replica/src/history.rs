//! Reading the past of a replica: every version of every page that it still has.

use base::clock::blocking;
use base::{Pgno, Result, Txid};
use ltx::{Checksum, Header};

use crate::Replica;
use crate::catalog::Catalog;
use crate::fetch::{Fetch, FetchError, ReadAhead};
use crate::layout::FileInfo;

/// Past this many files, or bytes of them, the rest of a history is read in its cheapest form.
const FINE_FILES_MAX: usize = 1024;
const FINE_BYTES_MAX: u64 = 32 << 20;

pub trait Visitor: Send + 'static {
    /// Announces the file that the following pages are in.
    fn file(&mut self, header: Header);

    fn page(&mut self, page: Pgno, content: &[u8]);
}

/// Files that lead back from the newest TXID in steps as small as the replica has, newest first.
/// Where files are lost, it goes on with those before the gap.
pub fn finest_steps(catalog: &Catalog) -> Vec<FileInfo> {
    let points = catalog.points();
    let restores = |txid: Txid| points.binary_search(&txid).is_ok();
    let (mut steps, mut bytes, mut next) = (Vec::new(), 0, catalog.newest());
    while let Some(txid) = next {
        let leads_on =
            |file: &&FileInfo| file.id.min.previous().is_none_or(restores) || !restores(txid);
        let is_fine = steps.len() < FINE_FILES_MAX && bytes < FINE_BYTES_MAX;
        match catalog.ending_at(txid).find(leads_on).filter(|_| is_fine || !restores(txid)) {
            Some(file) => {
                steps.push(*file);
                bytes += file.size;
                next = file.id.min.previous();
            }
            None if restores(txid) => {
                steps.extend(catalog.plan(txid).into_iter().flatten().rev());
                break;
            }
            None => next = catalog.iter().map(|file| file.id.max).filter(|&max| max < txid).max(),
        }
    }
    steps
}

/// Shows the visitor the pages of `files`, in order. After an error it may have seen damaged ones.
pub async fn visit<V: Visitor>(
    replica: &Replica,
    files: &[FileInfo],
    mut visitor: V,
) -> Result<V, FetchError> {
    let mut fetch = Fetch::new(replica, files.iter().copied(), ReadAhead::narrow());
    let (mut checksum, mut reading) = (Checksum::default(), None);
    while let Some((id, piece)) = fetch.piece().await? {
        if reading.replace(id) != Some(id) {
            visitor.file(piece.header);
        }
        let decode = move || {
            let (content, decoded) = piece.decode()?;
            let pages = content.chunks(piece.header.page_size.bytes());
            piece
                .records
                .iter()
                .zip(pages)
                .for_each(|(record, content)| visitor.page(record.page, content));
            Ok((visitor, decoded))
        };
        let (back, decoded) =
            blocking(decode).await.map_err(|error| FetchError::in_file(id, error))?;
        checksum.add(decoded).map_err(|error| FetchError::in_file(id, error))?;
        visitor = back;
    }
    Ok(visitor)
}
