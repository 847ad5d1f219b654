//! What an instance leaves in each database's state folder for `status`.

use std::time::Duration;

use base::clock::blocking;
use base::{Code, Error, Txid};
use daemon::inspect::Finding;
use datastore::holder::Process;
use engine::state_dir::StateDir;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::board::{Board, Posted, Role, RoleFacts};
use crate::identity::System;
use crate::identity::rules::{Liveness, liveness};

const WRITE_INTERVAL_MIN: Duration = Duration::from_millis(250);
/// It is written this often even if nothing changes, so that a frozen instance shows.
const WRITE_INTERVAL_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RoleFile {
    pub pid: u32,
    process: Process,
    written_at: Timestamp,
    /// That the database was last brought to, as a standby.
    txid: Option<u64>,
    pub replica: String,
    #[serde(flatten)]
    pub facts: RoleFacts,
}

impl RoleFile {
    /// What the last instance left, whether or not it is running.
    pub(super) fn last(state_dir: &StateDir) -> Option<Self> {
        serde_json::from_slice(&state_dir.role()?).ok()
    }

    /// `None` unless an instance that is running has left one.
    pub fn read(state_dir: &StateDir) -> Option<Self> {
        let (file, system) = (Self::last(state_dir)?, System::shared());
        let running = system.running(file.pid);
        let found = liveness(Some(&file.process), &system.me().process, true, running.as_ref());
        (found == Liveness::Alive).then_some(file)
    }

    /// The same, if that instance is a standby and nothing else replicates the database.
    pub fn of_standby(state_dir: &StateDir) -> Option<Self> {
        Self::read(state_dir).filter(|it| it.facts.role == Role::Standby && !state_dir.is_locked())
    }

    pub fn txid(&self) -> Option<Txid> {
        self.txid.and_then(Txid::new)
    }

    /// A standby's row in Litestream's table.
    pub fn finding(&self) -> Finding {
        let (txid, problem) = (self.txid(), self.problem());
        let status = if problem.is_some() { "error" } else { "standby" };
        let (reason, hint) = problem.map_or((None, None), |it| (Some(it.message), it.hint));
        Finding { status, txid, reason, hint }
    }

    /// Why a standby could not take over now.
    pub fn problem(&self) -> Option<Error> {
        if Timestamp::now() > self.written_at + 3 * WRITE_INTERVAL_MAX {
            let cause = format!("the standby (pid {}) has stopped reporting", self.pid);
            return Some(
                Error::of(Code::SidecarFrozen, cause)
                    .with_hint("it hangs, or its disk is full; see its log, and restart it"),
            );
        }
        let cause = format!("the standby cannot keep up: {}", self.facts.problem.as_ref()?);
        Some(
            Error::of(Code::ReplicationStalled, cause).with_hint("mend the cause; it keeps trying"),
        )
    }
}

pub(super) async fn keep_writing(board: Board) {
    let mut changes = board.subscribe();
    loop {
        let posted = changes.borrow_and_update().clone();
        blocking(move || write(posted)).await;
        sleep(WRITE_INTERVAL_MIN).await;
        let _ = timeout(WRITE_INTERVAL_MAX, changes.changed()).await;
    }
}

fn write(Posted { facts, databases, .. }: Posted) {
    let me = System::shared().me().clone();
    for database in databases.into_values() {
        let file = RoleFile {
            pid: me.pid,
            process: me.process.clone(),
            written_at: Timestamp::now(),
            txid: database.txid.map(Txid::get),
            replica: database.replica,
            facts: facts.clone(),
        };
        let saved = serde_json::to_vec(&file).map(|bytes| database.state_dir.save_role(&bytes));
        if let Ok(Err(error)) = saved {
            tracing::debug!(%error, "cannot save the role");
        }
    }
}
