//! The README's commands, in order, as someone with two terminals runs them.

use std::fs;

use super::examples::steps;
use super::pages::Page;
use super::{read, repository, sandbox_with_product, shell};
use crate::support::*;

#[test]
fn it_backs_up_undoes_a_delete_and_restores_a_lost_machine() {
    let blocks: Vec<_> = Page::at("README.md").blocks.iter().map(steps).collect();
    let [install, start, mistake, undo, restore] = &blocks[..] else { panic!("other blocks") };
    for script in install.iter().filter_map(|step| step.command.split(' ').next()) {
        assert!(script == "cargo" || repository().join(script).is_file(), "there is no {script}");
    }

    let sandbox = sandbox_with_product();
    let run = |command: &str| shell(&sandbox, command).ok().stdout;
    // A person takes longer to type than an upload does.
    let wait_for_point = |txid: u64| {
        let id = format!("{txid:016x}");
        wait_until(&id, || {
            let status = sandbox.sidecar(["status", "--db", "notes.db"]).run();
            status.status.success() && status.stdout.contains(&format!("replicated {id}"))
        });
    };
    run(&start[0].command);
    let mut replicate = shell(&sandbox, &format!("exec {}", start[1].command)).spawn();
    wait_for_point(2);
    run(&mistake[0].command);
    wait_for_point(3);

    let picture = read("docs/images/terminal.svg").replace('\u{a0}', " ");
    for step in &mistake[1..] {
        assert!(picture.contains(&step.command), "the picture lacks {}", step.command);
        for word in run(&step.command).lines().filter_map(|line| line.split_whitespace().next()) {
            assert!(picture.contains(word), "the picture lacks {word}; see scripts/figures");
        }
    }

    run(&undo[0].command);
    replicate.kill();
    fs::remove_file(sandbox.path("notes.db")).unwrap();
    for step in restore {
        assert_eq!(Some(run(&step.command)), step.output);
    }
}
