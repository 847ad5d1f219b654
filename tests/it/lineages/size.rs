//! A change of checkout reads and writes what has changed, and still notices any change.
//!
//! Linux counts the bytes that a process reads and writes.

use std::os::unix::fs::FileExt;

use super::*;

const BYTES: u64 = 12_000_000;
/// Besides the changed pages there are the page table, the records and the program's start.
const MOVED_MAX: u64 = BYTES / 8;

/// The more of the bytes read and written, from the text of `/proc/PID/io`.
fn moved(io: &str) -> u64 {
    let counts = io.lines().filter_map(|line| line.split_once("char: ")?.1.parse().ok());
    counts.max().expect("rchar and wchar")
}

/// Runs `script` in a turn, and checks what the `write` until then and its new sidecar have moved.
#[track_caller]
fn cheap_turn(sb: &Sandbox, checkout: &str, datastore: &Backend, script: &str) {
    let script = format!("cat /proc/$PPID/io && {script} >&2");
    let write = sb.on_copy("write", db(checkout), datastore).args(["--", "sh", "-c", &script]);
    let by_write = moved(&write.arg(Tool::Ours.path()).ok().stdout);
    let pid = sb.sidecar_pid(db(checkout)).unwrap();
    let by_sidecar = moved(&fs::read_to_string(format!("/proc/{pid}/io")).unwrap());
    assert!(by_write.max(by_sidecar) < MOVED_MAX, "{by_write} and {by_sidecar} bytes");
}

fn cheap_add(sb: &Sandbox, checkout: &str, datastore: &Backend, word: &str) {
    cheap_turn(sb, checkout, datastore, &format!("sqlite3 {} \"{}\"", db(checkout), add_sql(word)));
}

/// Checkouts a and b have copies, and b has written last.
fn two_copies(sb: &Sandbox, bytes: u64) -> Backend {
    let datastore = sb.backend(Kind::Folder);
    App::open(sb.path(db("founder"))).grow_to(bytes);
    add(sb, "founder", &datastore, "0").ok();
    for checkout in ["a", "b"] {
        sb.on_copy("read", db(checkout), &datastore).ok();
    }
    cheap_add(sb, "a", &datastore, "1");
    cheap_add(sb, "b", &datastore, "2");
    datastore
}

#[test]
fn an_untouched_copy_is_not_read_however_its_sidecar_has_ended() {
    let sb = Sandbox::new();
    let datastore = two_copies(&sb, BYTES);
    shut_down(&sb, "b");
    cheap_add(&sb, "a", &datastore, "3");
    signal(sb.sidecar_pid(db("a")).unwrap(), Signal::SIGKILL);
    cheap_add(&sb, "b", &datastore, "4");
    cheap_add(&sb, "a", &datastore, "5");
    shut_down(&sb, "a");
    cheap_add(&sb, "a", &datastore, "6");

    assert_eq!(words(&sb, "new", &datastore), "0 1 2 3 4 5 6");
    assert_same_bytes(sb.path(db("a")), sb.path(db("new")));
    assert_eq!([kept_copies(&sb, "a"), kept_copies(&sb, "b")].concat(), [] as [PathBuf; 0]);
}

#[test]
fn an_untouched_commit_log_is_neither_read_nor_copied() {
    let sb = Sandbox::new();
    let datastore = sb.backend(Kind::Folder);
    sb.on_copy("data put x", db("a"), &datastore).stdin("1").ok();
    // Free pages make it large, and leave it a log with nothing else in it.
    let bloat = format!("CREATE TABLE b AS SELECT randomblob({BYTES}); DROP TABLE b");
    sb.write_sql(db("a"), &datastore, &format!("PRAGMA secure_delete = off; {bloat}")).ok();
    sb.on_copy("read", db("b"), &datastore).ok();
    shut_down(&sb, "a");
    for checkout in ["b", "a", "b"] {
        cheap_turn(
            &sb,
            checkout,
            &datastore,
            &format!("printf {checkout} | \"$0\" data put x --append"),
        );
    }
    assert!(sb.path(db("b")).metadata().unwrap().len() > BYTES);
    assert_eq!(sb.on_copy("data get x", db("new"), &datastore).ok().stdout, "1bab");
}

#[test]
fn a_copy_that_is_open_gets_only_the_pages_that_differ() {
    let sb = Sandbox::new();
    let datastore = two_copies(&sb, BYTES);
    let [idle, reading] = [(); 2].map(|()| App::open(sb.path(db("a"))));
    reading.execute("BEGIN");
    let count = "SELECT count(*) FROM t";
    assert_eq!(reading.number(count), 2);
    cheap_add(&sb, "a", &datastore, "3");
    assert_eq!((reading.number(count), idle.number(count)), (2, 4));
    reading.execute("COMMIT");

    sb.write_sql(db("b"), &datastore, "CREATE TABLE grown AS SELECT zeroblob(50000) AS x").ok();
    cheap_add(&sb, "a", &datastore, "4");
    assert_eq!(reading.number("SELECT length(x) FROM grown"), 50000);
    assert_eq!(words(&sb, "new", &datastore), "0 1 2 3 4");
    assert_same_rows(sb.path(db("a")), sb.path(db("new")));
}

#[test]
fn a_copy_that_was_changed_in_any_way_is_kept_and_never_mixed_into_the_history() {
    let sb = Sandbox::new();
    let datastore = two_copies(&sb, 200_000);
    let path = sb.path(db("a"));
    let edit = "UPDATE records SET body = 'edited' WHERE id = 50";
    let in_the_wal = || {
        sb.command("sqlite3").arg(&path).args([".dbconfig no_ckpt_on_close on", edit]).ok();
    };
    let checkpointed = || drop(sql(&sb, &path, &format!("{edit}; PRAGMA wal_checkpoint")));
    let in_place_under_its_old_time = || {
        let file = fs::File::options().write(true).open(&path).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"edited", 100_000).unwrap();
        file.set_modified(modified).unwrap();
    };
    let changes: [&dyn Fn(); 3] = [&in_the_wal, &checkpointed, &in_place_under_its_old_time];

    let cases = [false, true].into_iter().flat_map(|stops| changes.map(|change| (stops, change)));
    for (case, (stops_sidecar, change)) in cases.enumerate() {
        if stops_sidecar {
            shut_down(&sb, "a");
        }
        change();
        add(&sb, "b", &datastore, "b").ok();
        add(&sb, "a", &datastore, "a").ok().assert_says("they are kept in");
        let kept = kept_copies(&sb, "a");
        assert_eq!(kept.len(), 1, "case {case}");
        assert!(fs::read(&kept[0]).unwrap().windows(6).any(|it| it == b"edited"), "case {case}");
        fs::remove_file(&kept[0]).unwrap();

        sb.on_copy("read", db("b"), &datastore).ok();
        let [a, b] = ["a", "b"].map(|checkout| sqlite::image(sb.path(db(checkout))));
        assert!(a[100..] == b[100..] && !a.windows(6).any(|it| it == b"edited"), "case {case}");
    }
}
