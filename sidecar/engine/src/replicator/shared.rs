//! What the replicator's loops and its handle have in common.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use base::clock::{SharedClock, blocking};
use base::mutex::lock;
use base::{Code, Error, Kind, Result, Txid};
use replica::Replica;
use tokio::sync::{Notify, SetOnce, mpsc, oneshot};

use super::books::Books;
use super::chores::Order;
use super::follow::CheckpointLog;
use super::home::Home;
use super::ship::{Reached, Request, Want};
use super::{Lineage, Settings, Standing, State};
use crate::capture::{Access, Source, WalStatus};

pub type Orders = mpsc::UnboundedReceiver<(Order, oneshot::Sender<Result<()>>)>;

pub struct Shared {
    pub settings: Settings,
    pub replica: Replica,
    pub clock: SharedClock,
    pub lineage: Option<Arc<dyn Lineage>>,
    /// Tells `follow` to look at the WAL.
    pub wake: Arc<Notify>,
    /// Tells `ship` that there are commits to ship.
    pub changed: Notify,
    /// Tells `chores` that the catalog has changed.
    pub catalogued: Notify,
    /// Held while a checkpoint runs.
    pub checkpoints: tokio::sync::Mutex<CheckpointLog>,
    /// Bytes of pages read for the upload in flight.
    pub progress: Arc<AtomicU64>,
    live: Mutex<Live>,
    books: Mutex<Books>,
    state: Mutex<State>,
    requests: mpsc::UnboundedSender<Request>,
    orders: mpsc::UnboundedSender<(Order, oneshot::Sender<Result<()>>)>,
    end: SetOnce<Error>,
}

#[derive(Default)]
struct Live {
    source: Option<Source>,
    home: Option<Arc<Home>>,
    attaches: u64,
    closed: bool,
}

/// The database, just after a capture.
pub struct Attached<'a> {
    pub source: &'a mut Source,
    pub home: &'a Arc<Home>,
    /// It rises whenever continuity was lost.
    pub attaches: u64,
}

pub fn stopped() -> Error {
    Error::of(Code::ReplicatorStopped, "replication of this database has stopped")
}

impl Shared {
    pub fn new(
        settings: Settings,
        replica: Replica,
        clock: SharedClock,
        lineage: Option<Arc<dyn Lineage>>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Request>, Orders) {
        let (requests, for_ship) = mpsc::unbounded_channel();
        let (orders, for_chores) = mpsc::unbounded_channel();
        let shared = Self {
            books: Mutex::new(Books::new(settings.maintenance.as_ref())),
            settings,
            replica,
            clock,
            lineage,
            wake: Arc::default(),
            changed: Notify::new(),
            catalogued: Notify::new(),
            checkpoints: Default::default(),
            progress: Arc::default(),
            live: Mutex::default(),
            state: Mutex::default(),
            requests,
            orders,
            end: SetOnce::new(),
        };
        (Arc::new(shared), for_ship, for_chores)
    }

    pub fn state(&self) -> State {
        let mut state = lock(&self.state).clone();
        state.uploading = state
            .uploading
            .map(|(_, total)| (self.progress.load(Ordering::Relaxed).min(total), total));
        state
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut lock(&self.state))
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }

    /// Records why replication is stalled, and logs it unless the last time had the same cause.
    pub fn stall(&self, error: &Error) {
        let now = self.clock.now();
        let earlier = self.update(|state| state.error.replace((now, error.clone())));
        if earlier
            .is_none_or(|(_, earlier)| (earlier.kind, &earlier.code) != (error.kind, &error.code))
        {
            tracing::warn!(%error, hint = error.hint, "replication is stalled");
        }
    }

    /// Has `ship` run a round that starts after this call.
    pub async fn ask(&self, want: Want) -> Result<Reached> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request { want, asked: tokio::time::Instant::now(), reply });
        self.answer(answer).await
    }

    pub async fn order(&self, order: Order) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.orders.send((order, reply));
        self.answer(answer).await
    }

    async fn answer<T>(&self, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        match answer.await {
            Ok(answer) => answer,
            Err(_) => Err(self.ended().await),
        }
    }

    /// The published head. A superseded lineage is a refusal, which ends the replicator.
    pub async fn head(&self) -> Result<Option<Txid>> {
        let Some(lineage) = &self.lineage else { return Ok(None) };
        match lineage.standing().await? {
            Standing::Current { head } => Ok(head),
            Standing::Superseded => {
                Err(Error::of(Code::LineageSuperseded, "a newer lineage has superseded this one"))
            }
        }
    }

    /// The first reason stands.
    pub fn end(&self, reason: Error) {
        if self.end.initialized() {
            return;
        }
        let now = self.clock.now();
        self.update(|state| {
            state.attached = false;
            state.uploading = None;
            if !reason.has_code(Code::ReplicatorStopped) {
                state.error = Some((now, reason.clone()));
            }
        });
        let _ = self.end.set(reason);
    }

    pub async fn ended(&self) -> Error {
        self.end.wait().await.clone()
    }

    /// Attaches if need be, captures, and runs `then` before anybody else can capture.
    pub async fn capture<T: Send + 'static>(
        self: &Arc<Self>,
        then: impl FnOnce(Attached<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.off_thread(move |shared| shared.capture_here(then)).await
    }

    pub async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let (shared, span) = (self.clone(), tracing::Span::current());
        blocking(move || span.in_scope(|| work(&shared))).await
    }

    pub fn capture_here<T>(&self, then: impl FnOnce(Attached<'_>) -> Result<T>) -> Result<T> {
        let live = &mut *lock(&self.live);
        if live.closed {
            return Err(self.end.get().cloned().unwrap_or_else(stopped));
        }
        if let Some(Err(error)) = live.source.as_mut().map(Source::capture) {
            tracing::warn!(%error, "lost track of the database; attaching again to compare every page");
            live.source = None;
        }
        let (source, home) = match (&mut live.source, &mut live.home) {
            (Some(source), Some(home)) => (source, home),
            (source, home) => {
                self.update(|state| state.attached = false);
                // Attaching writes a first page, and `cp` empties the file that it is about to fill.
                if live.attaches > 0
                    && self.settings.db.metadata().is_ok_and(|file| file.len() == 0)
                {
                    let cause = format!("{} has become an empty file", self.settings.db.display());
                    return Err(Error::of(Code::DatabaseMissing, cause));
                }
                let attached = Source::attach(&self.settings.db, self.settings.busy_timeout)
                    .map_err(|error| match error.kind {
                        Kind::NotFound => error.with_code(Code::DatabaseMissing),
                        _ => error,
                    })?;
                let home = match home {
                    Some(home) => home,
                    None => home.insert(Arc::new(Home::claim(&self.settings, &*self.clock)?)),
                };
                live.attaches += 1;
                (source.insert(attached), home)
            }
        };
        let now = self.clock.now();
        let grown = source.take_wal_growth();
        self.update(|state| {
            state.attached = true;
            state.db_bytes = source.db_bytes();
            state.wal_bytes = source.captured().index.committed.end(source.page_size());
            state.wal_bytes_total += grown;
            if source.has_changes() {
                state.behind_since.get_or_insert(now);
                state.unshipped_since.get_or_insert(now);
            }
        });
        then(Attached { source, home, attaches: live.attaches })
    }

    /// A look that never waits: `None` if the database is detached, busy or in need of a capture.
    pub fn wal_status(&self) -> Option<WalStatus> {
        self.live.try_lock().ok()?.source.as_ref()?.wal_status()
    }

    /// How much a capture would now read, if that can be told without waiting.
    pub fn bytes_to_compare(&self) -> Option<u64> {
        self.live.try_lock().ok()?.source.as_ref()?.bytes_to_compare()
    }

    pub fn home(&self) -> Option<Arc<Home>> {
        lock(&self.live).home.clone()
    }

    pub fn close(&self) {
        let mut live = lock(&self.live);
        live.closed = true;
        if let Some(Err(error)) = live.source.take().map(Source::close) {
            tracing::debug!(%error, "left the WAL in place");
        }
        live.home = None;
    }
}

impl Access for Shared {
    fn with<T>(&self, step: impl FnOnce(&mut Source) -> Result<T>) -> Result<T> {
        step(
            lock(&self.live)
                .source
                .as_mut()
                .ok_or_else(|| Error::unavailable("the database is detached"))?,
        )
    }
}
