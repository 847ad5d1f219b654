//! Everything between taking the lease and the caller's first commit: make the copy current, deal
//! with local changes, continue or start a lineage, and get a sidecar.

use base::{Code, Error, Result};
use datastore::changes::{self, LocalChanges};
use datastore::collect::Expendable;
use datastore::contents::LogPosition;
use datastore::copy::{LocalCopy, Signature, TurnLock};
use datastore::decide::{
    Freshness, LineageChoice, check_is_expected, choose_lineage, holds_own_uploads, own_lineage,
};
use datastore::history::History;
use datastore::mark::Mark;
use datastore::start::{self, Base, NewLineage};
use datastore::state::Lineage;
use datastore::undo::Undo;
use datastore::{Event, Fence, ancestry};
use serde::Serialize;

use super::Checkout;
use super::catch_up::{CaughtUp, catch_up, stop_sidecars};
use super::observation::Observation;
use super::wait::Waiter;
use crate::sidecars::InUse;

/// How a write turn began. Its serialised form is the `ready` line of `write --stdio`.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ready {
    /// The turn's commits carry it.
    pub fence: Fence,
    pub lineage: Fence,
    pub restored: bool,
    pub sidecar_pid: u32,
    /// See [`CaughtUp::dropped`].
    pub dropped: bool,
    /// See [`LocalCopy::epoch`].
    pub epoch: String,
}

pub(super) struct Begun {
    pub ready: Ready,
    pub lineage: Lineage,
    pub expendable: Expendable,
    pub sidecar: Box<dyn InUse>,
    pub reached: LogPosition,
    /// Of the copy before the caller's first commit.
    pub signature: Signature,
}

pub(super) async fn begin(
    waiter: &mut Waiter<'_>,
    fence: Fence,
    lock: &mut TurnLock,
    seen: &mut Observation,
) -> Result<Begun> {
    let (checkout @ Checkout { datastore, copy, contents_of, sidecars, .. }, options) =
        (waiter.checkout, waiter.options);
    check_is_expected(&seen.state, &seen.local, options.new_datastore)?;
    datastore::encryption::begin_turn(datastore, &seen.state, copy)?;
    if seen.state.current().is_none() {
        Undo::settle_without_head(copy, options.local_changes)?;
    }
    let goes_back = Undo::due(copy).is_some();
    let mut caught_up = make_current(waiter, lock, seen).await?;
    if caught_up.dropped && !goes_back && options.local_changes == Some(LocalChanges::Publish) {
        let warning =
            "those changes were not published, since the datastore has gone on without them";
        (checkout.events)(Event::Warning(warning.into()));
    }
    let mut refusal = None;
    if options.new_datastore {
        changes::approve(copy, *contents_of, false).await?;
    } else if !caught_up.restored {
        let find = Box::pin(changes::find(seen.context(checkout), &seen.local));
        refusal = waiter.unless_cancelled(find).await?;
    }
    let choice = options.local_changes.filter(|_| refusal.take().is_some());
    if choice == Some(LocalChanges::Publish) {
        let history = History::of(datastore, seen.state.clone());
        let tag = Box::pin(history.tag_unless_damaged("before-publish", &checkout.events));
        waiter.unless_cancelled(datastore.watched(tag)).await?;
        // A running sidecar follows only the WAL, and would miss a file that was overwritten in place.
        let _stopped = waiter.unless_cancelled(stop_sidecars(checkout)).await?;
        changes::approve(copy, *contents_of, true).await?;
    }
    seen.local = copy.state();
    let mut own = own_lineage(&seen.state, &seen.local);
    let is_unfinished = TurnLock::unfinished_turn(copy.shared_dir()).is_some();
    let is_sure = choice != Some(LocalChanges::Discard)
        && holds_own_uploads(&seen.state, &seen.local, fence, is_unfinished);
    if let Some(lineage) = own.filter(|_| refusal.is_none() && !is_sure) {
        let compare = Box::pin(start::has_uploads_of(seen.context(checkout), lineage));
        own = waiter.unless_cancelled(compare).await?.then_some(lineage);
    }
    if choice == Some(LocalChanges::Discard) {
        caught_up = Box::pin(discard(waiter, lock, seen)).await?;
    }
    datastore.clock().reach("turn: copy current").await;

    let state = &seen.state;
    let newest = [state.newest_start(), state.current().map(|head| head.fence)];
    let broken = is_found_broken(copy, &newest) && copy.passes_quick_check().await?;
    // A lineage whose uploads the copy lacks is not continued, so that they are kept.
    let next = choose_lineage(state, &seen.local, fence, broken || own.is_none());
    // Before any refusal, or the next write would see a gap in the fences and start a lineage.
    if let LineageChoice::Continue(_) = next {
        copy.extend_writing(fence)?;
    }
    refusal.map_or(Ok(()), Err)?;
    if let Some(claim) = copy.with_contents(*contents_of, |it, db| it.claim(db)).await? {
        claim.admit(options.owner.as_deref())?;
    }
    let (lineage, expendable) = match next {
        // The turn that started it was never acknowledged, and so has collected nothing.
        LineageChoice::Continue(lineage)
            if state.current().is_some_and(|it| it.fence < lineage) =>
        {
            let look = Box::pin(start::save_unpublished(seen.context(checkout), Some(lineage)));
            (
                state.lineages[&lineage].clone(),
                waiter.unless_cancelled(datastore.watched(look)).await?,
            )
        }
        LineageChoice::Continue(lineage) => (state.lineages[&lineage].clone(), Expendable::new()),
        LineageChoice::Restart => {
            let base = if broken { Base::Image } else { Base::Parent };
            waiter.unless_cancelled(start_lineage(checkout, seen, fence, base, own)).await?
        }
        LineageChoice::Outranked(higher) => {
            let cause = format!("lineage {higher} was started over the lease at fence {fence}");
            return Err(Error::unavailable(cause).with_code(Code::WriterFenced));
        }
    };
    let (path, approved) = (copy.db().to_owned(), copy.state().provenance.approved);
    let prepare = copy.with_contents(*contents_of, move |contents, db| {
        contents.begin_write(db, &path, fence)?;
        let reached = LogPosition { mark: Mark::default(), fence: contents.writer_fence(db)? };
        let signature = Signature::quick(contents, db, &path, approved.as_ref())?;
        Ok((reached, signature.or_hashes_of(approved)))
    });
    let (reached, signature) = prepare.await?;
    datastore.clock().reach("turn: lineage settled").await;

    let sidecar = waiter.unless_cancelled(sidecars.acquire(lineage.fence)).await?;
    let epoch = copy.epoch_or_start(|| datastore.clock().uuid())?;
    lock.open_to_commands(fence)?;
    let CaughtUp { restored, dropped } = caught_up;
    let ready = Ready {
        fence,
        lineage: lineage.fence,
        restored,
        sidecar_pid: sidecar.pid(),
        dropped,
        epoch,
    };
    Ok(Begun { ready, lineage, expendable, sidecar, reached, signature })
}

/// Restores the copy if it needs that, or creates it if nothing is published.
async fn make_current(
    waiter: &mut Waiter<'_>,
    lock: &TurnLock,
    seen: &mut Observation,
) -> Result<CaughtUp> {
    let checkout @ Checkout { datastore, copy, events, .. } = waiter.checkout;
    let freshness = seen.freshness(checkout).await?;
    let is_log = seen.state.current().is_some_and(|head| head.mark.cursor > 0);
    if freshness == Freshness::OtherFile
        && !is_log
        && waiter.options.local_changes == Some(LocalChanges::Publish)
    {
        return Ok(CaughtUp::default());
    }
    // A reader's copy can hold other content than the head under the same TXID.
    let is_other_history = freshness == Freshness::Current
        && own_lineage(&seen.state, &seen.local).is_none()
        && waiter.unless_cancelled(ancestry::excludes(seen.context(checkout), &seen.local)).await?;
    let caught_up = Box::pin(catch_up(checkout, lock, seen, waiter, is_other_history)).await?;
    if seen.local.file.is_none() {
        let _stopped = waiter.unless_cancelled(stop_sidecars(checkout)).await?;
        copy.keep_orphaned_journals(datastore.clock().now(), events)?;
        copy.create().await?;
        seen.local = copy.state();
    }
    Ok(caught_up)
}

async fn discard(
    waiter: &mut Waiter<'_>,
    lock: &TurnLock,
    seen: &mut Observation,
) -> Result<CaughtUp> {
    let checkout = waiter.checkout;
    if seen.state.current().is_some() {
        return catch_up(checkout, lock, seen, waiter, true).await;
    }
    let _stopped = waiter.unless_cancelled(stop_sidecars(checkout)).await?;
    changes::discard_all(seen.context(checkout)).await?;
    Ok(CaughtUp { restored: true, dropped: true })
}

/// Whether the last verification found the replica of one of these lineages broken.
pub(super) fn is_found_broken(copy: &LocalCopy, lineages: &[Option<Fence>]) -> bool {
    copy.verdict().is_some_and(|it| !it.ok && lineages.contains(&Some(it.lineage_fence)))
}

pub(super) async fn start_lineage(
    checkout: &Checkout,
    seen: &Observation,
    fence: Fence,
    base: Base,
    own: Option<Fence>,
) -> Result<(Lineage, Expendable)> {
    let _stopped = stop_sidecars(checkout).await?;
    let holder = checkout.machine.me().holder;
    Box::pin(start::start(seen.context(checkout), NewLineage { fence, holder, base, own })).await
}
