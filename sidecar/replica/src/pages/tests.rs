use store::Put;

use super::*;
use crate::Level;
use crate::fixture::{History, txid};

const PAGE: usize = 512;

/// Each state rewrites a few pages of the one before, and grows or shrinks.
async fn changing(pages: &[usize]) -> History {
    let (mut history, mut state) = (History::new(PAGE as u32), Vec::new());
    let mut random = fastrand::Rng::with_seed(7);
    for &count in pages {
        state.resize_with(count * PAGE, || random.u8(..));
        for _ in 0..20 {
            state[random.usize(..count * PAGE)] ^= 1;
        }
        history.push(state.clone()).await;
    }
    history
}

async fn open(history: &History, at: u64, cache: &Cache) -> Result<PageReader> {
    let catalog = history.replica.list().await?;
    PageReader::open(State::new(history.replica.clone(), &catalog, txid(at))?, cache).await
}

async fn read_all(reader: &mut PageReader) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    for page in reader.page_count().pages(reader.page_size()) {
        content.extend(reader.read(page).await?);
    }
    Ok(content)
}

#[tokio::test]
async fn every_state_is_read_exactly_in_any_order_within_the_cache() {
    let history = changing(&[600, 700, 300, 650]).await;
    for capacity in [0, 40 << 10, 8 << 20] {
        let cache = Cache::with_capacity(capacity);
        for (state, at) in history.states.iter().zip(1..) {
            let mut reader = open(&history, at, &cache).await.unwrap();
            let mut pages: Vec<_> = reader.page_count().pages(reader.page_size()).collect();
            fastrand::Rng::with_seed(at).shuffle(&mut pages);
            reader.request(&pages);
            for page in pages {
                let content = reader.read(page).await.unwrap();
                assert_eq!(content, state[page.index() * PAGE..][..PAGE]);
                assert!(cache.bytes() <= capacity);
            }
            assert!(read_all(&mut reader).await.unwrap() == *state);
        }
    }
}

#[tokio::test]
async fn a_reader_goes_on_when_compaction_deletes_its_files() {
    let history = changing(&[600, 600, 600]).await;
    let mut second = open(&history, 2, &Cache::default()).await.unwrap();
    let mut third = open(&history, 3, &Cache::default()).await.unwrap();
    history.compact(1, 1, 3).await;
    history.replica.delete(&[1, 2].map(|at| FileId::level0(txid(at)))).await.unwrap();
    assert!(read_all(&mut third).await.unwrap() == history.states[2]);
    assert_eq!(read_all(&mut second).await.unwrap_err().code, Some(Code::PointExpired));
}

#[tokio::test]
async fn damage_to_an_index_or_to_the_frame_of_a_record_never_gives_a_wrong_page() {
    let history = changing(&[3]).await;
    let (store, key) = (&history.replica.store, history.replica.key(FileId::level0(txid(1))));
    let sound = store.get(&key, 0..u64::MAX).await.unwrap().unwrap();
    let index = ltx::index::Index::parse(&sound, sound.len() as u64).unwrap();
    let (first, end) = (index.records().start as usize, index.records().end as usize);
    for at in (first..first + 10).chain(end + 6..sound.len() - 16) {
        let mut file = sound.to_vec();
        file[at] ^= 1;
        let _ = store.put(&key, file.into(), Put::OVERWRITE).await.unwrap();
        let read = async { read_all(&mut open(&history, 1, &Cache::default()).await?).await };
        assert_eq!(read.await.unwrap_err().kind, Kind::Damaged, "byte {at}");
    }
    let snapshot =
        history.replica.key(FileId { level: Level::SNAPSHOT, ..FileId::level0(txid(1)) });
    let damaged = store.get(&key, 0..u64::MAX).await.unwrap().unwrap();
    let _ = store.put(&snapshot, damaged, Put::OVERWRITE).await.unwrap();
    let _ = store.put(&key, sound, Put::OVERWRITE).await.unwrap();
    let mut reader = open(&history, 1, &Cache::default()).await.unwrap();
    assert_eq!(read_all(&mut reader).await.unwrap(), history.states[0]);
}
