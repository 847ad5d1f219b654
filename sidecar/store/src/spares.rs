//! Connections that are opened before a request needs them.
//!
//! The HTTP client connects only for a request. So a second client is given a dummy request, and a
//! hook takes its connection away before anything is sent. The first client's hook hands it out.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use base::mutex::lock;
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::rt::{Read, ReadBuf};
use reqwest::Client;
use tokio::sync::oneshot;
use tower_layer::Layer;
use tower_service::Service;
use url::Origin;

/// A request waits for a spare that is still connecting, so that must not take long.
const CONNECT_TIME_MAX: Duration = Duration::from_secs(3);

/// The client does not let its connection's type be named.
type Connection = Box<dyn Any + Send>;
type ConnectError = Box<dyn std::error::Error + Send + Sync>;

tokio::task_local! {
    /// Where the request that this task is sending goes.
    static DESTINATION: Origin;
    /// Where the connection of a dummy request goes.
    static SPARE: Cell<Option<oneshot::Sender<Connection>>>;
}

#[derive(Default)]
pub struct Spares(Mutex<VecDeque<(Origin, oneshot::Receiver<Connection>)>>);

impl Spares {
    /// Begins to connect, until there are `count` spares. `opener` gives a client with [`Role::Opens`].
    pub fn open<F>(&self, origin: &Origin, count: usize, opener: impl Fn() -> F)
    where
        F: Future<Output = Option<Client>> + Send + 'static,
    {
        let mut spares = lock(&self.0);
        spares.retain(|(to, _)| to == origin);
        while spares.len() < count {
            let (sender, receiver) = oneshot::channel();
            spares.push_back((origin.clone(), receiver));
            let (opener, url) = (opener(), origin.ascii_serialization());
            let dummy = async move { opener.await?.head(url).send().await.ok() };
            let dummy = SPARE.scope(Cell::new(Some(sender)), dummy);
            tokio::spawn(tokio::time::timeout(CONNECT_TIME_MAX, dummy));
        }
    }

    async fn take<C: Read + Unpin + 'static>(&self, origin: &Origin) -> Option<C> {
        loop {
            let (_, spare) = lock(&self.0).pop_front_if(|(to, _)| to == origin)?;
            let Ok(mut connection) = spare.await.ok()?.downcast::<C>() else { return None };
            // A server says nothing unasked, except that it has closed the connection.
            let (mut byte, mut context) = ([0], Context::from_waker(Waker::noop()));
            let mut buffer = ReadBuf::new(&mut byte);
            if Pin::new(&mut *connection).poll_read(&mut context, buffer.unfilled()).is_pending() {
                return Some(*connection);
            }
        }
    }
}

/// Lets a request to `origin` use a spare.
pub async fn sending_to<T>(origin: Origin, request: impl Future<Output = T>) -> T {
    DESTINATION.scope(origin, request).await
}

/// What a client does with spares.
#[derive(Clone)]
pub enum Role {
    Opens,
    Uses(Arc<Spares>),
}

impl<S> Layer<S> for Role {
    type Service = Hook<S>;

    fn layer(&self, connector: S) -> Hook<S> {
        Hook { connector, role: self.clone() }
    }
}

#[derive(Clone)]
pub struct Hook<S> {
    connector: S,
    role: Role,
}

impl<S, To> Service<To> for Hook<S>
where
    S: Service<To, Error = ConnectError, Future: Send + 'static>,
    S::Response: Read + Unpin + Send + 'static,
{
    type Response = S::Response;
    type Error = ConnectError;
    type Future = BoxFuture<'static, Result<S::Response, ConnectError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), ConnectError>> {
        self.connector.poll_ready(context)
    }

    fn call(&mut self, to: To) -> Self::Future {
        // It does nothing until it is polled.
        let connect = self.connector.call(to);
        match (self.role.clone(), DESTINATION.try_get()) {
            (Role::Opens, _) => {
                let spare = SPARE.try_with(Cell::take).ok().flatten();
                async move {
                    let connection: Connection = Box::new(connect.await?);
                    drop(spare.map(|spare| spare.send(connection)));
                    Err("the connection is kept as a spare".into())
                }
                .boxed()
            }
            (Role::Uses(spares), Ok(origin)) => async move {
                match spares.take(&origin).await {
                    Some(spare) => Ok(spare),
                    None => connect.await,
                }
            }
            .boxed(),
            (Role::Uses(_), Err(_)) => connect.boxed(),
        }
    }
}
