//! Faults of a replica, as a restore meets them.

use jiff::Timestamp;

use super::*;

struct Point {
    txid: u64,
    rows: sqlite::Rows,
    acked: Timestamp,
}

/// Ten steps, of which the first six are merged and gone from level 0, and the rest are not.
fn compacted_history(sandbox: &Sandbox, replica: &Backend) -> Vec<Point> {
    let mut app = App::open(sandbox.path("app.db"));
    let mut points: Vec<Point> = Vec::new();
    for (steps, settings) in [(6, NO_MAINTENANCE), (0, HASTY_MAINTENANCE), (4, NO_MAINTENANCE)] {
        let mut replicator = sandbox.replicate(Tool::Ours, &app.path, replica, settings);
        for _ in 0..steps {
            // Times are stored in milliseconds.
            let last = points.last().map(|point| point.acked.as_millisecond());
            wait_until("the next millisecond", || Some(Timestamp::now().as_millisecond()) > last);
            app.step();
            let txid = replicator.ack();
            points.push(Point { txid, rows: sqlite::rows(&app.path), acked: Timestamp::now() });
        }
        if steps == 0 {
            wait_until("level 0 to expire", || replica.ltx_keys(0).len() == 1);
        }
        replicator.stop().assert_ok();
    }
    points
}

#[test]
fn acked_txid_after_compaction() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let points = compacted_history(&sandbox, &replica);
    let mut refused = 0;
    for (step, point) in points.iter().enumerate() {
        let output = sandbox.fresh_path(".db");
        let run = restore(&sandbox, &replica, &output, &["-txid", &hex(point.txid)]).run();
        if step >= 5 || run.code() == Some(0) {
            run.assert_ok();
            sqlite::assert_rows(&point.rows, &output);
        } else {
            run.assert_code(1).assert_says("no matching backup files available");
            run.assert_says("nearest restorable points are").assert_says(&hex(points[5].txid));
            assert!(!output.exists());
            refused += 1;
        }
    }
    assert!(refused > 0, "nothing was compacted");
}

#[test]
fn time_between_restore_points() {
    let sandbox = Sandbox::new();
    // A listing of S3 does not have the times of capture.
    let replica = sandbox.backend(Kind::S3);
    let points = compacted_history(&sandbox, &replica);
    for (step, point) in points.iter().enumerate() {
        let output = sandbox.fresh_path(".db");
        let run = restore(
            &sandbox,
            &replica,
            &output,
            &["-json", "-timestamp", &point.acked.to_string()],
        )
        .ok();
        let reached = run.json()["txid"].as_str().unwrap().to_owned();
        run.assert_says(&format!("Restored TXID {reached}, captured at"));
        assert!(reached <= hex(point.txid) && (step < 5 || reached == hex(point.txid)), "{run}");
        if let Some(state) = points.iter().find(|point| hex(point.txid) == reached) {
            sqlite::assert_rows(&state.rows, &output);
        }
    }
}

#[test]
fn broken_replica_taken_for_none() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("app.db"));
    for _ in 0..4 {
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
    }
    let output = sandbox.path("out/o");
    let attempt = || restore(&sandbox, &replica, &output, &["-if-replica-exists"]).run();

    replica.delete(&replica.ltx_keys(0)[1]);
    attempt().assert_code(1).assert_says("non-contiguous ltx files: have up to 0000000000000002");
    replica.delete(&replica.ltx_keys(9)[0]);
    attempt().assert_code(1).assert_says("0000000000000001-0000000000000001 are missing");
    replica.clear();
    attempt().assert_ok().assert_says("no matching backups found");
    assert!(beside(&output).is_empty());
}

#[test]
fn cleanup_during_a_restore() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::S3);
    let (proxy, slow) = replica.proxied();
    let mut app = App::open(sandbox.path("app.db"));
    for ending in ["replaced", "deleted", "interrupted"] {
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
        let (output, inputs) = (sandbox.path(format!("{ending}/o")), replica.keys());
        let hold = proxy.rule(When::download(), Fault::HoldBefore);
        let mut restoring = restore(&sandbox, &slow, &output, &[]).spawn();
        hold.wait_hit();
        match ending {
            "replaced" => {
                app.step();
                replicate_once(&sandbox, Tool::Ours, &app, &replica, &["-force-snapshot"]);
                inputs.iter().for_each(|key| replica.delete(key));
            }
            "deleted" => replica.clear(),
            _ => drop(restoring.stop()),
        }
        drop(hold);
        if ending == "replaced" {
            restoring.wait().assert_ok();
            assert_same_bytes(&app.path, &output);
        } else {
            restoring.wait().assert_code(1);
            assert!(beside(&output).is_empty(), "{ending}");
        }
    }
}

#[test]
fn damaged_file() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("app.db"));
    for flags in [&[][..], &[], &["-force-snapshot"], &[]] {
        app.step();
        replicate_once(&sandbox, Tool::Ours, &app, &replica, flags);
    }
    let (snapshot, increments) = (replica.ltx_keys(9).pop().unwrap(), replica.ltx_keys(0));
    let damages: [fn(&mut Vec<u8>); 5] = [
        |file| file[40] ^= 1,
        |file| file[85] ^= 1,
        |file| file[150..170].fill(0x55),
        |file| file.truncate(file.len() / 2),
        Vec::clear,
    ];
    // The snapshot has a way around it, the newest increment none, and an older one is not needed.
    for (key, restores, finding) in [
        (&snapshot, true, "replica_broken"),
        (increments.last().unwrap(), false, "replica_broken"),
        (&increments[1], true, "replica_has_damaged_files"),
    ] {
        let sound = replica.get(key).unwrap();
        for damage in damages {
            let mut file = sound.clone();
            damage(&mut file);
            replica.put(key, file);
            let name = key.rsplit('/').next().unwrap();
            let output = sandbox.fresh_path("/o");
            let run = restore(&sandbox, &replica, &output, &[]).run();
            if restores {
                run.assert_ok();
                assert_same_bytes(&app.path, &output);
            } else {
                run.assert_code(1).assert_says(name);
                assert!(beside(&output).is_empty());
            }
            let run = sandbox.sidecar(["verify", &replica.url()]).run();
            run.assert_code(1).assert_says(name).assert_says(finding);
        }
        replica.put(key, sound);
    }
}

#[test]
fn a_signal_during_the_install_does_not_make_a_failure_of_a_change() {
    let sandbox = Sandbox::new();
    let (app, replica) = replicated(&sandbox, Kind::Folder);
    let output = sandbox.path("other.db");
    let writer = App::open(&output);
    writer.execute("BEGIN IMMEDIATE");

    let flags = ["-force", "-integrity-check", "quick"];
    let mut restoring = restore(&sandbox, &replica, &output, &flags).spawn();
    restoring.wait_for_log("integrity check passed");
    restoring.signal(Signal::SIGINT);
    writer.execute("COMMIT");
    restoring.wait().assert_ok();
    assert_same_rows(&app.path, &output);
}
