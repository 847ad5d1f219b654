//! What the user is told when a database is refused.

use std::path::Path;

use base::paths::companion;
use base::{Code, Error, PageSize, Result};
use jiff::Timestamp;
use ltx::Header;
use ltx::page_table::PageTable;
use replica::generations::Generations;

use super::consent::Consent;
use super::rules::Reason;
use crate::settings::Settings;

/// What decides which commands get the user past a refusal.
#[derive(Clone, Copy)]
pub struct Remedies<'a> {
    pub settings: &'a Settings,
    pub consent: Consent,
    /// The database has other replicas.
    pub has_others: bool,
}

impl Remedies<'_> {
    pub fn burial(self) -> &'static str {
        match self.consent {
            // `-lease` refuses that flag.
            _ if self.settings.warden.as_ref().is_some_and(|it| it.holds_lease()) => {
                "run `replicate -once -allow-bury` without -lease, on the same database and replica"
            }
            Consent::Spent => {
                "-allow-bury has been used up: start once without it, which is refused too, then pass it again"
            }
            Consent::NotGiven | Consent::Given => "pass -allow-bury",
        }
    }

    fn restore(self) -> String {
        let db = self.settings.db.display();
        match self.has_others {
            true => format!("restore -force -config FILE {db}"),
            false => format!("restore -force -o {db} REPLICA_URL"),
        }
    }
}

pub fn check_page_size(database: PageSize, replica: Option<PageSize>) -> Result<()> {
    let Some(replica) = replica.filter(|&size| size != database) else { return Ok(()) };
    Err(Error::of(Code::ReplicaPageSizeDiffers, format!(
        "the database has pages of {database} bytes and the replica has pages of {replica}; one history cannot hold both, and nothing was uploaded"
    ))
    .with_hint("replicate to a new path, or run `restore -force` to go on from the replica"))
}

pub fn refusal(
    reason: Reason,
    table: &PageTable,
    newest: Option<Header>,
    remedies: Remedies,
) -> Error {
    let db = &remedies.settings.db;
    let why = match reason {
        Reason::PutBack(txid) => format!("was replaced by its earlier state of TXID {txid}"),
        Reason::RolledBack(txid) => format!("was restored to the earlier TXID {txid}"),
        Reason::Overtaken(txid) => {
            format!("and the replica have each had other commits since TXID {txid}")
        }
        Reason::Contested => {
            "is an earlier state of this replica, while another may have commits that this one lacks".into()
        }
        Reason::Diverged => "lacks commits that the replica has, and has changes of its own".into(),
        Reason::Unrelated => "has next to none of the replica's rows".into(),
        Reason::Unproven => "cannot be shown to have the replica's commits".into(),
    };
    let ours =
        format!("{} pages{}", table.pages().0, last_change(db).map(changed_at).unwrap_or_default());
    let theirs = newest.map_or("a newest file that is damaged".into(), |header| {
        format!("{} pages at TXID {}{}", header.commit.0, header.max, changed_at(header.time))
    });
    let cause = format!(
        "{} {why}, so replicating it would bury the replica's newest state. The database has {ours}; the replica has {theirs}",
        db.display()
    );
    would_bury(&cause, remedies)
}

/// `why` says how the database stands to the state that Litestream 0.3 left.
pub fn refusal_by_generation(why: &str, generations: &Generations, remedies: Remedies) -> Error {
    let (db_name, written) =
        (remedies.settings.db.display(), generations.written().unwrap_or_default());
    let cause = format!(
        "Litestream 0.3 replicated a database here until {written:.0}, and {db_name} {why}, so replicating it could bury that state"
    );
    would_bury(&cause, remedies)
}

fn would_bury(cause: &str, remedies: Remedies) -> Error {
    let (restore, bury) = (remedies.restore(), remedies.burial());
    Error::of(Code::ReplicaWouldBeBuried, format!("{cause}. Nothing was uploaded"))
    .with_hint(format!(
        "to go on from the replica, stop the application and run `{restore}`, which keeps a copy of what the replica lacks. To make this database the newest state instead, {bury}"
    ))
}

fn changed_at(time: Timestamp) -> String {
    format!(" and last changed at {time:.0}")
}

fn last_change(db: &Path) -> Option<Timestamp> {
    let files = [db.metadata(), companion(db, "-wal").metadata()];
    let written = files.into_iter().flatten().filter(|file| file.len() > 0);
    written.filter_map(|file| file.modified().ok()).max()?.try_into().ok()
}
