//! A machine whose disk loses what was not synced. It takes root and FUSE, so a test that uses it has
//! `_on_fuse` in its name.
//!
//! Each boot is a mount namespace with a boot id of its own. This process serves the disk and stays
//! outside: one that is killed while it waits for its own file system can never end.

mod disk;
mod fuse;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};

pub use disk::{Disk, Survivors};
pub use fuse::Moment;
use fuse::{Server, State};
use fuser::{Config, Session, SessionACL};

use crate::{Cmd, Sandbox, Signal, peers, signal, wait_until};

/// Dropping it ends its processes.
pub struct Machine<'a> {
    pub sandbox: &'a Sandbox,
    state: Arc<Mutex<State>>,
    /// Keeps the namespace alive.
    init: Child,
}

impl<'a> Machine<'a> {
    pub fn boot(sandbox: &'a Sandbox, disk: Disk) -> Self {
        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.expect("FUSE, without which scripts/test leaves this test out");
        let folder = sandbox.path("disk");
        fs::create_dir_all(&folder).expect("a mount point");
        let boot_id = format!("{:032x}\n", fastrand::u128(..));
        let script = concat!(include_str!("mount.sh"), "echo mounted; exec sleep 2147483647 <&-");
        let unshare =
            sandbox.command(located("unshare")).args(["--mount", "sh", "-c", script, "sh"]);
        let mut init = (unshare.arg(folder).arg(sandbox.write_file("boot-id", boot_id)).into_std())
            .stdin(device.try_clone().expect("a second descriptor"))
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare starts");
        let said = BufReader::new(init.stdout.take().expect("a pipe")).lines().next();
        assert!(said.is_some(), "the disk cannot be mounted");

        let state = Arc::new(Mutex::new(State { disk, ..State::default() }));
        let session = Session::from_fd(
            Server(state.clone()),
            device.into(),
            SessionACL::All,
            Config::default(),
        );
        let session = session.expect("the kernel's greeting");
        // It ends with the namespace.
        std::thread::spawn(|| session.run());
        Self { sandbox, state, init }
    }

    /// Where the machine's programs find a file of the disk.
    pub fn path(&self, relative: &str) -> String {
        format!("{}/disk/{relative}", self.sandbox.dir().display())
    }

    /// It starts in `/`, so paths must be absolute.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        let namespace = format!("--mount={}", self.namespace().display());
        self.sandbox.command(located("nsenter")).arg(namespace).arg(program)
    }

    /// The disk as it is now, with all that is not yet synced.
    pub fn disk(&self) -> Disk {
        self.state.lock().unwrap().disk.clone()
    }

    /// The moment before each sync since the last call.
    pub fn take_moments(&self) -> Vec<Moment> {
        std::mem::take(&mut self.state.lock().unwrap().moments)
    }

    /// Fails one sync of the product's with EIO, after that many have succeeded.
    pub fn fail_sync_after(&self, successes: usize) {
        self.state.lock().unwrap().syncs_until_failure = Some(successes);
    }

    /// Says which sync has failed, if one has.
    pub fn failed_sync(&self) -> Option<String> {
        self.state.lock().unwrap().failed_sync.clone()
    }

    fn namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/mnt", self.init.id()).into()
    }

    /// All that `command` has started and their descendants, such as a sidecar in the background.
    fn processes(&self) -> Vec<u32> {
        let ours = fs::read_link(self.namespace()).expect("the machine's namespace");
        let is_ours = |pid: &u32| {
            *pid != self.init.id()
                && fs::read_link(format!("/proc/{pid}/ns/mnt")).is_ok_and(|it| it == ours)
        };
        let entries = fs::read_dir("/proc").expect("the processes").flatten();
        entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(is_ours).collect()
    }
}

/// With a bare name the standard library would fork this whole process, which is most of the cost.
fn located(program: &str) -> PathBuf {
    let mut paths = Vec::from_iter(std::env::split_paths(&peers::search_path())).into_iter();
    paths.find_map(|it| Some(it.join(program)).filter(|it| it.is_file())).expect(program)
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        wait_until("the machine's processes to end", || {
            self.processes().into_iter().inspect(|&pid| signal(pid, Signal::SIGKILL)).count() == 0
        });
        let _ = self.init.kill();
        let _ = self.init.wait();
    }
}
