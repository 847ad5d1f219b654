//! Finding the replica that a mistyped path was meant to name.

use std::time::Duration;

use futures::future::{join_all, join3};
use store::{Location, RetryPolicy};

/// How many levels are searched above and below.
const DEPTH_MAX: usize = 3;
/// How many folders are looked into at each level.
const FOLDERS_MAX: usize = 12;
const RESULTS_MAX: usize = 3;
const TIME_MAX: Duration = Duration::from_secs(10);

/// A sentence that names replicas just above, below or beside a location, if there are any. What
/// cannot be listed is passed over, since credentials often allow only one prefix.
pub async fn describe(location: &Location) -> Option<String> {
    let search = join3(above(location), below(location), beside(location));
    let (above, below, beside) = tokio::time::timeout(TIME_MAX, search).await.ok()?;
    let found = above.iter().chain(&below).chain(&beside).take(RESULTS_MAX);
    match &found.map(Location::to_string).collect::<Vec<_>>()[..] {
        [] => None,
        [only] => Some(format!("there is a replica at {only}")),
        several => Some(format!("there are replicas at {}", several.join(", "))),
    }
}

async fn above(location: &Location) -> Vec<Location> {
    let paths = location.path().ancestors().skip(1).take(DEPTH_MAX);
    look_into(paths.map(|path| location.with_path(path))).await.0
}

async fn below(location: &Location) -> Vec<Location> {
    let (mut found, mut next) = look_into([location.clone()]).await;
    found.clear();
    for _ in 0..DEPTH_MAX {
        if found.is_empty() {
            (found, next) = look_into(next).await;
        }
    }
    found
}

/// Those with the most similar names come first.
async fn beside(location: &Location) -> Vec<Location> {
    let path = location.path();
    let (_, mut siblings) = look_into(path.parent().map(|it| location.with_path(it))).await;
    siblings.retain(|it| it.path() != path);
    siblings.sort_by_cached_key(|it| {
        strsim::levenshtein(&it.path().to_string_lossy(), &path.to_string_lossy())
    });
    look_into(siblings).await.0
}

/// The places that are replicas, and the subfolders of the others.
async fn look_into(places: impl IntoIterator<Item = Location>) -> (Vec<Location>, Vec<Location>) {
    let list = async |place: Location| {
        let names = place.open(RetryPolicy::Brief).children("").await.unwrap_or_default();
        (place, names)
    };
    let (mut replicas, mut subfolders) = (Vec::new(), Vec::new());
    for (place, names) in join_all(places.into_iter().take(FOLDERS_MAX).map(list)).await {
        if names
            .iter()
            .any(|name| matches!(name.as_str(), "ltx/" | "0000/" | "0009/" | "generations/"))
        {
            replicas.push(place);
        } else {
            // Litestream's hidden state folder has an `ltx/` too.
            let is_folder = |name: &&String| name.ends_with('/') && !name.starts_with('.');
            subfolders.extend(names.iter().filter(is_folder).map(|name| place.join(name)));
        }
    }
    (replicas, subfolders)
}
