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

pub use client::Client;
pub use routes::{REQUEST_BYTES_MAX, routes};
pub use server::Server;

/// The release of Litestream whose interface this is.
pub const LITESTREAM_VERSION: &str = "0.5.17";
