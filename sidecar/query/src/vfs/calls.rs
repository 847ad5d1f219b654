//! What SQLite calls in a VFS whose databases are read-only sources of pages.
//!
//! Nothing here calls SQLite in return, so it serves both our own and that of a program which has
//! loaded the extension. Temporary files, such as those of a large sort, are left to the system's VFS.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use base::{Error, PageCount, PageSize, Pgno, Result};
use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods, sqlite3_vfs};

pub trait Pages: Send + 'static {
    fn page_size(&self) -> PageSize;

    fn page_count(&self) -> PageCount;

    fn read(&mut self, page: Pgno) -> Result<Vec<u8>>;
}

/// An open database.
pub trait Source {
    fn pages(&mut self) -> &mut dyn Pages;

    /// Takes the cause of a failure. SQLite can only be told that there was one.
    fn report(&mut self, error: Error);

    /// A read transaction begins. Only here may the pages change.
    fn begin(&mut self) -> Result<()> {
        Ok(())
    }

    fn end(&mut self) {}

    /// # Safety
    /// The arguments are those of SQLite's `xFileControl`.
    unsafe fn control(&mut self, _operation: c_int, _argument: *mut c_void) -> c_int {
        ffi::SQLITE_NOTFOUND
    }
}

/// Opens the database that SQLite names. SQLite can find the URI's parameters from that address.
pub type Opener = fn(&CStr) -> Option<Box<dyn Source>>;

#[repr(C)]
struct Vfs {
    base: sqlite3_vfs,
    system: *mut sqlite3_vfs,
    open: Opener,
}

/// What SQLite's memory for an open file holds, unless that is a temporary file.
#[repr(C)]
struct File {
    base: sqlite3_file,
    source: *mut dyn Source,
}

/// A VFS to register, which is never freed. It is the system's, but for what concerns named files.
///
/// # Safety
/// `system` is a VFS of version 3 that lives as long as the process.
pub unsafe fn vfs(name: &'static CStr, system: *mut sqlite3_vfs, open: Opener) -> *mut sqlite3_vfs {
    // SAFETY: the caller's promise.
    let model = unsafe { *system };
    let base = sqlite3_vfs {
        szOsFile: model.szOsFile.max(size_of::<File>() as c_int),
        pNext: std::ptr::null_mut(),
        zName: name.as_ptr(),
        xOpen: Some(open_file),
        xDelete: Some(delete),
        xAccess: Some(access),
        xFullPathname: Some(full_name),
        ..model
    };
    Box::into_raw(Box::new(Vfs { base, system, open })).cast()
}

/// A panic must not unwind into SQLite, where it would abort the process.
pub fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::failed("reading the database ended unexpectedly")))
}

fn bytes(pages: &dyn Pages) -> u64 {
    pages.page_count().bytes(pages.page_size())
}

/// False if the database ends before `buffer` is full.
fn fill(pages: &mut dyn Pages, mut offset: u64, mut buffer: &mut [u8]) -> Result<bool> {
    let size = u64::from(pages.page_size().get());
    while !buffer.is_empty() && offset < bytes(pages) {
        let page = Pgno::new((offset / size) as u32 + 1).expect("it is above zero");
        let content = pages.read(page)?;
        let content = &content[(offset % size) as usize..];
        let (now, later) = buffer.split_at_mut(content.len().min(buffer.len()));
        now.copy_from_slice(&content[..now.len()]);
        (offset, buffer) = (offset + now.len() as u64, later);
    }
    Ok(buffer.is_empty())
}

unsafe extern "C" fn full_name(
    _: *mut sqlite3_vfs,
    name: *const c_char,
    room: c_int,
    full: *mut c_char,
) -> c_int {
    // SAFETY: `name` ends in a zero, and `full` has `room` bytes.
    unsafe {
        let length = CStr::from_ptr(name).count_bytes() + 1;
        if length > room as usize {
            return ffi::SQLITE_CANTOPEN;
        }
        full.copy_from(name, length);
    }
    ffi::SQLITE_OK
}

/// A local database of the same name may have a journal or a WAL, which is not this one's.
unsafe extern "C" fn access(
    _: *mut sqlite3_vfs,
    _: *const c_char,
    _: c_int,
    exists: *mut c_int,
) -> c_int {
    // SAFETY: `exists` is SQLite's place for the answer.
    unsafe { *exists = 0 };
    ffi::SQLITE_OK
}

extern "C" fn delete(_: *mut sqlite3_vfs, _: *const c_char, _: c_int) -> c_int {
    ffi::SQLITE_READONLY
}

unsafe extern "C" fn open_file(
    vfs: *mut sqlite3_vfs,
    name: *const c_char,
    file: *mut sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    // SAFETY: `vfs` is ours. `file` has `szOsFile` bytes, which is enough for either kind. `name` is
    // null for a temporary file, and otherwise ends in a zero. `granted` may be null.
    unsafe {
        let Vfs { system, open, .. } = *vfs.cast::<Vfs>();
        if let Some(open_temporary) = (*system).xOpen.filter(|_| name.is_null()) {
            return open_temporary(system, name, file, flags, granted);
        }
        let is_database = !name.is_null() && flags & ffi::SQLITE_OPEN_MAIN_DB != 0;
        let opened = is_database.then(|| contain(|| Ok(open(CStr::from_ptr(name)))));
        let Some(Ok(Some(source))) = opened else {
            (*file).pMethods = std::ptr::null();
            return ffi::SQLITE_CANTOPEN;
        };
        let base = sqlite3_file { pMethods: &METHODS };
        file.cast::<File>().write(File { base, source: Box::into_raw(source) });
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
    xSync: Some(sync),
    xFileSize: Some(file_size),
    xLock: Some(lock),
    xUnlock: Some(unlock),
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

/// Gives SQLite the result of `work`, or `failure` once the source has been told the cause.
///
/// # Safety
/// `open_file` has opened `file`, and one thread uses it at a time.
unsafe fn with_source(
    file: *mut sqlite3_file,
    failure: c_int,
    work: impl FnOnce(&mut dyn Source) -> Result<c_int>,
) -> c_int {
    // SAFETY: the caller's promise.
    let source = unsafe { &mut *(*file.cast::<File>()).source };
    contain(|| work(source)).unwrap_or_else(|error| {
        let _ = catch_unwind(AssertUnwindSafe(|| source.report(error)));
        failure
    })
}

unsafe extern "C" fn close(file: *mut sqlite3_file) -> c_int {
    // SAFETY: `open_file` made the file and the box, and SQLite closes a file once.
    let source = unsafe { Box::from_raw((*file.cast::<File>()).source) };
    let _ = catch_unwind(AssertUnwindSafe(|| drop(source)));
    ffi::SQLITE_OK
}

unsafe extern "C" fn read(
    file: *mut sqlite3_file,
    buffer: *mut c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: the file is open. `buffer` has `length` bytes, which are given a value before a slice
    // refers to them. SQLite also needs the zeros after a short read.
    unsafe {
        buffer.write_bytes(0, length as usize);
        let buffer = std::slice::from_raw_parts_mut(buffer.cast(), length as usize);
        with_source(file, ffi::SQLITE_IOERR_READ, |source| {
            let is_full = fill(source.pages(), offset as u64, buffer)?;
            Ok(if is_full { ffi::SQLITE_OK } else { ffi::SQLITE_IOERR_SHORT_READ })
        })
    }
}

unsafe extern "C" fn file_size(file: *mut sqlite3_file, size: *mut i64) -> c_int {
    // SAFETY: the file is open, and `size` is SQLite's place for the answer.
    unsafe {
        with_source(file, ffi::SQLITE_IOERR_FSTAT, |source| {
            *size = bytes(source.pages()) as i64;
            Ok(ffi::SQLITE_OK)
        })
    }
}

unsafe extern "C" fn lock(file: *mut sqlite3_file, level: c_int) -> c_int {
    let begin = |source: &mut dyn Source| match level {
        ffi::SQLITE_LOCK_SHARED => source.begin().map(|()| ffi::SQLITE_OK),
        _ => Ok(ffi::SQLITE_READONLY),
    };
    // SAFETY: the file is open.
    unsafe { with_source(file, ffi::SQLITE_CANTOPEN, begin) }
}

unsafe extern "C" fn unlock(file: *mut sqlite3_file, level: c_int) -> c_int {
    let end = |source: &mut dyn Source| {
        if level == ffi::SQLITE_LOCK_NONE {
            source.end();
        }
        Ok(ffi::SQLITE_OK)
    };
    // SAFETY: the file is open.
    unsafe { with_source(file, ffi::SQLITE_IOERR_UNLOCK, end) }
}

unsafe extern "C" fn control(
    file: *mut sqlite3_file,
    operation: c_int,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the file is open, and the arguments are passed on as they came.
    unsafe { with_source(file, ffi::SQLITE_ERROR, |it| Ok(it.control(operation, argument))) }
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

extern "C" fn sync(_: *mut sqlite3_file, _: c_int) -> c_int {
    ffi::SQLITE_OK
}

extern "C" fn characteristics(_: *mut sqlite3_file) -> c_int {
    0
}
