//! Linux.

use std::fs;

use nix::time::ClockId;

use super::{ProcessEntry, parse_linux_stat};

pub(crate) const CLOCK_THAT_COUNTS_SUSPEND: ClockId = ClockId::CLOCK_BOOTTIME;
pub(crate) const OPEN_FILES_MAX: u64 = 1 << 20;

pub fn pid_namespace() -> Option<String> {
    fs::read_link("/proc/self/ns/pid").ok()?.into_os_string().into_string().ok()
}

pub fn boot_id() -> Option<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("boot-id:{}", id.trim()))
}

pub fn process_entry(pid: u32) -> Option<ProcessEntry> {
    parse_linux_stat(&read_proc(pid, "stat")?)
}

/// The arguments, joined by one space.
pub fn command_line(pid: u32) -> Option<String> {
    Some(read_proc(pid, "cmdline")?.trim_end_matches('\0').replace('\0', " "))
}

fn read_proc(pid: u32, file: &str) -> Option<String> {
    // A `/proc` that was mounted in another pid namespace numbers its processes differently.
    let shown_as: u32 = fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()?;
    if shown_as != std::process::id() {
        return None;
    }
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Keeps glibc from holding on to the memory of a finished upload. Call it before any thread starts.
///
/// By default glibc keeps a heap for each thread, and once a large buffer has been freed it serves
/// those from the heaps too. Our work moves between threads, so each heap would grow to the peak.
#[allow(unsafe_code, reason = "no safe binding has this call")]
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    {
        use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
        // A batch of pages stays in the heap, where it is reused with no page faults.
        for (setting, value) in
            [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 2 << 20), (M_TRIM_THRESHOLD, 8 << 20)]
        {
            // SAFETY: it takes two integers.
            unsafe { mallopt(setting, value) };
        }
    }
}
