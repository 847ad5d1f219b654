//! The uploader: a state machine that brings one replica up to the database, and proves it.
//!
//! ```text
//! Unreconciled ── listed, admitted ─▶ InStep ── sent ─▶ Uncertain ── stored ─▶ InStep
//!      ▲                                │                   │
//!      └── the file may have changed ───┴── an earlier upload of ours has the TXID
//!
//! any state ── refused, or another writer ─▶ Halted
//! ```
//!
//! One create-only write settles what a TXID holds: a level 0 file with the pages that differ from
//! the replica's. Only an empty replica starts with a level 9 file, followed by a level 0 file
//! that Litestream needs. A replica that has lost files gets a snapshot of the TXID just claimed,
//! because a snapshot at a new TXID would not collide with another writer's level 0 file.

use std::sync::Arc;

use base::mutex::lock;
use base::{Code, Error, Kind, Result, Txid};
use futures::future::OptionFuture;
use replica::encryption::Rekeying;

use super::claim::{self, Claim};
use super::destination::Destination;
use super::diff::{self, Diff, Position};
use super::moved_records;
use super::ownership::other_writer;
use super::reconcile::{self, Reconciled};
use super::records::Records;
use super::request::{Reached, SyncRequest};
use super::upload::{Image, Upload};
use crate::admission::{Gate, Outcome, Seat};
use crate::capture::Capture;
use crate::lineage::Guard;

#[derive(Clone)]
enum State {
    /// What the replica holds is not known, or the database has yet to be admitted to it.
    Unreconciled {
        last: Option<Position>,
    },
    InStep(Position),
    /// An upload was sent and may have been stored. Only the same bytes may be sent for its TXID.
    Uncertain {
        last: Position,
        attempt: Arc<Upload>,
    },
    Halted(Error),
}

pub struct Uploader {
    pub(super) capture: Arc<Capture>,
    pub(super) destination: Arc<Destination>,
    state: State,
    gate: Gate,
    records: Records,
    /// Whether an upload has held back checkpoints since [`Self::take_streamed`].
    streamed: bool,
    /// Until a checkpoint has saved what that flush may have lost.
    has_failed_flush: bool,
    /// Until the replica is recorded as encrypted for this writer's recipients.
    rekeying: Option<Rekeying>,
}

impl Uploader {
    pub fn new(capture: Arc<Capture>, destination: Arc<Destination>, seat: Option<Seat>) -> Self {
        Self {
            state: State::Unreconciled { last: None },
            gate: Gate::new(&capture, &destination.subscriber, &destination.replica, seat),
            records: Records::new(&destination.subscriber.settings),
            streamed: false,
            has_failed_flush: false,
            rekeying: None,
            capture,
            destination,
        }
    }

    pub(super) fn halted(&self) -> Option<Error> {
        match &self.state {
            State::Halted(reason) => Some(reason.clone()),
            _ => None,
        }
    }

    /// Whether the database is known to lack commits of the replica, and waits to be caught up.
    pub(super) fn is_behind(&self) -> bool {
        self.gate.is_behind
    }

    /// Resolves when another replica waits for this one to judge a database that was attached anew.
    pub(super) async fn summoned(&self) {
        match &self.gate.seat {
            Some(seat) => seat.summoned().await,
            None => std::future::pending().await,
        }
    }

    pub(super) fn take_streamed(&mut self) -> bool {
        std::mem::take(&mut self.streamed)
    }

    /// Learns what the replica holds and has the database admitted, without uploading.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        while let State::Unreconciled { .. } = self.state {
            self.step(SyncRequest::UNASKED).await?;
        }
        Ok(())
    }

    /// Makes the database as it is now restorable.
    pub(super) async fn round(&mut self, request: SyncRequest) -> Result<Reached> {
        self.destination.cache().damaged |= request.repair;
        self.destination.cache().needs_listing |= request.listing;
        loop {
            if let Some(reached) = self.step(request).await? {
                self.gate.spend_consent().await;
                self.gate.forget_predecessor();
                // After the upload, so that whoever the warden lets in next is sure to find it.
                if let Some(warden) =
                    self.capture.settings.warden.as_ref().filter(|_| request.proof)
                {
                    warden.permit().await?;
                }
                return Ok(reached);
            }
        }
    }

    /// One transition. `None` means that more are needed.
    async fn step(&mut self, request: SyncRequest) -> Result<Option<Reached>> {
        let needs_listing = self.destination.cache().needs_listing;
        let result = match self.state.clone() {
            State::Halted(reason) => Err(reason),
            State::Unreconciled { last } => self.meet_replica(last).await.map(|()| None),
            State::InStep(last) if needs_listing => self.list(last, None).await.map(|()| None),
            State::InStep(last) => self.upload_changes(last, request).await,
            State::Uncertain { last, attempt } if needs_listing => {
                self.list(last, Some(&attempt)).await.map(|()| None)
            }
            State::Uncertain { last, attempt } => self.send(last, attempt).await.map(|()| None),
        };
        // A writer that the warden has let in after us is no mistake of the user's.
        let result = match (result, &self.capture.settings.warden) {
            (Err(error), Some(warden)) if error.has_code(Code::ReplicaHasAnotherWriter) => {
                warden.permit().await.and(Err(error))
            }
            (result, _) => result,
        };
        result.inspect_err(|error| {
            // After a failure, a listing is a cheap way to learn that the store is back.
            self.destination.cache().needs_listing = true;
            self.gate.seat.iter().filter(|_| error.kind != Kind::Refused).for_each(Seat::fail);
            match (error.kind, &self.state) {
                (Kind::Refused, _) => self.state = State::Halted(error.clone()),
                // The attempt's pages can no longer be read. If it lands after all, it is adopted.
                (Kind::Damaged, State::Uncertain { last, attempt }) if attempt.is_streamed() => {
                    self.state = State::Unreconciled { last: Some(last.clone()) };
                }
                _ => {}
            }
        })
    }

    async fn meet_replica(&mut self, last: Option<Position>) -> Result<()> {
        let destination = self.destination.clone();
        let (attachment, _) = self.capture.off_thread(Capture::catch_up).await?;
        if last.is_none() {
            self.records.load().await;
        }
        let Reconciled { mut position, newest, listing } =
            reconcile::look(&destination, last.as_ref(), &self.records).await?;
        // A datastore's turns check the keys of its lineages.
        if destination.terms.guard == Guard::Admission && self.rekeying.is_none() {
            self.rekeying = Rekeying::needed(&destination.replica, &listing.files).await?;
        }
        if last.is_none()
            && moved_records::find(&self.capture, &destination, &listing.files).await?
        {
            return Ok(());
        }
        // After any doubt, and for an image, every page is read.
        let saved =
            self.records.saved_table().filter(|_| last.is_none() && position.table.is_some());
        match saved.map(|saved| &saved.table) {
            Some(saved)
                if self.capture.narrow_to_stamp(&destination.subscriber, saved.digest()) =>
            {
                position.hashed = Some(saved.clone());
            }
            _ => destination.subscriber.suspect_all(),
        }

        let is_unbroken = last.as_ref().is_some_and(|last| {
            let adopted = newest.filter(|newest| Some(newest.max) > last.txid);
            last.admitted == Some(attachment)
                && adopted.is_none_or(|file| self.records.captured_in(&file) == Some(attachment))
        });
        match destination.terms.guard {
            Guard::Lease => {}
            Guard::Admission if is_unbroken => {
                position.admitted = Some(attachment);
                position.is_outdated = self.capture.has_several_replicas();
            }
            Guard::Admission => {
                let (table, stamped) = (position.table.clone(), position.hashed.take());
                let files = (&listing.files, &listing.generations);
                match self.gate.pass(attachment, files, newest, table, stamped).await? {
                    Outcome::CaughtUp => {
                        self.state = State::Unreconciled { last: None };
                        return Ok(());
                    }
                    Outcome::AttachedAnew => return Ok(()),
                    Outcome::Admitted(admitted) => {
                        destination.cache().damaged |= admitted.found_damage;
                        position.admit(admitted, listing.files.newest());
                        self.records.note_place();
                        // An emptied replica gets a snapshot next, so the pages need not go twice.
                        if listing.files.is_empty() {
                            position.table = self.records.table_at(&position);
                        }
                    }
                }
            }
        }
        self.capture.admitted(&destination.subscriber);
        *lock(&destination.inherited) = newest;
        *lock(&destination.generations_ended) = Some(listing.generations.ends());
        self.capture.off_thread(|it| it.settings.state_dir.remove_litestream_cache()).await?;
        self.records.save_table(&position, None).await;
        destination.accept(listing, position.txid);
        self.state = State::InStep(position);
        Ok(())
    }

    /// Renews the catalog, and the proof that the replica is ours.
    async fn list(&mut self, last: Position, attempt: Option<&Upload>) -> Result<()> {
        let destination = self.destination.clone();
        let mut listing = destination.list().await?;
        if let Some(attempt) = attempt {
            if listing.files.newest() > Some(attempt.header.max) {
                return claim::check_not_overtaken(&destination, attempt, false, &listing.files)
                    .await;
            }
            // Sending it again would show whose the file is, but not on a store that overwrites.
            if listing.files.remove(attempt.id()).is_some()
                && !destination.replica.store.has_create_only()
                && let Some(taken) = claim::read_back(&destination, attempt, &self.records).await?
            {
                self.state = State::Unreconciled { last: Some(taken.leaves(last, attempt)) };
                return Ok(());
            }
        }
        match listing.files.newest().filter(|&newest| Some(newest) > last.txid) {
            None => {
                let (records, node) = (&self.records, self.capture.node());
                claim::check_not_replaced(&destination, records, &listing.files, node, None)
                    .await?;
                destination.accept(listing, last.txid);
            }
            Some(newest) if self.records.has_attempt_at(newest) => {
                self.state = State::Unreconciled { last: Some(last) };
            }
            Some(newest) => return Err(other_writer(newest)),
        }
        Ok(())
    }

    async fn upload_changes(
        &mut self,
        last: Position,
        request: SyncRequest,
    ) -> Result<Option<Reached>> {
        let destination = self.destination.clone();
        if destination.has_lost_its_folder(last.txid).await {
            return self.list(last, None).await.map(|()| None);
        }
        let needs_mending = destination.cache().needs_mending();
        let has_snapshot = destination.cache().has_snapshot_at(last.txid);
        let rekeys = self.rekeying.as_ref().is_some_and(|it| it.after.is_some());
        let wanted = diff::Wanted {
            // Litestream needs a level 0 file at the newest TXID, and the next start needs a digest.
            new_txid: !destination.cache().has_level0_at(last.txid)
                || last.digest.is_none()
                || rekeys
                || (needs_mending && has_snapshot),
            // The first upload is itself a snapshot.
            image: (request.image || needs_mending || rekeys) && last.txid.is_some(),
        };
        let Some(Diff { position, upload, image }) =
            diff::find(&self.capture, &destination, last.clone(), wanted).await?
        else {
            self.state = State::Unreconciled { last: Some(last) };
            return Ok(None);
        };
        self.state = State::InStep(position.clone());
        self.records.save_table(&position, None).await;
        self.stamp(&position).await;

        if let Some(upload) = upload {
            if !request.in_turn {
                destination.terms.head().await?;
            }
            // A writer that has since turned encryption on may have freed the name of this upload.
            let is_long_idle = destination.terms.guard == Guard::Admission
                && destination.cache().ownership.has_lapsed(destination.clock.uptime());
            if !destination.has_create_only().await? || is_long_idle {
                self.list(position.clone(), None).await?;
            }
            if let State::InStep(_) = self.state {
                self.records.note_attempt(&upload);
                self.gate.announce(&upload.header).await;
                self.flush_and_send(position, Arc::new(upload)).await?;
            }
        } else if request.proof && !destination.is_proven() {
            self.list(position, None).await?;
        }
        let State::InStep(Position { txid: Some(txid), .. }) = self.state else { return Ok(None) };
        let is_restorable = destination.cache().has_level0_at(Some(txid))
            && self.mend(txid, image.as_ref()).await?
            && self.rekey(txid, image.as_ref()).await?;
        Ok(is_restorable.then(|| Reached { txid, image: image.filter(|_| request.image) }))
    }

    /// A turn flushes for itself. The disk is done long before a request has crossed the network,
    /// so only an upload to a folder waits for it.
    async fn flush_and_send(&mut self, last: Position, attempt: Arc<Upload>) -> Result<()> {
        let Destination { terms, replica, .. } = &*self.destination;
        let mut flush = (terms.guard == Guard::Admission).then(|| self.records.flush());
        let is_folder = !replica.store.capabilities().remote;
        let before = OptionFuture::from(flush.take_if(|_| is_folder)).await;
        // A failing disk is all the more reason to upload.
        let (beside, sent) = futures::join!(OptionFuture::from(flush), self.send(last, attempt));
        if let Some(Err(error)) = before.or(beside) {
            tracing::warn!(%error, "after a power cut the database may be behind the replica");
            self.has_failed_flush = true;
        }
        self.has_failed_flush = self.has_failed_flush && !self.capture.rescue_wal().await;
        sent
    }

    async fn send(&mut self, last: Position, attempt: Arc<Upload>) -> Result<()> {
        let destination = self.destination.clone();
        self.state = State::Uncertain { last: last.clone(), attempt: attempt.clone() };
        self.streamed |= attempt.is_streamed();
        match claim::claim(&destination, &attempt, &self.records).await? {
            Claim::Taken(taken) => {
                self.state = State::Unreconciled { last: Some(taken.leaves(last, &attempt)) };
            }
            Claim::Ours(listing) => {
                let position = last.after(&attempt);
                self.records.save_table(&position, Some(&attempt.pages)).await;
                self.stamp(&position).await;
                match listing {
                    Some(listing) => destination.accept(*listing, position.txid),
                    None => destination.announce(position.txid),
                }
                self.state = State::InStep(position);
            }
        }
        Ok(())
    }

    /// Where the saved table is the one that was hashed last, the next process need not hash again.
    async fn stamp(&self, position: &Position) {
        let is_stamped = self.destination.terms.guard == Guard::Lease && position.hashed.is_none();
        if let Some(table) = position.table.as_ref().filter(|_| is_stamped) {
            let (subscriber, digest, pages) =
                (self.destination.subscriber.clone(), table.digest(), table.pages());
            self.capture.off_thread(move |it| it.stamp(&subscriber, digest, pages)).await;
        }
    }

    /// Ends a change of keys, with a snapshot that needs only the new ones. False if that takes
    /// another step.
    async fn rekey(&mut self, txid: Txid, image: Option<&Image>) -> Result<bool> {
        let (Some(rekeying), destination) = (&self.rekeying, &self.destination) else {
            return Ok(true);
        };
        if rekeying.after.is_some() && !destination.cache().has_snapshot_at(Some(txid)) {
            let Some(image) = image else { return Ok(false) };
            self.streamed = true;
            let file = destination.write_snapshot(txid, image.clone()).await?;
            destination.cache().stored(file);
            destination.announce_snapshot(file);
        }
        let (files, policy) =
            (destination.cache().catalog().clone(), &destination.settings().maintenance);
        rekeying
            .finish(&destination.replica, &files, policy.as_ref(), destination.clock.now())
            .await?;
        self.rekeying = None;
        Ok(true)
    }

    /// Writes a snapshot if the replica has lost files. False if that takes another step.
    async fn mend(&mut self, txid: Txid, image: Option<&Image>) -> Result<bool> {
        let destination = &self.destination;
        if !destination.cache().needs_mending() {
            return Ok(true);
        }
        let Some(image) = image.filter(|_| !destination.cache().has_snapshot_at(Some(txid))) else {
            return Ok(false);
        };
        // A lineage that has been collected looks like a replica that has lost its files.
        destination.terms.head().await?;
        self.streamed = true;
        let file = destination.write_snapshot(txid, image.clone()).await?;
        destination.cache().stored(file);
        destination.cache().mended();
        destination.announce_snapshot(file);
        tracing::warn!(%txid, "the replica has been mended with a new snapshot");
        Ok(true)
    }
}
