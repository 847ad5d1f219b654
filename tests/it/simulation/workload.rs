//! What applications do to their databases. Each commit goes into the model as it is made.

use std::path::Path;
use std::sync::Arc;

use base::clock::Clock;
use base64::prelude::{BASE64_STANDARD, Engine};
use commit_log::{Author, Data, PutOptions, Version};
use rusqlite::Connection;
use sha2::{Digest, Sha256};
use store::SharedStore;

use super::history::{Commit, Rows, State, log_label, observe, unreadable};
use super::process::Process;
use super::world::{Breach, World, lock, seconds};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS tip(id INTEGER PRIMARY KEY, label TEXT);
    CREATE TABLE IF NOT EXISTS items(key TEXT PRIMARY KEY, body TEXT);";
const INLINE_BYTES_MAX: usize = 8192;

/// Rewrites and deletes old rows, since inserts alone would hide a lost page.
pub fn commit_sql(world: &World, db: &Connection) -> Result<Commit, Breach> {
    let mut history = lock(&world.history);
    let parent = history.identify(db)?;
    let mut rows = history.state(parent).rows.clone();
    let label = format!("{:08x}", world.random() as u32);
    let mut commit = || {
        db.execute_batch(&format!("BEGIN; {SCHEMA} REPLACE INTO tip VALUES (1, '{label}')"))?;
        for _ in 0..=world.below(4) {
            let key = format!("row {}", world.below(10));
            if world.one_in(4) {
                db.execute("DELETE FROM items WHERE key = ?", [&key])?;
                rows.remove(&key);
            } else {
                let body = label.repeat(world.pick(&[4, 120, 300, 700]));
                db.execute("REPLACE INTO items VALUES (?, ?)", [&key, &body])?;
                rows.insert(key, body);
            }
        }
        db.execute_batch("COMMIT")
    };
    commit().map_err(unreadable)?;
    let commit = history.record(db, label, State { parent, rows, ..State::default() });
    world.note(format_args!("{commit} follows {parent}"));
    Ok(commit)
}

/// Moves pages about, and changes no row. A reader in the way only makes it do less.
pub fn tidy(world: &World, db: &Connection) -> Result<(), Breach> {
    let sql = world.pick(&[
        "VACUUM",
        "PRAGMA wal_checkpoint(PASSIVE)",
        "PRAGMA wal_checkpoint(RESTART)",
        "PRAGMA wal_checkpoint(TRUNCATE)",
    ]);
    world.note(format_args!("the application runs {sql}"));
    world.count(format!("the application runs {sql}"));
    db.busy_timeout(seconds(0)).and_then(|()| db.execute_batch(sql)).map_err(unreadable)
}

/// The `data` commands on one copy.
pub struct Log<'a> {
    process: &'a Process,
    db: &'a Path,
    data: Data,
}

impl<'a> Log<'a> {
    pub fn new(process: &'a Arc<Process>, db: &'a Path, store: SharedStore) -> Self {
        Self { process, db, data: Data::new(db, store, process.clone()) }
    }

    fn live_versions(&self) -> Result<Rows, Breach> {
        let history = lock(&self.process.world.history);
        Ok(history.state(history.identify_file(self.db)?).rows.clone())
    }

    /// One operation, and the commit that it made if it made one.
    pub async fn step(&self, author: &Author) -> Result<Option<Commit>, Breach> {
        let world = &self.process.world;
        let live: Vec<_> = self.live_versions()?.into_keys().collect();
        let done = match world.below(10) {
            0 | 1 if !live.is_empty() => self.delete(author, &world.pick(&live)).await,
            2 if !live.is_empty() => self.gc(author).await,
            3 => {
                let folded = self.data.compact(author, world.pick(&[0, 1, 3])).await;
                world.note(format_args!(
                    "{} folds {:?} commits",
                    self.process,
                    folded.as_ref().ok()
                ));
                folded.map(|folded| {
                    (folded > 0).then(|| world.count("a commit log is compacted"));
                    Ok(None)
                })
            }
            _ => self.put(author).await,
        };
        done.unwrap_or_else(|error| {
            world.excuse(self.process, &error);
            Ok(None)
        })
    }

    async fn put(&self, author: &Author) -> base::Result<Result<Option<Commit>, Breach>> {
        let world = &self.process.world;
        let name = world.pick(&["a", "b"]);
        let length = if world.one_in(3) { INLINE_BYTES_MAX / 8 + 1 } else { 1 };
        let content = format!("{:08x}", world.random() as u32).repeat(length);
        let stored = as_stored(content.as_bytes());
        let version = self.data.put(author, name, content.into(), &PutOptions::default()).await?;
        Ok(self.record(|state, _| {
            state.rows.insert(format!("{name}/{version}"), stored);
            state.puts.push((name.into(), version.get(), self.process.now()));
        }))
    }

    async fn delete(
        &self,
        author: &Author,
        row: &str,
    ) -> base::Result<Result<Option<Commit>, Breach>> {
        let (name, version) = version_of(row);
        let version = Some(version).filter(|_| self.process.world.one_in(2));
        self.data.delete(author, name, version).await?;
        self.process.world.count("a version is deleted");
        Ok(self.record(|state, _| {
            let doomed =
                |(of, number): (&str, Version)| of == name && version.is_none_or(|it| it == number);
            state.rows.retain(|row, _| !doomed(version_of(row)));
        }))
    }

    async fn gc(&self, author: &Author) -> base::Result<Result<Option<Commit>, Breach>> {
        let age = seconds(self.process.world.pick(&[0, 20]));
        if self.data.gc(author, age).await?.versions == 0 {
            return Ok(Ok(None));
        }
        self.process.world.count("a version expires");
        Ok(self.record(|state, earlier| {
            for (name, version, at) in earlier.iter().flat_map(|it| &it.puts) {
                if *at < self.process.now() - age {
                    state.rows.remove(&format!("{name}/{version}"));
                }
            }
        }))
    }

    /// Enters the log's newest commit, as `change` makes it from its parent and their ancestors.
    pub fn record(
        &self,
        change: impl FnOnce(&mut State, &[&State]),
    ) -> Result<Option<Commit>, Breach> {
        let world = &self.process.world;
        let db = observe(self.db).map_err(unreadable)?;
        let cursor: i64 = (db.query_row("SELECT max(cursor) FROM commits", [], |row| row.get(0)))
            .map_err(unreadable)?;
        let mut history = lock(&world.history);
        let parent = history.labelled(&log_label(&db, 1).map_err(unreadable)?)?;
        let rows = history.state(parent).rows.clone();
        let mut state = State { parent, cursor: cursor as u64, rows, puts: Vec::new() };
        change(&mut state, &history.line(parent).map(|it| history.state(it)).collect::<Vec<_>>());
        let versions: Vec<_> = state.rows.keys().cloned().collect();
        let commit = history.record(&db, log_label(&db, 0).map_err(unreadable)?, state);
        world.note(format_args!("{commit} follows {parent} at cursor {cursor}: {versions:?}"));
        Ok(Some(commit))
    }

    /// What `data get` gives for a row of the model, in the model's form.
    pub async fn get(&self, row: &str) -> base::Result<String> {
        let (name, version) = version_of(row);
        Ok(as_stored(&self.data.get(name, Some(version)).await?))
    }
}

pub fn version_of(row: &str) -> (&str, Version) {
    let (name, version) = row.split_once('/').expect("a name and a version");
    (name, version.parse::<u64>().expect("a number").try_into().expect("a version"))
}

fn as_stored(content: &[u8]) -> String {
    match content.len() <= INLINE_BYTES_MAX {
        true => BASE64_STANDARD.encode(content),
        false => hex::encode(Sha256::digest(content)),
    }
}
