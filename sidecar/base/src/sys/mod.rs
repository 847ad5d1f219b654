//! The calls that differ between operating systems. No other module makes them.

pub mod fs;
