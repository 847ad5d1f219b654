//! A replica as SQLite sees it: a file that is locked and read, and that answers PRAGMAs.

// SQLite passes pointers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use base::{Error, Result, printable};
use query::vfs::calls::{Pages, Source};
use rusqlite::ffi::{self, sqlite3};

use crate::host::{host, string};
use crate::logging;
use crate::options::{Options, Parameters, refuse_writing, switch};
use crate::view::View;

struct File {
    view: View,
    /// SQLite keeps it for as long as the file is open.
    name: *const c_char,
    /// Whether its URI asks for a replica. If not, it may only have inherited the VFS.
    is_asked_for: bool,
    /// Where SQLite keeps the connection that is using the file.
    connection: Option<*const *mut sqlite3>,
}

/// SQLite has no place for the cause of a failure to open, so that goes to the log.
pub fn open(name: &CStr) -> Option<Box<dyn Source>> {
    // SAFETY: an opener is given the address that `xOpen` was.
    let parameters = Parameters(unsafe { host().parameters(name) });
    // SAFETY: the same.
    let is_on = |key: &CStr| unsafe { host().uri_boolean(name.as_ptr(), key.as_ptr(), 0) } != 0;
    let takes_no_locks = is_on(c"immutable") || is_on(c"nolock");
    let is_asked_for = ["vfs", "replica_url"].iter().any(|key| parameters.get(key).is_some());
    let open = || View::open(Options::read(&parameters)?, takes_no_locks);
    match open() {
        Ok(view) => {
            Some(Box::new(File { view, name: name.as_ptr(), is_asked_for, connection: None }))
        }
        Err(error) => {
            let name = printable(&name.to_string_lossy());
            logging::failure(&error.during(format!("open {name}")));
            None
        }
    }
}

impl File {
    /// `None` for a PRAGMA that is not ours, or has no result.
    fn pragma(&mut self, name: &str, value: Option<&str>) -> Result<Option<String>> {
        let name = name.to_ascii_lowercase();
        let Some(key) = name.strip_prefix("litestream_") else { return Ok(None) };
        let answer = match (key, value) {
            ("time", Some(point)) => return self.view.travel(point).map(|()| None),
            ("write_enabled", Some(value)) => return refuse_writing(switch(value)?).map(|()| None),
            ("txid", _) => self.view.shown()?.txid().to_string(),
            ("time", _) => self.view.time()?.to_string(),
            ("lag", _) => self.view.follower()?.lag().as_secs().to_string(),
            ("write_enabled", _) => "0".into(),
            ("hydration_progress", _) => match self.view.follower()?.hydration() {
                Some(copy) => format!("{:.1}", copy.percent()),
                None => "0".into(),
            },
            ("hydration_file", _) => match self.view.follower()?.hydration() {
                Some(copy) => copy.path.display().to_string(),
                None => String::new(),
            },
            _ => return Ok(None),
        };
        match value {
            Some(_) => Err(Error::usage(format!("{name} cannot be set"))),
            None => Ok(Some(answer)),
        }
    }

    /// ATTACH and VACUUM INTO use the connection's VFS for a plain path too.
    fn is_meant_to_be_local(&self) -> bool {
        // SAFETY: SQLite is calling from that connection, which has a main database.
        let main = |it: *const *mut sqlite3| unsafe { host().db_filename(*it, c"main".as_ptr()) };
        !self.is_asked_for && self.connection.is_some_and(|it| main(it) != self.name)
    }
}

impl Source for File {
    fn pages(&mut self) -> &mut dyn Pages {
        &mut self.view
    }

    fn report(&mut self, error: Error) {
        logging::failure(&error);
    }

    fn begin(&mut self) -> Result<()> {
        if self.is_meant_to_be_local() {
            return Err(Error::usage(
                "a path that is attached to a replica would be that replica again",
            )
            .with_hint("name a local file as 'file:PATH?vfs=unix'"));
        }
        self.view.begin()
    }

    fn end(&mut self) {
        self.view.end();
    }

    unsafe fn control(&mut self, operation: c_int, argument: *mut c_void) -> c_int {
        if operation == ffi::SQLITE_FCNTL_PDB {
            self.connection = Some(argument.cast());
        }
        if operation != ffi::SQLITE_FCNTL_PRAGMA {
            return ffi::SQLITE_NOTFOUND;
        }
        let words = argument.cast::<*mut c_char>();
        // SAFETY: the three words are for the answer, the name, and the value or null.
        unsafe {
            let (name, value) = (string(*words.add(1)).unwrap_or_default(), string(*words.add(2)));
            let (status, text) = match self.pragma(&name, value.as_deref()) {
                // SQLite then does nothing. Success with no text would be a column with no name,
                // which Python takes for a lack of memory.
                Ok(None) => return ffi::SQLITE_NOTFOUND,
                Ok(Some(answer)) => (ffi::SQLITE_OK, answer),
                Err(error) => (ffi::SQLITE_ERROR, logging::describe(&error)),
            };
            *words = host().text(&text);
            status
        }
    }
}
