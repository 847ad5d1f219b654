//! The replicators of one database, one for each replica.

use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error, Kind, Result};
use engine::replicator::{Replicator, Synced};
use futures::future::{join_all, select_all, try_join_all};

use crate::config::{about, format_duration};

#[derive(Clone)]
pub struct Replicators(pub Arc<[Named]>);

#[derive(Clone)]
pub struct Named {
    /// `None` if the database has no other replica.
    pub name: Option<String>,
    pub is_waited_for: bool,
    pub replicator: Replicator,
}

impl Named {
    pub fn named_in(&self, error: Error) -> Error {
        about(self.name.as_deref(), error)
    }
}

impl Replicators {
    pub fn one(replicator: Replicator) -> Self {
        Self([Named { name: None, is_waited_for: true, replicator }].into())
    }

    /// There is always one.
    fn waited_for(&self) -> impl Iterator<Item = &Named> {
        self.0.iter().filter(|it| it.is_waited_for)
    }

    /// Takes the read lock, which all share, if it is not yet held.
    pub async fn attached(&self) -> Result<()> {
        self.0[0].replicator.attached().await
    }

    /// Waits until the application may use the database. A refusal is the error that counts most.
    pub async fn admitted(&self) -> Result<()> {
        let outcomes = join_all(self.0.iter().map(|it| it.replicator.admitted())).await;
        let errors = outcomes.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.kind != Kind::Refused).map_or(Ok(()), Err)
    }

    /// Resolves if a replica that is waited for is given up for good.
    pub async fn halted(&self) -> Error {
        select_all(self.waited_for().map(|it| Box::pin(it.replicator.halted()))).await.0
    }

    /// Syncs the replica at this index, or else all that are waited for. It fails as soon as one has,
    /// or when `limit` is over.
    pub async fn sync(
        &self,
        only: Option<usize>,
        limit: Duration,
    ) -> Result<Vec<(Option<String>, Synced)>> {
        let is_asked =
            |(index, it): &(usize, &Named)| only.map_or(it.is_waited_for, |only| only == *index);
        let syncs = self.0.iter().enumerate().filter(is_asked).map(|(_, it)| async move {
            let synced = tokio::time::timeout(limit, it.replicator.sync()).await;
            let synced = synced.unwrap_or_else(|_| Err(timed_out(&it.replicator, limit)));
            Result::<_>::Ok((it.name.clone(), synced.map_err(|error| it.named_in(error))?))
        });
        try_join_all(syncs.collect::<Vec<_>>()).await
    }
}

pub fn timed_out(replicator: &Replicator, limit: Duration) -> Error {
    let late = format!("no upload finished in {}", format_duration(limit));
    match replicator.state().error {
        Some((_, cause)) => cause.during(late),
        None => Error::of(Code::SyncTimedOut, late),
    }
}
