//! Which requests go wrong, and how.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::Request;
use crate::wait_until;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Closes the connection. The server sees nothing.
    Refuse,
    /// Answers with this status. The server sees nothing.
    Status(u16),
    /// Never answers. The server sees nothing.
    Swallow,
    /// Waits for the release, then goes on, even if the client has died meanwhile.
    HoldBefore,
    /// The server acts; its reply waits for the release.
    HoldAfter,
    /// The server gets half of the request's body, and both connections close.
    CutRequest,
    /// The client gets half of the reply's body, and its connection closes.
    CutReply,
    /// The client gets half of the reply's body, and the rest after the release.
    StallReply,
    /// The server acts, and the connection closes without a reply.
    DropReply,
    /// Goes on after this long.
    Delay(Duration),
}

/// Picks requests.
pub struct When {
    test: Box<dyn Fn(&Request) -> bool + Send + Sync>,
    skip: usize,
    times: usize,
}

impl When {
    pub fn matching(test: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Self {
        Self { test: Box::new(test), skip: 0, times: usize::MAX }
    }

    pub fn any() -> Self {
        Self::matching(|_| true)
    }

    pub fn method(method: &'static str) -> Self {
        Self::matching(move |request| request.method == method)
    }

    pub fn upload() -> Self {
        Self::matching(Request::is_upload)
    }

    pub fn download() -> Self {
        Self::matching(Request::is_download)
    }

    pub fn list() -> Self {
        Self::matching(Request::is_list)
    }

    pub fn delete() -> Self {
        Self::matching(Request::is_delete)
    }

    /// Only those whose path or query contains `part`.
    pub fn path(self, part: &str) -> Self {
        let (test, part) = (self.test, part.to_owned());
        Self {
            test: Box::new(move |request| test(request) && request.target.contains(&part)),
            ..self
        }
    }

    /// Lets the first `skip` of them pass.
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    pub fn once(self) -> Self {
        self.times(1)
    }
}

/// In force until it is released or dropped.
#[must_use = "a rule ends when it is dropped"]
pub struct Rule(pub(super) Arc<Armed>);

impl Rule {
    /// How many requests have reached the fault.
    pub fn hits(&self) -> usize {
        self.0.hits.load(Ordering::SeqCst)
    }

    /// Waits until a request has reached the fault: for a fault after the effect, the server has acted.
    #[track_caller]
    pub fn wait_hit(&self) {
        wait_until("a request to meet the proxy's rule", || self.hits() > 0);
    }

    /// Lets held requests go on, and ends the rule.
    pub fn release(&self) {
        self.0.release();
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        self.release();
    }
}

pub(super) struct Armed {
    pub(super) fault: Fault,
    when: When,
    matched: AtomicUsize,
    hits: AtomicUsize,
    released: Mutex<bool>,
    changed: Condvar,
}

impl Armed {
    pub(super) fn new(when: When, fault: Fault) -> Self {
        Self {
            fault,
            when,
            matched: 0.into(),
            hits: 0.into(),
            released: false.into(),
            changed: Condvar::new(),
        }
    }

    pub(super) fn claims(&self, request: &Request) -> bool {
        if *self.released.lock().unwrap() || !(self.when.test)(request) {
            return false;
        }
        let earlier = self.matched.fetch_add(1, Ordering::SeqCst);
        earlier.checked_sub(self.when.skip).is_some_and(|claimed| claimed < self.when.times)
    }

    pub(super) fn hit(&self) {
        self.hits.fetch_add(1, Ordering::SeqCst);
    }

    /// Counts a hit, and waits for the release.
    pub(super) fn hold(&self) {
        self.hit();
        drop(self.changed.wait_while(self.released.lock().unwrap(), |released| !*released));
    }

    pub(super) fn release(&self) {
        *self.released.lock().unwrap() = true;
        self.changed.notify_all();
    }
}
