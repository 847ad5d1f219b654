//! A child in a process group of its own, which does not outlive this process.
//!
//! A process that gets SIGKILL can do nothing more, so a watchdog does it: a shell that waits for
//! the end of a pipe from us. Unlike a second copy of this program, `killall` does not hit it too.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::signal::Signal;
use super::{platform, process};

/// How long a group gets between SIGTERM and SIGKILL.
const STOP_WAIT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(10);

/// The first line of its input is the group. A second line dismisses it. `$1` is [`STOP_WAIT`].
const WATCHDOG: &str = r#"trap '' HUP INT QUIT TERM
read -r group || exit
read -r _ && exit
kill -s TERM -- "-$group"
left=$1
while [ "$left" -gt 0 ]; do sleep 1; kill -s 0 -- "-$group" || exit; left=$((left - 1)); done
kill -s KILL -- "-$group""#;

/// The same for a group with a time limit, which is `$1` seconds and then that of each further line.
/// It gives no grace, since the limit is also the time at which another may take the group's place.
const TIMED_WATCHDOG: &str = r#"trap '' HUP INT QUIT TERM
read -r group || exit
limit=$1
while [ -n "$limit" ]; do
  { sleep "$limit" && kill -s KILL -- "-$group"; } &
  read -r limit || kill -s KILL -- "-$group" 0
  kill -s KILL $!
  wait
done
kill -s KILL 0"#;

/// Dropping it without [`Group::stop`] leaves the group to the watchdog.
pub struct Group {
    pub leader: Child,
    pub id: u32,
    watchdog: Option<ChildStdin>,
}

impl Group {
    /// Call it on the main thread. On Linux with no `/bin/sh`, the child ends with the calling thread.
    ///
    /// With a `limit`, the group is killed after that long even if this process is frozen.
    #[expect(unsafe_code, reason = "code that runs between `fork` and `exec`")]
    pub fn spawn(mut command: Command, limit: Option<Duration>) -> io::Result<Self> {
        platform::adopt_orphans();
        let mut watchdog = start_watchdog(limit).ok();
        let pipe = watchdog.as_ref().map(|pipe| pipe.as_fd().try_clone_to_owned()).transpose()?;
        // The child tells the watchdog itself, so that it never runs unwatched.
        let before_exec = move || {
            process::restore_open_files_limit();
            let Some(pipe) = &pipe else { return platform::end_with_parent() };
            let mut line = io::Cursor::new([0; 16]);
            writeln!(line, "{}", std::process::id())?;
            nix::unistd::write(pipe, &line.get_ref()[..line.position() as usize])?;
            Ok(())
        };
        // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
        unsafe { command.process_group(0).pre_exec(before_exec) };
        let spawned = tokio::process::Command::from(command).spawn();
        let leader = spawned.inspect_err(|_| dismiss(&mut watchdog))?;
        Ok(Self { id: leader.id().unwrap_or_default(), leader, watchdog })
    }

    /// Replaces the limit of a group that has one.
    pub fn limit_to(&mut self, limit: Duration) {
        if let Some(pipe) = &mut self.watchdog {
            let _ = pipe.write_all((seconds(limit) + "\n").as_bytes());
        }
    }

    /// Ends all that is left of the group, with SIGTERM and then SIGKILL.
    pub async fn stop(&mut self) {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let since = Instant::now();
            let mut remains = process::send_to_group(self.id, signal);
            while remains && since.elapsed() < STOP_WAIT {
                tokio::select! {
                    () = sleep(POLL) => {}
                    () = reap_orphans(self.leader.id()) => {}
                }
                let _ = self.leader.try_wait();
                remains = process::send_to_group(self.id, None);
            }
            if !remains {
                break;
            }
        }
        dismiss(&mut self.watchdog);
    }
}

fn seconds(span: Duration) -> String {
    format!("{:.3}", span.as_secs_f64())
}

fn start_watchdog(limit: Option<Duration>) -> io::Result<ChildStdin> {
    let mut shell = Command::new("/bin/sh");
    match limit {
        Some(limit) => shell.args(["-c", TIMED_WATCHDOG, "watchdog", &seconds(limit)]),
        None => shell.args(["-c", WATCHDOG, "watchdog", &STOP_WAIT.as_secs().to_string()]),
    };
    // In our group it would die with us, of a signal to the whole group.
    shell.process_group(0).env_clear().env("PATH", "/usr/bin:/bin").current_dir("/");
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    shell.stdin.ok_or_else(|| io::ErrorKind::BrokenPipe.into())
}

fn dismiss(watchdog: &mut Option<ChildStdin>) {
    if let Some(mut pipe) = watchdog.take() {
        let _ = pipe.write_all(b"\n");
    }
}

/// Collects the orphans that the kernel hands to this process, as it does to PID 1. It never
/// returns. The exit status of `awaited` is left to the caller.
pub async fn reap_orphans(awaited: Option<u32>) {
    /// A library that has spawned a child, such as a credential helper, collects it sooner.
    const UNCLAIMED_AFTER: Duration = Duration::from_secs(5);
    if let Ok(mut exits) = signal(SignalKind::child()) {
        let mut first_seen = (0, Instant::now());
        loop {
            let Some(pid) = platform::zombie_child() else {
                exits.recv().await;
                continue;
            };
            if first_seen.0 != pid {
                first_seen = (pid, Instant::now());
            }
            let pid_t = nix::unistd::Pid::from_raw(pid.cast_signed());
            let may_be_claimed = nix::unistd::getpgid(Some(pid_t)) == Ok(nix::unistd::getpgrp())
                && first_seen.1.elapsed() < UNCLAIMED_AFTER;
            if may_be_claimed || Some(pid) == awaited {
                sleep(POLL).await;
            } else {
                let _ = nix::sys::wait::waitpid(pid_t, Some(nix::sys::wait::WaitPidFlag::WNOHANG));
            }
        }
    }
    std::future::pending().await
}
