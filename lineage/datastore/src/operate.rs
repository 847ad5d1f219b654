//! An operator's way out of a fork or a move: export a lineage, choose one, drop a kept one.

use std::path::Path;
use std::sync::Arc;

use base::clock::blocking;
use base::{Code, Error, Kind, Result, Txid};
use engine::replicator::{Replicator, Settings, Standing};
use engine::restore::{self, Request, Seeding};
use engine::state_dir::StateDir;
use replica::encryption::{Progress, Record, Survey};

use crate::collect::delete_kept;
use crate::contents::ContentsOf;
use crate::context::progress;
use crate::copy::database::open;
use crate::history::{self, History};
use crate::holder::Machine;
use crate::lease::{self, Availability, Lease};
use crate::publish::{confirm_lineage, new_head};
use crate::record::{Head, Part};
use crate::start::create_start;
use crate::state::{self, DatastoreState, Disposal, Lineage, StateCache};
use crate::update::restore_head;
use crate::{Datastore, Event, Events, Fence, encryption, kept, uploads};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chosen {
    /// The chosen lineage, or the new one that goes on from it.
    pub current: Fence,
    pub kept: Vec<Fence>,
}

/// What an operator can do to a datastore without a copy of it.
pub struct Operator {
    pub datastore: Datastore,
    pub contents_of: ContentsOf,
    pub events: Events,
}

impl Operator {
    async fn state(&self) -> Result<DatastoreState> {
        let state = state::read_unchecked(&self.datastore, &mut StateCache::default()).await?;
        kept::with_saved_records(&self.datastore, state).await
    }

    fn request(&self, path: &Path) -> Request {
        Request { remember: false, progress: Some(progress(&self.events)), ..Request::new(path) }
    }

    /// Restores a lineage to a new file, whatever root it was started under: its head, or with
    /// `unpublished` its newest upload. That is also the default where it was kept for its uploads.
    pub async fn export(&self, lineage: Fence, unpublished: bool, path: &Path) -> Result<Txid> {
        if path.symlink_metadata().is_ok() {
            return Err(Error::refused(format!("{} exists, and was not changed", path.display()))
                .with_hint("name a new file with --output"));
        }
        self.datastore.open_for_restore();
        let (datastore, state) = (&self.datastore, self.state().await?);
        let found = find(&state, lineage)?;
        let newest = datastore.restorable(lineage).await?;
        let wants_newest = unpublished || kept::is_kept_for_uploads(datastore, found).await?;
        if let Some(head) = found.head.as_ref().filter(|_| !wants_newest) {
            self.export_head(head, path).await?;
            if newest > Some(head.txid) {
                let more = format!(
                    "lineage {lineage} has uploads past its head; --unpublished exports them too"
                );
                (self.events)(Event::Warning(more));
            }
            return Ok(head.txid);
        }
        newest
            .ok_or_else(|| ineligible(format!("lineage {lineage} has no upload that restores")))?;
        let replica = datastore.replica(lineage);
        let restore = restore::create(&replica, self.request(path), datastore.clock());
        Ok(datastore.watched(restore).await?.txid)
    }

    async fn export_head(&self, head: &Head, path: &Path) -> Result<()> {
        let restore =
            restore_head(&self.datastore, self.contents_of, head, self.request(path), false);
        restore.await?.0.create().await.map(drop)
    }

    /// Makes the history go on from `lineage`, under this root, and keeps every other. If
    /// `interrupted` resolves first, it gives the lease back and fails with that error.
    pub async fn choose(
        &self,
        lineage: Fence,
        machine: &dyn Machine,
        interrupted: impl Future<Output = Error>,
    ) -> Result<Chosen> {
        let state = self.state().await?;
        state.check_keys(self.datastore.keys())?;
        published(&state, lineage)?;
        let choose = async |lease: &Lease| self.choose_under(lease, lineage, machine).await;
        let hint = "no lineage was deleted; run the same command again";
        self.under_lease(&state, machine, interrupted, hint, choose).await
    }

    /// Rewrites every file and chunk for the recipients of the datastore's keys, under the lease.
    pub async fn encrypt(
        &self,
        machine: &dyn Machine,
        interrupted: impl Future<Output = Error>,
        progress: Progress<'_>,
    ) -> Result<(Survey, Record)> {
        encryption::check(&self.datastore).await?;
        let rewrite =
            async |lease: &Lease| encryption::rewrite(&self.datastore, lease, progress).await;
        let hint = "nothing is lost, but no turn can write until you run the same command again";
        self.under_lease(&self.state().await?, machine, interrupted, hint, rewrite).await
    }

    async fn under_lease<T>(
        &self,
        state: &DatastoreState,
        machine: &dyn Machine,
        interrupted: impl Future<Output = Error>,
        hint: &str,
        work: impl AsyncFnOnce(&Lease) -> Result<T>,
    ) -> Result<T> {
        let datastore = &self.datastore;
        let fence = match lease::availability(datastore, machine).await? {
            Availability::Free(highest) => Fence::after(highest.max(state.highest_fence()))?,
            Availability::Taken(holder) => return Err(lease::busy(&holder)),
        };
        let lease = Lease::take(datastore, machine, fence, lease::TTL).await?;
        let lease = lease.ok_or_else(|| lease::busy(lease::RIVAL))?;
        let outcome = tokio::select! {
            biased;
            error = interrupted => Err(error),
            outcome = datastore.watched(work(&lease)) => outcome,
        };
        // A lease that stays expires by itself.
        let _ = lease.release(outcome.as_ref().err()).await;
        outcome.map_err(|error| match error.hint {
            Some(_) => error,
            None => error.with_hint(hint),
        })
    }

    async fn choose_under(
        &self,
        lease: &Lease,
        lineage: Fence,
        machine: &dyn Machine,
    ) -> Result<Chosen> {
        lease.check().await?;
        let (datastore, state) = (&self.datastore, self.state().await?);
        state.check_keys(datastore.keys())?;
        let head = published(&state, lineage)?;
        let others = (state.lineages.values())
            .filter(|it| it.published().is_some() && (it.fence != lineage || !state.is_ours(it)));
        let kept: Vec<_> = others.map(|other| other.fence).collect();
        let fence = lease.fence().await;
        let txid = self.go_on_from(&state, head, fence).await?;

        if txid.is_some() {
            let state = state::read_lineages(datastore, &mut StateCache::default()).await?;
            history::keep(datastore, &state).await?;
            if state.current().is_some_and(|current| current.fence != lineage) {
                let history = History::of(datastore, state);
                history.tag_unless_damaged("before-choose", &self.events).await?;
            }
        }
        // Before the new lineage counts, or the next writer would collect the others.
        for &other in &kept {
            kept::keep(datastore, other).await?;
        }
        if let Some(txid) = txid {
            // The start comes last. Without a head, it would make a moved datastore look empty.
            let head = new_head(datastore, fence, txid, fence, head.mark.clone());
            datastore.ensure(&Part::Head(fence).key(fence), &head).await?;
            confirm_lineage(datastore, fence, txid).await?;
            lease.check().await?;
            create_start(datastore, fence, Some(lineage), machine.me().holder).await?;
            lease.check().await?;
        }
        let current = if txid.is_some() { fence } else { lineage };
        let state = state::read_lineages(datastore, &mut StateCache::default()).await?;
        history::keep(datastore, &state).await?;
        for (other, _) in state.collection(current).iter().filter(|it| it.1 == Disposal::Retire) {
            kept::retire(datastore, other).await?;
        }
        Ok(Chosen { current, kept })
    }

    /// Proves that `head` restores, and gives the replica at `fence` that state, with every data
    /// version number spent that another lineage has used. `None` if the head can stay as it is.
    async fn go_on_from(
        &self,
        state: &DatastoreState,
        head: &Head,
        fence: Fence,
    ) -> Result<Option<Txid>> {
        let is_current = state.current() == Some(head)
            && state.refusal().is_none()
            && state.lineages[&head.fence].parts.contains(&Part::Started);
        if is_current && state.lineages.len() == 1 {
            return Ok(None);
        }
        let scratch = tempfile::tempdir()?;
        let dir = scratch.path().join("private");
        base::sys::fs::create_private_dir(&dir)?;
        let db = dir.join("chosen.db");
        self.export_head(head, &db).await?;
        if state.current().is_some_and(|current| current.fence != head.fence) {
            self.require_chunks(head.fence, &db).await?;
        }
        let raised = self.raise_above_all(state, head, &db, fence).await?;
        if is_current && !raised {
            return Ok(None);
        }

        let (datastore, clock) = (&self.datastore, self.datastore.clock());
        let (from, to) = (datastore.replica(head.fence), datastore.replica(fence));
        if !raised
            && let Seeding::Seeded { txid, .. } = restore::seed(
                &from,
                head.txid,
                &to,
                &StateDir::beside(&db),
                async { Ok(()) },
                clock,
            )
            .await?
        {
            return Ok(Some(txid));
        }
        let settings = Settings { maintenance: None, watch: false, ..Settings::new(db) };
        let unpublished = Arc::new(Standing::Current { head: None });
        match Replicator::start(settings, to, clock.clone(), Some(unpublished)).stop().await? {
            None => Err(Error::failed("the restored database vanished before its upload")),
            uploaded => Ok(uploaded),
        }
    }

    /// swamp sweeps the chunks that the current lineage does not name, and cannot catch up with a log
    /// that lacks one. The history has copies of them for as long as it has points that name them.
    async fn require_chunks(&self, lineage: Fence, db: &Path) -> Result<()> {
        let (path, contents_of) = (db.to_owned(), self.contents_of);
        let needed = move || open(&path).and_then(|db| contents_of(&db)?.chunk_keys(&db));
        let keys = blocking(needed).await?;
        history::put_chunks_back(&self.datastore, &[].into(), &keys).await.map_err(|error| {
            match error.hint.clone().filter(|_| error.has_code(Code::DataBlobDamaged)) {
                Some(hint) => error.during(format!("lineage {lineage}")).with_hint(format!(
                    "{hint}; `swamp-sidecar lineage export {lineage}` gets the log without them"
                )),
                None => error,
            }
        })
    }

    /// Spends, in `db`, the version numbers that any lineage has used. False if that changed nothing.
    async fn raise_above_all(
        &self,
        state: &DatastoreState,
        chosen: &Head,
        db: &Path,
        fence: Fence,
    ) -> Result<bool> {
        let Self { datastore, contents_of, events } = self;
        let (path, contents_of) = (db.to_owned(), *contents_of);
        if blocking(move || contents_of(&open(&path)?).map(|it| !it.has_history())).await? {
            return Ok(false);
        }
        let mut raised = false;
        for lineage in state.lineages.values() {
            let head = lineage.published().map(|head| head.txid);
            let txids = [datastore.restorable(lineage.fence).await?, head].into_iter();
            let txids =
                txids.filter(|&txid| lineage.fence != chosen.fence || txid > head).flatten();
            let beyond = uploads::beyond(
                datastore,
                contents_of,
                lineage.fence,
                txids,
                self.request(db),
                events,
            );
            let Some(spent) = beyond.await?.spent else { continue };
            let db = db.to_owned();
            match blocking(move || spent.raise(&open(&db)?, fence)).await {
                // A log that we cannot change can still be chosen.
                Err(error) if matches!(error.kind, Kind::Refused | Kind::Damaged) => {
                    events(uploads::warning(lineage.fence, &error));
                }
                changed => raised |= changed?,
            }
        }
        Ok(raised)
    }

    /// Deletes a lineage that was kept. No turn needs those, so it takes no lease.
    pub async fn drop_kept(&self, lineage: Fence) -> Result<()> {
        let state = state::read_unchecked(&self.datastore, &mut StateCache::default()).await?;
        let found = find(&state, lineage)?;
        if !found.is_kept() || state.current().is_none_or(|head| head.fence <= lineage) {
            return Err(ineligible(format!(
                "lineage {lineage} is not a kept one below the current one, so it stays"
            ))
            .with_hint("`swamp-sidecar lineage choose N` goes on from N and keeps the others"));
        }
        let deleted = delete_kept(&self.datastore, found).await;
        deleted.map_err(|error| {
            error.with_hint("it may be partly deleted; run the same command again")
        })
    }
}

fn find(state: &DatastoreState, lineage: Fence) -> Result<&Lineage> {
    state.lineages.get(&lineage).ok_or_else(|| {
        let all: Vec<_> = state.lineages.keys().map(Fence::to_string).collect();
        let all = if all.is_empty() { "none".into() } else { all.join(", ") };
        ineligible(format!("{} has no lineage {lineage}; it has {all}", state.root))
    })
}

fn published(state: &DatastoreState, lineage: Fence) -> Result<&Head> {
    let head = find(state, lineage)?.published();
    head.ok_or_else(|| ineligible(format!("lineage {lineage} was never published")))
}

fn ineligible(message: String) -> Error {
    Error::of(Code::LineageNotEligible, message)
}
