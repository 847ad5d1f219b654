//! The stable names of this crate's errors. Those that start with `datastore_` are swamp's.

pub const CODE_ROOT_MISMATCH: &str = "datastore_v3_replica_root_mismatch";
pub const CODE_RESTORE_FAILED: &str = "datastore_v3_restore_failed";
pub const CODE_BUSY: &str = "datastore_v3_writer_busy";
pub const CODE_FENCED: &str = "datastore_v3_writer_fenced";
pub const CODE_UNCONFIRMED: &str = "datastore_v3_replication_unconfirmed";
pub const CODE_REPLICATION_UNAVAILABLE: &str = "datastore_v3_replication_unavailable";
pub const CODE_STORAGE_UNREACHABLE: &str = "datastore_v3_storage_unreachable";
pub const CODE_CATCH_UP_UNREACHABLE: &str = "datastore_v3_catch_up_unreachable";
pub const CODE_FORMAT_UNSUPPORTED: &str = "datastore_format_unsupported";
pub const CODE_MARKER_INVALID: &str = "datastore_format_marker_invalid";

/// The prefix holds something that is no replicated datastore.
pub const CODE_NOT_A_DATASTORE: &str = "not_a_datastore";
/// The local file is no SQLite database.
pub const CODE_NOT_A_DATABASE: &str = "not_a_database";
/// A write's command put an older commit log, or none, in the place of the one that it was given.
pub const CODE_LOG_WENT_BACK: &str = "commit_log_went_back";
/// Two histories stand side by side, and an operator must choose.
pub const CODE_FORKED: &str = "lineage_forked";
/// Something was published, but its records cannot be read.
pub const CODE_RECORDS_DAMAGED: &str = "lineage_records_damaged";
pub const CODE_RECORD_TOO_LARGE: &str = "bucket_record_too_large";
/// An operator named a lineage that is absent, or not in the state that the command needs.
pub const CODE_WRONG_LINEAGE: &str = "lineage_not_eligible";
