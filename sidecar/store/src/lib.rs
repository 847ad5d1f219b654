//! A folder or a bucket prefix, behind one narrow trait.
//!
//! A [`Location`] opens a [`Store`]. The back ends make one attempt at each request; deadlines,
//! retries, metrics and injected faults are layers around them.
//!
//! A back end is a folder of this crate and a line of the list below. Its `mod.rs` has a
//! `DESCRIPTION`, a `Settings` type that implements `Driver`, and a type that implements [`Store`].

// A build that leaves back ends out has no use for some of what they share.
#![cfg_attr(
    not(all(
        feature = "azure",
        feature = "nats",
        feature = "oss",
        feature = "sftp",
        feature = "webdav"
    )),
    allow(dead_code)
)]

#[cfg(feature = "azure")]
mod azure;
mod backend;
mod cache;
mod carrier;
mod connections;
mod copy;
mod counted;
pub mod create_only;
mod failure;
mod faulty;
mod fetched;
mod folder;
mod gcs;
mod http;
mod keyed;
mod layer;
mod limited;
mod link;
mod location;
mod memory;
mod names;
#[cfg(feature = "nats")]
mod nats;
mod objects;
#[cfg(feature = "oss")]
mod oss;
mod resend;
#[cfg(any(feature = "azure", feature = "oss"))]
mod rest;
mod retry;
mod s3;
mod setting;
#[cfg(feature = "sftp")]
mod sftp;
mod spares;
mod spellings;
#[cfg(test)]
mod tests;
mod tls;
mod tree;
mod warden;
#[cfg(feature = "webdav")]
mod webdav;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::Result;
use bytes::Bytes;
pub use encryption::{self, Keys};
use futures::stream::BoxStream;
use jiff::Timestamp;

use self::backend::Driver;
pub use self::backend::{Capabilities, Description, Layout, Naming};
pub use self::carrier::Carrier;
pub use self::connections::Connections;
pub use self::copy::ranges_of;
use self::create_only::CreateOnly;
pub use self::faulty::{Fault, faulty};
pub use self::fetched::with_fetched;
pub use self::folder::Folder;
pub use self::http::{NETWORK_VARIABLES, client_builder};
pub use self::layer::{Call, Operation};
pub use self::limited::{Limits, STREAMS_MAX};
pub use self::location::{Location, Service};
pub use self::memory::Memory;
pub use self::resend::{Sent, put_noting_doubt};
pub use self::retry::{RetryPolicy, retrying};
pub use self::setting::{Scope, Setting, Slot};
pub use self::warden::{Warden, guarded};

/// Makes the enums that have a variant for each back end. One that a build may leave out names its
/// cargo feature, and the schemes of its URLs.
macro_rules! backends {
    ($($name:ident in $module:ident $(if $feature:literal for $schemes:expr)?,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Backend { $($(#[cfg(feature = $feature)])? $name),+ }

        /// The cargo features, whether this build has them or not.
        const FEATURES: &[(&str, &[&str])] = &[$($(($feature, &$schemes),)?)+];

        impl Backend {
            pub const ALL: &[Self] = &[$($(#[cfg(feature = $feature)])? Self::$name),+];

            pub fn description(self) -> &'static Description {
                match self {
                    $($(#[cfg(feature = $feature)])? Self::$name => &$module::DESCRIPTION),+
                }
            }

            pub fn name(self) -> &'static str {
                self.description().name
            }

            pub fn capabilities(self) -> Capabilities {
                self.description().capabilities
            }

            fn default_settings(self) -> Settings {
                match self {
                    $($(#[cfg(feature = $feature)])? Self::$name => Settings::$name(Box::default())),+
                }
            }
        }

        #[derive(Clone, Debug, PartialEq, Eq)]
        enum Settings { $($(#[cfg(feature = $feature)])? $name(Box<$module::Settings>)),+ }

        impl Settings {
            fn backend(&self) -> Backend {
                match self { $($(#[cfg(feature = $feature)])? Self::$name(_) => Backend::$name),+ }
            }

            fn driver(&self) -> &dyn Driver {
                match self { $($(#[cfg(feature = $feature)])? Self::$name(it) => &**it),+ }
            }

            fn driver_mut(&mut self) -> &mut dyn Driver {
                match self { $($(#[cfg(feature = $feature)])? Self::$name(it) => &mut **it),+ }
            }
        }
    };
}

backends! {
    File in folder,
    S3 in s3,
    Gcs in gcs,
    Azure in azure if "azure" for ["abs"],
    Sftp in sftp if "sftp" for ["sftp"],
    WebDav in webdav if "webdav" for ["webdav", "webdavs"],
    Nats in nats if "nats" for ["nats"],
    Oss in oss if "oss" for ["oss"],
}

pub type SharedStore = Arc<dyn Store>;

/// The content of a large object. An error from it abandons the upload.
pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// An object, as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub size: u64,
    /// Its stamp where the back end [lists those](Capabilities::lists_stamps), else the upload's time.
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// Leave an existing object alone, and answer [`Written::Exists`].
    pub create_only: bool,
    /// The time of the content: the file's mtime, or the object's `litestream-timestamp` metadata.
    pub stamp: Option<Timestamp>,
    pub pace: Pace,
    /// The most that streamed content can come to, if known. It decides the size of the parts.
    pub bytes_max: Option<u64>,
}

/// How many parts of a multipart upload are sent at once. Each is in memory until it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Several parts at once.
    Fast,
    /// One part at a time.
    Frugal,
}

impl Put {
    pub const CREATE: Self =
        Self { create_only: true, stamp: None, pace: Pace::Fast, bytes_max: None };
    pub const OVERWRITE: Self = Self { create_only: false, ..Self::CREATE };
}

/// The known outcomes of a write. After an error the outcome is unknown: it may still land.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Written {
    Stored,
    /// The key was taken, perhaps by an earlier attempt of this same write.
    Exists,
}

/// Keys are relative to the store's folder or prefix, with `/` between their parts.
///
/// An object is visible only when whole, and durable when its write returns. Only a missing key is
/// `None`: a missing bucket or a denied request is an error.
#[async_trait]
pub trait Store: Send + Sync {
    fn backend(&self) -> Backend;

    fn capabilities(&self) -> Capabilities {
        self.backend().capabilities()
    }

    /// What content is [encrypted](encryption) with. A store that wraps another must pass them on.
    fn keys(&self) -> &Keys {
        Keys::none()
    }

    /// False once the provider is known to lack create-only writes. They then overwrite. A store that
    /// looks for the name itself says true, and only [`create_only::require`] refuses it.
    fn has_create_only(&self) -> bool {
        true
    }

    /// For [`create_only`]. `None` where there is nothing to find out.
    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        Ok(None)
    }

    /// Every object under `prefix`, which is empty or ends in `/`, sorted by key.
    async fn list(&self, prefix: &str) -> Result<Vec<Entry>>;

    /// The sorted names directly under `prefix`. Those that have keys beneath them end in `/`.
    async fn children(&self, prefix: &str) -> Result<Vec<String>>;

    /// The bytes of an object in `range`: fewer, or none, where the object ends sooner.
    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>>;

    /// The stamp of an object, or the time of its upload if it has none.
    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>>;

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written>;

    /// As [`Self::put`], with no second attempt: after a success, nothing of it can still land.
    async fn put_once(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.put(key, content, how).await
    }

    /// Writes an object of unknown length in bounded memory.
    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written>;

    /// Copies an object and its stamp without downloading it. A missing source is `Kind::NotFound`.
    /// Copying an object that has no stamp onto itself renews its time.
    async fn copy(&self, from: &Entry, to: &str) -> Result<()>;

    /// Deletes objects in no particular order. A missing one is no error.
    async fn delete(&self, keys: &[String]) -> Result<()>;
}

/// The part of `content` that lies in `range`.
fn clip(content: &Bytes, range: &Range<u64>) -> Bytes {
    let end = range.end.min(content.len() as u64);
    content.slice(range.start.min(end) as usize..end as usize)
}

/// An environment variable that is set and not empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
