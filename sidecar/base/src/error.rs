//! The one error type of the product, sorted by the caller's next move.

use std::borrow::Cow;
use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The arguments or the settings are wrong; the user must change them.
    Usage,
    /// It may work later. A write that ends this way may have taken effect.
    Unavailable,
    /// What was asked for does not exist.
    NotFound,
    /// Stored bytes are not what they should be.
    Damaged,
    /// Going on would harm data or another owner; a person must decide.
    Refused,
    /// Anything else: permissions, a missing bucket, a local I/O error.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: Kind,
    /// A stable name that programs may match on.
    pub code: Option<Cow<'static, str>>,
    /// The cause, and what was and was not changed.
    pub message: String,
    /// What to do about it.
    pub hint: Option<String>,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, code: None, message: message.to_string(), hint: None }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(Kind::NotFound, message)
    }

    pub fn damaged(message: impl Display) -> Self {
        Self::new(Kind::Damaged, message)
    }

    pub fn refused(message: impl Display) -> Self {
        Self::new(Kind::Refused, message)
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Kind::Failed, message)
    }

    pub fn with_code(mut self, code: impl Into<Cow<'static, str>>) -> Self {
        self.code = Some(code.into());
        self
    }

    pub fn with_hint(mut self, hint: impl Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    /// Puts what was being done in front of the cause.
    pub fn during(mut self, action: impl Display) -> Self {
        self.message = format!("{action}: {}", self.message);
        self
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] that travelled through a reader or a writer comes out as it went in.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(Self::failed)
    }
}

#[cfg(feature = "sqlite")]
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::Error::{
            IntegralValueOutOfRange, InvalidColumnType, SqliteFailure, Utf8Error,
        };
        use rusqlite::ErrorCode::{DatabaseBusy, DatabaseCorrupt, DatabaseLocked, NotADatabase};
        let kind = match (error.sqlite_error_code(), &error) {
            (Some(DatabaseBusy | DatabaseLocked), _) => Kind::Unavailable,
            (Some(DatabaseCorrupt | NotADatabase), _)
            | (_, IntegralValueOutOfRange(..) | InvalidColumnType(..) | Utf8Error(..)) => {
                Kind::Damaged
            }
            // SQLite has no code of its own for a bad schema format in the header.
            (_, SqliteFailure(_, Some(text))) if text == "unsupported file format" => Kind::Damaged,
            _ => Kind::Failed,
        };
        Self::new(kind, error)
    }
}

pub trait Context<T> {
    /// Names the action that failed: `fs::read(path).during(|| format!("read {}", path.display()))`.
    fn during<D: Display>(self, action: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn during<D: Display>(self, action: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().during(action()))
    }
}

/// Escapes control characters, so that text from a bucket cannot steer a terminal or forge a line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}
