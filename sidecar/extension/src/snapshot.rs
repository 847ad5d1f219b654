//! One state of the replica, ready to be read.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use base::sys::fs::FileExt;
use base::{Pgno, Result, Txid};
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use replica::PlanId;
use replica::pages::{Cache, PageReader};
use replica::timeline::State;

pub struct Snapshot {
    /// Counts the snapshots of a follower from 1. One from the past has 0.
    pub number: u64,
    pub state: State,
    /// Each database that reads this state takes a clone.
    pub reader: PageReader,
    /// SQLite looks at it in every transaction. An empty database has none.
    pub first_page: Option<Vec<u8>>,
    /// The hydrated file, and the hash of each page in this state.
    pub copy: OnceLock<(Arc<File>, PageTable)>,
}

impl Snapshot {
    pub async fn open(number: u64, state: State, cache: &Cache) -> Result<Arc<Self>> {
        let mut reader = PageReader::open(state.clone(), cache).await?;
        let first_page = match reader.page_count().holds(Pgno::FIRST) {
            true => Some(reader.read(Pgno::FIRST).await?),
            false => None,
        };
        Ok(Arc::new(Self { number, state, reader, first_page, copy: OnceLock::new() }))
    }

    pub fn txid(&self) -> Txid {
        self.state.txid
    }

    pub fn has_files_of(&self, state: &State) -> bool {
        let id = |state: &State| PlanId::of(&state.replica, &state.plan);
        id(&self.state) == id(state)
    }

    /// The page, if the hydrated file has it as it is in this state. That file moves on under a long
    /// transaction, and anybody may damage it, so only the hash tells.
    pub fn local_page(&self, page: Pgno) -> Option<Vec<u8>> {
        let (file, table) = self.copy.get()?;
        let mut content = vec![0; table.page_size().bytes()];
        file.read_exact_at(&mut content, table.page_size().offset_of(page)).ok()?;
        (table.get(page) == Some(PageHash::of(page, &content))).then_some(content)
    }
}
