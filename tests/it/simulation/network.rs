//! The way from a process to the bucket: its pauses, the product's retries, then the faults.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use store::{Call, Fault, Operation, RetryPolicy, SharedStore, faulty, retrying};

use super::bucket::Bucket;
use super::process::{Process, Role};
use super::world::{Promise, lock};

/// Longer than a lease lasts, and than level 0 is kept.
pub const LATE_MAX_MS: u64 = 45_000;
const OUTAGE_MAX_MS: u64 = 15_000;

pub fn connect(bucket: &Arc<Bucket>, process: &Arc<Process>, policy: RetryPolicy) -> SharedStore {
    let line =
        Line { bucket: bucket.clone(), process: process.clone(), down_until: Mutex::default() };
    let network = faulty(bucket.door(process), move |call| Some(line.fate(call)));
    let patient = retrying(network, policy, process.clone());
    let process = process.clone();
    faulty(patient, move |call| schedule(&process, call))
}

/// Outside the retries, which do not count the time for which their process is stopped.
fn schedule(process: &Process, call: &Call<'_>) -> Option<Fault> {
    let world = &process.world;
    if process.is_dead() {
        return Some(Fault::Hang);
    }
    // These requests are few, and a successor has much to spoil while they wait.
    let publishes = call.operation == Operation::Put && call.key.contains("/head-");
    let seeds = call.operation == Operation::Copy && !call.key.starts_with("_history/");
    let boost = if publishes || seeds { 20 } else { 1 };
    if world.strikes(world.weather.request_pauses * boost) {
        process.pause(call.key);
        if world.one_in(2) {
            return Some(Fault::SlowReply(process.pause_left()));
        }
    }
    Some(process.pause_left()).filter(|left| !left.is_zero()).map(Fault::Slow)
}

struct Line {
    bucket: Arc<Bucket>,
    process: Arc<Process>,
    down_until: Mutex<Duration>,
}

impl Line {
    fn fate(&self, call: &Call<'_>) -> Fault {
        let (process, world) = (&self.process, &self.process.world);
        let Call { operation, key } = *call;
        if process.is_dead() {
            return Fault::Hang;
        }
        if process.role == Role::Reader && operation.writes() {
            world.fail(Promise::ReaderOnlyReads, format!("{process} sends {operation:?} {key}"));
        }
        if operation == Operation::Get && key.contains("/0000000000000001-") {
            *lock(&process.fetched_an_image) = true;
        }
        let (name, fault) = self.choose(call);
        world.note(format_args!("{process} sends {operation:?} {key} {name}"));
        if !name.is_empty() {
            world.count(name);
            if operation == Operation::Put {
                self.bucket.missed(key, process);
            }
        }
        fault
    }

    fn choose(&self, call: &Call<'_>) -> (&'static str, Fault) {
        let (process, world) = (&self.process, &self.process.world);
        let latency = world.millis(1..25);
        let late = || Fault::Late(world.millis(1..world.pick(&[100, 3000, LATE_MAX_MS])));
        // Writes are few, and they are what can do harm.
        let boost = if call.operation.writes() { 2 } else { 1 };
        let copies = call.operation == Operation::Copy && !call.key.starts_with("_history/");

        if world.strikes(world.weather.request_crashes * if copies { 10 } else { boost }) {
            process.kill("at a request");
            if copies {
                world.count("a crash during a seeding copy");
            }
            return match world.one_in(3) {
                true => ("a request dies with its sender", Fault::Hang),
                false => ("a request outlives its sender", late()),
            };
        }
        if !world.is_calm() && world.elapsed() < *lock(&self.down_until) {
            return ("a request meets an outage", Fault::lost_request());
        }
        if !world.strikes(world.weather.request_fails * boost) {
            let wait = if world.one_in(2) { Fault::Slow } else { Fault::SlowReply };
            return ("", wait(latency));
        }
        if world.one_in(8) {
            *lock(&self.down_until) = world.elapsed() + world.millis(1000..OUTAGE_MAX_MS);
        }
        match world.below(7) {
            0 => ("a request is lost", Fault::lost_request()),
            1 => ("a reply is lost", Fault::lost_reply()),
            2 => ("a request is slow", Fault::Slow(world.millis(100..6000))),
            3 => ("a reply is slow", Fault::SlowReply(world.millis(100..6000))),
            // The deadline of a streamed upload is in the back ends, which are not here.
            4 if call.operation != Operation::PutChunks => ("a request hangs", Fault::Hang),
            _ => ("a request arrives late", late()),
        }
    }
}
