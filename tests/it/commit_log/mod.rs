//! swamp's commit log: a version number never names two contents.

mod audit;
pub mod checkouts;
mod chunks;
mod compaction;
pub mod fixture;
mod history;
mod owners;
mod repair;
mod restoring;
mod writing;
