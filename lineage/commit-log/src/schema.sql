-- A new commit log, at schema 6. swamp migrates it to its own schema when it opens the file.

CREATE TABLE commits (
    cursor INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, txn_id TEXT NOT NULL,
    fence INTEGER, at TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (namespace, partition, seq),
    UNIQUE (namespace, partition, txn_id)
) STRICT;

CREATE TABLE partition_heads (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, highest_fence INTEGER,
    PRIMARY KEY (namespace, partition)
) STRICT, WITHOUT ROWID;

CREATE TABLE partition_snapshots (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (namespace, partition)
) STRICT, WITHOUT ROWID;

CREATE TABLE chunk_refs (
    namespace TEXT NOT NULL, sha256 TEXT NOT NULL, refs INTEGER NOT NULL,
    PRIMARY KEY (namespace, sha256)
) STRICT, WITHOUT ROWID;

CREATE TABLE released_chunks (
    namespace TEXT NOT NULL, sha256 TEXT NOT NULL, released_at INTEGER NOT NULL,
    PRIMARY KEY (namespace, sha256)
) STRICT, WITHOUT ROWID;

CREATE TABLE writer_fence (id INTEGER PRIMARY KEY CHECK (id = 1), fence INTEGER NOT NULL) STRICT;

CREATE TABLE compaction (id INTEGER PRIMARY KEY CHECK (id = 1), point INTEGER NOT NULL) STRICT;
INSERT INTO compaction VALUES (1, 0);

CREATE TABLE compaction_point_commit (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL
) STRICT;

CREATE TABLE compacted_partitions (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, seq INTEGER NOT NULL,
    PRIMARY KEY (namespace, partition)
) STRICT, WITHOUT ROWID;

CREATE TABLE compacted_txns (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL, seq INTEGER NOT NULL,
    PRIMARY KEY (namespace, partition, txn_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX compacted_txns_by_seq ON compacted_txns (namespace, partition, seq);

CREATE TABLE compacted_txn_times (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, txn_id TEXT NOT NULL,
    committed_at INTEGER NOT NULL,
    PRIMARY KEY (namespace, partition, txn_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX compacted_txn_times_by_time ON compacted_txn_times (committed_at);

CREATE TABLE base_records (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, record_key TEXT NOT NULL,
    sha256 TEXT NOT NULL, inline TEXT, blob TEXT,
    PRIMARY KEY (namespace, partition, record_key),
    CHECK ((inline IS NULL) <> (blob IS NULL))
) STRICT, WITHOUT ROWID;

CREATE TABLE base_versions (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL,
    metadata TEXT NOT NULL,
    PRIMARY KEY (namespace, partition, name, version)
) STRICT, WITHOUT ROWID;

CREATE TABLE base_catalog (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL,
    PRIMARY KEY (namespace, partition, name, version)
) STRICT, WITHOUT ROWID;

CREATE TABLE base_forwards (
    namespace TEXT NOT NULL, partition TEXT NOT NULL, name TEXT NOT NULL, renamed_to TEXT NOT NULL,
    PRIMARY KEY (namespace, partition, name)
) STRICT, WITHOUT ROWID;

CREATE TABLE base_files (
    namespace TEXT NOT NULL, record_key TEXT NOT NULL,
    owner TEXT NOT NULL, mark INTEGER NOT NULL, present INTEGER NOT NULL,
    PRIMARY KEY (namespace, record_key)
) STRICT, WITHOUT ROWID;

PRAGMA user_version = 6;
