//! Where a store is, and how to reach it.

mod parse;
mod s3;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

pub use self::s3::{S3Location, Secret};
use base::clock::SystemClock;
use base::{Error, Result, printable};

use super::counted::counted;
use super::gcs::Gcs;
use super::s3::S3;
use super::{Backend, Folder, Patience, SharedStore, retrying};

/// What is escaped in a path or a query value.
pub(super) const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(FolderLocation),
    S3(Box<S3Location>),
    Gcs(GcsLocation),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FolderLocation {
    pub path: PathBuf,
    /// The database whose mode and owner the stored files copy.
    pub like: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GcsLocation {
    pub bucket: String,
    /// Without a trailing slash. Empty for the whole bucket.
    pub prefix: String,
    /// As spelled. Without one: `STORAGE_EMULATOR_HOST`, or else Google.
    pub endpoint: Option<String>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Service {
    backend: Backend,
    endpoint: Option<String>,
    region: Option<String>,
}

impl Location {
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self::Folder(FolderLocation { path: path.into(), like: None })
    }

    pub fn backend(&self) -> Backend {
        match self {
            Self::Folder(_) => Backend::File,
            Self::S3(_) => Backend::S3,
            Self::Gcs(_) => Backend::Gcs,
        }
    }

    /// What locations have in common if they are likely to be slow or down together.
    pub fn service(&self) -> Service {
        let (endpoint, region) = match self {
            Self::Folder(_) => (None, None),
            Self::S3(s3) => (s3.endpoint.clone(), s3.region.clone()),
            Self::Gcs(gcs) => (gcs.endpoint.clone(), None),
        };
        Service { backend: self.backend(), endpoint, region }
    }

    /// The location of a relative path beneath this one.
    pub fn join(&self, below: &str) -> Self {
        let mut joined = self.clone();
        match &mut joined {
            Self::Folder(folder) => folder.path.push(below.trim_matches('/')),
            Self::S3(s3) => {
                let root = if s3.prefix.starts_with('/') { "/" } else { "" };
                s3.prefix = format!("{root}{}", clean(&format!("{}/{below}", s3.prefix)));
            }
            Self::Gcs(gcs) => gcs.prefix = clean(&format!("{}/{below}", gcs.prefix)),
        }
        joined
    }

    /// Makes the files of a folder no more readable than `database`. A bucket has its own rules.
    pub fn like(mut self, database: impl AsRef<Path>) -> Self {
        if let Self::Folder(folder) = &mut self {
            folder.like = Some(database.as_ref().into());
        }
        self
    }

    /// Refuses settings that cannot work, and names them.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Folder(folder) if folder.path.as_os_str().is_empty() => {
                Err(Error::usage("file replica path required"))
            }
            Self::Folder(_) => Ok(()),
            Self::S3(s3) => s3.validate(),
            Self::Gcs(gcs) => {
                check_bucket(&gcs.bucket, Backend::Gcs)?;
                gcs.endpoint.as_deref().map(endpoint_url).transpose().map(drop)
            }
        }
    }

    /// A URL that parses back to this location, less its keys.
    pub fn url(&self) -> String {
        let escape = |bytes: &[u8]| percent_encode(bytes, ESCAPED).to_string();
        let (place, options) = match self {
            Self::Folder(folder) => {
                let path = std::path::absolute(&folder.path).unwrap_or(folder.path.clone());
                (format!("file://{}", escape(path.as_os_str().as_bytes())), vec![])
            }
            Self::S3(s3) => {
                (format!("s3://{}/{}", s3.bucket, escape(s3.prefix.as_bytes())), s3.options())
            }
            Self::Gcs(gcs) => (
                format!("gs://{}/{}", gcs.bucket, escape(gcs.prefix.as_bytes())),
                vec![("endpoint", gcs.endpoint.clone())],
            ),
        };
        let query: Vec<String> = options
            .into_iter()
            .filter_map(|(name, value)| {
                Some(format!("{name}={}", escape(value?.as_bytes()).replace("%3A", ":")))
            })
            .collect();
        if query.is_empty() { place } else { format!("{place}?{}", query.join("&")) }
    }

    /// Makes no request. Stores that are reached the same way share connections and credentials.
    ///
    /// A folder has no deadlines and no retries, whatever the patience.
    pub fn open(&self, patience: Patience) -> SharedStore {
        let remote = |store| retrying(counted(store), patience, SystemClock::shared());
        match self {
            Self::Folder(FolderLocation { path, like: None }) => {
                counted(Arc::new(Folder::new(path)))
            }
            Self::Folder(FolderLocation { path, like: Some(model) }) => {
                counted(Arc::new(Folder::new(path).like(model)))
            }
            Self::S3(s3) => remote(Arc::new(S3::new(s3, patience))),
            Self::Gcs(gcs) => remote(Arc::new(Gcs::new(gcs, patience))),
        }
    }
}

/// The path, or the bucket and prefix, safe to print.
impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&match self {
            Self::Folder(folder) => folder.path.to_string_lossy().into_owned(),
            Self::S3(s3) => format!("s3://{}/{}", s3.bucket, s3.prefix),
            Self::Gcs(gcs) => format!("gs://{}/{}", gcs.bucket, gcs.prefix),
        }))
    }
}

/// Resolves `.` and `..`, and drops leading, trailing and doubled slashes.
pub(super) fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

fn check_bucket(bucket: &str, backend: Backend) -> Result<()> {
    if bucket.is_empty() {
        return Err(Error::usage(format!("bucket required for {} replica", backend.name())));
    }
    let extra = if bucket.starts_with("arn:") { ".-_:/" } else { ".-_" };
    let allowed = |c: char| c.is_ascii_alphanumeric() || extra.contains(c);
    if bucket.starts_with('.') || !bucket.chars().all(allowed) {
        return Err(Error::usage(format!("invalid bucket name \"{}\"", printable(bucket))));
    }
    Ok(())
}

/// An endpoint as a URL. One with no scheme gets https.
pub(super) fn endpoint_url(spelled: &str) -> Result<url::Url> {
    if spelled.contains('@') {
        return Err(Error::usage("invalid endpoint: it must not hold a user name or a password"));
    }
    let scheme = if spelled.contains("://") { "" } else { "https://" };
    let invalid = |why: &dyn Display| {
        Error::usage(format!("invalid endpoint \"{}\": {why}", printable(spelled)))
    };
    let url = url::Url::parse(&format!("{scheme}{spelled}")).map_err(|error| invalid(&error))?;
    if !matches!(url.scheme(), "http" | "https") || url.query().or(url.fragment()).is_some() {
        return Err(invalid(&"expected http or https, a host, and perhaps a port and a path"));
    }
    Ok(url)
}

/// Whether a URL names this machine or a private network.
fn is_local(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Domain(name)) => {
            name == "localhost" || name.ends_with(".localhost") || name.ends_with(".local")
        }
        Some(url::Host::Ipv4(address)) => address.is_loopback() || address.is_private(),
        Some(url::Host::Ipv6(address)) => address.is_loopback() || address.is_unique_local(),
        None => false,
    }
}
