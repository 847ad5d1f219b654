//! Whether a state comes from LTX files or from a generation, and from which.

use std::path::Path;

use base::{Code, Error, Kind, Result};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use replica::generations::{
    Generation, Generations, Name, Plan, Position, Standing, Upgrade, check_built_in,
};
use replica::point::{Target, captured, last_before};
use replica::{Catalog, Listed, Replica};

use super::evidence::{self, has_gone_back};

/// Generations that were written this close together may owe their order to a copy of the replica.
const COPY_TIME: SignedDuration = SignedDuration::from_mins(10);
const READS_AT_ONCE: usize = 8;
/// How many generations a hint names.
const NAMED_MAX: usize = 8;

/// What `-generation` and `-index` ask for. With either, the LTX files are left aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pick {
    pub generation: Option<Name>,
    pub last: Option<Position>,
}

pub enum Source {
    /// Its listings pass over the generations, and the next takes no request.
    Ltx(Replica),
    Generation(Plan),
}

/// Lists the replica. Where times are in doubt, it builds a state under `scratch_dir`.
pub async fn choose(
    replica: &Replica,
    target: Target,
    pick: Pick,
    scratch_dir: &Path,
) -> Result<Source> {
    let (catalog, generations) = replica.list_with_generations().await?;
    let before = if let Target::Time(time) = target { Some(time) } else { None };
    let is_newest = || are_newest(replica, &catalog, &generations, scratch_dir);
    let plan = match target {
        _ if generations.is_empty() && catalog.is_empty() => None,
        _ if pick != Pick::default() => Some(picked(replica, &generations, pick, before).await?),
        _ if generations.is_empty() => None,
        Target::Txid(_) if catalog.is_empty() => {
            let cause = "the replica has only files of Litestream 0.3, which have no TXIDs";
            return Err(Error::of(Code::ReplicaLacksRestorePoint, cause)
                .with_hint("use -timestamp, or -generation and -index"));
        }
        Target::Txid(_) => None,
        Target::Latest => match is_newest().await? {
            true => Some(newest_plan(replica, &generations).await?),
            false => None,
        },
        Target::Time(time) if catalog.is_empty() => Some(plan_before(&generations, time)?),
        Target::Time(time) => {
            if_later_than_ltx(replica, &catalog, &generations, time, is_newest().await?).await?
        }
    };
    Ok(match plan {
        Some(plan) => Source::Generation(plan),
        None => Source::Ltx(replica.past_generations().with_listing(Some(Listed::now(catalog)))),
    })
}

async fn picked(
    replica: &Replica,
    generations: &Generations,
    pick: Pick,
    before: Option<Timestamp>,
) -> Result<Plan> {
    let generation = match pick.generation {
        Some(name) => {
            generations.get(name).ok_or_else(|| lacks(generations, &format!(" {name}")))?
        }
        None => newest(replica, generations).await?,
    };
    plan_of(generation, generations, pick.last, before)
}

pub(crate) async fn newest_plan(replica: &Replica, generations: &Generations) -> Result<Plan> {
    plan_of(newest(replica, generations).await?, generations, None, None)
}

/// If the generation has no such state, no other is taken in its place, but they are named.
fn plan_of(
    generation: &Generation,
    all: &Generations,
    last: Option<Position>,
    before: Option<Timestamp>,
) -> Result<Plan> {
    check_built_in()?;
    generation.plan(last, before).map_err(|error| match error.hint {
        None => error.with_hint(format!("the generations are {}", describe(all))),
        Some(_) => error,
    })
}

/// The one that began last, unless a copy may have shuffled the times and the content objects.
async fn newest<'a>(replica: &Replica, generations: &'a Generations) -> Result<&'a Generation> {
    let (last, earlier) = generations.all().split_last().ok_or_else(|| lacks(generations, ""))?;
    check_built_in()?;
    let Some(snapshot) = last.snapshots.last() else { return Ok(last) };
    let rivals = earlier.iter().filter(|it| last.written.duration_since(it.written) < COPY_TIME);
    let rivals: Vec<_> = rivals.filter_map(|it| it.snapshots.last().cloned()).collect();
    if !rivals.is_empty() {
        let ours = evidence::counters(replica.clone(), snapshot.clone()).await?;
        let theirs = stream::iter(rivals).map(|it| evidence::counters(replica.clone(), it));
        let theirs: Vec<_> = theirs.buffered(READS_AT_ONCE).try_collect().await?;
        if theirs.into_iter().any(|theirs| has_gone_back(ours, theirs)) {
            let cause = format!(
                "generation {} began last, but one from just before has a later database. Either the replica was copied, or the database was replaced",
                last.name
            );
            return Err(Error::of(Code::ReplicaOrderUnknown, cause)
                .with_hint(format!("restore one with -generation: {}", describe(generations))));
        }
    }
    if let Some(other) = earlier.iter().rfind(|it| it.written > last.written) {
        tracing::warn!(
            generation = %last.name, other = %other.name,
            "using the generation that began last. An earlier one has a later file; if that was not merely touched, restore it with -generation"
        );
    }
    Ok(last)
}

/// Whether the replica's newest state is in the generations.
pub async fn are_newest(
    replica: &Replica,
    catalog: &Catalog,
    generations: &Generations,
    scratch_dir: &Path,
) -> Result<bool> {
    match Standing::of(generations, replica, catalog).await? {
        Standing::Superseded => Ok(false),
        Standing::Contested => wins_contest(replica, catalog, generations, scratch_dir).await,
        Standing::Alone => {
            if Upgrade::read(replica).await?.is_some() {
                tracing::warn!(
                    "an upgrade from Litestream 0.3 was begun, but there are no LTX files. If they are lost, so are the commits since"
                );
            }
            Ok(true)
        }
    }
}

/// Whether the generations are newer than the LTX files, as their times claim.
async fn wins_contest(
    replica: &Replica,
    catalog: &Catalog,
    generations: &Generations,
    scratch_dir: &Path,
) -> Result<bool> {
    let txid = catalog.latest()?;
    let hint = format!(
        "restore the LTX files with -txid {txid}, or those of 0.3 with -generation: {}",
        describe(generations)
    );
    let cause = "the files of Litestream 0.3 (generations/) have later times than the LTX files";
    let weigh = async {
        let plan = newest_plan(replica, generations).await?;
        evidence::is_ahead_of_ltx(replica, catalog, plan, scratch_dir).await
    };
    match weigh.await {
        Ok(Some(true)) => Ok(true),
        Ok(Some(false)) => {
            tracing::warn!(hint, "{cause}, but hold an earlier state, and are passed over");
            Ok(false)
        }
        Ok(None) => {
            let cause = format!("{cause}, as a copy would, and neither state is plainly the later");
            Err(Error::of(Code::ReplicaOrderUnknown, cause).with_hint(hint))
        }
        Err(error) if error.kind == Kind::Damaged => Err(error.during(cause).with_hint(hint)),
        Err(error) => Err(error),
    }
}

fn plan_before(generations: &Generations, time: Timestamp) -> Result<Plan> {
    let generation = generations.all().iter().rfind(|it| it.began < time).ok_or_else(|| {
        let cause = format!(
            "no matching backup files available: timestamp does not exist: the replica has nothing from before {time}"
        );
        Error::of(Code::ReplicaLacksRestorePoint, cause)
            .with_hint(format!("its generations are {}", describe(generations)))
    })?;
    plan_of(generation, generations, None, Some(time))
}

/// The plan for a time at which Litestream 0.3 was the replica's writer.
async fn if_later_than_ltx(
    replica: &Replica,
    catalog: &Catalog,
    generations: &Generations,
    time: Timestamp,
    is_newest: bool,
) -> Result<Option<Plan>> {
    // After the upgrade there were later states, even if their LTX files have expired.
    let upgraded = Upgrade::read(replica).await?.map(|it| it.time).or(generations.written());
    let begun = generations.all().iter().rfind(|it| it.began < time);
    let Some(generation) = begun.filter(|_| is_newest || Some(time) <= upgraded) else {
        return Ok(None);
    };
    let files = generation.snapshots.iter().chain(&generation.segments);
    let written = files.map(|file| file.time).filter(|&it| it < time).max();
    let ltx = last_before(replica, catalog, time).await?;
    if let Some(file) = ltx.and_then(|txid| catalog.ending_at(txid).next())
        && Some(captured(replica, catalog, file).await?) >= written
    {
        return Ok(None);
    }
    plan_of(generation, generations, None, Some(time)).map(Some)
}

fn lacks(generations: &Generations, name: &str) -> Error {
    let cause = format!("no matching backup files available: the replica has no generation{name}");
    let hint = match generations.is_empty() {
        true => "-generation and -index are for the files of Litestream 0.3".into(),
        false => format!("it has {}", describe(generations)),
    };
    Error::of(Code::ReplicaLacksRestorePoint, cause).with_hint(hint)
}

/// Newest first.
fn describe(generations: &Generations) -> String {
    let named = generations.all().iter().rev().take(NAMED_MAX).map(Generation::to_string);
    let more = generations.all().len().checked_sub(NAMED_MAX).filter(|&more| more > 0);
    named.chain(more.map(|more| format!("and {more} more"))).collect::<Vec<_>>().join(", ")
}
