//! The `age` section of a replica, or of the top level.

use std::path::Path;

use base::Result;
use store::Keys;
use store::encryption::KeyText;

use super::paths::expand_path;
use super::section::Section;

/// Empty if there is no such section.
pub(super) fn read(parent: &Section) -> Result<Keys> {
    let (age, mut keys) = (parent.section("age")?, Keys::default());
    for (kind, inline, files) in [
        (KeyText::Identities, "identities", "identity-files"),
        (KeyText::Recipients, "recipients", "recipient-files"),
    ] {
        let parse = |text: &str| {
            kind.parse(text).map_err(|error| {
                match text.contains('/') && !KeyText::is_inline(text) {
                    true => base::Error::usage(format!("it takes keys; a path belongs in {files}")),
                    false => error,
                }
            })
        };
        let read = |path: &str| kind.read(&expand_path(Path::new(path))?);
        let found = age.values(inline, parse)?.into_iter().chain(age.values(files, read)?);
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
