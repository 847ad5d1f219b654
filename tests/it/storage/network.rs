//! Trust roots, proxies and the timeout.

use std::path::PathBuf;
use std::time::Duration;

use axum::response::IntoResponse;

use super::mock::{Mock, s3_ok};
use crate::support::*;

pub const EMPTY_LISTING: &str =
    "<ListBucketResult><Name>bkt</Name><IsTruncated>false</IsTruncated></ListBucketResult>";

/// A certificate and its key, as `openssl req -x509` makes them: self-signed, and marked as an authority.
pub fn self_signed(sandbox: &Sandbox, name: &str, days: &str) -> [PathBuf; 2] {
    let [certificate, key, request] = [".crt", ".key", ".csr"].map(|end| sandbox.fresh_path(end));
    let extensions = format!("basicConstraints=critical,CA:TRUE\nsubjectAltName={name}\n");
    let extensions = sandbox.write_file(sandbox.fresh_path(".ext"), extensions);
    let openssl = |words: &str| sandbox.command("openssl").args(words.split(' '));
    let new_key = openssl("req -newkey rsa:2048 -nodes -subj /CN=test -keyout").arg(&key);
    new_key.arg("-out").arg(&request).ok();
    let sign = openssl("x509 -req -sha256 -days").args([days, "-in"]).arg(&request).arg("-signkey");
    sign.arg(&key).arg("-extfile").arg(extensions).arg("-out").arg(&certificate).ok();
    [certificate, key]
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "the system's verifier does not read SSL_CERT_FILE")]
async fn a_self_signed_certificate_is_accepted_if_it_is_trusted_current_and_for_this_host() {
    let sandbox = Sandbox::new();
    let (plain, _) = Mock::scripted(|_, _| s3_ok(EMPTY_LISTING)).await;
    let list = |endpoint: &str, variable: &str, roots: &PathBuf| {
        sandbox
            .sidecar(["ltx", &format!("s3://bkt/p?endpoint={endpoint}")])
            .env(variable, roots)
            .run()
    };
    let mut others = vec![PathBuf::from("/dev/null")];
    for (name, days, refusal) in [
        ("DNS:elsewhere.test", "1", Some("not valid for name")),
        ("IP:127.0.0.1", "-1", Some("cannot trust")),
        ("IP:127.0.0.1", "1", None),
    ] {
        let [certificate, key] = self_signed(&sandbox, name, days);
        let secure = plain.behind_tls(&certificate, &key).await;
        for variable in ["SSL_CERT_FILE", "AWS_CA_BUNDLE"] {
            let output = list(&secure.endpoint, variable, &certificate);
            match refusal {
                None => output.assert_ok(),
                Some(why) => output.assert_code(1).assert_says(why),
            };
        }
        if refusal.is_none() {
            // With no roots at all, the built-in ones are asked.
            for roots in &others {
                list(&secure.endpoint, "SSL_CERT_FILE", roots)
                    .assert_code(1)
                    .assert_says("UnknownIssuer");
            }
            list(&format!("{}&skipVerify=true", secure.endpoint), "SSL_CERT_FILE", &others[0])
                .assert_ok();
        }
        others.push(certificate);
    }
}

pub fn localhost_certificate(sandbox: &Sandbox) -> [PathBuf; 2] {
    self_signed(sandbox, "IP:127.0.0.1", "1")
}

#[tokio::test(flavor = "multi_thread")]
async fn loopback_is_never_reached_through_a_proxy() {
    let sandbox = Sandbox::new();
    let (server, _) = Mock::scripted(|_, _| s3_ok(EMPTY_LISTING)).await;
    let (proxy, proxied) = Mock::scripted(|_, _| "not the server".into_response()).await;
    for endpoint in [server.endpoint.clone(), server.endpoint.replace("127.0.0.1", "localhost")] {
        let list = sandbox.sidecar(["ltx", &format!("s3://bkt/p?endpoint={endpoint}")]);
        list.env("HTTP_PROXY", &proxy.endpoint).ok();
    }
    assert_eq!(proxied.lock().unwrap().len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_timeout_names_its_setting_and_follows_it() {
    const VARIABLE: &str = "SWAMP_SIDECAR_STORE_TIMEOUT_MS";
    let sandbox = Sandbox::new();
    let slow = Mock::start(async |_| {
        tokio::time::sleep(Duration::from_secs(5)).await;
        super::mock::s3_error(404, "NoSuchBucket")
    })
    .await;
    let read = |millis| {
        let words = ["read", "--db", "a.db", "--replica", &slow.s3_url(), "--", "true"];
        sandbox.sidecar(words).env(VARIABLE, millis).run()
    };
    read("300").assert_code(75).assert_says(VARIABLE);
    read("60000").assert_says("does not exist");
    read("soon").assert_code(2).assert_says(VARIABLE);
}
