//! Everything between taking the lease and the caller's first commit: make the copy current, deal
//! with local changes, continue or start a lineage, and get a sidecar.

use base::{Code, Error, Result};
use datastore::Fence;
use datastore::changes::{self, LocalChanges};
use datastore::collect::Expendable;
use datastore::contents::LogPosition;
use datastore::copy::{LocalCopy, Signature, TurnLock};
use datastore::decide::{LineageChoice, check_is_expected, choose_lineage, own_lineage};
use datastore::mark::Mark;
use datastore::start::{self, Base, NewLineage};
use datastore::state::Lineage;
use serde::Serialize;

use super::Checkout;
use super::catch_up::{CaughtUp, catch_up};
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
    let mut caught_up = catch_up(checkout, lock, seen, waiter, false).await?;
    if seen.local.file.is_none() {
        let _stopped = waiter.unless_cancelled(sidecars.stop_for_restore()).await?;
        copy.create().await?;
        seen.local = copy.state();
    }
    let own = own_lineage(&seen.state, &seen.local);
    let mut refusal = None;
    if options.new_datastore {
        changes::approve(copy, *contents_of).await?;
    } else if !caught_up.restored {
        let find = Box::pin(changes::find(seen.context(checkout), &seen.local));
        refusal = waiter.unless_cancelled(find).await?;
    }
    if let Some(choice) = options.local_changes
        && refusal.take().is_some()
    {
        caught_up = Box::pin(resolve(waiter, choice, lock, seen)).await?;
    }
    datastore.clock().reach("turn: copy current").await;

    let state = &seen.state;
    let newest = [state.newest_start(), state.current().map(|head| head.fence)];
    let broken = is_found_broken(copy, &newest) && copy.passes_quick_check().await?;
    let next = choose_lineage(state, &seen.local, fence, broken);
    // Before any refusal, or the next write would see a gap in the fences and start a lineage.
    if let LineageChoice::Continue(_) = next {
        copy.extend_writing(fence)?;
    }
    refusal.map_or(Ok(()), Err)?;
    if let Some(claim) = copy.with_contents(*contents_of, |it, db| it.claim(db)).await? {
        claim.admit(options.owner.as_deref())?;
    }
    let (lineage, expendable) = match next {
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
    let path = copy.db().to_owned();
    let prepare = copy.with_contents(*contents_of, move |contents, db| {
        contents.begin_write(db, &path, fence)?;
        let reached = LogPosition { mark: Mark::default(), fence: contents.writer_fence(db)? };
        Ok((reached, Signature::quick(contents, db, &path)?))
    });
    let (reached, Signature { mark, times, .. }) = prepare.await?;
    let signature = Signature { mark, times, ..copy.state().ties.approved.unwrap_or_default() };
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

/// Does what the user has asked for with changes that no turn asked to publish.
async fn resolve(
    waiter: &mut Waiter<'_>,
    choice: LocalChanges,
    lock: &TurnLock,
    seen: &mut Observation,
) -> Result<CaughtUp> {
    let checkout = waiter.checkout;
    let discard = choice == LocalChanges::Discard;
    if discard && seen.state.current().is_some() {
        seen.local = checkout.copy.state();
        return catch_up(checkout, lock, seen, waiter, true).await;
    }
    // A running sidecar follows only the WAL, and would miss a file that was overwritten in place.
    let _stopped = waiter.unless_cancelled(checkout.sidecars.stop_for_restore()).await?;
    match choice {
        LocalChanges::Publish => changes::approve(&checkout.copy, checkout.contents_of).await?,
        LocalChanges::Discard => changes::discard_all(seen.context(checkout)).await?,
    }
    Ok(CaughtUp { restored: discard, dropped: discard })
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
    let _stopped = checkout.sidecars.stop_for_restore().await?;
    let holder = checkout.machine.me().holder;
    Box::pin(start::start(seen.context(checkout), NewLineage { fence, holder, base, own })).await
}
