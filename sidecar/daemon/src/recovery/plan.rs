//! Which databases a config has on a machine that may have lost them.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use base::Error;
use futures::future::join_all;

use super::discovery::{Discovery, Found, discover};
use super::outcome::{Options, Outcome, Report, Wanted};
use crate::config::{Config, Database, Directory, Entry};

#[derive(Default)]
pub struct Plan {
    pub wanted: Vec<Wanted>,
    /// What is known before any restore: names that are no database's, and directories that failed.
    pub settled: Vec<Report>,
    /// Each directory, and whether it is known to lack databases.
    pub directories: Vec<(PathBuf, bool)>,
}

/// The databases of the entries that `is_chosen` picks.
pub async fn plan(config: &Config, options: &Options, is_chosen: fn(&Database) -> bool) -> Plan {
    let listed: Vec<_> = config.entries.iter().filter_map(Entry::database).collect();
    let mut directories: Vec<_> = config.entries.iter().filter_map(Entry::directory).collect();
    directories.retain(|directory| is_chosen(directory.template()));
    let replica = options.replica.as_deref();
    let discoveries = join_all(directories.iter().map(|it| discover(it, replica))).await;
    let owners = Owners::new(&listed, &discoveries);

    let (mut plan, mut paths) = (Plan::default(), HashSet::new());
    for database in listed {
        if paths.insert(database.settings.db.clone()) && is_chosen(database) {
            plan.wanted.push(Wanted {
                database: database.clone(),
                dir: None,
                deleted: None,
                newest: None,
            });
        }
    }
    for (directory, Discovery { found, unread }) in directories.into_iter().zip(discoveries) {
        let dir = &directory.dir;
        let is_missing = |it: &Found| {
            it.deleted.is_none() && it.database.as_ref().is_ok_and(|it| !it.settings.db.exists())
        };
        let is_bare = || !unread.is_empty() && dir.exists() && directory.scan(dir).is_empty();
        plan.directories.push((dir.clone(), found.iter().any(is_missing) || is_bare()));
        let mut settle =
            |path, outcome| plan.settled.push(Report { path, dir: Some(dir.clone()), outcome });
        if unread.is_empty() && found.iter().all(|it| it.database.is_err()) {
            settle(dir.clone(), Outcome::Empty(directory.template().replicas[0].location.clone()));
        }
        unread.into_iter().for_each(|error| settle(dir.clone(), Outcome::Unlisted(error)));
        for Found { name, database, deleted, newest } in found {
            let (rank, rival) = (name.len(), owners.rival(directory, &name));
            match (database, rival) {
                (Err(reason), None) => settle(dir.clone(), Outcome::Ignored { name, reason }),
                (Err(_), Some(_)) => {}
                (Ok(_), Some((theirs, _))) if *theirs < rank => {}
                (Ok(_), Some((theirs, path))) if *theirs == rank && path.exists() => {}
                (Ok(database), Some((theirs, path)))
                    if *theirs == rank && deleted.is_none() && !database.settings.db.exists() =>
                {
                    let cause = format!("its replica could as well be that of {}", path.display());
                    let error = Error::refused(cause)
                        .with_hint("restore the right one of the two by its path");
                    settle(database.settings.db, Outcome::Failed(error));
                }
                (Ok(database), _) => {
                    if paths.insert(database.settings.db.clone()) {
                        plan.wanted.push(Wanted {
                            database,
                            dir: Some(dir.clone()),
                            deleted,
                            newest: Some(newest),
                        });
                    }
                }
            }
        }
    }
    plan
}

/// The databases that each replica could belong to, since one entry's may lie under another's. The
/// lowest rank has the best claim: a listed database, and then the shortest name in a directory.
struct Owners(HashMap<String, Vec<(usize, PathBuf)>>);

impl Owners {
    fn new(listed: &[&Database], discoveries: &[Discovery]) -> Self {
        let found = discoveries.iter().flat_map(|it| &it.found);
        let found = found.filter_map(|it| Some((it.name.len(), it.database.as_ref().ok()?)));
        let mut owners = HashMap::<_, Vec<_>>::new();
        for (rank, database) in listed.iter().map(|&it| (0, it)).chain(found) {
            for replica in &database.replicas {
                let claim = (rank, database.settings.db.clone());
                owners.entry(replica.location.url()).or_default().push(claim);
            }
        }
        Self(owners)
    }

    /// The best claim of another database to the replica of this name.
    fn rival(&self, directory: &Directory, name: &str) -> Option<&(usize, PathBuf)> {
        if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return None;
        }
        let replicas = directory.template().replicas.iter();
        let claims = replicas.filter_map(|it| self.0.get(&it.location.join(name).url())).flatten();
        claims.filter(|(_, path)| *path != directory.dir.join(name)).min()
    }
}
