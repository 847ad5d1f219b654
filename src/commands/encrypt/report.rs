//! What `encrypt` prints, and whether it has succeeded.

use std::collections::BTreeMap;

use base::{Code, Error, Result};
use indicatif::DecimalBytes;
use replica::encryption::{Record, Survey, is_about_keys};
use serde_json::json;
use store::Keys;
use store::encryption::KeyNames;

use super::targets::Target;
use crate::output;

pub struct Outcome {
    survey: Survey,
    identities: KeyNames,
    /// Why it is not wholly encrypted for the recipients.
    problem: Option<Error>,
}

impl Outcome {
    pub fn of(target: &Target, found: Result<(Survey, Option<Record>)>) -> Self {
        let keys = target.location.keys();
        let (survey, problem) = match found {
            Ok((survey, record)) => {
                let problem = judge(&survey, record.as_ref(), keys).err();
                (survey, problem)
            }
            Err(error) => (Survey::default(), Some(error)),
        };
        let problem = problem.map(|error| error.during(&target.location));
        Self { survey, identities: keys.identity_names(), problem }
    }
}

/// Without keys, the files are only compared with the record.
fn judge(survey: &Survey, record: Option<&Record>, keys: &Keys) -> Result<()> {
    let left = |message: String, hint: &str| {
        Err(Error::of(Code::EncryptionUnfinished, message).with_hint(hint))
    };
    let Some(record) = record else {
        let hint = "start `replicate` with a key, or for a datastore run `encrypt` with one";
        return left("it is not encrypted".into(), hint);
    };
    let recipients = record.recipients();
    if !keys.is_empty() && keys.recipient_names() != recipients && !recipients.0.is_empty() {
        let message =
            format!("it is encrypted for {recipients}, not for {}", keys.recipient_names());
        return Err(Error::of(Code::EncryptionRecipientsDiffer, message)
            .with_hint("keep the keys that it has now: the change has not been made here"));
    }
    let count = survey.others(&recipients).count();
    if count > 0 {
        let is_for_others = |names: &KeyNames| *names != recipients;
        let hint = if survey.failures.iter().any(is_about_keys) {
            "give the old identity too; if it is lost, delete the files named above, and run it again"
        } else if !survey.failures.is_empty() {
            "`verify` says whether the files named above are needed; delete them, and run it again"
        } else if survey.objects.keys().flatten().any(is_for_others) {
            "keep the old key, and run `encrypt` with the old and the new identity"
        } else {
            "run `encrypt` with the key, and without --check"
        };
        return left(
            format!("{count} of its files are not yet encrypted for just {recipients}"),
            hint,
        );
    }
    if survey.of_litestream_0_3 > 0 {
        let count = survey.of_litestream_0_3;
        let message = format!("{count} files of Litestream 0.3 stay as they are, in generations/");
        return left(message, "nothing here rewrites or expires them; delete or move that folder");
    }
    record.check_finished("it")
}

/// Fails if any outcome has a problem.
pub fn print(outcomes: Vec<Outcome>, json: bool) -> Result<()> {
    let mut groups = BTreeMap::<Option<&KeyNames>, (usize, u64)>::new();
    for (names, entries) in outcomes.iter().flat_map(|it| &it.survey.objects) {
        let (files, bytes) = groups.entry(names.as_ref()).or_default();
        *files += entries.len();
        *bytes += entries.iter().map(|entry| entry.size).sum::<u64>();
    }
    let rewritten: usize = outcomes.iter().map(|it| it.survey.rewritten).sum();
    let problems: Vec<_> = outcomes.iter().filter_map(|it| it.problem.as_ref()).collect();
    let is_needed = |name: &&String| groups.keys().flatten().any(|names| names.0.contains(*name));
    let given = outcomes.iter().flat_map(|it| &it.identities.0).filter(|_| problems.is_empty());
    let unused = KeyNames(given.filter(|name| !is_needed(name)).cloned().collect());

    if json {
        let group = |(names, (files, bytes)): (&Option<&KeyNames>, &(usize, u64))| json!({"recipients": names.map(|it| &it.0), "files": files, "bytes": bytes});
        output::json(&json!({
            "places": outcomes.len(),
            "groups": groups.iter().map(group).collect::<Vec<_>>(),
            "rewritten": rewritten,
            "unused_identities": unused.0,
            "problems": problems.iter().map(|error| &error.message).collect::<Vec<_>>(),
        }))?;
    } else if !groups.is_empty() {
        let row = |(names, &(files, bytes)): (&Option<&KeyNames>, &(usize, u64))| {
            let names = names.map_or("nobody: plain".into(), KeyNames::to_string);
            [names, files.to_string(), DecimalBytes(bytes).to_string()]
        };
        output::table(["encrypted for", "files", "size"], groups.iter().map(row))?;
        let lines = [
            (outcomes.len() > 1).then(|| format!("Replicas: {}", outcomes.len())),
            (rewritten > 0).then(|| format!("Files rewritten: {rewritten}")),
            (!unused.0.is_empty()).then(|| format!("No file here needs {unused}")),
        ];
        lines.into_iter().flatten().try_for_each(output::line)?;
    }
    for error in outcomes.iter().flat_map(|it| &it.survey.failures) {
        output::note(format!("Not rewritten: {error}"));
    }
    let Some((&last, others)) = problems.split_last() else { return Ok(()) };
    others.iter().for_each(|error| output::note(format!("Error: {error}")));
    Err(last.clone())
}
