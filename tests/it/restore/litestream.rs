//! Each program restores what the other wrote, byte for byte.

use super::*;

/// Grows, shrinks and grows again. Returns each acknowledged TXID with its bytes.
fn history(app: &mut App, mut ack: impl FnMut(&App) -> u64) -> Vec<(u64, Vec<u8>)> {
    let changes: [fn(&mut App); 4] = [
        |app| app.insert(1500),
        App::step,
        |app| app.execute("CREATE TABLE big AS SELECT zeroblob(900000); DROP TABLE big; VACUUM"),
        |app| app.insert(100),
    ];
    let state = |change: fn(&mut App)| {
        change(app);
        (ack(app), sqlite::image(&app.path))
    };
    changes.map(state).into()
}

#[test]
fn each_restores_every_txid_of_the_other() {
    let sandbox = Sandbox::new();
    let cases = [(Kind::Folder, 512), (Kind::S3, 4096), (Kind::Gcs, 65536)];
    for (kind, page_size) in cases {
        for (writer, reader) in [(Tool::Ours, Tool::Litestream), (Tool::Litestream, Tool::Ours)] {
            let replica = sandbox.backend(kind);
            let pragmas = format!("PRAGMA page_size = {page_size}; PRAGMA wal_autocheckpoint = 0");
            let mut app = App::open_with(sandbox.fresh_path(".db"), &pragmas);
            let settings = format!("    min-checkpoint-page-count: 100000\n{NO_MAINTENANCE}");
            let mut replicator = sandbox.replicate(writer, &app.path, &replica, &settings);
            let states = history(&mut app, |_| replicator.ack());
            replicator.stop().assert_ok();
            for (txid, bytes) in states {
                let restored = sandbox.restore(reader, &replica, &["-txid", &hex(txid)]);
                assert!(fs::read(restored).unwrap() == bytes, "{kind:?}, {writer:?}, TXID {txid}");
            }
        }
    }
}

#[test]
fn a_replica_by_old_litestream_restores_and_is_continued() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("app.db"));
    let states = history(&mut app, |app| {
        replicate_once(&sandbox, Tool::OldLitestream, app, &replica, &[]);
        replica.ltx_keys(0).len() as u64
    });
    let first_record = &replica.get(&replica.ltx_keys(0)[0]).unwrap()[100..110];
    assert_eq!(first_record, b"\0\0\0\x01\0\0\x04\x22\x4d\x18", "its pages are LZ4 frames");
    for (txid, _) in states {
        let [ours, theirs] = [Tool::Ours, Tool::OldLitestream]
            .map(|tool| sandbox.restore(tool, &replica, &["-txid", &hex(txid)]));
        assert_same_bytes(theirs, ours);
    }
    sandbox.assert_restores(&app.path, &replica);

    app.step();
    replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    sandbox.assert_restores(&app.path, &replica);
    sandbox.sidecar(["verify", "--db"]).arg(&app.path).arg(replica.url()).ok();
}
