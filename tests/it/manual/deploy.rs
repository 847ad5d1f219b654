//! The command of each platform in the guide to deploying, run as two instances.

use super::pages::Page;
use super::{confine, sandbox_with_product};
use crate::support::cluster::STANDING_BY;
use crate::support::*;

const STARTED: &str = "started the exec process";

/// The arguments of `ExecStart=`, or of a list in YAML.
fn arguments(line: &str) -> Option<Vec<&str>> {
    match line.split_once("[swamp-sidecar, ") {
        Some((_, list)) => {
            Some(list.strip_suffix(']')?.split(", ").map(|it| it.trim_matches('"')).collect())
        }
        None => Some(line.strip_prefix("ExecStart=")?.split(' ').skip(1).collect()),
    }
}

#[test]
fn each_platforms_command_hands_over() {
    let page = Page::at("docs/deploy.md");
    let config = &page.blocks.iter().find(|block| block.language == "yaml").unwrap().text;
    let lines: Vec<_> = page
        .blocks
        .iter()
        .flat_map(|it| it.text.lines())
        .filter(|it| arguments(it).is_some())
        .collect();
    assert_eq!(lines.len(), 3);
    for line in lines {
        let sandbox = sandbox_with_product();
        let start = |machine: &str| {
            let own = |text: &str| {
                let text = text
                    .replace("/app/", &format!("/{machine}/"))
                    .replace("\":9090", "\"127.0.0.1:9090");
                confine(&text.replace(":9090", ":0"), &sandbox)
            };
            for folder in ["var/lib", "run"] {
                sandbox.path(format!("{folder}/{machine}/file"));
            }
            sandbox.write_file("etc/litestream.yml", own(config));
            sandbox.sidecar(arguments(&own(line)).unwrap()).spawn()
        };
        let mut old = start("old");
        old.wait_for_log(STARTED);
        App::open(sandbox.path("var/lib/old/app.db")).commit();
        let mut new = start("new");
        new.wait_for_log(if line.contains("-take-over") { STARTED } else { STANDING_BY });
        old.stop().assert_ok();
        new.wait_for_log(STARTED);
        new.stop().assert_ok();
        assert_same_rows(sandbox.path("var/lib/old/app.db"), sandbox.path("var/lib/new/app.db"));
    }
}
