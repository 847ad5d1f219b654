//! The SQLite of the program that has loaded the extension. No other is ever called.

// It is reached through a table of C function pointers.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock};

use base::mutex::lock;
use base::{Error, Result};
use rusqlite::ffi::{self, sqlite3, sqlite3_context, sqlite3_value, sqlite3_vfs};

/// `sqlite3_api_routines`, which has only ever grown at its end.
pub type Routines = *const *const c_void;
pub type Function = unsafe extern "C" fn(*mut sqlite3_context, c_int, *mut *mut sqlite3_value);
type RowCallback =
    unsafe extern "C" fn(*mut c_void, c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;

/// The first with `sqlite3_uri_key`.
const VERSION_MIN: c_int = 3_031_000;

static HOST: OnceLock<Host> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Host(Routines);

/// Declares each routine with its place in the table, as in `sqlite3ext.h`.
macro_rules! routines {
    ($($place:literal $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        impl Host {
            $(#[allow(clippy::too_many_arguments)]
            $visibility unsafe fn $name(self, $($argument: $type),*) -> $result {
                // SAFETY: the table has a function of this type there. The arguments are the caller's.
                unsafe {
                    let slot = self.0.add($place);
                    (*slot.cast::<unsafe extern "C" fn($($type),*) -> $result>())($($argument),*)
                }
            })+
        }
    };
}

routines! {
    45 pub fn create_function(db: *mut sqlite3, name: *const c_char, count: c_int, flags: c_int, data: *mut c_void, call: Function, step: *const c_void, last: *const c_void) -> c_int;
    55 fn exec(db: *mut sqlite3, sql: *const c_char, row: RowCallback, data: *mut c_void, message: *mut *mut c_char) -> c_int;
    58 fn free(memory: *mut c_void) -> ();
    67 fn libversion_number() -> c_int;
    68 fn malloc(bytes: c_int) -> *mut c_void;
    80 pub fn result_error(context: *mut sqlite3_context, text: *const c_char, bytes: c_int) -> ();
    83 pub fn result_int64(context: *mut sqlite3_context, number: i64) -> ();
    85 pub fn result_text(context: *mut sqlite3_context, text: *const c_char, bytes: c_int, release: ffi::sqlite3_destructor_type) -> ();
    101 pub fn user_data(context: *mut sqlite3_context) -> *mut c_void;
    109 pub fn value_text(value: *mut sqlite3_value) -> *const c_char;
    127 fn file_control(db: *mut sqlite3, schema: *const c_char, operation: c_int, argument: *mut c_void) -> c_int;
    141 fn vfs_find(name: *const c_char) -> *mut sqlite3_vfs;
    142 pub fn vfs_register(vfs: *mut sqlite3_vfs, is_default: c_int) -> c_int;
    149 pub fn context_db_handle(context: *mut sqlite3_context) -> *mut sqlite3;
    180 pub fn db_filename(db: *mut sqlite3, schema: *const c_char) -> *const c_char;
    187 pub fn uri_boolean(name: *const c_char, key: *const c_char, default: c_int) -> c_int;
    189 fn uri_parameter(name: *const c_char, key: *const c_char) -> *const c_char;
    192 pub fn auto_extension(entry: unsafe extern "C" fn(*mut sqlite3, *mut *mut c_char, Routines) -> c_int) -> c_int;
    245 fn uri_key(name: *const c_char, number: c_int) -> *const c_char;
}

// SAFETY: the table is a constant of the host's.
unsafe impl Send for Host {}
// SAFETY: the same.
unsafe impl Sync for Host {}

pub fn host() -> Host {
    *HOST.get().expect("SQLite calls nothing before the entry point")
}

/// # Safety
/// `text` is null, or ends in a zero.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

impl Host {
    /// # Safety
    /// `routines` is what SQLite has given to an entry point.
    pub unsafe fn new(routines: Routines) -> Self {
        Self(routines)
    }

    /// Makes this the [`host`], and runs `set_up` unless that has succeeded before.
    pub fn adopt(self, set_up: impl FnOnce() -> Result<()>) -> Result<()> {
        static IS_SET_UP: Mutex<bool> = Mutex::new(false);
        // SAFETY: every version has this routine.
        if unsafe { self.libversion_number() } < VERSION_MIN {
            return Err(Error::usage("the extension needs SQLite 3.31 or newer"));
        }
        if *HOST.get_or_init(|| self) != self {
            return Err(Error::usage("another SQLite in this process has loaded the extension")
                .with_hint("load a copy of the file"));
        }
        let mut is_set_up = lock(&IS_SET_UP);
        if !*is_set_up {
            set_up()?;
            *is_set_up = true;
        }
        Ok(())
    }

    /// The default VFS may be a wrapper, whose methods work only with its own address.
    pub fn system_vfs(self) -> Option<*mut sqlite3_vfs> {
        // SAFETY: a null name asks for the default.
        let found = [c"unix".as_ptr(), null()].map(|name| unsafe { self.vfs_find(name) });
        found.into_iter().find(|vfs| !vfs.is_null())
    }

    /// A copy that SQLite will free. It is null if there is no memory.
    pub fn text(self, text: &str) -> *mut c_char {
        // SAFETY: the memory has room for the text and a zero.
        unsafe {
            let copy = self.malloc(text.len() as c_int + 1).cast::<u8>();
            if !copy.is_null() {
                copy.copy_from(text.as_ptr(), text.len());
                copy.add(text.len()).write(0);
            }
            copy.cast()
        }
    }

    /// # Safety
    /// `name` is at the address that SQLite has given to `xOpen`.
    pub unsafe fn parameters(self, name: &CStr) -> Vec<(String, String)> {
        // SAFETY: the caller's promise. Past the last key, SQLite gives null.
        let parameter = |number| unsafe {
            let key = self.uri_key(name.as_ptr(), number);
            Some((string(key)?, string(self.uri_parameter(name.as_ptr(), key))?))
        };
        (0..).map_while(parameter).collect()
    }

    /// The names of a connection's databases.
    ///
    /// # Safety
    /// `db` is open.
    pub unsafe fn schemas(self, db: *mut sqlite3) -> Vec<CString> {
        unsafe extern "C" fn row(
            names: *mut c_void,
            _: c_int,
            values: *mut *mut c_char,
            _: *mut *mut c_char,
        ) -> c_int {
            // SAFETY: `names` is the vector below, and the second column is a name.
            unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr(*values.add(1)).into()) };
            ffi::SQLITE_OK
        }
        let mut names = Vec::<CString>::new();
        let sql = c"PRAGMA database_list".as_ptr();
        // SAFETY: the caller's promise.
        unsafe { self.exec(db, sql, row, (&raw mut names).cast(), null_mut()) };
        names
    }

    /// Puts a PRAGMA straight to the VFS of a database. `None` if that gives no answer.
    ///
    /// # Safety
    /// `db` is open.
    pub unsafe fn pragma(
        self,
        db: *mut sqlite3,
        schema: &CStr,
        name: &CStr,
        value: *const c_char,
    ) -> Result<Option<String>, String> {
        let mut words = [null(), name.as_ptr(), value, null()];
        // SAFETY: the caller's promise. The VFS leaves text from SQLite's allocator in the first word.
        unsafe {
            let argument = words.as_mut_ptr().cast();
            let status = self.file_control(db, schema.as_ptr(), ffi::SQLITE_FCNTL_PRAGMA, argument);
            let answer = string(words[0]);
            self.free(words[0].cast_mut().cast());
            match status {
                ffi::SQLITE_OK | ffi::SQLITE_NOTFOUND => Ok(answer),
                _ => Err(answer.unwrap_or_else(|| format!("there is no database {schema:?}"))),
            }
        }
    }
}
