//! The one way to print. Unlike `println!`, it does not panic when the reader has gone.
//!
//! A closed pipe comes back as an error that `main` ends on quietly, so `?` unwinds a command in
//! the ordinary way and its leases and temporary files are given back.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Write};

use base::{Code, Error, Kind, Result, printable};
use jiff::Timestamp;
use serde::Serialize;

const CAPTURED_BYTES_MAX: usize = 256 << 10;

/// What a command has printed to standard output, and its notes.
#[derive(Default)]
pub struct Captured {
    pub result: Vec<u8>,
    pub notes: Vec<u8>,
}

thread_local! {
    static CAPTURED: RefCell<Option<Captured>> = const { RefCell::new(None) };
}

/// Collects what this thread prints during `work`, in place of printing it.
#[cfg(feature = "mcp")]
pub fn capture<T>(work: impl FnOnce() -> T) -> (T, Captured) {
    CAPTURED.set(Some(Captured::default()));
    (work(), CAPTURED.take().unwrap_or_default())
}

/// Keeps as much as there is room for.
fn keep(kept: &mut Vec<u8>, content: &[u8]) -> Result<()> {
    let room = CAPTURED_BYTES_MAX - kept.len();
    kept.extend(&content[..content.len().min(room)]);
    if content.len() > room {
        let limit = CAPTURED_BYTES_MAX >> 10;
        return Err(Error::refused(format!("the result is cut off at {limit} KiB"))
            .with_hint("ask for less"));
    }
    Ok(())
}

/// Writes bytes to standard output as they are.
pub fn bytes(content: &[u8]) -> Result<()> {
    if let Some(kept) = CAPTURED.with_borrow_mut(|it| Some(keep(&mut it.as_mut()?.result, content)))
    {
        return kept;
    }
    let mut stdout = io::stdout().lock();
    stdout.write_all(content).and_then(|()| stdout.flush()).map_err(|cause| {
        let error = Error::failed(&cause).during("write to standard output");
        match cause.kind() {
            io::ErrorKind::BrokenPipe => error.with_code(Code::OutputClosed),
            _ => error,
        }
    })
}

/// Prints text and a newline. Text from outside goes through [`printable`] first.
pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

/// Prints text and a newline to standard error, where a failure has nowhere to be reported.
pub fn note(text: impl Display) {
    let line = format!("{text}\n").into_bytes();
    CAPTURED.with_borrow_mut(|captured| match captured {
        Some(captured) => drop(keep(&mut captured.notes, &line)),
        None => drop(io::stderr().write_all(&line)),
    });
}

/// Prints JSON indented by two spaces.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(printable_json(&serde_json::to_string_pretty(value).map_err(Error::failed)?))
}

/// The same JSON, with the characters escaped that JSON allows in a string and a terminal obeys.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c > '~' && printable(c.encode_utf8(&mut [0; 4])).starts_with('\\') {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// RFC 3339 in UTC, with no fraction of a second.
pub fn whole_seconds(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// Prints left-aligned columns two spaces apart, with every cell escaped.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    bytes(align(header, rows).as_bytes())
}

fn align<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let body = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(body).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in &rows {
        for (column, cell) in row.iter().enumerate() {
            text.push_str(cell);
            if column + 1 < N {
                text.push_str(&" ".repeat(widths[column] - cell.chars().count() + 2));
            }
        }
        text.push('\n');
    }
    text
}

/// Prints all failures but one, which it returns. Its exit status counts, so "try again" and a
/// replica that is merely behind come first, and hide no other.
pub fn last_of(mut failures: Vec<Error>) -> Result<()> {
    failures.sort_by_key(|it| (it.kind != Kind::Unavailable, !it.has_code(Code::ReplicaDiffers)));
    let last = failures.pop();
    for error in failures {
        note(format!("Error: {}", printable(&error.message)));
    }
    last.map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_value_and_cannot_steer_the_terminal() {
        let text = "é\x1b\x7f\\\u{9b}2J\u{202e}😀";
        let safe = printable_json(&serde_json::to_string_pretty(&[text]).unwrap());
        assert_eq!(safe, "[\n  \"é\\u001b\\u007f\\\\\\u009b2J\\u202e😀\"\n]");
        assert_eq!(serde_json::from_str::<[String; 1]>(&safe).unwrap(), [text]);
    }

    #[test]
    fn columns_align_by_characters_and_cells_cannot_forge_a_row() {
        let rows = [["/é.db", "s3"], ["a\nb", "file"]].map(|row| row.map(String::from));
        assert_eq!(align(["path", "replica"], rows), "path   replica\n/é.db  s3\na\\nb   file\n");
    }
}
