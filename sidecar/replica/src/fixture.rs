//! A replica in memory, with every state that it has held.

use base::clock::SystemClock;
use base::{PageCount, PageSize, Pgno, Txid};
use jiff::Timestamp;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use ltx::{self, Header};
use store::{Backend, Memory, Pace};

use super::{Created, FileInfo, Level, Replica};

pub fn txid(value: u64) -> Txid {
    Txid::new(value).unwrap()
}

pub struct History {
    pub replica: Replica,
    page_size: PageSize,
    /// The database at TXID 1, 2 and so on.
    pub states: Vec<Vec<u8>>,
}

impl History {
    pub fn new(page_size: u32) -> Self {
        let replica = Replica::new(Memory::new(SystemClock::shared(), Backend::S3), "db/");
        Self { replica, page_size: PageSize::new(page_size).unwrap(), states: Vec::new() }
    }

    /// TXID n is captured n seconds after 1970.
    pub fn time(at: u64) -> Timestamp {
        Timestamp::from_second(at as i64).unwrap()
    }

    pub fn table(&self, at: u64) -> PageTable {
        let mut table = PageTable::new(self.page_size);
        self.pages(at).for_each(|(page, content)| table.set(page, PageHash::of(page, content)));
        table
    }

    fn pages(&self, at: u64) -> impl Iterator<Item = (Pgno, &[u8])> {
        let state = self.states[at as usize - 1].chunks(self.page_size.bytes());
        PageCount(u32::MAX).pages(self.page_size).zip(state)
    }

    /// Uploads the next state as a level 0 file.
    pub async fn push(&mut self, state: Vec<u8>) -> FileInfo {
        self.states.push(state);
        let at = self.states.len() as u64;
        let before = (at > 1).then(|| self.table(at - 1));
        let table = self.table(at);
        let (pages, content): (Vec<_>, Vec<_>) = (self.pages(at))
            .filter(|&(page, _)| before.as_ref().and_then(|old| old.get(page)) != table.get(page))
            .unzip();
        let header = Header {
            page_size: self.page_size,
            commit: table.pages(),
            min: txid(at),
            max: txid(at),
            time: Self::time(at),
            node: 1,
            digest: Some(table.digest()),
        };
        let file = ltx::encode(&header, &pages, &content.concat()).unwrap();
        stored(self.replica.create(Level::ZERO, &header, file).await.unwrap())
    }

    /// Merges the level 0 files from `min` to `max` into one of `level`.
    pub async fn compact(&self, level: u8, min: u64, max: u64) -> FileInfo {
        let catalog = self.replica.list().await.unwrap();
        let files =
            catalog.files(Level::ZERO).filter(|file| (min..=max).contains(&file.id.max.get()));
        let (header, file) =
            crate::merge::merge(&self.replica, &files.copied().collect::<Vec<_>>()).await.unwrap();
        stored(
            self.replica
                .create_chunks(Level::new(level).unwrap(), &header, file, Pace::Fast)
                .await
                .unwrap(),
        )
    }

    /// Flips a bit of a file's checksum.
    pub async fn damage(&self, file: FileInfo) {
        let (store, key) = (&self.replica.store, self.replica.key(file.id));
        let mut bytes = store.get(&key, 0..file.size).await.unwrap().unwrap().to_vec();
        *bytes.last_mut().unwrap() ^= 1;
        let _ = store.put(&key, bytes.into(), store::Put::OVERWRITE).await.unwrap();
    }
}

fn stored(created: Created) -> FileInfo {
    let Created::Stored(file) = created else { panic!("the name is taken") };
    file
}
