//! The process's only descriptors, outside SQLite, of each database and its `-shm`.
//!
//! SQLite's locks belong to the process, and closing any descriptor of a file drops them all. So
//! the descriptors are shared by inode, and closed only when no connection can be using the file.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use base::mutex::lock;
use base::sys::fs::Inode;
use base::{Context, Result};

const MAGIC: &[u8; 16] = b"SQLite format 3\0";

static OPEN: Mutex<BTreeMap<Inode, Entry>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Entry {
    /// The first is the one in use. A rename between a look and an open adds another.
    db: Vec<Arc<File>>,
    shm: Option<Arc<File>>,
    users: usize,
}

/// What else in the process may have a connection to the database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Company {
    /// Only holders of a [`Held`].
    Registered,
    Unknown,
}

/// A share in a database's descriptors. It must outlive the connections that its owner opens.
pub struct Held {
    inode: Inode,
    db: Option<Arc<File>>,
    company: Company,
}

fn registry() -> MutexGuard<'static, BTreeMap<Inode, Entry>> {
    lock(&OPEN)
}

impl Held {
    pub fn open(path: &Path, company: Company) -> io::Result<Self> {
        let mut open = registry();
        let mut inode = Inode::of(&fs::metadata(path)?);
        if !open.contains_key(&inode) {
            let file = File::open(path)?;
            inode = Inode::of(&file.metadata()?);
            open.entry(inode).or_default().db.push(Arc::new(file));
        }
        let entry = open.entry(inode).or_default();
        if entry.users == 0 {
            entry.shm.take_if(|shm| is_unlinked(shm));
        }
        entry.users += 1;
        Ok(Self { inode, db: entry.db.first().cloned(), company })
    }

    pub fn inode(&self) -> Inode {
        self.inode
    }

    pub fn db(&self) -> &File {
        self.db.as_ref().expect("present until the drop")
    }

    /// While others hold the database this is the `-shm` that they opened, even if `path` now names
    /// another. SQLite shares its mapping within a process in the same way.
    pub fn shm(&self, path: &Path) -> io::Result<Arc<File>> {
        let mut open = registry();
        let entry = open.entry(self.inode).or_default();
        match &entry.shm {
            Some(shm) => Ok(shm.clone()),
            None => Ok(entry.shm.insert(Arc::new(File::open(path)?)).clone()),
        }
    }
}

impl Drop for Held {
    /// Closes under the registry's lock, so that nobody opens a connection meanwhile.
    fn drop(&mut self) {
        let mut open = registry();
        self.db = None;
        let entry = open.entry(self.inode).or_default();
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        if self.company == Company::Unknown && descriptors_of(self.inode) > entry.db.len() {
            // Somebody's connection is open. The entry stays until it is used again or its file is gone.
            open.retain(|_, entry| entry.users > 0 || !entry.db.iter().all(|db| is_unlinked(db)));
        } else {
            open.remove(&self.inode);
        }
    }
}

fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
}

/// How many descriptors this process has of an inode; as many as can be, if that is unknown.
fn descriptors_of(inode: Inode) -> usize {
    fs::read_dir("/dev/fd").map_or(usize::MAX, |descriptors| {
        descriptors
            .filter_map(|descriptor| fs::metadata(descriptor.ok()?.path()).ok())
            // macOS gives these entries a device of their own.
            .filter(|metadata| metadata.ino() == inode.number)
            .count()
    })
}

/// Whether the file starts with SQLite's magic. Safe on a database that this process replicates.
pub fn is_database(path: &Path) -> Result<bool> {
    let sniff = || {
        let metadata = fs::metadata(path)?;
        // A `-shm` may be one whose locks this process holds.
        if !metadata.is_file()
            || metadata.len() < MAGIC.len() as u64
            || is_open_shm(path, &metadata)
        {
            return Ok(false);
        }
        let mut start = [0; MAGIC.len()];
        Held::open(path, Company::Registered)?.db().read_exact_at(&mut start, 0)?;
        io::Result::Ok(&start == MAGIC)
    };
    sniff().during(|| format!("read {}", path.display()))
}

fn is_open_shm(path: &Path, metadata: &Metadata) -> bool {
    let same =
        |shm: &Arc<File>| shm.metadata().is_ok_and(|open| Inode::of(&open) == Inode::of(metadata));
    let is_alias = metadata.nlink() > 1 || path.is_symlink();
    path.as_os_str().as_encoded_bytes().ends_with(b"-shm")
        || (is_alias && registry().values().filter_map(|entry| entry.shm.as_ref()).any(same))
}
