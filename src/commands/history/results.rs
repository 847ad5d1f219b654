//! Running one statement at every point, to see where its result changes.
//!
//! No point is skipped, as a bisection would: a result may change and change back.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::pin::pin;
use std::time::Instant;

use base::clock::blocking;
use base::{Code, Error, Result};
use futures::{StreamExt, stream};
use query::remote::Remote;
use query::sql::{Sink, Value};
use query::{confined, vfs};
use replica::pages::Cache;
use replica::timeline::{Entry, Point, Tag, Timeline};
use serde::{Serialize, Serializer};

use crate::progress::Progress;
use crate::rows;

const POINTS_AT_ONCE: usize = 8;
const RESULT_BYTES_MAX: usize = 64 << 10;

/// Points in a row that give one result.
#[derive(Serialize)]
pub struct Stretch {
    /// The id of the newest.
    pub until: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Result(Rows),
    /// Such as a table that did not exist then.
    Error(String),
}

#[derive(Default)]
pub struct Rows {
    /// The columns and the rows of each statement.
    statements: Vec<(Vec<String>, Vec<Vec<Value>>)>,
    bytes: usize,
}

/// By the place in `entries` of their oldest point. It fails if the SQL does so at every point.
pub async fn stretches(
    timeline: &dyn Timeline,
    entries: &[Entry],
    only_tagged: &[&Tag],
    sql: &str,
    deadline: Option<Instant>,
) -> Result<BTreeMap<usize, Stretch>> {
    let (cache, progress) = (Cache::default(), Progress::new(""));
    let evaluate = async |point: &Point| {
        let state = match only_tagged.iter().find(|tag| tag.point.is_same(point)) {
            Some(tag) => timeline.tags().state(tag).await?,
            None => timeline.state(point).await?,
        };
        let (pages, sql) = (Remote::open(state, &cache).await?, sql.to_owned());
        blocking(move || {
            let mut rows = Rows::default();
            confined::run(&vfs::open(pages)?, &sql, &mut rows, deadline).map(|()| rows)
        })
        .await
    };
    let points = entries.iter().enumerate().filter_map(|(at, it)| Some((at, super::point(it)?)));
    let outcomes = stream::iter(points).map(async |(at, point)| (at, point, evaluate(point).await));
    let mut outcomes = pin!(outcomes.buffered(POINTS_AT_ONCE));

    let mut stretches = BTreeMap::<usize, Stretch>::new();
    while let Some((at, point, outcome)) = outcomes.next().await {
        progress.waiting(&format!("Running the SQL at point {} of {}", at + 1, entries.len()));
        let outcome = match outcome {
            Ok(rows) => Outcome::Result(rows),
            Err(error) if error.has_code(Code::SqlFailed) => Outcome::Error(error.message),
            // It was merged into a later point since the listing.
            Err(error) if error.has_code(Code::PointExpired) => continue,
            Err(error) => return Err(error.during(format!("at {point}"))),
        };
        let same = stretches.last_entry().filter(|last| last.get().outcome == outcome);
        let until = same.map_or_else(|| point.id.clone(), |last| last.remove().until);
        stretches.insert(at, Stretch { until, outcome });
    }
    let errors = stretches.values().map(|stretch| match &stretch.outcome {
        Outcome::Result(_) => None,
        Outcome::Error(message) => Some(message),
    });
    match errors.collect::<Option<Vec<_>>>().as_deref() {
        Some([newest, ..]) => Err(Error::of(Code::SqlFailed, newest)),
        _ => Ok(stretches),
    }
}

impl Rows {
    fn each(&self) -> impl Iterator<Item = (&[String], &[Value])> {
        let statements = self.statements.iter();
        statements.flat_map(|(columns, rows)| rows.iter().map(|row| (&columns[..], &row[..])))
    }
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.each().eq(other.each())
    }
}

impl Sink for Rows {
    fn begin(&mut self, columns: Vec<String>) -> Result<()> {
        self.statements.push((columns, Vec::new()));
        Ok(())
    }

    fn row(&mut self, values: Vec<Value>) -> Result<()> {
        self.bytes += values.iter().map(|value| rows::plain(value).len() + 1).sum::<usize>();
        if self.bytes > RESULT_BYTES_MAX {
            return Err(Error::usage(format!("the result is over {} KiB", RESULT_BYTES_MAX >> 10))
                .with_hint("select a count or a few rows here, and the rest with `query --at`"));
        }
        self.statements.last_mut().expect("a statement has begun").1.push(values);
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.each().map(|(columns, row)| rows::json_value(columns, row)))
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cell = |value: &Value| match value {
            Value::Text(bytes) => String::from_utf8_lossy(bytes).into(),
            other => rows::literal(other),
        };
        let line = |(_, row): (_, &[Value])| row.iter().map(cell).collect::<Vec<_>>().join("|");
        match self {
            Self::Error(message) => write!(f, "({message})"),
            Self::Result(rows) if rows.each().next().is_none() => f.write_str("(no rows)"),
            Self::Result(rows) => {
                f.write_str(&rows.each().map(line).collect::<Vec<_>>().join("; "))
            }
        }
    }
}
