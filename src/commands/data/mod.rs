//! `data put|get|list|delete|gc|compact|audit`.

mod arguments;

use std::fmt::Display;
use std::io::Read;
use std::process::ExitCode;

use base::clock::blocking;
use base::{Code, Context, Error, Result};
use commit_log::{Audit, Author, Data, Listed, PutOptions, Removed, Version};

pub use self::arguments::Args;
use self::arguments::{Action, Scope, Writer};
use crate::checkout::{DatastoreArgs, Opened};
use crate::interruption::Interruption;
use crate::output;

pub async fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Put { name, append, content_type, scope, writer } => {
            let options = PutOptions { append, content_type };
            options.check(&name)?;
            let (opened, data) = writer.open(scope).await?;
            // A slow pipe must not keep the lease from other writers.
            let content = blocking(read_input).await?.into();
            write(&opened, async |author| data.put(author, &name, content, &options).await).await
        }
        Action::Get { name, version, scope, datastore } => {
            let content = read(datastore, scope).await?.get(&name, version).await?;
            output::bytes(&content).map(|()| ExitCode::SUCCESS)
        }
        Action::List { all, json, scope, datastore } => {
            let mut names = read(datastore, scope).await?.list().await?;
            names.retain(|name| all || !name.versions.is_empty());
            let printed = if json { output::json(&names) } else { print_names(names) };
            printed.map(|()| ExitCode::SUCCESS)
        }
        Action::Delete { name, version, scope, writer } => {
            let (opened, data) = writer.open(scope).await?;
            write(&opened, async |author| {
                let removed = data.delete(author, &name, version).await?;
                Ok(format!("Deleted {}", count(removed.versions, "version")))
            })
            .await
        }
        Action::Gc { older_than, scope, writer } => {
            let (opened, data) = writer.open(scope).await?;
            write(&opened, async |author| {
                let Removed { versions, names_emptied } = data.gc(author, older_than).await?;
                let (versions, names) = (count(versions, "version"), count(names_emptied, "name"));
                Ok(format!("Deleted {versions}, emptying {names}"))
            })
            .await
        }
        Action::Compact { keep, writer } => {
            let (opened, data) = writer.open(Scope::default()).await?;
            write(&opened, async |author| {
                Ok(format!("Folded {}", count(data.compact(author, keep).await?, "commit")))
            })
            .await
        }
        Action::Audit { json, datastore } => {
            let audit = read(datastore, Scope::default()).await?.audit().await?;
            report(&audit, json).map(|()| ExitCode::SUCCESS)
        }
    }
}

impl Writer {
    async fn open(self, scope: Scope) -> Result<(Opened, Data)> {
        let (mut opened, data) = open(self.datastore, scope).await?;
        opened.options.owner = self.owner;
        Ok((opened, data))
    }
}

async fn open(datastore: DatastoreArgs, scope: Scope) -> Result<(Opened, Data)> {
    let opened = datastore.open()?;
    let (copy, datastore) = (&opened.checkout.copy, &opened.checkout.datastore);
    let data = Data::new(copy.db(), datastore.store().clone(), datastore.clock().clone());
    let data = data.of(&scope.namespace, scope.model)?;
    data.check_kind().await?;
    Ok((opened, data))
}

async fn read(datastore: DatastoreArgs, scope: Scope) -> Result<Data> {
    let (opened, data) = open(datastore, scope).await?;
    opened.read().await.map(|_| data)
}

/// Runs `work` in a write turn, and prints its result only once that is acknowledged.
/// Inside a `write`, that turn does the acknowledging.
async fn write<T: Display>(
    opened: &Opened,
    work: impl AsyncFnOnce(&Author) -> Result<T>,
) -> Result<ExitCode> {
    let author = |fence| Author::new(fence, opened.checkout.machine.me());
    let print = |result| output::line(result).map(|()| ExitCode::SUCCESS);
    if let Some(fence) = opened.enclosing_turn() {
        return print(work(&author(fence)).await?);
    }
    let mut interruption = Interruption::listen()?;
    let outcome = async {
        let turn = interruption.begin(opened).await?;
        let author = author(turn.fence());
        let outcome = tokio::select! {
            biased;
            done = work(&author) => {
                // Work that fails may have committed a part, as a long `gc` does.
                let confirmed = interruption.confirm(opened, &turn).await;
                done.and_then(|result| confirmed.map(|_| result))
            }
            lost = turn.lost() => Err(lost),
            _ = interruption.next() => Err(
                Error::of(Code::TurnCancelled, "interrupted; any commits so far are saved locally, but unconfirmed")
            ),
        };
        turn.release().await;
        print(outcome?)
    };
    let outcome = outcome.await;
    interruption.conclude(outcome)
}

fn read_input() -> Result<Vec<u8>> {
    let mut content = Vec::new();
    std::io::stdin().read_to_end(&mut content).during(|| "read standard input")?;
    Ok(content)
}

fn print_names(names: Vec<Listed>) -> Result<()> {
    let row = |Listed { name, versions, high_water }| {
        let latest = versions.last().map_or("-".into(), Version::to_string);
        [name, latest, ranges(&versions), high_water.to_string()]
    };
    output::table(["name", "latest", "versions", "high_water"], names.into_iter().map(row))
}

/// Such as `1-3,7`.
fn ranges(versions: &[Version]) -> String {
    let runs = versions.chunk_by(|a, b| a.next() == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.reduce(|all, run| all + "," + &run).unwrap_or_else(|| "-".into())
}

fn report(audit: &Audit, json: bool) -> Result<()> {
    let scope =
        format!("{} in {}", count(audit.commits, "commit"), count(audit.partitions, "partition"));
    if json {
        output::json(audit)?;
    } else if audit.findings.is_empty() {
        output::line(format!("Replayed {scope}: no reused version, no damage"))?;
    } else {
        audit.findings.iter().try_for_each(output::line)?;
    }
    if audit.findings.is_empty() {
        return Ok(());
    }
    let problems = count(audit.findings.len() as u64, "problem");
    Err(Error::of(Code::CommitLogAuditFailed, format!("a replay of {scope} found {problems}; nothing was changed"))
        .with_hint("put a reused version's content again, which gives it a number of its own; for damage, compare another checkout's copy"))
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
