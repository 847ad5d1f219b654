//! `encrypt`.

mod report;
mod targets;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use base::clock::SystemClock;
use base::{Code, Error, Result};
use commit_log::contents_of;
use datastore::Datastore;
use datastore::operate::Operator;
use futures::{StreamExt, stream};
use replica::Replica;
use replica::encryption::{Record, Survey, rewrite_replica, survey_replica};
use store::{Keys, Location, RetryPolicy};
use supervisor::identity::ThisMachine;

use self::report::Outcome;
use self::targets::Target;
use crate::checkout::REPLICA_VAR;
use crate::interruption::Interruption;
use crate::output;
use crate::progress::Progress;

const REPLICAS_AT_ONCE: usize = 4;

/// Rewrite what is plain, or is encrypted for other keys, so that old keys can be thrown away
///
/// It covers every point, tag and chunk, and can be run again after an interruption. For a
/// datastore it also turns encryption on, or changes the recipients, and holds the lease meanwhile.
/// For a replica, first start `replicate` with the new keys. The exit status is 0 only if every
/// file is encrypted for just the recipients that were given.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  swamp-sidecar encrypt --config litestream.yml
  swamp-sidecar encrypt --replica s3://bucket/app --age-identity key.txt
  swamp-sidecar encrypt --replica s3://acme/team --age-identity both.txt --age-recipient new.pub
  swamp-sidecar encrypt --replica s3://bucket/app --check --age-recipient new.pub")]
pub struct Args {
    /// The replica or datastore, or the path that holds the replicas of a `dir`
    #[arg(long, env = REPLICA_VAR, hide_env_values = true, value_name = "URL")]
    #[arg(required_unless_present = "config")]
    replica: Option<String>,

    /// The config file of `replicate`, for its keys and credentials; alone, it means all its replicas
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,

    /// Change nothing, and say which keys the files need. This takes no secret key
    #[arg(long)]
    check: bool,

    /// Nothing writes the replica any more, so change its recipients without `replicate`
    #[arg(long, conflicts_with = "check")]
    no_writer: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut interruption = Interruption::listen()?;
    let outcome = encrypt(&args, &mut interruption).await;
    interruption.conclude(outcome)
}

async fn encrypt(args: &Args, interruption: &mut Interruption) -> Result<ExitCode> {
    let found = targets::find(args.replica.as_deref(), args.config.as_deref());
    let mut targets = tokio::select! {
        cancelled = interruption.cancelled() => return Err(cancelled),
        targets = found => targets?,
    };
    if args.check && Keys::of_process().has_own_recipients() {
        // The question is about the recipients that were typed, even if the config still has others.
        for Target { location, .. } in &mut targets {
            *location = location.clone().with_keys(Keys::of_process().clone());
        }
    }
    // In a config that has keys, a replica without any is meant to be plain.
    let has_keys = |target: &Target| !target.location.keys().is_empty();
    if targets.iter().any(has_keys) {
        for plain in targets.extract_if(.., |target| !has_keys(target)) {
            output::note(format!(
                "Note: {} has no keys in the config, and is left out",
                plain.location
            ));
        }
    } else if !args.check {
        return Err(Error::usage("there are no keys to encrypt with")
            .with_hint("name a file from age-keygen with --age-identity, or pass --check"));
    }
    let line = Progress::new("Encrypting");
    let outcomes = match &targets[..] {
        // It gives its lease back after a signal, so it must not be dropped.
        [target] if target.is_datastore && !args.check => {
            let found = rewrite_datastore(&target.location, &line, interruption).await?;
            vec![Outcome::of(target, Ok(found))]
        }
        _ => {
            let each = async |target| Outcome::of(target, work_on(target, args, &line).await);
            tokio::select! {
                cancelled = interruption.cancelled() => return Err(cancelled),
                all = stream::iter(&targets).map(each).buffered(REPLICAS_AT_ONCE).collect() => all,
            }
        }
    };
    drop(line);
    report::print(outcomes, args.json).map(|()| ExitCode::SUCCESS)
}

async fn work_on(
    target: &Target,
    args: &Args,
    line: &Progress,
) -> Result<(Survey, Option<Record>)> {
    let location = &target.location;
    match target.is_datastore {
        true if args.check => {
            datastore::encryption::survey(&Datastore::open(location, SystemClock::shared())?).await
        }
        true => Err(Error::of(Code::EncryptionUnfinished, "it is a datastore")
            .with_hint("give it to `encrypt` by itself, since that locks out swamp")),
        false if args.check => survey_replica(&open(location)).await,
        false => {
            let (replica, has_writer) =
                (open(&like_its_files(location).await?), target.has_writer && !args.no_writer);
            let progress = |done, all| line.bytes(done, all);
            let survey = rewrite_replica(&replica, has_writer, &progress).await?;
            Ok((survey, Some(Record::new(location.keys()))))
        }
    }
}

async fn rewrite_datastore(
    location: &Location,
    line: &Progress,
    interruption: &mut Interruption,
) -> Result<(Survey, Option<Record>)> {
    let datastore = Datastore::open(&like_its_files(location).await?, SystemClock::shared())?;
    let operator = Operator { datastore, contents_of, events: Arc::new(drop) };
    // No checkout is involved, so there is no record of a writer to find.
    let (machine, progress) = (ThisMachine::new(Path::new("/")), |done, all| line.bytes(done, all));
    let (survey, record) = operator.encrypt(&machine, interruption.cancelled(), &progress).await?;
    Ok((survey, Some(record)))
}

fn open(location: &Location) -> Replica {
    Replica::new(location.open_or_nearby(RetryPolicy::Long), "")
}

/// In a folder, new files get the mode and the owner of an LTX file that is there.
async fn like_its_files(location: &Location) -> Result<Location> {
    let Some(folder) = location.local_path() else { return Ok(location.clone()) };
    let files = location.open(RetryPolicy::Long).list("").await?;
    Ok(match files.iter().rfind(|file| file.key.ends_with(".ltx")) {
        Some(model) => location.clone().like(folder.join(&model.key)),
        None => location.clone(),
    })
}
