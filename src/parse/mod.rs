//! From the process's arguments to a command, or to help or a usage error.

mod go_flags;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use base::{Error, Kind, Result, printable};
use clap::FromArgMatches;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use self::go_flags::{Request, Syntax};
use crate::cli::{Dialect, PROGRAM, report, use_keys};
use crate::commands::{Cli, Command, definition};
use crate::output;

const LITESTREAM_COMMANDS: [&str; 14] = [
    "replicate",
    "restore",
    "ltx",
    "wal",
    "databases",
    "reset",
    "info",
    "list",
    "sync",
    "start",
    "stop",
    "register",
    "unregister",
    "version",
];

fn syntax_of(command: &str) -> Option<Syntax> {
    match command {
        "status" | "verify" => Some(Syntax::Mixed),
        _ => LITESTREAM_COMMANDS.contains(&command).then_some(Syntax::Go),
    }
}

fn dialect_of(command: &str, args: &[OsString]) -> Dialect {
    let is_own_flag = |arg: &OsString| {
        go_flags::split(arg).is_some_and(|(name, _)| matches!(&*name, "db" | "replica" | "all"))
    };
    let plain_status = command == "status" && !args.iter().any(is_own_flag);
    if plain_status || syntax_of(command) == Some(Syntax::Go) {
        Dialect::Litestream
    } else {
        Dialect::Own
    }
}

/// The command to run, or the status to exit with after help or a mistake has been printed.
pub fn parse(mut args: Vec<OsString>) -> Result<(Command, Dialect), ExitCode> {
    let mut root = definition();
    let name = args.first().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let dialect = dialect_of(&name, &args);
    let fail = |error: Error| report(&error, dialect);
    match name.as_str() {
        "-h" | "-help" | "--help" => return Err(show_help(&mut root, None, ExitCode::SUCCESS)),
        "help" if args.len() == 2 && args[1].to_str().and_then(syntax_of).is_some() => {
            return Err(show_help(&mut root, args[1].to_str(), ExitCode::SUCCESS));
        }
        "help" | "-V" | "--version" => {}
        _ if name.is_empty() || name.starts_with('-') => {
            return Err(show_help(&mut root, None, ExitCode::FAILURE));
        }
        "wal" => {
            output::note("Warning: 'wal' command is deprecated, please use 'ltx' instead");
            args[0] = "ltx".into();
            return parse(args);
        }
        _ => {
            let command = root.find_subcommand(&name).ok_or_else(|| unknown(&root, &name))?;
            match syntax_of(&name).map(|syntax| go_flags::translate(command, syntax, &args[1..])) {
                None => {}
                Some(Request::Run(flags)) => drop(args.splice(1.., flags)),
                Some(Request::Help) => {
                    return Err(show_help(&mut root, Some(&name), ExitCode::SUCCESS));
                }
                Some(Request::BadFlag(error)) if dialect == Dialect::Litestream => {
                    return Err(bad_go_flag(&mut root, &name, &error));
                }
                Some(Request::BadFlag(error) | Request::BadArguments(error)) => {
                    return Err(fail(error));
                }
            }
        }
    }
    let argv = std::iter::once(OsStr::new(PROGRAM)).chain(args.iter().map(OsString::as_os_str));
    let matches = root.try_get_matches_from_mut(argv);
    matches.iter().try_for_each(use_keys).map_err(fail)?;
    match matches.and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches)) {
        Ok(cli) => Ok((cli.command, dialect)),
        Err(error) if dialect == Dialect::Litestream => Err(match go_wording(&error) {
            Some(error) => bad_go_flag(&mut root, &name, &error),
            None => fail(Error::usage(first_paragraph(&error))),
        }),
        Err(error) => {
            let error = suggest_dashes(&name, error);
            // Clap repeats a stray argument, which may be a URL with a secret in it.
            match base::redact(&error.to_string()) {
                safe if safe != error.to_string() => crate::output::note(safe.trim_end()),
                _ => drop(error.print()),
            }
            Err(if error.use_stderr() {
                Kind::Usage.exit_status().into()
            } else {
                ExitCode::SUCCESS
            })
        }
    }
}

/// A stray word after `write` or `read` is most likely the start of COMMAND, or a flag in Go's style.
fn suggest_dashes(command: &str, mut error: clap::Error) -> clap::Error {
    if matches!((command, error.kind()), ("write" | "read", ErrorKind::UnknownArgument))
        && let Some(word) = error.get(ContextKind::InvalidArg).map(ToString::to_string)
        && !word.starts_with("--")
    {
        let tip = match word.starts_with('-') {
            true => format!("the flags of '{command}' take two dashes, as in '--db'"),
            false => format!("put -- before the command to run: '-- {word}'"),
        };
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// The help of a command, with flags spelled as its users type them.
fn help(command: &mut clap::Command) -> String {
    let mut text = command.render_long_help().to_string();
    if syntax_of(command.get_name()) == Some(Syntax::Go) {
        for long in command.get_arguments().filter_map(clap::Arg::get_long) {
            text = text.replace(&format!(" --{long}"), &format!(" -{long}"));
        }
    }
    text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

fn show_help(root: &mut clap::Command, command: Option<&str>, status: ExitCode) -> ExitCode {
    root.build();
    let text = match command.and_then(|name| root.find_subcommand_mut(name)) {
        Some(command) => help(command),
        None => help(root),
    };
    output::bytes(text.as_bytes()).map_or_else(|error| report(&error, Dialect::Own), |()| status)
}

fn unknown(root: &clap::Command, name: &str) -> ExitCode {
    let known = root.get_subcommands().filter(|command| !command.is_hide_set());
    let mut error = Error::usage(format!("{PROGRAM} {name}: unknown command"));
    if matches!(name, "generations" | "snapshots") {
        // Litestream 0.3 had these.
        error = error.with_hint(format!("{PROGRAM} history --replica URL"));
    } else if let Some(nearest) = daemon::config::nearest(name, known.map(clap::Command::get_name))
    {
        error = error.with_hint(format!("{PROGRAM} {nearest}"));
    }
    report(&error, Dialect::Litestream)
}

/// Go's flag parser prints the mistake and the usage, and the program then reports it again.
fn bad_go_flag(root: &mut clap::Command, command: &str, error: &Error) -> ExitCode {
    output::note(printable(&error.message));
    show_help(root, Some(command), ExitCode::FAILURE);
    report(error, Dialect::Litestream)
}

/// How Go words a flag's value that does not parse.
fn go_wording(error: &clap::Error) -> Option<Error> {
    if !matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::InvalidValue) {
        return None;
    }
    let flag = error.get(ContextKind::InvalidArg)?.to_string();
    let flag = flag.strip_prefix('-')?.trim_start_matches('-').split([' ', '=']).next()?;
    let value = error.get(ContextKind::InvalidValue)?.to_string();
    let cause = match std::error::Error::source(error) {
        Some(cause) if !cause.is::<std::num::ParseIntError>() => cause.to_string(),
        _ => "parse error".into(),
    };
    Some(Error::usage(format!("invalid value {value:?} for flag -{flag}: {cause}")))
}

fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_definition_is_consistent() {
        super::definition().debug_assert();
    }
}
