//! Keeping a database for readers equal to a replica.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::assemble::Assembler;
use super::draft::Integrity;
use super::install::Manner;
use super::local::{State, companion};
use super::prepared::Prepared;
use super::{Reached, Request};
use crate::clock::{SharedClock, blocking};
use crate::replica::{FileId, Replica, Target};
use crate::{Context, Error, Kind, Result, Txid};

/// Between listings, a poll only asks for the next level 0 file.
const POLLS_PER_LISTING: u32 = 10;

/// Where a follower notes its TXID, as Litestream does.
pub fn position_file(db: &Path) -> PathBuf {
    companion(db, "-txid")
}

/// Restores the latest state to `request.db`, then each later one. It returns only on an error that
/// waiting cannot mend, or when the first restore fails.
pub async fn follow(
    replica: &Replica,
    request: Request,
    interval: Duration,
    integrity: Option<Integrity>,
    clock: &SharedClock,
) -> Result<Infallible> {
    let noted = fs::read_to_string(position_file(&request.db)).ok();
    let hint = noted.and_then(|text| text.trim().parse().ok());
    let request = Request { hint, target: Target::Latest, ..request };
    let assembler = Assembler::start(replica, clock, Target::Latest).await?;
    let (reached, state) = apply(assembler, request.clone(), None, integrity).await?;
    tracing::info!(txid = %reached.txid, "following the replica");

    let request = Request { progress: None, ..request };
    let mut follower = Follower { replica, clock, request, txid: reached.txid, state: Some(state) };
    let mut trouble: Option<Error> = None;
    let mut polls = 0;
    loop {
        tokio::time::sleep(interval).await;
        polls = (polls + 1) % POLLS_PER_LISTING;
        match follower.poll(polls == 0 || trouble.is_some()).await {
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

struct Follower<'a> {
    replica: &'a Replica,
    clock: &'a SharedClock,
    request: Request,
    txid: Txid,
    state: Option<State>,
}

impl Follower<'_> {
    async fn poll(&mut self, list: bool) -> Result<()> {
        if !list && self.replica.header(FileId::raw(self.txid.next())).await?.is_none() {
            return Ok(());
        }
        let assembler = Assembler::start(self.replica, self.clock, Target::Latest).await?;
        if assembler.catalog.newest() == Some(self.txid) {
            return Ok(());
        }
        let request = Request { hint: Some(self.txid), ..self.request.clone() };
        let (reached, state) = apply(assembler, request, self.state.take(), None).await?;
        if reached.txid < self.txid {
            tracing::warn!(from = %self.txid, to = %reached.txid, "the replica went back");
        }
        tracing::debug!(txid = %reached.txid, bytes = reached.bytes, "applied updates");
        (self.txid, self.state) = (reached.txid, Some(state));
        Ok(())
    }
}

async fn apply(
    assembler: Assembler,
    request: Request,
    installed: Option<State>,
    integrity: Option<Integrity>,
) -> Result<(Reached, State)> {
    let position = position_file(&request.db);
    let mut prepared = Prepared::new(assembler, request, Manner::Follow, installed).await?;
    if let Some(depth) = integrity {
        prepared.check_integrity(depth).await?;
    }
    let reached = prepared.reached();
    let (_, state) = prepared.put_in_place(Manner::Follow, None).await?;
    blocking(move || {
        let draft = companion(&position, ".tmp");
        fs::write(&draft, format!("{}\n", reached.txid))
            .and_then(|()| fs::rename(&draft, &position))
            .during(|| format!("write {}", position.display()))
    })
    .await?;
    Ok((reached, state))
}
