//! Restoring a head: prepared while the sidecar may still run, installed once it has stopped.

use std::sync::Arc;

use base::clock::blocking;
use base::{Code, Error, Kind, Result, Txid};
use engine::restore::{self, Existing, Keep, Prepared, Request, Target};
use replica::FileId;

use crate::commit_log::{self, HighWaters, Mark};
use crate::copy::database::open;
use crate::copy::{Covered, Local, LocalCopy, Position, Ties, Verdict};
use crate::decide::{Replaced, is_from_elsewhere, is_from_here, must_keep};
use crate::record::{FormatOne, Head};
use crate::{Datastore, Event, Events, Fence, Sight};

/// The current head, ready to take the copy's place.
pub struct Update<'a> {
    datastore: &'a Datastore,
    copy: &'a LocalCopy,
    sight: &'a Sight,
    events: &'a Events,
    head: &'a Head,
    /// Whether the copy is a commit log whose versions count here.
    copy_is_log: bool,
    prepared: Prepared,
}

impl<'a> Update<'a> {
    /// Changes nothing. `sight` must have a current lineage.
    pub async fn prepare(
        datastore: &'a Datastore,
        copy: &'a LocalCopy,
        sight: &'a Sight,
        events: &'a Events,
    ) -> Result<Self> {
        let head = sight.view.current().expect("only a published head is restored");
        let kind =
            |db: &_| Ok((commit_log::is_commit_log(db)?, commit_log::is_other_database(db)?));
        let (copy_is_log, copy_is_plain) = match copy.file() {
            Some(_) => copy.with_db(kind).await?,
            None => (false, false),
        };
        // Opening the result would turn a catch-up into a copy of the whole database.
        let stays_plain = copy_is_plain && head.mark.cursor == 0;
        let prepared = datastore.restore_head(head, copy.request(events), stays_plain).await?;
        Ok(Self { datastore, copy, sight, events, head, copy_is_log, prepared })
    }

    /// Replaces the copy, which `local` describes, and sets it aside first if no head covers it.
    pub async fn install(mut self, local: &Local) -> Result<()> {
        let Self { datastore, copy, sight, events, head, .. } = self;
        let id = sight.datastore_id();
        let from_here = is_from_here(&sight.view, local, id.as_deref());
        if is_from_elsewhere(&sight.view, local, id.as_deref()) {
            // Its data names must not reach this datastore's log.
            self.copy_is_log = false;
            HighWaters::forget_waiting(copy.db())?;
        }
        let keeping = must_keep(local, &self.examine_copy(from_here).await?);
        let (examined, reached) = (self.prepared.existing(), self.prepared.reached());
        let kept_path = copy.path_to_keep(datastore.clock().now());
        let when = Arc::new(move |now| keeping || now != examined);

        // From here a crash leaves a copy that claims nothing, so the next turn restores it again.
        copy.forget()?;
        datastore.clock().reach("turn: copy forgotten").await;
        if self.prepared.install(Keep { path: kept_path.clone(), when }).await?.kept {
            events(Event::Kept(kept_path));
        }

        let (lineage_fence, txid) = (head.fence, head.txid);
        if local.file.is_none() {
            // Every file of the plan has just been read and proved, which is all that a check does.
            let checked_at = datastore.clock().now();
            let (snapshot_txid, error) = (None, None);
            let verdict =
                Verdict { lineage_fence, txid, checked_at, ok: true, snapshot_txid, error };
            copy.set_verdict(&verdict)?;
        } else if !from_here {
            copy.clear_verdict()?;
        }
        let replica_root = datastore.root().to_string();
        let position = Position { format: FormatOne, replica_root, lineage_fence, txid };
        let start_hash = sight.view.lineages[&lineage_fence].start_hash.clone();
        copy.set_ties(&Ties {
            starts: start_hash.map(|hash| (lineage_fence, hash)).into_iter().collect(),
            covered: Some(Covered {
                position: position.clone(),
                writer_fence: head.writer_fence,
                datastore: id,
                digest: Some(reached.digest.to_string()),
                file: copy.file(),
                log_fence: copy.with_db(commit_log::writer_fence).await?,
            }),
        })?;
        copy.set_position(&position)
    }

    /// Also saves the version numbers that only the old copy knows to be spent.
    async fn examine_copy(&mut self, from_here: bool) -> Result<Replaced> {
        let (existing, db) = (self.prepared.existing(), self.copy.db().to_owned());
        let digest = match existing {
            Existing::Missing | Existing::Restored(_) => None,
            _ => {
                let db = db.clone();
                blocking(move || restore::local_digest(&db)).await?
            }
        };
        let (mut last_commit_restored, mut ends_at_mark) = (false, true);
        if self.copy_is_log {
            let restored = self.prepared.database().await?;
            let compare = self.copy.with_db(move |old| {
                let restored = open(&restored)?;
                HighWaters::above(old, &restored)?.leave_beside(&db)?;
                let mark = Mark::read(old)?;
                Ok((mark.commit.is_some() && mark.is_held_by(&restored)?, mark.cursor))
            });
            match compare.await {
                Err(error) if error.kind == Kind::Damaged => (self.events)(Event::Warning(
                    format!("the data versions of the copy being replaced cannot be read: {error}"),
                )),
                compared => {
                    let (is_restored, cursor) = compared?;
                    (last_commit_restored, ends_at_mark) =
                        (is_restored, cursor == self.head.mark.cursor);
                }
            }
        }
        Ok(Replaced {
            empty: existing == Existing::Missing,
            as_installed: matches!(existing, Existing::Restored(_)),
            digest: digest.map(|digest| digest.to_string()),
            // The digest is that of the TXID, before the commits past the mark were dropped.
            equals_restored: ends_at_mark && digest == Some(self.prepared.reached().digest),
            last_commit_restored,
            from_here,
        })
    }
}

impl LocalCopy {
    /// A restore that fetches only what this copy lacks.
    pub(crate) fn request(&self, events: &Events) -> Request {
        let hint = self.position().map(|position| position.txid);
        Request { hint, progress: Some(progress(events)), ..Request::new(self.db()) }
    }
}

pub(crate) fn progress(events: &Events) -> restore::Progress {
    let events = events.clone();
    Arc::new(move |done, total| events(Event::Restoring { done, total }))
}

impl Datastore {
    /// Builds exactly what `head` publishes. `is_plain` promises that this is no commit log.
    pub(crate) async fn restore_head(
        &self,
        head: &Head,
        request: Request,
        is_plain: bool,
    ) -> Result<Prepared> {
        let restored = self.watched(self.try_restore_head(head, request, is_plain)).await;
        restored.map_err(|error| {
            let error = error.during(format!("restore lineage {} of {}", head.fence, self.root()));
            let has_own_code = error.code.is_some_and(|code| code.name().starts_with("datastore_"));
            if has_own_code { error } else { error.with_code(Code::RestoreFailed) }
        })
    }

    async fn try_restore_head(
        &self,
        head: &Head,
        request: Request,
        is_plain: bool,
    ) -> Result<Prepared> {
        let (replica, clock) = (self.replica(head.fence), self.clock());
        let exact = Request { target: Target::Txid(head.txid), ..request.clone() };
        let (header, prepared) = tokio::join!(
            biased;
            replica.header(FileId::level0(head.txid)),
            restore::prepare(&replica, exact, clock),
        );
        // Only a commit log can be cut back from a later state to its head.
        let (mut prepared, inexact) = match prepared {
            Err(error) if error.has_code(Code::ReplicaLacksRestorePoint) && !is_plain => {
                let latest = restore::prepare(&replica, request, clock).await?;
                if latest.reached().txid < head.txid {
                    return Err(error);
                }
                (latest, Some(error))
            }
            exact => (exact?, None),
        };
        // Litestream's files have no digest, and it is known to lose pages.
        if inexact.is_some() || !header.is_ok_and(|it| it.is_some_and(|it| it.digest.is_some())) {
            prepared.refuse_damage().await?;
        }
        if !is_plain {
            let (path, mark, now) = (prepared.database().await?, head.mark.clone(), clock.now());
            blocking(move || cut_to_mark(&open(&path)?, &mark, now, inexact)).await?;
        }
        Ok(prepared)
    }

    /// The highest TXID that a lineage's replica restores.
    pub(crate) async fn restorable(&self, lineage: Fence) -> Result<Option<Txid>> {
        Ok(self.ask(self.replica(lineage).list()).await?.points().last().copied())
    }
}

/// `inexact` is why the restored state is a later one than the head's.
fn cut_to_mark(
    db: &rusqlite::Connection,
    mark: &Mark,
    now: jiff::Timestamp,
    inexact: Option<Error>,
) -> Result<()> {
    match inexact {
        Some(error) if !commit_log::is_commit_log(db)? => Err(error),
        _ => commit_log::truncate(db, mark, now).map(drop),
    }
}
