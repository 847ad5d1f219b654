//! Finding the databases of a `dir` from its replicas, when the disk does not have them.
//!
//! Anyone who can write to the bucket chooses these names, so none becomes a path until it is known
//! to stay in the directory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use base::{Context, Error, Result, Txid};
use futures::future::join_all;
use jiff::Timestamp;
use replica::beneath::{Sighting, replicas_in};
use store::RetryPolicy;

use crate::config::{Database, Directory, Replication};
use crate::newest::STRAGGLER_WAIT;

/// A replica under the directory's own.
pub struct Found {
    /// Relative to the directory, if `database` is one.
    pub name: String,
    /// Or why the entry has no database of this name.
    pub database: Result<Database, &'static str>,
    /// The highest TXID in any of its replicas.
    pub newest: Txid,
    /// When it was deleted on purpose.
    pub deleted: Option<Timestamp>,
}

#[derive(Default)]
pub struct Discovery {
    pub found: Vec<Found>,
    /// The errors of the replicas that could not be listed, and may have databases that the others lack.
    pub unread: Vec<Error>,
}

/// Lists each replica once, or only the one with this name.
pub async fn discover(directory: &Directory, replica: Option<&str>) -> Discovery {
    let replicas = match replica.map(|name| directory.template().replication(Some(name))) {
        None => directory.template().replications(),
        Some(Ok(only)) => vec![Replication { is_waited_for: true, ..only }],
        Some(Err(error)) => return Discovery { unread: vec![error], ..Discovery::default() },
    };
    let (mut sightings, mut unread) = (BTreeMap::<String, Vec<Sighting>>::new(), Vec::new());
    for listing in list_all(&replicas).await {
        match listing {
            Ok(listed) => listed.into_iter().for_each(|(name, sighting)| {
                sightings.entry(name).or_default().push(sighting);
            }),
            Err(error) => unread.push(error),
        }
    }
    let folded: BTreeSet<_> = sightings.keys().map(|name| name.to_lowercase()).collect();
    let judge = |(name, sightings): (String, Vec<Sighting>)| Found {
        database: member(directory, &name, &folded),
        newest: sightings.iter().map(|it| it.newest).fold(Txid::FIRST, Txid::max),
        deleted: deleted(&sightings),
        name,
    };
    Discovery { found: sightings.into_iter().map(judge).collect(), unread }
}

/// One that is not waited for is left out if it fails, provided that the others have databases.
async fn list_all(replicas: &[Replication]) -> Vec<Result<BTreeMap<String, Sighting>>> {
    let list = async |replica: &Replication| {
        let entries = replica.location.list_beneath(RetryPolicy::Long).await;
        let entries = entries.during(|| format!("list the databases in {}", replica.location));
        entries.map(|entries| replicas_in(&entries)).map_err(|error| replica.named_in(error))
    };
    let (waited, others): (Vec<_>, Vec<_>) = replicas.iter().partition(|it| it.is_waited_for);
    let mut listings = join_all(waited.iter().copied().map(list)).await;
    let is_empty =
        |listing: &Result<BTreeMap<_, _>>| listing.as_ref().is_ok_and(BTreeMap::is_empty);
    if listings.iter().flatten().all(BTreeMap::is_empty) {
        let all_are_empty = listings.iter().all(is_empty);
        let refuse_alone =
            |(listing, replica): (Result<BTreeMap<_, _>>, &Replication)| match listing {
                Ok(found) if all_are_empty && !found.is_empty() => Err(Error::refused(format!(
                    "only replica {} has databases, and it is not waited for, so it may be behind",
                    replica.name.as_deref().unwrap_or_default()
                ))
                .with_hint(
                    "check the other replicas' URLs, or use it with `restore -all -replica NAME`",
                )),
                listing => listing,
            };
        let more = join_all(others.iter().copied().map(list)).await;
        listings.extend(more.into_iter().zip(others).map(refuse_alone));
        return listings;
    }
    for (_, Replication { name, location, .. }) in
        listings.iter().zip(waited).filter(|it| is_empty(it.0))
    {
        tracing::warn!(replica = name, %location, "the replica has no databases, though another has");
    }
    let briefly = others.iter().map(|it| tokio::time::timeout(STRAGGLER_WAIT, list(it)));
    for (listing, replica) in join_all(briefly).await.into_iter().zip(others) {
        match listing.unwrap_or_else(|_| Err(Error::unavailable("it does not answer"))) {
            Err(error) => {
                let replica = &replica.name;
                tracing::warn!(replica, %error, "passed over a replica that is not waited for");
            }
            listed => listings.push(listed),
        }
    }
    listings
}

/// A replica that was down may have missed the deletion, or the database's return.
fn deleted(sightings: &[Sighting]) -> Option<Timestamp> {
    let deleted = sightings.iter().filter_map(|it| it.deleted).max();
    let unmarked = sightings.iter().filter(|it| it.deleted.is_none());
    deleted.filter(|_| unmarked.filter_map(|it| it.written).max() <= deleted)
}

/// `folded` has every name that was found, in lower case.
fn member(
    directory: &Directory,
    name: &str,
    folded: &BTreeSet<String>,
) -> Result<Database, &'static str> {
    if name.contains('\0') || name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err("its name is not a path inside the directory");
    }
    // Some file systems ignore case.
    let lower = name.to_lowercase();
    let is_in_the_way = |path: &Path| {
        let (path, part) = (path.to_string_lossy(), path.file_name().unwrap_or_default());
        let mut stems = ["-wal", "-shm", "-journal"].iter().filter_map(|it| path.strip_suffix(it));
        stems.any(|stem| folded.contains(stem))
            || part.to_string_lossy().starts_with('.') && path.ends_with("-litestream")
    };
    if Path::new(&lower).ancestors().any(is_in_the_way) {
        return Err("its name is that of a file or folder that belongs to another database");
    }
    directory.database(&directory.dir.join(name)).ok_or(
        match name.contains('/') && !directory.recursive {
            true => "it is in a subfolder, and the entry is not recursive",
            false => "its name does not match the pattern, or is no name for a database",
        },
    )
}

/// Refuses to write a member of `dir` through a symbolic link, which could lead anywhere.
pub fn refuse_links(dir: &Path, db: &Path) -> Result<()> {
    match db.ancestors().take_while(|&path| path != dir).find(|path| path.is_symlink()) {
        None => Ok(()),
        Some(link) => Err(Error::refused(format!(
            "{} is a symbolic link, and a name from the replica is never written through one",
            link.display()
        ))
        .with_hint(format!("if the link is right, run `swamp-sidecar restore {}`", db.display()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Variables};

    #[test]
    fn only_plain_names_inside_the_directory_become_databases() {
        let yaml = "dbs: [{dir: /d, pattern: '*', recursive: true, replica: {path: /r}}]";
        let config = Config::parse(yaml.as_bytes(), Variables::Keep).unwrap();
        let directory = config.entries[0].directory().unwrap();
        let folded = BTreeSet::from(["a.db".into()]);
        let path = |name| member(directory, name, &folded).ok().map(|it| it.settings.db);

        for name in ["A.db", "eu/a.db", "my-journal/a.db", "..a", "%2e%2e/a", "..\\a", "~/a"] {
            assert_eq!(path(name), Some(Path::new("/d").join(name)), "{name}");
        }
        let escapes = ["", ".", "..", "../a", "eu/../../a", "/etc/a", "/d/a", "eu//a", "a/", "a\0"];
        let look_alikes = ["b-wal", "A.DB-WAL", "a.db-shm/b", ".a.db-litestream/b"];
        let ours = [".swamp-sidecar-restore-x/db", "a.db.kept-20260101T000000Z"];
        for name in escapes.into_iter().chain(look_alikes).chain(ours) {
            assert_eq!(path(name), None, "{name}");
        }
    }
}
