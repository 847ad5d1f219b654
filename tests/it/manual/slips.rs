//! Slips that must not pass in silence.

use crate::support::*;

#[test]
fn a_mistyped_datastore_gets_a_warning_or_with_a_used_copy_a_refusal() {
    let sandbox = Sandbox::new();
    let turn = |verb, db, replica| {
        sandbox.sidecar([verb, "--db", db, "--replica", replica, "--", "true"]).run()
    };
    assert_eq!(turn("write", "a.db", "team").assert_ok().stderr, "");
    turn("read", "b.db", "taem").assert_ok().assert_says("Warning: nothing is published in ");
    turn("write", "a.db", "taem").assert_code(1).assert_says("datastore_empty").assert_says("team");
    assert!(!sandbox.dir().join("taem").exists());
    assert_eq!(turn("write", "a.db", "team").assert_ok().stderr, "");
}
