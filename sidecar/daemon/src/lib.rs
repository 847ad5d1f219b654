//! Many replicators in one process.
//!
//! A `Daemon` is the set of databases, which the [`control`] socket reads and changes. A `Service`
//! fills one from a [`config`], and runs the socket, metrics, heartbeat and validation around it.
//! [`replicate`] is the life of that command, [`Supervised`] is the one database of a turn's
//! sidecar, and [`inspect`] looks at a daemon's databases from another process.

pub mod config;
pub mod control;
mod daemon;
mod directory;
pub mod exec;
mod final_sync;
mod heartbeat;
pub mod inspect;
mod member;
mod metrics;
pub mod newest;
mod open_files;
pub mod recovery;
mod registry;
pub mod replicate;
mod replicators;
mod service;
mod status;
mod status_file;
mod supervised;
mod validation;

pub use metrics::Observer;
pub use service::{Service, listen_on, serve_http};
pub use supervised::Supervised;
