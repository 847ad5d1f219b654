//! A command with a clean environment, captured output and a deadline.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::group::Group;
use crate::{Backend, Daemon, PATIENCE, Signal, peers, signal};

#[must_use = "nothing happens until `run`, `ok` or `spawn`"]
pub struct Cmd {
    command: Command,
    capture: Capture,
    input: Option<Vec<u8>>,
    deadline: Duration,
}

impl Cmd {
    pub(crate) fn new(group: &Group, program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", peers::search_path())
            .current_dir(group.dir())
            .process_group(group.id());
        Self { command, capture: Capture::new(group.dir()), input: None, deadline: PATIENCE }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn envs(
        mut self,
        pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        self.command.envs(pairs);
        self
    }

    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.command.env_remove(name);
        self
    }

    /// Gives the command what it needs to reach `backend`: its credentials, and for GCS its address.
    pub fn on(self, backend: &Backend) -> Self {
        self.envs(backend.env())
    }

    pub fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// The whole of the input for `run`. Without it the input is empty.
    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = Some(input.into());
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// The prepared command, for a caller that needs its own pipes or process group.
    pub fn into_std(self) -> Command {
        self.command
    }

    /// Runs to the end, whatever the exit status.
    #[track_caller]
    pub fn run(mut self) -> Output {
        let input = self.input.take();
        let stdin = if input.is_some() { Stdio::piped() } else { Stdio::null() };
        let start = Instant::now();
        let mut child = self.start(stdin);
        let (pid, deadline) = (child.id(), self.deadline);
        if let (Some(mut pipe), Some(input)) = (child.stdin.take(), input) {
            thread::spawn(move || pipe.write_all(&input));
        }
        let (finished, watch) = mpsc::channel::<()>();
        let watchdog = thread::spawn(move || {
            let late = watch.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout);
            if late {
                signal(pid, Signal::SIGKILL);
            }
            late
        });
        let status = child.wait().expect("the command's status");
        let elapsed = start.elapsed();
        drop(finished);
        let output = self.capture.output(self.line(), status, elapsed);
        assert!(
            !watchdog.join().expect("the watchdog"),
            "still running after {deadline:?}: {output}"
        );
        output
    }

    /// Runs to the end, and insists on exit status 0.
    #[track_caller]
    pub fn ok(self) -> Output {
        let output = self.run();
        output.assert_ok();
        output
    }

    /// Starts it in the background, with a pipe as its input.
    #[track_caller]
    pub fn spawn(mut self) -> Daemon {
        let child = self.start(Stdio::piped());
        Daemon::new(child, self.line(), self.capture)
    }

    #[track_caller]
    fn start(&mut self, stdin: Stdio) -> std::process::Child {
        let create = |path| File::create(path).expect("a file for the command's output");
        self.command
            .stdin(stdin)
            .stdout(create(&self.capture.stdout))
            .stderr(create(&self.capture.stderr));
        match self.command.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start {}: {error}", self.line()),
        }
    }

    fn line(&self) -> String {
        let words = [self.command.get_program()].into_iter().chain(self.command.get_args());
        words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
    }
}

/// Output goes to files: a pipe would fill up, or be held open by a detached grandchild.
pub(crate) struct Capture {
    pub(crate) stdout: PathBuf,
    pub(crate) stderr: PathBuf,
}

impl Capture {
    fn new(dir: &Path) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Self {
            stdout: dir.join(format!("{number}.out")),
            stderr: dir.join(format!("{number}.err")),
        }
    }

    pub(crate) fn output(&self, line: String, status: ExitStatus, elapsed: Duration) -> Output {
        let stdout_bytes = fs::read(&self.stdout).unwrap_or_default();
        let stdout = String::from_utf8_lossy(&stdout_bytes).into_owned();
        Output { line, status, stdout, stdout_bytes, stderr: text(&self.stderr), elapsed }
    }
}

pub(crate) fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The end of a log, for a failure's message.
pub(crate) fn tail(log: &str) -> &str {
    &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..]
}

/// A finished command. Displaying it shows the command line, the status and both streams.
#[derive(Debug)]
pub struct Output {
    line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
    pub elapsed: Duration,
}

impl Output {
    /// `None` after death by a signal.
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    #[track_caller]
    pub fn assert_ok(&self) -> &Self {
        self.assert_code(0)
    }

    #[track_caller]
    pub fn assert_code(&self, code: i32) -> &Self {
        assert!(self.code() == Some(code), "expected exit status {code} from {self}");
        self
    }

    /// Insists on `words` in either stream.
    #[track_caller]
    pub fn assert_says(&self, words: &str) -> &Self {
        assert!(
            self.stderr.contains(words) || self.stdout.contains(words),
            "expected {words:?} from {self}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("expected JSON ({error}) from {self}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, status, stdout, stderr, .. } = self;
        write!(f, "`{line}` ({status})\n--- stdout\n{}\n--- stderr\n{}", tail(stdout), tail(stderr))
    }
}
