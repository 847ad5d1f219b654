//! From a listing to a verified state in a temporary file, by another route if one fails.

mod rounds;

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
use crate::fetch::{FetchError, ReadAhead};
use crate::overlay::Overlay;
use crate::point::{self, Target, header_at};
use crate::{Catalog, FileId, FileInfo, Level, PlanId, Replica, total_size};

/// Is told how many bytes have been fetched, and of how many.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

const ATTEMPTS_MAX: usize = 16;
const WRITE_AHEAD_BYTES_MIN: u64 = 16 << 20;
const WRITE_AHEAD_PAUSE: Duration = Duration::from_millis(25);

/// An older state whose pages are at hand.
pub struct Base {
    pub table: PageTable,
    pub hint: Option<Txid>,
    /// Build on it even where no digest can confirm the result, if a file that ends at `hint` still
    /// has this header's time and size.
    pub anchor: Option<Header>,
}

/// A state that has passed every check. Its file lacks the pages that the base supplies.
pub struct Assembly {
    pub path: PathBuf,
    pub file: Arc<File>,
    /// Of the last file.
    pub header: Header,
    pub table: PageTable,
    /// Ascending.
    pub from_base: Vec<Pgno>,
    /// The digests of the states that were passed on the way.
    pub passed: Vec<Header>,
    /// The files of a full restore, and their name.
    pub plan: Vec<FileInfo>,
    pub route: PlanId,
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
    /// The latest listing.
    pub catalog: Catalog,
    received: AtomicU64,
}

/// Has the disk write while the rest is decoded, so that little is left for the final sync.
fn write_ahead(path: PathBuf) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            tokio::time::sleep(WRITE_AHEAD_PAUSE).await;
            let path = path.clone();
            // On a descriptor of its own, so that the final sync hears of a failure too.
            let _ = blocking(move || File::open(path)?.sync_data()).await;
        }
    }))
}

/// Litestream's snapshot may hold commits that its other files lost, and only a digest could tell.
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
        let latest = catalog.latest()?;
        match target {
            Target::Latest => drop(catalog.plan(latest)?),
            Target::Txid(txid) => drop(catalog.plan(txid)?),
            Target::Time(_) => {}
        }
        Ok(Self {
            replica: replica.clone(),
            clock: clock.clone(),
            read_ahead: ReadAhead::wide(replica),
            progress: None,
            durable: false,
            catalog,
            received: AtomicU64::new(0),
        })
    }

    /// How many bytes have been downloaded.
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    pub async fn assemble(
        &mut self,
        path: &Path,
        target: Target,
        mut base: Option<&Base>,
    ) -> Result<Assembly> {
        let mut avoided: Vec<(FileId, Error)> = Vec::new();
        let mut attempts = 0;
        loop {
            let FetchError { error, file } = match self.attempt(path, target, base, &avoided).await
            {
                Ok(Some(assembly)) => return Ok(assembly),
                Ok(None) => {
                    base = None;
                    continue;
                }
                Err(fault) => fault,
            };
            attempts += 1;
            // Errors of planning have a code, and another attempt would only repeat them.
            if attempts == ATTEMPTS_MAX || error.code.is_some() {
                return Err(error);
            }
            match (error.kind, file) {
                (Kind::NotFound, _) => self.catalog = self.replica.list_settled().await?,
                (Kind::Damaged, Some(id)) => {
                    tracing::warn!(%error, "avoiding a damaged file");
                    avoided.push((id, error));
                }
                (Kind::Damaged, None) if base.is_some() => base = None,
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

    /// The files that may be used, the plan among them, and the name of the plan among all.
    async fn plan(
        &self,
        target: Target,
        avoided: &[(FileId, Error)],
    ) -> Result<(Catalog, Vec<FileInfo>, PlanId)> {
        let mut usable = self.catalog.clone();
        let goal = point::resolve(&self.replica, &mut usable, target).await?;
        let route = PlanId::of(&self.replica, &usable.plan(goal)?);
        for (id, _) in avoided {
            usable.remove(*id);
        }
        let plan = usable.plan(goal).map_err(|no_route| match avoided.last() {
            Some((_, cause)) => {
                Error { code: Some(Code::ReplicaDamaged), hint: no_route.hint, ..cause.clone() }
            }
            None => no_route,
        })?;
        Ok((usable, plan, route))
    }

    /// The files of the plan that others could stand in for. When whole files are sound and their
    /// sum is not, nothing says which is wrong.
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

    /// `None` if nothing could confirm a result that was built on the base.
    async fn attempt(
        &self,
        path: &Path,
        target: Target,
        base: Option<&Base>,
        avoided: &[(FileId, Error)],
    ) -> Result<Option<Assembly>, FetchError> {
        let (usable, plan, route) = self.plan(target, avoided).await?;
        let goal = plan[plan.len() - 1].id.max;
        let rounds = match base {
            Some(base) => rounds(&usable, &plan, base.hint),
            None => vec![plan.clone()],
        };
        self.clock.reach("restore: planned").await;

        // A thread of an earlier attempt may still write to the old file.
        files::remove(path)?;
        let file =
            Arc::new(create_group_file(path).during(|| format!("create {}", path.display()))?);
        let large = plan.iter().any(|file| file.size >= WRITE_AHEAD_BYTES_MIN);
        let _writing = (self.durable && large).then(|| write_ahead(path.into()));
        let older = base.map(|base| &base.table);
        let older_pages = older.map(PageTable::pages).unwrap_or_default();
        let mut overlay = Overlay::new(Some(file.clone()), &rounds.concat(), older_pages);
        for (number, round) in rounds.iter().enumerate() {
            if round.is_empty() {
                overlay.aim_at(header_at(&self.replica, &usable, goal).await?)?;
            }
            self.fetch(&mut overlay, round).await?;
            let mut header = overlay.headers()[0];
            if header.digest.is_none() {
                refuse_without_snapshot(avoided)?;
                if let Some(base) = base
                    && !self.is_anchored(&usable, base, &plan).await?
                {
                    return Ok(None);
                }
                // The anchor may be a snapshot that is younger than the first file of its TXID.
                let anchor = base.and_then(|base| base.anchor).filter(|it| it.max == goal);
                header.time = anchor.map_or(header.time, |anchor| anchor.time);
            }
            let last = number + 1 == rounds.len();
            let table = match overlay.complete(older.filter(|_| !last)) {
                Err(_) if !last && header.digest.is_some() => continue,
                table => table?,
            };
            let pages = table.pages().pages(table.page_size());
            let from_base = pages.filter(|&page| !overlay.has(page)).collect();
            let (passed, avoided) = (overlay.headers().to_vec(), avoided.to_vec());
            return Ok(Some(Assembly {
                path: path.into(),
                file,
                header,
                table,
                from_base,
                passed,
                plan,
                route,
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

    async fn is_anchored(&self, usable: &Catalog, base: &Base, plan: &[FileInfo]) -> Result<bool> {
        let (image, goal) = (plan[0], plan[plan.len() - 1].id.max);
        let Some(anchor) = base.anchor else { return Ok(false) };
        if onward(usable, Some(anchor.max), goal).is_none() {
            return Ok(false);
        }
        // A later snapshot may hold commits that the files before it lost. Its listed time may be
        // only that of its upload.
        if image.id.level == Level::SNAPSHOT
            && image.time > anchor.time
            && self.replica.header(image.id).await?.is_none_or(|it| it.time > anchor.time)
        {
            return Ok(false);
        }
        for file in usable.ending_at(anchor.max) {
            let header = self.replica.header(file.id).await?;
            if header.is_some_and(|it| (it.time, it.commit) == (anchor.time, anchor.commit)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
