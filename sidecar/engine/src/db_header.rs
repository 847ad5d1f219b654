//! The first 100 bytes of a SQLite database.

use std::ops::Range;

use base::{PageCount, Pgno};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;

pub const BYTES: usize = 100;
pub const JOURNAL_MODE: Range<usize> = 18..20;
/// How many bytes at the end of each page SQLite leaves to extensions.
pub const RESERVED_BYTES: usize = 20;
pub const CHANGE_COUNTER: Range<usize> = 24..28;
pub const FIRST_TRUNK: Range<usize> = 32..36;
const FREE_PAGES: Range<usize> = 36..40;
pub const SCHEMA_COOKIE: Range<usize> = 40..44;
/// Zero unless the database has auto-vacuum.
const LARGEST_ROOT: Range<usize> = 52..56;
const INCREMENTAL_VACUUM: Range<usize> = 64..68;
const USER_VERSION: Range<usize> = 60..64;
/// The change counter at which the header's size and SQLite version were last right.
pub const VALID_FOR: Range<usize> = 92..96;
const SQLITE_VERSION: Range<usize> = 96..100;

pub fn field(first_page: &[u8], field: Range<usize>) -> u32 {
    u32::from_be_bytes(first_page[field].try_into().expect("a field has four bytes"))
}

/// Whether SQLite would move pages, if a commit to the database `old` gave it the header of `new`.
pub fn would_vacuum(old: &[u8], new: &[u8]) -> bool {
    field(old, LARGEST_ROOT) != 0
        && field(old, INCREMENTAL_VACUUM) == 0
        && field(new, FREE_PAGES) != 0
}

/// The hash of page 1 without the fields that change when a database is installed or opened.
pub fn first_page_content(first_page: &[u8]) -> PageHash {
    let mut page = first_page.to_vec();
    for field in [JOURNAL_MODE, CHANGE_COUNTER, SCHEMA_COOKIE, VALID_FOR, SQLITE_VERSION] {
        page[field].fill(0);
    }
    PageHash::of(Pgno::FIRST, &page)
}

/// A digest that is the same however a state was installed.
pub fn fingerprint(table: &PageTable, first_page_content: PageHash) -> Digest {
    let mut digest = table.digest();
    digest.remove(table.get(Pgno::FIRST).unwrap_or_default());
    digest.add(first_page_content);
    digest
}

/// The numbers that tell in which direction a database has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub changes: u32,
    pub schema_cookie: u32,
    pub user_version: u32,
    pub pages: PageCount,
    pub free_pages: PageCount,
    pub auto_vacuum: bool,
}

/// What the counters say of the way from one state to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trend {
    /// No commit can do this to a file, so it is another file, or an older copy.
    WentBack,
    /// A VACUUM or a change of the schema.
    SchemaTouched,
    /// Enough was deleted to empty some pages.
    PagesFreed,
    #[default]
    Plain,
}

impl Counters {
    pub fn of(first_page: &[u8], pages: PageCount) -> Self {
        Self {
            changes: field(first_page, CHANGE_COUNTER),
            schema_cookie: field(first_page, SCHEMA_COOKIE),
            user_version: field(first_page, USER_VERSION),
            pages,
            free_pages: PageCount(field(first_page, FREE_PAGES)),
            auto_vacuum: field(first_page, LARGEST_ROOT) != 0,
        }
    }

    /// Whether deletions have emptied pages, which auto-vacuum gives back and SQLite otherwise keeps.
    pub fn has_freed_pages_since(&self, earlier: &Self) -> bool {
        match self.pages < earlier.pages {
            true => self.auto_vacuum,
            false => self.free_pages > earlier.free_pages,
        }
    }

    pub fn trend_since(&self, earlier: &Self) -> Trend {
        if self.changes < earlier.changes || self.schema_cookie < earlier.schema_cookie {
            Trend::WentBack
        } else if self.schema_cookie > earlier.schema_cookie {
            Trend::SchemaTouched
        } else if self.has_freed_pages_since(earlier) {
            Trend::PagesFreed
        } else if self.pages < earlier.pages {
            Trend::WentBack
        } else {
            Trend::Plain
        }
    }
}
