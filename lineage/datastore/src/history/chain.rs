//! Making the files of a point.
//!
//! A chain starts with a copy of a lineage's image, and each point adds one file with the pages that
//! changed. Every sixteenth file is merged with the fifteen before it, and so on upwards, so that a
//! chain stays short although no file is ever rewritten.

use std::sync::Arc;

use base::{Result, Txid};
use futures::{StreamExt, TryStreamExt};
use ltx::Header;
use ltx::page_table::PageTable;
use replica::merge::{merge, rewrite};
use replica::point::header_at;
use replica::{Catalog, FileInfo, Replica, duplicate, roll_forward, total_size};
use store::encryption::seal_chunks;
use store::{Chunks, Entry, Pace, Put};

use super::names::{FILES, Place, Published, Serial, Step};
use super::record::{File, Record};
use super::retention::{Retention, age};
use super::view;
use crate::Datastore;

const FILES_MERGED: usize = 16;
const FILES_MAX: usize = 100;
/// A chain may be twice as large as the database, and this much more.
const ALLOWANCE_BYTES: u64 = 1 << 20;
/// Merging stores pages once more, so a file is left alone if it is over this size and over a
/// sixteenth of the database.
const SMALL_BYTES: u64 = 256 << 10;

/// The point on whose chain the next may build.
pub struct Previous {
    pub place: Place,
    pub record: Record,
    /// It was made from its lineage a moment ago, so that lineage need not prove to have had it.
    pub is_fresh: bool,
}

/// A head, and its lineage's files.
pub struct Source {
    datastore: Datastore,
    head: Published,
    author: Option<String>,
    replica: Replica,
    catalog: Arc<Catalog>,
    header: Header,
}

impl Source {
    pub async fn open(
        datastore: &Datastore,
        head: Published,
        author: Option<String>,
        catalog: Arc<Catalog>,
    ) -> Result<Self> {
        let replica = datastore.replica(head.lineage);
        let header = header_at(&replica, &catalog, head.id.txid).await?;
        Ok(Self { datastore: datastore.clone(), head, author, replica, catalog, header })
    }

    /// Stores what the point at `place` needs, and returns its record.
    pub async fn make_files(
        &self,
        place: Place,
        previous: Option<&Previous>,
        retention: Retention,
    ) -> Result<Record> {
        let Some(previous) = previous else { return self.start(place.serial, None).await };
        let changes = self.changes_since(previous, place).await?;
        if self.may_extend(&previous.record, retention)
            && let Some(record) = self.extend(previous, place.serial, changes.as_deref()).await?
        {
            return Ok(record);
        }
        self.start(place.serial, changes.as_deref().map(total_size)).await
    }

    fn database_bytes(&self) -> u64 {
        self.header.commit.bytes(self.header.page_size)
    }

    /// Whether a chain is worth another file. One that is given up goes with its last point, and
    /// the rows that were deleted since its start go with it.
    fn may_extend(&self, last: &Record, retention: Retention) -> bool {
        let bytes = last.files.iter().map(|file| file.size).fold(0, u64::saturating_add);
        bytes <= 2 * self.database_bytes() + ALLOWANCE_BYTES
            && last.files.len() < FILES_MAX
            && age(last.based_at, self.datastore.clock().now())
                <= retention.longest().max(Retention::default().all)
    }

    async fn start(&self, to: Serial, changed_bytes: Option<u64>) -> Result<Record> {
        let (step, plan) = (Step { from: Serial(0), to }, self.catalog.plan(self.head.id.txid)?);
        let (mut files, mut rest) = (Vec::new(), &plan[..]);
        if total_size(rest) <= self.database_bytes() * 3 / 2 {
            files.push(self.copy(step, rest[0]).await?);
            rest = &rest[1..];
        }
        if !rest.is_empty() {
            let (header, content) = merge(&self.replica, rest).await?;
            files.push(self.store(step, &header, content).await?);
        }
        let (author, based_at) = (self.author.clone(), self.datastore.clock().now());
        let digest = self.header.digest.map(|digest| digest.to_string());
        Ok(Record { author, changed_bytes, digest, based_at, files })
    }

    /// Adds a file to the chain of the point before. `None` if the page size has changed.
    async fn extend(
        &self,
        Previous { place, record: last, .. }: &Previous,
        to: Serial,
        changes: Option<&[FileInfo]>,
    ) -> Result<Option<Record>> {
        let old = view::state(&self.datastore, &last.files);
        let mut header = Header { min: old.txid.next(), max: old.txid.next(), ..self.header };
        let content = match changes {
            Some(files) => rewrite(&self.replica, files, header, |_| true).await?,
            // swamp starts each lineage from an image, of which most pages are the same as before.
            None => {
                let (first, plan) = (old.plan[0].id, self.catalog.plan(self.head.id.txid)?);
                let first = old.replica.header(first).await?.ok_or_else(|| first.vanished())?;
                if first.page_size != header.page_size {
                    return Ok(None);
                }
                let [mut before, mut after] = [(); 2].map(|()| PageTable::new(header.page_size));
                roll_forward(&old.replica, &old.plan, &mut before).await?;
                roll_forward(&self.replica, &plan, &mut after).await?;
                header.digest = Some(after.digest());
                let differs = move |page| before.get(page) != after.get(page);
                rewrite(&self.replica, &plan, header, differs).await?
            }
        };
        let file = self.store(Step { from: place.serial, to }, &header, content).await?;
        let is_small = file.size <= SMALL_BYTES.max(self.database_bytes() / 16);
        let (changed_bytes, mut files) = (Some(file.size), last.files.clone());
        files.push(File { merges: is_small.then_some(0), ..file });
        self.shorten(&mut files, to).await?;
        let digest = header.digest.map(|digest| digest.to_string());
        let (author, based_at) = (self.author.clone(), last.based_at);
        Ok(Some(Record { author, changed_bytes, digest, based_at, files }))
    }

    /// The lineage's files from the state of an earlier point, if it is known to have had that state.
    async fn changes_since(&self, last: &Previous, place: Place) -> Result<Option<Vec<FileInfo>>> {
        let from = last.place.head.id.txid;
        let files = self.catalog.plan_from(Some(from), self.head.id.txid).ok();
        let files = files.filter(|files| !files.iter().any(|file| file.id.is_image()));
        let goes_on = last.place.head.lineage == self.head.lineage && last.place.gaps == place.gaps;
        if files.is_none() || (goes_on && last.is_fresh) {
            return Ok(files);
        }
        if self.catalog.ending_at(from).next().is_none() {
            return Ok(None);
        }
        let is_same = match header_at(&self.replica, &self.catalog, from).await?.digest {
            Some(digest) => last.record.digest == Some(digest.to_string()),
            None => goes_on,
        };
        Ok(files.filter(|_| is_same))
    }

    /// Puts one file in place of the last few, if that is due.
    async fn shorten(&self, files: &mut Vec<File>, to: Serial) -> Result<()> {
        let merges: Vec<_> = files.iter().map(|file| file.merges).collect();
        let Some((first, merges)) = run_to_merge(&merges) else { return Ok(()) };
        let run = files.split_off(first);
        let from = Step::of_name(&run[0].name).expect("a record's names are checked").from;
        let inputs = view::state(&self.datastore, &run);
        let (header, content) = merge(&inputs.replica, &inputs.plan).await?;
        let merged = self.store(Step { from, to }, &header, content).await?;
        files.push(File { merges: Some(merges), ..merged });
        // The others belong to earlier points.
        self.datastore.delete(&[run[run.len() - 1].key()]).await
    }

    /// Its name follows from its source, so a collector that keeps dying leaves one copy at most.
    async fn copy(&self, step: Step, FileInfo { id, size, time }: FileInfo) -> Result<File> {
        let name = step.name(format!("{}-{}-{size}", self.head.lineage, id.max.get()));
        let file =
            File { name, min: Txid::FIRST, max: id.max, size, time: self.head.time, merges: None };
        let from = Entry { key: self.replica.key(id), size, time };
        duplicate(self.datastore.store(), &from, &file.key()).await.map(|()| file)
    }

    async fn store(&self, step: Step, header: &Header, content: Chunks) -> Result<File> {
        let name = step.name(format!("{:012x}", self.datastore.clock().random() as u64 >> 16));
        let (sizes, counted) = std::sync::mpsc::channel();
        let content = seal_chunks(self.datastore.keys(), content)?;
        let content = content.inspect_ok(move |chunk| _ = sizes.send(chunk.len() as u64)).boxed();
        let bytes_max = Some(self.database_bytes() / 8 * 9);
        let how = Put { pace: Pace::Frugal, bytes_max, ..Put::OVERWRITE };
        let _ = self.datastore.store().put_chunks(&format!("{FILES}{name}"), content, how).await?;
        let size = counted.try_iter().sum();
        Ok(File {
            name,
            min: header.min,
            max: header.max,
            size,
            time: self.head.time,
            merges: None,
        })
    }
}

/// Given how often each file has been merged: the first of the files that become one, and how often
/// that one has been.
fn run_to_merge(files: &[Option<u8>]) -> Option<(usize, u8)> {
    let (last, mut before) = files.split_last()?;
    let mut merges = (*last)?;
    while let Some((rest, run)) = before.split_last_chunk::<{ FILES_MERGED - 1 }>()
        && run.iter().all(|&other| other == Some(merges))
    {
        (before, merges) = (rest, merges.saturating_add(1));
    }
    (before.len() + 1 < files.len()).then_some((before.len(), merges))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_has_as_many_files_as_the_digits_of_its_length_add_up_to() {
        let mut files = vec![None];
        for points in 1..5000_u32 {
            files.push(Some(0));
            if let Some((first, merges)) = run_to_merge(&files) {
                files.splice(first.., [Some(merges)]);
            }
            let digits: u32 = (0..4).map(|place| (points >> (4 * place)) % 16).sum();
            assert_eq!(files.len() as u32, 1 + digits, "{points}");
        }
    }
}
