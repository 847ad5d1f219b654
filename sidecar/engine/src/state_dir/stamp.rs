//! Knowing a database's pages without reading them, while its file is untouched.
//!
//! A stamp says: the database file with this status holds the saved table with this digest, except
//! in these pages. The WAL is not vouched for, so whoever uses a stamp hashes the pages in it too.
//! Only the copies of a datastore and standbys have one, since a restore and an attach must be quick.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use base::sys::fs::FileStatus;
use base::sys::platform::boot_id;
use base::{PageCount, Pgno};
use bytes::{Buf, BufMut};
use ltx::digest::Digest;
use twox_hash::XxHash3_128;

const MAGIC: &[u8; 4] = b"SSS1";
/// A stamp is written at each upload, so it must stay small.
pub(crate) const EXCEPTIONS_MAX: usize = 16 << 10;
/// Longer than a tick of the kernel's clock. A file system with coarser times gets few stamps.
const SETTLE_WAIT_MS: i128 = 20;

pub(crate) struct Stamp {
    pub digest: Digest,
    /// The size of the table. No page above it is vouched for.
    pub pages: PageCount,
    pub except: Vec<Pgno>,
}

impl Stamp {
    /// `None` if the record is torn, or is about a file with another status.
    pub(super) fn parse(record: &[u8], file: FileStatus) -> Option<Self> {
        let (body, &seal_found) = record.split_last_chunk()?;
        let mut rest = body.strip_prefix(MAGIC).filter(|_| seal(body, file) == Some(seal_found))?;
        let (digest, pages) = (Digest(rest.try_get_u128().ok()?), rest.try_get_u32().ok()?);
        let except = rest.chunks_exact(4).map(|mut page| Pgno::new(page.get_u32()));
        Some(Self { digest, pages: PageCount(pages), except: except.collect::<Option<_>>()? })
    }

    pub(super) fn to_bytes(&self, Settled(file): Settled) -> Option<Vec<u8>> {
        let mut record = MAGIC.to_vec();
        record.put_u128(self.digest.0);
        record.put_u32(self.pages.0);
        self.except.iter().for_each(|page| record.put_u32(page.get()));
        record.extend(seal(&record, file)?);
        (self.except.len() <= EXCEPTIONS_MAX).then_some(record)
    }
}

/// It covers the boot, because after a power cut a file may have new content under its old times.
fn seal(body: &[u8], FileStatus { inode, len, modified, changed }: FileStatus) -> Option<[u8; 16]> {
    let about =
        format!("{} {} {} {len} {modified} {changed}", boot_id()?, inode.device, inode.number);
    Some(XxHash3_128::oneshot(&[body, about.as_bytes()].concat()).to_be_bytes())
}

/// The status of a file, which any later write will change.
#[derive(Clone, Copy)]
pub(crate) struct Settled(FileStatus);

impl Settled {
    /// File times advance in ticks, so a second write in the same tick would not show. This waits
    /// until a new file in the folder `near` gets a later time. The caller keeps writers out.
    pub fn wait(path: &Path, near: &Path) -> Option<Self> {
        let (status, mut probe) = (FileStatus::at(path)?, tempfile::tempfile_in(near).ok()?);
        for _ in 0..SETTLE_WAIT_MS {
            probe.write_all(b".").ok()?;
            let now = FileStatus::of(&probe.metadata().ok()?);
            let is_far_ahead = status.modified - now.modified > SETTLE_WAIT_MS * 1_000_000;
            if now.inode.device != status.inode.device || is_far_ahead {
                break;
            }
            if now.modified > status.modified {
                return (FileStatus::at(path)? == status).then_some(Self(status));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        None
    }

    pub fn status(self) -> FileStatus {
        self.0
    }

    /// The same file after it has been renamed to `path`, unless it has been written since.
    pub fn moved_to(self, path: &Path) -> Option<Self> {
        FileStatus::at(path).filter(|now| now.is_unwritten_since(self.0)).map(Self)
    }
}
