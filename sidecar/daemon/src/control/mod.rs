//! The control socket: HTTP/1.1 and JSON on a Unix socket, as Litestream speaks it.

mod client;
mod routes;
mod server;
pub mod wire;

pub use client::Client;
pub(crate) use routes::routes;
pub use server::Server;

/// The release of Litestream whose interface this is.
pub const LITESTREAM_VERSION: &str = "0.5.17";
