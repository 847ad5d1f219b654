//! What Litestream has left in the folder.

use std::fs::{self, File};
use std::io::Read;
use std::time::SystemTime;

use base::{Context, Result};
use ltx::Header;
use replica::FileId;
use replica::generations::Name;

use super::{LITESTREAM_CACHE, StateDir};

/// Litestream 0.3's: the name of its generation, and its copies of the WAL.
const LITESTREAM_GENERATION: &str = "generation";
const LITESTREAM_WAL_COPIES: &str = "generations";

impl StateDir {
    /// When Litestream captured this very file of the replica from the database, if it did.
    pub(crate) fn litestream_captured_at(&self, header: &Header) -> Option<SystemTime> {
        let name = FileId::level0(header.max).name();
        let mut file = File::open(self.root.join(LITESTREAM_CACHE).join("0").join(name)).ok()?;
        let mut cached = [0; Header::BYTES];
        file.read_exact(&mut cached).ok()?;
        Header::parse(&cached).ok().filter(|cached| cached.time == header.time)?;
        file.metadata().and_then(|file| file.modified()).ok()
    }

    /// The generation that Litestream 0.3 was writing from the database, and when it began that.
    pub(crate) fn litestream_generation(&self) -> Option<(Name, SystemTime)> {
        let path = self.root.join(LITESTREAM_GENERATION);
        let name = fs::read_to_string(&path).ok()?.parse().ok()?;
        Some((name, path.metadata().ok()?.modified().ok()?))
    }

    /// Removes Litestream's copies of its recent uploads. On its return it would take them for the
    /// position of the database, and upload them over newer files.
    pub fn remove_litestream_cache(&self) -> Result<()> {
        let cache = self.root.join(LITESTREAM_CACHE);
        if cache.exists() {
            fs::remove_dir_all(&cache)
                .during(|| format!("remove Litestream's local files in {}", cache.display()))?;
        }
        Ok(())
    }

    /// The same for Litestream 0.3, which would go on with its generation as if it had missed nothing.
    pub(crate) fn remove_litestream_generation(&self) {
        let _ = fs::remove_file(self.root.join(LITESTREAM_GENERATION));
        let _ = fs::remove_dir_all(self.root.join(LITESTREAM_WAL_COPIES));
    }
}
