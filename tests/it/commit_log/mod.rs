//! swamp's commit log: a version number never names two contents.

mod audit;
mod compaction;
mod fixture;
mod history;
mod restoring;
mod writing;
