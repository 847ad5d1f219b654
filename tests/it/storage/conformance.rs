//! One suite for every back end, which also keeps the store in memory honest.

use std::time::Duration;

use base::clock::SystemClock;
use base::{Error, Kind as ErrorKind};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{RoundMode, Timestamp, TimestampRound, Unit};
use store::{self, Entry, Memory, Put, RetryPolicy, SharedStore, Written};

use super::{WHOLE, chunks, locate, noise};
use crate::support::*;

#[tokio::test]
async fn memory() {
    for backend in [store::Backend::File, store::Backend::S3] {
        let store: SharedStore = Memory::new(SystemClock::shared(), backend);
        conforms(&store).await;
        lists_and_deletes(&store, 1010).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn folder() {
    served(Kind::Folder, 20).await;
}

#[tokio::test]
async fn minio() {
    served(Kind::Minio, 1010).await;
}

#[tokio::test]
async fn ministack() {
    served(Kind::Ministack, 20).await;
}

#[tokio::test]
async fn gcs() {
    served(Kind::Gcs, 1010).await;
}

#[tokio::test]
async fn azurite() {
    served(Kind::Azure, 20).await;
}

/// A folder of 450 names takes more than one round of requests.
#[tokio::test]
async fn openssh() {
    served(Kind::Sftp, 450).await;
}

#[tokio::test]
async fn rclone_sftp() {
    served(Kind::RcloneSftp, 20).await;
}

#[tokio::test]
async fn rclone_webdav() {
    served(Kind::WebDav, 20).await;
}

#[tokio::test]
async fn apache() {
    served(Kind::Apache, 20).await;
}

#[tokio::test]
async fn nats() {
    served(Kind::Nats, 20).await;
}

#[tokio::test]
async fn oss() {
    served(Kind::Oss, 110).await;
}

async fn served(kind: Kind, objects: usize) {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(kind).with_prefix("data");
    let neighbour = place.with_prefix(&format!("{}2", place.prefix));
    neighbour.put("other", "not ours");
    let store = locate(&place).open(RetryPolicy::Long);
    conforms_as(&store, !matches!(kind, Kind::RcloneSftp | Kind::WebDav | Kind::Apache)).await;
    lists_and_deletes(&store, objects).await;
    assert_eq!((place.keys().len(), neighbour.keys().len()), (0, 1));
}

/// Takes an empty store, and leaves it empty.
pub async fn conforms(store: &SharedStore) {
    conforms_as(store, true).await;
}

pub async fn conforms_as(store: &SharedStore, is_atomic: bool) {
    assert_eq!(store.list("").await.unwrap(), []);
    assert_eq!(store.children("").await.unwrap(), [""; 0]);
    reads_ranges(store).await;
    creates_only_once(store, is_atomic).await;
    keeps_and_copies_stamps(store).await;
    takes_any_key(store).await;
    streams(store).await;
    let keys = keys(store, "").await;
    store.delete(&keys).await.unwrap();
    assert_eq!(store.children("").await.unwrap(), [""; 0]);
}

async fn keys(store: &SharedStore, prefix: &str) -> Vec<String> {
    store.list(prefix).await.unwrap().into_iter().map(|entry| entry.key).collect()
}

async fn put(store: &SharedStore, key: &str, content: &'static str) {
    assert_eq!(store.put(key, content.into(), Put::OVERWRITE).await, Ok(Written::Stored));
}

async fn reads_ranges(store: &SharedStore) {
    put(store, "range/digits", "0123456789").await;
    put(store, "range/empty", "").await;
    for (range, expected) in [
        (WHOLE, "0123456789"),
        (0..1, "0"),
        (3..6, "345"),
        (8..99, "89"),
        (9..u64::MAX, "9"),
        (4..4, ""),
        (10..12, ""),
        (50..u64::MAX, ""),
    ] {
        let found = store.get("range/digits", range.clone()).await;
        assert_eq!(found, Ok(Some(expected.into())), "{range:?}");
    }
    assert_eq!(store.get("range/empty", WHOLE).await, Ok(Some("".into())));
    for missing in ["range/none", "range", "none/none"] {
        assert_eq!(store.get(missing, 0..5).await, Ok(None), "{missing}");
        assert_eq!(store.stamp(missing).await, Ok(None), "{missing}");
    }
}

/// Where creating is not atomic, it refuses only a name that was taken earlier.
async fn creates_only_once(store: &SharedStore, is_atomic: bool) {
    for round in 0..3 {
        let key = format!("race/{round}");
        let racers = (0..8).map(|racer| store.put(&key, vec![racer].into(), Put::CREATE));
        let racers = stream::iter(racers).buffered(if is_atomic { 8 } else { 1 });
        let outcomes: Vec<_> = racers.try_collect().await.unwrap();
        let winners: Vec<u8> =
            (0..8).filter(|&n| outcomes[n as usize] == Written::Stored).collect();
        assert_eq!(store.get(&key, WHOLE).await.unwrap().unwrap(), winners);
    }
    put(store, "race/0", "replaced").await;
    assert_eq!(store.put_once("race/0", "no".into(), Put::CREATE).await, Ok(Written::Exists));
    assert_eq!(store.get("race/0", WHOLE).await, Ok(Some("replaced".into())));
}

fn recent(time: Timestamp) -> bool {
    time.duration_until(Timestamp::now()).abs() < PATIENCE.try_into().unwrap()
}

#[track_caller]
fn assert_stamp(store: &SharedStore, found: Option<Timestamp>, given: Timestamp) {
    let rounded_up = TimestampRound::new().smallest(Unit::Second).mode(RoundMode::Ceil);
    match store.backend().name() {
        "webdav" => assert!(recent(found.unwrap())),
        "sftp" => assert_eq!(found, given.round(rounded_up).ok()),
        _ => assert_eq!(found, Some(given)),
    }
}

async fn keeps_and_copies_stamps(store: &SharedStore) {
    let stamp: Timestamp = "2021-02-03T04:05:06.7Z".parse().unwrap();
    let how = Put { stamp: Some(stamp), ..Put::CREATE };
    assert_eq!(store.put("stamp/a +é", "abc".into(), how).await, Ok(Written::Stored));
    let source = store.list("stamp/").await.unwrap().remove(0);
    assert_eq!(source.size, 3);
    match store.backend().name() {
        "s3" | "oss" => assert!(recent(source.time)),
        _ => assert_stamp(store, Some(source.time), stamp),
    }
    put(store, "stamp/taken", "old").await;
    assert!(recent(store.stamp("stamp/taken").await.unwrap().unwrap()));
    for target in ["copies/new", "copies/new", "stamp/taken"] {
        store.copy(&source, target).await.unwrap();
    }
    put(store, &source.key, "changed afterwards").await;
    for target in ["copies/new", "stamp/taken"] {
        assert_stamp(store, store.stamp(target).await.unwrap(), stamp);
        assert_eq!(store.get(target, WHOLE).await, Ok(Some("abc".into())));
    }
    renews_by_copying(store).await;
    let missing = Entry { key: "stamp/none".into(), ..source };
    assert_eq!(store.copy(&missing, "copies/x").await.unwrap_err().kind, ErrorKind::NotFound);
}

/// A datastore does this to a chunk that it has already, or swamp might sweep it.
async fn renews_by_copying(store: &SharedStore) {
    // These hold no datastores.
    if matches!(store.backend().name(), "webdav" | "nats") {
        return;
    }
    put(store, "renewed/chunk", "abc").await;
    let first = store.list("renewed/").await.unwrap().remove(0);
    // Some stores count in whole seconds.
    while store.list("renewed/").await.unwrap()[0].time == first.time {
        assert!(recent(first.time), "the time is never renewed");
        tokio::time::sleep(Duration::from_millis(100)).await;
        store.copy(&first, &first.key).await.unwrap();
    }
    assert_eq!(store.get(&first.key, WHOLE).await, Ok(Some("abc".into())));
}

async fn takes_any_key(store: &SharedStore) {
    let names = [".dot", "a b+c", "a-b", "a.tmp", "a/b/c", "a/d", "a0", "x%2F&=?#<é>:'"];
    let expected = names.map(|name| format!("keys/{name}"));
    for (key, name) in expected.iter().zip(names).rev() {
        put(store, key, name).await;
        assert_eq!(store.get(key, WHOLE).await, Ok(Some(name.into())));
    }
    assert_eq!(keys(store, "keys/").await, expected);
    assert_eq!(keys(store, "keys/a/").await, expected[4..6]);
    assert_eq!(store.children("keys/a/").await.unwrap(), ["b/", "d"]);
    assert_eq!(store.children("keys/").await.unwrap()[2..6], ["a-b", "a.tmp", "a/", "a0"]);
    store.delete(&expected[4..5]).await.unwrap();
    store.delete(&expected[4..5]).await.unwrap();
    assert_eq!(store.children("keys/a/").await.unwrap(), ["d"]);
}

async fn streams(store: &SharedStore) {
    let stamp = Timestamp::from_second(1_700_000_000).unwrap();
    let how = Put { stamp: Some(stamp), ..Put::CREATE };
    let part = if store.backend() == store::Backend::Gcs { 8 << 20 } else { 5 << 20 };
    for length in [0, 1000, part, part + 12_345] {
        let (key, content) = (format!("stream/{length}"), noise(length));
        assert_eq!(store.put_chunks(&key, chunks(&content), how).await, Ok(Written::Stored));
        if length != part {
            let other = chunks(&noise(length + 1));
            assert_eq!(store.put_chunks(&key, other, how).await, Ok(Written::Exists));
        }
        assert!(store.get(&key, WHOLE).await.unwrap().unwrap() == content, "{length} bytes");
        assert_stamp(store, store.stamp(&key).await.unwrap(), stamp);
    }
    let cause = Error::damaged("the source broke");
    let broken = chunks(&noise(part + 1)).chain(stream::iter([Err(cause.clone())])).boxed();
    assert_eq!(store.put_chunks("broken/x", broken, how).await, Err(cause));
    assert_eq!(store.list("broken/").await.unwrap(), []);
}

/// Beyond 1,000 objects, that takes several pages and several batches.
pub async fn lists_and_deletes(store: &SharedStore, objects: usize) {
    let mut all: Vec<String> = (0..objects).map(|number| format!("many/{number:04}")).collect();
    let puts = stream::iter(&all).map(|key| store.put(key, "x".into(), Put::CREATE));
    puts.buffer_unordered(8).try_collect::<Vec<_>>().await.unwrap();
    assert_eq!(keys(store, "").await, all);
    assert_eq!(store.children("many/").await.unwrap().len(), objects);
    all.push("many/missing".into());
    store.delete(&all).await.unwrap();
    assert_eq!(store.list("").await.unwrap(), []);
}
