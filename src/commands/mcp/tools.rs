//! What each tool does. It runs a command's own code, and what that prints is the result.

use std::ffi::OsString;
use std::path::Path;
use std::time::Instant;

use base::paths::parent;
use base::{Context, Error, Result, files, printable};
use daemon::config::expand_path;
use daemon::control::LITESTREAM_VERSION;
use engine::restore::Scratch;
use replica::Replica;
use replica::timeline::{Timeline, Wanted};
use store::RetryPolicy;
use tokio::runtime::Handle;

use super::catalog::{Arguments, Job};
use super::scope::{Scope, Subject};
use crate::commands::{databases, history, ltx, query, reset, restore, status, verify};
use crate::datastore_history::Enclosing;
use crate::{output, timeline};

const PARALLELISM_MAX: usize = 64;

/// It blocks, so it needs a thread of its own. The deadline is for the tools that run SQL.
pub fn run(
    job: Job,
    arguments: &Arguments,
    scope: &Scope,
    runtime: &Handle,
    deadline: Instant,
) -> Result<()> {
    let path = arguments.text("path");
    // As in Litestream, a URL makes `config` irrelevant.
    scope.check_config(
        arguments.text("config").filter(|_| !path.is_some_and(daemon::config::is_url)),
    )?;
    let subject = || scope.subject(path, arguments.text("replica"));
    let sql = arguments.text("sql");
    match job {
        Job::Version => output::line(LITESTREAM_VERSION),
        Job::Databases => runtime.block_on(list_databases(scope)),
        Job::Info => runtime.block_on(info(scope)),
        Job::Ltx => runtime.block_on(list_files(scope, &subject()?)),
        Job::Status => runtime.block_on(show_status(scope, path.map(|_| subject()).transpose()?)),
        Job::Reset => runtime.block_on(show_caches(scope, &subject()?)),
        Job::Restore => runtime.block_on(restore_to_new_file(scope, &subject()?, arguments)),
        Job::Verify => runtime.block_on(check(scope, &subject()?, arguments.flag("quick"))),
        Job::History => runtime.block_on(within(deadline, async {
            let (since, timeline) = (arguments.parse("since")?, open(&subject()?).await?);
            history::print(&*timeline, since, sql, false, Some(deadline)).await
        })),
        Job::Query => {
            let at = arguments.parse("at")?.unwrap_or(Wanted::Latest);
            let pages =
                within(deadline, async { query::open(&*open(&subject()?).await?, &at).await });
            query::print_json(runtime.block_on(pages)?, sql.unwrap_or_default(), deadline)
        }
    }
}

pub async fn within<T>(deadline: Instant, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout_at(deadline.into(), work)
        .await
        .map_err(|_| ::query::confined::out_of_time())?
}

/// A command's arguments. Each flag is one word, so that no value can pass for another flag.
fn parse<A: clap::Args + clap::FromArgMatches>(
    words: impl IntoIterator<Item = OsString>,
) -> Result<A> {
    let command = A::augment_args(clap::Command::new("tool").no_binary_name(true));
    let parsed = command.try_get_matches_from(words).and_then(|it| A::from_arg_matches(&it));
    parsed.map_err(|error| {
        Error::usage(
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "),
        )
    })
}

/// The last words of a command line that is about the subject.
fn naming(subject: &Subject) -> Vec<OsString> {
    match subject {
        Subject::Url(url, _) => vec!["--".into(), url.into()],
        Subject::Database(database, name) => {
            let choice = name.iter().map(|name| format!("--replica={name}").into());
            choice.chain(["--".into(), database.settings.db.clone().into()]).collect()
        }
    }
}

fn database<'a>(subject: &'a Subject) -> Result<&'a Path> {
    match subject {
        Subject::Database(database, _) => Ok(&database.settings.db),
        Subject::Url(..) => Err(Error::usage("the server has a replica and no database")),
    }
}

async fn open(subject: &Subject<'_>) -> Result<Box<dyn Timeline>> {
    match subject {
        Subject::Database(database, name) => {
            let chosen = database.replication(name.as_deref());
            let chosen = chosen.map_err(|error| {
                error.with_hint("`replica` takes a name that litestream_databases lists")
            })?;
            timeline::open(&chosen.location, chosen.replica()).await
        }
        Subject::Url(_, location) => {
            timeline::open(location, Replica::new(location.open_or_nearby(RetryPolicy::Long), ""))
                .await
        }
    }
}

async fn list_databases(scope: &Scope) -> Result<()> {
    if let Scope::Url { location, .. } = scope {
        return output::table(
            ["path", "replica"],
            [[location.url(), location.backend().name().into()]],
        );
    }
    let mut args: databases::Args = parse([])?;
    args.config = scope.config();
    databases::run(args).await.map(drop)
}

async fn list_files(scope: &Scope, subject: &Subject<'_>) -> Result<()> {
    let mut args: ltx::Args = parse(naming(subject))?;
    args.config = scope.config();
    ltx::run(args).await.map(drop)
}

/// In Litestream's layout. One replica's failure hides no other's files.
async fn info(scope: &Scope) -> Result<()> {
    output::line(format!(
        "=== Litestream Status Report ===\n\nVersion Information:\n{LITESTREAM_VERSION}\n"
    ))?;
    if let Scope::Config { path, .. } = scope {
        output::line(format!("Current Config Path:\n{}\n", printable(&path.to_string_lossy())))?;
    }
    output::line("Databases:")?;
    list_databases(scope).await?;
    output::line("\nLTX Files:")?;
    let mut failures = Vec::new();
    for database in scope.config().load()?.databases() {
        let name = printable(&database.settings.db.to_string_lossy());
        output::line(format!("Database: {name}"))?;
        let listed = list_files(scope, &Subject::Database(Box::new(database), None)).await;
        failures.extend(listed.during(|| name).err());
        output::line("")?;
    }
    output::last_of(failures)
}

/// A database that is not safe is an answer, and no failure of the tool.
async fn show_status(scope: &Scope, subject: Option<Subject<'_>>) -> Result<()> {
    let only = subject.as_ref().map(database).transpose()?;
    status::table::print(&scope.config(), only, false).await.map(drop)
}

/// The running sidecar is using those files, and Litestream's may be the only copy of an upload.
async fn show_caches(scope: &Scope, subject: &Subject<'_>) -> Result<()> {
    let mut args: reset::Args =
        parse(["--dry-run".into(), "--".into(), database(subject)?.into()])?;
    args.config = scope.config();
    reset::run(args).await?;
    output::line("The cache is checked at every start, so no reset is needed to recover.")
}

async fn check(scope: &Scope, subject: &Subject<'_>, is_quick: bool) -> Result<()> {
    let words = match subject {
        Subject::Url(url, location)
            if matches!(Enclosing::of(location).await?, Some(Enclosing::Datastore(_))) =>
        {
            vec![format!("--replica={url}").into()]
        }
        _ => naming(subject),
    };
    let mut args: verify::Args =
        parse(is_quick.then(|| "--quick".into()).into_iter().chain(words))?;
    args.config = scope.config();
    // A standby installs states under locks that hold only against other processes.
    args.leaves_database_alone = args.config.load()?.lease.is_enabled;
    verify::run(args).await.map(drop)
}

/// The command builds the database in a private folder. It gets its name only when every descriptor
/// of it is closed, since this process may then begin to replicate it.
async fn restore_to_new_file(
    scope: &Scope,
    subject: &Subject<'_>,
    arguments: &Arguments,
) -> Result<()> {
    let output = match arguments.text("o") {
        Some(path) => expand_path(path.as_ref())?,
        None => database(subject).during(|| "`o` is required")?.into(),
    };
    if arguments.flag("if_db_not_exists") && !engine::restore::is_absent(&output)? {
        return output::line("The database already exists, so nothing was restored.");
    }
    scope.check_output(&output, subject)?;
    if arguments.text("parallelism").and_then(|it| it.parse().ok()) > Some(PARALLELISM_MAX) {
        return Err(Error::usage(format!("parallelism is at most {PARALLELISM_MAX}")));
    }
    let scratch = Scratch::create(parent(&output))?;
    let draft = scratch.path("restored")?;
    let flag = |name| Some(format!("--{name}={}", arguments.text(name)?).into());
    let mut words: Vec<OsString> =
        ["txid", "timestamp", "at", "parallelism"].into_iter().filter_map(flag).collect();
    words.extend(arguments.flag("if_replica_exists").then(|| "--if-replica-exists".into()));
    words.extend(["-o".into(), draft.clone().into()]);
    let mut args: restore::Args = parse(words.into_iter().chain(naming(subject)))?;
    args.config = scope.config();
    restore::run(args).await?;
    if !draft.exists() {
        return output::line("The replica is empty, so nothing was restored.");
    }
    scope.check_output(&output, subject)?;
    base::sys::disk::rename_new(&draft, &output)
        .during(|| format!("create {}", output.display()))?;
    files::flush(parent(&output))?;
    output::line(format!("Restored to {}", printable(&output.to_string_lossy())))
}
