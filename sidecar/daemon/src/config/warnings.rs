//! The likely mistakes in a config that do not stop us.

use std::cell::RefCell;
use std::collections::BTreeSet;

/// Past this many, the file is not a config, and more would only cost time.
const WARNINGS_MAX: usize = 100;

/// In the order of their lines, and once each however often an alias repeats them.
#[derive(Default)]
pub struct Warnings(RefCell<BTreeSet<(usize, String)>>);

impl Warnings {
    pub fn add(&self, line: usize, text: String) {
        if !self.is_full() {
            self.0.borrow_mut().insert((line, base::redact(&text)));
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.borrow().len() >= WARNINGS_MAX
    }

    pub fn into_lines(self) -> Vec<String> {
        self.0.into_inner().iter().map(|(line, text)| format!("line {line}: {text}")).collect()
    }
}
