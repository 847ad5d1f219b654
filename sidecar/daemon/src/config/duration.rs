//! Durations as Go writes them: `1h30m`, `.5s`, `250ms`.

use std::time::Duration;

use base::{Error, Result};

const SECOND: u128 = 1_000_000_000;
const UNITS: [(&str, u128); 8] = [
    ("ns", 1),
    ("µs", 1_000),
    ("us", 1_000),
    // The Greek letter, which looks like the micro sign.
    ("\u{3bc}s", 1_000),
    ("ms", 1_000_000),
    ("s", SECOND),
    ("m", 60 * SECOND),
    ("h", 3600 * SECOND),
];
/// Further digits are worth less than a nanosecond in every unit.
const FRACTION_DIGITS_MAX: usize = 18;

/// Like Go, it stops at 292 years. Unlike Go, it takes nothing below zero.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let invalid = |why: &str| Error::usage(format!("invalid duration {text:?}: {why}"));
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanoseconds = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return Err(invalid("expected a number and a unit, as in 1h30m"));
        }
        let (_, scale) = UNITS
            .into_iter()
            .find(|&(name, _)| name == unit)
            .ok_or_else(|| invalid("each number needs a unit: ns, us, ms, s, m or h"))?;
        nanoseconds = scaled(whole, fraction, scale)
            .map(|part| part + nanoseconds)
            .filter(|&sum| sum <= i64::MAX as u128)
            .ok_or_else(|| invalid("too long"))?;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if text.starts_with('-') && nanoseconds > 0 {
        return Err(invalid("must not be negative"));
    }
    Ok(Duration::from_nanos(nanoseconds as u64))
}

/// `whole.fraction` times `scale`, rounded down. Both parts are digits, and may be empty.
pub(super) fn scaled(whole: &str, fraction: &str, scale: u128) -> Option<u128> {
    let value = |digits: &str| format!("0{digits}").parse::<u64>().ok().map(u128::from);
    let fraction = fraction.get(..fraction.len().min(FRACTION_DIGITS_MAX))?;
    Some(value(whole)? * scale + value(fraction)? * scale / 10u128.pow(fraction.len() as u32))
}

pub fn format_duration(duration: Duration) -> String {
    let decimal = |value: u128, digits: u32, unit: &str| {
        let (scale, width) = (10u128.pow(digits), digits as usize);
        let text = format!("{}.{:0width$}", value / scale, value % scale);
        format!("{}{unit}", text.trim_end_matches('0').trim_end_matches('.'))
    };
    let nanoseconds = duration.as_nanos();
    let minutes = duration.as_secs() / 60;
    let seconds = decimal(nanoseconds % (60 * SECOND), 9, "s");
    match nanoseconds {
        1..1_000 => format!("{nanoseconds}ns"),
        1_000..1_000_000 => decimal(nanoseconds, 3, "µs"),
        1_000_000..SECOND => decimal(nanoseconds, 6, "ms"),
        _ if minutes == 0 => seconds,
        _ if minutes < 60 => format!("{minutes}m{seconds}"),
        _ => format!("{}h{}m{seconds}", minutes / 60, minutes % 60),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_and_writes_what_go_does() {
        for (text, written) in [
            ("0", "0s"),
            ("-0s", "0s"),
            ("+5s", "5s"),
            (".5s", "500ms"),
            ("5.s", "5s"),
            ("1µs", "1µs"),
            ("1500\u{3bc}s", "1.5ms"),
            ("90m", "1h30m0s"),
            ("1m3s", "1m3s"),
            ("0.3333333333333333333333h", "19m59.999999999s"),
            ("9223372036854775807ns", "2562047h47m16.854775807s"),
        ] {
            assert_eq!(format_duration(parse_duration(text).unwrap()), written, "{text}");
        }
        for text in ["", "5", "s", ".s", "1d", "-1s", "1 s", "1h-5m", "1.2.3s", "1S", "2562048h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn what_is_written_reads_back(nanoseconds in 0..=i64::MAX as u64, shift in 0..63u32) {
            let duration = Duration::from_nanos(nanoseconds >> shift);
            prop_assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }

        #[test]
        fn terms_add_up(terms in prop::collection::vec((0..9999u32, 0..UNITS.len()), 1..9)) {
            let text: String = terms.iter().map(|&(n, unit)| format!("{n}{}", UNITS[unit].0)).collect();
            let sum: u128 = terms.iter().map(|&(n, unit)| u128::from(n) * UNITS[unit].1).sum();
            prop_assert_eq!(parse_duration(&text).unwrap().as_nanos(), sum);
        }

        #[test]
        fn any_text_is_read_or_refused_by_name(text in "[-+]?([0-9.]{0,24}[nuµmshd ]{0,2}){0,4}|.*") {
            match parse_duration(&text) {
                Ok(duration) => prop_assert!(duration.as_nanos() <= i64::MAX as u128),
                Err(error) => prop_assert!(error.message.starts_with("invalid duration")),
            }
        }
    }
}
