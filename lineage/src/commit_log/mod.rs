//! swamp's commit log.
