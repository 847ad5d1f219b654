//! SQLite's own check of a database, without the application's collations, functions and modules.
//!
//! What is missing is replaced by stand-ins, so that every page is still checked. What then
//! disagrees only because it depends on such code is reported as unchecked, and not as damage. An
//! application can also redefine what is built in, so that holds for every function, and for every
//! collation but BINARY.

use std::collections::BTreeSet;
use std::path::Path;

use base::{Error, Kind, Result, printable};
use rusqlite::functions::FunctionFlags;
use rusqlite::types::Null;
use rusqlite::{Connection, ErrorCode, Row};

use super::local::connect;

/// How many of SQLite's findings an error quotes.
const FINDINGS_MAX: usize = 5;
/// What FTS says of a table whose tokenizer is missing.
const FTS_UNCHECKED: &str = "unable to validate the inverted index";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integrity {
    Quick,
    Full,
}

#[derive(Debug)]
pub enum Finding {
    Sound,
    /// No damage was found, but part of the check needs the application's code. This says which.
    Incomplete(String),
    Damaged(Error),
}

pub fn examine(db: &Path, depth: Integrity) -> Result<Finding> {
    let pragma = match depth {
        Integrity::Quick => "quick_check",
        Integrity::Full => "integrity_check",
    };
    check(&connect(db)?, pragma).or_else(|error| {
        // SQLite quotes names from the schema.
        let message = printable(&error.message.replace('\n', " "));
        let error = Error { message, ..error }.during("integrity check failed");
        if error.kind == Kind::Damaged { Ok(Finding::Damaged(error)) } else { Err(error) }
    })
}

fn check(db: &Connection, pragma: &str) -> Result<Finding> {
    // Findings that are expected must not use up SQLite's limit on their number.
    let whole = format!("PRAGMA {pragma}({})", i32::MAX);
    let mut incomplete = needs_application(db.prepare(&whole).map(drop))?;
    if incomplete.is_some() {
        add_stand_ins(db)?;
    }
    let (mut tables, mut expected) = (Vec::new(), Vec::new());
    let listed = "SELECT name, rootpage > 0 FROM sqlite_schema WHERE type = 'table'";
    for (table, is_stored) in rows(db, listed, |row| Ok((text(row, 0)?, row.get(1)?)))? {
        if is_stored {
            needs_application(expect_findings(db, &table, &mut expected))?;
        } else {
            // SQLite's check passes over a virtual table whose module it lacks.
            let opened = db.prepare(&format!("SELECT 1 FROM {}", quoted(&table))).map(drop);
            incomplete = incomplete.or(needs_application(opened)?);
        }
        tables.push(table);
    }

    let (mut damage, mut disagreement) = (Vec::new(), None);
    let mut run = |sql: &str| {
        let mut statement = db.prepare(sql)?;
        let mut findings = statement.query([])?;
        while damage.len() < FINDINGS_MAX
            && let Some(row) = findings.next()?
        {
            let finding = text(row, 0)?;
            if finding.starts_with(FTS_UNCHECKED) || expected.iter().any(|it| finding.ends_with(it))
            {
                disagreement.get_or_insert(finding);
            } else if finding != "ok" {
                damage.push(finding);
            }
        }
        Ok(())
    };
    let mut outcome = needs_application(run(&whole));
    if matches!(outcome, Ok(Some(_))) {
        // One table that cannot be checked must not hide damage in the others.
        for table in &tables {
            let checked = needs_application(run(&format!("PRAGMA {pragma}({})", quoted(table))));
            outcome = outcome.and_then(|why| checked.map(|_| why));
        }
    }
    if !damage.is_empty() {
        return Err(Error::damaged(damage.join("; ")));
    }
    let why = incomplete.or(outcome?).or(disagreement);
    Ok(why.map_or(Finding::Sound, |why| Finding::Incomplete(printable(&why))))
}

/// Returns the text of a plain `SQLITE_ERROR`. Damage, locks and I/O have codes of their own.
fn needs_application(outcome: rusqlite::Result<()>) -> Result<Option<String>> {
    let Err(error) = outcome else { return Ok(None) };
    let is_plain = matches!(error.sqlite_error_code(), None | Some(ErrorCode::Unknown));
    match Error::from(error) {
        error if is_plain && error.kind != Kind::Damaged => Ok(Some(error.message)),
        error => Err(error),
    }
}

/// Defines every missing collation as BINARY, and every function that may be missing as NULL.
fn add_stand_ins(db: &Connection) -> Result<()> {
    db.collation_needed(|db, name| db.create_collation(name, str::cmp))?;
    let defined = rows(db, "SELECT name FROM pragma_function_list", |row| text(row, 0))?;
    let schema =
        rows(db, "SELECT lower(sql) FROM sqlite_schema WHERE sql NOT NULL", |row| text(row, 0))?;
    // The word before each bracket. Most are no function, and defining those does no harm.
    let is_break = |c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && c != '_';
    let words = schema.iter().flat_map(|sql| sql.split('('));
    let words = words.filter_map(|before| before.rsplit(is_break).find(|word| !word.is_empty()));
    for name in BTreeSet::from_iter(words.chain(["regexp"])) {
        if !defined.iter().any(|it| it == name) {
            // A word that is too long for the name of a function is refused.
            let _ =
                db.create_scalar_function(name, -1, FunctionFlags::SQLITE_DETERMINISTIC, |_| {
                    Ok(Null)
                });
        }
    }
    Ok(())
}

/// Adds the endings of the findings that a sound table gives when the application's code differs
/// from ours. SQLite reports findings only as text.
fn expect_findings(
    db: &Connection,
    table: &str,
    endings: &mut Vec<String>,
) -> rusqlite::Result<()> {
    let name = quoted(table);
    let index = |row: &Row| Ok((text(row, 1)?, text(row, 3)? == "pk", row.get::<_, bool>(4)?));
    for (index, is_key, is_partial) in rows(db, &format!("PRAGMA index_list({name})"), index)? {
        let collations =
            rows(db, &format!("PRAGMA index_xinfo({})", quoted(&index)), |row| text(row, 4))?;
        if collations.iter().any(|it| !it.eq_ignore_ascii_case("BINARY"))
            || calls_out(db, &format!("REINDEX main.{}", quoted(&index)))?
        {
            endings.extend(
                ["from", "non-unique entry in"].map(|words| format!("{words} index {index}")),
            );
            endings.extend(is_partial.then(|| format!("wrong # of entries in index {index}")));
            endings.extend(is_key.then(|| format!("not in PRIMARY KEY order for {table}")));
        }
    }
    if calls_out(db, &format!("INSERT INTO {name} DEFAULT VALUES"))? {
        endings.push(format!("CHECK constraint failed in {table}"));
        let column = |row: &Row| Ok((text(row, 1)?, row.get::<_, u8>(6)? == 2));
        let columns = rows(db, &format!("PRAGMA table_xinfo({name})"), column)?;
        let computed = columns.iter().filter(|(_, is_virtual)| *is_virtual);
        endings.extend(computed.map(|(column, _)| format!("value in {table}.{column}")));
    }
    Ok(())
}

/// Whether the statement, which is not run, would call a function or compare by a collation.
fn calls_out(db: &Connection, sql: &str) -> rusqlite::Result<bool> {
    let program = rows(db, &format!("EXPLAIN {sql}"), |row| Ok((text(row, 1)?, text(row, 5)?)))?;
    Ok(program.iter().any(|(opcode, operand)| match opcode.as_str() {
        "Function" | "PureFunc" => true,
        "Eq" | "Ne" | "Lt" | "Le" | "Gt" | "Ge" => {
            !operand.is_empty() && !operand.starts_with("BINARY")
        }
        _ => false,
    }))
}

fn rows<T>(
    db: &Connection,
    sql: &str,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    db.prepare(sql)?.query_map([], read)?.collect()
}

/// NULL is empty, and bytes that are not UTF-8 are replaced.
fn text(row: &Row, column: usize) -> rusqlite::Result<String> {
    Ok(String::from_utf8_lossy(row.get_ref(column)?.as_bytes().unwrap_or_default()).into())
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
