//! Restoring a head: prepared while the sidecar may still run, installed once it has stopped.

use base::clock::blocking;
use base::{Code, Error, Kind, Result};
use engine::restore::{self, Existing, Keep, Prepared, Request, Target};

use crate::contents::ContentsOf;
use crate::copy::database::open;
use crate::copy::{Covered, FileTimes, Local, Position, Provenance, Signature, Verdict};
use crate::decide::{Replaced, is_from_elsewhere, is_from_here, must_keep};
use crate::mark::Mark;
use crate::record::{FormatOne, Head};
use crate::undo::Undo;
use crate::{Datastore, Event, TurnContext, ancestry};

/// The current head, ready to take the copy's place.
pub struct Update<'a> {
    turn: TurnContext<'a>,
    head: &'a Head,
    /// Whether the copy may be a commit log, or become one by this restore.
    involves_log: bool,
    prepared: Prepared,
    truncated: bool,
    /// The head is known not to descend from the one that the copy holds.
    is_other_history: bool,
    /// Of a turn whose commits this takes back.
    undo: Option<Undo>,
    /// See [`Undo::keeps_lineage`].
    keeps_lineage: bool,
}

/// How a commit log compares with the log that is to replace it.
#[derive(Default)]
struct LogComparison {
    has_more_commits: Option<bool>,
    ends_elsewhere: bool,
    drops_commits: bool,
}

impl<'a> Update<'a> {
    /// Changes nothing. The datastore must have a current lineage.
    pub async fn prepare(turn: TurnContext<'a>) -> Result<Self> {
        let head = turn.state.current().expect("only a published head is restored");
        let involves_log = head.mark.cursor > 0
            || turn.copy.file().is_none()
            || turn.with_contents(|it, _| Ok(it.has_history())).await?;
        let (local, undo) = (turn.copy.state(), Undo::due(turn.copy));
        let keeps_lineage = undo.is_some() && Undo::keeps_lineage(turn.state, &local);
        let request = Request { resumes_uploads: keeps_lineage, ..turn.request_for_head() };
        let prepared = restore_head(turn.datastore, turn.contents_of, head, request, !involves_log);
        let ((prepared, truncated), is_other_history) =
            tokio::try_join!(biased; prepared, ancestry::excludes(turn, &local))?;
        Ok(Self {
            turn,
            head,
            involves_log,
            prepared,
            truncated,
            is_other_history,
            undo,
            keeps_lineage,
        })
    }

    /// Replaces the copy, which `local` describes. It is set aside first if no head covers it, or
    /// with `always_keep`. Returns whether it was.
    pub async fn install(mut self, local: &Local, always_keep: bool) -> Result<bool> {
        let (turn @ TurnContext { datastore, copy, state, events, .. }, head) =
            (self.turn, self.head);
        let id = state.datastore_id();
        let from_here = !self.is_other_history && is_from_here(state, local, id.as_deref());
        let from_elsewhere = is_from_elsewhere(state, local, id.as_deref());
        if from_elsewhere {
            copy.forget_spent_versions()?;
        }
        let (existing, reached) = (self.prepared.existing(), self.prepared.reached());
        let (old_fingerprint, fingerprint) = self.prepared.fingerprints();
        // A copy that has changed since it was hashed is kept, whatever is decided here.
        let digest = match existing {
            Existing::Missing | Existing::Restored(_) => None,
            _ => self.prepared.old_digest(),
        };
        let log = self.compare_logs(from_elsewhere).await?;
        let old = Replaced {
            empty: existing == Existing::Missing,
            as_installed: matches!(existing, Existing::Restored(_)),
            digest: digest.map(|digest| digest.to_string()),
            // The digest is that of the TXID, before the commits past the mark were dropped.
            equals_restored: !log.ends_elsewhere && digest == Some(reached.digest),
            has_more_commits: log.has_more_commits,
            from_here,
        };
        let failed_at = self.undo.as_ref().and_then(|undo| undo.failed_at.clone());
        let is_given_up =
            failed_at.is_some() && failed_at == old_fingerprint.map(|it| it.to_string());
        let keeping = always_keep || (!is_given_up && must_keep(local, &old));
        let drops_commits = match self.involves_log {
            true => log.drops_commits,
            false => is_given_up && old_fingerprint != Some(fingerprint),
        };

        // What an earlier file in this place held is unknown, if the copy is missing.
        let is_new_epoch = keeping || drops_commits || old.empty || copy.epoch().is_none();
        if is_new_epoch {
            copy.start_epoch(datastore.clock().uuid())?;
        }
        // After a crash from here on, the next turn restores the copy again.
        copy.forget()?;
        copy.keep_orphaned_journals(datastore.clock().now(), events)?;
        datastore.clock().reach("turn: copy forgotten").await;
        let keep = if keeping { Keep::Always } else { Keep::IfChanged };
        let kept = self.prepared.install(keep).await?.kept;
        if let Some(path) = &kept {
            if self.undo.is_some() {
                let cause =
                    "an all-or-nothing write on this copy did not finish, and is taken back";
                events(Event::Warning(cause.into()));
            }
            events(Event::Kept(path.clone()));
            if !is_new_epoch {
                copy.start_epoch(datastore.clock().uuid())?;
            }
        }

        let (lineage_fence, txid) = (head.fence, head.txid);
        if local.file.is_none() {
            // Every file has just been downloaded and checked, which is all that a verification does.
            let (checked_at, snapshot_txid, error) = (datastore.clock().now(), None, None);
            copy.set_verdict(&Verdict {
                lineage_fence,
                txid,
                checked_at,
                ok: true,
                snapshot_txid,
                error,
            })?;
        } else if !from_here {
            copy.clear_verdict()?;
        }
        let replica_root = datastore.root().to_string();
        let position = Position { format: FormatOne, replica_root, lineage_fence, txid };
        let start_hash = state.lineages[&lineage_fence].start_hash.clone();
        let counted = local.provenance.approved.as_ref().and_then(|it| it.row_count);
        let counted = counted.filter(|_| from_here && !is_new_epoch);
        let look = turn
            .with_contents(move |it, db| Ok((it.writer_fence(db)?, it.row_count(db, counted)?)));
        let (log_fence, row_count) = look.await?;
        let mut restored = Provenance {
            starts: start_hash.map(|hash| (lineage_fence, hash)).into_iter().collect(),
            covered: Some(Covered {
                position: position.clone(),
                writer_fence: head.writer_fence,
                datastore: id,
                digest: Some(reached.digest.to_string()),
                file: copy.file(),
                log_fence,
            }),
            approved: Some(Signature {
                mark: row_count.map(|_| head.mark.clone()),
                row_count,
                fingerprint: Some(fingerprint.to_string()),
                // The lineage has yet to hear that the copy went back.
                is_pending: self.keeps_lineage,
                is_taken_back: self.keeps_lineage,
                ..Signature::default()
            }),
            last_fence: None,
            truncated: self.truncated,
        };
        let writing = local.writing.as_ref().filter(|_| self.keeps_lineage);
        if writing.is_some() {
            restored.starts.extend(local.provenance.starts.clone());
        }
        copy.edit_provenance(|known| *known = restored)?;
        copy.set_read_times(FileTimes::read(copy.db()))?;
        copy.forget_unfinished_turn()?;
        copy.set_position(&position)?;
        writing.map(|writing| copy.set_writing(writing)).transpose()?;
        self.undo.map(|_| Undo::forget(copy)).transpose()?;
        Ok(kept.is_some())
    }

    /// Also saves the version numbers that only the old copy has used, unless it is another
    /// datastore's, and tells swamp to rebuild its files if commits are about to go.
    async fn compare_logs(&mut self, from_elsewhere: bool) -> Result<LogComparison> {
        if !self.involves_log {
            return Ok(LogComparison::default());
        }
        let TurnContext { copy, contents_of, events, .. } = self.turn;
        let path = copy.db().to_owned();
        let (has_copy, cursor, events) =
            (copy.file().is_some(), self.head.mark.cursor, events.clone());
        self.prepared
            .inspect(move |new| {
                let compare = || {
                    let old = open(&path)?;
                    let contents = contents_of(&old)?;
                    if let Some(spent) =
                        contents.spent_beyond(&old, new)?.filter(|_| !from_elsewhere)
                    {
                        spent.leave_beside(&path)?;
                    }
                    let (mark, has_more) =
                        (contents.mark(&old)?, contents.has_commits_beyond(&old, new)?);
                    // A log that is compacted past a commit may have forgotten that it had it.
                    let is_unsure = has_more && contents_of(new)?.is_compacted_to(new, &mark)?;
                    let is_decided =
                        if has_more { !is_unsure } else { contents.is_all_commits(&old)? };
                    Result::<_>::Ok(LogComparison {
                        has_more_commits: is_decided.then_some(has_more),
                        ends_elsewhere: mark.cursor != cursor,
                        drops_commits: contents_of(new)?.before_install(Some(&old), new, &path)?,
                    })
                };
                match has_copy.then(compare) {
                    Some(Err(error)) if error.kind == Kind::Damaged => {
                        events(Event::Warning(format!(
                            "the data versions of the copy being replaced cannot be read: {error}"
                        )))
                    }
                    Some(compared) => return compared,
                    None => {}
                }
                let drops_commits = contents_of(new)?.before_install(None, new, &path)?;
                Ok(LogComparison { drops_commits, ..LogComparison::default() })
            })
            .await
    }
}

/// Builds exactly what `head` publishes, and tells whether that meant dropping commits past its
/// mark. `is_plain` promises that this is no commit log.
pub(crate) async fn restore_head(
    datastore: &Datastore,
    contents_of: ContentsOf,
    head: &Head,
    request: Request,
    is_plain: bool,
) -> Result<(Prepared, bool)> {
    let restore = async {
        let (replica, clock) = (datastore.replica(head.fence), datastore.clock());
        let exact = Request { target: Target::Txid(head.txid), ..request.clone() };
        let prepared = restore::prepare(&replica, exact, clock).await;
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
        if inexact.is_some() || !prepared.matched_a_digest() {
            prepared.check_integrity(restore::Integrity::Full).await?;
        }
        if is_plain {
            return Ok((prepared, false));
        }
        let (mark, now) = (head.mark.clone(), clock.now());
        let has_later_commits =
            prepared.inspect(move |db| Ok(contents_of(db)?.mark(db)?.cursor > mark.cursor)).await?;
        let mark = head.mark.clone();
        let cut = move |db: &rusqlite::Connection| {
            cut_to_mark(contents_of, db, &mark, now, inexact.clone())
        };
        if has_later_commits {
            // Only a whole file can be written to.
            let path = prepared.database().await?;
            blocking(move || cut(&open(&path)?)).await?;
        } else {
            prepared.inspect(cut).await?;
        }
        Ok((prepared, has_later_commits))
    };
    datastore.watched(restore).await.map_err(|error| {
        let error = error.during(format!("restore lineage {} of {}", head.fence, datastore.root()));
        match error.code {
            Some(Code::StorageUnreachable | Code::SchemaNewer | Code::RestoreFailed) => error,
            _ => error.reported_as(Code::RestoreFailed),
        }
    })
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
