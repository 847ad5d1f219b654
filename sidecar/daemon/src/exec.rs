//! The command of `-exec`.

use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use base::sys::group::{Group, reap_orphans};
use base::sys::process;
use base::sys::signal::{Signal, Signals};
use base::{Context, Error, Result};
use tracing::{error, info};

pub struct CommandLine {
    program: String,
    arguments: Vec<String>,
}

impl CommandLine {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &str| Error::usage(format!("cannot parse exec command: {why}"));
        if let Some(operator) = shell_operator(text) {
            return Err(invalid(&format!(
                "it runs without a shell, so `{operator}` means nothing"
            ))
            .with_hint("quote the character, or wrap the command in sh -c '…'"));
        }
        let mut words = shlex::split(text).ok_or_else(|| invalid("a quote is open"))?.into_iter();
        let program = words.next().ok_or_else(|| invalid("it is empty"))?;
        Ok(Self { program, arguments: words.collect() })
    }

    /// For a caller that must know before it starts the command.
    pub fn check_exists(&self) -> Result<()> {
        let Self { program, .. } = self;
        let is_found = match (program.contains('/'), std::env::var_os("PATH")) {
            (true, _) => Path::new(program).is_file(),
            (false, Some(path)) => {
                std::env::split_paths(&path).any(|it| it.join(program).is_file())
            }
            (false, None) => true,
        };
        let missing = || format!("cannot start exec command: exec: {program:?}: no such program");
        is_found.then_some(()).ok_or_else(|| Error::failed(missing()))
    }

    /// With a `limit`, the command is killed after that long even if this process is frozen.
    pub fn spawn(&self, limit: Option<Duration>) -> Result<Application> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).stdin(Stdio::null());
        for key in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"] {
            let [ours, theirs] = ["LITESTREAM", "AWS"].map(|prefix| format!("{prefix}_{key}"));
            if let (Some(value), None) = (std::env::var_os(ours), std::env::var_os(&theirs)) {
                command.env(theirs, value);
            }
        }
        let action = || format!("cannot start exec command: exec: {:?}", self.program);
        Ok(Application {
            group: Group::spawn(command, limit).during(action)?,
            passed_on: Vec::new(),
        })
    }

    /// Runs it until it ends or `halted` resolves, and then ends every process that it has left.
    pub async fn run(
        self,
        signals: &mut Signals,
        halted: impl Future<Output = Error>,
    ) -> Result<Option<ExitStatus>> {
        let mut application = self.spawn(None)?;
        let ended = tokio::select! {
            biased;
            ended = application.attend(signals) => {
                info!("subprocess exited, litestream shutting down");
                ended
            }
            reason = halted => {
                error!("a database is not being replicated; stopping the exec process");
                Err(reason.during("the exec process was stopped"))
            }
        };
        application.group.stop().await;
        ended
    }
}

/// A command that has been started.
pub struct Application {
    pub group: Group,
    passed_on: Vec<i32>,
}

impl Application {
    /// Passes signals on until it ends, and may be dropped and called again. Gives its status if it
    /// failed, which dying of a signal that we passed on is not.
    pub async fn attend(&mut self, signals: &mut Signals) -> Result<Option<ExitStatus>> {
        let Self { group, passed_on } = self;
        let status = loop {
            let signal = tokio::select! {
                biased;
                signal = signals.next() => signal,
                status = group.leader.wait() => break status.during(|| "cannot wait for exec process")?,
                () = reap_orphans(Some(group.id)) => continue,
            };
            info!(%signal, "signal received, sending it to the exec process");
            let from_keyboard = matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
            let signal = if from_keyboard { signal } else { Signal::SIGTERM };
            passed_on.push(signal as i32);
            // The terminal no longer reaches the group, and a shell waits for its child to get Ctrl-C.
            match from_keyboard && process::is_in_foreground() {
                true => process::send_to_group(group.id, signal),
                false => process::send(group.id, signal),
            };
        };
        let was_asked = process::fatal_signal(status).is_some_and(|it| passed_on.contains(&it));
        Ok((!status.success() && !was_asked).then_some(status))
    }
}

/// The first character outside quotes that only a shell would understand.
fn shell_operator(text: &str) -> Option<char> {
    let mut quote = None;
    let mut characters = text.chars();
    let mut between_words = true;
    while let Some(character) = characters.next() {
        let starts_word = std::mem::replace(&mut between_words, character.is_whitespace());
        match (quote, character) {
            (None, '#') if starts_word => return Some(character),
            (None | Some('"'), '\\') => drop(characters.next()),
            (None, '\'' | '"') => quote = Some(character),
            (None, '|' | ';' | '&' | '<' | '>') => return Some(character),
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_split_as_a_shell_would_and_its_operators_are_refused() {
        let line = CommandLine::parse(r#"sh -c 'a | "b' "c\"; d" \& $HOME a#b"#).unwrap();
        assert_eq!(line.arguments, ["-c", "a | \"b", "c\"; d", "&", "$HOME", "a#b"]);
        for text in ["a | b", "a; b", "a #b c", "a 'x'>log", "a 'open", " "] {
            assert!(CommandLine::parse(text).is_err(), "{text}");
        }
    }
}
