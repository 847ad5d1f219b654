//! `data put|get|list|delete|gc|compact|audit`.

mod arguments;

use std::io::Read;
use std::process::ExitCode;

use lineage::commit_log::{Audit, Author, Data, Listed, PutOptions, Version};
use sidecar::clock::blocking;
use sidecar::{Context, Error, Result};

pub use self::arguments::Args;
use self::arguments::{Action, Scope, Writer};
use crate::datastore::{DatastoreArgs, Opened};
use crate::output;

const CODE_AUDIT_FAILED: &str = "commit_log_audit_failed";

pub async fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Put { name, append, content_type, scope, writer } => {
            let options = PutOptions { append, content_type };
            options.check(&name)?;
            let (opened, data) = writer.open(scope).await?;
            // A slow pipe must not keep the lease from other writers.
            let content = blocking(read_input).await?.into();
            let put = async |author: &_| data.put(author, &name, content, &options).await;
            output::line(write(&opened, put).await?)?;
        }
        Action::Get { name, version, scope, datastore } => {
            output::bytes(&read(datastore, scope).await?.get(&name, version).await?)?;
        }
        Action::List { all, json, scope, datastore } => {
            let mut names = read(datastore, scope).await?.list().await?;
            names.retain(|name| all || !name.versions.is_empty());
            if json { output::json(&names)? } else { print_names(names)? }
        }
        Action::Delete { name, version, scope, writer } => {
            let (opened, data) = writer.open(scope).await?;
            let removed = write(&opened, async |by| data.delete(by, &name, version).await).await?;
            output::line(format!("Deleted {}", count(removed.versions, "version")))?;
        }
        Action::Gc { older_than, scope, writer } => {
            let (opened, data) = writer.open(scope).await?;
            let removed = write(&opened, async |by| data.gc(by, older_than).await).await?;
            let (versions, names) = (removed.versions, removed.names_emptied);
            output::line(format!(
                "Deleted {}, emptying {}",
                count(versions, "version"),
                count(names, "name")
            ))?;
        }
        Action::Compact { keep, writer } => {
            let (opened, data) = writer.open(Scope::default()).await?;
            let folded = write(&opened, async |by| data.compact(by, keep).await).await?;
            output::line(format!("Folded {}", count(folded, "commit")))?;
        }
        Action::Audit { json, datastore } => {
            report(&read(datastore, Scope::default()).await?.audit().await?, json)?;
        }
    }
    Ok(ExitCode::SUCCESS)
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

/// Runs `work` in a write turn, and gives its result only once that is acknowledged.
/// Inside a `write`, that turn does the acknowledging.
async fn write<T>(opened: &Opened, work: impl AsyncFnOnce(&Author) -> Result<T>) -> Result<T> {
    let author = |fence| Author::new(fence, opened.checkout.machine.me());
    if let Some(fence) = opened.enclosing_turn() {
        return work(&author(fence)).await;
    }
    let turn = opened.begin_write().await?;
    let author = author(turn.fence());
    let outcome = async {
        let done = tokio::select! {
            biased;
            done = work(&author) => done,
            lost = turn.lost() => return Err(lost),
        };
        // Work that fails may have committed a part, as a long `gc` does.
        let confirmed = opened.shown(turn.confirm()).await;
        done.and_then(|value| confirmed.map(|_| value))
    };
    let outcome = outcome.await;
    turn.release().await;
    outcome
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
    Err(Error::damaged(format!("a replay of {scope} found {problems}; nothing was changed"))
        .with_code(CODE_AUDIT_FAILED)
        .with_hint("put a reused version's content again, which gives it a number of its own; for damage, compare another checkout's copy"))
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
