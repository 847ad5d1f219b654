//! The replicas of a database.

use std::time::Duration;

use base::{Error, Result};
use engine::replicator::Settings;
use replica::Replica;
use store::{Location, RetryPolicy};

use super::location;
use super::section::Section;

/// `replica`, or an item of `replicas`.
#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    pub name: String,
    pub location: Location,
    /// Whether a sync is acknowledged only once this replica has the commits.
    pub is_waited_for: bool,
    sync_interval: Option<Duration>,
}

/// One database and one of its replicas.
#[derive(Clone, Debug)]
pub struct Replication {
    /// `None` if the database has no other replica.
    pub name: Option<String>,
    pub settings: Settings,
    pub location: Location,
    pub is_waited_for: bool,
}

impl ReplicaConfig {
    /// Default settings.
    pub(super) fn at(location: Location) -> Self {
        let name = location.backend().name().into();
        Self { name, location, is_waited_for: true, sync_interval: None }
    }

    pub(super) fn of(&self, database: &Settings, has_others: bool) -> Replication {
        let mut settings = database.clone();
        settings.sync_interval = self.sync_interval.unwrap_or(settings.sync_interval);
        Replication {
            name: has_others.then(|| self.name.clone()),
            settings,
            location: self.location.clone(),
            is_waited_for: self.is_waited_for,
        }
    }
}

impl Replication {
    /// Says in an error which replica it is about, if there are several.
    pub fn named_in(&self, error: Error) -> Error {
        match &self.name {
            Some(name) => error.during(format!("replica {name}")),
            None => error,
        }
    }

    /// Files in a folder get the database's mode and owner.
    pub fn replica(&self) -> Replica {
        Replica::new(self.location.clone().like(&self.settings.db).open(RetryPolicy::Long), "")
    }
}

pub(super) fn read(db: &Section, top: &Section) -> Result<Vec<ReplicaConfig>> {
    let mut listed = db.sections("replicas")?;
    let section = match (db.has("replica"), listed.len()) {
        (true, 0) => db.section("replica"),
        (true, _) => Err(db.mistake("cannot specify 'replica' and 'replicas' on a database")),
        (false, 0) => Err(db.mistake("must specify replica for database")),
        (false, 1) => Ok(listed.remove(0)),
        (false, _) => {
            Err(db.mistake("multiple replicas on a single database are no longer supported"))
        }
    }?;
    let (location, sync_interval) = location::read(&section, top)?;
    Ok(vec![ReplicaConfig { sync_interval, ..ReplicaConfig::at(location) }])
}
