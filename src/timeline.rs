//! `--replica` for the commands that read a history, of a plain replica or of a datastore.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base::{Error, Result};
use daemon::config::{Config, Replication, is_url, replica_at};
use engine::generations::{GenerationTimeline, are_newest};
use jiff::Timestamp;
use replica::timeline::{self, Found, Plain, Timeline, Wanted};
use replica::{Listed, Replica};
use store::{Location, RetryPolicy};

use crate::checkout::REPLICA_VAR;
use crate::cli::{ConfigArgs, explain_empty};
use crate::{datastore_history, output};

pub const POINT_HELP: &str = "A POINT is an id from `history`, a tag, `latest`, a time such as 2026-01-31T14:05:00Z, or a phrase such as \"10 minutes ago\". A time means the last state before it.";

#[derive(clap::Args)]
pub struct TimelineArgs {
    /// The replica or datastore: a folder, or a URL such as file:///dir or s3://bucket/prefix?endpoint=…
    #[arg(long, env = REPLICA_VAR, hide_env_values = true, value_name = "URL")]
    replica: String,

    #[command(flatten)]
    config: ReplicaConfig,
}

#[derive(clap::Args)]
pub struct ReplicaConfig {
    /// The config file of the `replicate` that writes this replica, for its credentials and settings.
    /// With it, --replica may be a replica's name
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
}

/// What `--replica` names.
pub struct Place {
    pub location: Location,
    /// The config, if one was given, and its entry for this replica.
    pub configured: Option<(Config, Replication)>,
}

impl TimelineArgs {
    pub async fn open(&self) -> Result<Box<dyn Timeline>> {
        let place = self.config.place(&self.replica)?;
        open(&place.location, place.replica()).await
    }

    /// Refuses a history that Litestream 0.3 wrote.
    pub async fn open_to_write(&self) -> Result<Box<dyn Timeline>> {
        let place = self.config.place(&self.replica)?;
        Ok(match datastore_history::open(&place.location, None).await? {
            Some(history) => Box::new(history),
            None => Box::new(open_plain(&place.location, &place.replica()).await?),
        })
    }
}

/// The history at a location, whose files are `replica` unless it is a datastore.
pub async fn open(location: &Location, replica: Replica) -> Result<Box<dyn Timeline>> {
    if let Some(history) = datastore_history::open(location, None).await? {
        return Ok(Box::new(history));
    }
    let (catalog, generations) = replica.list_with_generations().await?;
    let is_newest = are_newest(&replica, &catalog, &generations, &std::env::temp_dir()).await?;
    if is_newest {
        return Ok(Box::new(GenerationTimeline { replica, generations }));
    }
    let replica = replica.past_generations().with_listing(Some(Listed::now(catalog)));
    Ok(Box::new(open_plain(location, &replica).await?))
}

/// A URL or a folder. It is not yet validated.
pub fn parse_location(url: &str) -> Result<Location> {
    let location = if is_url(url.trim()) { replica_at(url)? } else { Location::parse(url)? };
    if location.local_path().is_some_and(Path::is_file) {
        return Err(Error::usage(format!("{location} is a file, not a replica"))
            .with_hint("--replica takes the folder or URL that the database is replicated to"));
    }
    Ok(location)
}

impl ReplicaConfig {
    pub fn place(&self, url: &str) -> Result<Place> {
        let location = parse_location(url)?;
        let Some(path) = &self.config else {
            return location.validate().map(|()| Place { location, configured: None });
        };
        let config = ConfigArgs { config: Some(path.clone()), ..Default::default() }.load()?;
        let mut entries: Vec<_> =
            config.databases().iter().flat_map(|it| it.replications()).collect();
        let names: BTreeSet<_> = entries.iter().filter_map(|it| it.name.clone()).collect();
        let is_name = names.contains(url);
        entries.retain(|it| match is_name {
            true => it.name.as_deref() == Some(url),
            false => it.location.to_string() == location.to_string(),
        });
        // Two services may have the same bucket and path.
        let endpoint = location.text("endpoint");
        if entries.iter().any(|it| it.location.text("endpoint") == endpoint) {
            entries.retain(|it| is_name || it.location.text("endpoint") == endpoint);
        }
        let location =
            if is_name { format!("{url:?}; give its URL") } else { location.to_string() };
        let [database] = <[Replication; 1]>::try_from(entries).map_err(|entries| {
            let count = if entries.is_empty() { "no" } else { "more than one" };
            let cause =
                format!("{count} database in {} has the replica {location}", path.display());
            let names = Vec::from_iter(names).join(", ");
            let hint =
                (!names.is_empty()).then(|| format!("--replica takes a URL, or one of: {names}"));
            Error { hint, ..Error::usage(cause) }
        })?;
        Ok(Place { location: database.location.clone(), configured: Some((config, database)) })
    }
}

impl Place {
    pub fn replica(&self) -> Replica {
        match &self.configured {
            Some((_, database)) => database.replica(),
            None => Replica::new(self.location.open_or_nearby(RetryPolicy::Long), ""),
        }
    }
}

/// A replica with neither files nor tags is an error, since the URL is most likely mistyped.
pub async fn open_plain(location: &Location, replica: &Replica) -> Result<Plain> {
    let catalog = replica.list_settled().await?;
    let is_empty = catalog.latest().err();
    let plain = Plain::new(replica, catalog);
    match is_empty {
        Some(error) if plain.tags().list().await?.is_empty() => {
            Err(explain_empty(error, location, "check the URL").await)
        }
        _ => Ok(plain),
    }
}

/// For a time, it says on standard error which point that is.
pub async fn find(timeline: &dyn Timeline, wanted: &Wanted) -> Result<Found> {
    let now = Timestamp::now();
    let found = timeline::resolve(timeline, wanted, now).await?;
    if let Wanted::Before(moment) = wanted {
        output::note(format!("The last point before {:.3} is {}", moment.at(now), found.point));
        if moment.at(now) > now {
            output::note(format!("Warning: that time is in the future; it is now {now:.0}"));
        }
    }
    Ok(found)
}
