//! Listing points, tagging them and rolling back, beside everything else.

use std::sync::Arc;

use base::clock::SharedClock;
use base::{Code, Error, Result};
use engine::rollback::Rollback;
use replica::pages::{Cache, PageReader};
use replica::timeline::{Entry, Found, Plain, State, Timeline, Wanted, resolve};

use super::Scene;
use super::server::Server;
use crate::simulation::history::{Commit, observe, unreadable};
use crate::simulation::litestream::Image;
use crate::simulation::process::{Host, Process, Role};
use crate::simulation::world::{Breach, Promise, lock};

const NAMES: [&str; 3] = ["red", "green", "blue"];

/// Reads every point and tag that `history` lists. The result is whether it got through them.
pub async fn audit(scene: &Scene) -> bool {
    let process = Process::new(&scene.world, &Host::new(2), Role::Reader);
    let audit = async {
        let timeline = Plain::open(&scene.replica(&process)).await?;
        let entries = timeline.entries(None).await?;
        let cache = Cache::with_capacity(scene.world.pick(&[8 << 10, 1 << 20]));
        for entry in entries {
            let Entry::Point(point) = entry else {
                scene.world.count("the history has a gap");
                continue;
            };
            let state = timeline.state(&point).await?;
            if scene.court.rests_on_late_upload(&state) {
                continue;
            }
            match read(state, &cache).await {
                Err(error) if error.has_code(Code::PointExpired) => {}
                image => check(scene, &point.id, image?, "a listed point is read"),
            }
        }
        for tag in timeline.tags().list().await? {
            let image = read(timeline.tags().state(&tag).await?, &cache).await?;
            let has_expired = timeline.find(&tag.point.id).await.is_err();
            let what = if has_expired { "a tag outlives its point" } else { "a tag is read" };
            check(scene, &tag.point.id, image, what);
        }
        Ok(())
    };
    run(scene, &process, audit).await.is_some()
}

async fn read(state: State, cache: &Cache) -> Result<Image> {
    let (mut reader, mut image) = (PageReader::open(state, cache).await?, Image::new());
    for page in reader.page_count().pages(reader.page_size()) {
        image.push(reader.read(page).await?.into());
    }
    Ok(image)
}

fn check(scene: &Scene, id: &str, image: Image, what: &str) {
    let found = lock(&scene.world.history).identify_image(image);
    scene.world.require(found.and_then(|found| scene.court.check_point(txid(id), found.commit)));
    scene.world.count(what);
}

fn txid(id: &str) -> u64 {
    u64::from_str_radix(id, 16).expect("the id is a TXID")
}

/// Makes or deletes a tag.
pub async fn tag(scene: &Scene) {
    let (world, process) = (&scene.world, Process::new(&scene.world, &Host::new(2), Role::Writer));
    let (name, clock) = (world.pick(&NAMES), process.clone() as SharedClock);
    let tag = async {
        let timeline = Plain::open(&scene.replica(&process)).await?;
        if timeline.tags().get(name).await?.is_some() {
            return timeline.tags().delete(name).await.map(|()| world.count("a tag is deleted"));
        }
        let Some(Found { point, state }) = any_point(scene, &timeline).await? else {
            return Ok(());
        };
        timeline.tags().create(name, &point, &state, &clock).await.map(drop)
    };
    run(scene, &process, tag).await;
}

async fn any_point(scene: &Scene, timeline: &Plain) -> Result<Option<Found>> {
    let points = timeline.entries(None).await?.into_iter().filter_map(Entry::into_point);
    let tags = timeline.tags().list().await?.into_iter().map(|tag| Wanted::Tag(tag.name));
    let all: Vec<_> = points.map(|point| Wanted::Id(point.id)).chain(tags).collect();
    if all.is_empty() {
        return Ok(None);
    }
    let found = resolve(timeline, &scene.world.pick(&all), jiff::Timestamp::MAX).await?;
    Ok(Some(found).filter(|it| !scene.court.rests_on_late_upload(&it.state)))
}

/// The application makes no commit meanwhile, since it would wait for the write lock in real time.
pub async fn roll_back(scene: &Scene, server: &mut Server) -> Result<(), Breach> {
    let Scene { world, court, .. } = scene;
    let process = Process::new(world, &server.host, Role::Writer);
    let (replica, clock) = (scene.replica(&process), process.clone() as SharedClock);
    let choose = async { any_point(scene, &Plain::open(&replica).await?).await };
    let Some(Some(to)) = run(scene, &process, choose).await else { return Ok(()) };

    let (before, target) = (server.tip(), court.commit_at(txid(&to.point.id)));
    let db = observe(&server.db).map_err(unreadable)?;
    let rollback = lock(&world.history).expect_rollback(&db, before, target)?;
    drop(db);
    world.note(format_args!("{process} rolls {before} back to {target}, as {rollback}"));
    let (asked, was_running) = (world.elapsed(), server.running().is_some());
    let settings = world.settings(&server.db);
    let rolling = Rollback { settings, replica: &replica, to, clock: &clock };
    let hurry = async || {
        server.order(super::Order::Sync);
        Ok(())
    };
    let excuse = |error| match scene.is_false_alarm(&server.db, &error) {
        true => Error::unavailable(error),
        false => error,
    };
    let done = run(scene, &process, async { rolling.run(hurry).await.map_err(excuse) }).await;
    // Whatever it has left running goes with it.
    process.kill("it exits");
    tokio::time::sleep(world.millis(1..5)).await;

    server.take_file_as_it_is()?;
    let after = server.tip();
    if after != rollback {
        lock(&world.history).forget_rollback(rollback);
    }
    let rows = |commit: Commit| lock(&world.history).state(commit).rows.clone();
    let Some(done) = done else {
        let what = format!("a rollback of {before} has failed, and leaves {after}");
        let is_sound = after == before || after == rollback;
        return is_sound.then_some(()).ok_or(Breach(Promise::LocalCommitsKept, what));
    };
    let undone = done.undo.map(|tag| court.commit_at(txid(&tag.point.id)));
    if rows(after) != rows(target) || undone.unwrap_or(after) != before {
        let what =
            format!("a rollback of {before} to {target} leaves {after}, and tags {undone:?}");
        return Err(Breach(Promise::LocalCommitsKept, what));
    }
    world.count(if was_running { "a rollback beside a sidecar" } else { "a rollback on its own" });
    court.acknowledge(&process, after, asked)
}

/// `None` after a crash or an error. Only an error that the weather explains is excused.
async fn run<T>(
    scene: &Scene,
    process: &Arc<Process>,
    work: impl Future<Output = Result<T>>,
) -> Option<T> {
    let excuse = |error: &Error| {
        // A request of a process that has died may still land, and make or delete a tag.
        let is_race = [Code::TagExists, Code::TagUnknown, Code::PointUnknown, Code::PointExpired]
            .into_iter()
            .any(|code| error.has_code(code));
        // A listing during a compaction may miss files, so that a point seems to be gone.
        let is_gone = error.has_code(Code::ReplicaLacksRestorePoint);
        if !is_race && !is_gone && !scene.court.has_lost_files() {
            scene.world.excuse(process, error);
        }
    };
    process.while_alive(work).await?.inspect_err(excuse).ok()
}
