//! Gathers the facts, asks the rules, and does what they say.

use std::sync::Arc;

use base::{Code, Context, Error, Kind, Result, Txid};
use ltx::Header;
use ltx::digest::Digest;
use ltx::page_table::PageTable;
use replica::ancestry::has_digest;
use replica::generations::Generations;
use replica::point::is_about_one_file;
use replica::timeline::{Plain, Timeline, Wanted, resolve};
use replica::{Catalog, Replica, roll_forward};

use super::consent::{self, Consent};
use super::elsewhere::{self, Found};
use super::generations::Predecessor;
use super::history::{Findings, History};
use super::local::{self, Database, Local, Newest};
use super::refusal::{Remedies, refusal};
use super::rules::{Admission, LocalFacts, Reason, ReplicaFacts, Tenure, admit, may_be_older_copy};
use super::siblings::{Holds, Seat, Shown, Sibling, Verdict};
use crate::capture::{Attachment, Capture, Subscriber};
use crate::order::{Order, Tip};
use crate::restore::{self, Request};
use crate::settings::Settings;
use crate::state_dir::{Event, Origin};
use crate::succession;

/// A replica that moves on during each of this many catch-ups has a running writer.
const CATCH_UPS_MAX: u32 = 3;

/// Stands between one database and one replica for the life of a sidecar.
pub struct Gate {
    capture: Arc<Capture>,
    subscriber: Arc<Subscriber>,
    replica: Replica,
    /// `None` if the database has no other replica.
    pub seat: Option<Seat>,
    /// `None` until it has been looked up.
    consent: Option<Consent>,
    has_admitted: bool,
    /// Litestream 0.3 has written to the replica, and may have left its files in the state folder.
    has_predecessor: bool,
    /// States that the next upload is known to follow from.
    ancestors: Vec<Header>,
    catch_ups: u32,
    /// A catch-up has been decided on, and the database has not been admitted since.
    pub is_behind: bool,
}

pub enum Outcome {
    Admitted(Admitted),
    /// The database has changed, and must pass again.
    CaughtUp,
    /// It was attached anew while the other replicas were consulted, and must pass again.
    AttachedAnew,
}

pub struct Admitted {
    pub attachment: Attachment,
    /// The database's pages when it was admitted.
    pub hashed: PageTable,
    /// The pages of the replica's newest state, if they are known.
    pub replica_table: Option<PageTable>,
    pub found_damage: bool,
    /// Another replica has been sent a later state than this one's newest.
    pub is_outdated: bool,
}

impl Gate {
    pub fn new(
        capture: &Arc<Capture>,
        subscriber: &Arc<Subscriber>,
        replica: &Replica,
        seat: Option<Seat>,
    ) -> Self {
        let (capture, subscriber, replica) = (capture.clone(), subscriber.clone(), replica.clone());
        Self {
            capture,
            subscriber,
            replica,
            seat,
            consent: None,
            has_admitted: false,
            has_predecessor: false,
            ancestors: Vec::new(),
            catch_ups: 0,
            is_behind: false,
        }
    }

    /// `header` and `table` are those of the replica's newest state, where they are known.
    pub async fn pass(
        &mut self,
        attachment: Attachment,
        (catalog, generations): (&Catalog, &Generations),
        header: Option<Header>,
        table: Option<PageTable>,
        stamped: Option<PageTable>,
    ) -> Result<Outcome> {
        let (capture, subscriber) = (self.capture.clone(), self.subscriber.clone());
        let settings = &subscriber.settings.clone();
        let consent = self.consent().await?;
        let ltx = self.replica.clone();
        let predecessor = Predecessor::new(&capture, &ltx, catalog, generations).await?;
        let shown = predecessor.is_superseded().then_some(catalog);
        let Some(siblings) = self.consult(attachment, shown, header).await? else {
            return Ok(Outcome::AttachedAnew);
        };
        let newest = Newest { txid: catalog.newest(), header, table: table.clone() };
        let local = capture
            .off_thread(move |capture| local::observe(capture, &subscriber, &newest, stamped))
            .await?;
        if self.seat.is_some() && local.attachment != attachment {
            return Ok(Outcome::AttachedAnew);
        }
        let follows_predecessor = predecessor.admit(&local, consent).await?;
        let Found { facts: mut elsewhere, is_outdated, has_unheard, went_on } =
            match settings.state_dir.is_shared() {
                true => elsewhere::gather(&local, header, &settings.state_dir, &siblings),
                false => Found::default(),
            };
        elsewhere.follows |= follows_predecessor;
        let Local { database, attachment, node, facts, untouched, origin, .. } = local;
        // An exact earlier state is cheap to find, by the digests in the replica's headers.
        let is_large_and_alike = facts.is_large_and_alike
            && !elsewhere.follows
            && !has_digest(
                &self.replica,
                catalog,
                catalog.latest()?,
                database.table.digest(),
                None,
            )
            .await?;
        let facts = LocalFacts {
            is_large_and_alike,
            was_running: self.has_admitted,
            has_consent: consent == Consent::Given,
            elsewhere,
            ..facts
        };
        let mut replica = ReplicaFacts {
            newest: catalog.newest(),
            is_same: header.is_some_and(|header| {
                header.digest == Some(database.table.digest())
                    || untouched.is_some_and(|it| it.describes(&header))
            }),
            had_untouched_state: self.has_had(catalog, untouched).await?,
            history: None,
        };
        let hashed = database.table.clone();
        let mut admitted =
            Admitted { attachment, hashed, replica_table: table, found_damage: false, is_outdated };

        let admission = loop {
            match admit(&facts, &replica) {
                Admission::ReadHistory => {
                    let findings = self.read_history(catalog, &database, &mut admitted).await?;
                    (replica.is_same, replica.history) = (findings.is_same, Some(findings.facts));
                    admitted.replica_table = admitted.replica_table.or(findings.table);
                }
                decided => break decided,
            }
        };
        tracing::debug!(?admission, ?facts, ?replica, "admission");
        match admission {
            Admission::CatchUpFirst { from, keep } => {
                self.catch_up(from, database.fingerprint, keep, consent).await?;
                return Ok(Outcome::CaughtUp);
            }
            Admission::Refuse(reason) => {
                return Err(self.refuse(reason, facts.tenure, &database, header, consent).await);
            }
            Admission::Replace => {
                self.bury(catalog).await?;
                // A restore may have passed this replica over as broken, so it gets a new snapshot.
                admitted.found_damage |= self.seat.is_some();
            }
            Admission::Continue if may_be_older_copy(&facts, &replica) => {
                self.tag_in_doubt(catalog).await?;
            }
            Admission::StartReplica => self.warn_of_a_new_history(),
            _ => {}
        }
        // A replica that is not heard from may have commits that the database lacks. The records
        // cannot rule that out, since they may have gone back with the disk.
        let may_fork = match &self.seat {
            Some(seat) => seat.opens_without_all(has_unheard),
            None => has_unheard,
        };
        // The TXIDs of an emptied replica go on, but nothing shows that its history does.
        let was_emptied = admission == Admission::StartReplica && settings.has_used_replica();
        if may_fork
            || was_emptied
            || (admission == Admission::Replace && settings.state_dir.is_shared())
        {
            capture.change_node();
        }
        if let Some(seat) = &self.seat {
            let descends = admission == Admission::Continue;
            let verdict = Verdict { descends, database: database.table.digest() };
            if !seat.admit(attachment, verdict, &siblings).await? {
                return Ok(Outcome::AttachedAnew);
            }
        }
        let next = if replica.is_same { catalog.latest()? } else { Txid::after(catalog.newest()) };
        predecessor.supersede(next).await?;
        self.has_predecessor = !generations.is_empty();
        let is_followed = |it: &&Sibling| match it.order {
            Order::Older => admission == Admission::Continue,
            order => it.has_admitted && order != Order::Unknown,
        };
        let others = siblings.iter().filter(is_followed).filter_map(|it| it.newest).chain(went_on);
        self.ancestors =
            header.into_iter().filter(|_| settings.state_dir.is_shared()).chain(others).collect();
        if elsewhere.follows && !replica.is_same && admitted.replica_table.is_none() {
            admitted.replica_table = self.read_table(catalog, header).await?;
        }
        if let Some(origin) = origin.filter(|_| admission != Admission::Replace) {
            settings.state_dir.note_origin(origin, node);
        }
        (self.has_admitted, self.is_behind) = (true, false);
        Ok(Outcome::Admitted(admitted))
    }

    async fn consent(&mut self) -> Result<Consent> {
        let Settings { allow_bury, state_dir, .. } = &*self.subscriber.settings;
        Ok(match self.consent {
            Some(consent) => consent,
            None => {
                *self.consent.insert(consent::look_up(*allow_bury, &self.replica, state_dir).await?)
            }
        })
    }

    async fn read_history(
        &self,
        catalog: &Catalog,
        database: &Database,
        admitted: &mut Admitted,
    ) -> Result<Findings> {
        let _share = self.subscriber.settings.budget.reading().await;
        tracing::info!("reading the replica to see whether the database follows from it");
        let history = History::read(&self.replica, catalog, database).await?;
        admitted.found_damage = history.found_damage;
        self.capture.off_thread(|capture| history.compare(&capture.view()?)).await
    }

    async fn refuse(
        &self,
        reason: Reason,
        tenure: Tenure,
        database: &Database,
        newest: Option<Header>,
        consent: Consent,
    ) -> Error {
        let state_dir = &self.subscriber.settings.state_dir;
        // Later commits may overwrite the evidence, and the next start must still refuse.
        if tenure == Tenure::Current {
            state_dir.disown_file();
        }
        if consent == Consent::NotGiven {
            consent::renew(&self.replica, state_dir).await;
        }
        refusal(reason, &database.table, newest, self.remedies(consent))
    }

    fn remedies(&self, consent: Consent) -> Remedies<'_> {
        Remedies { settings: &self.subscriber.settings, consent, has_others: self.seat.is_some() }
    }

    async fn bury(&self, catalog: &Catalog) -> Result<()> {
        let tag = self.tag_what_is_buried(catalog).await?;
        elsewhere::forget_rollbacks(&self.subscriber.settings.state_dir);
        tracing::warn!(
            buried = catalog.newest().map(tracing::field::display),
            tag,
            "-allow-bury: the database becomes the replica's newest state, whatever it lacks"
        );
        Ok(())
    }

    async fn tag_in_doubt(&self, catalog: &Catalog) -> Result<()> {
        let tag = self.tag_what_is_buried(catalog).await?;
        tracing::warn!(
            tag,
            "the database has no record of this replica, and seems to have changed or deleted its latest rows. In case it is an older copy, the replica's state is tagged"
        );
        Ok(())
    }

    fn warn_of_a_new_history(&self) {
        let settings = &self.subscriber.settings;
        let has_past = settings.state_dir.table_saved_at().is_some();
        if has_past && !self.has_admitted && !settings.has_used_replica() {
            tracing::warn!(
                "the replica is empty, although this database has been replicated or restored before; starting a new history. Check the path if that is not meant"
            );
        }
    }

    /// The other replicas that have answered. `None` if the database has been attached anew.
    /// There is no `catalog` if the newest state may be Litestream 0.3's.
    async fn consult(
        &self,
        attachment: Attachment,
        catalog: Option<&Catalog>,
        header: Option<Header>,
    ) -> Result<Option<Vec<Sibling>>> {
        let Some(seat) = &self.seat else { return Ok(Some(Vec::new())) };
        let state_dir = self.subscriber.settings.state_dir.clone();
        let last = state_dir.origins().pop().filter(|it| it.event != Event::Disowned);
        let is_on_record = last.zip(header).is_some_and(|(last, header)| last.describes(&header));
        let holds = match (catalog, header) {
            (Some(catalog), Some(header)) => Holds::State(Tip::new(&self.replica, catalog, header)),
            (Some(catalog), None) if catalog.is_empty() => Holds::Nothing,
            _ => Holds::Unreadable,
        };
        seat.consult(attachment, Shown { holds, state_dir, is_on_record }).await
    }

    /// The pages of the newest state, so that a replica that is merely behind gets only what it lacks.
    async fn read_table(
        &self,
        catalog: &Catalog,
        header: Option<Header>,
    ) -> Result<Option<PageTable>> {
        let Some((header, plan)) = header.and_then(|it| Some((it, catalog.plan(it.max).ok()?)))
        else {
            return Ok(None);
        };
        let _share = self.subscriber.settings.budget.reading().await;
        let mut table = PageTable::new(header.page_size);
        match roll_forward(&self.replica, &plan, &mut table).await {
            Err(error) if is_about_one_file(&error) => Ok(None),
            read => read.map(|_| (header.digest == Some(table.digest())).then_some(table)),
        }
    }

    /// Called before a state is first sent.
    pub async fn announce(&mut self, state: &Header) {
        self.seat.iter().zip(state.digest).for_each(|(seat, digest)| seat.sends(digest));
        if !self.ancestors.is_empty() || self.seat.is_some() {
            let ancestors = std::mem::replace(&mut self.ancestors, vec![*state]);
            if let Err(error) = succession::note(&self.replica, &ancestors, state).await {
                tracing::warn!(%error, "cannot note which state this one follows; a restore may have to be told the replica");
            }
        }
    }

    /// Called once the replica holds the database. Until then, admission may need these files again.
    pub fn forget_predecessor(&mut self) {
        if std::mem::take(&mut self.has_predecessor) {
            self.subscriber.settings.state_dir.remove_litestream_generation();
        }
    }

    /// Called once the replica holds the database. A kill before that leaves the consent unspent.
    pub async fn spend_consent(&mut self) {
        if self.consent == Some(Consent::Given) {
            self.consent = Some(Consent::Spent);
            if let Err(error) =
                consent::spend(&self.replica, &self.subscriber.settings.state_dir).await
            {
                tracing::warn!(%error, "cannot note that -allow-bury has been used; remove it");
            }
        }
    }

    /// Keeps the last state that restores, if any does, and returns the name of its tag.
    async fn tag_what_is_buried(&self, catalog: &Catalog) -> Result<Option<String>> {
        let catalog = self.replica.settle(catalog.clone()).await?;
        let Some(txid) = catalog.points().pop() else { return Ok(None) };
        let (timeline, clock) = (Plain::new(&self.replica, catalog), &self.capture.clock);
        let tag = async {
            let found = resolve(&timeline, &Wanted::Id(txid.to_string()), clock.now()).await?;
            let tags = timeline.tags().for_writer();
            tags.create_automatic("before-bury", &found.point, &found.state, clock).await
        };
        match tag.await.during(|| "keep the state that the database replaces") {
            // Another writer has gone on meanwhile, so admission must look again.
            Err(error) if error.kind == Kind::NotFound => Err(Error::unavailable(error)),
            tag => Ok(Some(tag?.name)),
        }
    }

    async fn has_had(&self, catalog: &Catalog, state: Option<Origin>) -> Result<Option<bool>> {
        let earlier = state.filter(|state| Some(state.txid) < catalog.newest());
        let Some((state, file)) =
            earlier.and_then(|it| Some((it, catalog.ending_at(it.txid).next()?)))
        else {
            return Ok(None);
        };
        match self.replica.header(file.id).await {
            Err(error) if error.kind == Kind::Damaged => Ok(None),
            header => Ok(header?.map(|header| state.describes(&header))),
        }
    }

    async fn catch_up(
        &mut self,
        from: Txid,
        fingerprint: Digest,
        keep: bool,
        consent: Consent,
    ) -> Result<()> {
        // The file may be the last to have a history that was buried on purpose.
        let keep = keep || consent::was_ever_given(&self.replica).await?;
        self.is_behind = true;
        let capture = &self.capture;
        if self.catch_ups == CATCH_UPS_MAX {
            let cause =
                "another writer keeps adding to the replica, so the database cannot catch up";
            return Err(Error::of(Code::ReplicaHasAnotherWriter, cause)
                .with_hint("stop the other writer first"));
        }
        let busy = || Error::of(Code::CopyBusy, "the database is being caught up");
        capture.off_thread(move |capture| capture.suspend(busy())).await;
        let request = Request {
            state_dir: self.subscriber.settings.state_dir.clone(),
            ..Request::new(&capture.settings.db)
        };
        let install = async {
            let prepared = restore::prepare(&self.replica, request, &capture.clock).await?;
            prepared.install_over(fingerprint, keep).await
        };
        let restored = install.await;
        capture.resume();
        let restored = restored.map_err(|error| match error.kind {
            // The other replicas wait for this one, and trying again would not mend it.
            Kind::Damaged if self.seat.is_some() => Error::of(
                Code::ReplicaWouldBeBuried,
                format!(
                    "{} lacks commits that the replica has, and cannot be caught up: {error}",
                    capture.settings.db.display()
                ),
            )
            .with_hint(format!("to go on without them, {}", self.remedies(consent).burial())),
            _ => error,
        })?;
        self.catch_ups += 1;
        // A commit came first, so the database is judged again.
        let Some(restored) = restored else { return Ok(()) };
        let (to, kept) =
            (restored.txid, restored.kept.as_ref().map(|path| path.display().to_string()));
        match kept {
            None => {
                tracing::info!(%from, %to, "the database was behind the replica, and has been caught up")
            }
            Some(kept) => tracing::warn!(
                %from, %to, kept,
                "the database was an earlier state of the replica, and has been caught up. To go back to that state, put the kept copy in its place and pass -allow-bury"
            ),
        }
        Ok(())
    }
}
