//! The operator's view.
