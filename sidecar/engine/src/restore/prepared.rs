//! A restore in two steps: first everything that depends on the replica, then the local change.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::mutex::lock;
use base::paths::{parent, real_path};
use base::{Code, Context, Kind, Result};
use ltx::Header;
use ltx::digest::Digest;
use replica::ancestry::{Landmark, has_digest, has_state};
use replica::assemble::{Assembler, Assembly};
use replica::generations::Plan;
use replica::point::{header_at, is_about_one_file};
use replica::{Catalog, Replica};

use super::draft::Draft;
use super::guard::{Guard, Keep};
use super::install::{Install, Mode};
use super::installed::Installed;
use super::integrity::{Finding, Integrity, examine};
use super::local::{Existing, Hashes, Output, Records, Shortcut, State};
use super::scratch::Scratch;
use super::{Request, Restored, Target, older};
use crate::generations::build::Builder;
use crate::generations::{Source, choose};

const LOCK_WAIT: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// A verified state that is not yet installed. Dropping it leaves no trace.
pub struct Prepared {
    request: Request,
    assembler: Assembler,
    assembly: Assembly,
    /// What the assembly was built from, if not from the assembler's catalog.
    generation: Option<Plan>,
    existing: Existing,
    had_state_dir: bool,
    /// Of the old database when the restore began.
    first_seen: Option<Hashes>,
    files: Arc<Mutex<Files>>,
}

/// What [`Prepared`] shares with the threads that do file work.
struct Files {
    found: Output,
    records: Records,
    draft: Draft,
    scratch: Scratch,
}

/// Builds the target beside `request.db`. Nothing that exists is changed.
pub async fn prepare(replica: &Replica, request: Request, clock: &SharedClock) -> Result<Prepared> {
    match choose(replica, request.target, request.pick, parent(&request.db)).await? {
        Source::Ltx(replica) => {
            let assembler = Assembler::start(&replica, clock, request.target).await?;
            Prepared::new(assembler, request, Mode::Live, None).await
        }
        Source::Generation(plan) => Prepared::of_generation(replica, plan, request, clock).await,
    }
}

impl Prepared {
    /// `installed` is the state that a follower installed last.
    pub(crate) async fn new(
        assembler: Assembler,
        request: Request,
        mode: Mode,
        installed: Option<State>,
    ) -> Result<Self> {
        Self::build(assembler, None, request, mode, installed).await
    }

    pub async fn of_generation(
        replica: &Replica,
        plan: Plan,
        request: Request,
        clock: &SharedClock,
    ) -> Result<Self> {
        let assembler = Assembler::new(replica, clock, Catalog::default());
        Self::build(assembler, Some(plan), request, Mode::Live, None).await
    }

    async fn build(
        mut assembler: Assembler,
        generation: Option<Plan>,
        mut request: Request,
        mode: Mode,
        installed: Option<State>,
    ) -> Result<Self> {
        request.db = real_path(&request.db)?;
        assembler.progress = request.progress.clone();
        assembler.successors = request.successors.clone();
        if let Some(requests) = request.parallelism {
            assembler.read_ahead.requests = requests.max(1);
        }
        let asked = request.clone();
        let (found, older, mut records, scratch) = retry_while_locked(&request, move || {
            let Request { db, state_dir, stamps, .. } = &asked;
            let mut records = Records::load(state_dir);
            records.saved.take_if(|_| !stamps);
            let shortcut =
                installed.as_ref().map_or(records.shortcut(state_dir), Shortcut::Installed);
            let found = Output::examine(db, shortcut)?;
            let older = older::find(&found, &records, &asked, mode);
            Ok((found, older, records, Scratch::create(parent(db))?))
        })
        .await?;

        assembler.durable = found.state().is_none();
        let path = scratch.path("db")?;
        let assembly = match &generation {
            Some(plan) => {
                Builder::like(&assembler, request.checks_generation).build(plan, &path).await?
            }
            None => assembler.assemble(&path, request.target, older.as_ref()).await?,
        };
        if generation.as_ref().is_some_and(Plan::spans_indexes) {
            tracing::warn!(
                "Litestream 0.3 does not record where an index ends, so the loss of its last segment may not show. If files may have been deleted from the replica, check the data"
            );
        }
        let draft = Draft::new(&assembly, found.state().map(|it| (it, records.receipt_of(it))))?;

        let digest_of = |header: &Header| Some((header.max, header.digest?));
        records.replicated.extend(assembly.headers.iter().filter_map(digest_of));
        if let (Existing::Altered, Some(hint)) = (records.classify(&found), request.hint) {
            match header_at(&assembler.replica, &assembler.catalog, hint).await {
                Err(error) if is_about_one_file(&error) => {}
                header => records.replicated.extend(digest_of(&header?)),
            }
        }
        let (existing, first_seen) = (records.classify(&found), found.state().map(State::hashes));
        assembler.clock.reach("restore: prepared").await;
        let files = Arc::new(Mutex::new(Files { found, records, draft, scratch }));
        let had_state_dir = request.state_dir.path().exists();
        Ok(Self {
            request,
            assembler,
            assembly,
            generation,
            existing,
            had_state_dir,
            first_seen,
            files,
        })
    }

    /// The state that installing will give.
    pub fn reached(&self) -> Restored {
        let Header { max: txid, time, .. } = self.assembly.header;
        Restored {
            place: self.generation.as_ref().map(Plan::end),
            txid,
            time,
            digest: self.assembly.table.digest(),
            newest: self.assembler.catalog.newest().unwrap_or(txid),
            bytes: self.generation.as_ref().map_or(self.assembler.received(), Plan::bytes),
            kept: None,
        }
    }

    /// The header of the state that installing will give, with a digest even if its file has none.
    pub(crate) fn header(&self) -> Header {
        Header { digest: Some(self.assembly.table.digest()), ..self.assembly.header }
    }

    /// Whether the replica had a digest to check the state against.
    pub fn matched_a_digest(&self) -> bool {
        self.assembly.header.digest.is_some()
    }

    pub(crate) fn landmark(&self) -> Landmark {
        Landmark::new(&self.assembler.catalog, self.header())
    }

    pub(crate) async fn comes_after(&self, earlier: &Landmark) -> Result<bool> {
        let Assembler { replica, catalog, .. } = &self.assembler;
        earlier.precedes(&self.landmark(), replica, catalog).await
    }

    /// Of the old database when the restore began, and of the state that is to replace it.
    pub fn fingerprints(&self) -> (Option<Digest>, Digest) {
        (self.first_seen.map(|it| it.fingerprint), lock(&self.files).draft.state.fingerprint())
    }

    /// The digest of the old database when the restore began.
    pub fn old_digest(&self) -> Option<Digest> {
        self.first_seen.map(|it| it.digest)
    }

    /// What was at the output path when the restore began.
    pub fn existing(&self) -> Existing {
        self.existing
    }

    /// Runs `work`, perhaps more than once, on a connection to the state that can only read. It costs
    /// only the pages that are read.
    pub async fn inspect<T: Send + 'static>(
        &mut self,
        work: impl Fn(&rusqlite::Connection) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let db = self.request.db.clone();
        self.run(move |Files { draft, .. }| draft.inspect(&db, &work)).await
    }

    /// The state as a temporary database. The caller may read it and commit to it through SQLite,
    /// and must close it before installing. Its journal mode cannot change, nor its WAL be emptied.
    ///
    /// After a catch-up this copies the whole database, which installing alone does not.
    pub async fn database(&mut self) -> Result<PathBuf> {
        let db = self.request.db.clone();
        self.run(move |Files { draft, .. }| {
            draft.fill(&db)?;
            draft.open_for_commits().during(|| "open the restored database")?;
            Ok(draft.path.clone())
        })
        .await
    }

    /// Fails if SQLite finds damage. False, after a warning, if only the application could check all
    /// of it.
    pub async fn check_integrity(&mut self, depth: Integrity) -> Result<bool> {
        let db = self.request.db.clone();
        let finding = self.run(move |Files { draft, .. }| {
            draft.fill(&db)?;
            examine(&draft.path, depth)
        });
        match finding.await? {
            Finding::Sound => Ok(true),
            Finding::Incomplete(cause) => {
                tracing::warn!(
                    cause,
                    "no damage was found, but what depends on the application's code could not be checked"
                );
                Ok(false)
            }
            Finding::Damaged(error) => Err(error),
        }
    }

    /// The state as an open file with no name, in place of installing it.
    pub async fn into_file(mut self) -> Result<File> {
        let db = self.request.db.clone();
        self.run(move |Files { draft, .. }| {
            draft.fill(&db)?;
            draft.absorb_commits()?;
            Ok(File::open(&draft.path)?)
        })
        .await
    }

    /// Durably replaces a database that an application may have open. Its connections see the old
    /// state or the new one. No replicator may be attached.
    pub async fn install(self, keep: Keep) -> Result<Restored> {
        let guard = self.guard(keep).await?;
        Ok(self.put_in_place(Mode::Live, guard).await?.0)
    }

    /// As [`Self::install`], but only over the state with the fingerprint `from`. `None` if the
    /// database has been written to since, and so was left alone.
    pub(crate) async fn install_over(self, from: Digest, keep: bool) -> Result<Option<Restored>> {
        let keep = keep || !self.is_in_replica(None).await?;
        match self.put_in_place(Mode::Live, Guard::CatchUp { from, keep }).await {
            Err(error) if error.has_code(Code::FollowerOutputChanged) => Ok(None),
            installed => Ok(Some(installed?.0)),
        }
    }

    /// As `restore -force`: a database that is not in WAL mode is replaced by a new file.
    pub async fn overwrite(self) -> Result<Restored> {
        let guard = self.guard(Keep::UnlessInReplica).await?;
        Ok(self.put_in_place(Mode::Overwrite, guard).await?.0)
    }

    /// Installs where there is no file or an empty one, and otherwise fails with `OutputExists`.
    pub async fn create(self) -> Result<Restored> {
        Ok(self.put_in_place(Mode::Overwrite, Guard::NewFile).await?.0)
    }

    pub(crate) async fn guard(&self, keep: Keep) -> Result<Guard> {
        let is_expendable = match keep {
            Keep::Always => false,
            Keep::UnlessInReplica => self.is_in_replica(None).await?,
            Keep::UnlessTakenOver => self.is_in_replica(self.request.state_dir.node()).await?,
            Keep::IfChanged if self.first_seen.is_none() => return Ok(Guard::Cleared),
            Keep::IfChanged => true,
        };
        Ok(Guard::Keep { except: self.fingerprints().0.filter(|_| is_expendable) })
    }

    /// Whether the old database is a state of this very replica. The local records alone cannot
    /// say so: they may speak of another replica, or of files that this one has lost.
    async fn is_in_replica(&self, doubted: Option<u64>) -> Result<bool> {
        let (digest, receipt) = {
            let Files { found, records, .. } = &*lock(&self.files);
            let Some(state) = found.state() else { return Ok(false) };
            (state.table.digest(), records.receipt_of(state).map(|receipt| receipt.header))
        };
        let Assembler { replica, catalog, .. } = &self.assembler;
        if self.fingerprints().0 == Some(self.fingerprints().1) {
            return Ok(true);
        }
        // Such an upload may have landed late, below the files of a writer that went on without it.
        if self.request.state_dir.is_unanswered(digest) {
            return Ok(false);
        }
        if self
            .assembly
            .headers
            .iter()
            .any(|it| it.digest == Some(digest) && Some(it.node) != doubted)
        {
            return Ok(true);
        }
        match receipt {
            Some(header) => has_state(replica, catalog, header).await,
            // A later state is kept, since damage to it is one reason to restore an earlier one.
            None => has_digest(replica, catalog, self.assembly.header.max, digest, doubted).await,
        }
    }

    /// Also returns the state as it now is on disk.
    pub(crate) async fn put_in_place(
        mut self,
        mode: Mode,
        guard: Guard,
    ) -> Result<(Restored, State)> {
        let (db, now) = (self.request.db.clone(), self.assembler.clock.now());
        let _exclusion = match mode {
            // The caller is the sidecar, or has stopped it.
            Mode::Live => None,
            Mode::Overwrite | Mode::Follow => {
                guard.keep_sidecars_out(&db, &self.request.state_dir)?
            }
        };
        let stamps = self.request.stamps;
        let installing = self.run(move |Files { found, records, draft, scratch }| {
            draft.absorb_commits()?;
            let keep = guard.apply(&db, found)? && records.classify(found) != Existing::Missing;
            if keep {
                found.doubt_stamp(&db)?;
            }
            let keep_wal = !matches!(guard, Guard::Cleared);
            let mut install = Install {
                db: &db,
                scratch,
                draft,
                mode,
                keep,
                keep_wal,
                now,
                stamps,
                settled: None,
            };
            let kept = install.over(found).during(|| format!("install {}", db.display()))?;
            Ok((kept, install.settled))
        });
        let (kept, settled) = installing.await?;
        self.assembler.clock.reach("restore: installed, not yet recorded").await;

        blocking(move || {
            let Self { request, assembly, had_state_dir, .. } = &self;
            let newest = self.assembler.catalog.newest();
            let installed = Installed {
                request,
                assembly,
                mode,
                newest,
                settled,
                had_state_dir: *had_state_dir,
            };
            let reached = Restored { kept, ..self.reached() };
            let Files { draft, records, .. } = &mut *lock(&self.files);
            match self.generation {
                Some(_) => installed.forget_old_file(),
                None => installed.record(draft, records, reached.kept.is_some()),
            }
            Ok((reached, draft.state.clone()))
        })
        .await
    }

    /// Runs file work. If a catch-up finds that the pages it relied on have changed, it restores in
    /// full and tries again.
    async fn run<T: Send + 'static>(
        &mut self,
        step: impl Fn(&mut Files) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        loop {
            let (files, step) = (self.files.clone(), step.clone());
            match retry_while_locked(&self.request, move || step(&mut lock(&files))).await {
                Err(error) if error.has_code(Code::CopyChangedDuringRestore) => {
                    let target = Target::Txid(self.assembly.header.max);
                    let path = self.assembly.path.clone();
                    self.assembly = self.assembler.assemble(&path, target, None).await?;
                    let (files, db) = (self.files.clone(), self.request.db.clone());
                    lock(&files).draft = Draft::new(&self.assembly, None)?;
                    self.request.state_dir.remove_stamp()?;
                    retry_while_locked(&self.request, move || lock(&files).found.doubt_stamp(&db))
                        .await?;
                }
                outcome => return outcome,
            }
        }
    }
}

/// Runs file work off the runtime, again and again while SQLite reports a lock in its way.
async fn retry_while_locked<T: Send + 'static>(
    request: &Request,
    work: impl Fn() -> Result<T> + Clone + Send + 'static,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + LOCK_WAIT;
    loop {
        match blocking(work.clone()).await {
            Err(error) if error.kind == Kind::Unavailable => {
                if tokio::time::Instant::now() >= deadline {
                    return Err(error
                        .during(format!("{} is in use, and was not changed", request.db.display()))
                        .with_code(Code::CopyBusy)
                        .with_hint("end the other transaction on it, and try again"));
                }
                tokio::time::sleep(LOCK_RETRY).await;
            }
            outcome => return outcome,
        }
    }
}
