//! Building a verified state in a local file. If a file of the plan is damaged or gone, another
//! plan is tried.

mod rounds;
mod singly;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::sys::access::create_group_file;
use base::{Code, Context, Error, Kind, Pgno, Result, Txid, files};
use ltx::Header;
use ltx::page_table::PageTable;
use tokio_util::task::AbortOnDropHandle;

use self::rounds::{onward, rounds};
use crate::encryption::was_rewritten;
use crate::fetch::{FetchError, ReadAhead};
use crate::overlay::Overlay;
use crate::point::{self, Target, header_at};
use crate::timeline::State;
use crate::{Catalog, FileId, FileInfo, Level, PlanId, Replica, total_size};

/// Is told how many bytes have been fetched, and of how many.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

const ATTEMPTS_MAX: usize = 16;
const EARLY_FLUSH_BYTES_MIN: u64 = 16 << 20;
const EARLY_FLUSH_PAUSE: Duration = Duration::from_millis(25);

/// An older state whose pages the caller has, so that they need not be fetched.
pub struct OlderState {
    pub table: PageTable,
    /// The TXID that it is believed to be at. A wrong one costs only time.
    pub hint: Option<Txid>,
    /// The header that it was restored with. Litestream's files have no digest to confirm a result,
    /// so there it is built on only if the replica still has a file with this time and size.
    pub origin: Option<Header>,
    /// The ascending pages of `table` that the caller no longer has.
    pub lacking: Vec<Pgno>,
}

/// A state that has passed every check. Its file lacks the pages that the older state supplies.
pub struct Assembly {
    pub path: PathBuf,
    pub file: Arc<File>,
    /// Of the last file.
    pub header: Header,
    pub table: PageTable,
    /// The pages that the file has, ascending. `None` if it has all.
    pub fetched: Option<Vec<Pgno>>,
    /// Of every file that was read, newest first.
    pub headers: Vec<Header>,
    /// The files of a full restore.
    pub plan: Vec<FileInfo>,
    /// Of the plan that the replica offered, before any file was avoided.
    pub plan_id: PlanId,
    /// The files that could not be used, and why.
    pub avoided: Vec<(FileId, Error)>,
}

pub struct Assembler {
    pub replica: Replica,
    pub clock: SharedClock,
    pub read_ahead: ReadAhead,
    pub progress: Option<Progress>,
    /// Whether the file will be synced and renamed, and not merely read.
    pub durable: bool,
    /// A prefix under which later replicas have copies of this one's files. A file that is deleted
    /// during the restore is read on from there.
    pub successors: Option<String>,
    /// The latest listing.
    pub catalog: Catalog,
    received: AtomicU64,
}

/// Flushes the file while the rest is decoded, so that little is left for the final fsync.
pub fn flush_meanwhile(path: PathBuf) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            tokio::time::sleep(EARLY_FLUSH_PAUSE).await;
            let path = path.clone();
            // Linux reports a failed write once per descriptor, so this must not use the final one.
            let _ = blocking(move || File::open(path)?.sync_data()).await;
        }
    }))
}

/// Litestream's snapshot may hold commits that its older files missed. With no digest to prove the
/// result, those files cannot stand in for a damaged snapshot.
fn refuse_without_snapshot(avoided: &[(FileId, Error)]) -> Result<()> {
    let Some((_, cause)) = avoided.iter().find(|(id, _)| id.level == Level::SNAPSHOT) else {
        return Ok(());
    };
    Err(cause.clone().with_code(Code::ReplicaDamaged).with_hint(
        "move that snapshot out of the replica to restore from the older files, which may lack commits that it held",
    ))
}

impl Assembler {
    /// Lists the replica, and fails if that shows no way to the target.
    pub async fn start(replica: &Replica, clock: &SharedClock, target: Target) -> Result<Self> {
        let catalog = replica.list_settled().await?;
        match target {
            Target::Latest => drop(catalog.plan(replica.latest(&catalog)?)?),
            Target::Txid(txid) => drop(catalog.latest().and_then(|_| catalog.plan(txid))?),
            Target::Time(_) => drop(replica.latest(&catalog)?),
        }
        Ok(Self::new(replica, clock, catalog))
    }

    pub fn new(replica: &Replica, clock: &SharedClock, catalog: Catalog) -> Self {
        Self {
            replica: replica.clone(),
            clock: clock.clone(),
            read_ahead: ReadAhead::wide(replica),
            progress: None,
            durable: false,
            successors: None,
            catalog,
            received: AtomicU64::new(0),
        }
    }

    /// How many bytes have been downloaded.
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    pub async fn assemble(
        &mut self,
        path: &Path,
        target: Target,
        mut older: Option<&OlderState>,
    ) -> Result<Assembly> {
        let mut avoided: Vec<(FileId, Error)> = Vec::new();
        let mut attempts = 0;
        loop {
            let FetchError { error, file } = match self.attempt(path, target, older, &avoided).await
            {
                Ok(Some(assembly)) => return Ok(assembly),
                Ok(None) => {
                    older = None;
                    continue;
                }
                Err(fault) => fault,
            };
            attempts += 1;
            // An error with a code comes from planning or from the store, and would only recur.
            if attempts == ATTEMPTS_MAX || error.code.is_some() {
                return Err(error);
            }
            let suspect = file.filter(|_| error.kind == Kind::Damaged);
            let is_stale = match suspect.and_then(|id| self.catalog.get(id)) {
                Some(&listed) => was_rewritten(&self.replica, &[listed]).await?,
                None => false,
            };
            match (if is_stale { Kind::NotFound } else { error.kind }, file) {
                (Kind::NotFound, _) => self.catalog = self.replica.list_settled().await?,
                (Kind::Damaged, Some(id)) => {
                    tracing::warn!(%error, "avoiding a damaged file");
                    avoided.push((id, error));
                }
                (Kind::Damaged, None) if older.is_some() => older = None,
                (Kind::Damaged, None) => {
                    let suspects = self.replaceable(target, &avoided).await?;
                    if suspects.is_empty() {
                        return Err(error);
                    }
                    tracing::warn!(%error, "trying other files");
                    avoided.extend(suspects.into_iter().map(|id| (id, error.clone())));
                }
                _ => return Err(error),
            }
        }
    }

    /// The catalog without the avoided files, the plan in it, and the id of the plan with them.
    async fn plan(
        &self,
        target: Target,
        avoided: &[(FileId, Error)],
    ) -> Result<(Catalog, Vec<FileInfo>, PlanId)> {
        let mut usable = self.catalog.clone();
        let goal = point::resolve(&self.replica, &mut usable, target).await?;
        let plan_id = PlanId::of(&self.replica, &usable.plan(goal)?);
        for (id, _) in avoided {
            usable.remove(*id);
        }
        let plan = usable.plan(goal).map_err(|no_plan| match avoided.last() {
            Some((_, cause)) => {
                Error { code: Some(Code::ReplicaDamaged), hint: no_plan.hint, ..cause.clone() }
            }
            None => no_plan,
        })?;
        Ok((usable, plan, plan_id))
    }

    /// The files of the plan that others could replace. When every checksum is right and the digest
    /// is wrong, any of them may be the cause.
    async fn replaceable(
        &self,
        target: Target,
        avoided: &[(FileId, Error)],
    ) -> Result<Vec<FileId>> {
        let (mut usable, plan, _) = self.plan(target, avoided).await?;
        let goal = plan[plan.len() - 1].id.max;
        let replaceable = plan.into_iter().filter(|&file| {
            usable.remove(file.id);
            usable.plan(goal).inspect_err(|_| usable.insert(file)).is_ok()
        });
        Ok(replaceable.map(|file| file.id).collect())
    }

    /// `None` if nothing could confirm a result that was built on the older state.
    async fn attempt(
        &self,
        path: &Path,
        target: Target,
        older: Option<&OlderState>,
        avoided: &[(FileId, Error)],
    ) -> Result<Option<Assembly>, FetchError> {
        let (usable, plan, plan_id) = self.plan(target, avoided).await?;
        let goal = plan[plan.len() - 1].id.max;
        let rounds = match older {
            Some(older) => rounds(&usable, &plan, older.hint),
            None => vec![plan.clone()],
        };
        self.clock.reach("restore: planned").await;

        // A thread of an earlier attempt may still write to the old file.
        files::remove(path)?;
        let file =
            Arc::new(create_group_file(path).during(|| format!("create {}", path.display()))?);
        let large = plan.iter().any(|file| file.size >= EARLY_FLUSH_BYTES_MIN);
        let _writing = (self.durable && large).then(|| flush_meanwhile(path.into()));
        let older_table = older.map(|older| &older.table);
        let older_pages = older_table.map(PageTable::pages).unwrap_or_default();
        let mut overlay = Overlay::new(Some(file.clone()), &rounds.concat(), older_pages);
        overlay.successors = self.successors.clone();
        for (number, round) in rounds.iter().enumerate() {
            if round.is_empty() {
                overlay.set_target(header_at(&self.replica, &usable, goal).await?)?;
            }
            self.fetch(&mut overlay, round).await?;
            let mut header = overlay.headers()[0];
            if header.digest.is_none() {
                refuse_without_snapshot(avoided)?;
                if let Some(older) = older
                    && !self.has_origin(&usable, older, &plan).await?
                {
                    return Ok(None);
                }
                // The state may have come from a snapshot, whose time is later than that of the
                // level 0 file of the same TXID. The next comparison needs that later time.
                let origin = older.and_then(|older| older.origin).filter(|it| it.max == goal);
                header.time = origin.map_or(header.time, |origin| origin.time);
            }
            let last = number + 1 == rounds.len();
            let table = match overlay.complete(older_table.filter(|_| !last)) {
                Err(_) if !last && header.digest.is_some() => continue,
                table => table?,
            };
            let mut fetched = (!last).then(|| overlay.pages().collect::<Vec<_>>());
            if let Some((fetched, older)) = fetched.as_mut().zip(older) {
                let is_missing = |&page: &Pgno| table.pages().holds(page) && !overlay.has(page);
                let missing: Vec<_> = older.lacking.iter().copied().filter(is_missing).collect();
                let state = State {
                    replica: self.replica.clone(),
                    txid: goal,
                    plan: plan.clone(),
                    before: None,
                };
                match singly::fetch(state, &missing, &table, &file).await {
                    Err(error) if error.kind == Kind::Unavailable => return Err(error.into()),
                    Err(_) => return Ok(None),
                    Ok(()) => fetched.extend(missing),
                }
                fetched.sort();
            }
            let (headers, avoided) = (overlay.headers().to_vec(), avoided.to_vec());
            return Ok(Some(Assembly {
                path: path.into(),
                file,
                header,
                table,
                fetched,
                headers,
                plan,
                plan_id,
                avoided,
            }));
        }
        unreachable!("the last round returns")
    }

    async fn fetch(&self, overlay: &mut Overlay, files: &[FileInfo]) -> Result<(), FetchError> {
        let before = self.received.load(Ordering::Relaxed);
        let total = before.saturating_add(total_size(files));
        let report = |bytes| {
            self.received.store(before + bytes, Ordering::Relaxed);
            if let Some(progress) = &self.progress {
                progress(before + bytes, total);
            }
        };
        overlay.add(&self.replica, files, self.read_ahead, &report).await
    }

    /// Whether the older state is still a state of the replica, by the header it was restored with.
    async fn has_origin(
        &self,
        usable: &Catalog,
        older: &OlderState,
        plan: &[FileInfo],
    ) -> Result<bool> {
        let (image, goal) = (plan[0], plan[plan.len() - 1].id.max);
        let Some(origin) = older.origin else { return Ok(false) };
        if onward(usable, Some(origin.max), goal).is_none() {
            return Ok(false);
        }
        // A later snapshot may hold commits that the files before it missed. S3 lists the time of
        // the upload, so the header decides.
        if image.id.level == Level::SNAPSHOT
            && image.time > origin.time
            && self.replica.header(image.id).await?.is_none_or(|it| it.time > origin.time)
        {
            return Ok(false);
        }
        for file in usable.ending_at(origin.max) {
            let header = self.replica.header(file.id).await?;
            if header.is_some_and(|it| (it.time, it.commit) == (origin.time, origin.commit)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
