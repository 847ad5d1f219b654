//! Checking and tidying the names of buckets, endpoints and paths.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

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

/// On S3 and OSS Litestream puts a slash after the path, whatever the path is, and reads a URL with
/// no path as `.`.
pub fn flat_spellings(typed: Option<&str>, below: &str) -> Vec<OsString> {
    let path = match below {
        "" => typed.unwrap_or(".").into(),
        _ => go_join(typed.unwrap_or_default(), below),
    };
    let trimmed = path.trim_matches('/');
    let tidy = key_prefix(if trimmed == "." { "" } else { trimmed });
    vec![format!("{path}/").into(), format!("{trimmed}/").into(), tidy]
}

/// Where slashes at the ends of a path make no difference.
pub fn tidy_spelling(typed: Option<&str>, below: &str) -> Vec<OsString> {
    vec![key_prefix(&clean(&format!("{}/{below}", typed.unwrap_or_default())))]
}

/// What comes before the first slash, and the rest.
pub fn split_host(text: &str) -> (&str, &str) {
    text.split_at(text.find('/').unwrap_or(text.len()))
}

/// Reads `host[:port]`. An IPv6 address keeps its brackets.
pub fn host_and_port(text: &str, default_port: u16) -> Result<(String, u16)> {
    let url = Url::parse(&format!("tcp://{text}")).ok().filter(|_| !text.contains(['@', '/', '#']));
    let parts = |url: Url| Some((url.host_str()?.to_ascii_lowercase(), url.port()));
    // It is not repeated, since a password that lost its way may be part of it.
    let invalid =
        || Error::usage("invalid host: expected a name or an address, and perhaps a port");
    let (host, port) = url.and_then(parts).ok_or_else(invalid)?;
    Ok((host, port.unwrap_or(default_port)))
}

/// Refuses a key that would name another file than it seems to.
pub fn check_file_key(key: &str) -> Result<()> {
    if key.split_terminator('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Error::failed(format!("{} is not a key in the folder", printable(key))));
    }
    Ok(())
}

/// A shell leaves the tilde of `--replica=~/folder` alone.
pub fn absolute(text: &str) -> Result<PathBuf> {
    let path = match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(below), Some(home)) => home.join(below),
        _ => text.into(),
    };
    Ok(std::path::absolute(path)?.components().collect())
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

/// A region becomes part of a host name, so it must be safe there.
pub fn is_region(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}
