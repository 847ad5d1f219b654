//! Bringing a database back from a replica.
