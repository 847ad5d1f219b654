use std::time::Duration;

use base::clock::SystemClock;
use jiff::SignedDuration;

use super::*;
use crate::fixture::{History, txid};
use crate::{FileId, Level};

#[test]
fn a_point_is_read_as_people_type_it() {
    let at = Wanted::Before(Moment::At("2026-01-31T14:05:00Z".parse().unwrap()));
    let ago = |minutes| Wanted::Before(Moment::Ago(SignedDuration::from_mins(minutes)));
    let cases = [
        ("latest", Wanted::Latest),
        (" 000000000000001d\n", Wanted::Id("000000000000001d".into())),
        ("v1.2_final-B", Wanted::Tag("v1.2_final-B".into())),
        ("2026-01-31T14:05:00Z", at.clone()),
        ("2026-01-31 14:05 utc", at.clone()),
        ("2026-01-31 15:05:00 +0100", at.clone()),
        ("2026-01-31t09:05:00.000-05:00", at),
        ("10 minutes ago", ago(10)),
        ("10m ago", ago(10)),
        ("An  Hour Ago", ago(60)),
        ("1 hour and 30 mins ago", ago(90)),
        ("1.5 hours ago", ago(90)),
        ("yesterday", ago(24 * 60)),
        ("2 weeks ago", ago(14 * 24 * 60)),
    ];
    for (text, wanted) in cases {
        assert_eq!(text.parse(), Ok(wanted), "{text}");
    }
    let mistakes = [
        ("2026-01-31 14:05", "no time zone"),
        ("2026-01-31", "no time of day"),
        ("14:05", "takes a date"),
        ("2026-02-31T14:05Z", "is no time"),
        ("1 month ago", "count in days"),
        ("-5 minutes ago", "is no time"),
        ("10 minutes", "names no point"),
        ("../x", "names no point"),
        ("", "names no point"),
    ];
    for (text, cause) in mistakes {
        let error = text.parse::<Wanted>().unwrap_err();
        assert!(error.message.contains(cause), "{text}: {error}");
    }
}

async fn five_states() -> History {
    let mut history = History::new(512);
    for fill in 1..=5 {
        history.push([vec![0; 512], vec![fill; 512]].concat()).await;
    }
    history
}

async fn find(history: &History, text: &str) -> Result<Found> {
    let timeline = Plain::open(&history.replica).await?;
    resolve(&timeline, &text.parse()?, History::time(10)).await
}

async fn outcome(history: &History, text: &str) -> Result<u64, Code> {
    find(history, text).await.map(|found| found.state.txid.get()).map_err(|it| it.code.unwrap())
}

#[tokio::test]
async fn a_time_gives_the_last_point_before_it_unless_files_are_lost_there() {
    let history = five_states().await;
    assert_eq!(outcome(&history, "7 seconds ago").await, Ok(2));
    assert_eq!(outcome(&history, "9 seconds ago").await, Err(Code::PointBeforeHistory));
    assert_eq!(outcome(&history, "0000000000000006").await, Err(Code::PointUnknown));

    history.compact(9, 1, 4).await;
    history.replica.delete(&[FileId::level0(txid(3)), FileId::level0(txid(4))]).await.unwrap();
    let entries = Plain::open(&history.replica).await.unwrap().entries(None).await.unwrap();
    let last_digits = entries.into_iter().map(|it| it.into_point().map(|it| it.id[15..].into()));
    let shown: String = last_digits.map(|digit| digit.unwrap_or("-".to_owned())).collect();
    assert_eq!(shown, "54-21");
    assert_eq!(outcome(&history, "6.5 seconds ago").await, Err(Code::PointInGap));
    assert_eq!(outcome(&history, "0000000000000003").await, Err(Code::PointExpired));
    assert_eq!(outcome(&history, "5.5 seconds ago").await, Ok(4));
}

#[tokio::test]
async fn a_snapshot_in_the_middle_of_a_merge_leaves_no_gap() {
    let history = five_states().await;
    history.compact(9, 1, 4).await;
    history.compact(1, 3, 5).await;
    history.replica.delete(&[FileId::level0(txid(3)), FileId::level0(txid(4))]).await.unwrap();
    assert_eq!(outcome(&history, "6.5 seconds ago").await, Ok(2));
}

#[tokio::test]
async fn a_time_avoids_a_later_snapshot_by_litestream_which_may_hold_later_commits() {
    let history = five_states().await;
    let last = history.replica.header(FileId::level0(txid(2))).await.unwrap().unwrap();
    let header = ltx::Header { min: txid(1), time: History::time(4), digest: None, ..last };
    let pages: Vec<_> = header.commit.pages(header.page_size).collect();
    let file = ltx::encode(&header, &pages, &history.states[3]).unwrap();
    let _ = history.replica.create(Level::SNAPSHOT, &header, file).await.unwrap();

    let state = find(&history, "7 seconds ago").await.unwrap().state;
    let restored = crate::point::plan(&history.replica, state.target()).await.unwrap();
    assert!(restored == state.plan && restored.iter().all(|file| file.id.level == Level::ZERO));
}

#[tokio::test]
async fn a_tag_survives_its_files_and_only_an_automatic_one_expires() {
    let (history, clock) = (five_states().await, SystemClock::shared());
    let (tags, store) = (Tags::of(&history.replica), &history.replica.store);
    let second = find(&history, "0000000000000002").await.unwrap();
    let third = find(&history, "0000000000000003").await.unwrap();
    // The plan that the tag starts from is out of date.
    history.compact(1, 1, 2).await;
    history.replica.delete(&[FileId::level0(txid(1))]).await.unwrap();
    tags.create("mine", &second.point, &second.state, &clock).await.unwrap();
    let automatic = tags.create_automatic("before", &third.point, &third.state, &clock).await;
    let taken = tags.create("mine", &third.point, &third.state, &clock).await.unwrap_err();
    assert_eq!(taken.code, Some(Code::TagExists));

    let catalog = history.replica.list().await.unwrap();
    let files = Level::all().flat_map(|level| catalog.files(level).map(|file| file.id));
    history.replica.delete(&files.collect::<Vec<_>>()).await.unwrap();
    let orphan = format!("db/_tags/files/{}-1f/x", clock.now().as_second());
    let _ = store.put(&orphan, "x".into(), store::Put::CREATE).await.unwrap();
    tags.sweep(clock.now()).await.unwrap();
    assert!(store.get(&orphan, 0..1).await.unwrap().is_some(), "it may be a tag in the making");

    let (name, days) = (automatic.unwrap().name, |days: u64| Duration::from_hours(24 * days));
    tags.sweep(clock.now() + days(29)).await.unwrap();
    assert_eq!(outcome(&history, &name).await, Ok(3));
    tags.sweep(clock.now() + days(31)).await.unwrap();
    assert_eq!(outcome(&history, &name).await, Err(Code::PointUnknown));
    assert_eq!(outcome(&history, "mine").await, Ok(2));
    assert_eq!(outcome(&history, "0000000000000002").await, Ok(2));
    tags.delete("mine").await.unwrap();
    assert_eq!(store.list("").await.unwrap(), []);
}
