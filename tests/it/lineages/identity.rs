//! Which prefix is which datastore, and what is no datastore at all.

use std::os::unix::fs::symlink;

use super::*;

/// Every way to name `datastore` that we can think of, each with the variables that it needs.
fn spellings(
    sb: &Sandbox,
    datastore: &Backend,
    via: Option<&Backend>,
) -> Vec<(String, Vec<(&'static str, String)>)> {
    let Backend { bucket, prefix, .. } = datastore;
    let plain = |url: String| (url, Vec::new());
    let Some(via) = via else {
        symlink(bucket, sb.path("link")).unwrap();
        let relative = Path::new(bucket).file_name().unwrap().display();
        let urls = [
            datastore.url(),
            format!("{bucket}/{prefix}/"),
            format!("./{relative}/../{relative}/{prefix}"),
            format!("link/{prefix}"),
        ];
        return urls.map(plain).into();
    };
    let (direct, proxy) = (datastore.endpoint(), via.endpoint());
    if datastore.kind == Kind::Gcs {
        return vec![
            plain(datastore.url()),
            plain(format!("gs://{bucket}/{prefix}/?endpoint={direct}/")),
            (datastore.url(), vec![("STORAGE_EMULATOR_HOST", proxy)]),
        ];
    }
    let url =
        |slash, query: String| format!("s3://{bucket}/{prefix}{slash}?region={REGION}{query}");
    let by_name = format!("HTTP://LocalHost:{}", datastore.address().port());
    vec![
        plain(url("", format!("&endpoint={proxy}"))),
        plain(url("", format!("&endpoint={direct}/"))),
        plain(url("/", format!("&endpoint={by_name}"))),
        plain(url("", format!("&endpoint={direct}&forcePathStyle=false"))),
        (url("", String::new()), vec![("AWS_ENDPOINT_URL", direct)]),
    ]
}

on_every_backend!(every_spelling_is_one_datastore);
fn every_spelling_is_one_datastore(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    let proxied = (kind != Kind::Folder).then(|| datastore.proxied());
    let spellings = spellings(&sb, &datastore, proxied.as_ref().map(|(_, via)| via));
    let run = |verb: &str, checkout: &str, spelling: usize, sql: &str| {
        let (url, variables) = spellings[spelling].clone();
        let command = sb.sidecar([verb, "--db", &db(checkout), "--replica", &url]).envs(variables);
        command.args(["--", "sqlite3", "-cmd", ".timeout 60000", &db(checkout), sql]).ok()
    };

    let mut expected = Vec::new();
    for spelling in 0..spellings.len() {
        let checkout = spelling.to_string();
        run("write", &checkout, spelling, &add_sql(&checkout));
        expected.push(checkout);
        wait_for_lineages(&datastore, &[spelling as u64 + 1]);
    }
    let last = spellings.len() as u64;
    let (bucket, prefix) = (&datastore.bucket, &datastore.prefix);
    let root = match kind {
        Kind::Folder => format!("file:{bucket}/{prefix}"),
        Kind::Gcs => format!("gcs:{bucket}:{prefix}"),
        _ => format!("s3::{bucket}:{prefix}"),
    };
    assert_eq!(datastore.get_json(&record(last, "started"))["replicaRoot"], root);

    // One copy under changing spellings is caught up, and then goes on with its own lineage.
    run("write", "0", 1, &add_sql("again"));
    run("write", "0", 0, &add_sql("and-again"));
    wait_for_lineages(&datastore, &[last + 1]);
    assert!(kept_copies(&sb, "0").is_empty());
    if kind == Kind::S3 {
        let spelled = format!("s3:{}/:{bucket}:{prefix}", datastore.endpoint());
        assert_eq!(datastore.get_json(&record(last + 1, "started"))["replicaRoot"], spelled);
    }
    let all = run("read", "new", 2, LIST_SQL).stdout;
    assert_eq!(all.trim(), format!("{} again and-again", expected.join(" ")));
}

on_every_backend!(a_read_leaves_the_datastore_untouched);
fn a_read_leaves_the_datastore_untouched(kind: Kind) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    let tables = sb.read_sql(db("b"), &datastore, "SELECT count(*) FROM sqlite_schema").ok();
    assert_eq!((tables.stdout.trim(), datastore.keys()), ("0", vec![]));
    assert!(kind != Kind::Folder || !datastore.folder().exists());

    for (word, all) in [("one", "one"), ("two", "one two")] {
        add(&sb, "a", &datastore, word).ok();
        sb.sidecar(["shutdown", "--db", &db("a")]).ok();
        let before = datastore.listing();
        assert_eq!([words(&sb, "b", &datastore), words(&sb, "b", &datastore)], [all, all]);
        assert_eq!(datastore.listing(), before);
    }
    assert_eq!((sb.sidecar_pid(db("b")), kept_copies(&sb, "b")), (None, vec![]));
    sb.on_copy("read", db("b"), &datastore).args(["--", "sh", "-c", "exit 7"]).run().assert_code(7);
}

#[test]
fn read_only_credentials_read_on_minio() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Minio);
    add(&sb, "a", &datastore, "one").ok();
    assert_eq!(words(&sb, "b", &datastore.read_only()), "one");
    add(&sb, "b", &datastore.read_only(), "two")
        .run()
        .assert_code(1)
        .assert_says("nothing was written");
}

on_every_backend!(a_moved_datastore_is_refused_until_it_is_adopted);
fn a_moved_datastore_is_refused_until_it_is_adopted(kind: Kind) {
    let sb = Sandbox::new();
    let old = sb.backend(kind).with_prefix("old:place");
    add(&sb, "a", &old, "one").ok();
    let moved = old.with_prefix("place");
    for key in old.keys() {
        moved.put(&key, old.get(&key).unwrap());
    }
    let ours = if kind == Kind::Folder { "/place" } else { ":place" };
    let both_roots = ["old:place, but", &format!("{}{ours}", moved.bucket), "lineage choose 1"];
    assert_refused(&sb, &moved, "datastore_v3_replica_root_mismatch", &both_roots);

    operate(&sb, "lineage choose 1", &moved).ok().assert_says("goes on as lineage 2");
    operate(&sb, "lineage drop 1", &moved).ok();
    add(&sb, "a", &moved, "two").ok();
    assert_eq!(words(&sb, "b", &moved), "one two");
    wait_for_lineages(&moved, &[3]);
    assert_eq!(words(&sb, "c", &old), "one");
}

on_every_backend!(a_prefix_that_holds_something_else_is_refused);
fn a_prefix_that_holds_something_else_is_refused(kind: Kind) {
    const MARKER: &str = "_control/datastore-format";
    let sb = Sandbox::new();
    let bucket = sb.backend(kind);
    let (huge, marker) = (" ".repeat(70_000), (MARKER, r#"{"format":3}"#));
    for (number, (keys, code, text)) in [
        (vec![("photos/cat.jpg", "x")], "not_a_datastore", "photos/"),
        (vec![marker, ("commits.db", "x")], "not_a_datastore", "filesystem datastore"),
        (vec![(MARKER, r#"{"format":2}"#)], "datastore_format_unsupported", "format 2"),
        (vec![(MARKER, "{")], "datastore_format_marker_invalid", MARKER),
        (vec![marker, (&record(1, "started"), &huge)], "bucket_record_too_large", "65536"),
        (vec![marker, (&record(1, "confirmed"), "{}")], "lineage_records_damaged", "lineage 1"),
    ]
    .into_iter()
    .enumerate()
    {
        let prefix = bucket.at(&number.to_string());
        keys.into_iter().for_each(|(key, content)| prefix.put(key, content));
        assert_refused(&sb, &prefix, code, &[text]);
    }
}

#[test]
fn a_store_that_ignores_create_only_is_refused() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    // With the probe's object gone, creating it again succeeds, as it would on such a store.
    let again = When::method("PUT").path(store::create_only::PROBE_NAME).skip(1);
    let again = proxy.rule(again, Fault::HoldBefore);
    let mut writer = add(&sb, "a", &via, "one").spawn();
    again.wait_hit();
    let [probe] = &datastore.keys()[..] else { panic!("{:?}", datastore.keys()) };
    datastore.delete(probe);
    again.release();
    writer.wait().assert_code(1).assert_says("create-only");
    assert_eq!(datastore.keys(), [""; 0]);
}
