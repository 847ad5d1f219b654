//! The sidecar's own verification of its replica.

use std::fs;

use super::fixture::Checkout;
use crate::support::*;

#[test]
fn a_broken_replica_is_found_repaired_and_replaced_with_no_operator() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    a.insert().ok();
    a.local("shutdown").ok();
    sb.set_env("SWAMP_SIDECAR_IDLE_MS", "50");
    let verdict_after_a_sidecar = || {
        let _ = fs::remove_file(a.shared("replica-verify.json"));
        a.shell("true").ok();
        wait_until("the idle exit", || !a.is_locked("supervisor.lock"));
        a.json("replica-verify.json").expect("a verdict")
    };
    let sound = verdict_after_a_sidecar();
    assert_eq!((&sound["ok"], &sound["lineageFence"]), (&true.into(), &1.into()));
    assert_eq!(sound["txid"], a.json("copy.json").unwrap()["txid"]);
    a.local("status").ok().assert_says("sound at");

    let replica = a.store.at("_litestream/000000000001");
    for key in replica.ltx_keys(9) {
        let mut base = replica.get(&key).unwrap();
        base[120] ^= 1;
        replica.put(&key, base);
    }
    let broken = verdict_after_a_sidecar();
    assert!(broken["ok"] == false && broken["error"].is_string(), "{broken}");
    a.local("status").run().assert_code(1).assert_says("replica_broken");
    sb.assert_restores(&a.db, &replica);

    a.insert().ok();
    assert_ne!(a.json("copy.json").unwrap()["lineageFence"], 1);
    assert_eq!(a.published_rows(), 2);
    a.local("status").ok();
}

#[test]
fn neither_a_check_nor_a_shutdown_takes_a_collected_lineage_for_a_broken_one() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let b = Checkout::at(&sb, &a.store, "b/app.db");
    b.insert().ok();
    let stopped = a.local("shutdown").ok();
    assert!(!stopped.stdout.contains("TXID"), "{stopped}");

    let pid = b.pid();
    a.insert().ok();
    wait_until("the exit at its next check", || {
        let _ = fs::remove_file(b.shared("replica-verify.json"));
        !is_running(pid)
    });
    assert!(b.log().contains("superseded") && !b.log().contains("broken"), "{}", b.log());

    let collected = |key: &String| !key.contains("000000000003/");
    assert_eq!(a.store.at("_litestream").keys().into_iter().find(collected), None);
}
