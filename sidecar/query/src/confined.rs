//! Running a stranger's SQL in a process that has other work.
//!
//! Beyond what [`sql::run`] refuses, it bounds time and memory, and allows no PRAGMA that sets
//! anything, since some hold for the whole process.

// SQLite takes these hooks as C function pointers.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Instant;

use base::{Code, Error, Result};
use rusqlite::ffi::{self, sqlite3_mem_methods};

use crate::sql::{self, Sink};
use crate::vfs::Database;

const MEMORY_BYTES_MAX: i64 = 64 << 20;
/// One call of a function cannot be interrupted, and some take the product of two lengths.
const VALUE_BYTES_MAX: c_int = 1 << 20;
const PATTERN_BYTES_MAX: c_int = 1000;
const STEPS_PER_LOOK: c_int = 100;
/// Their argument says what to show.
const DESCRIBING_PRAGMAS: [&str; 10] = [
    "foreign_key_check",
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
    "quick_check",
    "table_info",
    "table_list",
    "table_xinfo",
];

#[derive(Clone, Copy)]
struct Allowance {
    deadline: Instant,
    bytes_left: i64,
    has_run_out: bool,
}

thread_local! {
    static ALLOWANCE: Cell<Option<Allowance>> = const { Cell::new(None) };
}

/// SQLite's own `xMalloc`, `xFree`, `xRealloc` and `xSize`.
struct Allocator(
    unsafe extern "C" fn(c_int) -> *mut c_void,
    unsafe extern "C" fn(*mut c_void),
    unsafe extern "C" fn(*mut c_void, c_int) -> *mut c_void,
    unsafe extern "C" fn(*mut c_void) -> c_int,
);

static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();

/// Must come once, before any other use of SQLite. Its own limit on memory would hold for the whole
/// process, and so would make replication fail too.
pub fn prepare_process() -> Result<()> {
    // SAFETY: no other thread uses SQLite yet. The methods are plain data, which it copies.
    let status = unsafe {
        let mut methods: sqlite3_mem_methods = std::mem::zeroed();
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_GETMALLOC, &raw mut methods);
        let sqlite3_mem_methods {
            xMalloc: Some(a),
            xFree: Some(b),
            xRealloc: Some(c),
            xSize: Some(d),
            ..
        } = methods
        else {
            return Err(Error::failed("SQLite is already in use"));
        };
        ALLOCATOR.get_or_init(|| Allocator(a, b, c, d));
        methods.xMalloc = Some(allocate);
        methods.xFree = Some(free);
        methods.xRealloc = Some(resize);
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_MALLOC, &raw const methods)
    };
    if status == ffi::SQLITE_OK {
        Ok(())
    } else {
        Err(Error::failed("SQLite refuses our allocator"))
    }
}

/// As [`sql::run`], and no more than that if there is no deadline.
pub fn run(
    db: &Database,
    sql: &str,
    sink: &mut impl Sink,
    deadline: Option<Instant>,
) -> Result<()> {
    let Some(deadline) = deadline else { return sql::run(db, sql, sink) };
    // A sort then counts as memory, and cannot fill the disk.
    db.execute_batch("PRAGMA temp_store = memory").map_err(|error| db.explain(error))?;
    // SAFETY: the connection is open, and the hooks need no data.
    unsafe {
        ffi::sqlite3_limit(db.handle(), ffi::SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX);
        ffi::sqlite3_limit(db.handle(), ffi::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, PATTERN_BYTES_MAX);
        ffi::sqlite3_set_authorizer(db.handle(), Some(authorize), null_mut());
        ffi::sqlite3_progress_handler(db.handle(), STEPS_PER_LOOK, Some(is_late), null_mut());
    }
    ALLOWANCE.set(Some(Allowance { deadline, bytes_left: MEMORY_BYTES_MAX, has_run_out: false }));
    let outcome = crate::vfs::calls::contain(|| sql::run(db, sql, sink));
    let has_run_out = ALLOWANCE.take().is_some_and(|it| it.has_run_out);
    outcome.map_err(|error| match error.has_code(Code::SqlFailed) {
        true if has_run_out => {
            Error::refused(format!("the SQL needs over {} MiB of memory", MEMORY_BYTES_MAX >> 20))
        }
        true if Instant::now() >= deadline => out_of_time(),
        false if error.has_code(Code::SqlNotReadOnly) => Error { hint: None, ..error },
        _ => error,
    })
}

pub fn out_of_time() -> Error {
    Error::refused("the time limit has passed")
}

extern "C" fn is_late(_: *mut c_void) -> c_int {
    ALLOWANCE.get().is_some_and(|it| Instant::now() >= it.deadline).into()
}

unsafe extern "C" fn authorize(
    _: *mut c_void,
    action: c_int,
    name: *const c_char,
    argument: *const c_char,
    _: *const c_char,
    _: *const c_char,
) -> c_int {
    if action != ffi::SQLITE_PRAGMA || argument.is_null() {
        return ffi::SQLITE_OK;
    }
    // SAFETY: a PRAGMA has a name.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    match DESCRIBING_PRAGMAS.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(name)) {
        true => ffi::SQLITE_OK,
        false => ffi::SQLITE_DENY,
    }
}

/// False if this thread has an allowance that lacks the bytes. `bytes` is asked only then.
fn spend(bytes: impl FnOnce() -> i64) -> bool {
    let Some(mut allowance) = ALLOWANCE.get() else { return true };
    let left = allowance.bytes_left - bytes();
    if left < 0 {
        allowance.has_run_out = true;
    } else {
        allowance.bytes_left = left;
    }
    ALLOWANCE.set(Some(allowance));
    left >= 0
}

fn allocator() -> &'static Allocator {
    ALLOCATOR.wait()
}

unsafe extern "C" fn allocate(bytes: c_int) -> *mut c_void {
    // SAFETY: SQLite's argument is passed on.
    if spend(|| bytes.into()) { unsafe { allocator().0(bytes) } } else { null_mut() }
}

unsafe extern "C" fn free(memory: *mut c_void) {
    let Allocator(_, free, _, size) = allocator();
    // SAFETY: the memory is from that allocator.
    unsafe {
        spend(|| -i64::from(size(memory)));
        free(memory);
    }
}

unsafe extern "C" fn resize(memory: *mut c_void, bytes: c_int) -> *mut c_void {
    let Allocator(_, _, resize, size) = allocator();
    // SAFETY: the memory is from that allocator.
    unsafe {
        let is_allowed = spend(|| i64::from(bytes) - i64::from(size(memory)));
        if is_allowed { resize(memory, bytes) } else { null_mut() }
    }
}
