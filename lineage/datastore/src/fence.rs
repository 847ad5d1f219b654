//! The number of a lease acquisition, which also names the lineage that starts at it.

use std::fmt::{self, Display};
use std::str::FromStr;

use base::{Error, Result};
use serde::{Deserialize, Serialize};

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

    pub fn from_padded(text: &str) -> Option<Self> {
        text.parse().ok().filter(|fence: &Self| fence.padded() == text)
    }

    /// The fence that follows `highest`, where `None` is a datastore that nobody has written.
    pub fn after(highest: Option<Self>) -> Result<Self> {
        Self::try_from(highest.map_or(0, Self::get) + 1)
            .map_err(|_| Error::refused("the datastore's fence is at its limit of 999999999999"))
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

impl FromStr for Fence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::try_from(text.parse::<u64>().map_err(Error::usage)?)
    }
}

impl Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
