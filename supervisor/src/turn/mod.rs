//! A read or a write, from start to end.
