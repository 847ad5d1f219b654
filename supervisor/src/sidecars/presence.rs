//! `presence.json`, and whose sidecar it describes.

use std::fmt::{self, Display};
use std::fs;
use std::path::Path;

use base::{printable, sys};
use datastore::Fence;
use datastore::holder::Process;
use serde::{Deserialize, Serialize};

use super::Serve;
use super::arguments::after_private_root;
use crate::identity::rules::{Kernel, kernel, namespace};
use crate::identity::{Me, ProcessTable, Running};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Presence {
    pub supervisor_pid: u32,
    pub uid: Option<u32>,
    pub hostname: String,
    #[serde(
        default,
        deserialize_with = "Process::if_valid",
        skip_serializing_if = "Option::is_none"
    )]
    pub process: Option<Process>,
    pub lineage_fence: Fence,
    pub replica_path: String,
    /// Our sidecar gives its own pid. swamp's supervisor adds its child's once that has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub litestream_pid: Option<u32>,
    #[serde(
        default,
        deserialize_with = "Serve::if_valid",
        skip_serializing_if = "Option::is_none"
    )]
    pub owner: Option<Box<Serve>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// Absent or invalid.
    Missing,
    /// Not a regular file of ours. It is never opened.
    Foreign {
        uid: u32,
    },
    Valid(Presence),
}

impl Record {
    pub fn read(path: &Path, my_uid: u32) -> Self {
        let Ok(file) = fs::symlink_metadata(path) else { return Self::Missing };
        let uid = sys::fs::owner(&file);
        if !file.is_file() || uid != my_uid {
            return Self::Foreign { uid };
        }
        // As a target of a signal, 0 is our own process group and -1 is every process.
        let is_pid = |pid: u32| pid > 0 && i32::try_from(pid).is_ok();
        datastore::files::read_json::<Presence>(path)
            .filter(|found| is_pid(found.supervisor_pid) && found.litestream_pid.is_none_or(is_pid))
            .map_or(Self::Missing, Self::Valid)
    }
}

/// Whether the process in a presence record may be reused and signalled, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Ours(Proof),
    Other(Stranger),
    /// The record names no running sidecar. One that is starting may be about to replace it.
    Unverified(Doubt),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Identity,
    Hostname,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stranger {
    File { uid: u32 },
    User { uid: Option<u32> },
    Container { namespace: Option<String> },
    Boot,
    Hostname,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    NoRecord,
    NotRunning,
    StartTime,
    CommandLine,
}

/// What this machine knows of the process that a record names.
pub struct Evidence<'a> {
    pub me: &'a Me,
    pub hostname: String,
    /// What runs under the record's `supervisorPid`.
    pub running: Option<Running>,
    pub command_line: Option<String>,
}

impl<'a> Evidence<'a> {
    pub fn gather(table: &'a dyn ProcessTable, record: &Record) -> Self {
        let pid = match record {
            Record::Valid(presence) => Some(presence.supervisor_pid),
            _ => None,
        };
        Self {
            me: table.me(),
            hostname: table.hostname(),
            running: pid.and_then(|pid| table.running(pid)),
            command_line: pid.and_then(|pid| table.command_line(pid)),
        }
    }
}

pub fn owner(record: &Record, seen: &Evidence, db: &Path) -> Owner {
    let presence = match record {
        Record::Missing => return Owner::Unverified(Doubt::NoRecord),
        Record::Foreign { uid } => return Owner::Other(Stranger::File { uid: *uid }),
        Record::Valid(presence) => presence,
    };
    if presence.uid != Some(seen.me.uid) {
        return Owner::Other(Stranger::User { uid: presence.uid });
    }
    let process = presence.process.as_ref();
    let proof = match process.map_or(Kernel::Unknown, |process| kernel(process, &seen.me.process)) {
        Kernel::Same => Proof::Identity,
        Kernel::OtherBoot => return Owner::Other(Stranger::Boot),
        Kernel::OtherNamespace => {
            let namespace = process.and_then(namespace).map(Into::into);
            return Owner::Other(Stranger::Container { namespace });
        }
        Kernel::Unknown if presence.hostname == seen.hostname => Proof::Hostname,
        Kernel::Unknown => return Owner::Other(Stranger::Hostname),
    };
    let Some(running) = &seen.running else { return Owner::Unverified(Doubt::NotRunning) };
    let start_time = process.and_then(|process| process.start_time.as_ref());
    if start_time.is_some() && start_time != running.start_time.as_ref() {
        return Owner::Unverified(Doubt::StartTime);
    }
    match seen.command_line.as_deref().and_then(|line| after_private_root(line, db)) {
        Some(_) => Owner::Ours(proof),
        None => Owner::Unverified(Doubt::CommandLine),
    }
}

/// The reason, as a clause.
impl Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Ours(Proof::Identity) => {
                "its user, boot, pid namespace, start time and command line match".into()
            }
            Self::Ours(Proof::Hostname) => {
                "it records no process identity, and its user, hostname and command line match"
                    .into()
            }
            Self::Other(Stranger::File { uid }) => {
                format!("presence.json (uid {uid}) is not a regular file of this user")
            }
            Self::Other(Stranger::User { uid: Some(uid) }) => format!("it runs as uid {uid}"),
            Self::Other(Stranger::User { uid: None }) => "it runs as an unknown user".into(),
            Self::Other(Stranger::Container { namespace }) => format!(
                "it runs in another pid namespace ({}), such as a container's",
                printable(namespace.as_deref().unwrap_or("unnamed"))
            ),
            Self::Other(Stranger::Boot) => {
                "it runs on another machine (its boot id differs)".into()
            }
            Self::Other(Stranger::Hostname) => {
                "it records no process identity, and its hostname is not this machine's".into()
            }
            Self::Unverified(Doubt::NoRecord) => "there is no valid presence.json".into(),
            Self::Unverified(Doubt::NotRunning) => "the recorded pid is not running".into(),
            Self::Unverified(Doubt::StartTime) => {
                "the recorded pid now belongs to a process with another start time".into()
            }
            Self::Unverified(Doubt::CommandLine) => {
                "the recorded pid's command line does not name this database".into()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SWAMPS: &str = r#"{"supervisorPid":4100,"uid":1000,"hostname":"box","process":{"host":"box#pid:[1]","bootId":"boot-id:a","startTime":"linux-ticks:5"},"lineageFence":7,"replicaPath":"team/ds/_litestream/000000000007","litestreamPid":4101}"#;
    const COMMAND_LINE: &str =
        "swamp __swamp_v3_replication_supervisor --db /d/a.db --private-root /tmp/r --lineage 7";

    /// Judges a record on the machine `hostname`, where its pid started at `started`.
    fn judge(record: &str, hostname: &str, started: Option<&str>, command_line: &str) -> Owner {
        let process = Process {
            host: format!("{hostname}#pid:[1]"),
            boot_id: Some("boot-id:a".into()),
            start_time: None,
        };
        let seen = Evidence {
            me: &Me { pid: 1, uid: 1000, user: "ann".into(), process },
            hostname: hostname.into(),
            running: started.map(|at| Running { start_time: Some(at.into()) }),
            command_line: Some(command_line.into()),
        };
        owner(&Record::Valid(serde_json::from_str(record).unwrap()), &seen, Path::new("/d/a.db"))
    }

    #[test]
    fn the_record_is_written_as_swamp_writes_it() {
        let presence: Presence = serde_json::from_str(SWAMPS).unwrap();
        assert_eq!(serde_json::to_string(&presence).unwrap(), SWAMPS);
    }

    #[test]
    fn the_ownership_table() {
        use Owner::{Other, Ours, Unverified};
        let container = Stranger::Container { namespace: Some("pid:[2]".into()) };
        for (from, to, hostname, expected) in [
            ("", "", "box", Ours(Proof::Identity)),
            ("", "", "renamed", Ours(Proof::Identity)),
            ("1000", "1001", "box", Other(Stranger::User { uid: Some(1001) })),
            ("1000", "null", "box", Other(Stranger::User { uid: None })),
            ("boot-id:a", "boot-id:b", "box", Other(Stranger::Boot)),
            ("pid:[1]", "pid:[2]", "box", Other(container)),
            ("ticks:5", "ticks:6", "box", Unverified(Doubt::StartTime)),
            ("\"process\"", "\"other\"", "box", Ours(Proof::Hostname)),
            ("\"process\"", "\"other\"", "renamed", Other(Stranger::Hostname)),
            ("\"host\"", "\"malformed\"", "renamed", Other(Stranger::Hostname)),
        ] {
            let record = SWAMPS.replacen(from, to, 1);
            let found = judge(&record, hostname, Some("linux-ticks:5"), COMMAND_LINE);
            assert_eq!(found, expected, "{record} on {hostname}");
        }
        assert_eq!(judge(SWAMPS, "box", None, COMMAND_LINE), Unverified(Doubt::NotRunning));
        let neighbours = COMMAND_LINE.replace("a.db", "a.db2");
        let found = judge(SWAMPS, "box", Some("linux-ticks:5"), &neighbours);
        assert_eq!(found, Unverified(Doubt::CommandLine));
    }

    #[test]
    fn a_file_is_trusted_only_if_it_is_ours_and_names_real_pids() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link) = (dir.path().join("presence.json"), dir.path().join("link"));
        let uid = sys::process::user_id();
        for bad in ["0", "-1", "4294967295"] {
            fs::write(&path, SWAMPS.replace("4101", bad)).unwrap();
            assert_eq!(Record::read(&path, uid), Record::Missing);
        }
        fs::write(&path, SWAMPS).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(matches!(Record::read(&path, uid), Record::Valid(_)));
        assert_eq!(Record::read(&path, uid + 1), Record::Foreign { uid });
        assert_eq!(Record::read(&link, uid), Record::Foreign { uid });
    }

    proptest! {
        #[test]
        fn ownership_needs_every_part_of_the_identity_and_never_the_hostname(
            recorded in "[a-z#.]{1,8}", current in "[a-z#.]{1,8}", changed: [bool; 4],
        ) {
            let changes = [("1000", "0"), ("id:a", "id:b"), ("[1]", "[2]"), ("ticks:5", "ticks:6")];
            let mut record = SWAMPS.replace("box", &recorded);
            for ((from, to), _) in changes.iter().zip(changed).filter(|(_, changed)| *changed) {
                record = record.replace(from, to);
            }
            let found = judge(&record, &current, Some("linux-ticks:5"), COMMAND_LINE);
            prop_assert_eq!(matches!(found, Owner::Ours(_)), changed == [false; 4]);
        }
    }
}
