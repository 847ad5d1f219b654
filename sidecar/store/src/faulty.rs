//! Faults on demand, for tests and the simulation.

use std::time::Duration;

use base::{Error, Result};
use tokio::time::sleep;

use crate::layer::{self, Attempt, Call, Layer};
use crate::{SharedStore, failure};

#[derive(Clone, Debug)]
pub enum Fault {
    /// The request is lost: this error, and no effect.
    Before(Error),
    /// The reply is lost: the effect, then this error.
    After(Error),
    /// The request waits this long, then runs.
    Slow(Duration),
    /// The request runs, and its reply waits this long.
    SlowReply(Duration),
    /// An outage is reported at once, but the request runs after this long, even if the caller is
    /// gone by then.
    Late(Duration),
    /// No effect, and no answer.
    Hang,
}

impl Fault {
    pub fn lost_request() -> Self {
        Self::Before(failure::unreachable("the request was lost"))
    }

    pub fn lost_reply() -> Self {
        Self::After(failure::unreachable("the reply was lost"))
    }
}

/// Asks `choose` before each operation whether to inject a fault.
pub fn faulty(
    store: SharedStore,
    choose: impl Fn(&Call<'_>) -> Option<Fault> + Send + Sync + 'static,
) -> SharedStore {
    layer::wrap(store, Faulty(choose))
}

struct Faulty<F>(F);

impl<F: Fn(&Call<'_>) -> Option<Fault> + Send + Sync + 'static> Layer for Faulty<F> {
    async fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        match self.0(&call) {
            None => attempt().await,
            Some(Fault::Before(error)) => Err(error),
            Some(Fault::After(error)) => attempt().await.and(Err(error)),
            Some(Fault::Slow(delay)) => {
                sleep(delay).await;
                attempt().await
            }
            Some(Fault::SlowReply(delay)) => {
                let reply = attempt().await;
                sleep(delay).await;
                reply
            }
            Some(Fault::Late(delay)) => {
                let request = attempt();
                tokio::spawn(async move {
                    sleep(delay).await;
                    request.await
                });
                Err(failure::unreachable("the request is still on its way"))
            }
            Some(Fault::Hang) => std::future::pending().await,
        }
    }
}
