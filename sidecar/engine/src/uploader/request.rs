//! What a caller can ask of an uploader, and what it gets back.

use base::Txid;

use super::upload::Image;
use crate::request_queue::RequestQueue;

pub type SyncQueue = RequestQueue<SyncRequest, Reached>;

/// What a round must do beyond uploading the changes.
#[derive(Clone, Copy, Debug)]
pub struct SyncRequest {
    /// Somebody waits to hear that their commits are restorable, or that the replica is ours.
    pub proof: bool,
    /// The caller holds the datastore's lease, so the lineage's standing need not be asked.
    pub in_turn: bool,
    pub listing: bool,
    /// Hand back every page of the state reached.
    pub image: bool,
    /// Write a new snapshot, however whole the replica looks.
    pub repair: bool,
    /// Stop afterwards.
    pub last: bool,
}

impl SyncRequest {
    pub const UNASKED: Self = Self {
        proof: false,
        in_turn: false,
        listing: false,
        image: false,
        repair: false,
        last: false,
    };
    pub const PROOF: Self = Self { proof: true, ..Self::UNASKED };
    pub const SYNC: Self = Self { in_turn: true, ..Self::PROOF };
    pub const LISTING: Self = Self { listing: true, ..Self::PROOF };
    pub const IMAGE: Self = Self { image: true, ..Self::PROOF };
    pub const REPAIR: Self = Self { repair: true, ..Self::LISTING };
    pub const LAST: Self = Self { last: true, ..Self::PROOF };

    pub fn and(self, other: Self) -> Self {
        Self {
            proof: self.proof || other.proof,
            in_turn: self.in_turn || other.in_turn,
            listing: self.listing || other.listing,
            image: self.image || other.image,
            repair: self.repair || other.repair,
            last: self.last || other.last,
        }
    }
}

/// The replica restores every commit made before the request at this TXID.
#[derive(Clone)]
pub struct Reached {
    pub txid: Txid,
    pub image: Option<Image>,
}
