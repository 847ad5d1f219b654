//! `query`.

use std::path::PathBuf;

use super::*;

#[test]
fn it_prints_what_the_sqlite3_shell_prints() {
    let scene = Scene::new(Kind::Folder);
    scene.upload(
        "CREATE TABLE t(n, \"a b\"); INSERT INTO t VALUES (1, 'plain'), (-2.5, 'a,b'), (NULL, ''),
         (1e100, 'say \"hi\"'), (3.0, 'two\nlines'), (9223372036854775807, 'é'), (0, '-5')",
    );
    let (sql, copy) =
        ("-- all\nselect * from t; select count(*) from t -- done", scene.restore_at("latest"));
    let shell = |flags: &[&str], sql| {
        scene.sandbox.command("sqlite3").args(flags).arg(&copy).stdin(sql).ok()
    };
    for flags in [&[][..], &["--header"], &["--csv"], &["--csv", "--header"]] {
        let expected = shell(flags, sql).stdout.replace("\r\n", "\n");
        assert_eq!(scene.command("query", flags).arg(sql).ok().stdout, expected, "{flags:?}");
    }
    let sql = "select * from t";
    assert_eq!(
        scene.command("query", &["--json", sql]).ok().json(),
        shell(&["--json"], sql).json()
    );
    assert_eq!(scene.command("query", &["--json", "select 1 where 0"]).ok().stdout, "[]\n");

    let formula = scene.command("query", &["--csv", "select '=1+1', -1"]).ok();
    assert_eq!(formula.stdout, "\"'=1+1\",-1\n");
    assert!(formula.stderr.contains("apostrophe"));
}

#[test]
fn sql_that_writes_or_is_wrong_runs_no_statement() {
    let scene = Scene::new(Kind::Folder);
    scene.upload("INSERT INTO notes VALUES (1, 'a')");
    let before = scene.replica.listing();
    let cases = [
        ("select 1; delete from notes", 2, "sql_not_read_only"),
        ("with x as (select 1) insert into notes select 2, 'b' from x", 2, "sql_not_read_only"),
        ("pragma user_version = 4", 2, "sql_not_read_only"),
        ("vacuum into 'out.db'", 2, "sql_not_read_only"),
        ("attach 'file:app.db?vfs=unix' as other", 1, "sql_failed"),
        ("select 1; select * from nots", 1, "no such table: nots"),
        ("selct 1", 1, "syntax error"),
        (" ", 2, "no statement"),
    ];
    for (sql, status, cause) in cases {
        for command in [scene.command("query", &[sql]), scene.command("history", &["--sql", sql])] {
            assert_eq!(command.run().assert_code(status).assert_says(cause).stdout, "");
        }
    }
    assert!(scene.replica.listing() == before && !scene.sandbox.path("out.db").exists());
}

#[test]
fn a_look_up_fetches_little_and_a_scan_takes_few_requests() {
    let mut scene = Scene::new(Kind::S3);
    scene.app.grow_to(20_000_000);
    scene.upload("");
    scene.app.update(100);
    scene.upload("");
    let stored: u64 = scene.replica.sizes().values().sum();
    let (proxy, replica) = scene.replica.proxied();
    let cost = |sql: &str| {
        let answer = scene.sandbox.sidecar(["query", "--replica", &replica.url(), sql]).ok().stdout;
        assert_eq!(answer, format!("{}\n", scene.app.number(sql)), "{sql}");
        let traffic = proxy.take_traffic();
        assert_eq!(traffic.count(Request::is_write), 0);
        (traffic.requests.len(), traffic.bytes())
    };
    let key = "(select key from records where id = 7777)";
    let (_, bytes) = cost(&format!("select sum(length(body)) from records where key = {key}"));
    assert!(bytes < 400_000, "{bytes} bytes");
    let scans = [
        "select sum(unicode(substr(body, 200))) from records",
        "select count(*) from records indexed by records_by_key where key > ''",
        "select sum(length(body)) from (select body from records order by key desc limit 99999)",
        // Too large for SQLite's memory, so it takes a temporary file.
        "select count(*) from (select distinct body from records)",
    ];
    for sql in scans {
        let (requests, bytes) = cost(sql);
        assert!(requests < 200 && bytes < stored * 11 / 10, "{sql}: {requests}, {bytes} bytes");
    }
}

#[test]
fn a_failed_read_is_the_error_of_the_store_and_never_a_short_result() {
    let mut scene = Scene::new(Kind::S3);
    scene.app.grow_to(1_000_000);
    scene.upload("");
    let (proxy, replica) = scene.replica.proxied();
    let is_of_the_middle = |request: &Request| {
        let range = request.header("range").unwrap_or_default();
        let ends: Vec<u64> = range.split(['=', '-']).flat_map(str::parse).collect();
        matches!(ends[..], [first, last] if (first..=last).contains(&300_000))
    };
    let _denied = proxy.rule(When::matching(is_of_the_middle), Fault::Status(403));
    for sql in ["select sum(length(body)) from records", "pragma integrity_check"] {
        let failed = scene.sandbox.sidecar(["query", "--replica", &replica.url(), sql]).run();
        assert_eq!(failed.assert_code(1).assert_says("bucket_access_denied").stdout, "");
    }
}

fn reads_the_replica_of(litestream: PathBuf) {
    let mut scene = Scene::new(Kind::Folder);
    scene.app.grow_to(300_000);
    let mut daemon = scene
        .sandbox
        .command(litestream)
        .args(["replicate", "app.db", &scene.replica.url()])
        .spawn();
    wait_until("the first upload", || !scene.replica.ltx_keys(0).is_empty());
    scene.app.step();
    let sql = "select sum(unicode(substr(body, 200)) + id) from records";
    let expected = format!("{}\n", scene.app.number(sql));
    wait_until("the last commit", || scene.command("query", &[sql]).ok().stdout == expected);
    daemon.stop();
    assert_eq!(scene.command("query", &["pragma integrity_check"]).ok().stdout, "ok\n");
    assert_eq!(scene.points(&[])[0]["author"], "litestream");
}

#[test]
fn it_reads_what_litestream_wrote() {
    reads_the_replica_of(peers::litestream());
}

#[test]
fn it_reads_what_old_litestream_wrote() {
    reads_the_replica_of(peers::old_litestream());
}

#[test]
fn it_reads_the_smallest_and_largest_pages_and_utf16() {
    for pragmas in
        ["PRAGMA page_size = 512; PRAGMA encoding = 'UTF-16be'", "PRAGMA page_size = 65536"]
    {
        let mut scene = Scene::new(Kind::Folder);
        scene.app = App::open_with(scene.sandbox.path("other.db"), pragmas);
        scene.app.insert(300);
        scene.upload("INSERT INTO notes VALUES (1, 'é')");
        let read = scene.command("query", &["pragma integrity_check; select body from notes"]).ok();
        assert_eq!(read.stdout, "ok\né\n");
    }
}
