//! The page of errors and the source name the same codes.

use std::collections::BTreeSet;

use walkdir::WalkDir;

use super::{read, repository};

fn declared() -> BTreeSet<String> {
    let folders = ["src", "sidecar", "lineage", "supervisor/src"];
    let files = folders.into_iter().flat_map(|folder| WalkDir::new(repository().join(folder)));
    let mut codes = BTreeSet::new();
    for path in files.map(|entry| entry.unwrap().into_path()) {
        if path.extension().is_some_and(|extension| extension == "rs") {
            let source = read(path);
            let declarations = source.split("const CODE_").skip(1);
            codes.extend(declarations.map(|rest| rest.split('"').nth(1).unwrap().to_owned()));
        }
    }
    codes
}

#[test]
fn the_page_lists_every_code_once_and_no_other() {
    let mut undocumented = declared();
    let page = read("docs/errors.md");
    for (code, _) in page.lines().filter_map(|row| row.strip_prefix("| `")?.split_once('`')) {
        assert!(undocumented.remove(code), "{code} is listed twice, or is not in the source");
    }
    assert!(undocumented.is_empty(), "docs/errors.md lacks {undocumented:?}");
}
