//! `examples/turn.ts`, which has no permission to use the network.

use super::{repository, sandbox_with_product};
use crate::support::*;

fn turn(sandbox: &Sandbox, arguments: &[&str]) -> Cmd {
    sandbox
        .command(peers::deno())
        .args(["run", "--no-remote", "--no-npm", "--no-config", "--no-prompt"])
        .args(["--allow-run=swamp-sidecar", "--allow-read", "--allow-write"])
        .arg(repository().join("examples/turn.ts"))
        .args(arguments)
        .env("DENO_NO_UPDATE_CHECK", "1")
}

#[test]
fn deno_commits_in_its_own_process_and_another_checkout_reads_it() {
    let sandbox = sandbox_with_product();
    let datastore = sandbox.backend(Kind::Folder);
    let url = datastore.url();

    let first = turn(&sandbox, &["a/app.db", &url, "one", "it's two"]).ok();
    assert_eq!(first.stdout.matches(": acknowledged at 0000").count(), 2, "{first}");
    turn(&sandbox, &["b/app.db", &url, "three"]).ok();

    let notes = sandbox.read_sql("c/app.db", &datastore, "select * from notes").ok();
    assert_eq!(notes.stdout, "1|one\n1|it's two\n2|three\n");
    sandbox.sidecar(["lease", "release", "--replica", &url]).ok().assert_says("Nobody holds");

    sandbox.write_file("notes.txt", "These are notes, and not a database.\n".repeat(100));
    let refused = turn(&sandbox, &["notes.txt", &url, "four"]).run();
    refused.assert_code(1).assert_says("not_a_database: ");
}
