//! An encrypted replica. Each of its files is an age file around the LTX file, or is plain and from
//! before the encryption began. A [`Record`] says whom new files must be encrypted for.
//!
//! The sizes in a catalog are those of the stored files.

mod content;
mod record;
mod rekey;
mod rewrite;

pub(crate) use self::content::{Content, read_start, was_rewritten};
pub use self::record::{RECORD_NAME, Record, is_about_keys};
pub use self::rekey::Rekeying;
pub(crate) use self::rewrite::copy;
pub use self::rewrite::{Progress, Survey, reseal, rewrite_all, rewrite_replica, survey_replica};
