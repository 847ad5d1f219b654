//! Copies that hold more, less or something else than the files beside them say.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn delete_database(sb: &Sandbox, checkout: &str) {
    for suffix in ["", "-wal", "-shm"] {
        let _ = fs::remove_file(sb.path(db(checkout) + suffix));
    }
}

#[test]
fn a_checkouts_own_database_founds_an_empty_datastore_and_is_kept_beside_a_history() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    for checkout in ["a", "b"] {
        sql(&sb, db(checkout), &add_sql(&format!("own-{checkout}")));
    }
    fs::set_permissions(sb.path(db("b")), fs::Permissions::from_mode(0o600)).unwrap();
    add(&sb, "a", &datastore, "one").ok();
    let second = add(&sb, "b", &datastore, "two").ok();
    let kept = &kept_copies(&sb, "b")[0];
    second.assert_says(&kept.to_string_lossy());
    assert_eq!(kept.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(kept_words(&sb, "b"), ["own-b"]);
    assert_eq!(words(&sb, "c", &datastore), "own-a one two");

    let notes = sb.write_file(db("d"), "These notes are no database, but somebody wants them.");
    for verb in ["read", "write"] {
        let refused = sb.on_copy(verb, &notes, &datastore).args(["--", "true"]).run();
        refused.assert_code(1).assert_says("not_a_database");
    }
    assert_eq!(fs::read_dir(sb.dir().join("d")).unwrap().count(), 1);
    assert!(fs::read_to_string(notes).unwrap().ends_with("wants them."));
}

#[test]
fn one_copy_on_two_services_with_one_bucket_and_path_on_minio_and_ministack() {
    let sb = Sandbox::new();
    let (x, other) = (sb.backend(Kind::Minio), sb.backend(Kind::Ministack));
    http::request(other.address(), "PUT", &format!("/{}", x.bucket), &[], b"").unwrap().ok();
    let mut y = other.clone();
    y.bucket = x.bucket.clone();
    for word in ["x1", "x2", "x3"] {
        add(&sb, "a", &x, word).ok();
    }
    add(&sb, "b", &y, "y1").ok();

    // Both are at lineage 1, and the copy's TXID is the higher.
    add(&sb, "a", &y, "y2").ok();
    assert_eq!(kept_words(&sb, "a"), ["x1 x2 x3"]);
    add(&sb, "a", &x, "x4").ok();
    assert_eq!([words(&sb, "c", &x), words(&sb, "d", &y)], ["x1 x2 x3 x4", "y1 y2"]);
}

#[test]
fn a_copy_outlives_its_datastore() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "old").ok();
    assert_eq!(words(&sb, "b", &datastore), "old");
    shut_down(&sb, "a");
    datastore.clear();

    // The same root and a higher lineage: only the marker tells that this is not its successor.
    add(&sb, "c", &datastore, "new").ok();
    add(&sb, "d", &datastore, "newer").ok();
    assert_eq!(words(&sb, "b", &datastore), "new newer");
    assert_eq!(kept_words(&sb, "b"), ["old"]);

    shut_down(&sb, "d");
    datastore.clear();
    add(&sb, "a", &datastore, "refused").run().assert_code(1).assert_says("datastore_empty");
    write_nothing(&sb, "a", &datastore, &["--new-datastore"]).ok();
    add(&sb, "a", &datastore, "again").ok();
    assert_eq!(words(&sb, "e", &datastore), "old again");
}

#[test]
fn commits_that_a_backup_of_the_datastore_lacks_are_kept() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    sb.command("cp").arg("-a").arg(datastore.folder()).arg("backup").ok();
    assert_eq!(words(&sb, "behind", &datastore), "one");
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!(words(&sb, "later", &datastore), "one two");
    shut_down(&sb, "a");
    fs::remove_dir_all(datastore.folder()).unwrap();
    fs::rename(sb.path("backup"), datastore.folder()).unwrap();

    add(&sb, "b", &datastore, "three").ok();
    assert_eq!(words(&sb, "a", &datastore), "one three");
    assert_eq!(kept_words(&sb, "a"), ["one two"]);

    // By now the fences are past those that the backup lacks, and lineage 1 is long collected.
    for checkout in ["c", "b"] {
        add(&sb, checkout, &datastore, checkout).ok();
    }
    for checkout in ["later", "behind"] {
        assert_eq!(words(&sb, checkout, &datastore), "one three c b");
    }
    assert_eq!(kept_words(&sb, "later"), ["one two"]);
    assert_eq!(kept_words(&sb, "behind"), [""; 0]);
}

#[test]
fn a_turn_whose_lock_is_deleted_acknowledges_nothing() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    let mut turn = hold(sb.on_copy("write", db("a"), &datastore));
    sql(&sb, db("a"), &add_sql("two"));
    fs::remove_dir_all(sb.path("a/.app.db-replication")).unwrap();
    assert_eq!(words(&sb, "a", &datastore), "one", "a restore under the turn");

    turn.close_stdin();
    turn.wait().assert_code(75).assert_says("moved or deleted during the turn");
    assert_eq!(kept_words(&sb, "a"), ["one two"]);
}

#[test]
fn a_file_in_the_copys_place_does_not_replace_the_history() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    delete_database(&sb, "a");
    add(&sb, "a", &datastore, "two").ok();

    delete_database(&sb, "a");
    sql(&sb, db("a"), &add_sql("stray"));
    add(&sb, "a", &datastore, "three").ok();
    assert_eq!(words(&sb, "b", &datastore), "one two three");
    assert_eq!(kept_words(&sb, "a"), ["stray"]);
}

#[test]
fn uploads_past_the_head_stay_invisible_and_are_not_built_on() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    sql(&sb, db("a"), &add_sql("unpublished"));
    shut_down(&sb, "a");
    let newest = sb.restore(Tool::Ours, &replica(&datastore, 1), &[]);
    assert_eq!(sql(&sb, newest, LIST_SQL), "one unpublished");
    replica(&datastore, 1).put("ltx/2/.swamp-sidecar-killed.tmp", "half an upload");

    delete_database(&sb, "a");
    assert_eq!(words(&sb, "a", &datastore), "one");
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!(words(&sb, "b", &datastore), "one two");
    assert_eq!(exported(&sb, &datastore, "1"), "one unpublished");
    operate(&sb, "lineage drop 1", &datastore).ok();
    assert_eq!(lineages(&datastore), [2]);
}

#[test]
fn commits_under_a_head_that_the_successor_missed_are_kept() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &via, "one").ok();
    let head = proxy.rule(When::upload().path("head-"), Fault::HoldBefore);
    let mut zombie = add(&sb, "a", &via, "late").spawn();
    head.wait_hit();
    zombie.signal(Signal::SIGSTOP);
    operate(&sb, "lease release", &datastore).ok();
    let mut successor = hold(sb.on_copy("write", db("b"), &datastore));
    head.release();
    zombie.signal(Signal::SIGCONT);
    zombie.wait().assert_code(1).assert_says("a later writer may not have seen them");

    sql(&sb, db("b"), &add_sql("two"));
    successor.close_stdin();
    successor.wait().assert_ok();
    assert_eq!(words(&sb, "a", &via), "one two");
    assert_eq!(kept_words(&sb, "a"), ["one late"]);
}

#[test]
fn a_reader_whose_lineage_is_collected_reads_its_successor() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "0", &datastore, "0").ok();
    let mut all = "0".to_owned();
    for (number, part) in (1..).zip(["head-", "_litestream/", ".ltx"]) {
        let rule = proxy.rule(When::method("GET").path(part), Fault::HoldBefore);
        let mut reader = sb.read_sql(db(&format!("reader-{number}")), &via, LIST_SQL).spawn();
        rule.wait_hit();
        reader.signal(Signal::SIGSTOP);
        add(&sb, &(number % 2).to_string(), &datastore, &number.to_string()).ok();
        wait_for_lineages(&datastore, &[number + 1]);
        drop(rule);
        reader.signal(Signal::SIGCONT);
        all += &format!(" {number}");
        assert_eq!(reader.wait().assert_ok().stdout.trim(), all);
    }
}

#[test]
fn a_reader_that_compares_its_copy_with_a_collected_head_reads_the_successor() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &datastore, "one").ok();
    sb.read_sql(db("reader"), &datastore, LIST_SQL).ok();
    sql(&sb, db("reader"), "CREATE TABLE gone(x); DROP TABLE gone");

    let rule = proxy.rule(When::method("GET").path("_litestream/"), Fault::HoldBefore);
    let mut reader = sb.read_sql(db("reader"), &via, LIST_SQL).spawn();
    rule.wait_hit();
    reader.signal(Signal::SIGSTOP);
    add(&sb, "b", &datastore, "two").ok();
    wait_for_lineages(&datastore, &[2]);
    drop(rule);
    reader.signal(Signal::SIGCONT);
    assert_eq!(reader.wait().assert_ok().stdout.trim(), "one two");
}

#[test]
fn a_slow_reader_never_installs_a_head_older_than_the_copy() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    add(&sb, "a", &datastore, "one").ok();
    let rule = proxy.rule(When::download().path("head-"), Fault::HoldAfter);
    let mut reader = sb.read_sql(db("b"), &via, LIST_SQL).spawn();
    rule.wait_hit();
    reader.signal(Signal::SIGSTOP);
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!(words(&sb, "b", &datastore), "one two");
    drop(rule);
    reader.signal(Signal::SIGCONT);
    assert_eq!(reader.wait().assert_ok().stdout.trim(), "one two");
}

#[test]
fn a_plain_database_is_restored_exactly_or_not_at_all() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    assert_eq!(words(&sb, "b", &datastore), "one");
    add(&sb, "a", &datastore, "two").ok();
    shut_down(&sb, "a");
    let files = replica(&datastore, 1);
    let assert_unrestorable = || {
        for (verb, checkout) in [("read", "b"), ("write", "b"), ("read", "new")] {
            let failed =
                sb.on_copy(verb, db(checkout), &datastore).args(["--", "echo", "ran"]).run();
            failed.assert_code(1).assert_says("datastore_v3_restore_failed");
            assert_eq!(failed.stdout, "");
        }
    };
    // Only an earlier state is left, and then only a later one.
    files.delete(files.ltx_keys(0).last().unwrap());
    files.ltx_keys(1).iter().for_each(|key| files.delete(key));
    assert_unrestorable();
    for word in ["much", "later"] {
        sql(&sb, db("other"), &add_sql(word));
        sb.sidecar([
            "replicate",
            "-once",
            "-force-snapshot",
            "-allow-bury",
            &db("other"),
            &files.url(),
        ])
        .ok();
    }
    let latest = files.ltx_keys(9).pop().unwrap();
    files.keys().iter().filter(|key| **key != latest).for_each(|key| files.delete(key));
    assert_eq!(sql(&sb, sb.restore(Tool::Ours, &files, &[]), LIST_SQL), "much later");
    assert_unrestorable();
    assert_eq!(sql(&sb, db("b"), LIST_SQL), "one");

    // The checkout that still has the state mends the datastore by writing.
    add(&sb, "a", &datastore, "three").ok();
    assert_eq!(words(&sb, "b", &datastore), "one two three");
}

#[test]
fn a_new_page_size_or_a_broken_replica_starts_a_lineage_from_an_image() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    sql(&sb, db("a"), "PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM");
    add(&sb, "a", &datastore, "two").ok();
    assert_eq!((words(&sb, "b", &datastore), lineages(&datastore)), ("one two".into(), vec![3]));
    assert_eq!(sql(&sb, db("b"), "PRAGMA page_size"), "512");

    shut_down(&sb, "a");
    let files = replica(&datastore, 3);
    let image = &files.ltx_keys(9)[0];
    let mut bytes = files.get(image).unwrap();
    bytes[150] ^= 1;
    files.put(image, bytes);
    let verdict =
        r#"{"lineageFence":3,"txid":2,"checkedAt":"2026-10-28T12:00:00.000Z","ok":false}"#;
    sb.write_file("a/.app.db-replication/replica-verify.json", verdict);
    add(&sb, "a", &datastore, "three").ok();
    assert_eq!(
        (words(&sb, "c", &datastore), lineages(&datastore)),
        ("one two three".into(), vec![4])
    );
}

#[test]
fn a_store_that_refuses_to_copy_gets_an_image() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    let copying = When::matching(|request| request.header("x-amz-copy-source").is_some());
    let refusal = proxy.rule(copying, Fault::Status(403));
    add(&sb, "a", &via, "one").ok();
    add(&sb, "b", &via, "two").ok();
    assert!(refusal.hits() > 0);
    assert_eq!(words(&sb, "c", &datastore), "one two");
    wait_for_lineages(&datastore, &[2]);
}

#[test]
fn a_lineage_whose_confirmation_is_torn_is_not_continued() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    add(&sb, "a", &datastore, "one").ok();
    shut_down(&sb, "a");
    let mut first = datastore.keys();
    first.retain(|key| key.contains("/000000000001/"));
    let first: Vec<_> = first.iter().map(|key| (key, datastore.get(key).unwrap())).collect();
    add(&sb, "b", &datastore, "two").ok();
    // As a writer leaves it that dies between creating the file and filling it.
    datastore.put(&record(2, "confirmed"), "");
    first.into_iter().for_each(|(key, bytes)| datastore.put(key, bytes));

    add(&sb, "b", &datastore, "three").ok();
    assert_eq!(words(&sb, "c", &datastore), "one two three");
}

#[test]
fn a_first_read_goes_on_from_where_it_was_when_its_lineage_is_collected() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::S3);
    let (proxy, via) = datastore.proxied();
    // Before the first turn, so that it is all in the snapshot.
    sql(&sb, db("a"), "CREATE TABLE big AS SELECT randomblob(10000000)");
    write_nothing(&sb, "a", &datastore, &[]).ok();
    add(&sb, "b", &datastore, "0").ok();

    // Twice, the rest of the snapshot is asked for only after its lineage has gone.
    let rest_of = |lineage: u64| {
        let is_later_part = |it: &Request| it.header("range").is_some_and(|it| !it.contains("=0-"));
        let parts = When::matching(is_later_part).path(&format!("{lineage:012}/0009/"));
        proxy.rule(parts, Fault::HoldBefore)
    };
    let held = [2, 3].map(rest_of);
    let mut reader = sb.read_sql(db("slow"), &via, LIST_SQL).spawn();
    for (rule, (checkout, lineage)) in held.into_iter().zip([("a", 3), ("b", 4)]) {
        rule.wait_hit();
        wait_until("the first part", || proxy.traffic().bytes_down > 4_000_000);
        add(&sb, checkout, &datastore, "later").ok();
        wait_until("the collection", || lineages(&datastore) == [lineage]);
    }
    assert_eq!(reader.wait().assert_ok().stdout.trim(), "0");
    assert_eq!(words(&sb, "slow", &via), "0 later later");
    let fetched = proxy.traffic().bytes_down;
    assert!(fetched < 10_500_000, "{fetched} bytes");
    assert_same_rows(sb.path(db("b")), sb.path(db("slow")));
}
