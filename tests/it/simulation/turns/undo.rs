//! The history: reading points, tagging them, shortening the retention, and rolling back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base::clock::Clock;
use base::{Code, Kind};
use commit_log::Author;
use datastore::Fence;
use datastore::history::{Earlier, History, Retention, set_retention};
use replica::timeline::{Entry, Found, Timeline, Wanted, resolve};
use rusqlite::Connection;
use supervisor::turn::{Checkout, WriteTurn};

use super::site::Site;
use crate::simulation::history::{Commit, Rows, State, observe, read_log, unreadable};
use crate::simulation::process::{Process, Role};
use crate::simulation::workload::{Log, version_of};
use crate::simulation::world::{Breach, Promise, lock, seconds, stuck};

const NEWEST_CREATED_AT: &str = "SELECT max(value ->> '$.metadata.createdAt')
    FROM json_each((SELECT body FROM commits ORDER BY cursor DESC LIMIT 1), '$.ops')";

/// A breach, or else what the command tells its user.
type Told<T> = base::Result<Result<T, Breach>>;

/// `restore --at`, `tag` or `lineage retention`, as a process.
pub fn start(site: &Arc<Site>) {
    let (site, choice) = (site.clone(), site.world.below(6));
    let role = if choice < 3 { Role::Reader } else { Role::Writer };
    let process = Process::new(&site.world, &site.host, role);
    let (checkout, user) = (site.checkout(&process), site.enter());
    if lock(&site.court.ledger).heads.is_empty() {
        return;
    }
    process.clone().run(async move {
        let _user = user;
        let told = match choice {
            0..3 => restore_any(&site, &checkout).await.map(|it| it.map(drop)),
            3 | 4 => tag_any(&site, &checkout).await.map(Ok),
            _ => shorten(&site, &checkout).await.map(Ok),
        };
        match told {
            Ok(verdict) => drop(site.world.require(verdict)),
            Err(error) => excuse(&site, &process, &error),
        }
    });
}

/// While others write, a point may go between its listing and its download.
fn excuse(site: &Site, process: &Process, error: &base::Error) {
    let is_race = matches!(error.kind, Kind::NotFound) || error.has_code(Code::ReplicaHasGap);
    if !is_race && !error.has_code(Code::RollbackNotReplicated) {
        site.world.excuse(process, error);
    }
}

async fn pick(site: &Site, history: &History) -> base::Result<Found> {
    let points = history.entries(None).await?.into_iter().filter_map(Entry::into_point);
    let mut wanted: Vec<_> = points.map(|point| Wanted::Id(point.id)).collect();
    wanted.extend(history.tags().list().await?.into_iter().map(|tag| Wanted::Tag(tag.name)));
    wanted.push(Wanted::Latest);
    resolve(history, &site.world.pick(&wanted), site.world.now()).await
}

async fn restore_any(site: &Site, checkout: &Checkout) -> Told<(Earlier, Commit)> {
    let found = pick(site, &History::open(&checkout.datastore).await?).await?;
    restore(site, checkout, &found).await
}

/// The point must be exactly what its head held when that was stored.
async fn restore(site: &Site, checkout: &Checkout, found: &Found) -> Told<(Earlier, Commit)> {
    let Checkout { datastore, contents_of, events, .. } = checkout;
    let beside = site.world.dir.join("point.db");
    let earlier = Earlier::fetch(datastore, *contents_of, found, &beside, events).await?;
    let (id, restored) = (&found.point.id, lock(&site.world.history).identify_file(earlier.path()));
    let expected = lock(&site.court.ledger).heads.get(id).copied();
    site.world.count("a point is restored");
    Ok(restored.and_then(|commit| match Some(commit) == expected {
        true => Ok((earlier, commit)),
        false => Err(breach(format!("{id} restores {commit}, but its head held {expected:?}"))),
    }))
}

async fn tag_any(site: &Site, checkout: &Checkout) -> base::Result<()> {
    let history = History::open(&checkout.datastore).await?;
    let Found { point, state } = pick(site, &history).await?;
    let name = format!("tag-{}", site.world.random() as u32);
    history.tags().create(&name, &point, &state, checkout.datastore.clock()).await?;
    history.tagged(&point).await?;
    site.world.count("a point is tagged");
    lock(&site.court.ledger).tags.insert(name, point.id);
    Ok(())
}

async fn shorten(site: &Site, checkout: &Checkout) -> base::Result<()> {
    lock(&site.court.ledger).has_short_history = true;
    let [all, hourly] = [[0, 10, 10, 40], [0, 0, 20, 3600]].map(|it| seconds(site.world.pick(&it)));
    set_retention(&checkout.datastore, Retention { all, hourly }).await
}

/// In a turn that has just confirmed.
pub async fn roll_back(
    site: &Site,
    process: &Arc<Process>,
    turn: &WriteTurn,
) -> Result<(), Breach> {
    let (world, checkout) = (&site.world, &turn.checkout);
    let Checkout { datastore, copy, events, machine, .. } = checkout;
    let (earlier, old) = match restore_any(site, checkout).await {
        Ok(restored) => restored?,
        Err(error) => {
            excuse(site, process, &error);
            return Ok(());
        }
    };
    // The model knows a database by the label of its last commit, and an empty one has none.
    if old == Commit::NONE {
        return Ok(());
    }
    let label = format!("{:08x}", world.random() as u32);
    if !site.is_log {
        let relabel = |db: Connection| db.execute("UPDATE tip SET label = ?", [&label]);
        Connection::open(earlier.path()).and_then(relabel).map_err(unreadable)?;
    }
    let (author, made) =
        (Author::new(turn.ready.fence, machine.me()), lock(&site.changes).made.len());
    let before = site.tip()?;
    let undo = commit_log::roll_back(datastore, copy, &author, &earlier, events).await;
    // A writer that has paused may have picked a point that is later than its copy.
    // So is a fenced first writer's late head, for a successor whose database is no commit log yet.
    let is_behind = || site.court.has_fenced(process) || (site.is_log && before == Commit::NONE);
    let is_stale = |error: &base::Error| error.kind == Kind::Refused && is_behind();
    let undo = match undo {
        Ok(Some(undo)) => undo,
        unchanged => {
            unchanged.err().filter(|it| !is_stale(it)).inspect(|it| excuse(site, process, it));
            return Ok(());
        }
    };
    site.touch();
    world.count("a database is rolled back");
    let parent = lock(&site.changes).made[made..].last().copied().unwrap_or(before);
    let tagged = lock(&site.court.ledger).heads.get(&undo.point.id).copied();
    if tagged != Some(parent) {
        return Err(breach(format!("a rollback replaces {parent}, and tags {tagged:?}")));
    }
    lock(&site.court.ledger).tags.insert(undo.name, undo.point.id);

    let (db, wanted) =
        (observe(copy.db()).map_err(unreadable)?, lock(&world.history).state(old).rows.clone());
    let commit = if site.is_log {
        let rows = read_log(&db).map_err(unreadable)?.1;
        if contents(&rows) != contents(&wanted) {
            return Err(breach(format!("a rollback to {old} leaves {:?}", rows.keys())));
        }
        let log = Log::new(process, copy.db(), datastore.store().clone());
        // It may have paused since it dated its versions.
        let created: Option<String> =
            db.query_row(NEWEST_CREATED_AT, [], |row| row.get(0)).map_err(unreadable)?;
        let created = created.map(|text| text.parse().expect("a time"));
        let commit = log.record(|state, _| {
            for (name, version) in
                rows.keys().filter(|it| !state.rows.contains_key(*it)).map(|it| version_of(it))
            {
                world.count("a rollback restates a version");
                state.puts.push((name.into(), version.get(), created.expect("it has a version")));
            }
            state.puts.sort();
            state.rows = rows;
        });
        commit?.expect("it has committed")
    } else {
        lock(&world.history).record(&db, label, State { parent, rows: wanted, ..State::default() })
    };
    world.note(format_args!("{commit} rolls {site} back to {old}"));
    site.committed(commit, true).and_then(|()| site.tip()).map(drop)
}

/// For each name, the content of its latest version, and every content that it has.
fn contents(rows: &Rows) -> BTreeMap<&str, (&str, BTreeSet<&str>)> {
    let mut names = BTreeMap::<&str, (&str, BTreeSet<&str>)>::new();
    for ((name, _), content) in
        rows.iter().map(|(row, it)| (version_of(row), it)).collect::<BTreeMap<_, _>>()
    {
        let (latest, all) = names.entry(name).or_default();
        *latest = content.as_str();
        all.insert(content.as_str());
    }
    names
}

pub fn note_end(site: &Site, fence: Fence) {
    lock(&site.court.ledger).ended.insert(fence.get());
}

/// Once all is quiet, every point and every tag restores, and no acknowledged turn is missing.
pub async fn check_all(site: &Arc<Site>) -> Result<(), Breach> {
    let checkout = site.checkout(&Process::new(&site.world, &site.host, Role::Reader));
    let check = async {
        let history = History::open(&checkout.datastore).await?;
        let points = history.entries(None).await?.into_iter().filter_map(Entry::into_point);
        let ids: Vec<_> = points.map(|point| point.id).collect();
        let (tags, missing) = {
            let ledger = lock(&site.court.ledger);
            let is_listed = |fence: &u64| ids.iter().any(|id| id.starts_with(&format!("{fence}-")));
            let missing =
                ledger.ended.iter().find(|it| !ledger.has_short_history && !is_listed(it));
            (ledger.tags.clone(), missing.copied())
        };
        if let Some(fence) = missing {
            return Ok(Err(breach(format!("the turn at fence {fence} is not in {ids:?}"))));
        }
        if tags.values().any(|id| !ids.contains(id)) {
            site.world.count("a tag outlives its point");
        }
        let points = ids.iter().map(|id| (Wanted::Id(id.clone()), id));
        for (wanted, id) in
            points.chain(tags.iter().map(|(name, id)| (Wanted::Tag(name.clone()), id)))
        {
            let found = resolve(&history, &wanted, site.world.now()).await?;
            if found.point.id != *id {
                return Ok(Err(breach(format!("{wanted:?} is {}, and not {id}", found.point))));
            }
            if let Err(breach) = restore(site, &checkout, &found).await? {
                return Ok(Err(breach));
            }
        }
        Told::Ok(Ok(()))
    };
    check.await.map_err(|error| stuck(&format!("the history cannot be read: {error}")))?
}

fn breach(what: String) -> Breach {
    Breach(Promise::HistoryIsTrue, what)
}
