//! The keys of the lease, and what a listing of them proves.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::queue::Queue;
use crate::record::{encode, stamp};
use crate::{Datastore, Fence};

const UUID_CHARS: usize = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Fence,
    Heartbeat,
    Released,
}

pub(super) type Keys = BTreeSet<(Fence, Key)>;

impl Key {
    fn name(self) -> &'static str {
        match self {
            Self::Fence => "fence",
            Self::Heartbeat => "heartbeat",
            Self::Released => "released",
        }
    }

    pub fn at(self, datastore: &Datastore, fence: Fence) -> String {
        format!("{}{}-{}", datastore.leases(), self.name(), fence.padded())
    }

    fn parse(name: &str) -> Option<(Fence, Self)> {
        let (name, fence) = name.split_once('-')?;
        let mut all = [Self::Fence, Self::Heartbeat, Self::Released].into_iter();
        Some((Fence::from_padded(fence)?, all.find(|key| key.name() == name)?))
    }
}

/// Why the holder of `fence` may no longer acknowledge, if so.
pub(super) fn why_lost(keys: &Keys, fence: Fence) -> Option<String> {
    if let Some((higher, _)) = keys.iter().rfind(|&&(at, key)| key == Key::Fence && at > fence) {
        Some(format!("another writer took it at fence {higher}"))
    } else if keys.contains(&(fence, Key::Released)) {
        Some("an operator released it".into())
    } else if !keys.contains(&(fence, Key::Fence)) {
        Some("its record was deleted".into())
    } else {
        None
    }
}

/// The keys of the lease, and the tickets of those who wait for it, at one moment.
#[derive(Clone, Default)]
pub struct Listing {
    pub(super) keys: Keys,
    /// The fences whose release is by their holder, and by this program.
    pub(super) ended: BTreeSet<Fence>,
    pub queue: Queue,
}

impl Listing {
    pub fn highest(&self) -> Option<Fence> {
        self.keys.iter().rfind(|(_, key)| *key == Key::Fence).map(|&(fence, _)| fence)
    }

    /// The highest fence, if its holder has released it. That holder stores no head any more, as one
    /// that an operator has released still may.
    pub fn ended(&self) -> Option<Fence> {
        self.highest().filter(|fence| self.ended.contains(fence))
    }

    /// If so, only its record can tell whether the lease is still held.
    pub fn is_unreleased(&self) -> bool {
        self.highest().is_some_and(|fence| !self.keys.contains(&(fence, Key::Released)))
    }
}

/// `released-<fence>`. A holder's has the nonce of its lease too, so a listing tells it by its size
/// from an operator's, and from swamp's.
pub(super) fn release_record(fence: Fence, at: Timestamp, nonce: Option<&str>) -> Value {
    let mut record = json!({"fence": fence, "releasedAt": stamp(at), "by": "force"});
    if let Some(nonce) = nonce {
        (record["by"], record["nonce"]) = ("holder".into(), nonce.into());
    }
    record
}

fn is_by_holder(fence: Fence, size: u64) -> bool {
    let sample = release_record(fence, Timestamp::UNIX_EPOCH, Some(&"0".repeat(UUID_CHARS)));
    encode(&sample).len() as u64 == size
}

pub async fn list(datastore: &Datastore) -> Result<Listing> {
    let entries = datastore.ask(datastore.records().list(datastore.leases())).await?;
    let (mut listing, mut names) = (Listing::default(), Vec::new());
    for entry in entries {
        let name = entry.key.strip_prefix(datastore.leases()).unwrap_or_default();
        match Key::parse(name) {
            Some((fence, key)) => {
                listing.keys.insert((fence, key));
                if key == Key::Released && is_by_holder(fence, entry.size) {
                    listing.ended.insert(fence);
                }
            }
            None => names.push(name.to_owned()),
        }
    }
    Ok(Listing { queue: Queue::parse(&names), ..listing })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_lost_to_a_higher_fence_a_release_or_a_deletion() {
        let lost = |names: &str| {
            let keys = names.split(' ').map(|name| name.replace('-', "-00000000000"));
            why_lost(&keys.filter_map(|name| Key::parse(&name)).collect(), "5".parse().unwrap())
        };
        assert_eq!(lost("fence-4 released-4 fence-5 heartbeat-5"), None);
        assert_eq!(lost("fence-5 heartbeat-6 released-6 fence-06"), None);
        assert!(lost("fence-5 fence-6 released-6").unwrap().contains("fence 6"));
        assert!(lost("fence-5 released-5").unwrap().contains("operator"));
        assert!(lost("fence-4").unwrap().contains("deleted"));
    }
}
