//! The files that swamp projects into a checkout, reduced to which commits they show.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use serde_json::{Value, json};

use super::Verdict;
use super::log::rows;

pub struct View {
    pub file: PathBuf,
    /// The txnId of each namespace, partition and seq.
    shown: BTreeMap<(String, String, i64), String>,
}

impl View {
    pub fn of(repository: &Path) -> Self {
        let file = repository.join(".swamp/_read_model_v3/checkout_view.json");
        Self { file, shown: BTreeMap::new() }
    }

    /// Catches up with a copy that swamp finds current, and so does not compare with what it shows.
    /// The log is not compacted.
    pub fn catch_up(&mut self, copy: &Path) -> Verdict {
        if let Ok(text) = fs::read(&self.file)
            && !serde_json::from_slice::<Value>(&text).is_ok_and(|it| it["rebuilding"] != true)
        {
            self.shown.clear();
        }
        let sql = "SELECT namespace, partition, seq, txn_id FROM commits";
        let log = rows::<(String, String, i64, String)>(&Connection::open(copy)?, sql, [])?;
        let log: BTreeMap<_, _> = log.into_iter().map(|it| ((it.0, it.1, it.2), it.3)).collect();
        for (place, txn_id) in log.clone() {
            self.shown.entry(place).or_insert(txn_id);
        }
        fs::create_dir_all(self.file.parent().expect("a folder"))?;
        fs::write(&self.file, json!({ "rebuilding": false }).to_string())?;
        ensure!(self.shown == log, "the checkout shows dropped commits, or has skipped new ones");
        Ok(())
    }
}
