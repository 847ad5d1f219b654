//! Errors as the user sees them, and the exit status of each.

use std::fmt::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use base::{Code, Error, Kind, printable};
use nix::sys::signal::Signal;

use super::{Dialect, PROGRAM};
use crate::output;

const FAILED: u8 = 1;
pub const USAGE: u8 = Kind::Usage.exit_status();
/// A shell shows death by a signal as this plus the signal's number.
const SIGNALLED: u8 = 128;

/// Prints the error, and gives the status that goes with it.
pub fn report(error: &Error, dialect: Dialect) -> ExitCode {
    if error.has_code(Code::OutputClosed) {
        return (SIGNALLED + Signal::SIGPIPE as u8).into();
    }
    output::note(describe(error, dialect));
    ExitCode::from(if dialect == Dialect::Own { error.exit_status() } else { FAILED })
}

fn describe(error: &Error, dialect: Dialect) -> String {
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
    let signalled = status.signal().map(|signal| i32::from(SIGNALLED) + signal);
    status.code().or(signalled).and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILED).into()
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
