use base::{Code, Kind};
use futures::TryStreamExt;
use store::{Entry, Layout};

use super::fixture::{History, txid};
use super::merge::merge;
use super::*;

/// Level, first TXID, last TXID, size in kB.
fn catalog(files: &[(u8, u64, u64, u64)]) -> Catalog {
    let file = |&(level, min, max, size): &(u8, u64, u64, u64)| FileInfo {
        id: FileId { level: Level::new(level).unwrap(), min: txid(min), max: txid(max) },
        size: size * 1000,
        time: History::time(max),
    };
    files.iter().map(file).collect()
}

fn route(plan: Result<Vec<FileInfo>>) -> Vec<(u8, u64, u64)> {
    let ids = plan.unwrap().into_iter().map(|file| file.id);
    ids.map(|id| (id.level.get(), id.min.get(), id.max.get())).collect()
}

#[test]
fn a_plan_starts_at_the_newest_snapshot_and_a_catch_up_avoids_it() {
    let files = catalog(&[
        (9, 1, 1, 100),
        (9, 1, 4, 900),
        (1, 2, 5, 20),
        (0, 5, 5, 8),
        (0, 6, 6, 8),
        (0, 7, 7, 8),
        (1, 6, 7, 10),
    ]);
    assert_eq!(route(files.plan(txid(7))), [(9, 1, 4), (0, 5, 5), (1, 6, 7)]);
    assert_eq!(route(files.plan_from(Some(txid(3)), txid(7))), [(1, 2, 5), (1, 6, 7)]);
    assert_eq!(route(files.plan_from(Some(txid(6)), txid(7))), [(0, 7, 7)]);
    assert_eq!(route(files.plan_from(Some(txid(7)), txid(7))), []);
    assert_eq!(route(files.plan_from(Some(txid(7)), txid(1))), [(9, 1, 1)]);
    assert_eq!(route(files.plan(txid(5))), [(9, 1, 4), (0, 5, 5)]);
}

#[test]
fn only_a_catch_up_prefers_an_upload_to_the_file_that_it_was_merged_into() {
    let files = catalog(&[(9, 1, 1, 100), (0, 2, 2, 1), (1, 2, 2, 9), (0, 3, 3, 1)]);
    assert_eq!(route(files.plan(txid(3))), [(9, 1, 1), (1, 2, 2), (0, 3, 3)]);
    assert_eq!(route(files.plan_from(Some(txid(1)), txid(3))), [(0, 2, 2), (0, 3, 3)]);
}

#[test]
fn a_failed_plan_says_what_is_missing_and_what_is_near() {
    let files = catalog(&[(9, 1, 2, 1), (1, 3, 6, 1), (0, 9, 9, 1)]);
    let gap = files.plan(txid(9)).unwrap_err();
    assert!(gap.has_code(Code::ReplicaHasGap));
    assert!(gap.message.starts_with("non-contiguous ltx files: have up to 0000000000000006 but"));
    assert!(gap.message.contains("0000000000000007-0000000000000008 are missing"));
    assert!(
        files
            .last_before(History::time(8), Some(txid(6)))
            .unwrap_err()
            .has_code(Code::ReplicaHasGap)
    );

    let merged = files.plan(txid(4)).unwrap_err();
    assert!(merged.has_code(Code::ReplicaLacksRestorePoint));
    assert!(merged.message.starts_with("no matching backup files available"));
    assert_eq!(
        merged.hint.unwrap(),
        "the nearest restorable points are TXID 0000000000000002 (1970-01-01T00:00:02Z) \
         and TXID 0000000000000006 (1970-01-01T00:00:06Z)"
    );
    assert!(catalog(&[(0, 9, 9, 1)]).plan(txid(9)).unwrap_err().has_code(Code::ReplicaHasGap));
    assert!(catalog(&[]).plan(txid(1)).unwrap_err().has_code(Code::ReplicaEmpty));
}

#[test]
fn no_route_is_cheaper_than_the_plan() {
    fn cheapest(files: &Catalog, from: base::Txid, goal: base::Txid) -> Option<u64> {
        let steps = files.iter().filter(|file| file.id.continues(Some(from)));
        let costs =
            steps.filter_map(|file| Some(cheapest(files, file.id.max, goal)? + file.size + 2048));
        if from == goal { Some(0) } else { costs.min() }
    }
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let random = |_| {
            let min = rng.u64(1..10);
            (rng.u8(..4), min, min + rng.u64(..4), rng.u64(..30))
        };
        let files = catalog(&(0..12).map(random).collect::<Vec<_>>());
        let plan = files.plan_from(Some(txid(1)), txid(8)).ok();
        if let Some(plan) = &plan {
            merge::check_chain(plan).unwrap();
        }
        let cost = plan.map(|plan| plan.iter().map(|file| file.size + 2048).sum());
        assert_eq!(cost, cheapest(&files, txid(1), txid(8)), "seed {seed}");
    }
}

#[test]
fn other_names_are_skipped_and_other_layouts_are_named() {
    let list = |backend, key: &str| {
        let entry = Entry { key: format!("db/{key}"), size: 200, time: History::time(1) };
        listing::catalog(backend, "db/", &[entry]).map(|files| files.len())
    };
    let name = "000000000000000a-000000000000000b.ltx";
    assert_eq!(list(Layout::Flat, &format!("0009/{name}")), Ok(1));
    assert_eq!(list(Layout::Nested, &format!("ltx/9/{name}")), Ok(1));
    for key in [format!("ltx/0/{name}.tmp"), format!("ltx/10/{name}"), format!("x/ltx/0/{name}")] {
        assert_eq!(list(Layout::Nested, &key), Ok(0), "{key}");
    }
    let copied = list(Layout::Nested, &format!("0000/{name}")).unwrap_err();
    assert!(copied.has_code(Code::ReplicaLayoutUnsupported));
}

/// States of up to 2,500 pages that change, shrink and grow.
async fn random_history(seed: u64) -> (History, Vec<FileInfo>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut history, mut files, mut state) = (History::new(512), Vec::new(), Vec::new());
    for _ in 0..6 {
        state.resize(512 * rng.usize(1..2500), rng.u8(..));
        for page in state.chunks_mut(512) {
            if rng.u32(..4) == 0 {
                rng.fill(&mut page[..64]);
            }
        }
        files.push(history.push(state.clone()).await);
    }
    (history, files)
}

#[tokio::test(flavor = "multi_thread")]
async fn merged_files_lead_where_their_inputs_do() {
    for seed in 0..3 {
        let (history, files) = random_history(seed).await;
        let (_, image) = merge(&history.replica, &files).await.unwrap();
        let image: Vec<_> = image.try_collect().await.unwrap();
        let (header, _, content) = ltx::decode(image.concat().into()).unwrap();
        assert!(content == history.states[5], "seed {seed}");
        assert_eq!(header.digest, Some(history.table(6).digest()));

        let chain = [history.compact(1, 2, 5).await, files[5]];
        for from in 1..=4 {
            let mut table = history.table(from);
            roll_forward(&history.replica, &chain, &mut table).await.unwrap();
            assert!(table == history.table(6), "seed {seed}, from {from}");
        }
    }
}

#[tokio::test]
async fn a_bad_input_or_a_wrong_start_is_an_error() {
    let (history, files) = random_history(7).await;
    let replica = &history.replica;
    let mut table = history.table(1);
    let wrong_start = roll_forward(replica, &files[5..], &mut table).await.unwrap_err();
    assert_eq!(wrong_start.kind, Kind::Damaged);
    assert!(table == history.table(1));
    assert!(merge(replica, &[files[0], files[2]]).await.is_err());

    history.damage(files[0]).await;
    let merged = async { merge(replica, &files).await?.1.try_collect::<Vec<_>>().await };
    assert_eq!(
        merged.await.unwrap_err().message,
        format!("{}: file checksum mismatch", files[0].id)
    );

    replica.delete(&[files[3].id]).await.unwrap();
    history.damage(files[4]).await;
    let damaged = check_files(replica, &files, ReadAhead::narrow()).await.unwrap();
    assert_eq!(damaged.iter().map(|found| found.0).collect::<Vec<_>>(), [files[0].id, files[4].id]);
}
