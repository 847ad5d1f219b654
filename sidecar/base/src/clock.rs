//! Time and chance, handed in so that a seed replays a race.
//!
//! Waiting is not here: code sleeps through `tokio::time`, which a simulation pauses. For a replay
//! to be exact, code that it drives also uses `select!` with `biased`, ordered maps, and
//! [`blocking`] in place of `spawn_blocking`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::sys::platform::CLOCK_THAT_COUNTS_SUSPEND;

pub type SharedClock = Arc<dyn Clock>;

#[async_trait]
pub trait Clock: Send + Sync {
    /// The wall clock. It may jump either way.
    fn now(&self) -> Timestamp;

    /// Time since some fixed moment. It never goes back, and it counts while the machine sleeps.
    fn uptime(&self) -> Duration;

    fn random(&self) -> u128;

    fn uuid(&self) -> String {
        uuid::Builder::from_random_bytes(self.random().to_be_bytes()).into_uuid().to_string()
    }

    /// Marks a named moment, at which a simulation may pause or crash the caller.
    async fn reach(&self, _point: &'static str) {}
}

pub struct SystemClock;

impl SystemClock {
    pub fn shared() -> SharedClock {
        Arc::new(Self)
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn uptime(&self) -> Duration {
        CLOCK_THAT_COUNTS_SUSPEND.now().expect("every supported kernel has this clock").into()
    }

    fn random(&self) -> u128 {
        uuid::Uuid::new_v4().as_u128()
    }
}

/// Hashing and coding this many bytes of pages costs about as much as waking a thread for it.
pub const IN_PLACE_BYTES_MAX: usize = 256 << 10;

/// Runs file or CPU work off the runtime's threads. The work starts when the future is first polled.
///
/// A single-threaded runtime is a simulation, and runs it in place so that its order is fixed.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop the caller.
        Err(_) => std::future::pending().await,
    }
}
