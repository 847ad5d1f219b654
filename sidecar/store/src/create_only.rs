//! Finding out whether a provider enforces create-only writes, before anything relies on them.
//!
//! Some accept the condition and overwrite anyway, so one that we do not know is probed: an object
//! is written, created again, and deleted. The result is saved in a local file, so that a restart
//! sends no request for it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use base::clock::{Clock, SystemClock};
use base::mutex::lock;
use base::{Code, Context, Error, Result};
use bytes::Bytes;

use crate::{Put, SharedStore, Written};

/// How the name of a probe's object starts. A process that is killed may leave one behind.
pub const PROBE_NAME: &str = ".swamp-sidecar-probe-";
/// An older result is still used, but is checked again in the background: another server may have
/// taken the place of the one that was probed.
const RECHECK_AFTER: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Support {
    Enforced,
    /// The condition is accepted, and the write overwrites.
    Ignored,
    /// The condition must not be sent.
    Rejected,
}

/// What is known of one bucket or folder.
#[derive(Default)]
pub struct CreateOnly {
    /// The endpoint and the bucket, if they need a probe.
    unproven: OnceLock<String>,
    support: Mutex<Option<Support>>,
    required: AtomicBool,
    warned: AtomicBool,
    probing: tokio::sync::Mutex<()>,
}

impl CreateOnly {
    pub(crate) fn distrust(&self, service: String) {
        self.unproven.get_or_init(|| service);
    }

    pub(crate) fn is_distrusted(&self) -> bool {
        self.unproven.get().is_some()
    }

    pub(crate) fn set(&self, support: Support) {
        *lock(&self.support) = Some(support);
    }

    pub(crate) fn is_known(&self) -> bool {
        lock(&self.support).is_some()
    }

    pub(crate) fn is_lacking(&self) -> bool {
        lock(&self.support).is_some_and(|support| support != Support::Enforced)
    }

    /// Whether a write should carry the condition. After [`require`], one that could overwrite fails.
    pub(crate) fn condition(&self, how: Put) -> Result<bool> {
        if how.create_only && self.is_lacking() {
            if self.required.load(Ordering::Relaxed) {
                return Err(lacking());
            }
            self.warn();
        }
        Ok(how.create_only && *lock(&self.support) != Some(Support::Rejected))
    }

    pub(crate) fn warn(&self) {
        if !self.warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the store does not enforce create-only writes, so we look for another writer \
                 before each upload; two that upload at the same moment can still overwrite each \
                 other, so never run two on one replica"
            );
        }
    }
}

/// For a writer that can do without: whether the store enforces create-only writes. It calls this
/// before its first write, and [`Store::has_create_only`](crate::Store::has_create_only) afterwards.
///
/// A probe's object goes under `prefix`, and its result in the file `memo`.
pub async fn check(store: &SharedStore, prefix: &str, memo: &Path) -> Result<bool> {
    find_out(store, prefix, Some(memo)).await?;
    Ok(store.has_create_only())
}

/// For a lease: fails unless the store enforces create-only writes. From now on, so does every
/// create-only write that turns out to be unable to keep its promise.
pub async fn require(store: &SharedStore, memo: Option<&Path>) -> Result<()> {
    if !store.capabilities().may_hold_leases {
        let name = store.backend().name();
        let message = format!(
            "a store of type {name} cannot hold a lease: it does not promise that of two \
             create-only writes exactly one wins"
        );
        return Err(Error { message, ..lacking() });
    }
    let is_lacking = match store.create_only().await? {
        Some(known) => {
            known.required.store(true, Ordering::Relaxed);
            find_out(store, "", memo).await?;
            known.is_lacking()
        }
        None => !store.has_create_only(),
    };
    if is_lacking { Err(lacking()) } else { Ok(()) }
}

fn lacking() -> Error {
    let message = "the store does not enforce create-only writes, so two writers could both take \
                   the lease";
    Error::of(Code::BucketLacksCreateOnly, message)
        .with_hint("use a store that has conditional writes, or `replicate` with a single writer")
}

async fn find_out(store: &SharedStore, prefix: &str, memo: Option<&Path>) -> Result<()> {
    let Some(known) = store.create_only().await? else { return Ok(()) };
    let Some(service) = known.unproven.get() else { return Ok(()) };
    let _one_at_a_time = known.probing.lock().await;
    let saved = memo.and_then(|memo| load(memo, service));
    // A refusal never rests on an old result.
    let usable = saved.filter(|_| !known.required.load(Ordering::Relaxed) || saved == Some(true));
    let is_old = |memo: &&Path| {
        let age = memo.metadata().and_then(|file| file.modified()).map(|time| time.elapsed());
        !matches!(age, Ok(Ok(age)) if age < RECHECK_AFTER)
    };
    if lock(&known.support).is_none() {
        match usable {
            None => probe(store, prefix, &known).await?,
            Some(enforced) => {
                known.set(if enforced { Support::Enforced } else { Support::Ignored })
            }
        }
        if let Some(memo) = memo.filter(|_| usable.is_some()).filter(is_old) {
            // Saving first keeps short-lived processes from all starting a probe that they cut off.
            save(memo, &known);
            let (store, prefix) = (store.clone(), prefix.to_owned());
            let (memo, known) = (memo.to_owned(), known.clone());
            tokio::spawn(async move {
                probe(&store, &prefix, &known).await.ok();
                save(&memo, &known);
            });
        }
    }
    if let Some(memo) = memo.filter(|_| saved != Some(!known.is_lacking())) {
        save(memo, &known);
    }
    Ok(())
}

async fn probe(store: &SharedStore, prefix: &str, known: &CreateOnly) -> Result<()> {
    let (key, action) = (probe_key(prefix), || "probe for create-only writes");
    let _ = store.put(&key, probe_content(), Put::OVERWRITE).await.during(action)?;
    let again = store.put(&key, probe_content(), Put::CREATE).await;
    // A bucket may forbid deletions. The object then stays, and harms nothing.
    store.delete(&[key]).await.ok();
    match again {
        Ok(Written::Exists) => known.set(Support::Enforced),
        Ok(Written::Stored) if !known.is_lacking() => known.set(Support::Ignored),
        other => drop(other.during(action)?),
    }
    Ok(())
}

pub(crate) fn probe_key(prefix: &str) -> String {
    format!("{prefix}{PROBE_NAME}{}", SystemClock.uuid())
}

pub(crate) fn probe_content() -> Bytes {
    "swamp-sidecar wrote this to test the store. It can be deleted.\n".into()
}

fn load(memo: &Path, service: &str) -> Option<bool> {
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(memo).ok()?).ok()?;
    saved["enforced"].as_bool().filter(|_| saved["service"] == service)
}

/// A failure only costs another probe at the next start.
fn save(memo: &Path, known: &CreateOnly) {
    let saved =
        serde_json::json!({"service": known.unproven.get(), "enforced": !known.is_lacking()});
    base::files::replace(memo, saved.to_string().as_bytes()).ok();
}
