//! What a process costs, as Linux counts it.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Of all its threads, past and present.
    pub cpu: Duration,
    /// The most resident memory so far.
    pub peak_bytes: u64,
    pub resident_bytes: u64,
    pub descriptors: usize,
    pub threads: u64,
}

impl Usage {
    /// `None` once the process has ended.
    pub fn of(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let number = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name))?;
            value.split_whitespace().next()?.parse::<u64>().ok()
        };
        Some(Self {
            peak_bytes: number("VmHWM:")? * 1024,
            resident_bytes: number("VmRSS:")? * 1024,
            threads: number("Threads:")?,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count(),
            cpu: cpu_time(pid)?,
        })
    }

    /// Watches a child that nobody has waited for until it ends, which it notices within 2 ms.
    ///
    /// The kernel's own figure for a child's peak is no use: it starts at the parent's.
    pub fn until_exit(pid: u32) -> Self {
        let mut last = Self::default();
        while let Some(usage) = Self::of(pid) {
            last = usage;
            sleep(Duration::from_millis(2));
        }
        Self { cpu: cpu_time(pid).unwrap_or(last.cpu), ..last }
    }
}

fn cpu_time(pid: u32) -> Option<Duration> {
    clock_getcpuclockid(Pid::from_raw(pid.cast_signed()))
        .and_then(|clock| clock.now())
        .ok()
        .map(Duration::from)
}
