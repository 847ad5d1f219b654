//! What a turn needs to know about the contents of a database.
//!
//! Any SQLite file can be a datastore's database, and is then known only by its pages. One that
//! keeps a history of its own commits, as swamp's commit log does, can say more.

use std::collections::BTreeSet;
use std::path::Path;

use base::{Code, Error, Result, printable};
use jiff::Timestamp;
use rusqlite::Connection;

use crate::Fence;
use crate::mark::Mark;

/// Picks the implementation for a database. It is asked each time, because a restore or a command
/// can change what a database holds.
pub type ContentsOf = fn(&Connection) -> Result<&'static dyn Contents>;

/// The defaults are the answers for a database with no history of its own.
pub trait Contents: Sync {
    /// Whether the database has marks and version numbers, or may yet get them.
    fn has_history(&self) -> bool {
        false
    }

    /// The position of the newest commit.
    fn mark(&self, _db: &Connection) -> Result<Mark> {
        Ok(Mark::default())
    }

    /// The mark that `db` had when its newest commit was at `cursor`.
    fn mark_at(&self, _db: &Connection, cursor: u64) -> Result<Mark> {
        Ok(Mark { cursor, commit: None })
    }

    /// Whether the history of `db` passes through `mark`. It may go further.
    fn holds(&self, _db: &Connection, mark: &Mark) -> Result<bool> {
        Ok(mark.cursor == 0)
    }

    /// Whether `db` is compacted as far as `mark`, and so may no longer know that commit.
    fn is_compacted_to(&self, _db: &Connection, _mark: &Mark) -> Result<bool> {
        Ok(false)
    }

    /// What has been committed to `db` since `mark` was read from it.
    fn since(&self, _db: &Connection, mark: &Mark) -> Result<Since> {
        Ok(if mark.cursor == 0 { Since::Nothing } else { Since::Commits })
    }

    /// Drops the commits past `mark` from a restored database. False if it has no history to cut.
    fn truncate(&self, _db: &Connection, _mark: &Mark, _now: Timestamp) -> Result<bool> {
        Ok(false)
    }

    /// The highest fence under which the database was written, if it records that.
    fn writer_fence(&self, _db: &Connection) -> Result<Option<Fence>> {
        Ok(None)
    }

    fn claim(&self, _db: &Connection) -> Result<Option<Claim>> {
        Ok(None)
    }

    /// Shuts out writers below `fence`, and takes in the [`Spent`] numbers that were left beside the
    /// copy at `path`. Only the holder of the lease may call it.
    fn begin_write(&self, _db: &Connection, _path: &Path, _fence: Fence) -> Result<()> {
        Ok(())
    }

    /// The version numbers that `db`, which is being given up, has handed out and `kept` has not.
    fn spent_beyond(&self, _db: &Connection, _kept: &Connection) -> Result<Option<Box<dyn Spent>>> {
        Ok(None)
    }

    /// The keys of the datastore's objects in which `db` keeps content.
    fn chunk_keys(&self, _db: &Connection) -> Result<BTreeSet<String>> {
        Ok(BTreeSet::new())
    }

    /// Whether all of the user's work in `db` is in its commits. Pages that have changed without a
    /// new commit, as by a migration or a compaction, are then nothing to publish or to keep.
    fn is_all_commits(&self, _db: &Connection) -> Result<bool> {
        Ok(false)
    }

    /// How many rows hold the history of `db`, if it is all commits.
    ///
    /// Counting reads much of the log. With an `earlier` count it only adds the commits since, and so
    /// gives too many if rows were deleted meanwhile.
    fn row_count(&self, _db: &Connection, _earlier: Option<RowCount>) -> Result<Option<RowCount>> {
        Ok(None)
    }

    /// Whether `old` has a commit that `new` is not known to have.
    fn has_commits_beyond(&self, _old: &Connection, _new: &Connection) -> Result<bool> {
        Ok(false)
    }

    /// Runs before `new` replaces the copy at `path`, which is `old` unless it is missing or
    /// unreadable. It invalidates what programs have derived from commits that are about to go, and
    /// tells whether `old` has any.
    fn before_install(
        &self,
        _old: Option<&Connection>,
        _new: &Connection,
        _path: &Path,
    ) -> Result<bool> {
        Ok(false)
    }
}

/// Any SQLite file. Its mark is `{"cursor":0}`, and it is restored to a head's exact TXID or not at all.
pub struct AnyDatabase;

impl Contents for AnyDatabase {}

/// Version numbers that must not be handed out again, although their commits are dropped.
pub trait Spent: Send {
    /// Saves them durably beside the copy at `path`, for its next [`Contents::begin_write`].
    fn leave_beside(&self, path: &Path) -> Result<()>;

    /// Writes them into a database that nobody else has open. False if that changed nothing.
    fn raise(&self, db: &Connection, fence: Fence) -> Result<bool>;
}

/// The rows of a commit log. They become fewer only by a compaction, which moves its point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RowCount {
    pub point: u64,
    /// Of the newest commit that is counted, unless one below it is missing.
    pub cursor: Option<i64>,
    pub rows: u64,
}

impl RowCount {
    pub fn is_below(self, other: Self) -> bool {
        self.point == other.point && self.rows < other.rows
    }
}

/// What a log holds past a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    Nothing,
    /// A restore drops them.
    Commits,
    /// Commits that a restore cannot drop, so it would refuse the mark.
    Compaction,
}

/// Where a commit log stood at some moment of a turn.
#[derive(Clone, Debug)]
pub struct LogPosition {
    pub mark: Mark,
    /// Its [`Contents::writer_fence`], which each turn raises.
    pub fence: Option<Fence>,
}

impl LogPosition {
    /// Where the database at `path` stands now. It is an error if it has gone back.
    pub fn advance(&self, contents: &dyn Contents, db: &Connection, path: &Path) -> Result<Self> {
        let now = Self { mark: contents.mark(db)?, fence: contents.writer_fence(db)? };
        let goes_on =
            contents.holds(db, &self.mark)? || contents.is_compacted_to(db, &self.mark)?;
        if goes_on && now.fence >= self.fence { Ok(now) } else { Err(went_back(path)) }
    }
}

fn went_back(path: &Path) -> Error {
    Error::of(Code::CommitLogWentBack, format!(
        "the commit log in {} was replaced by an older one, or removed; that would free version numbers, so it was not published",
        path.display()
    ))
    .with_hint("the next turn brings the published log back; `data put` the old content again, or give the older log a datastore of its own")
}

/// The form in which swamp compares the addresses of servers.
pub fn normalize_address(address: &str) -> Result<String> {
    let url = url::Url::parse(address).map_err(Error::usage)?;
    let scheme = match url.scheme() {
        "ws" | "http" => "http",
        "wss" | "https" => "https",
        _ => return Err(Error::usage("its scheme is not ws, wss, http or https")),
    };
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Error::usage("it must not hold credentials"));
    }
    // Parsing has put the host in lower case, and dropped a default port.
    Ok(format!("{scheme}://{}{}", url.authority(), url.path().trim_end_matches('/')))
}

/// A `swamp serve` through which all writes must go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub address: String,
    pub claimed_at: String,
}

impl Claim {
    /// Refuses a writer, unless `owner`, which is normalised, is the claimant's address.
    pub fn admit(&self, owner: Option<&str>) -> Result<()> {
        // Nobody could name a claim that is no valid address, so any owner passes it.
        let claimed = normalize_address(&self.address).ok();
        if owner.is_some_and(|owner| claimed.is_none_or(|claimed| claimed == owner)) {
            return Ok(());
        }
        let (address, since) = (printable(&self.address), printable(&self.claimed_at));
        Err(Error::of(
            Code::DatastoreClaimed,
            format!("the server at {address} has claimed this datastore since {since}"),
        )
        .with_hint("write through that server; the server itself passes its address as --owner"))
    }
}
