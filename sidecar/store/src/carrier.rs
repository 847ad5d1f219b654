//! Sending requests over the connections of another process, which are open already.
//!
//! A request is signed before it gets here, so the provider judges this process's credentials.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use base::Result;
use base::mutex::lock;
use bytes::Bytes;
use http::header::RANGE;
use http::{Request, Response};

/// A carried request reports no progress, so only short ones are carried.
const SENT_BYTES_MAX: usize = 32 << 10;
const ASKED_BYTES_MAX: u64 = 256 << 10;
/// Shorter than the silence after which a request is repeated, so that the repeat goes out directly.
const PATIENCE: Duration = Duration::from_millis(1500);

#[async_trait]
pub trait Carrier: Send + Sync {
    /// `None` if the request was certainly not sent.
    async fn carry(&self, request: &Request<Bytes>) -> Result<Option<Response<Bytes>>>;
}

/// The carrier in use. One that fails or is slow gets no further request.
#[derive(Default)]
pub(crate) struct CarrierSlot(Mutex<Option<Arc<dyn Carrier>>>);

impl CarrierSlot {
    pub fn set(&self, carrier: Option<Arc<dyn Carrier>>) {
        *lock(&self.0) = carrier;
    }

    /// `None` if the caller must send the request itself.
    pub async fn carry(&self, request: &Request<Bytes>) -> Result<Option<Response<Bytes>>> {
        let carrier = lock(&self.0).clone();
        let Some(carrier) = carrier.filter(|_| is_short(request)) else { return Ok(None) };
        let mut carried = carrier.carry(request);
        let outcome = match tokio::time::timeout(PATIENCE, &mut carried).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.set(None);
                carried.await
            }
        };
        if !matches!(outcome, Ok(Some(_))) {
            self.set(None);
        }
        outcome
    }
}

fn is_short(request: &Request<Bytes>) -> bool {
    let length = |range: &http::HeaderValue| {
        let (first, last) = range.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
        last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)
    };
    let asked = request.headers().get(RANGE).map_or(Some(0), length);
    request.body().len() <= SENT_BYTES_MAX && asked.is_some_and(|bytes| bytes <= ASKED_BYTES_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_requests_are_carried() {
        let short = |range: Option<&str>, bytes: usize| {
            let request = range.into_iter().fold(Request::get("/"), |it, to| it.header(RANGE, to));
            is_short(&request.body(vec![0; bytes].into()).unwrap())
        };
        assert!(short(None, 1000) && short(Some("bytes=4000000-4065536"), 0));
        assert!(!short(None, 1 << 20) && !short(Some("bytes=0-4194303"), 0));
        assert!(!short(Some("bytes=0-"), 0));
    }
}
