//! Whether a database may become the newest state of a replica.
//!
//! It may if it descends from that state, since then no commit is buried. `rules` decides that from
//! facts, and is the place to start reading. `local` gathers the facts that are on this machine,
//! `history` those that only the replica's files can give, and `gate` acts on the decision. Where a
//! database has several replicas, `siblings` has their gates take turns, and `elsewhere` gathers what
//! the others show.

mod btree;
mod consent;
mod elsewhere;
mod gate;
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
