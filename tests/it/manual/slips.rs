//! Slips that are no errors, and so must not pass in silence.

use crate::support::*;

#[test]
fn a_mistyped_datastore_gets_a_warning() {
    let sandbox = Sandbox::new();
    let turn = |verb, db, replica| {
        sandbox.sidecar([verb, "--db", db, "--replica", replica, "--", "true"]).ok()
    };
    assert_eq!(turn("write", "a.db", "team").stderr, "");
    turn("read", "b.db", "taem").assert_says("Warning: nothing is published in ");
    turn("write", "a.db", "taem").assert_says("Warning: this copy was last used with ");
    assert_eq!(turn("write", "a.db", "taem").stderr, "");
}
