//! One line on the terminal for long work. In a pipe, or for work that ends soon, nothing is shown.

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use base::printable;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const SHOW_AFTER: Duration = Duration::from_millis(300);
const REDRAW_EVERY: Duration = Duration::from_millis(100);

/// Appears at the first report after [`SHOW_AFTER`], and is erased when dropped. It has no colour.
pub struct Progress {
    label: String,
    started: Instant,
    line: OnceLock<ProgressBar>,
}

impl Progress {
    pub fn new(label: impl Into<String>) -> Self {
        Self { label: label.into(), started: Instant::now(), line: OnceLock::new() }
    }

    /// Reports work of a known size.
    pub fn bytes(&self, done: u64, total: u64) {
        if let Some(line) = self.line("{msg} [{bar:24}] {bytes} of {total_bytes}") {
            line.set_message(self.label.clone());
            line.set_length(total);
            line.set_position(done);
        }
    }

    /// Reports work on many databases, and how much has been fetched for them.
    pub fn databases(&self, done: u64, total: u64, bytes: u64) {
        if let Some(line) = self.line("{prefix} [{bar:24}] {pos} of {len} databases, {msg}") {
            line.set_prefix(self.label.clone());
            line.set_message(HumanBytes(bytes).to_string());
            line.set_length(total);
            line.set_position(done);
        }
    }

    /// Takes the line away while `print` writes to the terminal.
    pub fn above(&self, print: impl FnOnce()) {
        match self.line.get() {
            Some(line) => line.suspend(print),
            None => print(),
        }
    }

    /// Reports a wait, such as for whoever holds the lease. `text` takes the label's place.
    pub fn waiting(&self, text: &str) {
        if let Some(line) = self.line("{spinner} {elapsed} {wide_msg}") {
            line.set_message(printable(text));
        }
    }

    fn line(&self, template: &str) -> Option<&ProgressBar> {
        if self.started.elapsed() < SHOW_AFTER || !stderr().is_terminal() {
            return None;
        }
        let line = self.line.get_or_init(|| {
            ProgressBar::no_length()
                .with_elapsed(self.started.elapsed())
                .with_finish(ProgressFinish::AndClear)
        });
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        line.set_style(style.progress_chars("=> "));
        line.enable_steady_tick(REDRAW_EVERY);
        Some(line)
    }
}
