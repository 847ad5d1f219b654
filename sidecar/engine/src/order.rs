//! Which of two replicas of one database has the newer state.
//!
//! TXIDs cannot say, since each replica counts its own uploads. Nor can the store's times, since a
//! late upload or a compaction stores an old state anew. But a header has the time at which its state
//! was captured, and a node id. While a database has several replicas, its capture keeps one id only
//! for as long as each state follows from the last and has a later time. Between ids,
//! the replicas' notes of `succession` decide, or else the headers of their earlier files.

use std::sync::Arc;

use base::Result;
use futures::{StreamExt, TryStreamExt, stream};
use ltx::Header;
use replica::point::is_about_one_file;
use replica::{Catalog, FileId, Replica};
use tokio::sync::OnceCell;

use crate::succession::{self, Step, leads};

/// How many of a replica's latest states are searched for the other's.
const STATES_MAX: usize = 512;
const READS_AT_ONCE: usize = 32;

/// The newest state of a replica.
#[derive(Clone)]
pub struct Tip {
    pub header: Header,
    replica: Replica,
    earlier: Arc<[FileId]>,
    steps: Arc<OnceCell<Vec<Step>>>,
    /// The headers of this state and the earlier ones, newest first.
    history: Arc<OnceCell<Vec<Header>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Same,
    Newer,
    Older,
    /// Each may have commits that the other lacks.
    Unknown,
}

impl Tip {
    /// `header` is that of the newest file in `catalog`.
    pub fn new(replica: &Replica, catalog: &Catalog, header: Header) -> Self {
        let earlier = catalog.ends().into_iter().rev().map(|file| file.id).take(STATES_MAX);
        Self {
            header,
            replica: replica.clone(),
            earlier: earlier.collect(),
            steps: Arc::default(),
            history: Arc::default(),
        }
    }

    /// How this state stands to the other. It takes requests only if their writers differ.
    pub async fn compare(&self, other: &Self) -> Result<Order> {
        if let Some(order) = by_newest(&self.header, &other.header) {
            return Ok(order);
        }
        let (ours, theirs) = futures::try_join!(self.steps(), other.steps())?;
        if let Some(order) = by_steps(&[&ours[..], theirs].concat(), &self.header, &other.header) {
            return Ok(order);
        }
        let (ours, theirs) = futures::try_join!(self.history(), other.history())?;
        Ok(by_history(ours, theirs))
    }

    async fn steps(&self) -> Result<&Vec<Step>> {
        self.steps.get_or_try_init(|| succession::read(&self.replica)).await
    }

    async fn history(&self) -> Result<&Vec<Header>> {
        let read = |index: usize| async move {
            match self.replica.header(self.earlier[index]).await {
                Err(error) if is_about_one_file(&error) => Ok(None),
                header => header,
            }
        };
        let read_all = async {
            let headers = stream::iter(0..self.earlier.len()).map(read).buffered(READS_AT_ONCE);
            let headers: Vec<_> = headers.try_collect().await?;
            Ok([self.header].into_iter().chain(headers.into_iter().flatten()).collect())
        };
        self.history.get_or_try_init(|| read_all).await
    }
}

fn is_same_state(a: &Header, b: &Header) -> bool {
    a.digest.is_some() && a.digest == b.digest
}

/// Litestream's files have no node id.
fn is_no_earlier(a: &Header, b: &Header) -> bool {
    a.node != 0 && a.node == b.node && a.stamp() >= b.stamp()
}

fn one_way(forward: bool, backward: bool) -> Option<Order> {
    (forward != backward).then_some(if forward { Order::Newer } else { Order::Older })
}

fn by_newest(a: &Header, b: &Header) -> Option<Order> {
    one_way(is_no_earlier(a, b), is_no_earlier(b, a)).or(is_same_state(a, b).then_some(Order::Same))
}

fn by_steps(steps: &[Step], a: &Header, b: &Header) -> Option<Order> {
    one_way(leads(steps, b, a), leads(steps, a, b))
}

/// A replica is the newer if it has had the other's newest state, or a later one of the same writer.
fn by_history(a: &[Header], b: &[Header]) -> Order {
    let by = |has_had: fn(&[Header], &[Header]) -> bool| one_way(has_had(a, b), has_had(b, a));
    by(has_had_later).or_else(|| by(has_had_same)).unwrap_or(Order::Unknown)
}

fn has_had_later(ours: &[Header], theirs: &[Header]) -> bool {
    ours.iter().any(|file| is_no_earlier(file, &theirs[0]))
}

/// A database can come back to a digest that it has had, so the clocks must agree as well.
fn has_had_same(ours: &[Header], theirs: &[Header]) -> bool {
    theirs[0].time < ours[0].time && ours.iter().any(|file| is_same_state(file, &theirs[0]))
}

#[cfg(test)]
mod tests {
    use base::{PageCount, PageSize, Txid};
    use jiff::Timestamp;
    use ltx::digest::Digest;

    use super::*;

    /// Oldest first. `b7:3` is state 3, which node `b` captured at second 7. Node `L` is Litestream.
    fn history(files: &str) -> Vec<Header> {
        let header = |file: &str| {
            let (node, (second, state)) = (file.as_bytes()[0], file[1..].split_once(':').unwrap());
            Header {
                page_size: PageSize::new(512).unwrap(),
                commit: PageCount(1),
                min: Txid::FIRST,
                max: Txid::FIRST,
                time: Timestamp::from_second(second.parse().unwrap()).unwrap(),
                node: if node == b'L' { 0 } else { node.into() },
                digest: (node != b'L').then(|| Digest(state.parse().unwrap())),
            }
        };
        files.split(' ').rev().map(header).collect()
    }

    #[test]
    fn notes_of_succession_order_states_whose_files_are_gone() {
        let step = |files| Step::between(&history(files)[1], &history(files)[0]);
        let steps = ["a3:3 b5:5", "b7:7 c8:8"].map(step);
        for (earlier, later, is_shown) in [
            ("a2:2", "c9:9", true),
            ("a4:3", "b5:5", true),
            ("a4:4", "c9:9", false),
            ("a6:3", "c9:9", false),
            ("b8:0", "c9:9", false),
            ("a2:2", "b4:4", false),
        ] {
            let order = by_steps(&steps, &history(later)[0], &history(earlier)[0]);
            assert_eq!(order, is_shown.then_some(Order::Newer), "{earlier} {later}");
        }
    }

    #[test]
    fn a_state_is_newer_only_if_it_is_shown_to_follow_from_the_other() {
        for (why, a, b, expected) in [
            ("fewer uploads, but a later one", "a1:1 a9:9", "a1:1 a2:2 a3:3", Order::Newer),
            ("one state, by two writers", "a1:1", "b5:1", Order::Same),
            ("a value set and set back", "a1:1 a3:1", "a1:1 a2:2", Order::Newer),
            ("a new machine went on from A", "a1:1 a3:3 b5:5", "a2:2", Order::Newer),
            ("it went on from B, and A has more", "a1:1 a3:3", "a2:2 b5:5", Order::Unknown),
            (
                "it came back to B's state, or never left it",
                "a1:1 a3:3",
                "a2:2 b5:2",
                Order::Unknown,
            ),
            ("its clock is behind", "a8:1 a9:2 b1:3", "a8:1", Order::Newer),
            ("it came back to an old state", "a1:1 a2:2 b3:1", "a1:1 a2:2", Order::Newer),
            ("the state is known by its digest", "b4:2 b5:5", "a2:2", Order::Newer),
            ("that may have come round again", "a1:2 a2:1", "b5:2", Order::Unknown),
            ("Litestream went on in A", "a1:1 L2:2", "a1:1", Order::Newer),
            ("Litestream wrote both", "L1:1 L2:2", "L1:1", Order::Unknown),
            ("two databases", "a1:1", "b2:2", Order::Unknown),
        ] {
            let order = |a: &[Header], b: &[Header]| {
                by_newest(&a[0], &b[0]).unwrap_or_else(|| by_history(a, b))
            };
            let (a, b) = (history(a), history(b));
            let reverse = if expected == Order::Newer { Order::Older } else { expected };
            assert_eq!((order(&a, &b), order(&b, &a)), (expected, reverse), "{why}");
        }
    }
}
