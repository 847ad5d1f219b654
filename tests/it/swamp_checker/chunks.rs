//! A record's content, inline or in chunks, and the sweep of the chunks that nothing names.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::json::{digest, fields, has_shape, integer, list, sha256};
use super::{Objects, Verdict};

const INLINE_BYTES_MAX: usize = 8192;
const CHUNK_BYTES_MAX: u64 = 16 << 20;

#[derive(Clone)]
pub struct Content {
    pub sha256: String,
    pub size: u64,
    inline: Vec<u8>,
    /// Each chunk's digest and size.
    parts: Vec<(String, u64)>,
}

impl Content {
    pub fn parse(inline: Option<&str>, blob: Option<&Value>) -> Verdict<Self> {
        match (inline, blob) {
            (Some(text), None) => {
                let inline = BASE64_STANDARD.decode(text)?;
                ensure!(inline.len() <= INLINE_BYTES_MAX, "{} bytes are inline", inline.len());
                let (sha256, size) = (sha256(&inline), inline.len() as u64);
                Ok(Self { sha256, size, inline, parts: Vec::new() })
            }
            (None, Some(blob)) => Self::of_blob(blob),
            _ => Err("a record has either a blob or inline content".into()),
        }
    }

    /// `legacyKey` parses, but swamp cannot project such a blob.
    fn of_blob(blob: &Value) -> Verdict<Self> {
        let describe = |it: &Value, names| -> Verdict<_> {
            fields(it, names)?;
            Ok((digest(it, "sha256")?.to_owned(), integer(&it["size"], 0)?))
        };
        let (sha256, size) = describe(blob, "sha256 size parts?")?;
        let mut parts = vec![(sha256.clone(), size)];
        if blob.get("parts").is_some() {
            let listed = list(blob, "parts")?.iter().map(|part| describe(part, "sha256 size"));
            parts = listed.collect::<Verdict<_>>()?;
            let sum: u64 = parts.iter().map(|(_, size)| size).sum();
            ensure!(parts.len() >= 2 && sum == size, "the parts of {sha256} do not add up");
        }
        ensure!(parts.iter().all(|part| part.1 <= CHUNK_BYTES_MAX), "a chunk is over 16 MiB");
        Ok(Self { sha256, size, inline: Vec::new(), parts })
    }

    pub fn chunks(&self) -> BTreeSet<String> {
        self.parts.iter().map(|(digest, _)| digest.clone()).collect()
    }

    /// The content in pieces, each one checked and then the whole.
    pub fn read<'a>(&'a self, namespace: &str, objects: &'a Objects) -> Verdict<Vec<&'a [u8]>> {
        let mut pieces = vec![&self.inline[..]];
        for (digest, size) in &self.parts {
            let key = key(namespace, digest);
            let chunk = objects.get(&key).ok_or_else(|| format!("{key} is missing or swept"))?;
            ensure!(chunk.len() as u64 == *size && sha256(chunk) == *digest, "{key} is damaged");
            pieces.push(chunk);
        }
        let whole = pieces.iter().fold(Sha256::new(), |whole, piece| whole.chain_update(piece));
        ensure!(hex::encode(whole.finalize()) == self.sha256, "{} is misdescribed", self.sha256);
        Ok(pieces)
    }
}

pub fn key(namespace: &str, digest: &str) -> String {
    let folder = if namespace.is_empty() { "_default" } else { namespace };
    format!("_blobs/{folder}/sha256/{}/{digest}", &digest[..2])
}

/// What is left once every namespace has been swept, and every 24 hours of grace have run out.
pub fn sweep(objects: &Objects, referenced: &BTreeSet<String>) -> Verdict<Objects> {
    let mut left = objects.clone();
    for (key, rest) in objects.keys().filter_map(|key| Some((key, key.strip_prefix("_blobs/")?))) {
        let path = rest.split_once('/').map_or("", |(_, path)| path);
        let is_chunk =
            has_shape(path, &format!("sha256/ff/{}", "f".repeat(64))) && path[7..9] == path[10..12];
        ensure!(is_chunk, "{key} is no chunk, so no sweep takes it");
        if !referenced.contains(key) {
            left.remove(key);
        }
    }
    Ok(left)
}
