//! Comparing two databases by what an application would read from them, not by their pages.
//!
//! `VACUUM`, `ANALYZE` and Litestream's own tables change pages, and none of them is news.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use base::{Result, printable};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use crate::contents::ContentsOf;

const APPLICATIONS_OWN: &str = "tbl_name NOT GLOB '_litestream_*' AND name NOT GLOB 'sqlite_stat*'";
const TABLES_NAMED_MAX: usize = 5;

/// What `db` holds that `published` does not, in words. `None` if nothing.
pub(crate) fn news(
    contents_of: ContentsOf,
    db: &Connection,
    published: &Connection,
) -> Result<Option<String>> {
    let contents = contents_of(db)?;
    if contents.is_all_commits(db)? && contents_of(published)?.is_all_commits(published)? {
        let has_more = contents.has_commits_beyond(db, published)?;
        return Ok(has_more.then(|| "it has commits that are not published".into()));
    }
    let (ours, theirs) = (tables(db)?, tables(published)?);
    let describe = |name: &String| {
        let found = match (ours.get(name), theirs.get(name)) {
            (Some(None), _) | (_, Some(None)) => "cannot be compared".into(),
            (ours, theirs) if ours == theirs => return None,
            (Some(Some(ours)), Some(Some(theirs))) if ours.count != theirs.count => {
                format!("has {} rows where {} are published", ours.count, theirs.count)
            }
            (Some(_), Some(_)) => "has changed rows".into(),
            (Some(_), None) => "is new".into(),
            (None, _) => "is gone".into(),
        };
        Some(format!("table {} {found}", printable(name)))
    };
    let names: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let mut found: Vec<_> = names.into_iter().filter_map(describe).take(TABLES_NAMED_MAX).collect();
    if found.is_empty() && schema(db)? != schema(published)? {
        found.push("its schema has changed".into());
    }
    Ok((!found.is_empty()).then(|| found.join(", ")))
}

#[derive(PartialEq, Eq)]
struct Rows {
    count: u64,
    hash: u64,
}

/// A table is `None` if it is damaged.
fn tables(db: &Connection) -> Result<BTreeMap<String, Option<Rows>>> {
    let mut names = db.prepare(&format!(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0 AND {APPLICATIONS_OWN}"
    ))?;
    // Reading a table in its stored order compares nothing, so any collation will do.
    db.collation_needed(|db, name| db.create_collation(name, str::cmp))?;
    let table = |name: String| {
        let rows = stored_columns(db, &name).and_then(|columns| {
            rows(db, &format!("SELECT {columns} FROM {} NOT INDEXED", quoted(&name)))
        });
        (name, rows.ok())
    };
    Ok(names.query_map([], |row| row.get(0).map(table))?.collect::<Result<_, _>>()?)
}

/// A virtual generated column may need a function of the application's.
fn stored_columns(db: &Connection, table: &str) -> rusqlite::Result<String> {
    let mut columns = db.prepare("SELECT name FROM pragma_table_xinfo(?1) WHERE hidden != 2")?;
    let names = columns.query_map([table], |row| Ok(quoted(row.get_ref(0)?.as_str()?)))?;
    Ok(names.collect::<Result<Vec<_>, _>>()?.join(", "))
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn schema(db: &Connection) -> rusqlite::Result<Rows> {
    let sql = format!(
        "SELECT name, sql FROM sqlite_schema WHERE {APPLICATIONS_OWN}
         UNION ALL SELECT user_version, application_id FROM pragma_user_version, pragma_application_id
         ORDER BY 1, 2"
    );
    rows(db, &sql)
}

fn rows(db: &Connection, sql: &str) -> rusqlite::Result<Rows> {
    let mut query = db.prepare(sql)?;
    let (columns, mut rows) = (query.column_count(), query.query([])?);
    let (mut count, mut hasher) = (0, DefaultHasher::new());
    while let Some(row) = rows.next()? {
        count += 1;
        for column in 0..columns {
            let value = row.get_ref(column)?;
            std::mem::discriminant(&value).hash(&mut hasher);
            match value {
                ValueRef::Null => {}
                ValueRef::Integer(number) => number.hash(&mut hasher),
                ValueRef::Real(number) => number.to_bits().hash(&mut hasher),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => bytes.hash(&mut hasher),
            }
        }
    }
    Ok(Rows { count, hash: hasher.finish() })
}
