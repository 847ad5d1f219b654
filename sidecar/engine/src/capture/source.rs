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

use base::{Context, Error, PageCount, PageSize, Pgno, Result};

use super::descriptors::{Company, Held, Inode};
use super::dirty::Dirty;
use super::read_lock::{Database, Link, ReadLock};
use super::view::{InWal, View, shape};
use super::wal::{Frames, Index, frame_bytes};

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
    pin: Arc<ReadLock>,
    pub(super) database: Database,
    page_size: PageSize,
    pages: PageCount,
    last: WalStatus,
    /// Whether `last` was taken under the present pin alone.
    last_under_pin: bool,
    latest: Arc<BTreeMap<Pgno, Frames>>,
    dirty: Dirty,
    frames_seen: u64,
    /// Why continuity was lost.
    lost: Option<Error>,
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
    /// Switches an existing database to WAL mode and takes the read lock. Every page starts dirty.
    pub fn attach(db: &Path, busy_timeout: Duration) -> Result<Self> {
        let attach = || {
            let path = fs::canonicalize(db).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Error::not_found("the database does not exist"),
                _ => error.into(),
            })?;
            if !path.is_file() {
                return Err(Error::failed("it is not a regular file"));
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
        attach().during(|| format!("open {}", db.display()))
    }

    pub(super) fn on(named: &Path, database: Database, pin: Arc<ReadLock>) -> Result<Self> {
        let (page_size, pages) = shape(&pin)?;
        let shm_path = database.sibling("-shm");
        let shm = database.held.shm(&shm_path)?;
        let shm_inode = Inode::of(&shm.metadata()?);
        let wal = Arc::new(File::open(database.sibling("-wal"))?);
        let now = steady_status(&shm, named, database.held.inode())?;
        let mut source = Self {
            shm,
            shm_inode,
            shm_path,
            wal,
            named: named.to_owned(),
            pin,
            database,
            page_size,
            pages,
            last: now,
            last_under_pin: true,
            latest: Arc::default(),
            dirty: Dirty::all(),
            frames_seen: 0,
            lost: None,
        };
        source.check_shm()?;
        source.advance(now, now.index.backfilled)?;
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
        self.check_shm()?;
        if self.last_under_pin && now.shows_overwrite_since(&self.last) {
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
                self.dirty.wrote(frame.page);
                if let Some(pages) = frame.commit {
                    self.dirty.had_size(pages);
                }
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
        self.last_under_pin = true;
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
        // With the old pin gone, the WAL may be backfilled and restart before the next look.
        self.last_under_pin = false;
        Ok(std::mem::replace(&mut self.pin, next).end())
    }

    /// The state that the last capture saw.
    pub fn view(&self) -> View {
        let in_wal = (!self.latest.is_empty())
            .then(|| InWal { file: self.wal.clone(), latest: self.latest.clone() });
        View {
            page_size: self.page_size,
            pages: self.pages,
            in_wal,
            pin: self.pin.clone(),
            held: self.database.held.clone(),
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// About how much has changed since [`Self::take_changes`], captured or not. `None` unless
    /// frames were appended to the WAL and nothing else happened.
    pub fn bytes_to_compare(&self) -> Option<u64> {
        let now = self.wal_status().filter(|now| now.is_near(&self.last, u32::MAX))?;
        let uncaptured = now.index.committed.since(self.last.index.committed);
        let pages = u64::from(uncaptured) + self.dirty.count(self.pages, self.pages);
        Some(pages * u64::from(self.page_size.get()))
    }

    /// The pages written since this was last called.
    pub fn take_changes(&mut self) -> Dirty {
        std::mem::take(&mut self.dirty)
    }

    /// Whether a view holds back checkpoints.
    pub(super) fn is_viewed(&self) -> bool {
        Arc::strong_count(&self.pin) > 1
    }

    pub fn page_size(&self) -> PageSize {
        self.page_size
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
        self.pin.tidy_on_close()
    }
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
