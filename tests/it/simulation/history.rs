//! The model: every commit that an application has made, and the rows that it must leave.
//!
//! Commits form a tree, since a copy can commit what is never published. A database is sound only
//! if its rows are exactly those of the commit that it says it is at.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::litestream::Image;
use super::world::{Breach, Promise};

pub type Rows = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Commit(usize);

impl Commit {
    /// Before any commit.
    pub const NONE: Self = Self(0);
}

impl Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "commit {}", self.0)
    }
}

#[derive(Clone, Default)]
pub struct State {
    pub parent: Commit,
    /// Its place in a commit log, or 0.
    pub cursor: u64,
    pub rows: Rows,
    /// The versions that it wrote, in a commit log: the name, the number, and when.
    pub puts: Vec<(String, u64, Timestamp)>,
}

#[derive(Clone, Copy)]
pub struct Restored {
    pub commit: Commit,
    /// The cursor up to which a commit log is compacted, or 0.
    pub folded: u64,
}

pub struct History {
    states: Vec<State>,
    by_label: BTreeMap<String, Commit>,
    /// Each has the label of the commit that it went back to, and a higher schema version.
    rollbacks: Vec<(String, i64, Commit)>,
    /// As the application created it.
    schema: Option<String>,
    images: BTreeMap<Image, Result<Restored, Breach>>,
    scratch: PathBuf,
}

impl History {
    pub fn new(scratch: PathBuf) -> Self {
        let by_label = BTreeMap::from([(String::new(), Commit::NONE)]);
        Self {
            states: vec![State::default()],
            by_label,
            rollbacks: Vec::new(),
            schema: None,
            images: [].into(),
            scratch,
        }
    }

    pub fn state(&self, commit: Commit) -> &State {
        &self.states[commit.0]
    }

    /// The commit, then each of its ancestors.
    pub fn line(&self, commit: Commit) -> impl Iterator<Item = Commit> {
        let parent = |it: &Commit| (*it != Commit::NONE).then(|| self.state(*it).parent);
        std::iter::successors(Some(commit), parent)
    }

    pub fn includes(&self, later: Commit, earlier: Commit) -> bool {
        self.line(later).any(|it| it == earlier)
    }

    pub fn labelled(&self, label: &str) -> Result<Commit, Breach> {
        let unknown = || Breach(Promise::RightBytes, format!("nobody made the commit {label}"));
        self.by_label.get(label).copied().ok_or_else(unknown)
    }

    /// `db` has just made the commit.
    pub fn record(&mut self, db: &Connection, label: String, state: State) -> Commit {
        self.schema.get_or_insert_with(|| schema(db).expect("a schema"));
        self.states.push(state);
        *self.by_label.entry(label).or_insert(Commit(self.states.len() - 1))
    }

    /// Enters the commit that a rollback of `db`, which is at `parent`, will make if it gets that far.
    pub fn expect_rollback(
        &mut self,
        db: &Connection,
        parent: Commit,
        to: Commit,
    ) -> Result<Commit, Breach> {
        let labels = self.by_label.iter();
        let mut labels = labels.chain(self.rollbacks.iter().map(|it| (&it.0, &it.2)));
        let label = labels.find(|it| *it.1 == to).expect("a commit has a label").0.clone();
        let commit = Commit(self.states.len());
        self.states.push(State { parent, rows: self.state(to).rows.clone(), ..State::default() });
        self.rollbacks.push((label, schema_version(db)? + 1, commit));
        Ok(commit)
    }

    pub fn forget_rollback(&mut self, commit: Commit) {
        self.rollbacks.retain(|it| it.2 != commit);
    }

    /// The commit at which a database on disk stands.
    pub fn identify_file(&self, db: &Path) -> Result<Commit, Breach> {
        if !db.exists() {
            return Ok(Commit::NONE);
        }
        let found = self.identify(&observe(db).map_err(unreadable)?);
        found.map_err(|Breach(promise, what)| {
            Breach(promise, format!("{}: {what}", db.file_name().unwrap_or_default().display()))
        })
    }

    pub fn identify_image(&mut self, image: Image) -> Result<Restored, Breach> {
        if let Some(known) = self.images.get(&image) {
            return known.clone();
        }
        std::fs::write(&self.scratch, image.concat()).expect("the scratch file");
        let uri = format!("file:{}?immutable=1", self.scratch.display());
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let found =
            Connection::open_with_flags(uri, flags).map_err(unreadable).and_then(|db| match text(
                &db,
                "PRAGMA integrity_check(1)",
            )
            .map_err(unreadable)?
            {
                verdict if verdict == "ok" => {
                    let point = db.query_row("SELECT point FROM compaction", [], |row| row.get(0));
                    Ok(Restored {
                        commit: self.identify(&db)?,
                        folded: point.map_or(0, i64::unsigned_abs),
                    })
                }
                finding => Err(Breach(Promise::RightBytes, finding)),
            });
        self.images.entry(image).or_insert(found).clone()
    }

    pub fn identify(&self, db: &Connection) -> Result<Commit, Breach> {
        let schema = schema(db).map_err(unreadable)?;
        if schema.is_empty() {
            return Ok(Commit::NONE);
        }
        if Some(&schema) != self.schema.as_ref() {
            let what = format!("the schema is not the application's: {schema}");
            return Err(Breach(Promise::DatabaseLeftAlone, what));
        }
        let read = if schema.contains("partition_heads") { read_log } else { read_plain };
        let (label, rows) = read(db).map_err(unreadable)?;
        let version = schema_version(db)?;
        let commit = match self.rollbacks.iter().rfind(|it| it.0 == label && it.1 <= version) {
            Some(rollback) => rollback.2,
            None => self.labelled(&label)?,
        };
        let expected = &self.state(commit).rows;
        match expected.keys().chain(rows.keys()).find(|&key| expected.get(key) != rows.get(key)) {
            Some(key) => Err(Breach(Promise::RightBytes, format!("at {commit}, {key} is wrong"))),
            None => Ok(commit),
        }
    }
}

pub fn unreadable(error: rusqlite::Error) -> Breach {
    Breach(Promise::RightBytes, format!("the database cannot be read: {error}"))
}

/// A connection that leaves the files as it finds them.
pub fn observe(db: &Path) -> rusqlite::Result<Connection> {
    let had_wal = base::paths::companion(db, "-wal").exists();
    let connection = Connection::open_with_flags(db, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_wal)?;
    Ok(connection)
}

fn text(db: &Connection, sql: &str) -> rusqlite::Result<String> {
    db.query_row(sql, [], |row| row.get(0))
}

fn schema_version(db: &Connection) -> Result<i64, Breach> {
    db.pragma_query_value(None, "schema_version", |row| row.get(0)).map_err(unreadable)
}

fn schema(db: &Connection) -> rusqlite::Result<String> {
    text(db, "SELECT coalesce(group_concat(name ORDER BY name), '') FROM sqlite_schema")
}

fn read_plain(db: &Connection) -> rusqlite::Result<(String, Rows)> {
    let mut items = db.prepare("SELECT key, body FROM items")?;
    let rows = items.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    Ok((text(db, "SELECT label FROM tip")?, rows))
}

/// The label of a log's newest commit, or of the one `back` before it, whether stored or folded.
pub fn log_label(db: &Connection, back: u32) -> rusqlite::Result<String> {
    let stored = format!("SELECT txn_id FROM commits ORDER BY cursor DESC LIMIT 1 OFFSET {back}");
    text(
        db,
        &format!("SELECT coalesce(({stored}), (SELECT txn_id FROM compaction_point_commit), '')"),
    )
}

/// Replays the log's content records. A row is `name/version`, and its base64 or its digest.
pub fn read_log(db: &Connection) -> rusqlite::Result<(String, Rows)> {
    let mut records = db.prepare(
        "SELECT record_key, coalesce(inline, sha256), 0, 0 FROM base_records
         UNION ALL
         SELECT value ->> 'key', coalesce(value ->> 'inline', value ->> '$.blob.sha256'), cursor, key
         FROM commits, json_each(body, '$.ops')
         ORDER BY 3, 4",
    )?;
    let mut rows = Rows::new();
    for record in records.query_map([], |row| Ok((row.get::<_, String>(0)?, row.get(1)?)))? {
        let (key, content) = record?;
        if let ["raw", version, name, _] = key.rsplitn(4, '/').collect::<Vec<_>>()[..] {
            match content {
                Some(content) => rows.insert(format!("{name}/{version}"), content),
                None => rows.remove(&format!("{name}/{version}")),
            };
        }
    }
    Ok((log_label(db, 0)?, rows))
}
