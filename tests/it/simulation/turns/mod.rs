//! Checkouts that take turns on one datastore.

mod commands;
mod judge;
mod meddling;
mod sidecars;
mod site;
mod undo;

use std::sync::Arc;
use std::time::Duration;

use base::Code;
use datastore::Fence;
use datastore::operate::Operator;
use store::Backend;
use supervisor::turn::Checkout;
use tokio::time::sleep;

pub use self::commands::OLDER_AFTER_KILL;
use self::judge::Court;
use self::site::{Scene, Site};
use super::bucket::Bucket;
use super::history::Commit;
use super::litestream::Files;
use super::network::LATE_MAX_MS;
use super::process::{Host, Process, Role};
use super::world::{Breach, Promise, World, lock, seconds, stuck};
use crate::swamp_checker::{self, Root};

const STEPS: usize = 22;

/// Returns the replica that is current at the end.
pub async fn run(world: &Arc<World>, is_log: bool) -> Result<Files, Breach> {
    let backend = world.pick(&[Backend::S3, Backend::S3, Backend::Gcs, Backend::File]);
    let court = Court::new(world);
    let bucket = Bucket::new(world, backend, court.clone());
    let scene = Scene { world: world.clone(), bucket, court, backend, is_log };
    let hosts = [Host::new(0), Host::new(1)];
    let sites: Vec<_> = (0..world.pick(&[2, 2, 3]))
        .map(|number| Site::new(&scene, number, world.pick(&hosts)))
        .collect();
    world.note(format_args!("{} copies on {backend:?}; commit log: {is_log}", sites.len()));

    let mut site = world.pick(&sites);
    for _ in 0..STEPS {
        if world.one_in(2) {
            site = world.pick(&sites);
        }
        step(&site).await?;
        sleep(world.millis(1..world.pick(&[100, 2000, 2000, 10_000, 30_000]))).await;
    }
    converge(&scene, &sites).await
}

async fn step(site: &Arc<Site>) -> Result<(), Breach> {
    let world = &site.world;
    if world.one_in(4) {
        meddling::back_up(site)?;
    }
    match world.below(29) {
        0..11 => drop(commands::start(site, Role::Writer)),
        11..15 => drop(commands::start(site, Role::Reader)),
        15 => meddling::commit_behind_our_back(site).await?,
        16 | 17 => meddling::damage_files(site)?,
        18 | 23 => {
            let site = site.clone();
            tokio::spawn(
                async move { site.world.require(meddling::keep_open(site.clone()).await) },
            );
        }
        19 | 20 => match site.running_sidecar() {
            Some(sidecar) if world.one_in(3) => sidecar.process.pause("a signal"),
            Some(_) => {
                world.count("a sidecar is killed");
                site.kill_sidecar("a signal").await;
            }
            None => {}
        },
        25 => meddling::mistype_replica(site).await?,
        26..29 => undo::start(site),
        21 => site.host.jump_clock(world),
        22 => site.host.rename(world),
        _ => meddling::respell_endpoint(site),
    }
    Ok(())
}

/// Every checkout can write again, all agree, and nothing is left over but what is kept on purpose.
async fn converge(scene: &Scene, sites: &[Arc<Site>]) -> Result<Files, Breach> {
    let Scene { world, bucket, .. } = scene;
    let all_exit = || sites.iter().all(|site| site.running_sidecar().is_none());
    world.calm_down();
    let all_end = || sites.iter().all(|site| Arc::strong_count(&site.users) == 1);
    wait_until(all_end, "a command never ends").await?;
    sleep(Duration::from_millis(LATE_MAX_MS)).await;

    for site in &sites[1..] {
        succeed(site, Role::Writer).await?;
    }
    // What a superseded sidecar stores after its lineage is collected goes at the next hand-over.
    wait_until(all_exit, "a sidecar never exits").await?;
    succeed(&sites[0], Role::Writer).await?;
    // A commit that came after the last confirmation is a local change, which a read refuses.
    let published = || lock(&scene.court.ledger).published.commit;
    while (!sites[0].is_log || published() == Commit::NONE) && sites[0].tip()? != published() {
        succeed(&sites[0], Role::Writer).await?;
    }
    for site in sites {
        succeed(site, Role::Reader).await?;
    }
    wait_until(all_exit, "a sidecar never exits").await?;

    scene.court.check_uploads_are_kept(&bucket.objects())?;
    undo::check_all(&sites[0]).await?;
    read_as_swamp(scene)?;
    drop_kept_lineages(&sites[0]).await?;
    let objects = bucket.objects();
    let (current, ..) = judge::current(&objects).expect("a write was acknowledged");
    let lineages = objects.records.keys().filter(|key| key.ends_with("/started.json")).count();
    if lineages != 1 || objects.replicas.len() != 1 {
        let replicas: Vec<_> = objects.replicas.keys().collect();
        return Err(stuck(&format!("{lineages} lineages stay, and the replicas {replicas:?}")));
    }
    Ok(objects.replicas[&current].clone())
}

fn read_as_swamp(scene: &Scene) -> Result<(), Breach> {
    let (bucket, prefix) = ("acme".into(), "team/ds".into());
    let root = match scene.backend {
        Backend::S3 => Root::S3 { bucket, prefix },
        Backend::File => Root::File("/srv/ds".into()),
        _ => Root::Gcs { bucket, prefix },
    };
    let objects = scene.bucket.objects();
    let seen = swamp_checker::check_datastore(&root, &objects.records, |replica, txid| {
        let path = scene.world.dir.join("swamp.db");
        std::fs::write(&path, objects.replicas[replica].restore(txid)?.concat())?;
        Ok(path)
    });
    let seen = seen.map_err(|objection| Breach(Promise::FitsSwamp, objection.to_string()))?;
    if !seen.versions.is_empty() {
        scene.world.count("swamp reads a version");
    }
    if seen.chunks_swept > 0 {
        scene.world.count("swamp sweeps a chunk");
    }
    Ok(())
}

async fn drop_kept_lineages(site: &Arc<Site>) -> Result<(), Breach> {
    let process = Process::new(&site.world, &site.host, Role::Writer);
    let Checkout { datastore, contents_of, events, .. } = site.checkout(&process);
    let operator = Operator { datastore, contents_of, events };
    let keys: Vec<String> = site.bucket.objects().records.keys().cloned().collect();
    for folder in keys.iter().filter_map(|key| key.strip_suffix("kept.json")) {
        site.world.count("a lineage is kept for its uploads");
        let fence = folder.rsplit('/').nth(1).and_then(Fence::from_padded).expect("a fence");
        operator.drop_kept(fence).await.map_err(|error| stuck(&error.to_string()))?;
    }
    Ok(())
}

async fn succeed(site: &Arc<Site>, role: Role) -> Result<(), Breach> {
    let mut told = commands::start(site, role).await.ok().flatten();
    if matches!(&told, Some(Err(error)) if error.has_code(Code::WriterBusy)) {
        // A dead holder's lease lasts as much longer as its clock was ahead of ours.
        sleep(seconds(2 * 3600)).await;
        told = commands::start(site, role).await.ok().flatten();
    }
    if matches!(&told, Some(Err(error)) if error.has_code(Code::LocalChanges)) {
        told = commands::start(site, role).await.ok().flatten();
    }
    if !matches!(told, Some(Ok(()))) {
        return Err(stuck(&format!("a {role:?} on {site} ends in {told:?}")));
    }
    let tip = site.tip()?;
    let published = lock(&site.court.ledger).published.commit;
    match lock(&site.world.history).includes(tip, published) {
        true => Ok(()),
        false => Err(stuck(&format!("{site} lacks {published}"))),
    }
}

async fn wait_until(condition: impl Fn() -> bool, otherwise: &str) -> Result<(), Breach> {
    for _ in 0..120 {
        if condition() {
            return Ok(());
        }
        sleep(seconds(5)).await;
    }
    Err(stuck(otherwise))
}
