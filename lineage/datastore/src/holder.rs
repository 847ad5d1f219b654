//! The holder of a lease, and what this machine can tell about whether it is alive.

use serde::{Deserialize, Deserializer, Serialize};

use crate::Fence;

/// swamp's process identity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    /// The hostname, then on Linux `#` and the pid namespace.
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<String>,
}

impl Process {
    /// For `deserialize_with`: a malformed identity counts as absent, which makes its record legacy.
    pub fn if_valid<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        let process = serde_json::from_value::<Self>(Deserialize::deserialize(from)?).ok();
        Ok(process.filter(|process| {
            [Some(&process.host), process.boot_id.as_ref(), process.start_time.as_ref()]
                .into_iter()
                .flatten()
                .all(|field| (1..=1024).contains(&field.chars().count()))
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// `user@hostname`, for display.
    pub holder: String,
    pub hostname: String,
    pub pid: u32,
    #[serde(
        default,
        deserialize_with = "Process::if_valid",
        skip_serializing_if = "Option::is_none"
    )]
    pub process: Option<Process>,
}

/// The caller's state of its own machine.
pub trait Machine: Send + Sync {
    /// This process, with the machine's present hostname.
    fn me(&self) -> Holder;

    /// Whether the holder of `fence` is known to be dead. Unknown is `false`.
    fn is_gone(&self, holder: &Holder, fence: Fence) -> bool;

    /// Whether a pid from a record with no process identity may still be running.
    fn may_be_running(&self, hostname: &str, pid: u32) -> bool;

    /// Records in `writer.checkout.json` that this process writes at `fence`, until the result is dropped.
    fn record_writer(&self, _fence: Fence) -> Box<dyn Send + Sync> {
        Box::new(())
    }

    /// If that file does not exist, a reader can skip the requests for [`Self::another_writes_here`].
    fn has_writer_record(&self) -> bool {
        false
    }

    /// Whether another process writes this checkout, so that a reader must not restore under it.
    ///
    /// `fence` is the highest lease fence, released or not; `holder` and `held` describe it.
    fn another_writes_here(&self, _fence: Fence, _holder: Option<&Holder>, _held: bool) -> bool {
        false
    }
}
