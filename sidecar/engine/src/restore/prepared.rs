//! A restore in two halves: everything that can fail for the replica's sake, then the change.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use base::clock::{SharedClock, blocking};
use base::{Code, Context, Result};
use ltx::Header;
use ltx::digest::Digest;
use replica::Replica;

use super::assemble::{Assembler, Assembly, Base};
use super::draft::Draft;
use super::install::{Install, Manner};
use super::integrity::{Finding, Integrity, examine};
use super::local::{Existing, Found, Known, State};
use super::point::{header_at, is_about_one_file};
use super::scratch::{Scratch, follow_links, parent};
use super::{Reached, Request, Target, patiently};
use crate::state_dir::Receipt;
use crate::state_dir::SavedTable;

/// Whether the old copy is to be kept, and where.
#[derive(Clone)]
pub struct Keep {
    /// A free name on the copy's file system.
    pub path: PathBuf,
    /// Asked about the copy as it is at the moment when it is replaced. One that was altered after
    /// [`prepare`] looked at it is kept unasked, since the caller cannot have judged that.
    pub when: Arc<dyn Fn(Existing) -> bool + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Installed {
    /// Whether the old copy is now at [`Keep::path`].
    pub kept: bool,
}

/// A verified state that is not yet installed. Dropping it leaves no trace.
pub struct Prepared {
    request: Request,
    assembler: Assembler,
    assembly: Assembly,
    existing: Existing,
    work: Arc<Mutex<Work>>,
    scratch: Arc<Scratch>,
}

/// What the threads that do file work share with [`Prepared`].
struct Work {
    found: Found,
    /// The fingerprint of the copy when the restore began.
    first_seen: Option<Digest>,
    known: Known,
    draft: Draft,
}

/// Builds the target beside `request.db`. Nothing that exists is changed.
pub async fn prepare(replica: &Replica, request: Request, clock: &SharedClock) -> Result<Prepared> {
    let assembler = Assembler::start(replica, clock, request.target).await?;
    Prepared::new(assembler, request, Manner::Careful, None).await
}

impl Prepared {
    /// `installed` is what an earlier round of following left.
    pub(super) async fn new(
        mut assembler: Assembler,
        mut request: Request,
        manner: Manner,
        installed: Option<State>,
    ) -> Result<Self> {
        request.db = follow_links(&request.db)?;
        assembler.progress = request.progress.clone();
        if let Some(requests) = request.parallelism {
            assembler.read_ahead.requests = requests.max(1);
        }
        let (db, state_dir) = (request.db.clone(), request.state_dir.clone());
        let (found, mut known, scratch) = patiently(&request.db, move || {
            let found = Found::look(&db, installed.as_ref())?;
            Ok((found, Known::load(&state_dir), Scratch::create(parent(&db))?))
        })
        .await?;

        assembler.durable = found.state().is_none();
        let base = base(&found, &known, &request, manner);
        let assembly = assembler.assemble(&scratch, request.target, base.as_ref()).await?;
        let draft = Draft::new(&assembly, found.state().map(|it| (it, known.receipt_of(it))))?;

        let digest_of = |header: &Header| Some((header.max, header.digest?));
        known.replicated.extend(assembly.passed.iter().filter_map(digest_of));
        if let (Existing::Altered, Some(hint)) = (known.judge(&found), request.hint) {
            match header_at(&assembler.replica, &assembler.catalog, hint).await {
                Err(error) if is_about_one_file(&error) => {}
                header => known.replicated.extend(digest_of(&header?)),
            }
        }
        let existing = known.judge(&found);
        assembler.clock.reach("restore: prepared").await;
        let first_seen = found.state().map(State::fingerprint);
        let work = Arc::new(Mutex::new(Work { found, first_seen, known, draft }));
        Ok(Self { request, assembler, assembly, existing, work, scratch: Arc::new(scratch) })
    }

    /// Of the copy as it was found, and of the state that is to replace it.
    pub(super) fn fingerprints(&self) -> (Option<Digest>, Digest) {
        let work = lock(&self.work);
        (work.first_seen, work.draft.state.fingerprint())
    }

    pub fn reached(&self) -> Reached {
        let Header { max: txid, time, .. } = self.assembly.header;
        Reached {
            txid,
            time,
            digest: self.assembly.table.digest(),
            newest: self.assembler.catalog.newest().unwrap_or(txid),
            bytes: self.assembler.received.load(Ordering::Relaxed),
        }
    }

    /// What the copy was when the restore began.
    pub fn existing(&self) -> Existing {
        self.existing
    }

    /// The state as a temporary database. The caller may read it and commit to it through SQLite,
    /// and must close it before installing. Its journal mode cannot change, nor its WAL be emptied.
    ///
    /// After a catch-up this copies the whole database, which installing alone does not.
    pub async fn database(&mut self) -> Result<PathBuf> {
        let db = self.request.db.clone();
        self.run(move |work, _| {
            work.draft.fill(&db)?;
            work.draft.lend().during(|| "open the restored database")?;
            Ok(work.draft.path.clone())
        })
        .await
    }

    /// Fails unless SQLite finds the state sound.
    pub async fn check_integrity(&mut self, depth: Integrity) -> Result<()> {
        match self.examine(depth).await? {
            Finding::Sound => Ok(()),
            Finding::Damaged(error) | Finding::Unknown(error) => Err(error),
        }
    }

    /// Fails if SQLite finds damage. It passes a schema that only the application can check.
    pub async fn refuse_damage(&mut self) -> Result<()> {
        match self.examine(Integrity::Full).await? {
            Finding::Sound => {}
            Finding::Unknown(error) => tracing::warn!(%error, "restoring without that check"),
            Finding::Damaged(error) => return Err(error),
        }
        Ok(())
    }

    async fn examine(&mut self, depth: Integrity) -> Result<Finding> {
        let db = self.request.db.clone();
        self.run(move |work, _| {
            work.draft.fill(&db)?;
            examine(&work.draft.path, depth)
        })
        .await
    }

    /// Makes the copy the restored state, durably. A connection that is open on it sees the old
    /// state or the new. No replicator may be attached.
    pub async fn install(self, keep: Keep) -> Result<Installed> {
        Ok(self.put_in_place(Manner::Careful, Some(keep)).await?.0)
    }

    /// Installs, keeping nothing. A file that is not a database in WAL mode is simply replaced.
    pub async fn overwrite(self) -> Result<()> {
        self.put_in_place(Manner::Overwrite, None).await.map(drop)
    }

    pub(super) async fn put_in_place(
        mut self,
        manner: Manner,
        keep: Option<Keep>,
    ) -> Result<(Installed, State)> {
        let db = self.request.db.clone();
        let installing = self.run(move |Work { found, first_seen, known, draft }, scratch| {
            draft.take_back()?;
            found.refresh(&db)?;
            let existing = known.judge(found);
            let is_unjudged = existing == Existing::Altered
                && found.state().map(State::fingerprint) != *first_seen;
            let keep = keep.as_ref().filter(|keep| {
                is_unjudged || (existing != Existing::Missing && (keep.when)(existing))
            });
            let keep = keep.map(|keep| keep.path.as_path());
            let install = Install { db: &db, scratch, draft, manner, keep };
            install.over(found).during(|| format!("install {}", db.display()))?;
            Ok(Installed { kept: keep.is_some() })
        });
        let installed = installing.await?;
        self.assembler.clock.reach("restore: installed, not yet recorded").await;

        blocking(move || {
            // These are caches, and the database is already in place.
            if let Err(error) = self.remember(manner) {
                tracing::warn!(%error, "the next restore or upload may move the whole database");
            }
            let state = lock(&self.work).draft.state.clone();
            Ok((installed, state))
        })
        .await
    }

    fn remember(&self, manner: Manner) -> Result<()> {
        let (Request { remember: true, state_dir, .. }, assembly) = (&self.request, &self.assembly)
        else {
            return self.request.state_dir.discard_receipt();
        };
        let draft = &mut lock(&self.work).draft;
        let receipt = Receipt {
            header: Header { digest: Some(assembly.table.digest()), ..assembly.header },
            route: assembly.route,
            sound: assembly.avoided.is_empty(),
            fingerprint: draft.state.fingerprint(),
            originals: std::mem::take(&mut draft.originals),
        };
        state_dir.save_receipt(&receipt)?;
        if manner == Manner::Follow {
            return Ok(());
        }
        state_dir.clear_overtaken();
        state_dir.remove_litestream_cache()?;
        let saved = SavedTable { txid: assembly.header.max, table: assembly.table.clone() };
        state_dir.save_table(&saved).map(drop)
    }

    /// Runs file work. If the copy has changed under a catch-up, it restores in full and tries again.
    async fn run<T: Send + 'static>(
        &mut self,
        step: impl Fn(&mut Work, &Scratch) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        loop {
            let (work, scratch, step) = (self.work.clone(), self.scratch.clone(), step.clone());
            match patiently(&self.request.db, move || step(&mut lock(&work), &scratch)).await {
                Err(error) if error.has_code(Code::CopyChangedDuringRestore) => {
                    let target = Target::Txid(self.assembly.header.max);
                    self.assembly = self.assembler.assemble(&self.scratch, target, None).await?;
                    lock(&self.work).draft = Draft::new(&self.assembly, None)?;
                }
                outcome => return outcome,
            }
        }
    }
}

fn lock(work: &Mutex<Work>) -> MutexGuard<'_, Work> {
    work.lock().expect("a panic ends the restore")
}

/// The copy as a state of the replica, and the best guess at which.
fn base(found: &Found, known: &Known, request: &Request, manner: Manner) -> Option<Base> {
    let state = found.state()?;
    let mut table = state.table.clone();
    let receipt = known.receipt_of(state);
    if let Some(receipt) = receipt {
        receipt.undo_differences(&mut table);
    }
    let hint = match known.judge(found) {
        Existing::Restored(txid) | Existing::Replicated(txid) => Some(txid),
        Existing::Altered => request.hint.or(known.replicated.first().map(|saved| saved.0)),
        Existing::Missing | Existing::Unreadable => return None,
    };
    let anchor = receipt.filter(|_| manner == Manner::Follow).map(|receipt| receipt.header);
    Some(Base { table, hint, anchor })
}
