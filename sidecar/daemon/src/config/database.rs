//! An entry of `dbs`: one database, or a directory of them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Error, Result};
use engine::replicator::Settings;
use engine::state_dir::StateDir;
use engine::{capture, restore};
use replica::maintain::Policy;
use walkdir::WalkDir;

use super::replicas::{self, ReplicaConfig, Replication};
use super::section::Section;

#[derive(Clone, Debug)]
pub enum Entry {
    Database(Database),
    Directory(Directory),
}

impl Entry {
    pub fn database(&self) -> Option<&Database> {
        if let Self::Database(database) = self { Some(database) } else { None }
    }

    pub fn directory(&self) -> Option<&Directory> {
        if let Self::Directory(directory) = self { Some(directory) } else { None }
    }

    /// The database, or what every database in the directory starts from.
    pub fn template(&self) -> &Database {
        match self {
            Self::Database(template) | Self::Directory(Directory { template, .. }) => template,
        }
    }

    pub fn template_mut(&mut self) -> &mut Database {
        match self {
            Self::Database(template) | Self::Directory(Directory { template, .. }) => template,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Database {
    /// What all its replicas have in common. A [`Replication`] has those of one.
    pub settings: Settings,
    /// At least one.
    pub replicas: Vec<ReplicaConfig>,
    pub restore_if_missing: bool,
}

impl Database {
    /// Default settings. `db` is absolute.
    pub fn from_urls(db: PathBuf, urls: &[&str]) -> Result<Self> {
        let replicas = replicas::at_urls(urls)?;
        Ok(Self { settings: Settings::new(db), replicas, restore_if_missing: false })
    }

    /// One for each replica, in the config's order.
    pub fn replications(&self) -> Vec<Replication> {
        self.replicas.iter().map(|it| it.of(&self.settings, self.replicas.len() > 1)).collect()
    }

    /// The replica with this name. With no name, the database must have only one.
    pub fn replication(&self, name: Option<&str>) -> Result<Replication> {
        let (db, count) = (self.settings.db.display(), self.replicas.len());
        let found = self.replicas.iter().find(|it| name.map_or(count == 1, |name| it.name == name));
        found.map(|it| it.of(&self.settings, count > 1)).ok_or_else(|| {
            let names: Vec<_> = self.replicas.iter().map(|it| &*it.name).collect();
            Error::usage(match name {
                Some(name) => format!("{db} has no replica named {name:?}"),
                None => format!("{db} has several replicas, and this needs one of them"),
            })
            .with_hint(format!("pass -replica with one of: {}", names.join(", ")))
        })
    }
}

#[derive(Clone, Debug)]
pub struct Directory {
    pub dir: PathBuf,
    pub pattern: glob::Pattern,
    pub recursive: bool,
    pub watch: bool,
    state: StateRoot,
    template: Database,
}

#[derive(Clone, Debug)]
enum StateRoot {
    Beside,
    MetaDir(PathBuf),
    MetaPath(PathBuf),
}

impl Directory {
    /// What every database in it starts from. Its replicas are the ones that theirs lie under.
    pub fn template(&self) -> &Database {
        &self.template
    }

    /// The database that this entry would make of `path`, judged by the name alone.
    pub fn database(&self, path: &Path) -> Option<Database> {
        let relative = path.strip_prefix(&self.dir).ok()?.to_str()?;
        let is_companion = ["-wal", "-shm", "-journal"].iter().any(|end| relative.ends_with(end));
        let is_reached = self.recursive || !relative.contains('/');
        // A restore or a validation in progress holds a copy of a database.
        let is_ours = restore::is_scratch(relative.as_ref()) || restore::is_kept_copy(path);
        if relative.is_empty() || is_companion || is_ours || !is_reached {
            return None;
        }
        if !self.pattern.matches(path.file_name()?.to_str()?) {
            return None;
        }
        let mut database = self.template.clone();
        for replica in &mut database.replicas {
            replica.location = replica.location.join(relative);
        }
        database.settings.db = path.into();
        database.settings.state_dir = match &self.state {
            StateRoot::Beside => StateDir::beside(path),
            StateRoot::MetaDir(root) => StateDir::at(root.join(format!("{relative}-litestream"))),
            StateRoot::MetaPath(root) => StateDir::beside(&root.join(relative)),
        };
        Some(database)
    }

    /// The SQLite files that match at or below `start`, which is `dir` or something in it.
    pub fn scan(&self, start: &Path) -> Vec<Database> {
        let depth = if self.recursive { usize::MAX } else { 1 };
        let files = WalkDir::new(start).max_depth(depth).sort_by_file_name().into_iter();
        let inspect = |file: walkdir::Result<walkdir::DirEntry>| {
            let path = file.map_err(std::io::Error::from)?.into_path();
            if path.to_str().is_none() && path.is_file() && capture::is_database(&path)? {
                return Err(Error::usage(format!("{path:?} has a name that is not UTF-8")));
            }
            match self.database(&path).filter(|_| path.is_file()) {
                Some(database) if capture::is_database(&path)? => Ok(Some(database)),
                _ => Ok(None),
            }
        };
        let warn = |error: Error| {
            if start.exists() {
                tracing::warn!(dir = %start.display(), %error, "skipped part of a directory");
            }
            None
        };
        files.filter_map(|file| inspect(file).unwrap_or_else(warn)).collect()
    }
}

/// What the top level says for every database.
pub(super) struct TopLevel<'a> {
    pub policy: Policy,
    pub allow_bury: bool,
    /// Its replica keys are the defaults of every replica.
    pub top: &'a Section<'a>,
    pub keys: store::Keys,
}

pub(super) fn read(db: &Section, number: usize, top_level: &TopLevel) -> Result<Entry> {
    let mistake = |text| db.mistake(format!("database config #{number}: {text}"));
    let (path, dir) = (db.path("path")?, db.path("dir")?);
    let (meta_path, meta_dir) = (db.path("meta-path")?, db.path("meta-dir")?);
    let pattern = db.value("pattern", pattern)?;
    let recursive = db.flag("recursive")?.unwrap_or(false);
    let watch = db.flag("watch")?.unwrap_or(false);
    if meta_path.is_some() && meta_dir.is_some() {
        return Err(mistake("cannot specify both 'meta-path' and 'meta-dir'"));
    }
    match (path, dir) {
        (Some(_), Some(_)) => Err(mistake("cannot specify both 'path' and 'dir'")),
        (None, None) => Err(mistake("must specify either 'path' or 'dir'")),
        (Some(_), None) if watch => Err(mistake("'watch' can only be enabled with a directory")),
        (Some(_), None) if meta_dir.is_some() => {
            Err(mistake("'meta-dir' can only be used with a directory"))
        }
        (Some(path), None) => {
            if pattern.is_some() || recursive {
                db.warn("path", "'pattern' and 'recursive' have no effect without 'dir'");
            }
            let mut database = database(db, path, top_level)?;
            database.settings.state_dir =
                meta_path.map_or(database.settings.state_dir, StateDir::at);
            Ok(Entry::Database(database))
        }
        (None, Some(dir)) => {
            let missing = || mistake("'pattern' is required when using 'dir'");
            let pattern = pattern.ok_or_else(missing)?;
            let state = meta_dir.map(StateRoot::MetaDir).or(meta_path.map(StateRoot::MetaPath));
            let template = database(db, dir.clone(), top_level)?;
            let state = state.unwrap_or(StateRoot::Beside);
            Ok(Entry::Directory(Directory { dir, pattern, recursive, watch, state, template }))
        }
    }
}

/// Go negates a class with `^`.
fn pattern(text: &str) -> Result<glob::Pattern> {
    if text.contains('/') {
        return Err(Error::usage("matches a file's name only; use `recursive: true` to descend"));
    }
    glob::Pattern::new(&text.replace("[^", "[!").replace("**", "*")).map_err(Error::usage)
}

fn database(db: &Section, path: PathBuf, top_level: &TopLevel) -> Result<Database> {
    super::keys::refuse_in_database(db)?;
    let replicas = replicas::read(db, top_level.top, &top_level.keys)?;
    let mut settings = Settings::new(path);
    let set = |setting: &mut Duration, key| -> Result<()> {
        *setting = db.duration(key)?.unwrap_or(*setting);
        Ok(())
    };
    set(&mut settings.monitor_interval, "monitor-interval")?;
    set(&mut settings.checkpoint_interval, "checkpoint-interval")?;
    set(&mut settings.busy_timeout, "busy-timeout")?;
    let min_pages = db.integer("min-checkpoint-page-count")?;
    if min_pages == Some(0) {
        return Err(db.wrong("min-checkpoint-page-count", "must be greater than 0"));
    }
    settings.min_checkpoint_pages = min_pages.unwrap_or(settings.min_checkpoint_pages);
    let truncate_pages = db.integer("truncate-page-n")?.filter(|&pages| pages > 0);
    settings.truncate_pages = truncate_pages.unwrap_or(settings.truncate_pages);
    // Accepted and unused: an upload of any size is streamed.
    db.integer::<u64>("max-sync-wal-bytes")?;
    settings.maintenance = Some(top_level.policy.clone());
    settings.allow_bury = db.flag("allow-bury")?.unwrap_or(top_level.allow_bury);
    let restore_if_missing = db.flag("restore-if-db-not-exists")?.unwrap_or(false);
    Ok(Database { settings, replicas, restore_if_missing })
}
