//! Asking one of a replicator's loops for something, and waiting for its answer.

use std::sync::Arc;

use base::{Error, Result};
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio::time::Instant;

/// Why the replicator ended, once it has.
pub type Ending = Arc<SetOnce<Error>>;

pub type Inbox<R, A> = mpsc::UnboundedReceiver<Queued<R, A>>;

pub struct Queued<R, A> {
    pub request: R,
    pub asked: Instant,
    reply: oneshot::Sender<Result<A>>,
}

impl<R, A> Queued<R, A> {
    pub fn answer(self, answer: Result<A>) {
        // The caller may have stopped waiting.
        let _ = self.reply.send(answer);
    }
}

pub struct RequestQueue<R, A> {
    sender: mpsc::UnboundedSender<Queued<R, A>>,
    ending: Ending,
}

impl<R, A> RequestQueue<R, A> {
    pub fn new(ending: &Ending) -> (Self, Inbox<R, A>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self { sender, ending: ending.clone() }, inbox)
    }

    /// If the replicator ends without answering, the error is the reason why it ended.
    pub async fn ask(&self, request: R) -> Result<A> {
        let (reply, answer) = oneshot::channel();
        let _ = self.sender.send(Queued { request, asked: Instant::now(), reply });
        match answer.await {
            Ok(answer) => answer,
            Err(_) => Err(self.ending.wait().await.clone()),
        }
    }
}
