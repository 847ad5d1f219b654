//! An operator's way out of a fork or a move: export a lineage, choose one, drop a kept one.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use base::clock::blocking;
use base::{Code, Error, Kind, Result, Txid};
use engine::replicator::{Replicator, Settings, Standing};
use engine::restore::{self, Request, Seeding};
use engine::state_dir::StateDir;

use crate::collect::{delete_lineage, mark_kept};
use crate::contents::ContentsOf;
use crate::copy::database::open;
use crate::holder::Machine;
use crate::lease::{self, Lease, Vacancy};
use crate::publish::{confirm_lineage, new_head};
use crate::record::{Head, Part};
use crate::spent::spent_in;
use crate::start::create_start;
use crate::state::{self, DatastoreState, Lineage, StateCache};
use crate::update::{progress, restore_head};
use crate::{Datastore, Events, Fence, spent};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chosen {
    /// The chosen lineage, or the new one that goes on from it.
    pub current: Fence,
    pub kept: Vec<Fence>,
}

/// Restores a lineage's head to a new file, whatever root it was started under.
pub async fn export(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: Fence,
    path: &Path,
    events: &Events,
) -> Result<Txid> {
    if path.symlink_metadata().is_ok() {
        return Err(Error::refused(format!("{} exists, and was not changed", path.display()))
            .with_hint("name a new file with --output"));
    }
    let state = state::read_unchecked(datastore, &mut StateCache::default()).await?;
    let head = find(&state, lineage)?.head.as_ref().ok_or_else(|| unpublished(lineage))?;
    export_head(datastore, contents_of, head, path, events).await?;
    Ok(head.txid)
}

async fn export_head(
    datastore: &Datastore,
    contents_of: ContentsOf,
    head: &Head,
    path: &Path,
    events: &Events,
) -> Result<()> {
    restore_head(datastore, contents_of, head, export_request(path, events), false)
        .await?
        .create()
        .await
        .map(drop)
}

/// Makes the history go on from `lineage`, under this root, and keeps every other.
pub async fn choose(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: Fence,
    machine: &dyn Machine,
    events: &Events,
) -> Result<Chosen> {
    let state = state::read_unchecked(datastore, &mut StateCache::default()).await?;
    find(&state, lineage)?.published().ok_or_else(|| unpublished(lineage))?;
    let fence = match lease::vacancy(datastore, machine).await? {
        Vacancy::Free(highest) => Fence::after(highest.max(state.highest_fence()))?,
        Vacancy::Taken(holder) => return Err(lease::busy(&holder)),
    };
    let lease = Lease::take(datastore, machine, fence, lease::TTL).await?;
    let lease = lease.ok_or_else(|| lease::busy(lease::RIVAL))?;
    let chosen = datastore
        .watched(choose_under(datastore, contents_of, &lease, lineage, machine, events))
        .await;
    // A lease that stays expires by itself.
    let _ = lease.release(chosen.as_ref().err()).await;
    chosen.map_err(|error| match error.hint {
        Some(_) => error,
        None => error.with_hint("no lineage was deleted; run the same command again"),
    })
}

async fn choose_under(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lease: &Lease,
    lineage: Fence,
    machine: &dyn Machine,
    events: &Events,
) -> Result<Chosen> {
    lease.check().await?;
    let state = state::read_lineages(datastore, &mut StateCache::default()).await?;
    let chosen = find(&state, lineage)?;
    let head = chosen.published().ok_or_else(|| unpublished(lineage))?;
    let others = (state.lineages.values())
        .filter(|it| it.published().is_some() && (it.fence != lineage || !state.is_ours(it)));
    let kept: Vec<_> = others.map(|other| other.fence).collect();
    let fence = lease.fence().await;
    let txid = go_on_from(datastore, contents_of, &state, head, fence, events).await?;

    // Before the new lineage counts, or the next writer would collect the others.
    for &other in &kept {
        mark_kept(datastore, other).await?;
    }
    let Some(txid) = txid else { return Ok(Chosen { current: lineage, kept }) };

    // The start comes last. Alone, it would end a refusal and show a moved datastore as empty.
    let head = new_head(datastore, fence, txid, fence, head.mark.clone());
    datastore.ensure(&Part::Head(fence).key(fence), &head).await?;
    confirm_lineage(datastore, fence, txid).await?;
    lease.check().await?;
    create_start(datastore, fence, Some(lineage), machine.me().holder).await?;
    lease.check().await?;
    Ok(Chosen { current: fence, kept })
}

/// Proves that `head` restores, and gives the replica at `fence` that state, with every data
/// version number spent that another lineage has. `None` if the head can stay as it is.
async fn go_on_from(
    datastore: &Datastore,
    contents_of: ContentsOf,
    state: &DatastoreState,
    head: &Head,
    fence: Fence,
    events: &Events,
) -> Result<Option<Txid>> {
    let is_current = state.current() == Some(head) && state.refusal().is_none();
    if is_current && state.lineages.len() == 1 {
        return Ok(None);
    }
    let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
    let db = dir.path().join("chosen.db");
    export_head(datastore, contents_of, head, &db, events).await?;
    let raised = raise_above_all(datastore, contents_of, state, head, &db, fence, events).await?;
    if is_current && !raised {
        return Ok(None);
    }

    let (from, to, clock) =
        (datastore.replica(head.fence), datastore.replica(fence), datastore.clock());
    if !raised
        && let Seeding::Seeded { txid, .. } =
            restore::seed(&from, head.txid, &to, &StateDir::beside(&db), clock).await?
    {
        return Ok(Some(txid));
    }
    let settings = Settings { maintenance: None, watch: false, ..Settings::new(db) };
    let unpublished = Arc::new(Standing::Current { head: None });
    match Replicator::start(settings, to, clock.clone(), Some(unpublished)).stop().await? {
        None => Err(Error::failed("the restored database vanished before its upload")),
        uploaded => Ok(uploaded),
    }
}

/// Raises the export of `head` to the high waters of every lineage, and tells whether any rose.
async fn raise_above_all(
    datastore: &Datastore,
    contents_of: ContentsOf,
    state: &DatastoreState,
    head: &Head,
    db: &Path,
    fence: Fence,
    events: &Events,
) -> Result<bool> {
    let path = db.to_owned();
    if blocking(move || contents_of(&open(&path)?).map(|it| !it.has_history())).await? {
        return Ok(false);
    }
    let mut raised = false;
    for lineage in state.lineages.values() {
        let (is_given_up, request) = (lineage.fence != head.fence, export_request(db, events));
        let spent = spent_in(datastore, contents_of, lineage, is_given_up, request, events).await?;
        let Some(spent) = spent else { continue };
        let db = db.to_owned();
        match blocking(move || spent.raise(&open(&db)?, fence)).await {
            // A log that we cannot change can still be chosen.
            Err(error) if matches!(error.kind, Kind::Refused | Kind::Damaged) => {
                events(spent::warning(lineage.fence, &error));
            }
            changed => raised |= changed?,
        }
    }
    Ok(raised)
}

/// Deletes a lineage that was kept. No turn touches those, so it needs no lease.
pub async fn drop_kept(datastore: &Datastore, lineage: Fence) -> Result<()> {
    let state = state::read_unchecked(datastore, &mut StateCache::default()).await?;
    let found = find(&state, lineage)?;
    if !found.is_kept() || state.current().is_none_or(|head| head.fence <= lineage) {
        return Err(ineligible(format!("lineage {lineage} is not a kept one, so it stays"))
            .with_hint("`swamp-sidecar lineage choose N` goes on from N and keeps the others"));
    }
    delete_lineage(datastore, found)
        .await
        .map_err(|error| error.with_hint("it may be partly deleted; run the same command again"))
}

fn export_request(path: &Path, events: &Events) -> Request {
    Request { remember: false, progress: Some(progress(events)), ..Request::new(path) }
}

fn find(state: &DatastoreState, lineage: Fence) -> Result<&Lineage> {
    state.lineages.get(&lineage).ok_or_else(|| {
        let all: Vec<_> = state.lineages.keys().map(Fence::to_string).collect();
        let all = if all.is_empty() { "none".into() } else { all.join(", ") };
        ineligible(format!("{} has no lineage {lineage}; it has {all}", state.root))
    })
}

fn unpublished(lineage: Fence) -> Error {
    ineligible(format!("lineage {lineage} was never published"))
}

fn ineligible(message: String) -> Error {
    Error::of(Code::LineageNotEligible, message)
}
