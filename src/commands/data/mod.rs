//! `data put|get|list|delete|gc|compact|audit|repair`.

mod arguments;

use std::fmt::Display;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;

use base::clock::blocking;
use base::{Code, Context, Error, Result, printable};
use commit_log::{
    Audit, Author, Data, Finding, Input, Listed, PutOptions, Removed, RepairStep, Version,
};
use datastore::history::{Earlier, History, store_with_old_chunks};
use replica::timeline::Wanted;
use supervisor::turn::Checkout;

pub use self::arguments::Args;
use self::arguments::{Action, Scope};
use crate::checkout::{DatastoreArgs, Opened};
use crate::interruption::write_and_print;
use crate::progress::Progress;
use crate::{output, timeline};

pub async fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Put { name, append, content_type, scope, writer } => {
            let options = PutOptions { append, content_type };
            options.check(&name)?;
            let (opened, data) = open(writer.open()?, scope).await?;
            data.check_scope()?;
            // Before the turn, so that a slow pipe does not keep the lease from other writers.
            let (stdin, db) = (
                std::io::stdin().as_fd().try_clone_to_owned()?,
                opened.checkout.copy.db().to_owned(),
            );
            let input = blocking(move || Input::read(stdin.into(), &db))
                .await
                .during(|| "read standard input")?;
            let put = async |author: &Author| {
                showing("Uploading", data).put(author, &name, input, &options).await
            };
            write(&opened, put).await
        }
        Action::Get { name, version, at, scope, datastore } => {
            let (mut data, _point) = read(datastore, scope, at).await?;
            // A progress line would be mixed into the content.
            if !std::io::stdout().is_terminal() {
                data = showing("Downloading", data);
            }
            data.get_into(&name, version, output::bytes).await.map(|()| ExitCode::SUCCESS)
        }
        Action::List { all, at, json, scope, datastore } => {
            let (data, _point) = read(datastore, scope, at).await?;
            let mut names = data.list().await?;
            names.retain(|name| all || !name.versions.is_empty());
            let printed = if json { output::json(&names) } else { print_names(names) };
            printed.map(|()| ExitCode::SUCCESS)
        }
        Action::Delete { name, version, scope, writer } => {
            let (opened, data) = open(writer.open()?, scope).await?;
            write(&opened, async |author| {
                let removed = data.delete(author, &name, version).await?;
                Ok(format!("Deleted {}", count(removed.versions, "version")))
            })
            .await
        }
        Action::Gc { older_than, scope, writer } => {
            let (opened, data) = open(writer.open()?, scope).await?;
            write(&opened, async |author| {
                let Removed { versions, names_emptied } = data.gc(author, older_than).await?;
                let (versions, names) = (count(versions, "version"), count(names_emptied, "name"));
                Ok(format!("Deleted {versions}, emptying {names}"))
            })
            .await
        }
        Action::Compact { keep, writer } => {
            let (opened, data) = open(writer.open()?, Scope::default()).await?;
            write(&opened, async |author| {
                Ok(format!("Folded {}", count(data.compact(author, keep).await?, "commit")))
            })
            .await
        }
        Action::Audit { json, datastore } => {
            let (opened, data) = open(datastore.open()?, Scope::default()).await?;
            // A log that was never published has its chunks somewhere else.
            let is_published = opened.read().await?.is_none_or(|turn| turn.head.is_some());
            let audit = data.audit(is_published).await?;
            report(&audit, json).map(|()| ExitCode::SUCCESS)
        }
        Action::Repair { writer } => {
            let (opened, data) = open(writer.open()?, Scope::default()).await?;
            repair(&opened, &data).await
        }
    }
}

async fn open(opened: Opened, scope: Scope) -> Result<(Opened, Data)> {
    let (copy, datastore) = (&opened.checkout.copy, &opened.checkout.datastore);
    let data = Data::new(copy.db(), datastore.store().clone(), datastore.clock().clone());
    let data = data.of(&scope.namespace, scope.model)?;
    data.check_kind().await?;
    Ok((opened, data))
}

/// The data of an earlier point lasts as long as the second result.
async fn read(
    datastore: DatastoreArgs,
    scope: Scope,
    at: Option<Wanted>,
) -> Result<(Data, Option<Earlier>)> {
    let opened = datastore.open()?;
    let Some(at) = at else {
        let (opened, data) = open(opened, scope).await?;
        return opened.read().await.map(|_| (data, None));
    };
    let Checkout { datastore, copy, contents_of, events, .. } = &opened.checkout;
    let found = timeline::find(&History::open(datastore).await?, &at).await?;
    let point =
        opened.shown(Earlier::fetch(datastore, *contents_of, &found, copy.db(), events)).await?;
    let data =
        Data::new(point.path(), store_with_old_chunks(datastore).await?, datastore.clock().clone());
    Ok((data.of(&scope.namespace, scope.model)?, Some(point)))
}

async fn write<T: Display>(
    opened: &Opened,
    work: impl AsyncFnOnce(&Author) -> Result<T>,
) -> Result<ExitCode> {
    let author = |fence| Author::new(fence, opened.checkout.machine.me());
    write_and_print(opened, async |fence| Ok(work(&author(fence)).await?.to_string())).await
}

/// The progress line is erased when the result is dropped.
fn showing(label: &str, data: Data) -> Data {
    let line = Progress::new(label);
    data.with_progress(Arc::new(move |done, total| line.bytes(done, total)))
}

/// Two turns, so that the copies are published before the originals go.
async fn repair(opened: &Opened, data: &Data) -> Result<ExitCode> {
    if opened.enclosing_turn()?.is_some() {
        return Err(Error::usage(
            "`data repair` takes turns of its own, so it cannot run inside a `write`",
        ));
    }
    let copied = write(opened, async |author| {
        let moved = data.repair(author, RepairStep::Copy).await?;
        let mut lines: Vec<_> = moved.iter().map(|moved| format!("Copied {moved}")).collect();
        for (of, name, version) in data.unlock(author).await? {
            lines.push(format!("Unlocked \"{}\" of {of} with version {version}", printable(&name)));
        }
        Ok(if lines.is_empty() { "No name needs to move".into() } else { lines.join("\n") })
    });
    let status = copied.await?;
    if status != ExitCode::SUCCESS {
        return Ok(status);
    }
    write(opened, async |author| {
        let moved = data.repair(author, RepairStep::RemoveOriginals).await?;
        Ok(format!("Removed the originals of {}", count(moved.len() as u64, "name")))
    })
    .await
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
    if !json && audit.chunks > 0 {
        output::line(format!(
            "Checked the size of {}, not the content; `verify --replica URL` reads that",
            count(audit.chunks, "chunk")
        ))?;
    }
    if audit.findings.is_empty() {
        return Ok(());
    }
    let problems = count(audit.findings.len() as u64, "problem");
    let is_repairable = |it| matches!(it, &Finding::Refused { .. } | &Finding::Locked { .. });
    let hint = match audit.findings.iter().any(is_repairable) {
        true => "`swamp-sidecar data repair` moves what swamp refuses, and unlocks names",
        false => {
            "put the content of a reused version or of a bad chunk again; for other damage, compare another checkout's copy"
        }
    };
    Err(Error::of(
        Code::CommitLogAuditFailed,
        format!("a replay of {scope} found {problems}; nothing was changed"),
    )
    .with_hint(hint))
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
