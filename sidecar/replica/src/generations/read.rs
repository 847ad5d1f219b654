//! Files as streams for one thread to read, fetched far ahead of it and decrypted.

use std::collections::VecDeque;
use std::io::{self, Read};

use base::{Error, Result};
use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use store::Keys;
use store::encryption::{Envelope, Opener};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::plan::Stored;
use crate::Replica;
use crate::assemble::Progress;

/// With the number of requests, this bounds the memory.
const CHUNK_BYTES: u64 = 512 << 10;

/// Reads as the file at hand, until [`Self::advance`].
pub struct Files {
    runtime: Handle,
    abandoned: CancellationToken,
    keys: Keys,
    /// Of every file in turn.
    chunks: BoxStream<'static, Result<Bytes>>,
    /// Of the file at hand, as it is stored, and how much of that has arrived.
    size: u64,
    arrived: u64,
    opener: Option<Opener>,
    content: VecDeque<Bytes>,
}

/// Runs `work` on a thread of its own, with up to `requests` reads of `files` under way. If the
/// future is dropped, the next read fails.
pub async fn read<T: Send + 'static>(
    replica: &Replica,
    files: Vec<Stored>,
    requests: usize,
    progress: Option<Progress>,
    work: impl FnOnce(&mut Files) -> Result<T> + Send + 'static,
) -> Result<T> {
    let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
    let ranges = files.into_iter().flat_map(|Stored { key, size, .. }| {
        let starts = (0..size).step_by(CHUNK_BYTES as usize);
        starts.map(move |start| (key.clone(), start..size.min(start.saturating_add(CHUNK_BYTES))))
    });
    let store = replica.store.clone();
    let get = move |(key, range): (String, std::ops::Range<u64>)| {
        let (store, length) = (store.clone(), range.end - range.start);
        AbortOnDropHandle::new(tokio::spawn(async move {
            let chunk = store.get(&key, range).await?.filter(|it| it.len() as u64 == length);
            chunk
                .ok_or_else(|| Error::unavailable("it was deleted or replaced after it was listed"))
        }))
    };
    let mut done = 0;
    let chunks = stream::iter(ranges).map(get).buffered(requests.max(1));
    let chunks = chunks.map(|joined| joined.map_err(Error::failed)?).inspect_ok(move |chunk| {
        done += chunk.len() as u64;
        progress.iter().for_each(|progress| progress(done, total));
    });
    let mut files = Files {
        runtime: Handle::current(),
        abandoned: CancellationToken::new(),
        keys: replica.store.keys().clone(),
        chunks: chunks.boxed(),
        size: 0,
        arrived: 0,
        opener: None,
        content: VecDeque::new(),
    };
    let _abandon = files.abandoned.clone().drop_guard();
    // Not `blocking`, which may run the work in place, where it could not wait for a read.
    tokio::task::spawn_blocking(move || work(&mut files)).await.map_err(Error::failed)?
}

impl Files {
    /// Goes on to the next of the files, once the last has been read to its end.
    pub fn advance(&mut self, file: &Stored) -> &mut Self {
        (self.size, self.arrived, self.opener) = (file.size, 0, None);
        self
    }

    async fn receive(&mut self) -> Result<()> {
        let chunk = self.chunks.try_next().await?.expect("each file's bytes are asked for");
        if self.arrived == 0 {
            self.opener = Envelope::of(&self.keys, &chunk, self.size)?.map(Opener::new);
        }
        self.arrived += chunk.len() as u64;
        match &mut self.opener {
            Some(opener) => self.content.extend(opener.add(chunk).await?),
            None => self.content.push_back(chunk),
        }
        Ok(())
    }
}

impl Read for Files {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.content.is_empty() && self.arrived < self.size {
            let (runtime, abandoned) = (self.runtime.clone(), self.abandoned.clone());
            let received = runtime.block_on(abandoned.run_until_cancelled(self.receive()));
            received
                .unwrap_or_else(|| Err(Error::failed("interrupted")))
                .map_err(io::Error::other)?;
        }
        let Some(piece) = self.content.front_mut() else { return Ok(0) };
        let length = piece.len().min(buffer.len());
        piece.copy_to_slice(&mut buffer[..length]);
        self.content.pop_front_if(|piece| piece.is_empty());
        Ok(length)
    }
}
