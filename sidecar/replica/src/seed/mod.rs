//! Starting a replica from a state of another in the same store, without moving the database.

mod increments;

use base::clock::SharedClock;
use base::{Error, Kind, Result, Txid};
use futures::{StreamExt, future, stream};
use ltx::Header;
use ltx::digest::Digest;
use store::{Entry, Pace};

use self::increments::{increments, run_to_merge};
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
    /// Nothing was seeded, for this reason, and the child's replicator must upload an image.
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
/// After an error, copies may still land in the child, and it must not be used.
pub async fn seed(
    parent: &Replica,
    txid: Txid,
    child: &Replica,
    checked: Option<CheckedPlan>,
    clock: &SharedClock,
) -> Result<Seeding> {
    let (catalog, taken) = future::join(parent.list(), child.list()).await;
    if !taken?.is_empty() {
        return Ok(Seeding::Declined(Error::refused("the new replica already has files")));
    }
    let source = match async { Source::find(parent, catalog?, txid, checked).await }.await {
        Ok(source) => source,
        Err(reason) => return Ok(Seeding::Declined(reason)),
    };

    let steps = source.steps();
    let copying: Vec<_> = steps.iter().map(|step| step.run(parent, child)).collect();
    let outcomes: Vec<_> = stream::iter(copying).buffer_unordered(COPIES_MAX).collect().await;
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    clock.reach("seed: copied").await;

    let next = txid.next();
    let last = Header { min: next, max: next, time: clock.now(), node: 0, ..source.header };
    if let Some(reason) = failures.first() {
        let written: Vec<_> = steps.iter().map(Step::result).collect();
        let cleared = child.delete(&written).await.is_ok();
        // A copy that got no reply may still land. Taking this TXID puts the image above it.
        if !cleared || failures.iter().any(|error| error.kind == Kind::Unavailable) {
            finish(child, &last).await?;
        }
        return Ok(Seeding::Declined(reason.clone()));
    }
    finish(child, &last).await?;
    clock.reach("seed: stored, not yet recorded").await;
    Ok(Seeding::Seeded { txid: next, snapshot: source.image.id.max, digest: source.digest })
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
        Ok(Self { header, digest, image: plan[0], increments: increments(&catalog, &plan) })
    }

    fn steps(&self) -> Vec<Step<'_>> {
        let files = &self.increments;
        let sizes: Vec<_> = files.iter().map(|file| file.size).collect();
        let run = run_to_merge(&sizes).unwrap_or_default();
        let copied = files[..run.start].iter().chain(&files[run.end..]);
        let merged = (!run.is_empty()).then(|| Step::Merge(&files[run]));
        let image = Step::Copy(&self.image, Level::SNAPSHOT);
        [image]
            .into_iter()
            .chain(merged)
            .chain(copied.map(|file| Step::Copy(file, COMPACTED)))
            .collect()
    }
}

enum Step<'a> {
    Copy(&'a FileInfo, Level),
    Merge(&'a [FileInfo]),
}

impl Step<'_> {
    fn result(&self) -> FileId {
        match *self {
            Self::Copy(file, level) => FileId { level, ..file.id },
            Self::Merge(files) => FileId {
                level: COMPACTED,
                min: files[0].id.min,
                max: files[files.len() - 1].id.max,
            },
        }
    }

    async fn run(&self, parent: &Replica, child: &Replica) -> Result<()> {
        match *self {
            Self::Copy(&FileInfo { id, size, time }, _) => {
                let from = Entry { key: parent.key(id), size, time };
                child.store.copy(&from, &child.key(self.result())).await
            }
            Self::Merge(files) => {
                let (header, file) = merge(parent, files).await?;
                // The replica was empty, so a file that exists is this one, from an earlier attempt.
                child.create_chunks(COMPACTED, &header, file, Pace::Fast).await.map(drop)
            }
        }
    }
}
