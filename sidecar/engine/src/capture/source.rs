//! A database followed without a break.
//!
//! One rule makes it sound: the read transaction that we hold began before our last look at the
//! WAL index. The WAL can then restart only over frames that the look covered, so new salts mean
//! "go on from the first frame". Whatever else happens is an error, after which the owner attaches
//! again and compares every page.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base::{Context, Error, Kind, PageCount, PageSize, Pgno, Result};

use super::database::{Database, Link};
use super::dirty::Dirty;
use super::read_lock::ReadLock;
use super::view::View;
use crate::wal::{Frame, Frames, Index, WalPosition, frame_bytes};
use base::sys::fs::Inode;

/// A writer is between the index's two copies for nanoseconds, unless it is descheduled there.
const TORN_INDEX_SPINS: u32 = 20;
const TORN_INDEX_WAITS: u32 = 200;
const LOCKED_OUT: &str =
    "if this lasts, the application may use locking_mode=EXCLUSIVE, which shuts out any sidecar";

pub struct Source {
    /// As the user named it: a symbolic link may come to name another file.
    named: PathBuf,
    read_lock: Arc<ReadLock>,
    pub(super) database: Arc<Database>,
    page_size: PageSize,
    pages: PageCount,
    last: WalStatus,
    /// Whether `last` was taken under the present read lock alone.
    last_under_lock: bool,
    latest: Arc<BTreeMap<Pgno, Frames>>,
    dirty: Dirty,
    frames_seen: u64,
    /// Why continuity was lost.
    lost: Option<Error>,
    /// Whether that was because something other than SQLite wrote the file.
    pub was_overwritten: bool,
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
    modified: Option<SystemTime>,
}

impl WalStatus {
    /// Whether no more than `frames` were appended since, and nothing else happened.
    pub fn is_near(&self, earlier: &Self, frames: u32) -> bool {
        let (now, then) = (&self.index, &earlier.index);
        (self.file, now.salts) == (earlier.file, then.salts)
            && now.committed.since(then.committed) <= frames
    }

    /// Whether the database file itself has not been written since.
    pub fn has_file_of(&self, earlier: &Self) -> bool {
        self.file == earlier.file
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
            let database = Database::at(path, busy_timeout)?;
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
        let explain = |error: Error| match error.kind {
            Kind::Unavailable => error.with_hint(LOCKED_OUT),
            _ => error,
        };
        attach().map_err(explain).during(|| format!("open {}", db.display()))
    }

    fn on(named: &Path, database: Arc<Database>, read_lock: Arc<ReadLock>) -> Result<Self> {
        super::permissions::share_companions(&database.path);
        let (page_size, pages) = read_lock.shape()?;
        database.check_shm()?;
        let now = steady_status(&read_lock, named, database.inode)?;
        let mut source = Self {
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
        };
        source.advance(now, now.index.backfilled)?;
        source.take_changes();
        Ok(source)
    }

    /// A look that takes a few microseconds and never waits. `None` calls for a capture, which
    /// either waits for the writer or says what is wrong.
    pub fn wal_status(&self) -> Option<WalStatus> {
        self.database.check_shm().ok().filter(|()| self.lost.is_none())?;
        wal_status(&self.read_lock, &self.named, self.database.inode).ok()?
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
        if let Err(error) = self.database.check_shm() {
            // The application may be checkpointing through another `-shm`, so any change is suspect.
            let file = stamp(&self.named, self.database.inode);
            self.was_overwritten = file.as_ref().is_ok_and(|&file| file != self.last.file);
            return Err(file.err().unwrap_or(error));
        }
        let now = steady_status(&self.read_lock, &self.named, self.database.inode)?;
        self.was_overwritten = self.last_under_lock && now.shows_overwrite_since(&self.last);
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
            let read_at =
                |target: &mut [u8], offset| self.read_lock.files().read_wal(target, offset);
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

    /// Moves the read lock up to the newest commit, and gives back the connection that held it.
    pub(super) fn hand_over(&mut self, spare: Link) -> Result<Option<Link>> {
        self.capture()?;
        if !Arc::ptr_eq(&spare.database, &self.database) {
            return Err(Error::unavailable("the database was attached again during a checkpoint"));
        }
        let next = ReadLock::begin(spare)?;
        self.capture()?;
        // With the old read lock gone, the WAL may be backfilled and restart before the next look.
        self.last_under_lock = false;
        Ok(std::mem::replace(&mut self.read_lock, next).end())
    }

    /// The state that the last capture saw.
    pub fn view(&self) -> View {
        let Self { page_size, pages, .. } = *self;
        View { page_size, pages, in_wal: self.latest.clone(), read_lock: self.read_lock.clone() }
    }

    /// The pages written since an earlier commit, if the WAL has not restarted since.
    pub fn written_since(&self, position: WalPosition) -> Option<Dirty> {
        let read_at = |target: &mut [u8], offset| self.read_lock.files().read_wal(target, offset);
        let (index, mut dirty) = (&self.last.index, Dirty::default());
        let from = index.find(position, self.page_size, read_at)?;
        index.scan(from, self.page_size, read_at, |frame| dirty.note(frame)).ok()?;
        Some(dirty)
    }

    /// The pages that commits have written since the WAL last restarted.
    pub fn written_since_restart(&self) -> Result<BTreeSet<Pgno>> {
        let read_at = |target: &mut [u8], offset| self.read_lock.files().read_wal(target, offset);
        let mut pages = BTreeSet::new();
        let note = |frame: Frame| _ = pages.insert(frame.page);
        self.last.index.scan(Frames(0), self.page_size, read_at, note).map(|()| pages)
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
        self.database.wal.clone()
    }

    pub(super) fn wal_file_bytes(&self) -> Result<u64> {
        Ok(self.database.wal.metadata()?.len())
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
        let database = Database::at(fs::canonicalize(db)?, Duration::from_secs(5))?;
        let had_wal = database.wal.exists();
        let read_lock = ReadLock::begin(database.connect()?)?;
        if !had_wal {
            read_lock.tidy_on_close()?;
        }
        if read_lock.files().is_wal() {
            return Ok(Source::on(db, database, read_lock)?.view());
        }
        let (page_size, pages) = read_lock.shape()?;
        Result::<_>::Ok(View { page_size, pages, in_wal: Arc::default(), read_lock })
    };
    open().during(|| format!("open {}", db.display()))
}

/// The index is read twice. SQLite's own readers do so to pair a backfill count with its header: a
/// checkpoint under a later header skips pages that this one still needs from the WAL.
fn wal_status(read_lock: &ReadLock, db: &Path, inode: Inode) -> Result<Option<WalStatus>> {
    let first = read_lock.files().index();
    let file = stamp(db, inode)?;
    let second = read_lock.files().index();
    Ok(first.filter(|_| first == second).map(|index| WalStatus { index, file }))
}

fn stamp(db: &Path, inode: Inode) -> Result<FileStamp> {
    match fs::metadata(db) {
        Ok(file) if Inode::of(&file) == inode => {
            Ok(FileStamp { len: file.len(), modified: file.modified().ok() })
        }
        _ => Err(Error::unavailable("the database file was deleted or replaced")),
    }
}

fn steady_status(read_lock: &ReadLock, db: &Path, inode: Inode) -> Result<WalStatus> {
    for attempt in 0..TORN_INDEX_SPINS + TORN_INDEX_WAITS {
        if let Some(status) = wal_status(read_lock, db, inode)? {
            return Ok(status);
        }
        if attempt >= TORN_INDEX_SPINS {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Err(Error::unavailable("a writer left the WAL index half written"))
}
