//! A writer that turns encryption on, or changes the recipients.
//!
//! It claims a TXID under the new keys, which stops any other writer, and writes a snapshot of it,
//! so that the newest state needs no older file. The record comes last: until then, the next start
//! does it all again, and the newest file keeps out a writer without the key.

use base::{Result, Txid};
use jiff::Timestamp;
use store::Put;

use super::Record;
use crate::maintain::Policy;
use crate::{Catalog, Replica, total_size};

#[derive(Clone, Debug)]
pub struct Rekeying {
    before: Option<Record>,
    /// The newest TXID from before. A replica that had none needs no further snapshot.
    pub after: Option<Txid>,
}

impl Rekeying {
    /// Refuses keys that may not write the replica. `None` if they change nothing.
    pub async fn needed(replica: &Replica, files: &Catalog) -> Result<Option<Self>> {
        let keys = replica.store.keys();
        // The listing has refused a writer without keys, if that needs them.
        if keys.is_empty() {
            return Ok(None);
        }
        keys.check_writable()?;
        let before = Record::read(&replica.store, &replica.record_key()).await?;
        before.iter().try_for_each(|record| record.check_change(keys, "the replica"))?;
        Ok((before != Some(Record::new(keys))).then(|| Self { before, after: files.newest() }))
    }

    /// Once the snapshot is stored. A writer that runs once has no `policy`.
    pub async fn finish(
        &self,
        replica: &Replica,
        files: &Catalog,
        policy: Option<&Policy>,
        now: Timestamp,
    ) -> Result<()> {
        let record = Record::new(replica.store.keys());
        record.write(&replica.store, &replica.record_key(), Put::OVERWRITE).await?;
        let recipients = record.recipients();
        let old: Vec<_> =
            files.iter().filter(|it| Some(it.id.max) <= self.after).copied().collect();
        if old.is_empty() {
            tracing::info!("the replica is encrypted for {recipients}");
            return Ok(());
        }
        let names = replica.store.children(&replica.prefix).await.unwrap_or_default();
        if names.iter().any(|name| name == "generations/") {
            tracing::warn!(
                "the files of Litestream 0.3 in generations/ stay as they are and never expire; \
                 delete or move that folder"
            );
        }
        let state = match &self.before {
            Some(before) => format!("encrypted for {}", before.recipients()),
            None => "plain".into(),
        };
        let expiry = match policy {
            Some(policy) if policy.delete => format!(
                "Retention deletes them from {:.0} on, as newer files replace them",
                now.checked_add(policy.snapshot_retention).unwrap_or(Timestamp::MAX)
            ),
            Some(_) => "Retention is off, so they do not expire".into(),
            None => "Retention deletes them once snapshot.retention has passed (24h by default), \
                     as newer files replace them"
                .into(),
        };
        tracing::warn!(
            "the replica is now encrypted for {recipients}, but {} earlier files of {} bytes stay \
             {state}. {expiry}; tags keep their copies. `swamp-sidecar encrypt` rewrites all of \
             them now",
            old.len(),
            total_size(&old),
        );
        Ok(())
    }
}
