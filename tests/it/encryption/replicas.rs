//! A replica that `replicate` writes.

use super::*;
use crate::support::one_replica::Scene;

const WITH_ONE: [&str; 2] = ["--age-identity", "one.key"];
const WITH_TWO: [&str; 2] = ["--age-identity", "two.key"];
const ONE_TO_TWO: [&str; 6] =
    ["--age-identity", "one.key", "--age-identity", "two.key", "--age-recipient", TWO.public];

/// With the key files, and some rows.
fn with_rows(kind: Kind) -> Scene {
    let mut scene = Scene::within(sandbox(), kind);
    scene.app.insert(200);
    scene
}

/// With Litestream 0.3's settings.
fn replicate(scene: &Scene, settings: &str) -> Replicator {
    let Key { secret, public } = ONE;
    let age = format!("      age: {{identities: [{secret}], recipients: [{public}]}}");
    scene.replicate(Tool::Ours, &format!("{age}\n{settings}"))
}

#[test]
fn age_itself_gives_the_files_that_litestream_restores() {
    let mut scene = with_rows(Kind::Folder);
    scene.app.grow_to(5 << 20);
    let mut replicator = replicate(&scene, "levels: [{interval: 200ms}]");
    wait_until("a compaction", || {
        scene.app.step();
        replicator.ack();
        !scene.replica.ltx_keys(1).is_empty()
    });
    replicator.stop().assert_ok();

    let (sandbox, plain) = (&scene.sandbox, scene.sandbox.backend(Kind::Folder));
    assert_all_for(&scene.replica, ONE);
    for key in content_keys(&scene.replica) {
        let decrypt = sandbox.command(peers::age()).args(["-d", "-i", "one.key", "-o", "file"]);
        decrypt.arg(scene.replica.folder().join(&key)).ok();
        plain.put(&key, std::fs::read(sandbox.path("file")).unwrap());
    }
    assert_same_bytes(&scene.app.path, sandbox.restore(Tool::Litestream, &plain, &[]));

    // And the other way round.
    let foreign = sandbox.backend(Kind::Folder);
    for key in plain.keys() {
        let encrypt = sandbox.command(peers::age()).args(["-r", TWO.public, "-o", "file"]);
        encrypt.arg(plain.folder().join(&key)).ok();
        foreign.put(&key, std::fs::read(sandbox.path("file")).unwrap());
    }
    assert_same_bytes(&scene.app.path, sandbox.restore(Tool::Ours, &foreign, &WITH_TWO));
}

#[test]
fn every_command_works_and_a_query_fetches_little() {
    let mut scene = with_rows(Kind::S3);
    scene.app.grow_to(6 << 20);
    let (proxy, proxied) = scene.replica.proxied();
    scene.replica = proxied;
    scene.sandbox.set_env(IDENTITY_VAR, "one.key");
    let mut replicator = replicate(&scene, NO_COMPACTION);
    let (first, before) = (format!("{:016x}", replicator.ack()), sqlite::rows(&scene.app.path));

    let (sandbox, url) = (&scene.sandbox, scene.replica.url());
    let follow = ["restore", "-f", "-follow-interval", "50ms", "-o", "follower.db", &url];
    let mut follower = sandbox.sidecar(follow).spawn();
    let has = |txid: u64| {
        let noted = std::fs::read_to_string(sandbox.path("follower.db-txid"));
        noted.is_ok_and(|noted| noted.trim() == format!("{txid:016x}"))
    };
    for _ in 0..2 {
        // The retry finds its own file, although that is other bytes.
        let lost = proxy.rule(When::upload().once(), Fault::DropReply);
        scene.app.step();
        let txid = replicator.ack();
        assert_eq!(lost.hits(), 1);
        wait_until("the follower", || has(txid));
    }
    follower.stop().assert_ok();
    assert_same_rows(&scene.app.path, sandbox.path("follower.db"));

    proxy.take_traffic();
    let query = scene.command("query", &[]).arg("SELECT count(*) FROM records WHERE id = 77").ok();
    assert!(query.stdout.contains('1'), "{query}");
    let (fetched, stored) = (proxy.traffic().bytes(), scene.replica.sizes().values().sum::<u64>());
    assert!(fetched < stored / 3, "{fetched} of {stored} bytes");

    scene.command("history", &[]).ok().assert_says(&first);
    scene.command(&format!("tag first {first}"), &[]).ok();
    scene.command("diff first latest", &[]).run().assert_says("records");
    sandbox.sidecar(["verify", &url]).ok();
    scene.command("rollback --db app.db --to first", &[]).ok();
    sqlite::assert_rows(&before, &scene.app.path);
    replicator.ack();
    assert!(!replicator.stop().assert_ok().stderr.contains("damaged"));
    assert_same_bytes(&scene.app.path, scene.restore(&[], &[]));
    assert_all_for(&scene.replica, ONE);
}

#[test]
fn without_the_right_key_nothing_is_written_and_nothing_is_blamed() {
    let mut scene = with_rows(Kind::Folder);
    scene.once(&WITH_ONE).ok();
    scene.app.step();
    let (sandbox, url, before) = (&scene.sandbox, scene.replica.url(), scene.replica.listing());
    for (keys, cause) in [(&[][..], MISSING), (&WITH_TWO, WRONG)] {
        assert_refused(scene.once(keys), cause);
        for words in ["restore -if-replica-exists -o out.db", "verify"] {
            assert_refused(sandbox.sidecar(words.split(' ')).args(keys).arg(&url), cause);
        }
        for words in
            ["history", "tag kept", "query VALUES(1)", "rollback --db app.db --to 0000000000000001"]
        {
            assert_refused(scene.command(words, keys), cause);
        }
        let start = ["replicate", "-once", "-restore-if-db-not-exists"];
        assert_refused(sandbox.sidecar(start).args(keys).args(["new.db", &url]), cause);
    }
    assert_refused(scene.once(&["--age-recipient", ONE.public]), MISSING);
    assert_refused(scene.once(&[&WITH_ONE[..], &ONE_TO_TWO[4..]].concat()), "could not read");
    assert_refused(scene.once(&ONE_TO_TWO[..4]), "but these keys are for");
    assert_eq!(scene.replica.listing(), before);

    // Either the record or the newest file is enough to keep a writer out.
    let record = scene.replica.get("encryption.json").unwrap();
    scene.replica.delete("encryption.json");
    assert_refused(scene.once(&[]), MISSING);
    assert_refused(scene.once(&WITH_TWO), WRONG);
    scene.replica.put("encryption.json", record);
    scene.replica.put(scene.replica.ltx_keys(0).last().unwrap(), "rubbish");
    assert_refused(scene.once(&[]), MISSING);
    scene.once(&WITH_TWO).run().assert_code(1).assert_says(WRONG);
    assert!(scene.replica.keys().iter().eq(before.keys()));
}

#[test]
fn an_altered_file_is_damage_and_is_mended() {
    let mut scene = with_rows(Kind::Folder);
    scene.once(&WITH_ONE).ok();
    let newest = scene.replica.ltx_keys(0).pop().unwrap();
    let mut altered = scene.replica.get(&newest).unwrap();
    // In the stanza that holds the file's key, where it looks most like a wrong one.
    altered[90] = if altered[90] == b'A' { b'B' } else { b'A' };
    scene.replica.put(&newest, altered);
    let verify = scene.sandbox.sidecar(["verify", &scene.replica.url()]).args(WITH_ONE);
    verify.run().assert_code(1).assert_says("damaged");
    scene.app.step();
    scene.once(&WITH_ONE).ok();
    assert_same_bytes(&scene.app.path, scene.restore(&WITH_ONE, &[]));
}

#[test]
fn turning_it_on_and_changing_the_key_lose_no_point() {
    let mut scene = with_rows(Kind::Folder);
    let mut points = Vec::new();
    let mut keep = |scene: &mut Scene, tag: &'static str, keys: &[&str]| {
        scene.app.step();
        let uploaded = scene.once(keys).ok();
        scene.command(&format!("tag {tag}"), keys).ok();
        points.push((tag, sqlite::rows(&scene.app.path)));
        uploaded
    };
    keep(&mut scene, "plain", &[]);
    assert_refused(scene.command("encrypt", &WITH_ONE), "first start `replicate`");
    assert_refused(scene.command("rollback --db app.db --to plain", &WITH_ONE), "is not encrypted");
    let plain = content_keys(&scene.replica);
    keep(&mut scene, "one", &WITH_ONE).assert_says("stay plain. Retention deletes them");
    scene.command("tag late plain", &WITH_ONE).ok();
    assert_eq!(not_for(&scene.replica, ONE), plain);
    keep(&mut scene, "two", &ONE_TO_TWO).assert_says("stay encrypted for age1uakkx8emul95");

    assert_same_bytes(&scene.app.path, scene.restore(&WITH_TWO, &[]));
    assert_refused(scene.command("query --at one VALUES(1)", &WITH_TWO), WRONG);
    assert_refused(scene.command("tag other one", &WITH_ONE), WRONG);
    assert_refused(scene.once(&WITH_ONE), WRONG);
    scene.command("encrypt --check", &[]).run().assert_code(1).assert_says("plain");
    assert_refused(scene.command("encrypt", &WITH_TWO), WRONG);
    scene.command("encrypt", &ONE_TO_TWO).ok().assert_says("No file here needs age1uakkx8emul95");
    scene.command("encrypt --check", &ONE_TO_TWO[4..]).ok();
    assert_refused(scene.command("encrypt --check", &["--age-recipient", ONE.public]), "not for");

    assert_all_for(&scene.replica, TWO);
    for (tag, rows) in &points {
        sqlite::assert_rows(rows, scene.restore(&WITH_TWO, &["--at", tag]));
    }
    sqlite::assert_rows(&points[0].1, scene.restore(&WITH_TWO, &["-txid", "0000000000000002"]));
    scene.app.step();
    scene.once(&WITH_TWO).ok();
    assert_same_bytes(&scene.app.path, scene.restore(&WITH_TWO, &[]));
}

#[test]
fn what_is_buried_as_encryption_begins_is_tagged_encrypted() {
    let mut scene = with_rows(Kind::Folder);
    scene.once(&[]).ok();
    let (rows, plain) = (sqlite::rows(&scene.app.path), content_keys(&scene.replica));
    scene.app = App::open(scene.sandbox.path("other.db"));
    let bury = scene.sandbox.sidecar(["replicate", "-once", "-allow-bury"]).args(WITH_ONE);
    bury.args(["other.db", &scene.replica.url()]).ok();
    assert_eq!(not_for(&scene.replica, ONE), plain);
    sqlite::assert_rows(&rows, scene.restore(&WITH_ONE, &["--at", "before-bury-0000000000000002"]));
}

#[test]
fn a_config_is_encrypted_as_a_whole_with_the_replicas_that_nothing_writes() {
    let sandbox = sandbox();
    let root = sandbox.backend(Kind::Folder);
    for name in ["live.db", "deleted.db", "retired.db"] {
        App::open(sandbox.path(format!("dir/{name}"))).step();
    }
    let config = |age: &str| {
        let entry = format!("{{dir: dir, pattern: '*.db', replica: {{url: '{}'}}}}", root.url());
        sandbox.write_file("c.yml", format!("{age}\ndbs: [{entry}]"));
        sandbox.sidecar(["replicate", "-once", "-config", "c.yml"]).ok();
    };
    config("");
    root.put("deleted.db/deleted-0000000000000002", "");
    let old = "live.db/generations/0123456789abcdef/snapshots/00000000.snapshot.lz4";
    root.put(old, "plain");
    let file = std::fs::File::open(root.folder().join(old)).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    for name in ["dir/deleted.db", "dir/retired.db"] {
        std::fs::remove_file(sandbox.path(name)).unwrap();
    }
    config(&format!("age: {{identity-files: [one.key], recipients: [{}]}}", ONE.public));

    let encrypt = |flags: &[&str]| sandbox.sidecar(["encrypt", "--config", "c.yml"]).args(flags);
    let first = encrypt(&[]).run();
    first.assert_code(1).assert_says("retired.db: it is not encrypted").assert_says("--no-writer");
    first.assert_says("live.db: 1 files of Litestream 0.3");
    assert_all_for(&root.at("deleted.db"), ONE);
    root.delete(old);
    encrypt(&["--check"]).run().assert_code(1);
    encrypt(&["--no-writer", "--replica", &root.at("retired.db").url()]).ok();
    let check = ["encrypt", "--check", "--age-recipient", ONE.public, "--replica", &root.url()];
    sandbox.sidecar(check).ok().assert_says("Replicas: 3");
    assert_all_for(&root, ONE);
    encrypt(&["--check"]).ok();
    assert_refused(encrypt(&["--check", "--age-recipient", TWO.public]), "not for");
    sandbox.restore(Tool::Ours, &root.at("retired.db"), &WITH_ONE);
}

#[test]
fn a_restore_outlives_the_rewriting_of_its_files() {
    let scene = with_rows(Kind::S3);
    scene.once(&[]).ok();
    scene.once(&WITH_ONE).ok();
    let (proxy, proxied) = scene.replica.proxied();
    let held = proxy.rule(When::download().path("/0009/"), Fault::HoldBefore);
    let restore = scene.sandbox.sidecar(["restore", "-txid", "0000000000000002", "-o", "out.db"]);
    let mut restore = restore.args(WITH_ONE).arg(proxied.url()).spawn();
    held.wait_hit();
    scene.command("encrypt", &WITH_ONE).ok();
    held.release();
    assert!(!restore.wait().assert_ok().stderr.contains("damaged"));
    assert_same_rows(&scene.app.path, scene.sandbox.path("out.db"));
}

#[test]
fn a_running_plain_writer_adds_nothing_once_the_replica_is_encrypted() {
    for frees_its_name in [false, true] {
        let mut scene = with_rows(Kind::Folder);
        // With so short a retention, each upload has a listing beside it.
        let retention = if frees_its_name { "l0-retention: 2ms" } else { "" };
        let settings = format!("{NO_COMPACTION}\n{retention}");
        let old = scene.sandbox.replicate(Tool::Ours, "app.db", &scene.replica, &settings);
        old.ack();
        let (mut heir, url) = (App::open(scene.restore(&[], &[])), scene.replica.url());
        for _ in 0..2 {
            heir.step();
            let once = scene.sandbox.sidecar(["replicate", "-once"]).args(WITH_ONE);
            once.arg(&heir.path).arg(&url).ok();
        }
        let plain = not_for(&scene.replica, ONE);
        if frees_its_name {
            let first = scene.replica.ltx_keys(0).into_iter().find(|key| !plain.contains(key));
            scene.replica.delete(&first.unwrap());
        }
        scene.app.step();
        assert!(old.try_ack(60).is_err());
        old.wait_for_log(MISSING);
        assert_eq!(not_for(&scene.replica, ONE), plain);
    }
}
