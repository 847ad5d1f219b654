//! A program that follows the manual of 0.1.0 still works.

use std::fs;

use super::examples::{A_KEPT_COPY, TWO_LINEAGES, run_page};
use super::pages::Page;
use crate::upgrade::unpacked;

/// What the examples of its pages speak of.
fn setting(page: &str) -> &'static str {
    match page {
        "docs/configuration.md" => {
            "mv app.db var/lib/app; sed s,/app.db,/var/lib/app/app.db, litestream.yml >served.yml"
        }
        "docs/lineages.md" => TWO_LINEAGES,
        "docs/operations.md" => A_KEPT_COPY,
        "docs/restore.md" => "swamp-sidecar write --db commits.db --replica s3://acme/team -- true",
        _ => "",
    }
}

#[test]
fn its_examples_work() {
    let release = unpacked();
    let docs = fs::read_dir(release.path("manual/docs")).unwrap();
    let names = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let run =
        |name: String| run_page(&Page::at(release.path(format!("manual/{name}"))), setting(&name));
    let ran: usize = names.chain(["README.md".into()]).map(run).sum();
    assert!(ran >= 25, "only {ran} commands were found");
}

#[test]
fn its_commands_have_all_their_flags() {
    let release = unpacked();
    let page = fs::read_to_string(release.path("manual/docs/commands.md")).unwrap();
    let flags = |help: &str| -> Vec<String> {
        let options = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
        let words = options.flat_map(|line| line.split([' ', ',', '[']).take(3));
        words.filter(|word| word.len() > 1 && word.starts_with('-')).map(String::from).collect()
    };
    let mut checked = 0;
    for section in page.split("\n## ").skip(2) {
        let (command, old) = section.split_once('\n').unwrap();
        let new = flags(&release.sidecar(command.split(' ')).arg("--help").ok().stdout);
        for flag in flags(old) {
            assert!(new.contains(&flag), "`{command}` has lost {flag}");
            checked += 1;
        }
    }
    assert_eq!(checked, 198, "some flags were not found");
}
