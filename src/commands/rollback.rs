//! `rollback`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use base::clock::SystemClock;
use base::sys::signal::Signals;
use base::{Context, Error, Result};
use daemon::config::{expand_path, real_path};
use daemon::control::Client;
use datastore::copy::LocalCopy;
use datastore::history::History;
use engine::replicator::Settings;
use engine::restore::is_absent;
use engine::rollback::Rollback;
use engine::state_dir::StateDir;
use jiff::Timestamp;
use replica::Replica;
use replica::timeline::{RolledBack, Tags, Wanted};
use rusqlite::{Connection, OpenFlags};
use serde_json::json;
use store::RetryPolicy;
use supervisor::failover::RoleFile;

use crate::checkout::WriterArgs;
use crate::datastore_history::{self, Enclosing};
use crate::interruption::Interruption;
use crate::output;
use crate::timeline::{self, POINT_HELP, Place, ReplicaConfig};

const SYNC_TIMEOUT: Duration = Duration::from_secs(30);

/// Make an earlier state the newest, as a new step in the history
///
/// The present state is tagged first, so a rollback can be undone in turn. The old state is then
/// committed to the database in one transaction. The application and `replicate` may keep running,
/// and followers catch up.
///
/// In a datastore it takes a turn, and the other checkouts catch up. A commit log gets new commits
/// that restate the old content, so no version number is used again.
#[derive(clap::Args)]
#[command(after_help = format!("{POINT_HELP}

Examples:
  swamp-sidecar rollback --db app.db --replica s3://bucket/app --to '10 minutes ago'"))]
#[command(mut_arg("db", |arg| arg.help("The database that is replicated, or this checkout's copy")))]
#[command(mut_arg("replica", |arg| arg.help("Its replica or datastore")))]
pub struct Args {
    /// The state to go back to
    #[arg(long, alias = "at", value_name = "POINT")]
    to: Wanted,

    #[command(flatten)]
    config: ReplicaConfig,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    writer: WriterArgs,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let place = args.config.place(&args.writer.datastore.replica.replica)?;
    match Enclosing::of(&place.location).await? {
        None => report(&args, on_plain_replica(&args, place).await?),
        Some(Enclosing::Datastore(_)) => {
            let opened = args.writer.open()?;
            refuse_replicated(&opened.checkout.copy)?;
            let to =
                timeline::find(&History::open(&opened.checkout.datastore).await?, &args.to).await?;
            let mut interruption = Interruption::listen()?;
            let done = datastore_history::rollback(&opened, &to, &mut interruption).await;
            interruption.conclude(done.and_then(|done| report(&args, done)))
        }
        Some(Enclosing::Lineage(datastore, _)) => Err(Error::usage(format!(
            "{} is a lineage, which only turns may write",
            place.location
        ))
        .with_hint(format!("give --replica the URL of the datastore, {}", datastore.root()))),
    }
}

fn report(args: &Args, RolledBack { to, undo, now }: RolledBack) -> Result<ExitCode> {
    match undo {
        _ if args.json => output::json(&json!({
            "to": to.id,
            "latest": now.id,
            "undoTag": undo.map(|tag| tag.name),
        })),
        Some(tag) => output::line(format!(
            "Rolled back to {to}. The newest point is now {}\nTo undo this, roll back to {}",
            now.id, tag.name
        )),
        None => output::line(format!("The newest point already has the state of {to}")),
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn on_plain_replica(args: &Args, place: Place) -> Result<RolledBack> {
    let db = expand_path(&args.writer.datastore.db)?;
    refuse_the_present(&args.to)?;
    refuse_commit_log(&db)?;
    let Place { location, configured } = place;
    let (settings, name, socket) = match configured {
        None => (Settings::new(db), None, None),
        Some((config, entry)) if real_path(&entry.settings.db) == real_path(&db) => {
            (entry.settings, entry.name, config.socket)
        }
        Some((_, entry)) => {
            let other = entry.settings.db.display();
            return Err(Error::usage(format!(
                "in the config, {location} is the replica of {other}"
            )));
        }
    };
    if let Some(standby) = RoleFile::of_standby(&settings.state_dir) {
        let holder = standby.facts.holder.unwrap_or_else(|| "whichever takes the lease".into());
        return Err(Error::refused(format!("{} is a standby's database", settings.db.display()))
            .with_hint(format!("roll back on the holder: {holder}")));
    }
    let replica = &Replica::new(location.clone().like(&settings.db).open(RetryPolicy::Long), "");
    let to = timeline::find(&timeline::open_plain(&location, replica).await?, &args.to).await?;
    // Its own uploader would otherwise turn encryption on, or change the recipients.
    replica.check_recipients().await?;

    let (clock, db) = (&SystemClock::shared(), settings.db.clone());
    let hurry = async || match &socket {
        Some(socket) => Client::new(&socket.path, SYNC_TIMEOUT)
            .sync_replica(&db, name.as_deref())
            .await
            .map(drop),
        None => Ok(()),
    };
    let rollback = Rollback { settings, replica, to, clock }.run(hurry);
    let done = Signals::listen()?.unless_interrupted(rollback).await?;
    Tags::of(replica).tidy(clock.now()).await;
    Ok(done)
}

/// A turn would put the datastore's content in its place.
fn refuse_replicated(copy: &LocalCopy) -> Result<()> {
    let is_a_copy = copy.position().is_some() || copy.writing().is_some();
    if is_a_copy || StateDir::beside(copy.db()).node().is_none() {
        return Ok(());
    }
    let db = copy.db().display();
    Err(Error::refused(format!("{db} is a database of `replicate`, and --replica is a datastore"))
        .with_hint("give --replica the URL that it is replicated to"))
}

/// That could only undo the commits that happen not to be uploaded yet.
fn refuse_the_present(to: &Wanted) -> Result<()> {
    let now = Timestamp::now();
    match to {
        Wanted::Before(moment) if moment.at(now) > now => {
            Err(Error::usage(format!("--to is in the future; it is now {now:.0}")))
        }
        Wanted::Latest => Err(Error::usage("--to needs an earlier point, which `history` lists")),
        _ => Ok(()),
    }
}

/// Putting its old pages back would give out spent version numbers again.
fn refuse_commit_log(db: &Path) -> Result<()> {
    if is_absent(db)? {
        return Ok(());
    }
    let connection = Connection::open_with_flags(db, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    if !commit_log::is_commit_log(&connection).during(|| format!("read {}", db.display()))? {
        return Ok(());
    }
    let db = db.display();
    Err(Error::refused(format!("{db} is a swamp commit log, which only a datastore can roll back"))
        .with_hint("`restore --at POINT -o FILE URL` makes a copy of the old state"))
}
