//! The `litestream.yml` of a supervised sidecar, in the form that swamp writes and its tools read.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Error, Result};
use daemon::config::{Config, Replication, Variables};
use datastore::Fence;
use serde_json::{Value, json};
use store::{Location, Naming, Scope, Slot};

/// Where a lineage's replica lies beneath its datastore.
pub fn replica_of(datastore: &Location, lineage: Fence) -> Location {
    datastore.join(&below(lineage))
}

/// The inverse of [`replica_of`].
pub fn datastore_of(replica: &Location, lineage: Fence) -> Result<Location> {
    let path = replica_path(replica);
    let above = path.strip_suffix(&below(lineage));
    let Some(above) = above.filter(|above| above.is_empty() || above.ends_with('/')) else {
        return Err(Error::failed(format!("{replica} is not the replica of lineage {lineage}")));
    };
    Ok(replica.with_path(Path::new(above).components().collect::<PathBuf>()))
}

fn below(lineage: Fence) -> String {
    format!("_litestream/{}", lineage.padded())
}

/// swamp's `replicaPath`.
pub fn replica_path(replica: &Location) -> String {
    replica.path().display().to_string()
}

/// The text of the config. It holds no credential.
pub fn text(
    db: &Path,
    socket: &Path,
    replica: &Location,
    snapshot_interval: Option<Duration>,
) -> String {
    let mut keys = vec![("path", json!(replica_path(replica)))];
    if replica.local_path().is_none() {
        keys.push(("bucket", json!(replica.bucket())));
    }
    let mut spelled_out = replica.clone();
    if replica.text("endpoint").is_some() {
        for setting in spelled_out.settings() {
            match (setting.key, setting.slot) {
                // swamp writes this default out.
                ("force-path-style", Slot::Flag(value)) => *value = value.or(Some(true)),
                // The config has no key for it, so only a URL can name this replica.
                ("endpoint", _) if setting.scope == Scope::Url => keys.clear(),
                _ => {}
            }
        }
    }
    match keys.is_empty() || replica.backend().capabilities().naming != Naming::BucketAndPath {
        true => keys = vec![("url", json!(replica.url()))],
        false => keys.extend(spelled_out.public_settings()),
    }
    let quoted = |path: &Path| Value::from(path.to_string_lossy());
    let minutes = snapshot_interval.map(|interval| interval.as_secs() / 60);
    let snapshot = minutes.map(|it| format!("snapshot:\n  interval: {it}m\n")).unwrap_or_default();
    let mut text = format!(
        "socket:\n  enabled: true\n  path: {}\nlogging:\n  level: warn\n{snapshot}\
         dbs:\n  - path: {}\n    replica:\n      type: {}\n",
        quoted(socket),
        quoted(db),
        replica.backend().name(),
    );
    for (key, value) in keys {
        text += &format!("      {key}: {value}\n");
    }
    text
}

/// The one database of the config at `path`.
pub fn load(path: &Path) -> Result<Replication> {
    only_database(Config::load(path, Variables::Keep)?)
}

pub fn parse(text: &str) -> Result<Replication> {
    only_database(Config::parse(text.as_bytes(), Variables::Keep)?)
}

/// Whether the config at `path`, which swamp may have written, leads where `wanted` does, and has
/// the snapshot interval if one is given.
pub fn agrees(path: &Path, wanted: &str, snapshot_interval: Option<Duration>) -> bool {
    let place = |Replication { location, settings, .. }| {
        (location.url(), snapshot_interval.and(settings.maintenance).map(|it| it.snapshot_interval))
    };
    std::fs::read(path).is_ok_and(|text| text == wanted.as_bytes())
        || load(path).is_ok_and(|running| Ok(place(running)) == parse(wanted).map(place))
}

fn only_database(config: Config) -> Result<Replication> {
    let database = config.entries.first().and_then(|entry| entry.database());
    database
        .ok_or_else(|| Error::failed("the sidecar's config names no database"))?
        .replication(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_for(url: &str) -> (Location, String) {
        let datastore = Location::parse(url).unwrap();
        let replica = replica_of(&datastore, 7.try_into().unwrap());
        (datastore, text(Path::new("/data/commits.db"), Path::new("/p/ls.sock"), &replica, None))
    }

    #[test]
    fn the_text_is_swamps() {
        let expected = r#"socket:
  enabled: true
  path: "/p/ls.sock"
logging:
  level: warn
dbs:
  - path: "/data/commits.db"
    replica:
      type: s3
      path: "team/ds/_litestream/000000000007"
      bucket: "acme"
      region: "us-east-1"
      endpoint: "http://localhost:9000"
      force-path-style: true
"#;
        let (_, text) =
            config_for("s3://acme/team/ds?endpoint=http://localhost:9000&region=us-east-1");
        assert_eq!(text, expected);
    }

    #[test]
    fn a_sidecar_finds_its_datastore_again_in_the_config() {
        for url in [
            "/srv/d é \"$HOME\" #x: y",
            "s3://acme",
            "s3://acme/a/b?endpoint=http://localhost:1&forcePathStyle=false&partSize=6000000",
            "gs://acme/ds",
            "abs://account@acme/ds?endpoint=http://localhost:3/account",
            "sftp://me@nas:2222/srv/ds?keyPath=/keys/id",
            "sftp://me@nas/~/ds",
            "gs://acme/d%20s?endpoint=http://localhost:2",
        ] {
            let (datastore, text) = config_for(url);
            let config = Config::parse(text.as_bytes(), Variables::Keep).unwrap();
            assert_eq!(config.warnings, [""; 0]);
            let replica = only_database(config).unwrap().location;
            let found = datastore_of(&replica, 7.try_into().unwrap()).unwrap();
            assert_eq!(found.url(), datastore.url());
            assert!(datastore_of(&replica, Fence::FIRST).is_err());
        }
    }
}
