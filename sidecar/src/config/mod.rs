//! Litestream's configuration file.
