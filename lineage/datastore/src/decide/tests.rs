use base::Txid;
use proptest::prelude::*;

use super::Freshness::*;
use super::LineageChoice::*;
use super::*;
use crate::copy::{Covered, FileIdentity, OwnLineage, Position, Provenance};
use crate::record::{FormatOne, Part};
use crate::state::tests::*;

const FILE: FileIdentity = FileIdentity { inode: 1, born: None };

/// A copy that wrote `lineage` last at fence `last`, and was acknowledged at `txid`.
fn copy(lineage: u64, txid: u64, last: u64, root: &str) -> Local {
    let (replica_root, lineage_fence) = (root.to_owned(), fence(lineage));
    let position = Position {
        format: FormatOne,
        replica_root: replica_root.clone(),
        lineage_fence,
        txid: Txid::new(txid).unwrap(),
    };
    let covered = Covered {
        position: position.clone(),
        writer_fence: fence(last),
        datastore: Some("id".into()),
        digest: Some("covered".into()),
        file: Some(FILE),
        log_fence: None,
    };
    let (last_fence, previous_lineages) = (fence(last), Vec::new());
    Local {
        file: Some(FILE),
        position: Some(position),
        writing: Some(OwnLineage { replica_root, lineage_fence, last_fence, previous_lineages }),
        provenance: Provenance {
            starts: [(lineage_fence, format!("hash {lineage}"))].into(),
            covered: Some(covered),
            ..Provenance::default()
        },
    }
}

fn by_swamp(local: Local) -> Local {
    Local { provenance: Provenance::default(), ..local }
}

fn of_another_service(mut local: Local) -> Local {
    local.provenance.starts.values_mut().for_each(|hash| hash.push('!'));
    local.provenance.covered.as_mut().unwrap().datastore = Some("another id".into());
    local
}

#[test]
fn the_freshness_table() {
    let seven = state([published(7, 3, DIRECT)]);
    let good = || copy(7, 42, 7, DIRECT);
    for (local, expected) in [
        (good(), Current),
        (copy(7, 43, 7, PROXIED), Current),
        (by_swamp(good()), Current),
        (copy(7, 41, 7, DIRECT), Behind),
        (Local { writing: None, ..good() }, Current),
        (Local { writing: None, ..copy(7, 43, 7, DIRECT) }, Foreign),
        (Local { writing: None, ..copy(7, 42, 8, DIRECT) }, Foreign),
        (Local { file: None, ..good() }, Missing),
        (Local { file: Some(FileIdentity { inode: 2, ..FILE }), ..good() }, OtherFile),
        (Local { position: None, ..good() }, Foreign),
        (copy(3, 99, 3, DIRECT), Foreign),
        (copy(9, 99, 9, DIRECT), Foreign),
        (copy(7, 42, 7, ELSEWHERE), Foreign),
        (by_swamp(copy(7, 42, 7, PROXIED)), Foreign),
        (of_another_service(copy(7, 99, 7, DIRECT)), Foreign),
    ] {
        assert_eq!(freshness(&seven, &local, true), expected, "{local:?}");
    }
    assert_eq!(freshness(&seven, &good(), false), Behind);
    assert_eq!(freshness(&state([]), &good(), true), NothingPublished);
}

#[test]
fn an_unconfirmed_lineage_is_current_for_its_writer_until_another_starts() {
    let pending = |number| without(published(number, 7, DIRECT), Part::Confirmed);
    let local = copy(9, 1, 9, DIRECT);
    assert_eq!(freshness(&state([published(7, 3, DIRECT), pending(9)]), &local, true), Current);
    let overtaken = state([published(7, 3, DIRECT), pending(9), pending(10)]);
    assert_eq!(freshness(&overtaken, &local, true), Foreign);
}

#[test]
fn the_table_of_lineage_choices() {
    let seven = state([published(7, 3, DIRECT)]);
    let good = || copy(7, 42, 9, PROXIED);
    for (local, writer, broken, expected) in [
        (good(), 10, false, Continue(fence(7))),
        (good(), 11, false, Restart),
        (good(), 10, true, Restart),
        (Local { writing: None, ..good() }, 10, false, Restart),
        (of_another_service(good()), 10, false, Restart),
        (Local { file: Some(FileIdentity { inode: 2, ..FILE }), ..good() }, 10, false, Restart),
        (by_swamp(copy(7, 42, 9, DIRECT)), 10, false, Continue(fence(7))),
        (copy(3, 42, 9, DIRECT), 10, false, Restart),
        (good(), 7, false, Outranked(fence(7))),
    ] {
        assert_eq!(choose_lineage(&seven, &local, fence(writer), broken), expected, "{local:?}");
    }
}

#[test]
fn a_copy_is_from_here_only_on_evidence() {
    let seven = state([published(7, 3, DIRECT)]);
    for (local, marker, expected) in [
        (copy(7, 1, 7, PROXIED), None, true),
        (copy(3, 1, 3, PROXIED), Some("id"), true),
        (Local { position: None, ..copy(3, 1, 3, DIRECT) }, Some("id"), true),
        (by_swamp(copy(3, 1, 3, DIRECT)), Some("id"), true),
        (by_swamp(copy(3, 1, 3, PROXIED)), None, false),
        (copy(3, 1, 3, DIRECT), None, false),
        (copy(3, 1, 7, DIRECT), Some("id"), false),
        (copy(9, 1, 9, DIRECT), Some("id"), false),
        (copy(3, 1, 3, ELSEWHERE), Some("id"), false),
        (of_another_service(copy(7, 1, 7, DIRECT)), Some("id"), false),
        (of_another_service(copy(3, 1, 3, DIRECT)), Some("id"), false),
        (Local::default(), Some("id"), false),
    ] {
        assert_eq!(is_from_here(&seven, &local, marker), expected, "{local:?}");
    }
}

#[test]
fn a_copy_is_from_elsewhere_only_on_evidence() {
    let seven = state([published(7, 3, DIRECT)]);
    for (local, expected) in [
        (of_another_service(copy(7, 1, 7, DIRECT)), true),
        (by_swamp(copy(7, 1, 7, ELSEWHERE)), true),
        (by_swamp(copy(7, 1, 7, PROXIED)), false),
        // The datastore was moved, marker and all.
        (copy(7, 1, 7, ELSEWHERE), false),
        (Local::default(), false),
    ] {
        assert_eq!(is_from_elsewhere(&seven, &local, Some("id")), expected, "{local:?}");
    }
}

#[test]
fn a_copy_is_kept_unless_a_head_is_known_to_cover_it() {
    let ours = copy(7, 42, 7, DIRECT);
    let moved_on = Local { position: copy(7, 50, 7, DIRECT).position, ..ours.clone() };
    let changed = Replaced {
        empty: false,
        as_installed: false,
        digest: Some("changed".into()),
        equals_restored: false,
        has_more_commits: None,
        from_here: true,
    };
    let untouched = Replaced { digest: Some("covered".into()), ..changed.clone() };
    let log = Replaced { has_more_commits: Some(false), ..changed.clone() };
    for (local, old, keep) in [
        (&ours, untouched.clone(), false),
        (&ours, Replaced { from_here: false, ..untouched.clone() }, true),
        (&ours, changed.clone(), true),
        (&ours, Replaced { as_installed: true, digest: None, ..changed.clone() }, false),
        (&ours, Replaced { empty: true, ..changed.clone() }, false),
        (&ours, Replaced { equals_restored: true, ..changed.clone() }, false),
        (&ours, log.clone(), false),
        (&ours, Replaced { has_more_commits: Some(true), ..untouched.clone() }, true),
        (&moved_on, log.clone(), false),
        (&moved_on, changed.clone(), true),
        (&by_swamp(ours.clone()), log, false),
        (&Local::default(), changed, true),
    ] {
        assert_eq!(must_keep(local, &old), keep, "{local:?} {old:?}");
    }
}

#[test]
fn only_another_programs_unconfirmed_turn_excuses_changes() {
    let seven = state([published(7, 3, DIRECT)]);
    let later = |ours: Option<u64>| {
        let mut local = copy(7, 42, 7, DIRECT);
        local.writing.as_mut().unwrap().last_fence = fence(8);
        local.provenance.last_fence = ours.map(fence);
        local.provenance.approved = ours.map(|_| Default::default());
        local
    };
    for (local, plain, log) in [
        (copy(7, 42, 7, DIRECT), false, false),
        (by_swamp(copy(7, 42, 7, DIRECT)), false, true),
        (later(None), true, true),
        (later(Some(7)), false, true),
        (later(Some(8)), false, false),
        (Local::default(), false, false),
    ] {
        let found = [false, true].map(|is_log| may_hold_unconfirmed_turn(&seven, &local, is_log));
        assert_eq!(found, [plain, log], "{local:?}");
    }
}

proptest! {
    #[test]
    fn a_writer_goes_on_only_from_the_newest_history(
        state in any_state(),
        (lineage, later, txid) in (1..9u64, 0..3u64, 41..44u64),
    ) {
        let local = copy(lineage, txid, lineage + later, DIRECT);
        let writer = Fence::after(fence_floor(&state, &local, None)).unwrap();
        match choose_lineage(&state, &local, writer, false) {
            Continue(own) => prop_assert!(state.ours().all(|other| other.fence <= own)),
            other => prop_assert_eq!(other, Restart),
        }
        if let (Current, Some(head)) = (freshness(&state, &local, true), state.current()) {
            prop_assert!((lineage, txid) >= (head.fence.get(), head.txid.get()));
            prop_assert!(freshness(&state, &of_another_service(local), true).needs_restore());
        }
    }
}
