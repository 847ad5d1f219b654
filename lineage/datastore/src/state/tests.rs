use base::{Code, Txid};
use proptest::prelude::*;

use super::Disposal::{Delete, Retire};
use super::*;
use crate::mark::Mark;
use crate::record::{FormatOne, Start};
use crate::root::tests::s3;

pub(crate) const DIRECT: &str = "s3::acme:ds";
pub(crate) const PROXIED: &str = "s3:http://proxy:acme:ds";
pub(crate) const ELSEWHERE: &str = "s3::other:ds";

pub(crate) fn fence(number: u64) -> Fence {
    number.try_into().unwrap()
}

/// A chained lineage with its head at TXID 42. It follows nothing if `follows` is 0.
pub(crate) fn published(number: u64, follows: u64, root: &str) -> Lineage {
    let (format, follows, fence) = (FormatOne, follows.try_into().ok(), fence(number));
    Lineage {
        fence,
        start: Some(Start {
            format,
            fence,
            holder: "ann@box".into(),
            replica_root: root.into(),
            started_at: "then".into(),
            follows,
            chained: true,
        }),
        start_hash: Some(format!("hash {number}")),
        head: Some(Head {
            format,
            fence,
            txid: Txid::new(42).unwrap(),
            writer_fence: fence,
            mark: Mark::default(),
            published_at: "later".into(),
        }),
        confirmed: true,
        parts: [Part::Started, Part::Head(fence), Part::Confirmed].into(),
        invalid: Vec::new(),
    }
}

fn legacy(number: u64, root: &str) -> Lineage {
    let mut lineage = published(number, 0, root);
    lineage.start.as_mut().unwrap().chained = false;
    lineage
}

pub(crate) fn without(mut lineage: Lineage, part: Part) -> Lineage {
    lineage.parts.remove(&part);
    match part {
        Part::Started => (lineage.start, lineage.start_hash) = (None, None),
        Part::Head(_) => lineage.head = None,
        Part::Confirmed => lineage.confirmed = false,
        Part::Kept => {}
    }
    lineage
}

pub(crate) fn kept(mut lineage: Lineage) -> Lineage {
    lineage.parts.insert(Part::Kept);
    lineage
}

pub(crate) fn state(lineages: impl IntoIterator<Item = Lineage>) -> DatastoreState {
    let lineages = lineages.into_iter().map(|lineage| (lineage.fence, lineage)).collect();
    DatastoreState { root: s3("", "acme", "ds"), marker: None, lineages, encryption: None }
}

fn forks(state: &DatastoreState) -> Vec<u64> {
    state.suspected_forks().iter().map(|head| head.fence.get()).collect()
}

fn disposals(state: &DatastoreState) -> Vec<(u64, Disposal)> {
    let collection = state.collection(state.current().unwrap().fence);
    collection.into_iter().map(|(lineage, disposal)| (lineage.fence.get(), disposal)).collect()
}

#[test]
fn the_current_lineage_needs_all_three_records() {
    let current = |newest| state([published(3, 0, DIRECT), newest]).current().unwrap().fence.get();
    assert_eq!(current(published(7, 3, PROXIED)), 7);
    for part in [Part::Started, Part::Head(fence(7)), Part::Confirmed] {
        assert_eq!(current(without(published(7, 3, DIRECT), part)), 3);
    }
}

#[test]
fn another_root_is_refused_only_where_it_outranks() {
    let started_elsewhere = without(published(7, 3, ELSEWHERE), Part::Confirmed);
    let refusal = state([published(3, 0, DIRECT), started_elsewhere]).refusal().unwrap();
    assert!(refusal.has_code(Code::ReplicaRootMismatch));
    assert!(["lineage 7", ELSEWHERE, DIRECT].iter().all(|text| refusal.message.contains(text)));

    let adopted = state([published(3, 0, ELSEWHERE), published(7, 3, PROXIED)]);
    assert_eq!((adopted.refusal(), disposals(&adopted)), (None, vec![]));
}

#[test]
fn a_datastore_whose_only_head_is_unusable_is_not_empty() {
    let damaged = state([without(published(3, 0, DIRECT), Part::Head(fence(3)))]);
    assert!(damaged.refusal().unwrap().has_code(Code::LineageRecordsDamaged));
    assert_eq!(state([without(published(3, 0, DIRECT), Part::Confirmed)]).refusal(), None);
}

#[test]
fn a_legacy_start_under_another_spelling_forks() {
    let forked = state([legacy(1, DIRECT), legacy(2, PROXIED), legacy(5, DIRECT)]);
    assert_eq!((forks(&forked), disposals(&forked)), (vec![2], vec![(1, Delete), (2, Retire)]));
    let message = forked.forked(&[fence(2)]).unwrap().message;
    assert!(message.contains("lineage 5") && message.contains("lineage 2"), "{message}");

    let built_on = state([legacy(2, PROXIED), legacy(5, DIRECT), published(8, 5, PROXIED)]);
    assert_eq!(forks(&built_on), [2]);

    let settled = state([kept(legacy(2, PROXIED)), legacy(5, DIRECT)]);
    assert_eq!((forks(&settled), disposals(&settled)), (vec![], vec![(2, Retire)]));
    let retired = state([Lineage::listed(fence(2), [Part::Kept].into()), legacy(5, DIRECT)]);
    assert_eq!((forks(&retired), disposals(&retired)), (vec![], vec![]));
}

#[test]
fn what_a_stale_writer_or_a_collection_left_is_no_fork() {
    let left = state([
        published(1, 0, PROXIED),
        without(published(2, 1, PROXIED), Part::Started),
        published(4, 3, PROXIED),
        published(5, 3, DIRECT),
    ]);
    assert_eq!(forks(&left), [0; 0]);
    assert_eq!(disposals(&left), [(1, Delete), (2, Delete), (4, Delete)]);
}

#[test]
fn a_lineage_with_an_invalid_record_is_never_deleted() {
    let damaged = Lineage { invalid: vec![Part::Head(fence(4))], ..published(3, 0, DIRECT) };
    let unreadable = Lineage { start: None, invalid: vec![Part::Started], ..legacy(1, DIRECT) };
    assert_eq!(disposals(&state([unreadable, damaged, published(7, 3, DIRECT)])), [(3, Retire)]);
}

#[test]
fn only_a_published_successor_supersedes() {
    let pending = without(published(7, 3, DIRECT), Part::Confirmed);
    let standing = |newest| state([published(3, 0, DIRECT), newest]).standing_of(fence(3));
    assert_eq!(standing(pending), Standing::Current { head: Txid::new(42) });
    assert_eq!(standing(published(7, 3, DIRECT)), Standing::Superseded);
}

pub(crate) fn any_state() -> impl Strategy<Value = DatastoreState> {
    let roots = prop::sample::select(vec![DIRECT, DIRECT, PROXIED, PROXIED, ELSEWHERE]);
    prop::collection::vec((0..8u64, roots, any::<bool>(), 0..8), 0..7).prop_map(|specs| {
        state(specs.into_iter().zip(1..).map(|((follows, root, chained, flaw), number)| {
            let whole =
                if chained { published(number, follows, root) } else { legacy(number, root) };
            match flaw {
                0 => without(whole, Part::Started),
                1 => without(whole, Part::Confirmed),
                2 => kept(whole),
                _ => whole,
            }
        }))
    })
}

proptest! {
    #[test]
    fn collection_spares_what_anybody_could_need(state in any_state()) {
        let Some(current) = state.current() else { return Ok(()) };
        for (lineage, disposal) in state.collection(current.fence) {
            prop_assert!(lineage.fence < current.fence);
            prop_assert!(disposal == Retire || !lineage.is_kept());
            prop_assert!(lineage.recorded_root() != Some(ELSEWHERE));
            prop_assert!(disposal == Retire || !forks(&state).contains(&lineage.fence.get()));
        }
    }

    #[test]
    fn an_interrupted_collection_makes_no_fork_and_moves_no_head(before in any_state()) {
        let Some(current) = before.current() else { return Ok(()) };
        let mut after = before.clone();
        for (lineage, disposal) in before.collection(current.fence) {
            match disposal {
                Delete => after.lineages.remove(&lineage.fence),
                Retire => after.lineages.insert(lineage.fence, kept(lineage.clone())),
            };
            prop_assert_eq!(after.current(), Some(current));
            prop_assert!(forks(&after).iter().all(|fork| forks(&before).contains(fork)));
        }
    }
}
