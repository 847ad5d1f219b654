//! Signing in to Google, with every server played by one mock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::mock::{Mock, Seen};
use super::network::localhost_certificate;
use crate::support::*;

fn google(seen: &Seen) -> Response {
    let (bearer, body) = (seen.header("authorization"), String::from_utf8_lossy(&seen.body));
    let is_known = match seen.target.split('?').next().unwrap() {
        "/subject" => return Json(json!({"id_token": seen.header("x-subject")})).into_response(),
        "/impersonate" if bearer == "Bearer own" && body.contains("cloud-platform") => {
            return Json(json!({"accessToken": "borrowed"})).into_response();
        }
        "/storage/v1/b/own/o" if bearer == "Bearer own" => return "{}".into_response(),
        "/storage/v1/b/borrowed/o" if bearer == "Bearer borrowed" => return "{}".into_response(),
        "/token" => {
            body.contains("refresh_token=r&client_id=c&client_secret=s")
                || body.contains("&assertion=")
        }
        "/sts" if body.contains("refresh_token=r") => bearer == "Basic Yzpz",
        "/sts" => body.contains("subject_token=who") && body.contains("audience=pool"),
        "/computeMetadata/v1/instance/service-accounts/default/token" => {
            seen.header("metadata-flavor") == "Google"
        }
        _ => false,
    };
    match is_known {
        true => Json(json!({"access_token": "own", "expires_in": 3600})).into_response(),
        false => (StatusCode::BAD_REQUEST, Json(json!({"error": "invalid_grant"}))).into_response(),
    }
}

/// The system has no trust roots, and the first request for each token meets an outage.
#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_account_signs_in() {
    let sandbox = Sandbox::new();
    let is_down = Arc::new(AtomicBool::new(false));
    let outage = is_down.clone();
    let (plain, log) = Mock::scripted(move |seen, _| match outage.swap(false, Ordering::Relaxed) {
        true => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        false => google(seen),
    })
    .await;
    let [certificate, key] = localhost_certificate(&sandbox);
    let secure = plain.behind_tls(&certificate, &key).await;
    sandbox.set_env("SSL_CERT_FILE", "/dev/null");
    sandbox.set_env("AWS_CA_BUNDLE", certificate.display().to_string());
    sandbox.set_env("GCE_METADATA_HOST", plain.endpoint.trim_start_matches("http://"));
    let at = |path| format!("{}/{path}", secure.endpoint);
    let list = |bucket: &str, account: &Value| {
        is_down.store(true, Ordering::Relaxed);
        let list =
            sandbox.sidecar(["ltx", &format!("gs://{bucket}/p?endpoint={}", secure.endpoint)]);
        let file = sandbox.write_file("account.json", account.to_string());
        if account.is_null() { list } else { list.env("GOOGLE_APPLICATION_CREDENTIALS", file) }
            .run()
    };
    let user = |kind, refresh_token| {
        json!({
            "type": kind, "client_id": "c", "client_secret": "s", "refresh_token": refresh_token,
            "token_uri": at("token"), "token_url": at("sts"),
        })
    };
    let federated = |source, impersonation: Option<String>| {
        json!({
            "type": "external_account", "audience": "pool", "subject_token_type": "jwt",
            "token_url": at("sts"), "credential_source": source,
            "service_account_impersonation_url": impersonation,
        })
    };
    let format = json!({"type": "json", "subject_token_field_name": "id_token"});
    let from_url = json!({"url": at("subject"), "headers": {"x-subject": "who"}, "format": format});
    let from_file = json!({"file": sandbox.write_file("subject", "who\n")});
    let service = json!({
        "type": "service_account", "client_email": "e@x", "token_uri": at("token"),
        "private_key": std::fs::read_to_string(&key).unwrap(),
    });
    let impersonated = json!({
        "type": "impersonated_service_account", "source_credentials": user("authorized_user", "r"),
        "service_account_impersonation_url": at("impersonate"),
    });
    for (bucket, account) in [
        ("own", Value::Null),
        ("own", user("authorized_user", "r")),
        ("own", user("external_account_authorized_user", "r")),
        ("own", federated(from_url, None)),
        ("borrowed", federated(from_file, Some(at("impersonate")))),
        ("borrowed", impersonated),
        ("own", service),
    ] {
        list(bucket, &account).assert_ok();
    }
    for account in [user("authorized_user", "expired"), user("other", "r"), json!("text")] {
        list("own", &account).assert_code(1).assert_says("cannot load Google credentials");
    }

    let bodies: Vec<_> = log.lock().unwrap().iter().map(|seen| seen.body.clone()).collect();
    let jwt = bodies.iter().find_map(|body| str::from_utf8(body).ok()?.split_once("assertion="));
    let (signed, signature) = jwt.unwrap().1.rsplit_once('.').unwrap();
    let decode = |text| BASE64_URL_SAFE_NO_PAD.decode(text).unwrap();
    let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
    assert_eq!([&claims["iss"], &claims["aud"]], [&json!("e@x"), &json!(at("token"))]);
    sandbox.write_file("signature", decode(signature));
    let verify = sandbox.command("openssl").args(["dgst", "-sha256", "-signature", "signature"]);
    verify.arg("-prverify").arg(&key).stdin(signed).ok();
}

/// Two cryptography libraries are linked, and TLS must still know which to use.
#[tokio::test(flavor = "multi_thread")]
async fn a_missing_file_and_a_server_without_tls_are_named() {
    let sandbox = Sandbox::new();
    let (mock, _) = Mock::scripted(|seen, _| google(seen)).await;
    sandbox.set_env("GCE_METADATA_HOST", mock.endpoint.trim_start_matches("http://"));
    sandbox.set_env("SSL_CERT_FILE", "/dev/null");
    let url = format!("gs://bkt/p?endpoint={}", mock.endpoint.replace("http", "https"));
    sandbox.sidecar(["ltx", &url]).run().assert_code(1).assert_says("does not speak TLS");
    let list = sandbox.sidecar(["ltx", &url]).env("GOOGLE_APPLICATION_CREDENTIALS", "missing.json");
    list.run().assert_code(1).assert_says("cannot load Google credentials: missing.json");
}
