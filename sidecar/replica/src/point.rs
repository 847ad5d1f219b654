//! Which TXID a target means.
//!
//! For a time, the files' own headers decide. S3 lists the time of the upload, and a folder that
//! was copied has the time of the copy.

use base::{Code, Error, Kind, Result, Txid};
use futures::future::try_join_all;
use jiff::Timestamp;
use ltx::Header;

use crate::{Catalog, FileId, FileInfo, Level, ReadAhead, Replica, check_files};

/// How many headers a search by time reads at once. Three rounds cover 4,000 files.
const PROBES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    /// The highest TXID at any level. If that cannot be restored, no older one is taken instead.
    #[default]
    Latest,
    Txid(Txid),
    /// The last state from strictly before this time.
    Time(Timestamp),
}

/// The files that a full restore would fetch.
pub async fn plan(replica: &Replica, target: Target) -> Result<Vec<FileInfo>> {
    let mut catalog = replica.list().await?;
    let goal = resolve(replica, &mut catalog, target).await?;
    catalog.plan(goal)
}

/// The TXID of the target. Snapshots that may hold commits from after a target time are removed
/// from the catalog.
pub(super) async fn resolve(
    replica: &Replica,
    catalog: &mut Catalog,
    target: Target,
) -> Result<Txid> {
    let latest = catalog.latest()?;
    let time = match target {
        Target::Latest => return Ok(latest),
        Target::Txid(txid) => return Ok(txid),
        Target::Time(time) => time,
    };
    let found = proven_last_before(replica, catalog, time).await?;
    let goal = catalog.last_before(time, found)?;

    // Before 0.5.15, a snapshot by Litestream could hold later commits than its name says.
    let snapshots: Vec<_> = catalog.files(Level::SNAPSHOT).map(|file| file.id).collect();
    for id in snapshots.into_iter().rev().filter(|id| id.max <= goal) {
        match header(replica, id).await {
            Ok(header) if header.digest.is_none() && header.time >= time => catalog.remove(id),
            _ => break,
        };
    }
    Ok(goal)
}

/// The last TXID from before `time`. A header has no checksum of its own, so the files on both sides
/// of that time are read through, and the search is repeated without any that is damaged.
async fn proven_last_before(
    replica: &Replica,
    catalog: &Catalog,
    time: Timestamp,
) -> Result<Option<Txid>> {
    let (mut sound, mut damaged) = (catalog.clone(), Vec::new());
    loop {
        let found = last_before(replica, &sound, time).await?;
        let ends = sound.ends();
        let (before, after) = ends.split_at(ends.partition_point(|it| Some(it.id.max) <= found));
        // The only file that ends at a TXID is checked by the restore itself.
        let last = before.last().filter(|last| catalog.ending_at(last.id.max).count() > 1);
        let sides: Vec<_> = last.into_iter().chain(after.first()).copied().collect();
        let flaws = check_files(replica, &sides, ReadAhead::wide(replica)).await?;
        if flaws.is_empty() {
            let hides_a_state = |(id, _): &(FileId, Error)| {
                Some(id.max) > found && after.first().is_none_or(|next| id.max < next.id.max)
            };
            let Some((_, cause)) = damaged.into_iter().find(hides_a_state) else {
                return Ok(found);
            };
            let hint = found.map(|txid| {
                format!("TXID {txid} is the last that is known to be; -txid restores it")
            });
            let error = cause.during(format!("cannot tell which states are from before {time}"));
            return Err(Error { hint, ..error.with_code(Code::ReplicaDamaged) });
        }
        for (id, error) in flaws {
            sound.remove(id);
            damaged.push((id, error));
        }
    }
}

/// The last TXID from before `time`, if the headers are undamaged.
pub async fn last_before(
    replica: &Replica,
    catalog: &Catalog,
    time: Timestamp,
) -> Result<Option<Txid>> {
    let ends = catalog.ends();
    let (mut found, mut open) = (None, &ends[..]);
    while !open.is_empty() {
        let spans: Vec<_> = open.chunks(open.len().div_ceil(PROBES)).collect();
        let probes = spans.iter().map(|span| captured(replica, catalog, &span[0]));
        let times = try_join_all(probes).await?;
        let before = times.iter().take_while(|&&captured| captured < time).count();
        let Some(span) = spans[..before].last() else { break };
        (found, open) = (Some(span[0].id.max), &span[1..]);
    }
    Ok(found)
}

/// When a file's state was captured. With a damaged header it is the listed time, which is no
/// earlier: the restore may not even need that file.
pub async fn captured(replica: &Replica, catalog: &Catalog, file: &FileInfo) -> Result<Timestamp> {
    match header_at(replica, catalog, file.id.max).await {
        Err(error) if error.kind == Kind::Damaged => Ok(file.time),
        header => Ok(header?.time),
    }
}

/// The header of the first readable file that ends at a TXID.
pub async fn header_at(replica: &Replica, catalog: &Catalog, txid: Txid) -> Result<Header> {
    let mut outcome = Err(Error::not_found(format!("no file ends at TXID {txid}")));
    for file in catalog.ending_at(txid) {
        outcome = header(replica, file.id).await;
        if !outcome.as_ref().is_err_and(is_about_one_file) {
            break;
        }
    }
    outcome
}

/// Whether the error is that of a damaged or deleted file, so that other files may still be read.
pub fn is_about_one_file(error: &Error) -> bool {
    matches!(error.kind, Kind::Damaged | Kind::NotFound)
}

async fn header(replica: &Replica, id: FileId) -> Result<Header> {
    replica.header(id).await?.ok_or_else(|| id.vanished())
}
