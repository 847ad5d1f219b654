//! `-allow-bury` holds for one start, so that a setting left behind does not disarm admission.
//!
//! That it has been used is noted in the replica, since the next accident may take the state folder
//! too. A start without the setting makes it available again.

use base::Result;
use bytes::Bytes;
use replica::Replica;
use store::Put;

use crate::state_dir::StateDir;

const KEY: &str = "allow-bury";
const USED: &[u8] = b"used\n";
/// Overwriting needs no right to delete.
const FREE: &[u8] = b"free\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consent {
    NotGiven,
    Given,
    Spent,
}

pub async fn look_up(is_set: bool, replica: &Replica, dir: &StateDir) -> Result<Consent> {
    if !is_set {
        if dir.is_consent_spent() {
            renew(replica, dir).await;
        }
        return Ok(Consent::NotGiven);
    }
    if !is_used(replica).await? {
        return Ok(Consent::Given);
    }
    tracing::warn!("-allow-bury has been used on this replica and has no more effect; remove it");
    Ok(Consent::Spent)
}

pub async fn spend(replica: &Replica, dir: &StateDir) -> Result<()> {
    write(replica, USED).await?;
    dir.set_consent_spent(true)
}

pub async fn renew(replica: &Replica, dir: &StateDir) {
    let renew = async {
        if is_used(replica).await? {
            write(replica, FREE).await?;
        }
        dir.set_consent_spent(false)
    };
    if let Err(error) = renew.await {
        tracing::warn!(%error, "cannot make -allow-bury available again");
    }
}

pub async fn was_ever_given(replica: &Replica) -> Result<bool> {
    Ok(read(replica).await?.is_some())
}

async fn is_used(replica: &Replica) -> Result<bool> {
    Ok(read(replica).await?.as_deref() == Some(USED))
}

async fn read(replica: &Replica) -> Result<Option<Bytes>> {
    replica.store.get(&key(replica), 0..USED.len() as u64).await
}

async fn write(replica: &Replica, note: &'static [u8]) -> Result<()> {
    replica.store.put(&key(replica), Bytes::from_static(note), Put::OVERWRITE).await.map(drop)
}

fn key(replica: &Replica) -> String {
    format!("{}{KEY}", replica.prefix)
}
