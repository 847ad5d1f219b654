//! The replicas or the datastore that `encrypt` is about. The bucket names those of a `dir`, so
//! that a deleted database's is not forgotten.

use std::collections::BTreeMap;
use std::path::Path;

use base::{Code, Error, Result};
use daemon::config::Directory;
use replica::beneath::replicas_in;
use store::{Location, RetryPolicy};

use super::open;
use crate::cli::{ConfigArgs, explain_empty};
use crate::datastore_history::Enclosing;
use crate::timeline::parse_location;

pub struct Target {
    pub location: Location,
    pub is_datastore: bool,
    /// False if its database was deleted on purpose.
    pub has_writer: bool,
}

impl Target {
    fn replica(location: Location) -> Self {
        Self { location, is_datastore: false, has_writer: true }
    }
}

/// At least one.
pub async fn find(url: Option<&str>, config: Option<&Path>) -> Result<Vec<Target>> {
    let location = url.map(parse_location).transpose()?;
    if let Some(path) = config {
        return in_config(path, location.map(|location| location.to_string())).await;
    }
    let location = location.expect("one of the two flags is required");
    location.validate()?;
    match Enclosing::of(&location).await? {
        Some(Enclosing::Lineage(datastore, _)) => {
            Err(Error::usage(format!("that is a lineage of {}", datastore.root()))
                .with_hint("give --replica the datastore, which is encrypted as a whole"))
        }
        Some(_) => Ok(vec![Target { is_datastore: true, ..Target::replica(location) }]),
        None if is_replica(&location).await? => Ok(vec![Target::replica(location)]),
        None => {
            let found = beneath(&location, None).await?;
            if found.iter().any(|target| !target.is_datastore) {
                return Ok(found);
            }
            let empty = Error::of(Code::ReplicaEmpty, "there is nothing to encrypt");
            Err(explain_empty(empty, &location, "check the URL").await)
        }
    }
}

/// `only` is one replica, or the path that holds those of a `dir`.
async fn in_config(path: &Path, only: Option<String>) -> Result<Vec<Target>> {
    let config = ConfigArgs { config: Some(path.into()), ..Default::default() }.load()?;
    let mut targets = BTreeMap::new();
    for entry in &config.entries {
        for location in entry.template().replications().into_iter().map(|it| it.location) {
            let (name, only) = (location.to_string(), only.as_ref());
            let is_all = only.is_none_or(|only| *only == name);
            match entry.directory() {
                None if is_all && is_replica(&location).await? => {
                    targets.insert(name, Target::replica(location));
                }
                Some(directory) if is_all || only.is_some_and(|it| it.starts_with(&name)) => {
                    for target in beneath(&location, Some(directory)).await? {
                        let name = target.location.to_string();
                        if is_all || only == Some(&name) {
                            // A database's own entry beats that of a directory around it.
                            targets.entry(name).or_insert(target);
                        }
                    }
                }
                _ => {}
            }
        }
    }
    if targets.is_empty() {
        let place = only.map(|only| format!(" at {only}")).unwrap_or_default();
        let message = format!("{} has no replica with files{place}", path.display());
        return Err(Error::of(Code::ReplicaEmpty, message));
    }
    Ok(targets.into_values().collect())
}

/// Also one of which only tags are left.
async fn is_replica(location: &Location) -> Result<bool> {
    let names = open(location).store.children("").await?;
    let is_level = |name: &str| name.len() == 5 && name.starts_with("000");
    Ok(names.iter().any(|name| is_level(name) || ["ltx/", "_tags/"].contains(&name.as_str())))
}

async fn beneath(root: &Location, directory: Option<&Directory>) -> Result<Vec<Target>> {
    let mut targets = BTreeMap::new();
    for (name, sighting) in replicas_in(&root.list_beneath(RetryPolicy::Long).await?) {
        let parts = ["/_litestream/", "/_history/"];
        let datastore = parts.iter().find_map(|part| Some(name.split_once(part)?.0));
        let is_member =
            |it: &Directory| datastore.is_none() && it.database(&it.dir.join(&name)).is_some();
        if directory.is_none_or(is_member) {
            let (name, is_datastore) = (datastore.unwrap_or(&name), datastore.is_some());
            let (location, has_writer) = (root.join(name), sighting.deleted.is_none());
            targets.insert(name.to_owned(), Target { location, is_datastore, has_writer });
        }
    }
    Ok(targets.into_values().collect())
}
