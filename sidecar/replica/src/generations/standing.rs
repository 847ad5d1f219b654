//! Whether the generations or the LTX files beside them have the newer state.
//!
//! A store's times are renewed by a touch or a copy. So whoever takes a replica over notes, by name,
//! which files of 0.3 it has left behind.

use base::{Code, Context, Error, Result, Txid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use store::Put;

use super::{Generations, Place};
use crate::{Catalog, Replica, point};

const NOTE_NAME: &str = "after-litestream-0.3.json";
const NOTE_BYTES_MAX: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// There are none, or the LTX files are newer.
    Superseded,
    /// There is no LTX file.
    Alone,
    /// They were written after the newest LTX file, or else touched or copied.
    Contested,
}

/// The note that LTX files have taken over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upgrade {
    /// The note counts only once the replica has this TXID.
    txid: u64,
    /// Until then, the generations had the newest state.
    pub time: Timestamp,
    /// The last file of each generation.
    ends: Vec<String>,
}

impl Upgrade {
    pub fn new(generations: &Generations, txid: Txid, time: Timestamp) -> Self {
        let ends = generations.ends().iter().map(Place::to_string).collect();
        Self { txid: txid.get(), time, ends }
    }

    /// A damaged note is as good as none.
    pub async fn read(replica: &Replica) -> Result<Option<Self>> {
        let bytes = replica.store.get(&key(replica), 0..NOTE_BYTES_MAX).await?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub async fn write(&self, replica: &Replica) -> Result<()> {
        let (key, note) = (key(replica), serde_json::to_vec(self).map_err(Error::failed)?);
        let written = replica.store.put(&key, note.into(), Put::OVERWRITE).await;
        written.map(drop).during(|| format!("write {key}"))
    }

    pub fn covers(&self, generations: &Generations, catalog: &Catalog) -> bool {
        let ends: Vec<_> = self.ends.iter().filter_map(|end| Place::parse(end)).collect();
        catalog.newest().is_some_and(|it| it.get() >= self.txid) && !generations.go_beyond(&ends)
    }
}

fn key(replica: &Replica) -> String {
    format!("{}{NOTE_NAME}", replica.prefix)
}

impl Standing {
    /// It takes requests only if there are files of both kinds.
    pub async fn of(
        generations: &Generations,
        replica: &Replica,
        catalog: &Catalog,
    ) -> Result<Self> {
        let Some(written) = generations.written() else { return Ok(Self::Superseded) };
        let Some(newest) = catalog.ends().pop() else {
            return check_built_in().map(|()| Self::Alone);
        };
        // Copying renews the listed times of LTX files too, but a header keeps its own.
        let is_superseded =
            Upgrade::read(replica).await?.is_some_and(|it| it.covers(generations, catalog))
                || written <= point::captured(replica, catalog, &newest).await?;
        if is_superseded {
            Ok(Self::Superseded)
        } else {
            check_built_in().map(|()| Self::Contested)
        }
    }

    /// For work that only LTX files can serve.
    pub fn require_ltx(self) -> Result<()> {
        let how = match self {
            Self::Superseded => return Ok(()),
            Self::Alone => "has only files of Litestream 0.3",
            Self::Contested => "has files of Litestream 0.3 that look newer than the others",
        };
        let cause = format!("the replica {how}, in generations/");
        Err(Error::of(Code::ReplicaLayoutUnsupported, cause).with_hint(
            "start `replicate` to upgrade it. Until then, use `restore`, `history`, `query` or `verify`",
        ))
    }
}

/// Everything that reads a generation's files comes after this.
pub fn check_built_in() -> Result<()> {
    if cfg!(feature = "litestream03") {
        return Ok(());
    }
    let cause =
        "the replica has files of Litestream 0.3 (generations/), which this build cannot read";
    Err(Error::of(Code::ReplicaLayoutUnsupported, cause)
        .with_hint("use a build with the cargo feature litestream03"))
}
