//! The read transaction that holds one state of the database.

use std::sync::{Arc, Mutex};

use base::mutex::lock;
use base::{Error, PageCount, PageSize, Result};
use rusqlite::config::DbConfig;

use super::database::Link;
use super::sqlite_files::SqliteFiles;

/// An open read transaction.
///
/// Begun on a WAL with frames to backfill, it stops the WAL from restarting and stops checkpoints
/// at its own frame. Begun on one without, it stops all backfilling, and lets the WAL restart only
/// while no frame has been added.
pub struct ReadLock {
    files: SqliteFiles,
    link: Mutex<Link>,
}

impl ReadLock {
    pub fn begin(link: Link) -> Result<Arc<Self>> {
        let connection = &link.connection;
        connection.execute_batch("BEGIN")?;
        // It takes the lock without parsing the application's schema.
        connection.pragma_query_value(None, "schema_version", |_| Ok(()))?;
        #[expect(unsafe_code, reason = "the files belong to SQLite")]
        // SAFETY: the connection is private to this value, and its transaction ends only with it.
        let files = unsafe { SqliteFiles::of(connection) }?;
        Ok(Arc::new(Self { files, link: Mutex::new(link) }))
    }

    pub fn files(&self) -> &SqliteFiles {
        &self.files
    }

    /// The page size and the size of the database, as the transaction sees them.
    pub fn shape(&self) -> Result<(PageSize, PageCount)> {
        let link = lock(&self.link);
        let pragma =
            |name| link.connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let page_size = PageSize::new(pragma("page_size")?)
            .ok_or_else(|| Error::damaged("invalid page size"))?;
        Ok((page_size, PageCount(pragma("page_count")?)))
    }

    /// Gives the connection back, unless a view still needs the transaction.
    pub fn end(self: Arc<Self>) -> Option<Link> {
        let link = Arc::into_inner(self)?.link.into_inner().ok()?;
        link.connection.execute_batch("ROLLBACK").ok()?;
        Some(link)
    }

    /// Lets this connection, if it is the last, fold the WAL into the database as it closes.
    pub fn tidy_on_close(&self) -> Result<()> {
        lock(&self.link)
            .connection
            .set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        Ok(())
    }
}
