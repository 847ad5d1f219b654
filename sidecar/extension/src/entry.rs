//! What the library exports.

// SQLite finds these by name, and passes pointers.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

use base::{Error, Result};
use query::vfs::calls::{self, contain};
use rusqlite::ffi::{self, sqlite3};

use crate::host::{Host, Routines};
use crate::{file, functions, logging};

/// The entry point that Litestream's has, and that SQLite derives from the file's name.
///
/// # Safety
/// Only SQLite calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sqlite3_litestreamvfs_init(
    db: *mut sqlite3,
    message: *mut *mut c_char,
    routines: Routines,
) -> c_int {
    // SAFETY: the same arguments.
    unsafe { load(db, message, routines) }
}

/// The entry point that SQLite finds whatever the file is called.
///
/// # Safety
/// Only SQLite calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sqlite3_extension_init(
    db: *mut sqlite3,
    message: *mut *mut c_char,
    routines: Routines,
) -> c_int {
    // SAFETY: the same arguments.
    unsafe { load(db, message, routines) }
}

unsafe fn load(db: *mut sqlite3, message: *mut *mut c_char, routines: Routines) -> c_int {
    // SAFETY: these are the arguments of an entry point.
    unsafe {
        let host = Host::new(routines);
        let register = || -> Result<()> {
            host.adopt(|| {
                logging::install()?;
                let system = host.system_vfs().ok_or_else(|| Error::failed("SQLite has no VFS"))?;
                host.vfs_register(calls::vfs(c"litestream", system, file::open), 0);
                Ok(())
            })?;
            host.auto_extension(functions::register);
            functions::register(db, message, routines);
            Ok(())
        };
        match contain(register) {
            // The VFS and its threads must outlive the connection that has loaded them.
            Ok(()) => ffi::SQLITE_OK_LOAD_PERMANENTLY,
            Err(error) => {
                *message = host.text(&logging::describe(&error));
                ffi::SQLITE_ERROR
            }
        }
    }
}

// The AWS SDK turns on the C interface of the crate crc-fast, and rustc would export that too.
#[cfg(target_os = "linux")]
std::arch::global_asm!(
    ".irp name, checksum, checksum_combine, checksum_combine_with_params, checksum_file,\
     checksum_file_with_params, checksum_with_params, clear_error, crc32_iscsi,\
     crc32_iso_hdlc, crc64_nvme, digest_combine, digest_finalize, digest_finalize_reset,\
     digest_free, digest_get_amount, digest_get_state, digest_new,\
     digest_new_with_init_state, digest_new_with_params, digest_reset, digest_update,\
     error_message, get_calculator_target, get_custom_params, get_last_error, get_version",
    ".hidden crc_fast_\\name",
    ".endr",
);
