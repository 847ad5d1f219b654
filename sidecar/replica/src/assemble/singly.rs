//! Fetching a few pages of a state, in place of the files that hold them.

use std::fs::File;
use std::sync::Arc;

use base::clock::blocking;
use base::sys::fs::FileExt;
use base::{Context, Error, Pgno, Result};
use ltx::batch_pages;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;

use crate::pages::{Cache, PageReader};
use crate::timeline::State;

/// Writes the pages into `output`. No checksum covers them, so each must have its hash in `table`.
pub(super) async fn fetch(
    state: State,
    pages: &[Pgno],
    table: &PageTable,
    output: &Arc<File>,
) -> Result<()> {
    if pages.is_empty() {
        return Ok(());
    }
    let (mut reader, size) = (PageReader::open(state, &Cache::default()).await?, table.page_size());
    for batch in pages.chunks(batch_pages(size)) {
        reader.request(batch);
        let mut found = Vec::new();
        for &page in batch {
            let content = reader.read(page).await?;
            if table.get(page) != Some(PageHash::of(page, &content)) {
                return Err(Error::damaged(format!("page {page} is not the expected one")));
            }
            found.push((size.offset_of(page), content));
        }
        let output = output.clone();
        let write = move || found.iter().try_for_each(|(at, page)| output.write_all_at(page, *at));
        blocking(write).await.during(|| "write the restored database")?;
    }
    Ok(())
}
