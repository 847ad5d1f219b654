//! The facts about a datastore: its lease and its lineages.

use std::path::Path;

use base::{Code, Error, Kind, Result, Txid};
use datastore::lease::{self, LeaseState, LeaseStatus};
use datastore::state::{self, Lineage};
use datastore::uploads::is_inherited;
use datastore::{Datastore, DatastoreState, Fence, StateCache};
use futures::future::OptionFuture;
use jiff::Timestamp;
use replica::point::header_at;
use replica::{Catalog, Replica};
use serde::Serialize;
use store::{Location, RetryPolicy};

use super::copy::hex;
use crate::failover::place;
use crate::identity::ThisMachine;
use crate::sidecars::SidecarLocks;

/// The records of the lease and of a lineage or two.
const REQUESTS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DatastoreFacts {
    pub root: String,
    /// `None` if it could not be read.
    pub exists: Option<bool>,
    pub lease: Option<LeaseFacts>,
    /// How many writers are in the queue for the lease.
    pub waiting: usize,
    pub current_lineage: Option<Fence>,
    /// Newest first.
    pub lineages: Vec<LineageFacts>,
    /// It is a replica of `replicate`, which has no lineages, and a lease only under `-lease`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub plain_replica: bool,
    /// The newest state of such a replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest: Option<NewestState>,
    /// What a read or a write would fail with.
    #[serde(skip)]
    pub obstacle: Option<Error>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NewestState {
    pub txid: String,
    pub captured_at: Timestamp,
}

impl NewestState {
    /// It fails unless the listed files lead there.
    async fn of(replica: &Replica, files: &Catalog, txid: Txid) -> Result<Self> {
        files.plan(txid)?;
        Ok(Self {
            txid: txid.to_string(),
            captured_at: header_at(replica, files, txid).await?.time,
        })
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseFacts {
    pub fence: Fence,
    /// `held`, `released`, `abandoned` (its holder is dead) or `expired`.
    pub state: &'static str,
    pub holder: Option<String>,
    pub pid: Option<u32>,
    pub acquired_at: Option<Timestamp>,
    pub renewed_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LineageFacts {
    pub fence: Fence,
    pub role: Role,
    pub follows: Option<Fence>,
    pub root: Option<String>,
    pub started_by: Option<String>,
    #[serde(serialize_with = "hex")]
    pub head_txid: Option<Txid>,
    pub published_at: Option<String>,
    /// The newest upload, if no head covers it and no writer is at work on it.
    #[serde(serialize_with = "hex")]
    pub unpublished_txid: Option<Txid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Current,
    Ancestor,
    /// It has writes that the current lineage never saw.
    Fork,
    /// Set aside, until an operator drops it.
    Kept,
    OtherRoot,
    /// Its writer is still at work, or failed before its first head.
    Unpublished,
    /// A later write collects it.
    Superseded,
}

impl DatastoreFacts {
    /// With `locks`, that copy's writer record helps to tell whether the lease's holder is dead.
    pub async fn gather(datastore: &Datastore, locks: Option<&SidecarLocks>) -> Self {
        Self::read(datastore, locks).await.unwrap_or_else(|error| Self {
            root: datastore.root().to_string(),
            obstacle: Some(error),
            ..Self::default()
        })
    }

    /// `None` if there are neither files of a replica nor a lease.
    pub(super) async fn of_plain_replica(location: &Location) -> Result<Option<Self>> {
        let replica = Replica::new(location.open(RetryPolicy::Brief), "");
        let lease = async {
            let Some(datastore) = place::find(location).await? else { return Ok(None) };
            let (machine, now) =
                (ThisMachine::new(Path::new("/dev/null")), datastore.clock().now());
            let lease = lease::read(&datastore).await?;
            Ok(lease.map(|it| LeaseFacts::new(&it, it.status(&machine, now))))
        };
        let (files, lease) = tokio::try_join!(replica.list_settled(), lease)?;
        let newest = files.newest().map(|txid| NewestState::of(&replica, &files, txid));
        let newest = OptionFuture::from(newest).await;
        Ok((newest.is_some() || lease.is_some()).then(|| Self {
            root: location.to_string(),
            exists: Some(true),
            lease,
            plain_replica: true,
            newest: newest.clone().and_then(Result::ok),
            obstacle: newest.and_then(Result::err),
            ..Self::default()
        }))
    }

    async fn read(datastore: &Datastore, locks: Option<&SidecarLocks>) -> Result<Self> {
        datastore.open_ahead(REQUESTS_AT_ONCE);
        let mut cache = StateCache::default();
        cache.list_replica_unless_held(None);
        let lease = async {
            let (listing, now) = (lease::list(datastore).await?, datastore.clock().now());
            let waiting = listing.queue.tickets().iter().filter(|it| !it.has_expired(now)).count();
            Ok((lease::read_listed(datastore, &listing).await?, waiting))
        };
        let (state, (lease, waiting)) =
            tokio::try_join!(biased; state::read_unchecked(datastore, &mut cache), lease)?;
        let datastore = &datastore.with_listing(cache.take_listing(&state));
        let obstacle = match state::check(datastore, &state).await {
            Err(error) if !matches!(error.kind, Kind::Refused | Kind::Damaged) => {
                return Err(error);
            }
            checked => checked.and(state.check_encryption_finished()).err(),
        };
        let forks = match &obstacle {
            Some(error) if error.has_code(Code::LineageForked) => {
                state::forks(datastore, &state).await?
            }
            _ => Vec::new(),
        };
        let machine =
            ThisMachine::new(locks.map_or(Path::new("/dev/null"), |locks| locks.copy.db()));
        let describe = |lease: &LeaseState| {
            LeaseFacts::new(lease, lease.status(&machine, datastore.clock().now()))
        };
        let (lease, current_lineage) =
            (lease.as_ref().map(describe), state.current().map(|head| head.fence));
        let is_held = lease.as_ref().is_some_and(|lease| lease.state == "held");
        let in_use = state.newest_start().filter(|_| is_held);
        let state = datastore::kept::with_saved_records(datastore, state).await?;
        let lineages = state.lineages.values().rev().map(async |lineage| {
            let facts = LineageFacts::new(lineage, &state, &forks);
            // A replica that cannot be listed is for `verify` to report.
            let newest = datastore.restorable(lineage.fence).await.unwrap_or_default();
            let is_unpublished = newest > facts.head_txid
                && Some(lineage.fence) != in_use
                && !is_inherited(datastore, lineage, current_lineage).await.unwrap_or(false);
            LineageFacts { unpublished_txid: newest.filter(|_| is_unpublished), ..facts }
        });
        Ok(Self {
            root: datastore.root().to_string(),
            exists: Some(state.marker.is_some()),
            lease,
            waiting,
            current_lineage,
            lineages: futures::future::join_all(lineages).await,
            plain_replica: false,
            newest: None,
            obstacle,
        })
    }
}

impl LeaseFacts {
    fn new(lease: &LeaseState, status: LeaseStatus) -> Self {
        let record = lease.record.as_ref();
        Self {
            fence: lease.fence,
            state: match status {
                LeaseStatus::Held => "held",
                LeaseStatus::Released => "released",
                LeaseStatus::HolderGone => "abandoned",
                LeaseStatus::Expired => "expired",
            },
            holder: record.map(|it| it.holder.holder.clone()),
            pid: record.map(|it| it.holder.pid),
            acquired_at: record.map(|it| it.acquired_at),
            renewed_at: lease.last_seen(),
        }
    }
}

impl LineageFacts {
    fn new(lineage: &Lineage, state: &DatastoreState, forks: &[Fence]) -> Self {
        let (start, head) = (lineage.start.as_ref(), lineage.head.as_ref());
        let role = match state.chain().iter().position(|link| link.fence == lineage.fence) {
            Some(0) => Role::Current,
            _ if start.is_some() && !state.is_ours(lineage) => Role::OtherRoot,
            _ if lineage.is_kept() => Role::Kept,
            Some(_) => Role::Ancestor,
            None if forks.contains(&lineage.fence) => Role::Fork,
            None if lineage.published().is_none() => Role::Unpublished,
            None => Role::Superseded,
        };
        Self {
            fence: lineage.fence,
            role,
            follows: start.and_then(|it| it.follows),
            root: start.map(|it| it.replica_root.clone()),
            started_by: start.map(|it| it.holder.clone()),
            head_txid: head.map(|it| it.txid),
            published_at: head.map(|it| it.published_at.clone()),
            unpublished_txid: None,
        }
    }
}
