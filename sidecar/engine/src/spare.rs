//! A database that is kept at a replica's newest state, so that it can replace the one that writes it.
//!
//! Unlike the output of [`follow`](crate::follow), it stays in WAL mode, and has the page table and
//! the stamp that let a replicator start on it without reading it.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::lock::FileLock;
use base::paths::companion;
use base::{Code, Context, Error, Kind, Result, Txid, files};
use jiff::Timestamp;
use ltx::Header;
use replica::assemble::Assembler;
use replica::encryption::Rekeying;
use replica::generations::Place;
use replica::point::header_at;
use replica::{Catalog, Created, Level, Replica};
use store::Warden;
use tokio::time::{Instant, sleep};

use crate::restore::{self, Digest, Existing, Keep, Mode, Prepared, Request, Target};
use crate::settings::Settings;
use crate::state_dir::Event;

/// Each costs a kept copy, so a writer that does not stop would fill the disk.
const STRAY_WRITES_MAX: u32 = 3;
const LOCK_WAIT: Duration = Duration::from_secs(1);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// When a database is left as it is, with any commits that the replica lacks, for admission to judge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    Never,
    /// If the replica's newest file was written from it.
    IfLastWriter,
    Always,
}

pub struct Spare {
    settings: Settings,
    replica: Replica,
    clock: SharedClock,
    /// The replica's newest state, when it was last looked at.
    at: Option<Header>,
    /// The rule by which the database was then left as it is.
    left_by: Option<Leave>,
    has_installed: bool,
    /// The last files of Litestream 0.3 when its state was installed, and that state's fingerprint.
    generation: Option<(Vec<Place>, Digest)>,
    stray_writes: u32,
    /// The deletion after which the database was put back.
    outlives: Option<Timestamp>,
}

impl Spare {
    pub fn new(settings: Settings, replica: Replica, clock: SharedClock) -> Self {
        Self {
            settings,
            replica,
            clock,
            at: None,
            left_by: None,
            has_installed: false,
            generation: None,
            stray_writes: 0,
            outlives: None,
        }
    }

    pub fn txid(&self) -> Option<Txid> {
        self.at.map(|header| header.max)
    }

    /// The TXID at which there is nothing to do under this rule.
    pub fn settled_at(&self, leave: Leave) -> Option<Txid> {
        self.txid().filter(|_| self.left_by.is_none_or(|it| it == leave))
    }

    /// Installs the replica's newest state if that has changed. Returns whether it had.
    pub async fn follow(&mut self, leave: Leave) -> Result<bool> {
        let before = self.txid();
        self.catch_up(leave, self.settled_at(leave)).await.map(|()| self.txid() != before)
    }

    /// Makes sure that the database has the newest state, and takes the next TXID with a file of no
    /// pages, so that no upload of an earlier writer can be added. False if one came first, or
    /// if a listed file was deleted meanwhile.
    ///
    /// That write waits for the `warden`. An empty replica is left empty.
    pub async fn claim(&mut self, leave: Leave, warden: Arc<dyn Warden>) -> Result<bool> {
        match self.catch_up(leave, None).await {
            // A missing bucket has a code.
            Err(error) if error.kind == Kind::NotFound && error.code.is_none() => {
                tracing::info!(%error, "listing the replica again");
                return Ok(false);
            }
            caught_up => caught_up?,
        }
        // Admission may yet refuse such a database, and must find the replica as it was.
        let is_unproven = self.left_by == Some(Leave::Always);
        let Some(newest) = self.at.filter(|_| !is_unproven) else { return Ok(true) };
        let node = self.node().await?;
        let (txid, time) = (newest.max.next(), self.clock.now().max(newest.time));
        let header = Header { min: txid, max: txid, time, node, ..newest };
        let replica = self.replica.clone().guarded(&Some(warden));
        self.clock.reach("takeover: caught up, not yet claimed").await;
        let created = replica.create(Level::ZERO, &header, ltx::encode(&header, &[], &[])?).await?;
        Ok(matches!(created, Created::Stored(_)))
    }

    /// The id that the replicator will have. Others hold the state folder's lock for moments.
    async fn node(&self) -> Result<u64> {
        let Settings { db, state_dir, .. } = &self.settings;
        let since = Instant::now();
        loop {
            match state_dir.claim(db, &*self.clock) {
                Err(error) if error.kind == Kind::Unavailable && since.elapsed() < LOCK_WAIT => {
                    sleep(LOCK_RETRY).await;
                }
                claim => return Ok(claim?.node),
            }
        }
    }

    /// Nothing is done if the replica still ends at `known`.
    async fn catch_up(&mut self, leave: Leave, known: Option<Txid>) -> Result<()> {
        let _lock = self.keep_sidecars_out()?;
        let started = Assembler::start(&self.replica, &self.clock, Target::Latest).await;
        let catalog = match &started {
            Ok(assembler) => assembler.catalog.clone(),
            Err(error) if error.has_code(Code::ReplicaEmpty) => {
                self.at = None;
                return Ok(());
            }
            Err(error) if error.has_code(Code::ReplicaLayoutUnsupported) => {
                return self.follow_generation().await;
            }
            // Its last writer can mend a replica that has lost files.
            Err(error) if error.has_code(Code::ReplicaHasGap) => self.replica.list().await?,
            Err(error) => return Err(error.clone()),
        };
        if known.is_none() {
            // Keys that may not write the replica are refused before anything rests on them.
            Rekeying::needed(&self.replica, &catalog).await?;
        }
        if catalog.newest() == known && self.settings.db.exists() {
            return Ok(());
        }
        (self.at, self.left_by) = match self.left_at(leave, &catalog).await? {
            Some(newest) => (Some(newest), Some(leave)),
            None => (Some(self.install(started?).await?), None),
        };
        Ok(())
    }

    /// While Litestream 0.3's files may be the newest, there is no TXID to follow or to claim. A
    /// missing database is restored, and one that somebody else put there is left for admission.
    async fn follow_generation(&mut self) -> Result<()> {
        self.at = None;
        let Settings { db, state_dir, .. } = &self.settings;
        let installed = self.generation.as_ref().filter(|_| db.exists());
        if installed.is_none() && !restore::is_absent(db)? {
            return Ok(());
        }
        let ends = self.replica.list_with_generations().await?.1.ends();
        if installed.is_some_and(|it| it.0 == ends) {
            return Ok(());
        }
        let request = Request { state_dir: state_dir.clone(), ..Request::new(db) };
        let prepared = restore::prepare(&self.replica, request, &self.clock).await?;
        let fingerprint = prepared.fingerprints().1;
        self.put_in_place(prepared).await?;
        self.generation = Some((ends, fingerprint));
        Ok(())
    }

    /// The replica's newest header, if the database is to be left as it is.
    async fn left_at(&self, leave: Leave, catalog: &Catalog) -> Result<Option<Header>> {
        let Settings { db, state_dir, .. } = &self.settings;
        if leave == Leave::Never || self.has_installed || restore::is_absent(db)? {
            return Ok(None);
        }
        let newest = header_at(&self.replica, catalog, catalog.latest()?).await?;
        // A clone of the disk has the same node, but not the same states for long.
        let is_last_writer = state_dir.node() == Some(newest.node)
            && state_dir.origins().iter().any(|origin| origin.describes(&newest));
        Ok((leave == Leave::Always || is_last_writer).then_some(newest))
    }

    async fn install(&mut self, assembler: Assembler) -> Result<Header> {
        let Settings { db, state_dir, .. } = &self.settings;
        let (state_dir, hint) = (state_dir.clone(), self.txid());
        let request = Request { state_dir, hint, stamps: true, ..Request::new(db) };
        let prepared = Prepared::new(assembler, request, Mode::Live, None).await?;
        let is_stray = self.has_installed && prepared.existing() == Existing::Altered;
        if is_stray && self.stray_writes == STRAY_WRITES_MAX {
            let cause = "something keeps writing to the database while it follows the replica";
            return Err(Error::of(Code::FollowerOutputChanged, cause).with_hint(
                "end that process; its commits are in the database and its kept copies",
            ));
        }
        let header = prepared.header();
        self.put_in_place(prepared).await?;
        (self.has_installed, self.stray_writes) = (true, self.stray_writes + u32::from(is_stray));
        Ok(header)
    }

    async fn put_in_place(&mut self, prepared: Prepared) -> Result<()> {
        // No record shows that a database came from a generation.
        let is_untouched =
            self.generation.take().is_some_and(|it| Some(it.1) == prepared.fingerprints().0);
        let keep = if is_untouched { Keep::IfChanged } else { Keep::UnlessTakenOver };
        if let Some(kept) = prepared.install(keep).await?.kept {
            tracing::warn!(
                db = %self.settings.db.display(), kept = %kept.display(),
                "the database may have had commits that the replica lacks; they are in a kept copy"
            );
        }
        Ok(())
    }

    /// Removes the database, whose writer has deleted its own at that time. One with commits of its
    /// own is kept. False if somebody has put it back since, so that it is to go on.
    pub async fn discard(&mut self, deleted: Timestamp, leave: Leave) -> Result<bool> {
        let (Settings { db, state_dir, .. }, now) = (self.settings.clone(), self.clock.now());
        let Ok(modified) = db.metadata().and_then(|file| file.modified()) else { return Ok(true) };
        let is_later =
            !self.has_installed && Timestamp::try_from(modified).is_ok_and(|it| it > deleted);
        if is_later || leave == Leave::Always || self.outlives == Some(deleted) {
            self.outlives = Some(deleted);
            return Ok(false);
        }
        // See `Keep::UnlessTakenOver`: its last upload may be no part of the history.
        let is_unproven = !self.has_installed
            && state_dir.origins().last().is_some_and(|it| it.event == Event::Captured);
        (self.at, self.has_installed) = (None, false);
        let _lock = self.keep_sidecars_out()?;
        blocking(move || {
            if is_unproven
                || matches!(
                    restore::existing(&db, &state_dir)?,
                    Existing::Altered | Existing::Unreadable
                )
            {
                keep(&db, now)?;
            }
            tracing::info!(db = %db.display(), "removing a database that its writer has deleted");
            ["", "-wal", "-shm"].iter().try_for_each(|end| files::remove(&companion(&db, end)))
        })
        .await
        .map(|()| true)
    }

    fn keep_sidecars_out(&self) -> Result<Option<FileLock>> {
        match self.settings.state_dir.keep_sidecars_out() {
            Ok(None) => Err(Error::new(Kind::Unavailable, "another process replicates this file")
                .with_code(Code::DatabaseHasAnotherSidecar)),
            // With no state folder there is no sidecar.
            lock => Ok(lock.ok().flatten()),
        }
    }
}

fn keep(db: &Path, now: Timestamp) -> Result<()> {
    let (kept, wal) = (restore::store_kept_copy(db, db, "", now)?, companion(db, "-wal"));
    if wal.exists() {
        fs::rename(&wal, companion(&kept, "-wal")).during(|| format!("keep {}", wal.display()))?;
    }
    tracing::warn!(kept = %kept.display(), "kept a deleted database that had commits of its own");
    Ok(())
}
