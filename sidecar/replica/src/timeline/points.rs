//! What a history is made of.

use std::fmt::{self, Display};

use base::{Code, Error, Result, Txid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::point::Target;
use crate::{Catalog, FileId, FileInfo, Replica};

/// A state that the database has had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point {
    /// It never changes. It starts with a digit, and so is never the name of a tag.
    pub id: String,
    pub time: Timestamp,
    pub author: Option<String>,
    /// The stored size of the step from the point before.
    pub changed_bytes: Option<u64>,
}

impl Point {
    /// Ids repeat once a replica has been emptied and started afresh, and tags outlive that.
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.id, self.time) == (&other.id, other.time)
    }
}

impl Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:.3})", base::printable(&self.id), self.time)
    }
}

/// States that the database has had between two points, and that are lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub reason: String,
}

impl Gap {
    /// The error for a time that falls into this gap, which follows the point `last`.
    pub fn hides(&self, time: Timestamp, last: &Point) -> Error {
        let message = format!("the state at {time:.3} is not known: {}", self.reason);
        Error::of(Code::PointInGap, message)
            .with_hint(format!("the last point before the gap is {last}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Point(Point),
    Gap(Gap),
}

impl Entry {
    pub fn into_point(self) -> Option<Point> {
        match self {
            Self::Point(point) => Some(point),
            Self::Gap(_) => None,
        }
    }
}

/// Where a point is stored: a restore of `txid` from `replica` gives it.
#[derive(Clone)]
pub struct State {
    pub replica: Replica,
    pub txid: Txid,
    /// The files that led there when the replica was listed, oldest first.
    pub plan: Vec<FileInfo>,
    /// The time by which it was found, if a restore must avoid snapshots from after that.
    pub before: Option<Timestamp>,
}

impl State {
    pub fn new(replica: Replica, catalog: &Catalog, txid: Txid) -> Result<Self> {
        Ok(Self { plan: catalog.plan(txid)?, replica, txid, before: None })
    }

    /// What a restore of this state asks for.
    pub fn target(&self) -> Target {
        self.before.map_or(Target::Txid(self.txid), Target::Time)
    }

    /// The same state from a new listing, since compaction may have replaced its files.
    pub async fn listed_again(&self) -> Result<Self> {
        self.without(&[]).await
    }

    pub(crate) async fn without(&self, avoided: &[FileId]) -> Result<Self> {
        let mut catalog = self.replica.list_settled().await?;
        for &id in avoided {
            catalog.remove(id);
        }
        Self::new(self.replica.clone(), &catalog, self.txid).map_err(expired)
    }
}

/// Reports that a state which existed has no plan any more.
pub(super) fn expired(no_plan: Error) -> Error {
    no_plan.during("the point no longer restores").reported_as(Code::PointExpired)
}
