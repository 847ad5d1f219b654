//! Help and errors as users see them. `UPDATE_SNAPSHOTS=1` rewrites the expected files.

use std::fs;

use crate::support::*;

/// The words and the help of a command, and of each one beneath it.
fn help_pages(sandbox: &Sandbox, words: &[&str]) -> Vec<(String, String)> {
    let help = sandbox.sidecar(words).arg("--help").ok().stdout;
    let help: String = help.lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
    let listing = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listing.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let mut pages = vec![(words.join(" "), help.clone())];
    for name in names.filter_map(|line| line.split_whitespace().next()).filter(|it| *it != "help") {
        pages.extend(help_pages(sandbox, &[words, &[name]].concat()));
    }
    pages
}

const PREFACE: &str = "\
# Commands

This page is the output of `--help`. After changing a command, write it anew with
`UPDATE_SNAPSHOTS=1 cargo test --test it drop_in::help`. [Errors](errors.md) has the exit statuses.

Litestream's commands take Go's flags: `-flag value`, `--flag value` or either with `=`, all before the
first argument. A boolean takes a value only after `=`. `status` and `verify` take those spellings anywhere.
";

#[test]
fn the_command_reference_is_the_help_and_every_command_has_an_example() {
    let mut reference = PREFACE.to_owned();
    let mut lacking = Vec::new();
    for (words, help) in help_pages(&Sandbox::new(), &[]) {
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        if !examples.contains(&format!("swamp-sidecar {words}")) {
            lacking.push(words.clone());
        }
        let title = if words.is_empty() { "swamp-sidecar" } else { &words };
        reference += &format!("\n## {title}\n\n```text\n{help}```\n");
    }
    assert_eq!(lacking, [""; 0], "these have no example");
    assert_snapshot("docs/commands.md", &reference);
}

#[test]
fn completions_and_man_pages_cover_every_command() {
    let sandbox = Sandbox::new();
    sandbox.sidecar(["man", "man1"]).ok();
    for (words, _) in help_pages(&sandbox, &[]) {
        let name = format!("swamp-sidecar {words}").trim().replace(' ', "-");
        let page = fs::read_to_string(sandbox.path(format!("man1/{name}.1"))).expect(&name);
        assert!(page.contains("Example"), "{name}");
    }
    for shell in ["zsh", "fish", "bash"] {
        let script = sandbox.sidecar(["completions", shell]).ok().stdout;
        assert!(script.contains("force-snapshot") && !script.contains("__swamp_v3"), "{shell}");
        sandbox.write_file(shell, script);
    }
    let complete = "source ./bash; COMP_WORDS=(swamp-sidecar re) COMP_CWORD=1
        $(complete -p swamp-sidecar | sed 's/.*-F //') re; echo ${COMPREPLY[@]}";
    let offered = sandbox.command("bash").args(["-c", complete]).ok().stdout;
    assert_eq!(offered, "replicate restore reset register read\n");
}

const MISTAKES: &str = "\
replicat
replicate -config missing.yml
replicate -config typo.yml -once -log-level error
replicate -config mcp.yml
replicate -exec a|b a.db file:///r
replicate a.db sftp://127.0.0.1:1/r
databases -config typo.yml
databases -config duration.yml
restore -config typo.yml other.db
restore -txid 12 -o out.db file:///r
restore -force
info -socket missing.sock
sync -socket missing.sock
verify -nope
write --db a.db
write -db a.db
write --db a.db --replica folder sqlite3 a.db
write --db a.db --replica s3:/bucket -- true
write --db notes.txt --replica folder -- true
read --db notes.txt --replica folder
replicate a.db folder
data frobnicate
completions tcsh";

#[test]
fn mistakes_are_explained() {
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "typo.yml",
        "dbs:\n  - path: a.db\n    replica:\n      path: r\n      sync_interval: 1s\n",
    );
    sandbox.write_file("mcp.yml", "mcp-addr: ':0'");
    sandbox.write_file("duration.yml", "snapshot:\n  retention: 7d");
    sandbox.write_file("notes.txt", "These are notes, and not a database.\n".repeat(100));
    let run = |line: &str| {
        let output = sandbox.sidecar(line.split(' ')).run();
        format!("$ swamp-sidecar {line}\n{}[{}]\n\n", output.stderr, output.status)
    };
    let transcript: String = MISTAKES.lines().map(run).collect();
    let transcript = transcript.replace(&*sandbox.dir().to_string_lossy(), "");
    assert_snapshot("tests/it/drop_in/errors.txt", &transcript);
}
