//! What the commands share: flags, the wording of errors, and exit statuses.

mod config_args;
mod exit;
mod key_args;
mod socket_args;

pub use self::config_args::{
    ConfigArgs, Source, Sources, explain_empty, is_replica_folder, note_empty,
};
#[cfg(feature = "mcp")]
pub use self::exit::describe;
pub use self::exit::{child_status, missing_argument, report, signal_status};
pub use self::key_args::{key_variables, use_keys, with_key_flags};
pub use self::socket_args::{SocketArgs, database_path};

pub const PROGRAM: &str = "swamp-sidecar";

/// Whose conventions a command line follows in its messages and exit statuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Litestream,
    Own,
}
