//! Pure rules about a copy: is it current, may its lineage go on, and must a restore keep it?

use base::{Code, Error, Result, printable};

use crate::Fence;
use crate::copy::Local;
use crate::record::Part;
use crate::state::DatastoreState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    NothingPublished,
    Current,
    Missing,
    /// It holds another lineage, another service's, or none.
    Foreign,
    Behind,
    /// It would be current, but another file has taken its name.
    OtherFile,
}

impl Freshness {
    pub fn needs_restore(self) -> bool {
        !matches!(self, Self::NothingPublished | Self::Current)
    }
}

/// `holds_mark` is whether the copy's commit log passes through the current head's mark.
pub fn freshness(state: &DatastoreState, local: &Local, holds_mark: bool) -> Freshness {
    let Some(head) = state.current() else { return Freshness::NothingPublished };
    if local.file.is_none() {
        return Freshness::Missing;
    }
    if !holds_mark {
        return Freshness::Behind;
    }
    // If the head names no commit to look for, only the file's identity shows that it is the copy.
    let current = match head.mark.commit.is_none() && is_another_file(local) {
        true => Freshness::OtherFile,
        false => Freshness::Current,
    };
    let own = own_lineage(state, local);
    if own > Some(head.fence) {
        return current;
    }
    // The lineage's own writer mends it by writing.
    if own != Some(head.fence) && is_past_the_head(state, local) {
        return Freshness::Foreign;
    }
    match &local.position {
        Some(at)
            if at.lineage_fence == head.fence
                && is_same_lineage(state, local, &at.replica_root, head.fence) =>
        {
            if at.txid >= head.txid { current } else { Freshness::Behind }
        }
        _ => Freshness::Foreign,
    }
}

/// Refuses to take a mistyped or unmounted `--replica` for a new datastore, and the reverse.
pub fn check_is_expected(state: &DatastoreState, local: &Local, is_new: bool) -> Result<()> {
    let root = &state.root;
    if state.current().is_some() && is_new {
        let message = format!("{root} has a history, so it cannot be a new datastore");
        return Err(
            Error::of(Code::DatastoreExists, message).with_hint("leave out --new-datastore")
        );
    }
    // A moved datastore keeps its id, and one that was started anew in place keeps its root.
    let covered = local
        .provenance
        .covered
        .as_ref()
        .filter(|_| local.file.is_some() && state.current().is_some());
    if let Some(covered) = covered.filter(|it| !root.matches(&it.position.replica_root))
        && covered
            .datastore
            .clone()
            .zip(state.datastore_id())
            .is_some_and(|(then, now)| then != now)
    {
        let known = printable(&covered.position.replica_root);
        let message =
            format!("this copy belongs to the datastore {known}, and {root} is another one");
        return Err(Error::of(Code::CopyOfAnotherDatastore, message).with_hint(
            "check --replica; to use that datastore, name another --db or move this copy away",
        ));
    }
    let position =
        local.position.as_ref().or(local.provenance.covered.as_ref().map(|it| &it.position));
    // A first write that was never confirmed has at least set up its datastore.
    let writing = local.writing.as_ref().filter(|_| state.marker.is_none());
    match position.map(|at| &at.replica_root).or(writing.map(|it| &it.replica_root)) {
        Some(known) if state.current().is_none() && !is_new => Err(Error::of(
            Code::DatastoreEmpty,
            format!(
                "nothing is published in {root}, but this copy belongs to the datastore {}",
                printable(known)
            ),
        )
        .with_hint(
            "check --replica, and that it is mounted; if that datastore is lost, \
             `swamp-sidecar write --db PATH --replica URL --new-datastore -- true` starts one from this copy",
        )),
        _ => Ok(()),
    }
}

/// Whether the copy's last turn was not one of ours, and may have left commits unconfirmed. swamp
/// and 0.1.0 publish those with their next write, and record nothing by which to know them.
pub fn may_hold_unconfirmed_turn(state: &DatastoreState, local: &Local, is_log: bool) -> bool {
    let last = local.writing.as_ref().map(|writing| writing.last_fence);
    let ours = local
        .provenance
        .last_fence
        .max(local.provenance.covered.as_ref().map(|it| it.writer_fence));
    let published = state.current().map(|head| head.writer_fence);
    // A `swamp serve` goes on committing under a fence that has a head.
    last > ours
        && if is_log {
            last >= published
        } else {
            last > published && local.provenance.approved.is_none()
        }
}

/// Whether the copy has seen a later head of the current lineage than the bucket now has. That
/// happens when the datastore is put back from a backup.
fn is_past_the_head(state: &DatastoreState, local: &Local) -> bool {
    let (Some(head), Some(at)) = (state.current(), &local.position) else { return false };
    let covered = local.provenance.covered.as_ref().filter(|covered| covered.position == *at);
    at.lineage_fence == head.fence
        && (at.txid > head.txid || covered.is_some_and(|it| it.writer_fence > head.writer_fence))
}

/// Whether the copy is sure to hold all that was uploaded to its own lineage, for the writer at
/// `fence`. If not, it may have gone back since, as after a power cut or from a disk's snapshot.
pub fn holds_own_uploads(
    state: &DatastoreState,
    local: &Local,
    fence: Fence,
    is_unfinished: bool,
) -> bool {
    let last = local.writing.as_ref().map(|writing| writing.last_fence);
    let was_acknowledged = !is_unfinished && last == state.current().map(|head| head.writer_fence);
    let is_pending = local.provenance.approved.as_ref().is_some_and(|approved| approved.is_pending);
    Fence::after(last) == Ok(fence) && !is_another_file(local) && (was_acknowledged || is_pending)
}

/// Whether the database is not the file that the records beside it were written for.
fn is_another_file(local: &Local) -> bool {
    let known = local.provenance.covered.as_ref().and_then(|covered| covered.file);
    known.is_some() && known != local.file
}

/// Whether the lineage that the copy's files name by `root` and `fence` is the one in `state`.
///
/// Two services can have one bucket, path and fence. The hash of the start tells them apart; where
/// swamp left none, only the same spelling of the endpoint is believed.
fn is_same_lineage(state: &DatastoreState, local: &Local, root: &str, fence: Fence) -> bool {
    let lineage = state.lineages.get(&fence).filter(|lineage| state.is_ours(lineage));
    lineage.is_some_and(|lineage| match local.provenance.starts.get(&fence) {
        Some(hash) => state.root.matches(root) && lineage.start_hash.as_ref() == Some(hash),
        None => root == state.root.to_string(),
    })
}

/// The lineage that this copy writes, if nobody has started a newer one.
pub fn own_lineage(state: &DatastoreState, local: &Local) -> Option<Fence> {
    let writing = local.writing.as_ref()?;
    let newest = state.newest_start().filter(|&newest| newest == writing.lineage_fence)?;
    is_same_lineage(state, local, &writing.replica_root, newest).then_some(newest)
}

/// The fence that a new lease must be above, besides those in the lease's own keys. It keeps a
/// lineage from being started on a path that has a history, even if those keys are lost.
pub fn fence_floor(
    state: &DatastoreState,
    local: &Local,
    writer_fence: Option<Fence>,
) -> Option<Fence> {
    let writing =
        local.writing.as_ref().filter(|writing| state.root.matches(&writing.replica_root));
    let written = writing.map(|writing| writing.last_fence.max(writing.lineage_fence));
    state.highest_fence().max(written).max(writer_fence)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineageChoice {
    Continue(Fence),
    /// Start a lineage at the writer's fence.
    Restart,
    /// The bucket already has a lineage at or above the writer's fence.
    Outranked(Fence),
}

/// For the writer at `fence`, whose copy is current. A restored copy has no `lineage.json`, and so
/// starts a new lineage: its old one may hold uploads that the restore has dropped.
pub fn choose_lineage(
    state: &DatastoreState,
    local: &Local,
    fence: Fence,
    broken: bool,
) -> LineageChoice {
    if let Some((&higher, _)) = state.lineages.range(fence..).next_back() {
        return LineageChoice::Outranked(higher);
    }
    let has_no_gap =
        local.writing.as_ref().is_some_and(|it| it.last_fence.get() + 1 == fence.get());
    // `confirmed.json` is create-only. If it is invalid, no head of that lineage will ever count.
    let can_publish = |own: &Fence| !state.lineages[own].invalid.contains(&Part::Confirmed);
    // The checkout that this one was copied from may still have a sidecar on that path.
    let is_alone = !is_another_file(local);
    match own_lineage(state, local).filter(can_publish) {
        Some(own) if has_no_gap && is_alone && !broken => LineageChoice::Continue(own),
        _ => LineageChoice::Restart,
    }
}

/// Whether the copy came from this very datastore, whose marker has the id `datastore`.
pub fn is_from_here(state: &DatastoreState, local: &Local, datastore: Option<&str>) -> bool {
    let covered = local.provenance.covered.as_ref();
    let Some(at) = local.position.as_ref().or(covered.map(|covered| &covered.position)) else {
        return false;
    };
    // A lineage starts above every fence that wrote an earlier one. If it does not, the datastore
    // was restored from a backup, and lacks what this copy has.
    let head = state.current().filter(|head| head.fence > at.lineage_fence);
    if head.zip(covered).is_some_and(|(head, covered)| covered.writer_fence >= head.fence)
        || is_past_the_head(state, local)
    {
        return false;
    }
    if state.lineages.get(&at.lineage_fence).is_some_and(|lineage| lineage.start.is_some()) {
        return is_same_lineage(state, local, &at.replica_root, at.lineage_fence);
    }
    let was_collected = head.is_some();
    was_collected
        && state.root.matches(&at.replica_root)
        && match (covered.map(|covered| covered.datastore.as_deref()), datastore) {
            (Some(then), now) if then.or(now).is_some() => then == now,
            _ => at.replica_root == state.root.to_string(),
        }
}

/// Whether the copy is known to be another datastore's. In doubt, neither this nor
/// [`is_from_here`] holds.
pub fn is_from_elsewhere(state: &DatastoreState, local: &Local, datastore: Option<&str>) -> bool {
    let covered = local.provenance.covered.as_ref();
    if let (Some(then), Some(now)) = (covered.and_then(|it| it.datastore.as_deref()), datastore) {
        return then != now;
    }
    let position = local.position.as_ref().or(covered.map(|covered| &covered.position));
    let written = local.writing.as_ref().map(|writing| &writing.replica_root);
    written.or(position.map(|at| &at.replica_root)).is_some_and(|root| !state.root.matches(root))
}

/// What a restore learns of the copy that it is about to replace.
#[derive(Clone, Debug)]
pub struct Replaced {
    /// It has no table.
    pub empty: bool,
    /// Nothing has changed it since a restore.
    pub as_installed: bool,
    pub digest: Option<String>,
    /// Its pages are those of the state that was restored.
    pub equals_restored: bool,
    /// For a commit log: whether it has commits that the restored log lacks, if that settles it.
    pub has_more_commits: Option<bool>,
    /// By [`is_from_here`].
    pub from_here: bool,
}

/// Whether the copy may hold something that no head covers. Any doubt keeps it.
pub fn must_keep(local: &Local, old: &Replaced) -> bool {
    if old.empty || old.equals_restored {
        return false;
    }
    if let Some(has_more) = old.has_more_commits {
        return has_more;
    }
    let digest = local.provenance.covered.as_ref().and_then(|covered| covered.digest.as_ref());
    let is_untouched = old.as_installed || (digest.is_some() && digest == old.digest.as_ref());
    !(is_untouched && old.from_here)
}

#[cfg(test)]
mod tests;
