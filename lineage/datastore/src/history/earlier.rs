//! A point as a temporary database, for a rollback.

use std::path::{Path, PathBuf};

use base::Result;
use base::clock::blocking;
use engine::restore::{self, Prepared, Request, Target};
use jiff::Timestamp;
use replica::timeline::{Found, Tag};

use super::names::PointId;
use crate::contents::ContentsOf;
use crate::context::progress;
use crate::copy::database::open;
use crate::{Datastore, Events};

/// Dropping it deletes the database.
pub struct Earlier {
    path: PathBuf,
    _files: Prepared,
}

impl Earlier {
    /// Restores the point beside the copy at `db`, which is not touched.
    pub async fn fetch(
        datastore: &Datastore,
        contents_of: ContentsOf,
        Found { point, state }: &Found,
        db: &Path,
        events: &Events,
    ) -> Result<Self> {
        let clock = datastore.clock();
        let request = Request {
            target: Target::Txid(state.txid),
            remember: false,
            progress: Some(progress(events)),
            // No file has this name, and none is created.
            ..Request::new(db.with_file_name(clock.uuid()))
        };
        let mut files = restore::prepare(&state.replica, request, clock).await?;
        // Litestream's files have no digest, and it is known to lose pages.
        let last = state.replica.header(state.plan[state.plan.len() - 1].id).await;
        if !last.is_ok_and(|header| header.is_some_and(|header| header.digest.is_some())) {
            files.check_integrity(restore::Integrity::Full).await?;
        }
        if let Some(id) = PointId::parse(&point.id) {
            cut_to_point(&mut files, contents_of, id, clock.now()).await?;
        }
        Ok(Self { path: files.database().await?, _files: files })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Gives `db` these pages in one transaction, after `tag` has kept what it has. `None` if it has
    /// them already.
    pub async fn replace(
        &self,
        db: &Path,
        tag: impl Future<Output = Result<Option<Tag>>>,
    ) -> Result<Option<Tag>> {
        let (source, target) = (self.path.clone(), db.to_owned());
        let source = blocking(move || {
            let source = with_page_size_of(&target, source)?;
            let fingerprint = |db| restore::local_hashes(db).map(|it| it.map(|it| it.fingerprint));
            let differs = fingerprint(&source)? != fingerprint(&target)?;
            Result::<_>::Ok(differs.then_some(source))
        });
        let Some(source) = source.await? else { return Ok(None) };
        let tag = tag.await?;
        engine::rollback::copy_into(&source, db).await.map(|()| tag)
    }
}

/// A database in WAL mode cannot change its page size, so the point takes the one that it has now.
fn with_page_size_of(db: &Path, point: PathBuf) -> Result<PathBuf> {
    let size = |db: &rusqlite::Connection| {
        db.pragma_query_value(None, "page_size", |row| row.get::<_, u32>(0))
    };
    let (wanted, source) = (size(&open(db)?)?, open(&point)?);
    if size(&source)? == wanted {
        return Ok(point);
    }
    let resized = point.with_extension("resized");
    source.pragma_update(None, "page_size", wanted)?;
    source.execute("VACUUM INTO ?1", [resized.to_string_lossy()])?;
    Ok(resized)
}

/// Drops the commits that a commit log got between the reading of a head's mark and its sync.
pub async fn cut_to_point(
    restored: &mut Prepared,
    contents_of: ContentsOf,
    PointId { cursor, .. }: PointId,
    now: Timestamp,
) -> Result<()> {
    let path = restored.database().await?;
    blocking(move || {
        let db = open(&path)?;
        let contents = contents_of(&db)?;
        if contents.mark(&db)?.cursor > cursor {
            contents.truncate(&db, &contents.mark_at(&db, cursor)?, now)?;
        }
        Ok(())
    })
    .await
}
