//! Recording, in its replicas, that a database of a `dir` was deleted on purpose.
//!
//! A deletion is on purpose if a database that is being replicated vanishes from a directory that is
//! otherwise in order. Whatever looks like a lost disk is not, and neither is clearing away a file
//! that was refused. The marker goes when the database is replicated again.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::blocking;
use base::mutex::lock;
use base::sys::fs::{FileIdentity, Inode};
use base::{Kind, Txid};
use futures::future::join_all;
use jiff::Timestamp;
use replica::Replica;
use replica::beneath::{mark_deleted, unmark_deleted};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info, warn};

use crate::member::Member;

/// A database must be gone at two looks in a row, so that `rm -r` has time to finish.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long the markers may hold up the exit.
const LAST_WAIT: Duration = Duration::from_secs(15);

/// The databases of each directory.
#[derive(Clone, Default)]
pub struct Deletions(Arc<Mutex<BTreeMap<PathBuf, BTreeMap<PathBuf, Tracked>>>>);

struct Tracked {
    member: Arc<Member>,
    /// The directory, as it was when the database was last seen in it.
    home: Option<FileIdentity>,
    /// The device that the database was on.
    device: Option<u64>,
    seen: Seen,
    /// What the replicas have been told, or are being told.
    told: Option<Fate>,
    /// For each replica, the last of a chain of tasks that tell it.
    telling: Vec<AbortOnDropHandle<()>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    There,
    Gone,
    Lost,
    Deleted,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Replicated,
    /// With the last TXID, and the last time that the replica was known to be current.
    Deleted(Option<Txid>, Option<Timestamp>),
}

impl Deletions {
    pub fn track(&self, dir: &Path, member: Arc<Member>) {
        let mut directories = lock(&self.0);
        let members = directories.entry(dir.into()).or_default();
        let telling = members.remove(&member.path).map(|old| old.telling).unwrap_or_default();
        let (home, device) = (identity(dir), device(&member.path));
        let tracked = Tracked { member, home, device, seen: Seen::There, told: None, telling };
        members.insert(tracked.member.path.clone(), tracked);
    }

    pub async fn run(self) {
        loop {
            sleep(LOOK_INTERVAL).await;
            self.look().await;
        }
    }

    /// Call it when every database has stopped.
    pub async fn finish(&self) {
        self.look().await;
        self.look().await;
        let all = std::mem::take(&mut *lock(&self.0)).into_values().flatten();
        let finish = async |(path, Tracked { telling, told, .. }): (PathBuf, Tracked)| {
            if timeout(LAST_WAIT, join_all(telling)).await.is_err()
                && told != Some(Fate::Replicated)
            {
                let hint = "a restore of the whole directory may bring it back";
                error!(path = %path.display(), hint, "the deletion was not recorded in the replica");
            }
        };
        join_all(all.map(finish)).await;
    }

    async fn look(&self) {
        let (directories, runtime) = (self.0.clone(), Handle::current());
        blocking(move || {
            let _entered = runtime.enter();
            lock(&directories).iter_mut().for_each(|(dir, members)| look_at(dir, members));
        })
        .await
    }
}

fn look_at(dir: &Path, members: &mut BTreeMap<PathBuf, Tracked>) {
    let (home, mut still_gone) = (identity(dir), Vec::new());
    for (path, tracked) in members.iter_mut() {
        match (path.symlink_metadata(), tracked.seen) {
            (Ok(file), _) => {
                (tracked.seen, tracked.home) = (Seen::There, home);
                tracked.device = Some(Inode::of(&file).device);
            }
            (Err(error), Seen::There) if error.kind() == ErrorKind::NotFound => {
                tracked.seen = Seen::Gone;
            }
            (Err(_), Seen::Gone) => still_gone.push(path.clone()),
            _ => {}
        }
    }
    let count = |seen| members.values().filter(|it| it.seen == seen).count();
    let is_wiped = count(Seen::There) == 0 && count(Seen::Gone) > 1;
    for (path, tracked) in members.iter_mut() {
        let is_due = still_gone.binary_search(path).is_ok();
        if is_wiped && tracked.seen == Seen::Gone || is_due && !tracked.is_on_its_disk(home) {
            let hint = "a restore of the whole directory brings it back";
            warn!(path = %path.display(), hint, "database is taken for lost, and not for deleted");
            tracked.seen = Seen::Lost;
        } else if is_due {
            tracked.seen = Seen::Deleted;
        }
        tracked.tell();
    }
    members.retain(|_, it| {
        matches!(it.seen, Seen::There | Seen::Gone) || !it.member.is_stopped() || !it.has_told()
    });
}

impl Tracked {
    /// False if the directory was removed or replaced, or a file system in it was unmounted.
    fn is_on_its_disk(&self, home: Option<FileIdentity>) -> bool {
        let nearest = self.member.path.ancestors().skip(1).find_map(|it| it.metadata().ok());
        home == self.home && nearest.map(|it| Inode::of(&it).device) == self.device
    }

    fn tell(&mut self) {
        if self.seen == Seen::There && self.told == Some(Fate::Replicated) {
            return if self.has_told() {
                self.telling.clear()
            };
        }
        let state = self.member.status().state;
        let failure = state.error.map(|(_, error)| error.kind);
        // A TXID is known only once the database is admitted to the replica.
        if state.txid.is_none() || matches!(failure, Some(Kind::Refused | Kind::Damaged)) {
            return;
        }
        let fate = match (self.seen, self.told) {
            (Seen::There, None) => Fate::Replicated,
            (Seen::There, Some(Fate::Deleted(_, synced))) if state.last_sync > synced => {
                Fate::Replicated
            }
            (Seen::Deleted, Some(Fate::Deleted(txid, _))) if txid == state.txid => return,
            (Seen::Deleted, _) => Fate::Deleted(state.txid, state.last_sync),
            _ => return,
        };
        self.told = Some(fate);
        let mut earlier = std::mem::take(&mut self.telling).into_iter();
        for replica in self.member.replicas() {
            let (earlier, path) = (earlier.next(), self.member.path.clone());
            self.telling.push(AbortOnDropHandle::new(tokio::spawn(async move {
                // A request that is under way could otherwise land after this one.
                join_all(earlier).await;
                tell(&replica, &path, fate).await
            })));
        }
    }

    fn has_told(&self) -> bool {
        self.telling.iter().all(AbortOnDropHandle::is_finished)
    }
}

async fn tell(replica: &Replica, path: &Path, fate: Fate) {
    let path = path.display();
    for attempt in 0.. {
        let outcome = match fate {
            Fate::Replicated => unmark_deleted(replica).await,
            Fate::Deleted(..) => mark_deleted(replica).await,
        };
        match outcome {
            Ok(()) if fate == Fate::Replicated => return,
            Ok(()) => return info!(%path, "recorded the deletion in the replica"),
            Err(error) if attempt == 0 => {
                warn!(%path, %error, "cannot record whether the database exists; will keep trying");
            }
            Err(_) => {}
        }
        sleep(RETRY_PAUSE).await;
    }
}

fn identity(path: &Path) -> Option<FileIdentity> {
    path.metadata().ok().map(|it| FileIdentity::of(&it))
}

fn device(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|it| Inode::of(&it).device)
}
