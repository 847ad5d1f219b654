//! What a plain replica owes the databases that are replicated to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use replica::timeline::State;
use replica::{FileInfo, Level};

use crate::simulation::bucket::{Judge, Objects};
use crate::simulation::history::{Commit, History};
use crate::simulation::litestream::{Files, Image, Name};
use crate::simulation::process::Process;
use crate::simulation::world::{Breach, Promise, World, lock, seconds};

pub const PREFIX: &str = "app/";
/// The errors that no evidence can prevent. They are excused only while they are rare.
pub const FALSE_ALARM: &str = "commits make a database look like an older copy";
pub const TAGGED_BURIAL: &str = "a copy that no state folder vouches for replaces a tagged state";
pub const LATE_UPLOAD: &str =
    "an old point rests on an upload that landed after its name was freed";
/// A lost file can do its harm this much later, when a late deletion takes what stood in for it.
const LOSS_ECHO: Duration = seconds(180);

#[derive(Default)]
pub struct Ledger {
    /// Each state that the replica's newest TXID has had, and until when.
    latest: Vec<(Commit, Option<Duration>)>,
    /// By host.
    pub acknowledged: BTreeMap<usize, Commit>,
    newest: u64,
    /// What each TXID restored while it was the newest.
    points: BTreeMap<u64, Commit>,
    /// The TXIDs whose name in level 0 was freed, and then taken by a late request.
    landed_late: BTreeSet<u64>,
    /// The commit that was acknowledged at each TXID.
    acknowledged_at: BTreeMap<u64, Commit>,
    /// The host and pid of each process that has sent the newest TXID's pages under that TXID.
    authors: Vec<(usize, u32)>,
    /// The sidecars on top of whose files another host has written.
    displaced: BTreeSet<u32>,
    /// The pid and the TXID of each upload that met a fault. If another copy stores that very
    /// state, the sender rightly takes the file for its own. Any other state would be buried.
    unanswered: BTreeSet<(u32, u64)>,
    /// When files were last lost, and the highest TXID that may be missing for it.
    loss: Option<(Duration, u64)>,
    broken_since: Option<Duration>,
    /// The hosts whose database was there before any state folder, or was swapped and changed while
    /// no sidecar watched it, and has not been uploaded since.
    pub unrecorded: BTreeSet<usize>,
    /// The pages of the replica's newest state, and each version that a page has had.
    image: Image,
    versions: BTreeSet<(usize, Bytes)>,
    /// The newest TXID when a commit last made the database look like an older copy.
    looked_older_at: Option<u64>,
}

pub struct Court {
    world: Arc<World>,
    pub ledger: Mutex<Ledger>,
}

impl Court {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        let ledger = Ledger { latest: vec![(Commit::NONE, None)], ..Ledger::default() };
        Arc::new(Self { world: world.clone(), ledger: Mutex::new(ledger) })
    }

    /// How long a sidecar may go on believing that the replica is as it last saw it.
    fn trust(&self) -> Duration {
        self.world.policy.l0_retention
    }

    pub fn has_lost_files(&self) -> bool {
        lock(&self.ledger).loss.is_some()
    }

    pub fn latest(&self) -> Option<Commit> {
        lock(&self.ledger).latest.last().filter(|it| it.1.is_none()).map(|it| it.0)
    }

    /// The states that have been the replica's newest at some moment from `since` on.
    pub fn latest_since(&self, since: Duration) -> Vec<Commit> {
        let latest = &lock(&self.ledger).latest;
        latest.iter().filter(|it| it.1.is_none_or(|until| until >= since)).map(|it| it.0).collect()
    }

    /// Of a TXID that has been the newest, in a replica that has lost no files.
    pub fn commit_at(&self, txid: u64) -> Commit {
        lock(&self.ledger).points[&txid]
    }

    pub fn note_acknowledged(&self, txid: u64, commit: Commit) {
        lock(&self.ledger).acknowledged_at.insert(txid, commit);
    }

    /// Whether the state is built from such a late file, as an old one may be. It is counted if so.
    pub fn rests_on_late_upload(&self, state: &State) -> bool {
        let is_late = |file: &FileInfo| {
            file.id.level == Level::ZERO
                && lock(&self.ledger).landed_late.contains(&file.id.max.get())
        };
        let is_old = state.txid.get() < lock(&self.ledger).newest;
        (is_old && state.plan.iter().any(is_late)).then(|| self.world.count(LATE_UPLOAD)).is_some()
    }

    /// A point must restore what its TXID did when it was new, with all that was acknowledged at it.
    pub fn check_point(&self, txid: u64, found: Commit) -> Result<(), Breach> {
        let (history, ledger) = (lock(&self.world.history), lock(&self.ledger));
        let was_that = ledger.points.get(&txid) == Some(&found);
        let acknowledged = ledger.acknowledged_at.get(&txid);
        let has_all = acknowledged.is_none_or(|&commit| history.includes(found, commit));
        // Lost files free a TXID for a second state, and one above them restores nothing at first.
        if (was_that && has_all) || ledger.loss.is_some() {
            return Ok(());
        }
        let what = format!("the point at TXID {txid} restores {found}, which it did not then");
        Err(Breach(Promise::RightBytes, what))
    }

    /// A sync that `by` was asked for at `asked` has succeeded.
    pub fn acknowledge(&self, by: &Process, commit: Commit, asked: Duration) -> Result<(), Breach> {
        let states = self.latest_since(asked.saturating_sub(self.trust()));
        let (history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        ledger.acknowledged.insert(by.host.number, commit);
        let latest = ledger.latest.last().expect("there is a first state").0;
        if let Some((lost, _)) = ledger.loss.filter(|_| ledger.check(&history, latest).is_err()) {
            // The newest files went before anybody had been told that they were there.
            ledger.broken_since.get_or_insert(lost);
        }
        let was_stored = states.iter().any(|&it| history.includes(it, commit));
        match ledger.broken_since {
            Some(since) if since + self.trust() > asked => Ok(()),
            None if was_stored => ledger.check(&history, latest),
            _ => {
                let what =
                    format!("{by} acknowledges {commit}, which the replica does not restore");
                Err(Breach(Promise::Restorable, what))
            }
        }
    }

    /// Admission may have seen this state, and a refusal stands when the next commit has hidden why.
    pub fn note_looks(&self, database: &Image) {
        if self.looks_older(database) {
            let mut ledger = lock(&self.ledger);
            ledger.looked_older_at = Some(ledger.newest);
        }
    }

    /// Whether the database has looked older at any time since the newest upload.
    pub fn has_looked_older(&self) -> bool {
        let ledger = lock(&self.ledger);
        ledger.looked_older_at == Some(ledger.newest)
    }

    /// Whether a page of rows or keys is as it was in an earlier state of the replica and not in the
    /// newest, or a VACUUM has rebuilt them all. An older copy looks like that, and commits can too.
    fn looks_older(&self, database: &Image) -> bool {
        let ledger = lock(&self.ledger);
        let is_interior = |page: &Bytes| matches!(page[0], 2 | 5);
        let schema_cookie = |image: &Image| image.first().map(|page| page.slice(40..44));
        let is_rebuilt = schema_cookie(database) > schema_cookie(&ledger.image);
        is_rebuilt
            || (database.iter().enumerate().skip(1)).any(|(index, page)| {
                ledger.image.get(index) != Some(page)
                    && !is_interior(page)
                    && ledger.versions.contains(&(index, page.clone()))
            })
    }

    /// With no record of it, a copy that has missed commits can have the very bytes of one that has
    /// changed their rows. It may replace the newest state only once a tag holds that.
    fn excuse_burial(&self, objects: &Objects, files: &Files, by: &Process) {
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        if files.newest() <= ledger.newest || !ledger.unrecorded.remove(&by.host.number) {
            return;
        }
        let before = ledger.latest.last().expect("there is a first state").0;
        let mut commit_of = |files: &Files| {
            Some(history.identify_image(files.restore(files.newest()).ok()?).ok()?.commit)
        };
        let mut tagged = objects.replicas.iter().filter(|(prefix, _)| prefix.contains("/_tags/"));
        let is_tagged = objects.records.keys().any(|key| key.contains("/_tags/before-bury-"))
            && tagged.any(|(_, files)| commit_of(files) == Some(before));
        let Some(after) = commit_of(files).filter(|_| is_tagged) else { return };
        if !history.includes(after, before) {
            self.world.count(TAGGED_BURIAL);
            ledger.acknowledged.retain(|_, commit| history.includes(after, *commit));
            ledger.set_latest(after, self.world.elapsed());
        }
    }

    fn look(&self, files: &Files, by: Option<&Process>) -> Result<(), Breach> {
        let now = self.world.elapsed();
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        match by {
            None => ledger.loss = Some((now, ledger.newest.max(ledger.excused()))),
            Some(by) if files.newest() > ledger.newest => ledger.written_by(by)?,
            Some(_) => {}
        }
        ledger.newest = files.newest();

        let found = ledger.restore(&mut history, files);
        if let Some((_, until)) = ledger.latest.last_mut() {
            until.get_or_insert(now);
        }
        let before = ledger.latest.last().expect("there is a first state").0;
        // An emptied replica is mended in two steps, and restores nothing between them.
        let is_harmed = |(at, _)| now < at + LOSS_ECHO || before == Commit::NONE;
        match found {
            Ok(commit) => {
                if ledger.broken_since.take().is_some() {
                    self.world.count("a replica that lost files is mended");
                }
                if ledger.loss.is_none() && !history.includes(commit, before) {
                    let what = format!("the replica had {before}, and now restores {commit}");
                    return Err(Breach(Promise::NothingBuried, what));
                }
                ledger.set_latest(commit, now);
                ledger.points.entry(files.newest()).or_insert(commit);
                files.check_continuable(ledger.excused())
            }
            Err(_) if ledger.broken_since.is_some() => Ok(()),
            Err(_) if ledger.loss.is_some_and(is_harmed) => {
                ledger.broken_since = Some(now);
                Ok(())
            }
            Err(breach) => Err(breach),
        }
    }
}

impl Ledger {
    fn excused(&self) -> u64 {
        self.loss.map_or(0, |(_, txid)| txid)
    }

    fn set_latest(&mut self, commit: Commit, now: Duration) {
        self.latest.last_mut().expect("there is a first state").1.get_or_insert(now);
        self.latest.push((commit, None));
    }

    fn written_by(&mut self, by: &Process) -> Result<(), Breach> {
        if self.displaced.remove(&by.pid()) && !self.unanswered.contains(&(by.pid(), self.newest)) {
            let what = format!("{by} goes on above the files of another writer");
            return Err(Breach(Promise::OneHistory, what));
        }
        let earlier = std::mem::replace(&mut self.authors, vec![(by.host.number, by.pid())]);
        self.displaced
            .extend(earlier.into_iter().filter(|it| it.0 != by.host.number).map(|it| it.1));
        Ok(())
    }

    fn restore(&mut self, history: &mut History, files: &Files) -> Result<Commit, Breach> {
        let commit = match files.newest() {
            0 => Commit::NONE,
            newest => {
                let image = files.restore(newest).map_err(|why| Breach(Promise::Restorable, why));
                let image = image?;
                if image != self.image {
                    self.versions.extend(image.iter().cloned().enumerate());
                    self.image.clone_from(&image);
                }
                history.identify_image(image)?.commit
            }
        };
        self.check(history, commit).map(|()| commit)
    }

    fn check(&self, history: &History, latest: Commit) -> Result<(), Breach> {
        match self.acknowledged.values().find(|&&commit| !history.includes(latest, commit)) {
            Some(commit) => {
                let what = format!("{commit} is acknowledged, but the replica restores {latest}");
                Err(Breach(Promise::Restorable, what))
            }
            None => Ok(()),
        }
    }
}

impl Judge for Court {
    /// Two copies of one state may both send it. The file is then as much the one's as the other's,
    /// and the next TXID decides between them.
    fn sent_again(&self, name: Name, by: &Process) {
        let mut ledger = lock(&self.ledger);
        if name.max == ledger.newest {
            ledger.displaced.remove(&by.pid());
            ledger.authors.push((by.host.number, by.pid()));
        }
    }

    fn sent_in_vain(&self, name: Name, by: &Process) {
        if name.level == 0 {
            lock(&self.ledger).unanswered.insert((by.pid(), name.max));
        }
    }

    fn changed(&self, objects: &Objects, key: &str, by: Option<&Process>) {
        // The audit judges tags.
        if key.contains("/_tags/") {
            return;
        }
        let none = Files::default();
        let files = objects.replicas.get(PREFIX).unwrap_or(&none);
        if let Some((_, name)) = Name::of_key(key).filter(|it| files.0.contains_key(&it.1)) {
            let mut ledger = lock(&self.ledger);
            if name.level == 0 && name.max < ledger.newest {
                ledger.landed_late.insert(name.max);
            }
        }
        by.inspect(|by| self.excuse_burial(objects, files, by));
        self.world.require(self.look(files, by));
    }
}
