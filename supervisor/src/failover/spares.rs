//! The databases of a standby, all following their replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use base::clock::SharedClock;
use base::{Code, Context, Error, Result, Txid};
use engine::replicator::Settings;
use engine::spare::{Leave, Spare};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use replica::Replica;
use store::Warden;

use super::board::{Board, Followed};

const DATABASES_AT_ONCE: usize = 16;
/// An earlier holder has one upload under way at most, so more than this is another writer's work.
const CLAIMS_MAX: usize = 5;

/// Which databases are under the lease. A directory's come and go.
#[async_trait]
pub trait Databases: Send + Sync {
    async fn list(&self) -> Result<Vec<Member>>;
}

pub struct Member {
    pub settings: Settings,
    pub replica: Replica,
    /// Where that is, for display.
    pub place: String,
    /// Its replica's newest TXID, if that came with the list.
    pub newest: Option<Txid>,
    /// When a holder deleted it.
    pub deleted: Option<Timestamp>,
}

pub(super) struct Spares {
    databases: Arc<dyn Databases>,
    clock: SharedClock,
    board: Board,
    spares: BTreeMap<PathBuf, Spare>,
    /// Those that admission has refused. The replica's state takes their place.
    refused: BTreeSet<PathBuf>,
}

/// One database, in one pass over all.
struct Step<'a> {
    spare: &'a mut Spare,
    leave: Leave,
    newest: Option<Txid>,
}

impl Spares {
    pub fn new(databases: Arc<dyn Databases>, clock: SharedClock, board: Board) -> Self {
        Self { databases, clock, board, spares: BTreeMap::new(), refused: BTreeSet::new() }
    }

    /// Forgets what the files held, since an application has had them.
    pub fn start_over(&mut self, refused: Option<PathBuf>) {
        self.spares.clear();
        self.refused.extend(refused);
    }

    /// Returns whether any replica had changed.
    pub async fn follow(&mut self, leave: Leave) -> Result<bool> {
        self.each(leave, |Step { spare, leave, newest }| {
            let is_current = newest.is_some() && newest == spare.settled_at(leave);
            async move { Ok(!is_current && spare.follow(leave).await?) }.boxed()
        })
        .await
    }

    /// Brings every database to the last state that an earlier holder can have acknowledged, and
    /// shuts out that holder's uploads.
    pub async fn claim(&mut self, leave: Leave, warden: Arc<dyn Warden>) -> Result<()> {
        let claim = self.each(leave, |Step { spare, leave, .. }| {
            let warden = warden.clone();
            async move {
                for _ in 0..CLAIMS_MAX {
                    if spare.claim(leave, warden.clone()).await? {
                        return Ok(true);
                    }
                }
                Err(Error::unavailable("another writer keeps changing the replica"))
            }
            .boxed()
        });
        claim.await.map(|_| self.refused.clear())
    }

    /// One database's failure cuts no other's install short.
    async fn each(
        &mut self,
        leave: Leave,
        act: impl for<'a> Fn(Step<'a>) -> BoxFuture<'a, Result<bool>> + Sync,
    ) -> Result<bool> {
        let mut members = BTreeMap::new();
        for member in self.databases.list().await? {
            let Member { settings, replica, .. } = &member;
            let new = || Spare::new(settings.clone(), replica.clone(), self.clock.clone());
            self.spares.entry(settings.db.clone()).or_insert_with(new);
            members.entry(settings.db.clone()).or_insert(member);
        }
        self.spares.retain(|db, _| members.contains_key(db));
        let mut steps = Vec::new();
        for ((db, spare), member) in self.spares.iter_mut().zip(members.values()) {
            let leave = if self.refused.contains(db) { Leave::Never } else { leave };
            let (act, &Member { newest, deleted, .. }) = (&act, member);
            let step = async move {
                match deleted {
                    Some(deleted) if spare.discard(deleted, leave).await? => Ok(false),
                    _ => act(Step { spare, leave, newest }).await,
                }
            };
            steps.push(async move { step.await.during(|| db.display()) }.boxed());
        }
        let outcomes: Vec<_> = stream::iter(steps).buffered(DATABASES_AT_ONCE).collect().await;
        // A file that another process replicates is that one's to report on.
        let is_shared = |it: &Result<bool>| {
            it.as_ref().is_err_and(|it| it.has_code(Code::DatabaseHasAnotherSidecar))
        };
        let reached = members.into_iter().zip(&outcomes);
        let reached = reached
            .filter(|((_, member), outcome)| member.deleted.is_none() && !is_shared(outcome));
        let reached = reached.map(|((db, member), _)| {
            let txid = self.spares[&db].txid();
            (db, Followed { txid, state_dir: member.settings.state_dir, replica: member.place })
        });
        self.board.send_modify(|posted| posted.databases = reached.collect());
        outcomes.into_iter().try_fold(false, |any, changed| Ok(changed? || any))
    }
}
