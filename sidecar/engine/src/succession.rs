//! Which writers' states a replica's states follow from.
//!
//! Compaction and retention remove the files of an earlier writer, and with them what would show that
//! this replica went on from the state that another still has. So a writer notes that in the replica,
//! before its first upload under a node id. Every line stays true, and a lost one costs only certainty.

use base::Result;
use ltx::Header;
use replica::Replica;
use store::Put;

const KEY: &str = "succession";
const STEPS_MAX: usize = 256;
const BYTES_MAX: u64 = 64 << 10;

/// The states of `node` from the time `since` on follow from the state of `ancestor` at `until`.
/// Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    node: u64,
    since: i64,
    ancestor: u64,
    until: i64,
    /// Of the ancestor's state, or zero.
    digest: u128,
}

impl Step {
    pub fn between(earlier: &Header, later: &Header) -> Self {
        Self {
            node: later.node,
            since: later.time.as_millisecond(),
            ancestor: earlier.node,
            until: earlier.time.as_millisecond(),
            digest: earlier.digest.unwrap_or_default().0,
        }
    }

    fn line(&self) -> String {
        let Self { node, since, ancestor, until, digest } = self;
        format!("{node:016x} {since} {ancestor:016x} {until} {digest:032x}\n")
    }

    fn parse(line: &str) -> Option<Self> {
        let [node, since, ancestor, until, digest] =
            line.split(' ').collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            node: u64::from_str_radix(node, 16).ok()?,
            since: since.parse().ok()?,
            ancestor: u64::from_str_radix(ancestor, 16).ok()?,
            until: until.parse().ok()?,
            digest: u128::from_str_radix(digest, 16).ok()?,
        })
    }
}

/// Whether the steps lead from the state `earlier` to the state `later`.
pub fn leads(steps: &[Step], earlier: &Header, later: &Header) -> bool {
    let (mut open, mut unused) = (vec![(later.node, later.time.as_millisecond())], steps.to_vec());
    let time = earlier.time.as_millisecond();
    while let Some((node, until)) = open.pop() {
        for step in unused.extract_if(.., |it| it.node == node && it.since <= until) {
            // Two replicas get one state a moment apart.
            let is_same = earlier.digest.is_some_and(|it| it.0 == step.digest) && time < step.since;
            if step.ancestor == earlier.node && (time <= step.until || is_same) {
                return true;
            }
            open.push((step.ancestor, step.until));
        }
    }
    false
}

pub async fn read(replica: &Replica) -> Result<Vec<Step>> {
    let text = replica.store.get(&key(replica), 0..BYTES_MAX).await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&text).lines().filter_map(Step::parse).collect())
}

/// Notes that the state `later` follows from each of the `earlier` ones, where its writer is another.
pub async fn note(replica: &Replica, earlier: &[Header], later: &Header) -> Result<()> {
    // Litestream's files have no node id.
    let others = earlier.iter().filter(|it| ![0, later.node].contains(&it.node));
    let mut new: Vec<_> = others.map(|it| Step::between(it, later)).collect();
    if new.is_empty() {
        return Ok(());
    }
    if !replica.store.keys().is_empty() {
        new.iter_mut().for_each(|step| step.digest = 0);
    }
    let steps = [read(replica).await?, new].concat();
    let text: String =
        steps[steps.len().saturating_sub(STEPS_MAX)..].iter().map(Step::line).collect();
    replica.store.put(&key(replica), text.into(), Put::OVERWRITE).await.map(drop)
}

fn key(replica: &Replica) -> String {
    format!("{}{KEY}", replica.prefix)
}
