//! Checking and tidying the names of buckets, endpoints and paths.

use std::ffi::OsString;
use std::fmt::Display;

use base::{Error, Result, printable};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use url::{Host, Url};

/// What is escaped in a path or a query value.
pub const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// Resolves `.` and `..`, and drops leading, trailing and doubled slashes.
pub fn clean(path: &str) -> String {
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

/// Go's `path.Join`: as [`clean`], but a leading slash stays.
pub fn go_join(path: &str, below: &str) -> String {
    let slash = if path.starts_with('/') { "/" } else { "" };
    format!("{slash}{}", clean(&format!("{path}/{below}")))
}

/// What goes before the keys under a path.
pub fn key_prefix(path: &str) -> OsString {
    if path.is_empty() || path.ends_with('/') { path.into() } else { format!("{path}/").into() }
}

/// `extra` is the characters that the name may hold beside letters and digits.
pub fn check_bucket(bucket: &str, extra: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || extra.contains(c);
    if bucket.starts_with('.') || !bucket.chars().all(allowed) {
        return Err(Error::usage(format!("invalid bucket name \"{}\"", printable(bucket))));
    }
    Ok(())
}

/// An endpoint as a URL. One with no scheme gets https.
pub fn endpoint_url(spelled: &str) -> Result<Url> {
    if spelled.contains('@') {
        return Err(Error::usage("invalid endpoint: it must not hold a user name or a password"));
    }
    let scheme = if spelled.contains("://") { "" } else { "https://" };
    let invalid = |why: &dyn Display| {
        Error::usage(format!("invalid endpoint \"{}\": {why}", printable(spelled)))
    };
    let url = Url::parse(&format!("{scheme}{spelled}")).map_err(|error| invalid(&error))?;
    if !matches!(url.scheme(), "http" | "https") || url.query().or(url.fragment()).is_some() {
        return Err(invalid(&"expected http or https, a host, and perhaps a port and a path"));
    }
    Ok(url)
}

/// Whether a URL names this machine or a private network.
pub fn is_private(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => {
            name == "localhost" || name.ends_with(".localhost") || name.ends_with(".local")
        }
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_private(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address.is_unique_local(),
        None => false,
    }
}
