//! Booleans and numbers as YAML 1.1 and Litestream spell them.

use std::time::Duration;

use base::{Error, Result};

use super::duration::{parse_duration, scaled};

pub fn boolean(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Ok(true),
        "false" | "no" | "n" | "off" => Ok(false),
        _ => Err(Error::usage(format!("expected true or false (got {text:?})"))),
    }
}

/// A leading zero means octal, as in `0660`.
pub fn integer<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let digits = text.replace('_', "");
    let (digits, radix) = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)))
        .filter(|(digits, _)| !digits.is_empty())
        .unwrap_or((&digits, 10));
    let value = u64::from_str_radix(digits, radix)
        .map_err(|_| Error::usage(format!("expected a whole number, 0 or more (got {text:?})")))?;
    value.try_into().map_err(|_| Error::usage(format!("too large (got {text})")))
}

/// A bare integer counts nanoseconds.
pub fn duration(text: &str) -> Result<Duration> {
    let nanoseconds = integer::<i64>(text).map(i64::unsigned_abs);
    nanoseconds.map(Duration::from_nanos).or_else(|_| parse_duration(text))
}

/// `5242880`, `5MiB` or `1.5 gb`.
pub fn size(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let scale = match lower[number.len()..].strip_suffix('b').unwrap_or(&lower[number.len()..]) {
        "" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "ki" => Some(1 << 10),
        "mi" => Some(1 << 20),
        "gi" => Some(1 << 30),
        _ => None,
    };
    let number = number.trim();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    scale
        .filter(|_| !number.is_empty())
        .and_then(|scale| u64::try_from(scaled(whole, fraction, scale)?).ok())
        .ok_or_else(|| Error::usage(format!("expected a size such as 5MiB (got {text:?})")))
}
