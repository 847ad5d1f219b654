//! One connection that carries all the requests to a server, and is replaced when it fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use async_trait::async_trait;
use base::{Error, Result};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::failure;
use crate::retry::{Progress, TICK};

/// Less silence than a second attempt waits for, so that it gets a new connection.
const STALLED_TICKS: u32 = 6;
/// Other requests wait for a connection that is being made, so a hung one must end.
const CONNECT_TIME_MAX: Duration = Duration::from_secs(20);

#[async_trait]
pub trait Session: Send + Sync + Sized + 'static {
    type Settings: Send + Sync;

    /// Adds to `steps` whenever the server has answered.
    async fn connect(settings: &Self::Settings, steps: &AtomicU64) -> Result<Self>;

    /// A number that grows as replies arrive, or `None` once the connection is lost.
    fn received(&self) -> Option<u64>;

    /// What the server has refused without answering the request. That ends the session.
    fn refusal(&self) -> Option<Error> {
        None
    }
}

pub struct Link<S: Session> {
    pub settings: S::Settings,
    current: Mutex<Option<Arc<Connection<S>>>>,
    steps: AtomicU64,
}

pub struct Connection<S> {
    pub session: Arc<S>,
    stalled: AtomicBool,
}

impl<S: Session> Link<S> {
    pub fn new(settings: S::Settings) -> Self {
        Self { settings, current: Mutex::default(), steps: AtomicU64::new(0) }
    }

    /// The connection in use, or a new one.
    pub async fn connection(&self) -> Result<Arc<Connection<S>>> {
        let connect = async {
            let mut current = self.current.lock().await;
            current.take_if(|it| it.stalled.load(Relaxed) || it.session.received().is_none());
            if let Some(connection) = &*current {
                return Ok(connection.clone());
            }
            let session = timeout(CONNECT_TIME_MAX, S::connect(&self.settings, &self.steps)).await;
            let session =
                session.map_err(|_| failure::unreachable("timed out while connecting"))??;
            let connection = Connection { session: Arc::new(session), stalled: false.into() };
            Ok(current.insert(Arc::new(connection)).clone())
        };
        watch(connect, || Some(self.steps.load(Relaxed)), &AtomicBool::new(false)).await
    }

    pub async fn run<T, F>(&self, work: impl FnOnce(Arc<S>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let connection = self.connection().await?;
        connection.watch(work(connection.session.clone())).await
    }
}

impl<S: Session> Connection<S> {
    /// Requests queue behind one another, so a reply to any of them counts as progress.
    pub async fn watch<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = watch(work, || self.session.received(), &self.stalled).await;
        outcome.map_err(|error| self.session.refusal().unwrap_or(error))
    }
}

async fn watch<T>(
    work: impl Future<Output = Result<T>>,
    received: impl Fn() -> Option<u64>,
    stalled: &AtomicBool,
) -> Result<T> {
    let (mut work, mut last, mut silent_ticks) = (Box::pin(work), received(), 0);
    loop {
        let outcome = tokio::select! {
            biased;
            outcome = &mut work => Some(outcome),
            () = sleep(TICK) => None,
        };
        let now = received();
        silent_ticks += 1;
        if now.is_some() && std::mem::replace(&mut last, now) != now {
            Progress::current().report();
            stalled.store(false, Relaxed);
            silent_ticks = 0;
        }
        match outcome {
            Some(outcome) => return outcome,
            None if now.is_none() => return Err(failure::unreachable("the connection was lost")),
            None if silent_ticks >= STALLED_TICKS => stalled.store(true, Relaxed),
            None => {}
        }
    }
}

/// Tidies up from a destructor, which cannot wait, and may run when the runtime is gone.
pub fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(timeout(CONNECT_TIME_MAX, work));
    }
}
