//! What the content says of the order of two states, where the store's times cannot be trusted.

use std::cmp::Ordering;
use std::path::Path;

use base::clock::blocking;
use base::{Kind, PageCount, Result};
use query::remote::Remote;
use replica::generations::{Plan, Replay, Stored, read};
use replica::pages::Cache;
use replica::timeline::State;
use replica::{Catalog, Replica};
use rusqlite::Connection;

use super::build::Builder;
use crate::db_header::{self, Counters, Trend};
use crate::order::Order;
use crate::restore::local::connect;
use crate::restore::scratch::Scratch;

/// Where the header has the size of the database.
const PAGE_COUNT: std::ops::Range<usize> = 28..32;

/// Those in a snapshot's header. `None` if that is damaged.
pub(super) async fn counters(replica: Replica, snapshot: Stored) -> Result<Option<Counters>> {
    let files = vec![snapshot.clone()];
    let header = read(&replica, files, 2, None, move |it| Replay::header_of(it.advance(&snapshot)));
    match header.await {
        Ok(it) => Ok(Some(Counters::of(&it, PageCount(db_header::field(&it, PAGE_COUNT))))),
        Err(error) if error.kind == Kind::Damaged => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether no commits can have led from the `earlier` state to the `later`.
pub(super) fn has_gone_back(later: Option<Counters>, earlier: Option<Counters>) -> bool {
    later.zip(earlier).is_some_and(|(later, it)| later.trend_since(&it) == Trend::WentBack)
}

/// How the newest state of one replica of a database stands to that of another. Litestream 0.3 sends
/// the same WAL to each, though in other segments.
pub async fn compare(ours: (&Replica, &Plan), theirs: (&Replica, &Plan)) -> Result<Order> {
    let order = if ours.1.generation == theirs.1.generation {
        let end = async |(replica, plan): (&Replica, &Plan)| {
            let Some(last) = plan.segments.last().cloned() else { return Ok(plan.snapshot.at) };
            let files = vec![last.clone()];
            read(replica, files, 2, None, move |it| Replay::end_of(&last, it.advance(&last))).await
        };
        let (ours, theirs) = futures::try_join!(end(ours), end(theirs))?;
        Some(ours.cmp(&theirs))
    } else {
        let of =
            |(replica, plan): (&Replica, &Plan)| counters(replica.clone(), plan.snapshot.clone());
        let (a, b) = futures::try_join!(of(ours), of(theirs))?;
        Some(ours.1.snapshot.time.cmp(&theirs.1.snapshot.time)).filter(|order| match order {
            Ordering::Greater => !has_gone_back(a, b),
            Ordering::Less => !has_gone_back(b, a),
            Ordering::Equal => false,
        })
    };
    Ok(match order {
        Some(Ordering::Greater) => Order::Newer,
        Some(Ordering::Less) => Order::Older,
        Some(Ordering::Equal) => Order::Same,
        None => Order::Unknown,
    })
}

/// Whether the plan's state comes after the newest in the LTX files. `None` if nothing shows.
pub(super) async fn is_ahead_of_ltx(
    replica: &Replica,
    catalog: &Catalog,
    plan: Plan,
    scratch_dir: &Path,
) -> Result<Option<bool>> {
    let dir = scratch_dir.to_owned();
    let scratch = blocking(move || Scratch::create(&dir)).await?;
    let built = Builder::new(replica).build(&plan, &scratch.path("db")?).await?;
    let state = State::new(replica.past_generations(), catalog, catalog.latest()?)?;
    let ltx = Remote::open(state, &Cache::default()).await?;
    let (old, new) = blocking(move || {
        let new = Tallies::of(&*query::vfs::open(ltx)?)?;
        Result::<_>::Ok((Tallies::of(&connect(&built.path)?)?, new))
    })
    .await?;
    let orders =
        [old.checkpoints.cmp(&new.checkpoints), old.schema_changes.cmp(&new.schema_changes)];
    Ok(match (orders.contains(&Ordering::Greater), orders.contains(&Ordering::Less)) {
        (false, false) => old.pages.zip(new.pages).filter(|it| it.0 != it.1).map(|it| it.0 > it.1),
        (is_ahead, is_behind) => (is_ahead != is_behind).then_some(is_ahead),
    })
}

/// Numbers that never go down in the life of a database.
struct Tallies {
    /// Every Litestream counts its own in a table.
    checkpoints: i64,
    schema_changes: i64,
    /// Only a change of the schema lowers it. `None` with auto-vacuum, where any commit may.
    pages: Option<i64>,
}

impl Tallies {
    fn of(db: &Connection) -> Result<Self> {
        let number = |sql| db.query_row(sql, [], |row| row.get::<_, i64>(0));
        Ok(Self {
            checkpoints: match db.table_exists(None, "_litestream_seq")? {
                true => number("SELECT CAST(total(seq) AS INTEGER) FROM _litestream_seq")?,
                false => 0,
            },
            schema_changes: number("PRAGMA schema_version")?,
            pages: (number("PRAGMA auto_vacuum")? == 0).then_some(number("PRAGMA page_count")?),
        })
    }
}
