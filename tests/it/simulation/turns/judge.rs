//! What a datastore owes its writers, judged from the bucket's records alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::simulation::bucket::{Judge, Objects};
use crate::simulation::history::{Commit, History, Restored};
use crate::simulation::litestream::Files;
use crate::simulation::process::Process;
use crate::simulation::world::{Breach, Promise, World, lock};

const LINEAGES: &str = "_control/lineage/";
const TICKETS: &str = "_control/writer/queue.";
const FENCES: &str = "_control/writer/fence-";

/// What a checkout that arrived now would restore.
#[derive(Clone, Copy, Default)]
pub struct Published {
    pub commit: Commit,
    /// The head's TXID holds later commits than its mark, which a restore must drop.
    pub needs_truncation: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// Every acknowledged commit is this one or an ancestor.
    pub acknowledged: Commit,
    pub published: Published,
    pub ever_published: BTreeSet<Commit>,
    /// The newest uploads of the lineages that were left behind, each time that one was started, with
    /// the replica and the TXID of each.
    left_behind: BTreeSet<(Commit, String, u64)>,
    pub given_up: BTreeSet<Commit>,
    /// What each head held when it was stored, by the id that the history gives it.
    pub heads: BTreeMap<String, Commit>,
    /// The fences of the turns that have ended with an acknowledgement.
    pub ended: BTreeSet<u64>,
    /// The id of the point that each tag must restore.
    pub tags: BTreeMap<String, String>,
    pub has_short_history: bool,
    /// Made in an all-or-nothing turn that has not succeeded.
    pub withheld: BTreeSet<Commit>,
    /// The highest fence, and the pid that took it.
    holder: Option<(String, u32)>,
    /// The pid that stored each ticket.
    waiters: BTreeMap<String, u32>,
}

pub struct Court {
    world: Arc<World>,
    pub ledger: Mutex<Ledger>,
}

/// The current lineage's replica, and its head's TXID and cursor.
pub fn current(objects: &Objects) -> Option<(String, u64, u64)> {
    objects.records.iter().rev().find_map(|(key, head)| {
        let (lineage, _) = key.strip_prefix(LINEAGES)?.split_once("/head-")?;
        let has = |part| objects.records.contains_key(&format!("{LINEAGES}{lineage}/{part}.json"));
        (has("started") && has("confirmed")).then(|| {
            let head: Value = serde_json::from_slice(head).expect("a head is JSON");
            let txid = u64::from_str_radix(head["txid"].as_str().expect("a TXID"), 16);
            let cursor = head["mark"]["cursor"].as_u64().expect("a cursor");
            (format!("_litestream/{lineage}/"), txid.expect("hex digits"), cursor)
        })
    })
}

impl Court {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), ledger: Mutex::default() })
    }

    pub fn acknowledged(&self) -> Commit {
        lock(&self.ledger).acknowledged
    }

    /// Whether another writer has taken a later fence.
    pub fn has_fenced(&self, process: &Process) -> bool {
        lock(&self.ledger).holder.as_ref().is_some_and(|(_, pid)| *pid != process.pid())
    }

    pub fn acknowledge(&self, commit: Commit) -> Result<(), Breach> {
        let (history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        let earlier = ledger.acknowledged;
        if history.includes(commit, earlier) {
            ledger.acknowledged = commit;
        } else if !history.includes(earlier, commit) {
            let what = format!("{commit} and {earlier} are both acknowledged, on two branches");
            return Err(Breach(Promise::OneHistory, what));
        }
        check_versions(&history, ledger.acknowledged)?;
        ledger.check(&history)
    }

    fn look(&self, objects: &Objects) -> Result<(), Breach> {
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        ledger.published = match current(objects) {
            Some((replica, txid, cursor)) => {
                let none = Files::default();
                let files = objects.replicas.get(&replica).unwrap_or(&none);
                restore_head(&mut history, files, txid, cursor).map_err(
                    |Breach(promise, what)| Breach(promise, format!("{replica}: {what}")),
                )?
            }
            None => Published::default(),
        };
        let commit = ledger.published.commit;
        ledger.ever_published.extend(history.line(commit));
        ledger.check(&history)
    }

    fn note_head(&self, objects: &Objects, key: &str) {
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        let head: Value = serde_json::from_slice(&objects.records[key]).expect("a head is JSON");
        let [lineage, writer, cursor] =
            [&head["fence"], &head["writerFence"], &head["mark"]["cursor"]]
                .map(|number| number.as_u64().expect("a number"));
        let txid = u64::from_str_radix(head["txid"].as_str().expect("a TXID"), 16).expect("hex");
        let mark = if cursor > 0 { format!("-c{cursor}") } else { String::new() };
        let id = format!("{writer}-t{txid}{mark}");
        // A stale writer can store a head in a lineage that is gone.
        if let Some(files) = objects.replicas.get(&format!("_litestream/{lineage:012}/"))
            && let Ok(published) = restore_head(&mut history, files, txid, cursor)
        {
            ledger.heads.insert(id, published.commit);
        }
    }

    fn note_uploads_left_behind(&self, objects: &Objects, started: &str) {
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        let from = current(objects).map_or(String::new(), |(replica, ..)| replica);
        let below = format!("_litestream/{started}/");
        let left = objects.replicas.iter().filter(|(name, _)| (&from..&below).contains(name));
        ledger.left_behind.extend(left.filter_map(|(replica, files)| {
            let txid = files.newest();
            Some((commit_at(&mut history, files, txid)?, replica.clone(), txid))
        }));
    }

    /// Each commit that reached the bucket before its lineage was left is published, or kept there.
    pub fn check_uploads_are_kept(&self, objects: &Objects) -> Result<(), Breach> {
        let (mut history, ledger) = (lock(&self.world.history), lock(&self.ledger));
        let stored: Vec<_> = (objects.replicas.values())
            .filter_map(|files| commit_at(&mut history, files, files.newest()))
            .collect();
        let mut is_safe = |(commit, replica, txid): &(Commit, String, u64)| {
            *commit == Commit::NONE
                || ledger.ever_published.contains(commit)
                || ledger.given_up.contains(commit)
                || stored.iter().any(|&it| history.includes(it, *commit))
                // An upload from after the copy was wound back can land late, on top of it.
                || objects.replicas.get(replica).and_then(|it| commit_at(&mut history, it, *txid)) == Some(*commit)
        };
        match ledger.left_behind.iter().find(|it| !is_safe(it)) {
            Some((lost, ..)) => Err(Breach(
                Promise::LocalCommitsKept,
                format!("{lost} was uploaded, and is deleted"),
            )),
            None => Ok(()),
        }
    }

    fn count_ticket(&self, key: &str, exists: bool, pid: u32) {
        let waiters = &mut lock(&self.ledger).waiters;
        if exists {
            let is_back = waiters.insert(key.to_owned(), pid).is_some();
            self.world.count(if is_back { "a ticket is put back" } else { "a writer queues" });
        } else if waiters.get(key) != Some(&pid) {
            self.world.count("a waiter is passed over");
        }
    }

    fn count_takeover(&self, objects: &Objects, fence: &str, pid: u32) {
        let holder = &mut lock(&self.ledger).holder;
        if let Some((earlier, other)) = holder {
            if earlier.as_str() >= fence {
                return;
            }
            if *other == pid {
                self.world.count("a writer moves to the next fence");
            } else if !objects.records.contains_key(&format!("_control/writer/released-{earlier}"))
            {
                self.world.count("a lease is taken over");
            }
        }
        *holder = Some((fence.to_owned(), pid));
    }
}

impl Ledger {
    fn check(&self, history: &History) -> Result<(), Breach> {
        let (published, acknowledged) = (self.published.commit, self.acknowledged);
        if let Some(commit) = self.withheld.iter().find(|&&it| history.includes(published, it)) {
            let what = format!("{commit} is published, though its turn has not succeeded");
            return Err(Breach(Promise::OneHistory, what));
        }
        if history.includes(published, acknowledged) {
            return Ok(());
        }
        let what = format!("{acknowledged} is acknowledged, but the head restores {published}");
        Err(Breach(Promise::Restorable, what))
    }
}

fn commit_at(history: &mut History, files: &Files, txid: u64) -> Option<Commit> {
    Some(history.identify_image(files.restore(txid).ok()?).ok()?.commit)
}

fn restore_head(
    history: &mut History,
    files: &Files,
    txid: u64,
    cursor: u64,
) -> Result<Published, Breach> {
    let lost = |why| Breach(Promise::Restorable, format!("the head cannot be restored: {why}"));
    let Restored { commit: synced, folded } =
        history.identify_image(files.restore(txid).map_err(lost)?)?;
    if folded > cursor {
        return Err(lost(format!("the log is compacted to {folded}, past its mark, {cursor}")));
    }
    let commit = history.line(synced).find(|&it| history.state(it).cursor <= cursor);
    let commit = commit.filter(|&it| history.state(it).cursor == cursor);
    let commit = commit.ok_or_else(|| lost(format!("{synced} lacks its mark, {cursor}")))?;

    files.check_continuable(0)?;
    let latest = files.restore(files.newest()).map_err(|why| Breach(Promise::GoBack, why))?;
    history.identify_image(latest)?;
    Ok(Published { commit, needs_truncation: commit != synced })
}

/// Along the acknowledged history, a name's version numbers only rise.
fn check_versions(history: &History, acknowledged: Commit) -> Result<(), Breach> {
    let mut later = BTreeMap::new();
    let puts = |commit| history.state(commit).puts.iter().rev().map(move |put| (commit, put));
    for (commit, (name, version, _)) in history.line(acknowledged).flat_map(puts) {
        if let Some((_, again)) = later.insert(name, (version, commit)).filter(|it| it.0 <= version)
        {
            let what = format!("{commit} wrote version {version} of {name}, and {again} no higher");
            return Err(Breach(Promise::VersionsOnce, what));
        }
    }
    Ok(())
}

impl Judge for Court {
    fn changed(&self, objects: &Objects, key: &str, by: Option<&Process>) {
        let exists = objects.records.contains_key(key);
        if let Some((fence, by)) = key.strip_prefix(FENCES).filter(|_| exists).zip(by) {
            self.count_takeover(objects, fence, by.pid());
        } else if let Some(by) = by.filter(|_| key.starts_with(TICKETS)) {
            self.count_ticket(key, exists, by.pid());
        } else if let Some(lineage) = key.strip_suffix("/started.json") {
            match exists {
                true => self.note_uploads_left_behind(objects, &lineage[LINEAGES.len()..]),
                false => self.world.count("a lineage is collected"),
            }
        }
        if exists && key.starts_with(LINEAGES) && key.contains("/head-") {
            self.note_head(objects, key);
        } else if !exists && key.starts_with("_history/files/") {
            self.world.count("a file of the history is deleted");
        }
        if key.starts_with(LINEAGES) || key.starts_with("_litestream/") {
            self.world.require(self.look(objects));
        }
    }
}
