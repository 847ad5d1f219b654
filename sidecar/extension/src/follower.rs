//! Polling a replica for its latest state.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::{Clock, SystemClock};
use base::mutex::lock;
use base::{Code, Error, Kind, Result};
use jiff::Timestamp;
use replica::pages::Cache;
use replica::timeline::{Plain, State, Wanted, resolve};
use replica::{FileId, Replica};
use store::{Location, RetryPolicy};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use crate::hydration::{self, Hydrator};
use crate::logging::describe;
use crate::options::Options;
use crate::snapshot::Snapshot;

/// Between listings, a poll only asks for the next level 0 file.
const POLLS_PER_LISTING: u32 = 10;
const LISTING_INTERVAL_MAX: Duration = Duration::from_secs(10);
const HYDRATION_PAUSE_MAX: Duration = Duration::from_mins(5);

/// Its methods block, and are for the host's threads. Dropping it ends its work.
pub struct Follower {
    poller: Arc<Poller>,
    hydration: Option<Arc<hydration::Status>>,
    runtime: Handle,
    tasks: JoinSet<()>,
}

struct Poller {
    location: Location,
    replica: Replica,
    cache: Cache,
    interval: Duration,
    latest: watch::Sender<Option<Arc<Snapshot>>>,
    /// When the last good listing began, on the clock that counts suspend. A poll holds the lock.
    listed_at: tokio::sync::Mutex<Duration>,
    polled_at: Mutex<Duration>,
    /// The newest state that the hydrated file has had.
    hydrated: Mutex<Option<Arc<Snapshot>>>,
}

/// Says once that something fails, and once that it works again.
struct Trouble(&'static str, Option<Error>);

impl Follower {
    pub fn start(options: &Options, runtime: &Handle) -> Result<Self> {
        let hydrator = options.hydration.as_ref().map(Hydrator::claim).transpose()?;
        let _inside = runtime.enter();
        let poller = Arc::new(Poller {
            location: options.location.clone(),
            replica: Replica::new(options.location.open_or_nearby(RetryPolicy::Brief), ""),
            cache: Cache::with_capacity(options.cache_bytes).lasting(),
            interval: options.poll_interval,
            latest: watch::Sender::new(None),
            listed_at: Default::default(),
            polled_at: Mutex::default(),
            hydrated: Mutex::default(),
        });
        let hydration = hydrator.as_ref().map(|it| it.status.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(poller.clone().follow());
        if let Some(hydrator) = hydrator {
            tasks.spawn(poller.clone().hydrate(hydrator));
        }
        Ok(Self { poller, hydration, runtime: runtime.clone(), tasks })
    }

    /// The state that is the latest now.
    pub fn catch_up(&self) -> Result<Arc<Snapshot>> {
        let poller = self.poller.clone();
        self.wait_for(async move { poller.poll(SystemClock.uptime()).await })
    }

    /// The same, but it waits for an empty replica to get one, as Litestream's does.
    pub fn first_state(&self, wait_max: Option<Duration>) -> Result<Arc<Snapshot>> {
        let poller = self.poller.clone();
        self.wait_for(async move { poller.first_state(wait_max.unwrap_or(Duration::MAX)).await })
    }

    /// The state for a new transaction, which is no older than `seen`.
    pub fn state_after(&self, seen: &Arc<Snapshot>) -> Arc<Snapshot> {
        // With hydration, a state is shown once it is local, so that no read waits for the network.
        let hydrated = lock(&self.poller.hydrated).clone().filter(|it| it.number >= seen.number);
        hydrated.or_else(|| self.poller.latest.borrow().clone()).unwrap_or_else(|| seen.clone())
    }

    /// An earlier state, and its time.
    pub fn find(&self, wanted: Wanted) -> Result<(Arc<Snapshot>, Timestamp)> {
        let poller = self.poller.clone();
        self.wait_for(async move {
            let timeline = Plain::open(&poller.replica).await?;
            let found = resolve(&timeline, &wanted, Timestamp::now()).await?;
            Ok((Snapshot::open(0, found.state, &poller.cache).await?, found.point.time))
        })
    }

    /// How long ago the last good poll began.
    pub fn lag(&self) -> Duration {
        SystemClock.uptime().saturating_sub(*lock(&self.poller.polled_at))
    }

    pub fn hydration(&self) -> Option<&hydration::Status> {
        self.hydration.as_deref()
    }

    /// The work runs on our threads, since the host's may have small stacks.
    fn wait_for<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.runtime.block_on(self.runtime.spawn(work)).map_err(Error::failed)?
    }
}

impl Drop for Follower {
    /// The host may exit next, or open the same hydrated file.
    fn drop(&mut self) {
        self.runtime.block_on(self.tasks.shutdown());
    }
}

impl Poller {
    async fn first_state(&self, wait_max: Duration) -> Result<Arc<Snapshot>> {
        let (began, mut has_warned) = (Instant::now(), false);
        loop {
            match self.poll(SystemClock.uptime()).await {
                Err(error) if error.has_code(Code::ReplicaEmpty) && began.elapsed() < wait_max => {}
                outcome => return outcome,
            }
            if !std::mem::replace(&mut has_warned, true) {
                self.explain_waiting().await?;
            }
            sleep(self.interval.min(Duration::from_secs(1))).await;
        }
    }

    async fn explain_waiting(&self) -> Result<()> {
        let location = &self.location;
        if self.replica.store.children("").await?.iter().any(|name| name == "_control/") {
            return Err(Error::usage(format!("{location} is a datastore, not a plain replica"))
                .with_hint("read it with `swamp-sidecar query` or `swamp-sidecar read`"));
        }
        let nearby = replica::nearby::describe(location).await;
        let nearby = nearby.map(|it| format!("; {it}")).unwrap_or_default();
        warn!("waiting for the first upload: there are no LTX files at {location}{nearby}");
        Ok(())
    }

    async fn follow(self: Arc<Self>) {
        let listing_interval =
            self.interval.saturating_mul(POLLS_PER_LISTING).min(LISTING_INTERVAL_MAX);
        let mut trouble = Trouble("following the replica", None);
        let _ = self.latest.subscribe().wait_for(Option::is_some).await;
        loop {
            sleep(self.interval).await;
            let age_max = if trouble.1.is_some() { Duration::ZERO } else { listing_interval };
            let polled = self.poll(SystemClock.uptime().saturating_sub(age_max)).await;
            trouble.note(polled.err());
        }
    }

    /// Finds the latest state. It lists the replica unless that has been done after `listed_since`,
    /// and no file has been added.
    async fn poll(&self, listed_since: Duration) -> Result<Arc<Snapshot>> {
        let mut listed_at = self.listed_at.lock().await;
        let (began, known) = (SystemClock.uptime(), self.latest.borrow().clone());
        let latest = match known {
            Some(known) if *listed_at > listed_since && !self.has_more_than(&known).await? => known,
            known => {
                let latest = self.list(known).await?;
                *listed_at = began;
                latest
            }
        };
        *lock(&self.polled_at) = began;
        Ok(latest)
    }

    async fn has_more_than(&self, known: &Snapshot) -> Result<bool> {
        Ok(self.replica.header(FileId::level0(known.txid().next())).await?.is_some())
    }

    /// A state is planned from nothing each time, so a replica that has gone back, or has been
    /// replaced, needs no case of its own. The cache has the indexes of the files that stay.
    async fn list(&self, known: Option<Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
        let plan = async || {
            let catalog = self.replica.list_settled().await?;
            State::new(self.replica.clone(), &catalog, self.replica.latest(&catalog)?)
        };
        let state = plan().await?;
        let number = match known {
            Some(known) if known.has_files_of(&state) => return Ok(known),
            Some(known) if known.txid() > state.txid => {
                warn!(from = %known.txid(), to = %state.txid, "the replica went back");
                known.number + 1
            }
            known => known.map_or(1, |it| it.number + 1),
        };
        let latest = match Snapshot::open(number, state, &self.cache).await {
            // Compaction has merged the state into a later one since the listing.
            Err(error) if error.has_code(Code::PointExpired) => {
                Snapshot::open(number, plan().await?, &self.cache).await?
            }
            opened => opened?,
        };
        debug!(txid = %latest.txid(), "found a new state");
        self.latest.send_replace(Some(latest.clone()));
        Ok(latest)
    }

    async fn hydrate(self: Arc<Self>, mut hydrator: Hydrator) {
        let (mut states, mut trouble) = (self.latest.subscribe(), Trouble("hydration", None));
        let mut pause = self.interval;
        loop {
            let is_due =
                |it: &Option<Arc<Snapshot>>| it.as_ref().is_some_and(|it| it.copy.get().is_none());
            let Ok(Some(snapshot)) = states.wait_for(is_due).await.map(|it| it.clone()) else {
                return;
            };
            let failure = hydrator.bring_to(&snapshot).await.err();
            match &failure {
                None => *lock(&self.hydrated) = Some(snapshot),
                // In an outage the local state is the best that there is.
                Some(error) if error.kind == Kind::Unavailable => {}
                Some(_) => *lock(&self.hydrated) = None,
            }
            trouble.note(failure);
            if trouble.1.is_none() {
                pause = self.interval;
            } else {
                // Each attempt may download the whole database, only to find the disk full.
                sleep(pause).await;
                pause = pause.saturating_mul(2).min(HYDRATION_PAUSE_MAX);
            }
        }
    }
}

impl Trouble {
    fn note(&mut self, failure: Option<Error>) {
        let cause = |error: &Option<Error>| error.as_ref().map(|it| (it.kind, it.code));
        match &failure {
            _ if cause(&failure) == cause(&self.1) => {}
            Some(error) => warn!("{} fails: {}", self.0, describe(error)),
            None => info!("{} works again", self.0),
        }
        self.1 = failure;
    }
}
