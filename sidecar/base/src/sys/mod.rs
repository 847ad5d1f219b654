//! Calls to the operating system. No other module makes them.

pub mod access;
pub mod disk;
pub mod fs;
pub mod group;
pub mod platform;
pub mod process;
pub mod signal;
