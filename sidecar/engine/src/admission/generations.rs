//! Admission to a replica whose newest state Litestream 0.3 wrote.
//!
//! Its files are never overwritten, but the first LTX file hides them from every later restore. So
//! the database must descend from their state, by the same rules and read from a translation.

use std::sync::Arc;

use base::paths::parent;
use base::{Code, Error, Kind, Result, Txid};
use replica::generations::{Generations, Plan, Standing, Upgrade};
use replica::{Catalog, Replica};

use super::consent::Consent;
use super::history::History;
use super::local::Local;
use super::refusal::{Remedies, refusal_by_generation};
use super::rules::{Admission, LocalFacts, ReplicaFacts, Tenure, admit};
use crate::capture::Capture;
use crate::generations::build::Builder;
use crate::generations::translation::{Detail, translate};
use crate::generations::{are_newest, newest_plan};

/// The generations of one listing, which a sidecar is about to leave behind.
pub struct Predecessor<'a> {
    capture: &'a Arc<Capture>,
    replica: &'a Replica,
    catalog: &'a Catalog,
    generations: &'a Generations,
    standing: Standing,
}

impl<'a> Predecessor<'a> {
    pub async fn new(
        capture: &'a Arc<Capture>,
        replica: &'a Replica,
        catalog: &'a Catalog,
        generations: &'a Generations,
    ) -> Result<Self> {
        let standing = Standing::of(generations, replica, catalog).await?;
        Ok(Self { capture, replica, catalog, generations, standing })
    }

    pub fn is_superseded(&self) -> bool {
        self.standing == Standing::Superseded
    }

    /// Refuses a database that would bury them. True if they are newer than the LTX files and the
    /// database descends from them, so that those need not be asked.
    pub async fn admit(&self, local: &Local, consent: Consent) -> Result<bool> {
        let Self { capture, replica, catalog, generations, standing } = *self;
        if self.is_superseded() || consent == Consent::Given {
            return Ok(false);
        }
        let is_in_doubt = |error: &Error| {
            error.kind == Kind::Damaged || error.has_code(Code::ReplicaOrderUnknown)
        };
        let settings = &capture.settings;
        let mut is_newest = true;
        if standing == Standing::Contested {
            match are_newest(replica, catalog, generations, parent(&settings.db)).await {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) if is_in_doubt(&error) => is_newest = false,
                Err(error) => return Err(error),
            }
        }
        let newest = generations.all().last().map(|it| it.name);
        let is_its_file = (settings.state_dir.litestream_generation())
            .is_some_and(|(name, began)| Some(name) == newest && local.file.existed_at(began));
        let judge = async {
            self.objection(&newest_plan(replica, generations).await?, local, is_its_file).await
        };
        let why = match judge.await {
            Ok(None) => return Ok(is_newest),
            Ok(Some(why)) => why,
            // A new snapshot is what such a replica needs most.
            Err(error) if is_in_doubt(&error) && is_its_file => {
                tracing::warn!(%error, "the files of Litestream 0.3 do not restore; going on from the database that they came from");
                return Ok(is_newest);
            }
            Err(error) if is_in_doubt(&error) => format!("cannot be compared with it ({error})"),
            Err(error) => return Err(error),
        };
        let has_others = capture.has_several_replicas();
        Err(refusal_by_generation(&why, generations, Remedies { settings, consent, has_others }))
    }

    async fn objection(
        &self,
        plan: &Plan,
        local: &Local,
        is_its_file: bool,
    ) -> Result<Option<String>> {
        let (capture, database) = (self.capture, &local.database);
        let _share = capture.settings.budget.reading().await;
        tracing::info!(generation = %plan.generation, "reading the files of Litestream 0.3 to see whether the database follows from them");
        let builder = Builder::new(self.replica);
        let replica =
            translate(builder, plan, Detail::History, parent(&capture.settings.db)).await?;
        let catalog = replica.list().await?;
        let header = replica::point::header_at(&replica, &catalog, catalog.latest()?).await?;
        if header.page_size != database.table.page_size() {
            return Ok(Some("has pages of another size".into()));
        }
        let history = History::read(&replica, &catalog, database).await?;
        let findings = capture.off_thread(|capture| history.compare(&capture.view()?)).await?;
        let tenure = if is_its_file { Tenure::Current } else { Tenure::Unknown };
        let theirs = ReplicaFacts {
            newest: catalog.newest(),
            is_same: findings.is_same,
            history: Some(findings.facts),
            ..ReplicaFacts::default()
        };
        let ours = LocalFacts { tenure, ..LocalFacts::default() };
        Ok(match admit(&ours, &theirs) {
            Admission::Continue => {
                // A copy that missed a commit may since have overwritten all that would show it.
                if !is_its_file && !theirs.is_same {
                    tracing::warn!(
                        "the database seems to follow from what Litestream 0.3 uploaded, but nothing records that it is the same file. In case it is an older copy, keep generations/: `restore -generation {}` gives that state",
                        plan.generation
                    );
                }
                None
            }
            Admission::CatchUpFirst { .. } => Some("is an earlier state of it".into()),
            _ => Some("cannot be shown to have its latest commits".into()),
        })
    }

    /// Notes that they count no more, once the replica has `txid`.
    pub async fn supersede(&self, txid: Txid) -> Result<()> {
        let Self { capture, replica, catalog, generations, .. } = *self;
        let Some(written) = generations.written() else { return Ok(()) };
        if Upgrade::read(replica).await?.is_some_and(|it| it.covers(generations, catalog)) {
            return Ok(());
        }
        let time = if self.is_superseded() { written } else { capture.clock.now() };
        Upgrade::new(generations, txid, time).write(replica).await?;
        tracing::info!(
            "going on from Litestream 0.3. Its generations/ is left as it is, and never expires"
        );
        Ok(())
    }
}
