//! The earlier states of a database, as a user names them: by id, tag or time.
//!
//! A plain replica and a datastore keep their past differently. Each is a [`Timeline`], and that is
//! all that the commands know of it.

mod plain;
mod points;
mod tags;
#[cfg(test)]
mod tests;
mod wanted;

use async_trait::async_trait;
use base::{Code, Error, Result, printable};
use jiff::Timestamp;

pub use self::plain::Plain;
pub use self::points::{Entry, Gap, Point, State};
pub use self::tags::{Tag, Tags, check_name};
pub use self::wanted::{Moment, Wanted};

#[async_trait]
pub trait Timeline: Send + Sync {
    /// The points that restore, and the gaps between them, newest first. What is older than `since`
    /// may be left out.
    async fn entries(&self, since: Option<Timestamp>) -> Result<Vec<Entry>>;

    /// The files that restore one of this timeline's points.
    async fn state(&self, point: &Point) -> Result<State>;

    fn tags(&self) -> Tags;

    /// Is called once a point has a new tag, to keep what its state needs besides its files.
    async fn tagged(&self, _point: &Point) -> Result<()> {
        Ok(())
    }

    /// A sentence on the states from before the oldest point, if something else restores them.
    async fn earlier_states(&self) -> Option<&'static str> {
        None
    }

    async fn latest(&self) -> Result<Point> {
        let newest = self.entries(None).await?.into_iter().find_map(Entry::into_point);
        newest.ok_or_else(|| Error::of(Code::ReplicaEmpty, "the history has no points"))
    }

    async fn find(&self, id: &str) -> Result<Option<Point>> {
        let mut points = self.entries(None).await?.into_iter().filter_map(Entry::into_point);
        Ok(points.find(|point| point.id == id))
    }

    /// The last point from strictly before `time`. It fails if a gap may hide a later one.
    async fn last_before(&self, time: Timestamp) -> Result<Option<Point>> {
        let mut gap = None::<Gap>;
        for entry in self.entries(None).await? {
            match (entry, &gap) {
                (Entry::Gap(found), _) => gap = Some(found),
                (Entry::Point(point), _) if point.time >= time => gap = None,
                (Entry::Point(point), None) => return Ok(Some(point)),
                (Entry::Point(point), Some(gap)) => return Err(gap.hides(time, &point)),
            }
        }
        Ok(None)
    }
}

/// A point, and the files that restore it.
#[derive(Clone)]
pub struct Found {
    pub point: Point,
    pub state: State,
}

/// What a rollback did.
#[derive(Clone, Debug)]
pub struct RolledBack {
    pub to: Point,
    /// Of the state that was replaced. `None` if it was that of `to`, so that nothing was changed.
    pub undo: Option<Tag>,
    /// The newest point afterwards.
    pub now: Point,
}

pub async fn resolve(timeline: &dyn Timeline, wanted: &Wanted, now: Timestamp) -> Result<Found> {
    let point = match wanted {
        Wanted::Latest => timeline.latest().await?,
        Wanted::Tag(name) => match timeline.tags().get(name).await? {
            Some(tag) => return tagged(timeline, tag).await,
            None => return Err(no_such_tag(timeline, name).await),
        },
        Wanted::Id(id) => match timeline.find(id).await {
            Ok(Some(point)) => point,
            Err(error) if !error.has_code(Code::PointExpired) => return Err(error),
            missing => {
                let mut tags = timeline.tags().list().await?.into_iter();
                return match tags.find(|tag| tag.point.id.eq_ignore_ascii_case(id)) {
                    Some(tag) => tagged(timeline, tag).await,
                    None => Err(missing.err().unwrap_or_else(|| no_such_id(id))),
                };
            }
        },
        Wanted::Before(moment) => {
            let time = moment.at(now);
            match timeline.last_before(time).await? {
                Some(point) => point,
                None => return Err(before_history(timeline, time).await?),
            }
        }
    };
    Ok(Found { state: timeline.state(&point).await?, point })
}

async fn tagged(timeline: &dyn Timeline, tag: Tag) -> Result<Found> {
    Ok(Found { state: timeline.tags().state(&tag).await?, point: tag.point })
}

async fn no_such_tag(timeline: &dyn Timeline, name: &str) -> Error {
    let tags = timeline.tags().list().await.unwrap_or_default();
    let distances = tags.iter().map(|tag| (strsim::levenshtein(&tag.name, name), &tag.name));
    let hint = match distances.min().filter(|&(distance, _)| distance <= 3) {
        Some((_, nearest)) => format!("there is a tag {nearest}"),
        None => format!("`history` lists the points. {}", wanted::FORMS),
    };
    Error::of(Code::PointUnknown, format!("there is no tag {name}")).with_hint(hint)
}

fn no_such_id(id: &str) -> Error {
    // A short id is not simply accepted, since `1d` and `2026` look like one too.
    let hint = match id.len() < 16 && id.chars().all(|c| c.is_ascii_hexdigit()) {
        true => format!("a TXID is written in full, as in {id:0>16}. {}", wanted::FORMS),
        false => format!("`history` lists the points. {}", wanted::FORMS),
    };
    Error::of(Code::PointUnknown, format!("the history has no point {}", printable(id)))
        .with_hint(hint)
}

async fn before_history(timeline: &dyn Timeline, time: Timestamp) -> Result<Error> {
    let oldest = match timeline.entries(None).await?.into_iter().rev().find_map(Entry::into_point) {
        Some(oldest) => oldest,
        None => timeline.latest().await?,
    };
    let message =
        format!("the history has nothing from before {time:.3}: the oldest point is {oldest}");
    let error = Error::of(Code::PointBeforeHistory, message);
    let tags = timeline.tags().list().await?;
    Ok(match tags.iter().find(|tag| tag.point.time < time) {
        Some(tag) => error.with_hint(format!("the tag {} keeps {}", tag.name, tag.point)),
        None => Error { hint: timeline.earlier_states().await.map(String::from), ..error },
    })
}
