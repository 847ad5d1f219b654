//! Linux.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::Signal;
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

/// Gives back the heap's free memory, which one small block above it is enough to hold on to.
#[allow(unsafe_code, reason = "no safe binding has this call")]
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer.
    let _ = unsafe { nix::libc::malloc_trim(0) };
}

/// The signals that kill by default, beyond those of POSIX.
pub(crate) fn other_fatal_signals() -> impl Iterator<Item = i32> {
    [libc::SIGPWR, libc::SIGSTKFLT].into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// Makes orphaned descendants children of this process. A container's PID 1 may never collect them.
pub(crate) fn adopt_orphans() {
    let _ = prctl::set_child_subreaper(true);
}

/// Has the kernel kill this process when the thread that spawned it ends.
pub(crate) fn end_with_parent() -> io::Result<()> {
    Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
}

/// A child that has exited. Its status is not collected.
#[allow(unsafe_code, reason = "nix's `waitid` fails for a child that a real-time signal ended")]
pub(crate) fn zombie_child() -> Option<u32> {
    // SAFETY: all zeros is a valid `siginfo_t`, and its pid stays zero if no child has exited.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        info.si_pid()
    };
    u32::try_from(pid).ok().filter(|&pid| pid > 0)
}

/// Adds a user to a file's POSIX access control list.
#[allow(unsafe_code, reason = "nix does not wrap extended attributes")]
pub(crate) fn grant_read_write(path: &Path, uid: u32) -> io::Result<()> {
    // The attribute is a version, then sorted entries of a tag, permissions and an id.
    const VERSION: [u8; 4] = 2u32.to_le_bytes();
    let [owner, user, group, mask, other] = [0x01u16, 0x02, 0x04, 0x10, 0x20];
    let (name, mode) = (c"system.posix_acl_access", path.symlink_metadata()?.mode() as u16);
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    let mut old = [0u8; 4096];
    // SAFETY: both strings end in a NUL, and the kernel writes at most `old.len()` bytes.
    let length = unsafe {
        libc::lgetxattr(path.as_ptr(), name.as_ptr(), old.as_mut_ptr().cast(), old.len())
    };
    let from_mode = [(owner, mode >> 6), (group, mode >> 3), (other, mode)];
    let mut entries = BTreeMap::from(from_mode.map(|(tag, bits)| ((tag, u32::MAX), bits & 7)));
    let old = old.get(4..length.max(0) as usize).unwrap_or_default();
    for &[t0, t1, p0, p1, id @ ..] in old.as_chunks::<8>().0 {
        let key = (u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id));
        entries.insert(key, u16::from_le_bytes([p0, p1]));
    }
    entries.extend([((user, uid), 6), ((mask, u32::MAX), 6)]);
    let mut new = VERSION.to_vec();
    for ((tag, id), bits) in entries {
        new.extend([&tag.to_le_bytes()[..], &bits.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    // SAFETY: both strings end in a NUL, and the kernel reads `new.len()` bytes.
    let status =
        unsafe { libc::lsetxattr(path.as_ptr(), name.as_ptr(), new.as_ptr().cast(), new.len(), 0) };
    Ok(Errno::result(status).map(drop)?)
}
