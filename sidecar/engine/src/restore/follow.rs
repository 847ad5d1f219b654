//! Keeping a database for readers equal to a replica.

use std::fs;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::paths::companion;
use base::{Context, Error, Kind, Result, Txid};
use ltx::digest::Digest;
use replica::{FileId, Replica};

use super::assemble::Assembler;
use super::install::Manner;
use super::integrity::Integrity;
use super::local::{Existing, State};
use super::point::header_at;
use super::prepared::Prepared;
use super::{Reached, Request, Target};

/// Between listings, a poll only asks for the next level 0 file.
const POLLS_PER_LISTING: u32 = 10;

/// Where a follower notes its TXID, as Litestream does.
pub fn position_file(db: &Path) -> PathBuf {
    companion(db, "-txid")
}

/// Restores the latest state to `request.db`, then each later one, until `stop`. It fails only on
/// an error that waiting cannot mend, or when the first restore fails.
///
/// Without `force`, it refuses an output that was written to since an earlier follower left it.
///
/// An install is never cut short: read-only connections could not finish its journal.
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
        let mut prepared = Prepared::new(assembler, request.clone(), Manner::Follow, None).await?;
        if !force {
            refuse_local_commits(&request, &prepared)?;
        }
        if let Some(depth) = integrity {
            prepared.check_integrity(depth).await?;
        }
        Result::<_>::Ok(prepared)
    };
    let prepared = tokio::select! {
        biased;
        () = &mut stop => return Ok(()),
        prepared = first => prepared?,
    };
    let (request, Reached { txid, digest, .. }) =
        (Request { progress: None, ..request }, prepared.reached());
    let mut follower = Follower { replica, clock, request, txid, digest, state: None };
    follower.install(prepared).await?;
    tracing::info!(%txid, "following the replica");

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
            Ok(Some(prepared)) => follower.install(prepared).await,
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
                    tracing::warn!(%error, txid = %follower.txid, "cannot follow the replica");
                }
                trouble = Some(error);
            }
        }
    }
}

/// Only our own receipt of the noted TXID shows that a difference is not another follower's work.
fn refuse_local_commits(request: &Request, prepared: &Prepared) -> Result<()> {
    let (Request { db, state_dir, hint, .. }, (found, _)) = (request, prepared.fingerprints());
    let is_ours = state_dir.receipt().is_some_and(|it| Some(it.header.max) == *hint);
    let is_intended = found.is_some_and(|found| state_dir.was_installing(found));
    if prepared.existing() != Existing::Altered || !is_ours || is_intended {
        return Ok(());
    }
    Err(Error::refused(format!(
        "cannot resume follow mode: {} has been written to since it was restored; it was not changed",
        db.display()
    ))
    .with_hint("move it away, or use -force to discard those commits"))
}

struct Follower<'a> {
    replica: &'a Replica,
    clock: &'a SharedClock,
    request: Request,
    txid: Txid,
    digest: Digest,
    state: Option<State>,
}

impl Follower<'_> {
    /// The next state to install, if there is one.
    async fn poll(&mut self, list: bool) -> Result<Option<Prepared>> {
        if !list && self.replica.header(FileId::level0(self.txid.next())).await?.is_none() {
            return Ok(None);
        }
        let assembler = Assembler::start(self.replica, self.clock, Target::Latest).await?;
        if assembler.catalog.newest() == Some(self.txid) && self.request.db.exists() {
            // Another history may have taken the replica's place, and have as many TXIDs.
            let newest = header_at(self.replica, &assembler.catalog, self.txid).await?;
            if newest.digest.is_none_or(|digest| digest == self.digest) {
                return Ok(None);
            }
        }
        let request = Request { hint: Some(self.txid), ..self.request.clone() };
        Prepared::new(assembler, request, Manner::Follow, self.state.take()).await.map(Some)
    }

    async fn install(&mut self, prepared: Prepared) -> Result<()> {
        let (reached, position) = (prepared.reached(), position_file(&self.request.db));
        let (dir, (_, fingerprint)) = (self.request.state_dir.clone(), prepared.fingerprints());
        // Where it cannot be written, neither can a receipt.
        let _ = blocking(move || dir.note_installing(fingerprint)).await;
        let (_, state) = prepared.put_in_place(Manner::Follow, None).await?;
        blocking(move || {
            let draft = companion(&position, ".tmp");
            fs::write(&draft, format!("{}\n", reached.txid))
                .and_then(|()| fs::rename(&draft, &position))
                .during(|| format!("write {}", position.display()))
        })
        .await?;
        if reached.txid < self.txid {
            tracing::warn!(from = %self.txid, to = %reached.txid, "the replica went back");
        }
        tracing::debug!(txid = %reached.txid, bytes = reached.bytes, "applied updates");
        (self.txid, self.digest, self.state) = (reached.txid, reached.digest, Some(state));
        Ok(())
    }
}
