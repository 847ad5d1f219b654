//! Whether a lease's holder still runs on this machine, and the record of who writes this checkout.

use std::fs;
use std::path::{Path, PathBuf};

use datastore::Fence;
use datastore::files::{read_json, write_json};
use datastore::holder::{Holder, Machine, Process};
use serde::{Deserialize, Serialize};

use super::rules::{Liveness, liveness};
use super::{SharedProcessTable, System};

/// This machine, as the checkout of one copy sees it.
pub struct ThisMachine {
    table: SharedProcessTable,
    repo_dir: String,
    record_path: PathBuf,
}

/// swamp's `writer.checkout.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Checkout {
    repo_dir: String,
    hostname: String,
    pid: u32,
    #[serde(
        default,
        deserialize_with = "Process::if_valid",
        skip_serializing_if = "Option::is_none"
    )]
    process: Option<Process>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fence: Option<Fence>,
}

/// Deletes the record when dropped, unless another writer has replaced it.
struct WriterRecord {
    path: PathBuf,
    written: Checkout,
}

impl Drop for WriterRecord {
    fn drop(&mut self) {
        if read_json::<Checkout>(&self.path).as_ref() == Some(&self.written) {
            // A record that is left behind is harmless: it names a dead process and an old fence.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl ThisMachine {
    /// `db` is the copy's real path.
    pub fn new(db: &Path) -> Self {
        Self::with_table(db, System::shared())
    }

    pub fn with_table(db: &Path, table: SharedProcessTable) -> Self {
        let dir = db.parent().unwrap_or(db);
        let in_swamp = dir.parent().is_some_and(|up| up.ends_with(".swamp/_datastore_v3_copies"));
        // swamp gives each copy its own folder. Elsewhere several databases may share one.
        let (repo_dir, folder) = match dir.ancestors().nth(3) {
            Some(repo_dir) if in_swamp => (repo_dir, "_control".into()),
            _ => (dir, format!(".{}-replication", db.file_name().unwrap_or_default().display())),
        };
        Self {
            table,
            repo_dir: repo_dir.display().to_string(),
            record_path: dir.join(folder).join("writer.checkout.json"),
        }
    }

    /// Ignores a record that was copied along with the folder, and so names another `repoDir`.
    fn checkout(&self) -> Option<Checkout> {
        read_json::<Checkout>(&self.record_path).filter(|record| record.repo_dir == self.repo_dir)
    }

    fn judge(&self, pid: u32, process: Option<&Process>, ours: bool) -> Liveness {
        liveness(process, &self.table.me().process, ours, self.table.running(pid).as_ref())
    }
}

impl Machine for ThisMachine {
    fn me(&self) -> Holder {
        let (me, hostname) = (self.table.me(), self.table.hostname());
        Holder {
            holder: format!("{}@{hostname}", me.user),
            hostname,
            pid: me.pid,
            process: Some(me.process.clone()),
        }
    }

    fn is_gone(&self, holder: &Holder, fence: Fence) -> bool {
        let ours = self.checkout().is_some_and(|record| {
            (record.pid, &record.process, record.fence)
                == (holder.pid, &holder.process, Some(fence))
        });
        self.judge(holder.pid, holder.process.as_ref(), ours) == Liveness::Gone
    }

    fn record_writer(&self, fence: Fence) -> Box<dyn Send + Sync> {
        let Holder { hostname, pid, process, .. } = self.me();
        let repo_dir = self.repo_dir.clone();
        let written = Checkout { repo_dir, hostname, pid, process, fence: Some(fence) };
        let path = self.record_path.clone();
        let write = || -> base::Result<()> {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            write_json(&path, &written)
        };
        // Without the record, taking over after a crash and a new hostname just waits for the TTL.
        if let Err(error) = write() {
            tracing::warn!(path = %path.display(), %error, "cannot record the writer");
        }
        Box::new(WriterRecord { path, written })
    }

    fn has_writer_record(&self) -> bool {
        self.checkout().is_some()
    }

    fn another_writes_here(&self, fence: Fence, holder: Option<&Holder>, held: bool) -> bool {
        let Some(record) = self.checkout() else { return false };
        let is_me = record.pid == self.table.me().pid;
        let has_my_names = is_me && record.hostname == self.table.hostname();
        let Some(recorded_fence) = record.fence else {
            return holder.is_some_and(|holder| {
                (holder.pid, &holder.hostname) == (record.pid, &record.hostname)
                    && !has_my_names
                    && match self.judge(holder.pid, holder.process.as_ref(), false) {
                        Liveness::Alive => true,
                        Liveness::Gone => false,
                        Liveness::Unknown => held,
                    }
            });
        };
        recorded_fence == fence
            && match self.judge(record.pid, record.process.as_ref(), true) {
                Liveness::Alive => !is_me,
                Liveness::Gone => false,
                // A record from before a reboot, or from a dead container, stays unknown for ever.
                Liveness::Unknown => held && !has_my_names,
            }
    }

    fn may_be_running(&self, hostname: &str, pid: u32) -> bool {
        hostname != self.table.hostname() || self.table.running(pid).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::identity::{Me, ProcessTable, Running};

    /// A machine on which only the caller and `others` run. A pid is its own start time.
    struct Table {
        hostname: &'static str,
        me: Me,
        others: Vec<u32>,
    }

    impl ProcessTable for Table {
        fn hostname(&self) -> String {
            self.hostname.into()
        }

        fn me(&self) -> &Me {
            &self.me
        }

        fn running(&self, pid: u32) -> Option<Running> {
            (pid == self.me.pid || self.others.contains(&pid))
                .then(|| Running { start_time: Some(pid.to_string()) })
        }

        fn command_line(&self, _: u32) -> Option<String> {
            None
        }
    }

    fn machine(db: &Path, hostname: &'static str, pid: u32, others: &[u32]) -> ThisMachine {
        let process = Process {
            host: format!("{hostname}#pid:[1]"),
            boot_id: Some("boot-id:a".into()),
            start_time: Some(pid.to_string()),
        };
        let me = Me { pid, uid: 1000, user: "ann".into(), process };
        ThisMachine::with_table(db, Arc::new(Table { hostname, me, others: others.into() }))
    }

    fn fence(number: u64) -> Fence {
        number.try_into().unwrap()
    }

    #[test]
    fn only_this_checkouts_record_vouches_for_a_holder_under_an_old_name() {
        let dir = tempfile::tempdir().unwrap();
        let (db, neighbour) = (dir.path().join("a.db"), dir.path().join("b.db"));
        let crashed = machine(&db, "old", 10, &[]);
        let _record = crashed.record_writer(fence(9));
        let holder = crashed.me();

        assert!(machine(&db, "new", 11, &[]).is_gone(&holder, fence(9)));
        assert!(!machine(&db, "new", 11, &[10]).is_gone(&holder, fence(9)));
        assert!(!machine(&db, "new", 11, &[]).is_gone(&holder, fence(10)));
        assert!(!machine(&neighbour, "new", 11, &[]).is_gone(&holder, fence(9)));
        assert!(machine(&neighbour, "old", 11, &[]).is_gone(&holder, fence(9)));
    }

    #[test]
    fn a_reader_sees_a_live_writer_of_its_checkout_in_swamps_place() {
        let repo = tempfile::tempdir().unwrap();
        let root = repo.path().join(".swamp/_datastore_v3_copies/24dfa8309ecb7bc7");
        let (db, path) = (root.join("commits.db"), root.join("_control/writer.checkout.json"));
        let writer = machine(&db, "old", 10, &[]);
        let first = writer.record_writer(fence(8));
        let second = writer.record_writer(fence(9));
        drop(first);
        assert_eq!(read_json::<Checkout>(&path).unwrap().repo_dir, repo.path().to_str().unwrap());

        let sees = |others: &[u32], highest| {
            machine(&db, "new", 11, others).another_writes_here(fence(highest), None, false)
        };
        assert_eq!([sees(&[10], 9), sees(&[10], 10), sees(&[], 9)], [true, false, false]);
        assert!(!writer.another_writes_here(fence(9), None, true));
        drop(second);
        assert!(!path.exists());

        let legacy = serde_json::json!({"repoDir": repo.path(), "hostname": "old", "pid": 10});
        fs::write(&path, legacy.to_string()).unwrap();
        let holder = Holder { process: None, ..writer.me() };
        let reader = machine(&db, "old", 11, &[]);
        assert!(reader.another_writes_here(fence(9), Some(&holder), true));
        assert!(!reader.another_writes_here(fence(9), Some(&holder), false));
    }

    #[test]
    fn a_record_with_no_identity_goes_by_hostname() {
        let here = machine(Path::new("/data/a.db"), "box", 11, &[10]);
        let may = |hostname, pid| here.may_be_running(hostname, pid);
        assert_eq!([may("box", 10), may("box", 12), may("other", 12)], [true, false, true]);
    }
}
