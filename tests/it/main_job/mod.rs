//! A write on one checkout is replicated into a bucket and read on another.

mod litestream;
mod mistakes;
mod turns;
