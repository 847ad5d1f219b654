//! A command in the background, and signals to processes that a test caused.

use std::io::Write;
use std::process::{Child, Command};
use std::time::Instant;

use nix::unistd::Pid;

use crate::command::{Capture, tail, text};
use crate::{Output, Signal, wait_for, wait_until};

/// Killed when dropped. If that is because of a panic, its log is shown.
pub struct Daemon {
    child: Child,
    line: String,
    capture: Capture,
    started: Instant,
    lines_read: usize,
}

impl Daemon {
    pub(crate) fn new(child: Child, line: String, capture: Capture) -> Self {
        Self { child, line, capture, started: Instant::now(), lines_read: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("the child's status").is_none()
    }

    /// For a child that has not been waited for.
    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    /// SIGKILL, and waits for its death.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// SIGTERM, and waits for its exit.
    #[track_caller]
    pub fn stop(&mut self) -> Output {
        if self.is_running() {
            self.signal(Signal::SIGTERM);
        }
        self.wait()
    }

    /// Waits for it to exit by itself. Its input stays open; see `close_stdin`.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let what = format!("`{}` to exit", self.line);
        let status = wait_for(&what, || self.child.try_wait().expect("the child's status"));
        self.capture.output(self.line.clone(), status, self.started.elapsed())
    }

    pub fn stdout(&self) -> String {
        text(&self.capture.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.capture.stderr)
    }

    /// Both streams so far.
    pub fn log(&self) -> String {
        self.stdout() + &self.stderr()
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_until(&format!("{words:?} in the log"), || self.log().contains(words));
    }

    #[track_caller]
    pub fn send_line(&mut self, line: &str) {
        let pipe = self.child.stdin.as_mut().expect("the input is still open");
        pipe.write_all(format!("{line}\n").as_bytes()).expect("the child reads its input");
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// Waits for the next whole line on stdout.
    #[track_caller]
    pub fn next_line(&mut self) -> String {
        let line = wait_for("another line of output", || {
            let running = self.is_running();
            let stdout = self.stdout();
            let line = stdout
                .split_inclusive('\n')
                .nth(self.lines_read)
                .and_then(|line| line.strip_suffix('\n'));
            assert!(line.is_some() || running, "`{}` exited without another line", self.line);
            line.map(str::to_owned)
        });
        self.lines_read += 1;
        line
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!(
                "--- log of `{}`\n{}{}",
                self.line,
                tail(&self.stdout()),
                tail(&self.stderr())
            );
        }
    }
}

/// Signals a process that the caller caused. One that is already gone is no error.
pub fn signal(pid: u32, which: Signal) {
    assert!(pid > 1, "{pid} is not the id of a child");
    let _ = nix::sys::signal::kill(Pid::from_raw(pid.cast_signed()), which);
}

/// Whether `pid` exists and is no zombie. Linux shows one as soon as the first thread has ended,
/// with an `l` for as long as other threads keep its files and locks open.
pub fn is_running(pid: u32) -> bool {
    let state = ps(pid, "stat=");
    !state.is_empty() && (!state.starts_with('Z') || state.contains('l'))
}

/// One column of `ps`; empty if there is no such process.
pub(crate) fn ps(pid: u32, column: &str) -> String {
    let output = Command::new("ps")
        .args(["-ww", "-o", column, "-p", &pid.to_string()])
        .output()
        .expect("ps runs");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}
