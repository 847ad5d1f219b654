//! Reading a database, its WAL and the WAL index through the descriptors that SQLite has open.
//!
//! SQLite's locks belong to the process, and closing any other descriptor of the database or its
//! `-shm` would drop them all. So we open none, and a database costs no more descriptors than one
//! connection does.

#![expect(unsafe_code, reason = "rusqlite does not wrap the methods of `sqlite3_file`")]

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};

use base::{Error, Result};
use rusqlite::{Connection, ffi};

use crate::wal::Index;

/// The largest page, which is the most that SQLite itself reads at once.
const READ_BYTES_MAX: usize = 64 << 10;
const INDEX_REGION_BYTES: c_int = 32 << 10;

/// The open files of one connection.
pub struct SqliteFiles {
    db: File,
    /// In WAL mode: the WAL, and the start of its mapped index.
    wal: Option<(File, NonNull<u32>)>,
}

// SAFETY: with memory-mapped I/O off, as it is by default, a read is a `pread` on a descriptor that
// does not change while the file is open. The index is memory that SQLite shares between processes.
unsafe impl Send for SqliteFiles {}
// SAFETY: as above.
unsafe impl Sync for SqliteFiles {}

struct File(NonNull<ffi::sqlite3_file>);

impl SqliteFiles {
    /// # Safety
    /// The connection must stay in the read transaction that it is in for as long as this is used.
    pub unsafe fn of(connection: &Connection) -> Result<Self> {
        let db = File::of(connection, ffi::SQLITE_FCNTL_FILE_POINTER)?;
        // A reader has no rollback journal open, so this is the WAL or nothing.
        let Ok(wal) = File::of(connection, ffi::SQLITE_FCNTL_JOURNAL_POINTER) else {
            return Ok(Self { db, wal: None });
        };
        let mut index = ptr::null_mut();
        if let Some(map) = db.methods().xShmMap {
            // SAFETY: the file is open. The transaction has mapped this region, so this only looks it up.
            unsafe { map(db.0.as_ptr(), 0, INDEX_REGION_BYTES, 0, &mut index) };
        }
        let index = NonNull::new(index.cast()).ok_or_else(|| {
            Error::failed("SQLite cannot share the WAL index; the -shm file must be writable")
        })?;
        Ok(Self { db, wal: Some((wal, index)) })
    }

    /// Reads the first bytes of a file, which need not be a database, and takes no lock.
    pub fn read_start(connection: &Connection, target: &mut [u8]) -> Result<()> {
        Ok(File::of(connection, ffi::SQLITE_FCNTL_FILE_POINTER)?.read(target, 0).map(drop)?)
    }

    pub fn is_wal(&self) -> bool {
        self.wal.is_some()
    }

    /// What lies past the end of the file reads as zeros, as it does for SQLite.
    pub fn read_db(&self, target: &mut [u8], offset: u64) -> io::Result<()> {
        self.db.read(target, offset).map(drop)
    }

    pub fn read_wal(&self, target: &mut [u8], offset: u64) -> io::Result<()> {
        match &self.wal {
            Some((wal, _)) if wal.read(target, offset)? => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// `None` while a writer is changing it. The caller has seen that the `-shm` is not cut short.
    pub fn index(&self) -> Option<Index> {
        let (_, start) = self.wal.as_ref()?;
        fence(Ordering::SeqCst);
        // SAFETY: the region is mapped, aligned, and far longer than the header.
        let words: [u32; Index::BYTES / 4] =
            std::array::from_fn(|at| unsafe { start.add(at).read_volatile() });
        fence(Ordering::SeqCst);
        Index::parse(words.map(u32::to_ne_bytes).as_flattened().try_into().ok()?)
    }
}

impl File {
    fn of(connection: &Connection, which: c_int) -> Result<Self> {
        let mut file: *mut ffi::sqlite3_file = ptr::null_mut();
        // SAFETY: the handle is open, and both requests store one pointer to a `sqlite3_file`.
        let file = unsafe {
            ffi::sqlite3_file_control(
                connection.handle(),
                c"main".as_ptr(),
                which,
                (&raw mut file).cast(),
            );
            NonNull::new(file).filter(|file| !file.as_ref().pMethods.is_null())
        };
        file.map(Self).ok_or_else(|| Error::failed("SQLite has not opened the file"))
    }

    fn methods(&self) -> &ffi::sqlite3_io_methods {
        // SAFETY: the file is open, so it has methods.
        unsafe { &*self.0.as_ref().pMethods }
    }

    /// False if the file ends sooner. SQLite then fills the rest with zeros.
    fn read(&self, target: &mut [u8], offset: u64) -> io::Result<bool> {
        let read = self.methods().xRead.expect("every file can be read");
        let mut is_whole = true;
        for (part, at) in target.chunks_mut(READ_BYTES_MAX).zip((offset..).step_by(READ_BYTES_MAX))
        {
            let (buffer, length) = (part.as_mut_ptr().cast::<c_void>(), part.len() as c_int);
            // SAFETY: the file is open, and the buffer has that length.
            match unsafe { read(self.0.as_ptr(), buffer, length, at.cast_signed()) } {
                ffi::SQLITE_OK => {}
                ffi::SQLITE_IOERR_SHORT_READ => is_whole = false,
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(is_whole)
    }
}
