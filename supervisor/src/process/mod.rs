//! The sidecar process.
