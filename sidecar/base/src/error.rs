//! The one error type of the product, sorted by the caller's next move.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::{Code, Kind, redact};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How far the commits of a write that failed have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Commits {
    NothingWritten,
    SavedLocally,
    PerhapsPublished,
    /// The head is stored, but the lease could not be checked afterwards.
    Published,
    Acknowledged,
}

impl Display for Commits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NothingWritten => "nothing was written",
            Self::SavedLocally => "the commits are saved in the copy, but are not published",
            Self::PerhapsPublished => {
                "the commits are saved in the copy, and may or may not be published"
            }
            Self::Published => {
                "the commits were published, but a later writer may not have seen them"
            }
            Self::Acknowledged => "the commits were published",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    /// A stable name that programs may match on.
    pub code: Option<Code>,
    /// The cause. To show it, use [`Display`], which adds how far the commits got.
    pub message: String,
    /// `None` outside a write.
    pub commits: Option<Commits>,
    /// What to do about it.
    pub hint: Option<String>,
    /// The error of the system or library that this one reports.
    pub source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// A URL in the message loses its secrets, as it does in a hint.
    pub fn new(kind: Kind, message: impl Display) -> Self {
        let message = redact(&message.to_string());
        Self { kind, code: None, message, commits: None, hint: None, source: None }
    }

    /// An error of the kind that the code has.
    pub fn of(code: Code, message: impl Display) -> Self {
        Self::failed(message).with_code(code)
    }

    /// Reports another error in its own words, and keeps it as the source.
    pub fn from_source(kind: Kind, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::new(kind, &source).with_source(source)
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

    /// The error also takes the code's kind, if it has one.
    pub fn with_code(mut self, code: Code) -> Self {
        self.kind = code.kind().unwrap_or(self.kind);
        self.code = Some(code);
        self
    }

    /// Reports this error under another code. The original, with its own code, becomes the source.
    pub fn reported_as(self, code: Code) -> Self {
        self.clone().with_source(self).with_code(code)
    }

    pub fn with_commits(mut self, commits: Commits) -> Self {
        self.commits = Some(commits);
        self
    }

    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }

    pub fn with_hint(mut self, hint: impl Display) -> Self {
        self.hint = Some(redact(&hint.to_string()));
        self
    }

    /// Puts what was being done in front of the cause.
    pub fn during(mut self, action: impl Display) -> Self {
        self.message = format!("{}: {}", redact(&action.to_string()), self.message);
        self
    }

    pub fn has_code(&self, code: Code) -> bool {
        self.code == Some(code)
    }

    /// The status of one of our own commands. It says "try again" only if that repeats no commit,
    /// or if the code says that the commits need confirming and no more.
    pub fn exit_status(&self) -> u8 {
        let has_committed = self.commits > Some(Commits::NothingWritten);
        let kind = match self.kind {
            Kind::Unavailable if has_committed && !self.has_code(Code::ReplicationUnconfirmed) => {
                Kind::Failed
            }
            Kind::Usage if self.code.is_some_and(|code| code.kind().is_none()) => Kind::Failed,
            kind => kind,
        };
        kind.exit_status()
    }

    /// The first error of type `T` among this one's sources.
    pub fn find_source<T: std::error::Error + 'static>(&self) -> Option<&T> {
        std::iter::successors(std::error::Error::source(self), |error| error.source())
            .find_map(|error| error.downcast_ref())
    }

    /// Whether the system or SQLite found no room on a disk.
    pub fn is_disk_full(&self) -> bool {
        #[cfg(feature = "sqlite")]
        if let Some(error) = self.find_source::<rusqlite::Error>() {
            return error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
        }
        self.find_source::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::StorageFull)
    }
}

/// Two errors are equal if they tell the user the same.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.code, &self.message, self.commits, &self.hint)
            == (other.kind, other.code, &other.message, other.commits, &other.hint)
    }
}

impl Eq for Error {}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.commits.map_or(Ok(()), |commits| write!(f, "; {commits}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// An [`Error`] that travelled through a reader or a writer comes out as it went in.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| Self::from_source(Kind::Failed, error))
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
        Self::from_source(kind, error)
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
