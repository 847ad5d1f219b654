//! The facts that only the replica's files can give. Reading them costs as much as a restore.

use std::collections::{HashMap, HashSet};

use super::btree::as_trunk;
use base::{Error, Kind, PageCount, Pgno, Result};
use ltx::Header;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use replica::history::{Visitor, finest_steps, visit};
use replica::{Catalog, Replica};

use super::local::Database;
use super::pages::PageHistory;
use super::rows::{Age, RowHistory};
use super::rules::HistoryFacts;
use crate::capture::View;
use crate::db_header::{self, Counters, Trend};

const NEVER: Age = Age::MAX;
const TRUNKS_MAX: usize = 4096;

/// A replica's files, read newest first.
pub struct History {
    database: Database,
    files: Vec<File>,
    /// For each page, the oldest file so far that has it.
    oldest: Vec<Age>,
    /// The least size that the database has had in the files before this one.
    smallest: PageCount,
    /// Page 1 of the newest state.
    first_page: Option<Vec<u8>>,
    /// The pages of the newest state that could be trunks of its freelist.
    trunks: HashMap<u32, (u32, Vec<u32>)>,
    rows: RowHistory,
    /// The files lead from nothing to the newest TXID.
    is_whole: bool,
    /// They start from the file that a restore starts from.
    has_restores_base: bool,
    pub found_damage: bool,
}

struct File {
    header: Header,
    pages: Vec<(Pgno, PageHash)>,
    first_page_content: Option<PageHash>,
}

pub struct Findings {
    pub facts: HistoryFacts,
    /// The replica's newest state is the database's, but for the way in which it was installed.
    pub is_same: bool,
    /// Of the newest state, if it is certainly what a restore gives.
    pub table: Option<PageTable>,
}

impl History {
    /// Reads around files that are damaged.
    pub async fn read(replica: &Replica, catalog: &Catalog, database: &Database) -> Result<Self> {
        let (mut readable, newest) = (catalog.clone(), catalog.latest()?);
        loop {
            let steps = finest_steps(&readable);
            let plan = readable.plan(newest).ok();
            let history = Self {
                database: database.clone(),
                files: Vec::new(),
                oldest: Vec::new(),
                smallest: PageCount(u32::MAX),
                first_page: None,
                trunks: HashMap::new(),
                rows: RowHistory::default(),
                is_whole: plan.is_some(),
                has_restores_base: plan.is_some_and(|plan| plan.first() == steps.last()),
                found_damage: readable.len() < catalog.len(),
            };
            match visit(replica, &steps, history).await {
                Ok(history) => return Ok(history),
                Err(failure) => match (failure.error.kind, failure.file) {
                    (Kind::Damaged, Some(file)) => drop(readable.remove(file)),
                    (Kind::NotFound, Some(_)) => return Err(Error::unavailable(failure.error)),
                    _ => return Err(failure.error),
                },
            }
        }
    }

    /// The age of the file that did away with a page of the file being read.
    fn replaced(&self, page: Pgno) -> Option<Age> {
        let rewritten = self.oldest.get(page.index()).copied().filter(|&age| age != NEVER);
        let cut_off = || self.files.iter().rposition(|file| !file.header.commit.holds(page));
        rewritten.max((!self.smallest.holds(page)).then(cut_off).flatten().map(|age| age as Age))
    }

    /// `view` is of the database, or of a later state of it.
    pub fn compare(mut self, view: &View) -> Result<Findings> {
        let pages = self.page_history();
        let newest = pages.newest().cloned().unwrap_or_else(|| PageTable::new(view.page_size()));
        let differing: Vec<_> = self.database.table.differing_from(&newest).collect();
        for batch in differing.chunks(ltx::batch_pages(view.page_size())) {
            for (&page, content) in
                batch.iter().zip(view.read(batch)?.chunks(view.page_size().bytes()))
            {
                self.rows.see_database(page, content, self.database.reserved_bytes);
            }
        }

        let (free, ours) = (self.free_pages(), self.database.counters);
        let theirs = self.first_page.map_or(ours, |page| Counters::of(&page, newest.pages()));
        let trend = ours.trend_since(&theirs);
        let txids: Vec<_> =
            self.files.iter().map(|file| file.header.min..=file.header.max).collect();
        let facts = HistoryFacts {
            pages: pages.evidence(view, &self.database.rewritten)?,
            rows: self.rows.evidence(&txids, &free, trend == Trend::SchemaTouched),
            trend,
            has_freed_pages: ours.has_freed_pages_since(&theirs),
            has_higher_change_counter: ours.changes > theirs.changes,
            has_lower_user_version: ours.user_version < theirs.user_version,
            is_whole: self.is_whole,
        };
        // Without a digest, a file before a snapshot may be wrong in a way that the snapshot mended.
        let promised = self.files.first().and_then(|file| file.header.digest);
        let is_certain =
            self.is_whole && promised.map_or(self.has_restores_base, |it| it == newest.digest());
        let is_same = self.is_whole && pages.ends_in_database();
        Ok(Findings { facts, is_same, table: is_certain.then_some(newest) })
    }

    /// The newest state's free pages, which may still hold deleted rows.
    fn free_pages(&mut self) -> HashSet<u32> {
        let mut next = self
            .first_page
            .as_ref()
            .map_or(0, |page| db_header::field(page, db_header::FIRST_TRUNK));
        let mut free = HashSet::new();
        while let Some((after, leaves)) = self.trunks.remove(&next) {
            free.extend(leaves);
            next = after;
        }
        free
    }

    fn page_history(&mut self) -> PageHistory {
        let database = &self.database;
        let mut history = PageHistory::new(database.table.clone());
        let mut first_page_content = None;
        for (step, file) in self.files.iter_mut().rev().enumerate() {
            first_page_content = file.first_page_content.or(first_page_content);
            let is_database = |table: &PageTable| {
                first_page_content.is_some_and(|content| {
                    db_header::fingerprint(table, content) == database.fingerprint
                })
            };
            let Header { max, commit, page_size, .. } = file.header;
            let written = std::mem::take(&mut file.pages).into_iter();
            if step > 0 {
                history.step(max, commit, written, is_database);
                continue;
            }
            let mut table = PageTable::new(page_size);
            written.for_each(|(page, hash)| table.set(page, hash));
            table.resize(commit);
            let is_database = is_database(&table);
            history.start(max, table, is_database);
        }
        history
    }
}

impl Visitor for History {
    fn file(&mut self, header: Header) {
        self.smallest = self.smallest.min(header.commit);
        self.files.push(File { header, pages: Vec::new(), first_page_content: None });
    }

    fn page(&mut self, page: Pgno, content: &[u8]) {
        let (age, replaced) = (self.files.len() as Age - 1, self.replaced(page));
        let hash = PageHash::of(page, content);
        let is_shared = replaced.is_none() && self.database.table.get(page) == Some(hash);
        self.rows.see_replica(
            page,
            content,
            self.database.reserved_bytes,
            age,
            replaced,
            is_shared,
        );

        if replaced.is_none() && self.trunks.len() < TRUNKS_MAX {
            self.trunks.extend(as_trunk(content).map(|trunk| (page.get(), trunk)));
        }

        self.oldest.resize(self.oldest.len().max(page.index() + 1), NEVER);
        self.oldest[page.index()] = age;
        let file = &mut self.files[age as usize];
        file.pages.push((page, hash));
        if page == Pgno::FIRST {
            file.first_page_content = Some(db_header::first_page_content(content));
            self.first_page.get_or_insert_with(|| content.to_vec());
        }
    }
}
