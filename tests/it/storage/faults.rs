//! Outages, broken transfers and slow links.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request as HttpRequest;
use axum::response::IntoResponse;
use base::{Code, Error, Kind as ErrorKind};
use futures::future::join_all;
use futures::{StreamExt, stream};
use store::{Put, RetryPolicy, Written};
use tokio::time::sleep;

use super::mock::{Mock, s3_ok};
use super::{WHOLE, chunks, locate, noise, s3};
use crate::support::*;

#[tokio::test]
async fn an_outage_ends_every_brief_operation_within_ten_seconds() {
    let sandbox = Sandbox::new();
    let places = [Kind::S3, Kind::Gcs].map(|kind| sandbox.backend(kind));
    let outages = places.iter().flat_map(|place| [(place, true), (place, false)]);
    join_all(outages.map(async |(place, refused)| {
        let (proxy, via) = place.proxied();
        let _hole = proxy.rule(When::any(), Fault::Swallow);
        if refused {
            proxy.down();
        }
        let (store, began) = (locate(&via).open(RetryPolicy::Brief), Instant::now());
        let errors = tokio::join!(
            async { store.list("").await.unwrap_err() },
            async { store.stamp("k").await.unwrap_err() },
            async { store.put("k", noise(1 << 20), Put::CREATE).await.unwrap_err() },
            async { store.put_once("k", noise(1), Put::OVERWRITE).await.unwrap_err() },
            async {
                store.put_chunks("k", chunks(&noise(9 << 20)), Put::CREATE).await.unwrap_err()
            },
        );
        for error in <[Error; 5]>::from(errors) {
            assert!(
                error.kind == ErrorKind::Unavailable && error.has_code(Code::BucketUnreachable)
            );
        }
        assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
    }))
    .await;
}

/// A command meets an outage twice: in the step that fails, and when it lets go of the lease.
#[tokio::test]
async fn two_writes_into_a_black_hole_end_within_ten_seconds() {
    let mock = Mock::start(|_| std::future::pending()).await;
    let (store, began) = (s3(&mock.s3_url()).open(RetryPolicy::Brief), Instant::now());
    for length in [100_000, 100] {
        store.put("k", noise(length), Put::CREATE).await.unwrap_err();
    }
    assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
}

#[tokio::test]
async fn one_bad_exchange_is_retried_unless_the_caller_forbids_it() {
    let sandbox = Sandbox::new();
    join_all([Kind::S3, Kind::Gcs].map(async |kind| {
        let (proxy, via) = sandbox.backend(kind).proxied();
        let (store, content) = (locate(&via).open(RetryPolicy::Brief), noise(20_000));
        for (fault, outcome) in [
            (Fault::Swallow, Written::Stored),
            (Fault::Status(503), Written::Stored),
            (Fault::CutRequest, Written::Stored),
            (Fault::DropReply, Written::Exists),
        ] {
            let (key, rule) = (format!("{fault:?}"), proxy.rule(When::upload().once(), fault));
            assert_eq!(store.put(&key, content.clone(), Put::CREATE).await, Ok(outcome), "{key}");
            let cut = proxy.rule(When::download().once(), Fault::CutReply);
            assert!(store.get(&key, WHOLE).await.unwrap().unwrap() == content);
            assert_eq!((rule.hits(), cut.hits()), (1, 1));
        }
        let _rule = proxy.rule(When::upload().once(), Fault::DropReply);
        let doubt = store.put_once("head", content, Put::OVERWRITE).await.unwrap_err();
        assert_eq!(doubt.kind, ErrorKind::Unavailable);
    }))
    .await;
}

#[tokio::test]
async fn a_multipart_upload_retries_its_steps_and_is_aborted_when_it_fails() {
    let sandbox = Sandbox::new();
    let (proxy, via) = sandbox.backend(Kind::S3).proxied();
    let (store, content) = (locate(&via).open(RetryPolicy::Long), noise(6 << 20));
    let part = proxy.rule(When::upload().path("partNumber=2").once(), Fault::CutRequest);
    let completion = proxy.rule(When::upload().path("?uploadId").once(), Fault::DropReply);
    // After the lost reply, Amazon answers as it did before, and others that the upload is gone.
    let _ = store.put_chunks("a", chunks(&content), Put::CREATE).await.unwrap();
    assert_eq!((part.hits(), completion.hits()), (1, 1));
    assert!(store.get("a", WHOLE).await.unwrap().unwrap() == content);

    let aborts = || proxy.traffic().count(|r| r.is_delete() && r.status == Some(204));
    proxy.take_traffic();
    let denial = proxy.rule(When::upload().path("partNumber=2"), Fault::Status(403));
    store.put_chunks("b", chunks(&content), Put::CREATE).await.unwrap_err();
    drop(denial);
    let hole = proxy.rule(When::upload().path("partNumber=2"), Fault::Swallow);
    tokio::select! {
        outcome = store.put_chunks("c", chunks(&content), Put::CREATE) => panic!("{outcome:?}"),
        () = until(|| hole.hits() > 0) => {}
    }
    until(|| aborts() == 2).await;
    assert_eq!(via.keys(), ["a"]);
}

#[tokio::test]
async fn a_frugal_upload_holds_one_part_at_a_time() {
    const DELAY: Duration = Duration::from_millis(500);
    let sandbox = Sandbox::new();
    let (proxy, via) = sandbox.backend(Kind::S3).proxied();
    let (store, content) = (locate(&via).open(RetryPolicy::Long), noise(6 << 20));
    let _slow = proxy.rule(When::upload().path("partNumber=1"), Fault::Delay(DELAY));
    let how = Put { pace: store::Pace::Frugal, ..Put::CREATE };
    assert_eq!(store.put_chunks("a", chunks(&content), how).await, Ok(Written::Stored));

    let mut parts = proxy.traffic().requests;
    parts.retain(|request| request.is_upload() && request.target.contains("partNumber"));
    assert!(parts.len() == 2 && parts[1].arrived >= parts[0].arrived + DELAY, "{parts:?}");
    assert!(store.get("a", WHOLE).await.unwrap().unwrap() == content);
}

#[tokio::test]
async fn a_lost_reply_to_a_gcs_chunk_never_leaves_a_wrong_object() {
    let sandbox = Sandbox::new();
    let (proxy, via) = sandbox.backend(Kind::Gcs).proxied();
    let (store, content) = (locate(&via).open(RetryPolicy::Long), noise(9 << 20));
    for (chunk, second_try) in [(0, Written::Stored), (1, Written::Exists)] {
        let key = chunk.to_string();
        let _rule = proxy.rule(When::method("PUT").skip(chunk).once(), Fault::DropReply);
        let doubt = store.put_chunks(&key, chunks(&content), Put::CREATE).await.unwrap_err();
        assert_eq!(doubt.kind, ErrorKind::Unavailable);
        assert_eq!(store.put_chunks(&key, chunks(&content), Put::CREATE).await, Ok(second_try));
        assert!(store.get(&key, WHOLE).await.unwrap().unwrap() == content);
    }
}

pub async fn until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE);
        sleep(Duration::from_millis(10)).await;
    }
}

/// The upload vanishes into socket buffers at once, and so looks stalled from this side.
#[tokio::test]
async fn slow_transfers_outlast_the_deadline() {
    const TRANSFER: Duration = Duration::from_secs(6);
    static UPLOADS: AtomicUsize = AtomicUsize::new(0);
    let mock = Mock::start(async |request: HttpRequest| match request.method().as_str() {
        "PUT" => {
            UPLOADS.fetch_add(1, Ordering::Relaxed);
            sleep(TRANSFER).await;
            s3_ok("")
        }
        "GET" => {
            let drip = stream::iter(0..12).then(async |_| {
                sleep(TRANSFER / 12).await;
                Ok::<_, Error>("x")
            });
            Body::from_stream(drip).into_response()
        }
        _ => s3_ok(""),
    })
    .await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Brief);
    let outcomes = tokio::join!(store.put("k", noise(400_000), Put::CREATE), store.get("k", WHOLE));
    assert_eq!(outcomes, (Ok(Written::Stored), Ok(Some("x".repeat(12).into()))));
    assert_eq!(UPLOADS.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn many_stores_share_one_connection_and_a_write_is_one_request() {
    let sandbox = Sandbox::new();
    for kind in [Kind::S3, Kind::Gcs] {
        let (proxy, via) = sandbox.backend(kind).proxied();
        let location = locate(&via);
        let stores: Vec<_> =
            (0..1000).map(|n| location.join(&n.to_string()).open(RetryPolicy::Long)).collect();
        for store in stores.iter().step_by(100) {
            assert_eq!(store.put("k", "x".into(), Put::CREATE).await, Ok(Written::Stored));
        }
        let traffic = proxy.traffic();
        assert_eq!((traffic.requests.len(), traffic.connections), (10, 1));
    }
}
