//! A workload whose state after its nth commit follows from n alone. So a restore taken while the
//! writer runs can still be judged: it is some whole commit, and no older than the acknowledged one.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use rusqlite::types::Value;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};

use crate::sqlite::query;
use crate::{App, PATIENCE, Writer};

/// Each commit appends to `journal` and rewrites one of this many `cells`.
const CELLS: i64 = 500;

/// Starts making commits, one each `pace`. The writer's count is the number of the last one.
pub fn start(db: impl AsRef<Path>, pace: Duration) -> Writer {
    start_with_timeout(db, pace, PATIENCE)
}

pub fn start_with_timeout(db: impl AsRef<Path>, pace: Duration, busy_timeout: Duration) -> Writer {
    let mut app = App::open(db);
    app.execute(
        "CREATE TABLE journal(number INTEGER PRIMARY KEY, body TEXT);
         CREATE TABLE cells(cell INTEGER PRIMARY KEY, body TEXT);",
    );
    app.connection.busy_timeout(busy_timeout).expect("a busy timeout");
    Writer::start(pace, move || match commit(&mut app.connection) {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => false,
        other => other.map(|()| true).expect("a commit"),
    })
}

fn commit(connection: &mut Connection) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let number =
        transaction
            .query_row("SELECT coalesce(max(number), 0) + 1 FROM journal", [], |row| row.get(0))?;
    let (cell, body) = entry(number);
    transaction.prepare_cached("INSERT INTO journal VALUES (?, ?)")?.execute((number, &body))?;
    transaction.prepare_cached("REPLACE INTO cells VALUES (?, ?)")?.execute((cell, &body))?;
    transaction.commit()
}

fn entry(number: i64) -> (i64, String) {
    let mut random = fastrand::Rng::with_seed(number.cast_unsigned());
    (random.i64(0..CELLS), format!("{:032x}{:032x}", random.u128(..), random.u128(..)))
}

/// The database is sound, and is exactly the state after some commit from `oldest` on.
#[track_caller]
pub fn assert_reaches(db: impl AsRef<Path>, oldest: usize) {
    assert_eq!(query(&db, "PRAGMA integrity_check"), [[Value::Text("ok".into())]]);
    let journal = query(&db, "SELECT * FROM journal");
    assert!(
        journal.len() >= oldest,
        "commit {oldest} is lost: the restore ends at {}",
        journal.len()
    );
    let mut cells = BTreeMap::new();
    for (found, number) in journal.iter().zip(1..) {
        let (cell, body) = entry(number);
        assert_eq!(*found, [Value::Integer(number), Value::Text(body.clone())]);
        cells.insert(cell, vec![Value::Integer(cell), Value::Text(body)]);
    }
    let same = query(&db, "SELECT * FROM cells").into_iter().eq(cells.into_values());
    assert!(same, "the cells are not those of commit {}", journal.len());
}
