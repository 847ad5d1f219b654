//! Lost and damaged files.

use std::io::Read;

use lz4_flex::frame::FrameDecoder;

use super::*;

const FRAME_BYTES: usize = 24 + 4096;

fn rewrite(replica: &Backend, key: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut content = Vec::new();
    FrameDecoder::new(&replica.get(key).unwrap()[..]).read_to_end(&mut content).unwrap();
    change(&mut content);
    replica.put(key, compressed(&content));
}

#[test]
fn the_loss_of_any_file_but_the_last_is_an_error() {
    let sandbox = Sandbox::new();
    let Old { replica, .. } = Old::written(&sandbox);
    let mut keys = replica.keys();
    keys.pop();
    for key in keys {
        let content = replica.get(&key).unwrap();
        replica.delete(&key);
        let words = if key.contains("snapshot") { "has no snapshot" } else { "missing WAL" };
        assert_fails(&sandbox, &replica, &["-if-replica-exists"], words);
        replica.put(&key, content);
    }
}

#[test]
fn the_error_for_a_lost_segment_names_the_last_state_that_restores() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let (rows, last) = &states[1];
    replica.delete(segments(&replica).iter().find(|&key| key > last).unwrap());
    let (run, _) = restore(&sandbox, &replica, &[]);
    let point = run.stderr.split_once("`restore -at ").unwrap().1.split_once('`').unwrap().0;
    assert_gives(&sandbox, &replica, &["-at", point], rows);
}

#[test]
fn a_lost_end_of_an_index_that_only_sqlite_can_notice_is_an_error() {
    let sandbox = Sandbox::new();
    let Old { mut app, replica, config, .. } = Old::new(&sandbox, Kind::Folder, "");
    app.insert(FRAMES_OF_AN_INDEX * 5);
    app.execute("CREATE TABLE t (k, v); CREATE INDEX t_by_k ON t (k); INSERT INTO t VALUES (1, 1)");
    app.checkpoint("TRUNCATE");
    let writer = Writer::start(&sandbox, &config, &app);
    // No page is added, and the table's page is written again while that of its index is not.
    writer.end_index(&mut app, &replica, |app| {
        app.execute("BEGIN; UPDATE t SET k = 2; UPDATE records SET body = upper(body); COMMIT")
    });
    writer.after(&mut app, |app| app.execute("UPDATE t SET v = 2"));
    writer.stop();
    replica.delete(litestream03::segments(&replica).into_values().next().unwrap().last().unwrap());

    assert_fails(&sandbox, &replica, &[], "missing from index t_by_k");
    sandbox.sidecar(["verify", &replica.url()]).run().assert_code(1).assert_says("broken");
    let query = sandbox.sidecar(["query", "--replica", &replica.url(), "SELECT * FROM t"]);
    query.run().assert_code(1).assert_says("may be lost");
    let unchecked = sandbox.restore(Tool::Ours, &replica, &["-integrity-check", "none"]);
    assert_ne!(sqlite::query(unchecked, "PRAGMA integrity_check"), [["ok".to_owned().into()]]);
}

#[test]
fn a_damaged_file_is_named() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let (snapshot, segment) = (&replica.keys()[0], &states[1].1);
    for key in [snapshot, segment] {
        let whole = replica.get(key).unwrap();
        let mut flipped = whole.clone();
        *flipped.last_mut().unwrap() ^= 1;
        let (without_end, longer) = (&whole[..whole.len() - 8], [&whole[..], b"\n"].concat());
        for content in [&flipped[..], without_end, &longer, b"", b"version https://git-lfs"] {
            replica.put(key, content);
            assert_fails(&sandbox, &replica, &[], key);
        }
        replica.put(key, whole);
    }
    rewrite(&replica, segment, |frames| frames[100] ^= 1);
    assert_fails(&sandbox, &replica, &[], "checksum of a frame");
}

#[test]
fn half_a_transaction_is_left_out_at_the_end_and_is_a_loss_before_it() {
    let sandbox = Sandbox::new();
    let Old { replica, states, .. } = Old::written(&sandbox);
    let cut = |key: &str| rewrite(&replica, key, |it| it.truncate(it.len() - FRAME_BYTES));
    let mut indexes: Vec<_> = litestream03::segments(&replica).into_values().collect();
    indexes.pop().unwrap().iter().for_each(|key| replica.delete(key));
    cut(indexes[1].last().unwrap());
    assert_gives(&sandbox, &replica, &[], &states[1].0);
    cut(indexes[0].last().unwrap());
    assert_fails(&sandbox, &replica, &[], "ends within a transaction");
}

#[test]
fn a_later_snapshot_spares_earlier_segments_and_those_stand_in_for_it() {
    let sandbox = Sandbox::new();
    let Old { app, replica, states, .. } = Old::written(&sandbox);
    let snapshot = replica.keys()[0].replace("00000000.snapshot", "00000002.snapshot");
    replica.put(&snapshot, "damaged");
    sandbox.assert_restores(&app.path, &replica);

    let image = sqlite::image(sandbox.restore(Tool::Ours, &replica, &["-index", "1"]));
    replica.put(&snapshot, compressed(&image));
    replica.delete(&states[0].1);
    sandbox.assert_restores(&app.path, &replica);
}
