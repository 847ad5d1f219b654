//! Why the rules turn a commit down.

use std::fmt::{self, Display};

use base::{Code, Error, printable};

use crate::format::Version;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    PartitionMismatch,
    SeqGap { expected: u64, found: u64 },
    StaleFence { highest: u64 },
    Unfenced,
    StaleLease { highest: u64 },
    ExpectFailed { key: String },
    VersionLive { name: String, version: Version },
    VersionReused { name: String, version: Version, high_water: Version },
}

impl Refusal {
    pub fn code(&self) -> Code {
        match self {
            Self::PartitionMismatch => Code::PartitionMismatch,
            Self::SeqGap { .. } => Code::SeqGap,
            Self::StaleFence { .. } => Code::StaleFence,
            Self::Unfenced => Code::Unfenced,
            Self::StaleLease { .. } => Code::StaleLease,
            Self::ExpectFailed { .. } => Code::ExpectFailed,
            Self::VersionLive { .. } => Code::VersionLive,
            Self::VersionReused { .. } => Code::VersionReused,
        }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&match self {
            Self::PartitionMismatch => "the commit is for another partition".into(),
            Self::SeqGap { expected, found } => {
                format!("seq {found} stands where {expected} is due")
            }
            Self::StaleFence { highest } => format!("the partition is already at fence {highest}"),
            Self::Unfenced => "the commit has no fence, and earlier ones have".into(),
            Self::StaleLease { highest } => format!("the lease is already at fence {highest}"),
            Self::ExpectFailed { key } => format!("{key} is not as the commit expects"),
            Self::VersionLive { name, version } => {
                format!("version {version} of \"{name}\" is live, and the commit is no append")
            }
            Self::VersionReused { name, version, high_water } => format!(
                "version {version} of \"{name}\" is spent: its numbers have reached {high_water}"
            ),
        }))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::refused(format!("{refusal}; the commit was not written")).with_code(refusal.code())
    }
}
