//! Many replicators in one process.
