//! The table of cases.

use super::Admission::{CatchUpFirst, Continue, ReadHistory, Refuse, Replace, StartReplica};
use super::*;

fn txid(value: u64) -> Txid {
    Txid::new(value).unwrap()
}

/// A case as it differs from a database that nothing is known of, at a replica of nine TXIDs that
/// has been read: the two share rows, but the database lacks the latest.
fn case(describe: impl Fn(&mut LocalFacts, &mut HistoryFacts)) -> (LocalFacts, ReplicaFacts) {
    let rows = RowEvidence { any_shared: true, ..RowEvidence::default() };
    let mut history = HistoryFacts { rows, is_whole: true, ..HistoryFacts::default() };
    let mut database = LocalFacts::default();
    describe(&mut database, &mut history);
    (database, ReplicaFacts { newest: Some(txid(9)), history: Some(history), ..Default::default() })
}

#[test]
fn what_can_be_decided_without_reading_the_replica() {
    let unread = ReplicaFacts { newest: Some(txid(9)), ..ReplicaFacts::default() };
    let had_it = ReplicaFacts { had_untouched_state: Some(true), ..unread };
    let moved_on = PageEvidence { confirmed: true, ..PageEvidence::default() };
    let unknown = LocalFacts::default();
    let current = LocalFacts { tenure: Tenure::Current, pages: Some(moved_on), ..unknown };
    let with_pages = |pages| LocalFacts { pages: Some(pages), ..current };
    let behind = LocalFacts {
        tenure: Tenure::Overtaken(txid(4)),
        untouched_since: Some(txid(4)),
        ..unknown
    };
    let put_back = with_pages(PageEvidence { earlier_state: Some(txid(4)), ..moved_on });
    let table = [
        ("a new replica", unknown, ReplicaFacts::default(), StartReplica),
        ("nothing changed", unknown, ReplicaFacts { is_same: true, ..unread }, Continue),
        (
            "the WAL goes on",
            LocalFacts { wal: WalEvidence::Continues, ..unknown },
            unread,
            Continue,
        ),
        ("a restart", current, unread, Continue),
        ("no page confirms it", with_pages(PageEvidence::default()), unread, ReadHistory),
        ("an old page", with_pages(PageEvidence { stale: 1, ..moved_on }), unread, ReadHistory),
        (
            "a counter fell",
            LocalFacts { trend: Some(Trend::WentBack), ..current },
            unread,
            ReadHistory,
        ),
        ("no record", unknown, unread, ReadHistory),
        ("an old primary", behind, had_it, CatchUpFirst { from: txid(4), keep: false }),
        ("perhaps another's replica", behind, unread, ReadHistory),
        ("put back", put_back, unread, CatchUpFirst { from: txid(4), keep: true }),
        (
            "while running",
            LocalFacts { was_running: true, ..put_back },
            unread,
            Refuse(Reason::PutBack(txid(4))),
        ),
        (
            "rolled back",
            LocalFacts { rolled_back: true, ..behind },
            had_it,
            Refuse(Reason::RolledBack(txid(4))),
        ),
        ("with consent", LocalFacts { has_consent: true, ..put_back }, unread, Replace),
    ];
    for (name, database, replica, expected) in table {
        assert_eq!(admit(&database, &replica), expected, "{name}");
    }
}

#[test]
fn what_the_replicas_history_decides() {
    use Tenure::{Current, Overtaken, Replaced};
    let (held, diverged) = (LatestRows::Held(txid(9)), Refuse(Reason::Diverged));
    let (behind, overtaken) = (Overtaken(txid(4)), Refuse(Reason::Overtaken(txid(4))));
    let table = [
        ("the same file deleted its newest rows", case(|db, _| db.tenure = Current), Continue),
        ("it has an old page", case(|db, it| (db.tenure, it.pages.stale) = (Current, 1)), diverged),
        (
            "which a VACUUM made",
            case(|db, it| {
                (db.tenure, it.pages.stale) = (Current, 9);
                (it.trend, it.has_higher_change_counter) = (Trend::SchemaTouched, true);
            }),
            Continue,
        ),
        (
            "it is a vacuumed backup",
            case(|db, it| (db.tenure, it.trend) = (Current, Trend::SchemaTouched)),
            diverged,
        ),
        (
            "or a mass deletion",
            case(|db, it| (db.tenure, it.pages.stale, it.has_freed_pages) = (Current, 1, true)),
            Continue,
        ),
        (
            "it was overwritten under its WAL",
            case(|db, it| {
                (db.tenure, db.wal, it.rows.latest) = (Current, WalEvidence::Contradicts, held)
            }),
            diverged,
        ),
        (
            "it shrank with no VACUUM",
            case(|db, it| (db.tenure, it.trend) = (Current, Trend::WentBack)),
            diverged,
        ),
        (
            "it shares no row",
            case(|db, it| {
                (db.tenure, it.rows.is_alien, it.rows.is_substantial) = (Current, true, true)
            }),
            Refuse(Reason::Unrelated),
        ),
        (
            "having been emptied",
            case(|db, it| (db.tenure, it.rows.any_shared) = (Current, false)),
            Continue,
        ),
        ("no record, and the latest rows", case(|_, it| it.rows.latest = held), Continue),
        (
            "but few others",
            case(|_, it| {
                (it.rows.latest, it.rows.has_fewer, it.rows.most_lost) = (held, true, true)
            }),
            diverged,
        ),
        (
            "or only the first of them",
            case(|_, it| {
                (it.rows.latest, it.rows.has_fewer, it.rows.lacks_last_insert) = (held, true, true)
            }),
            diverged,
        ),
        ("without them", case(|_, _| ()), diverged),
        (
            "having overwritten them",
            case(|_, it| it.rows.latest = LatestRows::Overwritten),
            Continue,
        ),
        (
            "having deleted nearly all",
            case(|_, it| {
                (it.rows.most_lost, it.rows.are_many, it.has_freed_pages) = (true, true, true)
            }),
            Continue,
        ),
        (
            "or most of a few",
            case(|_, it| (it.rows.most_lost, it.has_freed_pages) = (true, true)),
            diverged,
        ),
        (
            "without a migration",
            case(|_, it| (it.rows.latest, it.rows.lacks_schema) = (held, true)),
            diverged,
        ),
        (
            "an exact earlier state",
            case(|_, it| it.pages.earlier_state = Some(txid(4))),
            CatchUpFirst { from: txid(4), keep: true },
        ),
        (
            "another file with the latest rows",
            case(|db, it| (db.tenure, it.rows.latest) = (Replaced, held)),
            Continue,
        ),
        (
            "that overwrote them",
            case(|db, it| (db.tenure, it.rows.latest) = (Replaced, LatestRows::Overwritten)),
            diverged,
        ),
        (
            "overtaken",
            case(|db, it| (db.tenure, it.rows.latest) = (behind, LatestRows::Held(txid(3)))),
            overtaken,
        ),
        (
            "but with the other writer's rows",
            case(|db, it| (db.tenure, it.rows.latest) = (behind, held)),
            Continue,
        ),
        (
            "untouched since an expired state",
            case(|db, it| (db.untouched_since, it.rows.mostly_known) = (Some(txid(4)), true)),
            CatchUpFirst { from: txid(4), keep: true },
        ),
        (
            "or only with the last of them",
            case(|db, it| {
                (db.tenure, it.rows.latest, it.rows.newest_gap) = (behind, held, Some(txid(8)))
            }),
            overtaken,
        ),
        (
            "nothing can be read",
            case(|_, it| (it.rows.is_empty, it.is_whole) = (true, false)),
            Refuse(Reason::Unproven),
        ),
    ];
    for (name, (database, replica), expected) in table {
        assert_eq!(admit(&database, &replica), expected, "{name}");
    }
}
