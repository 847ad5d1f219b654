//! Real Litestream reads and continues what we write, and the reverse.

use std::path::PathBuf;

use crate::support::*;

/// Restores the head as swamp does: the newest head record names a lineage and a TXID.
fn restore_head_with_litestream(sandbox: &Sandbox, datastore: &Backend) -> PathBuf {
    let records = datastore.at("_control/lineage");
    let head = records
        .get_json(&records.keys().into_iter().rfind(|key| key.contains("/head-")).expect("a head"));
    let replica = datastore.at(&format!("_litestream/{:012}", head["fence"].as_u64().unwrap()));
    sandbox.restore(Tool::Litestream, &replica, &["-txid", head["txid"].as_str().unwrap()])
}

#[test]
fn litestream_restores_every_published_head() {
    for kind in Kind::ALL {
        let sandbox = Sandbox::new();
        let datastore = sandbox.backend(kind);
        let change = "create table if not exists t(x);
                      update t set x = randomblob(900) where rowid % 3 = 0;
                      insert into t values (randomblob(900)), (randomblob(9000)), (randomblob(90))";
        for db in ["a/commits.db", "a/commits.db", "b/commits.db", "b/commits.db", "a/commits.db"] {
            sandbox.write_sql(db, &datastore, change).ok();
            assert_same_bytes(sandbox.path(db), restore_head_with_litestream(&sandbox, &datastore));
        }
    }
}

/// Each tool in turn takes the database and the replica from the one before; both restore after each.
fn hand_over(kind: Kind, tools: [Tool; 4]) {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(kind);
    // Litestream's replica does not survive the application's own checkpoints.
    let mut app = App::open_with(sandbox.path("app.db"), "PRAGMA wal_autocheckpoint = 0");
    app.grow_to(300_000);
    let mut last_txid = 0;
    for tool in tools {
        let mut replicator = sandbox.replicate(tool, &app.path, &replica, "");
        for _ in 0..3 {
            app.step();
            let txid = replicator.ack();
            assert!(txid > last_txid, "{tool:?} acknowledged {txid} after {last_txid}");
            last_txid = txid;
        }
        replicator.stop().assert_ok();
        let [ours, theirs] =
            [Tool::Ours, Tool::Litestream].map(|tool| sandbox.restore(tool, &replica, &[]));
        assert_same_bytes(&theirs, &ours);
        assert_same_rows(&app.path, &ours);
        // The next one finds a commit that nobody has shipped.
        app.step();
    }
}

#[test]
fn each_takes_over_from_the_other_and_back_starting_with_ours() {
    for kind in Kind::ALL {
        hand_over(kind, [Tool::Ours, Tool::Litestream, Tool::Ours, Tool::Litestream]);
    }
}

#[test]
fn each_takes_over_from_the_other_and_back_starting_with_litestream() {
    for kind in Kind::ALL {
        hand_over(kind, [Tool::Litestream, Tool::Ours, Tool::Litestream, Tool::Ours]);
    }
}

#[test]
fn each_continues_on_a_new_machine_from_the_others_restore() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let mut db = sandbox.path("first.db");
    for (tool, next) in [(Tool::Litestream, Tool::Ours), (Tool::Ours, Tool::Litestream)].repeat(2) {
        let mut app = App::open_with(&db, "PRAGMA wal_autocheckpoint = 0");
        let mut replicator = sandbox.replicate(tool, &db, &replica, "");
        for _ in 0..2 {
            app.step();
            replicator.ack();
        }
        replicator.stop().assert_ok();
        db = sandbox.restore(tool, &replica, &[]);
        assert_same_rows(&app.path, &db);
        assert_same_rows(&app.path, sandbox.restore(next, &replica, &[]));
    }
}
