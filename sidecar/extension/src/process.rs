//! What the open databases of one process share: threads, and a follower for each replica.
//!
//! A child of `fork` has none of the threads, and shares its parent's sockets. So it starts afresh,
//! and never uses or drops what it has inherited.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use base::Result;
use base::mutex::lock;
use nix::sys::signal::SigSet;
use tokio::runtime::Runtime;

use crate::follower::Follower;
use crate::options::Options;

const WORKERS: usize = 2;
const BLOCKING_THREADS_MAX: usize = 8;

pub struct Process {
    id: u32,
    pub runtime: Runtime,
    followers: Mutex<Vec<(Options, Weak<Follower>)>>,
    /// In a child of this process, the child's own. A lock here could be inherited while it is held.
    child: OnceLock<&'static Process>,
}

impl Process {
    pub fn current() -> Result<&'static Self> {
        static FIRST: OnceLock<&'static Process> = OnceLock::new();
        let mut slot = &FIRST;
        loop {
            match slot.get() {
                Some(process) if process.is_current() => return Ok(process),
                Some(ancestor) => slot = &ancestor.child,
                None => {
                    let started = Self::start()?;
                    slot.get_or_init(|| Box::leak(Box::new(started)));
                }
            }
        }
    }

    fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(WORKERS)
            .max_blocking_threads(BLOCKING_THREADS_MAX)
            .thread_name("litestream-vfs")
            // Signals are for the host's threads, and SIGPIPE from one of our sockets would kill it.
            .on_thread_start(|| _ = SigSet::all().thread_block())
            .enable_all()
            .build()?;
        Ok(Self {
            id: std::process::id(),
            runtime,
            followers: Mutex::default(),
            child: OnceLock::new(),
        })
    }

    pub fn is_current(&self) -> bool {
        self.id == std::process::id()
    }

    pub fn follower(&self, options: &Options) -> Result<Arc<Follower>> {
        let mut followers = lock(&self.followers);
        followers.retain(|(_, follower)| follower.strong_count() > 0);
        let known = followers.iter().find(|(known, _)| known == options);
        if let Some(follower) = known.and_then(|(_, follower)| follower.upgrade()) {
            return Ok(follower);
        }
        let follower = Arc::new(Follower::start(options, self.runtime.handle())?);
        followers.push((options.clone(), Arc::downgrade(&follower)));
        Ok(follower)
    }
}
