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
