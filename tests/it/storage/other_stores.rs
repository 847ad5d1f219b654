//! Azure, SFTP, WebDAV, NATS and OSS under the real commands, and beside Litestream.

use base::Code;
use store::{Location, Put, RetryPolicy, Written};
use walkdir::WalkDir;

use super::{WHOLE, locate};
use crate::support::cluster::{Cluster, Failure};
use crate::support::*;

const INSERT: &str = "create table if not exists t(x); insert into t values (randomblob(2000))";

/// Each tool takes the database and the replica from the other, and the other restores what it wrote.
fn round_trip(kind: Kind) {
    for tools in [[Tool::Ours, Tool::Litestream], [Tool::Litestream, Tool::Ours]] {
        let sandbox = Sandbox::new();
        let replica = sandbox.backend(kind);
        let mut app = App::open_with(sandbox.path("app.db"), "PRAGMA wal_autocheckpoint = 0");
        app.grow_to(400_000);
        for (writer, reader) in [(tools[0], tools[1]), (tools[1], tools[0])] {
            let mut replicator = sandbox.replicate(writer, &app.path, &replica, "");
            for _ in 0..2 {
                app.step();
                replicator.ack();
            }
            replicator.stop().assert_ok();
            assert_same_rows(&app.path, sandbox.restore(reader, &replica, &[]));
        }
    }
}

#[test]
fn litestream_and_we_continue_each_other_on_azurite() {
    round_trip(Kind::Azure);
}

#[test]
fn litestream_and_we_continue_each_other_on_openssh() {
    round_trip(Kind::Sftp);
}

#[test]
fn litestream_and_we_continue_each_other_on_rclone_webdav() {
    round_trip(Kind::WebDav);
}

#[test]
fn litestream_and_we_continue_each_other_on_nats() {
    round_trip(Kind::Nats);
}

#[test]
fn litestream_and_we_continue_each_other_on_oss() {
    round_trip(Kind::Oss);
}

#[test]
fn a_second_writer_is_stopped_and_a_tag_restores_on_every_other_store() {
    for kind in Kind::others() {
        let sandbox = Sandbox::new();
        let replica = sandbox.backend(kind);
        let mut app = App::open(sandbox.path("app.db"));
        app.commit();
        let replicator = sandbox.replicate(Tool::Ours, &app.path, &replica, "");
        replicator.ack();
        sandbox.sidecar(["tag", "--replica", &replica.url(), "before"]).ok();
        let rows = sqlite::rows(&app.path);

        let other = App::open(sandbox.restore(Tool::Ours, &replica, &[]));
        other.execute("create table theirs(x)");
        sandbox.sidecar(["replicate", "-once"]).arg(&other.path).arg(replica.url()).ok();
        app.commit();
        let refusal = replicator.try_ack(PATIENCE.as_secs()).unwrap_err();
        assert!(refusal.contains("another"), "{kind:?}: {refusal}");
        sandbox.assert_restores(&other.path, &replica);
        sqlite::assert_rows(&rows, sandbox.restore(Tool::Ours, &replica, &["--at", "before"]));
    }
}

/// Also that the secret, which is in the URL or the environment, reaches no file and no argument.
fn takes_turns(kind: Kind, secret: &str) {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(kind);
    sandbox.set_env("LOG_LEVEL", "trace");
    let copies = ["a/commits.db", "b/commits.db"];
    let mut said = sandbox.write_sql(copies[0], &datastore, INSERT).ok().stderr;
    for mut racer in copies.map(|db| sandbox.write_sql(db, &datastore, INSERT).spawn()) {
        said += &racer.wait().assert_ok().stderr;
    }
    said += &sandbox.write_sql(copies[0], &datastore, INSERT).ok().stderr;
    let count = sandbox.read_sql("c/commits.db", &datastore, "select count(*) from t").ok();
    assert_eq!(count.stdout, "4\n");

    // Another way to the same server is the same datastore.
    let (_proxy, elsewhere) = datastore.proxied();
    said += &sandbox.write_sql(copies[1], &elsewhere, INSERT).ok().stderr;
    said += &sandbox.on_copy("status --json", copies[1], &elsewhere).ok().stdout;
    let pid = sandbox.sidecar_pid(copies[1]).unwrap().to_string();
    said += &sandbox.command("ps").args(["-ww", "-o", "args=", "-p", &pid]).ok().stdout;
    let files = [sandbox.dir().into(), sandbox.private_root()].into_iter().flat_map(WalkDir::new);
    let files = files.flatten().filter(|entry| entry.file_type().is_file());
    let files = files.filter_map(|entry| std::fs::read(entry.path()).ok());
    let records = datastore.keys().into_iter().filter_map(|key| datastore.get(&key));
    for content in files.chain(records).chain([said.into_bytes()]) {
        let content = String::from_utf8_lossy(&content);
        assert!(!content.contains(secret), "{content}");
    }

    let cluster = Cluster::new(kind, crate::failover::PATIENT);
    let mut instances = [cluster.holder("a", &[]), cluster.standby("b")];
    cluster.fail_over(&mut instances, Failure::Terminate);
    assert_eq!((cluster.finish(&mut instances), cluster.overlaps()), (0, 0));
}

#[test]
fn turns_and_the_lease_work_on_azurite() {
    takes_turns(Kind::Azure, servers::AZURE_KEY);
}

#[test]
fn turns_and_the_lease_work_on_openssh() {
    takes_turns(Kind::Sftp, SECRET_KEY);
}

#[test]
fn turns_and_the_lease_are_refused_on_rclone_nats_and_oss() {
    for (kind, why) in [
        (Kind::RcloneSftp, "both take the lease"),
        (Kind::WebDav, "type webdav cannot hold a lease"),
        (Kind::Nats, "type nats cannot hold a lease"),
        (Kind::Oss, "type oss cannot hold a lease"),
    ] {
        let sandbox = Sandbox::new();
        let place = sandbox.backend(kind);
        App::open(sandbox.path("app.db")).commit();
        let turn = sandbox.write_sql("copy.db", &place, INSERT);
        for command in [turn, sandbox.sidecar(["replicate", "-lease", "app.db", &place.url()])] {
            command.run().assert_code(1).assert_says(why);
        }
        assert_eq!(place.keys(), [""; 0], "{kind:?}");
    }
}

#[test]
fn one_path_on_two_servers_is_refused_under_a_lease_on_openssh() {
    let sandbox = Sandbox::new();
    let first = sandbox.backend(Kind::Sftp);
    let (_proxy, second) = first.proxied();
    let entry =
        |db, place: &Backend| format!("{{path: {db}, replica: {{url: '{}'}}}}", place.url());
    sandbox.write_file(
        "c.yml",
        format!("dbs: [{}, {}]", entry("a.db", &first), entry("b.db", &second)),
    );
    let refused = sandbox.sidecar("replicate -lease -config c.yml".split(' ')).run();
    refused.assert_code(1).assert_says("same path as a replica on another server");
    assert_eq!(first.keys(), [""; 0]);
}

#[test]
fn a_password_in_a_registered_url_reaches_no_reply_or_log_on_openssh() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Sftp);
    sandbox.set_env("LOG_LEVEL", "trace");
    ["a.db", "b.db"].iter().for_each(|db| App::open(sandbox.path(db)).commit());
    let mut daemon = sandbox.replicate(Tool::Ours, "a.db", &place.at("a"), "");
    let (socket, url) = (daemon.control.path.display().to_string(), place.at("b").url());
    let config = daemon.config.display();
    let mut said = String::new();
    for line in [
        format!("register -socket {socket} -replica {url} b.db"),
        format!("sync -socket {socket} -wait b.db"),
        format!("list -json -socket {socket}"),
        format!("databases -json -config {config}"),
        format!("status -json -config {config}"),
        format!("restore -dry-run -json -o out.db {url}"),
        format!("verify --json {url}"),
        format!("history --json --replica {url}"),
    ] {
        let output = sandbox.sidecar(line.split(' ')).ok();
        said += &(output.stdout + &output.stderr);
    }
    said += &daemon.control.get("/state").text();
    let output = daemon.stop();
    said += &(output.stdout + &output.stderr);
    assert!(!said.contains(SECRET_KEY), "{said}");
}

/// What listing, reading and writing end in.
async fn codes(location: &Location) -> [Option<Code>; 4] {
    let store = location.open(RetryPolicy::Long);
    [
        store.list("").await.unwrap_err().code,
        store.get("key", WHOLE).await.unwrap_err().code,
        store.stamp("key").await.unwrap_err().code,
        store.put("key", "x".into(), Put::CREATE).await.unwrap_err().code,
    ]
}

#[tokio::test]
async fn a_missing_bucket_or_a_wrong_secret_is_never_an_empty_store() {
    for kind in Kind::others() {
        let sandbox = Sandbox::new();
        let mut place = sandbox.backend(kind);
        let mut wrong = locate(&place);
        for key in ["account-key", "password", "webdav-password", "secret-access-key"] {
            wrong.set(key, "d3Jvbmc=").unwrap();
        }
        if kind != Kind::Nats {
            let refusals = [Code::BucketCredentialsRejected, Code::BucketAccessDenied].map(Some);
            assert!(codes(&wrong).await.iter().all(|code| refusals.contains(code)), "{kind:?}");
        }
        if !matches!(kind, Kind::Sftp | Kind::WebDav) {
            place.bucket = "missing".into();
            assert_eq!(codes(&locate(&place)).await, [Some(Code::BucketNotFound); 4], "{kind:?}");
        }
    }
}

#[tokio::test]
async fn a_connection_that_is_cut_or_falls_silent_is_replaced_on_openssh_and_nats() {
    let check = async |kind| {
        let sandbox = Sandbox::new();
        let (proxy, place) = sandbox.backend(kind).proxied();
        let store = locate(&place).open(RetryPolicy::Long);
        for (key, fault) in
            [("a", Proxy::cut_connections as fn(&Proxy)), ("b", Proxy::silence_connections)]
        {
            assert_eq!(store.put(key, key.into(), Put::OVERWRITE).await, Ok(Written::Stored));
            fault(&proxy);
            assert_eq!(store.get(key, WHOLE).await, Ok(Some(key.into())), "{kind:?}");
        }
    };
    tokio::join!(check(Kind::Sftp), check(Kind::Nats));
}

#[tokio::test]
async fn a_versioned_oss_bucket_is_found_to_ignore_conditions() {
    let sandbox = Sandbox::new();
    for (name, enforces) in [("versioned-bucket", false), ("plain-bucket", true)] {
        let place = Backend::named(Kind::Oss, sandbox.dir(), name.into());
        let (store, memo) = (locate(&place).open(RetryPolicy::Long), sandbox.path(name));
        assert_eq!(store::create_only::check(&store, "", &memo).await, Ok(enforces));
    }
}

#[test]
fn a_path_with_a_slash_is_where_litestream_puts_it_on_azurite_and_oss() {
    for (kind, keys) in
        [(Kind::Azure, "type: abs, account-name: testkey"), (Kind::Oss, "type: oss")]
    {
        for path in ["/app", "app/", ""] {
            let sandbox = Sandbox::new();
            let place = sandbox.backend(kind);
            let (bucket, endpoint) = (&place.bucket, place.endpoint());
            let replica =
                format!("{keys}, bucket: {bucket}, endpoint: '{endpoint}', path: '{path}'");
            sandbox.write_file("c.yml", format!("dbs: [{{path: app.db, replica: {{{replica}}}}}]"));
            App::open(sandbox.path("app.db")).commit();
            sandbox.sidecar("replicate -once -config c.yml".split(' ')).ok();
            sandbox.litestream("restore -config c.yml -o out.db app.db".split(' ')).ok();
            assert_same_rows(sandbox.path("app.db"), sandbox.path("out.db"));
        }
    }
}
