//! Recording, in its replicas, that a database of a `dir` was deleted on purpose.
//!
//! `departures.rs` says which were. Clearing away a file that was refused is no deletion, and neither
//! is a rename until the new name is replicated. The marker goes when the database is replicated again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::blocking;
use base::mutex::lock;
use base::{Backoff, Kind, Txid};
use futures::future::join_all;
use jiff::Timestamp;
use replica::Replica;
use replica::beneath::{mark_deleted, unmark_deleted};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info, warn};

use super::departures::{Departures, Presence};
use crate::member::Member;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LOOK_INTERVAL_UNSETTLED: Duration = Duration::from_millis(250);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5));
/// How long the markers may hold up the exit.
const LAST_WAIT: Duration = Duration::from_secs(15);
const COMES_BACK: &str = "a restore of the whole directory brings it back";

/// How many deletions this process has recorded.
pub static DELETIONS_RECORDED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Default)]
pub struct Deletions {
    directories: Arc<Mutex<BTreeMap<PathBuf, Directory>>>,
    closing: CancellationToken,
}

struct Directory {
    departures: Departures,
    members: BTreeMap<PathBuf, Tracked>,
}

struct Tracked {
    member: Arc<Member>,
    /// One for each replica.
    markers: Vec<Marker>,
}

#[derive(Default)]
struct Marker {
    /// What the replica has been told, or is being told.
    told: Option<Fate>,
    /// The last of a chain of tasks that tell it.
    telling: Option<AbortOnDropHandle<()>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Replicated,
    /// With our last TXID, and the last time that the replica was known to be current.
    Deleted(Txid, Option<Timestamp>),
}

impl Deletions {
    pub fn track(&self, dir: &Path, member: Arc<Member>, is_from_start: bool) {
        let Ok(setup) = member.setup() else { return };
        let mut directories = lock(&self.directories);
        let Directory { departures, members } =
            directories.entry(dir.into()).or_insert_with(|| Directory {
                departures: Departures::new(dir),
                members: BTreeMap::new(),
            });
        departures.add(&member.path, setup.database.settings.state_dir.path(), is_from_start);
        let mut markers = members.remove(&member.path).map(|old| old.markers).unwrap_or_default();
        markers.resize_with(member.setups.len(), Marker::default);
        markers.iter_mut().for_each(|marker| marker.told = None);
        members.insert(member.path.clone(), Tracked { member, markers });
    }

    pub async fn run(self) {
        let mut is_unsettled = false;
        loop {
            sleep(if is_unsettled { LOOK_INTERVAL_UNSETTLED } else { LOOK_INTERVAL }).await;
            is_unsettled = self.look().await;
        }
    }

    /// Call it when every database has stopped.
    pub async fn finish(&self) {
        self.closing.cancel();
        let settle = async {
            while self.look().await {
                sleep(LOOK_INTERVAL_UNSETTLED).await;
            }
        };
        let _ = timeout(LAST_WAIT, settle).await;
        let directories = std::mem::take(&mut *lock(&self.directories));
        let finish = async |(path, Tracked { markers, .. }): (PathBuf, Tracked)| {
            let is_deleted = markers.iter().any(|it| matches!(it.told, Some(Fate::Deleted(..))));
            let tasks = join_all(markers.into_iter().filter_map(|it| it.telling));
            if timeout(LAST_WAIT, tasks).await.is_err() && is_deleted {
                error!(path = %path.display(), hint = COMES_BACK, "the deletion was not recorded");
            }
        };
        join_all(directories.into_values().flat_map(|it| it.members).map(finish)).await;
    }

    /// Says whether a database has gone, and waits to be judged.
    async fn look(&self) -> bool {
        let (Self { directories, closing }, runtime) = (self.clone(), Handle::current());
        blocking(move || {
            let (_entered, mut directories) = (runtime.enter(), lock(&directories));
            directories.values_mut().for_each(|it| it.look(&closing));
            directories.values().any(|it| it.departures.is_unsettled())
        })
        .await
    }
}

impl Directory {
    fn look(&mut self, closing: &CancellationToken) {
        let Self { departures, members } = self;
        for path in departures.look(Instant::now()) {
            let path = path.display();
            warn!(%path, hint = COMES_BACK, "database is taken for lost, and not for deleted");
        }
        let is_replicated = |path: &Path| {
            members.get(path).is_some_and(|it| it.member.status().state.txid.is_some())
        };
        let presence = |path: &PathBuf| match departures.presence(path) {
            Presence::Renamed(to) if is_replicated(&to) => Presence::Deleted,
            presence => presence,
        };
        let mut presences = Vec::from_iter(members.keys().map(presence)).into_iter();
        members.retain(|path, tracked| {
            let presence = presences.next().expect("one for each member");
            let is_busy = tracked.tell(&presence, closing);
            let is_over = matches!(presence, Presence::Deleted | Presence::Lost)
                && tracked.member.is_stopped()
                && !is_busy;
            if is_over {
                departures.forget(path);
            }
            !is_over
        });
    }
}

impl Tracked {
    /// Says whether a replica is still being told.
    fn tell(&mut self, presence: &Presence, closing: &CancellationToken) -> bool {
        let is_known =
            |it: &Marker| *presence == Presence::There && it.told == Some(Fate::Replicated);
        if !self.markers.iter().all(is_known) {
            self.tell_news(presence, closing);
        }
        for marker in &mut self.markers {
            marker.telling.take_if(|task| task.is_finished());
        }
        self.markers.iter().any(|marker| marker.telling.is_some())
    }

    fn tell_news(&mut self, presence: &Presence, closing: &CancellationToken) {
        let statuses = self.member.statuses();
        let mut errors = statuses.iter().filter_map(|it| it.state.error.as_ref());
        if errors.any(|(_, error)| matches!(error.kind, Kind::Refused | Kind::Damaged)) {
            return;
        }
        let each = self.markers.iter_mut().zip(&statuses).zip(self.member.replicas());
        for ((marker, status), replica) in each {
            // A TXID is known only once the database is admitted to the replica.
            let (Some(txid), synced) = (status.state.txid, status.state.last_sync) else {
                continue;
            };
            let fate = match (presence, marker.told) {
                (Presence::There, None) => Fate::Replicated,
                (Presence::There, Some(Fate::Deleted(_, then))) if synced > then => {
                    Fate::Replicated
                }
                (Presence::Deleted, Some(Fate::Deleted(marked, _))) if marked == txid => continue,
                (Presence::Deleted, _) => Fate::Deleted(txid, synced),
                _ => continue,
            };
            let (earlier, path, closing) =
                (marker.telling.take(), self.member.path.clone(), closing.clone());
            let task = tokio::spawn(async move {
                // A request that is under way could otherwise land after this one.
                join_all(earlier).await;
                tell(&replica, &path, fate, &closing).await
            });
            *marker = Marker { told: Some(fate), telling: Some(AbortOnDropHandle::new(task)) };
        }
    }
}

async fn tell(replica: &Replica, path: &Path, fate: Fate, closing: &CancellationToken) {
    let (path, mut retries) = (path.display(), RETRIES);
    loop {
        let is_last = closing.is_cancelled();
        let outcome = match fate {
            Fate::Replicated => unmark_deleted(replica).await,
            Fate::Deleted(txid, _) => mark_deleted(replica, txid).await,
        };
        match outcome {
            Ok(()) if fate == Fate::Replicated => return,
            Ok(()) => {
                DELETIONS_RECORDED.fetch_add(1, Ordering::Relaxed);
                return info!(%path, "recorded the deletion in the replica");
            }
            Err(error) if is_last => {
                return error!(%path, %error, "cannot record whether the database exists");
            }
            Err(error) => {
                warn!(%path, %error, "cannot record whether the database exists; will keep trying")
            }
        }
        closing.run_until_cancelled(sleep(retries.pause())).await;
    }
}
