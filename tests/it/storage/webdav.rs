//! What is particular to WebDAV.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use store::{Entry, Location, Put, RetryPolicy, Written};

use super::mock::Mock;
use super::{locate, noise};
use crate::support::*;

#[tokio::test]
async fn half_of_an_upload_never_has_the_final_name_and_a_write_is_two_requests_on_rclone() {
    let sandbox = Sandbox::new();
    let (proxy, place) = sandbox.backend(Kind::WebDav).proxied();
    let store = locate(&place).open(RetryPolicy::Long);
    assert_eq!(store.put("a/first", "x".into(), Put::CREATE).await, Ok(Written::Stored));
    let cut = proxy.rule(When::method("PUT"), Fault::CutRequest);
    store.put_once("a/cut", noise(100_000), Put::CREATE).await.unwrap_err();
    assert_eq!((cut.hits(), place.get("a/cut")), (1, None));
    drop(cut);
    proxy.take_traffic();
    assert_eq!(store.put("a/next", "x".into(), Put::CREATE).await, Ok(Written::Stored));
    let methods: Vec<_> = proxy.traffic().requests.into_iter().map(|it| it.method).collect();
    assert_eq!(methods, ["PUT", "MOVE"]);
    assert_eq!(store.children("a/").await.unwrap(), ["first", "next"]);
}

async fn list(status: u16, body: &'static str) -> base::Result<Vec<Entry>> {
    let status = StatusCode::from_u16(status).unwrap();
    let (mock, _) = Mock::scripted(move |_, _| (status, body).into_response()).await;
    let url = mock.endpoint.replace("http", "webdav") + "/db";
    Location::parse(&url).unwrap().open(RetryPolicy::Long).list("").await
}

#[tokio::test]
async fn a_listing_is_read_whatever_its_prefixes_and_a_web_page_is_none() {
    let behind_a_proxy = r#"<x:multistatus xmlns:x="DAV:">
      <x:response><x:href>https://inner/dav/db/a%20b&amp;c</x:href>
        <x:propstat><x:prop><x:resourcetype/></x:prop><x:status>HTTP/1.1 404 No</x:status></x:propstat>
        <x:propstat><x:prop><x:getcontentlength>7</x:getcontentlength>
          <x:getlastmodified a="b">Thu, 01 Jan 1970 00:00:09 GMT</x:getlastmodified></x:prop></x:propstat>
      </x:response>
      <x:response><x:href>https://inner/dav/db</x:href>
        <x:propstat><x:prop><x:resourcetype><x:collection/></x:resourcetype></x:prop></x:propstat>
      </x:response></x:multistatus>"#;
    let time = jiff::Timestamp::from_second(9).unwrap();
    assert_eq!(
        list(207, behind_a_proxy).await,
        Ok(vec![Entry { key: "a b&c".into(), size: 7, time }])
    );
    assert!(list(404, "").await.unwrap_err().has_code(base::Code::BucketNotFound));
    for status in [200, 207, 405] {
        let refusal = list(status, "<html><body>Sign in</body></html>").await.unwrap_err();
        assert!(refusal.message.contains("does not answer as WebDAV"), "{refusal}");
    }
}

#[test]
fn a_reader_takes_no_older_state_when_level_0_looks_empty_on_rclone() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::WebDav);
    let mut app = App::open(sandbox.path("app.db"));
    for _ in 0..2 {
        app.step();
        let once = ["replicate", "-once", "-force-snapshot", "app.db", &replica.url()];
        sandbox.sidecar(once).on(&replica).ok();
    }
    replica.ltx_keys(0).iter().for_each(|key| replica.delete(key));
    let refused = sandbox.restore_command(Tool::Ours, &replica, &sandbox.path("no.db"), &[]).run();
    refused.assert_code(1).assert_says("lists no file in ltx/0");
    let query = sandbox.sidecar(["query", "--replica", &replica.url(), "SELECT 1"]).on(&replica);
    query.run().assert_code(1).assert_says("lists no file in ltx/0");
    let txid = refused.stderr.split("-txid ").nth(1).unwrap()[..16].to_owned();
    assert_same_rows(&app.path, sandbox.restore(Tool::Ours, &replica, &["-txid", &txid]));
}
