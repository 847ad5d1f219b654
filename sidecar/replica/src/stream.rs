//! Encoding an LTX file while it is being uploaded.

use base::clock::blocking;
use base::{Error, Result};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use ltx::{Batch, Header, Writer};
use store::Chunks;
use tokio_util::task::AbortOnDropHandle;

/// How many batches of pages are encoded or decoded at once.
pub(crate) const JOBS_MAX: usize = 4;

/// A file of any size in bounded memory. A few `jobs` run at once, each on a thread of its own.
pub fn encode_stream<Job>(
    header: Header,
    jobs: impl Stream<Item = Result<Job>> + Send + 'static,
) -> Chunks
where
    Job: FnOnce() -> Result<Batch> + Send + 'static,
{
    let (writer, start) = match Writer::start(&header) {
        Ok(started) => started,
        Err(error) => return stream::iter([Err(error)]).boxed(),
    };
    let batches = jobs
        .map(|job| AbortOnDropHandle::new(tokio::spawn(blocking(move || job?()))))
        .buffered(JOBS_MAX)
        .map(|joined| joined.map_err(Error::failed)?)
        .boxed();
    let rest = stream::try_unfold(Some((writer, batches)), |state| async move {
        let Some((mut writer, mut batches)) = state else { return Ok(None) };
        Ok(Some(match batches.try_next().await? {
            Some(batch) => (writer.append(batch)?, Some((writer, batches))),
            None => (writer.finish()?, None),
        }))
    });
    stream::iter([Ok(start)]).chain(rest).boxed()
}

#[cfg(test)]
mod tests {
    use base::{PageCount, PageSize, Txid};

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn batches_from_many_threads_make_the_same_file() {
        for seed in 0..5 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let page_size = PageSize::new(512 << rng.u32(0..4)).unwrap();
            let commit = PageCount(rng.u32(1..=600));
            let min = Txid::new(rng.u64(1..4)).unwrap();
            let time = jiff::Timestamp::UNIX_EPOCH;
            let header = Header { page_size, commit, min, max: min, time, node: 1, digest: None };
            let pages: Vec<_> =
                commit.pages(page_size).filter(|_| min == Txid::FIRST || rng.bool()).collect();
            let content: Vec<_> =
                (0..pages.len() * page_size.bytes()).map(|_| rng.u8(..4)).collect();

            let jobs: Vec<_> = (pages.chunks(50).zip(content.chunks(50 * page_size.bytes())))
                .map(|(pages, content)| (pages.to_vec(), content.to_vec()))
                .map(|(pages, content)| Ok(move || Batch::encode(page_size, &pages, &content)))
                .collect();
            let chunks: Vec<_> =
                encode_stream(header, stream::iter(jobs)).try_collect().await.unwrap();
            assert_eq!(
                chunks.concat(),
                ltx::encode(&header, &pages, &content).unwrap(),
                "seed {seed}"
            );
            assert_eq!(ltx::decode(chunks.concat().into()).unwrap().2, content);
        }
    }
}
