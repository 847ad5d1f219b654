//! The JSON and the identifiers that a log stores. Nothing here touches a database.

mod commit;
mod content;
mod ids;
mod metadata;
mod names;

pub use commit::{Action, Commit, DataIntent, Expect, Intent, Op, Writer};
pub use content::{Blob, Content, INLINE_BYTES_MAX, Part, Sha256};
pub use ids::{Model, Partition, Version};
pub use metadata::Metadata;
pub use names::{check_name, is_reserved_name, is_segment, namespace_flaw};
