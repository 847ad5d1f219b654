//! The arguments that name a copy and its datastore.
