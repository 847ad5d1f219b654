//! The `replica` of a database, and the top-level keys that are its defaults.

use std::path::Path;
use std::time::Duration;

use base::{Context, Error, Result, Secret};
use store::{Backend, Keys, Location, Naming, Scope, Setting, Slot};

use super::paths::expand_path;
use super::section::Section;
use super::{keys, scalars};

/// Litestream 0.3's keys, and where each setting lives now.
const MOVED_KEYS: [(&str, &str); 2] = [
    ("retention-check-interval", "snapshot.interval"),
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
    if !is_url(url.trim()) {
        Location::refuse_bare_login(url)?;
        return Err(Error::usage(format!("replica url scheme required: {url}"))
            .with_hint("use s3://bucket/prefix, gs://bucket/prefix or file:///folder"));
    }
    Location::parse_replica(url)
}

/// Checks the replica keys of the top level, so that a mistake shows even if no replica uses them.
pub(super) fn check_defaults(top: &Section) -> Result<()> {
    top.text("bucket")?;
    read_common(top)?;
    Backend::ALL.iter().try_for_each(|&backend| apply(top, &mut blank(backend), Level::Top))
}

/// Where the replica is, and its `sync-interval`. Its keys beat the top level's, which beat its URL's.
pub(super) fn read(
    replica: &Section,
    top: &Section,
    top_keys: &Keys,
) -> Result<(Location, Option<Duration>)> {
    for (key, now) in MOVED_KEYS.into_iter().filter(|(key, _)| replica.has(key)) {
        replica.warn(key, format!("has no effect on a replica; set {now} at the top level"));
    }
    let sync_interval = read_common(replica)?.or(top.interval("sync-interval", "sync interval")?);
    let keys = keys::read(replica)?.or(top_keys);
    let mut location = place(replica, top)?.with_keys(keys);
    apply(top, &mut location, Level::Top)?;
    apply(replica, &mut location, Level::Replica)?;
    check_keys_apply(replica, top, &mut location)?;
    location.validate().map_err(|error| replica.mistake(error))?;
    Ok((location, sync_interval))
}

/// Reads the keys that belong to no back end, and returns `sync-interval`.
fn read_common(section: &Section) -> Result<Option<Duration>> {
    // Accepted and unused: we stage no file on disk, and always recover.
    section.integer::<u64>("max-sync-ltx-files")?;
    section.flag("auto-recover")?;
    section.interval("sync-interval", "sync interval")
}

fn place(replica: &Section, top: &Section) -> Result<Location> {
    let (kind, path) = (replica.text("type")?, replica.text("path")?.unwrap_or_default());
    if is_url(&path) {
        let message = "replica path cannot be a url, please use the 'url' field instead";
        return Err(replica.mistake(format!("{message}: {path}")));
    }
    if let Some(url) = replica.text("url")? {
        let location = replica_at(&url).map_err(|error| replica.mistake(error))?;
        let name = location.backend().name();
        if location.backend().capabilities().naming == Naming::Bucket {
            return Ok(location.or_bucket(bucket(replica, top, Naming::Bucket)?));
        }
        return match ["path", "bucket"].into_iter().find(|key| replica.has(key)) {
            Some(key) => {
                Err(replica.mistake(format!("cannot specify url & {key} for {name} replica")))
            }
            None => Ok(location),
        };
    }
    let backend = kind.as_deref().map_or(Ok(Backend::File), Location::backend_named);
    let backend = backend.map_err(|error| replica.mistake(error))?;
    match replica.text("bucket")? {
        _ if backend.capabilities().remote => {
            let bucket = bucket(replica, top, backend.capabilities().naming)?;
            Ok(Location::in_bucket(backend, bucket, &path))
        }
        Some(_) => {
            Err(replica.wrong("bucket", "a file replica has none; add `type: s3` or `type: gs`"))
        }
        None => Ok(Location::folder(replica.path("path")?.unwrap_or_default())),
    }
}

/// The replica's bucket, with a warning if it has a key that its type does not go by.
fn bucket(replica: &Section, top: &Section, naming: Naming) -> Result<String> {
    let bucket = replica.text("bucket")?.or(top.text("bucket")?);
    if naming == Naming::Path && replica.has("bucket") {
        replica.warn("bucket", "has no effect on this type of replica");
    } else if naming == Naming::Bucket && replica.has("path") {
        replica.warn("path", "has no effect on this type of replica; put it in the URL");
    }
    Ok(bucket.filter(|_| naming != Naming::Path).unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Top,
    Replica,
}

/// Gives the location each of its back end's settings that the section has.
fn apply(section: &Section, location: &mut Location, level: Level) -> Result<()> {
    fn set<T>(slot: &mut Option<T>, value: Option<T>) {
        *slot = value.or(slot.take());
    }
    for Setting { key, slot, scope, file_key, .. } in location.settings() {
        if scope == Scope::Url || (scope == Scope::Replica && level == Level::Top) {
            continue;
        }
        match slot {
            Slot::Text(slot) => set(slot, section.text(key)?),
            Slot::Flag(slot) => set(slot, section.flag(key)?),
            Slot::Bytes(slot) => set(slot, section.value(key, scalars::size)?),
            Slot::Count(slot) => set(slot, section.integer(key)?),
            Slot::Secret(slot) => {
                set(slot, section.text(key)?.map(Secret::new));
                set(slot, file_key.map_or(Ok(None), |key| section.value(key, read_secret))?);
            }
            Slot::File(slot) => set(slot, section.path(key)?),
            Slot::Files(slot) if section.has(key) => {
                *slot = section.values(key, |path| expand_path(Path::new(path)))?;
            }
            Slot::Files(_) => {}
            Slot::Unused => drop(section.text(key)?),
        }
    }
    Ok(())
}

fn read_secret(path: &str) -> Result<Secret> {
    // A key in base64 ends so, and is easily put where its path belongs.
    let shown = if path.ends_with('=') { "the file" } else { path };
    let text = std::fs::read_to_string(expand_path(Path::new(path))?);
    Ok(Secret::new(text.during(|| format!("read {shown}"))?.trim()))
}

/// Warns of the replica's keys that do nothing, and refuses those that promise encryption.
fn check_keys_apply(replica: &Section, top: &Section, location: &mut Location) -> Result<()> {
    let name = location.backend().name();
    let mut own = location.settings();
    own.retain(|setting| setting.scope != Scope::Url);
    let is_set = |key| replica.has(key) || top.has(key);
    for setting in &own {
        if let Some(other) = setting.needs.filter(|other| is_set(setting.key) && !is_set(other)) {
            replica.warn(setting.key, format!("it and {other} count only if both are set"));
        }
    }
    for &backend in Backend::ALL {
        for foreign in blank(backend).settings() {
            let is_foreign =
                foreign.scope != Scope::Url && own.iter().all(|setting| setting.key != foreign.key);
            let keys = [Some(foreign.key), foreign.file_key].into_iter().flatten();
            for key in keys.filter(|key| is_foreign && replica.has(key)) {
                if foreign.encrypts {
                    let reason = format!("only an {} replica can be encrypted", backend.name());
                    return Err(replica.wrong(key, reason + " this way"));
                }
                replica.warn(key, format!("has no effect on a {name} replica"));
            }
        }
    }
    Ok(())
}

fn blank(backend: Backend) -> Location {
    Location::in_bucket(backend, String::new(), "")
}
