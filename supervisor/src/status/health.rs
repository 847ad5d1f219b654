//! From facts to problems, each with what to do about it.

use base::{Code, Error};
use serde::Serialize;

use super::{CopyFacts, DatastoreFacts, LineageFacts, Role};

const WRITE_AGAIN: &str = "run `swamp-sidecar write --db PATH --replica URL -- true`";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub code: Code,
    /// The copy's path, or the datastore's root.
    pub subject: String,
    pub message: String,
    pub hint: String,
}

impl Problem {
    fn new(subject: &str, code: Code, message: impl ToString, hint: impl ToString) -> Self {
        let (message, hint) = (message.to_string(), hint.to_string());
        Self { code, subject: subject.into(), message, hint }
    }

    fn from_error(subject: &str, error: &Error, hint: &str) -> Self {
        let code = error.code.unwrap_or(Code::StatusUnreadable);
        Self::new(subject, code, error, error.hint.as_deref().unwrap_or(hint))
    }
}

pub fn of_copy(copy: &CopyFacts) -> Vec<Problem> {
    let broken = copy.verification.as_ref().filter(|verdict| !verdict.ok).map(|verdict| {
        let cause = verdict.error.as_deref().unwrap_or("no cause was recorded");
        let hint = format!("{WRITE_AGAIN} to start a new lineage from this copy");
        Problem::new(&copy.db, Code::ReplicaBroken, format!("the replica is broken: {cause}"), hint)
    });
    of_replication(copy).into_iter().chain(broken).collect()
}

/// The first row that matches explains the ones below it.
fn of_replication(copy: &CopyFacts) -> Option<Problem> {
    let problem =
        |code, message: &str, hint: &str| Some(Problem::new(&copy.db, code, message, hint));
    if let Some(error) = &copy.obstacle {
        return Some(Problem::from_error(&copy.db, error, "check the path and its permissions"));
    }
    if let Some(error) = copy.replicate.as_ref().and_then(|it| it.problem.as_ref()) {
        return Some(Problem::from_error(&copy.db, error, "see the log of `replicate`"));
    }
    if !copy.exists {
        return problem(
            Code::CopyMissing,
            "there is no such file",
            "check --db; `read` fetches a copy, and `restore` a database of `replicate`",
        );
    }
    if copy.replicate.is_some() {
        return None;
    }
    match &copy.sidecar {
        Some(sidecar) if !sidecar.ours => {
            let message =
                format!("the sidecar is not ours, so writes are refused: {}", sidecar.why);
            return problem(
                Code::SidecarNotOurs,
                &message,
                "have its owner stop it, or use another copy",
            );
        }
        Some(sidecar) if !sidecar.answers => {
            let hint = format!("{WRITE_AGAIN} to replace it");
            return problem(Code::SidecarFrozen, "the sidecar does not answer", &hint);
        }
        _ => {}
    }
    if let Some(stall) = &copy.stall {
        let hint = format!("the commits are safe in this copy; mend the cause, then {WRITE_AGAIN}");
        return problem(
            Code::ReplicationStalled,
            &format!("replication is stalled: {stall}"),
            &hint,
        );
    }
    if copy.must_go_back && !copy.in_use {
        let message =
            "an all-or-nothing write did not finish, and its commits are still in the copy";
        let hint = "the next `read` or `write` on it takes them back, and publishes none of them";
        return problem(Code::CommitsUnpublished, message, hint);
    }
    // A running sidecar is about to upload what it has just noticed, or else reports a stall.
    let is_stranded = copy.local_changes && copy.sidecar.is_none();
    let is_ahead = is_stranded || copy.replicated_txid > copy.published_txid;
    if is_ahead && !copy.in_use && !copy.has_gone_back {
        let message =
            "the copy has commits that no `write` has confirmed, so no other checkout sees them";
        let hint = format!(
            "{WRITE_AGAIN} (it may ask for --local-changes); if another checkout has written since, that moves them to a kept copy"
        );
        return problem(Code::CommitsUnpublished, message, &hint);
    }
    None
}

pub fn of_datastore(datastore: &DatastoreFacts) -> Option<Problem> {
    let root = &datastore.root;
    if let Some(error) = &datastore.obstacle {
        return Some(Problem::from_error(root, error, "check --replica and the network"));
    }
    // The next writer keeps such a lineage. From then on it is shown, but is no problem.
    let died =
        datastore.lease.as_ref().is_some_and(|it| matches!(it.state, "abandoned" | "expired"));
    let mut at_risk = datastore.lineages.iter().filter(|it| died && it.role != Role::Kept);
    if let Some(LineageFacts { fence, .. }) = at_risk.find(|it| it.unpublished_txid.is_some()) {
        let message =
            format!("a writer died with uploads in lineage {fence} that it had not published");
        let hint = format!(
            "write from its copy, or get them with `swamp-sidecar lineage export {fence} --replica URL --unpublished`"
        );
        return Some(Problem::new(root, Code::CommitsUnpublished, message, hint));
    }
    (datastore.exists == Some(false) && datastore.lineages.is_empty()).then(|| {
        let hint = "check --replica; the first `write` creates a datastore";
        Problem::new(root, Code::DatastoreMissing, "nothing has been written there", hint)
    })
}

#[cfg(test)]
mod tests {
    use base::Txid;

    use super::*;
    use crate::status::SidecarFacts;

    fn codes(change: impl FnOnce(&mut CopyFacts)) -> Vec<Code> {
        let mut copy = CopyFacts {
            exists: true,
            replicated_txid: Txid::new(5),
            published_txid: Txid::new(5),
            sidecar: Some(SidecarFacts { ours: true, answers: true, ..SidecarFacts::default() }),
            ..CopyFacts::default()
        };
        change(&mut copy);
        of_copy(&copy).into_iter().map(|problem| problem.code).collect()
    }

    #[test]
    fn a_turn_excuses_unpublished_commits_but_never_a_stall() {
        assert_eq!(codes(|_| {}), []);
        assert_eq!(codes(|it| it.replicated_txid = Txid::new(6)), [Code::CommitsUnpublished]);
        assert_eq!(
            codes(|it| (it.sidecar, it.local_changes) = (None, true)),
            [Code::CommitsUnpublished]
        );
        assert_eq!(codes(|it| (it.replicated_txid, it.in_use) = (Txid::new(6), true)), []);
        assert_eq!(
            codes(|it| (it.stall, it.in_use) = (Some("403".into()), true)),
            [Code::ReplicationStalled]
        );
    }
}
