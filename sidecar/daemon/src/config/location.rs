//! The `replica` of a database, and the top-level keys that are its defaults.

use std::path::Path;
use std::time::Duration;

use base::{Context, Error, Result};
use store::{GcsLocation, Location, OTHER_BACK_ENDS, S3Location, Secret};

use super::section::Section;
use super::{expand_path, scalars};

const OTHER_BACK_ENDS_KEYS: [&str; 25] = [
    "account-name",
    "account-key",
    "sas-token",
    "host",
    "user",
    "password",
    "key-path",
    "host-key",
    "concurrent-writes",
    "webdav-url",
    "webdav-username",
    "webdav-password",
    "jwt",
    "seed",
    "creds",
    "nkey",
    "username",
    "token",
    "tls",
    "root-cas",
    "client-cert",
    "client-key",
    "max-reconnects",
    "reconnect-wait",
    "timeout",
];
/// Keys that promise encryption, which only S3 gives.
const ENCRYPTION_KEYS: [&str; 3] = ["sse-customer-key", "sse-customer-key-path", "sse-kms-key-id"];
const S3_KEYS: [&str; 5] = ["endpoint", "region", "storage-class", "part-size", "concurrency"];
/// Litestream 0.3's keys, and where each setting lives now.
const MOVED_KEYS: [(&str, &str); 4] = [
    ("retention", "snapshot.retention"),
    ("retention-check-interval", "snapshot.interval"),
    ("snapshot-interval", "snapshot.interval"),
    ("validation-interval", "validation.interval"),
];

/// Whether an argument names a replica, and not a database.
pub fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, _)| {
        !matches!(scheme, "" | "sqlite" | "sqlite3")
            && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    })
}

/// The place that a replica URL names.
pub fn replica_at(url: &str) -> Result<Location> {
    if !url.contains("://") {
        return Err(Error::usage(format!("replica url scheme required: {url}"))
            .with_hint("use s3://bucket/prefix, gs://bucket/prefix or file:///folder"));
    }
    Location::parse_replica(url)
}

fn unknown_type(name: &str) -> Error {
    Error::usage(if OTHER_BACK_ENDS.contains(&name) {
        format!("replica type {name:?} is not supported; only file, s3 and gs are")
    } else {
        format!("unknown replica type in config: {name:?}")
    })
}

/// The settings that a replica takes from the top level unless it has its own.
#[derive(Clone, Default)]
pub(super) struct Defaults {
    sync_interval: Option<Duration>,
    bucket: Option<String>,
    region: Option<String>,
    endpoint: Option<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    storage_class: Option<String>,
    sse_customer_algorithm: Option<String>,
    sse_customer_key: Option<String>,
    sse_kms_key_id: Option<String>,
    force_path_style: Option<bool>,
    skip_verify: Option<bool>,
    sign_payload: Option<bool>,
    require_content_md5: Option<bool>,
}

impl Defaults {
    pub fn read(section: &Section, above: &Self) -> Result<Self> {
        refuse_age(section)?;
        for key in OTHER_BACK_ENDS_KEYS.into_iter().filter(|key| section.has(key)) {
            section.warn(key, "has no effect on a file, s3 or gs replica");
        }
        // Nothing is staged on disk, recovery needs no permission, and that header is never sent.
        section.integer::<u64>("max-sync-ltx-files")?;
        section.flag("auto-recover")?;
        section.flag("sign-accept-encoding")?;
        let text =
            |key, above: &Option<String>| Ok::<_, Error>(section.text(key)?.or(above.clone()));
        let key_in_file = section.value("sse-customer-key-path", read_key)?;
        let sync_interval = section.interval("sync-interval", "sync interval")?;
        Ok(Self {
            sync_interval: sync_interval.or(above.sync_interval),
            bucket: text("bucket", &above.bucket)?,
            region: text("region", &above.region)?,
            endpoint: text("endpoint", &above.endpoint)?,
            access_key_id: text("access-key-id", &above.access_key_id)?,
            secret_access_key: text("secret-access-key", &above.secret_access_key)?,
            storage_class: text("storage-class", &above.storage_class)?,
            sse_customer_algorithm: text("sse-customer-algorithm", &above.sse_customer_algorithm)?,
            sse_customer_key: key_in_file.or(text("sse-customer-key", &above.sse_customer_key)?),
            sse_kms_key_id: text("sse-kms-key-id", &above.sse_kms_key_id)?,
            force_path_style: section.flag("force-path-style")?.or(above.force_path_style),
            skip_verify: section.flag("skip-verify")?.or(above.skip_verify),
            sign_payload: section.flag("sign-payload")?.or(above.sign_payload),
            require_content_md5: section.flag("require-content-md5")?.or(above.require_content_md5),
        })
    }

    /// A key beats what the URL's query says.
    fn apply(self, s3: &mut S3Location) {
        s3.region = self.region.or(s3.region.take());
        s3.endpoint = self.endpoint.or(s3.endpoint.take());
        if let (Some(id), Some(secret)) = (self.access_key_id, self.secret_access_key) {
            (s3.access_key_id, s3.secret_access_key) = (Some(id), Some(Secret(secret)));
        }
        s3.storage_class = self.storage_class.or(s3.storage_class.take());
        s3.sse_customer_algorithm =
            self.sse_customer_algorithm.or(s3.sse_customer_algorithm.take());
        s3.sse_customer_key = self.sse_customer_key.map(Secret).or(s3.sse_customer_key.take());
        s3.sse_kms_key_id = self.sse_kms_key_id.or(s3.sse_kms_key_id.take());
        s3.force_path_style = self.force_path_style.or(s3.force_path_style);
        s3.skip_verify = self.skip_verify.unwrap_or(s3.skip_verify);
        s3.sign_payload = self.sign_payload.or(s3.sign_payload);
        s3.require_content_md5 = self.require_content_md5.or(s3.require_content_md5);
    }
}

fn read_key(path: &str) -> Result<String> {
    let path = expand_path(Path::new(path))?;
    Ok(std::fs::read_to_string(&path).during(|| format!("read {}", path.display()))?.trim().into())
}

fn refuse_age(section: &Section) -> Result<()> {
    let age = section.section("age")?;
    match ["identities", "recipients"].into_iter().find(|key| age.has(key)) {
        Some(key) => Err(age.wrong(key, "age encryption is not supported; remove the setting")),
        None => Ok(()),
    }
}

/// Where the replica is, and its `sync-interval`.
pub(super) fn read(replica: &Section, above: &Defaults) -> Result<(Location, Option<Duration>)> {
    replica.text("name")?;
    for (key, now) in MOVED_KEYS.into_iter().filter(|(key, _)| replica.has(key)) {
        replica.warn(key, format!("has no effect on a replica; set {now} at the top level"));
    }
    let keys = Defaults::read(replica, above)?;
    let sync_interval = keys.sync_interval;
    let mut location = place(replica, keys.bucket.clone())?;
    if let Location::S3(s3) = &mut location {
        if keys.access_key_id.is_some() != keys.secret_access_key.is_some() {
            replica.warn("access-key-id", "it and secret-access-key count only if both are set");
        }
        keys.apply(s3);
        s3.part_size = replica.value("part-size", scalars::size)?.or(s3.part_size);
        s3.concurrency = replica.integer("concurrency")?.or(s3.concurrency);
    } else {
        if let Some(key) = ENCRYPTION_KEYS.into_iter().find(|key| replica.has(key)) {
            return Err(replica.wrong(key, "only an s3 replica can be encrypted this way"));
        }
        for key in S3_KEYS.into_iter().filter(|key| replica.has(key)) {
            replica.warn(key, format!("has no effect on a {} replica", location.backend().name()));
        }
    }
    location.validate().map_err(|error| replica.mistake(error))?;
    Ok((location, sync_interval))
}

fn place(replica: &Section, bucket: Option<String>) -> Result<Location> {
    let (kind, path) = (replica.text("type")?, replica.text("path")?);
    if let Some(path) = path.as_deref().filter(|path| is_url(path)) {
        let message = "replica path cannot be a url, please use the 'url' field instead";
        return Err(replica.mistake(format!("{message}: {path}")));
    }
    if let Some(url) = replica.text("url")? {
        let location = replica_at(&url).map_err(|error| replica.mistake(error))?;
        let name = location.backend().name();
        return match ["path", "bucket"].into_iter().find(|key| replica.has(key)) {
            Some(key) => {
                Err(replica.mistake(format!("cannot specify url & {key} for {name} replica")))
            }
            None => Ok(location),
        };
    }
    let kind = kind.as_deref().unwrap_or("file");
    let bucket =
        || bucket.ok_or_else(|| replica.mistake(format!("bucket required for {kind} replica")));
    let prefix = path.as_deref().unwrap_or_default().trim_matches('/').to_owned();
    match kind {
        "file" if replica.has("bucket") => {
            Err(replica.wrong("bucket", "a file replica has none; add `type: s3` or `type: gs`"))
        }
        "file" => {
            let missing = || replica.mistake("file replica path required");
            Ok(Location::folder(replica.path("path")?.ok_or_else(missing)?))
        }
        "s3" => {
            let s3 = S3Location { bucket: bucket()?, prefix, ..S3Location::default() };
            Ok(Location::S3(Box::new(s3)))
        }
        "gs" => Ok(Location::Gcs(GcsLocation { bucket: bucket()?, prefix, endpoint: None })),
        other => Err(replica.mistake(unknown_type(other))),
    }
}
