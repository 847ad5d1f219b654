//! Whether a database may become the newest state of a replica.
//!
//! It may if it descends from that state, since then no commit is buried. `rules` decides that from
//! facts, and is the place to start reading. `local` gathers the facts that are on this machine,
//! `history` those that only the replica's files can give, and `gate` acts on the decision. Where a
//! database has several replicas, `siblings` has their gates take turns, and `elsewhere` gathers what
//! the others show. `generations` asks the rules about the files of Litestream 0.3.
//!
//! The evidence, from the cheapest on:
//!
//! - The database's digest, if it is that of a TXID or of a restore's receipt.
//! - A WAL that has not restarted since the last upload, whose commits account for every changed
//!   page or do not.
//! - The file's inode and time of birth, which say whether the newest state came from this file.
//! - The WAL's salt, which counts restarts, and so tells a VACUUM from a copy made by `VACUUM
//!   INTO`.
//! - The header's change counter, schema cookie and size.
//! - Earlier versions of each page, and the rows and values in the replica's latest files.
//!
//! Some histories leave the same bytes, if a commit was made before the sidecar started:
//!
//! - An older copy that was written into the same file, and then changed in every page that gave it
//!   away, looks like a DELETE or an UPDATE. It is replicated.
//! - A copy with no state folder looks like one that had the latest commits, if it missed only an
//!   UPDATE and has updated those rows itself, or missed some rows and has inserted as many, or
//!   lacks most of 50 or more rows and has free pages. It is replicated with a warning, once the
//!   replica's state is tagged.
//! - A database that the application has made equal to an earlier state looks like an older file,
//!   and is caught up. If only some pages went back and the WAL no longer shows the commit that did
//!   it, or if every row was replaced, it is refused.
//! - A VACUUM after a change to the latest rows may be refused if the WAL is gone, and so is a
//!   change to just those rows if the state folder is gone.

mod btree;
mod consent;
mod elsewhere;
mod gate;
mod generations;
mod history;
mod items;
mod local;
mod pages;
mod refusal;
mod rows;
mod rules;
mod siblings;

pub use gate::{Admitted, Gate, Outcome};
pub use refusal::check_page_size;
pub use siblings::{ANSWER_WAIT, Seat, Siblings};
