//! A database followed without a break.
//!
//! One rule makes it sound: the read transaction that we hold began before our last look at the
//! WAL index. The WAL can then restart only over frames that the look covered, so new salts mean
//! "go on from the first frame". Whatever else happens is an error, after which the owner attaches
//! again and compares every page.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base::{Context, Error, Kind, PageCount, PageSize, Pgno, Result};

use super::descriptors::{Company, Held};
use super::dirty::Dirty;
use super::read_lock::{Database, Link, ReadLock};
use super::view::{InWal, View};
use crate::wal::{Frames, Index, WalPosition, frame_bytes};
use base::sys::fs::{FileIdentity, Inode};

/// A writer is between the index's two copies for nanoseconds, unless it is descheduled there.
const TORN_INDEX_SPINS: u32 = 20;
const TORN_INDEX_WAITS: u32 = 200;

pub struct Source {
    // Dropped before `database`, which closes it.
    shm: Arc<File>,
    shm_inode: Inode,
    shm_path: PathBuf,
    wal: Arc<File>,
    /// As the user named it: a symbolic link may come to name another file.
    named: PathBuf,
    read_lock: Arc<ReadLock>,
    pub(super) database: Database,
    page_size: PageSize,
    pages: PageCount,
    last: WalStatus,
    /// Whether `last` was taken under the present read_lock alone.
    last_under_lock: bool,
    latest: Arc<BTreeMap<Pgno, Frames>>,
    dirty: Dirty,
    frames_seen: u64,
    /// Why continuity was lost.
    lost: Option<Error>,
    /// Whether that was because something other than SQLite wrote the file.
    pub was_overwritten: bool,
    pub file: FileIdentity,
}

/// The WAL index and the database file at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WalStatus {
    pub index: Index,
    file: FileStamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FileStamp {
    len: u64,
    modified: (i64, i64),
}

impl WalStatus {
    /// Whether no more than `frames` were appended since, and nothing else happened.
    pub fn is_near(&self, earlier: &Self, frames: u32) -> bool {
        let (now, then) = (&self.index, &earlier.index);
        (self.file, now.salts) == (earlier.file, then.salts)
            && now.committed.since(then.committed) <= frames
    }

    /// Whether the database file changed although no checkpoint ran, as under `cp` onto it.
    fn shows_overwrite_since(&self, earlier: &Self) -> bool {
        let (now, then) = (&self.index, &earlier.index);
        let no_checkpoint = now.salts != then.salts
            || (now.backfilled, now.backfill_goal) == (then.backfilled, then.backfill_goal);
        self.file != earlier.file && then.backfill_goal <= then.backfilled && no_checkpoint
    }
}

impl Source {
    /// Switches an existing database to WAL mode and takes the read lock.
    pub fn attach(db: &Path, busy_timeout: Duration) -> Result<Self> {
        let attach = || {
            let path = fs::canonicalize(db).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Error::not_found("the database does not exist"),
                _ => error.into(),
            })?;
            if !path.is_file() {
                return Err(Error::failed("it is not a regular file"));
            }
            // Attaching would write a first page into a file that a restore or `cp` is about to fill.
            if path.metadata()?.len() == 0 {
                return Err(Error::not_found("the database is an empty file"));
            }
            let held = Arc::new(Held::open(&path, Company::Registered)?);
            let database = Database { path, held, busy_timeout };
            let link = database.connect()?;
            let mode: String =
                link.connection
                    .pragma_update_and_check(None, "journal_mode", "wal", |row| row.get(0))?;
            if mode != "wal" {
                return Err(Error::failed(format!(
                    "SQLite cannot use WAL mode here, and stays in mode {mode}"
                )));
            }
            Self::on(db, database, ReadLock::begin(link.without_cache()?)?)
        };
        let explain = |error: Error| {
            match error.kind {
            Kind::Unavailable => error.with_hint(
                "if this lasts, the application may use locking_mode=EXCLUSIVE, which shuts out any sidecar",
            ),
            _ => error,
        }
        };
        attach().map_err(explain).during(|| format!("open {}", db.display()))
    }

    fn on(named: &Path, database: Database, read_lock: Arc<ReadLock>) -> Result<Self> {
        super::permissions::share_companions(&database.path);
        let (page_size, pages) = read_lock.shape()?;
        let shm_path = database.sibling("-shm");
        let shm = database.held.shm(&shm_path)?;
        let shm_inode = Inode::of(&shm.metadata()?);
        let wal = Arc::new(File::open(database.sibling("-wal"))?);
        let now = steady_status(&shm, named, database.held.inode())?;
        let file = FileIdentity::of(&database.held.db().metadata()?);
        let mut source = Self {
            shm,
            shm_inode,
            shm_path,
            wal,
            named: named.to_owned(),
            read_lock,
            database,
            page_size,
            pages,
            last: now,
            last_under_lock: true,
            latest: Arc::default(),
            dirty: Dirty::default(),
            frames_seen: 0,
            lost: None,
            was_overwritten: false,
            file,
        };
        source.check_shm()?;
        source.advance(now, now.index.backfilled)?;
        source.take_changes();
        Ok(source)
    }

    /// A look that takes a few microseconds and never waits. `None` calls for a capture, which
    /// either waits for the writer or says what is wrong.
    pub fn wal_status(&self) -> Option<WalStatus> {
        self.check_shm().ok().filter(|()| self.lost.is_none())?;
        wal_status(&self.shm, &self.named, self.database.held.inode()).ok()?
    }

    /// What the last capture saw.
    pub fn captured(&self) -> &WalStatus {
        &self.last
    }

    /// Notes every commit published so far. After an error the source is of no more use.
    pub fn capture(&mut self) -> Result<()> {
        if let Some(error) = &self.lost {
            return Err(error.clone());
        }
        self.catch_up().inspect_err(|error| self.lost = Some(error.clone()))
    }

    fn catch_up(&mut self) -> Result<()> {
        let now = steady_status(&self.shm, &self.named, self.database.held.inode())?;
        self.was_overwritten = self.last_under_lock && now.shows_overwrite_since(&self.last);
        self.check_shm()?;
        if self.was_overwritten {
            return Err(Error::unavailable("the database file was written from outside SQLite"));
        }
        let before = self.last.index;
        if now.index.salts != before.salts {
            self.latest = Arc::default();
            return self.advance(now, Frames(0));
        }
        if now.index.committed < before.committed {
            return Err(Error::damaged("the WAL lost committed frames"));
        }
        self.advance(now, before.committed)
    }

    fn advance(&mut self, now: WalStatus, from: Frames) -> Result<()> {
        if now.index.committed > from {
            let latest = Arc::make_mut(&mut self.latest);
            let read_at = |target: &mut [u8], offset| self.wal.read_exact_at(target, offset);
            now.index.scan(from, self.page_size, read_at, |frame| {
                latest.insert(frame.page, frame.number);
                self.dirty.note(frame);
            })?;
            self.frames_seen += u64::from(now.index.committed.since(from));
        }
        if now.index.pages != PageCount(0) {
            self.pages = now.index.pages;
        }
        // The database file now has it all, and a restart may overwrite the frames at any moment.
        if now.index.unbackfilled() == 0 && !self.latest.is_empty() {
            self.latest = Arc::default();
        }
        self.last = now;
        self.last_under_lock = true;
        Ok(())
    }

    fn check_shm(&self) -> Result<()> {
        match fs::metadata(&self.shm_path) {
            Ok(metadata) if Inode::of(&metadata) == self.shm_inode => Ok(()),
            _ => Err(Error::unavailable("the database's -shm file was deleted or replaced")),
        }
    }

    /// Moves the read lock up to the newest commit, and gives back the connection that held it.
    pub(super) fn hand_over(&mut self, spare: Link) -> Result<Option<Link>> {
        self.capture()?;
        if !Arc::ptr_eq(&spare.held, &self.database.held) {
            return Err(Error::unavailable("the database was attached again during a checkpoint"));
        }
        let next = ReadLock::begin(spare)?;
        self.capture()?;
        // With the old read_lock gone, the WAL may be backfilled and restart before the next look.
        self.last_under_lock = false;
        Ok(std::mem::replace(&mut self.read_lock, next).end())
    }

    /// The state that the last capture saw.
    pub fn view(&self) -> View {
        let in_wal = (!self.latest.is_empty())
            .then(|| InWal { file: self.wal.clone(), latest: self.latest.clone() });
        View {
            page_size: self.page_size,
            pages: self.pages,
            in_wal,
            _lock: self.read_lock.clone(),
            held: self.database.held.clone(),
        }
    }

    /// The pages written since an earlier commit, if the WAL has not restarted since.
    pub fn written_since(&self, position: WalPosition) -> Option<Dirty> {
        let read_at = |target: &mut [u8], offset| self.wal.read_exact_at(target, offset);
        let (index, mut dirty) = (&self.last.index, Dirty::default());
        let from = index.find(position, self.page_size, read_at)?;
        index.scan(from, self.page_size, read_at, |frame| dirty.note(frame)).ok()?;
        Some(dirty)
    }

    /// `None` unless frames were appended to the WAL since the last capture, and nothing else happened.
    pub fn uncaptured_frames(&self) -> Option<u32> {
        let now = self.wal_status().filter(|now| now.is_near(&self.last, u32::MAX))?;
        Some(now.index.committed.since(self.last.index.committed))
    }

    /// The pages written since this was last called.
    pub fn take_changes(&mut self) -> Dirty {
        std::mem::take(&mut self.dirty)
    }

    /// Whether a view holds back checkpoints.
    pub(super) fn is_viewed(&self) -> bool {
        Arc::strong_count(&self.read_lock) > 1
    }

    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    pub fn pages(&self) -> PageCount {
        self.pages
    }

    pub fn db_bytes(&self) -> u64 {
        self.pages.bytes(self.page_size)
    }

    /// The bytes of WAL captured since this was last called.
    pub fn take_wal_growth(&mut self) -> u64 {
        std::mem::take(&mut self.frames_seen) * frame_bytes(self.page_size)
    }

    pub fn wal_path(&self) -> PathBuf {
        self.database.sibling("-wal")
    }

    pub(super) fn wal_file_bytes(&self) -> Result<u64> {
        Ok(self.wal.metadata()?.len())
    }

    /// Closes as any SQLite program does: if nobody else has the database open, the WAL is folded in.
    pub fn close(mut self) -> Result<()> {
        self.capture()?;
        self.read_lock.tidy_on_close()
    }
}

/// Holds the present state of an existing database, in any journal mode, and changes nothing.
pub fn open_view(db: &Path) -> Result<View> {
    let open = || {
        let path = fs::canonicalize(db)?;
        let held = Arc::new(Held::open(&path, Company::Unknown)?);
        let database = Database { path, held, busy_timeout: Duration::from_secs(5) };
        let had_wal = database.sibling("-wal").exists();
        let read_lock = ReadLock::begin(database.connect()?)?;
        if !had_wal {
            read_lock.tidy_on_close()?;
        }
        let mode: String =
            read_lock
                .link()
                .connection
                .pragma_query_value(None, "journal_mode", |row| row.get(0))?;
        if mode == "wal" {
            return Ok(Source::on(db, database, read_lock)?.view());
        }
        let (page_size, pages) = read_lock.shape()?;
        Result::<_>::Ok(View {
            page_size,
            pages,
            in_wal: None,
            _lock: read_lock,
            held: database.held,
        })
    };
    open().during(|| format!("open {}", db.display()))
}

/// The index is read twice. SQLite's own readers do so to pair a backfill count with its header: a
/// checkpoint under a later header skips pages that this one still needs from the WAL.
fn wal_status(shm: &File, db: &Path, inode: Inode) -> Result<Option<WalStatus>> {
    let read_index = || {
        let mut bytes = [0; Index::BYTES];
        shm.read_exact_at(&mut bytes, 0)
            .map(|()| Index::parse(&bytes))
            .during(|| "read the WAL index")
    };
    let first = read_index()?;
    let file = match fs::metadata(db) {
        Ok(file) if Inode::of(&file) == inode => {
            FileStamp { len: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
        }
        _ => return Err(Error::unavailable("the database file was deleted or replaced")),
    };
    let second = read_index()?;
    Ok(first.filter(|_| first == second).map(|index| WalStatus { index, file }))
}

fn steady_status(shm: &File, db: &Path, inode: Inode) -> Result<WalStatus> {
    for attempt in 0..TORN_INDEX_SPINS + TORN_INDEX_WAITS {
        if let Some(status) = wal_status(shm, db, inode)? {
            return Ok(status);
        }
        if attempt >= TORN_INDEX_SPINS {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Err(Error::unavailable("a writer left the WAL index half written"))
}
