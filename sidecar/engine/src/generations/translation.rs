//! A generation as a temporary replica of LTX files, for all that reads only those.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base::clock::blocking;
use base::mutex::lock;
use base::paths::parent;
use base::{Context, Error, Result, Txid};
use ltx::page_table::PageTable;
use ltx::{Batch, Header, Writer, batch_pages};
use replica::generations::{Plan, Replay};
use replica::{FileId, Level, Replica};
use store::{Entry, Folder, SharedStore, Warden};

use super::build::Builder;
use crate::restore::draft::read_pages;
use crate::restore::scratch::Scratch;

/// So many of the last segments each become a file. Before those, each file spans twice as many.
const FINE_STEPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    LastState,
    /// The earlier ones too, ever more finely.
    History,
}

/// The files are deleted with the last clone of the replica's store.
pub async fn translate(
    mut builder: Builder<'_>,
    plan: &Plan,
    detail: Detail,
    scratch_dir: &Path,
) -> Result<Replica> {
    let dir = scratch_dir.to_owned();
    let scratch = blocking(move || Scratch::create(&dir)).await?;
    let (db, root) = (scratch.path("db")?, scratch.path("replica")?);
    let folder = Arc::new(Folder::new(&root));
    let replica =
        Replica::new(store::guarded(folder, Arc::new(ReadOnly { _scratch: scratch })), "");

    let output = Mutex::new(Output { replica: replica.clone(), root, db: db.clone(), last: None });
    builder.observer = Some(Arc::new(move |plan, applied, replay| {
        let (left, mut output) = (plan.segments.len() + 1 - applied, lock(&output));
        if applied == 1 {
            output.start_afresh()?;
        }
        let is_step = applied == 1 || left < FINE_STEPS || left.is_power_of_two();
        match left == 0 || (is_step && detail == Detail::History) {
            true => output.add(plan, applied, replay).during(|| "write a temporary LTX file"),
            false => Ok(()),
        }
    }));
    builder.build(plan, &db).await?;
    base::files::remove(&db).map(|()| replica)
}

struct Output {
    replica: Replica,
    root: PathBuf,
    db: PathBuf,
    /// The state of the last file.
    last: Option<(Txid, PageTable)>,
}

impl Output {
    fn start_afresh(&mut self) -> Result<()> {
        Ok(self.last.take().map_or(Ok(()), |_| fs::remove_dir_all(&self.root))?)
    }

    /// The TXID of a state is the number of the files that lead to it.
    fn add(&mut self, plan: &Plan, applied: usize, replay: &mut Replay) -> Result<()> {
        let table = replay.settle()?.clone();
        let (page_size, max) =
            (table.page_size(), Txid::new(applied as u64).unwrap_or(Txid::FIRST));
        let (level, pages): (_, Vec<_>) = match &self.last {
            Some((_, last)) => (Level::ZERO, table.differing_from(last).collect()),
            None => (Level::SNAPSHOT, table.page_numbers().collect()),
        };
        let header = Header {
            page_size,
            commit: table.pages(),
            min: Txid::after(self.last.as_ref().map(|last| last.0)),
            max,
            time: plan.files().take(applied).map(|file| file.time).max().unwrap_or_default(),
            node: 0,
            digest: Some(table.digest()),
        };
        let path = self.root.join(self.replica.key(FileId::of(level, &header)));
        fs::create_dir_all(parent(&path))?;
        let (db, mut file) = (File::open(&self.db)?, BufWriter::new(File::create(path)?));
        let (mut writer, start) = Writer::start(&header)?;
        file.write_all(&start)?;
        for batch in pages.chunks(batch_pages(page_size)) {
            let batch = Batch::encode(page_size, batch, &read_pages(&db, page_size, batch)?)?;
            file.write_all(&writer.append(batch)?)?;
        }
        file.write_all(&writer.finish()?)?;
        self.last = Some((max, table));
        Ok(file.flush()?)
    }
}

struct ReadOnly {
    _scratch: Scratch,
}

#[async_trait]
impl Warden for ReadOnly {
    async fn permit(&self) -> Result<()> {
        Err(Error::refused("the files of Litestream 0.3 are only read"))
    }

    async fn listed(&self, _: &SharedStore, _: &str, _: &[Entry]) -> Result<()> {
        Ok(())
    }
}
