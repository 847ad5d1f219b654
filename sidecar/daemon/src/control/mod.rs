//! The control socket: HTTP/1.1 and JSON on a Unix socket, as Litestream speaks it.
//!
//! ```text
//! let routes = control::routes(daemon).route("/mine", get(handler));
//! let server = control::Server::start(path, 0o600, routes).await?;
//! ```

mod client;
mod routes;
mod server;
pub mod wire;

pub use client::{CODE_NO_ANSWER, CODE_NOT_LISTENING, Client};
pub use routes::{REQUEST_BYTES_MAX, routes};
pub use server::{CODE_SOCKET_IN_USE, Server};

/// The release of Litestream whose interface this is.
pub const LITESTREAM_VERSION: &str = "0.5.17";
