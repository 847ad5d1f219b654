//! The real process table.

use std::sync::Arc;
use std::{env, fs};

use base::sys::{platform, process};
use datastore::holder::Process;

use super::{Me, ProcessTable, Running, SharedProcessTable};

/// Names a file that holds the hostname, so that a test can rename a machine without being root.
pub const HOSTNAME_FILE_VAR: &str = "SWAMP_SIDECAR_HOSTNAME_FILE";

pub struct System {
    me: Me,
}

impl System {
    pub fn shared() -> SharedProcessTable {
        let pid = std::process::id();
        let host = match platform::pid_namespace() {
            Some(namespace) => format!("{}#{namespace}", hostname()),
            None => hostname(),
        };
        let start_time = platform::process_entry(pid).map(|entry| entry.start_time);
        let user = ["USER", "USERNAME"]
            .into_iter()
            .find_map(|name| env::var(name).ok().filter(|user| !user.is_empty()))
            .unwrap_or_else(|| "unknown".into());
        let process = Process { host, boot_id: platform::boot_id(), start_time };
        Arc::new(Self { me: Me { pid, uid: process::user_id(), user, process } })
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
        match platform::process_entry(pid) {
            Some(entry) => {
                (!entry.zombie).then_some(Running { start_time: Some(entry.start_time) })
            }
            None => process::exists(pid).then(Running::default),
        }
    }

    fn command_line(&self, pid: u32) -> Option<String> {
        platform::command_line(pid)
    }
}

fn hostname() -> String {
    let name = match env::var_os(HOSTNAME_FILE_VAR) {
        Some(file) => fs::read_to_string(file).ok(),
        None => process::hostname(),
    };
    name.map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| "unknown".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_knows_this_process_and_no_impossible_one() {
        let table = System::shared();
        let me = table.me();
        assert!(me.process.start_time.is_some() && me.process.boot_id.is_some());
        assert_eq!(table.running(me.pid).unwrap().start_time, me.process.start_time);
        assert_eq!((table.running(0), table.running(u32::MAX)), (None, None));
    }
}
