//! The stores, against real servers, behind a faulty proxy, and against mocks of what providers do.

mod azure;
mod conformance;
mod create_only;
mod credentials;
mod faults;
mod folder;
mod google;
mod mock;
mod nats;
mod network;
mod other_stores;
mod providers;
mod secrets;
mod sftp;
mod spellings;
mod urls;
mod webdav;

use bytes::Bytes;
use futures::{StreamExt, stream};
use store::{Chunks, Location};
use testkit::servers;

use crate::support::*;

const WHOLE: std::ops::Range<u64> = 0..u64::MAX;

/// Reaches the place with nothing from the environment of the test process.
pub fn locate(place: &Backend) -> Location {
    match place.kind {
        Kind::Folder => Location::parse(&place.url()).unwrap(),
        Kind::Gcs => gcs(&place.url(), &place.endpoint()),
        Kind::Azure => with(&place.url(), "account-key", servers::AZURE_KEY),
        Kind::Sftp | Kind::RcloneSftp => with(&place.url(), "host-key", &public_key("ed25519")),
        Kind::WebDav | Kind::Apache | Kind::Nats => Location::parse(&place.url()).unwrap(),
        _ => s3_as(&place.url(), &place.env()[0].1, &place.env()[1].1),
    }
}

fn with(url: &str, key: &str, value: &str) -> Location {
    let mut location = Location::parse(url).unwrap();
    location.set(key, value).unwrap();
    location
}

fn public_key(name: &str) -> String {
    std::fs::read_to_string(servers::ssh_keys().join(format!("{name}.pub"))).unwrap().trim().into()
}

fn gcs(url: &str, endpoint: &str) -> Location {
    Location::parse(&format!("{url}?endpoint={endpoint}")).unwrap()
}

fn s3(url: &str) -> Location {
    s3_as(url, ACCESS_KEY, SECRET_KEY)
}

fn s3_as(url: &str, id: &str, secret: &str) -> Location {
    let mut location = with(url, "access-key-id", id);
    location.set("secret-access-key", secret).unwrap();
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
