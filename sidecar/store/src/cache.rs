//! Sharing clients and connection pools: one for each key, for as long as any store uses it.

use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::{Handle, Id};

/// A connection dies with the runtime that drives it, so runtimes share nothing.
type Slot<K, V> = (Option<Id>, K, Weak<V>);

pub struct WeakCache<K, V>(Mutex<Vec<Slot<K, V>>>);

impl<K: PartialEq, V> WeakCache<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get(&self, key: K, make: impl FnOnce(&K) -> V) -> Arc<V> {
        let runtime = Handle::try_current().ok().map(|handle| handle.id());
        let mut slots = self.0.lock().unwrap();
        slots.retain(|(_, _, value)| value.strong_count() > 0);
        let slot = slots.iter().find(|(owner, known, _)| *owner == runtime && *known == key);
        slot.and_then(|(_, _, value)| value.upgrade()).unwrap_or_else(|| {
            let value = Arc::new(make(&key));
            slots.push((runtime, key, Arc::downgrade(&value)));
            value
        })
    }
}
