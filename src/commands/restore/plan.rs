//! `restore -dry-run`.

use std::path::Path;

use base::{Result, printable, redact};
use engine::generations::{Source, choose};
use replica::FileInfo;
use replica::generations::{Plan, Stored};
use serde_json::{Value, json};

use super::goal::Goal;
use crate::output::{self, whole_seconds};

/// The part of a plan that depends on the kind of files.
struct Files {
    /// The range of states as a line of text, and as JSON.
    range: (String, Value),
    items: Vec<Value>,
}

pub async fn run(json: bool, source: &Path, db: &Path, goal: &Goal) -> Result<()> {
    let (source, db) = (redact(&source.to_string_lossy()), db.to_string_lossy());
    let backend = goal.replica.store.backend().name();
    let chosen = choose(&goal.replica, goal.target, goal.pick, &std::env::temp_dir()).await?;
    let Files { range: (range, fields), items } = match &chosen {
        Source::Ltx(replica) => of_ltx(&replica::point::plan(replica, goal.target).await?),
        Source::Generation(plan) => of_generation(plan),
    };
    if json {
        let mut plan = json!({ "source": source, "target_path": db, "replica": backend });
        for (name, value) in fields.as_object().into_iter().flatten() {
            plan[name] = value.clone();
        }
        plan["files"] = items.into();
        return output::json(&plan);
    }
    output::line(format!(
        "Restore plan:\n  source: {}\n  target: {}\n  replica: {backend}\n  {range}\n\nFiles to fetch:",
        printable(&source),
        printable(&db),
    ))?;
    match chosen {
        Source::Ltx(_) => {
            table(["level", "file", "min_txid", "max_txid", "size", "timestamp"], &items)
        }
        Source::Generation(_) => table(["file", "size", "timestamp"], &items),
    }
}

fn table<const N: usize>(columns: [&str; N], items: &[Value]) -> Result<()> {
    let cell = |item: &Value, column| match &item[if column == "file" { "name" } else { column }] {
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    output::table(columns, items.iter().map(|item| columns.map(|column| cell(item, column))))
}

fn of_ltx(files: &[FileInfo]) -> Files {
    let (min, max) = (files[0].id.min.to_string(), files[files.len() - 1].id.max.to_string());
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
    Files {
        range: (format!("txid range: {min} - {max}"), json!({ "min_txid": min, "max_txid": max })),
        items: files.iter().map(item).collect(),
    }
}

fn of_generation(plan: &Plan) -> Files {
    let [min, max] = [plan.snapshot.at, plan.end().at].map(|at| format!("{:08x}", at.index));
    let name = plan.generation.to_string();
    let item = |Stored { key, size, time, .. }: &Stored| json!({ "name": key, "size": size, "timestamp": whole_seconds(*time) });
    Files {
        range: (
            format!("generation: {name}\n  index range: {min} - {max}"),
            json!({ "min_txid": "", "max_txid": "", "generation": name, "min_index": min, "max_index": max }),
        ),
        items: plan.files().map(item).collect(),
    }
}
