//! Publishing a synced state: the head, the confirmation, `copy.json`, and only then the lease check.
//!
//! A successor creates its fence and then reads the head. So if our check finds no higher fence,
//! every successor will see this head, and the commits may be acknowledged.

use base::clock::blocking;
use base::paths::companion;
use base::{Commits, Result, Txid};
use engine::state_dir::StateDir;
use replica::FileId;
use store::{Put, put_noting_doubt};
use tokio::time::{Instant, sleep_until};

use crate::contents::{LogPosition, Since};
use crate::copy::{Covered, LocalCopy, Position, Signature};
use crate::lease::Lease;
use crate::mark::Mark;
use crate::record::{Confirmation, FormatOne, Head, Part, encode, stamp};
use crate::state::Lineage;
use crate::{Datastore, Fence, TurnContext, history};

/// The heads of one writer on one lineage.
pub struct Publisher {
    datastore: Datastore,
    copy: LocalCopy,
    datastore_id: Option<String>,
    lineage: Fence,
    start_hash: Option<String>,
    confirmed: bool,
    last: Option<Attempt>,
    /// How far the commits since the last acknowledgement have got.
    landed: Commits,
}

struct Attempt {
    head: Head,
    ended: Instant,
    stored: bool,
    /// A request for it went unanswered, and may yet be carried out.
    in_doubt: bool,
}

impl Publisher {
    pub fn new(turn: TurnContext<'_>, lineage: &Lineage) -> Self {
        Self {
            datastore: turn.datastore.clone(),
            copy: turn.copy.clone(),
            datastore_id: turn.state.datastore_id(),
            lineage: lineage.fence,
            start_hash: lineage.start_hash.clone(),
            confirmed: lineage.confirmed,
            last: None,
            landed: Commits::SavedLocally,
        }
    }

    pub fn lineage(&self) -> Fence {
        self.lineage
    }

    /// Saves this writer's last head for the history, since its next takes the same key. It runs beside
    /// the sync, and a failure costs only that point.
    pub fn note_last_head(&self) -> impl Future<Output = ()> + use<> {
        let last = self.last.as_ref().filter(|last| last.stored).map(|last| last.head.clone());
        let datastore = self.datastore.clone();
        async move {
            if let Some(head) = last
                && let Err(error) = datastore.watched(history::note_head(&datastore, &head)).await
            {
                tracing::warn!(%error, "a head of this turn may be missing from the history");
            }
        }
    }

    /// Makes `txid` the head. `reached` and `signature` were read before the sync that returned it,
    /// and `since` after it. Returns the signature of what is now published.
    ///
    /// With `releases`, the lease is released beside the check.
    pub async fn publish(
        &mut self,
        lease: &Lease,
        txid: Txid,
        LogPosition { mark, fence: log_fence }: LogPosition,
        signature: Signature,
        since: Since,
        releases: bool,
    ) -> Result<Signature> {
        let replica = self.datastore.replica(self.lineage);
        let wal = companion(self.copy.db(), "-wal");
        let known = StateDir::beside(self.copy.db()).digest_of_sync(txid);
        let digest = async {
            match known {
                None => replica.header(FileId::level0(txid)).await.ok()??.digest,
                known => known,
            }
        };
        // Without the flush a power cut could undo commits that `copy.json` says the copy holds.
        let (writer_fence, digest, flushed) = tokio::join!(
            biased;
            self.put_head(lease, txid, mark),
            digest,
            blocking(move || base::files::flush(&wal)),
        );
        let writer_fence = writer_fence?;
        if !self.confirmed {
            confirm_lineage(&self.datastore, self.lineage, txid).await?;
            self.confirmed = true;
        }
        self.landed = Commits::Published;
        flushed?;
        let replica_root = self.datastore.root().to_string();
        let position =
            Position { format: FormatOne, replica_root, lineage_fence: self.lineage, txid };
        self.copy.set_position(&position)?;
        self.datastore.clock().reach("turn: head published").await;
        match releases {
            true => lease.check_and_release().await?,
            false => lease.check().await?,
        }

        // Only after the check. A successor that missed this head lacks these commits, and a restore
        // must then keep the copy.
        // The TXID may hold commits past the mark, and then its digest is not that of the head.
        let digest = digest.filter(|_| since == Since::Nothing).map(|it| it.to_string());
        let published = Signature { digest: digest.clone(), ..signature };
        let (datastore, file) = (self.datastore_id.clone(), self.copy.file());
        self.copy.edit_provenance(|provenance| {
            provenance.starts =
                self.start_hash.iter().map(|hash| (self.lineage, hash.clone())).collect();
            provenance.covered =
                Some(Covered { position, writer_fence, datastore, digest, file, log_fence });
            (provenance.approved, provenance.truncated) = (Some(published.clone()), false);
        })?;
        self.landed = Commits::SavedLocally;
        Ok(published)
    }

    /// Returns the fence under which the head stands.
    async fn put_head(&mut self, lease: &Lease, txid: Txid, mark: Mark) -> Result<Fence> {
        let mut in_doubt = false;
        if let Some(last) = &self.last {
            let unchanged = (last.head.txid, &last.head.mark) == (txid, &mark);
            if unchanged && last.stored {
                return Ok(last.head.writer_fence);
            }
            if last.in_doubt && !unchanged {
                // That request could arrive after this one, and put the older head back.
                // Under a higher fence the head has a key of its own, which outranks the other.
                self.copy.extend_writing(lease.advance().await?)?;
            } else {
                in_doubt = last.in_doubt;
                let spacing = self.datastore.records().capabilities().rewrite_interval;
                if !spacing.is_zero() {
                    sleep_until(last.ended + spacing).await;
                }
            }
        }
        let head = new_head(&self.datastore, self.lineage, txid, lease.fence().await, mark);
        let (key, bytes) = (Part::Head(head.writer_fence).key(self.lineage), encode(&head));
        self.landed = Commits::PerhapsPublished;
        let attempt = Attempt { head, ended: Instant::now(), stored: false, in_doubt: true };
        let attempt = self.last.insert(attempt);
        let store = self.datastore.records();
        let put = put_noting_doubt(store, &key, [bytes.clone(), bytes], Put::OVERWRITE);
        attempt.in_doubt = self.datastore.watched(put).await?.in_doubt || in_doubt;
        (attempt.stored, attempt.ended) = (true, Instant::now());
        self.datastore.clock().reach("turn: head stored").await;
        Ok(attempt.head.writer_fence)
    }

    /// How far the commits got, for the error of a confirmation that has failed.
    pub fn take_landed(&mut self) -> Commits {
        // The next error also speaks of the commits that are made from now on.
        let next = self.landed.min(Commits::PerhapsPublished);
        std::mem::replace(&mut self.landed, next)
    }
}

pub(crate) fn new_head(
    datastore: &Datastore,
    lineage: Fence,
    txid: Txid,
    writer_fence: Fence,
    mark: Mark,
) -> Head {
    let published_at = stamp(datastore.clock().now());
    Head { format: FormatOne, fence: lineage, txid, writer_fence, mark, published_at }
}

pub(crate) async fn confirm_lineage(datastore: &Datastore, fence: Fence, txid: Txid) -> Result<()> {
    let confirmed_at = stamp(datastore.clock().now());
    let record = Confirmation { format: FormatOne, fence, txid, confirmed_at };
    datastore.ensure(&Part::Confirmed.key(fence), &record).await
}
