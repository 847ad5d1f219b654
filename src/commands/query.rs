//! `query`.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;

use base::clock::blocking;
use base::{Result, printable};
use query::remote::Remote;
use query::sql::{self, Sink, Value};
use query::vfs;
use replica::pages::Cache;
use replica::timeline::{Timeline, Wanted};

use crate::timeline::{self, POINT_HELP, TimelineArgs};
use crate::{output, rows};

const BUFFER_BYTES: usize = 64 << 10;

/// Run read-only SQL on the latest or an earlier state, straight from the bucket
///
/// Only the pages that the SQL needs are fetched, and nothing is written. Rows are printed as the
/// `sqlite3` shell prints them. Checksums cover whole files, so `restore` and `verify` check them
/// and this does not.
#[derive(clap::Args)]
#[command(after_help = format!("{POINT_HELP}

Examples:
  swamp-sidecar query --replica s3://bucket/app 'select count(*) from notes'
  swamp-sidecar query --replica s3://bucket/app --at '10 minutes ago' --json 'select * from notes'"))]
pub struct Args {
    #[command(flatten)]
    timeline: TimelineArgs,

    /// The state to read
    #[arg(long, value_name = "POINT", default_value = "latest")]
    at: Wanted,

    /// Print an array of objects for each statement
    #[arg(long, conflicts_with_all = ["csv", "header"])]
    json: bool,

    /// Print CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front
    #[arg(long)]
    csv: bool,

    /// Print the names of the columns first
    #[arg(long)]
    header: bool,

    /// One or more statements
    // SQL may start with a comment.
    #[arg(value_name = "SQL", allow_hyphen_values = true)]
    sql: String,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let pages = open(&*args.timeline.open().await?, &args.at).await?;
    let mode = match (args.json, args.csv) {
        (true, _) => Mode::Json,
        (_, true) => Mode::Csv,
        _ => Mode::List,
    };
    let is_terminal = stdout().is_terminal();
    let mut printer = Printer { mode, header: args.header, is_terminal, ..Printer::default() };
    blocking(move || {
        let outcome = sql::run(&vfs::open(pages)?, &args.sql, &mut printer);
        printer.flush().and(outcome)?;
        if printer.has_formulas {
            output::note("Note: text that a spreadsheet would run as a formula has an apostrophe in front; --json prints it as it is");
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

pub async fn open(timeline: &dyn Timeline, at: &Wanted) -> Result<Remote> {
    Remote::open(timeline::find(timeline, at).await?.state, &Cache::default()).await
}

/// Runs SQL that is [confined](query::confined). It blocks.
#[cfg(feature = "mcp")]
pub fn print_json(pages: Remote, sql: &str, deadline: std::time::Instant) -> Result<()> {
    let mut printer = Printer { mode: Mode::Json, ..Printer::default() };
    let outcome = query::confined::run(&vfs::open(pages)?, sql, &mut printer, Some(deadline));
    outcome.and_then(|()| printer.flush())
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    List,
    Csv,
    Json,
}

#[derive(Default)]
struct Printer {
    mode: Mode,
    header: bool,
    is_terminal: bool,
    columns: Vec<String>,
    /// Whether the statement at hand has given a row.
    has_rows: bool,
    has_formulas: bool,
    buffer: Vec<u8>,
}

impl Printer {
    fn line(&mut self, values: &[Value]) {
        let is_csv = self.mode == Mode::Csv;
        self.has_formulas |= is_csv && values.iter().any(rows::is_formula);
        let cells: Vec<_> =
            values.iter().map(if is_csv { rows::csv } else { rows::plain }).collect();
        let line = cells.join(if is_csv { &b',' } else { &b'|' });
        if self.is_terminal {
            // Line breaks and tabs pass, but nothing else that steers a terminal.
            for part in String::from_utf8_lossy(&line).split_inclusive(['\n', '\t']) {
                let text = part.trim_end_matches(['\n', '\t']);
                self.buffer.extend((printable(text) + &part[text.len()..]).as_bytes());
            }
        } else {
            self.buffer.extend(line);
        }
        self.buffer.push(b'\n');
    }

    fn flush(&mut self) -> Result<()> {
        output::bytes(&std::mem::take(&mut self.buffer))
    }
}

impl Sink for Printer {
    fn begin(&mut self, columns: Vec<String>) -> Result<()> {
        (self.columns, self.has_rows) = (columns, false);
        Ok(())
    }

    fn row(&mut self, values: Vec<Value>) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_rows, true);
        if self.mode == Mode::Json {
            self.buffer.extend(if is_first { "[" } else { ",\n" }.as_bytes());
            self.buffer.extend(rows::json(&self.columns, &values).as_bytes());
        } else {
            if is_first && self.header {
                let names = self.columns.iter().map(|name| Value::Text(name.clone().into()));
                self.line(&names.collect::<Vec<_>>());
            }
            self.line(&values);
        }
        if self.is_terminal || self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn end(&mut self) -> Result<()> {
        if self.mode == Mode::Json {
            self.buffer.extend(if self.has_rows { "]\n" } else { "[]\n" }.as_bytes());
        }
        Ok(())
    }
}
