//! `restore-if-db-not-exists`: what `replicate` restores before it starts.

use std::path::Path;

use base::{Error, Result, printable};
use futures::StreamExt;
use tracing::{error, info, warn};

use super::incomplete::{create_directory, is_incomplete};
use super::outcome::{Options, Outcome, Report};
use super::plan::plan;
use super::run::restore;
use crate::config::{Config, Directory, Entry};

/// Goes on past a failure, but then fails: the application would start afresh on what is missing.
pub async fn restore_missing(config: &Config) -> Result<()> {
    let mut directories: Vec<_> = config.entries.iter().filter_map(Entry::directory).collect();
    directories.retain(|directory| directory.template().restore_if_missing);
    directories.iter().try_for_each(|directory| create_directory(&directory.dir))?;
    // An outage must not keep an application from restarting on a disk that has lost nothing.
    let looks_whole = |dir: &Path| {
        let has_databases = |it: &&Directory| it.dir == dir && !it.scan(dir).is_empty();
        !is_incomplete(dir) && directories.iter().any(has_databases)
    };

    let options = Options::default();
    let mut reports = restore(plan(config, &options, |it| it.restore_if_missing).await, options);
    let (mut failures, mut deleted, mut has_any) = (Vec::new(), 0, false);
    while let Some(report) = reports.next().await {
        deleted += usize::from(matches!(report.outcome, Outcome::Deleted(_)));
        has_any |= report.dir.is_some()
            && matches!(report.outcome, Outcome::Restored(..) | Outcome::Exists);
        failures.extend(log(report, looks_whole).await);
    }
    if deleted > 0 && !has_any {
        let hint = "`swamp-sidecar restore -all -include-deleted` brings them back";
        warn!(deleted, hint, "every database in the replica of a directory is marked as deleted");
    }
    match failures.len() {
        0 => Ok(()),
        1 => Err(failures.remove(0)),
        count => {
            failures.iter().for_each(|error| error!(%error, hint = error.hint, "restore failed"));
            Err(failures.remove(0).during(format!("{count} restores failed")))
        }
    }
}

/// Returns the error of a failure.
async fn log(report: Report, looks_whole: impl Fn(&Path) -> bool) -> Option<Error> {
    let path = report.path.display();
    match report.outcome {
        Outcome::Restored(..) => info!(%path, "restore completed"),
        Outcome::Exists if report.dir.is_none() => {
            info!(%path, "database exists, skipping restore")
        }
        Outcome::Exists | Outcome::Missing => {}
        Outcome::Appeared => info!(%path, "database was created meanwhile, skipping restore"),
        Outcome::Deleted(time) => {
            let hint = format!("`swamp-sidecar restore {path}` brings it back");
            info!(%path, deleted = %time, hint, "database was deleted, skipping restore");
        }
        Outcome::Ignored { name, reason } => {
            warn!(dir = %path, name = printable(&name), reason, "ignored a name in the replica");
        }
        Outcome::Empty(replica) => match replica::nearby::describe(&replica).await {
            Some(nearby) => {
                let hint = format!("{nearby}; check the URL");
                warn!(%path, %replica, hint, "no backup found, starting fresh");
            }
            None => info!(%path, %replica, "no backup found, starting fresh"),
        },
        Outcome::Unlisted(error) if looks_whole(&report.path) => {
            warn!(dir = %path, %error, "cannot look for missing databases; starting with those here");
        }
        Outcome::Unlisted(error) | Outcome::Failed(error) => {
            return Some(error.during(format!("restore {path}")));
        }
    }
    None
}
