//! The replicas of a database.

use std::time::Duration;

use base::{Error, Result, printable};
use engine::replicator::Settings;
use replica::Replica;
use replica::maintain::Policy;
use store::{Keys, Location, RetryPolicy};

use super::location;
use super::paths::real_path;
use super::section::Section;

/// Each costs a table of page hashes, and its own uploads.
const REPLICAS_MAX: usize = 8;

/// `replica`, or an item of `replicas`.
#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    pub name: String,
    pub location: Location,
    /// Whether a sync is acknowledged only once this replica has the commits.
    pub is_waited_for: bool,
    sync_interval: Option<Duration>,
    snapshots: Snapshots,
}

/// What a replica has in place of the top level's `snapshot`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Snapshots {
    interval: Option<Duration>,
    retention: Option<Duration>,
    /// The only replica's `snapshot-interval` and `retention`. Litestream 0.3 obeys them and 0.5
    /// does not, so they count where they keep more: neither's config then loses history.
    interval_max: Option<Duration>,
    retention_min: Option<Duration>,
}

/// One database and one of its replicas.
#[derive(Clone, Debug)]
pub struct Replication {
    /// `None` if the database has no other replica.
    pub name: Option<String>,
    pub settings: Settings,
    pub location: Location,
    pub is_waited_for: bool,
    pub snapshots: Snapshots,
}

impl Snapshots {
    pub fn apply(self, mut policy: Policy) -> Policy {
        policy.snapshot_interval = self.interval.unwrap_or(policy.snapshot_interval);
        policy.snapshot_retention = self.retention.unwrap_or(policy.snapshot_retention);
        policy.snapshot_interval =
            policy.snapshot_interval.min(self.interval_max.unwrap_or(Duration::MAX));
        policy.snapshot_retention =
            policy.snapshot_retention.max(self.retention_min.unwrap_or_default());
        policy
    }
}

impl ReplicaConfig {
    /// With default settings, and no name yet.
    fn at(location: Location) -> Self {
        let (name, sync_interval, snapshots) = Default::default();
        Self { name, location, is_waited_for: true, sync_interval, snapshots }
    }

    pub(super) fn of(&self, database: &Settings, has_others: bool) -> Replication {
        let mut settings = database.clone();
        settings.sync_interval = self.sync_interval.unwrap_or(settings.sync_interval);
        settings.maintenance = settings.maintenance.map(|policy| self.snapshots.apply(policy));
        let place = settings.place.insert(self.place());
        if has_others {
            settings.state_dir = settings.state_dir.of_replica(place);
        }
        Replication {
            name: has_others.then(|| self.name.clone()),
            settings,
            location: self.location.clone(),
            is_waited_for: self.is_waited_for,
            snapshots: self.snapshots,
        }
    }

    /// Where its files are, whatever the settings by which they are reached.
    fn place(&self) -> String {
        if let Some(folder) = self.location.local_path() {
            return real_path(folder).to_string_lossy().into();
        }
        let endpoint = self.location.text("endpoint").unwrap_or_default().to_lowercase();
        let host = endpoint.rsplit("://").next().unwrap_or_default().trim_end_matches('/');
        format!("{} {host}", self.location)
    }
}

impl Replication {
    /// Says in an error which replica it is about, if there are several.
    pub fn named_in(&self, error: Error) -> Error {
        about(self.name.as_deref(), error)
    }

    /// Files in a folder get the database's mode and owner.
    pub fn replica(&self) -> Replica {
        Replica::new(self.location.clone().like(&self.settings.db).open(RetryPolicy::Long), "")
    }
}

/// Puts a replica's name before an error, unless that names a replica already.
pub fn about(name: Option<&str>, error: Error) -> Error {
    let is_named = error.message.rsplit(": ").skip(1).any(|part| part.starts_with("replica "));
    match name.filter(|_| !is_named) {
        Some(name) => error.during(format!("replica {}", printable(name))),
        None => error,
    }
}

/// The replicas on a command line.
pub(super) fn at_urls(urls: &[&str]) -> Result<Vec<ReplicaConfig>> {
    let at = |url: &&str| {
        let location = location::replica_at(url)?;
        location.validate().map(|()| ReplicaConfig::at(location))
    };
    complete(urls.iter().map(at).collect::<Result<_>>()?)
}

pub(super) fn read(db: &Section, top: &Section, top_keys: &Keys) -> Result<Vec<ReplicaConfig>> {
    let listed = db.sections("replicas")?;
    let sections = match (db.has("replica"), listed.len()) {
        (true, 0) => vec![db.section("replica")?],
        (true, _) => {
            return Err(db.mistake("cannot specify 'replica' and 'replicas' on a database"));
        }
        (false, 0) => return Err(db.mistake("must specify replica for database")),
        (false, _) => listed,
    };
    let replicas = sections.iter().map(|it| read_one(it, top, top_keys, sections.len() > 1));
    complete(replicas.collect::<Result<_>>()?).map_err(|error| db.wrong("replicas", error))
}

fn read_one(
    replica: &Section,
    top: &Section,
    top_keys: &Keys,
    has_others: bool,
) -> Result<ReplicaConfig> {
    let (location, sync_interval) = location::read(replica, top, top_keys)?;
    let snapshot = replica.section("snapshot")?;
    let setting = |key, old_key| {
        let what = format!("snapshot {key}");
        // Litestream 0.5 accepts anything there.
        let old = match replica.interval(old_key, &what) {
            Err(error) if !has_others => {
                replica.warn(old_key, format!("is ignored: {error}"));
                None
            }
            old => old?,
        };
        Result::<_>::Ok(match snapshot.interval(key, &what)? {
            None if has_others => (old, None),
            None => (None, old),
            value => {
                if old.is_some() {
                    replica.warn(old_key, format!("has no effect beside snapshot.{key}"));
                }
                (value, None)
            }
        })
    };
    let (interval, interval_max) = setting("interval", "snapshot-interval")?;
    let (retention, retention_min) = setting("retention", "retention")?;
    let snapshots = Snapshots { interval, retention, interval_max, retention_min };
    let is_waited_for = replica.flag("wait")?.unwrap_or(true);
    if !is_waited_for && !has_others {
        replica.warn("wait", "has no effect on the only replica of a database");
    }
    let (name, is_waited_for) =
        (replica.text("name")?.unwrap_or_default(), is_waited_for || !has_others);
    Ok(ReplicaConfig { name, location, is_waited_for, sync_interval, snapshots })
}

/// Names each that has no name after its type, and refuses a list that cannot work.
fn complete(mut replicas: Vec<ReplicaConfig>) -> Result<Vec<ReplicaConfig>> {
    if replicas.len() > REPLICAS_MAX {
        let count = replicas.len();
        return Err(Error::usage(format!(
            "a database can have at most {REPLICAS_MAX} replicas (got {count})"
        )));
    }
    for index in 0..replicas.len() {
        if replicas[index].name.is_empty() {
            let kind = replicas[index].location.backend().name();
            let mut names = [kind.into()].into_iter().chain((2..).map(|it| format!("{kind}-{it}")));
            let free = names.find(|name| replicas.iter().all(|it| it.name != *name));
            replicas[index].name = free.expect("the names never end");
        }
        let this = &replicas[index];
        for earlier in &replicas[..index] {
            let (first, second) = (&earlier.name, &this.name);
            if first == second {
                return Err(Error::usage(format!("two replicas are named {first:?}")));
            }
            if earlier.place() == this.place() {
                let place = &this.location;
                return Err(Error::usage(format!(
                    "the replicas {first:?} and {second:?} are the same place, {place}"
                )));
            }
        }
    }
    if replicas.iter().all(|it| !it.is_waited_for) {
        return Err(Error::usage(
            "every replica has `wait: false`, so no commit could be acknowledged",
        ));
    }
    Ok(replicas)
}
