//! A running sidecar that is known to be ours, and what it answers.

use std::path::Path;
use std::time::Duration;

use base::{Code, Error, Result, Txid};
use daemon::control::wire::DatabaseState;
use tokio::time::Instant;

use super::PrivateDir;
use super::about::{ABOUT_ROUTE, About, COLLECT_ROUTE, SUPERSEDED_ROUTE};
use super::plan::FROZEN_AFTER;
use super::presence::{Presence, Proof};

const ANSWER_WAIT: Duration = Duration::from_secs(1);
const BUCKET_WAIT: Duration = Duration::from_secs(10);
/// swamp's limit. Litestream's own requests have no deadline.
const LITESTREAM_SYNC_WAIT: Duration = Duration::from_secs(60);
/// Our sidecar gives up by itself when an upload stops making progress, however large it is.
const OWN_SYNC_WAIT: Duration = Duration::from_hours(24);

#[derive(Clone, Debug)]
pub struct RunningSidecar {
    pub presence: Presence,
    pub proof: Proof,
    /// Its socket, config and log, under the root that its command line names.
    pub private: PrivateDir,
    /// How long after its last use it exits.
    pub idle: Option<Duration>,
}

impl RunningSidecar {
    pub fn pid(&self) -> u32 {
        self.presence.supervisor_pid
    }

    /// False for swamp's supervisor, which runs Litestream as its child.
    pub fn is_this_program(&self) -> bool {
        self.presence.litestream_pid == Some(self.pid())
    }

    /// An error if it does not answer. `None` for swamp's supervisor, which has no [`About`].
    pub async fn ask(&self) -> Result<Option<About>> {
        let client = self.private.client(ANSWER_WAIT)?;
        let (pid, about) = if self.is_this_program() {
            let about: About = client.get(ABOUT_ROUTE).await?;
            (about.pid, Some(about))
        } else {
            (client.info().await?.pid, None)
        };
        match self.presence.litestream_pid {
            Some(recorded) if pid == recorded || pid == 0 => Ok(about),
            _ => Err(Error::unavailable(format!("pid {pid} answers on the sidecar's socket"))),
        }
    }

    /// An error for swamp's supervisor, since Litestream has no such route.
    pub async fn state(&self) -> Result<DatabaseState> {
        let mut states = self.private.client(ANSWER_WAIT)?.state().await?.into_iter();
        states.next().ok_or_else(|| Error::failed("the sidecar replicates no database"))
    }

    /// False if it cannot tell.
    pub async fn is_superseded(&self) -> bool {
        let ask = async {
            self.ask().await?;
            self.private.client(BUCKET_WAIT)?.get(SUPERSEDED_ROUTE).await
        };
        self.is_this_program() && ask.await == Ok(true)
    }

    /// An error for swamp's supervisor, which collects nothing.
    pub async fn request_collection(&self) -> Result<()> {
        self.private.client(ANSWER_WAIT)?.post(COLLECT_ROUTE, &()).await
    }

    async fn sync(&self, db: &Path) -> Result<Txid> {
        let limit = if self.is_this_program() { OWN_SYNC_WAIT } else { LITESTREAM_SYNC_WAIT };
        Ok(self.private.client(limit)?.sync(db).await?.txid)
    }

    /// Syncs, unless the sidecar stops answering first. `uploading` gets the bytes sent and in all.
    pub async fn sync_watched(
        &self,
        db: &Path,
        uploading: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Txid> {
        const LOOK_EVERY: Duration = Duration::from_millis(200);
        let frozen = async {
            let mut last_answer = Instant::now();
            while last_answer.elapsed() < FROZEN_AFTER {
                tokio::time::sleep(LOOK_EVERY).await;
                let answer = match self.is_this_program() {
                    true => self.state().await.map(|state| state.uploading),
                    false => self.ask().await.map(|_| None),
                };
                if let Ok(upload) = answer {
                    last_answer = Instant::now();
                    upload.into_iter().for_each(|(done, total)| uploading(done, total));
                }
            }
        };
        tokio::select! {
            biased;
            synced = self.sync(db) => synced,
            () = frozen => Err(Error::of(Code::SidecarNoAnswer, format!("the sidecar (pid {}) is frozen", self.pid()))),
        }
    }
}
