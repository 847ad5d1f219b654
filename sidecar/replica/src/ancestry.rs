//! Whether a replica has held a given state of a database.

use base::{Result, Txid};
use futures::{StreamExt, TryStreamExt, stream};
use ltx::Header;
use ltx::digest::Digest;

use crate::point::is_about_one_file;
use crate::{Catalog, FileInfo, Level, Replica};

/// How many of the newest states a search for a digest looks at.
const SEARCH_STATES_MAX: usize = 512;
const SEARCH_READS: usize = 16;

/// A state that was restored, and the files that were listed as ending at it.
pub struct Landmark {
    header: Header,
    files: Vec<FileInfo>,
}

impl Landmark {
    pub fn new(catalog: &Catalog, header: Header) -> Self {
        Self { header, files: catalog.ending_at(header.max).copied().collect() }
    }

    /// Whether `later`, a state in `catalog`, comes after this one in the same replica. That takes no
    /// request while the writer is the same and one of the files is listed as it was.
    pub async fn precedes(
        &self,
        later: &Self,
        replica: &Replica,
        catalog: &Catalog,
    ) -> Result<bool> {
        if later.header.max <= self.header.max {
            return Ok(false);
        }
        let is_listed = catalog.ending_at(self.header.max).any(|file| self.files.contains(file));
        Ok((is_listed && later.header.node == self.header.node)
            || has_state(replica, catalog, self.header).await?)
    }
}

/// Whether one of the states up to `last` has this digest. The uploads of the node `doubted` do not
/// count until they are compacted.
pub async fn has_digest(
    replica: &Replica,
    catalog: &Catalog,
    last: Txid,
    digest: Digest,
    doubted: Option<u64>,
) -> Result<bool> {
    let files = catalog.ends().into_iter().rev().filter(move |file| file.id.max <= last);
    let has_it = async |file: FileInfo| {
        // The first upload is a snapshot.
        let is_upload = file.id.level == Level::ZERO || file.id.max == Txid::FIRST;
        let is_doubted = |it: &Header| is_upload && Some(it.node) == doubted;
        let header = readable_header(replica, file).await?;
        Ok(header.is_some_and(|it| it.digest == Some(digest) && !is_doubted(&it)))
    };
    let found = stream::iter(files.take(SEARCH_STATES_MAX)).map(has_it).buffered(SEARCH_READS);
    found.try_any(std::future::ready).await
}

/// Whether the state that was once restored with this header came from this replica, which can
/// still restore it or a state that follows it.
pub async fn has_state(replica: &Replica, catalog: &Catalog, state: Header) -> Result<bool> {
    if catalog.points().last().is_none_or(|&last| last < state.max) {
        return Ok(false);
    }
    let ends = catalog.ends();
    let (before, after) = ends.split_at(ends.partition_point(|file| file.id.max < state.max));
    if after[0].id.max == state.max {
        for &file in catalog.ending_at(state.max) {
            let is_same = |it: Header| match it.digest {
                Some(_) => it.digest == state.digest,
                None => (it.time, it.commit) == (state.time, state.commit),
            };
            if readable_header(replica, file).await?.is_some_and(is_same) {
                return Ok(true);
            }
        }
        return Ok(false);
    }
    // Compaction has merged the state away, so it must fit between the states around it.
    let fits = match before.last() {
        Some(&file) => {
            readable_header(replica, file).await?.is_some_and(|it| it.time <= state.time)
        }
        // Only the writer is left to go by, and Litestream's files name none.
        None => state.node != 0,
    };
    if !fits {
        return Ok(false);
    }
    let next = readable_header(replica, after[0]).await?;
    Ok(next.is_some_and(|it| it.node == state.node && it.time >= state.time))
}

async fn readable_header(replica: &Replica, file: FileInfo) -> Result<Option<Header>> {
    match replica.header(file.id).await {
        Err(error) if is_about_one_file(&error) => Ok(None),
        read => read,
    }
}
