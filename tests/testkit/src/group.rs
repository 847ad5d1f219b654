//! A temporary folder and a process group that end together, even if this process is killed.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Waits for the end of its input, which only the death of this process or a drop brings about.
const KEEPER: &str =
    r#"read -r _; kill -s KILL -- "-$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;

pub(crate) struct Group {
    dir: PathBuf,
    /// Leads the group and is reaped last, so the group's id cannot pass to a stranger.
    leader: Child,
    keeper: Child,
}

impl Group {
    pub(crate) fn new() -> Self {
        // Not the system's choice of folder: macOS's is too long for the path of a socket.
        let dir = tempfile::Builder::new()
            .prefix("sst")
            .tempdir_in("/tmp")
            .expect("a temporary folder")
            .keep();
        let dir = dir.canonicalize().expect("the folder's real path");
        let leader =
            detached("sleep").arg("2147483647").stdin(Stdio::null()).spawn().expect("sleep starts");
        let keeper = detached("sh")
            .args(["-c", KEEPER, "keeper", &leader.id().to_string()])
            .arg(&dir)
            .stdin(Stdio::piped())
            .spawn()
            .expect("sh starts");
        Self { dir, leader, keeper }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// The id of the process group to join.
    pub(crate) fn id(&self) -> i32 {
        self.leader.id().cast_signed()
    }
}

fn detached(program: &str) -> Command {
    let mut command = Command::new(program);
    command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl Drop for Group {
    fn drop(&mut self) {
        // `wait` closes the keeper's input first.
        let _ = self.keeper.wait();
        let _ = self.leader.wait();
    }
}
