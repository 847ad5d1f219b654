//! This process's connections to a bucket, for callers that want to spare a request their cost.

use std::sync::Arc;

use base::Result;
use bytes::Bytes;
use http::{Request, Response};

use crate::Location;
use crate::carrier::Carrier;
use crate::http::{Http, NETWORK_VARIABLES};
use crate::retry::TIMEOUT_VARIABLE;

/// Every store of that location in this process uses them.
#[derive(Clone)]
pub struct Connections {
    http: Arc<Http>,
    skip_verify: bool,
}

impl Connections {
    /// `None` for a folder.
    pub fn of(location: &Location) -> Option<Self> {
        let skip_verify = location.public_settings().contains(&("skip-verify", true.into()));
        let is_remote = location.backend().capabilities().remote;
        is_remote.then(|| Self { http: Http::shared(skip_verify), skip_verify })
    }

    /// Opens this many besides those in use, and sends nothing on them. It begins with the first
    /// request, which shows where the bucket is.
    pub fn open_ahead(&self, count: usize) {
        self.http.open_ahead(count);
    }

    /// From now on short requests go through `carrier`, until it fails.
    pub fn carry_through(&self, carrier: Option<Arc<dyn Carrier>>) {
        self.http.carrier.set(carrier);
    }

    /// Sends a request of another process. `None` unless it is for the server of our own bucket.
    pub async fn carry(&self, request: Request<Bytes>) -> Result<Option<Response<Bytes>>> {
        match self.http.is_for_bucket(&request) {
            true => self.http.exchange(request).await.map(Some),
            false => Ok(None),
        }
    }

    /// Equal for two processes that use the same proxies and trust the same servers. It may hold a
    /// proxy's password.
    pub fn terms(&self) -> String {
        let names = NETWORK_VARIABLES.iter().filter(|&&name| name != TIMEOUT_VARIABLE);
        let values: Vec<_> = names.chain(&["AWS_CA_BUNDLE"]).map(std::env::var_os).collect();
        format!("{} {values:?}", self.skip_verify)
    }
}
