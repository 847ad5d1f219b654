//! The stores, against real servers, behind a faulty proxy, and against mocks of what providers do.

mod conformance;
mod credentials;
mod faults;
mod folder;
mod mock;
mod providers;

use bytes::Bytes;
use futures::{StreamExt, stream};
use store::{Chunks, Location, Patience, S3Location, Secret, SharedStore};

use crate::support::*;

const WHOLE: std::ops::Range<u64> = 0..u64::MAX;

/// Reaches the place with nothing from the environment of the test process.
pub fn locate(place: &Backend) -> Location {
    match place.kind {
        Kind::Folder => Location::parse(&place.url()),
        Kind::Gcs => Location::parse(&format!("{}?endpoint={}", place.url(), place.endpoint())),
        _ => Ok(Location::S3(Box::new(s3_settings(&place.url())))),
    }
    .unwrap()
}

fn s3_settings(url: &str) -> S3Location {
    let Location::S3(settings) = Location::parse(url).unwrap() else { panic!("{url}") };
    S3Location {
        access_key_id: Some(ACCESS_KEY.into()),
        secret_access_key: Some(Secret(SECRET_KEY.into())),
        ..*settings
    }
}

fn open_s3(settings: S3Location, patience: Patience) -> SharedStore {
    Location::S3(Box::new(settings)).open(patience)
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
