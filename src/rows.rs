//! The values of SQL results as text, in the modes of the `sqlite3` shell.

use std::fmt::Write;

use query::sql::Value;

/// As the shell's default mode shows it. A blob is its bytes.
pub fn plain(value: &Value) -> Vec<u8> {
    match value {
        Value::Null => Vec::new(),
        Value::Integer(number) => number.to_string().into(),
        Value::Real(_, text) => text.clone().into(),
        Value::Text(bytes) | Value::Blob(bytes) => bytes.clone(),
    }
}

/// As SQL would spell it.
pub fn literal(value: &Value) -> String {
    match value {
        Value::Null => "NULL".into(),
        Value::Integer(number) => number.to_string(),
        Value::Real(_, text) => text.clone(),
        Value::Text(bytes) => format!("'{}'", String::from_utf8_lossy(bytes).replace('\'', "''")),
        Value::Blob(bytes) => {
            format!("X'{}'", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
        }
    }
}

/// Whether a spreadsheet would run the value as a formula.
pub fn is_formula(value: &Value) -> bool {
    let (Value::Text(bytes) | Value::Blob(bytes)) = value else { return false };
    matches!(bytes.first(), Some(b'=' | b'+' | b'-' | b'@' | b'\t' | b'\r'))
        && !str::from_utf8(bytes).is_ok_and(|text| text.parse().is_ok_and(f64::is_finite))
}

/// A formula gets an apostrophe in front, which the shell does not add.
pub fn csv(value: &Value) -> Vec<u8> {
    let mut text = plain(value);
    if is_formula(value) {
        text.insert(0, b'\'');
    }
    let is_special = |&byte: &u8| !byte.is_ascii_graphic() || matches!(byte, b'"' | b'\'' | b',');
    if *value == Value::Null || !(text.is_empty() || text.iter().any(is_special)) {
        return text;
    }
    let parts: Vec<_> = text.split(|&byte| byte == b'"').collect();
    [&b"\""[..], &parts.join(&b"\"\""[..]), b"\""].concat()
}

/// A row as an object. Unlike a map, it keeps both of two columns that have one name.
pub fn json(columns: &[String], values: &[Value]) -> String {
    let mut text = String::from("{");
    for (column, value) in columns.iter().zip(values) {
        let value = match value {
            Value::Null => "null".into(),
            Value::Integer(number) => number.to_string(),
            Value::Real(number, _) if number.is_finite() => format!("{number:?}"),
            Value::Real(number, _) => format!("{}.0e+999", 9f64.copysign(*number)),
            Value::Text(bytes) => string(&String::from_utf8_lossy(bytes)),
            // Each byte is the character of that number.
            Value::Blob(bytes) => {
                string(&bytes.iter().map(|&it| char::from(it)).collect::<String>())
            }
        };
        let comma = if text.len() > 1 { "," } else { "" };
        let _ = write!(text, "{comma}{}:{value}", string(column));
    }
    text + "}"
}

/// The same, for a place in a larger document.
pub fn json_value(columns: &[String], values: &[Value]) -> Box<serde_json::value::RawValue> {
    serde_json::value::RawValue::from_string(json(columns, values)).expect("it is JSON")
}

fn string(text: &str) -> String {
    crate::output::printable_json(&serde_json::Value::from(text).to_string())
}
