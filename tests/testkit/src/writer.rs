//! An application that keeps committing in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::wait_until;

/// Stops when dropped.
pub struct Writer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Vec<Attempt>>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub took: Duration,
    pub committed: bool,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    commits: AtomicUsize,
}

impl Writer {
    /// Calls `commit` once each `pace`, with no burst to make up for a slow one.
    /// It returns false for "database is locked".
    pub fn start(pace: Duration, mut commit: impl FnMut() -> bool + Send + 'static) -> Self {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread = thread::spawn(move || {
            let mut attempts = Vec::new();
            let mut due = Instant::now();
            while !theirs.stop.load(Ordering::SeqCst) {
                let start = Instant::now();
                let committed = commit();
                attempts.push(Attempt { took: start.elapsed(), committed });
                theirs.commits.fetch_add(committed.into(), Ordering::SeqCst);
                due = (due + pace).max(Instant::now());
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            attempts
        });
        Self { shared, thread: Some(thread) }
    }

    /// How many commits have returned.
    pub fn commits(&self) -> usize {
        self.shared.commits.load(Ordering::SeqCst)
    }

    /// Waits for `more` commits, and returns the count.
    #[track_caller]
    pub fn advance(&self, more: usize) -> usize {
        let goal = self.commits() + more;
        wait_until("the writer's commits", || {
            assert!(
                self.thread.as_ref().is_some_and(|thread| !thread.is_finished()),
                "the writer has ended"
            );
            self.commits() >= goal
        });
        self.commits()
    }

    /// Ends it, and returns its attempts in order.
    pub fn stop(&mut self) -> Vec<Attempt> {
        self.shared.stop.store(true, Ordering::SeqCst);
        self.thread.take().expect("one stop").join().expect("the writer ran to its end")
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
