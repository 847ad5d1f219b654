//! The folders that the path of a `file://` replica URL may mean.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use crate::names::{ESCAPED, clean};

/// What Go escapes in the path of a URL.
const ESCAPED_BY_GO: &AsciiSet = &ESCAPED
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b',')
    .remove(b':')
    .remove(b';')
    .remove(b'=')
    .remove(b'@');
/// Go leaves a path as typed unless it has one of these.
const INVALID: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'^').add(b'{').add(b'|').add(b'}');

/// Litestream parses the URL, prints it again, and uses the result without decoding it. Our first
/// release used the decoded path, unless one with the invalid characters escaped was there.
pub fn spellings(typed: &str, below: &str) -> Vec<OsString> {
    let typed = format!("/{}", clean(typed));
    let escaped = percent_encode(typed.as_bytes(), INVALID).to_string();
    let (path, fragment) = typed.split_at(typed.find('#').unwrap_or(typed.len()));
    let litestreams = if below.is_empty() && escaped == typed && !typed.contains(['\\', '`']) {
        typed.clone()
    } else {
        let path = beneath(&decode(path), below);
        let fragment = percent_encode(fragment.as_bytes(), INVALID);
        format!("{}{fragment}", percent_encode(path.as_encoded_bytes(), ESCAPED_BY_GO))
    };
    vec![litestreams.into(), beneath(escaped.as_ref(), below), beneath(&decode(&typed), below)]
}

/// Undoes Litestream's escaping of a path beneath a URL's folder, if it is escaped in that way.
pub fn unescape(path: &mut String) {
    if let Ok(plain) = percent_decode_str(path).decode_utf8()
        && percent_encode(plain.as_bytes(), ESCAPED_BY_GO).to_string() == *path
    {
        *path = plain.into_owned();
    }
}

fn beneath(folder: &Path, below: &str) -> OsString {
    folder.join(below).components().collect::<PathBuf>().into()
}

pub fn decode(path: &str) -> PathBuf {
    base::sys::fs::os_str(&percent_decode_str(path).collect::<Vec<u8>>()).into()
}
