//! `diff`.

use std::process::ExitCode;

use base::clock::blocking;
use base::{Result, printable};
use query::diff::{Change, Comparison, RowChange, SchemaChange, Table};
use query::remote::Remote;
use query::sql::Value;
use replica::pages::Cache;
use replica::timeline::{Point, Wanted};
use serde_json::json;

use crate::timeline::{self, POINT_HELP, TimelineArgs};
use crate::{output, rows};

/// Show what changed between two points: the schema, and the rows of each table
///
/// Rows are matched by primary key, or by rowid where there is none. Both states are read straight
/// from the bucket, as by `query`.
#[derive(clap::Args)]
#[command(after_help = format!("{POINT_HELP}

Examples:
  swamp-sidecar diff --replica s3://bucket/app '10 minutes ago'
  swamp-sidecar diff --replica s3://bucket/app --rows before-migration after-migration"))]
pub struct Args {
    #[command(flatten)]
    timeline: TimelineArgs,

    /// Print each row that differs, in place of the counts. With --json, one object a line
    #[arg(long)]
    rows: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// The old state
    #[arg(value_name = "POINT")]
    from: Wanted,

    /// The new state
    #[arg(value_name = "POINT", default_value = "latest")]
    to: Wanted,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (history, cache) = (args.timeline.open().await?, Cache::default());
    let from = timeline::find(&*history, &args.from).await?;
    let to = timeline::find(&*history, &args.to).await?;
    let (old, new) =
        futures::try_join!(Remote::open(from.state, &cache), Remote::open(to.state, &cache))?;
    blocking(move || {
        let comparison = Comparison::open(old, new)?;
        match args.rows {
            true => print_rows(&comparison, args.json),
            false => print_counts(&comparison, [from.point, to.point], args.json),
        }
    })
    .await?;
    Ok(ExitCode::SUCCESS)
}

fn print_counts(comparison: &Comparison, [from, to]: [Point; 2], json: bool) -> Result<()> {
    let (schema, mut tables) = (comparison.schema()?, Vec::new());
    for table in comparison.tables()? {
        let [mut added, mut changed, mut removed] = [0u64; 3];
        comparison.rows(&table, |row| {
            *match row.change {
                Change::Added => &mut added,
                Change::Changed => &mut changed,
                Change::Removed => &mut removed,
            } += 1;
            Ok(())
        })?;
        if added + changed + removed > 0 {
            tables.push((table.name, [added, changed, removed]));
        }
    }
    if json {
        let point = |point: Point| json!({ "id": point.id, "time": format!("{:.3}", point.time) });
        let table = |(name, [added, changed, removed]): (String, [u64; 3])| json!({ "name": name, "added": added, "changed": changed, "removed": removed });
        return output::json(&json!({
            "from": point(from),
            "to": point(to),
            "schema": schema.iter().map(schema_json).collect::<Vec<_>>(),
            "tables": tables.into_iter().map(table).collect::<Vec<_>>(),
        }));
    }
    output::line(format!("From {from} to {to}"))?;
    schema.iter().try_for_each(print_schema)?;
    if tables.is_empty() {
        return output::line("No row differs");
    }
    let line = |(name, counts): (String, [u64; 3])| {
        let [added, changed, removed] = counts.map(|count| count.to_string());
        [name, added, changed, removed]
    };
    output::table(["TABLE", "ADDED", "CHANGED", "REMOVED"], tables.into_iter().map(line))
}

fn print_rows(comparison: &Comparison, json: bool) -> Result<()> {
    for change in comparison.schema()? {
        match json {
            true => output::line(output::printable_json(&schema_json(&change).to_string()))?,
            false => print_schema(&change)?,
        }
    }
    let show = if json { row_json } else { row_text };
    for table in comparison.tables()? {
        comparison.rows(&table, |row| output::line(show(&table, row)))?;
    }
    Ok(())
}

fn print_schema(change: &SchemaChange) -> Result<()> {
    let SchemaChange { change, kind, name, old_sql, new_sql } = change;
    output::line(printable(&format!("{} {kind} {name}", change.name())))?;
    for (sign, sql) in [('-', old_sql), ('+', new_sql)] {
        for line in sql.iter().flat_map(|sql| sql.lines()) {
            output::line(format!("  {sign} {}", printable(&line.replace('\t', "  "))))?;
        }
    }
    Ok(())
}

fn schema_json(change: &SchemaChange) -> serde_json::Value {
    let SchemaChange { change, kind, name, old_sql, new_sql } = change;
    json!({ "change": change.name(), "type": kind, "name": name, "old": old_sql, "new": new_sql })
}

fn row_text(table: &Table, RowChange { old, new, .. }: RowChange) -> String {
    let side = |(sign, row): (char, Option<Vec<Value>>)| {
        let values: Vec<_> = row?.iter().map(rows::literal).collect();
        Some(printable(&format!("{sign} {} ({})", table.name, values.join(", "))))
    };
    [('-', old), ('+', new)].into_iter().filter_map(side).collect::<Vec<_>>().join("\n")
}

fn row_json(table: &Table, RowChange { change, old, new }: RowChange) -> String {
    let side = |row: Option<Vec<_>>, names| row.map_or("null".into(), |it| rows::json(names, &it));
    let (old, new) = (side(old, table.old_columns()), side(new, table.new_columns()));
    let (change, name) = (change.name(), output::printable_json(&json!(table.name).to_string()));
    format!(r#"{{"change":"{change}","table":{name},"old":{old},"new":{new}}}"#)
}
