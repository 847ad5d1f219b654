//! What differs between two states: the schema, and the rows of each table.
//!
//! Rows are matched by their primary key, or by rowid where there is none. A column that only one
//! side has counts as NULL on the other.

use std::collections::{BTreeMap, BTreeSet};

use base::{Context, Result};

use crate::sql::{Value, failure, values};
use crate::vfs::{self, Database, Pages};

const OLD: &str = "main";
const NEW: &str = "new";
/// The fields of the database header that applications set.
const SETTINGS: [&str; 2] = ["application_id", "user_version"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Changed,
    Removed,
}

/// An object of the schema, or a setting in the header, that differs.
pub struct SchemaChange {
    pub change: Change,
    /// `table`, `index`, `view`, `trigger` or `pragma`.
    pub kind: String,
    pub name: String,
    pub old_sql: Option<String>,
    pub new_sql: Option<String>,
}

/// A row that differs. Each side has the columns that the table had then.
pub struct RowChange {
    pub change: Change,
    pub old: Option<Vec<Value>>,
    pub new: Option<Vec<Value>>,
}

/// A table that either state has.
pub struct Table {
    pub name: String,
    /// Those of the new state, then those that only the old one has.
    columns: Vec<String>,
    old: Option<Shape>,
    new: Option<Shape>,
}

struct Shape {
    columns: Vec<String>,
    key: Vec<String>,
    /// A name of the rowid that no column has taken.
    rowid: Option<&'static str>,
}

pub struct Comparison(Database);

impl Change {
    fn between<T>(old: &Option<T>, new: &Option<T>) -> Self {
        match (old, new) {
            (None, _) => Self::Added,
            (_, None) => Self::Removed,
            _ => Self::Changed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Changed => "changed",
            Self::Removed => "removed",
        }
    }
}

impl Comparison {
    pub fn open(old: impl Pages, new: impl Pages) -> Result<Self> {
        let db = vfs::open(old)?;
        db.attach(NEW, new).map(|()| Self(db))
    }

    pub fn schema(&self) -> Result<Vec<SchemaChange>> {
        let (old, new) = (self.definitions(OLD)?, self.definitions(NEW)?);
        let objects: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let changes = objects.into_iter().filter(|&object| old.get(object) != new.get(object));
        let describe = |object: &(String, String)| {
            let (old_sql, new_sql) = (old.get(object).cloned(), new.get(object).cloned());
            let ((kind, name), change) = (object.clone(), Change::between(&old_sql, &new_sql));
            SchemaChange { change, kind, name, old_sql, new_sql }
        };
        Ok(changes.map(describe).collect())
    }

    /// By name. The rows of a virtual table are in the ordinary tables that it keeps them in.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let names = "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND rootpage > 0
            UNION SELECT name FROM new.sqlite_schema WHERE type = 'table' AND rootpage > 0";
        let names = format!(
            "SELECT name FROM ({names}) WHERE name NOT GLOB 'sqlite_*' GROUP BY name COLLATE NOCASE"
        );
        let table = |(name,): (String,)| {
            let (old, new) = (self.shape(OLD, &name)?, self.shape(NEW, &name)?);
            let mut columns = Vec::new();
            for column in new.iter().chain(&old).flat_map(|shape| &shape.columns) {
                if !has(&columns, column) {
                    columns.push(column.clone());
                }
            }
            Ok(Table { name, columns, old, new })
        };
        self.select(&names, [])?.into_iter().map(table).collect()
    }

    /// Shows the removed and changed rows, then the added ones.
    pub fn rows(&self, table: &Table, mut show: impl FnMut(RowChange) -> Result<()>) -> Result<()> {
        let db = &self.0;
        let failed = |error| failure(db, error).during(format!("compare {}", table.name));
        let prepare = |matched: &Option<String>| -> rusqlite::Result<Vec<_>> {
            table.queries(matched.as_deref()).iter().map(|sql| db.prepare(sql)).collect()
        };
        // A key may use a collation that only the application has.
        let prepared = prepare(&table.by_key().or(table.by_rowid()));
        for mut query in prepared.or_else(|_| prepare(&table.by_rowid())).map_err(failed)? {
            let mut rows = query.query([]).map_err(failed)?;
            while let Some(row) = rows.next().map_err(failed)? {
                let mut old = values(db, row, 2).map_err(failed)?;
                let new = old.split_off(table.old_columns().len());
                let has = |side| row.get::<_, Option<i64>>(side).is_ok_and(|it| it.is_some());
                let (old, new) = (has(0).then_some(old), has(1).then_some(new));
                show(RowChange { change: Change::between(&old, &new), old, new })?;
            }
        }
        Ok(())
    }

    /// The SQL of each object, by kind and name.
    fn definitions(&self, side: &str) -> Result<BTreeMap<(String, String), String>> {
        let sql = format!(
            "SELECT type, name, sql FROM {side}.sqlite_schema WHERE name NOT GLOB 'sqlite_*'"
        );
        let objects = self.select(&sql, [])?.into_iter();
        let mut all: BTreeMap<_, _> =
            objects.map(|(kind, name, sql)| ((kind, name), sql)).collect();
        for name in SETTINGS {
            for (value,) in self.select::<(i64,)>(&format!("PRAGMA {side}.{name}"), [])? {
                all.insert(("pragma".into(), name.into()), format!("PRAGMA {name} = {value}"));
            }
        }
        Ok(all)
    }

    fn shape(&self, side: &str, table: &str) -> Result<Option<Shape>> {
        let sql = format!(
            "SELECT c.name, c.pk FROM {side}.sqlite_schema AS t, pragma_table_info(t.name, '{side}') AS c
             WHERE t.name = ? COLLATE NOCASE AND t.type = 'table' AND t.rootpage > 0 ORDER BY c.cid"
        );
        let found: Vec<(String, i64)> = self.select(&sql, [table]).during(|| table)?;
        let key = found.iter().filter(|column| column.1 > 0).map(|it| it.0.clone()).collect();
        let columns: Vec<_> = found.into_iter().map(|column| column.0).collect();
        let rowid = ["rowid", "_rowid_", "oid"].into_iter().find(|name| !has(&columns, name));
        let rowid = rowid.filter(|rowid| {
            self.0.prepare(&format!("SELECT {rowid} FROM {side}.{}", quote(table))).is_ok()
        });
        Ok((!columns.is_empty()).then_some(Shape { columns, key, rowid }))
    }

    fn select<T>(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        let select = || self.0.prepare(sql)?.query_map(parameters, |row| row.try_into())?.collect();
        let rows: rusqlite::Result<_> = select();
        rows.map_err(|error| failure(&self.0, error))
    }
}

impl Table {
    pub fn old_columns(&self) -> &[String] {
        self.old.as_ref().map_or(&[], |shape| &shape.columns)
    }

    pub fn new_columns(&self) -> &[String] {
        self.new.as_ref().map_or(&[], |shape| &shape.columns)
    }

    /// The condition that row `a` and row `b` are the same row, if both sides have the same key.
    fn by_key(&self) -> Option<String> {
        let (old, new) = self.old.as_ref().zip(self.new.as_ref())?;
        let is_same = old.key.len() == new.key.len() && old.key.iter().all(|it| has(&new.key, it));
        if !is_same || old.key.is_empty() {
            return None;
        }
        let equal = |column: &String| {
            let (a, b) = (format!("a.{}", quote(column)), format!("b.{}", quote(column)));
            // A table with a rowid may have any number of rows whose key is NULL.
            let unique = self.by_rowid().unwrap_or("0".into());
            // The plus sign lets the index of `b` serve even if a migration changed the type.
            format!("{b} IS +{a} AND ({a} IS NOT NULL OR {unique})")
        };
        Some(old.key.iter().map(equal).collect::<Vec<_>>().join(" AND "))
    }

    fn by_rowid(&self) -> Option<String> {
        let (old, new) = (self.old.as_ref()?.rowid?, self.new.as_ref()?.rowid?);
        (old == new).then(|| format!("b.{old} = a.{old}"))
    }

    /// Each query gives, for a row that differs: whether the old side has it, whether the new side
    /// has it, the old values, and the new ones. `matched` pairs the rows `a` and `b`.
    fn queries(&self, matched: Option<&str>) -> Vec<String> {
        let name = quote(&self.name);
        let (old, new) = (self.old.as_ref(), self.new.as_ref());
        let cells = |shape: Option<&Shape>, row: &str| -> Vec<String> {
            let cell = |column: &String| match shape.is_some_and(|it| has(&it.columns, column)) {
                true => format!("{row}.{}", quote(column)),
                false => "NULL".into(),
            };
            self.columns.iter().map(cell).collect()
        };
        let list = |columns: &[String], row: &str| -> String {
            columns.iter().map(|column| format!(", {row}.{}", quote(column))).collect()
        };
        let (old_row, nothing) =
            (list(self.old_columns(), "a"), ", NULL".repeat(self.old_columns().len()));
        let removed = format!("SELECT 1, NULL{old_row} FROM {OLD}.{name} AS a");
        let added = format!(
            "SELECT NULL, 1{nothing}{} FROM {NEW}.{name} AS a",
            list(self.new_columns(), "a")
        );
        let Some((matched, shape)) = matched.zip(new) else {
            return old.map(|_| removed).into_iter().chain(new.map(|_| added)).collect();
        };

        // Never NULL in a row that exists.
        let present = shape.rowid.map_or_else(|| quote(&shape.key[0]), String::from);
        let present = format!("CASE WHEN b.{present} IS NOT NULL THEN 1 END");
        let (before, after) = (cells(old, "a"), cells(new, "b"));
        // The plus sign keeps SQLite from converting one side to the type of the other.
        let differs = before.iter().zip(&after).map(|(a, b)| {
            format!("WHEN +{a} IS NOT +{b} COLLATE BINARY OR typeof({a}) != typeof({b}) THEN 1")
        });
        vec![
            format!(
                "SELECT 1, {present}{old_row}{} FROM {OLD}.{name} AS a LEFT JOIN {NEW}.{name} AS b
                 ON {matched} WHERE CASE WHEN {present} IS NULL THEN 1 {} END",
                list(self.new_columns(), "b"),
                differs.collect::<Vec<_>>().join(" "),
            ),
            format!("{added} WHERE NOT EXISTS (SELECT 1 FROM {OLD}.{name} AS b WHERE {matched})"),
        ]
    }
}

/// SQLite compares names without regard to ASCII case.
fn has(names: &[String], name: &str) -> bool {
    names.iter().any(|other| other.eq_ignore_ascii_case(name))
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
