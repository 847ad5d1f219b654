//! What a back end says about itself, and what it must implement beside [`Store`](crate::Store).

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use base::Result;

use crate::SharedStore;
use crate::names::{go_join, key_prefix, split_host};
use crate::retry::RetryPolicy;
use crate::setting::Setting;

pub struct Description {
    /// Litestream's replica type, which is also the scheme of a URL.
    pub name: &'static str,
    /// The same in swamp's records and arguments.
    pub swamp_name: &'static str,
    pub capabilities: Capabilities,
    pub variables: Variables,
}

/// How a back end behaves. Callers ask this, and never compare its name.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub layout: Layout,
    pub naming: Naming,
    /// Reached over a network. Otherwise it is a folder, whose path is a local path.
    pub remote: bool,
    /// A listing cannot miss both a key that is created during it and one deleted after that.
    pub lists_atomically: bool,
    /// A listing gives each object's stamp, and not the time of its upload.
    pub lists_stamps: bool,
    /// A killed writer leaves a file that no listing shows. It goes with any deletion beside it.
    pub leaves_temp_files: bool,
    /// Some servers list a folder that they may not read as an empty one. rclone does.
    pub may_hide_folders: bool,
    /// False where no server promises what a lease needs, so that there is nothing to find out.
    pub may_hold_leases: bool,
    /// How long to leave between two writes of one key, to stay within the provider's limit.
    pub rewrite_interval: Duration,
}

impl Capabilities {
    /// Those of a typical bucket.
    pub(crate) const BUCKET: Self = Self {
        layout: Layout::Nested,
        naming: Naming::BucketAndPath,
        remote: true,
        lists_atomically: true,
        lists_stamps: true,
        leaves_temp_files: false,
        may_hide_folders: false,
        may_hold_leases: true,
        rewrite_interval: Duration::ZERO,
    };

    /// Those of a server's files.
    pub(crate) const FILES: Self = Self {
        naming: Naming::Path,
        lists_atomically: false,
        lists_stamps: false,
        leaves_temp_files: true,
        may_hide_folders: true,
        ..Self::BUCKET
    };
}

/// Which keys of a config say where on a server a replica is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    BucketAndPath,
    Path,
    /// Litestream ignores `path`, so only a URL can name a place within the bucket.
    Bucket,
}

/// How Litestream names the folders of a replica's levels on a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `0000/` to `0009/`.
    Flat,
    /// `ltx/0/` to `ltx/9/`.
    Nested,
}

/// Environment variables. A name that ends in `*` stands for all that begin so.
pub struct Variables {
    /// All that the back end reads.
    pub read: &'static [&'static str],
    /// Those that can choose the service behind a bucket's name. None is a secret.
    pub routing: &'static [&'static str],
    /// Those that name a file.
    pub paths: &'static [&'static str],
}

/// The part of a location that every back end has.
pub(crate) struct Place<'a> {
    /// Empty where there are no buckets.
    pub bucket: &'a str,
    /// A folder's path, or what goes before every key in a bucket.
    pub root: &'a OsStr,
    /// The file whose mode and owner new files copy, on a back end that has such things.
    pub like: Option<&'a Path>,
}

/// Implemented by each back end's settings.
pub(crate) trait Driver {
    /// Every setting, for URLs and config files alike.
    fn settings(&mut self) -> Vec<Setting<'_>> {
        Vec::new()
    }

    /// The keys of the settings that `user:password@` in a URL stands for.
    fn login_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Splits what lies between a URL's `://`, or its login, and `?` into the bucket and the path as typed, and
    /// takes any setting that the host implies.
    fn split_url<'a>(&mut self, _scheme: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (bucket, path) = split_host(text);
        Ok((bucket.into(), path))
    }

    /// The start of a URL, up to its path and without a login, where that is more than the bucket.
    fn origin(&self, _bucket: &str) -> Option<String> {
        None
    }

    /// A config's `path`, as a URL would have it.
    fn configured_path(&self, path: &str) -> String {
        path.into()
    }

    /// The roots at which a replica may lie, with Litestream's first. `typed` is its `path`, or the
    /// path of its URL, which is `None` if not even a slash follows the bucket. `below` is the path of
    /// a database in a `dir`, or empty.
    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        let path = go_join(typed.unwrap_or_default(), below);
        vec![key_prefix(&path), key_prefix(path.trim_start_matches('/'))]
    }

    /// Refuses settings that cannot work, and names them.
    fn validate(&self, bucket: &str) -> Result<()>;

    /// Makes no request. The store attempts each operation once; `policy` is for the steps of a
    /// streamed upload, which cannot be repeated as a whole.
    fn open(&self, place: Place, policy: RetryPolicy) -> SharedStore;
}
