//! Whether a recorded process ran on this kernel, and whether it still runs.

use datastore::holder::Process;

use super::Running;

/// Whether a pid in a record names a process in our own process table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Same,
    /// Another machine, or this one before a reboot.
    OtherBoot,
    /// A container that shares our boot id.
    OtherNamespace,
    /// One side has no boot id.
    Unknown,
}

pub fn kernel(recorded: &Process, local: &Process) -> Kernel {
    let (Some(recorded_boot), Some(local_boot)) = (&recorded.boot_id, &local.boot_id) else {
        return Kernel::Unknown;
    };
    if recorded_boot != local_boot {
        return Kernel::OtherBoot;
    }
    let same = match (namespace(recorded), namespace(local)) {
        // macOS has no namespaces. On Linux neither side could read its own, so only the name is left.
        (None, None) => local_boot.starts_with("boot-session:") || recorded.host == local.host,
        (recorded, local) => recorded == local,
    };
    if same { Kernel::Same } else { Kernel::OtherNamespace }
}

pub fn namespace(process: &Process) -> Option<&str> {
    process.host.rsplit_once('#').map(|(_, namespace)| namespace)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    Gone,
    Unknown,
}

/// Judges a lease holder, given what runs under its pid here.
///
/// VMs cloned from one memory image share a boot id and a namespace, so a record under another
/// hostname is judged only when `ours` says that this checkout's writer record names it too.
pub fn liveness(
    recorded: Option<&Process>,
    local: &Process,
    ours: bool,
    running: Option<&Running>,
) -> Liveness {
    let Some(recorded) = recorded else { return Liveness::Unknown };
    if kernel(recorded, local) != Kernel::Same || (recorded.host != local.host && !ours) {
        return Liveness::Unknown;
    }
    match (running.map(|running| &running.start_time), &recorded.start_time) {
        (None, _) => Liveness::Gone,
        (Some(Some(found)), Some(recorded)) if found != recorded => Liveness::Gone,
        _ => Liveness::Alive,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn process(host: &str, boot: Option<&str>, start: Option<&str>) -> Process {
        Process {
            host: host.into(),
            boot_id: boot.map(Into::into),
            start_time: start.map(Into::into),
        }
    }

    #[test]
    fn the_same_kernel_table() {
        let (linux, other, mac) = (Some("boot-id:a"), Some("boot-id:b"), Some("boot-session:A"));
        for (recorded, recorded_boot, local, local_boot, expected) in [
            ("box#pid:[1]", other, "box#pid:[1]", linux, Kernel::OtherBoot),
            ("old#pid:[1]", linux, "new#pid:[1]", linux, Kernel::Same),
            ("a#b#pid:[1]", linux, "new#pid:[1]", linux, Kernel::Same),
            ("box#pid:[2]", linux, "box#pid:[1]", linux, Kernel::OtherNamespace),
            ("box", linux, "box#pid:[1]", linux, Kernel::OtherNamespace),
            ("box", linux, "box", linux, Kernel::Same),
            ("old", linux, "new", linux, Kernel::OtherNamespace),
            ("old.local", mac, "new.lan", mac, Kernel::Same),
            ("box#pid:[1]", None, "box#pid:[1]", linux, Kernel::Unknown),
            ("box", mac, "box", None, Kernel::Unknown),
        ] {
            let found =
                kernel(&process(recorded, recorded_boot, None), &process(local, local_boot, None));
            assert_eq!(found, expected, "{recorded} against {local}");
        }
    }

    #[test]
    fn the_liveness_table() {
        use Liveness::{Alive, Gone, Unknown};
        let local = process("new#pid:[1]", Some("boot-id:a"), Some("9"));
        let holder = |host| process(host, Some("boot-id:a"), Some("5"));
        let started = |at: Option<&str>| Some(Running { start_time: at.map(Into::into) });
        for (host, ours, running, expected) in [
            ("new#pid:[1]", false, None, Gone),
            ("new#pid:[1]", false, started(Some("6")), Gone),
            ("new#pid:[1]", false, started(Some("5")), Alive),
            ("new#pid:[1]", false, started(None), Alive),
            ("old#pid:[1]", false, None, Unknown),
            ("old#pid:[1]", true, None, Gone),
            ("old#pid:[1]", true, started(Some("5")), Alive),
            ("new#pid:[2]", true, None, Unknown),
        ] {
            let found = liveness(Some(&holder(host)), &local, ours, running.as_ref());
            assert_eq!(found, expected, "{host}, ours: {ours}, {running:?}");
        }
        assert_eq!(liveness(None, &local, true, None), Unknown);
    }

    fn any_process() -> impl Strategy<Value = Process> {
        let maybe = proptest::option::of;
        ("[ab](#pid:[12])?", maybe("boot-(id|session):[12]"), maybe("[12]"))
            .prop_map(|(host, boot_id, start_time)| Process { host, boot_id, start_time })
    }

    proptest! {
        #[test]
        fn a_running_holder_is_never_gone(holder in any_process(), local in any_process(), ours: bool) {
            let running = Running { start_time: holder.start_time.clone() };
            prop_assert_ne!(liveness(Some(&holder), &local, ours, Some(&running)), Liveness::Gone);
        }

        #[test]
        fn our_process_table_says_nothing_of_another(holder in any_process(), local in any_process(), ours: bool) {
            if holder.boot_id != local.boot_id || namespace(&holder) != namespace(&local) {
                prop_assert_eq!(liveness(Some(&holder), &local, ours, None), Liveness::Unknown);
            }
        }
    }
}
