//! Running a user's SQL, which may only read.

use base::{Code, Error, Kind, Result};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::ValueRef;
use rusqlite::{Batch, Row, Statement};

use crate::vfs::Database;

/// One value of a result.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Integer(i64),
    /// With the text that SQLite makes of it.
    Real(f64, String),
    /// SQLite does not insist on UTF-8.
    Text(Vec<u8>),
    Blob(Vec<u8>),
}

/// Is shown the result of each statement in turn.
pub trait Sink {
    /// A statement with these columns begins.
    fn begin(&mut self, columns: Vec<String>) -> Result<()>;

    fn row(&mut self, values: Vec<Value>) -> Result<()>;

    fn end(&mut self) -> Result<()>;
}

/// Runs each statement of `sql`. If any of them would write, or has a mistake, none is run.
pub fn run(db: &Database, sql: &str, sink: &mut impl Sink) -> Result<()> {
    db.forbid_attaching();
    let failed = |error| failure(db, error);
    let statements: Vec<Statement> = Batch::new(db, sql).collect().map_err(failed)?;
    if statements.is_empty() {
        return Err(Error::usage("the SQL has no statement"));
    }
    if !statements.iter().all(Statement::readonly) {
        let message = "the SQL would write, and a point can only be read; nothing was run";
        return Err(Error::of(Code::SqlNotReadOnly, message)
            .with_hint("`restore --at POINT -o FILE URL` makes a copy that can be changed"));
    }
    for mut statement in statements {
        sink.begin(statement.column_names().map(String::from).collect())?;
        let mut rows = statement.query([]).map_err(failed)?;
        while let Some(row) = rows.next().map_err(failed)? {
            db.failure().map_or(Ok(()), Err)?;
            sink.row(values(db, row, 0).map_err(failed)?)?;
        }
        db.failure().map_or(Ok(()), Err)?;
        sink.end()?;
    }
    Ok(())
}

/// The values of a row, from the column `first` on.
pub(crate) fn values(db: &Database, row: &Row, first: usize) -> rusqlite::Result<Vec<Value>> {
    let value = |column| {
        Ok(match row.get_ref(column)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => Value::Integer(number),
            ValueRef::Real(number) => {
                let mut cast = db.prepare_cached("SELECT CAST(? AS TEXT)")?;
                Value::Real(number, cast.query_row([number], |row| row.get(0))?)
            }
            ValueRef::Text(bytes) => Value::Text(bytes.into()),
            ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
        })
    };
    (first..row.as_ref().column_count()).map(value).collect()
}

/// Tells a mistake in the SQL from a failure of the store, and from damage.
pub(crate) fn failure(db: &Database, error: rusqlite::Error) -> Error {
    if let Some(cause) = db.failure() {
        return cause;
    }
    match error {
        // Its own text repeats all of the SQL.
        rusqlite::Error::SqlInputError { msg, .. } => Error::of(Code::SqlFailed, msg),
        other => match Error::from(other) {
            damage if damage.kind == Kind::Damaged => damage
                .with_code(Code::ReplicaDamaged)
                .with_hint("`restore --at` checks every file, and uses others where it can"),
            other => other.with_code(Code::SqlFailed),
        },
    }
}
