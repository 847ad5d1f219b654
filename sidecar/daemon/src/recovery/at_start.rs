//! `restore-if-db-not-exists`: what `replicate` restores before it starts.

use std::fs;
use std::path::Path;

use base::sys::access::give_to_folder_owner;
use base::{Context, Error, Result, files, printable};
use futures::{StreamExt, stream};
use tracing::{error, info, warn};

use super::outcome::{Options, Outcome, Report};
use super::plan::{Plan, plan};
use super::run::restore;
use crate::config::{Config, Directory, Entry};

/// Lies in a directory from the first restore into it until all its databases are back.
const UNFINISHED: &str = ".swamp-sidecar-incomplete";

/// Goes on past a failure, but then fails: the application would start afresh on what is missing.
pub async fn restore_missing(config: &Config) -> Result<()> {
    let options = Options::default();
    let Plan { wanted, settled } = plan(config, &options, |it| it.restore_if_missing).await;
    let mut directories: Vec<_> = config.entries.iter().filter_map(Entry::directory).collect();
    directories.retain(|directory| directory.template().restore_if_missing);
    for Directory { dir, .. } in &directories {
        if !dir.exists() {
            fs::create_dir_all(dir).during(|| format!("create {}", dir.display()))?;
            give_to_folder_owner(dir);
        }
        let mut members = wanted.iter().filter(|it| it.dir.as_ref() == Some(dir));
        if members.any(|it| it.deleted.is_none() && !it.database.settings.db.exists()) {
            files::replace_durably(&dir.join(UNFINISHED), b"")?;
        }
    }
    // An outage must not keep an application from restarting on a disk that has lost nothing.
    let looks_whole = |dir: &Path| {
        let has_databases = |it: &&Directory| it.dir == dir && !it.scan(dir).is_empty();
        !dir.join(UNFINISHED).exists() && directories.iter().any(has_databases)
    };

    let (mut reports, mut failures) =
        (stream::iter(settled).chain(restore(wanted, options)), vec![]);
    while let Some(report) = reports.next().await {
        if let Some(error) = log(report, looks_whole).await {
            failures.push(error);
        }
    }
    match failures.len() {
        0 => directories.iter().try_for_each(|it| match it.dir.join(UNFINISHED) {
            note if note.exists() => files::remove(&note),
            _ => Ok(()),
        }),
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
