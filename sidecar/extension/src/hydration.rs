//! A local copy of the database, which reads use in place of the replica.
//!
//! It is built and brought up to date as a restore would do it, with every check. Nothing about it is
//! taken on trust: a file that was left behind is hashed, and supplies only the pages that are right.
//! So it needs no journal and no fsync. One that is not as it was left may be somebody's database, and
//! is moved aside.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use base::clock::{SystemClock, blocking};
use base::lock::FileLock;
use base::paths::{companion, parent};
use base::sys::fs::{FileExt, Inode, set_mode};
use base::{Context, Error, PageCount, Result, files};
use engine::restore::{Scratch, store_kept_copy};
use jiff::Timestamp;
use ltx::Header;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use replica::assemble::{Assembler, Assembly, OlderState};
use replica::point::Target;

use crate::options::CopyPlace;
use crate::snapshot::Snapshot;

/// Has the TXID in decimal, as Litestream's does.
const META: &str = ".meta";
/// Has the header of the state, with the file's digest unless that is being written. Its lock is that
/// of the file.
const ORIGIN: &str = ".origin";
const WHOLE: u32 = 1000;

pub struct Status {
    pub path: PathBuf,
    /// Of [`WHOLE`].
    done: AtomicU32,
}

pub struct Hydrator {
    pub status: Arc<Status>,
    /// `None` for a temporary copy, which is in the scratch folder.
    origin: Option<Arc<FileLock>>,
    scratch: Scratch,
    /// `None` until the file has been looked at, and after a failure to change it.
    copy: Option<(Arc<File>, OlderState)>,
}

impl Status {
    pub fn percent(&self) -> f64 {
        f64::from(self.done.load(Ordering::Relaxed)) * 100.0 / f64::from(WHOLE)
    }
}

impl Hydrator {
    /// A path that another process or replica is using gives a temporary copy beside it.
    pub fn claim(place: &CopyPlace) -> Result<Self> {
        let (folder, wanted) = match place {
            CopyPlace::Temporary => (std::env::temp_dir(), None),
            CopyPlace::At(path) => (parent(path).into(), Some(path)),
        };
        let scratch = Scratch::create(&folder)?;
        let origin =
            wanted.map(|path| lock(path).during(|| "hydration_path")).transpose()?.flatten();
        let path = match wanted.filter(|_| origin.is_some()) {
            Some(path) => path.clone(),
            None => scratch.path("hydration.db")?,
        };
        let status = Arc::new(Status { path, done: AtomicU32::new(0) });
        Ok(Self { status, origin: origin.map(Arc::new), scratch, copy: None })
    }

    /// Gives the snapshot its copy.
    pub async fn bring_to(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (path, origin) = (self.status.path.clone(), self.origin.clone());
        let wanted = snapshot.reader.header();
        if self.copy.is_none() {
            let (path, origin) = (path.clone(), origin.clone());
            self.copy = blocking(move || left_behind(&path, origin?.file())).await;
        }

        let (target, status) = (Target::Txid(snapshot.txid()), self.status.clone());
        let mut assembler =
            Assembler::start(&snapshot.state.replica, &SystemClock::shared(), target).await?;
        assembler.progress = Some(Arc::new(move |done, total| {
            let share = done.saturating_mul((WHOLE - 1).into()) / total.max(done).max(1);
            status.done.fetch_max(share as u32, Ordering::Relaxed);
        }));
        let (draft, older) = (self.scratch.path("draft")?, self.copy.as_ref().map(|it| &it.1));
        let older = older.filter(|it| it.table.page_size() == wanted.page_size);
        let assembly = assembler.assemble(&draft, target, older).await?;
        if (assembly.header.digest, assembly.header.commit) != (wanted.digest, wanted.commit) {
            return Err(Error::failed(format!("another history has replaced TXID {}", wanted.max)));
        }

        let (header, table) = (assembly.header, assembly.table.clone());
        let old = self.copy.take().map(|(file, _)| file);
        let file = blocking(move || {
            install(assembly, old, &path, origin.as_deref())
                .during(|| format!("write {}", path.display()))
        })
        .await?;
        snapshot.copy.get_or_init(|| (file.clone(), table.clone()));
        let older =
            OlderState { table, hint: Some(header.max), origin: Some(header), lacking: Vec::new() };
        self.copy = Some((file, older));
        self.status.done.store(WHOLE, Ordering::Relaxed);
        Ok(())
    }
}

/// `None` if the path is in use.
fn lock(path: &Path) -> Result<Option<FileLock>> {
    let meta = companion(path, META);
    let has_content = |path: &Path| fs::metadata(path).is_ok_and(|it| it.len() > 0);
    let has_commits = ["-wal", "-journal"].iter().any(|it| has_content(&companion(path, it)));
    let has_txid = || fs::read_to_string(&meta).is_ok_and(|it| it.trim().parse::<u64>().is_ok());
    if path.is_dir() || has_commits || ((has_content(path) || has_content(&meta)) && !has_txid()) {
        return Err(Error::refused(format!("{} is not a hydrated copy", path.display()))
            .with_hint("choose a path that is free"));
    }
    let lock = FileLock::try_take(&companion(path, ORIGIN))?;
    if lock.is_none() {
        tracing::debug!(path = %path.display(), "the hydrated copy is in use; making a temporary one");
    } else if !meta.exists() {
        files::replace_durably(&meta, b"0\n")?;
    }
    Ok(lock)
}

/// What the file holds, if it is the copy that `origin` speaks of.
fn left_behind(path: &Path, origin: &File) -> Option<(Arc<File>, OlderState)> {
    let mut bytes = [0; Header::BYTES];
    origin.read_exact_at(&mut bytes, 0).ok()?;
    let noted = Header::parse(&bytes).ok()?;
    let size = noted.page_size;
    let file = File::options().read(true).write(true).open(path).ok()?;
    let pages = PageCount((file.metadata().ok()?.len() / u64::from(size.get())).try_into().ok()?);
    let (mut table, mut content) = (PageTable::new(size), vec![0; size.bytes()]);
    table.resize(pages);
    for page in pages.pages(size) {
        file.read_exact_at(&mut content, size.offset_of(page)).ok()?;
        table.set(page, PageHash::of(page, &content));
    }
    let is_ours = noted.digest.is_none_or(|digest| digest == table.digest());
    let origin = noted.digest.and(Some(noted));
    let older = OlderState { table, hint: Some(noted.max), origin, lacking: Vec::new() };
    is_ours.then(|| (Arc::new(file), older))
}

/// Moves a whole database to `path`, or writes the pages that were fetched into the `old` file.
fn install(
    assembly: Assembly,
    old: Option<Arc<File>>,
    path: &Path,
    origin: Option<&FileLock>,
) -> Result<Arc<File>> {
    let Assembly { header, table, .. } = &assembly;
    let size = header.page_size;
    let note = |digest| {
        origin.map_or(Ok(()), |it| {
            it.file().write_all_at(&Header { digest, ..*header }.to_bytes(), 0)
        })
    };
    let found = fs::metadata(path).ok().filter(|it| it.len() > 0).map(|it| Inode::of(&it));
    let own = old.as_ref().map(|file| file.metadata()).transpose()?.map(|it| Inode::of(&it));
    if found.is_some() && found == own {
        note(None)?;
    } else if found.is_some() && origin.is_some() && assembly.fetched.is_none() {
        let kept = store_kept_copy(path, path, "", Timestamp::now())?;
        tracing::warn!(
            "{} was not as hydration left it, and is kept as {}",
            path.display(),
            kept.display()
        );
    }
    let file = match assembly.fetched.as_ref().zip(old) {
        Some((pages, file)) => {
            let mut content = vec![0; size.bytes()];
            for &page in pages {
                assembly.file.read_exact_at(&mut content, size.offset_of(page))?;
                file.write_all_at(&content, size.offset_of(page))?;
            }
            file
        }
        None => {
            set_mode(&assembly.path, 0o600)?;
            fs::rename(&assembly.path, path)?;
            assembly.file.clone()
        }
    };
    file.set_len(header.commit.bytes(size))?;
    note(Some(table.digest()))?;
    if origin.is_some() {
        files::replace(&companion(path, META), format!("{}\n", header.max.get()).as_bytes())?;
    }
    Ok(file)
}
