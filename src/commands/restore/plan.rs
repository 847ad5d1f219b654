//! `restore -dry-run`.

use std::path::Path;

use base::Result;
use replica::FileInfo;
use serde_json::json;

use super::goal::Goal;
use crate::output::{self, whole_seconds};

pub async fn run(json: bool, source: &Path, output: &Path, goal: &Goal) -> Result<()> {
    let files = replica::point::plan(&goal.replica, goal.target).await?;
    let (source, output) = (base::redact(&source.to_string_lossy()), output.to_string_lossy());
    let backend = goal.replica.store.backend().name();
    let (min, max) = (files[0].id.min, files[files.len() - 1].id.max);
    if json {
        let item = |&FileInfo { id, size, time }| {
            json!({
                "level": id.level.get(),
                "name": id.name(),
                "min_txid": id.min.to_string(),
                "max_txid": id.max.to_string(),
                "size": size,
                "timestamp": whole_seconds(time),
            })
        };
        return output::json(&json!({
            "source": source,
            "target_path": output,
            "replica": backend,
            "min_txid": min.to_string(),
            "max_txid": max.to_string(),
            "files": files.iter().map(item).collect::<Vec<_>>(),
        }));
    }
    output::line(format!(
        "Restore plan:\n  source: {}\n  target: {}\n  replica: {backend}\n  txid range: {min} - {max}\n\n\
         Files to fetch:",
        base::printable(&source),
        base::printable(&output),
    ))?;
    let row = |&FileInfo { id, size, time }| {
        let (level, min, max) = (id.level.to_string(), id.min.to_string(), id.max.to_string());
        [level, id.name(), min, max, size.to_string(), whole_seconds(time)]
    };
    let columns = ["level", "file", "min_txid", "max_txid", "size", "timestamp"];
    output::table(columns, files.iter().map(row))
}
