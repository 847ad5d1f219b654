//! One event as one line, in the formats of Go's `slog` that Litestream's users parse.

use std::fmt::Debug;

use base::printable;
use daemon::config::LogFormat;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tracing::Level;
use tracing::field::{Field, Visit};

use crate::output::printable_json;

#[derive(Default)]
pub struct Fields {
    pub message: String,
    pub values: Map<String, Value>,
}

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(text)) => self.message = text,
            (name, value) => drop(self.values.insert(name.trim_start_matches("r#").into(), value)),
        }
    }

    /// ` key=value` for each field.
    fn pairs(&self) -> String {
        let pair = |(key, value): (&String, &Value)| match value {
            Value::String(text) => format!(" {key}={}", word(text)),
            other => format!(" {key}={other}"),
        };
        self.values.iter().map(pair).collect()
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, base::redact(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}

pub struct Record {
    pub time: Timestamp,
    pub level: Level,
    pub source: Option<(&'static str, u32)>,
    pub fields: Fields,
}

impl Record {
    pub fn render(self, format: Option<LogFormat>) -> String {
        let Self { time, level, source, fields } = self;
        let (message, pairs) = (&fields.message, fields.pairs());
        let place = |label| source.map(|(file, line)| format!("{label}{file}:{line}"));
        match format {
            None if level == Level::ERROR => format!("Error: {}{pairs}", printable(message)),
            None => format!("Warning: {}{pairs}", printable(message)),
            Some(LogFormat::Text) => {
                let place = place(" source=").unwrap_or_default();
                format!("time={time:.3} level={level}{place} msg={}{pairs}", word(message))
            }
            Some(LogFormat::Pretty) => {
                let (time, place) = (time.strftime("%H:%M:%S"), place(" ").unwrap_or_default());
                format!("{time} {}{place} {}{pairs}", abbreviation(level), printable(message))
            }
            Some(LogFormat::Json) => {
                let mut line = json!({ "time": time, "level": level.as_str() });
                if let Some((file, number)) = source {
                    line["source"] = json!({ "file": file, "line": number });
                }
                line["msg"] = fields.message.into();
                for (key, value) in fields.values {
                    // Compaction has levels too, and must not hide the line's severity.
                    let key = if line.get(&key).is_some() { format!("{key}_") } else { key };
                    line[key] = value;
                }
                printable_json(&line.to_string())
            }
        }
    }
}

fn abbreviation(level: Level) -> &'static str {
    match level {
        Level::ERROR => "ERR",
        Level::WARN => "WRN",
        Level::INFO => "INF",
        Level::DEBUG => "DBG",
        Level::TRACE => "TRC",
    }
}

/// Quotes text that would not read back as one value.
fn word(text: &str) -> String {
    let is_bare = !text.is_empty() && !text.contains([' ', '=', '"']) && printable(text) == text;
    if is_bare { text.into() } else { format!("{text:?}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(format: Option<LogFormat>) -> String {
        let values = json!({ "db": "a b\n", "level": 1 }).as_object().unwrap().clone();
        let fields = Fields { message: "sync failed".into(), values };
        let time = "2026-01-02T03:04:05.678901Z".parse().unwrap();
        Record { time, level: Level::WARN, source: None, fields }.render(format)
    }

    #[test]
    fn each_format_keeps_an_event_on_one_line() {
        assert_eq!(
            render(Some(LogFormat::Text)),
            r#"time=2026-01-02T03:04:05.678Z level=WARN msg="sync failed" db="a b\n" level=1"#
        );
        assert_eq!(
            render(Some(LogFormat::Json)),
            r#"{"time":"2026-01-02T03:04:05.678901Z","level":"WARN","msg":"sync failed","db":"a b\n","level_":1}"#
        );
        assert_eq!(
            render(Some(LogFormat::Pretty)),
            r#"03:04:05 WRN sync failed db="a b\n" level=1"#
        );
        assert_eq!(render(None), r#"Warning: sync failed db="a b\n" level=1"#);
    }
}
