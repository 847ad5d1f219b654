//! The current versions of one partition, at a cost that does not grow with the log.
//!
//! A large partition's snapshot is one value of many megabytes, which SQLite reads whole even to
//! seek past it. So the versions are cached in a file beside the copy, with the [`Tip`] at which
//! they held. If the file is missing or out of date, they are rebuilt from the log.

use std::path::Path;

use base::Result;

use crate::format::{Partition, Sha256};
use crate::log::{Detail, Log};
use crate::rules::State;
use crate::side_file::SideFile;
use crate::tip::Tip;

/// Below this size, rebuilding the versions is as quick as reading the file.
const CACHED_LOG_BYTES_MIN: u64 = 1 << 20;

/// The file is rewritten once it is behind by this many ordinary commits.
const LAG_MAX: u64 = 32;

pub struct VersionCache<'a> {
    pub log: &'a Log<'a>,
    pub partition: &'a Partition,
    file: SideFile,
    known: Option<(Tip, State)>,
    lag: u64,
}

impl<'a> VersionCache<'a> {
    pub fn new(log: &'a Log<'a>, partition: &'a Partition, db_path: &Path) -> Result<Self> {
        let id = Sha256::of(format!("{}\0{}", partition.namespace, partition.key).as_bytes());
        let file = SideFile::beside(db_path, &format!("versions-1-{id}"))?;
        let known = file.read().ok().flatten().and_then(|bytes| {
            let (digest, json) = bytes.split_first_chunk()?;
            (Sha256(*digest) == Sha256::of(json)).then(|| serde_json::from_slice(json).ok())?
        });
        Ok(Self { log, partition, file, known, lag: 0 })
    }

    /// Takes out the current state, without its records. Call it inside a transaction.
    pub fn take(&mut self) -> Result<State> {
        let head = self.log.seq_in("partition_heads", self.partition)?.unwrap_or(0);
        if let Some((tip, state)) = self.known.take()
            && let Some(commits) = tip.commits_since(self.log.db)?
        {
            self.lag += commits;
            return self.log.replay(self.partition, state, head);
        }
        self.lag = LAG_MAX;
        self.log.rebuild(self.partition, head, Detail::Versions)
    }

    /// Returns the state, in the same transaction. `ops` have been applied to it since it was
    /// taken.
    pub fn put_back(&mut self, state: State, ops: usize) -> Result<()> {
        self.lag += ops.div_ceil(4) as u64;
        self.known = Tip::of(self.log.db)?.map(|tip| (tip, state));
        Ok(())
    }

    /// Looks at the state at the head. Call it inside a transaction.
    pub fn with<T>(&mut self, look: impl FnOnce(&State) -> T) -> Result<T> {
        let state = self.take()?;
        let seen = look(&state);
        self.put_back(state, 0).map(|()| seen)
    }

    /// Rewrites the file if it is far behind. A failure only makes the next command slower.
    pub fn save(&self) {
        let Some(known) = self.known.as_ref().filter(|_| self.lag >= LAG_MAX) else { return };
        let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        if self.log.number(size, []).is_ok_and(|bytes| bytes >= Some(CACHED_LOG_BYTES_MIN)) {
            let json = serde_json::to_vec(known).expect("plain JSON");
            if let Err(error) = self.file.replace(&[&Sha256::of(&json).0[..], &json].concat()) {
                tracing::debug!("the versions are not cached: {error}");
            }
        }
    }
}
