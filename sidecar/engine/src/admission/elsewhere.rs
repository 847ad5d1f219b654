//! What a database's other replicas, and the records of them, say of it and of this replica.

use ltx::Header;

use super::local::Local;
use super::rules::Elsewhere;
use super::siblings::Sibling;
use crate::order::Order;
use crate::state_dir::{Event, StateDir};

#[derive(Default)]
pub struct Found {
    pub facts: Elsewhere,
    /// Another replica has been sent a later state than this one's newest.
    pub is_outdated: bool,
    /// A replica that has records here is not heard from.
    pub has_unheard: bool,
    /// The node id and time of a later state of another replica, which the database follows from.
    pub went_on: Option<Header>,
}

/// `newest` and `dir` are this replica's.
pub fn gather(
    local: &Local,
    newest: Option<Header>,
    dir: &StateDir,
    siblings: &[Sibling],
) -> Found {
    let digest = local.database.table.digest();
    let last_of = |dir: &StateDir| dir.origins().pop().filter(|it| it.event != Event::Disowned);
    let records: Vec<_> =
        dir.of_other_replicas().filter_map(|dir| Some((last_of(&dir)?, dir))).collect();
    let later = || records.iter().filter(|it| it.0.is_later_than(newest));
    let is_heard = |dir: &StateDir| siblings.iter().any(|it| it.state_dir == *dir);
    let heard_until = siblings.iter().filter_map(|it| Some(it.newest?.time)).max();
    let unheard = || later().filter(|it| !is_heard(&it.1) && Some(it.0.time) > heard_until);

    // This copy went on from our newest state to one that it has recorded, and has only moved on since.
    let ours = newest.filter(|it| it.node == local.node);
    let latest = local.continued.iter().map(|it| it.1).max();
    let went_on = ours.zip(latest).filter(|(ours, time)| *time > ours.time);
    let went_on = went_on.map(|(ours, time)| Header { time, digest: None, ..ours });
    let is_vouched_for =
        |it: &Sibling| it.has_admitted && matches!(it.order, Order::Newer | Order::Same);

    let differs = |it: &Header| newest.is_none_or(|ours| ours.digest != it.digest);
    let states = |order| {
        let those = siblings.iter().filter(move |it| it.order == order);
        those.filter_map(move |it| Some((it.newest.filter(differs)?, &it.state_dir)))
    };
    let is_untouched = |(state, dir): &(Header, &StateDir)| {
        let receipt = dir.receipt().filter(|it| it.fingerprint == local.database.fingerprint);
        state
            .digest
            .is_some_and(|it| it == digest || receipt.is_some_and(|r| r.header.digest == Some(it)))
    };
    let is_restored = |(state, dir): (Header, &StateDir)| {
        last_of(dir).is_some_and(|it| {
            it.event.is_restore() && it.file == local.file && it.describes(&state)
        })
    };
    let has_newer = states(Order::Newer).next().is_some();
    let is_rival = |it: &Sibling| it.has_moved_on || it.order == Order::Unknown;
    let facts = Elsewhere {
        follows: went_on.is_some() || siblings.iter().any(is_vouched_for),
        is_older_replica: states(Order::Older).find(is_untouched).map(|it| it.0.max),
        came_from_older_replica: states(Order::Older).any(is_restored),
        may_be_newer: has_newer || siblings.iter().any(is_rival) || unheard().next().is_some(),
        rolled_back: records
            .iter()
            .any(|it| it.0.event == Event::RolledBack && it.0.file == local.file),
    };
    Found {
        facts,
        is_outdated: has_newer || later().next().is_some(),
        went_on,
        has_unheard: records.iter().any(|it| !is_heard(&it.1)),
    }
}

/// Consent has made the database the newest state, so no record of a rollback stands against it.
pub fn forget_rollbacks(dir: &StateDir) {
    let is_rolled_back = |dir: &StateDir| dir.last_restore().is_some_and(|it| it.is_rollback);
    dir.of_other_replicas().filter(is_rolled_back).for_each(|dir| dir.disown_file());
}
