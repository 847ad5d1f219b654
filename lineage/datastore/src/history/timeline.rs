//! A datastore's history, for those who read it. Nothing here writes, except to make a tag.
//!
//! A gap is shown wherever swamp may have deleted a head before any process of ours saw it. The
//! heads of one long turn of swamp's overwrite each other and leave no trace, so those show no gap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use async_trait::async_trait;
use base::mutex::lock;
use base::{Code, Context, Error, Kind, Result};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use replica::timeline::{Entry, Gap, Point, State, Tag, Tags, Timeline};
use replica::{Catalog, total_size};
use tokio::sync::OnceCell;

use super::archive::is_lost;
use super::backlog::{Backlog, Pending};
use super::names::{FILES, Place, PointId, Published, TAGS};
use super::record::{self, Record};
use super::{chunks, view};
use crate::record::ENCRYPTION_KEY;
use crate::{Datastore, DatastoreState, Event, Events, Fence, StateCache, state};

const REQUESTS_MAX: usize = 64;
const MISSED: &str = "any heads that were published here have been deleted, and were not kept";
const LOST: &str = "the files of a point are lost";

/// The history as it was when it was opened.
pub struct History {
    datastore: Datastore,
    state: DatastoreState,
    /// Oldest first.
    items: OnceCell<Vec<Item>>,
    records: Mutex<BTreeMap<Place, Record>>,
    catalogs: tokio::sync::Mutex<BTreeMap<Fence, Catalog>>,
}

#[derive(Clone, Copy)]
struct Item {
    head: Published,
    /// `None` for a head that is still only in its lineage.
    place: Option<Place>,
    follows_gap: bool,
}

impl History {
    pub async fn open(datastore: &Datastore) -> Result<Self> {
        let state = state::read(datastore, &mut StateCache::default()).await?;
        Ok(Self::of(datastore, state))
    }

    pub fn of(datastore: &Datastore, state: DatastoreState) -> Self {
        let (items, records, catalogs) = Default::default();
        Self { datastore: datastore.clone(), state, items, records, catalogs }
    }

    /// The fence under which the current head was published.
    pub fn last_writer(&self) -> Option<Fence> {
        self.current().map(|head| head.id.writer)
    }

    /// Tags the current head for 30 days. `None` if nothing is published.
    pub async fn tag_current(&self, reason: &str) -> Result<Option<Tag>> {
        let Some(head) = self.current() else { return Ok(None) };
        let (point, state) = (self.point(head, None), self.in_lineage(head).await?);
        let tag =
            self.tags().create_automatic(reason, &point, &state, self.datastore.clock()).await?;
        self.tagged(&point).await.map(|()| Some(tag))
    }

    /// The same before a step that is also the way out of a damaged lineage, and so goes on
    /// without the tag.
    pub async fn tag_unless_damaged(&self, reason: &str, events: &Events) -> Result<()> {
        match self.tag_current(reason).await {
            Err(error) if is_lost(&error) => {
                events(Event::Warning(format!("the published state cannot be tagged: {error}")));
                Ok(())
            }
            tagged => tagged.map(drop).during(|| "tag the published state"),
        }
    }

    fn current(&self) -> Option<Published> {
        self.state.current().map(Published::of)
    }

    async fn items(&self) -> Result<&[Item]> {
        Ok(self.items.get_or_try_init(|| self.list()).await?)
    }

    async fn list(&self) -> Result<Vec<Item>> {
        // In this order, a head that becomes a point meanwhile is found twice, and never missed.
        let backlog = Backlog::read(&self.datastore, &self.state).await?;
        let (mut items, mut seen, mut gaps) = (Vec::new(), BTreeSet::new(), None);
        for (place, _) in record::list(&self.datastore).await? {
            if seen.insert(place.head) {
                let follows_gap = gaps.replace(place.gaps).is_some_and(|gaps| gaps < place.gaps);
                items.push(Item { head: place.head, place: Some(place), follows_gap });
            }
        }
        let newest = self
            .state
            .current()
            .map(|head| Pending { head: Published::of(head), follows_gap: false });
        for Pending { head, follows_gap } in backlog.heads.into_iter().chain(newest) {
            if seen.insert(head) {
                let later = items
                    .iter()
                    .rev()
                    .take_while(|item| item.head.time > head.time && item.head.id > head.id);
                let at = items.len() - later.count();
                items.insert(at, Item { head, place: None, follows_gap });
            }
        }
        Ok(items)
    }

    async fn record(&self, place: Place) -> Result<Option<Record>> {
        if let Some(known) = lock(&self.records).get(&place) {
            return Ok(Some(known.clone()));
        }
        // The sizes in it are not those of the files until then.
        self.state.check_encryption_finished()?;
        let record = Record::read(&self.datastore, place).await?;
        lock(&self.records).extend(record.clone().map(|record| (place, record)));
        Ok(record)
    }

    async fn with_catalog<T>(&self, lineage: Fence, look: impl FnOnce(&Catalog) -> T) -> Result<T> {
        let mut catalogs = self.catalogs.lock().await;
        if let Some(known) = catalogs.get(&lineage) {
            return Ok(look(known));
        }
        let catalog = self.datastore.replica(lineage).list_settled().await?;
        Ok(look(catalogs.entry(lineage).or_insert(catalog)))
    }

    async fn in_lineage(&self, Published { id, lineage, .. }: Published) -> Result<State> {
        let replica = self.datastore.replica(lineage);
        self.with_catalog(lineage, |catalog| State::new(replica, catalog, id.txid)).await?
    }

    fn point(&self, head: Published, changed_bytes: Option<u64>) -> Point {
        let start = self.state.lineages.get(&head.lineage).and_then(|it| it.start.as_ref());
        let author = start.map(|start| start.holder.clone());
        Point { id: head.id.to_string(), time: head.time, author, changed_bytes }
    }

    /// `None` if it does not restore. `files` are all that the history has, if they were listed.
    async fn describe(&self, at: usize, files: Option<&BTreeSet<String>>) -> Result<Option<Point>> {
        let items = self.items().await?;
        let Item { head, place, .. } = items[at];
        if let Some(place) = place {
            let is_whole = |record: &Record| {
                files.is_none_or(|files| record.files.iter().all(|it| files.contains(&it.key())))
            };
            if let Some(record) = self.record(place).await?.filter(is_whole) {
                let point = self.point(head, record.changed_bytes);
                return Ok(Some(Point { author: record.author, ..point }));
            }
            if self.current() != Some(head) {
                return Ok(None);
            }
        }
        let before = at.checked_sub(1).map(|before| items[before].head.id.txid);
        let step = self.with_catalog(head.lineage, |catalog| {
            catalog.plan(head.id.txid).and_then(|_| catalog.plan_from(before, head.id.txid))
        });
        match step.await? {
            Ok(step) => Ok(Some(self.point(head, Some(total_size(&step))))),
            Err(_) if place.is_some() => Ok(None),
            // It may have become a point, and its lineage have gone, since the listing.
            Err(_) => Ok(self.kept_since(head).await?.map(|record| Point {
                author: record.author,
                ..self.point(head, record.changed_bytes)
            })),
        }
    }

    async fn kept_since(&self, head: Published) -> Result<Option<Record>> {
        match record::list(&self.datastore).await?.iter().find(|(place, _)| place.head == head) {
            Some(&(place, _)) => self.record(place).await,
            None => Ok(None),
        }
    }

    async fn position_of(&self, id: PointId) -> Result<Option<usize>> {
        Ok(self.items().await?.iter().rposition(|item| item.head.id == id))
    }
}

fn gap(reason: &str) -> Gap {
    Gap { reason: reason.into() }
}

fn expired(id: PointId) -> Error {
    Error::of(Code::PointExpired, format!("the history no longer has the point {id}"))
        .with_hint("`history` lists the points, and `lineage retention` says how long they stay")
}

#[async_trait]
impl Timeline for History {
    async fn entries(&self, since: Option<Timestamp>) -> Result<Vec<Entry>> {
        let items = self.items().await?;
        let files = self.datastore.ask(self.datastore.store().list(FILES)).await?;
        let files = files.into_iter().map(|file| file.key).collect();
        // The point before `since` is the state at that time.
        let first = items.iter().position(|item| Some(item.head.time) >= since);
        let wanted = (first.unwrap_or(items.len()).saturating_sub(1)..items.len()).rev();
        let describing: Vec<_> = wanted.clone().map(|at| self.describe(at, Some(&files))).collect();
        let points: Vec<_> = stream::iter(describing).buffered(REQUESTS_MAX).try_collect().await?;
        let mut entries = Vec::new();
        for (at, point) in wanted.zip(points) {
            entries.push(point.map_or_else(|| Entry::Gap(gap(LOST)), Entry::Point));
            entries.extend(items[at].follows_gap.then(|| Entry::Gap(gap(MISSED))));
        }
        entries.dedup_by(|a, b| matches!((a, b), (Entry::Gap(_), Entry::Gap(_))));
        // Points expire from this end while they are read.
        entries.pop_if(|oldest| matches!(oldest, Entry::Gap(_)));
        Ok(entries)
    }

    async fn state(&self, point: &Point) -> Result<State> {
        let id = PointId::parse(&point.id).ok_or_else(|| Error::failed("not a point's id"))?;
        let current = self.current().filter(|head| head.id == id);
        let (head, place) = match current {
            // Its lineage has it without a listing of the points.
            Some(head) => (head, None),
            None => {
                let at = self.position_of(id).await?.ok_or_else(|| expired(id))?;
                let item = self.items().await?[at];
                (item.head, item.place)
            }
        };
        let mut record = match place {
            Some(place) => self.record(place).await?,
            None => None,
        };
        if record.is_none() {
            match self.in_lineage(head).await {
                Err(error) if matches!(error.kind, Kind::NotFound | Kind::Damaged) => {
                    record = self.kept_since(head).await?;
                }
                outcome => return outcome,
            }
        }
        let record = record.ok_or_else(|| expired(id))?;
        Ok(view::state(&self.datastore, &record.files))
    }

    fn tags(&self) -> Tags {
        Tags::new(self.datastore.store().clone(), TAGS, ENCRYPTION_KEY)
    }

    async fn tagged(&self, point: &Point) -> Result<()> {
        let Some(id) = PointId::parse(&point.id).filter(|id| id.cursor > 0) else { return Ok(()) };
        // A head that is a point already has had its chunks saved.
        let heads = Backlog::read(&self.datastore, &self.state).await?.heads;
        match heads.first().zip(heads.last()).filter(|(first, _)| first.head.id <= id) {
            Some((first, last)) => {
                chunks::save(&self.datastore, first.head.id..=last.head.id).await
            }
            None => Ok(()),
        }
    }

    async fn latest(&self) -> Result<Point> {
        let head = self.state.current().ok_or_else(|| {
            Error::of(Code::ReplicaEmpty, format!("nothing is published in {}", self.state.root))
        })?;
        Ok(self.point(Published::of(head), None))
    }

    async fn find(&self, id: &str) -> Result<Option<Point>> {
        let Some(id) = PointId::parse(&id.to_ascii_lowercase()) else { return Ok(None) };
        match self.position_of(id).await? {
            Some(at) => self.describe(at, None).await?.ok_or_else(|| expired(id)).map(Some),
            None if self.state.current().is_some_and(|it| id < PointId::of(it)) => Err(expired(id)),
            None => Ok(None),
        }
    }

    async fn last_before(&self, time: Timestamp) -> Result<Option<Point>> {
        let items = self.items().await?;
        let Some(at) = items.iter().rposition(|item| item.head.time < time) else {
            return Ok(None);
        };
        let point = self.describe(at, None).await?.ok_or_else(|| expired(items[at].head.id))?;
        match items.get(at + 1).is_some_and(|next| next.follows_gap) {
            true => Err(gap(MISSED).hides(time, &point)),
            false => Ok(Some(point)),
        }
    }
}
