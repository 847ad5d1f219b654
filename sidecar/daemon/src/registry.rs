//! The databases of a daemon. Two paths to one file are one member.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::sys::fs::Inode;
use base::{Error, Result};
use engine::replicator::Budget;
use store::{Limits, Service};

use crate::config::{Database, Replication, real_path};
use crate::member::{Member, Setup};

#[derive(Default)]
pub struct Registry {
    entries: BTreeMap<PathBuf, Entry>,
    /// The limits on requests and memory are for each storage service, so that one that is down
    /// holds up no database on another.
    limits: HashMap<Service, (Limits, Budget)>,
}

struct Entry {
    member: Arc<Member>,
    identity: Identity,
    replica_urls: Vec<String>,
}

/// What tells one file from another without opening it, which would drop SQLite's locks.
struct Identity {
    real_path: PathBuf,
    inode: Option<Inode>,
}

fn inode(path: &Path) -> Option<Inode> {
    path.metadata().ok().map(|file| Inode::of(&file))
}

impl Identity {
    fn of(path: &Path) -> Self {
        Self { real_path: real_path(path), inode: inode(path) }
    }

    /// A remembered inode counts only while the path still has it, since numbers are reused.
    fn is_still(&self, fresh: &Self) -> bool {
        let shares = |held| fresh.inode.is_some() && held == fresh.inode;
        self.real_path.as_os_str() == fresh.real_path.as_os_str()
            || (shares(self.inode) && shares(inode(&self.real_path)))
    }
}

impl Registry {
    /// In the order of their paths.
    pub fn members(&self) -> impl ExactSizeIterator<Item = &Arc<Member>> {
        self.entries.values().map(|entry| &entry.member)
    }

    pub fn find(&self, path: &Path) -> Option<Arc<Member>> {
        let by_identity = || {
            let identity = Identity::of(path);
            self.entries.values().find(|entry| entry.identity.is_still(&identity))
        };
        self.entries.get(path).or_else(by_identity).map(|entry| entry.member.clone())
    }

    /// Queues a database. `None` if it is here already. It is refused if it would write where
    /// another does.
    pub fn add(&mut self, database: Database) -> Result<Option<Arc<Member>>> {
        let settings = &database.settings;
        let urls: Vec<_> = database.replicas.iter().map(|it| it.location.url()).collect();
        if self.find(&settings.db).is_some() {
            return Ok(None);
        }
        for Entry { member, replica_urls, .. } in self.entries.values() {
            let Ok(other) = member.setup() else { continue };
            let state_dir = other.database.settings.state_dir.path();
            let shared = if let Some(url) = urls.iter().find(|url| replica_urls.contains(url)) {
                format!("the replica {url}")
            } else if state_dir.as_os_str() == settings.state_dir.path().as_os_str() {
                format!("the meta-path {}", state_dir.display())
            } else {
                continue;
            };
            let (first, second) = (member.path.display(), settings.db.display());
            return Err(Error::refused(format!("{first} and {second} cannot share {shared}"))
                .with_hint("give each database a path of its own"));
        }
        let set_up = |mut database: Replication| {
            let (limits, budget) = self.limits.entry(database.location.service()).or_default();
            database.settings.budget = budget.clone();
            let mut replica = database.replica();
            replica.store = limits.apply(replica.store);
            Setup { database, replica, validation: Default::default() }
        };
        let setups = database.replications().into_iter().map(set_up).collect();
        Ok(Some(self.insert(Member::queued(setups), urls)))
    }

    pub fn insert(&mut self, member: Member, replica_urls: Vec<String>) -> Arc<Member> {
        let (identity, member) = (Identity::of(&member.path), Arc::new(member));
        let entry = Entry { member: member.clone(), identity, replica_urls };
        self.entries.insert(member.path.clone(), entry);
        member
    }

    pub fn remove(&mut self, member: &Arc<Member>) {
        if self.entries.get(&member.path).is_some_and(|held| Arc::ptr_eq(&held.member, member)) {
            self.entries.remove(&member.path);
        }
    }
}
