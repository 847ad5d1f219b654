//! What Litestream 0.3 left under a replica's prefix. It is read, and never written or deleted.
//!
//! ```text
//! generations/NAME/snapshots/INDEX.snapshot.lz4     the database file
//! generations/NAME/wal/INDEX_OFFSET.wal.lz4         a segment: some bytes of the WAL
//! ```
//!
//! A generation is one unbroken history, and an index counts its WAL's restarts. Nothing records
//! the order of generations, or where an index ends, and the only times are the store's.

mod names;
mod plan;
mod read;
mod replay;
mod standing;
mod wal;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use store::Entry;

pub(crate) use self::names::FOLDER;
pub use self::names::{Name, Place, Position};
pub use self::plan::{Generation, Plan, Stored};
pub use self::read::{Files, read};
pub use self::replay::Replay;
pub use self::standing::{Standing, Upgrade, check_built_in};

/// The generations in one listing.
#[derive(Clone, Debug, Default)]
pub struct Generations {
    /// Oldest first.
    all: Arc<[Generation]>,
}

impl Generations {
    pub fn in_listing(prefix: &str, entries: &[Entry]) -> Self {
        let mut found = BTreeMap::<Name, Vec<(&str, &Entry)>>::new();
        for entry in entries {
            if let Some((name, rest)) = entry.key.strip_prefix(prefix).and_then(names::split) {
                found.entry(name).or_default().push((rest, entry));
            }
        }
        let mut all: Vec<_> = found.iter().map(|(&name, it)| Generation::new(name, it)).collect();
        all.sort_by_key(|generation| (generation.began, generation.written));
        Self { all: all.into() }
    }

    /// The path of the replica that a key belongs to, if it is that of a snapshot or a segment.
    pub(crate) fn replica_of(key: &str) -> Option<&str> {
        let (path, _) = key.rsplit_once(&format!("/{FOLDER}"))?;
        names::split(&key[path.len() + 1..]).map(|_| path)
    }

    /// In the order in which they began. Touching some of a generation's files does not change that.
    pub fn all(&self) -> &[Generation] {
        &self.all
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&self, name: Name) -> Option<&Generation> {
        self.all.iter().find(|generation| generation.name == name)
    }

    /// The time of the latest file.
    pub fn written(&self) -> Option<Timestamp> {
        self.all.iter().map(|generation| generation.written).max()
    }

    /// The last file of each.
    pub fn ends(&self) -> Vec<Place> {
        self.all.iter().map(Generation::end).collect()
    }

    /// Whether there is a file that comes after all of these places.
    pub fn go_beyond(&self, ends: &[Place]) -> bool {
        !self.ends().iter().all(|own| ends.iter().any(|end| end.reaches(*own)))
    }
}
