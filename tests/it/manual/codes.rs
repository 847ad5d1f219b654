//! The lists in the page of errors are those of `Code`.

use std::collections::BTreeSet;
use std::fmt::Write;

use base::Code;

use super::read;
use crate::support::assert_snapshot;

const PAGE: &str = "docs/errors.md";

#[test]
fn the_page_lists_every_code_once_and_no_other() {
    let names: BTreeSet<_> = Code::all().map(Code::name).collect();
    assert_eq!(names.len(), Code::all().count(), "two codes have one name");

    let page = read(PAGE);
    let (preface, _) = page.split_once(&format!("\n## {}\n", Code::SECTIONS[0].title)).unwrap();
    let mut page = preface.to_owned();
    for section in Code::SECTIONS {
        write!(page, "\n## {}\n\n", section.title).unwrap();
        if !section.introduction.is_empty() {
            write!(page, "{}\n\n", section.introduction).unwrap();
        }
        for code in section.codes {
            let statuses = code.statuses();
            let unusual = if statuses == "1" { String::new() } else { format!(" ({statuses})") };
            writeln!(page, "- `{code}`{unusual}: {}.", code.meaning()).unwrap();
        }
    }
    assert_snapshot(PAGE, &page);
}
