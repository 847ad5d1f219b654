-- The schema of a commit log at version 14. The fixture makes older ones by taking things away.

CREATE TABLE commits (cursor INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, txn_id TEXT NOT NULL, fence INTEGER, at TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (namespace, partition, seq), UNIQUE (namespace, partition, txn_id)) STRICT;
CREATE TABLE partition_heads (namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, highest_fence INTEGER, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE INDEX partition_heads_by_tail ON partition_heads (namespace, substr(partition, -36));
CREATE TABLE partition_snapshots (namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE chunk_refs (namespace TEXT NOT NULL, sha256 TEXT NOT NULL, refs INTEGER NOT NULL, PRIMARY KEY (namespace, sha256)) STRICT, WITHOUT ROWID;
CREATE TABLE compaction (id INTEGER PRIMARY KEY CHECK (id = 1), point INTEGER NOT NULL) STRICT;
CREATE TABLE compacted_partitions (namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE compacted_txns (namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (namespace, partition, txn_id)) STRICT, WITHOUT ROWID;
CREATE INDEX compacted_txns_by_seq ON compacted_txns (namespace, partition, seq);
CREATE TABLE base_records (namespace TEXT NOT NULL, partition TEXT NOT NULL, record_key TEXT NOT NULL, sha256 TEXT NOT NULL, inline TEXT, blob TEXT, access TEXT, changed_seq INTEGER, PRIMARY KEY (namespace, partition, record_key)) STRICT, WITHOUT ROWID;
CREATE TABLE base_versions (namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, metadata TEXT NOT NULL, changed_seq INTEGER, PRIMARY KEY (namespace, partition, name, version)) STRICT, WITHOUT ROWID;
CREATE TABLE base_catalog (namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, changed_seq INTEGER, PRIMARY KEY (namespace, partition, name, version)) STRICT, WITHOUT ROWID;
CREATE TABLE base_forwards (namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, renamed_to TEXT NOT NULL, changed_seq INTEGER, PRIMARY KEY (namespace, partition, name)) STRICT, WITHOUT ROWID;
CREATE TABLE base_files (namespace TEXT NOT NULL, record_key TEXT NOT NULL, owner TEXT NOT NULL, mark INTEGER NOT NULL, present INTEGER NOT NULL, changed_seq INTEGER, PRIMARY KEY (namespace, record_key)) STRICT, WITHOUT ROWID;
CREATE TABLE released_chunks (namespace TEXT NOT NULL, sha256 TEXT NOT NULL, released_at INTEGER NOT NULL, PRIMARY KEY (namespace, sha256)) STRICT, WITHOUT ROWID;
CREATE TABLE writer_fence (id INTEGER PRIMARY KEY CHECK (id = 1), fence INTEGER NOT NULL) STRICT;
CREATE TABLE compacted_txn_times (namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL, committed_at INTEGER NOT NULL, PRIMARY KEY (namespace, partition, txn_id)) STRICT, WITHOUT ROWID;
CREATE INDEX compacted_txn_times_by_time ON compacted_txn_times (committed_at);
CREATE TABLE compaction_point_commit (id INTEGER PRIMARY KEY CHECK (id = 1), namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL) STRICT;
CREATE TABLE chunk_partitions (namespace TEXT NOT NULL, sha256 TEXT NOT NULL, partition TEXT NOT NULL, refs INTEGER NOT NULL, PRIMARY KEY (namespace, sha256, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE log_identity (id INTEGER PRIMARY KEY CHECK (id = 1), log_id TEXT NOT NULL) STRICT;
CREATE TABLE datastore_owner (id INTEGER PRIMARY KEY CHECK (id = 1), address TEXT NOT NULL, claimed_at TEXT NOT NULL, claimed_at_cursor INTEGER NOT NULL) STRICT;
CREATE TABLE base_removed (namespace TEXT NOT NULL, partition TEXT NOT NULL, section TEXT NOT NULL, row_key TEXT NOT NULL, removed_seq INTEGER NOT NULL, removed_at INTEGER NOT NULL, PRIMARY KEY (namespace, partition, section, row_key)) STRICT, WITHOUT ROWID;
CREATE INDEX base_removed_by_time ON base_removed (removed_at);
CREATE TABLE difference_horizons (namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE base_sources (namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE follow_state (namespace TEXT NOT NULL, checked_at INTEGER NOT NULL, idle INTEGER NOT NULL, PRIMARY KEY (namespace)) STRICT, WITHOUT ROWID;
CREATE TABLE staging_page_limits (namespace TEXT NOT NULL, partition TEXT NOT NULL, entries INTEGER NOT NULL, PRIMARY KEY (namespace, partition)) STRICT, WITHOUT ROWID;
CREATE TABLE staged_partition (id INTEGER PRIMARY KEY CHECK (id = 1), namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, next TEXT, complete INTEGER NOT NULL, rows INTEGER NOT NULL DEFAULT 0) STRICT;
CREATE TABLE staged_records (record_key TEXT NOT NULL, sha256 TEXT NOT NULL, inline TEXT, blob TEXT, access TEXT, PRIMARY KEY (record_key)) STRICT, WITHOUT ROWID;
CREATE TABLE staged_versions (name TEXT NOT NULL, version INTEGER NOT NULL, metadata TEXT NOT NULL, PRIMARY KEY (name, version)) STRICT, WITHOUT ROWID;
CREATE TABLE staged_catalog (name TEXT NOT NULL, version INTEGER NOT NULL, PRIMARY KEY (name, version)) STRICT, WITHOUT ROWID;
CREATE TABLE staged_forwards (name TEXT NOT NULL, renamed_to TEXT NOT NULL, PRIMARY KEY (name)) STRICT, WITHOUT ROWID;
CREATE TABLE staged_files (record_key TEXT NOT NULL, present INTEGER NOT NULL, PRIMARY KEY (record_key)) STRICT, WITHOUT ROWID;

INSERT INTO compaction VALUES (1, 0);
INSERT INTO log_identity VALUES (1, '5c0e7a1d9b3f42688e21d4c7f0a9b356');
