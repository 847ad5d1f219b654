//! The command line that swamp gives its supervisor.

use std::cell::RefCell;
use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Error, Result};
use datastore::Fence;

/// The first argument of a supervisor, by which others recognise it.
const MARKER: &str = "__swamp_v3_replication_supervisor";

/// Only our own launcher passes this. It reads the outcome of the start from standard output.
const HAND_OVER: &str = "--hand-over";

/// What our launcher gives a sidecar on standard input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOver {
    /// `supervisor.lock`, already held.
    Lock,
    /// A line with the config in JSON, and later another line as the sign to start.
    Standby,
}

impl HandOver {
    fn word(self) -> &'static str {
        match self {
            Self::Lock => "stdio",
            Self::Standby => "standby",
        }
    }
}

/// What follows `--private-root`, if this is the command line of a supervisor of `db`.
pub fn after_private_root<'a>(command_line: &'a str, db: &Path) -> Option<&'a str> {
    Some(command_line.split_once(&format!("{MARKER} --db {} --private-root ", db.display()))?.1)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arguments {
    pub db: PathBuf,
    pub private_root: PathBuf,
    pub lineage: Fence,
    pub replica_path: String,
    pub replica_type: Option<String>,
    pub idle: Duration,
    pub stop_wait: Duration,
    pub tick: Duration,
    pub verify_interval: Option<Duration>,
    pub hand_over: Option<HandOver>,
    /// The other keys and their values, among which a `swamp serve` names itself.
    pub unknown: Vec<(String, String)>,
}

impl Arguments {
    /// Reads the pairs that follow the marker.
    pub fn parse(words: &[String]) -> Result<Self> {
        let is_pair = |pair: &&[String]| pair[0].starts_with("--") && !pair[1].starts_with("--");
        let pairs = words.windows(2).filter(is_pair).map(|pair| (pair[0].clone(), pair[1].clone()));
        let unread = RefCell::new(pairs.collect::<Vec<_>>());
        let optional =
            |key: &str| Some(unread.borrow_mut().extract_if(.., |pair| pair.0 == key).next()?.1);
        let text = |key| optional(key).ok_or_else(|| Error::usage(format!("{key} is required")));
        let parse = |key, text: String| {
            let wrong = |_| Error::usage(format!("{key} must be a positive integer"));
            text.parse::<NonZeroU64>().map(NonZeroU64::get).map_err(wrong)
        };
        let number = |key| parse(key, text(key)?);
        let duration = |key| number(key).map(Duration::from_millis);
        let verify = "--verify-interval-ms";
        Ok(Self {
            db: text("--db")?.into(),
            private_root: text("--private-root")?.into(),
            lineage: number("--lineage")?.try_into()?,
            replica_path: text("--replica-path")?,
            replica_type: optional("--replica-type"),
            idle: duration("--idle-ms")?,
            stop_wait: duration("--stop-wait-ms")?,
            tick: duration("--tick-ms")?,
            verify_interval: optional(verify)
                .map(|text| parse(verify, text))
                .transpose()?
                .map(Duration::from_millis),
            hand_over: optional(HAND_OVER).and_then(|word| {
                [HandOver::Lock, HandOver::Standby].into_iter().find(|it| it.word() == word)
            }),
            unknown: unread.take(),
        })
    }

    /// The marker and the pairs, in swamp's order, by which it recognises a supervisor.
    pub fn to_words(&self) -> Vec<OsString> {
        let millis = |time: Duration| OsString::from(time.as_millis().to_string());
        let pairs = [
            ("--db", Some(self.db.clone().into())),
            ("--private-root", Some(self.private_root.clone().into())),
            ("--lineage", Some(self.lineage.to_string().into())),
            ("--replica-path", Some(self.replica_path.clone().into())),
            ("--replica-type", self.replica_type.clone().map(Into::into)),
            ("--idle-ms", Some(millis(self.idle))),
            ("--stop-wait-ms", Some(millis(self.stop_wait))),
            ("--tick-ms", Some(millis(self.tick))),
            ("--verify-interval-ms", self.verify_interval.map(millis)),
            (HAND_OVER, self.hand_over.map(|it| it.word().into())),
        ];
        let given = pairs.into_iter().filter_map(|(key, value)| Some([key.into(), value?]));
        let unknown = self.unknown.iter().map(|(key, value)| [key.into(), value.into()]);
        std::iter::once(MARKER.into()).chain(given.chain(unknown).flatten()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWAMPS: &str = "--db /d/a.db --private-root /tmp/r --lineage 7 --replica-path p \
        --replica-type gcs --idle-ms 300000 --stop-wait-ms 10000 --tick-ms 5000";

    fn parse(line: &str) -> Result<Arguments> {
        Arguments::parse(&line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn swamps_line_comes_back_as_it_was() {
        let arguments = parse(&format!("--new-flag {SWAMPS} --owner-pid 9")).unwrap();
        let line = arguments.to_words().join(" ".as_ref());
        assert_eq!(line.to_str().unwrap(), format!("{MARKER} {SWAMPS} --owner-pid 9"));
    }

    #[test]
    fn a_bad_argument_is_named() {
        for (from, to, named) in [
            ("--db", "--bd", "--db is required"),
            ("5000", "0", "--tick-ms must be"),
            ("lineage 7", "lineage -7", "--lineage must be"),
        ] {
            let error = parse(&SWAMPS.replace(from, to)).unwrap_err();
            assert!(error.kind == base::Kind::Usage && error.message.starts_with(named));
        }
    }
}
