//! Two writers and one replica.

use std::ops::Range;

use base::Code;
use bytes::Bytes;
use store::{Chunks, Entry, Put, Store, Written};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_repair_claims_a_txid_that_a_running_writer_collides_with() {
    let store = memory();
    let first = Site::new(&store);
    let running = first.start();
    let lost = first.commit(&running).await.unwrap();
    first.commit(&running).await.unwrap();
    first.replica.delete(&[FileId::level0(lost)]).await.unwrap();

    let second = first.fork(&store);
    let repaired = second.commit(&second.start()).await.unwrap();
    assert!(first.commit(&running).await.unwrap_err().has_code(Code::ReplicaHasAnotherWriter));
    second.assert_is_at(repaired).await;
}

#[tokio::test(start_paused = true)]
async fn an_overtaken_writer_deletes_nothing_of_the_other_and_stays_refused() {
    let store = memory();
    let first = Site::new(&store);
    let overtaken = first.start();
    first.commit(&overtaken).await.unwrap();
    let second = first.fork(&store);
    first.commit_in_an_outage(&overtaken).await;

    let winner = second.start();
    let contested = second.commit(&winner).await.unwrap();
    let newest = second.commit(&winner).await.unwrap();
    let policy = Policy { l0_retention: Duration::ZERO, ..Default::default() };
    winner.maintain_before_exit(policy).await.unwrap();
    second.replica.delete(&[FileId::level0(newest)]).await.unwrap();

    assert!(overtaken.sync().await.unwrap_err().has_code(Code::ReplicaHasAnotherWriter));
    assert!(second.replica.header(FileId::level0(contested)).await.unwrap().is_some());
    assert!(first.start().sync().await.unwrap_err().has_code(Code::ReplicaWouldBeBuried));
    second.assert_is_at(newest).await;
}

#[tokio::test(start_paused = true)]
async fn a_damaged_file_in_the_name_of_an_unsettled_upload_is_passed() {
    let store = memory();
    let site = Site::new(&store);
    let replicator = site.start();
    let spent = site.commit(&replicator).await.unwrap().next();
    site.commit_in_an_outage(&replicator).await;
    let key = site.replica.key(FileId::level0(spent));
    assert_eq!(
        store.put(&key, Bytes::from(vec![7; 200]), Put::CREATE).await.unwrap(),
        Written::Stored
    );

    site.assert_is_at(site.commit(&replicator).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn without_conditional_writes_a_retry_does_not_overwrite_another_writer() {
    let store: SharedStore = Arc::new(Unconditional(memory()));
    let first = Site::new(&store);
    let stalled = first.start();
    first.commit(&stalled).await.unwrap();
    let key = first.replica.key(FileId::level0(first.commit(&stalled).await.unwrap().next()));
    let second = first.fork(&store);
    drop(stalled);
    tokio::task::yield_now().await;

    // Only the upload is lost, so that it is unsettled although the listing before it worked.
    let lost = Arc::new(AtomicBool::new(true));
    let lossy = faulty(store.clone(), move |call| {
        (call.key == key && lost.swap(false, Ordering::SeqCst)).then(Fault::lost_request)
    });
    let first = Site { replica: Replica::new(lossy, ""), ..first };
    let stalled = first.start();
    first.commit(&stalled).await.unwrap_err();

    let taken = second.commit(&second.start()).await.unwrap();
    assert!(stalled.sync().await.unwrap_err().has_code(Code::ReplicaHasAnotherWriter));
    second.assert_is_at(taken).await;
}

/// A provider on which every write overwrites.
struct Unconditional(SharedStore);

#[async_trait]
impl Store for Unconditional {
    fn backend(&self) -> Backend {
        self.0.backend()
    }

    fn has_create_only(&self) -> bool {
        false
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.0.list(prefix).await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        self.0.children(prefix).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.0.get(key, range).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.0.stamp(key).await
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.0.put(key, content, Put { create_only: false, ..how }).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        self.0.put_chunks(key, content, Put { create_only: false, ..how }).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        self.0.copy(from, to).await
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        self.0.delete(keys).await
    }
}
