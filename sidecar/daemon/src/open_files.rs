//! How many databases fit under the limit on open files.

use base::{Code, Error};

/// The database, its WAL, its shared memory and the lock on its state folder.
const PER_DATABASE: u64 = 5;
/// The standard streams, the runtime, the listeners and their clients.
const FIXED: u64 = 32;
/// Connections and temporary files grow with the databases, until the limit on requests binds.
const TRANSIENT_PER_DATABASE: u64 = 4;
const TRANSIENT_MAX: u64 = 224;

#[derive(Clone, Copy)]
pub struct OpenFilesLimit(pub u64);

impl OpenFilesLimit {
    fn needed_for(databases: usize) -> Self {
        let databases = databases as u64;
        let transient = (databases * TRANSIENT_PER_DATABASE).min(TRANSIENT_MAX);
        Self(FIXED + databases * PER_DATABASE + transient)
    }

    /// One database is always tried.
    pub fn databases(self) -> usize {
        let spare = self.0.saturating_sub(FIXED);
        let few = spare / (PER_DATABASE + TRANSIENT_PER_DATABASE);
        let many = spare.saturating_sub(TRANSIENT_MAX) / PER_DATABASE;
        few.max(many).max(1).try_into().unwrap_or(usize::MAX)
    }

    pub fn exceeded_by(self, databases: usize) -> Error {
        let (limit, fit, needed) = (self.0, self.databases(), Self::needed_for(databases).0);
        let cause = format!(
            "the limit of {limit} open files has room for {fit} of {databases} databases; \
             raise it to {needed}"
        );
        Error::of(Code::TooManyDatabases, cause)
            .with_hint("it is `ulimit -Hn`, LimitNOFILE in systemd, or --ulimit nofile in Docker")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advised_limit_is_the_lowest_that_has_room() {
        for databases in 2..2000 {
            let needed = OpenFilesLimit::needed_for(databases);
            assert_eq!(needed.databases(), databases);
            assert_eq!(OpenFilesLimit(needed.0 - 1).databases(), databases - 1);
        }
        assert_eq!(OpenFilesLimit(1024).databases(), 153);
    }
}
