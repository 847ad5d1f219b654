//! Building the state of a plan in a local file, and checking it.

use std::path::Path;
use std::sync::Arc;

use base::clock::blocking;
use base::sys::access::create_group_file;
use base::{Code, Context, Error, Kind, Result, Txid, files};
use ltx::Header;
use ltx::page_table::PageTable;
use replica::assemble::{Assembler, Assembly, Progress, flush_meanwhile};
use replica::generations::{Files, Plan, Position, Replay, read};
use replica::{PlanId, ReadAhead, Replica};

use crate::restore::{Finding, Integrity, examine};

/// Is shown the replay after the snapshot and after each segment, with the number of files applied.
pub type Observer = Arc<dyn Fn(&Plan, usize, &mut Replay) -> Result<()> + Send + Sync>;

pub struct Builder<'a> {
    pub replica: &'a Replica,
    pub requests: usize,
    pub progress: Option<Progress>,
    /// Whether the file will be synced and renamed, and not merely read.
    pub durable: bool,
    /// Whether SQLite checks the result.
    pub checks: bool,
    pub observer: Option<Observer>,
}

/// How a replay ended.
enum Outcome {
    Whole {
        table: PageTable,
        snapshot: PageTable,
    },
    /// The last transaction, which starts here, has no commit.
    Unfinished(Position),
    SnapshotDamaged(Error),
}

impl<'a> Builder<'a> {
    pub fn new(replica: &'a Replica) -> Self {
        let requests = ReadAhead::wide(replica).requests;
        Self { replica, requests, progress: None, durable: false, checks: false, observer: None }
    }

    /// With the assembler's settings.
    pub fn like(assembler: &'a Assembler, checks: bool) -> Self {
        let Assembler { replica, read_ahead, progress, durable, .. } = assembler;
        let (requests, progress) = (read_ahead.requests, progress.clone());
        Self { requests, progress, durable: *durable, checks, ..Self::new(replica) }
    }

    /// The header of the result has the first TXID, for want of any.
    pub async fn build(&self, mut plan: &Plan, path: &Path) -> Result<Assembly> {
        let _writing = self.durable.then(|| flush_meanwhile(path.into()));
        let mut limit = None;
        let (file, table, snapshot) = loop {
            files::remove(path)?;
            let file = create_group_file(path).during(|| format!("create {}", path.display()))?;
            let (file, observer) = (Arc::new(file), self.observer.clone());
            let (shared, owned) = (file.clone(), plan.clone());
            let work = move |files: &mut Files| replay(&owned, files, shared, limit, observer);
            let files = plan.files().cloned().collect();
            match read(self.replica, files, self.requests, self.progress.clone(), work).await? {
                Outcome::Whole { table, snapshot } => break (file, table, snapshot),
                Outcome::Unfinished(start) => limit = Some(start),
                Outcome::SnapshotDamaged(error) => {
                    plan = plan.fallback.as_deref().ok_or_else(|| error.clone())?;
                    tracing::warn!(%error, "starting from the snapshot before a damaged one");
                }
            }
        };
        if self.checks {
            // A snapshot may be ahead of the segments. If it is not, checksums prove a single index.
            let is_proven = !plan.spans_indexes()
                && (table.pages() > snapshot.pages() || table.digest() == snapshot.digest());
            check(plan, path, if is_proven { Integrity::Quick } else { Integrity::Full }).await?;
        }
        let (page_size, commit, time) = (table.page_size(), table.pages(), plan.time());
        let (min, max) = (Txid::FIRST, Txid::FIRST);
        Ok(Assembly {
            path: path.into(),
            file,
            header: Header { page_size, commit, min, max, time, node: 0, digest: None },
            table,
            fetched: None,
            headers: Vec::new(),
            plan: Vec::new(),
            plan_id: PlanId::of(self.replica, &[]),
            avoided: Vec::new(),
        })
    }
}

fn replay(
    plan: &Plan,
    files: &mut Files,
    file: Arc<std::fs::File>,
    limit: Option<Position>,
    observer: Option<Observer>,
) -> Result<Outcome> {
    let mut replay = match Replay::start(plan, files.advance(&plan.snapshot), file) {
        Err(error) if error.kind == Kind::Damaged => {
            return Ok(Outcome::SnapshotDamaged(error.with_code(Code::ReplicaDamaged)));
        }
        started => started?,
    };
    replay.limit = limit;
    let snapshot = replay.settle()?.clone();
    let show = |applied, replay: &mut Replay| match (&observer, replay.unfinished()) {
        (Some(observer), None) => observer(plan, applied, replay),
        _ => Ok(()),
    };
    show(1, &mut replay)?;
    for (applied, segment) in (2..).zip(&plan.segments) {
        replay.apply(plan, segment, files.advance(segment))?;
        show(applied, &mut replay)?;
    }
    plan.next.map_or(Ok(()), |next| replay.check_next(plan, next))?;
    Ok(match replay.unfinished() {
        Some(start) => Outcome::Unfinished(start),
        None => Outcome::Whole { table: replay.settle()?.clone(), snapshot },
    })
}

async fn check(plan: &Plan, path: &Path, depth: Integrity) -> Result<()> {
    let path = path.to_owned();
    match blocking(move || examine(&path, depth)).await? {
        Finding::Sound => Ok(()),
        Finding::Incomplete(cause) => {
            tracing::warn!(cause, "a lost segment would not show in what only the application can check");
            Ok(())
        }
        Finding::Damaged(error) => Err(error
            .during(format!(
                "generation {} restores to a damaged database, so the last segment of some index may be lost",
                plan.generation
            ))
            .with_code(Code::ReplicaDamaged)
            .with_hint(format!(
                "try `restore -index` with one below {:08x}. If the database itself had this damage, `restore -integrity-check none` takes it as it is",
                plan.end().at.index
            ))),
    }
}
