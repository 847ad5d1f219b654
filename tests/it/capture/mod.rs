//! Capture and upload, judged by the bytes that come back.

mod costs;
mod limits;
mod workload;

use crate::support::*;

/// Restores one TXID, and insists on exactly these bytes.
#[track_caller]
fn assert_txid_is(sb: &Sandbox, tool: Tool, replica: &Backend, txid: u64, expected: &[u8]) {
    let restored = sb.restore(tool, replica, &["-txid", &format!("{txid:016x}")]);
    let found = std::fs::read(&restored).unwrap();
    assert!(found == expected, "TXID {txid} restores to other bytes");
    std::fs::remove_file(restored).unwrap();
}
