//! Encrypting content. With no keys it is left as it is.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use age::stream::StreamWriter;
use age::{EncryptError, Encryptor};
use age_core::format::{FileKey, Stanza};
use base::clock::{IN_PLACE_BYTES_MAX, blocking};
use base::mutex::lock;
use base::{Error, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::names::STANZA_TAG;
use super::{CHUNK_BYTES, Keys, STORED_CHUNK_BYTES};

type Chunks = stream::BoxStream<'static, Result<Bytes>>;

/// The same content is another file each time, and not even of the same size.
pub async fn seal(keys: &Keys, content: Bytes) -> Result<Bytes> {
    if keys.is_empty() {
        return Ok(content);
    }
    Sealer::new(keys)?.add(content).await?.finish()
}

/// After an error in `content` the file is not finished, so it cannot pass for a whole one.
pub fn seal_chunks(keys: &Keys, content: Chunks) -> Result<Chunks> {
    if keys.is_empty() {
        return Ok(content);
    }
    let sealed = stream::try_unfold(Some((Sealer::new(keys)?, content)), |state| async move {
        let Some((sealer, mut content)) = state else { return Ok(None) };
        Ok(Some(match content.try_next().await? {
            Some(chunk) => {
                let sealer = sealer.add(chunk).await?;
                (sealer.output.take(), Some((sealer, content)))
            }
            None => (sealer.finish()?, None),
        }))
    });
    Ok(sealed.boxed())
}

struct Sealer {
    writer: StreamWriter<Output>,
    output: Output,
}

impl Sealer {
    fn new(keys: &Keys) -> Result<Self> {
        keys.check_writable()?;
        let output = Output::default();
        let writer = encryptor(keys)?.wrap_output(output.clone())?;
        Ok(Self { writer, output })
    }

    async fn add(self, content: Bytes) -> Result<Self> {
        match content.len() <= IN_PLACE_BYTES_MAX {
            true => self.write(&content),
            false => blocking(move || self.write(&content)).await,
        }
    }

    fn write(mut self, content: &[u8]) -> Result<Self> {
        // The writer may hold a chunk back from before.
        let chunks = content.len() as u64 / CHUNK_BYTES + 1;
        lock(&self.output.0).reserve_exact((chunks * STORED_CHUNK_BYTES) as usize);
        self.writer.write_all(content)?;
        Ok(self)
    }

    fn finish(self) -> Result<Bytes> {
        Ok(self.writer.finish()?.take())
    }
}

/// Has a file key of its own, which is never used again. Wrapping that for the recipients would be a
/// good part of a sync to a folder, so the next one is made meanwhile.
fn encryptor(keys: &Keys) -> Result<Encryptor> {
    let make = |keys: &Keys| {
        Encryptor::with_recipients([&Named(keys) as _].into_iter()).map_err(Error::failed)
    };
    let recipients: Vec<_> = keys.written_for().into_iter().cloned().collect();
    let Some(first) = recipients.first().cloned() else { return make(keys) };
    let texts: Vec<_> = recipients.iter().map(|it| it.text.clone()).collect();
    let ready = lock(&first.next_file).take().filter(|(made_for, _)| *made_for == texts);
    let same_keys = keys.clone();
    tokio::task::spawn_blocking(move || {
        let next = make(&same_keys).ok().map(|next| (texts, next));
        *lock(&first.next_file) = next;
    });
    ready.map_or_else(|| make(keys), |(_, ready)| Ok(ready))
}

/// Shared, because age's writer gives back its output only at the end.
#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl Output {
    fn take(&self) -> Bytes {
        std::mem::take(&mut *lock(&self.0)).into()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Every recipient, and a stanza that names them. They are all of one kind.
struct Named<'a>(&'a Keys);

impl age::Recipient for Named<'_> {
    fn wrap_file_key(&self, key: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let mut stanzas = Vec::new();
        for recipient in self.0.written_for() {
            stanzas.extend(recipient.key.wrap_file_key(key)?.0);
        }
        let args = self.0.recipient_names().0.into_iter().collect();
        stanzas.push(Stanza { tag: STANZA_TAG.into(), args, body: Vec::new() });
        Ok((stanzas, HashSet::new()))
    }
}
