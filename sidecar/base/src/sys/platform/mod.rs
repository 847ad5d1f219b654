//! All that differs between Linux and macOS. Each has a file with the same functions.
//!
//! The parsers of both are here, so that their tests run on either.

#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(not(target_os = "macos"), path = "linux.rs")]
mod current;

pub use current::*;

/// A row of the kernel's process table.
#[derive(Debug, PartialEq, Eq)]
pub struct ProcessEntry {
    pub zombie: bool,
    /// In swamp's notation. With the pid, it names one process for the whole boot.
    pub start_time: String,
}

/// Reads `/proc/<pid>/stat`. The program's name, in brackets, may itself hold brackets and spaces.
#[cfg(any(test, not(target_os = "macos")))]
fn parse_linux_stat(stat: &str) -> Option<ProcessEntry> {
    let mut fields = stat.rsplit_once(')')?.1.split_ascii_whitespace();
    let zombie = matches!(fields.next()?, "Z" | "X");
    let ticks: u64 = fields.nth(18)?.parse().ok()?;
    Some(ProcessEntry { zombie, start_time: format!("linux-ticks:{ticks}") })
}

/// Reads a 64-bit `struct kinfo_proc`: `p_starttime` is at byte 0, and `p_stat` at byte 36.
#[cfg(any(test, target_os = "macos"))]
fn parse_macos_kinfo(info: &[u8]) -> Option<ProcessEntry> {
    const SZOMB: u8 = 5;
    let seconds = i64::from_le_bytes(*info.first_chunk()?);
    let micros = i32::from_le_bytes(*info.get(8..)?.first_chunk()?);
    let start = seconds.checked_mul(1_000_000)?.checked_add(micros.into())?;
    Some(ProcessEntry { zombie: *info.get(36)? == SZOMB, start_time: format!("darwin-us:{start}") })
}

/// Reads the value of `kern.bootsessionuuid`, which ends in a NUL.
#[cfg(any(test, target_os = "macos"))]
fn parse_macos_boot_session(value: &[u8]) -> Option<String> {
    let id = std::ffi::CStr::from_bytes_until_nul(value).ok()?.to_str().ok()?.trim();
    (!id.is_empty()).then(|| format!("boot-session:{id}"))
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
            let expected = ProcessEntry { zombie, start_time: start_time() };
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
            let expected = ProcessEntry { zombie, start_time: "darwin-us:1793188800004321".into() };
            assert_eq!(parse_macos_kinfo(&info), Some(expected));
        }
        assert_eq!(parse_macos_kinfo(&[]), None);
        assert_eq!(
            parse_macos_boot_session(b"6F1C2A9E-0B7D-4C55-9A31-2E8D7C4B1F00\0").as_deref(),
            Some("boot-session:6F1C2A9E-0B7D-4C55-9A31-2E8D7C4B1F00")
        );
        assert_eq!(parse_macos_boot_session(b"\0"), None);
    }
}
