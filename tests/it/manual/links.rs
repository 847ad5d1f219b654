//! Every link in the manual leads somewhere, and the README leads to every page.

use super::pages::Page;
use super::repository;

fn links(page: &Page) -> impl Iterator<Item = &str> {
    let tails = page.prose.iter().flat_map(|line| line.split("](").skip(1));
    tails.filter_map(|tail| Some(tail.split_once(')')?.0)).filter(|link| !link.contains("://"))
}

/// The name by which a link reaches a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    Some(title.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-"))
}

fn resolves(page: &Page, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
    let is_named = |line: &String| anchor(line).is_some_and(|anchor| anchor == heading);
    repository().join(&target).exists()
        && (heading.is_empty() || Page::at(target).prose.iter().any(is_named))
}

#[test]
fn every_link_resolves() {
    let mut broken = Vec::new();
    for page in Page::all() {
        let here = links(&page).filter(|link| !resolves(&page, link));
        broken.extend(here.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::at("README.md");
    for Page { path, .. } in Page::all().iter().filter(|page| page.path != readme.path) {
        let is_listed = links(&readme).any(|link| path.as_os_str() == link);
        assert!(is_listed, "README.md has no link to {}", path.display());
    }
}
