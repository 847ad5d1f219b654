//! `history`.

mod results;

use std::process::ExitCode;
use std::time::Instant;

use base::Result;
use indicatif::DecimalBytes;
use jiff::Timestamp;
use replica::timeline::{Entry, Moment, Point, Tag, Timeline};
use serde::Serialize;

use self::results::{Outcome, Stretch};
use crate::output;
use crate::timeline::TimelineArgs;

/// List the points that restore, newest first
///
/// Each has an id, a time, who wrote it, the stored size of what changed, and its tags.
///
/// With --sql, the statement is run at every point, and only the points at which its result changes
/// are listed. UNTIL is the last point that still gives that result.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar history --replica s3://bucket/app --since 2h
  swamp-sidecar history --replica s3://bucket/app --sql 'select count(*) from notes'")]
pub struct Args {
    #[command(flatten)]
    timeline: TimelineArgs,

    /// Leave out what is older: a time, a phrase such as "2 hours ago", or a duration such as 2h
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,

    /// Read-only SQL with a small result, such as a count
    #[arg(long, allow_hyphen_values = true)]
    sql: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    points: Vec<ShownPoint<'a>>,
    gaps: Vec<ShownGap<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ShownPoint<'a> {
    id: &'a str,
    time: String,
    author: Option<&'a str>,
    changed_bytes: Option<u64>,
    tags: Vec<&'a str>,
    #[serde(flatten)]
    stretch: Option<&'a Stretch>,
}

#[derive(Serialize)]
struct ShownGap<'a> {
    after: Option<&'a str>,
    before: Option<&'a str>,
    reason: &'a str,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let Args { timeline, since, sql, json } = args;
    let timeline = timeline.open().await?;
    let printing = print(&*timeline, since, sql.as_deref(), json, None);
    let (printed, earlier) = futures::join!(printing, timeline.earlier_states());
    printed?;
    earlier.iter().for_each(|earlier| output::note(format!("Note: {earlier}")));
    Ok(ExitCode::SUCCESS)
}

/// With a deadline, the SQL is [confined](query::confined).
pub async fn print(
    timeline: &dyn Timeline,
    since: Option<Moment>,
    sql: Option<&str>,
    json: bool,
    deadline: Option<Instant>,
) -> Result<()> {
    let (since, store) = (since.map(|it| it.at(Timestamp::now())), timeline.tags());
    let (mut entries, tags) = futures::try_join!(timeline.entries(since), store.list())?;
    let only_tagged = add_tagged(&mut entries, &tags);
    let is_old = |entry: &Entry| point(entry).is_some_and(|it| Some(it.time) < since);
    // Clocks may disagree, so an old point need not end the list.
    let recent = entries.iter().rposition(|entry| point(entry).is_some() && !is_old(entry));
    let end = (recent.unwrap_or(0)..entries.len()).find(|&at| is_old(&entries[at]));
    entries.truncate(end.unwrap_or(entries.len()));

    let stretches = match sql {
        Some(sql) => {
            Some(results::stretches(timeline, &entries, &only_tagged, sql, deadline).await?)
        }
        None => None,
    };
    let (mut report, mut lines) = (Report::default(), Vec::new());
    for (at, entry) in entries.iter().enumerate() {
        let stretch = stretches.as_ref().map(|all| all.get(&at));
        match entry {
            Entry::Gap(gap) => {
                let id = |at: Option<usize>| Some(&*point(entries.get(at?)?)?.id);
                let (after, before) = (id(Some(at + 1)), id(at.checked_sub(1)));
                report.gaps.push(ShownGap { after, before, reason: &gap.reason });
                lines.push(["gap", "", "", "", &gap.reason].map(String::from));
            }
            Entry::Point(_) if matches!(stretch, Some(None)) => {}
            Entry::Point(point) => {
                let shown = ShownPoint::new(point, &tags, stretch.flatten());
                lines.push(shown.line());
                report.points.push(shown);
            }
        }
    }
    match (json, stretches.is_some()) {
        (true, _) => output::json(&report)?,
        (_, true) => output::table(["ID", "TIME", "AUTHOR", "UNTIL", "RESULT"], lines)?,
        (_, false) => output::table(["ID", "TIME", "AUTHOR", "CHANGED", "TAGS"], lines)?,
    }
    Ok(())
}

/// Adds the points that only a tag still keeps, and returns those tags.
fn add_tagged<'a>(entries: &mut Vec<Entry>, tags: &'a [Tag]) -> Vec<&'a Tag> {
    let mut added = Vec::new();
    for tag in tags {
        if !entries.iter().filter_map(point).any(|it| it.is_same(&tag.point)) {
            let is_older = |entry: &Entry| point(entry).is_some_and(|it| it.time < tag.point.time);
            let at = entries.iter().position(is_older).unwrap_or(entries.len());
            entries.insert(at, Entry::Point(tag.point.clone()));
            added.push(tag);
        }
    }
    added
}

fn point(entry: &Entry) -> Option<&Point> {
    match entry {
        Entry::Point(point) => Some(point),
        Entry::Gap(_) => None,
    }
}

impl<'a> ShownPoint<'a> {
    fn new(point: &'a Point, tags: &'a [Tag], stretch: Option<&'a Stretch>) -> Self {
        Self {
            id: &point.id,
            time: format!("{:.3}", point.time),
            author: point.author.as_deref(),
            changed_bytes: point.changed_bytes,
            tags: tags.iter().filter(|it| it.point.is_same(point)).map(|it| &*it.name).collect(),
            stretch,
        }
    }

    fn line(&self) -> [String; 5] {
        let size = self.changed_bytes.map_or("-".into(), |it| DecimalBytes(it).to_string());
        let [fourth, fifth] = match self.stretch {
            Some(Stretch { until, outcome }) => [until.clone(), Outcome::to_string(outcome)],
            None => [size, self.tags.join(" ")],
        };
        [self.id.into(), self.time.clone(), self.author.unwrap_or("-").into(), fourth, fifth]
    }
}
