//! `$NAME` and `${NAME}` in the raw text, by Go's rules: no defaults and no escape.

use base::{Error, Result};

use super::FILE_BYTES_MAX;
use super::warnings::Warnings;

pub fn lookup(name: &str) -> Option<String> {
    match name {
        "PID" => Some(std::process::id().to_string()),
        _ => std::env::var(name).ok(),
    }
}

pub fn expand(
    text: &str,
    lookup: impl Fn(&str) -> Option<String>,
    warnings: &Warnings,
) -> Result<String> {
    let mut expanded = String::with_capacity(text.len());
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let is_comment = line.trim_start().starts_with('#');
        let last_brace = line.rfind('}');
        let mut rest = line;
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            let is_closed = last_brace >= Some(line.len() - after.len());
            let (name, tail) = reference(after, is_closed);
            rest = tail;
            match name.map(|name| (name, lookup(name))) {
                None => expanded.push('$'),
                Some((_, Some(value))) => expanded.push_str(&value),
                Some((_, None)) if is_comment => {}
                Some((name, None)) => {
                    let is_in_a_word =
                        before.ends_with(char::is_alphanumeric) && !after.starts_with('{');
                    warnings.add(index + 1, unset(name, is_in_a_word));
                }
            }
            if expanded.len() as u64 > FILE_BYTES_MAX {
                return Err(Error::usage("environment variables make the config file too large"));
            }
        }
        expanded.push_str(rest);
    }
    Ok(expanded)
}

/// The name that follows a `$`, if one does, and the text after it.
fn reference(text: &str, is_closed: bool) -> (Option<&str>, &str) {
    if let Some(inner) = text.strip_prefix('{') {
        let (name, tail) =
            if is_closed { inner.split_once('}') } else { None }.unwrap_or(("", inner));
        return (Some(name), tail);
    }
    let length = if text.starts_with(|c: char| c.is_ascii_digit() || "*#$@!?-".contains(c)) {
        1
    } else {
        text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len())
    };
    let (name, tail) = text.split_at(length);
    ((length > 0).then_some(name), tail)
}

/// Only what looks like a variable is named, for anything else may be a piece of a password.
fn unset(name: &str, is_in_a_word: bool) -> String {
    let is_conventional = name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    if is_conventional && !is_in_a_word {
        format!("${name} is not set, and was replaced by nothing")
    } else {
        "a $ and what follows it were replaced by nothing; -no-expand-env keeps them".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_as_go_does_and_warns_of_what_vanishes() {
        let warnings = Warnings::default();
        let text = "$A ${A}b $ é$é\n# $B\n$B|\n${A:-x}$$$1a${}${b\n$";
        let expanded = expand(text, |name| (name == "A").then(|| "$x".into()), &warnings);
        assert_eq!(expanded.unwrap(), "$x $xb $ é$é\n# \n|\nab\n$");
        assert_eq!(
            warnings.into_lines(),
            [
                "line 3: $B is not set, and was replaced by nothing",
                "line 4: a $ and what follows it were replaced by nothing; -no-expand-env keeps them"
            ]
        );
    }

    #[test]
    fn the_end_of_a_password_is_not_named() {
        let warnings = Warnings::default();
        expand("password: pa$SWORD", |_| None, &warnings).unwrap();
        let lines = warnings.into_lines();
        assert!(lines.len() == 1 && !lines[0].contains("SWORD"), "{lines:?}");
    }
}
