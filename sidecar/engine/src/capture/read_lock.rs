//! Our SQLite connections, and the read transaction that holds one state.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use base::mutex::lock;
use base::paths::companion;
use base::{Error, PageCount, PageSize, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::descriptors::Held;

/// What every connection to one database needs.
#[derive(Clone)]
pub struct Database {
    /// With symbolic links resolved, as SQLite resolves them before it names `-wal` and `-shm`.
    pub path: PathBuf,
    pub held: Arc<Held>,
    pub busy_timeout: Duration,
}

/// A connection that keeps the descriptors open for as long as it is.
pub struct Link {
    // Dropped in this order.
    pub connection: Connection,
    pub held: Arc<Held>,
}

impl Link {
    /// SQLite sets 20 pages aside for each connection, which is most of an idle database's memory.
    pub fn without_cache(self) -> Result<Self> {
        self.connection.execute_batch("PRAGMA cache_size = 2; PRAGMA shrink_memory")?;
        Ok(self)
    }
}

impl Database {
    pub fn sibling(&self, suffix: &str) -> PathBuf {
        companion(&self.path, suffix)
    }

    /// Never creates the file. Closing the result leaves `-wal` alone, since by then that name may
    /// belong to another database.
    pub fn connect(&self) -> Result<Link> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.path, flags)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.busy_timeout(self.busy_timeout)?;
        // On macOS a plain fsync does not reach the drive, and a power cut could tear a checkpoint.
        connection.pragma_update(None, "checkpoint_fullfsync", true)?;
        Ok(Link { connection, held: self.held.clone() })
    }
}

/// An open read transaction.
///
/// Begun on a WAL with frames to backfill, it stops the WAL from restarting and stops checkpoints
/// at its own frame. Begun on one without, it stops all backfilling, and lets the WAL restart only
/// while no frame has been added.
pub struct ReadLock(Mutex<Link>);

impl ReadLock {
    pub fn begin(link: Link) -> Result<Arc<Self>> {
        link.connection.execute_batch("BEGIN")?;
        // It takes the lock without parsing the application's schema.
        link.connection.pragma_query_value(None, "schema_version", |_| Ok(()))?;
        Ok(Arc::new(Self(Mutex::new(link))))
    }

    pub fn link(&self) -> MutexGuard<'_, Link> {
        lock(&self.0)
    }

    /// The page size and the size of the database, as the transaction sees them.
    pub fn shape(&self) -> Result<(PageSize, PageCount)> {
        let link = self.link();
        let pragma =
            |name| link.connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let page_size = PageSize::new(pragma("page_size")?)
            .ok_or_else(|| Error::damaged("invalid page size"))?;
        Ok((page_size, PageCount(pragma("page_count")?)))
    }

    /// Gives the connection back, unless a view still needs the transaction.
    pub fn end(self: Arc<Self>) -> Option<Link> {
        let link = Arc::into_inner(self)?.0.into_inner().ok()?;
        link.connection.execute_batch("ROLLBACK").ok()?;
        Some(link)
    }

    /// Lets this connection, if it is the last, fold the WAL into the database as it closes.
    pub fn tidy_on_close(&self) -> Result<()> {
        self.link().connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        Ok(())
    }
}
