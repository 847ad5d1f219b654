//! Seeding a replica with the help of a copy's state folder.

use base::clock::{SharedClock, blocking};
use base::{Result, Txid};
use replica::Replica;
use replica::seed::{CheckedPlan, Seeding};

use crate::state_dir::StateDir;

/// As [`replica::seed::seed`]. If `state_dir` has the page table of that state, the first replicator
/// of `child` uploads only what differs from it.
pub async fn seed(
    parent: &Replica,
    txid: Txid,
    child: &Replica,
    state_dir: &StateDir,
    may_write: impl Future<Output = Result<()>>,
    clock: &SharedClock,
) -> Result<Seeding> {
    let dir = state_dir.clone();
    let receipt = blocking(move || dir.receipt()).await;
    let checked =
        receipt.map(|it| CheckedPlan { id: it.plan, header: it.sound.then_some(it.header) });
    let seeding = replica::seed::seed(parent, txid, child, checked, may_write, clock).await?;
    if let Seeding::Seeded { txid, digest, .. } = seeding {
        let dir = state_dir.clone();
        blocking(move || dir.renumber_table(digest, txid)).await;
    }
    Ok(seeding)
}
