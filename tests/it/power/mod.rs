//! Power cuts at every sync, and syncs that fail.
//!
//! A scenario runs once. The disk is recorded before each sync and at each promise, and a machine
//! boots on what a cut would have left of it. `scripts/power-cuts N` leaves no cut out, and
//! adds N random remains of each.

mod replicating;
mod restoring;
mod run;
mod turns;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use run::{Cut, Promise, Run};
use testkit::power::{Disk, Machine, Survivors};

use crate::support::*;

struct Scenario {
    /// A clean shutdown follows it.
    prepare: fn(&mut Run),
    act: fn(&mut Run),
    /// Runs after the cut, with the promise that held at that moment.
    judge: fn(&mut Run),
}

impl Scenario {
    /// An ordinary run of the tests tries only one in `sparsity` of the cuts at syncs.
    fn survives(&self, sparsity: usize) {
        let random = std::env::var("POWER_CUTS").ok().map(|it| it.parse().expect("a number"));
        let (cut_step, failure_step) = random.map_or((sparsity, 2 * sparsity + 1), |_| (1, 1));
        let sandbox = Sandbox::new();
        let (disk, promise) = {
            let mut run = Run::boot(&sandbox, Disk::default(), Promise::default());
            (self.prepare)(&mut run);
            (run.machine.disk().after_power_cut(Survivors::All), run.promise.clone())
        };
        let record = |failing: Option<usize>| {
            let mut run = Run::boot(&sandbox, disk.clone(), promise.clone());
            failing.inspect(|&after| run.machine.fail_sync_after(after));
            (self.act)(&mut run);
            run.into_cuts()
        };
        let (mut seen, mut boots) = (HashSet::new(), 0);
        let mut judge = |cut: &Cut, survivors: &[Survivors]| {
            let random = (0..random.unwrap_or(0)).map(|_| Survivors::Random(fastrand::u64(..)));
            for survivors in survivors.iter().copied().chain(random) {
                let disk = cut.moment.disk.after_power_cut(survivors);
                if seen.insert((disk.fingerprint(), cut.promise.clone()))
                    && (!cut.is_at_sync || seen.len().is_multiple_of(cut_step))
                {
                    self.judge(&sandbox, cut, survivors, disk);
                    boots += 1;
                }
            }
        };

        let cuts = record(None);
        for cut in &cuts {
            judge(cut, &[Survivors::None, Survivors::Names, Survivors::Latest]);
        }
        let mut failures = 0;
        for successes in (0..).step_by(failure_step) {
            let cuts = record(Some(successes));
            // The first thing that is promised after the failure is what may rest on lost writes.
            let Some(cut) = cuts.iter().find(|it| it.failed_sync.is_some()) else { break };
            judge(cut, &[Survivors::None]);
            failures += 1;
        }
        assert!(failures > 0, "nothing was synced");
        println!("{} moments, {failures} failed syncs, {boots} boots", cuts.len());
    }

    fn judge(&self, sandbox: &Sandbox, cut: &Cut, survivors: Survivors, disk: Disk) {
        let _ = std::fs::remove_dir_all(sandbox.private_root());
        let mut run = Run::boot(sandbox, disk.clone(), cut.promise.clone());
        run.has_lost_writes = cut.failed_sync.is_some();
        if catch_unwind(AssertUnwindSafe(|| (self.judge)(&mut run))).is_err() {
            let Cut { moment, promise, failed_sync, .. } = cut;
            let files = disk.files().into_iter();
            let files =
                files.map(|(path, bytes)| format!("\n  {} {}", path.display(), bytes.len()));
            panic!(
                "the power went at {}, with {promise:?}, survivors {survivors:?} and the failure of \
                 {failed_sync:?}. It left:{}",
                moment.what,
                files.collect::<String>()
            );
        }
    }
}

#[test]
fn the_disk_keeps_only_what_was_synced_on_fuse() {
    let sandbox = Sandbox::new();
    let machine = Machine::boot(&sandbox, Disk::default());
    let script = "cd $0; mkdir folder; echo a >whole; echo b >empty; sync whole .
        echo c >nameless; echo d >folder/file; sync nameless folder/file folder
        echo e >>whole; rm empty";
    machine.command("sh").args(["-ec", script, &machine.path("")]).ok();
    let list = |survivors| {
        let machine = Machine::boot(&sandbox, machine.disk().after_power_cut(survivors));
        let script = "cd $0; find * -type f | sort | while read f; do echo $f $(cat $f); done";
        machine.command("sh").args(["-ec", script, &machine.path("")]).ok().stdout
    };
    assert_eq!(list(Survivors::None), "empty\nfolder/file d\nwhole a\n");
    assert_eq!(list(Survivors::Names), "folder/file d\nnameless c\nwhole a\n");
    assert_eq!(list(Survivors::All), "folder/file d\nnameless c\nwhole a e\n");
}
