//! `restore -f`: keeping a database for readers equal to a replica.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::paths::companion;
use base::sys::access::give_to_folder_owner;
use base::{Context, Error, Kind, Result};
use replica::{FileId, Replica};

use crate::restore::Integrity;
use crate::restore::guard::{Guard, Keep, written_to};
use crate::restore::local::{Existing, State};
use crate::restore::prepared::Prepared;
use crate::restore::{Mode, Request, Restored, Target};
use replica::ancestry::Landmark;
use replica::assemble::Assembler;
use replica::point::header_at;

/// Between listings, a poll only asks for the next level 0 file.
const POLLS_PER_LISTING: u32 = 10;

/// Where a follower notes its TXID, as Litestream does.
pub fn position_file(db: &Path) -> PathBuf {
    companion(db, "-txid")
}

/// Restores the latest state to `request.db`, then each later one, until `stop`. It fails only when
/// the first restore fails, or on an error that waiting cannot mend.
///
/// Something else that writes to the output stops it. So does, without `force`, an output that was
/// written to since an earlier follower left it.
///
/// `stop` never cuts an install short, because read-only connections could not finish its journal.
pub async fn follow(
    replica: &Replica,
    request: Request,
    interval: Duration,
    integrity: Option<Integrity>,
    force: bool,
    clock: &SharedClock,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let mut stop = pin!(stop);
    let noted = fs::read_to_string(position_file(&request.db)).ok();
    let hint = noted.and_then(|text| text.trim().parse().ok());
    let request = Request { hint, target: Target::Latest, ..request };
    let first = async {
        let assembler = Assembler::start(replica, clock, Target::Latest).await?;
        let mut prepared = Prepared::new(assembler, request.clone(), Mode::Follow, None).await?;
        let guard = first_guard(&request, &prepared, force).await?;
        if let Some(depth) = integrity {
            prepared.check_integrity(depth).await?;
        }
        Result::<_>::Ok((prepared, guard))
    };
    let (prepared, guard) = tokio::select! {
        biased;
        () = &mut stop => return Ok(()),
        first = first => first?,
    };
    let request = Request { progress: None, ..request };
    let landmark = prepared.landmark();
    let (at, state) = install(&request, prepared, guard).await?;
    tracing::info!(txid = %at.txid, "following the replica");
    let mut follower = Follower { replica, clock, request, at, state, landmark };

    let mut trouble: Option<Error> = None;
    let mut polls = 0;
    loop {
        polls = (polls + 1) % POLLS_PER_LISTING;
        let poll = async {
            tokio::time::sleep(interval).await;
            follower.poll(polls == 0 || trouble.is_some()).await
        };
        let polled = tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            polled = poll => polled,
        };
        let outcome = match polled {
            Ok(Some((prepared, guard))) => follower.update(prepared, guard).await,
            other => other.map(drop),
        };
        match outcome {
            Ok(()) if trouble.take().is_some() => tracing::info!("following the replica again"),
            Ok(()) => {}
            Err(error) if matches!(error.kind, Kind::Usage | Kind::Refused | Kind::Failed) => {
                return Err(error);
            }
            Err(error) => {
                if polls == 0 || trouble.as_ref() != Some(&error) {
                    tracing::warn!(%error, txid = %follower.at.txid, "cannot follow the replica");
                }
                trouble = Some(error);
            }
        }
    }
}

async fn first_guard(request: &Request, prepared: &Prepared, force: bool) -> Result<Guard> {
    let Request { db, state_dir, hint, .. } = request;
    let (existing, found) = (prepared.existing(), prepared.fingerprints().0);
    // A follower that was killed may have installed a state and left no receipt of it.
    let was_installing = found.is_some_and(|it| state_dir.was_installing(it));
    // With no receipt of the noted TXID, the difference may be the work of Litestream's follower.
    let is_ours = state_dir.receipt().is_some_and(|it| Some(it.header.max) == *hint);
    match existing {
        Existing::Missing if !force && found.is_none() => Ok(Guard::NewFile),
        Existing::Altered if !force && is_ours && !was_installing => {
            Err(written_to(db).during("cannot resume follow mode"))
        }
        _ => prepared.guard(Keep::UnlessInReplica).await,
    }
}

async fn install(request: &Request, prepared: Prepared, guard: Guard) -> Result<(Restored, State)> {
    let (state_dir, (found, next)) = (request.state_dir.clone(), prepared.fingerprints());
    let present = match guard {
        Guard::Follower { installed } => Some(installed),
        _ => found,
    };
    // Where this cannot be written, neither can the receipt that it stands in for.
    let _ = blocking(move || state_dir.note_installing(present, next)).await;
    let (restored, state) = prepared.put_in_place(Mode::Follow, guard).await?;
    if let Some(kept) = &restored.kept {
        tracing::warn!(path = %kept.display(), "kept the old output, which may hold commits that the replica lacks");
    }
    let (position, text) = (position_file(&request.db), format!("{}\n", restored.txid));
    blocking(move || {
        let draft = companion(&position, ".tmp");
        let write = || {
            fs::write(&draft, text)?;
            give_to_folder_owner(&draft);
            fs::rename(&draft, &position)
        };
        write().during(|| format!("write {}", position.display()))
    })
    .await?;
    tracing::debug!(txid = %restored.txid, bytes = restored.bytes, "applied updates");
    Ok((restored, state))
}

struct Follower<'a> {
    replica: &'a Replica,
    clock: &'a SharedClock,
    request: Request,
    /// What was installed last.
    at: Restored,
    state: State,
    landmark: Landmark,
}

impl Follower<'_> {
    /// The next state to install, if there is one.
    async fn poll(&self, list: bool) -> Result<Option<(Prepared, Guard)>> {
        let txid = self.at.txid;
        if !list && self.replica.header(FileId::level0(txid.next())).await?.is_none() {
            return Ok(None);
        }
        let assembler = Assembler::start(self.replica, self.clock, Target::Latest).await?;
        if assembler.catalog.newest() == Some(txid) && self.request.db.exists() {
            // Another history may have taken the replica's place, and have as many TXIDs.
            let newest = header_at(self.replica, &assembler.catalog, txid).await?;
            if newest.digest.is_none_or(|digest| digest == self.at.digest) {
                return Ok(None);
            }
        }
        let request = Request { hint: Some(txid), ..self.request.clone() };
        let prepared =
            Prepared::new(assembler, request, Mode::Follow, Some(self.state.clone())).await?;
        let guard = self.guard(&prepared).await?;
        Ok(Some((prepared, guard)))
    }

    /// If the replica has lost commits or holds another history, the output may be their only copy.
    async fn guard(&self, prepared: &Prepared) -> Result<Guard> {
        let installed = self.state.fingerprint();
        if prepared.fingerprints().0 != Some(installed)
            || prepared.comes_after(&self.landmark).await?
        {
            return Ok(Guard::Follower { installed });
        }
        let (from, to) = (self.at.txid, prepared.reached().txid);
        if to < from {
            tracing::warn!(%from, %to, "the replica went back");
        } else {
            tracing::warn!(%from, %to, "the replica may hold another history");
        }
        Ok(Guard::Keep { except: None })
    }

    async fn update(&mut self, prepared: Prepared, guard: Guard) -> Result<()> {
        let landmark = prepared.landmark();
        (self.at, self.state) = install(&self.request, prepared, guard).await?;
        self.landmark = landmark;
        Ok(())
    }
}
