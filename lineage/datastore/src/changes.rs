//! Changes to a current copy that no turn asked to publish: finding them, and letting them through.
//!
//! `ties.json` holds the [`Signature`] of the one state that may be published without asking: what
//! the last restore installed, or what the last turn tried to confirm.

use base::{Code, Error, Result};
use rusqlite::Connection;

use crate::contents::ContentsOf;
use crate::copy::database::{make_empty, open};
use crate::copy::{FileTimes, Local, LocalCopy, Signature, TurnLock};
use crate::decide::may_hold_unconfirmed_turn;
use crate::record::Head;
use crate::update::restore_head;
use crate::{Event, TurnContext, compare};

/// What the user wants done with such changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalChanges {
    Publish,
    Discard,
}

/// The refusal to give if the copy has such changes. The copy must exist, and need no restore.
pub async fn find(turn: TurnContext<'_>, local: &Local) -> Result<Option<Error>> {
    let TurnContext { copy, contents_of, state, .. } = turn;
    let head = state.current();
    // 0.1.0 recorded only the digest of what it published.
    let covered = local.provenance.covered.as_ref().filter(|_| local.provenance.approved.is_none());
    let covered = covered.filter(|it| Some(&it.position) == local.position.as_ref());
    let from_covered =
        covered.map(|it| Signature { digest: it.digest.clone(), ..Signature::default() });
    if let Some(approved) = local.provenance.approved.clone().or(from_covered)
        && matches(copy, contents_of, approved).await?
    {
        return Ok(None);
    }

    let approved = local.provenance.approved.clone().unwrap_or_default();
    let look = turn.with_contents(move |it, db| {
        Ok((
            it.has_history(),
            it.is_all_commits(db)?,
            it.mark(db)?,
            approved.has_lost_rows(it, db)?,
        ))
    });
    let (is_log, is_all_commits, mark, has_lost_rows) = look.await?;
    let is_another_programs = may_hold_unconfirmed_turn(state, local, is_log && mark.cursor > 0);
    let news = match head {
        _ if is_another_programs => None,
        _ if has_lost_rows && !has_rows_of(turn, head).await? => {
            return Ok(Some(refusal(copy, "rows were deleted from its log").with_hint(
                "--local-changes=discard goes back to the published state, and keeps this file as \
                 a copy. Publishing it would damage the log for every checkout",
            )));
        }
        None if local.provenance.approved.is_none() => None,
        None => {
            return Ok(Some(refusal(copy, "nothing is published yet").with_hint(
                "--local-changes=publish makes this file the published state; \
                 --local-changes=discard starts from an empty database, and keeps this file as a copy",
            )));
        }
        Some(head) if is_all_commits && head.mark.cursor > 0 => (mark.cursor > head.mark.cursor)
            .then(|| {
                format!("its log ends at cursor {}, the head at {}", mark.cursor, head.mark.cursor)
            }),
        Some(head) => differences(turn, head, !is_log).await?,
    };
    match news {
        Some(news) => Ok(Some(refusal(copy, &news))),
        None => approve(copy, contents_of, is_another_programs).await.map(|()| None),
    }
}

/// Whether a commit log has as many rows as the head. Then those that it lacks were deleted in a turn.
async fn has_rows_of(turn: TurnContext<'_>, head: Option<&Head>) -> Result<bool> {
    let Some(head) = head else { return Ok(false) };
    let (contents_of, request) = (turn.contents_of, turn.request_for_head());
    let (mut restored, _) = restore_head(turn.datastore, contents_of, head, request, false).await?;
    let published = restored.inspect(move |db| contents_of(db)?.row_count(db, None)).await?;
    Ok(published == turn.with_contents(|it, db| it.row_count(db, None)).await?)
}

/// How the copy's rows and schema differ from those of `head`.
async fn differences(turn: TurnContext<'_>, head: &Head, is_plain: bool) -> Result<Option<String>> {
    let (contents_of, request) = (turn.contents_of, turn.request_for_head());
    let (mut restored, _) =
        restore_head(turn.datastore, contents_of, head, request, is_plain).await?;
    let (found, published) = restored.fingerprints();
    if found == Some(published) {
        return Ok(None);
    }
    let path = turn.copy.db().to_owned();
    restored.inspect(move |head| compare::news(contents_of, &open(&path)?, head)).await
}

fn refusal(copy: &LocalCopy, news: &str) -> Error {
    let origin = match TurnLock::unfinished_turn(copy.shared_dir()) {
        Some(fence) => format!("from the write at fence {fence}, which did not finish"),
        None => "that were made outside any turn".into(),
    };
    let message = format!("{} has changes {origin}: {news}", copy.db().display());
    Error::of(Code::LocalChanges, message).with_hint(
        "--local-changes=publish makes this file the published state; --local-changes=discard \
         goes back to the published state, and keeps this file as a copy",
    )
}

pub async fn matches(copy: &LocalCopy, contents_of: ContentsOf, state: Signature) -> Result<bool> {
    let path = copy.db().to_owned();
    copy.with_contents(contents_of, move |contents, db| state.matches(contents, db, &path)).await
}

/// Lets the next write publish the copy as it is now. `is_pending` unless it equals the head.
pub async fn approve(copy: &LocalCopy, contents_of: ContentsOf, is_pending: bool) -> Result<()> {
    let path = copy.db().to_owned();
    let now = copy.with_contents(contents_of, move |it, db| Signature::lasting(it, db, &path));
    let now = Signature { is_pending, ..now.await? };
    copy.edit_provenance(|known| known.approved = Some(now))
}

/// The same for a [`Signature::quick`], before its confirmation begins.
pub fn approve_quickly(copy: &LocalCopy, now: &Signature) -> Result<()> {
    let now = Signature { is_pending: true, ..now.clone() };
    copy.edit_provenance(|known| known.approved = Some(now.or_hashes_of(known.approved.take())))
}

/// Discards the changes where nothing is published, so that there is no head to restore.
pub async fn discard_all(turn: TurnContext<'_>) -> Result<()> {
    let TurnContext { datastore, copy, contents_of, events, .. } = turn;
    copy.start_epoch(datastore.clock().uuid())?;
    let (path, now) = (copy.db().to_owned(), datastore.clock().now());
    let empty = copy.with_db(move |db| {
        make_empty(&path, || {
            let folder = base::paths::parent(&path);
            let backup = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
            db.backup("main", &backup, None::<fn(_)>)?;
            let kept = engine::restore::store_kept_copy(&backup, &path, "", now)?;
            if let Some(spent) =
                contents_of(db)?.spent_beyond(db, &Connection::open_in_memory()?)?
            {
                spent.leave_beside(&path)?;
            }
            Ok(kept)
        })
    });
    events(Event::Kept(empty.await?));
    approve(copy, contents_of, false).await
}

/// Refuses a reader a copy that was changed outside any turn, since it may be an older file that
/// lacks acknowledged commits. It hashes the database at most once for each change of its file times,
/// unless it finds changes.
///
/// False means "ask again": another process has the copy, and may be a write that is yet to refuse it.
pub async fn check_for_reader(turn: TurnContext<'_>, local: &Local) -> Result<bool> {
    let TurnContext { copy, contents_of, events, state, .. } = turn;
    // A commit log that lacks a published commit is restored, so only its extra commits could show.
    let approved = local.provenance.approved.clone().filter(|it| it.mark.is_none());
    let approved = approved.filter(|it| it.digest.is_some() || it.fingerprint.is_some());
    let times = FileTimes::read(copy.db());
    let is_known =
        |approved: &Signature| [approved.times, copy.read_times()].contains(&Some(times));
    // An open turn has checked the copy, and its commits build on the head.
    let is_in_turn = || TurnLock::open_turn(copy.shared_dir()).is_some();
    let Some(approved) = approved.filter(|it| !is_known(it) && !is_in_turn()) else {
        return Ok(true);
    };
    // In a folder that cannot be written, the next read hashes again.
    let remember = || {
        let _ = copy.set_read_times(times);
        true
    };
    match matches(copy, contents_of, approved).await {
        Ok(true) => return Ok(remember()),
        Ok(false) if !is_in_turn() => {}
        _ => return Ok(true),
    }
    let is_unfinished = TurnLock::unfinished_turn(copy.shared_dir()).is_some();
    let Some(head) = state.current().filter(|head| head.mark.cursor == 0 && !is_unfinished) else {
        events(Event::Warning(format!(
            "{} has changed since its last turn, so this read may show commits that are not published",
            copy.db().display()
        )));
        return Ok(true);
    };
    let is_left_alone =
        || !matches!(TurnLock::try_take(copy.shared_dir()), Ok(None)) && copy.state() == *local;
    if !is_left_alone() {
        return Ok(false);
    }
    match Box::pin(differences(turn, head, true)).await? {
        Some(news) if is_left_alone() => Err(reader_refusal(copy, &news)),
        Some(_) => Ok(false),
        None => Ok(remember()),
    }
}

fn reader_refusal(copy: &LocalCopy, news: &str) -> Error {
    refusal(copy, news).with_hint(
        "move the file away to read the published state, or settle it with `write \
         --local-changes=publish` or `write --local-changes=discard`",
    )
}
