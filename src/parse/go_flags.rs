//! Go's flag syntax, rewritten into what clap reads.
//!
//! `-flag v`, `--flag v`, `-flag=v` and `--flag=v` are the same. A boolean takes a value only after
//! `=`. Nothing is bundled.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};

use base::Error;
use base::sys::fs::os_str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// Flags end at the first positional argument.
    Go,
    /// Go's spellings, in any position.
    Mixed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Run(Vec<OsString>),
    Help,
    BadFlag(Error),
    BadArguments(Error),
}

/// The name of a flag and the value after its `=`, or `None` for a positional argument.
pub fn split(arg: &OsStr) -> Option<(Cow<'_, str>, Option<&OsStr>)> {
    let rest = arg.as_encoded_bytes().strip_prefix(b"-").filter(|rest| !rest.is_empty())?;
    let mut parts = rest.strip_prefix(b"-").unwrap_or(rest).splitn(2, |&byte| byte == b'=');
    Some((String::from_utf8_lossy(parts.next()?), parts.next().map(os_str)))
}

pub fn translate(command: &clap::Command, syntax: Syntax, args: &[OsString]) -> Request {
    let bad = |message: String| Request::BadFlag(Error::usage(message));
    let mut flags: Vec<OsString> = Vec::new();
    let mut positionals = Vec::new();
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        if arg == "--" {
            break;
        }
        let Some((name, value)) = split(arg) else {
            positionals.push(arg.clone());
            match syntax {
                Syntax::Go => break,
                Syntax::Mixed => continue,
            }
        };
        if name.is_empty() || name.starts_with('-') {
            return bad(format!("bad flag syntax: {}", arg.display()));
        }
        let Some((mut spelled, takes_value)) = find(command, &name) else {
            return match &*name {
                "h" | "help" => Request::Help,
                _ => bad(format!("flag provided but not defined: -{name}")),
            };
        };
        if takes_value {
            let Some(value) = value.or_else(|| args.next().map(OsString::as_os_str)) else {
                return bad(format!("flag needs an argument: -{name}"));
            };
            spelled.push("=");
            let is_repeatable = |flag: &clap::Arg| {
                flag.get_long() == Some(&name)
                    && matches!(flag.get_action(), clap::ArgAction::Append)
            };
            if command.get_arguments().any(is_repeatable) {
                spelled.push(value);
                flags.push(spelled);
                continue;
            }
            // Scripts pass an unset variable to mean "not given".
            flags.retain(|flag| !flag.as_encoded_bytes().starts_with(spelled.as_encoded_bytes()));
            if !value.is_empty() {
                spelled.push(value);
                flags.push(spelled);
            }
            continue;
        }
        flags.retain(|flag| *flag != spelled);
        match &*value.map_or("true".into(), OsStr::to_string_lossy) {
            "1" | "t" | "T" | "true" | "TRUE" | "True" => flags.push(spelled),
            "0" | "f" | "F" | "false" | "FALSE" | "False" => {}
            other => {
                return bad(format!("invalid boolean value {other:?} for -{name}: parse error"));
            }
        }
    }
    positionals.extend(args.cloned());
    if positionals.len() > positionals_max(command) {
        return Request::BadArguments(Error::usage("too many arguments"));
    }
    flags.push("--".into());
    flags.append(&mut positionals);
    Request::Run(flags)
}

/// Clap's spelling of the flag with this name, and whether it takes a value.
fn find(command: &clap::Command, name: &str) -> Option<(OsString, bool)> {
    command.get_arguments().find_map(|arg| {
        let short = arg.get_short().map(String::from);
        if arg.get_long() != Some(name) && short.as_deref() != Some(name) {
            return None;
        }
        let spelled = arg.get_long().map_or(format!("-{name}"), |long| format!("--{long}"));
        Some((spelled.into(), arg.get_action().takes_values()))
    })
}

fn positionals_max(command: &clap::Command) -> usize {
    let takes = |arg: &clap::Arg| match arg.get_action() {
        clap::ArgAction::Append => usize::MAX,
        _ => 1,
    };
    command.get_positionals().map(takes).fold(0, usize::saturating_add)
}

#[cfg(test)]
mod tests {
    use clap::arg;

    use super::*;

    fn read(syntax: Syntax, line: &str) -> String {
        let command = clap::Command::new("c").args([
            arg!(--config <PATH>),
            arg!(-o <PATH>),
            arg!(--json),
            arg!([DB]),
        ]);
        let args: Vec<OsString> = line.split(' ').map(Into::into).collect();
        match translate(&command, syntax, &args) {
            Request::Run(args) => args.join(OsStr::new(" ")).into_string().unwrap(),
            Request::Help => "help".into(),
            Request::BadFlag(error) | Request::BadArguments(error) => error.message,
        }
    }

    #[test]
    fn go_spellings_become_claps() {
        for (line, expected) in [
            ("-config a db", "--config=a -- db"),
            ("--config=a=b", "--config=a=b --"),
            ("-config -json", "--config=-json --"),
            ("-config a -config b", "--config=b --"),
            ("-config a -config=", "--"),
            ("--o x -json", "-o=x --json --"),
            ("-json -json=false", "--"),
            ("-json false", "--json -- false"),
            ("-- -json", "-- -json"),
            ("-", "-- -"),
            ("-help", "help"),
            ("db -json", "too many arguments"),
            ("-ox", "flag provided but not defined: -ox"),
            ("-config", "flag needs an argument: -config"),
            ("---json", "bad flag syntax: ---json"),
            ("-json=maybe", "invalid boolean value \"maybe\" for -json: parse error"),
        ] {
            assert_eq!(read(Syntax::Go, line), expected, "{line}");
        }
    }

    #[test]
    fn mixed_commands_take_flags_after_an_argument() {
        assert_eq!(read(Syntax::Mixed, "db -json"), "--json -- db");
    }
}
