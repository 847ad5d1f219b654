//! A disk in memory that knows what has been synced, and what a power cut may leave of the rest.
//!
//! It promises no more than POSIX does. Syncing a file saves its content and not its name. Syncing a
//! folder saves the names in it and not its own. A rename is atomic, and so is a sector.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

pub(super) const ROOT: Inode = 1;
const SECTOR_BYTES: usize = 512;
/// The kernel writes back whole pages, however few of their bytes have changed.
const PAGE_BYTES: usize = 4096;

pub(super) type Inode = u64;
/// A folder, and a name in it.
pub(super) type Name = (Inode, OsString);
/// Names that change in one step.
type Renaming = Vec<(Name, Option<Inode>)>;

/// What a power cut leaves of all that was not synced.
#[derive(Clone, Copy, Debug)]
pub enum Survivors {
    None,
    /// Every name and no content, so that new files are empty.
    Names,
    /// The last change of a name, and the later half of the writes to each file.
    Latest,
    /// Any names and sectors, by this seed.
    Random(u64),
    /// As after a clean shutdown.
    All,
}

#[derive(Clone)]
pub struct Disk {
    nodes: BTreeMap<Inode, Arc<Node>>,
    names: BTreeMap<Name, Inode>,
    synced_names: BTreeMap<Name, Inode>,
    unsynced_names: Vec<Renaming>,
}

/// A file or a folder.
#[derive(Clone)]
pub(super) struct Node {
    pub is_folder: bool,
    pub mode: u16,
    pub born: SystemTime,
    pub modified: SystemTime,
    pub content: Vec<u8>,
    synced: Vec<u8>,
    synced_modified: SystemTime,
    unsynced: Vec<Change>,
}

#[derive(Clone)]
enum Change {
    Sector(usize, Arc<[u8]>),
    Length(usize),
}

impl Node {
    fn new(is_folder: bool, mode: u16) -> Self {
        let now = SystemTime::now();
        let (content, synced, unsynced) = Default::default();
        Self {
            is_folder,
            mode,
            born: now,
            modified: now,
            content,
            synced,
            synced_modified: now,
            unsynced,
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        put(&mut self.content, offset, bytes);
        let end = (offset + bytes.len()).next_multiple_of(PAGE_BYTES).min(self.content.len());
        for start in (offset - offset % PAGE_BYTES..end).step_by(SECTOR_BYTES) {
            let sector = &self.content[start..end.min(start + SECTOR_BYTES)];
            self.unsynced.push(Change::Sector(start, sector.into()));
        }
        self.modified = SystemTime::now();
    }

    pub fn set_length(&mut self, length: usize) {
        self.content.resize(length, 0);
        self.unsynced.push(Change::Length(length));
        self.modified = SystemTime::now();
    }

    /// Saves the chosen changes. A write takes every earlier truncation with it.
    fn save(&mut self, mut is_chosen: impl FnMut(usize) -> bool) {
        let changes = std::mem::take(&mut self.unsynced);
        let chosen = Vec::from_iter((0..changes.len()).map(&mut is_chosen));
        let Some(last) = chosen.iter().rposition(|&it| it) else { return };
        for (change, is_chosen) in changes[..=last].iter().zip(chosen) {
            match change {
                Change::Length(length) => self.synced.resize(*length, 0),
                Change::Sector(offset, bytes) if is_chosen => put(&mut self.synced, *offset, bytes),
                Change::Sector(..) => {}
            }
        }
        self.synced_modified = self.modified;
    }
}

fn put(content: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    content.resize(content.len().max(offset + bytes.len()), 0);
    content[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl Default for Disk {
    fn default() -> Self {
        let (names, synced_names, unsynced_names) = Default::default();
        let nodes = [(ROOT, Arc::new(Node::new(true, 0o755)))].into();
        Self { nodes, names, synced_names, unsynced_names }
    }
}

impl Disk {
    /// The disk as the next boot finds it.
    pub fn after_power_cut(&self, survivors: Survivors) -> Self {
        let mut random = fastrand::Rng::with_seed(match survivors {
            Survivors::Random(seed) => seed,
            _ => 0,
        });
        let mut disk = self.clone();
        let (count, share) = (disk.unsynced_names.len(), random.f32());
        disk.save_names(|index, _| match survivors {
            Survivors::None => false,
            Survivors::Names | Survivors::All => true,
            Survivors::Latest => index + 1 == count,
            Survivors::Random(_) => random.f32() < share,
        });
        disk.unsynced_names.clear();
        disk.names = disk.synced_names.clone();
        for node in disk.nodes.values_mut().map(Arc::make_mut) {
            let count = node.unsynced.len();
            // With an even chance for each sector, hardly a file or a commit would stay whole.
            let (whole, share) = (random.usize(..=2 * count), random.f32() * 2.0 - 1.0);
            let whole = if random.u8(..3) == 0 { 0 } else { whole };
            node.save(|index| match survivors {
                Survivors::None | Survivors::Names => false,
                Survivors::Latest => index >= count / 2,
                Survivors::Random(_) => index < whole || random.f32() < share,
                Survivors::All => true,
            });
            (node.content, node.modified) = (node.synced.clone(), node.synced_modified);
        }
        disk
    }

    /// The path and the content of each file. A folder has no content.
    pub fn files(&self) -> BTreeMap<PathBuf, &[u8]> {
        self.paths().into_iter().map(|(path, inode)| (path, &*self.node(inode).content)).collect()
    }

    /// The same for two disks on which programs find the same. SQLite starts each `-shm` afresh.
    pub fn fingerprint(&self) -> u64 {
        let (mut files, mut hasher) = (self.files(), DefaultHasher::new());
        files.retain(|path, _| !path.to_string_lossy().ends_with("-shm"));
        files.hash(&mut hasher);
        hasher.finish()
    }

    pub(super) fn paths(&self) -> Vec<(PathBuf, Inode)> {
        let (mut found, mut next) = (vec![(PathBuf::new(), ROOT)], 0);
        while let Some((folder, inode)) = found.get(next).cloned() {
            found.extend(self.entries(inode).map(|(name, inode)| (folder.join(name), inode)));
            next += 1;
        }
        found
    }

    pub(super) fn entries(&self, folder: Inode) -> impl Iterator<Item = (&OsString, Inode)> {
        let names = self.names.range((folder, OsString::new())..(folder + 1, OsString::new()));
        names.map(|((_, name), &inode)| (name, inode))
    }

    pub(super) fn find(&self, name: &Name) -> Option<Inode> {
        self.names.get(name).copied()
    }

    pub(super) fn links(&self, inode: Inode) -> usize {
        self.names.values().filter(|&&it| it == inode).count() + usize::from(inode == ROOT)
    }

    pub(super) fn node(&self, inode: Inode) -> &Node {
        &self.nodes[&inode]
    }

    pub(super) fn node_mut(&mut self, inode: Inode) -> &mut Node {
        Arc::make_mut(self.nodes.get_mut(&inode).expect("no node is ever dropped"))
    }

    pub(super) fn create(&mut self, name: Name, is_folder: bool, mode: u16) -> Inode {
        let inode = ROOT + self.nodes.len() as Inode;
        self.nodes.insert(inode, Arc::new(Node::new(is_folder, mode)));
        self.rename(vec![(name, Some(inode))]);
        inode
    }

    pub(super) fn rename(&mut self, renaming: Renaming) {
        apply(&mut self.names, &renaming);
        self.unsynced_names.push(renaming);
    }

    pub(super) fn sync(&mut self, inode: Inode) {
        let node = self.node_mut(inode);
        node.save(|_| true);
        node.synced_modified = node.modified;
        self.save_names(|_, renaming| renaming.iter().any(|((folder, _), _)| *folder == inode));
    }

    /// As on Linux, the pages count as written. They can still be read, but no later sync saves them.
    pub(super) fn fail_to_sync(&mut self, inode: Inode) {
        let node = self.node_mut(inode);
        node.unsynced.retain(|change| matches!(change, Change::Length(_)));
        node.unsynced.push(Change::Length(node.content.len()));
    }

    /// Saves the chosen changes, each with the earlier ones to the same names.
    fn save_names(&mut self, mut is_chosen: impl FnMut(usize, &Renaming) -> bool) {
        let (mut needed, mut saved) = (BTreeSet::new(), Vec::new());
        for index in (0..self.unsynced_names.len()).rev() {
            let renaming = &self.unsynced_names[index];
            if is_chosen(index, renaming) || renaming.iter().any(|it| needed.contains(&it.0)) {
                needed.extend(renaming.iter().map(|it| it.0.clone()));
                saved.push(self.unsynced_names.remove(index));
            }
        }
        saved.iter().rev().for_each(|renaming| apply(&mut self.synced_names, renaming));
    }
}

fn apply(names: &mut BTreeMap<Name, Inode>, renaming: &Renaming) {
    for (name, inode) in renaming {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}
