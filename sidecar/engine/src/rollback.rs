//! Making an earlier state the newest of a plain replica.
//!
//! The state is committed to the live database as one ordinary transaction, which is uploaded like
//! any other. So `replicate`, followers, Litestream and open connections need know nothing of it.
//!
//! The write lock is taken before the present state is tagged, so the tag has every commit that
//! the rollback undoes.

use std::path::Path;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::{Code, Context, Error, Result};
use ltx::Header;
use replica::Replica;
use replica::point::{header_at, is_about_one_file};
use replica::timeline::{Found, Plain, RolledBack, Tags, Wanted, resolve};
use rusqlite::Connection;
use rusqlite::backup::{Backup, StepResult};
use rusqlite::config::DbConfig;
use tokio::time::{Instant, sleep};

use crate::capture::open_view;
use crate::follow::position_file;
use crate::replicator::{Replicator, Settings};
use crate::restore::local::{State, connect};
use crate::restore::{self, Request};

const LOCK_WAIT: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(1);
/// For the present state to be uploaded. The application may be waiting for the write lock meanwhile.
const PRESENT_WAIT: Duration = Duration::from_secs(10);
/// For the rollback to be uploaded, which may be as large as the database.
const ROLLBACK_WAIT: Duration = Duration::from_mins(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const HURRY: &str = "see whether `replicate` uploads to this replica. If its sync-interval is long, stop it, or pass a --config that has its socket";

pub struct Rollback<'a> {
    pub settings: Settings,
    pub replica: &'a Replica,
    pub to: Found,
    pub clock: &'a SharedClock,
}

impl Rollback<'_> {
    /// A sidecar that has the database does the uploads, and `hurry` asks it to, if there is a way.
    /// Otherwise they are done here, once the database is admitted as it would be by `replicate`.
    pub async fn run(self, hurry: impl AsyncFn() -> Result<()>) -> Result<RolledBack> {
        self.refuse_other_files()?;
        if self.settings.state_dir.is_locked() {
            hurry().await.map_err(not_replicated)?;
            let digest = present_state(&self.settings.db).await?.table.digest();
            self.refuse_unless(|newest| self.has_written(newest) || newest.digest == Some(digest))
                .await?;
            return self.carry_out(hurry).await;
        }
        self.refuse_unless(|newest| self.has_written(newest)).await?;
        let settings = Settings {
            monitor_interval: Duration::ZERO,
            maintenance: None,
            allow_bury: false,
            ..self.settings.clone()
        };
        let own = Replicator::start(settings, self.replica.clone(), self.clock.clone(), None);
        own.admitted().await.map_err(|error| match error.code {
            Some(Code::ReplicaWouldBeBuried) => error.with_hint(
                "start `replicate`, which says how to settle that, and roll back afterwards",
            ),
            _ => error,
        })?;
        let outcome = self.carry_out(async || own.sync().await.map(drop)).await?;
        // The rollback is stored. This only closes the database, and uploads any later commits.
        let _ = own.stop().await;
        Ok(outcome)
    }

    async fn carry_out(&self, sync: impl AsyncFn() -> Result<()>) -> Result<RolledBack> {
        let Self { settings: Settings { db, state_dir, .. }, replica, to, clock } = self;
        let request =
            Request { state_dir: state_dir.clone(), target: to.state.target(), ..Request::new(db) };
        let mut prepared = restore::prepare(&to.state.replica, request, clock).await?;
        let (source, mut target) = (connect(&prepared.database().await?)?, connect_live(db)?);

        // The application is not held up for a sidecar that uploads nothing.
        let (seen, digest) = (self.newest().await?, present_state(db).await?.table.digest());
        let is_alive = |it: &Header| it.digest == Some(digest) || Some(*it) != seen;
        self.wait_for(&sync, is_alive, PRESENT_WAIT).await.map_err(not_replicated)?;

        let backup = Backup::new(&source, &mut target)?;
        take_write_lock(&backup, db).await?;
        let present = present_state(db).await?;
        let is_present = |it: &Header| it.digest == Some(present.table.digest());
        let before =
            self.wait_for(&sync, is_present, PRESENT_WAIT).await.map_err(not_replicated)?;
        let Found { point, state } = self.found(before).await?;
        if present.fingerprint() == prepared.fingerprints().1 {
            return Ok(RolledBack { to: to.point.clone(), undo: None, now: point });
        }
        let tags = Tags::of(replica);
        let undo = tags.create_automatic("before-rollback", &point, &state, clock).await?;
        clock.reach("rollback: tagged, not yet committed").await;
        finish(backup).during(|| format!("roll back {}", db.display()))?;
        clock.reach("rollback: committed, not yet uploaded").await;

        // Ours was the next commit, so every later state has it.
        let is_later = |it: &Header| it.max > before.max && !is_present(it);
        let stored =
            async { self.found(self.wait_for(&sync, is_later, ROLLBACK_WAIT).await?).await };
        let now = stored.await.map_err(|error| {
            let what = "the database is rolled back, but the replica may not have that yet";
            error.during(what).reported_as(Code::ReplicationUnconfirmed).with_hint(format!(
                "`replicate` will upload it; pass -allow-bury if it refuses to. The tag {} has the state from before",
                undo.name
            ))
        })?;
        Ok(RolledBack { to: to.point.clone(), undo: Some(undo), now: now.point })
    }

    /// The header of the replica's newest state, once that is a wanted one.
    async fn wait_for(
        &self,
        sync: impl AsyncFn() -> Result<()>,
        is_wanted: impl Fn(&Header) -> bool,
        patience: Duration,
    ) -> Result<Header> {
        sync().await?;
        let deadline = Instant::now() + patience;
        loop {
            if let Some(header) = self.newest().await?.filter(&is_wanted) {
                return Ok(header);
            }
            if Instant::now() >= deadline {
                let message = format!("it was not uploaded within {patience:?}");
                return Err(Error::unavailable(message).with_hint(HURRY));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn newest(&self) -> Result<Option<Header>> {
        let catalog = self.replica.list().await?;
        let Some(txid) = catalog.newest() else { return Ok(None) };
        match header_at(self.replica, &catalog, txid).await {
            Err(error) if is_about_one_file(&error) => Ok(None),
            header => header.map(Some),
        }
    }

    async fn found(&self, header: Header) -> Result<Found> {
        let timeline = Plain::open(self.replica).await?;
        resolve(&timeline, &Wanted::Id(header.max.to_string()), self.clock.now()).await
    }

    fn refuse_other_files(&self) -> Result<()> {
        let (db, shown) = (&self.settings.db, self.settings.db.display());
        if restore::is_absent(db)? {
            return Err(Error::of(
                Code::DatabaseMissing,
                format!("there is no database at {shown}"),
            )
            .with_hint("roll back the database that is replicated; `restore --at` makes a copy"));
        }
        if position_file(db).exists() && self.settings.state_dir.node().is_none() {
            return Err(Error::refused(format!("{shown} is the output of `restore -f`"))
                .with_hint("roll back the database that is replicated, and followers catch up"));
        }
        Ok(())
    }

    /// Whether this state folder, and not one that it was copied from, uploaded the file.
    fn has_written(&self, header: &Header) -> bool {
        let dir = &self.settings.state_dir;
        dir.node() == Some(header.node)
            && dir.origins().last().is_none_or(|origin| origin.folder == dir.identity())
    }

    /// Uploading from any other copy would stop the replica's real writer, wherever that runs.
    async fn refuse_unless(&self, is_writer: impl Fn(&Header) -> bool) -> Result<()> {
        if self.newest().await?.as_ref().is_none_or(is_writer) {
            return Ok(());
        }
        let db = self.settings.db.display();
        let message =
            format!("the replica's newest state did not come from {db}; nothing was changed");
        Err(Error::of(Code::ReplicaHasAnotherWriter, message).with_hint(
            "--db must be the database that is replicated there. If it is, run our `replicate` on it (stop Litestream first) and try again, with its --config if that has a meta-path",
        ))
    }
}

/// Gives `db` the content of `source` in one transaction. Its open connections see the old state or
/// the new one.
pub async fn copy_into(source: &Path, db: &Path) -> Result<()> {
    let (source, db) = (source.to_owned(), db.to_owned());
    blocking(move || {
        let (source, mut target) = (connect(&source)?, connect_live(&db)?);
        target.busy_timeout(LOCK_WAIT)?;
        let copied = Backup::new(&source, &mut target).map_err(Error::from).and_then(finish);
        copied.during(|| format!("roll back {}", db.display()))
    })
    .await
}

/// Closing it leaves the WAL, by which the next sidecar knows that a commit made the difference.
fn connect_live(db: &Path) -> Result<Connection> {
    let connection = connect(db)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

async fn take_write_lock(backup: &Backup<'_, '_>, db: &Path) -> Result<()> {
    let deadline = Instant::now() + LOCK_WAIT;
    // A step of no pages takes the lock.
    while backup.step(0)? != StepResult::More {
        if Instant::now() >= deadline {
            return Err(busy().during(db.display()));
        }
        sleep(LOCK_RETRY).await;
    }
    Ok(())
}

fn finish(backup: Backup) -> Result<()> {
    if backup.step(-1)? == StepResult::Done { Ok(()) } else { Err(busy()) }
}

fn busy() -> Error {
    Error::of(Code::CopyBusy, "another connection keeps the database locked; nothing was changed")
        .with_hint("end the other transaction on it, and try again")
}

async fn present_state(db: &Path) -> Result<State> {
    let db = db.to_owned();
    blocking(move || State::of(&open_view(&db)?)).await
}

fn not_replicated(error: Error) -> Error {
    let what = "nothing was changed, since the replica lacks the database's present state";
    match error.code {
        None => error.during(what).with_code(Code::RollbackNotReplicated),
        Some(_) => error.during(what),
    }
}
