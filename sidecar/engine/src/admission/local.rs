//! The facts that the database and its state folder give, without the network.

use std::collections::BTreeSet;

use base::sys::fs::FileIdentity;
use base::{Pgno, Result, Txid};
use jiff::Timestamp;
use ltx::Header;
use ltx::digest::Digest;
use ltx::page_table::PageTable;

use super::pages::PageHistory;
use super::refusal::check_page_size;
use super::rules::{Admission, LocalFacts, ReplicaFacts, Tenure, WalEvidence, admit};
use crate::capture::{Attachment, Capture, Captured, Subscriber};
use crate::db_header::{self, Counters};
use crate::state_dir::{Event, Origin, SavedTable, StateDir};
use crate::wal::WalPosition;

/// A replica of up to this size is read whenever that might tell something.
const CHEAP_TO_READ_BYTES: u64 = 16 << 20;
/// A new WAL passes for the old one by chance once in 65,000 times.
const WAL_RESTARTS_MAX: u32 = 1 << 16;

/// One state of the database.
#[derive(Clone)]
pub struct Database {
    pub table: PageTable,
    pub fingerprint: Digest,
    pub counters: Counters,
    pub reserved_bytes: u8,
    /// Pages that commits are known to have written since the replica's newest state.
    pub rewritten: BTreeSet<Pgno>,
}

/// What is known of the replica's newest state before its files are read.
#[derive(Clone)]
pub struct Newest {
    pub txid: Option<Txid>,
    /// `None` also if it is damaged.
    pub header: Option<Header>,
    pub table: Option<PageTable>,
}

pub struct Local {
    pub database: Database,
    pub attachment: Attachment,
    pub node: u64,
    pub file: FileIdentity,
    pub facts: LocalFacts,
    /// The state that no commit has changed since, as an upload or a restore recorded it.
    pub untouched: Option<Origin>,
    /// The record to write once the database is admitted, if the state folder lacks it.
    pub origin: Option<Origin>,
    /// The other replicas from whose last state the database has only moved on, and that state's time.
    pub continued: Vec<(StateDir, Timestamp)>,
}

/// The database has the pages of `stamped`, but for those that the subscriber has as dirty.
pub fn observe(
    capture: &Capture,
    subscriber: &Subscriber,
    newest: &Newest,
    stamped: Option<PageTable>,
) -> Result<Local> {
    let captured = capture.take(subscriber)?;
    let (view, dir) = (&captured.view, &subscriber.settings.state_dir);
    check_page_size(view.page_size(), newest.header.map(|header| header.page_size))?;
    let (table, _) = view.rehash(stamped.as_ref(), &captured.dirty, &subscriber.status.progress)?;
    let first_page = view.read(&[Pgno::FIRST])?;
    let database = Database {
        fingerprint: db_header::fingerprint(&table, db_header::first_page_content(&first_page)),
        counters: Counters::of(&first_page, view.pages()),
        reserved_bytes: first_page[db_header::RESERVED_BYTES],
        rewritten: BTreeSet::new(),
        table,
    };
    let mut local = relate(capture, &captured, database, dir, newest)?;
    if dir.is_shared() {
        for other in dir.of_other_replicas() {
            let continued = continued_in(capture, &captured, &local.database, &other, newest)?;
            local.continued.extend(continued.map(|time| (other, time)));
        }
    }
    Ok(local)
}

/// The time of the state that another replica was last known to have, if the database has only moved
/// on from there. It is not looked into unless that replica was sent something later than `ours`.
fn continued_in(
    capture: &Capture,
    captured: &Captured,
    database: &Database,
    dir: &StateDir,
    ours: &Newest,
) -> Result<Option<Timestamp>> {
    let origins = dir.origins();
    let is_later = origins.last().is_some_and(|last| last.is_later_than(ours.header));
    let Some(SavedTable { txid, table }) = is_later.then(|| dir.saved_table()).flatten() else {
        return Ok(None);
    };
    let origin = origins.iter().rfind(|it| it.digest == table.digest());
    let Some(&Origin { time, digest, .. }) =
        origin.filter(|_| table.page_size() == captured.view.page_size())
    else {
        return Ok(None);
    };
    let (page_size, commit, node) = (table.page_size(), table.pages(), captured.node);
    let header =
        Header { page_size, commit, min: txid, max: txid, time, node, digest: Some(digest) };
    let newest = Newest { txid: Some(txid), header: Some(header), table: Some(table) };
    let Local { facts, untouched, .. } = relate(capture, captured, database.clone(), dir, &newest)?;
    let is_same =
        digest == database.table.digest() || untouched.is_some_and(|it| it.digest == digest);
    let replica = ReplicaFacts { newest: Some(txid), is_same, ..ReplicaFacts::default() };
    Ok((admit(&facts, &replica) == Admission::Continue).then_some(time))
}

/// How the database stands to a replica's newest state, by the records of that replica in `dir`.
fn relate(
    capture: &Capture,
    captured: &Captured,
    database: Database,
    dir: &StateDir,
    newest: &Newest,
) -> Result<Local> {
    let view = &captured.view;
    let origins = dir.origins();
    let is_newest = |origin: &&Origin| match &newest.header {
        Some(header) => origin.describes(header),
        None => Some(origin.txid) >= newest.txid,
    };
    let of_newest: Vec<_> = origins.iter().filter(is_newest).collect();
    let is_same = newest.header.and_then(|header| header.digest) == Some(database.table.digest());
    let is_recorded = of_newest.last().is_some_and(|origin| {
        (origin.file, origin.folder) == (captured.file, dir.identity())
            && origin.event != Event::Disowned
    });
    let origin = newest.header.filter(|_| !is_recorded).map(|header| Origin {
        txid: header.max,
        digest: header.digest.unwrap_or_default(),
        time: header.time,
        file: captured.file,
        counters: database.counters,
        wal: if is_same { captured.wal } else { WalPosition::NONE },
        ..Origin::NONE
    });
    let mut local = Local {
        attachment: captured.attachment,
        node: captured.node,
        file: captured.file,
        facts: LocalFacts::default(),
        untouched: None,
        origin,
        continued: Vec::new(),
        database,
    };
    if is_same || newest.txid.is_none() {
        return Ok(local);
    }

    // A WAL that has not restarted may have been put back along with an older copy.
    let restarts = of_newest.last().and_then(|origin| wal_restarts(origin.wal, captured.wal));
    if restarts > Some(0) {
        local.database.rewritten = capture.written_since_restart();
    }
    let Database { table, rewritten, .. } = &local.database;
    let (history, saved) = recent_history(dir, table, newest);
    // After an upload, the restored state is one like any other, to which a commit may lead back.
    let restored = dir.receipt().filter(|receipt| {
        receipt.fingerprint == local.database.fingerprint
            && saved.is_none_or(|saved| saved.txid <= receipt.header.max)
    });
    local.untouched = match restored {
        Some(receipt) => Some(Origin {
            txid: receipt.header.max,
            digest: receipt.header.digest.unwrap_or_default(),
            time: receipt.header.time,
            ..Origin::NONE
        }),
        None => saved.filter(|saved| saved.digest == table.digest()),
    };
    let is_alike =
        |replica: &PageTable| table.differing_from(replica).count() < table.pages().0 as usize / 2;
    local.facts = LocalFacts {
        tenure: tenure(dir, captured, newest, &origins, of_newest.last().copied(), saved),
        wal: (newest
            .table
            .as_ref()
            .and_then(|replica| wal_evidence(capture, &of_newest, replica, table)))
        .unwrap_or_default(),
        has_same_wal: restarts.is_some(),
        trend: of_newest.last().map(|origin| local.database.counters.trend_since(&origin.counters)),
        pages: history.as_ref().map(|history| history.evidence(view, rewritten)).transpose()?,
        is_large_and_alike: table.pages().bytes(table.page_size()) > CHEAP_TO_READ_BYTES
            && history.is_some_and(|it| !it.has_changes() && it.newest().is_some_and(is_alike)),
        untouched_since: local.untouched.map(|origin| origin.txid),
        rolled_back: origins.last().is_some_and(|origin| origin.event == Event::RolledBack),
        ..LocalFacts::default()
    };
    Ok(local)
}

/// `saved` is the state in the saved page table, which is all that an older state folder has.
fn tenure(
    dir: &StateDir,
    captured: &Captured,
    newest: &Newest,
    origins: &[Origin],
    of_newest: Option<&Origin>,
    saved: Option<Origin>,
) -> Tenure {
    let Captured { file, node, has_lost_node, .. } = *captured;
    let is_this_file = |origin: &Origin| origin.file == file || origin.folder != dir.identity();
    let by_litestream = newest.header.and_then(|header| dir.litestream_captured_at(&header));
    let (last, is_current) = match (origins.last(), of_newest) {
        (Some(last), _)
            if last.event == Event::Disowned
                && (of_newest.is_some() || by_litestream.is_some()) =>
        {
            return Tenure::Replaced;
        }
        (_, Some(origin)) => (Some(*origin).filter(is_this_file), true),
        _ if by_litestream.is_some_and(|time| file.existed_at(time)) => return Tenure::Current,
        (Some(last), None) => (Some(*last).filter(is_this_file), false),
        (None, None) => (
            saved.filter(|_| dir.table_saved_at().is_some_and(|time| file.existed_at(time))),
            saved.zip(newest.header).is_some_and(|(saved, header)| saved.describes(&header)),
        ),
    };
    let is_by_another = newest.header.is_some_and(|header| header.node != node) && !has_lost_node;
    match last {
        Some(_) if is_current => Tenure::Current,
        Some(last) if is_by_another || last.event == Event::RolledBack => {
            Tenure::Overtaken(last.txid)
        }
        None if is_current || !origins.is_empty() => Tenure::Replaced,
        // With our own files above our last record, a power cut may have lost the later records.
        _ => Tenure::Unknown,
    }
}

/// SQLite gives a new WAL a random first salt, and adds one to it at each restart. `None` if it is
/// another WAL.
fn wal_restarts(then: WalPosition, now: WalPosition) -> Option<u32> {
    let salt = |it: WalPosition| u32::from_be_bytes(*it.0.first_chunk().expect("it has salts"));
    Some(salt(now).wrapping_sub(salt(then))).filter(|&it| salt(then) != 0 && it <= WAL_RESTARTS_MAX)
}

fn wal_evidence(
    capture: &Capture,
    of_newest: &[&Origin],
    replica: &PageTable,
    database: &PageTable,
) -> Option<WalEvidence> {
    let dirty = of_newest.iter().rev().find_map(|origin| capture.written_since(origin.wal))?;
    let mut written = dirty.suspects(replica.pages(), database.pages(), database.page_size());
    let is_explained =
        database.differing_from(replica).all(|page| written.any(|other| other == page));
    Some(if is_explained { WalEvidence::Continues } else { WalEvidence::Contradicts })
}

/// The saved tables as a history, if they lead to the replica's newest state, and the last of them.
fn recent_history(
    dir: &StateDir,
    database: &PageTable,
    newest: &Newest,
) -> (Option<PageHistory>, Option<Origin>) {
    let mut history = PageHistory::new(database.clone());
    let mut step = |txid, table: &PageTable, changed: &[Pgno]| {
        let is_database = table.digest() == database.digest();
        if history.newest().is_none() {
            return history.start(txid, table.clone(), is_database);
        }
        let written = changed.iter().filter_map(|&page| Some((page, table.get(page)?)));
        history.step(txid, table.pages(), written, |_| is_database);
    };
    let saved = dir.table_history(&mut step);
    // A kill may have come between the last upload and its record.
    if let Some(((saved, table), txid)) = saved.as_ref().zip(newest.table.as_ref()).zip(newest.txid)
        && saved.txid.next() == txid
    {
        step(txid, table, &table.differing_from(&saved.table).collect::<Vec<_>>());
    }
    let digest = newest.header.and_then(|header| header.digest);
    let leads_there = saved.is_some() && digest.is_some() && history.newest_digest() == digest;
    let saved = saved.map(|saved| Origin {
        txid: saved.txid,
        digest: saved.table.digest(),
        time: Timestamp::MIN,
        ..Origin::NONE
    });
    (leads_there.then_some(history), saved)
}
