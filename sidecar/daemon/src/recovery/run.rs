//! Restoring many databases at once, within one bound on requests and one on memory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use base::clock::{SharedClock, SystemClock};
use base::mutex::lock;
use base::paths::parent;
use base::sys::access::has_other_links;
use base::sys::fs::Inode;
use base::sys::process::{open_files_limit, raise_open_files_limit};
use base::{Code, Error, Result};
use engine::generations::{Pick, Source, choose};
use engine::restore::{Prepared, Progress, Request, Target, is_absent, prepare};
use futures::{Stream, StreamExt, stream};
use replica::{Listed, Replica, total_size};
use store::{Limits, Service};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::discovery::refuse_links;
use super::incomplete::set_incomplete;
use super::outcome::{Options, Outcome, Report, Wanted};
use super::plan::Plan;
use crate::config::{Database, Replication};
use crate::newest::{Choice, Stragglers, with_newest};

const DATABASES_AT_ONCE: usize = 64;
/// A restore's own, and its share of the connections.
const FILES_OF_A_RESTORE: usize = 12;
/// Restores share this many units of memory. One takes a unit for each MiB of its files, up to what
/// it can read ahead.
const MEMORY_UNITS: usize = 128;
const MEMORY_UNITS_OF_ONE_MAX: u64 = 32;

struct Run {
    options: Options,
    clock: SharedClock,
    limits: Mutex<HashMap<Service, Limits>>,
    memory: Semaphore,
    stragglers: Stragglers,
    /// The files of each directory that are accounted for, and under which name.
    files: Mutex<HashMap<(PathBuf, u64, u64), PathBuf>>,
}

/// A report for each database, as it is done. A failure holds up no other.
pub fn restore(plan: Plan, options: Options) -> impl Stream<Item = Report> {
    let Plan { wanted, settled, mut directories } = plan;
    directories.retain(|_| !options.dry_run);
    directories.iter().filter(|it| it.1).for_each(|(dir, _)| set_incomplete(dir, true));
    raise_open_files_limit();
    let at_once = (open_files_limit() as usize / FILES_OF_A_RESTORE).clamp(1, DATABASES_AT_ONCE);
    let (clock, memory) = (SystemClock::shared(), Semaphore::new(MEMORY_UNITS));
    let (limits, files, stragglers) = Default::default();
    let run = Arc::new(Run { options, clock, limits, memory, stragglers, files });
    let one = move |wanted: Wanted| {
        let run = run.clone();
        Box::pin(async move {
            let outcome = run.one(&wanted).await.unwrap_or_else(Outcome::Failed);
            Report { path: wanted.database.settings.db, dir: wanted.dir, outcome }
        })
    };
    let reports =
        stream::iter(settled).chain(stream::iter(wanted).map(one).buffer_unordered(at_once));
    let note_the_end = move |report: Option<Report>| {
        match &report {
            Some(Report { dir, outcome: Outcome::Failed(_) | Outcome::Unlisted(_), .. }) => {
                directories.retain(|it| Some(&it.0) != dir.as_ref());
            }
            Some(_) => {}
            None => directories.iter().for_each(|(dir, _)| set_incomplete(dir, false)),
        }
        std::future::ready(report)
    };
    reports.map(Some).chain(stream::iter([None])).filter_map(note_the_end)
}

impl Run {
    async fn one(&self, Wanted { database, dir, deleted, .. }: &Wanted) -> Result<Outcome> {
        let (db, options) = (&database.settings.db, &self.options);
        let deleted = deleted.filter(|_| !options.include_deleted);
        let may_replace = options.force && deleted.is_none();
        let outcome = match deleted {
            _ if !may_replace && db.is_file() && !is_absent(db)? => Outcome::Exists,
            Some(time) => return Ok(Outcome::Deleted(time)),
            None => {
                dir.as_ref().map_or(Ok(()), |dir| refuse_links(dir, db))?;
                refuse_folder(db)?;
                match self.restore(database).await {
                    Err(error) if error.has_code(Code::ReplicaEmpty) => {
                        return Ok(Outcome::Empty(database.replicas[0].location.clone()));
                    }
                    Err(error) if error.has_code(Code::OutputExists) => {
                        refuse_folder(db).map(|()| Outcome::Appeared)?
                    }
                    outcome => outcome?,
                }
            }
        };
        dir.as_ref().map_or(Ok(()), |dir| self.account_for(dir, db)).map(|()| outcome)
    }

    async fn restore(&self, database: &Database) -> Result<Outcome> {
        let open = |it: &Replication| self.open(it);
        let build = |it, from, choice| async move { Ok((choice, self.build(it, from).await?)) };
        let (choice, built) = match &self.options.replica {
            None => with_newest(database, &self.stragglers, open, build).await?,
            Some(name) => {
                let only = database.replication(Some(name))?;
                let choice = Choice { replica: only.name.clone(), ..Choice::default() };
                build(only.clone(), open(&only), choice).await?
            }
        };
        let restored = match built {
            None => return Ok(Outcome::Missing),
            Some((prepared, _memory)) if self.options.force => prepared.overwrite().await?,
            Some((prepared, _memory)) => prepared.create().await?,
        };
        Ok(Outcome::Restored(restored, choice))
    }

    fn open(&self, replication: &Replication) -> Replica {
        let fresh = || self.options.requests.map_or_else(Limits::default, Limits::of_requests);
        let (mut limits, mut replica) = (lock(&self.limits), replication.replica());
        let limits = limits.entry(replication.location.service()).or_insert_with(fresh);
        replica.store = limits.apply(replica.store);
        replica
    }

    /// `None` in a dry run.
    async fn build(
        &self,
        Replication { settings, .. }: Replication,
        replica: Replica,
    ) -> Result<Option<(Prepared, SemaphorePermit<'_>)>> {
        let source =
            choose(&replica, Target::Latest, Pick::default(), parent(&settings.db)).await?;
        let (bytes, source) = match source {
            Source::Ltx(replica) => {
                let catalog = replica.list_settled().await?;
                let bytes = total_size(&catalog.plan(catalog.latest()?)?);
                (bytes, Source::Ltx(replica.with_listing(Some(Listed::now(catalog)))))
            }
            Source::Generation(ref plan) => (plan.bytes(), source),
        };
        if self.options.dry_run {
            return Ok(None);
        }
        let units = (bytes >> 20).clamp(1, MEMORY_UNITS_OF_ONE_MAX) as u32;
        let memory = self.memory.acquire_many(units).await.map_err(Error::failed)?;
        let progress = self.options.fetched.clone().map(|fetched| -> Progress {
            let told = AtomicU64::new(0);
            Arc::new(move |done, _| {
                fetched(done.saturating_sub(told.swap(done, Ordering::Relaxed)))
            })
        });
        let request =
            Request { state_dir: settings.state_dir, progress, ..Request::new(settings.db) };
        let mut prepared = match source {
            Source::Ltx(replica) => prepare(&replica, request, &self.clock).await?,
            Source::Generation(plan) => {
                Prepared::of_generation(&replica, plan, request, &self.clock).await?
            }
        };
        if let Some(depth) = self.options.integrity {
            prepared.check_integrity(depth).await?;
        }
        Ok(Some((prepared, memory)))
    }

    /// Where a file system ignores case or accents, one name would seem to exist once the other does.
    fn account_for(&self, dir: &Path, db: &Path) -> Result<()> {
        let Some(file) = db.symlink_metadata().ok().filter(|it| !has_other_links(it)) else {
            return Ok(());
        };
        let Inode { device, number } = Inode::of(&file);
        let other = lock(&self.files).insert((dir.into(), device, number), db.into());
        let is_still = |it: &PathBuf| it.metadata().is_ok_and(|it| Inode::of(&it).number == number);
        match other.filter(is_still) {
            None => Ok(()),
            Some(other) => Err(Error::refused(format!(
                "this file system takes it for {}, so only one of the two is restored",
                other.display()
            ))
            .with_hint("restore the directory to a file system that tells their names apart")),
        }
    }
}

fn refuse_folder(db: &Path) -> Result<()> {
    match db.is_dir() {
        true => Err(Error::refused("a directory is in its place")),
        false => Ok(()),
    }
}
