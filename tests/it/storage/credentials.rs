//! Who we are and where we connect, as the binary finds them in its environment.

use base::Code;
use serde_json::json;
use sha2::{Digest, Sha256};
use store::{self, Put, RetryPolicy};

use super::{WHOLE, locate, s3_as};
use crate::support::*;

#[tokio::test]
async fn a_missing_bucket_is_never_a_missing_key() {
    let sandbox = Sandbox::new();
    for kind in [Kind::S3, Kind::Gcs] {
        let mut place = sandbox.backend(kind);
        place.bucket.push_str("-missing");
        let store = locate(&place).open(RetryPolicy::Long);
        for error in [
            store.list("").await.unwrap_err(),
            store.get("k", WHOLE).await.unwrap_err(),
            store.stamp("k").await.unwrap_err(),
            store.put("k", "x".into(), Put::CREATE).await.unwrap_err(),
            store.delete(&["k".into()]).await.unwrap_err(),
        ] {
            assert!(error.has_code(Code::BucketNotFound), "{kind:?}: {error}");
            assert!(error.message.contains(&place.bucket));
        }
    }
}

#[tokio::test]
async fn minio_rejects_wrong_keys() {
    let sandbox = Sandbox::new();
    let url = sandbox.backend(Kind::Minio).url();
    for (id, secret) in [(ACCESS_KEY, "hunter2"), ("nobody", SECRET_KEY)] {
        let error = s3_as(&url, id, secret).open(RetryPolicy::Long).stamp("k").await.unwrap_err();
        assert!(
            error.has_code(Code::BucketCredentialsRejected) && !error.message.contains("hunter2")
        );
    }
}

#[test]
fn minio_takes_keys_and_endpoint_from_every_usual_source() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Minio);
    // Should a setting be ignored, the request for Amazon ends here.
    let (dead_end, _) = place.proxied();
    dead_end.down();
    sandbox.set_env("HTTPS_PROXY", dead_end.endpoint());
    let keyless = |url: &str| {
        let command = sandbox.sidecar(["ltx", url]);
        command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY")
    };
    keyless(&place.url()).run().assert_code(1).assert_says("no AWS credentials");
    keyless(&place.url())
        .env("LITESTREAM_ACCESS_KEY_ID", ACCESS_KEY)
        .env("LITESTREAM_SECRET_ACCESS_KEY", SECRET_KEY)
        .env("LITESTREAM_S3_DEBUG", "all")
        .ok()
        .assert_says("list-type=2");

    let keys = json!({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY});
    let config = format!(
        "[profile helper]\ncredential_process = cat {}\n\
         [profile login]\nlogin_session = me\nregion = us-east-1\n\
         [profile sso]\nsso_start_url = unused\nsso_region = us-east-1\n\
         sso_account_id = 1\nsso_role_name = r\n",
        sandbox.write_file("keys.json", keys.to_string()).display()
    );
    let config = sandbox.write_file("aws-config", config);
    let profile =
        |name| keyless(&place.url()).env("AWS_CONFIG_FILE", &config).env("AWS_PROFILE", name);
    profile("helper").ok();
    let temporary = place.read_only().env();
    let [id, secret, token] = [0, 1, 2].map(|index| &temporary[index].1);
    let signed_in = json!({
        "accessToken": {
            "accessKeyId": id, "secretAccessKey": secret, "sessionToken": token,
            "accountId": "1", "expiresAt": "2999-01-01T00:00:00Z",
        },
        "clientId": "c", "refreshToken": "r", "dpopKey": "unused",
    });
    let cached = format!("login/{}.json", hex::encode(Sha256::digest("me")));
    sandbox.write_file(cached, signed_in.to_string());
    profile("login").env("AWS_LOGIN_CACHE_DIRECTORY", sandbox.path("login")).ok();
    profile("sso").run().assert_code(1).assert_says("cannot load AWS credentials");

    let (proxy, via) = place.proxied();
    let bare = format!("s3://{}/{}", place.bucket, place.prefix);
    for name in ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"] {
        sandbox.sidecar(["ltx", &bare]).env(name, via.endpoint()).ok();
        let lists_replica =
            |request: &Request| request.is_list() && !request.target.contains("delimiter");
        assert_eq!(proxy.take_traffic().count(lists_replica), 1);
    }
}
