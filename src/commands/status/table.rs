//! `status` as Litestream prints it: a row for each replica of each database of a config.

use std::path::Path;
use std::process::ExitCode;

use base::{Result, printable};
use daemon::config::{Database, Replication, expand_path, real_path};
use daemon::inspect::{self, Finding};
use serde_json::json;
use supervisor::failover::RoleFile;

use crate::cli::ConfigArgs;
use crate::output;

pub async fn print(config: &ConfigArgs, filter: Option<&Path>, json: bool) -> Result<ExitCode> {
    let config = config.load()?;
    let mut databases: Vec<_> =
        config.databases().iter().flat_map(Database::replications).collect();
    if let Some(wanted) = filter.map(expand_path).transpose()? {
        databases.retain(|database| real_path(&database.settings.db) == real_path(&wanted));
    }
    let standbys: Vec<_> =
        databases.iter().map(|it| RoleFile::of_standby(&it.settings.state_dir)).collect();
    let others = databases.iter().zip(&standbys).filter(|(_, standby)| standby.is_none());
    let others: Vec<_> = others.map(|(database, _)| database.clone()).collect();
    let mut others = inspect::findings(&config, &others).await.into_iter();
    let findings: Vec<_> = standbys
        .iter()
        .filter_map(|it| it.as_ref().map(RoleFile::finding).or_else(|| others.next()))
        .collect();
    let is_healthy = !findings.iter().any(Finding::is_problem);
    let rows = databases.iter().zip(&findings).map(|(it, found)| (cells(it, found), it, found));
    if json {
        let item = |([database, status, txid, wal, _], it, found): (
            [String; 5],
            &Replication,
            &Finding,
        )| {
            let mut item = json!({ "database": database, "status": status, "local_txid": txid, "wal_size": wal });
            it.name.iter().for_each(|name| item["replica"] = json!(name));
            found.reason.iter().for_each(|reason| item["reason"] = json!(reason));
            found.hint.iter().for_each(|hint| item["hint"] = json!(hint));
            item
        };
        output::json(&rows.map(item).collect::<Vec<_>>())?;
    } else {
        let header = ["database", "status", "local txid", "wal size", "replica"];
        let cells = rows.clone().map(|(cells, ..)| cells);
        if databases.iter().any(|it| it.name.is_some()) {
            output::table(header, cells)?;
        } else {
            let [header @ .., _] = header;
            output::table(header, cells.map(|[cells @ .., _]| cells))?;
        }
        for ([db, ..], it, Finding { reason, hint, .. }) in rows {
            let db = it.name.as_ref().map(|name| format!("{db}, replica {name}")).unwrap_or(db);
            reason.iter().for_each(|why| output::note(printable(&format!("Warning: {db}: {why}"))));
            hint.iter().for_each(|hint| output::note(printable(&format!("Hint: {hint}"))));
        }
    }
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn cells(replication: &Replication, Finding { status, txid, .. }: &Finding) -> [String; 5] {
    let (db, name) = (&replication.settings.db, replication.name.as_deref().unwrap_or("-"));
    let wal_size = if db.exists() { si_bytes(inspect::wal_bytes(db)) } else { "-".into() };
    let txid = txid.map_or("-".into(), |txid| txid.to_string());
    [db.display().to_string(), status.to_string(), txid, wal_size, name.into()]
}

/// Two significant digits at least, as in `4.2 MB` and `16 kB`.
fn si_bytes(bytes: u64) -> String {
    let power = bytes.checked_ilog(1000).unwrap_or(0);
    let value = (bytes as f64 / 1000f64.powi(power as i32) * 10.0).round() / 10.0;
    let decimals = usize::from(power > 0 && value < 10.0);
    format!("{value:.decimals$} {}B", ["", "k", "M", "G", "T", "P", "E"][power as usize])
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_read_as_litestreams_do() {
        let sizes = [0, 32, 4152, 9990, 16_512, 4_161_232].map(super::si_bytes);
        assert_eq!(sizes, ["0 B", "32 B", "4.2 kB", "10 kB", "16 kB", "4.2 MB"]);
    }
}
