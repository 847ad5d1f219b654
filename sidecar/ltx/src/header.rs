//! The first 100 bytes of a file.

use base::{Error, PageCount, PageSize, Result, Txid};
use bytes::{Buf, BufMut};
use jiff::Timestamp;

use super::CHECKSUM_FLAG;
use crate::digest::Digest;

const MAGIC: &[u8; 4] = b"LTX1";
const NO_DATABASE_CHECKSUMS: u32 = 2;
/// Starts the 20 reserved bytes when the other 16 hold a [`Digest`] of this version.
const DIGEST_TAG: u32 = u32::from_be_bytes(*b"SSD1");
/// With a WAL size and salts of zero, this makes a Litestream that takes over upload every page.
const WAL_OFFSET: i64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub page_size: PageSize,
    /// The size of the database once the file is applied.
    pub commit: PageCount,
    pub min: Txid,
    pub max: Txid,
    /// Stored in whole milliseconds.
    pub time: Timestamp,
    /// Identifies the copy of the database that the file was written from. Litestream writes zero.
    pub node: u64,
    /// Of the whole database once the file is applied. Litestream's files have none.
    pub digest: Option<Digest>,
}

impl Header {
    pub const BYTES: usize = 100;

    /// Whether the file holds every page.
    pub fn is_image(&self) -> bool {
        self.min == Txid::FIRST
    }

    /// How many pages a replica holds of this database: all but the lock page.
    pub fn stored_pages(&self) -> u64 {
        u64::from(self.commit.0) - u64::from(self.commit.holds(self.page_size.lock_page()))
    }

    /// The time in whole milliseconds, as it is stored.
    pub fn stamp(&self) -> Timestamp {
        Timestamp::from_millisecond(self.time.as_millisecond()).unwrap_or(self.time)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(Self::BYTES);
        out.put_slice(MAGIC);
        out.put_u32(NO_DATABASE_CHECKSUMS);
        out.put_u32(self.page_size.get());
        out.put_u32(self.commit.0);
        out.put_u64(self.min.get());
        out.put_u64(self.max.get());
        out.put_i64(self.time.as_millisecond());
        out.put_u64(0); // database checksum before the file
        out.put_i64(WAL_OFFSET);
        out.put_bytes(0, 16); // WAL size and salts
        out.put_u64(self.node);
        out.put_u32(self.digest.map_or(0, |_| DIGEST_TAG));
        out.put_u128(self.digest.unwrap_or_default().0);
        out
    }

    /// Reads the start of a file. Only the checksum at the file's end proves it undamaged.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: String| Error::damaged(format!("invalid LTX file: {why}"));
        let mut fields = bytes
            .get(..Self::BYTES)
            .ok_or_else(|| invalid(format!("it has only {} bytes", bytes.len())))?
            .strip_prefix(MAGIC)
            .ok_or_else(|| invalid("it does not start with LTX1".into()))?;

        let flags = fields.get_u32();
        if flags & !NO_DATABASE_CHECKSUMS != 0 {
            return Err(invalid(format!("invalid flags: {flags:#010x}")));
        }
        let size = fields.get_u32();
        let page_size = PageSize::new(size).ok_or_else(|| invalid(format!("page size {size}")))?;
        let commit = PageCount(fields.get_u32());
        let (low, high) = (fields.get_u64(), fields.get_u64());
        let (min, max) = Txid::new(low)
            .zip(Txid::new(high))
            .filter(|(min, max)| min <= max)
            .ok_or_else(|| invalid(format!("TXIDs {low:016x}-{high:016x}")))?;
        let millis = fields.get_i64();
        let time = Timestamp::from_millisecond(millis)
            .map_err(|_| invalid(format!("timestamp {millis}")))?;

        let before = fields.get_u64();
        let expected = flags != NO_DATABASE_CHECKSUMS && min != Txid::FIRST;
        if if expected { before & CHECKSUM_FLAG == 0 } else { before != 0 } {
            return Err(invalid("the database checksum disagrees with the flags".into()));
        }
        let (wal_offset, wal_size, salts) = (fields.get_i64(), fields.get_i64(), fields.get_u64());
        if wal_offset < 0 || wal_size < 0 || (wal_offset == 0 && (wal_size != 0 || salts != 0)) {
            return Err(invalid(format!("WAL offset {wal_offset} with size {wal_size}")));
        }
        let node = fields.get_u64();
        let digest = (fields.get_u32() == DIGEST_TAG).then(|| Digest(fields.get_u128()));
        Ok(Self { page_size, commit, min, max, time, node, digest })
    }

    /// Fails if the header has a digest, and it is not `found`.
    pub fn check_digest(&self, found: Digest) -> Result<()> {
        match self.digest {
            Some(expected) if expected != found => Err(Error::damaged(format!(
                "database digest mismatch at TXID {}: expected {expected}, found {found}",
                self.max
            ))),
            _ => Ok(()),
        }
    }
}
