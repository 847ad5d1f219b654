//! Azure's credentials. Each test names its source of tokens, so none looks for a metadata server.

use axum::response::IntoResponse;
use serde_json::json;

use super::mock::Mock;
use super::network::self_signed;
use crate::support::*;

#[test]
fn a_sas_token_beats_the_key_and_copies_too_on_azurite() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Azure);
    let (writer, reader) = (place.with_sas_token("rwdlc"), place.with_sas_token("rl"));
    App::open(sandbox.path("app.db")).commit();
    let upload = || sandbox.sidecar(["replicate", "-once", "app.db", &place.url()]);
    let denied = upload().on(&reader).run();
    denied.assert_code(1).assert_says("access denied");
    assert!(!(denied.stdout + &denied.stderr).contains("sig="));
    upload().on(&writer).ok();
    sandbox.sidecar(["tag", "--replica", &place.url(), "first"]).on(&writer).ok();
    let restored = sandbox.restore(Tool::Ours, &reader, &["--at", "first"]);
    assert_same_rows(sandbox.path("app.db"), restored);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_comes_from_the_source_that_the_environment_names() {
    let sandbox = Sandbox::new();
    let (plain, log) = Mock::scripted(|seen, _| {
        let form = String::from_utf8_lossy(&seen.body);
        let token = match () {
            () if seen.target.contains("comp=list") => {
                return "<EnumerationResults><Blobs/><NextMarker/></EnumerationResults>"
                    .into_response();
            }
            () if form.contains("client_secret=word") => "by-secret",
            () if form.contains("client_assertion=federated") => "by-file",
            () if seen.header("x-identity-header") == "word" => "by-identity",
            () => return axum::http::StatusCode::UNAUTHORIZED.into_response(),
        };
        axum::Json(json!({"access_token": token, "expires_in": 3600})).into_response()
    })
    .await;
    let [certificate, key] = self_signed(&sandbox, "IP:127.0.0.1", "1");
    let secure = plain.behind_tls(&certificate, &key).await;
    let list = |endpoint: &str| {
        let identity = [("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "client")];
        (sandbox
            .sidecar(["ltx", &format!("abs://account@box/p?endpoint={endpoint}")])
            .envs(identity))
        .env("AZURE_AUTHORITY_HOST", &plain.endpoint)
        .env("IDENTITY_ENDPOINT", format!("{}/msi", plain.endpoint))
        .env("AWS_CA_BUNDLE", &certificate)
    };
    sandbox.write_file("token", "federated");
    for (variable, value, token) in [
        ("AZURE_CLIENT_SECRET", "word", "by-secret"),
        ("AZURE_FEDERATED_TOKEN_FILE", "token", "by-file"),
        ("IDENTITY_HEADER", "word", "by-identity"),
    ] {
        list(&secure.endpoint).env(variable, value).ok();
        let last = log.lock().unwrap().pop().unwrap();
        assert_eq!(last.header("authorization"), format!("Bearer {token}"));
    }
    let wrong = list(&secure.endpoint).env("AZURE_CLIENT_SECRET", "wrong").run();
    wrong.assert_code(1).assert_says("cannot load Azure credentials");
    log.lock().unwrap().clear();
    list(&plain.endpoint)
        .env("AZURE_CLIENT_SECRET", "word")
        .run()
        .assert_says("an http endpoint needs");
    assert!(log.lock().unwrap().is_empty());
}

#[tokio::test]
async fn a_copy_that_fails_after_a_while_leaves_no_empty_blob() {
    let (mock, log) = Mock::scripted(|seen, _| {
        let status = if seen.method == "PUT" { "pending" } else { "failed" };
        [("x-ms-copy-status", status)].into_response()
    })
    .await;
    let location =
        super::with(&format!("abs://a@box?endpoint={}", mock.endpoint), "sas-token", "s");
    let source = store::Entry { key: "from".into(), size: 1, time: jiff::Timestamp::UNIX_EPOCH };
    let store = location.open(store::RetryPolicy::Long);
    let is_deleted =
        || log.lock().unwrap().iter().any(|it| it.method == "DELETE" && it.target.contains("/to?"));
    // The copy is retried for many seconds, and one attempt is enough.
    let mut copy = store.copy(&source, "to");
    while !is_deleted() {
        let ended = tokio::time::timeout(std::time::Duration::from_millis(50), &mut copy).await;
        assert!(ended.is_err() || is_deleted(), "{ended:?}");
    }
}
