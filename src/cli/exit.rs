//! Errors as the user sees them, and the exit status of each.

use std::fmt::Write;
use std::process::{ExitCode, ExitStatus};

use base::sys::process::fatal_signal;
use base::sys::signal::Signal;
use base::{Code, Error, printable};

use super::{Dialect, PROGRAM};
use crate::output;

const FAILED: u8 = 1;

/// Prints the error, and gives the status that goes with it.
pub fn report(error: &Error, dialect: Dialect) -> ExitCode {
    if error.has_code(Code::OutputClosed) {
        return signal_status(Signal::SIGPIPE as i32);
    }
    output::note(describe(error, dialect));
    ExitCode::from(if dialect == Dialect::Own { error.exit_status() } else { FAILED })
}

pub fn describe(error: &Error, dialect: Dialect) -> String {
    let mut text = format!("Error: {}", printable(&error.to_string()));
    if let Some(hint) = &error.hint {
        let is_example = dialect == Dialect::Litestream && hint.starts_with(PROGRAM);
        let _ = write!(text, "\n{}: {}", if is_example { "Try" } else { "Hint" }, printable(hint));
    }
    if let (Some(code), Dialect::Own) = (&error.code, dialect) {
        let _ = write!(text, "\nCode: {code}");
    }
    text
}

/// Litestream's complaint about a missing argument. `example` is what follows the program's name.
pub fn missing_argument(message: &str, example: &str) -> Error {
    Error::usage(message).with_hint(format!("{PROGRAM} {example}"))
}

/// A child's status as a shell would pass it on.
pub fn child_status(status: ExitStatus) -> ExitCode {
    match fatal_signal(status) {
        Some(signal) => signal_status(signal),
        None => status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILED).into(),
    }
}

/// The status that a shell shows for a command that this signal has ended.
pub fn signal_status(signal: i32) -> ExitCode {
    u8::try_from(128 + signal).unwrap_or(FAILED).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_shows_cause_hint_and_code_and_cannot_steer_the_terminal() {
        let error =
            Error::refused("held by \x1b[2Jx\ny").with_hint("wait").with_code(Code::CopyBusy);
        assert_eq!(
            describe(&error, Dialect::Own),
            "Error: held by \\u{1b}[2Jx\\ny\nHint: wait\nCode: copy_busy"
        );
        assert_eq!(
            describe(&missing_argument("path required", "sync DB"), Dialect::Litestream),
            "Error: path required\nTry: swamp-sidecar sync DB"
        );
    }
}
