//! Merging a chain of files into one, as a stream.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use base::clock::{IN_PLACE_BYTES_MAX, blocking};
use base::{Context, Error, Pgno, Result, Txid};
use futures::{StreamExt, TryStreamExt, stream};
use ltx::{self, Batch, Checksum, Header, Record};
use store::{Chunks, Limits};

use super::fetch::Fetch;
use super::{FileInfo, ReadAhead, Replica};

/// Divided among the inputs. Each holds one chunk while it fetches the next.
const CHUNKS_BYTES: u64 = 4 << 20;
const CHUNK_BYTES_MIN: u64 = store::encryption::HEADER_BYTES_MAX;
const CHUNK_BYTES_MAX: u64 = 1 << 20;
/// Each parallel read leaves an idle connection, whose buffers cost memory.
const READS_MAX: usize = 12;

/// One file with the effect of applying `files` in order. The stream ends in an error, before the
/// file is whole, if an input fails its checksum or an image fails its digest.
///
/// Memory is about 8 MB, or 64 kB for each input if that is more, and the page index.
pub async fn merge(replica: &Replica, files: &[FileInfo]) -> Result<(Header, Chunks)> {
    merge_from(replica, files, files.first().map_or(Txid::FIRST, |file| file.id.min)).await
}

/// As [`merge`], with `min` as the first TXID, which may lie inside the first file.
pub async fn merge_from(
    replica: &Replica,
    files: &[FileInfo],
    min: Txid,
) -> Result<(Header, Chunks)> {
    check_chain(files)?;
    let (headers, inputs) = open(replica, files).await?;
    let header = Header { min, ..headers[headers.len() - 1] };
    Ok((header, encode(header, &headers, inputs, |_| true).await?))
}

/// The `wanted` pages of a chain, which may have no files, as one file with any header.
pub async fn rewrite(
    replica: &Replica,
    files: &[FileInfo],
    header: Header,
    wanted: impl Fn(Pgno) -> bool + Send + Sync + 'static,
) -> Result<Chunks> {
    let (headers, inputs) = open(replica, files).await?;
    encode(header, &headers, inputs, wanted).await
}

async fn open(replica: &Replica, files: &[FileInfo]) -> Result<(Vec<Header>, Vec<Input>)> {
    let chunk_bytes =
        (CHUNKS_BYTES / files.len().max(1) as u64).clamp(CHUNK_BYTES_MIN, CHUNK_BYTES_MAX);
    let read_ahead = ReadAhead { chunk_bytes, bytes: chunk_bytes, requests: 1 };
    let source =
        Replica::new(Limits::of_requests(READS_MAX).apply(replica.store.clone()), &replica.prefix);
    let opening: Vec<_> =
        files.iter().map(|&file| Input::open(Fetch::new(&source, [file], read_ahead))).collect();
    let opened: Vec<_> = stream::iter(opening).buffered(READS_MAX).try_collect().await?;
    Ok(opened.into_iter().unzip())
}

async fn encode(
    header: Header,
    headers: &[Header],
    inputs: Vec<Input>,
    wanted: impl Fn(Pgno) -> bool + Send + Sync + 'static,
) -> Result<Chunks> {
    if headers.iter().any(|other| other.page_size != header.page_size) {
        return Err(Error::damaged("input files have mismatched page sizes"));
    }
    let mut merge = Merge { header, inputs, heads: BTreeSet::new(), wanted: Box::new(wanted) };
    for input in 0..headers.len() {
        merge.queue(input).await?;
    }
    let jobs = stream::try_unfold(merge, move |mut merge| async move {
        let records = merge.batch().await?;
        let more = !records.is_empty();
        Ok(more.then_some((move || Batch::reuse(header.page_size, &records), merge)))
    });
    Ok(crate::encode_stream(header, jobs))
}

pub(super) fn check_chain(files: &[FileInfo]) -> Result<()> {
    if files.is_empty() {
        return Err(Error::failed("a chain needs at least one file"));
    }
    match files.windows(2).find(|pair| !pair[1].id.continues(Some(pair[0].id.max))) {
        Some(pair) => Err(Error::damaged(format!(
            "non-contiguous ltx files: {} does not continue {}",
            pair[1].id, pair[0].id
        ))),
        None => Ok(()),
    }
}

struct Merge {
    header: Header,
    inputs: Vec<Input>,
    /// The next page of each input: lowest page first, and for one page the latest input first.
    heads: BTreeSet<(Pgno, Reverse<usize>)>,
    wanted: Box<dyn Fn(Pgno) -> bool + Send + Sync>,
}

impl Merge {
    /// Empty once every input has been read to its end.
    async fn batch(&mut self) -> Result<Vec<Record>> {
        let mut records: Vec<Record> = Vec::new();
        while let Some(&(page, Reverse(input))) = self.heads.first() {
            let superseded = records.last().is_some_and(|last| last.page == page);
            if !superseded && records.len() == ltx::batch_pages(self.header.page_size) {
                break;
            }
            self.heads.pop_first();
            let record = self.inputs[input].records.pop_front();
            if !superseded && self.header.commit.holds(page) && (self.wanted)(page) {
                records.extend(record);
            }
            self.queue(input).await?;
        }
        Ok(records)
    }

    async fn queue(&mut self, index: usize) -> Result<()> {
        let input = &mut self.inputs[index];
        while input.records.is_empty() && input.read().await?.is_some() {}
        self.heads.extend(input.records.front().map(|record| (record.page, Reverse(index))));
        Ok(())
    }
}

struct Input {
    fetch: Fetch,
    checksum: Checksum,
    records: VecDeque<Record>,
}

impl Input {
    async fn open(fetch: Fetch) -> Result<(Header, Self)> {
        let mut input = Self { fetch, checksum: Checksum::default(), records: VecDeque::new() };
        let header = input.read().await?.expect("every file has a piece");
        Ok((header, input))
    }

    /// Reads the next piece. Its pages are decompressed only for the checksum, and are not kept.
    async fn read(&mut self) -> Result<Option<Header>> {
        let Some((id, piece)) = self.fetch.piece().await? else { return Ok(None) };
        let is_light = piece.records.len() * piece.header.page_size.bytes() <= IN_PLACE_BYTES_MAX;
        let decode = move || (piece.decode().map(|(_, sum)| sum), piece);
        let (decoded, piece) = if is_light { decode() } else { blocking(decode).await };
        decoded.and_then(|decoded| self.checksum.add(decoded)).during(|| id)?;
        self.records = piece.records.into();
        Ok(Some(piece.header))
    }
}
