//! Runs the manual's `sh` and `console` blocks and checks its `yaml` blocks, with a folder in place
//! of each bucket. The blocks of one page share a sandbox.

use std::fs;

use super::pages::{Block, Page};
use super::{confine, read, repository, sandbox_with_product, shell};
use crate::support::*;

/// What every page may take for granted: a database, its replica and a config for the two.
const COMMON: &str = r#"
    mkdir -p etc run/app var/lib/app/tenants
    sqlite3 app.db 'create table t(x unique); insert into t values (0)'
    cat >litestream.yml <<YAML
socket: {enabled: true, path: $PWD/run/app/litestream.sock}
dbs: [{path: $PWD/app.db, replica: {url: "s3://bucket/app"}}]
YAML
    cp litestream.yml etc
    swamp-sidecar replicate -once -config litestream.yml"#;

/// Lineage 5 is current, and lineage 2 is kept beside it.
pub(super) const TWO_LINEAGES: &str = r#"
    for checkout in a b b b c; do
        [[ $checkout != c ]] || echo '{}' >acme/team/_control/lineage/000000000002/kept.json
        swamp-sidecar write --db $checkout.db --replica s3://acme/team -- \
            sqlite3 $checkout.db 'create table if not exists t(x); insert into t values (1)'
    done"#;

/// Three notes at TXID 3, another commit at TXID 4, and no notes at TXID 5.
const A_BAD_DELETE: &str = r#"
    for sql in \
        "create table notes(id integer primary key, body);
         insert into notes(body) values ('milk'), ('eggs'), ('tea')" \
        'insert into t values (1)' 'delete from notes'; do
        sqlite3 app.db "$sql"
        swamp-sidecar replicate -once -config litestream.yml
    done"#;

/// The databases of the page's config are in their replicas, one as deleted, and the disk is empty.
const A_LOST_MACHINE: &str = r#"
    cp page.yml etc/litestream.yml
    printf '#!/bin/sh\ntrap exit TERM\nwhile sleep 0.1; do :; done\n' >bin/myapp && chmod +x bin/myapp
    cd var/lib/app && mkdir tenants/eu
    for db in app tenants/acme tenants/eu/globex tenants/initech; do
        sqlite3 $db.db 'create table orders(x); insert into orders values (1), (2)'
    done
    swamp-sidecar replicate -once -config ../../../page.yml
    swamp-sidecar replicate -config ../../../page.yml -exec 'rm tenants/initech.db' || true
    cd .. && rm -r app"#;

pub(super) const A_KEPT_COPY: &str =
    r#"sqlite3 app.db "vacuum into 'app.db.kept-20261028T120000Z'""#;

/// What else a page's examples speak of. A config named `served.yml` gets a running `replicate`.
fn setting(page: &str) -> &'static str {
    match page {
        "docs/backup.md" => {
            "mv app.db var/lib/app; mkdir run/swamp-sidecar; tee etc/litestream.yml served.yml <page.yml"
        }
        "docs/datastores.md" => TWO_LINEAGES,
        "docs/monitoring.md" => {
            "mv app.db .app.db-litestream var/lib/app; cp page.yml etc/litestream.yml"
        }
        "docs/recovery.md" => A_LOST_MACHINE,
        "docs/replicas.md" => "cp app.db var/lib/app; tee litestream.yml served.yml <page.yml",
        "docs/restore.md" => A_KEPT_COPY,
        "docs/swamp.md" => {
            "echo one | swamp-sidecar data put report --db commits.db --replica s3://acme/team"
        }
        "docs/undo.md" => A_BAD_DELETE,
        _ => "",
    }
}

pub(super) struct Step {
    pub command: String,
    /// What it prints, if the page shows that.
    pub output: Option<String>,
}

pub(super) fn steps(block: &Block) -> Vec<Step> {
    let mut steps = Vec::new();
    for line in block.text.replace("\\\n", "").lines().filter(|line| !line.is_empty()) {
        match (block.language.as_str(), line.strip_prefix("$ ")) {
            ("sh", _) => steps.push(Step { command: line.into(), output: None }),
            ("console", Some(command)) => {
                steps.push(Step { command: command.into(), output: Some(String::new()) });
            }
            ("console", None) => {
                let output = steps.last_mut().and_then(|step| step.output.as_mut());
                output.expect("a command before its output").extend([line, "\n"]);
            }
            _ => {}
        }
    }
    steps
}

fn is_ci() -> bool {
    std::env::var_os("CI").is_some()
}

/// Returns how many commands it ran.
fn run_block(sandbox: &Sandbox, block: &Block) -> usize {
    let (mut exports, mut daemons, mut ran) = (String::new(), Vec::new(), 0);
    for Step { command, output } in steps(block) {
        let command = confine(&command, sandbox);
        let words: Vec<_> = command.split_whitespace().collect();
        let start = || shell(sandbox, &format!("{exports}exec {command}")).spawn();
        match words[..] {
            ["export", ..] => exports += &format!("{command}\n"),
            // These would build the project, or change the machine.
            ["cargo" | "systemctl", ..] => continue,
            // The project does not ask for it, and CI must have it.
            ["curl", ..] if !is_ci() && !shell(sandbox, "type curl").run().status.success() => {
                continue;
            }
            [script, ..] if script.starts_with("scripts/") || script.starts_with(".ci/") => {
                assert!(repository().join(script).is_file(), "there is no {script}");
                continue;
            }
            ["swamp-sidecar", "replicate", ..] if !words.contains(&"-once") => {
                let daemon = start();
                daemon.wait_for_log(if words.contains(&"-lease") {
                    "started the exec"
                } else {
                    "replicating to"
                });
                daemons.push(daemon);
            }
            ["swamp-sidecar", "restore", "-f", "-o", follower, ..] => {
                daemons.push(start());
                wait_until("the follower", || sandbox.path(format!("{follower}-txid")).exists());
            }
            _ => {
                let result = shell(sandbox, &format!("{exports}{command}")).ok();
                if let Some(expected) = output {
                    assert_eq!(result.stdout.clone() + &result.stderr, expected, "{result}");
                }
            }
        }
        ran += 1;
    }
    for mut daemon in daemons {
        daemon.stop().assert_ok();
    }
    ran
}

/// Returns how many commands it ran, after the script `setting`.
pub(super) fn run_page(page: &Page, setting: &str) -> usize {
    if page.blocks.iter().all(|block| steps(block).is_empty()) {
        return 0;
    }
    let sandbox = sandbox_with_product();
    if let Some(config) = page.blocks.iter().find(|block| block.language == "yaml") {
        sandbox.write_file("page.yml", confine(&config.text, &sandbox));
    }
    shell(&sandbox, &confine(&format!("{COMMON}\n{setting}"), &sandbox)).ok();
    let _served = sandbox.path("served.yml").exists().then(|| {
        let daemon = sandbox.sidecar(["replicate", "-config", "served.yml"]).spawn();
        let config = fs::read_to_string(sandbox.path("served.yml")).unwrap();
        let socket = config.split([' ', '}', '\n']).find(|word| word.ends_with(".sock"));
        let control = Control::new(socket.expect("a socket in the config"));
        wait_until("the control socket", || control.answers());
        daemon
    });
    page.blocks.iter().map(|block| run_block(&sandbox, block)).sum()
}

#[test]
fn every_shell_example_works() {
    let readme = read("README.md");
    let guides = readme.split("Each guide covers one task:\n\n").nth(1).expect("a list of guides");
    let guides = guides.split("\n\n").next().unwrap();
    for page in Page::all() {
        let name = page.path.to_str().unwrap();
        let unfenced = page.prose.iter().find(|line| line.starts_with("    swamp-sidecar "));
        assert_eq!(unfenced, None, "{name} has an example outside a sh block");
        // The README's commands are one story, which has a test of its own.
        if name == "README.md" || name == "docs/encryption.md" && peers::without_conda() {
            continue;
        }
        let ran = run_page(&page, setting(name));
        let is_guide = guides.contains(&format!("]({name})"));
        assert!(ran > 0 || !is_guide, "nothing in the guide {name} was run");
    }
}

#[test]
fn every_config_is_accepted_without_a_warning() {
    let blocks = Page::all().into_iter().flat_map(|page| page.blocks);
    let configs = blocks.filter(|block| block.language == "yaml").map(|block| block.text);
    for config in configs.chain([read("packaging/litestream.yml")]) {
        let sandbox = Sandbox::new();
        sandbox.write_file("key.txt", keys::ONE.file());
        sandbox.write_file("config.yml", confine(&config, &sandbox));
        let listed = sandbox.sidecar(["databases", "-config", "config.yml"]).ok();
        assert!(listed.stdout.contains("app.db") && listed.stderr.is_empty(), "{listed}");
    }
}
