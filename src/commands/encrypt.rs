//! `encrypt`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use base::clock::SystemClock;
use base::{Code, Error, Result};
use commit_log::contents_of;
use datastore::Datastore;
use datastore::operate::Operator;
use indicatif::DecimalBytes;
use replica::encryption::{Record, Survey, rewrite_replica, survey_replica};
use serde_json::json;
use store::Keys;
use store::encryption::KeyNames;
use supervisor::identity::ThisMachine;

use crate::cli::explain_empty;
use crate::datastore_history::Enclosing;
use crate::interruption::Interruption;
use crate::output;
use crate::progress::Progress;
use crate::timeline::{Place, TimelineArgs};

/// Rewrite what is plain, or is encrypted for other keys, so that old keys can be thrown away
///
/// It covers every point, tag and chunk, and can be run again after an interruption. For a
/// datastore it also turns encryption on, or changes the recipients, and holds the lease meanwhile.
/// For a replica, first start `replicate` with the new keys. The exit status is 1 if files are left.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  swamp-sidecar encrypt --replica s3://bucket/app --check
  swamp-sidecar encrypt --replica s3://bucket/app --age-identity key.txt
  swamp-sidecar encrypt --replica s3://acme/team --age-identity old.txt --age-identity new.txt --age-recipient new.pub")]
pub struct Args {
    #[command(flatten)]
    timeline: TimelineArgs,

    /// Change nothing, and say which keys the files need. This takes no key
    #[arg(long)]
    check: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut interruption = Interruption::listen()?;
    let outcome = encrypt(args, &mut interruption).await;
    interruption.conclude(outcome)
}

async fn encrypt(args: Args, interruption: &mut Interruption) -> Result<ExitCode> {
    let mut place = args.timeline.place()?;
    let keys = place.location.keys().clone();
    if keys.is_empty() && !args.check {
        return Err(Error::usage("there are no keys to encrypt with")
            .with_hint("name a file from age-keygen with --age-identity, or pass --check"));
    }
    let is_datastore = match Enclosing::of(&place.location).await? {
        Some(Enclosing::Lineage(datastore, _)) => {
            return Err(Error::usage(format!("that is a lineage of {}", datastore.root()))
                .with_hint("give --replica the datastore, which is encrypted as a whole"));
        }
        enclosing => enclosing.is_some(),
    };
    let (survey, recipients) = if args.check {
        let (survey, record) = tokio::select! {
            cancelled = interruption.cancelled() => return Err(cancelled),
            found = look(&place, is_datastore) => found?,
        };
        if survey.objects.is_empty() && record.is_none() {
            let empty = Error::of(Code::ReplicaEmpty, "there is nothing to check");
            return Err(explain_empty(empty, &place.location, "check the URL").await);
        }
        (survey, record)
    } else {
        place.keep_permissions().await?;
        (rewrite(&place, is_datastore, interruption).await?, Some(Record::new(&keys)))
    };
    report(&survey, recipients, &keys, args.json)
}

async fn look(place: &Place, is_datastore: bool) -> Result<(Survey, Option<Record>)> {
    match is_datastore {
        true => datastore::encryption::survey(&datastore(place)?).await,
        false => survey_replica(&place.replica()).await,
    }
}

fn datastore(place: &Place) -> Result<Datastore> {
    Datastore::open(&place.location, SystemClock::shared())
}

async fn rewrite(place: &Place, is_datastore: bool, signals: &mut Interruption) -> Result<Survey> {
    let line = Progress::new("Encrypting");
    let progress = |done, total| line.bytes(done, total);
    if is_datastore {
        let operator =
            Operator { datastore: datastore(place)?, contents_of, events: Arc::new(drop) };
        // No checkout is involved, so there is no record of a writer to find.
        let machine = ThisMachine::new(Path::new("/"));
        return operator.encrypt(&machine, signals.cancelled(), &progress).await;
    }
    let replica = place.replica();
    if let Err(empty) = replica.list().await?.latest() {
        return Err(explain_empty(empty, &place.location, "check the URL").await);
    }
    tokio::select! {
        cancelled = signals.cancelled() => Err(cancelled),
        survey = rewrite_replica(&replica, &progress) => survey,
    }
}

fn report(survey: &Survey, record: Option<Record>, keys: &Keys, json: bool) -> Result<ExitCode> {
    let recipients = record.as_ref().map(Record::recipients).unwrap_or_default();
    let groups = survey.objects.iter().map(|(names, entries)| {
        (names.as_ref(), entries.len(), entries.iter().map(|entry| entry.size).sum::<u64>())
    });
    // Nothing is known of whom another program has encrypted a file for.
    let opens = |name: &String| {
        let mut all = survey.objects.keys().flatten().chain([&recipients]);
        all.any(|names| names.0.is_empty() || names.0.contains(name))
    };
    let unused = KeyNames(keys.identity_names().0.into_iter().filter(|it| !opens(it)).collect());
    let left = survey.others(&recipients).count();
    if json {
        let group = |(names, files, bytes): (Option<&KeyNames>, _, _)| json!({"recipients": names.map(|it| &it.0), "files": files, "bytes": bytes});
        output::json(&json!({
            "recipients": record.as_ref().map(|_| &recipients.0),
            "groups": groups.map(group).collect::<Vec<_>>(),
            "rewritten": survey.rewritten,
            "left": left,
            "unused_identities": unused.0,
        }))?;
    } else {
        let row = |(names, files, bytes): (Option<&KeyNames>, usize, _)| {
            let names = names.map_or("plain".into(), KeyNames::to_string);
            [names, files.to_string(), DecimalBytes(bytes).to_string()]
        };
        output::table(["encrypted for", "files", "size"], groups.map(row))?;
        if survey.rewritten > 0 {
            output::line(format!("Rewritten: {}", survey.rewritten))?;
        }
        if !unused.0.is_empty() {
            output::line(format!("No file here needs {unused}"))?;
        }
    }
    survey.failures.iter().for_each(|error| output::note(format!("Not rewritten: {error}")));
    let Some(record) = record else {
        return Err(Error::of(
            Code::EncryptionUnfinished,
            "encryption has not been turned on here",
        ));
    };
    if left > 0 {
        let message = format!("{left} of the files are not yet encrypted for just {recipients}");
        let hint = survey.failures.iter().find_map(|error| error.hint.clone());
        let hint = hint.unwrap_or("keep the old keys, and run `encrypt` with old and new".into());
        return Err(Error::of(Code::EncryptionUnfinished, message).with_hint(hint));
    }
    record.check_finished("the datastore").map(|()| ExitCode::SUCCESS)
}
