//! The tools as a caller sees them: their names and arguments.

use std::collections::BTreeMap;
use std::str::FromStr;

use base::{Context, Error, Result};
use rmcp::model::{JsonObject, ToolAnnotations};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Job {
    Databases,
    History,
    Info,
    Ltx,
    Query,
    Reset,
    Restore,
    Status,
    Verify,
    Version,
}

pub struct Tool {
    pub name: &'static str,
    pub job: Job,
    about: &'static str,
    parameters: &'static [Parameter],
}

/// A name, what it takes, and its help.
struct Parameter(&'static str, Takes, &'static str);

#[derive(PartialEq, Eq)]
enum Takes {
    Text,
    RequiredText,
    Flag,
}

/// Those that were given, each as text.
pub struct Arguments(BTreeMap<&'static str, String>);

use Takes::{Flag, RequiredText, Text};

const CONFIG: Parameter =
    Parameter("config", Text, "Only the server's own config file is accepted, so leave it out.");
const PATH: Parameter =
    Parameter("path", RequiredText, "A database of the config, or the URL of one of its replicas.");
const ANY_PATH: Parameter = Parameter(
    "path",
    Text,
    "A database of the config, or the URL of one of its replicas. Needless if there is only one database.",
);
const REPLICA: Parameter =
    Parameter("replica", Text, "The name of a replica, if the database has several.");
const AT: Parameter = Parameter(
    "at",
    Text,
    "An earlier state: an id from litestream_history, a tag, an RFC 3339 time, or a phrase such as \"10 minutes ago\".",
);
const TIMEOUT: Parameter =
    Parameter("timeout", Text, "A time limit below the default of 30s, such as 5s.");

pub static TOOLS: [Tool; 10] = [
    Tool {
        name: "litestream_databases",
        job: Job::Databases,
        about: "List the databases of the config, and their replicas.",
        parameters: &[CONFIG],
    },
    Tool {
        name: "litestream_history",
        job: Job::History,
        about: "List the states of a database that can be queried or restored, newest first. With sql, only those at which its result changes.",
        parameters: &[
            ANY_PATH,
            REPLICA,
            Parameter("since", Text, "Leave out what is older: a time, or a duration such as 2h."),
            Parameter("sql", Text, "Read-only SQL with a small result, such as a count."),
            TIMEOUT,
        ],
    },
    Tool {
        name: "litestream_info",
        job: Job::Info,
        about: "Show the version, the databases and the newest files of their replicas.",
        parameters: &[CONFIG],
    },
    Tool {
        name: "litestream_ltx",
        job: Job::Ltx,
        about: "List the level 0 LTX files of a database's replica.",
        parameters: &[PATH, CONFIG],
    },
    Tool {
        name: "litestream_query",
        job: Job::Query,
        about: "Run read-only SQLite SQL on the latest or an earlier state in the replica. Each statement gives a JSON array of rows, up to 256 KiB in all.",
        parameters: &[
            Parameter("sql", RequiredText, "One or more statements."),
            ANY_PATH,
            REPLICA,
            AT,
            TIMEOUT,
        ],
    },
    Tool {
        name: "litestream_reset",
        job: Job::Reset,
        about: "Show what is cached locally about a database's replica. It removes nothing, since the cache is checked at every start.",
        parameters: &[Parameter("path", RequiredText, "A database of the config."), CONFIG],
    },
    Tool {
        name: "litestream_restore",
        job: Job::Restore,
        about: "Restore a database to a new file on the server. It never replaces a file.",
        parameters: &[
            PATH,
            Parameter(
                "o",
                Text,
                "The new file, in a folder that exists, and ending in .db, .db3, .sqlite or .sqlite3. The default is the database's own path.",
            ),
            CONFIG,
            REPLICA,
            Parameter("txid", Text, "Restore exactly this TXID, of 16 hex digits."),
            Parameter("timestamp", Text, "Restore the last state before this RFC 3339 time."),
            AT,
            Parameter("parallelism", Text, "The most reads under way at once."),
            Parameter("if_db_not_exists", Flag, "Do nothing, successfully, if the output exists."),
            Parameter(
                "if_replica_exists",
                Flag,
                "Do nothing, successfully, if the replica is empty.",
            ),
        ],
    },
    Tool {
        name: "litestream_status",
        job: Job::Status,
        about: "Show whether each database is safe, with its TXID and the size of its WAL.",
        parameters: &[Parameter("path", Text, "Show only this database."), CONFIG],
    },
    Tool {
        name: "litestream_verify",
        job: Job::Verify,
        about: "Prove that a replica restores to the right bytes. It downloads the whole database.",
        parameters: &[
            ANY_PATH,
            REPLICA,
            Parameter("quick", Flag, "Read only the files that a restore needs."),
        ],
    },
    Tool {
        name: "litestream_version",
        job: Job::Version,
        about: "Show the release of Litestream that this program stands in for.",
        parameters: &[],
    },
];

impl Tool {
    pub fn describe(&self) -> rmcp::model::Tool {
        let property = |Parameter(name, takes, help): &Parameter| {
            let kind = if *takes == Flag { "boolean" } else { "string" };
            (name.to_string(), json!({ "type": kind, "description": help }))
        };
        let required = self.parameters.iter().filter(|it| it.1 == RequiredText).map(|it| it.0);
        let schema = JsonObject::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), self.parameters.iter().map(property).collect()),
            ("required".into(), required.collect()),
        ]);
        let hints = ToolAnnotations::new().read_only(self.job != Job::Restore).destructive(false);
        rmcp::model::Tool::new(self.name, self.about, schema).with_annotations(hints)
    }

    /// A misspelt argument is refused, or a caller would get the latest state for an earlier one.
    pub fn accept(&self, given: JsonObject) -> Result<Arguments> {
        let mut arguments = BTreeMap::new();
        for (key, value) in given {
            let Some(Parameter(name, takes, _)) = self.parameters.iter().find(|it| it.0 == key)
            else {
                let known: Vec<_> = self.parameters.iter().map(|it| it.0).collect();
                let error = Error::usage(format!("{} has no argument {key:?}", self.name));
                return Err(error.with_hint(format!("its arguments are {known:?}")));
            };
            let text = match value {
                Value::Null => continue,
                Value::String(text) if text.is_empty() => continue,
                Value::String(text) => text,
                Value::Bool(_) | Value::Number(_) => value.to_string(),
                _ => return Err(Error::usage(format!("{name} takes a single value"))),
            };
            if *takes == Flag && text.parse::<bool>().is_err() {
                return Err(Error::usage(format!("{name} takes true or false")));
            }
            arguments.insert(*name, text);
        }
        match self
            .parameters
            .iter()
            .find(|it| it.1 == RequiredText && !arguments.contains_key(it.0))
        {
            Some(Parameter(name, ..)) => Err(Error::usage(format!("{name} is required"))),
            None => Ok(Arguments(arguments)),
        }
    }
}

impl Arguments {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.text(name) == Some("true")
    }

    pub fn parse<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.text(name).map(str::parse).transpose().during(|| name)
    }
}
