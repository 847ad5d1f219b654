//! Runs the built binary beside real servers and real Litestream.
//!
//! Everything here blocks, talks only to loopback, and panics with the evidence when it fails.

mod backend;
pub mod cluster;
mod command;
mod control;
mod daemon;
mod group;
pub mod http;
pub mod keys;
pub mod ledger;
pub mod litestream03;
pub mod peers;
#[cfg(target_os = "linux")]
pub mod power;
mod proxy;
mod sandbox;
pub mod servers;
pub mod sqlite;
#[cfg(target_os = "linux")]
mod usage;
mod wait;
mod writer;

pub use backend::{Backend, Kind, Object};
pub use command::{Cmd, Output};
pub use control::Control;
pub use daemon::{Daemon, is_running, signal};
pub use nix::sys::signal::Signal;
pub use proxy::{Fault, Proxy, Request, Rule, STEP, Traffic, When};
pub use sandbox::{Replicator, Sandbox, Tool};
pub use servers::{ACCESS_KEY, REGION, SECRET_KEY};
pub use sqlite::{App, assert_same_bytes, assert_same_rows};
#[cfg(target_os = "linux")]
pub use usage::Usage;
pub use wait::{PATIENCE, wait_for, wait_until, wait_until_within};
pub use writer::{Attempt, Writer};
