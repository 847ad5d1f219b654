//! Whether a replica equals a database that may be written all the while.
//!
//! The two need never be at the same commit, so pages are judged one by one. A page that differs is
//! a suspect. It is cleared when the replica gets the same content, or when the replica has caught
//! up with the start of the check and the page has been written since. A suspect that remains holds
//! a commit that the replica lacks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::{Code, Context, Error, Kind, Pgno, Result};
use jiff::Timestamp;
use ltx::digest::PageHash;
use ltx::{Header, batch_pages};
use replica::{Replica, roll_forward};
use tokio::time::{Instant, sleep};

use super::{Check, Verdict};
use crate::capture::open_view;
use crate::restore::draft::Draft;
use crate::restore::local::State;
use crate::restore::{Finding, Integrity, examine};
use crate::state_dir::Receipt;
use crate::state_dir::StateDir;

const POLL: Duration = Duration::from_millis(250);
/// How many syncs a difference must outlast. A page that the application changes and changes back
/// can look unwritten after one sync, but hardly after this many.
const SYNCS_MAX: usize = 6;
/// Where page 1 names the first page of the free list.
const FREE_LIST_OFFSET: usize = 32;

/// The live database at the start of a check.
#[derive(Clone)]
pub(super) struct Live {
    db: PathBuf,
    state: State,
    seen_at: Timestamp,
    receipt: Option<Receipt>,
}

impl Live {
    pub async fn observe(check: &Check, clock: &SharedClock) -> Result<Option<Self>> {
        let live = match check.live.clone() {
            Some(db) => {
                let seen_at = clock.now();
                Some(
                    blocking(move || {
                        let state = open_view(&db).and_then(|view| State::of(&view));
                        let state = state.during(|| format!("read {}", db.display()))?;
                        let receipt = StateDir::beside(&db).receipt();
                        Result::<_>::Ok(Self { db, state, seen_at, receipt })
                    })
                    .await?,
                )
            }
            None => None,
        };
        if let Some(replicator) = &check.replicator {
            replicator.sync().await?;
        }
        Ok(live)
    }

    /// `draft` is the replica's state at `header`. Returns `None` if the replica lacks nothing.
    pub async fn compare(
        self,
        replica: &Replica,
        mut header: Header,
        draft: Draft,
        check: &Check,
    ) -> Result<Option<Verdict>> {
        let (live, mut stored, mut suspects) = blocking(move || {
            let suspects = self.suspects(&draft)?;
            Result::<_>::Ok((self, draft.state.table, suspects))
        })
        .await?;
        let before = &live.state.table;
        let deadline = Instant::now() + check.wait;
        let mut syncs = 0;
        while !suspects.is_empty() {
            if let Some(replicator) = &check.replicator {
                replicator.sync().await.map_err(unchecked)?;
                syncs += 1;
            }
            let catalog = replica.list_settled().await?;
            let files = catalog.plan_from(Some(header.max), catalog.latest()?)?;
            let earlier = stored.clone();
            if !files.is_empty() {
                header = roll_forward(replica, &files, &mut stored).await?;
            }
            suspects.retain(|&page| stored.get(page) != before.get(page));
            if syncs > 0 || header.time >= live.seen_at {
                let (db, pages) = (live.db.clone(), suspects.clone());
                let mut now =
                    blocking(move || hashes(&db, &pages)).await.map_err(unchecked)?.into_iter();
                suspects.retain(|&page| {
                    now.next().flatten() == before.get(page)
                        && stored.get(page) == earlier.get(page)
                });
            }

            let Some(first) = suspects.first() else { break };
            let difference = Error::damaged(format!(
                "the replica at TXID {} differs from {} in {} of its pages, the first being page {first}",
                header.max,
                live.db.display(),
                suspects.len(),
            ));
            if syncs == SYNCS_MAX {
                return Ok(Some(Verdict::Broken(difference)));
            }
            if syncs == 0 && Instant::now() >= deadline {
                return Ok(Some(Verdict::Differs(difference)));
            }
            sleep(POLL).await;
        }
        Ok(None)
    }

    fn suspects(&self, draft: &Draft) -> Result<Vec<Pgno>> {
        let (live, stored) = (&self.state, &draft.state);
        let installed = self.receipt.as_ref().is_some_and(|receipt| {
            receipt.fingerprint == live.fingerprint()
                && receipt.header.digest == Some(stored.table.digest())
        });
        if installed || live.fingerprint() == stored.fingerprint() {
            return Ok(Vec::new());
        }
        let unused = free_leaves(draft)?;
        let pages = live.table.pages().max(stored.table.pages()).pages(draft.page_size());
        let differs = |&page: &Pgno| match page {
            Pgno::FIRST => live.first_page_content() != stored.first_page_content(),
            _ => live.table.get(page) != stored.table.get(page) && !unused.contains(&page),
        };
        Ok(pages.filter(differs).collect())
    }
}

/// What SQLite's check finds wrong with the live database, if anything.
pub(super) async fn live_damage(check: &Check) -> Option<Error> {
    let db = check.live.clone()?;
    blocking(move || {
        // While this is open, closing the check's connection neither checkpoints the database nor
        // drops this process's locks on it.
        let _view = open_view(&db).ok()?;
        let Ok(Finding::Damaged(error)) = examine(&db, Integrity::Full) else { return None };
        let error = unchecked(error).during(format!("{} itself is damaged", db.display()));
        Some(
            error
                .with_code(Code::DatabaseDamaged)
                .with_hint("mend it, or restore a sound state from the replica"),
        )
    })
    .await
}

/// Damage to the live database must not be reported as damage to the replica.
fn unchecked(error: Error) -> Error {
    if error.kind == Kind::Damaged { Error { kind: Kind::Failed, ..error } } else { error }
}

/// Free pages that hold nothing. SQLite does not always write them, so their bytes mean nothing.
fn free_leaves(draft: &Draft) -> Result<BTreeSet<Pgno>> {
    let words = |bytes: &[u8]| -> Vec<u32> {
        bytes.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word)).collect()
    };
    let (mut leaves, mut trunks) = (BTreeSet::new(), BTreeSet::new());
    let mut next = words(&draft.state.first_page[FREE_LIST_OFFSET..])[0];
    while let Some(trunk) = Pgno::new(next).filter(|&page| draft.state.table.pages().holds(page))
        && trunks.insert(trunk)
    {
        let trunk = words(&draft.read(&[trunk])?);
        leaves
            .extend(trunk[2..].iter().take(trunk[1] as usize).filter_map(|&page| Pgno::new(page)));
        next = trunk[0];
    }
    Ok(leaves)
}

/// The present hash of each of some ascending pages; `None` beyond the end of the database.
fn hashes(db: &Path, pages: &[Pgno]) -> Result<Vec<Option<PageHash>>> {
    let view = open_view(db)?;
    let size = view.page_size();
    let present = &pages[..pages.partition_point(|&page| view.pages().holds(page))];
    let mut hashes = Vec::with_capacity(pages.len());
    for batch in present.chunks(batch_pages(size)) {
        let content = view.read(batch)?;
        let pages = batch.iter().zip(content.chunks_exact(size.bytes()));
        hashes.extend(pages.map(|(&page, bytes)| Some(PageHash::of(page, bytes))));
    }
    hashes.resize(pages.len(), None);
    Ok(hashes)
}
