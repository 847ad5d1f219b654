//! The heads that a datastore has published, kept under `_history/`, where no collector of swamp's
//! looks.
//!
//! [`keep`] makes a *point* of each head: a [`record`] that names a chain of LTX files. It shares all
//! but the last with the point before, so storage grows with what changed. Only `encrypt`
//! rewrites an object, and nobody takes a lock: two processes that race make the same points, or else two
//! chains that are both right. [`History`] reads the points, and the heads that are none yet.

mod archive;
mod backlog;
mod chain;
mod chunks;
mod earlier;
mod names;
mod record;
mod retention;
mod sweep;
mod timeline;
mod view;

pub use archive::{keep, note_head};
pub(crate) use backlog::kept_through;
pub use chunks::{put_back as put_chunks_back, store_with_old_chunks};
pub use earlier::{Earlier, cut_to_point};
pub use names::PointId;
pub(crate) use record::renew_sizes;
pub use retention::Retention;
pub use sweep::set_retention;
pub use timeline::History;
