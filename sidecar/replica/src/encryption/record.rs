//! The record of whom a replica or a datastore is encrypted for.
//!
//! Whoever can write to the bucket can change it. So it only ever refuses a writer, and never
//! supplies a recipient.

use std::collections::BTreeSet;

use base::{Code, Context, Error, Result};
use serde::{Deserialize, Serialize};
use store::encryption::{KeyNames, RECIPIENT_VAR};
use store::{Keys, Put, SharedStore};

pub const RECORD_NAME: &str = "encryption.json";
const RECORD_BYTES_MAX: u64 = 64 << 10;

/// Whether it is a refusal of the keys, which says nothing of what the replica holds.
pub fn is_about_keys(error: &Error) -> bool {
    use Code::*;
    matches!(
        error.code,
        Some(
            EncryptionKeyMissing
                | EncryptionKeyWrong
                | EncryptionKeysUnusable
                | EncryptionRecipientsDiffer
                | EncryptionUnfinished
        )
    )
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Empty if the record is damaged.
    recipients: BTreeSet<String>,
    /// A datastore's files are being rewritten for the recipients.
    pub unfinished: bool,
}

impl Record {
    pub fn new(keys: &Keys) -> Self {
        Self { recipients: keys.recipient_names().0, unfinished: false }
    }

    /// What is known of a record that is damaged or lost: that there is encryption.
    pub fn unknown() -> Self {
        Self { recipients: BTreeSet::new(), unfinished: true }
    }

    pub async fn read(store: &SharedStore, key: &str) -> Result<Option<Self>> {
        let bytes = store.get(key, 0..RECORD_BYTES_MAX).await?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(|_| Self::unknown())))
    }

    pub async fn write(&self, store: &SharedStore, key: &str, how: Put) -> Result<()> {
        let record = serde_json::to_vec(self).map_err(Error::failed)?;
        store.put(key, record.into(), how).await.map(drop).during(|| format!("write {key}"))
    }

    pub fn recipients(&self) -> KeyNames {
        KeyNames(self.recipients.clone())
    }

    /// Refuses keys that would not open new files. `what` is the replica or the datastore.
    pub fn check_reader(&self, keys: &Keys, what: &str) -> Result<()> {
        let (own, recipients) = (keys.identity_names(), self.recipients());
        let may_open = recipients.overlap(&own) || (recipients.0.is_empty() && !own.0.is_empty());
        if may_open { Ok(()) } else { Err(keys.cannot_open(what, &recipients)) }
    }

    /// Refuses keys that may not become the recipients. Recipients that the identities merely imply
    /// change nothing, or a forgotten flag would lock somebody out.
    pub fn check_change(&self, keys: &Keys, what: &str) -> Result<()> {
        self.check_reader(keys, what)?;
        match keys.has_own_recipients() || self.recipients.is_empty() {
            true => Ok(()),
            false => self.check_recipients(keys, what).map_err(|error| {
                error.with_hint(format!(
                    "name the recipients, the present ones or to change the key only the new, with \
                     --age-recipient, in {RECIPIENT_VAR}, or in the config's age.recipients"
                ))
            }),
        }
    }

    /// Refuses a writer whose files would not be for exactly the recipients of the `record`.
    pub fn check_writer(record: Option<&Self>, keys: &Keys, what: &str) -> Result<()> {
        match record {
            None if keys.is_empty() => Ok(()),
            None => Err(Error::of(
                Code::EncryptionRecipientsDiffer,
                format!("keys were given, but {what} is not encrypted"),
            )
            .with_hint(
                "leave the keys out, or turn encryption on: for a datastore with `encrypt`, and \
                 for a replica by starting `replicate` with them",
            )),
            Some(record) => {
                record.check_reader(keys, what)?;
                record.check_finished(what)?;
                record.check_recipients(keys, what).and(keys.check_writable())
            }
        }
    }

    /// The same for the record at `key`. Whoever has no keys could not have listed an encrypted
    /// replica, and so sends no request.
    pub(crate) async fn check_stored(store: &SharedStore, key: &str) -> Result<()> {
        if store.keys().is_empty() {
            return Ok(());
        }
        Self::check_writer(Self::read(store, key).await?.as_ref(), store.keys(), "the replica")
    }

    pub fn check_finished(&self, what: &str) -> Result<()> {
        if !self.unfinished {
            return Ok(());
        }
        Err(Error::of(Code::EncryptionUnfinished, format!("{what} is only partly encrypted"))
            .with_hint(
                "no turn can write until `encrypt` has ended; run it again if it was interrupted",
            ))
    }

    fn check_recipients(&self, keys: &Keys, what: &str) -> Result<()> {
        let (recipients, own) = (self.recipients(), keys.recipient_names());
        if recipients == own {
            return Ok(());
        }
        let message = format!("{what} is encrypted for {recipients}, but these keys are for {own}");
        let hint = match recipients.0.is_subset(&own.0) && !keys.has_own_recipients() {
            true => "leave out the identities that are no longer recipients".into(),
            false => format!(
                "name exactly its recipients with --age-recipient, in {RECIPIENT_VAR}, or in the \
                 config's age.recipients"
            ),
        };
        Err(Error::of(Code::EncryptionRecipientsDiffer, message).with_hint(hint))
    }
}
