//! The stores, against real servers, behind a faulty proxy, and against mocks of what providers do.

mod conformance;
mod create_only;
mod credentials;
mod faults;
mod folder;
mod google;
mod mock;
mod network;
mod providers;
mod secrets;
mod spellings;

use base::Secret;
use bytes::Bytes;
use futures::{StreamExt, stream};
use store::{Chunks, Location, Slot};

use crate::support::*;

const WHOLE: std::ops::Range<u64> = 0..u64::MAX;

/// Reaches the place with nothing from the environment of the test process.
pub fn locate(place: &Backend) -> Location {
    match place.kind {
        Kind::Folder => Location::parse(&place.url()).unwrap(),
        Kind::Gcs => gcs(&place.url(), &place.endpoint()),
        _ => s3_as(&place.url(), &place.env()[0].1, &place.env()[1].1),
    }
}

fn gcs(url: &str, endpoint: &str) -> Location {
    Location::parse(&format!("{url}?endpoint={endpoint}")).unwrap()
}

fn s3(url: &str) -> Location {
    s3_as(url, ACCESS_KEY, SECRET_KEY)
}

fn s3_as(url: &str, id: &str, secret: &str) -> Location {
    let mut location = Location::parse(url).unwrap();
    for setting in location.settings() {
        match (setting.key, setting.slot) {
            ("access-key-id", Slot::Text(slot)) => *slot = Some(id.into()),
            ("secret-access-key", Slot::Secret(slot)) => *slot = Some(Secret::new(secret)),
            _ => {}
        }
    }
    location
}

fn noise(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

/// In pieces that divide no part size.
fn chunks(content: &Bytes) -> Chunks {
    let pieces: Vec<_> =
        content.chunks(700_001).map(|piece| Ok(content.slice_ref(piece))).collect();
    stream::iter(pieces).boxed()
}
