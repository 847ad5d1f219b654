//! The rules against a model that keeps no state: it answers every question from the history.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::format::Model;
use crate::snapshot;

const NAMES: [&str; 2] = ["a", "b"];
const VERSION_MAX: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Write,
    ArmAppend,
    Delete,
}

type Step = (Act, &'static str, u64);

fn version(number: u64) -> Version {
    number.try_into().unwrap()
}

fn intent(kind: &str, name: &str, version: u64) -> Value {
    json!({ "kind": kind, "model": Model::default(), "name": name, "version": version })
}

fn op((act, name, version): Step) -> Value {
    let key = format!("{name}/{version}");
    match act {
        Act::Write => {
            json!({ "kind": "data-version", "key": key, "metadata": { "name": name, "version": version } })
        }
        Act::ArmAppend => {
            json!({ "kind": "put", "intent": intent("data.append", name, version), "key": key, "inline": "" })
        }
        Act::Delete => {
            json!({ "kind": "tombstone", "intent": intent("data.gc", name, version), "key": key })
        }
    }
}

fn commit_json(seq: u64, ops: impl IntoIterator<Item = Value>) -> Value {
    json!({
        "v": 3, "seq": seq, "partition": Model::default().partition_key(), "namespace": "",
        "txnId": format!("t{seq}"), "writer": { "host": "box", "pid": 1, "instance": "i" },
        "at": "2026-11-02T09:30:00.000Z", "ops": Vec::from_iter(ops),
    })
}

fn commit(seq: u64, ops: impl IntoIterator<Item = Value>) -> Commit {
    Commit::parse(&commit_json(seq, ops).to_string()).unwrap()
}

fn empty() -> State {
    State::empty(&Model::default().partition_key())
}

#[derive(Clone, Default)]
struct History(Vec<Step>);

impl History {
    fn was_written(&self, name: &'static str, version: u64) -> bool {
        self.0.contains(&(Act::Write, name, version))
    }

    fn is_live(&self, name: &'static str, version: u64) -> bool {
        let last = self.0.iter().rfind(|step| (step.1, step.2) == (name, version));
        last.is_some_and(|step| step.0 == Act::Write)
    }

    fn high_water(&self, name: &'static str) -> u64 {
        (1..=VERSION_MAX).filter(|&version| self.was_written(name, version)).max().unwrap_or(0)
    }

    /// The longer history and its number of reuses, or the code of the refusal.
    fn with(mut self, steps: &[Step], mode: Mode) -> Result<(Self, usize), &'static str> {
        let (mut passes, mut reuses) = (BTreeSet::new(), 0);
        for &(act, name, version) in steps {
            if act == Act::ArmAppend {
                passes.insert((name, version));
                continue;
            }
            if act == Act::Write && self.is_live(name, version) {
                passes.remove(&(name, version)).then_some(()).ok_or("version-live")?;
            } else if act == Act::Write && mode == Mode::Write && version <= self.high_water(name) {
                return Err("version-reused");
            } else if act == Act::Write && self.was_written(name, version) {
                reuses += usize::from(!passes.remove(&(name, version)));
            }
            self.0.push((act, name, version));
        }
        Ok((self, reuses))
    }
}

fn commits() -> impl Strategy<Value = Vec<(Vec<Step>, Mode)>> {
    let act = prop::sample::select(&[Act::Write, Act::Write, Act::ArmAppend, Act::Delete][..]);
    let step = (act, prop::sample::select(&NAMES[..]), 1..=VERSION_MAX);
    let mode = prop::sample::select(&[Mode::Write, Mode::Replay][..]);
    prop::collection::vec((prop::collection::vec(step, 1..5), mode), 0..30)
}

fn seeded() -> ProptestConfig {
    let rng_seed = prop::test_runner::RngSeed::Fixed(5);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_rules_agree_with_the_model_through_snapshots(commits in commits()) {
        let (mut state, mut history) = (empty(), History::default());
        for (steps, mode) in commits {
            let commit = commit(state.seq + 1, steps.iter().copied().map(op));
            let found = state.clone().apply(&commit, mode, Schema::NEWEST);
            let expected = history.clone().with(&steps, mode);
            prop_assert_eq!(
                found.as_ref().map(|found| found.1.len()).map_err(|refusal| refusal.code().name()),
                expected.as_ref().map(|expected| expected.1).map_err(|code| *code)
            );
            if let (Ok(found), Ok(expected)) = (found, expected) {
                let body = snapshot::encode(&found.0);
                let (reread, records) = snapshot::parse(&body).unwrap();
                state = State { records: Some(snapshot::parse_records(records).unwrap()), ..reread };
                prop_assert_eq!(&state, &found.0);
                history = expected.0;
            }
            for name in NAMES {
                prop_assert_eq!(state.allocate(name), Some(version(history.high_water(name) + 1)));
                for number in 1..=VERSION_MAX {
                    let (live, removed) = state.names.get(name).map_or((false, false), |of| {
                        (of.live.contains(version(number)), of.removed.contains(version(number)))
                    });
                    prop_assert_eq!(live, history.is_live(name, number));
                    prop_assert_eq!(removed, history.was_written(name, number) && !live);
                }
            }
        }
    }

    #[test]
    fn going_back_keeps_every_spent_number(commits in commits(), keep in 0..30_usize) {
        let mut states = vec![empty()];
        for (steps, mode) in commits {
            let last = states.last().unwrap().clone();
            let commit = commit(last.seq + 1, steps.into_iter().map(op));
            states.extend(last.apply(&commit, mode, Schema::NEWEST).map(|applied| applied.0));
        }
        let (kept, later) = (&states[keep % states.len()], states.last().unwrap());
        let mut state = kept.clone();
        state.inherit(later);
        for name in NAMES {
            prop_assert_eq!(state.allocate(name), later.allocate(name));
            let live = |state: &State| state.names.get(name).map(|of| of.live.clone()).unwrap_or_default();
            prop_assert_eq!(live(&state), live(kept));
        }
        prop_assert!(snapshot::parse(&snapshot::encode(&state)).is_ok());
    }

    #[test]
    fn a_version_set_is_a_set_of_merged_ranges(
        edits in prop::collection::vec((any::<bool>(), 1..30_u64, 0..5_u64), 0..40),
    ) {
        let (mut set, mut model) = (VersionSet::default(), BTreeSet::new());
        for (inserts, first, more) in edits {
            if inserts {
                set.insert_range(version(first), version(first + more));
                model.extend((first..=first + more).map(version));
            } else {
                prop_assert_eq!(set.remove(version(first)), model.remove(&version(first)));
            }
            prop_assert!(set.iter().eq(model.iter().copied()));
            prop_assert_eq!(set.len(), model.len() as u64);
            prop_assert!(set.ranges().zip(set.ranges().skip(1)).all(|(a, b)| a.1.get() + 1 < b.0.get()));
        }
    }
}

#[test]
fn each_refusal_of_order_fence_and_expectation_has_its_code() {
    let put = |expect: Value| json!({ "kind": "put", "intent": { "kind": "lockfile.write" }, "key": "k", "inline": "e30=", "expect": expect });
    let lease = |fence: u64| json!({ "kind": "lease", "holder": "h", "fence": fence });
    let fenced = |seq, fence, op| {
        let mut commit = commit(seq, [op]);
        commit.fence = fence;
        commit
    };
    let code = |schema, next: &Commit| {
        let first = [fenced(1, Some(5), put("absent".into())), fenced(2, Some(5), lease(7))];
        let state = first
            .iter()
            .fold(empty(), |state, commit| state.apply(commit, Mode::Write, schema).unwrap().0);
        state.apply(next, Mode::Write, schema).map(drop).map_err(|refusal| refusal.code().name())
    };
    let newest = |next: Commit| code(Schema::NEWEST, &next);
    let digest = |bytes: &[u8]| json!({ "sha256": Sha256::of(bytes) });

    assert_eq!(newest(fenced(3, Some(5), put(digest(b"{}")))), Ok(()));
    assert_eq!(newest(fenced(3, Some(5), put(digest(b"[]")))), Err("expect-failed"));
    assert_eq!(newest(fenced(3, Some(5), put("absent".into()))), Err("expect-failed"));
    assert_eq!(newest(fenced(4, Some(5), lease(7))), Err("seq-gap"));
    assert_eq!(newest(fenced(3, Some(4), lease(7))), Err("stale-fence"));
    assert_eq!(newest(fenced(3, None, lease(7))), Err("unfenced"));
    assert_eq!(newest(fenced(3, Some(5), lease(6))), Err("stale-lease"));
    assert_eq!(code(Schema::OLDEST, &fenced(3, Some(5), lease(9))), Err("stale-fence"));
    let mut foreign = fenced(3, Some(5), lease(7));
    foreign.partition = "definition--x".into();
    assert_eq!(newest(foreign), Err("partition-mismatch"));
}

#[test]
fn a_commit_is_written_back_as_it_was_read_and_unknown_fields_are_refused() {
    let blob = json!({ "sha256": Sha256::of(b"ab"), "size": 2, "parts": [
        { "sha256": Sha256::of(b"a"), "size": 1 }, { "sha256": Sha256::of(b"b"), "size": 1 },
    ] });
    let good = commit_json(
        1,
        [
            json!({ "kind": "put", "intent": intent("data.save", "a", 1), "key": "k", "blob": blob, "expect": "absent", "access": "private" }),
            json!({ "kind": "tombstone", "intent": { "kind": "run.paused", "why": 1 }, "key": "k", "expect": "present" }),
            json!({ "kind": "data-version", "key": "k", "metadata": { "name": "a", "novel": 1, "version": 1 } }),
        ],
    );
    let parsed = Commit::parse(&good.to_string()).unwrap();
    assert_eq!(serde_json::to_string(&parsed).unwrap(), good.to_string());
    assert_eq!(parsed.chunks().len(), 2);

    for (object, field, value) in [
        ("", "novel", json!(1)),
        ("", "v", json!(4)),
        ("/ops/0", "novel", json!(1)),
        ("/ops/0", "inline", json!("")),
        ("/ops/0", "key", json!("a/../b")),
        ("/ops/0", "expect", json!("present")),
        ("/ops/0/blob", "size", json!(3)),
        ("/ops/0/intent", "kind", json!("data.squash")),
        ("/ops/0/intent/model", "type", json!("another")),
        ("/ops/1", "kind", json!("move")),
        ("/ops/1", "fence", json!(1)),
        ("/ops/2/metadata", "version", json!(1_u64 << 53)),
    ] {
        let mut bad = good.clone();
        bad.pointer_mut(object).unwrap()[field] = value;
        assert!(Commit::parse(&bad.to_string()).is_err(), "{object}/{field}");
    }
}

#[test]
fn a_snapshot_sorts_as_javascript_does_and_merges_its_ranges() {
    let mut state = State::empty("p");
    state.raise("\u{ff5e}", version(2));
    [1, 2, 5].into_iter().for_each(|number| state.retire("\u{1f600}", version(number)));
    assert_eq!(
        snapshot::encode(&state),
        r#"{"v":1,"partition":"p","seq":0,"records":[],"names":[{"name":"😀","live":[],"highWater":5,"removed":[[1,2],[5,5]]},{"name":"～","live":[],"highWater":2}]}"#
    );
}

#[test]
fn a_model_is_spelled_as_swamp_spells_its_partition() {
    let model: Model = "@acme/café (1)/9D2F41B6-0C7A-4E58-B3D1-5A6E7F801234".parse().unwrap();
    assert_eq!(
        model.partition_key(),
        "model--@acme%2Fcaf%C3%A9%20(1)--9d2f41b6-0c7a-4e58-b3d1-5a6e7f801234"
    );
}
