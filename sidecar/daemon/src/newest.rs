//! Restoring a database from whichever of its replicas has the newest state.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::sync::Mutex;
use std::time::Duration;

use base::mutex::lock;
use base::paths::parent;
use base::{Code, Error, Kind, Result};
use engine::generations::{self, Pick, Source, choose};
use engine::order::{Order, Tip};
use futures::future::{join_all, try_join_all};
use replica::Replica;
use replica::generations::Plan;
use replica::point::{Target, header_at};
use store::Service;
use tokio::sync::SetOnce;
use tracing::{info, warn};

use crate::config::{Database, Replication};

/// How long a replica that is not waited for may take to answer, once the others have.
pub(crate) const STRAGGLER_WAIT: Duration = Duration::from_secs(5);

const ADVICE: &str =
    "to do without it, name another with `restore -replica NAME`, or take it out of the config";

/// A replica that has files.
struct Candidate {
    replication: Replication,
    replica: Replica,
    tip: Newest,
}

enum Newest {
    Ltx(Tip),
    Generation(Plan),
}

impl Display for Newest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ltx(Tip { header, .. }) => write!(f, "TXID {} of {:.0}", header.max, header.time),
            Self::Generation(plan) => write!(f, "{} of {:.0}", plan.end(), plan.time()),
        }
    }
}

impl Candidate {
    async fn has_commits_of(&self, other: &Self) -> Result<bool> {
        let order = match (&self.tip, &other.tip) {
            (Newest::Ltx(ours), Newest::Ltx(theirs)) => ours.compare(theirs).await?,
            (Newest::Generation(ours), Newest::Generation(theirs)) => {
                generations::compare((&self.replica, ours), (&other.replica, theirs)).await?
            }
            // One has been upgraded, and the other not yet.
            (Newest::Ltx(_), Newest::Generation(theirs)) => {
                let ends = self.replica.list_with_generations().await?.1.ends();
                return Ok(ends.iter().any(|end| end.reaches(theirs.end())));
            }
            (Newest::Generation(_), Newest::Ltx(_)) => Order::Unknown,
        };
        Ok(matches!(order, Order::Same | Order::Newer))
    }
}

/// What a restore was made from.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// The replica's name, if there are several.
    pub replica: Option<String>,
    /// The replicas that may have had a newer state, each with why it was not used.
    pub passed_over: Vec<String>,
}

/// The services that have not answered in time, so that many restores do not each wait for them.
#[derive(Default)]
pub struct Stragglers(Mutex<HashSet<Service>>);

/// Runs `attempt` on the replica with the newest state, and on the next if that finds it broken. The
/// error is `ReplicaEmpty` only if every replica is known to be empty.
pub async fn with_newest<T, F: Future<Output = Result<T>>>(
    database: &Database,
    stragglers: &Stragglers,
    open: impl Fn(&Replication) -> Replica,
    attempt: impl Fn(Replication, Replica, Choice) -> F,
) -> Result<T> {
    let mut all: Vec<_> = database.replications().into_iter().map(|it| (open(&it), it)).collect();
    if all.len() == 1 {
        let (replica, only) = all.remove(0);
        return attempt(only, replica, Choice::default()).await;
    }
    let db = database.settings.db.display();
    let (mut candidates, mut doubts) = (Vec::new(), Vec::new());
    let tips = look_at(&all, stragglers).await?;
    for ((replica, replication), tip) in all.into_iter().zip(tips) {
        match tip {
            Ok(tip) => candidates.push(Candidate { replication, replica, tip }),
            Err(error) => doubts.push((replication, error)),
        }
    }
    loop {
        if let Some(error) = objection(&candidates, &doubts) {
            return Err(error);
        }
        let Candidate { replication, replica, tip } = candidates.remove(newest(&candidates).await?);
        let passed_over: Vec<_> = doubts.iter().map(|(it, error)| describe(it, error)).collect();
        let choice = Choice { replica: replication.name.clone(), passed_over: passed_over.clone() };
        match attempt(replication.clone(), replica, choice).await {
            Err(error) if error.kind == Kind::Damaged => doubts.push((replication, error)),
            Err(error) => return Err(error),
            Ok(result) => {
                for why in passed_over {
                    warn!(%db, why, "passed over a replica that may have had a newer state");
                }
                info!(%db, replica = replication.name, state = %tip, "chose the replica");
                return Ok(result);
            }
        }
    }
}

fn describe(Replication { name, location, .. }: &Replication, error: &Error) -> String {
    let name = name.as_deref().unwrap_or_default();
    match error.kind {
        _ if error.has_code(Code::ReplicaEmpty) => {
            format!("replica {name} is empty, at {location}")
        }
        Kind::Damaged => format!("replica {name} is broken: {error}"),
        _ => format!("replica {name} is not waited for, and cannot be read: {error}"),
    }
}

/// Why none of the candidates will do, given what is wrong with the other replicas.
fn objection(candidates: &[Candidate], doubts: &[(Replication, Error)]) -> Option<Error> {
    // Only a replica that is waited for is known to have every acknowledged commit.
    if candidates.iter().any(|it| it.replication.is_waited_for) {
        return None;
    }
    let is_empty = |error: &Error| error.has_code(Code::ReplicaEmpty);
    let is_broken = |error: &Error| error.kind == Kind::Damaged;
    if let Some((replication, error)) =
        doubts.iter().find(|it| !is_empty(&it.1) && !is_broken(&it.1))
    {
        return Some(unread(replication, error.clone()));
    }
    if candidates.is_empty() {
        let broken =
            doubts.iter().rfind(|it| is_broken(&it.1)).map(|it| it.0.named_in(it.1.clone()));
        let cause = "no matching backup files available: every replica is empty";
        return Some(broken.unwrap_or_else(|| Error::of(Code::ReplicaEmpty, cause)));
    }
    // A disk that is not mounted looks empty, and so does a mistyped path.
    let waited: Vec<_> = doubts.iter().filter(|it| it.0.is_waited_for).collect();
    waited.iter().all(|it| is_empty(&it.1)).then(|| {
        let cause = describe(&waited[0].0, &waited[0].1);
        Error::refused(format!(
            "{cause}, and those that have a state are not waited for, so it may be old"
        ))
        .with_hint(format!("check the URL, and that its disk is mounted; {ADVICE}"))
    })
}

/// The newest state of each. It fails as soon as one that is waited for cannot be read.
async fn look_at(
    all: &[(Replica, Replication)],
    stragglers: &Stragglers,
) -> Result<Vec<Result<Newest>>> {
    let others_answered = &SetOnce::new();
    let waited = async {
        let looks = all.iter().filter(|it| it.1.is_waited_for).map(|(replica, it)| async move {
            match tip_of(replica, it).await {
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
    let rest = all.iter().filter(|it| !it.1.is_waited_for).map(|(replica, it)| async move {
        let patience = async {
            others_answered.wait().await;
            if !lock(&stragglers.0).contains(&it.location.service()) {
                tokio::time::sleep(STRAGGLER_WAIT).await;
                // One folder that hangs says nothing of the others.
                lock(&stragglers.0)
                    .extend(it.location.local_path().is_none().then(|| it.location.service()));
            }
        };
        tokio::select! {
            biased;
            tip = tip_of(replica, it) => tip,
            () = patience => Err(Error::of(Code::BucketUnreachable, "it does not answer")),
        }
    });
    let (waited, rest) = futures::try_join!(waited, async { Ok(join_all(rest).await) })?;
    let (mut waited, mut rest) = (waited.into_iter(), rest.into_iter());
    let next =
        |(_, it): &(_, Replication)| if it.is_waited_for { waited.next() } else { rest.next() };
    Ok(all.iter().filter_map(next).collect())
}

async fn tip_of(replica: &Replica, Replication { settings, .. }: &Replication) -> Result<Newest> {
    let replica =
        match choose(replica, Target::Latest, Pick::default(), parent(&settings.db)).await? {
            Source::Ltx(replica) => replica,
            Source::Generation(plan) => return Ok(Newest::Generation(plan)),
        };
    let catalog = replica.list_settled().await?;
    let header = header_at(&replica, &catalog, catalog.latest()?).await?;
    Ok(Newest::Ltx(Tip::new(&replica, &catalog, header)))
}

fn unread(replication: &Replication, error: Error) -> Error {
    let name = replication.name.as_deref().unwrap_or_default();
    let hint = error.hint.as_ref().map_or(ADVICE.into(), |hint| format!("{hint}; {ADVICE}"));
    error
        .during(format!("replica {name} may have the newest state, and cannot be read"))
        .with_hint(hint)
}

/// The first that has the commits of all the others.
async fn newest(candidates: &[Candidate]) -> Result<usize> {
    'next: for (index, candidate) in candidates.iter().enumerate() {
        for other in candidates[..index].iter().chain(&candidates[index + 1..]) {
            if !candidate.has_commits_of(other).await? {
                continue 'next;
            }
        }
        return Ok(index);
    }
    let describe = |Candidate { replication, tip, .. }: &Candidate| {
        let name = replication.name.as_deref().unwrap_or_default();
        format!("{name} is at {tip}")
    };
    let states = candidates.iter().map(describe).collect::<Vec<_>>().join(", ");
    let cause = format!("no replica can be shown to have the commits of all the others: {states}");
    Err(Error::of(Code::ReplicasDiverged, cause).with_hint(
        "look at each with `restore -replica NAME -o FILE`, and restore the one that you want",
    ))
}
