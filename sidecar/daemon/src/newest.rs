//! Restoring a database from whichever of its replicas has the newest state.

use std::time::Duration;

use base::clock::SharedClock;
use base::{Code, Error, Kind, Result};
use engine::order::{Order, Tip};
use engine::restore::{self, Request, Restored, Target};
use futures::future::{join_all, try_join_all};
use replica::Replica;
use replica::point::header_at;
use tokio::sync::SetOnce;
use tracing::{info, warn};

use crate::config::{Database, Replication};

/// How long a replica that is not waited for may take to answer, once the others have.
const STRAGGLER_WAIT: Duration = Duration::from_secs(5);

/// A replica that has files.
struct Candidate {
    replication: Replication,
    replica: Replica,
    tip: Tip,
}

/// Restores to a path that has no file, or an empty one. `open` may add limits to a replica.
pub async fn create(
    database: &Database,
    request: Request,
    open: impl Fn(&Replication) -> Replica,
    clock: &SharedClock,
) -> Result<(Replication, Restored)> {
    if request.target != Target::Latest {
        database.replication(None)?;
    }
    let prepare = |replication: Replication, replica: Replica| {
        let request = Request { state_dir: replication.settings.state_dir, ..request.clone() };
        async move { restore::prepare(&replica, request, clock).await }
    };
    let (replication, prepared) = with_newest(database, open, prepare).await?;
    Ok((replication, prepared.create().await?))
}

/// Runs `attempt` on the replica with the newest state, and on the next if that finds it broken. The
/// error is `ReplicaEmpty` only if every replica is known to be empty.
pub async fn with_newest<T, F: Future<Output = Result<T>>>(
    database: &Database,
    open: impl Fn(&Replication) -> Replica,
    attempt: impl Fn(Replication, Replica) -> F,
) -> Result<(Replication, T)> {
    let mut all: Vec<_> = database.replications().into_iter().map(|it| (open(&it), it)).collect();
    if all.len() == 1 {
        let (replica, only) = all.remove(0);
        return Ok((only.clone(), attempt(only, replica).await?));
    }
    let db = database.settings.db.display();
    let (mut candidates, mut silent, mut failure) = (Vec::new(), Vec::new(), None);
    let broken = |replication: &Replication, error: Error| {
        warn!(%db, replica = replication.name, %error, "the replica is broken; another is used if there is one, and may have an older state");
        replication.named_in(error)
    };
    let tips = look_at(&all).await?;
    for ((replica, replication), tip) in all.into_iter().zip(tips) {
        match tip {
            Ok(tip) => candidates.push(Candidate { replication, replica, tip }),
            Err(error) if error.has_code(Code::ReplicaEmpty) => {}
            Err(error) if error.kind == Kind::Damaged => {
                failure = Some(broken(&replication, error))
            }
            // A missing key, say, is a mistake to mend and no outage.
            Err(error) if error.kind == Kind::Refused => return Err(unread(&replication, error)),
            Err(error) => silent.push(unread(&replication, error)),
        }
    }
    loop {
        // Only a replica that is waited for is known to have every acknowledged commit.
        let has_acknowledged = candidates.iter().any(|it| it.replication.is_waited_for);
        if !has_acknowledged && let Some(error) = silent.pop() {
            return Err(error);
        }
        if candidates.is_empty() {
            let empty = || {
                Error::of(
                    Code::ReplicaEmpty,
                    "no matching backup files available: every replica is empty",
                )
            };
            return Err(failure.unwrap_or_else(empty));
        }
        let Candidate { replication, replica, tip } = candidates.remove(newest(&candidates).await?);
        match attempt(replication.clone(), replica).await {
            Err(error) if error.kind == Kind::Damaged => {
                failure = Some(broken(&replication, error))
            }
            Err(error) => return Err(error),
            Ok(result) => {
                for error in silent {
                    warn!(%db, %error, "passed over a replica that is not waited for");
                }
                info!(%db, replica = replication.name, captured = %tip.header.time, "chose the replica");
                return Ok((replication, result));
            }
        }
    }
}

/// The newest state of each. It fails as soon as one that is waited for cannot be read.
async fn look_at(all: &[(Replica, Replication)]) -> Result<Vec<Result<Tip>>> {
    let others_answered = &SetOnce::new();
    let waited = async {
        let looks = all.iter().filter(|it| it.1.is_waited_for).map(|(replica, it)| async move {
            match tip_of(replica).await {
                Err(error)
                    if error.kind != Kind::Damaged && !error.has_code(Code::ReplicaEmpty) =>
                {
                    Err(unread(it, error))
                }
                tip => Ok(tip),
            }
        });
        let tips = try_join_all(looks).await?;
        // With no state in those, the rest are needed however long they take.
        if tips.iter().any(Result::is_ok) {
            let _ = others_answered.set(());
        }
        Result::<_>::Ok(tips)
    };
    let rest = all.iter().filter(|it| !it.1.is_waited_for).map(|(replica, _)| async move {
        let patience = async {
            others_answered.wait().await;
            tokio::time::sleep(STRAGGLER_WAIT).await;
        };
        tokio::select! {
            biased;
            tip = tip_of(replica) => tip,
            () = patience => Err(Error::of(Code::BucketUnreachable, "it does not answer")),
        }
    });
    let (waited, rest) = futures::try_join!(waited, async { Ok(join_all(rest).await) })?;
    let (mut waited, mut rest) = (waited.into_iter(), rest.into_iter());
    let next =
        |(_, it): &(_, Replication)| if it.is_waited_for { waited.next() } else { rest.next() };
    Ok(all.iter().filter_map(next).collect())
}

async fn tip_of(replica: &Replica) -> Result<Tip> {
    let catalog = replica.list_settled().await?;
    Ok(Tip::new(replica, &catalog, header_at(replica, &catalog, catalog.latest()?).await?))
}

fn unread(replication: &Replication, error: Error) -> Error {
    let name = replication.name.as_deref().unwrap_or_default();
    let advice = "to do without it, name another with `restore -replica NAME`";
    let hint = error.hint.as_ref().map_or(advice.into(), |hint| format!("{hint}; {advice}"));
    error
        .during(format!("replica {name} may have the newest state, and cannot be read"))
        .with_hint(hint)
}

/// The first that has the commits of all the others.
async fn newest(candidates: &[Candidate]) -> Result<usize> {
    'next: for (index, candidate) in candidates.iter().enumerate() {
        for other in candidates[..index].iter().chain(&candidates[index + 1..]) {
            if !matches!(candidate.tip.compare(&other.tip).await?, Order::Same | Order::Newer) {
                continue 'next;
            }
        }
        return Ok(index);
    }
    let describe = |Candidate { replication, tip, .. }: &Candidate| {
        let name = replication.name.as_deref().unwrap_or_default();
        format!("{name} is at TXID {} of {:.0}", tip.header.max, tip.header.time)
    };
    let states = candidates.iter().map(describe).collect::<Vec<_>>().join(", ");
    let cause = format!("no replica can be shown to have the commits of all the others: {states}");
    Err(Error::of(Code::ReplicasDiverged, cause).with_hint(
        "look at each with `restore -replica NAME -o FILE`, and restore the one that you want",
    ))
}
