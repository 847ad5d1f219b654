//! `write` and `read`, each as a process that takes a real turn.

use std::sync::Arc;

use base::{Code, Error};
use commit_log::Author;
use datastore::changes::LocalChanges;
use datastore::copy::TurnLock;
use datastore::undo::Undo;
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use supervisor::turn::{self, Options, Ready, WriteTurn};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::site::Site;
use super::undo;
use crate::simulation::history::{Commit, unreadable};
use crate::simulation::process::{Process, Role};
use crate::simulation::workload::{Log, commit_sql, tidy};
use crate::simulation::world::{Breach, Promise, lock, seconds};

/// A breach, or else what the command tells its user.
type Told = Result<base::Result<()>, Breach>;

/// It cannot be told from the changes of that write.
pub const OLDER_AFTER_KILL: &str = "an older file is read after a write was killed";

/// The result is `None` if the process died.
pub fn start(site: &Arc<Site>, role: Role) -> JoinHandle<Option<base::Result<()>>> {
    let (site, user) = (site.clone(), site.enter());
    let process = Process::new(&site.world, &site.host, role);
    site.world.note(format_args!("{process} starts on {site}"));
    let local_changes = if role == Role::Writer { answer_to_refusal(&site) } else { None };
    let command = Command { site: site.clone(), process: process.clone(), local_changes };
    let life = process.run(async move {
        if role == Role::Writer { command.write().await } else { command.read().await }
    });
    tokio::spawn(async move {
        let (world, _user) = (&site.world, user);
        let told = life.await.ok();
        if local_changes == Some(LocalChanges::Discard) {
            site.give_up_uploads();
        }
        let told = told?;
        // Wherever it ended, the copy is a state that somebody committed.
        world.require(site.tip().and_then(|tip| site.check_nothing_discarded(tip)));
        Some(world.require(told?)?.inspect_err(|error| {
            if !error.has_code(Code::LocalChanges) {
                world.excuse(&process, error);
            }
        }))
    })
}

fn answer_to_refusal(site: &Site) -> Option<LocalChanges> {
    let mut changes = lock(&site.changes);
    if !std::mem::take(&mut changes.was_refused) {
        return None;
    }
    if changes.is_older_file || site.world.one_in(2) {
        return Some(LocalChanges::Discard);
    }
    changes.unasked = None;
    Some(LocalChanges::Publish)
}

struct Command {
    site: Arc<Site>,
    process: Arc<Process>,
    local_changes: Option<LocalChanges>,
}

impl Command {
    fn options(&self) -> Options {
        let world = &self.site.world;
        let lease_wait = seconds(if world.is_calm() { 30 } else { world.pick(&[1, 3, 20]) });
        let (local_changes, publish_interval) =
            (self.local_changes, seconds(world.pick(&[0, 5, 5])));
        Options {
            lease_wait,
            lease_ttl: seconds(6),
            local_changes,
            publish_interval,
            ..Options::default()
        }
    }

    async fn read(&self) -> Told {
        let Self { site, process, .. } = self;
        let (acknowledged, before) = (site.court.acknowledged(), site.tip()?);
        let alone = (Arc::strong_count(&site.users) == 2).then(|| *lock(&site.uses));
        let checkout = site.checkout(process);
        let turn = match turn::read(&checkout, &self.options()).await {
            Ok(turn) => turn,
            Err(error) if alone == Some(*lock(&site.uses)) && site.tip()? != before => {
                let what = format!("{process} changed {site}, and then failed: {error}");
                return Err(Breach(Promise::RightBytes, what));
            }
            Err(error) => return Ok(Err(error)),
        };
        let is_unfinished = TurnLock::unfinished_turn(site.copy.shared_dir()).is_some();
        let is_left_as_it_was = !turn.caught_up.restored && site.tip()? == before;
        if is_unfinished
            && is_left_as_it_was
            && !site.is_log
            && lock(&site.changes).is_older_file
            && !lock(&site.world.history).includes(before, acknowledged)
        {
            site.world.count(OLDER_AFTER_KILL);
            return Ok(Ok(()));
        }
        let tip = site.tip_from(acknowledged, process)?;
        site.world.count("a read");
        self.count_restore(turn.caught_up.restored, before, tip);

        let rows = lock(&site.world.history).state(tip).rows.clone();
        if let Some((row, content)) = rows.iter().next_back().filter(|_| site.is_log) {
            let log = Log::new(process, site.copy.db(), checkout.datastore.store().clone());
            match log.get(row).await {
                Ok(found) if found == *content => {}
                Ok(_) => return Err(Breach(Promise::VersionsOnce, format!("{row} has changed"))),
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(()))
    }

    fn count_restore(&self, restored: bool, before: Commit, after: Commit) {
        let world = &self.site.world;
        if !restored {
            return;
        }
        *lock(&self.site.restores) += 1;
        let is_catch_up = before != Commit::NONE && !*lock(&self.process.fetched_an_image);
        world.count(if is_catch_up { "a copy catches up" } else { "a copy is restored in full" });
        let published = lock(&self.site.court.ledger).published;
        if published.needs_truncation && published.commit == after {
            world.count("a restore drops commits past the mark");
        }
    }

    async fn write(&self) -> Told {
        let Self { site, process, .. } = self;
        let world = &site.world;
        let (acknowledged, before) = (site.court.acknowledged(), site.tip()?);
        let turn = match WriteTurn::begin(site.checkout(process), self.options()).await {
            Ok(turn) => turn,
            Err(error) if error.has_code(Code::LocalChanges) => {
                return self.judge_refusal().map(|()| Err(error));
            }
            Err(error) => return Ok(Err(error)),
        };
        let Ready { fence, lineage, restored, .. } = turn.ready;
        world.note(format_args!("{process} has fence {fence}, lineage {lineage}"));
        let tip = site.tip_from(acknowledged, process)?;
        self.count_restore(restored, before, tip);
        let unasked = lock(&site.changes).unasked.take();
        if let Some(unasked) = unasked.filter(|&it| lock(&world.history).includes(tip, it)) {
            let what = format!("{process} is about to publish {unasked}, which no turn made");
            return Err(Breach(Promise::OneHistory, what));
        }
        lock(&site.changes).is_older_file = false;
        if let Some(choice) = self.local_changes {
            world.count(format!("a write is told to {choice:?} local changes"));
        }
        let is_all_or_nothing = !world.is_calm() && world.one_in(6);
        let told = match is_all_or_nothing {
            true => self.all_or_nothing(&turn).await?,
            false => turn.publishing(self.commit_and_confirm(&turn)).await?,
        };
        if told.is_ok() && !is_all_or_nothing {
            undo::note_end(site, turn.lease().fence);
        }
        turn.release().await;
        Ok(told)
    }

    async fn all_or_nothing(&self, turn: &WriteTurn) -> Told {
        let (site, world) = (&self.site, &self.site.world);
        if let Err(error) = turn.prepare_to_go_back().await {
            return Ok(Err(error));
        }
        let (before, mut made) = (site.tip()?, Vec::new());
        for _ in 0..world.pick(&[0, 1, 2, 3]) {
            self.work(turn).await?;
            made.extend(Some(site.tip()?).filter(|&tip| tip != before));
            lock(&site.court.ledger).withheld.extend(&made);
            sleep(world.millis(1..3000)).await;
        }
        turn.close_to_commands().expect("the locks are there");
        if world.one_in(3) {
            lock(&site.court.ledger).withheld.retain(|commit| !made.contains(commit));
            Undo::forget(&site.copy).expect("the record goes");
            return self.confirm(turn).await;
        }
        site.give_up_commits();
        let went_back = turn.go_back().await;
        site.touch();
        let tip = site.tip()?;
        if went_back.is_ok() && made.iter().any(|&it| lock(&world.history).includes(tip, it)) {
            return Err(Breach(Promise::RightBytes, format!("{site} went back, and is at {tip}")));
        }
        if went_back.is_ok() && !made.is_empty() {
            world.count("a failed turn goes back");
        }
        Ok(went_back)
    }

    fn judge_refusal(&self) -> Result<(), Breach> {
        let Self { site, process, .. } = self;
        site.world.count("local changes are refused");
        let mut changes = lock(&site.changes);
        changes.was_refused = true;
        if changes.vouched == Some(changes.count) {
            let what = format!("{process} is refused, though {site} is as a confirmation left it");
            return Err(Breach(Promise::Progress, what));
        }
        Ok(())
    }

    async fn commit_and_confirm(&self, turn: &WriteTurn) -> Told {
        let Self { site, .. } = self;
        let world = &site.world;
        // More than one round is `write --stdio`, whose caller may go on after a failure.
        let mut told = Ok(());
        for rounds_left in (0..world.pick(&[1, 1, 1, 2, 3])).rev() {
            for _ in 0..world.pick(&[0, 1, 1, 2]) {
                self.work(turn).await?;
            }
            if world.one_in(6) {
                let (tip, published) = (site.tip()?, || lock(&site.court.ledger).published.commit);
                let was_published = published() == tip;
                sleep(world.millis(1..20_000)).await;
                if !was_published && published() == tip {
                    world.count("a long turn publishes as it goes");
                }
            }
            if world.one_in(8) && self.confirm(turn).await?.is_ok() {
                undo::roll_back(site, &self.process, turn).await?;
            }
            if rounds_left == 0 {
                turn.close_to_commands().expect("the lock's file can be emptied");
            }
            told = self.confirm(turn).await?;
            if told.as_ref().is_err_and(|error| error.has_code(Code::WriterFenced)) {
                world.count("a writer is fenced");
                break;
            }
        }
        Ok(told)
    }

    /// Sometimes the caller goes on committing while it waits.
    async fn confirm(&self, turn: &WriteTurn) -> Result<Result<(), Error>, Breach> {
        let Self { site, process, .. } = self;
        let (commit, count) = (site.tip()?, lock(&site.changes).count);
        let confirm = async {
            let confirmed = turn.confirm().await;
            lock(&site.changes).vouched = Some(count);
            if let Ok(txid) = confirmed {
                site.world.note(format_args!("{process} acknowledges {commit} at TXID {txid}"));
                site.world.count("a turn is acknowledged");
                site.world.require(site.court.acknowledge(commit));
            }
            confirmed.map(drop)
        };
        let meanwhile = async {
            for _ in 0..site.world.pick(&[0, 0, 0, 0, 1, 2]) {
                sleep(site.world.millis(1..4)).await;
                self.work(turn).await?;
            }
            Ok(())
        };
        let (confirmed, worked) = tokio::join!(biased; confirm, meanwhile);
        worked.map(|()| confirmed)
    }

    async fn work(&self, turn: &WriteTurn) -> Result<(), Breach> {
        let Self { site, process, .. } = self;
        let checkout = &turn.checkout;
        site.touch();
        let commit = if site.is_log {
            let log = Log::new(process, site.copy.db(), checkout.datastore.store().clone());
            log.step(&Author::new(turn.ready.fence, checkout.machine.me())).await?
        } else {
            if site.world.strikes(40) {
                self.change_page_size().await;
            }
            Some(run_sql(site)?)
        };
        site.touch();
        commit.map_or(Ok(()), |commit| site.committed(commit, true))
    }

    /// It needs the database to itself, and does nothing if a reader has it open.
    async fn change_page_size(&self) {
        let Self { site, .. } = self;
        site.kill_sidecar("the page size changes").await;
        let size = site.world.pick(&[512, 1024, 4096]);
        let db = Connection::open(site.copy.db()).expect("the copy opens");
        let changed = db.busy_timeout(seconds(0)).and_then(|()| {
            db.execute_batch(&format!(
                "PRAGMA journal_mode = DELETE; PRAGMA page_size = {size}; VACUUM;
                 PRAGMA journal_mode = WAL"
            ))
        });
        site.world.note(format_args!("the page size becomes {size}: {}", changed.is_ok()));
    }
}

/// One commit by a program that may exit without closing the database.
pub fn run_sql(site: &Site) -> Result<Commit, Breach> {
    let db = Connection::open(site.copy.db()).map_err(unreadable)?;
    let unclean = site.world.one_in(2);
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, unclean).map_err(unreadable)?;
    let commit = commit_sql(&site.world, &db)?;
    if site.world.one_in(5) {
        tidy(&site.world, &db)?;
    }
    Ok(commit)
}
