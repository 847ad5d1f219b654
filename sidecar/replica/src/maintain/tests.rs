//! The rules, played on a catalog alone.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::fixture::{History, txid};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

#[derive(Default)]
struct World {
    catalog: Catalog,
    policy: Policy,
    now: Timestamp,
    head: Option<Txid>,
    /// When each TXID was captured, from 1.
    captured: Vec<Timestamp>,
    /// How many files were written that hold every page.
    images: usize,
}

fn level(number: u8) -> Level {
    Level::new(number).unwrap()
}

impl World {
    fn based() -> Self {
        let mut world = Self::default();
        world.base();
        world
    }

    fn add(&mut self, number: u8, min: u64, max: u64, size: u64) {
        let id = FileId { level: level(number), min: txid(min), max: txid(max) };
        self.captured.resize(self.captured.len().max(max as usize), self.now);
        self.catalog.insert(FileInfo { id, size, time: self.now });
    }

    fn newest(&self) -> u64 {
        self.captured.len() as u64
    }

    fn commit(&mut self) {
        self.add(0, self.newest() + 1, self.newest() + 1, 4000);
    }

    fn base(&mut self) {
        self.images += 1;
        self.add(9, 1, self.newest() + 1, 1 << 20);
        self.add(0, self.newest() + 1, self.newest() + 1, FileInfo::EMPTY_BYTES);
    }

    fn apply(&mut self, task: Task) {
        match task {
            Task::Snapshot => {
                self.images += 1;
                self.add(9, 1, self.newest(), 1 << 20);
            }
            Task::Delete(files) => {
                files.into_iter().for_each(|id| assert!(self.catalog.remove(id).is_some()));
            }
            Task::Compact(job) => {
                let files = job.sources().next().unwrap();
                assert!(files[0].id.min <= job.min && files.len() <= 64);
                assert!(files.windows(2).all(|pair| pair[1].id.continues(Some(pair[0].id.max))));
                self.images += usize::from(files[0].id.is_image());
                let last = files[files.len() - 1];
                let id = FileId { level: job.level, min: job.min, max: last.id.max };
                assert!(self.catalog.get(id).is_none());
                self.catalog.insert(FileInfo {
                    id,
                    size: files.iter().map(|f| f.size).sum(),
                    ..last
                });
            }
        }
    }

    /// Lets time pass with a sidecar that sleeps until `next_due`.
    fn run(&mut self, seconds: u64) {
        let end = later(self.now, Duration::from_secs(seconds));
        while let Some(due) = self.due().filter(|&due| due <= end) {
            if due > self.now {
                let before = due - Duration::from_nanos(1);
                assert_eq!(next_task(&self.catalog, &self.policy, before, self.head), None);
                self.now = due;
            }
            self.apply(next_task(&self.catalog, &self.policy, self.now, self.head).unwrap());
        }
        self.now = end;
    }

    fn exit(&mut self) {
        while let Some(task) = task_before_exit(&self.catalog, &self.policy, self.now, self.head) {
            self.apply(task);
        }
    }

    fn pause(&mut self, seconds: u64) {
        self.now = later(self.now, Duration::from_secs(seconds));
    }

    fn due(&self) -> Option<Timestamp> {
        next_due(&self.catalog, &self.policy, self.now, self.head)
    }

    fn ranges(&self, number: u8) -> Vec<(u64, u64)> {
        self.catalog.files(level(number)).map(|f| (f.id.min.get(), f.id.max.get())).collect()
    }

    fn check_promises(&self) {
        let points: BTreeSet<Txid> = self.catalog.points().into_iter().collect();
        let within = |time, span| later(time, span) > self.now;
        let Policy { l0_retention, snapshot_retention, .. } = self.policy;
        for (index, &time) in self.captured.iter().enumerate().rev() {
            let (at, next) = (txid(index as u64 + 1), self.captured.get(index + 1));
            let step = |time| period_end(time, self.policy.levels[0]);
            let promised = next.is_none_or(|&next| {
                within(time, l0_retention)
                    || (step(time) != step(next) && within(next, snapshot_retention))
            });
            if promised || self.head.is_some_and(|head| at >= head) {
                assert!(points.contains(&at), "TXID {at} of {time} is lost at {}", self.now);
            }
        }
        self.catalog.plan(self.head.or(self.catalog.newest()).unwrap()).unwrap();
        assert_eq!(self.ranges(0).last(), Some(&(self.newest(), self.newest())));
        for number in 1..=8 {
            let ranges = self.ranges(number);
            assert!(ranges.windows(2).all(|pair| pair[0].1 + 1 == pair[1].0), "{ranges:?}");
        }
    }
}

#[test]
fn a_month_keeps_every_promised_point_in_a_bounded_number_of_files() {
    let mut world = World::based();
    let mut chance = fastrand::Rng::with_seed(1);
    let (mut most, mut next_check) = (0, world.now);
    while world.now < History::time(30 * DAY) {
        world.commit();
        let busy = world.now.as_second() as u64 % DAY < HOUR;
        world.run(if busy { chance.u64(1..40) } else { chance.u64(1..1200) });
        most = most.max(world.catalog.len());
        if world.now >= next_check {
            world.check_promises();
            next_check = later(world.now, Duration::from_secs(chance.u64(..6 * HOUR)));
        }
    }
    // Two days of history, each of about 240 level 1, 130 level 2 and 24 level 3 files.
    assert!((600..950).contains(&most), "{most} files");
    assert!((30..=31).contains(&world.images), "{} images", world.images);
    world.run(3 * DAY);
    assert_eq!((world.due(), world.catalog.len()), (None, 5));
}

#[test]
fn sidecars_that_live_for_seconds_compact_and_expire() {
    let mut world = World::based();
    for _ in 0..30 * 24 {
        (0..3).for_each(|_| world.commit());
        world.run(2);
        world.head = Some(txid(world.newest()));
        world.exit();
        assert_eq!(world.ranges(1).last().unwrap().1, world.newest());
        assert!(world.catalog.len() < 3 * 50 + 10, "{} files", world.catalog.len());
        world.pause(HOUR);
    }
    world.check_promises();
}

#[test]
fn a_base_is_stored_once_and_an_untouched_one_needs_nothing() {
    let mut world = World { now: History::time(DAY - 60), ..World::default() };
    world.base();
    assert_eq!(world.due(), None);
    world.commit();
    world.run(2 * HOUR);
    assert_eq!((world.ranges(3), world.images), (vec![(2, 3)], 1));
}

#[test]
fn litestreams_first_file_goes_only_after_a_snapshot() {
    let mut world = World::default();
    (0..3).for_each(|_| world.commit());
    world.pause(HOUR);
    assert_eq!(next_task(&world.catalog, &world.policy, world.now, None), Some(Task::Snapshot));
    world.run(0);
    world.commit();
    world.run(HOUR);
    assert_eq!((world.ranges(0), world.ranges(3), world.images), (vec![(4, 4)], vec![(4, 4)], 1));
}

#[test]
fn a_seeded_lineage_continues_its_level_3() {
    let mut world = World::default();
    world.add(9, 1, 4, 1 << 20);
    world.add(3, 5, 9, 9000);
    world.add(0, 10, 10, FileInfo::EMPTY_BYTES);
    world.commit();
    world.run(2 * HOUR);
    assert_eq!((world.ranges(3), world.images), (vec![(5, 9), (10, 11)], 0));
}

#[test]
fn a_hole_is_bridged_at_once_from_a_snapshot_that_covers_it() {
    let mut world = World::based();
    world.commit();
    world.base();
    world.run(0);
    assert_eq!(world.ranges(1), [(2, 3), (4, 4)]);

    (0..3).for_each(|_| world.commit());
    world.catalog.remove(FileId::level0(txid(7)));
    world.run(0);
    assert_eq!(world.ranges(1)[2..], [(5, 6), (7, 8)]);
    assert_eq!(world.ranges(9).last(), Some(&(1, 8)));
}

#[test]
fn level_0_stays_while_the_file_that_would_replace_it_cannot_be_reached() {
    let mut world = World::based();
    world.policy.levels.truncate(1);
    for _ in 0..3 {
        world.commit();
        world.run(30);
    }
    world.catalog.remove(FileId { level: level(1), min: txid(4), max: txid(4) }).unwrap();
    world.run(HOUR);
    assert_eq!(world.ranges(0), [(4, 4), (5, 5)]);
    let counts = level0_counts(&world.catalog, &world.policy, world.now, None);
    assert_eq!(counts, Level0Counts { eligible: 0, not_compacted: 0, too_recent: 2 });
}

#[test]
fn settings_and_an_unknown_head_hold_deletions_back() {
    let expired_level0_left = |change: fn(&mut World)| {
        let mut world = World::based();
        change(&mut world);
        (0..300).for_each(|_| world.commit());
        world.run(5 * DAY);
        (world.ranges(0).len(), world.ranges(9).len())
    };
    assert_eq!(expired_level0_left(|_| {}), (1, 1));
    assert_eq!(expired_level0_left(|world| world.policy.delete = false), (301, 2));
    assert_eq!(expired_level0_left(|world| world.policy.l0_retention = Duration::ZERO), (301, 1));
    assert_eq!(expired_level0_left(|world| world.head = Some(Txid::FIRST)), (301, 2));
    assert_eq!(expired_level0_left(|world| world.policy.levels.clear()), (1, 1));
}

#[test]
fn files_from_a_clock_that_ran_ahead_hold_nothing_up() {
    let mut world = World { now: History::time(1000 * DAY), ..World::default() };
    world.base();
    world.commit();
    world.now = History::time(DAY);
    world.run(1);
    world.commit();
    world.run(3 * DAY);
    assert_eq!((world.ranges(0), world.ranges(9)), (vec![(4, 4)], vec![(1, 4)]));
}

proptest! {
    #[test]
    fn promises_hold_through_any_life(events in prop::collection::vec((0..12u8, 0..90u64), 1..120)) {
        let mut world = World::based();
        world.policy.snapshot_interval = Duration::from_secs(500);
        world.policy.snapshot_retention = Duration::from_secs(700);
        world.policy.l0_retention = Duration::from_secs(100);
        world.head = (events[0].1 % 2 == 0).then_some(Txid::FIRST);
        for (event, amount) in events {
            match event {
                0..=4 => world.commit(),
                5 | 6 => world.run(amount),
                7 => world.run(amount * 20),
                8 => world.pause(amount * 5),
                9 => world.exit(),
                10 => world.head = world.head.map(|head| txid(world.newest().min(head.get() + amount % 9))),
                _ => world.base(),
            }
            world.check_promises();
        }
    }

    #[test]
    fn any_catalog_settles_and_loses_nothing_that_is_kept(
        files in prop::collection::vec((0..10u8, 1..30u64, 0..6u64), 1..40),
        head in 1..40u64,
    ) {
        let mut world = World { head: Some(txid(head)), ..World::default() };
        for (number, min, span) in files {
            let (min, max) = match number { 0 => (min, min), 9 => (1, min), _ => (min, min + span) };
            world.add(number, min, max, 4000);
            world.pause(20);
        }
        let mut kept = world.catalog.points();
        kept.retain(|&point| point >= txid(head));
        world.run(9 * DAY);
        prop_assert_eq!(world.due(), None);
        let points = world.catalog.points();
        prop_assert!(kept.iter().all(|point| points.contains(point)));
    }
}
