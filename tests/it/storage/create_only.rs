//! Providers that do not enforce create-only writes.

use std::fs::File;
use std::time::{Duration, SystemTime};

use base::Code;
use store::create_only::{PROBE_NAME, check, require};
use store::{Put, RetryPolicy, Written};

use super::mock::{Mock, s3_error, s3_ok};
use super::providers::agreeable;
use super::{chunks, locate, noise, s3};
use crate::support::*;

const SQL: &str = "create table if not exists t(a); insert into t values(1)";

#[test]
fn garage_is_refused_for_turns_whether_the_datastore_is_new_or_was_moved_there() {
    let sandbox = Sandbox::new();
    let (garage, before) = (sandbox.backend(Kind::Garage), sandbox.backend(Kind::Ministack));
    let refused = |db| {
        let listing = garage.listing();
        let output = sandbox.write_sql(db, &garage, SQL).run();
        output.assert_code(1).assert_says("bucket_lacks_create_only");
        assert_eq!(garage.listing(), listing);
    };
    refused("new.db");
    assert!(!sandbox.path("new.db").exists());

    sandbox.write_sql("a.db", &before, SQL).ok();
    for key in before.keys() {
        let content = before.get(&key).unwrap();
        match String::from_utf8(content.clone()) {
            Ok(record) => garage.put(&key, record.replace(&before.bucket, &garage.bucket)),
            Err(_) => garage.put(&key, content),
        }
    }
    refused("b.db");
    assert_eq!(sandbox.read_sql("b.db", &garage, "select count(*) from t").ok().stdout, "1\n");
}

#[test]
fn on_garage_a_second_replicator_does_not_acknowledge_the_same_txid() {
    let sandbox = Sandbox::new();
    let (proxy, garage) = sandbox.backend(Kind::Garage).proxied();
    let start = |db| sandbox.replicate(Tool::Ours, db, &garage, "    monitor-interval: 0s");
    let mut first_app = App::open(sandbox.path("a.db"));
    first_app.commit();
    let mut first = start("a.db");
    first.ack();
    assert!(first.log().contains("does not enforce create-only"));
    let restored = sandbox.restore(Tool::Ours, &garage, &[]);
    let (second, mut second_app) = (start(restored.to_str().unwrap()), App::open(&restored));
    second.ack();

    first_app.commit();
    first.ack();
    second_app.insert(1);
    assert!(second.try_ack(30).is_err());
    sandbox.assert_restores("a.db", &garage);

    first.stop();
    proxy.take_traffic();
    first_app.commit();
    start("a.db").ack();
    assert_eq!(proxy.traffic().count(Request::is_probe), 0, "a restart does not probe");
    sandbox.assert_restores("a.db", &garage);
}

#[test]
fn only_the_first_turn_of_a_copy_probes() {
    let sandbox = Sandbox::new();
    let (proxy, via) = sandbox.backend(Kind::S3).proxied();
    for probes in [true, false] {
        sandbox.write_sql("a.db", &via, SQL).ok();
        assert_eq!(proxy.take_traffic().count(Request::is_probe) > 0, probes);
    }
    assert!(!via.keys().iter().any(|key| key.contains(PROBE_NAME)));
}

#[tokio::test]
async fn garage_and_minio_are_told_apart_once_and_again_when_the_result_is_old() {
    let sandbox = Sandbox::new();
    let memo = sandbox.path("memo");
    for (kind, enforces) in [(Kind::Minio, true), (Kind::Garage, false), (Kind::Gcs, true)] {
        let (proxy, via) = sandbox.backend(kind).proxied();
        for requests in [3, 0] {
            let store = locate(&via).open(RetryPolicy::Long);
            assert_eq!(check(&store, "", &memo).await, Ok(enforces));
            assert_eq!(store.has_create_only(), enforces);
            assert_eq!(proxy.take_traffic().requests.len(), requests, "{kind:?}");
        }
        // As if another server had had this address two days ago.
        let saved = std::fs::read_to_string(&memo).unwrap();
        std::fs::write(&memo, saved.replace(&enforces.to_string(), &(!enforces).to_string()))
            .unwrap();
        File::open(&memo)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_hours(48))
            .unwrap();
        let store = locate(&via).open(RetryPolicy::Long);
        assert_eq!(check(&store, "", &memo).await, Ok(!enforces));
        super::faults::until(|| std::fs::read_to_string(&memo).unwrap() == saved).await;
        assert_eq!((store.has_create_only(), via.keys().len()), (enforces, 0));
    }
}

#[tokio::test]
async fn where_the_condition_is_not_implemented_a_turn_refuses_and_a_replicator_goes_on() {
    let (mock, _) = Mock::scripted(|seen, _| match seen.header("if-none-match") {
        "" => s3_ok(""),
        _ => s3_error(501, "NotImplemented"),
    })
    .await;
    let turn = s3(&mock.s3_url()).open(RetryPolicy::Brief);
    assert!(require(&turn, None).await.unwrap_err().has_code(Code::BucketLacksCreateOnly));
    let refusal = turn.put("k", "x".into(), Put::CREATE).await.unwrap_err();
    assert!(refusal.has_code(Code::BucketLacksCreateOnly));
    drop(turn);
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    assert!(store.has_create_only());
    assert_eq!(store.put("k", "x".into(), Put::CREATE).await, Ok(Written::Stored));
    assert!(!store.has_create_only());
}

/// As Ceph did: every key is taken, a PUT says so, and the completion of an upload does not.
#[tokio::test]
async fn a_server_that_ignores_the_condition_only_on_multipart_uploads_is_not_relied_on_for_those()
{
    let sandbox = Sandbox::new();
    let (mock, log) =
        Mock::scripted(|seen, earlier| match (&*seen.method, seen.header("if-none-match")) {
            ("PUT", "*") => s3_error(412, "PreconditionFailed"),
            ("POST", "*") => s3_ok("<CompleteMultipartUploadResult/>"),
            _ => agreeable(seen, earlier),
        })
        .await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    assert_eq!(check(&store, "", &sandbox.path("memo")).await, Ok(true));
    let upload = store.put_chunks("k", chunks(&noise(5 << 20)), Put::CREATE);
    assert_eq!(upload.await, Ok(Written::Exists));
    assert!(!store.has_create_only());
    assert_eq!(require(&store, None).await, Ok(()), "a lease is a small PUT");
    let log = log.lock().unwrap();
    assert!(!log.iter().any(|seen| seen.method == "POST" && seen.target.contains("/k?uploadId")));
}
