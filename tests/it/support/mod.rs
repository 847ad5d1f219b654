//! What every test starts from. The parts live in `testkit`, which the scripts use too.

pub use testkit::*;

pub mod one_replica;
mod self_test;
mod snapshot;
pub use snapshot::assert_snapshot;
