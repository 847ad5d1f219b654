//! Starting a replica from a state of another in the same store, without moving the database.
//!
//! The new replica has the first file of the parent's plan in level 9 and the rest in level 3, all
//! copied by the store itself. An empty level 0 file at the next TXID, with the state's digest, is
//! written last. The new replica then needs nothing of its parent.

mod increments;

use base::clock::SharedClock;
use base::{Error, Result, Txid};
use futures::{FutureExt, StreamExt, future, stream};
use ltx::Header;
use ltx::digest::Digest;
use store::{Chunks, Entry, Pace};

use self::increments::{before_image, run_to_merge};
use crate::merge::merge;
use crate::point::header_at;
use crate::{Catalog, Created, FileId, FileInfo, Level, PlanId, Replica, total_size};

/// The highest level that is compacted into by default, so nothing compacts these files again.
const COMPACTED: Level = Level::new(3).unwrap();
const COPIES_MAX: usize = 40;
/// If the files exceed twice the database by this much, uploading an image is the better start.
const BULK_ALLOWANCE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seeding {
    Seeded {
        /// Of the child's one level 0 file, which is empty and follows the parent's TXID.
        txid: Txid,
        /// The last TXID of its level 9 file.
        snapshot: Txid,
        digest: Digest,
    },
    /// The child does not restore, for this reason, and the child's replicator must upload an image.
    Declined(Error),
}

/// What a restore found when it read a plan through.
#[derive(Clone, Copy, Debug)]
pub struct CheckedPlan {
    pub id: PlanId,
    /// Of the state that it leads to, with its digest. `None` if one of its files is damaged.
    pub header: Option<Header>,
}

/// Makes the empty `child` restore, on its own, what `parent` does at `txid`.
///
/// It reads meanwhile, but writes nothing until `may_write` has succeeded.
///
/// After an error, copies may still land in the child, and it must not be used.
pub async fn seed(
    parent: &Replica,
    txid: Txid,
    child: &Replica,
    checked: Option<CheckedPlan>,
    may_write: impl Future<Output = Result<()>>,
    clock: &SharedClock,
) -> Result<Seeding> {
    let prepare = async {
        let source = Source::find(parent, parent.list().await?, txid, checked).await?;
        let steps = source.steps(parent).await?;
        Result::<_>::Ok((source, steps))
    };
    let (prepared, taken, ()) = future::try_join3(prepare.map(Ok), child.list(), may_write).await?;
    if !taken.is_empty() {
        return Ok(Seeding::Declined(Error::refused("the new replica already has files")));
    }
    let (source, steps) = match prepared {
        Ok(prepared) => prepared,
        Err(reason) => return Ok(Seeding::Declined(reason)),
    };

    let written: Vec<_> = steps.iter().map(Step::result).collect();
    let copying: Vec<_> = steps.into_iter().map(|step| step.run(parent, child)).collect();
    let copying = stream::iter(copying).buffer_unordered(COPIES_MAX).collect::<Vec<_>>();
    let next = txid.next();
    let last = Header { min: next, max: next, time: clock.now(), node: 0, ..source.header };
    let (outcomes, finished) = future::join(copying, finish(child, &last)).await;
    finished?;
    if let Some(reason) = outcomes.into_iter().find_map(Result::err) {
        // The last file stays. It puts the image above any copy that is not deleted, or lands late.
        let _ = child.delete(&written).await;
        return Ok(Seeding::Declined(reason));
    }
    clock.reach("seed: stored, not yet recorded").await;
    Ok(Seeding::Seeded { txid: next, snapshot: source.image.id.max, digest: source.digest })
}

/// Whether `child` has nothing but what a seeding wrote, even one that was cut short.
///
/// A lone first snapshot could also be an upload, so one of the `relatives` must have it too.
pub async fn is_only_seeded(child: &Replica, relatives: Vec<Replica>) -> Result<bool> {
    let catalog = child.list().await?;
    let mut others =
        catalog.iter().filter(|it| ![COMPACTED, Level::SNAPSHOT].contains(&it.id.level));
    match (others.next(), others.next(), catalog.newest()) {
        (Some(last), None, newest) if Some(last.id) == newest.map(FileId::level0) => {
            // Uploads carry a node id, and Litestream's files no digest.
            Ok(child.header(last.id).await?.is_some_and(|it| it.node == 0 && it.digest.is_some()))
        }
        (None, _, Some(Txid::FIRST)) => {
            let id = FileId { level: Level::SNAPSHOT, ..FileId::level0(Txid::FIRST) };
            let Some(digest) = child.header(id).await?.and_then(|it| it.digest) else {
                return Ok(false);
            };
            let headers = future::try_join_all(relatives.iter().map(|it| it.header(id))).await?;
            Ok(headers.into_iter().flatten().any(|it| it.digest == Some(digest)))
        }
        (other, ..) => Ok(other.is_none()),
    }
}

/// Writes the level 0 file that a replica must end with. The parent's is never copied, because one
/// by Litestream records a position in the WAL of another machine.
async fn finish(child: &Replica, header: &Header) -> Result<()> {
    let id = FileId::level0(header.max);
    if child.create(Level::ZERO, header, ltx::encode(header, &[], &[])?).await? == Created::Exists
        && child.header(id).await?.is_none_or(|stored| stored.digest != header.digest)
    {
        return Err(Error::refused(format!("another writer created {id} in the new replica")));
    }
    Ok(())
}

struct Source {
    header: Header,
    digest: Digest,
    image: FileInfo,
    before_image: Vec<FileInfo>,
    increments: Vec<FileInfo>,
}

impl Source {
    async fn find(
        parent: &Replica,
        catalog: Catalog,
        txid: Txid,
        checked: Option<CheckedPlan>,
    ) -> Result<Self> {
        let plan = catalog.plan(txid)?;
        let header = match checked.filter(|checked| checked.id == PlanId::of(parent, &plan)) {
            Some(checked) => {
                checked.header.ok_or(Error::damaged("the old replica has a damaged file"))?
            }
            None => header_at(parent, &catalog, txid).await?,
        };
        let digest =
            header.digest.ok_or(Error::refused("nothing proves what the old replica holds"))?;
        let bytes = total_size(&plan);
        if bytes > 2 * header.commit.bytes(header.page_size) + BULK_ALLOWANCE_BYTES {
            return Err(Error::refused("the old replica is much larger than the database"));
        }
        let (before_image, increments) = (before_image(&catalog, &plan), plan[1..].to_vec());
        Ok(Self { header, digest, image: plan[0], before_image, increments })
    }

    async fn steps(&self, parent: &Replica) -> Result<Vec<Step>> {
        let files = &self.increments;
        let sizes: Vec<_> = files.iter().map(|file| file.size).collect();
        let run = run_to_merge(&sizes).unwrap_or_default();
        let mut steps = vec![Step::Copy(self.image, Level::SNAPSHOT)];
        if !run.is_empty() {
            let (header, file) = merge(parent, &files[run.clone()]).await?;
            steps.push(Step::Merge(header, file));
        }
        let copied = self.before_image.iter().chain(&files[..run.start]).chain(&files[run.end..]);
        steps.extend(copied.map(|&file| Step::Copy(file, COMPACTED)));
        Ok(steps)
    }
}

enum Step {
    Copy(FileInfo, Level),
    /// Its inputs are being read.
    Merge(Header, Chunks),
}

impl Step {
    fn result(&self) -> FileId {
        match self {
            &Self::Copy(file, level) => FileId { level, ..file.id },
            Self::Merge(header, _) => FileId::of(COMPACTED, header),
        }
    }

    async fn run(self, parent: &Replica, child: &Replica) -> Result<()> {
        let to = child.key(self.result());
        match self {
            Self::Copy(FileInfo { id, size, time }, _) => {
                child.store.copy(&Entry { key: parent.key(id), size, time }, &to).await
            }
            // The replica was empty, so a file that exists is this one, from an earlier attempt.
            Self::Merge(header, file) => {
                child.create_chunks(COMPACTED, &header, file, Pace::Fast).await.map(drop)
            }
        }
    }
}
