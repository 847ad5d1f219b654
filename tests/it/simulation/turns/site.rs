//! One checkout: its copy, and what the model expects of that copy.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex};

use datastore::copy::LocalCopy;
use datastore::{Datastore, Event, Root};
use store::{Backend, RetryPolicy};
use supervisor::turn::Checkout;
use tokio::sync::RwLock;

use super::judge::Court;
use super::sidecars::{Launcher, Sidecar};
use crate::simulation::bucket::Bucket;
use crate::simulation::history::Commit;
use crate::simulation::network;
use crate::simulation::process::{Host, Process};
use crate::simulation::world::{Breach, Promise, World, lock};

/// Only text for the records: nothing connects to them.
pub const ENDPOINTS: [&str; 4] =
    ["", "http://localhost:9000", "http://127.0.0.1:9000/", "HTTP://[::1]:9000"];

/// What all checkouts of one run have in common.
#[derive(Clone)]
pub struct Scene {
    pub world: Arc<World>,
    pub bucket: Arc<Bucket>,
    pub court: Arc<Court>,
    pub backend: Backend,
    pub is_log: bool,
}

pub struct Site {
    scene: Scene,
    number: usize,
    pub host: Arc<Host>,
    pub copy: LocalCopy,
    pub endpoint: Mutex<&'static str>,
    pub sidecar: Mutex<Option<Arc<Sidecar>>>,
    pub use_lock: Arc<RwLock<()>>,
    pub lost_its_state: Mutex<bool>,
    pub expected: Mutex<Expected>,
    /// Whoever uses the copy holds a clone.
    pub users: Arc<()>,
    /// How many have begun to.
    pub uses: Mutex<u64>,
    pub restores: Mutex<u64>,
    pub changes: Mutex<Changes>,
}

/// What the model knows of changes that a write must refuse, and of those that it must not.
#[derive(Default)]
pub struct Changes {
    /// It rises before and after anything that may alter the database.
    pub count: u64,
    /// The count when a confirmation began that has since ended, well or badly.
    pub vouched: Option<u64>,
    /// Made while no turn ran, and nobody has asked to publish it.
    pub unasked: Option<Commit>,
    /// The file was replaced, so publishing it could take acknowledged commits back.
    pub is_older_file: bool,
    /// The last write was refused, so the next one says what to do.
    pub was_refused: bool,
    pub made: Vec<Commit>,
}

#[derive(Default)]
pub struct Expected {
    /// Made here, and not yet found in a head or a kept copy.
    at_risk: Vec<Commit>,
    /// The highest version of each name that a turn here has shown.
    shown: BTreeMap<String, u64>,
}

impl std::ops::Deref for Site {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "copy {}", self.number)
    }
}

impl Site {
    pub fn new(scene: &Scene, number: usize, host: Arc<Host>) -> Arc<Self> {
        let db = scene.world.dir.join(format!("{number}/copy{number}.db"));
        Arc::new(Self {
            number,
            host,
            copy: LocalCopy::locate(&db).expect("a path"),
            endpoint: Mutex::new(scene.world.pick(&ENDPOINTS)),
            scene: scene.clone(),
            sidecar: Mutex::default(),
            use_lock: Arc::default(),
            lost_its_state: Mutex::default(),
            expected: Mutex::default(),
            users: Arc::default(),
            uses: Mutex::default(),
            restores: Mutex::default(),
            changes: Mutex::default(),
        })
    }

    pub fn root(&self, endpoint: &str) -> Root {
        let (bucket, prefix) = ("acme".into(), "team/ds".into());
        match self.backend {
            Backend::S3 => Root::S3 { endpoint: endpoint.into(), bucket, prefix },
            Backend::File => Root::Folder("/srv/ds".into()),
            _ => Root::Bucket { kind: "gcs", bucket, prefix },
        }
    }

    pub fn datastore(&self, process: &Arc<Process>, endpoint: &str) -> Datastore {
        let store = network::connect(&self.bucket, process, RetryPolicy::Brief);
        Datastore::new(store, self.root(endpoint), process.clone())
    }

    pub fn checkout(self: &Arc<Self>, process: &Arc<Process>) -> Checkout {
        let (endpoint, world) = (*lock(&self.endpoint), self.world.clone());
        Checkout {
            contents_of: commit_log::contents_of,
            datastore: self.datastore(process, endpoint),
            copy: self.copy.clone(),
            machine: process.machine(self.copy.db()),
            sidecars: Arc::new(Launcher { site: self.clone(), endpoint }),
            events: Arc::new(move |event| {
                if let Event::Kept(_) = event {
                    world.note(format_args!("the old copy is kept"));
                    world.count("a copy with unpublished commits is kept");
                }
            }),
        }
    }

    /// Keeps accidents away from the copy's files while the result lives.
    pub fn enter(&self) -> Arc<()> {
        *lock(&self.uses) += 1;
        self.users.clone()
    }

    /// The commit at which the copy stands.
    pub fn tip(&self) -> Result<Commit, Breach> {
        lock(&self.world.history).identify_file(self.copy.db())
    }

    /// The same, for a copy that must hold what was acknowledged before `who` began.
    pub fn tip_from(&self, acknowledged: Commit, who: &Process) -> Result<Commit, Breach> {
        let tip = self.tip()?;
        self.world.note(format_args!("{who} finds {self} at {tip}"));
        if !lock(&self.world.history).includes(tip, acknowledged) {
            let what = format!("{who} is given {tip}, which lacks the acknowledged {acknowledged}");
            return Err(Breach(Promise::RightBytes, what));
        }
        self.check_nothing_discarded(tip).map(|()| tip)
    }

    pub fn committed(&self, commit: Commit, in_turn: bool) -> Result<(), Breach> {
        let (history, mut expected) = (lock(&self.world.history), lock(&self.expected));
        expected.at_risk.push(commit);
        lock(&self.changes).made.push(commit);
        for (name, version, _) in history.state(commit).puts.iter().filter(|_| in_turn) {
            if let Some(shown) =
                expected.shown.insert(name.clone(), *version).filter(|it| it >= version)
            {
                let what = format!("{self} gives {name} version {version}, after version {shown}");
                return Err(Breach(Promise::VersionsOnce, what));
            }
        }
        Ok(())
    }

    pub fn touch(&self) {
        lock(&self.changes).count += 1;
    }

    /// The user has given up this copy's commits, so the bucket need not keep them either.
    pub fn give_up_uploads(&self) {
        lock(&self.court.ledger).given_up.extend(&lock(&self.changes).made);
    }

    /// Nor need the copy.
    pub fn give_up_commits(&self) {
        self.give_up_uploads();
        lock(&self.expected).at_risk.clear();
    }

    pub fn check_nothing_discarded(&self, tip: Commit) -> Result<(), Breach> {
        let (history, ledger) = (lock(&self.world.history), lock(&self.court.ledger));
        let at_risk = &mut lock(&self.expected).at_risk;
        at_risk.retain(|commit| !ledger.ever_published.contains(commit));
        if at_risk.iter().all(|&commit| history.includes(tip, commit)) {
            return Ok(());
        }
        for kept in self.copy.kept_copies() {
            let kept = history.identify_file(&kept)?;
            at_risk.retain(|&commit| !history.includes(kept, commit));
        }
        match at_risk.iter().find(|&&commit| !history.includes(tip, commit)) {
            Some(lost) => {
                let what = format!("{lost} was made in {self}, and is now nowhere");
                Err(Breach(Promise::LocalCommitsKept, what))
            }
            None => Ok(()),
        }
    }
}
