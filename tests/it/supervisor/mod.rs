//! One machine's side: whose sidecar it is, its life from launch to exit, and the `write` command.

mod checks;
mod command;
pub mod fixture;
mod hygiene;
mod identity;
mod lifecycle;
mod stdio;
mod swamp;
