//! One process of `replicate -lease`, with an application in it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use base::{Code, Error, Kind, Result};
use daemon::config::LeaseSettings;
use datastore::{Datastore, Root};
use engine::replicator::{Replicator, Settings};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use replica::Replica;
use rusqlite::Connection;
use store::RetryPolicy;
use supervisor::failover::place::{FOLDER, Note};
use supervisor::failover::{Cause, Databases, Instance, Member, Term};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Scene;
use super::judge::PREFIX;
use crate::simulation::history::Commit;
use crate::simulation::network;
use crate::simulation::process::Process;
use crate::simulation::workload::commit_sql;
use crate::simulation::world::{Promise, lock, seconds};

struct One(Settings, Replica);

#[async_trait]
impl Databases for One {
    async fn list(&self) -> Result<Vec<Member>> {
        let (settings, replica) = (self.0.clone(), self.1.clone());
        Ok(vec![Member { settings, replica, place: PREFIX.into(), newest: None, deleted: None }])
    }
}

pub fn open(db: &Path) -> Connection {
    let app = Connection::open(db).expect("it opens");
    app.execute_batch("PRAGMA page_size = 1024; PRAGMA journal_mode = WAL")
        .expect("the pragmas apply");
    app
}

pub async fn live(
    scene: Scene,
    process: Arc<Process>,
    db: PathBuf,
    take_over: bool,
    stop: CancellationToken,
) {
    let brief = network::connect(&scene.bucket, &process, RetryPolicy::Brief);
    let datastore = Datastore::new(brief.clone(), Root::Folder(FOLDER.into()), process.clone());
    let settings = scene.world.settings(&db);
    let mut instance = Instance::new(
        (datastore.with_leases_in(FOLDER), Note::default()),
        process.machine(&db),
        Arc::new(One(settings.clone(), Replica::new(brief, PREFIX))),
        LeaseSettings { is_enabled: true, ttl: None, take_over },
    );
    let life = async {
        while let Some(term) = instance.stand_by(stop.cancelled()).await? {
            let holder = Holder { scene: &scene, process: &process, term: &term, stop: &stop };
            let cause = loop {
                match holder.hold(&settings).await {
                    (Some(cause), Err(error)) if term.goes_on(&cause, &error) => {}
                    (cause, _) => break cause,
                }
            };
            scene.world.note(format_args!("{process} steps down: {:?}", cause.as_ref().map(name)));
            cause.iter().for_each(|cause| scene.world.count(name(cause)));
            instance.step_down(term, cause).await?;
        }
        Result::<_>::Ok(())
    };
    match life.await {
        // The first holder's upload has come after it had given up, and its lease with it.
        Err(error) if error.has_code(Code::ReplicaWouldBeBuried) => {}
        // It has asked for the lease, and could not take over.
        Err(error) if take_over && error.kind == Kind::Unavailable => {}
        Err(error) => scene.world.fail(Promise::Progress, format!("{process} exits: {error}")),
        Ok(()) => {}
    }
}

fn name(cause: &Cause) -> &'static str {
    match cause {
        Cause::Asked => "a holder is asked to hand over",
        Cause::Lapsed => "a holder's lease lapses",
        Cause::Lost(_) => "a holder finds its lease lost",
        Cause::NotAdmitted(..) => "a holder's database is not admitted",
        Cause::Halted(..) => "a holder's replicator halts",
    }
}

struct Holder<'a> {
    scene: &'a Scene,
    process: &'a Arc<Process>,
    term: &'a Term,
    stop: &'a CancellationToken,
}

impl Holder<'_> {
    /// The second result is that of the last upload.
    async fn hold(&self, settings: &Settings) -> (Option<Cause>, Result<()>) {
        let Self { scene: Scene { world, bucket, court, .. }, process, term, .. } = *self;
        let (db, has_claimed) = (settings.db.clone(), court.had_replica_at(term.fence().get()));
        let settings = Settings { warden: Some(term.warden()), stamps: true, ..settings.clone() };
        let replica = Replica::new(network::connect(bucket, process, RetryPolicy::Long), PREFIX);
        let replicator = Replicator::start(settings, replica, process.clone(), None);
        let mut tip = None;
        let cause = match replicator.admitted().await {
            Ok(()) => self.run_application(&replicator, &db, &mut tip).await,
            Err(error) => Some(Cause::NotAdmitted(db, error)),
        };
        let is_replaced = court.was_replaced(term.fence().get(), world.elapsed());
        if let Some(Cause::Halted(_, error)) =
            cause.as_ref().filter(|_| has_claimed && !is_replaced)
        {
            world.fail(Promise::OneHistory, format!("{process} has the lease, and halts: {error}"));
        }
        let asked = world.elapsed();
        let stopped = timeout(seconds(30), replicator.stop()).await;
        let stopped =
            stopped.unwrap_or_else(|_| Err(Error::unavailable("the last upload is late")));
        if let (Ok(Some(_)), Some(tip)) = (&stopped, tip) {
            world.require(court.acknowledge(process, term.fence().get(), tip, asked));
        }
        drop(replicator);
        // The replicator's task ends, and lets go of the database.
        sleep(world.millis(1..5)).await;
        (cause, stopped.map(drop))
    }

    async fn run_application(
        &self,
        replicator: &Replicator,
        db: &Path,
        tip: &mut Option<Commit>,
    ) -> Option<Cause> {
        let Self { scene: Scene { world, court, clocks_stop, .. }, process, term, stop } = *self;
        if let Some(cause) = term.verdict().filter(|it| !matches!(it, Cause::Asked)) {
            return Some(cause);
        }
        let ((_running, has_company), app) = (court.run_application(), open(db));
        let found = world.require(lock(&world.history).identify(&app))?;
        world.note(format_args!(
            "{process} starts its application on {found}, at fence {}",
            term.fence()
        ));
        if has_company && !clocks_stop {
            world.fail(
                Promise::OneHistory,
                format!("{process} starts its application beside another"),
            );
        }
        if !lock(&world.history).includes(court.latest(), found) && court.latest() != Commit::NONE {
            world.count("a holder goes on with commits that it had not uploaded");
        }
        *tip = Some(found);
        let sync = async |commit| {
            let (asked, fence) = (world.elapsed(), term.fence().get());
            if court.was_replaced(fence, asked) {
                world.count("a replaced holder is asked to acknowledge");
            }
            if replicator.sync().await.is_ok() {
                world.require(court.acknowledge(process, fence, commit, asked));
            }
        };
        let mut syncs = FuturesUnordered::new();
        loop {
            replicator.state().txid.inspect(|txid| term.report(txid.get()));
            // Such an application goes on for a while, as one that nothing can stop would.
            let is_deaf = *clocks_stop && !world.is_calm() && !world.one_in(8);
            match term.verdict() {
                Some(cause) if !is_deaf => return Some(cause),
                _ if stop.is_cancelled() => return None,
                _ => {}
            }
            if !court.is_idle() && process.pause_left().is_zero() {
                if world.one_in(3) {
                    let commit = world.require(commit_sql(world, &app))?;
                    court.committed(process.host.number, *tip.insert(commit));
                }
                syncs.extend(tip.filter(|_| world.one_in(3)).map(&sync));
            }
            let mut pause = std::pin::pin!(sleep(world.millis(1..1500)));
            loop {
                tokio::select! {
                    biased;
                    Some(()) = syncs.next() => {}
                    error = replicator.halted() => return Some(Cause::Halted(db.into(), error)),
                    () = &mut pause => break,
                }
            }
        }
    }
}
