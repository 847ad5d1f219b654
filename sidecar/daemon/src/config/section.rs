//! One map of the config, read key by key.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use base::{Error, Result};

use super::duration::format_duration;
use super::paths::expand_path;
use super::scalars;
use super::warnings::Warnings;
use super::yaml::{Field, Map, Node};

const KEY_CHARS_SHOWN: usize = 64;

/// The known name that is the fewest edits from `name`, if any is at all like it.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.to_lowercase().chars().take(KEY_CHARS_SHOWN).collect();
    let likeness = |known| (strsim::normalized_damerau_levenshtein(&name, known), known);
    let best = known.into_iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (best.0 >= 0.4).then_some(best.1)
}

/// A key that is missing, null or empty is not set. Dropping the section warns of unasked keys.
pub struct Section<'a> {
    /// What goes in front of a key in a message: `dbs[0].replica.`.
    prefix: String,
    line: usize,
    map: Rc<Map>,
    asked: RefCell<BTreeSet<&'static str>>,
    warnings: &'a Warnings,
}

impl<'a> Section<'a> {
    pub fn root(document: &Node, warnings: &'a Warnings) -> Result<Self> {
        Self::of(String::new(), &Field { line: 1, node: document.clone() }, warnings)
            .ok_or_else(|| Error::usage("the config file must be a map, with a key such as `dbs`"))
    }

    fn of(prefix: String, field: &Field, warnings: &'a Warnings) -> Option<Self> {
        let map = match &field.node {
            Node::Null => Rc::default(),
            Node::Map(map) => map.clone(),
            _ => return None,
        };
        Some(Self { prefix, line: field.line, map, asked: RefCell::default(), warnings })
    }

    fn field(&self, key: &'static str) -> Option<&Field> {
        self.asked.borrow_mut().insert(key);
        self.map.get(key).filter(|field| match &field.node {
            Node::Null => false,
            Node::Scalar(text) => !text.is_empty(),
            Node::List(items) => !items.is_empty(),
            Node::Map(_) => true,
        })
    }

    pub fn has(&self, key: &'static str) -> bool {
        self.field(key).is_some()
    }

    /// Whether the key is there, even with nothing after it.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.get(key).is_some()
    }

    fn line_of(&self, key: &str) -> usize {
        self.map.get(key).map_or(self.line, |field| field.line)
    }

    /// A mistake in one setting. The line goes in the hint, since programs match on the message.
    pub fn wrong(&self, key: &str, reason: impl Display) -> Error {
        Error::usage(format!("{}{key}: {reason}", self.prefix))
            .with_hint(format!("see line {} of the config file", self.line_of(key)))
    }

    /// A mistake in the section as a whole.
    pub fn mistake(&self, message: impl Display) -> Error {
        Error::usage(message).with_hint(format!("see line {} of the config file", self.line))
    }

    pub fn warn(&self, key: &str, reason: impl Display) {
        self.warnings.add(self.line_of(key), format!("{key}: {reason}"));
    }

    pub fn value<T>(
        &self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.field(key).map(|field| &field.node) {
            None => Ok(None),
            Some(Node::Scalar(text)) => parse(text).map(Some).map_err(|why| self.wrong(key, why)),
            Some(_) => Err(self.wrong(key, "expected a single value, not a list or a map")),
        }
    }

    /// A list of values, or a single one. An empty item is parsed like any other.
    pub fn values<T>(
        &self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Vec<T>> {
        let Some(Node::List(items)) = self.field(key).map(|field| &field.node) else {
            return Ok(self.value(key, parse)?.into_iter().collect());
        };
        let parse = |item: &Field| match &item.node {
            Node::Null => parse(""),
            Node::Scalar(text) => parse(text),
            _ => Err(Error::usage("expected a list of single values")),
        };
        items.iter().map(|item| parse(item).map_err(|why| self.wrong(key, why))).collect()
    }

    pub fn text(&self, key: &'static str) -> Result<Option<String>> {
        self.value(key, |text| Ok(text.into()))
    }

    pub fn path(&self, key: &'static str) -> Result<Option<PathBuf>> {
        self.value(key, |text| expand_path(Path::new(text)))
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        self.value(key, scalars::boolean)
    }

    pub fn integer<T: TryFrom<u64>>(&self, key: &'static str) -> Result<Option<T>> {
        self.value(key, scalars::integer)
    }

    pub fn duration(&self, key: &'static str) -> Result<Option<Duration>> {
        let duration = self.value(key, scalars::duration)?;
        if let Some(short) = duration.filter(|time| (1..1_000_000).contains(&time.as_nanos())) {
            let read = format_duration(short);
            self.warn(key, format!("read as {read}; a number with no unit counts nanoseconds"));
        }
        Ok(duration)
    }

    /// A duration above zero. `what` names it in Litestream's words.
    pub fn interval(&self, key: &'static str, what: &str) -> Result<Option<Duration>> {
        match self.duration(key)? {
            Some(Duration::ZERO) => {
                Err(self.wrong(key, format!("{what} must be greater than 0 (got 0s)")))
            }
            interval => Ok(interval),
        }
    }

    /// Empty if the key is not set.
    pub fn section(&self, key: &'static str) -> Result<Self> {
        let absent = Field { line: self.line, node: Node::Null };
        self.child(key, key, self.field(key).unwrap_or(&absent))
    }

    pub fn sections(&self, key: &'static str) -> Result<Vec<Self>> {
        let child = |(index, item)| self.child(key, &format!("{key}[{index}]"), item);
        match self.field(key).map(|field| &field.node) {
            None => Ok(Vec::new()),
            Some(Node::List(items)) => items.iter().enumerate().map(child).collect(),
            Some(_) => Err(self.wrong(key, "expected a list, with `- ` before each item")),
        }
    }

    fn child(&self, key: &str, name: &str, field: &Field) -> Result<Self> {
        Self::of(format!("{}{name}.", self.prefix), field, self.warnings)
            .ok_or_else(|| self.wrong(key, "expected a map of settings"))
    }
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        let asked = self.asked.borrow();
        for (key, field) in self.map.iter() {
            // By convention such a key only holds an anchor.
            let is_template = key.starts_with("x-") || key.starts_with(['.', '_']);
            if asked.contains(&**key) || is_template || self.warnings.is_full() {
                continue;
            }
            // With no space after its colon, a key runs on into its value, which may be a secret.
            let name = key.split_inclusive([':', '=', ' ']).next().unwrap_or_default();
            let shown: String = name.chars().take(KEY_CHARS_SHOWN).collect();
            let guess = nearest(key, asked.iter().copied());
            let guess = guess.map(|known| format!("; the nearest known key is {known:?}"));
            let text = format!("unknown key {shown:?} is ignored{}", guess.unwrap_or_default());
            self.warnings.add(field.line, text);
        }
    }
}
