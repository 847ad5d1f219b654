//! One program with its own database and replica, and the ways to measure it.

use std::fs::{self, File};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use testkit::{
    App, Backend, Cmd, Kind, PATIENCE, Proxy, Replicator, Sandbox, Tool, Traffic, Usage,
};
use testkit::{assert_same_bytes, sqlite};

use super::Effort;

pub const TOOLS: [Tool; 2] = [Tool::Ours, Tool::Litestream];
pub const MB: u64 = 1_000_000;
pub const FAR: Duration = Duration::from_millis(50);
/// Compaction falls due at whole multiples of its interval, so a shorter one could strike in mid-run.
pub const NO_COMPACTION: &str = "levels: [{interval: 876000h}]";

/// Litestream's replica does not survive the application's checkpoints, so neither side has them.
const PRAGMAS: &str = "PRAGMA wal_autocheckpoint = 0; PRAGMA cache_size = -200000";

pub struct Rig {
    pub tool: Tool,
    pub app: App,
    /// Through the proxy, for a bucket.
    pub replica: Backend,
    direct: Backend,
    proxy: Option<Proxy>,
    pub sandbox: Sandbox,
}

impl Rig {
    /// The same rows for either program, in a database of `bytes` with an empty WAL.
    pub fn new(tool: Tool, kind: Kind, bytes: u64) -> Self {
        let sandbox = Sandbox::new();
        let direct = sandbox.backend(kind);
        let (proxy, replica) = if kind == Kind::Folder {
            (None, direct.clone())
        } else {
            let (proxy, replica) = direct.proxied();
            (Some(proxy), replica)
        };
        let app = filled(&sandbox.path("app.db"), bytes);
        Self { tool, app, replica, direct, proxy, sandbox }
    }

    pub fn both(kind: Kind, bytes: u64) -> [Self; 2] {
        TOOLS.map(|tool| Self::new(tool, kind, bytes))
    }

    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("a bucket")
    }

    pub fn spawn(&self, settings: &str) -> Replicator {
        self.sandbox.spawn_replicate(self.tool, &self.app.path, &self.replica, settings)
    }

    /// Returns at its first acknowledgement.
    pub fn start(&self, settings: &str) -> Replicator {
        let replicator = self.spawn(settings);
        spin_until(|| replicator.try_ack(PATIENCE.as_secs()).is_ok());
        replicator
    }

    /// One commit, then the cost of its acknowledgement.
    pub fn sync(&mut self, replicator: &Replicator) -> Cost {
        self.app.commit();
        self.take_traffic();
        let before = usage(replicator.pid());
        let seconds = timed(|| replicator.ack());
        let after = usage(replicator.pid());
        Cost {
            seconds,
            usage: Usage { cpu: after.cpu - before.cpu, ..after },
            traffic: self.take_traffic(),
            stdout: String::new(),
        }
    }

    /// `replicate -once`.
    pub fn upload(&self) -> Cost {
        self.cost(
            self.sandbox.tool(self.tool, ["replicate", "-once", "app.db", &self.replica.url()]),
        )
    }

    /// A restore as a user would run it, checked afterwards.
    pub fn restore(&self) -> Cost {
        let output = Path::new("restored.db");
        let cost = self.cost(self.sandbox.restore_command(self.tool, &self.replica, output, &[]));
        check(self.tool, &self.app.path, &self.sandbox.path("restored.db"));
        cost
    }

    /// Ends a run: the last commits are acknowledged, and a restore has them.
    pub fn finish(&self, mut replicator: Replicator) {
        replicator.ack();
        replicator.kill();
        check(self.tool, &self.app.path, &self.sandbox.restore(self.tool, &self.direct, &[]));
    }

    pub fn cost(&self, command: Cmd) -> Cost {
        self.take_traffic();
        let cost = Cost::of(command);
        Cost { traffic: self.take_traffic(), ..cost }
    }

    fn take_traffic(&self) -> Traffic {
        self.proxy.as_ref().map(Proxy::take_traffic).unwrap_or_default()
    }
}

pub struct Cost {
    pub seconds: f64,
    pub usage: Usage,
    pub traffic: Traffic,
    pub stdout: String,
}

impl Cost {
    /// Of a command that must succeed. Its time can be up to 2 ms too long.
    pub fn of(command: Cmd) -> Self {
        let start = Instant::now();
        let mut child = command.spawn();
        child.close_stdin();
        let usage = Usage::until_exit(child.pid());
        let seconds = start.elapsed().as_secs_f64();
        let stdout = child.wait().assert_ok().stdout.clone();
        Self { seconds, usage, traffic: Traffic::default(), stdout }
    }

    pub fn cpu(&self) -> f64 {
        self.usage.cpu.as_secs_f64()
    }

    pub fn peak(&self) -> f64 {
        self.usage.peak_bytes as f64
    }

    pub fn requests(&self) -> f64 {
        self.traffic.requests.len() as f64
    }

    pub fn bytes(&self) -> f64 {
        self.traffic.bytes() as f64
    }
}

pub fn filled(db: &Path, bytes: u64) -> App {
    let mut app = App::open_with(db, PRAGMAS).seeded(1);
    while app.size() < bytes {
        app.grow_to(bytes.min(app.size() + 100 * MB));
        app.checkpoint("TRUNCATE");
    }
    app
}

/// Compares a restore with its source, and removes it. A fault of Litestream's is only reported.
pub fn check(tool: Tool, source: &Path, restored: &Path) {
    if tool == Tool::Ours {
        assert_same_bytes(source, restored);
    } else {
        // It writes to tables of its own at any time, so only the application's rows can be compared.
        let records = |db| sqlite::query(db, "SELECT * FROM records");
        if !catch_unwind(AssertUnwindSafe(|| records(source) == records(restored))).unwrap_or(false)
        {
            println!(
                "| In the next measure, a restore by Litestream had the wrong rows | | | | | | |"
            );
        }
    }
    fs::remove_file(restored).expect("the restored file");
}

/// `rounds` samples of each program, which take turns at going first. `sample` gets 0 for ours.
pub fn interleaved<T>(rounds: usize, mut sample: impl FnMut(usize) -> T) -> [Vec<T>; 2] {
    let mut samples = [Vec::new(), Vec::new()];
    for side in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        samples[side].push(sample(side));
    }
    samples
}

/// How long a load lasts. Both programs compact at whole multiples of 30 s, so a full run waits for
/// one to pass and ends after the next: it holds one compaction, of nearly all that it wrote.
pub fn begin_load(effort: Effort) -> Duration {
    if let Effort::Full = effort {
        let now = UNIX_EPOCH.elapsed().expect("a clock that is set").as_millis() as u64;
        sleep(Duration::from_millis(30_000 - (now - 3000) % 30_000));
    }
    Duration::from_secs(effort.pick(1, 10, 30))
}

pub fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Unlike a test's wait, this does not back off, which would add to the time.
#[track_caller]
pub fn spin_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?}");
        sleep(Duration::from_micros(300));
    }
}

pub fn usage(pid: u32) -> Usage {
    Usage::of(pid).expect("the process still runs")
}

/// The floor on a folder: the time to put `bytes` durably into a new file.
pub fn durable_write(sandbox: &Sandbox, bytes: u64) -> f64 {
    let (path, content) = (sandbox.fresh_path(".floor"), vec![1; bytes.min(MB) as usize]);
    let seconds = timed(|| {
        let mut file = File::create(&path)?;
        for written in (0..bytes).step_by(content.len()) {
            file.write_all(&content[..(bytes - written).min(MB) as usize])?;
        }
        file.sync_all()?;
        File::open(sandbox.dir())?.sync_all()
    });
    fs::remove_file(path).expect("the file was written");
    seconds
}

/// One bare request to S3 for a key. `options` are words for the shell.
pub fn curl(sandbox: &Sandbox, store: &Backend, options: &str, key: &str) -> Cost {
    let url = format!("{}/{}/{}/{key}", store.endpoint(), store.bucket, store.prefix);
    let curl = r#"exec curl -fsS --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 \
        -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" -H x-amz-content-sha256:UNSIGNED-PAYLOAD"#;
    Cost::of(sandbox.command("sh").args(["-c", &format!("{curl} {options} {url}")]).on(store))
}
