//! A folder and an environment of its own for one test, and the commands that run in them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use walkdir::WalkDir;

use crate::command::{tail, text};
use crate::daemon::ps;
use crate::group::Group;
use crate::{ACCESS_KEY, Backend, Cmd, Control, Daemon, Kind, REGION, SECRET_KEY, Signal};
use crate::{assert_same_rows, peers, signal, wait_until};

/// A program with Litestream's command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Ours,
    /// 0.5.17.
    Litestream,
    /// 0.5.10. The test has `old_litestream` in its name.
    OldLitestream,
}

impl Tool {
    pub fn path(self) -> PathBuf {
        match self {
            Self::Ours => peers::product(),
            Self::Litestream => peers::litestream(),
            Self::OldLitestream => peers::old_litestream(),
        }
    }
}

/// Dropping it ends every process that it caused, and removes its folder.
pub struct Sandbox {
    group: Group,
    dir: PathBuf,
    env: Mutex<BTreeMap<String, String>>,
    names: AtomicUsize,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Sandbox {
    pub fn new() -> Self {
        let group = Group::new();
        let [dir, home, tmp] = ["w", "home", "tmp"].map(|name| {
            let path = group.dir().join(name);
            fs::create_dir(&path).expect("a folder in the sandbox");
            path
        });
        let sandbox = Self { group, dir, env: Mutex::default(), names: AtomicUsize::new(1) };
        for (name, value) in [
            ("HOME", home.display().to_string().as_str()),
            ("TMPDIR", &tmp.display().to_string()),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
            ("AWS_REGION", REGION),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("SWAMP_SIDECAR_PRIVATE_ROOT", &sandbox.private_root().display().to_string()),
            ("SWAMP_SIDECAR_IDLE_MS", "60000"),
        ] {
            sandbox.set_env(name, value);
        }
        sandbox
    }

    /// The working directory of every command. It starts empty, and its path has no symlink.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where sidecars keep their sockets and logs.
    pub fn private_root(&self) -> PathBuf {
        self.group.dir().join("p")
    }

    /// An absolute path in the sandbox. The folders above it are created.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        let path = self.dir.join(relative);
        fs::create_dir_all(path.parent().expect("a folder")).expect("a folder in the sandbox");
        path
    }

    /// A path that was not handed out before, ending in `suffix`.
    pub fn fresh_path(&self, suffix: &str) -> PathBuf {
        self.path(format!("{}{suffix}", self.names.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn write_file(&self, relative: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::write(&path, content).expect("a file in the sandbox");
        path
    }

    /// For every later command.
    pub fn set_env(&self, name: &str, value: impl Into<String>) {
        self.env.lock().unwrap().insert(name.into(), value.into());
    }

    /// A fresh, empty bucket or folder, which every later command can reach.
    pub fn backend(&self, kind: Kind) -> Backend {
        let backend = Backend::new(kind, &self.dir);
        self.env.lock().unwrap().extend(backend.env());
        backend
    }

    /// Any program, such as `sqlite3`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        Cmd::new(&self.group, program).current_dir(&self.dir).envs(&*self.env.lock().unwrap())
    }

    pub fn tool(&self, tool: Tool, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Cmd {
        self.command(tool.path()).args(args)
    }

    /// Our binary.
    pub fn sidecar(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Cmd {
        self.tool(Tool::Ours, args)
    }

    pub fn litestream(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Cmd {
        self.tool(Tool::Litestream, args)
    }

    /// `WORDS… --db DB --replica URL`, where `words` is such as `"write"` or `"data put"`.
    pub fn on_copy(&self, words: &str, db: impl AsRef<Path>, datastore: &Backend) -> Cmd {
        let copy = self.sidecar(words.split(' ')).arg("--db").arg(self.path(db));
        copy.args(["--replica", &datastore.url()]).on(datastore)
    }

    /// `write … -- sqlite3 DB SQL`.
    pub fn write_sql(&self, db: impl AsRef<Path>, datastore: &Backend, sql: &str) -> Cmd {
        self.with_shell("write", &self.path(db), datastore, sql)
    }

    /// `read … -- sqlite3 DB SQL`.
    pub fn read_sql(&self, db: impl AsRef<Path>, datastore: &Backend, sql: &str) -> Cmd {
        self.with_shell("read", &self.path(db), datastore, sql)
    }

    fn with_shell(&self, verb: &str, db: &Path, datastore: &Backend, sql: &str) -> Cmd {
        self.on_copy(verb, db, datastore)
            .args(["--", "sqlite3", "-cmd", ".timeout 60000"])
            .arg(db)
            .arg(sql)
    }

    /// The pid in the copy's `presence.json`.
    pub fn sidecar_pid(&self, db: impl AsRef<Path>) -> Option<u32> {
        let db = self.path(db);
        supervisor_pid(
            &db.with_file_name(format!(".{}-replication/presence.json", db.file_name()?.display())),
        )
    }

    /// Whether a live process has that id, and a command line that names this sandbox.
    /// A pid from a file may be forged, or have passed to a stranger.
    pub fn owns(&self, pid: u32) -> bool {
        ps(pid, "command=").contains(&*self.group.dir().to_string_lossy())
    }

    /// Starts `replicate` for one database, and waits for its socket.
    ///
    /// `settings` is YAML for the top level of the config. Lines before the first unindented one go
    /// into the database's entry, indented by four, or into its replica, indented by six.
    #[track_caller]
    pub fn replicate(
        &self,
        tool: Tool,
        db: impl AsRef<Path>,
        replica: &Backend,
        settings: &str,
    ) -> Replicator {
        let mut replicator = self.spawn_replicate(tool, db, replica, settings);
        wait_until("the control socket", || {
            assert!(replicator.is_running(), "replicate exited");
            replicator.control.answers()
        });
        replicator
    }

    /// The same without the wait.
    pub fn spawn_replicate(
        &self,
        tool: Tool,
        db: impl AsRef<Path>,
        replica: &Backend,
        settings: &str,
    ) -> Replicator {
        let (db, control) = (self.path(db), Control::new(self.fresh_path(".sock")));
        let socket = format!("socket:\n  enabled: true\n  path: {:?}", control.path);
        let entry = format!("dbs:\n  - path: {db:?}\n    replica:\n{}", replica.config_keys());
        let config =
            self.write_file(self.fresh_path(".yml"), format!("{socket}\n{entry}\n{settings}\n"));
        let daemon = self.tool(tool, ["replicate", "-config"]).arg(&config).on(replica).spawn();
        Replicator { daemon, control, db, config }
    }

    /// Restores to a new file, with `flags` such as `-txid`.
    #[track_caller]
    pub fn restore(&self, tool: Tool, replica: &Backend, flags: &[&str]) -> PathBuf {
        let output = self.fresh_path(".restored.db");
        self.restore_command(tool, replica, &output, flags).ok();
        output
    }

    /// By the replica's URL, or through a config where Litestream would ignore the URL's endpoint.
    pub fn restore_command(&self, tool: Tool, replica: &Backend, to: &Path, flags: &[&str]) -> Cmd {
        let restore = self.tool(tool, ["restore", "-o"]).arg(to).args(flags).on(replica);
        if tool == Tool::Ours || !replica.kind.needs_config() {
            return restore.arg(replica.url());
        }
        let db = self.fresh_path(".db");
        let entry = format!("dbs:\n  - path: {db:?}\n    replica:\n{}\n", replica.config_keys());
        restore.arg("-config").arg(self.write_file(self.fresh_path(".yml"), entry)).arg(db)
    }

    /// A fresh restore by our binary is sound and has the rows of `db`.
    #[track_caller]
    pub fn assert_restores(&self, db: impl AsRef<Path>, replica: &Backend) {
        let restored = self.restore(Tool::Ours, replica, &[]);
        assert_same_rows(self.path(db), &restored);
        fs::remove_file(restored).expect("the restored file");
    }
}

impl Drop for Sandbox {
    /// Sidecars leave the process group, so they are found through their presence files.
    fn drop(&mut self) {
        for entry in WalkDir::new(self.group.dir()).into_iter().flatten() {
            let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
            if name == "presence.json" {
                let pid = supervisor_pid(path).filter(|pid| self.owns(*pid));
                pid.into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
            } else if name.ends_with(".log") && std::thread::panicking() {
                eprintln!("--- {}\n{}", path.display(), tail(&text(path)));
            }
        }
    }
}

fn supervisor_pid(presence: &Path) -> Option<u32> {
    let presence: serde_json::Value = serde_json::from_str(&text(presence)).ok()?;
    presence["supervisorPid"].as_u64()?.try_into().ok()
}

/// A running `replicate`. It has the methods of a `Daemon` too.
pub struct Replicator {
    daemon: Daemon,
    pub control: Control,
    pub db: PathBuf,
    pub config: PathBuf,
}

impl Replicator {
    /// Insists on a 200 from `/sync` with `wait`, and returns the TXID.
    #[track_caller]
    pub fn ack(&self) -> u64 {
        self.control.ack(&self.db)
    }

    pub fn try_ack(&self, timeout_seconds: u64) -> Result<u64, String> {
        self.control.try_ack(&self.db, timeout_seconds)
    }
}

impl Deref for Replicator {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Replicator {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}
