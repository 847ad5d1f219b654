//! The `age` section of a replica, or of the top level.

use std::path::Path;

use base::Result;
use store::Keys;
use store::encryption::KeyText;

use super::paths::expand_path;
use super::section::Section;

const KEYS: [(KeyText, &str, &str); 2] = [
    (KeyText::Identities, "identities", "identity-files"),
    (KeyText::Recipients, "recipients", "recipient-files"),
];

/// A setting that is indented wrongly must not mean that pages go out plain.
pub(super) fn refuse_in_database(db: &Section) -> Result<()> {
    match db.mentions("age") {
        true => Err(db.wrong("age", "it belongs in the replica, or at the top level")),
        false => refuse_outside_age(db),
    }
}

fn refuse_outside_age(section: &Section) -> Result<()> {
    let mut keys = KEYS.into_iter().flat_map(|(_, inline, files)| [inline, files]);
    match keys.find(|key| section.mentions(key)) {
        Some(key) => Err(section.wrong(key, "it belongs under `age:`, indented")),
        None => Ok(()),
    }
}

/// Empty if there is no such section.
pub(super) fn read(parent: &Section) -> Result<Keys> {
    refuse_outside_age(parent)?;
    let (age, mut keys) = (parent.section("age")?, Keys::default());
    for (kind, inline, files) in KEYS {
        let parse = |text: &str| {
            kind.parse(text).map_err(|error| {
                match text.contains('/') && !KeyText::is_inline(text) {
                    true => base::Error::usage(format!("it takes keys; a path belongs in {files}")),
                    false => error,
                }
            })
        };
        let read = |path: &str| kind.read(&expand_path(Path::new(path))?);
        let from_files = age.values(files, read).map_err(|error| {
            let line = error.hint.clone().unwrap_or_default();
            error.with_hint(format!("{line}; without it, another replica can be named by its URL"))
        });
        let found = age.values(inline, parse)?.into_iter().chain(from_files?);
        keys = found.fold(keys, Keys::and);
    }
    // A variable that is not set, or a misspelt key, must not mean that pages go out plain.
    if keys.is_empty() && parent.mentions("age") {
        return Err(parent.wrong(
            "age",
            "it has no key; set identities or identity-files, or remove the section",
        ));
    }
    Ok(keys)
}
