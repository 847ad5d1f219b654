//! How a user names a point.

use std::str::FromStr;

use base::{Error, Result, printable};
use jiff::fmt::temporal::Pieces;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

pub(super) const FORMS: &str = "A point is a whole id, a tag, a time such as 2026-01-31T14:05:00Z, or a phrase such as \"10 minutes ago\"";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    Latest,
    Id(String),
    Tag(String),
    /// The last state from strictly before this moment.
    Before(Moment),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    At(Timestamp),
    Ago(SignedDuration),
}

impl FromStr for Wanted {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let lower = text.to_ascii_lowercase();
        let is_word = text.chars().all(is_name_character);
        let is_phrase = lower == "yesterday" || lower.ends_with(" ago");
        match text.chars().next() {
            _ if matches!(&*lower, "latest" | "now") => Ok(Self::Latest),
            _ if is_phrase || is_date_or_time(text) => text.parse().map(Self::Before),
            Some('a'..='z' | 'A'..='Z') if is_word => Ok(Self::Tag(text.into())),
            Some('0'..='9') if !text.contains(char::is_whitespace) => Ok(Self::Id(text.into())),
            _ => Err(Error::usage(format!("\"{}\" names no point. {FORMS}", printable(text)))),
        }
    }
}

/// Also takes a bare duration, such as `2h`, as that long ago.
impl FromStr for Moment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let moment = match is_date_or_time(&text) {
            true => timestamp(&text).map(Self::At),
            false => age(&text.to_ascii_lowercase()).map(Self::Ago),
        };
        moment.map_err(|why| Error::usage(format!("\"{}\" {why}", printable(&text))))
    }
}

impl Moment {
    pub fn at(self, now: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::Ago(age) => now.checked_sub(age).unwrap_or(Timestamp::MIN),
        }
    }
}

pub(super) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

/// Whether the text starts as `2026-01-31` or `14:05` does.
fn is_date_or_time(text: &str) -> bool {
    let shape: String =
        text.chars().take(8).map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    ["0000-00-", "0000/00/", "00:00", "0:00"].iter().any(|start| shape.starts_with(start))
}

/// A time with no zone is refused: a guess that is hours off would pick a wrong state silently.
fn timestamp(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.to_ascii_uppercase().replace("UTC", "Z").replace("GMT", "Z");
    let text = text.replace(" Z", "Z").replace(" +", "+").replace(" -", "-");
    text.parse().map_err(|_| match Pieces::parse(&text) {
        Ok(pieces) if pieces.time().is_none() => {
            "has no time of day and no time zone; add them, as in 2026-01-31T00:00Z"
        }
        Ok(pieces) if pieces.offset().is_none() => {
            "has no time zone; add Z for UTC, or an offset such as +01:00"
        }
        _ => "is no time: that takes a date, a time of day and a zone, as in 2026-01-31T14:05:00Z",
    })
}

fn age(phrase: &str) -> Result<SignedDuration, &'static str> {
    let length = if phrase == "yesterday" { "1 day" } else { phrase.trim_end_matches(" ago") };
    let length = match length.split_once(' ') {
        Some(("a" | "an" | "one", unit)) => format!("1 {unit}"),
        _ => length.replace(" and ", " "),
    };
    let span = length.parse::<Span>().ok().filter(|span| !span.is_negative());
    let span = span.ok_or("is no time such as 2026-01-31T14:05:00Z or \"10 minutes ago\"")?;
    span.to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| "is not exact, since months and years differ in length; count in days")
}
