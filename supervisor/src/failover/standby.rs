//! Waiting for the lease, with the databases kept current meanwhile.
//!
//! The lease is watched and the replicas are followed side by side, so that a long download delays
//! no look. A replica is read only while it changes: the holder's heartbeat tells when it does.

use std::sync::Arc;
use std::time::Duration;

use base::clock::SharedClock;
use base::{Code, Error, Kind, Result};
use datastore::holder::Machine;
use datastore::lease::Watch;
use datastore::queue::Ticket;
use datastore::{Datastore, Fence};
use engine::spare::Leave;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::board::{Board, holder_of};
use super::spares::Spares;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// For one TTL after asking to take over, and while a free lease waits for the databases.
const LOOK_INTERVAL_EAGER: Duration = Duration::from_millis(100);
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// How long a free lease is left to the instance that has asked for it.
const ASKER_WAIT: Duration = Duration::from_secs(3);

/// The lease, as one instance watches it and asks for it.
pub(super) struct Lookout {
    pub datastore: Datastore,
    pub machine: Arc<dyn Machine>,
    pub watch: Watch,
    /// Whether it asks the holder to hand over, once its databases are current.
    pub asks: bool,
    /// What it has asked with, and when.
    pub ticket: Option<(Ticket, Instant)>,
    /// Until then it leaves a free lease to others.
    pub not_before: Instant,
}

/// What the two loops share.
struct Standby<'a> {
    board: &'a Board,
    clock: SharedClock,
    /// `None` until the lease has been looked at.
    leave: watch::Sender<Option<Leave>>,
    /// Whether the last look found the lease free.
    is_free: watch::Sender<bool>,
    /// Counts the reasons for a pass over the databases.
    news: watch::Sender<u64>,
    /// That count when the last pass that succeeded began.
    followed: watch::Sender<u64>,
    /// Whether the last pass over the databases succeeded.
    is_current: watch::Sender<bool>,
    /// Of the last look and of the last pass.
    errors: watch::Sender<[Option<Error>; 2]>,
    done: CancellationToken,
}

/// Returns when the lease is free and the databases are current.
pub(super) async fn wait(lookout: &mut Lookout, spares: &mut Spares, board: &Board) -> Result<()> {
    let standby = Standby {
        board,
        clock: lookout.datastore.clock().clone(),
        leave: watch::Sender::default(),
        is_free: watch::Sender::default(),
        news: watch::Sender::default(),
        followed: watch::Sender::default(),
        is_current: watch::Sender::default(),
        errors: watch::Sender::default(),
        done: CancellationToken::new(),
    };
    let news = standby.news.subscribe();
    let look = async { standby.look_out(lookout).await.map(|()| standby.done.cancel()) };
    tokio::try_join!(biased; look, standby.keep_up(spares, news)).map(drop)
}

/// Before the first lease, a database is one of plain `replicate`, and is admitted by its rules.
pub(super) fn leave_under(fence: Fence) -> Leave {
    if fence == Fence::FIRST { Leave::Always } else { Leave::IfLastWriter }
}

impl Standby<'_> {
    async fn look_out(&self, lookout: &mut Lookout) -> Result<()> {
        let (mut last, mut free_since) = (None, None);
        // The news that told that this holder is ready to be asked.
        let mut ready: Option<(Fence, u64)> = None;
        loop {
            let began = Instant::now();
            let Some(left) = self.note(0, lookout.watch.look().await)? else {
                sleep(LOOK_INTERVAL).await;
                continue;
            };
            self.leave.send_replace(Some(leave_under(lookout.watch.next_fence()?)));
            self.is_free.send_replace(left.is_zero());
            let lease = lookout.watch.lease();
            let reporter = lease.filter(|it| it.progress.is_some()).map(|it| it.fence);
            let seen = Some(lease.map(|lease| (lease.fence, lease.progress)));
            let is_current = *self.is_current.borrow();
            let holder = lease.filter(|_| !left.is_zero());
            self.post_holder(holder.map(holder_of), lease.map(|lease| lease.fence));
            if left.is_zero() && is_current && lookout.is_next(*free_since.get_or_insert(began)) {
                return Ok(());
            }
            // A file that the holder has been using is free now.
            let is_worth_a_try = left.is_zero() && !is_current && self.errors.borrow()[1].is_none();
            if std::mem::replace(&mut last, seen) != seen || is_worth_a_try {
                self.news.send_modify(|count| *count += 1);
            }
            if left.is_zero() {
                sleep(if self.errors.borrow()[1].is_some() {
                    LOOK_INTERVAL
                } else {
                    LOOK_INTERVAL_EAGER
                })
                .await;
                continue;
            }
            free_since = None;
            ready = reporter.map(|fence| {
                ready.filter(|it| it.0 == fence).unwrap_or((fence, *self.news.borrow()))
            });
            let has_followed = ready.is_some_and(|(_, news)| *self.followed.borrow() >= news);
            if lookout.asks && has_followed && self.errors.borrow()[1].is_none() {
                lookout.ask().await;
            }
            sleep(lookout.interval().min(left).saturating_sub(began.elapsed())).await;
        }
    }

    async fn keep_up(&self, spares: &mut Spares, mut news: watch::Receiver<u64>) -> Result<()> {
        let mut is_due = false;
        loop {
            tokio::select! {
                biased;
                () = self.done.cancelled() => return Ok(()),
                _ = news.changed() => {}
                () = sleep(FOLLOW_INTERVAL), if is_due => {}
            }
            let (leave, now) =
                (self.leave.borrow().unwrap_or(Leave::IfLastWriter), self.clock.now());
            self.board.send_modify(|posted| _ = posted.facts.behind_since.get_or_insert(now));
            let (heard, is_held) = (*news.borrow_and_update(), !*self.is_free.borrow());
            let followed = spares.follow(leave).await;
            let is_shared =
                followed.as_ref().is_err_and(|it| it.has_code(Code::DatabaseHasAnotherSidecar));
            // A file that the holder itself replicates lacks nothing. With no holder, it is in the way.
            let changed = self.note(1, if is_shared && is_held { Ok(false) } else { followed })?;
            self.is_current.send_replace(changed.is_some() && !is_shared);
            is_due = changed != Some(false);
            if changed.is_some() {
                self.followed.send_replace(heard);
                self.board.send_modify(|posted| {
                    posted.facts.behind_since.take_if(|_| posted.facts.problem.is_none());
                    if !std::mem::replace(&mut posted.is_warm, true) {
                        info!("standing by, ready to take over");
                    }
                });
            }
        }
    }

    fn post_holder(&self, holder: Option<String>, fence: Option<Fence>) {
        self.board.send_if_modified(|posted| {
            let is_new = (&posted.facts.holder, posted.facts.fence) != (&holder, fence);
            if let Some(holder) = holder.as_ref().filter(|_| is_new) {
                info!(holder, "another instance has the lease");
            }
            (posted.facts.holder, posted.facts.fence) = (holder, fence);
            is_new
        });
    }

    /// Posts the outcome of a look or a pass. It fails only for what waiting does not mend.
    fn note<T>(&self, which: usize, outcome: Result<T>) -> Result<Option<T>> {
        let error = outcome.as_ref().err().cloned();
        let has_begun = self.board.borrow().facts.fence.is_some();
        match &error {
            Some(error) if is_final(error, has_begun) => return Err(error.clone()),
            None if self.errors.borrow()[which].is_none() => return Ok(outcome.ok()),
            Some(error) if self.errors.borrow()[which].is_none() => {
                warn!(%error, hint = error.hint, "the standby cannot keep up, and keeps trying");
            }
            Some(_) => {}
            None => {
                info!("the standby keeps up again");
                self.news.send_modify(|count| *count += 1);
            }
        }
        self.errors.send_modify(|errors| errors[which] = error);
        let problem = self.errors.borrow().iter().flatten().next().map(ToString::to_string);
        let now = self.clock.now();
        self.board.send_modify(|posted| {
            posted.facts.behind_since.get_or_insert(now);
            posted.facts.problem = problem;
        });
        Ok(outcome.ok())
    }
}

/// Wrong credentials or a missing bucket end a start, but not an instance that has been working.
pub(super) fn is_final(error: &Error, has_begun: bool) -> bool {
    matches!(error.kind, Kind::Usage | Kind::Refused) || (error.kind == Kind::Failed && !has_begun)
}

impl Lookout {
    /// Whether a lease that has been free since then is ours to take.
    fn is_next(&self, free_since: Instant) -> bool {
        let fence = self.watch.lease().map(|lease| lease.fence);
        let mut tickets = self.watch.listing().queue.tickets().iter();
        let first = tickets.find(|ticket| fence.is_some_and(|fence| ticket.came_under(fence)));
        let is_first =
            first.is_none_or(|first| self.ticket.is_some_and(|(ours, _)| ours == *first));
        Instant::now() >= self.not_before && (is_first || free_since.elapsed() >= ASKER_WAIT)
    }

    fn interval(&self) -> Duration {
        let ttl = self.watch.lease().map(|lease| lease.ttl());
        match self.ticket.is_some_and(|(_, asked)| Some(asked.elapsed()) < ttl) {
            true => LOOK_INTERVAL_EAGER,
            false => LOOK_INTERVAL,
        }
    }

    /// Stores a ticket, once for each holder.
    async fn ask(&mut self) {
        let Some(lease) = self.watch.lease() else { return };
        if self.ticket.is_some_and(|(ticket, _)| ticket.came_under(lease.fence)) {
            return;
        }
        let queue = &self.watch.listing().queue;
        let ticket = queue.next(&self.datastore, Some(lease.fence), lease.ttl());
        match ticket.store(&self.datastore, &self.machine.me()).await {
            Ok(()) => {
                info!(holder = %lease, "asked the holder to hand over");
                self.ticket = Some((ticket, Instant::now()));
            }
            Err(error) => warn!(%error, "cannot ask the holder to hand over"),
        }
    }
}
