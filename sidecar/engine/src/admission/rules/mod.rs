//! When a database is admitted to a replica, caught up, or refused.
//!
//! SQLite keeps no record of a file's ancestry, so this weighs evidence. The file that the newest
//! state came from is believed unless something shows that it went back. Any other file must show
//! that it holds the newest commits.

#[cfg(test)]
mod tests;

use base::Txid;

use crate::db_header::Trend;

/// After a mass deletion, this many pages must have gone back before that counts. One or two may
/// have been emptied down to what they once held.
const STALE_PAGES_AFTER_DELETION: u32 = 3;

/// What the state folder says of the database file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    /// The replica's newest state was captured from this file, or restored into it.
    Current,
    /// That was so at this TXID, and another writer has gone on from there.
    Overtaken(Txid),
    /// That was so of a file which has since been replaced or overwritten.
    Replaced,
    /// There is no record that speaks of this file or of the newest state.
    #[default]
    Unknown,
}

/// What the WAL says, if it has not restarted since the newest state was captured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WalEvidence {
    /// Every page that differs from the replica's was written by a later commit.
    Continues,
    /// Some page differs although no commit wrote it.
    Contradicts,
    #[default]
    None,
}

/// What the past versions of the pages say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageEvidence {
    /// The database is exactly the state at this earlier TXID, which occurred only once.
    pub earlier_state: Option<Txid>,
    /// By how many the pages that the replica has since replaced outnumber those written later.
    pub stale: u32,
    /// Whether the database has the newest version of any page that has changed.
    pub confirmed: bool,
}

/// Whether the database has the rows that the replica's latest commits wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LatestRows {
    /// It has those of the newest file that wrote any, which starts at this TXID.
    Held(Txid),
    /// It has overwritten them, as it might with or without those commits.
    Overwritten,
    #[default]
    Missing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowEvidence {
    pub latest: LatestRows,
    /// The last TXID of the newest file of which the database lacks anything.
    pub newest_gap: Option<Txid>,
    /// It has part of the latest file's rows, but not the one that was inserted last.
    pub lacks_last_insert: bool,
    /// The replica has no rows.
    pub is_empty: bool,
    /// With only a few rows, a copy that missed the latest ones also lacks most.
    pub are_many: bool,
    /// The replica has too many rows, and too large ones, for an application to replace them all.
    pub is_substantial: bool,
    /// Rows of the replica's are gone, with no row of the database's own in their place.
    pub has_fewer: bool,
    /// Many rows are gone, and about as many others have their places, the last inserted one's too.
    pub is_rewritten: bool,
    pub any_shared: bool,
    /// Whether the database is full of rows of its own, and has next to none of the replica's.
    pub is_alien: bool,
    /// Whether the replica has, or once had, most of the database's rows.
    pub mostly_known: bool,
    /// Whether most rows of the pages that differ are gone, those beside the latest rows too.
    pub most_lost: bool,
    /// Whether a row is gone although the database has one that is as new. A copy that is merely
    /// old lacks only the newer ones.
    pub lost_older: bool,
    /// Whether the replica has a table or index that the database lacks or has otherwise.
    pub lacks_schema: bool,
    /// The reverse.
    pub has_new_schema: bool,
}

/// What the database's other replicas show. With one replica, they show nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Elsewhere {
    /// The database descends from a state of another replica, which is or follows this one's newest.
    pub follows: bool,
    /// It is the newest state of a replica that is behind this one, at this TXID of that replica.
    pub is_older_replica: Option<Txid>,
    /// It was restored from such a replica, and may have been written to since.
    pub came_from_older_replica: bool,
    /// Another replica may have commits that this one lacks, which a catch-up would undo.
    pub may_be_newer: bool,
    /// It was restored to an earlier state of another replica on purpose.
    pub rolled_back: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LocalFacts {
    pub tenure: Tenure,
    pub wal: WalEvidence,
    /// The WAL that the newest state came from has at most restarted. A file put back gets a new one.
    pub has_same_wal: bool,
    /// Since the newest state was captured. `None` without a record of that.
    pub trend: Option<Trend>,
    /// From the recent history in the state folder. `None` if that does not lead to the newest state.
    pub pages: Option<PageEvidence>,
    /// The state folder knows only the newest state, the database has most of its pages, and it is
    /// too large to read the replica on a mere chance.
    pub is_large_and_alike: bool,
    /// No commit has changed the database since it was uploaded or restored at this TXID.
    pub untouched_since: Option<Txid>,
    /// That restore chose an earlier state on purpose.
    pub rolled_back: bool,
    /// This process has been replicating the path, so an application is using the file.
    pub was_running: bool,
    pub has_consent: bool,
    pub elsewhere: Elsewhere,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicaFacts {
    /// `None` if the replica is empty.
    pub newest: Option<Txid>,
    /// The newest state is the database's.
    pub is_same: bool,
    /// Whether it had the state that the database is untouched since. `None` if no file ends there.
    pub had_untouched_state: Option<bool>,
    /// `None` until the replica's files have been read.
    pub history: Option<HistoryFacts>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct HistoryFacts {
    pub pages: PageEvidence,
    pub rows: RowEvidence,
    /// From the replica's newest state to the database.
    pub trend: Trend,
    pub has_freed_pages: bool,
    /// A backup starts the change counter afresh. A VACUUM raises it, unless its connection has before.
    pub has_higher_change_counter: bool,
    pub has_lower_user_version: bool,
    /// False if files are lost or damaged.
    pub is_whole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    StartReplica,
    Continue,
    /// The database is the state at this TXID. `keep` it if somebody may have put it there on purpose.
    CatchUpFirst {
        from: Txid,
        keep: bool,
    },
    /// With the user's consent, whatever that buries.
    Replace,
    Refuse(Reason),
    /// Ask again with [`ReplicaFacts::history`].
    ReadHistory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// An earlier state was put in place of a database that was being replicated.
    PutBack(Txid),
    RolledBack(Txid),
    /// Both sides have changed since this TXID.
    Overtaken(Txid),
    /// It is an earlier state of this replica, and may be the newest state of another.
    Contested,
    Diverged,
    Unrelated,
    Unproven,
}

pub fn admit(database: &LocalFacts, replica: &ReplicaFacts) -> Admission {
    if replica.newest.is_none() {
        return Admission::StartReplica;
    }
    if replica.is_same || database.wal == WalEvidence::Continues || is_ordinary_restart(database) {
        return Admission::Continue;
    }
    let elsewhere = &database.elsewhere;
    if elsewhere.follows {
        return Admission::Continue;
    }
    if database.has_consent {
        return Admission::Replace;
    }
    let older_replica = elsewhere.is_older_replica.map(|txid| (txid, true));
    if let Some((from, keep)) = earlier_state(database, replica).or(older_replica) {
        return match database {
            _ if elsewhere.rolled_back => Admission::Refuse(Reason::RolledBack(from)),
            _ if elsewhere.may_be_newer && !database.was_running => {
                Admission::Refuse(Reason::Contested)
            }
            LocalFacts { was_running: true, .. } => Admission::Refuse(Reason::PutBack(from)),
            LocalFacts { rolled_back: true, .. } => Admission::Refuse(Reason::RolledBack(from)),
            _ => Admission::CatchUpFirst { from, keep },
        };
    }
    match &replica.history {
        _ if elsewhere.came_from_older_replica => Admission::Refuse(Reason::Diverged),
        None => Admission::ReadHistory,
        Some(history) => {
            objection(database, history).map_or(Admission::Continue, Admission::Refuse)
        }
    }
}

/// Whether an admitted file with no record of its own lacks any of the latest rows. Changing or
/// deleting them leaves the same bytes as a copy that never had them.
pub fn may_be_older_copy(database: &LocalFacts, replica: &ReplicaFacts) -> bool {
    let lacks_rows = |HistoryFacts { is_whole, rows, .. }| {
        let has_all = matches!(rows.latest, LatestRows::Held(from) if rows.newest_gap < Some(from));
        is_whole && !has_all && !rows.is_empty
    };
    database.tenure != Tenure::Current
        && !replica.is_same
        && replica.history.is_some_and(lacks_rows)
}

/// The file is the one that was replicated, and it has only moved on.
fn is_ordinary_restart(database: &LocalFacts) -> bool {
    let has_moved_on = |pages: PageEvidence| {
        pages.earlier_state.is_none()
            && pages.stale == 0
            && (pages.confirmed || database.is_large_and_alike)
    };
    database.tenure == Tenure::Current
        && database.wal != WalEvidence::Contradicts
        && database.trend != Some(Trend::WentBack)
        && database.pages.is_some_and(has_moved_on)
}

/// The earlier TXID whose state the database is, and whether to keep the file.
fn earlier_state(database: &LocalFacts, replica: &ReplicaFacts) -> Option<(Txid, bool)> {
    let untouched = database.untouched_since.filter(|&txid| Some(txid) < replica.newest);
    if let Some(txid) = untouched.filter(|_| replica.had_untouched_state == Some(true)) {
        return Some((txid, !matches!(database.tenure, Tenure::Overtaken(_))));
    }
    let exact = database.pages.and_then(|pages| pages.earlier_state);
    let read = replica.history.and_then(|history| {
        // A deletion and a VACUUM can make an earlier state again, all but its schema cookie.
        let is_remade =
            database.tenure == Tenure::Current && database.trend == Some(Trend::SchemaTouched);
        let exact = history.pages.earlier_state.filter(|_| !is_remade);
        // Retention may have removed the state itself. The rows still show whose replica this is.
        let has_expired = replica.had_untouched_state.is_none()
            && history.rows.mostly_known
            && objection(database, &history).is_some();
        exact.or(untouched.filter(|_| has_expired))
    });
    exact.or(read).map(|txid| (txid, true))
}

/// How the database has changed as a whole, by its header and its schema.
#[derive(Clone, Copy)]
struct Signs {
    went_back: bool,
    vacuumed: bool,
    migrated: bool,
    freed: bool,
    lacks_migration: bool,
}

/// Why the database does not descend from the replica's newest state.
fn objection(database: &LocalFacts, history: &HistoryFacts) -> Option<Reason> {
    let (rows, tenure) = (&history.rows, database.tenure);
    let trend = database.trend.filter(|_| tenure == Tenure::Current).unwrap_or(history.trend);
    let (went_back, touched) = (trend == Trend::WentBack, trend == Trend::SchemaTouched);
    let signs = Signs {
        went_back,
        vacuumed: touched && !rows.has_new_schema,
        migrated: touched && (rows.has_new_schema || rows.lacks_schema),
        freed: !went_back && history.has_freed_pages,
        lacks_migration: (rows.lacks_schema && !touched) || history.has_lower_user_version,
    };
    // What `VACUUM INTO` saved earlier looks like the file after a VACUUM, less its newest rows.
    let is_vacuumed_backup = signs.vacuumed
        && !(history.has_higher_change_counter || database.has_same_wal || rows.most_lost);
    let is_the_same_file = tenure == Tenure::Current && !went_back && !is_vacuumed_backup;
    // VACUUM builds every page anew, and may build one that the database has had before.
    let stale = history.pages.stale.max(database.pages.map_or(0, |pages| pages.stale));
    let excuses_some = signs.freed && (is_the_same_file || rows.latest != LatestRows::Missing);
    let has_old_pages =
        !signs.vacuumed && stale >= if excuses_some { STALE_PAGES_AFTER_DELETION } else { 1 };

    let descends = match tenure {
        _ if database.wal == WalEvidence::Contradicts || has_old_pages => false,
        _ if is_the_same_file => {
            let is_strange = rows.is_alien && (rows.lacks_schema || rows.is_substantial);
            !is_strange || signs.vacuumed || signs.freed || !history.is_whole
        }
        Tenure::Overtaken(last) => {
            let has_rivals_rows = matches!(rows.latest, LatestRows::Held(from) if from > last);
            has_rivals_rows && rows.newest_gap <= Some(last) && !went_back && !signs.lacks_migration
        }
        _ if rows.is_empty => history.is_whole && !signs.lacks_migration,
        // A file that somebody has swapped, or that went back, gets no benefit of the doubt.
        _ => {
            rows.any_shared
                && !signs.lacks_migration
                && has_latest_rows(rows, signs, tenure != Tenure::Unknown || went_back)
        }
    };
    (!descends).then_some(match tenure {
        _ if rows.is_empty && stale == 0 => Reason::Unproven,
        _ if (rows.is_alien || !rows.any_shared) && stale == 0 => Reason::Unrelated,
        Tenure::Overtaken(last) => Reason::Overtaken(last),
        _ => Reason::Diverged,
    })
}

/// Whether a file with no record of its own has the latest commits, or had them and deleted them.
fn has_latest_rows(rows: &RowEvidence, signs: Signs, is_suspect: bool) -> bool {
    let was_emptied = rows.most_lost
        && (signs.freed || (signs.vacuumed && rows.lost_older))
        && (signs.migrated || (rows.are_many && !is_suspect));
    let has_them = match rows.latest {
        LatestRows::Missing => signs.migrated && rows.most_lost && rows.is_rewritten,
        _ if rows.has_fewer && (rows.most_lost || rows.lacks_last_insert) => false,
        LatestRows::Overwritten => !is_suspect || signs.migrated,
        LatestRows::Held(from) if rows.newest_gap < Some(from) => true,
        LatestRows::Held(_) if is_suspect && !signs.migrated => {
            !(signs.went_back || rows.has_fewer || rows.lacks_last_insert)
        }
        LatestRows::Held(_) => true,
    };
    has_them || was_emptied
}
