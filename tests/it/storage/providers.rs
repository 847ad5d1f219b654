//! What providers do that the emulators do not.

use std::sync::Mutex;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base::{Code, Kind as ErrorKind};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use store::create_only::PROBE_NAME;
use store::{self, Entry, Put, RetryPolicy, Written};

use super::conformance::{conforms, lists_and_deletes};
use super::mock::{Mock, Seen, s3_error, s3_ok};
use super::{WHOLE, chunks, gcs, noise, s3};
use crate::support::*;

/// Refuses chunked bodies and the newer checksums, wants Content-MD5 on a batch deletion, lists
/// three keys a page, and ignores ranges. The rest is left to a real server.
async fn picky(mut seen: Seen, upstream: String) -> Response {
    let modern = seen.headers.keys().any(|name| {
        matches!(name.as_str(), "transfer-encoding" | "content-encoding" | "x-amz-trailer")
            || name.as_str().contains("checksum")
    });
    if modern {
        return s3_error(400, "InvalidArgument");
    }
    if seen.target.contains("?delete") && seen.header("content-md5").is_empty() {
        return s3_error(400, "MissingContentMD5");
    }
    seen.headers.remove("range");
    let short = if seen.target.contains("list-type") { "&max-keys=3" } else { "" };
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let url = format!("{upstream}{}{short}", seen.target);
    let request = client.request(seen.method.parse().unwrap(), url).headers(seen.headers);
    let reply = request.body(seen.body).send().await.unwrap();
    (reply.status(), reply.headers().clone(), reply.bytes().await.unwrap()).into_response()
}

#[tokio::test]
async fn a_picky_provider_works_or_the_setting_is_named() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Ministack);
    let upstream = place.endpoint();
    let mock = Mock::start(move |request| {
        let upstream = upstream.clone();
        async { picky(Seen::read(request).await, upstream).await }
    })
    .await;
    let location = s3(&place.url().replace(&place.endpoint(), &mock.endpoint));
    let store = location.open(RetryPolicy::Long);
    conforms(&store).await;
    lists_and_deletes(&store, 10).await;

    let (mock, _) = Mock::scripted(|_, _| s3_error(400, "MissingContentMD5")).await;
    let store = s3(&(mock.s3_url() + "&requireContentMD5=false")).open(RetryPolicy::Long);
    let error = store.delete(&["a".into(), "b".into()]).await.unwrap_err();
    assert!(error.hint.unwrap().contains("require-content-md5"));
}

#[tokio::test]
async fn refusals_are_sorted_by_the_callers_next_move() {
    let cases = [
        (404, "NoSuchBucket", ErrorKind::Failed, Some(Code::BucketNotFound)),
        (400, "ExpiredToken", ErrorKind::Failed, Some(Code::BucketCredentialsRejected)),
        (403, "AccessDenied", ErrorKind::Failed, Some(Code::BucketAccessDenied)),
        (503, "SlowDown", ErrorKind::Unavailable, Some(Code::BucketWriteRateLimited)),
        (500, "InternalError", ErrorKind::Unavailable, Some(Code::BucketUnreachable)),
        (404, "", ErrorKind::Failed, None),
    ];
    let checks = cases.map(async |(status, code, kind, ours)| {
        let (mock, log) = Mock::scripted(move |_, _| s3_error(status, code)).await;
        let store = s3(&mock.s3_url()).open(RetryPolicy::Brief);
        let error = store.get("k", WHOLE).await.unwrap_err();
        assert_eq!((error.kind, error.code), (kind, ours), "{error}");
        assert_eq!(log.lock().unwrap().len() > 1, kind == ErrorKind::Unavailable, "{code}");
    });
    futures::future::join_all(checks).await;
}

#[tokio::test]
async fn a_web_page_is_no_empty_bucket_and_no_stored_object() {
    for page in ["", "<html><body>Welcome</body></html>"] {
        let (mock, _) = Mock::scripted(move |_, _| page.into_response()).await;
        let gcs = gcs("gs://bkt/p", &mock.endpoint);
        for store in [s3(&mock.s3_url()).open(RetryPolicy::Long), gcs.open(RetryPolicy::Long)] {
            let listed = store.list("").await.unwrap_err();
            let put = store.put("k", "x".into(), Put::CREATE).await.unwrap_err();
            assert!([listed, put].iter().all(|error| error.message.contains("does not answer as")));
        }
    }
}

#[tokio::test]
async fn a_conflict_between_creates_is_retried_until_one_has_won() {
    let (mock, _) = Mock::scripted(|_, earlier| match earlier {
        0 => s3_error(409, "ConditionalRequestConflict"),
        _ => s3_error(412, "PreconditionFailed"),
    })
    .await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    assert_eq!(store.put("k", "x".into(), Put::CREATE).await, Ok(Written::Exists));
}

#[tokio::test]
async fn the_region_is_learnt_once_and_a_wrong_one_is_named() {
    let (mock, log) = Mock::scripted(|seen, _| {
        if seen.header("authorization").contains("/eu-west-3/") {
            return s3_ok("x");
        }
        ([("x-amz-bucket-region", "eu-west-3")], s3_error(301, "PermanentRedirect")).into_response()
    })
    .await;
    let location = s3(&mock.s3_url());
    for store in ["a", "b"].map(|database| location.join(database).open(RetryPolicy::Long)).iter() {
        assert_eq!(store.get("k", WHOLE).await, Ok(Some("x".into())));
    }
    assert_eq!(log.lock().unwrap().len(), 3);
    let store = s3(&(mock.s3_url() + "&region=us-west-1")).open(RetryPolicy::Long);
    assert!(store.get("k", WHOLE).await.unwrap_err().message.contains("region eu-west-3"));
}

pub fn agreeable(seen: &Seen, _: usize) -> Response {
    let copies = !seen.header("x-amz-copy-source").is_empty();
    if seen.target.contains(PROBE_NAME) && !seen.header("if-none-match").is_empty() {
        return s3_error(412, "PreconditionFailed");
    }
    s3_ok(match (seen.method.as_str(), seen.target.contains("uploadId")) {
        ("POST", false) => {
            "<InitiateMultipartUploadResult><UploadId>u</UploadId></InitiateMultipartUploadResult>"
        }
        ("POST", true) => "<CompleteMultipartUploadResult/>",
        ("PUT", true) if copies => "<CopyPartResult><ETag>t</ETag></CopyPartResult>",
        ("PUT", false) if copies => "<CopyObjectResult/>",
        _ => "",
    })
}

#[tokio::test]
async fn encryption_and_storage_class_go_with_every_request_that_takes_them() {
    let key = BASE64_STANDARD.encode([0; 32]);
    for customer in [true, false] {
        let (mock, log) = Mock::scripted(agreeable).await;
        let sse =
            if customer { format!("sseCustomerKey={key}") } else { "sseKmsKeyId=alias/k".into() };
        let location =
            s3(&format!("{}&storageClass=STANDARD_IA&signPayload=false&{sse}", mock.s3_url()));
        let store = location.open(RetryPolicy::Long);
        let _ = store.put("a", "x".into(), Put::CREATE).await.unwrap();
        let _ = store.put_chunks("b", chunks(&noise(5 << 20)), Put::CREATE).await.unwrap();
        store.get("a", WHOLE).await.unwrap();
        for size in [1, (6 << 30) + 1] {
            let from = Entry { key: "a".into(), size, time: Timestamp::UNIX_EPOCH };
            store.copy(&from, "c").await.unwrap();
        }
        let log = log.lock().unwrap();
        for seen in log.iter().filter(|seen| seen.method != "DELETE") {
            let sse = |name| seen.header(&format!("x-amz-server-side-encryption-{name}"));
            let md5 = if customer { "cLyPS3KoaSFGi/joRB3OUQ==" } else { "" };
            assert_eq!(sse("customer-key-md5"), md5, "{}", seen.target);
            let creates =
                matches!(&*seen.method, "PUT" | "POST") && !seen.target.contains("uploadId");
            assert_eq!(seen.header("x-amz-storage-class") == "STANDARD_IA", creates);
            assert_eq!(sse("aws-kms-key-id") == "alias/k", creates && !customer);
            let source_key = seen.header("x-amz-copy-source-server-side-encryption-customer-key");
            assert_eq!(
                source_key == key,
                customer && seen.header("x-amz-copy-source") == "bkt/p/a"
            );
            if seen.method == "PUT" && !seen.body.is_empty() {
                assert_eq!(seen.header("x-amz-content-sha256"), "UNSIGNED-PAYLOAD");
            }
        }
        let ranges = log.iter().map(|seen| seen.header("x-amz-copy-source-range"));
        let ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        assert_eq!(ranges.len(), 7);
        assert!(ranges.contains(&"bytes=0-1073741823"));
        assert!(ranges.contains(&"bytes=6442450944-6442450944"));
    }
}

#[tokio::test]
async fn a_key_that_a_batch_deletion_keeps_is_an_error() {
    let kept =
        "<DeleteResult><Error><Key>p/a</Key><Code>AccessDenied</Code></Error></DeleteResult>";
    let (mock, _) = Mock::scripted(move |_, _| s3_ok(kept)).await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    let error = store.delete(&["a".into(), "b".into()]).await.unwrap_err();
    assert!(error.has_code(Code::BucketAccessDenied));
}

/// Google may keep only part of a chunk, and checks the precondition again at the end.
#[tokio::test]
async fn a_gcs_session_resumes_where_the_server_says_and_can_lose_at_the_end() {
    static KEPT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    let (mock, _) = Mock::scripted(|seen, earlier| match &*seen.method {
        "GET" => (StatusCode::NOT_FOUND, "No such object").into_response(),
        "POST" => {
            assert!(seen.target.contains("ifGenerationMatch=0"));
            [("location", format!("http://{}/session", seen.header("host")))].into_response()
        }
        _ if earlier == 3 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        _ => {
            let (mut kept, range) = (KEPT.lock().unwrap(), seen.header("content-range"));
            assert!(range.starts_with(&format!("bytes {}-", kept.len())), "{range}");
            kept.extend(&seen.body[..seen.body.len().min(3 << 20)]);
            if !range.ends_with('*') {
                return StatusCode::PRECONDITION_FAILED.into_response();
            }
            let range = [("range", format!("bytes=0-{}", kept.len() - 1))];
            (StatusCode::PERMANENT_REDIRECT, range).into_response()
        }
    })
    .await;
    let location = gcs("gs://bkt/p", &mock.endpoint);
    let (store, content) = (location.open(RetryPolicy::Long), noise(9 << 20));
    assert_eq!(store.put_chunks("k", chunks(&content), Put::CREATE).await, Ok(Written::Exists));
    assert!(*KEPT.lock().unwrap() == content);
}

/// As GCS's S3 endpoint does.
#[tokio::test]
async fn a_request_with_no_body_states_its_length() {
    let (mock, _) =
        Mock::scripted(|seen, earlier| match (&*seen.method, seen.header("content-length")) {
            ("POST" | "PUT", "") => s3_error(411, "MissingContentLength"),
            _ => agreeable(seen, earlier),
        })
        .await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    assert_eq!(
        store.put_chunks("k", chunks(&noise(5 << 20)), Put::OVERWRITE).await,
        Ok(Written::Stored)
    );
    store
        .copy(&Entry { key: "k".into(), size: 1, time: Timestamp::UNIX_EPOCH }, "c")
        .await
        .unwrap();
}

#[tokio::test]
async fn a_bucket_with_object_lock_gets_an_md5_with_every_upload() {
    for (setting, refusals) in [("", 1), ("true", 0)] {
        let (mock, log) = Mock::scripted(|seen, earlier| match seen.header("content-md5") {
            "" if seen.method == "PUT" => s3_error(400, "InvalidRequest"),
            _ => agreeable(seen, earlier),
        })
        .await;
        let store =
            s3(&format!("{}&requireContentMD5={setting}", mock.s3_url())).open(RetryPolicy::Long);
        assert_eq!(store.put("a", "abc".into(), Put::OVERWRITE).await, Ok(Written::Stored));
        assert_eq!(
            store.put_chunks("b", chunks(&noise(5 << 20)), Put::OVERWRITE).await,
            Ok(Written::Stored)
        );
        let log = log.lock().unwrap();
        assert_eq!(log[refusals].header("content-md5"), "kAFQmDzST7DWlj99KOF/cg==");
        assert_eq!(log.len(), refusals + 4);
    }
}

#[tokio::test]
async fn a_completion_that_answers_200_with_a_failed_precondition_means_taken() {
    let (mock, _) = Mock::scripted(|seen, earlier| match seen.header("if-none-match") {
        "" => agreeable(seen, earlier),
        _ => s3_error(200, "PreconditionFailed"),
    })
    .await;
    let store = s3(&mock.s3_url()).open(RetryPolicy::Long);
    assert_eq!(
        store.put_chunks("k", chunks(&noise(5 << 20)), Put::CREATE).await,
        Ok(Written::Exists)
    );
}

#[tokio::test]
async fn parts_are_sized_so_that_the_largest_possible_object_fits() {
    let (mock, log) = Mock::scripted(agreeable).await;
    let store = s3(&(mock.s3_url() + "&signPayload=false")).open(RetryPolicy::Long);
    let how =
        Put { bytes_max: Some(10_000 * (6 << 20)), pace: store::Pace::Frugal, ..Put::OVERWRITE };
    assert_eq!(store.put_chunks("k", chunks(&noise(7 << 20)), how).await, Ok(Written::Stored));
    let log = log.lock().unwrap();
    let parts = log.iter().filter(|seen| seen.method == "PUT").map(|seen| seen.body.len());
    assert_eq!(parts.collect::<Vec<_>>(), [6 << 20, 1 << 20]);
}

#[tokio::test]
async fn a_range_that_gcs_ignores_is_cut_from_the_whole() {
    let (mock, _) = Mock::scripted(|_, _| "0123456789".into_response()).await;
    let store = gcs("gs://bkt/p", &mock.endpoint).open(RetryPolicy::Long);
    for (range, expected) in [(3..6, "345"), (8..u64::MAX, "89"), (20..30, "")] {
        assert_eq!(store.get("k", range).await, Ok(Some(expected.into())));
    }
}
