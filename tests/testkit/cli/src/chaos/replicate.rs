//! `replicate` under a writer that never pauses, with compaction and retention due all the time.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use testkit::{Kind, Signal, Tool, assert_same_bytes, ledger, wait_until};

use super::{BadNetwork, Tally, count, pause_up_to};

const SETTINGS: &str = "    min-checkpoint-page-count: 100
sync-interval: 20ms
levels: [{interval: 1s}, {interval: 5s}]
l0-retention: 4s
l0-retention-check-interval: 500ms
snapshot: {interval: 20s, retention: 40s}";

/// Each check reads the whole ledger, so a long run would slow down if it kept to one. This many
/// kills outlast a cycle of retention.
const KILLS_PER_DATABASE: usize = 125;

pub fn run(kills: usize, encrypted: bool, mut random: fastrand::Rng, tally: &Tally) {
    for done in (0..kills).step_by(KILLS_PER_DATABASE).take_while(|_| !tally.has_failed()) {
        on_one_database(KILLS_PER_DATABASE.min(kills - done), encrypted, random.fork(), tally);
    }
}

fn on_one_database(kills: usize, encrypted: bool, mut random: fastrand::Rng, tally: &Tally) {
    let sandbox = super::sandbox(encrypted);
    let direct = sandbox.backend(Kind::Minio);
    let (proxy, replica) = direct.proxied();
    let db = sandbox.path("app.db");
    let mut writer = ledger::start(&db, Duration::from_millis(5));
    let mut acknowledged = None;

    for _ in (0..kills).take_while(|_| !tally.has_failed()) {
        let _network = BadNetwork::start(&proxy, &mut random, tally);
        let mut replicator = sandbox.spawn_replicate(Tool::Ours, &db, &replica, SETTINGS);
        let (control, pid) = (replicator.control.clone(), replicator.pid());
        let (killer, is_up) = (&mut random, &AtomicBool::new(false));
        thread::scope(|scope| {
            let killer = scope.spawn(move || {
                // A third of the kills fall in the start; the others follow an acknowledgement.
                if killer.u8(..3) > 0 {
                    wait_until("an acknowledgement", || is_up.load(Ordering::Relaxed));
                }
                pause_up_to(300, killer);
                if killer.u8(..4) == 0 {
                    testkit::signal(pid, Signal::SIGSTOP);
                    count(&tally.freezes);
                    pause_up_to(2500, killer);
                    testkit::signal(pid, Signal::SIGCONT);
                    pause_up_to(300, killer);
                }
                testkit::signal(pid, Signal::SIGKILL);
            });
            while !killer.is_finished() {
                let committed = writer.commits();
                if control.try_ack(&db, 5).is_ok() {
                    acknowledged = Some(committed);
                    is_up.store(true, Ordering::Relaxed);
                    count(&tally.acknowledgements);
                }
                thread::sleep(Duration::from_millis(20));
            }
        });
        let ending = replicator.wait();
        assert_eq!(ending.code(), None, "it ended before it was killed: {ending}");
        count(&tally.kills);

        if let Some(acknowledged) = acknowledged {
            let restored = sandbox.restore(Tool::Ours, &direct, &[]);
            ledger::assert_reaches(&restored, acknowledged);
            fs::remove_file(restored).expect("the restored file");
            count(&tally.restores);
        }
        proxy.take_traffic();
    }

    writer.stop();
    let mut replicator = sandbox.replicate(Tool::Ours, &db, &direct, SETTINGS);
    replicator.ack();
    replicator.stop().assert_ok();
    for tool in [Tool::Ours].into_iter().chain((!encrypted).then_some(Tool::Litestream)) {
        assert_same_bytes(&db, sandbox.restore(tool, &direct, &[]));
        count(&tally.restores);
    }
}
