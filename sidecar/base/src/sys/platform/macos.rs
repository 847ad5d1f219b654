//! macOS.

#![allow(unsafe_code, reason = "nix does not wrap sysctl")]

use std::io;
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use nix::libc::{CTL_KERN, KERN_PROC, KERN_PROC_PID, sysctl, sysctlbyname};
use nix::time::ClockId;

use super::{ProcessEntry, parse_macos_boot_session, parse_macos_kinfo};

pub(crate) const CLOCK_THAT_COUNTS_SUSPEND: ClockId = ClockId::CLOCK_MONOTONIC;
/// `setrlimit` refuses more than `OPEN_MAX`, whatever the hard limit says.
pub(crate) const OPEN_FILES_MAX: u64 = 10_240;

pub fn pid_namespace() -> Option<String> {
    None
}

pub fn boot_id() -> Option<String> {
    let mut value = [0u8; 64];
    let mut length = value.len();
    let name = c"kern.bootsessionuuid".as_ptr();
    // SAFETY: the name ends in a NUL, and the kernel writes at most `length` bytes to `value`.
    let status =
        unsafe { sysctlbyname(name, value.as_mut_ptr().cast(), &mut length, null_mut(), 0) };
    parse_macos_boot_session(value.get(..length).filter(|_| status == 0)?)
}

pub fn process_entry(pid: u32) -> Option<ProcessEntry> {
    let mut name = [CTL_KERN, KERN_PROC, KERN_PROC_PID, pid.try_into().ok()?];
    let mut info = [0u8; 1024];
    let mut length = info.len();
    // SAFETY: `name` has four parts, and the kernel writes at most `length` bytes to `info`.
    let status = unsafe {
        sysctl(name.as_mut_ptr(), 4, info.as_mut_ptr().cast(), &mut length, null_mut(), 0)
    };
    // An absent pid gives a length of zero.
    parse_macos_kinfo(info.get(..length).filter(|_| status == 0)?)
}

/// The arguments, joined by one space.
pub fn command_line(pid: u32) -> Option<String> {
    let output = Command::new("/bin/ps")
        .args(["-ww", "-o", "command=", "-p", &pid.to_string()])
        // In the C locale `ps` would escape the non-ASCII characters of a database's path.
        .env("LC_ALL", "en_US.UTF-8")
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn tune_allocator() {}

pub fn release_free_memory() {}

pub(crate) fn other_fatal_signals() -> impl Iterator<Item = i32> {
    [nix::libc::SIGEMT].into_iter()
}

/// Orphans always go to `launchd`, which collects them.
pub(crate) fn adopt_orphans() {}

pub(crate) fn zombie_child() -> Option<u32> {
    None
}

pub(crate) fn end_with_parent() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn grant_read_write(_: &Path, _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
