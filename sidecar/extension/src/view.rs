//! What one open database shows: a single state throughout each read transaction.

use std::sync::Arc;

use base::{Code, Error, PageCount, PageSize, Pgno, Result};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use query::vfs::Pages;
use replica::pages::PageReader;
use replica::timeline::{Moment, Wanted};

use crate::follower::Follower;
use crate::options::Options;
use crate::process::Process;
use crate::snapshot::Snapshot;

// Places in the database's header.
const FORMAT_VERSIONS: usize = 18;
const CHANGE_COUNTER: usize = 24;
const PAGE_COUNT: usize = 28;
const SCHEMA_COOKIE: usize = 40;
const VERSION_VALID_FOR: usize = 92;
const ROLLBACK_JOURNAL: [u8; 2] = [1, 1];
/// More than the cookies of two databases are likely to differ by.
const COOKIE_STEP: u32 = 1 << 16;

pub struct View {
    options: Options,
    /// `None` only while it is dropped.
    link: Option<Link>,
    /// The point that was chosen instead of the latest, and its time.
    chosen: Option<(Wanted, Timestamp)>,
    is_reading: bool,
    /// SQLite takes no locks, so the state must never change.
    is_frozen: bool,
    /// Stands in for the change counter, which a database in WAL mode does not keep.
    changes: u32,
    /// Is added to the schema cookie.
    cookie_shift: u32,
}

/// What belongs to one process.
struct Link {
    process: &'static Process,
    follower: Arc<Follower>,
    /// The newest that has been seen, and the one of the chosen point.
    latest: Arc<Snapshot>,
    earlier: Option<Arc<Snapshot>>,
    /// The one that SQLite has read last.
    current: Arc<Snapshot>,
    reader: PageReader,
    /// A read has found that its state has left the replica, so the next poll is too late.
    is_outdated: bool,
}

impl Link {
    fn open(options: &Options, chosen: Option<Wanted>) -> Result<Self> {
        let process = Process::current()?;
        let follower = process.follower(options)?;
        let latest = follower.first_state(options.open_timeout)?;
        let earlier = chosen.map(|wanted| follower.find(wanted)).transpose()?.map(|it| it.0);
        let (current, reader) = (latest.clone(), latest.reader.clone());
        Ok(Self { process, follower, latest, earlier, current, reader, is_outdated: false })
    }

    /// The state that a transaction would get now.
    fn next(&mut self) -> Arc<Snapshot> {
        self.latest = self.follower.state_after(&self.latest);
        self.earlier.as_ref().unwrap_or(&self.latest).clone()
    }
}

impl View {
    pub fn open(options: Options, is_frozen: bool) -> Result<Self> {
        let link = Some(Link::open(&options, None)?);
        let (chosen, is_reading) = (None, is_frozen);
        Ok(Self { options, link, chosen, is_reading, is_frozen, changes: 1, cookie_shift: 0 })
    }

    pub fn begin(&mut self) -> Result<()> {
        if !self.is_reading {
            let link = self.link()?;
            if std::mem::take(&mut link.is_outdated) {
                // After a failure, the old state still answers from the cache.
                link.latest = link.follower.catch_up().unwrap_or_else(|_| link.latest.clone());
            }
            let next = link.next();
            if !Arc::ptr_eq(&next, &link.current) {
                link.reader = next.reader.clone();
                let last = std::mem::replace(&mut link.current, next);
                self.note_change(&last);
            }
        }
        self.is_reading = true;
        Ok(())
    }

    pub fn end(&mut self) {
        self.is_reading = self.is_frozen;
    }

    /// The state of the transaction, or else the one that the next would get.
    pub fn shown(&mut self) -> Result<Arc<Snapshot>> {
        let (is_reading, link) = (self.is_reading, self.link()?);
        Ok(if is_reading { link.current.clone() } else { link.next() })
    }

    pub fn time(&mut self) -> Result<Timestamp> {
        match self.chosen {
            Some((_, time)) => Ok(time),
            None => Ok(self.shown()?.reader.header().time),
        }
    }

    pub fn follower(&mut self) -> Result<&Follower> {
        Ok(&self.link()?.follower)
    }

    /// Moves to a point, or back to the latest state. After a failure nothing has moved.
    pub fn travel(&mut self, point: &str) -> Result<()> {
        if self.is_reading {
            return Err(Error::usage("the time cannot be set while the database is being read")
                .with_hint("end its transaction and statements, and do not open it as immutable"));
        }
        let (wanted, link) = (parse_point(point)?, self.link()?);
        if wanted == Wanted::Latest {
            (link.latest, link.earlier) = (link.follower.catch_up()?, None);
            self.chosen = None;
            return Ok(());
        }
        let (snapshot, time) = link.follower.find(wanted.clone())?;
        link.earlier = Some(snapshot);
        self.chosen = Some(match wanted {
            Wanted::Before(Moment::At(asked)) => (wanted, asked),
            _ => (wanted, time),
        });
        Ok(())
    }

    /// After a `fork`, the child makes a link of its own.
    fn link(&mut self) -> Result<&mut Link> {
        if !self.inherited_link().process.is_current() {
            let own = Link::open(&self.options, self.chosen.clone().map(|it| it.0))?;
            let last = self.inherited_link().current.clone();
            if self.is_reading && last.reader.header() != own.current.reader.header() {
                return Err(Error::usage("a read transaction cannot go on after a fork"));
            }
            std::mem::forget(self.link.replace(own));
            self.note_change(&last);
        }
        Ok(self.link.as_mut().expect("it is there until the drop"))
    }

    fn inherited_link(&self) -> &Link {
        self.link.as_ref().expect("it is there until the drop")
    }

    /// Makes SQLite forget the pages of the `last` state, and its schema too. Even within one replica
    /// two schemas may have the same cookie, as after a migration that was undone and done anew.
    fn note_change(&mut self, last: &Snapshot) {
        self.changes = self.changes.wrapping_add(1);
        if last.reader.header() != self.inherited_link().reader.header() {
            self.cookie_shift = self.cookie_shift.wrapping_add(COOKIE_STEP);
        }
    }

    /// A database in WAL mode would have SQLite look for a WAL.
    fn disguise(&self, mut page: Vec<u8>) -> Vec<u8> {
        let cookie = u32::from_be_bytes(*page[SCHEMA_COOKIE..].first_chunk().expect("a header"));
        page[FORMAT_VERSIONS..][..2].copy_from_slice(&ROLLBACK_JOURNAL);
        for (at, value) in [
            (CHANGE_COUNTER, self.changes),
            (VERSION_VALID_FOR, self.changes),
            (PAGE_COUNT, self.page_count().0),
            (SCHEMA_COOKIE, cookie.wrapping_add(self.cookie_shift)),
        ] {
            page[at..][..4].copy_from_slice(&value.to_be_bytes());
        }
        page
    }
}

impl Pages for View {
    fn page_size(&self) -> PageSize {
        self.inherited_link().reader.page_size()
    }

    fn page_count(&self) -> PageCount {
        self.inherited_link().reader.page_count()
    }

    fn read(&mut self, page: Pgno) -> Result<Vec<u8>> {
        let current = &self.inherited_link().current;
        if let Some(first) = current.first_page.as_ref().filter(|_| page == Pgno::FIRST) {
            return Ok(self.disguise(first.clone()));
        }
        if let Some(content) = current.local_page(page) {
            return Ok(content);
        }
        let link = self.link()?;
        let read = link.process.runtime.block_on(link.reader.read(page));
        read.inspect_err(|error| link.is_outdated |= error.has_code(Code::PointExpired))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        std::mem::forget(self.link.take_if(|link| !link.process.is_current()));
    }
}

/// A phrase is fixed at once.
fn parse_point(text: &str) -> Result<Wanted> {
    let now = Timestamp::now();
    let time = match (litestream_time(&text.trim().to_ascii_lowercase(), now), text.parse()) {
        (Some(time), _) => time,
        (None, Ok(Wanted::Before(moment))) => moment.at(now),
        (None, other) => return other,
    };
    Ok(Wanted::Before(Moment::At(time)))
}

/// What Litestream's VFS takes beyond our commands: months and years, and a time with no zone, which
/// is in UTC, as SQLite's own are.
fn litestream_time(text: &str, now: Timestamp) -> Option<Timestamp> {
    let length = match text.strip_prefix("last ") {
        Some(unit) => format!("1 {unit}"),
        None if text == "today" => return Some(now),
        None if text.ends_with(" ago") => text.trim_end_matches(" ago").into(),
        None => {
            let pieces = Pieces::parse(text).ok().filter(|_| text.contains('-'))?;
            let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
            let has_zone = pieces.offset().is_some() || pieces.time_zone_annotation().is_some();
            return TimeZone::UTC.to_timestamp(time).ok().filter(|_| !has_zone);
        }
    };
    let then = now.to_zoned_datetime(TimeZone::UTC).checked_sub(length.parse::<Span>().ok()?);
    Some(then.ok()?.timestamp()).filter(|&then| then <= now)
}
