//! The databases of a config. Those of a directory are the ones that have a replica.

use async_trait::async_trait;
use base::Result;
use daemon::config::Config;
use daemon::recovery::{self, Options, Outcome, Wanted};
use replica::Replica;
use store::RetryPolicy;

use super::spares::{Databases, Member};

pub(super) struct Configured(pub Config);

#[async_trait]
impl Databases for Configured {
    async fn list(&self) -> Result<Vec<Member>> {
        let plan = recovery::plan(&self.0, &Options::default(), |_| true).await;
        for report in plan.settled {
            if let Outcome::Unlisted(error) | Outcome::Failed(error) = report.outcome {
                return Err(error.during(report.path.display()));
            }
        }
        plan.wanted.into_iter().map(member).collect()
    }
}

fn member(Wanted { database, dir, deleted, newest }: Wanted) -> Result<Member> {
    let only = database.replication(None)?;
    dir.map_or(Ok(()), |dir| recovery::refuse_links(&dir, &only.settings.db))?;
    let (place, location) = (only.location.to_string(), only.location.like(&only.settings.db));
    // A request that hangs must not hold up a takeover.
    let replica = Replica::new(location.open(RetryPolicy::Brief), "");
    Ok(Member { settings: only.settings, replica, place, newest, deleted })
}
