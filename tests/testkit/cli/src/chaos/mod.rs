//! Real processes against MinIO, under SIGKILL, SIGSTOP and a proxy that cuts.
//!
//! Two kinds of workload run side by side and share the kills: `replicate` under a steady writer, and
//! checkouts that race for turns. Failovers under `replicate -lease` follow. A lost commit is a panic, which shows the logs.

mod failover;
mod replicate;
mod turns;

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Fault, Proxy, Rule, When};

#[derive(clap::Args)]
pub struct Args {
    /// How many processes to kill.
    #[arg(default_value_t = 100)]
    kills: usize,
    /// How many times the holder of a replica's lease is stopped, killed, frozen or cut off.
    #[arg(long, default_value_t = 200)]
    failovers: usize,
    /// Give the processes that are killed an age key.
    #[arg(long)]
    encrypted: bool,
    /// Chooses the faults. The timing is the machine's, so a run does not repeat exactly.
    #[arg(long)]
    seed: Option<u64>,
}

/// They mostly wait, so two of each still fit on one core.
const WORKLOADS: [fn(usize, bool, fastrand::Rng, &Tally); 4] =
    [replicate::run, turns::run, replicate::run, turns::run];

#[derive(Default)]
struct Tally {
    kills: AtomicUsize,
    freezes: AtomicUsize,
    cuts: AtomicUsize,
    acknowledgements: AtomicUsize,
    restores: AtomicUsize,
    failed: AtomicBool,
}

fn sandbox(encrypted: bool) -> testkit::Sandbox {
    let sandbox = testkit::Sandbox::new();
    if encrypted {
        sandbox.set_env("SWAMP_SIDECAR_AGE_IDENTITY", testkit::keys::ONE.secret);
    }
    sandbox
}

fn count(counter: &AtomicUsize) {
    counter.fetch_add(1, Ordering::Relaxed);
}

impl Tally {
    fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    fn summary(&self) -> String {
        let [kills, freezes, cuts, acknowledgements, restores] =
            [&self.kills, &self.freezes, &self.cuts, &self.acknowledgements, &self.restores]
                .map(|counter| counter.load(Ordering::Relaxed));
        format!(
            "{kills} kills, {freezes} freezes, {cuts} broken requests, \
             {acknowledgements} acknowledgements, {restores} checked restores"
        )
    }
}

pub fn run(Args { kills, failovers, encrypted, seed }: Args) -> ExitCode {
    let seed = seed.unwrap_or_else(|| fastrand::u64(..1 << 32));
    println!("Seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (tally, start) = (&Tally::default(), Instant::now());
    thread::scope(|scope| {
        let mut workloads = Vec::new();
        for (index, workload) in WORKLOADS.into_iter().enumerate().take(kills) {
            let (share, random) = ((kills - index).div_ceil(WORKLOADS.len()), random.fork());
            workloads.push(scope.spawn(move || workload(share, encrypted, random, tally)));
        }
        for second in 1.. {
            for ended in workloads.extract_if(.., |workload| workload.is_finished()) {
                tally.failed.fetch_or(ended.join().is_err(), Ordering::Relaxed);
            }
            if workloads.is_empty() {
                break;
            }
            thread::sleep(Duration::from_secs(1));
            if second % 30 == 0 {
                println!("{}", tally.summary());
            }
        }
    });
    println!("{}, in {} s", tally.summary(), start.elapsed().as_secs());
    let fail_over = move || failover::run(failovers, random);
    if tally.has_failed() || (failovers > 0 && thread::spawn(fail_over).join().is_err()) {
        println!("FAILED");
        return ExitCode::FAILURE;
    }
    println!("Every acknowledged commit was restored.");
    ExitCode::SUCCESS
}

/// Breaks about one request in thirty, in every way that a connection can break.
struct BadNetwork<'a> {
    rules: Vec<Rule>,
    tally: &'a Tally,
}

impl<'a> BadNetwork<'a> {
    fn start(proxy: &Proxy, random: &mut fastrand::Rng, tally: &'a Tally) -> Self {
        let late = Fault::Delay(Duration::from_millis(300));
        let faults = [
            Fault::Refuse,
            Fault::Status(503),
            Fault::CutRequest,
            Fault::CutReply,
            Fault::DropReply,
            late,
        ];
        let rule = |fault| {
            let random = Mutex::new(random.fork());
            proxy.rule(When::matching(move |_| random.lock().unwrap().u8(..180) == 0), fault)
        };
        Self { rules: faults.map(rule).into(), tally }
    }
}

impl Drop for BadNetwork<'_> {
    fn drop(&mut self) {
        self.tally.cuts.fetch_add(self.rules.iter().map(Rule::hits).sum(), Ordering::Relaxed);
    }
}

fn pause_up_to(milliseconds: u64, random: &mut fastrand::Rng) {
    thread::sleep(Duration::from_micros(random.u64(..milliseconds * 1000)));
}
