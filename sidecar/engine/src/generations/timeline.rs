//! The history of a replica of Litestream 0.3: each segment is a point, and reading one restores it.

use async_trait::async_trait;
use base::{Code, Error, Result};
use jiff::Timestamp;
use replica::Replica;
use replica::generations::{Generation, Generations, Name, Place, Stored};
use replica::timeline::{Entry, Gap, Point, State, Tags, Timeline};

use super::build::Builder;
use super::choice::newest_plan;
use super::translation::{Detail, translate};

pub struct GenerationTimeline {
    pub replica: Replica,
    pub generations: Generations,
}

fn point(generation: Name, file: &Stored) -> Point {
    Point {
        id: Place { generation, at: file.at }.to_string(),
        time: file.time,
        author: Some("litestream".into()),
        changed_bytes: Some(file.size),
    }
}

/// Oldest first. A lost segment within an index does not show in the names.
fn entries(generation: &Generation) -> Vec<Entry> {
    let (mut entries, mut wanted) = (Vec::new(), None);
    let mut snapshots = generation.snapshots.iter().peekable();
    let has_segments = |snapshot: &Stored| {
        generation.segments.binary_search_by_key(&snapshot.at, |segment| segment.at).is_ok()
    };
    for of_index in generation.segments.chunk_by(|a, b| a.at.index == b.at.index) {
        let first = of_index[0].at;
        while let Some(snapshot) = snapshots.next_if(|it| it.at <= first) {
            wanted = Some(snapshot.at.index);
            entries.extend(
                (!has_segments(snapshot)).then(|| Entry::Point(point(generation.name, snapshot))),
            );
        }
        match wanted.take() {
            Some(index) if (index, 0) == (first.index, first.offset) => {
                let is_too_early =
                    |it: &&[Stored]| generation.snapshots[0].may_be_ahead(Some(&it[0]), &it[1]);
                let points = &of_index[of_index.windows(2).take_while(is_too_early).count()..];
                entries.extend(points.iter().map(|it| Entry::Point(point(generation.name, it))));
                wanted = index.checked_add(1);
            }
            Some(index) => {
                let reason = format!(
                    "the start of index {index:08x} of generation {} is lost",
                    generation.name
                );
                entries.push(Entry::Gap(Gap { reason }));
            }
            None => {}
        }
    }
    entries.extend(snapshots.map(|it| Entry::Point(point(generation.name, it))));
    entries
}

#[async_trait]
impl Timeline for GenerationTimeline {
    async fn entries(&self, _: Option<Timestamp>) -> Result<Vec<Entry>> {
        Ok(self.generations.all().iter().flat_map(entries).rev().collect())
    }

    async fn state(&self, point: &Point) -> Result<State> {
        let place = Place::parse(&point.id);
        let found = place.and_then(|it| Some((self.generations.get(it.generation)?, it.at)));
        let (generation, last) = found
            .ok_or_else(|| Error::of(Code::PointUnknown, format!("no generation has {point}")))?;
        let plan = generation.plan(Some(last), None)?;
        let builder = Builder { checks: true, ..Builder::new(&self.replica) };
        let replica = translate(builder, &plan, Detail::LastState, &std::env::temp_dir()).await?;
        let catalog = replica.list().await?;
        State::new(replica, &catalog, catalog.latest()?)
    }

    fn tags(&self) -> Tags {
        Tags::of(&self.replica)
    }

    async fn latest(&self) -> Result<Point> {
        let plan = newest_plan(&self.replica, &self.generations).await?;
        Ok(point(plan.generation, plan.segments.last().unwrap_or(&plan.snapshot)))
    }
}
