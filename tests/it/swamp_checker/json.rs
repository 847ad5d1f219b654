//! The forms of swamp's JSON values.

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Verdict;

/// The greatest integer that JavaScript holds exactly.
const INTEGER_MAX: u64 = (1 << 53) - 1;

/// An object without spaces, a final newline or a `null`.
pub fn parse(text: &[u8]) -> Verdict<Value> {
    fn has_null(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(has_null),
            Value::Object(fields) => fields.values().any(has_null),
            _ => value.is_null(),
        }
    }
    let value: Value = serde_json::from_slice(text)?;
    ensure!(value.is_object() && !has_null(&value), "{value} is no object, or holds a null");
    ensure!(value.to_string().as_bytes() == text, "{value} is not stored compactly");
    Ok(value)
}

/// The object has these fields, in this order, and no other. Those that end in `?` may be absent.
pub fn fields(object: &Value, names: &str) -> Verdict {
    let found = object.as_object().ok_or_else(|| format!("{object} is no object"))?;
    let mut found = found.keys().peekable();
    for name in names.split_whitespace() {
        let is_there = found.next_if(|field| *field == name.trim_end_matches('?')).is_some();
        ensure!(is_there || name.ends_with('?'), "{name} is missing or out of place");
    }
    ensure!(found.peek().is_none(), "{:?} is an unknown field", found.peek().unwrap());
    Ok(())
}

/// A string that is not empty.
pub fn text<'a>(object: &'a Value, field: &str) -> Verdict<&'a str> {
    let text = object[field].as_str().filter(|text| !text.is_empty());
    Ok(text.ok_or_else(|| format!("{field} is {}, and should be text", object[field]))?)
}

pub fn list<'a>(object: &'a Value, field: &str) -> Verdict<&'a [Value]> {
    Ok(object[field].as_array().ok_or_else(|| format!("{field} is no array"))?)
}

pub fn integer(value: &Value, least: u64) -> Verdict<u64> {
    let number = value.as_u64().filter(|number| (least..=INTEGER_MAX).contains(number));
    Ok(number.ok_or_else(|| format!("{value} is no integer from {least}"))?)
}

/// A positive integer, if the field is there.
pub fn optional(object: &Value, field: &str) -> Verdict<Option<u64>> {
    object.get(field).map(|value| integer(value, 1)).transpose()
}

pub fn one_of(object: &Value, field: &str, choices: &str) -> Verdict {
    let found = text(object, field)?;
    ensure!(choices.split(' ').any(|it| it == found), "{field} is {found}, not one of {choices}");
    Ok(())
}

pub fn time(object: &Value, field: &str) -> Verdict {
    let time = text(object, field)?;
    ensure!(has_shape(time, "9999-99-99T99:99:99.999Z"), "{field} is {time}, which is no time");
    time.parse::<jiff::Timestamp>()?;
    Ok(())
}

pub fn digest<'a>(object: &'a Value, field: &str) -> Verdict<&'a str> {
    let digest = text(object, field)?;
    ensure!(is_hex(digest, 64), "{field} is {digest}, which is no SHA-256");
    Ok(digest)
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    has_shape(text, &"f".repeat(digits))
}

pub fn is_uuid(text: &str) -> bool {
    has_shape(text, "ffffffff-ffff-ffff-ffff-ffffffffffff")
}

/// In the shape, `9` is any digit and `f` any hex digit in lower case.
pub fn has_shape(text: &str, shape: &str) -> bool {
    text.len() == shape.len()
        && text.bytes().zip(shape.bytes()).all(|(found, wanted)| match wanted {
            b'9' => found.is_ascii_digit(),
            b'f' => matches!(found, b'0'..=b'9' | b'a'..=b'f'),
            _ => found == wanted,
        })
}
