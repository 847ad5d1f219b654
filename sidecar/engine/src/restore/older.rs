//! Which state of the replica the old database can supply, so that a restore fetches only the rest.

use replica::assemble::OlderState;

use super::Request;
use super::install::Mode;
use super::local::{Existing, Output, Records};

/// With more than one page in this many changed, reading whole files is the cheaper way back.
const CHANGED_SHARE_MAX: u32 = 4;

pub(super) fn find(
    found: &Output,
    records: &Records,
    request: &Request,
    mode: Mode,
) -> Option<OlderState> {
    before_changes(found, records, request).or_else(|| as_it_is(found, records, request, mode))
}

/// The state that the old database had at the hint, if it has changed a part of its pages since.
fn before_changes(found: &Output, records: &Records, request: &Request) -> Option<OlderState> {
    let (state, digest) = found.state().zip(request.hint_digest)?;
    if state.table.digest() == digest || records.receipt_of(state).is_some() {
        return None;
    }
    let table = request.state_dir.earlier_table(digest)?;
    let lacking: Vec<_> = table.differing_from(&state.table).collect();
    let is_little = lacking.len() <= (table.pages().0 / CHANGED_SHARE_MAX) as usize;
    (is_little && table.page_size() == state.table.page_size()).then_some(OlderState {
        table,
        hint: request.hint,
        origin: None,
        lacking,
    })
}

/// The old database as a state of the replica to build on, with the best guess at its TXID.
fn as_it_is(
    found: &Output,
    records: &Records,
    request: &Request,
    mode: Mode,
) -> Option<OlderState> {
    let state = found.state()?;
    let mut table = state.table.clone();
    let receipt = records.receipt_of(state);
    if let Some(receipt) = receipt {
        receipt.undo_differences(&mut table);
    }
    let hint = match records.classify(found) {
        Existing::Restored(txid) | Existing::Replicated(txid) => Some(txid),
        Existing::Altered => request.hint.or(records.replicated.first().map(|saved| saved.0)),
        Existing::Missing | Existing::Unreadable => return None,
    };
    let origin = receipt.filter(|_| mode == Mode::Follow).map(|receipt| receipt.header);
    Some(OlderState { table, hint, origin, lacking: Vec::new() })
}
