//! The built binary against real servers and real Litestream.

mod admission;
mod bad_input;
mod capture;
mod catalog;
mod commit_log;
mod drop_in;
mod encryption;
mod extension;
mod failover;
#[cfg(feature = "litestream03")]
mod generations;
mod lineages;
mod main_job;
mod manual;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(target_os = "linux")]
mod power;
mod replicas;
mod restore;
mod retention;
mod simulation;
mod status;
mod storage;
mod supervisor;
mod support;
mod swamp_checker;
mod undo;
mod upgrade;
