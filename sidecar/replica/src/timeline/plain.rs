//! The history of a plain replica: each TXID that restores is a point, and is its own id.

use std::pin::pin;
use std::sync::Mutex;

use async_trait::async_trait;
use base::mutex::lock;
use base::{Code, Result, Txid};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::Timeline;
use super::points::{Entry, Gap, Point, State, expired};
use super::tags::Tags;
use crate::point::{Target, header_at, is_about_one_file, resolve};
use crate::{Catalog, FileInfo, Level, Replica, generations};

const HEADERS_AT_ONCE: usize = 64;

/// A replica as one listing showed it.
pub struct Plain {
    replica: Replica,
    catalog: Catalog,
    /// The points that were found by a time, and whose plans leave out a snapshot from after it.
    found_by_time: Mutex<Vec<State>>,
}

impl Plain {
    pub async fn open(replica: &Replica) -> Result<Self> {
        Ok(Self::new(replica, replica.list_settled().await?))
    }

    pub fn new(replica: &Replica, catalog: Catalog) -> Self {
        Self { replica: replica.clone(), catalog, found_by_time: Mutex::default() }
    }

    /// Some file of the catalog must end at `txid`.
    async fn point(&self, catalog: &Catalog, txid: Txid) -> Result<Point> {
        let file = catalog.ending_at(txid).next().expect("a point is the end of a file");
        let header = match header_at(&self.replica, catalog, txid).await {
            Err(error) if is_about_one_file(&error) => None,
            header => Some(header?),
        };
        let author = header.and_then(|header| match (header.node, header.digest) {
            (0, None) => Some("litestream".into()),
            (0, Some(_)) => None,
            (node, _) => Some(format!("copy {:08x}", node >> 32)),
        });
        // A snapshot's size says nothing of what changed.
        let is_step = !file.id.is_image() || txid == Txid::FIRST;
        Ok(Point {
            id: txid.to_string(),
            time: header.map_or(file.time, |header| header.time),
            author,
            changed_bytes: is_step.then(|| file.size.saturating_sub(FileInfo::EMPTY_BYTES)),
        })
    }

    async fn restorable_point(&self, catalog: &Catalog, txid: Txid) -> Result<Point> {
        catalog.plan(txid).map_err(expired)?;
        self.point(catalog, txid).await
    }
}

/// The TXIDs that are lost between the point `older` and the next. Those that were merged are not.
fn gap(catalog: &Catalog, older: Txid, newer: Option<Txid>) -> Option<Gap> {
    let is_merge = |file: &FileInfo| {
        file.id.level != Level::SNAPSHOT
            && file.id.continues(Some(older))
            && Some(file.id.max) >= newer
    };
    let last = match newer {
        // A snapshot may be a point in the middle of a merge. The first look only saves time.
        Some(newer) if catalog.ending_at(newer).chain(catalog.iter()).any(is_merge) => None,
        Some(newer) => newer.previous(),
        None => catalog.newest(),
    };
    let (first, last) = (older.next(), last.filter(|&last| last > older)?);
    Some(Gap { reason: format!("TXIDs {first} to {last} have expired or are lost") })
}

#[async_trait]
impl Timeline for Plain {
    async fn entries(&self, since: Option<Timestamp>) -> Result<Vec<Entry>> {
        let catalog = &self.catalog;
        let read = |txid| async move { self.point(catalog, txid).await.map(|point| (txid, point)) };
        let txids = stream::iter(catalog.points().into_iter().rev());
        let mut points = pin!(txids.map(read).buffered(HEADERS_AT_ONCE));
        let (mut entries, mut newer) = (Vec::new(), None);
        while let Some((txid, point)) = points.try_next().await? {
            entries.extend(gap(catalog, txid, newer.replace(txid)).map(Entry::Gap));
            let is_last = Some(point.time) < since;
            entries.push(Entry::Point(point));
            if is_last {
                break;
            }
        }
        Ok(entries)
    }

    async fn state(&self, point: &Point) -> Result<State> {
        let txid = point.id.parse()?;
        match lock(&self.found_by_time).iter().find(|state| state.txid == txid) {
            Some(state) => Ok(state.clone()),
            None => State::new(self.replica.clone(), &self.catalog, txid).map_err(expired),
        }
    }

    fn tags(&self) -> Tags {
        Tags::of(&self.replica)
    }

    async fn earlier_states(&self) -> Option<&'static str> {
        let names = self.replica.store.children(&self.replica.prefix).await.ok()?;
        names.iter().any(|name| name == generations::FOLDER).then_some(
            "`restore -timestamp` and `restore -generation` reach the earlier states that Litestream 0.3 wrote",
        )
    }

    /// If the highest TXID does not restore, no older one is taken instead.
    async fn latest(&self) -> Result<Point> {
        let catalog = &self.catalog;
        let latest = self.replica.latest(catalog)?;
        catalog.plan(latest)?;
        self.point(catalog, latest).await
    }

    async fn find(&self, id: &str) -> Result<Option<Point>> {
        let catalog = &self.catalog;
        match id.parse().ok().filter(|&txid| Some(txid) <= catalog.newest()) {
            Some(txid) => self.restorable_point(catalog, txid).await.map(Some),
            None => Ok(None),
        }
    }

    async fn last_before(&self, time: Timestamp) -> Result<Option<Point>> {
        self.replica.latest(&self.catalog)?;
        let mut catalog = self.catalog.clone();
        let txid = match resolve(&self.replica, &mut catalog, Target::Time(time)).await {
            Err(error) if error.has_code(Code::ReplicaLacksRestorePoint) => return Ok(None),
            Err(error) if error.has_code(Code::ReplicaHasGap) => {
                return Err(error.reported_as(Code::PointInGap));
            }
            txid => txid?,
        };
        let points = catalog.points();
        let (before, after) = points.split_at(points.partition_point(|&point| point <= txid));
        let Some(&older) = before.last() else { return Ok(None) };
        let point = self.point(&catalog, older).await?;
        if let Some(gap) = gap(&catalog, older, after.first().copied()) {
            return Err(gap.hides(time, &point));
        }
        if catalog.len() < self.catalog.len() {
            let state = State::new(self.replica.clone(), &catalog, older)?;
            lock(&self.found_by_time).push(State { before: Some(time), ..state });
        }
        Ok(Some(point))
    }
}
