//! Restoring a head: prepared while the sidecar may still run, installed once it has stopped.

use std::sync::Arc;

use base::clock::blocking;
use base::{Code, Error, Kind, Result};
use engine::restore::{self, Existing, Keep, Prepared, Request, Target};
use replica::FileId;

use crate::contents::ContentsOf;
use crate::copy::database::open;
use crate::copy::{Covered, Local, LocalCopy, Position, Ties, Verdict};
use crate::decide::{Replaced, is_from_elsewhere, is_from_here, must_keep};
use crate::mark::Mark;
use crate::record::{FormatOne, Head};
use crate::{Datastore, DatastoreState, Event, Events};

/// The current head, ready to take the copy's place.
pub struct Update<'a> {
    datastore: &'a Datastore,
    copy: &'a LocalCopy,
    contents_of: ContentsOf,
    state: &'a DatastoreState,
    events: &'a Events,
    head: &'a Head,
    /// Whether the copy is a commit log whose versions count here.
    copy_has_history: bool,
    prepared: Prepared,
}

impl<'a> Update<'a> {
    /// Changes nothing. `state` must have a current lineage.
    pub async fn prepare(
        datastore: &'a Datastore,
        copy: &'a LocalCopy,
        contents_of: ContentsOf,
        state: &'a DatastoreState,
        events: &'a Events,
    ) -> Result<Self> {
        let head = state.current().expect("only a published head is restored");
        let has_history = match copy.file() {
            Some(_) => Some(copy.with_contents(contents_of, |it, _| Ok(it.has_history())).await?),
            None => None,
        };
        let (copy_has_history, copy_is_plain) =
            (has_history == Some(true), has_history == Some(false));
        // Opening the result would turn a catch-up into a copy of the whole database.
        let stays_plain = copy_is_plain && head.mark.cursor == 0;
        let prepared =
            restore_head(datastore, contents_of, head, request_for(copy, events), stays_plain)
                .await?;
        Ok(Self { datastore, copy, contents_of, state, events, head, copy_has_history, prepared })
    }

    /// Replaces the copy, which `local` describes, and sets it aside first if no head covers it.
    pub async fn install(mut self, local: &Local) -> Result<()> {
        let Self { datastore, copy, contents_of, state, events, head, .. } = self;
        let id = state.datastore_id();
        let from_here = is_from_here(state, local, id.as_deref());
        if is_from_elsewhere(state, local, id.as_deref()) {
            // Its data names must not reach this datastore's log.
            self.copy_has_history = false;
            copy.forget_spent_versions()?;
        }
        let keeping = must_keep(local, &self.examine_copy(from_here).await?);
        let keep = if keeping { Keep::Always } else { Keep::IfChanged };

        // From here a crash leaves a copy that claims nothing, so the next turn restores it again.
        copy.forget()?;
        datastore.clock().reach("turn: copy forgotten").await;
        let reached = self.prepared.install(keep).await?;
        if let Some(path) = reached.kept {
            events(Event::Kept(path));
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
        let start_hash = state.lineages[&lineage_fence].start_hash.clone();
        copy.set_ties(&Ties {
            starts: start_hash.map(|hash| (lineage_fence, hash)).into_iter().collect(),
            covered: Some(Covered {
                position: position.clone(),
                writer_fence: head.writer_fence,
                datastore: id,
                digest: Some(reached.digest.to_string()),
                file: copy.file(),
                log_fence: copy.with_contents(contents_of, |it, db| it.writer_fence(db)).await?,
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
        if self.copy_has_history {
            let restored = self.prepared.database().await?;
            let contents_of = self.contents_of;
            let compare = self.copy.with_contents(contents_of, move |contents, old| {
                let restored = open(&restored)?;
                if let Some(spent) = contents.spent_beyond(old, &restored)? {
                    spent.leave_beside(&db)?;
                }
                let mark = contents.mark(old)?;
                let is_restored =
                    mark.commit.is_some() && contents_of(&restored)?.holds(&restored, &mark)?;
                Ok((is_restored, mark.cursor))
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

/// A restore that fetches only what this copy lacks.
pub(crate) fn request_for(copy: &LocalCopy, events: &Events) -> Request {
    let hint = copy.position().map(|position| position.txid);
    Request { hint, progress: Some(progress(events)), ..Request::new(copy.db()) }
}

pub(crate) fn progress(events: &Events) -> restore::Progress {
    let events = events.clone();
    Arc::new(move |done, total| events(Event::Restoring { done, total }))
}

/// Builds exactly what `head` publishes. `is_plain` promises that this is no commit log.
pub(crate) async fn restore_head(
    datastore: &Datastore,
    contents_of: ContentsOf,
    head: &Head,
    request: Request,
    is_plain: bool,
) -> Result<Prepared> {
    let restored =
        datastore.watched(try_restore_head(datastore, contents_of, head, request, is_plain)).await;
    restored.map_err(|error| {
        let error = error.during(format!("restore lineage {} of {}", head.fence, datastore.root()));
        let has_own_code = error.code.is_some_and(|code| code.name().starts_with("datastore_"));
        if has_own_code { error } else { error.with_code(Code::RestoreFailed) }
    })
}

async fn try_restore_head(
    datastore: &Datastore,
    contents_of: ContentsOf,
    head: &Head,
    request: Request,
    is_plain: bool,
) -> Result<Prepared> {
    let (replica, clock) = (datastore.replica(head.fence), datastore.clock());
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
        prepared.check_integrity(restore::Integrity::Full).await?;
    }
    if !is_plain {
        let (path, mark, now) = (prepared.database().await?, head.mark.clone(), clock.now());
        blocking(move || cut_to_mark(contents_of, &open(&path)?, &mark, now, inexact)).await?;
    }
    Ok(prepared)
}

/// `inexact` is why the restored state is a later one than the head's.
fn cut_to_mark(
    contents_of: ContentsOf,
    db: &rusqlite::Connection,
    mark: &Mark,
    now: jiff::Timestamp,
    inexact: Option<Error>,
) -> Result<()> {
    match (contents_of(db)?.truncate(db, mark, now)?, inexact) {
        (false, Some(error)) => Err(error),
        (false, None) if mark.cursor > 0 => Err(mark.mismatch()),
        _ => Ok(()),
    }
}
