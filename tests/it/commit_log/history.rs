//! Seeded histories of every operation, on a log large enough to have its versions cached.

use std::collections::BTreeMap;

use commit_log::HighWaters;
use datastore::mark::Mark;

use super::fixture::*;

type Live = BTreeMap<(&'static str, u64), Vec<u8>>;

#[tokio::test]
async fn no_sequence_of_operations_hands_out_a_number_twice() {
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let log = Fixture::at([6, 8, 13][seed as usize % 3]);
        log.sql("CREATE TABLE ballast AS SELECT zeroblob(1 << 20)");
        let (mut live, mut spent) = (Live::new(), BTreeMap::<&str, u64>::new());
        let mut marks = vec![(Mark::default(), live.clone())];

        for step in 0..60 {
            let name = ["a", "é \"b\""][random.usize(..2)];
            let content = vec![step; [1, 5000][random.usize(..2)]];
            let latest = live.keys().rfind(|key| key.0 == name).map(|key| key.1);
            match (random.u8(..10), latest) {
                (0, Some(version)) => {
                    assert_eq!(log.append(name, content.clone()).await, version, "seed {seed}");
                    live.get_mut(&(name, version)).unwrap().extend(content);
                }
                (1, Some(version)) => {
                    log.data.delete(&author(1), name, version.try_into().ok()).await.unwrap();
                    live.remove(&(name, version));
                }
                (2, _) => {
                    log.clock.advance(2 * DAY);
                    let removed = log.data.gc(&author(1), DAY).await.unwrap();
                    assert_eq!(removed.versions, std::mem::take(&mut live).len() as u64);
                }
                (3, _) => {
                    log.compact(random.u64(..4)).await;
                    marks.clear();
                }
                (4, _) => {
                    marks.truncate(random.usize(1..=marks.len()));
                    let (mark, then) = marks.pop().unwrap();
                    log.truncate(&mark).unwrap();
                    live = then;
                    // A compacted partition cannot go back past the snapshot that this may have left.
                    if log.query("SELECT point FROM compaction") != ["0"] {
                        marks.clear();
                    }
                }
                (5, _) => {
                    let lost = log.copy();
                    spent.insert(name, lost.put(name, "shown, then lost").await);
                    HighWaters::above(&lost.db, &log.db).unwrap().leave_beside(&log.path).unwrap();
                    HighWaters::raise_pending(&log.db, &log.path).unwrap();
                }
                _ => {
                    let version = log.put(name, content.clone()).await;
                    assert_eq!(
                        version,
                        spent.insert(name, version).unwrap_or(0) + 1,
                        "seed {seed}"
                    );
                    live.insert((name, version), content);
                }
            }
            marks.push((log.mark(), live.clone()));

            let listed = log.data.list().await.unwrap();
            let versions =
                listed.iter().flat_map(|of| of.versions.iter().map(|v| (&*of.name, v.get())));
            assert!(versions.eq(live.keys().copied()), "seed {seed}, step {step}");
            log.assert_sound().await;
        }
        for ((name, version), content) in live {
            assert_eq!(log.get(name, version).await, content, "seed {seed}");
        }
    }
}
