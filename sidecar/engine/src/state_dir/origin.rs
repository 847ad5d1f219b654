//! Which file the latest uploads were captured from, or the last restore went to.
//!
//! Admission starts from these records. The file `origins` is a run of them, oldest first, each of
//! a fixed size and with its own checksum. One is appended before each upload is sent.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use base::sys::fs::FileIdentity;
use base::{PageCount, Result, Txid, files};
use bytes::{Buf, BufMut};
use jiff::Timestamp;
use ltx::Header;
use ltx::digest::Digest;
use twox_hash::XxHash3_128;

use crate::db_header::Counters;
use crate::wal::WalPosition;

const MAGIC: &[u8; 4] = b"SSO1";
const RECORD_BYTES: usize = 128;
const FILE_BYTES_MAX: u64 = 32 << 10;
/// How many records a file keeps when it is written afresh.
pub const ORIGINS_KEPT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The file had this state, or one that was admitted as following it.
    Captured,
    Restored,
    /// Restored, although the replica had a later state.
    RolledBack,
    /// The file has been overwritten since, so the earlier records no longer speak for it.
    Disowned,
}

impl Event {
    pub fn is_restore(self) -> bool {
        matches!(self, Self::Restored | Self::RolledBack)
    }
}

const EVENTS: [Event; 4] = [Event::Captured, Event::Restored, Event::RolledBack, Event::Disowned];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub event: Event,
    pub txid: Txid,
    pub digest: Digest,
    /// The time in the header of that TXID's file.
    pub time: Timestamp,
    pub file: FileIdentity,
    /// Of the state folder. It changes with `file` when both are moved to another disk, or copied.
    pub folder: FileIdentity,
    pub counters: Counters,
    pub wal: WalPosition,
}

impl Origin {
    pub const NONE: Self = Self {
        event: Event::Captured,
        txid: Txid::FIRST,
        digest: Digest(0),
        time: Timestamp::UNIX_EPOCH,
        file: FileIdentity::NONE,
        folder: FileIdentity::NONE,
        counters: Counters {
            changes: 0,
            schema_cookie: 0,
            user_version: 0,
            pages: PageCount(0),
            free_pages: PageCount(0),
            auto_vacuum: false,
        },
        wal: WalPosition::NONE,
    };

    /// Whether a file of the replica leads to this state. Litestream's files have no digest.
    pub fn describes(&self, file: &Header) -> bool {
        file.digest.map_or((self.txid, self.time) == (file.max, file.time), |it| it == self.digest)
    }

    /// Whether it still speaks for the file, and of another and later state than a replica's newest.
    pub fn is_later_than(&self, newest: Option<Header>) -> bool {
        self.event != Event::Disowned
            && newest.is_none_or(|it| self.time > it.time && !self.describes(&it))
    }

    fn to_bytes(self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u8(self.event as u8);
        out.put_u64(self.txid.get());
        out.put_u128(self.digest.0);
        out.put_i64(self.time.as_millisecond());
        for identity in [self.file, self.folder] {
            out.put_u64(identity.inode);
            out.put_u64(identity.born);
        }
        let Counters { changes, schema_cookie, user_version, pages, free_pages, auto_vacuum } =
            self.counters;
        for counter in [changes, schema_cookie, user_version, pages.0, free_pages.0] {
            out.put_u32(counter);
        }
        out.put_u8(auto_vacuum.into());
        out.put_slice(&self.wal.0);
        out.resize(RECORD_BYTES - 16, 0);
        out.put_u128(XxHash3_128::oneshot(&out));
        out
    }

    fn parse(record: &[u8]) -> Option<Self> {
        let (body, &checksum) = record.split_last_chunk()?;
        let is_whole = XxHash3_128::oneshot(body) == u128::from_be_bytes(checksum);
        let from = &mut body.strip_prefix(MAGIC).filter(|_| is_whole)?;
        Some(Self {
            event: *EVENTS.get(usize::from(from.get_u8()))?,
            txid: Txid::new(from.get_u64())?,
            digest: Digest(from.get_u128()),
            time: Timestamp::from_millisecond(from.get_i64()).ok()?,
            file: FileIdentity { inode: from.get_u64(), born: from.get_u64() },
            folder: FileIdentity { inode: from.get_u64(), born: from.get_u64() },
            counters: Counters {
                changes: from.get_u32(),
                schema_cookie: from.get_u32(),
                user_version: from.get_u32(),
                pages: PageCount(from.get_u32()),
                free_pages: PageCount(from.get_u32()),
                auto_vacuum: from.get_u8() != 0,
            },
            wal: WalPosition(*from.first_chunk()?),
        })
    }
}

/// The whole records, oldest first.
pub(super) fn read(path: &Path) -> Vec<Origin> {
    let file = fs::read(path).unwrap_or_default();
    file.chunks_exact(RECORD_BYTES).filter_map(Origin::parse).collect()
}

pub(super) fn write(path: &Path, origins: &[Origin]) -> Result<()> {
    files::replace_durably(
        path,
        &origins.iter().flat_map(|origin| origin.to_bytes()).collect::<Vec<_>>(),
    )
}

/// False if the file must be written afresh, because it is missing, torn or full.
pub(super) fn append(path: &Path, origin: Origin) -> bool {
    let has_room = |file: &File| {
        let bytes = file.metadata().map_or(u64::MAX, |file| file.len());
        bytes < FILE_BYTES_MAX && bytes.is_multiple_of(RECORD_BYTES as u64)
    };
    let file = File::options().append(true).open(path).ok().filter(has_room);
    file.is_some_and(|mut file| file.write_all(&origin.to_bytes()).is_ok())
}
