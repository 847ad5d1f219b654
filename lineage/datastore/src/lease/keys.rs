//! The keys of the lease, and what a listing of them proves.

use std::collections::BTreeSet;

use base::Result;

use crate::queue::Queue;
use crate::record::LEASES;
use crate::{Datastore, Fence};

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

    pub fn at(self, fence: Fence) -> String {
        format!("{LEASES}{}-{}", self.name(), fence.padded())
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
    pub queue: Queue,
}

impl Listing {
    pub fn highest(&self) -> Option<Fence> {
        self.keys.iter().rfind(|(_, key)| *key == Key::Fence).map(|&(fence, _)| fence)
    }

    /// The highest fence, if it is released.
    pub fn released(&self) -> Option<Fence> {
        self.highest().filter(|_| !self.is_unreleased())
    }

    /// If so, only its record can tell whether the lease is still held.
    pub fn is_unreleased(&self) -> bool {
        self.highest().is_some_and(|fence| !self.keys.contains(&(fence, Key::Released)))
    }
}

pub async fn list(datastore: &Datastore) -> Result<Listing> {
    let names = datastore.ask(datastore.records().children(LEASES)).await?;
    let keys = names.iter().filter_map(|name| Key::parse(name)).collect();
    Ok(Listing { keys, queue: Queue::parse(&names) })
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
