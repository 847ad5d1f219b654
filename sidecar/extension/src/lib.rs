//! A loadable SQLite extension that reads a replica, in place of Litestream's VFS.
//!
//! [`host`] is the SQLite that has loaded it. Each open database is a [`file`] for SQLite, around a
//! [`view`] of one state at a time. The states come from a [`follower`], which the databases with
//! equal [`options`] share, and which may keep a local copy by [`hydration`].

mod entry;
mod file;
mod follower;
mod functions;
mod host;
mod hydration;
mod logging;
mod options;
mod process;
mod snapshot;
mod view;
