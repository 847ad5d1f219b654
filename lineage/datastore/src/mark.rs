//! The position in a database's history that a head publishes.

use base::{Code, Error};
use serde::{Deserialize, Serialize};

/// A position in the log, as a head record publishes it.
///
/// The default, `{"cursor":0}`, is the mark of an empty log and of any other database.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedMark")]
pub struct Mark {
    pub cursor: u64,
    /// Absent when the log stores no commit: the cursor is then the compaction point.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<MarkedCommit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MarkedCommit {
    pub namespace: String,
    pub partition: String,
    pub seq: u64,
    pub txn_id: String,
}

#[derive(Deserialize)]
struct UncheckedMark {
    cursor: u64,
    commit: Option<MarkedCommit>,
}

impl TryFrom<UncheckedMark> for Mark {
    type Error = &'static str;

    fn try_from(UncheckedMark { cursor, commit }: UncheckedMark) -> Result<Self, Self::Error> {
        let in_range = |number| (1..1 << 53).contains(&number);
        let valid = match &commit {
            None => cursor == 0 || in_range(cursor),
            Some(MarkedCommit { partition, seq, txn_id, .. }) => {
                in_range(cursor) && in_range(*seq) && !partition.is_empty() && !txn_id.is_empty()
            }
        };
        valid.then_some(Self { cursor, commit }).ok_or("the mark names no position in a log")
    }
}

impl Mark {
    /// The refusal of a restored database whose history does not pass through this mark.
    pub fn mismatch(&self) -> Error {
        refuse(format!(
            "the replica lacks the commit that the head names at cursor {}",
            self.cursor
        ))
    }

    /// The refusal of a restored database that can no longer be truncated to this mark.
    pub fn compacted_past(&self) -> Error {
        refuse(format!("the replica is compacted past the head's mark at cursor {}", self.cursor))
    }
}

fn refuse(cause: String) -> Error {
    Error::refused(format!("{cause}; the copy was not changed")).with_code(Code::RestoreFailed).with_hint(
        "write once from the checkout that wrote last; failing that, see `swamp-sidecar lineage --help`",
    )
}
