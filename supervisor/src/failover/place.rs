//! Where the lease of a replica is, and keeping other writers from a replica whose lease is held.
//!
//! The lease is in the folder `_lease/` of one of the config's replicas. Every replica under it has a
//! note there that says which, so that instances agree even if their configs list other databases.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use base::clock::SystemClock;
use base::{Code, Context, Error, Result, printable};
use daemon::config::real_path;
use datastore::lease::{self, Availability};
use datastore::record::{RECORD_BYTES_MAX, decode};
use datastore::{Datastore, Root, marker};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use store::{Entry, Location, Put, RetryPolicy, SharedStore, Warden, create_only};

use crate::identity::ThisMachine;

pub const FOLDER: &str = "_lease/";
const NOTE: &str = "_lease/place.json";
const START_AFRESH: &str =
    "to start afresh, stop every instance, and delete the folder _lease/ in each replica";

/// The replica that has the lease. By default it is the one that has the note, wherever that is moved.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Note {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    elsewhere: Option<Address>,
}

/// It has no endpoint, since instances may reach one bucket in different ways.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Address {
    #[serde(rename = "type")]
    backend: String,
    bucket: String,
    path: PathBuf,
}

impl Address {
    fn of(location: &Location) -> Self {
        let path = location.local_path().map_or(location.path().into(), real_path);
        Self { backend: location.backend().name().into(), bucket: location.bucket().into(), path }
    }

    /// Only the settings of a location that the user has given are used to reach it.
    fn among(&self, known: &[Location]) -> Result<Location> {
        let in_bucket =
            |it: &&Location| it.backend().name() == self.backend && it.bucket() == self.bucket;
        let same = known.iter().find(|it| Self::of(it) == *self).cloned();
        same.or_else(|| Some(known.iter().find(in_bucket)?.with_path(&self.path)))
            .ok_or_else(|| self.unusable("no replica of the config is in that bucket"))
    }

    fn unusable(&self, why: &str) -> Error {
        elsewhere(format!("the replica is under the lease in {self}, and {why}"))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { backend, bucket, path } = self;
        let path = path.strip_prefix("/").unwrap_or(path).display();
        f.write_str(&printable(&format!("{backend}://{bucket}/{path}")))
    }
}

fn elsewhere(cause: String) -> Error {
    Error::of(Code::ReplicaLeaseElsewhere, cause).with_hint(START_AFRESH)
}

impl Note {
    pub(super) fn is_among(entries: &[Entry]) -> bool {
        entries.iter().any(|entry| entry.key == NOTE)
    }

    async fn read(store: &SharedStore) -> Result<Option<Self>> {
        let Some(bytes) = store.get(NOTE, 0..RECORD_BYTES_MAX).await? else { return Ok(None) };
        decode(&bytes).map(Some).ok_or_else(|| elsewhere(format!("{NOTE} is damaged")))
    }

    /// A note that is there stays.
    pub(super) async fn leave_in(&self, store: &SharedStore) -> Result<()> {
        let text = serde_json::to_vec(self).map_err(Error::usage)?;
        store.put(NOTE, text.into(), Put::CREATE).await.map(drop)
    }
}

fn open(location: &Location) -> Result<Datastore> {
    Ok(Datastore::open(location, SystemClock::shared())?.with_leases_in(FOLDER))
}

/// The lease of a plain replica, if it is under one.
pub async fn find(location: &Location) -> Result<Option<Datastore>> {
    match Note::read(&location.open(RetryPolicy::Brief)).await? {
        Some(Note { elsewhere: Some(address) }) => {
            open(&address.among(std::slice::from_ref(location))?).map(Some)
        }
        Some(_) => open(location).map(Some),
        None => Ok(None),
    }
}

/// An address names no server, so instances could take it for different replicas, and each hold a lease.
fn refuse_lookalikes(locations: &[Location]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for location in locations {
        if seen
            .insert(Address::of(location), location.service())
            .is_some_and(|it| it != location.service())
        {
            let message = format!("{location} has the same path as a replica on another server");
            return Err(
                Error::usage(message).with_hint("under -lease, give each a path of its own")
            );
        }
    }
    Ok(())
}

/// Puts these replicas under one lease, or finds the one that some of them are under.
pub(super) async fn settle(locations: &[Location]) -> Result<(Datastore, Note)> {
    refuse_lookalikes(locations)?;
    let stores: BTreeMap<_, _> =
        locations.iter().map(|it| (Address::of(it), it.open(RetryPolicy::Brief))).collect();
    try_join_all(locations.iter().map(refuse_a_datastore)).await?;
    for (address, store) in &stores {
        create_only::require(store, None).await.during(|| address)?;
    }
    loop {
        let notes = try_join_all(stores.values().map(Note::read)).await?;
        let (mut homes, mut lacking) = (Vec::new(), Vec::new());
        for ((address, store), note) in stores.iter().zip(notes) {
            match note {
                Some(note) => homes.push(note.elsewhere.unwrap_or_else(|| address.clone())),
                None => lacking.push((address, store)),
            }
        }
        // Instances that start together all begin with the same replica, and one note wins there.
        let Some(home) = homes.first() else {
            Note::default().leave_in(lacking[0].1).await?;
            continue;
        };
        if let Some(other) = homes.iter().find(|other| *other != home) {
            return Err(elsewhere(format!(
                "the replicas are under two leases, in {home} and in {other}"
            )));
        }
        let (location, pointer) = (home.among(locations)?, Note { elsewhere: Some(home.clone()) });
        if !stores.contains_key(home)
            && Note::read(&location.open(RetryPolicy::Brief)).await?.is_none()
        {
            return Err(home.unusable("there is none"));
        }
        if lacking.is_empty() {
            return Ok((open(&location)?, pointer));
        }
        for (address, store) in lacking {
            let note = if address == home { Note::default() } else { pointer.clone() };
            note.leave_in(store).await?;
        }
    }
}

/// Its data is in lineages, so the application would start on an empty database.
async fn refuse_a_datastore(location: &Location) -> Result<()> {
    match marker::exists(&open(location)?).await? {
        false => Ok(()),
        true => Err(Error::refused(format!("{location} is a datastore, and no replica"))
            .with_hint(
                "wait for its lease with `write --stdio --standby`, or give -lease another URL",
            )),
    }
}

/// For a writer that takes no lease. A replica that has never had one costs it no request, since
/// its listing would show the note.
pub fn refuse_while_held(known: Vec<Location>) -> Arc<dyn Warden> {
    Arc::new(Outsider { known })
}

struct Outsider {
    known: Vec<Location>,
}

#[async_trait]
impl Warden for Outsider {
    async fn permit(&self) -> Result<()> {
        Ok(())
    }

    async fn listed(&self, store: &SharedStore, _: &str, entries: &[Entry]) -> Result<()> {
        if !Note::is_among(entries) {
            return Ok(());
        }
        let datastore = match Note::read(store).await?.and_then(|note| note.elsewhere) {
            Some(address) => open(&address.among(&self.known)?)?,
            None => {
                Datastore::new(store.clone(), Root::Folder(FOLDER.into()), SystemClock::shared())
                    .with_leases_in(FOLDER)
            }
        };
        match lease::availability(&datastore, &ThisMachine::new(Path::new("/dev/null"))).await? {
            Availability::Free(_) => Ok(()),
            Availability::Taken(holder) => Err(Error::of(
                Code::ReplicaLeaseHeld,
                format!("the replica's lease is held by {holder}"),
            )
            .with_hint(
                "run `replicate -lease` here too, or first stop every instance that has it",
            )),
        }
    }
}
