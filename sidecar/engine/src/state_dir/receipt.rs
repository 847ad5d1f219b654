//! What the last restore installed. It is a cache: without it, a copy is merely restored in full.
//!
//! The file `restored` has `SSR1`, the LTX header, the fields of [`Receipt`] and an XXH3-128 of it
//! all. Installing changes bytes 18-19, 24-27, 40-43 and 92-99 of page 1, so the copy's fingerprint
//! takes those as zero.

use base::Pgno;
use bytes::{Buf, BufMut};
use ltx::Header;
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;
use replica::PlanId;
use twox_hash::XxHash3_128;

const MAGIC: &[u8; 4] = b"SSR1";
/// Past this, the next restore is a full one.
pub(crate) const ORIGINALS_BYTES_MAX: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    /// Of the state restored, and always with its digest.
    pub header: Header,
    /// The plan that the replica offered for it.
    pub plan: PlanId,
    /// False if a damaged file had to be avoided.
    pub sound: bool,
    /// Of the copy as it was installed.
    pub fingerprint: Digest,
    /// The replica's version of each page that the copy may have otherwise.
    pub originals: Vec<(Pgno, Vec<u8>)>,
}

impl Receipt {
    /// `None` if the file is torn.
    pub(super) fn parse(file: &[u8]) -> Option<Self> {
        let (body, &checksum) = file.split_last_chunk()?;
        if XxHash3_128::oneshot(body) != u128::from_be_bytes(checksum) {
            return None;
        }
        let (header, mut rest) = body.strip_prefix(MAGIC)?.split_at_checked(Header::BYTES)?;
        let header = Header::parse(header).ok()?;
        let plan = PlanId(rest.try_get_u128().ok()?);
        let sound = rest.try_get_u8().ok()? == 1;
        let fingerprint = Digest(rest.try_get_u128().ok()?);
        let original = |mut record: &[u8]| {
            let page = Pgno::new(record.get_u32()).filter(|&page| header.commit.holds(page))?;
            Some((page, record.to_vec()))
        };
        let originals =
            rest.chunks_exact(4 + header.page_size.bytes()).map(original).collect::<Option<_>>()?;
        Some(Self { header, plan, sound, fingerprint, originals })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut file = [MAGIC, &self.header.to_bytes()[..]].concat();
        file.put_u128(self.plan.0);
        file.put_u8(self.sound.into());
        file.put_u128(self.fingerprint.0);
        for (page, content) in &self.originals {
            file.put_u32(page.get());
            file.put_slice(content);
        }
        file.put_u128(XxHash3_128::oneshot(&file));
        file
    }

    /// Turns the table of the untouched copy into that of the state that it was restored from.
    pub fn undo_differences(&self, table: &mut PageTable) {
        for (page, content) in &self.originals {
            table.set(*page, PageHash::of(*page, content));
        }
    }
}
