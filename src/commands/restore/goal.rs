//! Which state the flags ask for.

use base::Result;
use datastore::history::PointId;
use engine::generations::{Pick, Source, choose};
use engine::restore::Target;
use jiff::Timestamp;
use replica::Replica;
use replica::generations::Place;
use replica::timeline::{Found, Moment, Timeline, Wanted};
use store::Location;

use super::args::Args;
use crate::{datastore_history, output, timeline};

pub struct Goal {
    /// Where the state is stored, which for a tag or a datastore is beneath the one that was named.
    pub replica: Replica,
    pub target: Target,
    pub pick: Pick,
    /// The history has later states.
    pub is_earlier: bool,
    /// The point, if it is one of a datastore.
    pub head: Option<PointId>,
}

pub async fn find(args: &Args, location: &Location, replica: Replica) -> Result<Goal> {
    let plain =
        Goal { replica, target: args.target()?, pick: args.pick(), is_earlier: false, head: None };
    let time = match (plain.target, &args.at) {
        (Target::Time(time), _) => Some(time),
        (_, Some(Wanted::Before(moment))) => Some(moment.at(Timestamp::now())),
        _ => None,
    };
    if let Some(Wanted::Id(id)) = &args.at
        && let Some(Place { generation, at }) = Place::parse(id)
    {
        return Ok(Goal { pick: Pick { generation: Some(generation), last: Some(at) }, ..plain });
    }
    let Some(wanted) = args.at.clone().or(time.map(|time| Wanted::Before(Moment::At(time)))) else {
        return Ok(plain);
    };
    let history: Box<dyn Timeline> = match datastore_history::open(location, time).await? {
        Some(history) => Box::new(history),
        // The restore searches a plain replica's files for a time by itself.
        None if args.at.is_none() => return Ok(plain),
        None if !matches!(wanted, Wanted::Before(_) | Wanted::Latest) => {
            Box::new(timeline::open_plain(location, &plain.replica.past_generations()).await?)
        }
        None => {
            let target = time.map_or(Target::Latest, Target::Time);
            match choose(&plain.replica, target, plain.pick, &std::env::temp_dir()).await? {
                Source::Ltx(replica) => Box::new(timeline::open_plain(location, &replica).await?),
                Source::Generation(_) => return Ok(Goal { target, ..plain }),
            }
        }
    };
    let Found { point, state } = timeline::find(&*history, &wanted).await?;
    let is_earlier = !history.latest().await.is_ok_and(|latest| latest.is_same(&point));
    if !matches!(wanted, Wanted::Before(_)) {
        output::note(format!("The point is {point}"));
    }
    let head = PointId::parse(&point.id);
    Ok(Goal { target: state.target(), replica: state.replica, is_earlier, head, ..plain })
}
