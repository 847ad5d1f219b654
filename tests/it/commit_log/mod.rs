//! swamp's commit log: a version number never names two contents.

mod audit;
mod checkouts;
mod compaction;
mod fixture;
mod history;
mod restoring;
mod writing;
