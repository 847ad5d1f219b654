//! Host keys, logins and durable writes, with OpenSSH's server.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base::Code;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use store::{Location, Put, RetryPolicy, SharedStore, Written, create_only};

use super::conformance::conforms_as;
use super::{WHOLE, locate, noise, public_key};
use crate::support::*;

/// The test server picks `sftp-server`'s options by the user's name.
fn as_user(place: &Backend, user: &str) -> SharedStore {
    let mut location = locate(place);
    location.set("user", user).unwrap();
    location.open(RetryPolicy::Long)
}

#[test]
fn the_host_key_is_the_given_one_else_the_known_one_else_the_first_seen_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    sandbox.set_env("HOME", sandbox.dir().display().to_string());
    let list = |query: &str| sandbox.sidecar(["ltx", &(place.url() + query)]);
    let name = format!("[127.0.0.1]:{}", place.address().port());
    let line = |key| format!("{name} {}\n", public_key(key));
    let first_seen = sandbox.path(".local/state/swamp-sidecar/known_hosts");

    list("").ok().assert_says("trusting the host key");
    assert!(line("ed25519").starts_with(fs::read_to_string(&first_seen).unwrap().trim()));
    assert_eq!(list("").ok().stderr, "");
    fs::write(&first_seen, line("user")).unwrap();
    let refused = list("").run();
    refused.assert_code(1).assert_says("is not the one in");
    let remedy = refused.stderr.split_once("run ssh-keygen").unwrap().1.lines().next().unwrap();
    let remedy = format!("'{}'{remedy}", peers::ssh_keygen().display());
    sandbox.command("sh").args(["-c", &remedy]).ok();
    list("").ok().assert_says("trusting the host key");

    // Debian hashes the names. The server would rather show its other key.
    for (key, code) in [("ecdsa", 0), ("user", 1)] {
        let known = sandbox.write_file(".ssh/known_hosts", format!("nonsense\n{}", line(key)));
        sandbox.command(peers::ssh_keygen()).args(["-H", "-f"]).arg(&known).run();
        list("").run().assert_code(code);
    }
    list(&format!("?hostKey={}", public_key("ecdsa"))).ok();
    sandbox.write_file(".ssh/known_hosts", format!("@revoked * {}\n", public_key("ed25519")));
    list(&format!("?hostKey={}", public_key("ed25519"))).run().assert_says("is revoked");
    fs::remove_file(&first_seen).unwrap();
    sandbox.write_file(".ssh/known_hosts", format!("@cert-authority {}", line("user")));
    list("").run().assert_code(1).assert_says("certificates are not supported");
    sandbox.write_file(".ssh/known_hosts", line("ed25519"));
    list(&format!("?hostKey={}", public_key("user"))).run().assert_says("not the one in host-key");
    list("").env("HOME", "/dev/null").run().assert_code(1).assert_says("cannot be remembered");
}

#[tokio::test]
async fn a_key_or_a_password_of_any_characters_logs_in_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    let list = async |login: &str, key: &str| {
        let url = format!("sftp://{login}@{}{}", place.address(), place.bucket);
        let mut location = Location::parse(&url).unwrap();
        location.set("host-key", &public_key("ed25519")).unwrap();
        location.set("key-path", servers::ssh_keys().join(key).to_str().unwrap()).unwrap();
        location.open(RetryPolicy::Long).list("").await.map_err(|error| error.code)
    };
    for (login, key) in
        [("me", "user"), ("me:wrong", "user-rsa"), ("odd:a%20b:c%2Fd@e%3Ff", "none")]
    {
        assert_eq!(list(login, key).await, Ok(vec![]), "{login}");
    }
    for key in ["ecdsa", "user.pub", "none"] {
        assert_eq!(list("me", key).await, Err(Some(Code::BucketCredentialsRejected)), "{key}");
    }
    let denied = as_user(&place, "reader").put("a", "".into(), Put::CREATE).await.unwrap_err();
    assert!(denied.has_code(Code::BucketAccessDenied), "{denied}");
}

#[tokio::test]
async fn a_file_is_synced_before_it_has_its_name_and_its_folder_after_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    let written = as_user(&place, "logged").put("new/key", "x".into(), Put::CREATE).await;
    assert_eq!((written, place.keys()), (Ok(Written::Stored), vec!["new/key".into()]));
    let log = fs::read_to_string(format!("{}/../requests", place.bucket)).unwrap();
    let at = |verb: &str, end: &str| {
        let is_it =
            |line: &str| line.contains(verb) && line.trim().trim_end_matches('"').ends_with(end);
        log.lines().position(is_it).unwrap_or_else(|| panic!("no {verb} of {end} in {log}"))
    };
    let named = at("hardlink old", "new/key");
    assert!(at("fsync \"", ".part") < named && named < at("fsync \"", "/new/"), "{log}");
    assert!(at("fsync \"", "/data/") < named, "{log}");
}

#[tokio::test]
async fn without_its_extensions_openssh_keeps_a_replica_and_no_lease() {
    let sandbox = Sandbox::new();
    let store = as_user(&sandbox.backend(Kind::Sftp), "plain");
    conforms_as(&store, false).await;
    let refusal = create_only::require(&store, None).await.unwrap_err();
    assert!(refusal.has_code(Code::BucketLacksCreateOnly));
}

#[tokio::test]
async fn hundreds_of_reads_at_once_share_one_session_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    let keys: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    keys.iter().for_each(|key| place.put(key, key));
    let store = locate(&place).open(RetryPolicy::Long);
    let found = try_join_all(keys.iter().map(|key| store.get(key, WHOLE))).await.unwrap();
    assert!(found.into_iter().flatten().eq(keys));
}

#[tokio::test]
async fn an_upload_that_is_cut_leaves_only_a_hidden_file_that_is_swept_later_on_openssh() {
    let sandbox = Sandbox::new();
    let (proxy, place) = sandbox.backend(Kind::Sftp).proxied();
    let store = locate(&place).open(RetryPolicy::Long);
    // The third piece is asked for once the first is written.
    let (proxy, content) = (std::sync::Arc::new(proxy), noise(2 << 20));
    let cutter = proxy.clone();
    let pieces = stream::iter(0..4).map(move |number| {
        (number == 2).then(|| cutter.cut_connections());
        Ok(content.clone())
    });
    store.put_chunks("a/big", pieces.boxed(), Put::CREATE).await.unwrap_err();
    assert_eq!((store.list("").await, store.children("").await), (Ok(vec![]), Ok(vec![])));

    let young = place.keys();
    assert_eq!(young.len(), 1);
    let old = place.folder().join("a/.swamp-sidecar-1000-id.part");
    fs::File::create(old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    store.delete(&["a/other".into()]).await.unwrap();
    assert_eq!(place.keys(), young);
}

#[test]
fn a_relative_path_starts_at_the_login_directory_and_files_stay_private_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    let (host, name) = (place.address(), place.bucket.rsplit('/').next().unwrap());
    let login =
        format!("host: '{host}', user: me, password: {SECRET_KEY}, concurrent-writes: false");
    let replica = format!("type: sftp, {login}, path: {name}/data");
    sandbox.write_file("c.yml", format!("dbs: [{{path: app.db, replica: {{{replica}}}}}]"));
    App::open(sandbox.path("app.db")).grow_to(200_000);
    fs::set_permissions(sandbox.path("app.db"), PermissionsExt::from_mode(0o600)).unwrap();
    sandbox.sidecar("replicate -once -config c.yml".split(' ')).ok();
    let file = place.folder().join(&place.ltx_keys(0)[0]);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let url = format!("sftp://me:{SECRET_KEY}@{host}/~/{name}/data");
    sandbox.sidecar(["restore", "-o", "out.db", &url]).ok();
    assert_same_rows(sandbox.path("app.db"), sandbox.path("out.db"));
}
