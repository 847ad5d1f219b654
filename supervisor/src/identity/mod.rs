//! Who is alive, judged by boot id, pid namespace, pid and start time.
//!
//! [`System`] reads the kernel, [`rules`] compares a recorded process with what it finds, and
//! [`ThisMachine`] applies both to the holder of a lease.

mod machine;
pub mod rules;
mod system;

use std::sync::Arc;

use datastore::holder::Process;

pub use machine::ThisMachine;
pub use system::{HOSTNAME_FILE_VAR, System};

pub type SharedProcessTable = Arc<dyn ProcessTable>;

/// What the kernel says of this process and of others.
pub trait ProcessTable: Send + Sync {
    /// Read afresh at each call, since a machine can be renamed.
    fn hostname(&self) -> String;

    fn me(&self) -> &Me;

    /// `None` if no process has this pid, or only a zombie.
    fn running(&self, pid: u32) -> Option<Running>;

    /// The arguments, joined by one space.
    fn command_line(&self, pid: u32) -> Option<String>;
}

/// This process. It is read once, so `process.host` keeps the old name after a rename.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Me {
    pub pid: u32,
    pub uid: u32,
    pub user: String,
    pub process: Process,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Running {
    /// `None` where the kernel does not let us read it.
    pub start_time: Option<String>,
}
