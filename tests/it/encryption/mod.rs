//! Replicas and datastores that are encrypted with age.

mod datastores;
mod keys;
mod replicas;

use crate::support::keys::{Key, ONE, TWO};
use crate::support::one_replica::NO_COMPACTION;
use crate::support::*;

const IDENTITY_VAR: &str = "SWAMP_SIDECAR_AGE_IDENTITY";
const MISSING: &str = "and no identity was given";
const WRONG: &str = "the wrong key was given";

/// A sandbox with the files `one.key` and `two.key`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_file("one.key", ONE.file());
    sandbox.write_file("two.key", TWO.file());
    sandbox
}

/// What holds pages or large content.
fn content_keys(place: &Backend) -> Vec<String> {
    let is_content = |key: &str| key.ends_with(".ltx") || key.contains("/sha256/");
    let sizes = place.sizes().into_iter();
    sizes.filter(|(key, size)| *size > 0 && is_content(key)).map(|(key, _)| key).collect()
}

/// Those of [`content_keys`] that are not age files for just this key.
fn not_for(place: &Backend, key: Key) -> Vec<String> {
    let stanza = format!("\n-> swamp-sidecar-recipients {}\n", &key.public[..16]);
    let is_other = |stored: Vec<u8>| {
        let header = String::from_utf8_lossy(&stored[..stored.len().min(1000)]);
        !(header.starts_with("age-encryption.org/v1\n") && header.contains(&stanza))
    };
    content_keys(place).into_iter().filter(|it| place.get(it).is_some_and(is_other)).collect()
}

#[track_caller]
fn assert_all_for(place: &Backend, key: Key) {
    assert!(!content_keys(place).is_empty());
    assert_eq!(not_for(place, key), [""; 0]);
}

/// It fails, names the cause, and speaks neither of damage nor of an empty replica.
#[track_caller]
fn assert_refused(command: Cmd, cause: &str) {
    let refused = command.run();
    refused.assert_code(1).assert_says(cause);
    let said = refused.stdout.clone() + &refused.stderr;
    assert!(!["damaged", "broken", "no LTX files"].iter().any(|it| said.contains(it)), "{refused}");
}
