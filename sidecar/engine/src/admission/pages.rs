//! Comparing a database with the versions that its pages have had.
//!
//! A page that holds what the replica has since replaced shows a copy that missed that commit. A
//! version that came back more than once shows nothing, since the application can evidently make it.
//! Nor does one that a commit is seen to have made again.

use std::collections::{BTreeMap, BTreeSet};

use base::{PageCount, Pgno, Result, Txid};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;

use super::btree::holds_data;
use super::rules::PageEvidence;
use crate::capture::View;

/// Each candidate is read, so only the latest are weighed.
const CANDIDATES_MAX: usize = 4096;

/// Takes the states of a history, oldest first.
pub struct PageHistory {
    database: PageTable,
    /// The newest state so far.
    state: Option<PageTable>,
    /// The TXID of each state, and whether it is the database's.
    states: Vec<(Txid, bool)>,
    /// The pages whose version in the database has come or gone.
    sightings: BTreeMap<Pgno, Sighting>,
    has_changes: bool,
}

#[derive(Clone, Copy, Default)]
struct Sighting {
    /// How often the database's version has been replaced.
    gone: u32,
    /// The state in which it last came or went.
    step: usize,
}

impl PageHistory {
    pub fn new(database: PageTable) -> Self {
        Self {
            database,
            state: None,
            states: Vec::new(),
            sightings: BTreeMap::new(),
            has_changes: false,
        }
    }

    pub fn start(&mut self, txid: Txid, table: PageTable, is_database: bool) {
        self.state = Some(table);
        self.states.push((txid, is_database));
    }

    /// `is_database` tells from the state's table whether it is the database's.
    pub fn step(
        &mut self,
        txid: Txid,
        size: PageCount,
        written: impl Iterator<Item = (Pgno, PageHash)>,
        is_database: impl FnOnce(&PageTable) -> bool,
    ) {
        let Some(state) = &mut self.state else { return };
        for (page, hash) in written {
            let (before, ours) = (state.get(page), self.database.get(page));
            if before != Some(hash) && ours.is_some() && (ours == before || ours == Some(hash)) {
                let sighting = self.sightings.entry(page).or_default();
                sighting.gone += u32::from(ours == before);
                sighting.step = self.states.len();
            }
            self.has_changes |= page != Pgno::FIRST;
            state.set(page, hash);
        }
        state.resize(size);
        self.states.push((txid, is_database(state)));
    }

    pub fn newest(&self) -> Option<&PageTable> {
        self.state.as_ref()
    }

    pub fn newest_digest(&self) -> Option<Digest> {
        self.newest().map(PageTable::digest)
    }

    /// Whether any page but the first has changed in this history.
    pub fn has_changes(&self) -> bool {
        self.has_changes
    }

    pub fn ends_in_database(&self) -> bool {
        self.states.last().is_some_and(|&(_, is_database)| is_database)
    }

    /// `view` is of the database, or of a later state of it. Commits are known to have written
    /// the `rewritten` pages since the newest state.
    pub fn evidence(&self, view: &View, rewritten: &BTreeSet<Pgno>) -> Result<PageEvidence> {
        let runs = self.states.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
        let earlier_state = match runs.collect::<Vec<_>>()[..] {
            [run] if !self.ends_in_database() => run.last().map(|&(txid, _)| txid),
            _ => None,
        };

        let is_newest = |page| self.newest().and_then(|it| it.get(page)) == self.database.get(page);
        let mut candidates: Vec<_> = (self.sightings.iter())
            .filter(|&(&page, _)| is_newest(page) || !rewritten.contains(&page))
            .filter(|&(&page, sighting)| sighting.gone == u32::from(!is_newest(page)))
            .map(|(&page, sighting)| (sighting.step, page, sighting.gone > 0))
            .collect();
        candidates.sort_unstable_by(|a, b| b.cmp(a));
        candidates.truncate(CANDIDATES_MAX);

        let mut evidence = PageEvidence { earlier_state, ..PageEvidence::default() };
        let (mut stale, mut confirming) = (0u32, 0);
        for step in candidates.chunk_by(|a, b| a.0 == b.0) {
            for &(_, page, is_stale) in step {
                if holds_data(page, &view.read(&[page])?) {
                    *if is_stale { &mut stale } else { &mut confirming } += 1;
                }
            }
            evidence.stale = evidence.stale.max(stale.saturating_sub(confirming));
        }
        evidence.confirmed = confirming > 0;
        Ok(evidence)
    }
}
