//! What a restore leaves in the state folder, for the next restore and the next replicator.

use base::paths::parent;
use base::sys::fs::FileIdentity;
use base::{Pgno, Result, Txid};
use ltx::Header;
use ltx::page_table::PageTable;
use replica::assemble::Assembly;

use super::draft::Draft;
use super::install::Mode;
use super::local::Records;
use super::scratch::CreatedFolders;
use super::{Request, Target};
use crate::db_header::Counters;
use crate::state_dir::{Event, Origin, Receipt, SavedTable, Settled, Stamp};

/// A state that has just been put in place.
pub(super) struct Installed<'a> {
    pub request: &'a Request,
    pub assembly: &'a Assembly,
    pub mode: Mode,
    /// The highest TXID that the replica listed.
    pub newest: Option<Txid>,
    /// The file as it was left, and the pages that only its WAL has.
    pub settled: Option<(Settled, Vec<Pgno>)>,
    pub had_state_dir: bool,
}

impl Installed<'_> {
    /// A state without a TXID cannot be recorded, and the old records no longer speak for the file.
    pub fn forget_old_file(self) {
        if self.had_state_dir {
            self.request.state_dir.remove_litestream_generation();
            self.request.state_dir.disown_file();
        }
    }

    pub fn record(self, draft: &mut Draft, records: &mut Records, has_kept_a_copy: bool) {
        // Without a receipt, the next restore might have to keep yet another copy.
        let is_wanted = self.request.remember || has_kept_a_copy || self.had_state_dir;
        if is_wanted && let Err(error) = self.write(draft, records) {
            tracing::warn!(%error, "the next restore or upload may move the whole database");
        }
    }

    fn write(self, draft: &mut Draft, records: &mut Records) -> Result<()> {
        let Self { request, assembly, mode, newest, settled, had_state_dir } = self;
        let (state_dir, digest) = (&request.state_dir, assembly.table.digest());
        let receipt = Receipt {
            header: Header { digest: Some(digest), ..assembly.header },
            plan: assembly.plan_id,
            sound: assembly.avoided.is_empty(),
            fingerprint: draft.state.fingerprint(),
            originals: std::mem::take(&mut draft.originals),
        };
        let file = request.db.metadata()?;
        let _parents = CreatedFolders::up_to(parent(state_dir.path()))?;
        state_dir.save_receipt(&receipt)?;
        let stamp = |saved: &PageTable| {
            let Some((file, in_wal)) = settled else { return };
            // SQLite changes page 1 by itself.
            let differing = saved.differing_from(&draft.state.table).chain([Pgno::FIRST]);
            let except = differing.chain(in_wal).collect();
            state_dir
                .save_stamp(&Stamp { digest: saved.digest(), pages: saved.pages(), except }, file);
        };
        if request.resumes_uploads {
            state_dir.saved_table().inspect(|saved| stamp(&saved.table));
            return Ok(());
        }
        state_dir.unpin_tables()?;
        let Header { max: txid, time, commit, .. } = assembly.header;
        let is_earlier =
            request.is_earlier || (request.target != Target::Latest && newest > Some(txid));
        state_dir.start_origins(Origin {
            event: if is_earlier { Event::RolledBack } else { Event::Restored },
            txid,
            digest,
            time,
            file: FileIdentity::of(&file),
            counters: Counters::of(&draft.state.first_page, commit),
            ..Origin::NONE
        })?;
        if mode != Mode::Follow {
            state_dir.remove_litestream_cache()?;
            let saved = SavedTable { txid, table: assembly.table.clone() };
            let appended = records.saved.take().and_then(|(old, budget)| {
                budget?.append(&saved, &saved.table.differing_from(&old).collect::<Vec<_>>())
            });
            appended.map_or_else(|| state_dir.save_table(&saved), Ok)?;
        }
        stamp(&assembly.table);
        state_dir.share_like(&file, !had_state_dir);
        Ok(())
    }
}
