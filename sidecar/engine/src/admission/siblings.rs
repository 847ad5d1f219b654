//! How the gates of one database's replicas take turns.
//!
//! Each shows the others its replica's newest state. The newest replica judges first, and alone may
//! catch the database up. If it admits the database, so do all that it is known to follow from.
//! Nothing is uploaded while a replica that may have other commits is still judging, so a refusal
//! leaves all as they were. A replica that does not answer is not waited for, and judges when it does.

use std::sync::Arc;
use std::time::Duration;

use base::{Error, Result};
use futures::future::join_all;
use ltx::Header;
use ltx::digest::Digest;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::capture::Attachment;
use crate::order::{Order, Tip};
use crate::state_dir::StateDir;

/// How long a replica has to answer at a start, if it is the only one or is waited for.
pub const ANSWER_WAIT: Duration = Duration::from_secs(5);
const UNAWAITED_ANSWER_WAIT: Duration = Duration::from_secs(2);
/// How long it may take to put two replicas in order.
const COMPARISON_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Siblings(Arc<watch::Sender<Round>>);

/// The admission of one attachment.
struct Round {
    attachment: Attachment,
    began: Instant,
    seats: Vec<Place>,
    /// Uploads have begun in this round.
    is_open: bool,
    /// They have in any.
    was_open: bool,
    /// A gate has found that some replica is not heard from.
    is_incomplete: bool,
}

#[derive(Clone, Default)]
struct Place {
    is_waited_for: bool,
    shown: Option<Shown>,
    verdict: Option<Verdict>,
    /// Its last attempt failed.
    is_failing: bool,
    has_left: bool,
    /// It has been sent a state other than the one that it admitted.
    has_moved_on: bool,
}

#[derive(Clone)]
pub struct Shown {
    pub holds: Holds,
    pub state_dir: StateDir,
    /// Whether the state folder knows its newest state, which makes its judgement cheap and sure.
    pub is_on_record: bool,
}

#[derive(Clone)]
pub enum Holds {
    Nothing,
    State(Tip),
    /// Its newest file is damaged, or is one of Litestream 0.3.
    Unreadable,
}

#[derive(Clone, Copy)]
pub struct Verdict {
    /// False if the database has been admitted by consent.
    pub descends: bool,
    pub database: Digest,
}

/// Another replica that has answered.
pub struct Sibling {
    index: usize,
    /// How it stands to ours.
    pub order: Order,
    pub newest: Option<Header>,
    pub state_dir: StateDir,
    /// It has found that the database descends from its newest state.
    pub has_admitted: bool,
    pub has_moved_on: bool,
}

/// One gate's place among the siblings.
pub struct Seat {
    siblings: Siblings,
    index: usize,
}

impl Siblings {
    pub fn new(are_waited_for: impl Iterator<Item = bool>) -> Self {
        let (attachment, seats) = (
            Attachment::default(),
            are_waited_for
                .map(|is_waited_for| Place { is_waited_for, ..Place::default() })
                .collect(),
        );
        let round = Round {
            attachment,
            began: Instant::now(),
            seats,
            is_open: false,
            was_open: false,
            is_incomplete: false,
        };
        Self(Arc::new(watch::Sender::new(round)))
    }

    pub fn seat(&self, index: usize) -> Seat {
        Seat { siblings: self.clone(), index }
    }

    /// Whether the database, as it is now attached, has been let through to any replica.
    pub fn is_open(&self) -> bool {
        self.0.borrow().is_open
    }

    /// Resolves when that is first so.
    pub async fn opened(&self) {
        self.until(|round| round.was_open).await;
    }

    pub fn leave(&self, index: usize) {
        self.0.send_modify(|round| round.seats[index].has_left = true);
    }

    async fn until(&self, is_met: impl FnMut(&Round) -> bool) {
        let _ = self.0.subscribe().wait_for(is_met).await;
    }
}

impl Seat {
    /// Shows this replica's state, and waits for the verdicts of those that judge before it. `None`
    /// if the database has been attached anew meanwhile.
    pub async fn consult(
        &self,
        attachment: Attachment,
        ours: Shown,
    ) -> Result<Option<Vec<Sibling>>> {
        self.siblings.0.send_modify(|round| {
            if attachment > round.attachment {
                for place in &mut round.seats {
                    let Place { is_waited_for, has_left, .. } = *place;
                    *place = Place { is_waited_for, has_left, ..Place::default() };
                }
                (round.attachment, round.began, round.is_open) =
                    (attachment, Instant::now(), false);
                round.is_incomplete = false;
            }
            if attachment == round.attachment {
                let place = &mut round.seats[self.index];
                (place.shown, place.is_failing) = (Some(ours.clone()), false);
            }
        });
        let began = self.siblings.0.borrow().began;
        for (kind, patience) in [(false, UNAWAITED_ANSWER_WAIT), (true, ANSWER_WAIT)] {
            let is_awaited = |it: &Place| {
                it.is_waited_for == kind && it.shown.is_none() && !it.is_failing && !it.has_left
            };
            let answered = self.siblings.until(|round| !round.seats.iter().any(is_awaited));
            let _ = timeout_at(began + patience, answered).await;
        }

        let seats = self.siblings.0.borrow().seats.clone();
        let shown = seats.into_iter().enumerate().filter(|&(index, _)| index != self.index);
        let shown: Vec<_> = shown.filter_map(|(index, it)| Some((index, it.shown?))).collect();
        let (orders, first) = rank((self.index, ours), &shown).await;
        if !self.wait_for(attachment, &first).await? {
            return Ok(None);
        }
        let round = self.siblings.0.borrow();
        let describe = |((index, theirs), order): ((usize, Shown), Order)| Sibling {
            index,
            order,
            newest: if let Holds::State(tip) = theirs.holds { Some(tip.header) } else { None },
            state_dir: theirs.state_dir,
            has_admitted: round.seats[index].verdict.is_some_and(|it| it.descends),
            has_moved_on: round.seats[index].has_moved_on,
        };
        Ok(Some(shown.into_iter().zip(orders).map(describe).collect()))
    }

    /// Gives this replica's verdict, and waits for those that may have other commits. False if the
    /// database has been attached anew meanwhile.
    pub async fn admit(
        &self,
        attachment: Attachment,
        verdict: Verdict,
        others: &[Sibling],
    ) -> Result<bool> {
        self.update(attachment, |round| round.seats[self.index].verdict = Some(verdict));
        let unordered = others.iter().filter(|it| it.order == Order::Unknown);
        let unordered: Vec<_> = unordered.map(|it| it.index).collect();
        let is_current = self.wait_for(attachment, &unordered).await?;
        self.update(attachment, |round| (round.is_open, round.was_open) = (true, true));
        Ok(is_current)
    }

    /// True for one gate of a round that is about to open while a replica is not heard from.
    /// `has_unheard` speaks for those that are no longer in the config.
    pub fn opens_without_all(&self, has_unheard: bool) -> bool {
        self.siblings.0.send_if_modified(|round| {
            let is_incomplete = has_unheard || round.seats.iter().any(|it| it.shown.is_none());
            is_incomplete && !round.is_open && !std::mem::replace(&mut round.is_incomplete, true)
        })
    }

    async fn wait_for(&self, attachment: Attachment, others: &[usize]) -> Result<bool> {
        let is_judging = |it: &Place| it.verdict.is_none() && !it.has_left;
        let mut outcome = Ok(true);
        let is_settled = |round: &Round| {
            let mut judging =
                others.iter().map(|&index| &round.seats[index]).filter(|it| is_judging(it));
            if round.attachment != attachment {
                outcome = Ok(false);
            } else if judging.clone().any(|it| it.is_failing) {
                let cause = "another replica may have commits that the database lacks, and has yet to admit it";
                outcome = Err(Error::unavailable(cause));
            } else {
                return judging.next().is_none();
            }
            true
        };
        self.siblings.until(is_settled).await;
        outcome
    }

    fn update(&self, attachment: Attachment, change: impl FnOnce(&mut Round)) {
        self.siblings.0.send_if_modified(|round| {
            (round.attachment == attachment).then(|| change(round)).is_some()
        });
    }

    pub fn fail(&self) {
        self.siblings.0.send_modify(|round| round.seats[self.index].is_failing = true);
    }

    /// Notes that a state is about to be uploaded.
    pub fn sends(&self, state: Digest) {
        self.siblings.0.send_if_modified(|round| {
            let place = &mut round.seats[self.index];
            place.has_moved_on |= place.verdict.is_some_and(|it| it.database != state);
            false
        });
    }

    /// Resolves when others have begun a round that this replica has yet to try to join.
    pub async fn summoned(&self) {
        let is_missed = |round: &Round| {
            let place = &round.seats[self.index];
            place.shown.is_none()
                && !place.is_failing
                && round.seats.iter().any(|it| it.shown.is_some())
        };
        self.siblings.until(is_missed).await;
    }
}

/// How each of the `others` stands to `ours`, and the seats of those that judge before it.
async fn rank(ours: (usize, Shown), others: &[(usize, Shown)]) -> (Vec<Order>, Vec<usize>) {
    let all: Vec<_> = others.iter().cloned().chain([ours]).collect();
    let (all, us) = (&all, others.len());
    let row = |a: usize| join_all(all.iter().map(move |it| compare(&it.1.holds, &all[a].1.holds)));
    let mut orders = join_all((0..all.len()).map(row)).await;
    let waits_for = |a: usize, b: usize| match orders[a][b] {
        Order::Same => (all[b].1.is_on_record, all[a].0) > (all[a].1.is_on_record, all[b].0),
        order => a != b && order == Order::Newer,
    };
    // States that come round again can give evidence in a circle, in which each would wait for ever.
    let mut behind_us = vec![us];
    while let Some(next) =
        (0..us).find(|&a| !behind_us.contains(&a) && behind_us.iter().any(|&b| waits_for(a, b)))
    {
        behind_us.push(next);
    }
    let (circular, first): (Vec<_>, Vec<_>) =
        (0..us).filter(|&b| waits_for(us, b)).partition(|b| behind_us.contains(b));
    let mut orders = orders.swap_remove(us);
    circular.into_iter().for_each(|b| orders[b] = Order::Unknown);
    (orders, first.into_iter().map(|b| all[b].0).collect())
}

async fn compare(theirs: &Holds, ours: &Holds) -> Order {
    match (theirs, ours) {
        (Holds::Nothing, _) => Order::Older,
        (_, Holds::Nothing) => Order::Newer,
        (Holds::State(theirs), Holds::State(ours)) => {
            let order = timeout(COMPARISON_WAIT, theirs.compare(ours)).await;
            order.ok().and_then(Result::ok).unwrap_or(Order::Unknown)
        }
        _ => Order::Unknown,
    }
}
