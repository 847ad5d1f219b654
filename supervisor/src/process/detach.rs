//! Letting go of whoever started this process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};

use base::Result;
use daemon::control::wire::Failure;
use nix::libc;
use nix::unistd::{dup2_stdin, dup2_stdout, setsid};

/// Leads a session of its own, and closes every inherited descriptor above the standard three: a
/// pipe of the caller's must be able to close, and a lock of the caller's must end with it.
#[allow(unsafe_code, reason = "an inherited descriptor has no owner that could close it")]
pub fn from_caller() -> io::Result<()> {
    // It fails only for a process that leads its group already, as one that swamp starts does.
    let _ = setsid();
    let open: Vec<RawFd> = fs::read_dir("/dev/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > libc::STDERR_FILENO) {
        // SAFETY: all that this program opens is close-on-exec. A descriptor without that flag
        // came through `exec`, so no value here owns it.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
    }
    Ok(())
}

/// The file that came as standard input. A credential helper must not inherit it.
pub fn take_stdin() -> io::Result<File> {
    let file = io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(null()?)?;
    Ok(file.into())
}

/// Tells the launcher how the start went, as JSON, and closes the pipe to it.
pub fn report(outcome: Result<()>) -> io::Result<()> {
    let report = serde_json::to_vec(&outcome.map_err(Failure::from))?;
    // A launcher that has died in the meantime is no reason to stop.
    let _ = io::stdout().write_all(&report).and_then(|()| io::stdout().flush());
    Ok(dup2_stdout(null()?)?)
}

fn null() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/null")
}
