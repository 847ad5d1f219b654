//! Opening a database that an application is using.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use base::mutex::lock;
use base::paths::companion;
use base::sys::fs::{FileIdentity, Inode};
use base::{Context, Error, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::sqlite_files::SqliteFiles;

const MAGIC: &[u8; 16] = b"SQLite format 3\0";

/// For each open database, the `-shm` that SQLite has mapped. All of a process's connections to a
/// file share one mapping, even after the `-shm` has been deleted and its name given to another.
static MAPPED: Mutex<BTreeMap<Inode, Weak<OnceLock<Inode>>>> = Mutex::new(BTreeMap::new());

pub struct Database {
    /// With symbolic links resolved, as SQLite resolves them before it names `-wal` and `-shm`.
    pub path: PathBuf,
    pub inode: Inode,
    pub identity: FileIdentity,
    pub busy_timeout: Duration,
    pub wal: PathBuf,
    shm: PathBuf,
    mapped_shm: Arc<OnceLock<Inode>>,
}

/// A connection, and the database that it is to.
pub struct Link {
    // Dropped in this order.
    pub connection: Connection,
    pub database: Arc<Database>,
}

impl Database {
    pub fn at(path: PathBuf, busy_timeout: Duration) -> Result<Arc<Self>> {
        let file = path.metadata()?;
        let (inode, identity) = (Inode::of(&file), FileIdentity::of(&file));
        let mut mapped = lock(&MAPPED);
        mapped.retain(|_, shm| shm.strong_count() > 0);
        let mapped_shm = mapped.get(&inode).and_then(Weak::upgrade).unwrap_or_default();
        mapped.insert(inode, Arc::downgrade(&mapped_shm));
        let (wal, shm) = (companion(&path, "-wal"), companion(&path, "-shm"));
        Ok(Arc::new(Self { wal, shm, path, inode, identity, busy_timeout, mapped_shm }))
    }

    pub fn connect(self: &Arc<Self>) -> Result<Link> {
        let connection = open(&self.path)?;
        connection.busy_timeout(self.busy_timeout)?;
        // On macOS a plain fsync does not reach the drive, and a power cut could tear a checkpoint.
        connection.pragma_update(None, "checkpoint_fullfsync", true)?;
        Ok(Link { connection, database: self.clone() })
    }

    /// Fails unless the `-shm` that the application uses is the one that we have mapped.
    pub fn check_shm(&self) -> Result<()> {
        let is_mapped = |shm: Metadata| {
            shm.len() > 0 && Inode::of(&shm) == *self.mapped_shm.get_or_init(|| Inode::of(&shm))
        };
        match fs::metadata(&self.shm).is_ok_and(is_mapped) {
            true => Ok(()),
            false => Err(Error::unavailable("the database's -shm file was deleted or replaced")),
        }
    }
}

impl Link {
    /// SQLite sets 20 pages aside for each connection, which is most of an idle database's memory.
    pub fn without_cache(self) -> Result<Self> {
        self.connection.execute_batch("PRAGMA cache_size = 2; PRAGMA shrink_memory")?;
        Ok(self)
    }
}

/// Never creates the file. Closing the result leaves `-wal` alone, since by then that name may
/// belong to another database.
fn open(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Whether the file starts with SQLite's magic. Safe on a database that this process replicates.
pub fn is_database(path: &Path) -> Result<bool> {
    let sniff = || {
        let file = fs::metadata(path)?;
        // Opened as a database and closed again, a `-shm` would lose the locks that we hold on it.
        let is_shm = path.as_os_str().as_encoded_bytes().ends_with(b"-shm")
            || (lock(&MAPPED).values().filter_map(Weak::upgrade))
                .any(|shm| shm.get() == Some(&Inode::of(&file)));
        if !file.is_file() || file.len() < MAGIC.len() as u64 || is_shm {
            return Ok(false);
        }
        let mut start = [0; MAGIC.len()];
        SqliteFiles::read_start(&open(&std::path::absolute(path)?)?, &mut start)?;
        Result::<_>::Ok(&start == MAGIC)
    };
    sniff().during(|| format!("read {}", path.display()))
}
