//! `replicate -lease`: several instances share a plain replica, and one at a time runs the application.
//!
//! ```text
//! standby ── the lease is free ─▶ catch up, claim ─▶ holder ── asked, lapsed or lost ─▶ upload, release
//!    ▲                                                                                      │
//!    └──────────────────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! An [`Instance`] goes round that circle, and a [`Term`] is its time as the holder. Both have their
//! store and clock handed in, so the simulation runs them. [`serve`] adds the real application.
//!
//! Clocks decide when an application is stopped and a silent holder passed over. What is written
//! and acknowledged is decided by keys alone: see `term.rs`.

mod application;
mod board;
mod configured;
mod endpoints;
mod instance;
pub mod place;
mod role_file;
mod serve;
mod spares;
mod standby;
mod term;

pub use board::{Role, RoleFacts};
pub use instance::Instance;
pub use role_file::RoleFile;
pub use serve::serve;
pub use spares::{Databases, Member};
pub use term::{Cause, Term};
