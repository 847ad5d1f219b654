//! A SQLite VFS whose databases are read-only sources of pages.
//!
//! A source is opened as `immutable`, so SQLite asks for no lock, journal or WAL. Temporary files,
//! such as those of a large sort, are left to the system's VFS.

// SQLite calls a VFS through C function pointers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use base::mutex::lock;
use base::{Error, PageCount, PageSize, Pgno, Result};
use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods, sqlite3_vfs};
use rusqlite::{Connection, OpenFlags};

const NAME: &CStr = c"swamp-sidecar-pages";

pub trait Pages: Send + 'static {
    fn page_size(&self) -> PageSize;

    fn page_count(&self) -> PageCount;

    fn read(&mut self, page: Pgno) -> Result<Vec<u8>>;
}

/// A read-only connection to a source of pages.
pub struct Database {
    connection: Connection,
    /// Why the last read failed. SQLite can only be told that it did.
    failure: Arc<Mutex<Option<Error>>>,
}

struct Source {
    pages: Box<dyn Pages>,
    failure: Arc<Mutex<Option<Error>>>,
}

/// The sources that SQLite is about to open, by their file names.
static WAITING: Mutex<BTreeMap<String, Source>> = Mutex::new(BTreeMap::new());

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
    system_vfs();
    let name = format!("pages-{}", OFFERS.fetch_add(1, Ordering::Relaxed));
    lock(&WAITING)
        .insert(name.clone(), Source { pages: Box::new(pages), failure: failure.clone() });
    let opened = open(&format!("file:{name}?vfs={}&immutable=1", NAME.to_string_lossy()));
    lock(&WAITING).remove(&name);
    opened.map_err(|error| lock(failure).take().unwrap_or_else(|| error.into()))
}

impl Source {
    fn bytes(&self) -> u64 {
        self.pages.page_count().bytes(self.pages.page_size())
    }

    /// False if the database ends before `buffer` is full. The rest is then zeros, as SQLite needs.
    fn read(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<bool> {
        let size = u64::from(self.pages.page_size().get());
        while !buffer.is_empty() && offset < self.bytes() {
            let page = Pgno::new((offset / size) as u32 + 1).expect("it is above zero");
            let content = self.pages.read(page)?;
            let content = &content[(offset % size) as usize..];
            let (now, later) = buffer.split_at_mut(content.len().min(buffer.len()));
            now.copy_from_slice(&content[..now.len()]);
            (offset, buffer) = (offset + now.len() as u64, later);
        }
        buffer.fill(0);
        Ok(buffer.is_empty())
    }
}

/// What SQLite's memory for an open file holds, unless that is a temporary file.
#[repr(C)]
struct File {
    base: sqlite3_file,
    source: *mut Source,
}

/// Registers our VFS the first time. It is the system's, but for opening and naming files.
fn system_vfs() -> *mut sqlite3_vfs {
    static SYSTEM: OnceLock<usize> = OnceLock::new();
    // SAFETY: SQLite always has a default VFS, which lives as long as the process, as ours does.
    let register = || unsafe {
        let system = ffi::sqlite3_vfs_find(std::ptr::null());
        let ours = sqlite3_vfs {
            szOsFile: (*system).szOsFile.max(size_of::<File>() as c_int),
            pNext: std::ptr::null_mut(),
            zName: NAME.as_ptr(),
            xOpen: Some(open_file),
            xFullPathname: Some(full_name),
            ..*system
        };
        ffi::sqlite3_vfs_register(Box::leak(Box::new(ours)), 0);
        system.expose_provenance()
    };
    std::ptr::with_exposed_provenance_mut(*SYSTEM.get_or_init(register))
}

unsafe extern "C" fn full_name(
    _: *mut sqlite3_vfs,
    name: *const c_char,
    room: c_int,
    full: *mut c_char,
) -> c_int {
    // SAFETY: `name` ends in a zero, and `full` has `room` bytes.
    unsafe { ffi::sqlite3_snprintf(room, full, c"%s".as_ptr(), name) };
    ffi::SQLITE_OK
}

unsafe extern "C" fn open_file(
    _: *mut sqlite3_vfs,
    name: *const c_char,
    file: *mut sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    // SAFETY: `file` has `szOsFile` bytes, which is enough for either kind. `name` is null for a
    // temporary file, and otherwise ends in a zero. `granted` may be null.
    unsafe {
        if name.is_null() {
            let open = (*system_vfs()).xOpen.expect("every VFS opens files");
            return open(system_vfs(), name, file, flags, granted);
        }
        let Some(source) = lock(&WAITING).remove(&*CStr::from_ptr(name).to_string_lossy()) else {
            (*file).pMethods = std::ptr::null();
            return ffi::SQLITE_CANTOPEN;
        };
        let base = sqlite3_file { pMethods: &METHODS };
        file.cast::<File>().write(File { base, source: Box::into_raw(Box::new(source)) });
        if !granted.is_null() {
            *granted = ffi::SQLITE_OPEN_READONLY;
        }
    }
    ffi::SQLITE_OK
}

static METHODS: sqlite3_io_methods = sqlite3_io_methods {
    iVersion: 1,
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xSync: Some(do_nothing),
    xFileSize: Some(file_size),
    xLock: Some(do_nothing),
    xUnlock: Some(do_nothing),
    xCheckReservedLock: Some(is_reserved),
    xFileControl: Some(control),
    xSectorSize: None,
    xDeviceCharacteristics: Some(characteristics),
    xShmMap: None,
    xShmLock: None,
    xShmBarrier: None,
    xShmUnmap: None,
    xFetch: None,
    xUnfetch: None,
};

unsafe extern "C" fn close(file: *mut sqlite3_file) -> c_int {
    // SAFETY: `open_file` made the file and the box, and SQLite closes a file once.
    drop(unsafe { Box::from_raw((*file.cast::<File>()).source) });
    ffi::SQLITE_OK
}

unsafe extern "C" fn read(
    file: *mut sqlite3_file,
    buffer: *mut c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: the file is open, and one thread uses it at a time. `buffer` has `length` bytes,
    // which are given a value before a slice refers to them.
    let (source, buffer) = unsafe {
        buffer.write_bytes(0, length as usize);
        let buffer = std::slice::from_raw_parts_mut(buffer.cast(), length as usize);
        (&mut *(*file.cast::<File>()).source, buffer)
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| source.read(offset as u64, buffer)));
    match outcome.unwrap_or_else(|_| Err(Error::failed("reading a page ended unexpectedly"))) {
        Ok(true) => ffi::SQLITE_OK,
        Ok(false) => ffi::SQLITE_IOERR_SHORT_READ,
        Err(error) => {
            *lock(&source.failure) = Some(error);
            ffi::SQLITE_IOERR_READ
        }
    }
}

unsafe extern "C" fn file_size(file: *mut sqlite3_file, size: *mut i64) -> c_int {
    // SAFETY: the file is open, and `size` is SQLite's place for the answer.
    unsafe { *size = (*(*file.cast::<File>()).source).bytes() as i64 };
    ffi::SQLITE_OK
}

unsafe extern "C" fn is_reserved(_: *mut sqlite3_file, answer: *mut c_int) -> c_int {
    // SAFETY: `answer` is SQLite's place for it.
    unsafe { *answer = 0 };
    ffi::SQLITE_OK
}

extern "C" fn write(_: *mut sqlite3_file, _: *const c_void, _: c_int, _: i64) -> c_int {
    ffi::SQLITE_READONLY
}

extern "C" fn truncate(_: *mut sqlite3_file, _: i64) -> c_int {
    ffi::SQLITE_READONLY
}

extern "C" fn do_nothing(_: *mut sqlite3_file, _: c_int) -> c_int {
    ffi::SQLITE_OK
}

extern "C" fn control(_: *mut sqlite3_file, _: c_int, _: *mut c_void) -> c_int {
    ffi::SQLITE_NOTFOUND
}

extern "C" fn characteristics(_: *mut sqlite3_file) -> c_int {
    ffi::SQLITE_IOCAP_IMMUTABLE
}
