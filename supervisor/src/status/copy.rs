//! The facts about one copy and its sidecar. None of them needs the network.

use std::path::PathBuf;
use std::time::Duration;

use base::clock::blocking;
use base::{Code, Error, Result, Txid};
use daemon::config::about;
use daemon::config::format_duration;
use daemon::control::wire::{DatabaseState, Databases, Listed};
use daemon::inspect::{self, Replicated};
use datastore::Fence;
use datastore::copy::{Local, Verdict};
use datastore::undo::Undo;
use engine::restore::{Existing, existing, local_hashes};
use engine::state_dir::StateDir;
use jiff::Timestamp;
use serde::{Serialize, Serializer};
use tokio::time::Instant;

use crate::failover::{Role, RoleFacts, RoleFile};
use crate::sidecars::plan::{FROZEN_AFTER, is_refused};
use crate::sidecars::presence::{Owner, Presence};
use crate::sidecars::{LockHolder, RunningSidecar, SidecarLocks, pause};

/// Litestream syncs every second, and notes the time even when there was nothing to send.
const LITESTREAM_LAG_MAX: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CopyFacts {
    pub db: String,
    pub exists: bool,
    pub root: Option<String>,
    pub lineage: Option<Fence>,
    /// The newest state that the copy is known to hold.
    #[serde(serialize_with = "hex")]
    pub local_txid: Option<Txid>,
    /// Whether it holds commits beyond that, which have no TXID until they are uploaded.
    pub local_changes: bool,
    #[serde(serialize_with = "hex")]
    pub replicated_txid: Option<Txid>,
    /// The head, as this copy last wrote or read it.
    #[serde(serialize_with = "hex")]
    pub published_txid: Option<Txid>,
    /// Whether a command is using the sidecar, and has yet to publish.
    pub in_use: bool,
    pub lag_seconds: Option<f64>,
    pub stall: Option<String>,
    pub wal_bytes: u64,
    pub last_error: Option<LastError>,
    pub verification: Option<Verdict>,
    pub kept_copies: Vec<String>,
    pub sidecar: Option<SidecarFacts>,
    /// Set for a database that `replicate` has, or had last, and that is no copy of a datastore.
    pub replicate: Option<ReplicateFacts>,
    /// Set while that `replicate` runs with `-lease`.
    pub lease: Option<RoleFacts>,
    /// An all-or-nothing write has failed or died, and the copy has yet to go back.
    #[serde(skip)]
    pub must_go_back: bool,
    /// What is uploaded past the head only takes such a write back.
    #[serde(skip)]
    pub has_gone_back: bool,
    /// Why some of the above could not be found out.
    #[serde(skip)]
    pub obstacle: Option<Error>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LastError {
    pub at: Timestamp,
    pub message: String,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SidecarFacts {
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub hostname: Option<String>,
    pub ours: bool,
    /// Why it counts as ours, or does not.
    pub why: String,
    /// Set where the sidecar is swamp's supervisor.
    pub litestream_pid: Option<u32>,
    pub answers: bool,
    pub uptime_seconds: Option<u64>,
    pub idle_seconds_left: Option<u64>,
    pub log: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicateFacts {
    /// `None` if it is not running.
    pub pid: Option<u32>,
    pub replica: String,
    pub validated_at: Option<Timestamp>,
    /// Each, if there are several. The other facts are then those of one with a problem, if any has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaFacts>,
    #[serde(skip)]
    pub problem: Option<Error>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaFacts {
    pub name: String,
    pub replica: String,
    #[serde(serialize_with = "hex")]
    pub txid: Option<Txid>,
    pub lag_seconds: Option<f64>,
    pub validated_at: Option<Timestamp>,
    pub problem: Option<String>,
}

pub(super) fn hex<S: Serializer>(txid: &Option<Txid>, to: S) -> Result<S::Ok, S::Error> {
    txid.map(|txid| txid.to_string()).serialize(to)
}

impl CopyFacts {
    pub async fn gather(locks: &SidecarLocks, state_dir: Option<&StateDir>) -> Self {
        let (copy, db) = (&locks.copy, locks.copy.db());
        let text = |path: &PathBuf| path.display().to_string();
        let mut facts = Self {
            db: db.display().to_string(),
            exists: db.exists(),
            wal_bytes: inspect::wal_bytes(db),
            kept_copies: copy.kept_copies().iter().map(text).collect(),
            ..Self::default()
        };
        facts.obstacle = facts.fill(locks, state_dir).await.err();
        facts
    }

    /// The sidecar is asked before the records are read. A turn that uploads in between is then seen
    /// either in progress or published, and never as unpublished commits.
    async fn fill(&mut self, locks: &SidecarLocks, state_dir: Option<&StateDir>) -> Result<()> {
        locks.copy.check_dir()?;
        let (before, mut on_disk) = (locks.copy.state(), None);
        self.find_sidecar(locks).await?;
        if self.sidecar.is_none() {
            let default = StateDir::beside(locks.copy.db());
            let state_dir = state_dir.unwrap_or(&default);
            if let Some(standby) = RoleFile::of_standby(state_dir) {
                self.note_standby(standby);
                return Ok(());
            }
            self.lease =
                RoleFile::read(state_dir).map(|it| it.facts).filter(|it| it.role == Role::Holder);
            let replicated = inspect::replicated(locks.copy.db(), state_dir).await?;
            if replicated.first().is_some_and(|it| it.pid.is_some() || before.position.is_none()) {
                self.note_replicate(replicated);
                return Ok(());
            }
            on_disk = Some(compare_on_disk(locks, before.clone()).await?);
        }
        self.in_use = locks.is_in_use()? || locks.copy.turn_in_progress().is_some();
        let local = locks.copy.state();
        self.in_use |= local != before;
        let Local { position, writing, .. } = local;

        let written = writing.map(|it| (it.replica_root, it.lineage_fence));
        let read = position.as_ref().map(|it| (it.replica_root.clone(), it.lineage_fence));
        (self.root, self.lineage) = written.or(read).unzip();
        let is_this_lineage = |fence| Some(fence) == self.lineage;
        self.published_txid =
            position.filter(|it| is_this_lineage(it.lineage_fence)).map(|it| it.txid);
        self.verification = locks.copy.verdict().filter(|it| is_this_lineage(it.lineage_fence));
        if let Some((uploaded, altered)) = on_disk {
            (self.replicated_txid, self.local_changes) = (uploaded, altered);
        }
        self.replicated_txid = self.replicated_txid.max(self.published_txid);
        self.local_txid = self.replicated_txid;
        self.must_go_back = Undo::due(&locks.copy).is_some();
        self.has_gone_back = Undo::has_gone_back(&locks.copy).await?;
        Ok(())
    }

    /// A sidecar that is starting or exiting holds its lock with no socket or no presence, so
    /// neither silence nor a missing record is believed at once.
    async fn find_sidecar(&mut self, locks: &SidecarLocks) -> Result<()> {
        let (mut since, mut watched) = (Instant::now(), None);
        loop {
            // The look that decides comes after the wait: a sidecar may exit while it is asked.
            let holder = locks.holder()?;
            let pid = holder.ours().map(RunningSidecar::pid);
            if pid != watched {
                (since, watched) = (Instant::now(), pid);
            }
            let is_overdue = since.elapsed() >= FROZEN_AFTER;
            let is_settled = match &holder {
                LockHolder::Nobody => {
                    self.sidecar = None;
                    true
                }
                LockHolder::Ours(_) if is_overdue => true,
                LockHolder::Ours(sidecar) => self.ask(locks, sidecar).await,
                LockHolder::NotOurs(owner, presence) => {
                    self.sidecar = Some(SidecarFacts::new(owner, presence.as_ref()));
                    is_overdue || is_refused(owner.into(), since.elapsed())
                }
            };
            if is_settled {
                return Ok(());
            }
            pause(since).await;
        }
    }

    /// Whether it answered.
    async fn ask(&mut self, locks: &SidecarLocks, sidecar: &RunningSidecar) -> bool {
        let answers = async {
            let client = sidecar.private.client(FROZEN_AFTER)?;
            let uptime = client.info().await?.uptime_seconds;
            if sidecar.is_this_program() {
                self.note(sidecar.state().await?);
            } else {
                let list: Databases<Listed> = client.get("/list").await?;
                let synced = list.databases.first().and_then(|db| db.last_sync_at);
                let lag = synced.map_or(Duration::from_secs(uptime), age);
                self.lag_seconds = Some(lag.as_secs_f64());
                let whole = format_duration(Duration::from_secs(lag.as_secs()));
                self.stall = (lag > LITESTREAM_LAG_MAX)
                    .then(|| format!("Litestream has not synced for {whole}"));
            }
            Ok::<_, Error>(uptime)
        };
        let uptime_seconds = answers.await.ok();
        let unused = locks.last_use().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        self.sidecar = Some(SidecarFacts {
            answers: uptime_seconds.is_some(),
            uptime_seconds,
            idle_seconds_left: sidecar.idle.map(|idle| idle.saturating_sub(unused).as_secs()),
            log: sidecar.is_this_program().then(|| sidecar.private.log().display().to_string()),
            ..SidecarFacts::new(&Owner::Ours(sidecar.proof), Some(&sidecar.presence))
        });
        uptime_seconds.is_some()
    }

    fn note_replicate(&mut self, mut all: Vec<Replicated>) {
        let describe = |Replicated { pid, replica, state, problem, .. }: &Replicated| {
            Some(ReplicaFacts {
                name: state.replica.clone()?,
                replica: replica.clone(),
                txid: Txid::new(state.txid),
                lag_seconds: pid.map(|_| state.behind_since.map_or(0., |it| age(it).as_secs_f64())),
                validated_at: state.verified_at,
                problem: problem.as_ref().map(|error| error.message.clone()),
            })
        };
        let replicas = all.iter().filter_map(describe).collect();
        let worst = all.iter().position(|it| it.problem.is_some()).unwrap_or(0);
        let Replicated { pid, replica, state, is_ahead, problem } = all.swap_remove(worst);
        let problem = problem.map(|error| about(state.replica.as_deref(), error));
        let validated_at = state.verified_at;
        self.replicate = Some(ReplicateFacts { pid, replica, validated_at, replicas, problem });
        self.note(state);
        (self.local_txid, self.local_changes) = (self.replicated_txid, is_ahead);
        if pid.is_none() {
            (self.stall, self.lag_seconds) = (None, None);
        }
    }

    fn note_standby(&mut self, file: RoleFile) {
        (self.local_txid, self.replicated_txid) = (file.txid(), file.txid());
        self.lag_seconds = Some(file.facts.lag(Timestamp::now()).as_secs_f64());
        let (problem, RoleFile { pid, replica, facts, .. }) = (file.problem(), file);
        self.replicate = Some(ReplicateFacts {
            pid: Some(pid),
            replica,
            validated_at: None,
            problem,
            replicas: Vec::new(),
        });
        self.lease = Some(facts);
    }

    fn note(&mut self, state: DatabaseState) {
        self.lag_seconds = Some(state.behind_since.map_or(0., |it| age(it).as_secs_f64()));
        self.replicated_txid = Txid::new(state.txid);
        self.local_changes = state.behind_since.is_some();
        self.stall = state.stall.or((!state.running).then(|| "it was told to stop".into()));
        let error = state.error.or(state.maintenance_error);
        self.last_error = error.map(|(at, failure)| LastError { at, message: failure.error });
    }
}

fn age(time: Timestamp) -> Duration {
    Duration::try_from(Timestamp::now().duration_since(time)).unwrap_or_default()
}

/// With no sidecar to ask: the TXID at which the copy was last uploaded, and whether it has changed.
async fn compare_on_disk(locks: &SidecarLocks, local: Local) -> Result<(Option<Txid>, bool)> {
    let db = locks.copy.db().to_owned();
    blocking(move || {
        let covered =
            local.provenance.covered.filter(|it| Some(&it.position) == local.position.as_ref());
        let published_digest = covered.and_then(|covered| covered.digest);
        match existing(&db, &StateDir::beside(&db))? {
            Existing::Missing | Existing::Restored(_) => Ok((None, false)),
            Existing::Unreadable => {
                Err(Error::of(Code::NotADatabase, "it is not a readable SQLite database")
                    .with_hint("check --db, or move the file away and `read` a fresh copy"))
            }
            Existing::Replicated(txid) => Ok((Some(txid), false)),
            // The state directory is only a cache, and Litestream leaves no digest to compare with.
            Existing::Altered => Ok((
                None,
                match published_digest {
                    Some(digest) => {
                        local_hashes(&db)?.is_none_or(|own| own.digest.to_string() != digest)
                    }
                    None => local.position.is_none(),
                },
            )),
        }
    })
    .await
}

impl SidecarFacts {
    fn new(owner: &Owner, presence: Option<&Presence>) -> Self {
        let pid = presence.map(|it| it.supervisor_pid);
        Self {
            pid,
            uid: presence.and_then(|it| it.uid),
            hostname: presence.map(|it| it.hostname.clone()),
            ours: matches!(owner, Owner::Ours(_)),
            why: owner.to_string(),
            litestream_pid: presence.and_then(|it| it.litestream_pid).filter(|&it| Some(it) != pid),
            ..Self::default()
        }
    }
}
