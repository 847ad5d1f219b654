//! Connections of our own SQLite to read-only sources of pages.
//!
//! A source is opened as `immutable`, so SQLite asks for no lock, journal or WAL.

// SQLite takes a VFS as C function pointers.
#![allow(unsafe_code)]

pub mod calls;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once};

use base::mutex::lock;
use base::{Error, Result};
use rusqlite::{Connection, OpenFlags, ffi};

pub use self::calls::Pages;
use self::calls::Source;

const NAME: &CStr = c"swamp-sidecar-pages";

/// A read-only connection to a source of pages.
pub struct Database {
    connection: Connection,
    /// Why the last read failed. SQLite can only be told that it did.
    failure: Arc<Mutex<Option<Error>>>,
}

struct Offered {
    pages: Box<dyn Pages>,
    failure: Arc<Mutex<Option<Error>>>,
}

/// The sources that SQLite is about to open, by their file names.
static WAITING: Mutex<BTreeMap<String, Offered>> = Mutex::new(BTreeMap::new());

pub fn open(pages: impl Pages) -> Result<Database> {
    let failure = Arc::default();
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
        | OpenFlags::SQLITE_OPEN_URI
        | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = offer(pages, &failure, |uri| Connection::open_with_flags(uri, flags))?;
    Ok(Database { connection, failure })
}

impl Database {
    pub fn attach(&self, schema: &str, pages: impl Pages) -> Result<()> {
        let attach = |uri: &str| self.execute("ATTACH ? AS ?", [uri, schema]);
        offer(pages, &self.failure, attach).map(drop)
    }

    /// SQLite counts ATTACH as reading, but it can open any local file, and create others beside it.
    pub fn forbid_attaching(&self) {
        // SAFETY: the connection is open, and this only sets a number in it.
        unsafe { ffi::sqlite3_limit(self.handle(), ffi::SQLITE_LIMIT_ATTACHED, 0) };
    }

    /// The error of the source, if that is what made SQLite fail, or else SQLite's own.
    pub fn explain(&self, error: rusqlite::Error) -> Error {
        self.failure().unwrap_or_else(|| error.into())
    }

    /// Takes the error of a read that has failed. Some SQL, such as `PRAGMA integrity_check`,
    /// carries on after one.
    pub fn failure(&self) -> Option<Error> {
        lock(&self.failure).take()
    }
}

impl Deref for Database {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

/// Gives `open` a URI under which SQLite finds the source, once.
fn offer<T>(
    pages: impl Pages,
    failure: &Arc<Mutex<Option<Error>>>,
    open: impl FnOnce(&str) -> rusqlite::Result<T>,
) -> Result<T> {
    static OFFERS: AtomicU64 = AtomicU64::new(0);
    register();
    let name = format!("pages-{}", OFFERS.fetch_add(1, Ordering::Relaxed));
    lock(&WAITING)
        .insert(name.clone(), Offered { pages: Box::new(pages), failure: failure.clone() });
    let opened = open(&format!("file:{name}?vfs={}&immutable=1", NAME.to_string_lossy()));
    lock(&WAITING).remove(&name);
    opened.map_err(|error| lock(failure).take().unwrap_or_else(|| error.into()))
}

fn register() {
    static ONCE: Once = Once::new();
    let take = |name: &CStr| {
        let offered = lock(&WAITING).remove(&*name.to_string_lossy())?;
        Some(Box::new(offered) as Box<dyn Source>)
    };
    // SAFETY: SQLite always has a default VFS, which lives as long as the process, as ours does.
    ONCE.call_once(|| unsafe {
        let system = ffi::sqlite3_vfs_find(std::ptr::null());
        ffi::sqlite3_vfs_register(calls::vfs(NAME, system, take), 0);
    });
}

impl Source for Offered {
    fn pages(&mut self) -> &mut dyn Pages {
        &mut *self.pages
    }

    fn report(&mut self, error: Error) {
        *lock(&self.failure) = Some(error);
    }
}
