//! `restore -all`.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base::sys::signal::Signals;
use base::{Code, Error, Result, printable};
use daemon::config::Config;
use daemon::newest::Choice;
use daemon::recovery::{self, Options, Outcome, Report};
use futures::StreamExt;
use serde::Serialize;

use crate::output::{self, whole_seconds};
use crate::progress::Progress;

#[derive(Clone, Copy)]
pub struct Reporting {
    pub json: bool,
    /// An empty replica is no failure.
    pub if_replica_exists: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Restored,
    Missing,
    Exists,
    Deleted,
    Ignored,
    Empty,
    Failed,
}

#[derive(Serialize)]
struct Line {
    db_path: String,
    status: Status,
    #[serde(flatten)]
    details: Details,
}

#[derive(Default, Serialize)]
struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    txid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replica: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    passed_over: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    message: String,
}

pub async fn run(config: Config, mut options: Options, how: Reporting) -> Result<ExitCode> {
    if config.entries.is_empty() {
        return Err(Error::usage("no databases specified in configuration"));
    }
    let mut signals = Signals::listen()?;
    let planning = async { Ok(recovery::plan(&config, &options, |_| true).await) };
    let plan = signals.unless_interrupted(planning).await?;

    let total = (plan.wanted.len() + plan.settled.len()) as u64;
    let shown = Arc::new((Progress::new("Restoring"), AtomicU64::new(0), AtomicU64::new(0)));
    let advance = {
        let shown = shown.clone();
        move |databases, fetched| {
            let add = |sum: &AtomicU64, more| sum.fetch_add(more, Ordering::Relaxed) + more;
            shown.0.databases(add(&shown.1, databases), total, add(&shown.2, fetched));
        }
    };
    let on_bytes = advance.clone();
    options.fetched = Some(Arc::new(move |bytes| on_bytes(0, bytes)));
    let mut reports = recovery::restore(plan, options);
    let mut lines = Vec::new();
    let all = async {
        while let Some(report) = reports.next().await {
            let line = Line::of(report, how);
            // A reader that has gone must not leave the machine half restored.
            let print = || drop((!how.json).then(|| output::line(line.text())));
            if std::io::stdout().is_terminal() {
                shown.0.above(print)
            } else {
                print()
            }
            advance(1, 0);
            lines.push(line);
        }
        Ok(())
    };
    let finished = signals.unless_interrupted(all).await;
    drop((reports, advance, shown));
    if how.json {
        lines.sort_by(|a, b| a.db_path.cmp(&b.db_path));
        output::json(&lines)?;
    }
    finished.and_then(|()| conclude(&lines))
}

fn conclude(lines: &[Line]) -> Result<ExitCode> {
    let count = |status| lines.iter().filter(|line| line.status == status).count();
    let counts = Status::ALL.into_iter().filter(|&status| count(status) > 0);
    let counts: Vec<_> = counts.map(|it| format!("{} {}", count(it), it.words().1)).collect();
    if count(Status::Failed) > 0 {
        return Err(Error::failed(format!("not every database is back: {}", counts.join(", ")))
            .with_hint("mend what failed and run it again; what exists is left as it is"));
    }
    output::note(counts.join(", "));
    if count(Status::Exists) > 0 {
        output::note("What was there is not compared with its replica; -force replaces it");
    }
    if count(Status::Deleted) > 0 {
        output::note(
            "To bring back what was deleted, pass -include-deleted, or restore it by its path",
        );
    }
    Ok(ExitCode::SUCCESS)
}

impl Status {
    const ALL: [Self; 7] = {
        use Status::*;
        [Restored, Missing, Exists, Deleted, Ignored, Empty, Failed]
    };

    /// In a line, and after a count.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Restored => ("restored", "restored"),
            Self::Missing => ("missing", "to restore"),
            Self::Exists => ("exists", "already there"),
            Self::Deleted => ("deleted", "deleted on purpose"),
            Self::Ignored => ("ignored", "ignored"),
            Self::Empty => ("empty", "with an empty replica"),
            Self::Failed => ("failed", "failed"),
        }
    }
}

impl Line {
    fn of(Report { path, outcome, .. }: Report, how: Reporting) -> Self {
        let said = |message| Details { message, ..Details::default() };
        let failed = |error: Error| {
            let hint = error.hint.as_ref().map(|hint| format!(" ({hint})")).unwrap_or_default();
            let code = error.code.map(|code| code.to_string());
            (Status::Failed, Details { code, ..said(format!("{error}{hint}")) })
        };
        let (status, details) = match outcome {
            Outcome::Restored(restored, Choice { replica, passed_over }) => {
                let kept_path = restored.kept.map(|it| it.to_string_lossy().into_owned());
                let mut message = format!("captured at {}", whole_seconds(restored.time));
                message.extend(replica.iter().map(|name| format!(", from replica {name}")));
                message.extend(passed_over.iter().map(|why| format!("; {why}")));
                message.extend(kept_path.iter().map(|it| format!("; the old one is kept as {it}")));
                message.extend(restored.place.map(|it| format!("; it is {it} of Litestream 0.3")));
                let txid = restored.place.is_none().then(|| restored.txid.to_string());
                (
                    Status::Restored,
                    Details { txid, replica, passed_over, kept_path, ..said(message) },
                )
            }
            Outcome::Missing => (Status::Missing, Details::default()),
            Outcome::Exists | Outcome::Appeared => (Status::Exists, Details::default()),
            Outcome::Deleted(time) => {
                (Status::Deleted, said(format!("at {}", whole_seconds(time))))
            }
            Outcome::Ignored { name, reason } => {
                (Status::Ignored, said(format!("\"{name}\" in the replica: {reason}")))
            }
            Outcome::Empty(location) => {
                let message = format!("there is nothing to restore at {location}");
                match how.if_replica_exists {
                    true => (Status::Empty, said(message)),
                    false => failed(
                        Error::of(Code::ReplicaEmpty, message)
                            .with_hint("check the URL, or pass -if-replica-exists"),
                    ),
                }
            }
            Outcome::Unlisted(error) | Outcome::Failed(error) => failed(error),
        };
        Self { db_path: path.to_string_lossy().into(), status, details }
    }

    fn text(&self) -> String {
        let Self { db_path, status, details: Details { message, .. } } = self;
        let colon = if message.is_empty() { "" } else { ": " };
        printable(&format!("{:<8} {db_path}{colon}{message}", status.words().0))
    }
}
