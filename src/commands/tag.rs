//! `tag`.

use std::process::ExitCode;

use base::clock::SystemClock;
use base::{Error, Result};
use replica::timeline::{Tag, Wanted, check_name};
use serde_json::json;

use crate::output::{self, whole_seconds};
use crate::timeline::{self, POINT_HELP, TimelineArgs};

/// Name a point, and keep it until the tag is deleted. With no name, list the tags
///
/// The files of the point are copied within the bucket, so retention does not touch them. The tags
/// that a rollback or -allow-bury makes by itself last for 30 days.
#[derive(clap::Args)]
#[command(after_help = format!("{POINT_HELP}

Examples:
  swamp-sidecar tag --replica s3://bucket/app before-migration
  swamp-sidecar tag --replica s3://bucket/app last-good '10 minutes ago'
  swamp-sidecar tag --replica s3://bucket/app --delete last-good"))]
pub struct Args {
    #[command(flatten)]
    timeline: TimelineArgs,

    /// List the tags
    #[arg(long, short, conflicts_with_all = ["name", "delete"])]
    list: bool,

    /// Delete the tag NAME
    #[arg(long, short, requires = "name", conflicts_with = "point")]
    delete: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// A letter, then letters, digits, dots, dashes and underscores
    name: Option<String>,

    /// The state to keep [default: the latest that is in the bucket]
    point: Option<String>,
}

enum Action<'a> {
    List,
    Create(&'a str, Wanted),
    Delete(&'a str),
}

impl Args {
    /// `tag list` and `tag delete NAME` do what they say, and make no tags of those names.
    fn action(&self) -> Result<Action<'_>> {
        match (self.name.as_deref(), self.point.as_deref()) {
            (Some(name), None) if self.delete => Ok(Action::Delete(name)),
            (None | Some("list"), None) => Ok(Action::List),
            (Some("delete"), Some(name)) => Ok(Action::Delete(name)),
            (None | Some("list" | "delete"), _) => {
                Err(Error::usage("`tag list` takes no name, and `tag delete` takes one"))
            }
            (Some(name), point) => {
                check_name(name)?;
                Ok(Action::Create(name, point.unwrap_or("latest").parse()?))
            }
        }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (action, clock) = (args.action()?, SystemClock::shared());
    let history = args.timeline.open_to_write().await?;
    let tags = history.tags();
    let (text, json) = match action {
        Action::List => return print(&tags.list().await?, args.json).map(|()| ExitCode::SUCCESS),
        Action::Create(name, wanted) => {
            let found = timeline::find(&*history, &wanted).await?;
            let tag = tags.create(name, &found.point, &found.state, &clock).await?;
            history.tagged(&found.point).await?;
            (format!("Tagged {} as {name}", tag.point), describe(&tag))
        }
        Action::Delete(name) => {
            tags.delete(name).await?;
            (format!("Deleted the tag {name}"), json!({ "deleted": name }))
        }
    };
    tags.tidy(clock.now()).await;
    if args.json { output::json(&json) } else { output::line(text) }?;
    Ok(ExitCode::SUCCESS)
}

fn print(tags: &[Tag], json: bool) -> Result<()> {
    if json {
        return output::json(&json!({ "tags": tags.iter().map(describe).collect::<Vec<_>>() }));
    }
    let line = |Tag { name, point, expires, .. }: &Tag| {
        let expires = expires.map_or("never".into(), whole_seconds);
        [name.clone(), point.id.clone(), format!("{:.3}", point.time), expires]
    };
    output::table(["TAG", "ID", "TIME", "EXPIRES"], tags.iter().map(line))
}

fn describe(tag: &Tag) -> serde_json::Value {
    json!({
        "name": tag.name,
        "id": tag.point.id,
        "time": format!("{:.3}", tag.point.time),
        "created": whole_seconds(tag.created),
        "expires": tag.expires.map(whole_seconds),
    })
}
