//! Following a live SQLite database through its WAL.
//!
//! A `Source` holds a read transaction without a break, so no committed frame is overwritten
//! before it has been seen. It keeps only the numbers of the pages that changed. Their content is
//! read later through a [`View`], which holds one committed state while writers go on. `Capture`
//! owns the source, and attaches again when the source loses track.
//!
//! Closing any descriptor of a database or its `-shm` drops every SQLite lock that this process
//! holds on it. So a live database is read only through a connection,
//! [`is_database`] or [`View`].

mod checkpoint;
mod checkpoint_schedule;
mod database;
mod dirty;
mod live;
pub(crate) mod monitor;
mod permissions;
mod read_lock;
mod retained;
mod source;
mod sqlite_files;
mod stamper;
mod subscriber;
mod view;
mod watch;

pub use database::is_database;
pub use source::open_view;
pub use view::View;

pub(crate) use live::{Attachment, Capture, Captured};
pub(crate) use retained::Retained;
pub(crate) use subscriber::Subscriber;
