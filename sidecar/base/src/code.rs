//! The stable names of errors. The lists in `docs/errors.md` are generated from this table.

use std::fmt::{self, Display};

/// What the caller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The arguments or the settings are wrong; the user must change them.
    Usage,
    /// It may work later. A write that ends this way may have taken effect.
    Unavailable,
    /// What was asked for does not exist.
    NotFound,
    /// Stored bytes are not what they should be.
    Damaged,
    /// Going on would harm data or another owner; a person must decide.
    Refused,
    /// Anything else: permissions, a missing bucket, a local I/O error.
    Failed,
}

impl Kind {
    /// The exit status of our own commands. Litestream's exit with 1 for every failure.
    pub const fn exit_status(self) -> u8 {
        match self {
            Self::Usage => 2,
            // `EX_TEMPFAIL` of `sysexits.h`.
            Self::Unavailable => 75,
            Self::NotFound | Self::Damaged | Self::Refused | Self::Failed => 1,
        }
    }
}

/// The codes under one heading of the manual.
pub struct Section {
    pub title: &'static str,
    pub introduction: &'static str,
    pub codes: &'static [Code],
}

macro_rules! kind {
    (AsItsCause) => {
        None
    };
    ($kind:ident) => {
        Some(Kind::$kind)
    };
}

macro_rules! codes {
    ($($title:literal, $introduction:literal {
        $($code:ident = $name:literal, $kind:ident, $meaning:literal;)*
    })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($(#[doc = $meaning] $code,)*)*
        }

        impl Code {
            pub const SECTIONS: &[Section] =
                &[$(Section { title: $title, introduction: $introduction, codes: &[$(Self::$code),*] }),*];

            /// What programs match on. Those that start with `datastore_` are swamp's.
            pub fn name(self) -> &'static str {
                match self { $($(Self::$code => $name,)*)* }
            }

            /// It decides the exit status. `None` where that depends on the cause.
            pub fn kind(self) -> Option<Kind> {
                match self { $($(Self::$code => kind!($kind),)*)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $($(Self::$code => $meaning,)*)* }
            }
        }
    };
}

codes! {
    "Turns", "" {
        WriterBusy = "datastore_v3_writer_busy", Unavailable, "Another writer held the lease or the copy for all of `--lease-wait`";
        WriterFenced = "datastore_v3_writer_fenced", AsItsCause, "The lease was lost, so nothing more is acknowledged. The status is 75 only if nothing was committed";
        StorageUnreachable = "datastore_v3_storage_unreachable", Unavailable, "The bucket could not be reached, and the command did not run";
        CatchUpUnreachable = "datastore_v3_catch_up_unreachable", Unavailable, "The bucket could not be reached for a read";
        ReplicationUnconfirmed = "datastore_v3_replication_unconfirmed", Unavailable, "The commits are in the copy, but are not acknowledged";
        ReplicationUnavailable = "datastore_v3_replication_unavailable", AsItsCause, "No sidecar can be started, reused or stopped, or its folder cannot be trusted";
        RestoreFailed = "datastore_v3_restore_failed", AsItsCause, "The head does not restore, or a commit log cannot be cut back to its last published commit";
        DatastoreClaimed = "datastore_claimed", Refused, "A server has claimed the datastore; write through it";
        CopyBusy = "copy_busy", Unavailable, "Another connection kept the copy locked, so a restore could not replace it";
        NotADatabase = "not_a_database", Damaged, "`--db` is no SQLite database";
        TurnCancelled = "turn_cancelled", Failed, "A signal ended the turn";
        TurnOrphaned = "turn_orphaned", Refused, "The command ran inside a `write` that has been killed, so nothing will confirm its commits";
        LocalChanges = "local_changes", Refused, "The copy was changed outside a turn, or by a write that did not finish";
        StdioBadRequest = "stdio_bad_request", Usage, "A line sent to `write --stdio` is no request";
        Failed = "failed", Failed, "An error in `write --stdio` has no code of its own";
    }
    "Datastores", "" {
        NotADatastore = "not_a_datastore", Refused, "The prefix holds something else, or `--replica` or `--db` belongs to a swamp filesystem datastore";
        DatastoreEmpty = "datastore_empty", Refused, "Nothing is published at `--replica`, but the copy has been used with a datastore";
        CopyOfAnotherDatastore = "copy_of_another_datastore", Refused, "The copy belongs to another datastore than the one at `--replica`";
        DatastoreExists = "datastore_exists", Refused, "`--new-datastore` was given for a datastore that has a history";
        DatastoreFormatUnsupported = "datastore_format_unsupported", Refused, "The format marker is not format 3";
        DatastoreFormatMarkerInvalid = "datastore_format_marker_invalid", Refused, "The format marker cannot be understood";
        ReplicaRootMismatch = "datastore_v3_replica_root_mismatch", Refused, "The newest lineage was started under another bucket or path";
        LineageForked = "lineage_forked", Refused, "Two histories stand side by side";
        LineageRecordsDamaged = "lineage_records_damaged", Damaged, "Something was published, but no lineage has usable records";
        LineageNotEligible = "lineage_not_eligible", Refused, "`lineage` named one that is absent, unpublished, or for `drop` not kept";
        BucketRecordTooLarge = "bucket_record_too_large", Damaged, "The format marker or a lineage's record is over 64 KiB";
    }
    "Storage", "" {
        BucketUnreachable = "bucket_unreachable", Unavailable, "There was no connection or no progress, or HTTP 408 or 5xx, despite retries";
        BucketWriteRateLimited = "bucket_write_rate_limited", Unavailable, "The store answered HTTP 429 or `SlowDown`, despite retries";
        BucketCredentialsRejected = "bucket_credentials_rejected", Failed, "Credentials are missing, wrong or expired";
        BucketAccessDenied = "bucket_access_denied", Failed, "The store or the folder denied access";
        BucketNotFound = "bucket_not_found", Failed, "The bucket does not exist";
        HostKeyRejected = "host_key_rejected", Failed, "The SFTP server's key is not the known one, or cannot be remembered";
        BucketLacksCreateOnly = "bucket_lacks_create_only", Refused, "The provider has no conditional writes, which `write` and `-lease` need";
        ReplicaPathAmbiguous = "replica_path_ambiguous", Refused, "Two spellings of the path each hold a replica";
    }
    "Replication", "" {
        ReplicaHasAnotherWriter = "replica_has_another_writer", Refused, "Something else writes to the replica, so replication has stopped";
        ReplicaLeaseHeld = "replica_lease_held", Refused, "An instance of `replicate -lease` holds the replica, so nothing without `-lease` may write to it";
        ReplicaLeaseElsewhere = "replica_lease_elsewhere", Refused, "The replica is under a lease that is out of reach, or the replicas of one config are under different ones";
        ReplicaWouldBeBuried = "replica_would_be_buried", Refused, "The database lacks commits that the replica has";
        ReplicaPageSizeDiffers = "replica_page_size_differs", Refused, "The database's page size is not the replica's; use a new replica path";
        LineageSuperseded = "lineage_superseded", Refused, "Another checkout has started a later lineage, so this sidecar has stopped";
        DatabaseHasAnotherSidecar = "database_has_another_sidecar", AsItsCause, "Another process replicates the database; this one waits for it";
        DatabaseNotWritable = "database_not_writable", Failed, "The sidecar's user cannot write the database, its WAL or its state folder, or would lock the application out of them";
        TooManyDatabases = "too_many_databases", Failed, "The limit on open files leaves no room for this database";
        DatabaseMissing = "database_missing", NotFound, "The database does not exist yet";
        ReplicatorStopped = "replicator_stopped", Failed, "Replication of the database ended before the request was done";
    }
    "Encryption", "" {
        EncryptionKeyMissing = "encryption_key_missing", Refused, "The replica or datastore is encrypted, and no identity was given";
        EncryptionKeyWrong = "encryption_key_wrong", Refused, "No identity that was given opens the replica, or a file of it. The message names the key that would";
        EncryptionKeysUnusable = "encryption_keys_unusable", Refused, "A writer has no identity for any of its recipients, or age cannot encrypt for those together";
        EncryptionRecipientsDiffer = "encryption_recipients_differ", Refused, "A writer's recipients are not those that the replica or datastore is encrypted for, or it is not encrypted";
        EncryptionUnfinished = "encryption_unfinished", Refused, "`encrypt` has files left to rewrite";
    }
    "Restoring and verifying", "" {
        ReplicaEmpty = "replica_empty", NotFound, "The replica has no files";
        ReplicaLacksRestorePoint = "replica_lacks_restore_point", NotFound, "The TXID or time is before, after or between the points that the replica keeps";
        ReplicaHasGap = "replica_has_gap", Damaged, "Files that the state needs are missing";
        ReplicaDamaged = "replica_damaged", AsItsCause, "A file that the state needs is damaged, and no other can stand in for it";
        ReplicasDiverged = "replicas_diverged", Refused, "Of a database's replicas, none can be shown to have the commits of all the others. Name one with `-replica`";
        ReplicaOrderUnknown = "replica_order_unknown", Refused, "Litestream 0.3's files may be newer than the rest, or only copied. Choose with `-generation` or `-txid`";
        ReplicaLayoutUnsupported = "replica_layout_unsupported", Refused, "The command needs LTX files and the replica is Litestream 0.3's, or it was copied from another kind of store";
        OutputExists = "output_exists", Refused, "There is a file at the output path, or one appeared during the restore. It was not changed";
        FollowerOutputChanged = "follower_output_changed", Refused, "Something else wrote to the output of `restore -f`, so the follower stopped and left it as it is";
        CopyChangedDuringRestore = "copy_changed_during_restore", Failed, "The copy changed under a catch-up. The restore starts over by itself";
        ReplicaBroken = "replica_broken", Damaged, "Verification found that the replica does not restore, or not to the right bytes";
        ReplicaHasDamagedFiles = "replica_has_damaged_files", Damaged, "The newest state restores, but an older one may not";
        ReplicaDiffers = "replica_differs", Damaged, "The database has changes that the replica lacks";
        ReplicaStale = "replica_stale", Failed, "The replica is sound, but its newest commit is older than `verify --max-age`";
        DatabaseDamaged = "database_damaged", AsItsCause, "The live database fails SQLite's integrity check";
        ReplicaUnchecked = "replica_unchecked", AsItsCause, "Verification could not run, and the cause has no code of its own";
    }
    "Points, tags and queries", "" {
        PointUnknown = "point_unknown", NotFound, "The point is no tag, and no id that the history has or had";
        PointExpired = "point_expired", NotFound, "The point no longer restores: it was merged into a later one, or has expired";
        PointBeforeHistory = "point_before_history", NotFound, "The time is before the oldest point";
        PointInGap = "point_in_gap", NotFound, "The history has a gap at that time, so the state is not known";
        TagExists = "tag_exists", Refused, "The name already marks another point";
        TagUnknown = "tag_unknown", NotFound, "There is no such tag to delete";
        SqlNotReadOnly = "sql_not_read_only", Usage, "The SQL would write. None of it was run";
        SqlFailed = "sql_failed", Failed, "SQLite rejected the SQL, or it failed while running";
        RollbackNotReplicated = "rollback_not_replicated", AsItsCause, "The database's present state is not in the replica, so it could not be tagged. Nothing was changed";
    }
    "`status`", "It prints what to do about each." {
        ReplicationStalled = "replication_stalled", Failed, "Uploads fail or are late";
        CommitsUnpublished = "commits_unpublished", Failed, "The copy has commits that no head covers";
        SidecarFrozen = "sidecar_frozen", Failed, "The sidecar does not answer";
        SidecarNotOurs = "sidecar_not_ours", Failed, "Another user, container or machine replicates the copy";
        CopyMissing = "copy_missing", Failed, "There is no file at `--db`";
        DatastoreMissing = "datastore_missing", Failed, "There is no datastore at `--replica`";
        StatusUnreadable = "status_unreadable", Failed, "`status` could not look, and the cause has no code of its own";
    }
    "Config, socket and output", "" {
        ConfigNotFound = "config_not_found", Usage, "The config file does not exist";
        ConfigInvalid = "config_invalid", Usage, "The config has a mistake, or a setting that cannot be honoured";
        SocketInUse = "socket_in_use", Refused, "Another process answers on the control socket";
        SidecarNotListening = "sidecar_not_listening", Unavailable, "There was no connection to the socket, so the request had no effect";
        SidecarNoAnswer = "sidecar_no_answer", Unavailable, "The connection broke or the time ran out, so the request may have taken effect";
        DatabaseNotRegistered = "database_not_registered", NotFound, "The daemon has no such database";
        DatabaseStopped = "database_stopped", Refused, "The database was stopped with `stop`";
        SyncTimedOut = "sync_timed_out", Unavailable, "The upload did not finish within the request's `timeout`";
        OutputClosed = "output_closed", Failed, "The reader of the output has gone. Nothing is printed";
    }
    "Versioned data", "" {
        DataNotFound = "data_not_found", NotFound, "There is no such name or live version";
        DataBlobDamaged = "data_blob_damaged", Damaged, "A chunk is missing, has the wrong size or fails its digest";
        DataVersionsExhausted = "data_versions_exhausted", Refused, "The name has reached version 2^53 - 1";
        NotACommitLog = "not_a_commit_log", AsItsCause, "The database is some other kind";
        SchemaNewer = "datastore_v3_schema_newer", Refused, "The log's schema is above 14";
        CommitLogSchemaOlder = "commit_log_schema_older", Refused, "The log's schema is below 6";
        CommitLogUnreadable = "commit_log_unreadable", Damaged, "A commit, snapshot or table that the command needs is damaged or not understood";
        CommitLogWentBack = "commit_log_went_back", Refused, "The command of a `write` put an older log in place of the current one, or removed it. Nothing was published";
        CommitLogCompactionLeftToSwamp = "commit_log_compaction_left_to_swamp", Refused, "`data compact` was run on schema 14";
        CommitLogNeedsRepair = "commit_log_needs_repair", Refused, "The log has this model under a spelling that swamp refuses; `data repair` moves it";
        CommitLogAuditFailed = "commit_log_audit_failed", Damaged, "`data audit` found a reused version, damage, or a name that swamp refuses";
    }
    "Rules of the commit log", "A commit that breaks a rule is refused under swamp's name for it." {
        VersionLive = "version-live", Refused, "The commit writes a live version again, and is no append";
        VersionReused = "version-reused", Refused, "The commit writes a version whose number is spent";
        ExpectFailed = "expect-failed", Refused, "The commit expects a state that the partition is not in";
        SeqGap = "seq-gap", Refused, "The commit does not have the partition's next `seq`";
        PartitionMismatch = "partition-mismatch", Refused, "The commit belongs to another partition";
        StaleFence = "stale-fence", Refused, "The commit has a lower fence than an earlier commit";
        Unfenced = "unfenced", Refused, "The commit has no fence, though earlier ones have";
        StaleLease = "stale-lease", Refused, "The commit records a lease with a lower fence than an earlier one";
    }
}

impl Code {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::SECTIONS.iter().flat_map(|section| section.codes).copied()
    }

    /// The exit statuses of a command of ours that fails with this code, for the manual.
    pub fn statuses(self) -> String {
        match (self, self.kind()) {
            (Self::OutputClosed, _) => "141".into(),
            (Self::TurnCancelled, _) => "129, 130 or 143".into(),
            (Self::NotACommitLog | Self::ReplicaDamaged | Self::DatabaseDamaged, _) => "1".into(),
            (_, Some(kind)) => kind.exit_status().to_string(),
            (_, None) => "1 or 75".into(),
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|code| code.name() == name)
    }
}

impl Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl serde::Serialize for Code {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}
