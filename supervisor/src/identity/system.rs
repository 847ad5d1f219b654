//! The real process table. All that differs between Linux and macOS is here.

use std::sync::Arc;
use std::{env, fs};

use datastore::holder::Process;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, geteuid, gethostname};

#[cfg(not(target_os = "macos"))]
use self::linux as kernel;
#[cfg(target_os = "macos")]
use self::macos as kernel;
use super::{Me, ProcessTable, Running, SharedProcessTable};

/// Names a file that holds the hostname, so that a test can rename a machine without being root.
pub const HOSTNAME_FILE_VAR: &str = "SWAMP_SIDECAR_HOSTNAME_FILE";

pub struct System {
    me: Me,
}

impl System {
    pub fn shared() -> SharedProcessTable {
        let pid = std::process::id();
        let host = match kernel::namespace() {
            Some(namespace) => format!("{}#{namespace}", hostname()),
            None => hostname(),
        };
        let start_time = kernel::entry(pid).map(|entry| entry.start_time);
        let user = ["USER", "USERNAME"]
            .into_iter()
            .find_map(|name| env::var(name).ok().filter(|user| !user.is_empty()))
            .unwrap_or_else(|| "unknown".into());
        let process = Process { host, boot_id: kernel::boot_id(), start_time };
        Arc::new(Self { me: Me { pid, uid: geteuid().as_raw(), user, process } })
    }
}

impl ProcessTable for System {
    fn hostname(&self) -> String {
        hostname()
    }

    fn me(&self) -> &Me {
        &self.me
    }

    fn running(&self, pid: u32) -> Option<Running> {
        let target = Pid::from_raw(i32::try_from(pid).ok().filter(|&pid| pid > 0)?);
        match kernel::entry(pid) {
            Some(entry) => {
                (!entry.zombie).then_some(Running { start_time: Some(entry.start_time) })
            }
            None => (kill(target, None) != Err(Errno::ESRCH)).then(Running::default),
        }
    }

    fn command_line(&self, pid: u32) -> Option<String> {
        kernel::command_line(pid)
    }
}

fn hostname() -> String {
    let name = match env::var_os(HOSTNAME_FILE_VAR) {
        Some(file) => fs::read_to_string(file).ok(),
        None => gethostname().ok().map(|name| name.to_string_lossy().into_owned()),
    };
    name.map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| "unknown".into())
}

#[derive(Debug, PartialEq, Eq)]
struct Entry {
    zombie: bool,
    start_time: String,
}

/// Reads `/proc/<pid>/stat`. The program's name, in brackets, may itself hold brackets and spaces.
#[cfg(any(test, not(target_os = "macos")))]
fn parse_linux_stat(stat: &str) -> Option<Entry> {
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    let state = fields.next()?;
    let ticks: u64 = fields.nth(18)?.parse().ok()?;
    Some(Entry { zombie: matches!(state, "Z" | "X"), start_time: format!("linux-ticks:{ticks}") })
}

/// Reads a 64-bit `struct kinfo_proc`: `p_starttime` is at byte 0, and `p_stat` at byte 36.
#[cfg(any(test, target_os = "macos"))]
fn parse_macos_kinfo(info: &[u8]) -> Option<Entry> {
    const SZOMB: u8 = 5;
    let seconds = i64::from_le_bytes(*info.first_chunk()?);
    let micros = i32::from_le_bytes(*info.get(8..)?.first_chunk()?);
    let start = seconds.checked_mul(1_000_000)?.checked_add(micros.into())?;
    Some(Entry { zombie: *info.get(36)? == SZOMB, start_time: format!("darwin-us:{start}") })
}

/// Reads the value of `kern.bootsessionuuid`, which ends in a NUL.
#[cfg(any(test, target_os = "macos"))]
fn parse_macos_boot_session(value: &[u8]) -> Option<String> {
    let id = std::ffi::CStr::from_bytes_until_nul(value).ok()?.to_str().ok()?.trim();
    (!id.is_empty()).then(|| format!("boot-session:{id}"))
}

#[cfg(not(target_os = "macos"))]
mod linux {
    use std::fs;

    use super::{Entry, parse_linux_stat};

    pub fn namespace() -> Option<String> {
        fs::read_link("/proc/self/ns/pid").ok()?.into_os_string().into_string().ok()
    }

    pub fn boot_id() -> Option<String> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(format!("boot-id:{}", id.trim()))
    }

    pub fn entry(pid: u32) -> Option<Entry> {
        parse_linux_stat(&read(pid, "stat")?)
    }

    pub fn command_line(pid: u32) -> Option<String> {
        Some(read(pid, "cmdline")?.trim_end_matches('\0').replace('\0', " "))
    }

    /// A `/proc` that belongs to another pid namespace shows strangers under our pids.
    fn read(pid: u32, file: &str) -> Option<String> {
        let shown_as: u32 = fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()?;
        if shown_as != std::process::id() {
            return None;
        }
        let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

#[cfg(target_os = "macos")]
#[allow(unsafe_code, reason = "nix does not wrap sysctl")]
mod macos {
    use std::process::Command;
    use std::ptr::null_mut;

    use nix::libc::{CTL_KERN, KERN_PROC, KERN_PROC_PID, sysctl, sysctlbyname};

    use super::{Entry, parse_macos_boot_session, parse_macos_kinfo};

    pub fn namespace() -> Option<String> {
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

    /// An absent pid gives a length of zero.
    pub fn entry(pid: u32) -> Option<Entry> {
        let mut name = [CTL_KERN, KERN_PROC, KERN_PROC_PID, pid.try_into().ok()?];
        let mut info = [0u8; 1024];
        let mut length = info.len();
        // SAFETY: `name` has four parts, and the kernel writes at most `length` bytes to `info`.
        let status = unsafe {
            sysctl(name.as_mut_ptr(), 4, info.as_mut_ptr().cast(), &mut length, null_mut(), 0)
        };
        parse_macos_kinfo(info.get(..length).filter(|_| status == 0)?)
    }

    /// In the C locale `ps` would escape the non-ASCII characters of a database's path.
    pub fn command_line(pid: u32) -> Option<String> {
        let output = Command::new("/bin/ps")
            .args(["-ww", "-o", "command=", "-p", &pid.to_string()])
            .env("LC_ALL", "en_US.UTF-8")
            .output()
            .ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linux_name_cannot_forge_the_fields_after_it() {
        let stat = |state| {
            format!(
                "41 (a) Z (b) {state} 1 41 41 0 -1 4194304 9 0 0 0 0 0 0 0 20 0 1 0 912345 77 3"
            )
        };
        let start_time = || "linux-ticks:912345".to_owned();
        for (state, zombie) in [("S", false), ("T", false), ("Z", true), ("X", true)] {
            let expected = Entry { zombie, start_time: start_time() };
            assert_eq!(parse_linux_stat(&stat(state)), Some(expected));
        }
        assert_eq!(parse_linux_stat("41 (a) S 1 41"), None);
    }

    #[test]
    fn the_formats_of_macos() {
        let mut info = [0xee; 648];
        info[..8].copy_from_slice(&1_793_188_800_i64.to_le_bytes());
        info[8..12].copy_from_slice(&4_321_i32.to_le_bytes());
        for (state, zombie) in [(2, false), (5, true)] {
            info[36] = state;
            let expected = Entry { zombie, start_time: "darwin-us:1793188800004321".into() };
            assert_eq!(parse_macos_kinfo(&info), Some(expected));
        }
        assert_eq!(parse_macos_kinfo(&[]), None);
        assert_eq!(
            parse_macos_boot_session(b"6F1C2A9E-0B7D-4C55-9A31-2E8D7C4B1F00\0").as_deref(),
            Some("boot-session:6F1C2A9E-0B7D-4C55-9A31-2E8D7C4B1F00")
        );
        assert_eq!(parse_macos_boot_session(b"\0"), None);
    }

    #[test]
    fn the_table_knows_this_process_and_no_impossible_one() {
        let table = System::shared();
        let me = table.me();
        assert!(me.process.start_time.is_some() && me.process.boot_id.is_some());
        assert_eq!(table.running(me.pid).unwrap().start_time, me.process.start_time);
        assert_eq!((table.running(0), table.running(u32::MAX)), (None, None));
    }
}
