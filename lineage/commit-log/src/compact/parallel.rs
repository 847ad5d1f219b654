//! Work on other threads, between a producer and a consumer that must stay on this one.

use std::collections::VecDeque;
use std::sync::mpsc::channel;
use std::thread;

use base::Result;

const THREADS_MAX: usize = 4;
/// So that a thread has its next item while this one waits for another thread.
const ITEMS_FOR_EACH: usize = 8;

/// Hands `map` of each item from `next` to `consume`, in order. It stops at the first error.
pub fn map_in_order<T: Send, U: Send>(
    mut next: impl FnMut() -> Result<Option<T>>,
    map: impl Fn(T) -> U + Sync,
    mut consume: impl FnMut(U) -> Result<()>,
) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    thread::scope(|scope| {
        let start = |_| {
            let ((to_thread, items), (to_caller, results), map) = (channel(), channel(), &map);
            scope.spawn(move || items.iter().try_for_each(|it| to_caller.send(map(it)).ok()));
            (to_thread, results)
        };
        let workers: Vec<_> = (0..threads).map(start).collect();
        let (mut turns, mut waiting) = (workers.iter().cycle(), VecDeque::new());
        let mut has_more = true;
        loop {
            while has_more && waiting.len() < threads * ITEMS_FOR_EACH {
                match next()?.zip(turns.next()) {
                    Some((item, (to_thread, results))) => {
                        to_thread.send(item).ok();
                        waiting.push_back(results);
                    }
                    None => has_more = false,
                }
            }
            let Some(results) = waiting.pop_front() else { return Ok(()) };
            consume(results.recv().expect("the thread has not panicked"))?;
        }
    })
}
