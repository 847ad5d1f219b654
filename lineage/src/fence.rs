//! The number of a lease acquisition, which also names the lineage that starts at it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use sidecar::{Error, Result};

/// From 1 to 999,999,999,999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Fence(u64);

impl Fence {
    pub const FIRST: Self = Self(1);

    pub fn get(self) -> u64 {
        self.0
    }

    /// As keys and paths spell it.
    pub fn padded(self) -> String {
        format!("{:012}", self.0)
    }
}

impl TryFrom<u64> for Fence {
    type Error = Error;

    fn try_from(value: u64) -> Result<Self> {
        match value {
            1..=999_999_999_999 => Ok(Self(value)),
            _ => Err(Error::usage(format!(
                "{value} is not a fence: it must be from 1 to 999999999999"
            ))),
        }
    }
}

impl Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
