//! The keys on the command line and in the environment, which hold for the whole process.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base::{Context, Error, Result};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use daemon::config::expand_path;
use store::Keys;
use store::encryption::{IDENTITY_VAR, KeyText, RECIPIENT_VAR};

const IDENTITY_FLAG: &str = "age-identity";
const RECIPIENT_FLAG: &str = "age-recipient";
/// The commands that open no replica.
const KEYLESS: [&str; 11] = [
    "info",
    "list",
    "sync",
    "start",
    "stop",
    "register",
    "unregister",
    "version",
    "shutdown",
    "completions",
    "man",
];

static PASSED_ON: OnceLock<Vec<(&'static str, OsString)>> = OnceLock::new();

/// Gives the two flags to a command that needs them, and to those beneath it.
pub fn with_key_flags(command: Command) -> Command {
    if KEYLESS.contains(&command.get_name()) {
        return command;
    }
    let flag = |name: &'static str, value: &'static str, help: String| {
        let flag = Arg::new(name).long(name).value_name(value).help(help).display_order(100);
        flag.action(ArgAction::Append).value_parser(value_parser!(OsString)).global(true)
    };
    command.args([
        flag(IDENTITY_FLAG, "FILE", format!("A file of secret age keys, to decrypt and encrypt with; repeatable [default: ${IDENTITY_VAR}]")),
        flag(RECIPIENT_FLAG, "KEY", format!("A public age key to encrypt for, or a file of them; repeatable [default: ${RECIPIENT_VAR}, or else the identities' own]")),
    ])
}

/// Reads the keys that the command line and the environment name.
pub fn use_keys(matches: &ArgMatches) -> Result<()> {
    let Some((_, matches)) = matches.subcommand().filter(|(name, _)| !KEYLESS.contains(name))
    else {
        return Ok(());
    };
    let (mut keys, mut passed_on) = (Keys::default(), Vec::new());
    for (kind, flag, variable) in [
        (KeyText::Identities, IDENTITY_FLAG, IDENTITY_VAR),
        (KeyText::Recipients, RECIPIENT_FLAG, RECIPIENT_VAR),
    ] {
        let (source, values): (_, Vec<OsString>) = match matches.get_many(flag) {
            Some(values) => (format!("--{flag}"), values.cloned().collect()),
            None => (variable.into(), std::env::var_os(variable).into_iter().collect()),
        };
        let is_secret = |value: &OsString| KeyText::has_secret(&value.to_string_lossy());
        if kind == KeyText::Identities && source != variable && values.iter().any(is_secret) {
            return Err(Error::usage(format!(
                "{source} takes a file: every user of this machine can see a key in a command line"
            ))
            .with_hint(format!("put the key in a file, or in {IDENTITY_VAR}")));
        }
        let mut files = Vec::new();
        for value in &values {
            let (found, file) = read(kind, value).during(|| &source)?;
            keys = keys.and(found);
            files.push(file);
        }
        // A secret is passed on only if it has no file that can be read again.
        match (kind, &files[..]) {
            (_, []) => {}
            (_, [Some(file)]) => passed_on.push((variable, file.into())),
            (KeyText::Identities, _) => {
                passed_on.push((variable, keys.identity_lines().expose().into()))
            }
            (KeyText::Recipients, _) => passed_on.push((variable, keys.recipient_lines().into())),
        }
    }
    PASSED_ON.get_or_init(|| passed_on);
    keys.use_for_process();
    Ok(())
}

/// What gives a child process the same keys, in any working directory.
pub fn key_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    PASSED_ON.get().into_iter().flatten().cloned()
}

/// The keys in a value or in the file that it names, and that file if it is a regular one.
fn read(kind: KeyText, value: &OsString) -> Result<(Keys, Option<PathBuf>)> {
    let text = value.to_string_lossy();
    if text.trim().is_empty() {
        // As from a secret that a deployment lacks. Going on would store plain pages.
        return Err(Error::usage("it is empty").with_hint("give it a key, or do not set it at all"));
    }
    if KeyText::is_inline(&text) && !Path::new(value).exists() {
        return Ok((kind.parse(&text)?, None));
    }
    let path = expand_path(Path::new(value))?;
    Ok((kind.read(&path)?, path.canonicalize().ok().filter(|path| path.is_file())))
}
