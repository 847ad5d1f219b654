//! A writer that is killed, paused or cut off at each step of a turn that changes checkouts.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Fence,
    Restore,
    Start,
    Seed,
    Sync,
    Head,
    Confirmation,
    Check,
    Collection,
    Release,
}
use Step::*;

const STEPS: [Step; 10] =
    [Fence, Restore, Start, Seed, Sync, Head, Confirmation, Check, Collection, Release];

impl Step {
    /// Picks the step's first request, given every request in order.
    fn picker(self) -> impl Fn(&Request) -> bool + Send + std::marker::Sync + use<> {
        let armed = AtomicBool::new(false);
        move |request| {
            let has = |part| request.target.contains(part);
            let uploads = |part| request.is_upload() && has(part);
            match self {
                Fence => uploads("fence-"),
                Restore => request.is_download() && has(".ltx"),
                Start => uploads("started.json"),
                Seed => uploads(".ltx"),
                // The first level 0 file is the one that ends the seeding.
                Sync => {
                    let path = request.target.rsplit("/o/").next().unwrap();
                    let is_raw = path.contains("/0000/") || path.contains("/ltx/0/");
                    request.is_upload() && is_raw && armed.swap(true, Ordering::SeqCst)
                }
                Head => uploads("head-"),
                Confirmation => uploads("confirmed.json"),
                Check => {
                    armed.fetch_or(uploads("confirmed.json"), Ordering::SeqCst)
                        && has("_control/writer/")
                }
                Collection => request.is_delete() && has("_control/lineage/"),
                Release => uploads("released-"),
            }
        }
    }

    /// Applies `fault` to the step's first request and to all that follow. Also gives its time.
    fn cut(self, proxy: &Proxy, fault: Fault) -> (Rule, Arc<OnceLock<Instant>>) {
        let (picks, since) = (self.picker(), Arc::new(OnceLock::new()));
        let shared = since.clone();
        let when = When::matching(move |request| {
            if picks(request) {
                shared.get_or_init(Instant::now);
            }
            // The check goes out beside the release, and is an earlier step.
            shared.get().is_some() && (self != Release || request.is_write())
        });
        (proxy.rule(when, fault), since)
    }

    /// A folder has no proxy, so there the step is known by the file that the one before it leaves.
    fn trace(self, fence: u64) -> Option<String> {
        Some(match self {
            Restore => format!("_control/writer/fence-{fence:012}"),
            Seed => record(fence, "started"),
            Sync => format!("_litestream/{fence:012}/ltx/0"),
            Confirmation => record(fence, &format!("head-{fence:012}")),
            Check => record(fence, "confirmed"),
            _ => return None,
        })
    }
}

fn next_fence(datastore: &Backend) -> u64 {
    let keys = datastore.at("_control/writer").keys();
    keys.iter().filter_map(|key| key.strip_prefix("fence-")?.parse::<u64>().ok()).max().unwrap() + 1
}

on_every_backend!(a_killed_writer_loses_nothing);
fn a_killed_writer_loses_nothing(kind: Kind) {
    interrupt_each_step(kind, Signal::SIGKILL);
}

on_every_backend!(a_paused_writer_changes_nothing_afterwards);
fn a_paused_writer_changes_nothing_afterwards(kind: Kind) {
    interrupt_each_step(kind, Signal::SIGSTOP);
}

/// A rival writes while the victim is stopped. Only then do the victim's requests arrive.
fn interrupt_each_step(kind: Kind, interruption: Signal) {
    let sb = Sandbox::new();
    let datastore = sb.backend(kind);
    let proxied = (kind != Kind::Folder).then(|| datastore.proxied());
    let via = proxied.as_ref().map_or(&datastore, |(_, via)| via);
    // The victim's requests are held for as long as the rival's turn takes.
    sb.set_env("SWAMP_SIDECAR_STORE_TIMEOUT_MS", "60000");
    add(&sb, "rival", &datastore, "first").ok();
    sb.set_env("SWAMP_SIDECAR_PUBLISH_INTERVAL", "0s");
    let mut history = "first".to_owned();

    for step in STEPS {
        let trace = step.trace(next_fence(&datastore));
        if kind == Kind::Folder && trace.is_none() {
            continue;
        }
        let word = format!("{step:?}");
        let rule = proxied.as_ref().map(|(proxy, _)| step.cut(proxy, Fault::HoldBefore).0);
        let mut victim = add(&sb, "victim", via, &word).spawn();
        match &rule {
            Some(rule) => rule.wait_hit(),
            None => {
                let trace = datastore.folder().join(trace.unwrap());
                while !trace.exists() && victim.is_running() {
                    thread::sleep(Duration::from_micros(100));
                }
            }
        }
        if victim.is_running() {
            victim.signal(interruption);
        }
        if interruption == Signal::SIGSTOP {
            operate(&sb, "lease release", &datastore).ok();
        }
        let seen = format!("{}; {LIST_SQL}", add_sql("rival"));
        let seen = sb.write_sql(db("rival"), &datastore, &seen).ok().stdout.trim().to_owned();
        drop(rule);
        if victim.is_running() {
            victim.signal(Signal::SIGCONT);
        }
        let outcome = victim.wait();

        let now = words(&sb, "reader", &datastore);
        let (with, without) = (format!("{history} {word} rival"), format!("{history} rival"));
        assert!(seen == with || seen == without, "{step:?}: {seen} after {history}");
        if kind != Kind::Folder {
            assert_eq!(seen == with, step >= Check, "{step:?}");
        }
        match outcome.code() {
            // It had not begun, so it took its turn after the rival.
            Some(0) if step <= Restore && seen == without => {
                assert_eq!(now, format!("{seen} {word}"))
            }
            Some(0) => assert_eq!((&now, &seen), (&with, &with), "{outcome}"),
            Some(_) => {
                let status = if outcome.stderr.contains("nothing was written") { 75 } else { 1 };
                outcome.assert_code(status).assert_says("datastore_v3_writer_fenced");
                let list = sb.command("sqlite3").args([&db("victim"), LIST_SQL]).run().stdout;
                assert_eq!(list.trim().ends_with(&word), status == 1, "{outcome}");
                assert_eq!(now, seen, "{step:?}");
            }
            None => assert_eq!(now, seen, "{step:?}"),
        }

        // Whatever the victim committed is in the datastore, or in a copy that its next read keeps.
        let path = sb.path(db("victim"));
        let has_table = "SELECT count(*) FROM sqlite_schema";
        let committed = (path.exists() && sql(&sb, &path, has_table) == "1")
            .then(|| sql(&sb, &path, LIST_SQL))
            .filter(|list| list.contains(&word) && !now.contains(&word));
        if let Some(committed) = committed {
            assert_eq!(words(&sb, "victim", via), now);
            assert!(kept_words(&sb, "victim").contains(&committed), "{step:?}");
        }
        history = now;
        if history.ends_with(&word) {
            // The victim's next turn must change checkouts again.
            add(&sb, "rival", &datastore, "more").ok();
            history += " more";
        }
    }
    add(&sb, "victim", via, "last").ok();
    ["victim", "rival"].into_iter().for_each(|checkout| shut_down(&sb, checkout));
    assert_eq!(words(&sb, "new", &datastore), format!("{history} last"));
    for lineage in lineages(&datastore).split_last().unwrap().1 {
        // Only what the victim uploaded and never published is left over.
        let list = exported(&sb, &datastore, &lineage.to_string());
        assert!(!history.starts_with(&list), "{list} is kept, and is part of {history}");
        operate(&sb, &format!("lineage drop {lineage}"), &datastore).ok();
    }
    assert_eq!(lineages(&datastore).len(), 1, "{:#?}", datastore.keys());
    assert!(kept_copies(&sb, "rival").is_empty() && kept_copies(&sb, "reader").is_empty());
}

#[test]
fn an_outage_at_any_step_ends_the_write_in_ten_seconds_with_the_truth() {
    let sb = Sandbox::new();
    sb.set_env("SWAMP_SIDECAR_PUBLISH_INTERVAL", "0s");
    let buckets = [sb.backend(Kind::S3), sb.backend(Kind::Gcs)];
    thread::scope(|scope| {
        // The collection is the sidecar's, and no write hears of its outage.
        for (number, step) in STEPS.into_iter().filter(|&step| step != Collection).enumerate() {
            let (sb, datastore) = (&sb, buckets[number % 2].at(&format!("{step:?}")));
            scope.spawn(move || outage_at(sb, &datastore, step));
            // Ten turns at once would spend the ten seconds waiting for a processor.
            thread::sleep(Duration::from_millis(400));
        }
    });
}

fn outage_at(sb: &Sandbox, datastore: &Backend, step: Step) {
    let (proxy, via) = datastore.proxied();
    let [first, victim, reader] =
        ["first", "victim", "reader"].map(|name| format!("{step:?}-{name}"));
    add(sb, &first, datastore, "one").ok();
    let (outage, since) = step.cut(&proxy, Fault::Swallow);
    let outcome = add(sb, &victim, &via, "two").run();
    let took = since.get().unwrap_or_else(|| panic!("{step:?} never came: {outcome}")).elapsed();
    assert!(took < Duration::from_secs(10), "{step:?} took {took:?}");

    let unconfirmed = "datastore_v3_replication_unconfirmed";
    let (status, says, published) = match step {
        Fence | Restore | Start | Seed => {
            (75, ["datastore_v3_storage_unreachable", "nothing was written"], "one")
        }
        Sync => (75, [unconfirmed, "are not published"], "one"),
        Head | Confirmation => (75, [unconfirmed, "may or may not be published"], "one"),
        Check => (75, [unconfirmed, "were published"], "one two"),
        Collection | Release => (0, ["Warning", "the lease is left to expire"], "one two"),
    };
    outcome.assert_code(status).assert_says(says[0]).assert_says(says[1]);
    assert_eq!(words(sb, &reader, datastore), published, "{step:?}");
    if step == Fence {
        let read = sb.on_copy("read", db(&reader), &via).args(["--", "echo", "ran"]).run();
        read.assert_code(75).assert_says("datastore_v3_catch_up_unreachable");
        assert!(read.stdout.is_empty() && read.elapsed < Duration::from_secs(10), "{read}");
    }

    // The next write in the same checkout publishes what was saved there.
    drop(outage);
    add(sb, &victim, &via, "three").ok();
    let expected = if step >= Sync { "one two three" } else { "one three" };
    assert_eq!(words(sb, &reader, datastore), expected, "{step:?}");
}
