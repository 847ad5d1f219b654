//! Reading a [`Location`] from a URL or a path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use base::{Error, Result, printable};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{GcsLocation, Location, S3Location, Secret, clean, endpoint_url, is_local};
use crate::OTHER_BACK_ENDS;

const FORMS: &str = "use s3://bucket/prefix, gs://bucket/prefix, file:///folder or a folder's path";

/// What Litestream escapes in the path of a `file://` URL, and then uses without decoding.
const ESCAPED_BY_LITESTREAM: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'^').add(b'{').add(b'|').add(b'}');

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Datastore,
    Litestream,
}

impl Location {
    /// Reads the URL or the folder of a datastore.
    pub fn parse(text: &str) -> Result<Self> {
        let location = parse(text, Dialect::Datastore)?;
        location.validate().map(|()| location)
    }

    /// Reads a replica URL so that it names the objects that it names for Litestream. A config
    /// may still add to it, so it is not yet validated.
    pub fn parse_replica(text: &str) -> Result<Self> {
        parse(text, Dialect::Litestream)
    }
}

fn parse(text: &str, dialect: Dialect) -> Result<Location> {
    let is_scheme = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    let Some((scheme, rest)) = text.trim().split_once("://").filter(|(word, _)| is_scheme(word))
    else {
        return plain_folder(text);
    };
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    match scheme.to_ascii_lowercase().as_str() {
        "file" => file(place, dialect),
        "s3" => s3(place, query, dialect).map(|s3| Location::S3(Box::new(s3))),
        "gs" => gcs(place, query, dialect).map(Location::Gcs),
        known if OTHER_BACK_ENDS.contains(&known) => {
            Err(Error::usage(format!("replica type \"{known}\" is not supported")).with_hint(FORMS))
        }
        other => {
            Err(Error::usage(format!("unknown replica type in config: \"{other}\""))
                .with_hint(FORMS))
        }
    }
}

fn plain_folder(text: &str) -> Result<Location> {
    if text.is_empty() {
        return Err(Error::usage("the replica URL is empty").with_hint(FORMS));
    }
    // A mistyped URL must not quietly become a local folder.
    if let Some((scheme, _)) = text.trim().to_ascii_lowercase().split_once([':', '/'])
        && (text.contains(':') || text.contains("//"))
        && matches!(scheme, "s3" | "gs" | "gcs" | "file" | "http" | "https")
    {
        return Err(Error::usage(format!("invalid replica URL: \"{scheme}\" needs :// after it"))
            .with_hint("put ./ before the path if it does name a folder"));
    }
    // A shell leaves the tilde of `--replica=~/folder` alone.
    let path = match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(below), Some(home)) => home.join(below),
        _ => text.into(),
    };
    Ok(Location::folder(std::path::absolute(path)?.components().collect::<PathBuf>()))
}

fn file(place: &str, dialect: Dialect) -> Result<Location> {
    if place.is_empty() {
        return Err(Error::usage("file replica path required").with_hint(FORMS));
    }
    if dialect == Dialect::Datastore && place.starts_with(['.', '~']) {
        return Err(Error::usage("a file:// URL holds an absolute path")
            .with_hint("give a relative folder as a plain path"));
    }
    let decode = |path: &str| {
        PathBuf::from(OsStr::from_bytes(&percent_decode_str(path).collect::<Vec<u8>>()))
    };
    if dialect == Dialect::Datastore {
        // As in a plain path, `..` is the system's to resolve: it may follow a symlink.
        return Ok(Location::folder(
            decode(&format!("/{place}")).components().collect::<PathBuf>(),
        ));
    }
    let path = format!("/{}", clean(place));
    let litestreams = utf8_percent_encode(&path, ESCAPED_BY_LITESTREAM).to_string();
    if litestreams.contains('%') && Path::new(&litestreams).is_dir() {
        return Ok(Location::folder(litestreams));
    }
    Ok(Location::folder(decode(&path)))
}

/// The host, and the decoded and cleaned path.
fn host_and_prefix(place: &str) -> Result<(&str, String)> {
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    if place.split_once('@').is_some_and(|(user, _)| host.contains('@') || user.contains(':')) {
        return Err(Error::usage("a replica URL must not hold credentials")
            .with_hint("give them in the environment or in the config file"));
    }
    let path = percent_decode_str(path).decode_utf8();
    Ok((host, clean(&path.map_err(|_| Error::usage("the path of the replica URL is not UTF-8"))?)))
}

fn gcs(place: &str, query: &str, dialect: Dialect) -> Result<GcsLocation> {
    let (bucket, prefix) = host_and_prefix(place)?;
    let mut gcs = GcsLocation { bucket: bucket.into(), prefix, endpoint: None };
    for parameter in parameters(query) {
        match parameter.folded_name().as_str() {
            "endpoint" => gcs.endpoint = Some(parameter.endpoint()?),
            _ => parameter.unknown(dialect)?,
        }
    }
    Ok(gcs)
}

fn s3(place: &str, query: &str, dialect: Dialect) -> Result<S3Location> {
    let mut s3 = if place.starts_with("arn:") {
        access_point(place)?
    } else {
        let (host, prefix) = host_and_prefix(place)?;
        S3Location { prefix, ..s3_host(host) }
    };
    s3.bare_root = dialect == Dialect::Datastore;
    if dialect == Dialect::Litestream && !place.contains('/') {
        s3.prefix = ".".into();
    }
    for parameter in parameters(query) {
        let text = || Some(parameter.value.clone());
        match parameter.folded_name().as_str() {
            "endpoint" => s3.endpoint = Some(parameter.endpoint()?),
            "region" => s3.region = text(),
            "forcepathstyle" => s3.force_path_style = Some(parameter.flag()?),
            "skipverify" => s3.skip_verify = parameter.flag()?,
            "signpayload" => s3.sign_payload = Some(parameter.flag()?),
            "requirecontentmd5" => s3.require_content_md5 = Some(parameter.flag()?),
            "storageclass" => s3.storage_class = text(),
            "partsize" => s3.part_size = Some(parameter.number()?),
            "concurrency" => s3.concurrency = Some(parameter.number()?),
            "ssecustomeralgorithm" => s3.sse_customer_algorithm = text(),
            // Base64 has no spaces: these were plus signs that nobody escaped.
            "ssecustomerkey" => {
                s3.sse_customer_key = Some(Secret(parameter.value.replace(' ', "+")))
            }
            "ssekmskeyid" => s3.sse_kms_key_id = text(),
            // That header is never sent, and the key's MD5 is computed.
            "signacceptencoding" | "ssecustomerkeymd5" => {}
            _ => parameter.unknown(dialect)?,
        }
    }
    Ok(s3)
}

fn access_point(place: &str) -> Result<S3Location> {
    let invalid = || Error::usage("expected s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/PATH");
    let (owner, rest) = place.split_once(":accesspoint/").ok_or_else(invalid)?;
    let (name, prefix) = host_and_prefix(rest)?;
    let region = owner.split(':').nth(3).filter(|region| !region.is_empty() && !name.is_empty());
    Ok(S3Location {
        bucket: format!("{owner}:accesspoint/{name}"),
        prefix,
        region: Some(region.ok_or_else(invalid)?.into()),
        ..S3Location::default()
    })
}

/// The bucket, and the endpoint and region of a host that spells them out.
fn s3_host(host: &str) -> S3Location {
    let at = |bucket: &str, endpoint: Option<String>, region: Option<&str>| S3Location {
        bucket: bucket.into(),
        endpoint,
        region: region.map(String::from),
        ..S3Location::default()
    };
    let hosted = |bucket: &str, region| {
        at(bucket, Some(format!("https://{}", &host[bucket.len() + 1..])), region)
    };
    let before = |suffix, separator| {
        host.strip_suffix(suffix)?.rsplit_once(separator).filter(|(_, region)| !region.is_empty())
    };
    if let Some(bucket) = host.strip_suffix(".s3.amazonaws.com") {
        at(bucket, None, None)
    } else if let Some((bucket, region)) = before(".amazonaws.com", ".s3.") {
        at(bucket, None, region.rsplit('.').find(|label| !label.is_empty()))
    } else if let Some(bucket) = host.strip_suffix(".s3.filebase.com") {
        hosted(bucket, None)
    } else if let Some((bucket, region)) = before(".digitaloceanspaces.com", ".")
        .or_else(|| before(".backblazeb2.com", ".s3."))
        .or_else(|| before(".scw.cloud", ".s3."))
    {
        hosted(bucket, Some(region))
    } else if let Some((bucket, server)) = host.split_once('.')
        && server.contains(':')
        && !server.contains(".com")
        && host.parse::<std::net::SocketAddr>().is_err()
    {
        at(bucket, Some(format!("http://{server}")), Some("us-east-1"))
    } else {
        at(host, None, None)
    }
}

struct Parameter {
    name: String,
    value: String,
}

/// An empty value, which is what an unset variable leaves, counts as no parameter.
fn parameters(query: &str) -> impl Iterator<Item = Parameter> {
    url::form_urlencoded::parse(query.as_bytes())
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| Parameter { name: name.into(), value: value.into() })
}

impl Parameter {
    /// The same for the camel, kebab and snake spellings.
    fn folded_name(&self) -> String {
        self.name.replace(['-', '_'], "").to_ascii_lowercase()
    }

    fn invalid(&self, expected: &str) -> Error {
        let Self { name, value } = self;
        Error::usage(printable(&format!("{name}: must be {expected} (got \"{value}\")")))
    }

    fn flag(&self) -> Result<bool> {
        match self.value.to_ascii_lowercase().as_str() {
            "true" | "t" | "1" | "yes" => Ok(true),
            "false" | "f" | "0" | "no" => Ok(false),
            _ => Err(self.invalid("true or false")),
        }
    }

    fn number<N: FromStr>(&self) -> Result<N> {
        self.value.parse().map_err(|_| self.invalid("a whole number"))
    }

    /// In a URL, a local endpoint with no scheme is plain http.
    fn endpoint(&self) -> Result<String> {
        let plain = is_local(&endpoint_url(&self.value)?) && !self.value.contains("://");
        Ok(if plain { format!("http://{}", self.value) } else { self.value.clone() })
    }

    /// A misspelt `endpoint` would reach another service. Litestream's URLs have to keep working.
    fn unknown(&self, dialect: Dialect) -> Result<()> {
        let message = format!("unknown parameter \"{}\" in the replica URL", printable(&self.name));
        match dialect {
            Dialect::Datastore => return Err(Error::usage(message)),
            Dialect::Litestream => tracing::warn!("{message}"),
        }
        Ok(())
    }
}
