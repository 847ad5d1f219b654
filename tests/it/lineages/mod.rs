//! lineages
