//! Deleting the points that have expired, and then what only they needed.
//!
//! A new point builds only on the newest, which never expires. So a sweep needs no lock.

use std::collections::{BTreeMap, BTreeSet};

use base::Result;
use jiff::Timestamp;
use replica::timeline::Tags;

use super::backlog::read_tip;
use super::chunks;
use super::names::{FILES, Place, PointId, RETENTION, Serial, Step, TAGS};
use super::record::{self, Record};
use super::retention::{Retention, age};
use crate::Datastore;

/// Changes the setting for every checkout, and deletes what has expired by it.
pub async fn set_retention(datastore: &Datastore, retention: Retention) -> Result<()> {
    datastore.overwrite(RETENTION, &retention).await?;
    sweep(datastore, retention).await
}

pub async fn sweep(datastore: &Datastore, retention: Retention) -> Result<()> {
    let ((keys, _), points) =
        tokio::try_join!(biased; read_tip(datastore), record::list(datastore))?;
    // The store's own times keep a machine whose clock is far ahead from expiring everything.
    let stored = keys.iter().map(|entry| entry.time).chain(points.iter().map(|point| point.1));
    let now = stored.max().unwrap_or(Timestamp::MAX).min(datastore.clock().now());
    let Selection { kept, expired, recent_from } = select(&points, retention, now);
    datastore.delete(&expired.iter().map(|place| place.key()).collect::<Vec<_>>()).await?;
    datastore.clock().reach("history: points expired, files not yet").await;

    let files = datastore.ask(datastore.store().list(FILES)).await?;
    let steps: BTreeMap<_, _> = (files.into_iter())
        .filter_map(|file| Some((file.key.clone(), Step::of_name(file.key.strip_prefix(FILES)?)?)))
        .collect();
    let needed = needed(steps.values().copied(), kept.iter().map(|place| place.serial));
    let unused =
        steps.iter().filter(|(_, step)| step.to < recent_from && !needed.contains(&step.to));
    datastore.delete(&unused.map(|(key, _)| key.clone()).collect::<Vec<_>>()).await?;

    if let Some(&newest) = kept.last()
        && let Some(Record { files, .. }) = Record::read(datastore, newest).await?
        && !files.iter().all(|file| steps.contains_key(&file.key()))
    {
        // Somebody has deleted a file. Without this record, the next point starts a chain.
        datastore.delete(&[newest.key()]).await?;
    }

    let tags = Tags::new(datastore.store().clone(), TAGS, crate::record::ENCRYPTION_KEY);
    tags.sweep(now).await?;
    // Before the tags, because a tag is made before its chunks are saved.
    let saved = chunks::list(datastore).await?;
    let tagged = tags.list().await?.into_iter().filter_map(|tag| PointId::parse(&tag.point.id));
    let ids = kept.iter().map(|place| place.head.id).chain(tagged).collect();
    chunks::sweep(datastore, saved, &ids, kept.last().map(|place| place.head.id)).await?;

    if retention.is_off() {
        let keys = keys.into_iter().map(|entry| entry.key).filter(|key| key != RETENTION);
        datastore.delete(&keys.collect::<Vec<_>>()).await?;
    }
    Ok(())
}

#[derive(Default)]
struct Selection {
    kept: Vec<Place>,
    expired: Vec<Place>,
    /// No file for this point or a later one is deleted, since its record may be on its way.
    recent_from: Serial,
}

fn select(points: &[(Place, Timestamp)], retention: Retention, now: Timestamp) -> Selection {
    let mut selection = Selection::default();
    for (at, (place, _)) in points.iter().enumerate() {
        // Two collectors that race may give one serial to two heads.
        let next = points[at..].iter().find(|(next, _)| next.serial > place.serial);
        let next = next.map(|(next, stored)| (next, age(*stored, now)));
        let stays = next.is_none_or(|(next, age)| retention.keeps(place, next, age));
        if stays && !retention.is_off() { &mut selection.kept } else { &mut selection.expired }
            .push(*place);
        if let Some((next, _)) = next.filter(|&(_, age)| age >= retention.all) {
            selection.recent_from = next.serial;
        } else if at == 0 {
            selection.recent_from = place.serial;
        }
    }
    if retention.is_off() {
        selection.recent_from = Serial(u64::MAX);
    }
    selection
}

/// The points whose files the `kept` ones are built on, and those themselves.
fn needed(
    steps: impl Iterator<Item = Step>,
    kept: impl Iterator<Item = Serial>,
) -> BTreeSet<Serial> {
    let (mut steps, mut needed) = (Vec::from_iter(steps), BTreeSet::from_iter(kept));
    steps.sort_by_key(|step| std::cmp::Reverse(step.to));
    for step in steps {
        if needed.contains(&step.to) {
            needed.insert(step.from);
        }
    }
    needed
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::names::Published;
    use super::*;
    use crate::Fence;

    #[test]
    fn by_default_a_day_is_kept_whole_and_a_week_by_the_hour() {
        // A point every 20 minutes for 10 days, from ten past the hour.
        let time = |n: u64| Timestamp::UNIX_EPOCH + Duration::from_mins(20 * n - 10);
        let point = |n| {
            let id = PointId::parse(&format!("{n}-t{n}")).unwrap();
            let head = Published { id, lineage: Fence::FIRST, time: time(n) };
            (Place { serial: Serial(n), head, gaps: 0 }, time(n))
        };
        let points: Vec<_> = (1..=720).map(point).collect();
        let kept = |now| -> Vec<_> {
            select(&points, Retention::default(), now).kept.iter().map(|it| it.serial.0).collect()
        };
        // The first of each kind is the state that was current exactly that long ago.
        let expected: Vec<_> = (216..648).step_by(3).chain(648..=720).collect();
        assert_eq!(kept(time(720)), expected);
        assert_eq!(select(&points, Retention::default(), time(720)).recent_from, Serial(648));
        assert_eq!(kept(time(9000)), [720]);
    }
}
