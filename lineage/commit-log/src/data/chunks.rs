//! Content too large for a commit, kept under `_blobs/` by its digest.

use base::clock::blocking;
use base::{Code, Context, Error, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use store::Put;

use super::Data;
use crate::format::{Blob, Content, INLINE_BYTES_MAX, Part, Sha256};

const PART_BYTES: usize = 8 << 20;
const TRANSFERS_MAX: usize = 4;

fn chunk_key(data: &Data, chunk: Sha256) -> String {
    let namespace = match data.partition.namespace.as_str() {
        "" => "_default",
        namespace => namespace,
    };
    let chunk = chunk.to_string();
    format!("_blobs/{namespace}/sha256/{}/{chunk}", &chunk[..2])
}

/// Returns once every chunk is in the bucket, so that no commit can name a missing one.
pub(super) async fn store_content(data: &Data, bytes: Bytes) -> Result<Content> {
    if bytes.len() <= INLINE_BYTES_MAX {
        return Ok(Content::Inline(bytes.into()));
    }
    let hashed = bytes.clone();
    let blob = blocking(move || {
        let part = |bytes: &[u8]| Part { sha256: Sha256::of(bytes), size: bytes.len() as u64 };
        let Part { sha256, size } = part(&hashed);
        let parts =
            (hashed.len() > PART_BYTES).then(|| hashed.chunks(PART_BYTES).map(part).collect());
        Blob { sha256, size, parts, legacy_key: None }
    })
    .await;

    let pieces = bytes.chunks(PART_BYTES).map(|piece| bytes.slice_ref(piece));
    let uploads: Vec<_> = blob.pieces().into_iter().zip(pieces).collect();
    // Overwriting mends a chunk that has rotted; its key allows no other content.
    stream::iter(uploads)
        .map(|(part, piece)| async move {
            data.store.put(&chunk_key(data, part.sha256), piece, Put::OVERWRITE).await.map(drop)
        })
        .buffered(TRANSFERS_MAX)
        .try_collect::<()>()
        .await
        .during(|| "nothing was committed: upload the content")?;
    data.clock.reach("data: content stored, not yet committed").await;
    Ok(Content::Blob(blob))
}

pub(super) async fn load_content(data: &Data, content: Content) -> Result<Bytes> {
    let blob = match content {
        Content::Inline(bytes) => return Ok(bytes.into()),
        Content::Blob(blob) => blob,
    };
    let mut pieces =
        stream::iter(blob.pieces()).map(|part| load_chunk(data, part)).buffered(TRANSFERS_MAX);
    let mut whole = Vec::new();
    while let Some(piece) = pieces.try_next().await? {
        whole.extend_from_slice(&piece);
    }
    if blob.parts.is_some() && Sha256::of(&whole) != blob.sha256 {
        return Err(damaged(format!(
            "the parts of blob {} do not make up its digest",
            blob.sha256
        )));
    }
    Ok(whole.into())
}

async fn load_chunk(data: &Data, Part { sha256, size }: Part) -> Result<Bytes> {
    let key = chunk_key(data, sha256);
    match data.store.get(&key, 0..size.saturating_add(1)).await? {
        Some(bytes) if bytes.len() as u64 == size && Sha256::of(&bytes) == sha256 => Ok(bytes),
        Some(_) => Err(damaged(format!("{key} does not match its digest"))),
        None => Err(damaged(format!("{key} is missing from the datastore"))),
    }
}

fn damaged(cause: String) -> Error {
    Error::of(Code::DataBlobDamaged, cause)
        .with_hint("a `data put` of the same content, under any name, stores it again")
}
