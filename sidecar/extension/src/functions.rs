//! The SQL functions. Each puts a PRAGMA to the database that is a replica.

// SQLite calls them through C function pointers.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;

use rusqlite::ffi::{self, sqlite3, sqlite3_context, sqlite3_value};

use crate::host::{Routines, host};

struct Function {
    name: &'static CStr,
    pragma: &'static CStr,
    /// Whether its first argument is the PRAGMA's value.
    sets: bool,
}

const TXID: &CStr = c"litestream_txid";
const LAG: &CStr = c"litestream_lag";
const TIME: &CStr = c"litestream_time";

static FUNCTIONS: [Function; 4] = [
    Function { name: TXID, pragma: TXID, sets: false },
    Function { name: LAG, pragma: LAG, sets: false },
    Function { name: TIME, pragma: TIME, sets: false },
    Function { name: c"litestream_set_time", pragma: TIME, sets: true },
];

/// Every connection gets them, since any may attach a replica later. It never makes an open fail.
pub unsafe extern "C" fn register(db: *mut sqlite3, _: *mut *mut c_char, _: Routines) -> c_int {
    for function in &FUNCTIONS {
        // A view or a trigger from the replica must not move its reader in time.
        let flags = ffi::SQLITE_UTF8 | if function.sets { ffi::SQLITE_DIRECTONLY } else { 0 };
        let (name, data) = (function.name.as_ptr(), (&raw const *function).cast_mut().cast());
        // One more argument names an attached database.
        for count in [0, 1].map(|more| c_int::from(function.sets) + more) {
            // SAFETY: the connection is open, and `data` is static and only read.
            unsafe { host().create_function(db, name, count, flags, data, call, null(), null()) };
        }
    }
    ffi::SQLITE_OK
}

unsafe extern "C" fn call(
    context: *mut sqlite3_context,
    count: c_int,
    values: *mut *mut sqlite3_value,
) {
    let host = host();
    // SAFETY: SQLite passes `count` values, and the data that `register` gave it. It copies a result.
    unsafe {
        let function = &*host.user_data(context).cast::<Function>();
        let arguments: Vec<_> =
            (0..count as usize).map(|at| host.value_text(*values.add(at))).collect();
        match answer(host.context_db_handle(context), function, &arguments) {
            Ok(None) => {}
            Ok(Some(text)) if function.name == LAG => {
                host.result_int64(context, text.parse().unwrap_or(-1));
            }
            Ok(Some(text)) => {
                let bytes = text.len() as c_int;
                host.result_text(context, text.as_ptr().cast(), bytes, ffi::SQLITE_TRANSIENT());
            }
            Err(text) => host.result_error(context, text.as_ptr().cast(), text.len() as c_int),
        }
    }
}

/// # Safety
/// `db` is open, and each argument is null or ends in a zero.
unsafe fn answer(
    db: *mut sqlite3,
    function: &Function,
    arguments: &[*const c_char],
) -> Result<Option<String>, String> {
    let (value, schema) = arguments.split_at(usize::from(function.sets));
    if value.iter().any(|text| text.is_null()) {
        return Err("timestamp required".into());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let is_replica = |name: &CString| host().pragma(db, name, LAG, null()) != Ok(None);
        let mut schemas = match schema {
            [name] if !name.is_null() => vec![CStr::from_ptr(*name).into()],
            _ if is_replica(&c"main".into()) => vec![c"main".into()],
            _ => host().schemas(db),
        };
        // The temporary database has no file to ask until it is first used.
        schemas.retain(|name| **name != *c"temp" && is_replica(name));
        match &schemas[..] {
            [only] => host().pragma(db, only, function.pragma, *value.first().unwrap_or(&null())),
            [] => Err("the database was not opened with vfs=litestream".into()),
            _ => Err("several replicas are attached; name one in a last argument".into()),
        }
    }
}
