//! This process, and others by their pids.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{kill, killpg};
use nix::unistd::{self, Pid};

use super::platform;
use super::signal::Signal;

/// The effective user.
pub fn user_id() -> u32 {
    unistd::geteuid().as_raw()
}

pub fn parent_pid() -> u32 {
    std::os::unix::process::parent_id()
}

pub fn hostname() -> Option<String> {
    Some(unistd::gethostname().ok()?.to_string_lossy().into_owned())
}

/// `kill` takes 0 and negative numbers for whole groups, so they are no pids.
fn target(pid: u32) -> nix::Result<Pid> {
    i32::try_from(pid).ok().filter(|&pid| pid > 0).map(Pid::from_raw).ok_or(Errno::ESRCH)
}

/// A zombie exists too.
pub fn exists(pid: u32) -> bool {
    target(pid).and_then(|pid| kill(pid, None)) != Err(Errno::ESRCH)
}

/// False if there is no such process, or it may not be signalled.
pub fn send(pid: u32, signal: Signal) -> bool {
    target(pid).and_then(|pid| kill(pid, signal)).is_ok()
}

/// The same for the process group that `leader` began. `None` only asks whether it has members.
pub fn send_to_group(leader: u32, signal: impl Into<Option<Signal>>) -> bool {
    target(leader).and_then(|leader| killpg(leader, signal)).is_ok()
}

/// The signal that ended a process, if one did.
pub fn fatal_signal(status: ExitStatus) -> Option<i32> {
    status.signal()
}

/// Replaces this process with the command. It returns only if that fails.
pub fn exec(command: &mut Command) -> io::Error {
    command.exec()
}

/// A duplicate of a descriptor that children inherit, unlike those that Rust opens.
pub fn inheritable(file: impl AsFd) -> io::Result<OwnedFd> {
    Ok(unistd::dup(file)?)
}

/// Whether the terminal sends Ctrl-C to this process's group.
pub fn is_in_foreground() -> bool {
    File::open("/dev/tty").is_ok_and(|tty| unistd::tcgetpgrp(tty) == Ok(unistd::getpgrp()))
}

/// How many files this process may have open.
pub fn open_files_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// The soft and hard limits on open files that this process was started with.
static INHERITED_LIMIT: OnceLock<(u64, u64)> = OnceLock::new();

/// Raises the soft limit on open files as far as the hard limit allows.
pub fn raise_open_files_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        INHERITED_LIMIT.get_or_init(|| (soft, hard));
        let raised = hard.min(platform::OPEN_FILES_MAX).max(soft);
        let _ = setrlimit(Resource::RLIMIT_NOFILE, raised, hard);
    }
}

/// For a child: a program that uses `select` breaks on a descriptor above 1,023.
pub(super) fn restore_open_files_limit() {
    if let Some(&(soft, hard)) = INHERITED_LIMIT.get() {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    }
}

/// Starts a new session, and closes every inherited descriptor above the standard three, so that
/// this process keeps no pipe or lock of its caller's open.
#[allow(unsafe_code, reason = "an inherited descriptor has no owner that could close it")]
pub fn detach() -> io::Result<()> {
    // It fails only for a process that already leads its group.
    let _ = unistd::setsid();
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

/// Takes the file that came as standard input, so that no child inherits it.
pub fn take_stdin() -> io::Result<File> {
    let file = io::stdin().as_fd().try_clone_to_owned()?;
    unistd::dup2_stdin(File::open("/dev/null")?)?;
    Ok(file.into())
}

/// The reader of standard output sees its end.
pub fn close_stdout() -> io::Result<()> {
    Ok(unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
