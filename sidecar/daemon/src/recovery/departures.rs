//! Telling a database that was deleted from a directory from one that was lost.
//!
//! A deletion is on purpose if the file vanishes from a directory that is otherwise in order. Files
//! that go close together are judged together, once none has gone for a while, so that `rm -r` has
//! time to show what it is. In doubt a database is lost, since it then comes back.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::sys::fs::FileIdentity;
use tokio::time::Instant;
use walkdir::WalkDir;

/// How long no file must go before those that went are judged.
const QUIET: Duration = Duration::from_secs(2);
/// Where files never stop going, they are judged after this long.
const BURST_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    There,
    /// Not yet judged.
    Gone,
    Deleted,
    /// To this path in the directory.
    Renamed(PathBuf),
    Lost,
}

pub struct Departures {
    dir: PathBuf,
    files: BTreeMap<PathBuf, File>,
    burst: Option<Burst>,
}

struct File {
    presence: Presence,
    identity: Option<FileIdentity>,
    /// Of each folder above it, up to the directory.
    folders: Vec<Option<FileIdentity>>,
    state_dir: PathBuf,
    /// Whether this very file was there at a look with no burst under way.
    is_old: bool,
}

/// Files that have gone, or have been replaced, close together.
struct Burst {
    first: Instant,
    last: Instant,
    count: usize,
}

impl Departures {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), files: BTreeMap::new(), burst: None }
    }

    /// `is_old` says that the file was there from the start.
    pub fn add(&mut self, db: &Path, state_dir: &Path, is_old: bool) {
        self.files.entry(db.into()).or_insert_with(|| File {
            presence: Presence::There,
            identity: db.symlink_metadata().ok().map(|it| FileIdentity::of(&it)),
            folders: folders_above(db, &self.dir),
            state_dir: state_dir.into(),
            is_old,
        });
    }

    pub fn forget(&mut self, db: &Path) {
        self.files.remove(db);
    }

    pub fn presence(&self, db: &Path) -> Presence {
        self.files.get(db).map_or(Presence::Lost, |file| file.presence.clone())
    }

    /// Whether a file has gone, and waits to be judged.
    pub fn is_unsettled(&self) -> bool {
        self.files.values().any(|file| file.presence == Presence::Gone)
    }

    /// Returns the databases that are found to be lost.
    pub fn look(&mut self, now: Instant) -> Vec<PathBuf> {
        let mut count = 0;
        for (path, file) in &mut self.files {
            let was_there = file.presence == Presence::There;
            match path.symlink_metadata().map(|it| FileIdentity::of(&it)) {
                Ok(identity) if Some(identity) == file.identity => file.presence = Presence::There,
                Ok(identity) => {
                    count += usize::from(was_there);
                    (file.presence, file.is_old) = (Presence::There, false);
                    (file.identity, file.folders) =
                        (Some(identity), folders_above(path, &self.dir));
                }
                Err(error) if was_there && error.kind() == ErrorKind::NotFound => {
                    (count, file.presence) = (count + 1, Presence::Gone);
                }
                Err(_) => {}
            }
        }
        if count > 0 {
            let burst = self.burst.get_or_insert(Burst { first: now, last: now, count: 0 });
            (burst.last, burst.count) = (now, burst.count + count);
        }
        let is_over = |it: &mut Burst| now - it.last >= QUIET || now - it.first >= BURST_MAX;
        let lost = self.burst.take_if(is_over).map(|it| self.judge(it.count)).unwrap_or_default();
        if self.burst.is_none() {
            self.files.values_mut().for_each(|file| file.is_old = true);
        }
        lost
    }

    fn judge(&mut self, departures: usize) -> Vec<PathBuf> {
        if !self.is_unsettled() {
            return Vec::new();
        }
        // What an application creates in an emptied directory does not count.
        let has_survivor =
            self.files.values().any(|it| it.presence == Presence::There && it.is_old);
        let identify = |it: walkdir::DirEntry| Some((FileIdentity::of(&it.metadata().ok()?), it));
        let here = WalkDir::new(&self.dir).into_iter().flatten().filter_map(identify);
        let here: BTreeMap<_, _> = here.map(|(id, it)| ((id.inode, id.born), it)).collect();
        let mut lost = Vec::new();
        for (path, file) in self.files.iter_mut().filter(|it| it.1.presence == Presence::Gone) {
            // Another folder is in the place of one that was replaced or unmounted.
            let folders = folders_above(path, &self.dir);
            let is_in_order = folders.last() == file.folders.last()
                && folders.iter().zip(&file.folders).all(|(now, was)| now.is_none() || now == was);
            let is_wiped = !has_survivor && (departures > 1 || !file.state_dir.exists());
            file.presence = match file.identity.and_then(|id| here.get(&(id.inode, id.born))) {
                Some(renamed) if renamed.file_type().is_file() => {
                    Presence::Renamed(renamed.path().into())
                }
                _ if is_in_order && !is_wiped => Presence::Deleted,
                _ => {
                    lost.push(path.clone());
                    Presence::Lost
                }
            };
        }
        lost
    }
}

fn folders_above(db: &Path, dir: &Path) -> Vec<Option<FileIdentity>> {
    let folders = db.ancestors().skip(1).take_while(|folder| folder.starts_with(dir));
    folders.map(|folder| folder.metadata().ok().map(|it| FileIdentity::of(&it))).collect()
}

#[cfg(test)]
mod tests {
    use super::Presence::{Deleted, Lost, Renamed, There};
    use super::*;

    /// Runs each script in a directory with these files, with a look after each, a second apart.
    fn after(names: &[&str], scripts: &[&str]) -> Vec<Presence> {
        let root = tempfile::tempdir().unwrap();
        let (dir, start) = (root.path().join("d"), Instant::now());
        let mut departures = Departures::new(&dir);
        for name in names {
            let (db, state) = (dir.join(name), dir.join(format!("{name}-state")));
            std::fs::create_dir_all(&state).unwrap();
            std::fs::write(&db, "").unwrap();
            // A second link keeps its inode from being used again.
            std::fs::hard_link(&db, root.path().join(name.replace('/', "-"))).unwrap();
            departures.add(&db, &state, true);
        }
        for (second, script) in (0..).zip(scripts.iter().chain(&["", ""])) {
            let mut shell = std::process::Command::new("sh");
            let script = if script.is_empty() { "true".into() } else { format!("cd d; {script}") };
            assert!(shell.args(["-c", &script]).current_dir(&root).status().unwrap().success());
            if dir.join("new").exists() {
                departures.add(&dir.join("new"), &dir, false);
            }
            departures.look(start + Duration::from_secs(second));
        }
        let relative = |presence| match presence {
            Renamed(path) => Renamed(path.strip_prefix(&dir).unwrap().into()),
            other => other,
        };
        names.iter().map(|name| relative(departures.presence(&dir.join(name)))).collect()
    }

    #[test]
    fn a_deletion_from_a_directory_in_order_is_on_purpose() {
        assert_eq!(after(&["a"], &["rm a"]), [Deleted]);
        assert_eq!(after(&["a", "b", "c"], &["rm a", "rm b"]), [Deleted, Deleted, There]);
        assert_eq!(after(&["a", "b"], &["rm a", "", "", "rm b"]), [Deleted, Deleted]);
        assert_eq!(after(&["eu/a", "b"], &["rm -r eu"]), [Deleted, There]);
        assert_eq!(after(&["a"], &["touch new", "", "rm -r a*"]), [Deleted]);
    }

    #[test]
    fn what_may_be_an_accident_is_a_loss() {
        assert_eq!(after(&["a", "b"], &["rm a b"]), [Lost, Lost]);
        assert_eq!(after(&["a", "b"], &["rm a b; touch new"]), [Lost, Lost]);
        assert_eq!(after(&["a", "b"], &["rm a b; touch a"]), [There, Lost]);
        assert_eq!(after(&["a", "b", "c"], &["rm a", "rm b", "rm c"]), [Lost, Lost, Lost]);
        assert_eq!(after(&["a"], &["rm -r ./*"]), [Lost]);
        assert_eq!(after(&["a"], &["mv ../d ../away; mkdir -p ../d/a-state"]), [Lost]);
        assert_eq!(after(&["eu/a", "b"], &["mv eu ../away; mkdir eu"]), [Lost, There]);
        assert_eq!(after(&["a", "b"], &["mv a z"]), [Renamed("z".into()), There]);
    }
}
