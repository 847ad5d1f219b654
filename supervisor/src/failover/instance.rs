//! One instance, from standby to holder and back.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error, Kind, Result};
use daemon::config::LeaseSettings;
use datastore::holder::Machine;
use datastore::lease::{Lease, Watch};
use datastore::{Datastore, Fence, queue};
use tokio::time::{Instant, timeout};
use tracing::{debug, error, info, warn};

use super::board::{Board, Posted, Role, RoleFacts, holder_of};
use super::place::Note;
use super::spares::{Databases, Spares};
use super::standby::{self, Lookout, is_final, leave_under};
use super::term::{Cause, Permits, Term};

const TTL: Duration = Duration::from_secs(10);
/// After a failure of its own, an instance leaves the lease to the others for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const LEAVE_WAIT: Duration = Duration::from_secs(1);

pub struct Instance {
    lookout: Lookout,
    spares: Spares,
    ttl: Duration,
    note: Note,
    board: Board,
}

impl Instance {
    /// `datastore` has the lease, and `note` says so in the replicas.
    pub fn new(
        (datastore, note): (Datastore, Note),
        machine: Arc<dyn Machine>,
        databases: Arc<dyn Databases>,
        settings: LeaseSettings,
    ) -> Self {
        Self::posting_on(Board::default(), (datastore, note), machine, databases, settings)
    }

    pub(super) fn posting_on(
        board: Board,
        (datastore, note): (Datastore, Note),
        machine: Arc<dyn Machine>,
        databases: Arc<dyn Databases>,
        settings: LeaseSettings,
    ) -> Self {
        let spares = Spares::new(databases, datastore.clock().clone(), board.clone());
        let lookout = Lookout {
            watch: Watch::new(datastore.clone()),
            datastore,
            machine,
            asks: settings.take_over,
            ticket: None,
            not_before: Instant::now(),
        };
        Self { lookout, spares, ttl: settings.ttl.unwrap_or(TTL), note, board }
    }

    /// Follows the replicas until this instance has the lease, and every commit that has been or can
    /// be acknowledged. `None` if `stop` came first.
    pub async fn stand_by(&mut self, stop: impl Future<Output = ()>) -> Result<Option<Term>> {
        let mut stop = pin!(stop);
        loop {
            tokio::select! {
                biased;
                () = &mut stop => break,
                free = standby::wait(&mut self.lookout, &mut self.spares, &self.board) => free?,
            }
            let term = match self.take().await {
                Ok(Some(term)) => term,
                Ok(None) => continue,
                Err(error) => {
                    self.set_back(error)?;
                    continue;
                }
            };
            let claim = self.spares.claim(leave_under(term.fence), term.warden());
            let claimed = tokio::select! {
                biased;
                () = &mut stop => None,
                claimed = claim => Some(claimed),
            };
            match claimed {
                Some(Ok(())) => return Ok(Some(self.promote(term))),
                Some(Err(error)) => {
                    self.release(&term, Some(&error)).await;
                    // Asking again would stop a healthy application again and again.
                    if term.ticket.is_some() {
                        return Err(error.during(
                            "this instance has asked for the lease, but cannot take over",
                        ));
                    }
                    self.set_back(error)?;
                }
                None => {
                    self.release(&term, None).await;
                    break;
                }
            }
        }
        // The holder would otherwise stop its application for nobody.
        let ticket = Vec::from_iter(self.lookout.ticket.map(|(ticket, _)| ticket));
        let _ = timeout(LEAVE_WAIT, queue::remove(&self.lookout.datastore, &ticket)).await;
        Ok(None)
    }

    /// `None` if another was first.
    async fn take(&mut self) -> Result<Option<Term>> {
        let Lookout { datastore, machine, watch, ticket, .. } = &self.lookout;
        let (fence, clock) = (watch.next_fence()?, datastore.clock().clone());
        let Some(lease) = Lease::take(datastore, &**machine, fence, self.ttl).await? else {
            return Ok(None);
        };
        clock.reach("takeover: fence created").await;
        let (permits, ticket) = (Permits::new(lease, self.note.clone()), ticket.map(|it| it.0));
        let term = Term { permits, fence, ticket, clock };
        let (datastore, served) = (datastore.clone(), watch.listing().queue.tickets().to_vec());
        // Those who still want the lease ask again.
        tokio::spawn(async move { queue::remove(&datastore, &served).await });
        match term.lease().check().await {
            Ok(()) => Ok(Some(term)),
            Err(error) => {
                self.release(&term, Some(&error)).await;
                if error.has_code(Code::WriterFenced) { Ok(None) } else { Err(error) }
            }
        }
    }

    fn set_back(&mut self, error: Error) -> Result<()> {
        if is_final(&error, self.board.borrow().facts.fence.is_some()) {
            return Err(error);
        }
        warn!(%error, hint = error.hint, "cannot take over; standing by");
        self.lookout.not_before = Instant::now() + PAUSE_AFTER_FAILURE;
        Ok(())
    }

    fn promote(&mut self, term: Term) -> Term {
        info!(fence = %term.fence, "this instance has the lease");
        (self.lookout.asks, self.lookout.ticket) = (false, None);
        let (holder, fence) = (Some(holder_of(&term.lease().state())), Some(term.fence));
        let facts = RoleFacts { role: Role::Holder, holder, fence, ..RoleFacts::default() };
        self.board.send_modify(|posted| posted.facts = facts);
        term
    }

    /// Releases the lease of a holder whose application and replicators have ended. With no cause,
    /// the process is about to exit. It fails if this instance cannot go on as a standby.
    pub async fn step_down(&mut self, term: Term, cause: Option<Cause>) -> Result<()> {
        let mut refused = None;
        let outcome = match cause {
            Some(Cause::NotAdmitted(_, error))
                if is_wrong_file(&error) && has_first_lease(&term).await =>
            {
                // The next start must refuse it too, as that of plain `replicate` would.
                if let Err(error) = term.lease().withdraw().await {
                    let outcome = "the next start keeps a copy of the database, and replaces it";
                    warn!(%error, "cannot withdraw the first lease, so {outcome}");
                }
                return Err(error);
            }
            Some(Cause::NotAdmitted(db, error) | Cause::Halted(db, error)) => {
                refused = is_wrong_file(&error).then_some(db);
                let is_outrun = error.has_code(Code::ReplicaHasAnotherWriter);
                self.lookout.not_before = Instant::now() + PAUSE_AFTER_FAILURE;
                match refused.is_some() || is_outrun || !is_final(&error, false) {
                    true => {
                        error!(%error, "a database is not being replicated; standing by");
                        Ok(())
                    }
                    false => Err(error),
                }
            }
            _ => Ok(()),
        };
        self.release(&term, None).await;
        self.spares.start_over(refused);
        self.board.send_modify(|posted| {
            let facts = RoleFacts { fence: Some(term.fence), ..RoleFacts::default() };
            *posted = Posted {
                facts,
                has_held: posted.has_held,
                databases: std::mem::take(&mut posted.databases),
                ..Posted::default()
            };
        });
        outcome
    }

    async fn release(&mut self, term: &Term, failure: Option<&Error>) {
        match term.lease().release(failure).await {
            Ok(()) if term.lease().is_lost() => debug!("the lease is lost"),
            Ok(()) => info!(fence = %term.fence, "released the lease"),
            Err(error) => warn!(%error, "cannot release the lease, which will expire"),
        }
        self.lookout.watch.given_up(term.lease().state());
    }
}

/// Whether this is the first lease, and it is not known to have been lost.
async fn has_first_lease(term: &Term) -> bool {
    term.fence == Fence::FIRST
        && !term.lease().check().await.is_err_and(|it| it.has_code(Code::WriterFenced))
}

/// Whether the replica's state in place of the database would mend it.
fn is_wrong_file(error: &Error) -> bool {
    error.has_code(Code::ReplicaWouldBeBuried) || error.kind == Kind::Damaged
}
