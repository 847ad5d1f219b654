//! Decoding the pieces of files on several threads, and checking each file's checksum.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use base::clock::blocking;
use base::sys::fs::FileExt;
use base::{Context, Error, Kind, Pgno, Result};
use ltx::digest::PageHash;
use ltx::{Checksum, Decoded, Piece};
use tokio_util::task::AbortOnDropHandle;

use crate::fetch::{Fetch, FetchError, ReadAhead};
use crate::stream::JOBS_MAX;
use crate::{FileId, FileInfo, Replica};

pub(crate) type Hashes = Vec<(Pgno, PageHash)>;
type Job = AbortOnDropHandle<Result<(Decoded, Hashes)>>;

/// Pieces being decoded, in the order of their files.
#[derive(Default)]
pub(crate) struct Decoder {
    running: VecDeque<(FileId, Job)>,
    checksum: Checksum,
}

impl Decoder {
    pub fn is_full(&self) -> bool {
        self.running.len() == JOBS_MAX
    }

    pub fn start(
        &mut self,
        id: FileId,
        piece: Piece,
        wanted: Vec<bool>,
        output: Option<Arc<File>>,
    ) {
        let job = tokio::spawn(blocking(move || unpack(&piece, &wanted, output.as_deref())));
        self.running.push_back((id, AbortOnDropHandle::new(job)));
    }

    /// Waits for the oldest piece, and returns the hashes of its wanted pages.
    pub async fn finish_oldest(&mut self) -> Result<Option<Hashes>, FetchError> {
        let Some((id, job)) = self.running.pop_front() else { return Ok(None) };
        let unpacked = job.await.map_err(Error::failed)?;
        unpacked
            .and_then(|(decoded, hashes)| self.checksum.add(decoded).map(|()| Some(hashes)))
            .map_err(|error| FetchError::in_file(id, error))
    }
}

/// Decodes a piece, hashes the wanted pages, and writes each run of them at once.
fn unpack(piece: &Piece, wanted: &[bool], output: Option<&File>) -> Result<(Decoded, Hashes)> {
    let (content, decoded) = piece.decode()?;
    let size = piece.header.page_size;
    let slots: Vec<_> = (piece.records.iter().enumerate().zip(wanted))
        .filter_map(|((slot, record), &wanted)| wanted.then_some((slot, record.page)))
        .collect();
    let bytes = |slot: usize, pages: usize| &content[slot * size.bytes()..][..pages * size.bytes()];
    if let Some(output) = output {
        for run in slots.chunk_by(|a, b| a.1.get() + 1 == b.1.get()) {
            let (slot, page) = run[0];
            (output.write_all_at(bytes(slot, run.len()), size.offset_of(page)))
                .during(|| "write the restored database")?;
        }
    }
    let hashes = slots.iter().map(|&(slot, page)| (page, PageHash::of(page, bytes(slot, 1))));
    Ok((decoded, hashes.collect()))
}

/// Reads files to their ends, and returns the damaged ones. One that is gone has merely expired.
pub async fn check_files(
    replica: &Replica,
    mut files: &[FileInfo],
    read_ahead: ReadAhead,
) -> Result<Vec<(FileId, Error)>> {
    let mut damaged = Vec::new();
    loop {
        let mut fetch = Fetch::new(replica, files.iter().copied(), read_ahead);
        let mut decoder = Decoder::default();
        let failure = loop {
            let decoded = match fetch.piece().await {
                Ok(Some((id, piece))) => {
                    decoder.start(id, piece, Vec::new(), None);
                    decoder.finish_oldest().await
                }
                Ok(None) => return Ok(damaged),
                Err(failure) => Err(failure),
            };
            if let Err(failure) = decoded {
                break failure;
            }
        };
        let Some(at) = files.iter().position(|file| Some(file.id) == failure.file) else {
            return Err(failure.error);
        };
        if failure.error.kind == Kind::Damaged {
            damaged.push((files[at].id, failure.error));
        }
        files = &files[at + 1..];
    }
}
