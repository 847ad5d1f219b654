//! The command that the guides give to systemd, Docker and Kubernetes, run without the platform.

use super::pages::Page;
use super::{confine, read, sandbox_with_product};
use crate::support::cluster::STANDING_BY;
use crate::support::*;

const STARTED: &str = "myapp is running";

/// The arguments of `ExecStart=`, or of a list in YAML or in a Dockerfile.
fn arguments(line: &str) -> Option<Vec<&str>> {
    match line.split_once("[swamp-sidecar, ").or(line.split_once(r#"["swamp-sidecar", "#)) {
        Some((_, list)) => {
            Some(list.strip_suffix(']')?.split(", ").map(|it| it.trim_matches('"')).collect())
        }
        None => Some(line.strip_prefix("ExecStart=")?.split(' ').skip(1).collect()),
    }
}

/// The page's config, and the lines that start us: the unit's, and those of the page.
fn commands(page: &str) -> (String, Vec<String>) {
    let blocks = Page::at(page).blocks;
    let config = blocks.iter().find(|block| block.language == "yaml").unwrap().text.clone();
    let unit = read("packaging/swamp-sidecar@.service");
    let lines = unit.lines().chain(blocks.iter().flat_map(|it| it.text.lines()));
    (config, lines.filter(|it| arguments(it).is_some()).map(String::from).collect())
}

/// Runs `line` with its database in `var/lib/MACHINE`.
fn start(sandbox: &Sandbox, config: &str, line: &str, machine: &str) -> Daemon {
    let own = |text: &str| {
        let text = text
            .replace("/var/lib/app/", &format!("/var/lib/{machine}/"))
            .replace("/run/swamp-sidecar/", &format!("/run/{machine}/"))
            .replace("\":9090", "\"127.0.0.1:9090");
        confine(&text.replace(":9090", ":0"), sandbox)
    };
    for folder in ["var/lib", "run"] {
        sandbox.path(format!("{folder}/{machine}/file"));
    }
    sandbox.write_file("etc/litestream.yml", own(config));
    sandbox.sidecar(arguments(&own(line)).unwrap()).spawn()
}

fn database(machine: &str) -> String {
    format!("var/lib/{machine}/app.db")
}

/// `archive` runs the unit's command for a backup.
#[test]
fn the_image_backs_up_and_restores_on_an_empty_volume() {
    let (config, lines) = commands("docs/backup.md");
    let [_unit, entrypoint] = &lines[..] else { panic!("{lines:?}") };
    let sandbox = sandbox_with_product();
    let mut old = start(&sandbox, &config, entrypoint, "old");
    old.wait_for_log(STARTED);
    App::open(sandbox.path(database("old"))).commit();
    old.stop().assert_ok();

    let mut new = start(&sandbox, &config, entrypoint, "new");
    new.wait_for_log(STARTED);
    assert_same_rows(sandbox.path(database("old")), sandbox.path(database("new")));
    new.stop().assert_ok();
}

#[test]
fn each_platforms_command_hands_over() {
    let (config, lines) = commands("docs/deploy.md");
    assert_eq!(lines.len(), 3);
    for line in &lines {
        let sandbox = sandbox_with_product();
        let mut old = start(&sandbox, &config, line, "old");
        old.wait_for_log(STARTED);
        App::open(sandbox.path(database("old"))).commit();
        let mut new = start(&sandbox, &config, line, "new");
        new.wait_for_log(if line.contains("-take-over") { STARTED } else { STANDING_BY });
        old.stop().assert_ok();
        new.wait_for_log(STARTED);
        new.stop().assert_ok();
        assert_same_rows(sandbox.path(database("old")), sandbox.path(database("new")));
    }
}
