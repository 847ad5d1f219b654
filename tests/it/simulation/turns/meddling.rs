//! What people and other programs do to a copy, outside any turn.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::Code;
use base::paths::companion;
use commit_log::{Author, writer_fence};
use datastore::{Datastore, Fence, Root};
use engine::state_dir::StateDir;
use store::Backend;
use supervisor::turn::{self, Checkout, Options, WriteTurn};
use tokio::time::sleep;

use super::commands::run_sql;
use super::judge::Court;
use super::site::Site;
use crate::simulation::bucket::Bucket;
use crate::simulation::history::{Commit, observe, unreadable};
use crate::simulation::process::{Process, Role};
use crate::simulation::workload::Log;
use crate::simulation::world::{Breach, Promise, lock};

/// A commit with no lease, at any moment, even in the middle of a restore.
pub async fn commit_behind_our_back(site: &Arc<Site>) -> Result<(), Breach> {
    let _user = site.enter();
    if site.tip()? == Commit::NONE {
        return Ok(());
    }
    site.world.note(format_args!("somebody commits to {site}"));
    site.world.count("a copy is altered behind our back");
    site.touch();
    let committed = |commit| {
        if Arc::strong_count(&site.users) == 2 {
            lock(&site.changes).unasked = Some(commit);
        }
        site.committed(commit, false)
    };
    if !site.is_log {
        return committed(run_sql(site)?);
    }
    let process = Process::new(&site.world, &site.host, Role::Writer);
    let fence = writer_fence(&observe(site.copy.db()).map_err(unreadable)?).expect("a fence");
    let author = Author { fence: fence.unwrap_or(Fence::FIRST), host: "h".into(), pid: 1 };
    // With no network to wait for, the fence that it read is still the log's when it commits.
    let log = Log::new(&process, site.copy.db(), site.bucket.door(&process));
    match futures::FutureExt::now_or_never(log.step(&author)).transpose()?.flatten() {
        Some(commit) => committed(commit),
        None => Ok(()),
    }
}

/// A connection sees one state throughout a transaction, and the copy's present state after it.
pub async fn keep_open(site: Arc<Site>) -> Result<(), Breach> {
    let (world, _user) = (&site.world, site.enter());
    if !site.copy.db().exists() {
        return Ok(());
    }
    let db = observe(site.copy.db()).map_err(unreadable)?;
    let in_transaction = world.one_in(2);
    db.execute_batch(if in_transaction { "BEGIN" } else { "" }).map_err(unreadable)?;
    let first = lock(&world.history).identify(&db)?;
    world.note(format_args!("somebody opens {site} at {first}; transaction: {in_transaction}"));
    let restores = *lock(&site.restores);
    sleep(world.millis(100..40_000)).await;

    if in_transaction {
        let second = lock(&world.history).identify(&db)?;
        if second != first {
            let what = format!("one transaction on {site} sees {first} and then {second}");
            return Err(Breach(Promise::RightBytes, what));
        }
        db.execute_batch("COMMIT").map_err(unreadable)?;
    }
    let seen = lock(&world.history).identify(&db)?;
    let tip = site.tip()?;
    world.note(format_args!("somebody closes {site} at {seen}"));
    if seen != tip {
        let what = format!("an open connection sees {seen}, while {site} is at {tip}");
        return Err(Breach(Promise::RightBytes, what));
    }
    if seen != first && *lock(&site.restores) > restores {
        world.count("a restore runs under an open connection");
    }
    Ok(())
}

fn backup_of(site: &Site) -> PathBuf {
    site.copy.db().with_file_name("backup.db")
}

/// The first state that is asked for stays, so that it is old when it comes back.
pub fn back_up(site: &Site) -> Result<(), Breach> {
    let backup = backup_of(site);
    if backup.exists() || !site.copy.db().exists() {
        return Ok(());
    }
    let db = observe(site.copy.db());
    db.and_then(|db| db.backup("main", &backup, None::<fn(_)>)).map_err(unreadable)
}

/// Deletes or replaces files while no command runs. A sidecar may.
pub fn damage_files(site: &Site) -> Result<(), Breach> {
    let (world, db, backup) = (&site.world, site.copy.db(), backup_of(site));
    if Arc::strong_count(&site.users) > 1 || !db.exists() {
        return Ok(());
    }
    let what = match world.below(5) {
        0 => {
            drop(fs::remove_dir_all(StateDir::beside(db).path()));
            *lock(&site.lost_its_state) = true;
            world.count("a state directory is deleted");
            world.note(format_args!("the state directory of {site} is deleted"));
            return Ok(());
        }
        1 | 2 if backup.exists() && page_size(db)? == page_size(&backup)? => {
            let mut copy = observe(db).map_err(unreadable)?;
            copy.restore("main", &backup, None::<fn(_)>).map_err(unreadable)?;
            if site.is_log {
                "a log is wound back in place"
            } else {
                "a copy is wound back in place"
            }
        }
        1..4 if backup.exists() => {
            remove_database(db);
            fs::rename(&backup, db).expect("the backup moves");
            "a copy is replaced by its backup"
        }
        _ => {
            remove_database(db);
            "a copy is deleted"
        }
    };
    world.count(what);
    world.note(format_args!("{what}: {site}"));
    *lock(&site.expected) = Default::default();
    site.touch();
    site.give_up_uploads();
    lock(&site.changes).is_older_file = true;
    Ok(())
}

fn page_size(db: &Path) -> Result<u32, Breach> {
    let size =
        observe(db).and_then(|db| db.pragma_query_value(None, "page_size", |row| row.get(0)));
    size.map_err(unreadable)
}

/// A turn with a mistyped `--replica`, on a copy that has been used, is refused and creates nothing.
pub async fn mistype_replica(site: &Arc<Site>) -> Result<(), Breach> {
    let (world, _user) = (&site.world, site.enter());
    if site.copy.position().is_none() {
        return Ok(());
    }
    let role = world.pick(&[Role::Writer, Role::Reader]);
    let process = Process::new(world, &site.host, role);
    let empty = Bucket::new(world, site.backend, Court::new(world));
    let typo =
        Datastore::new(empty.door(&process), Root::Folder("/srv/typo".into()), process.clone());
    let checkout = Checkout { datastore: typo, ..site.checkout(&process) };
    let told = match role {
        Role::Writer => WriteTurn::begin(checkout, Options::default()).await.map(drop),
        _ => turn::read(&checkout, &Options::default()).await.map(drop),
    };
    world.count("a replica is mistyped");
    match told {
        Err(error)
            if error.has_code(Code::DatastoreEmpty) && empty.objects().records.is_empty() =>
        {
            Ok(())
        }
        told => Err(Breach(Promise::OneHistory, format!("a mistyped replica gives {told:?}"))),
    }
}

fn remove_database(db: &Path) {
    for suffix in ["", "-wal", "-shm"] {
        drop(fs::remove_file(companion(db, suffix)));
    }
}

pub fn respell_endpoint(site: &Site) {
    if site.backend == Backend::S3 {
        let endpoint = site.world.pick(&super::site::ENDPOINTS);
        site.world.note(format_args!("{site} now uses the endpoint {endpoint:?}"));
        site.world.count("an endpoint is spelled anew");
        *lock(&site.endpoint) = endpoint;
    }
}
