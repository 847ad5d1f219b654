//! The TypeScript client in `docs/swamp.md`, run as it is printed there.

use super::pages::Page;
use super::sandbox_with_product;
use crate::support::*;

/// A sandbox with the page's TypeScript files, each of which gives its name in its first line.
fn sandbox_with_client() -> Sandbox {
    let sandbox = sandbox_with_product();
    for block in Page::at("docs/swamp.md").blocks.iter().filter(|block| block.language == "ts") {
        let name = block.text.strip_prefix("// ").and_then(|rest| rest.split_once(':'));
        sandbox.write_file(name.expect("a first line of `// NAME: …`").0, &block.text);
    }
    sandbox.write_file("package.json", r#"{"type":"module"}"#);
    sandbox
}

fn node(sandbox: &Sandbox, arguments: &[&str]) -> Cmd {
    sandbox.command(peers::nodejs()).args(arguments)
}

#[test]
fn nodejs_commits_in_its_own_process_and_another_checkout_reads_it() {
    let sandbox = sandbox_with_client();
    let datastore = sandbox.backend(Kind::Folder);
    let url = datastore.url();

    let first = node(&sandbox, &["notes.ts", "a/app.db", &url, "one", "it's two"]).ok();
    assert_eq!(first.stdout.matches(": acknowledged at 0000").count(), 2, "{first}");
    node(&sandbox, &["notes.ts", "b/app.db", &url, "three"]).ok();

    let notes = sandbox.read_sql("c/app.db", &datastore, "select * from notes").ok();
    assert_eq!(notes.stdout, "1|one\n1|it's two\n2|three\n");
    sandbox.sidecar(["lease", "release", "--replica", &url]).ok().assert_says("Nobody holds");

    sandbox.write_file("notes.txt", "These are notes, and not a database.\n".repeat(100));
    let refused = node(&sandbox, &["notes.ts", "notes.txt", &url, "four"]).run();
    refused.assert_code(1).assert_says("code: 'not_a_database'");
    let missing = node(&sandbox, &["notes.ts", "a/app.db", &url, "five"]).env("PATH", "").run();
    missing.assert_code(1).assert_says("spawn swamp-sidecar ENOENT");
}

#[test]
fn nodejs_hears_of_a_busy_lease_a_lost_one_and_one_that_is_taken_again() {
    const PROGRAM: &str = r#"
        import { execFileSync } from "node:child_process";
        import { EventEmitter, on, once } from "node:events";
        import { beginTurn } from "./turn.ts";

        const replica = process.argv[2];
        const release = () => execFileSync("swamp-sidecar", ["lease", "release", "--replica", replica]);
        const code = (error) => error.code;
        const events = new EventEmitter(), notices = on(events, "notice");
        const notice = async () => (await notices.next()).value[0].notice;

        const turn = await beginTurn("a.db", replica);
        const [confirmed, { lease }] = await Promise.all([turn.request("confirm"), turn.request("lease")]);
        console.log(confirmed.fence, lease.ours);
        const busy = await beginTurn("b.db", replica, ["--lease-wait=0s"]).catch((error) => error);
        console.log(busy.code, busy.lease.fence);
        release();
        await once(turn.over, "abort");
        console.log(turn.over.reason.code, await turn.request("confirm").catch(code), await turn.end().catch(code));

        const serve = await beginTurn("a.db", replica, ["--serve"], (it) => events.emit("notice", it));
        release();
        console.log(await notice(), await notice(), await serve.request("confirm").catch(code));
        await serve.request("resume");
        console.log((await serve.end()).fence);
    "#;
    let sandbox = sandbox_with_client();
    let datastore = sandbox.backend(Kind::Folder);
    sandbox.set_env("SWAMP_SIDECAR_LEASE_TTL_MS", "3000");
    sandbox.write_file("program.js", PROGRAM);
    let output = node(&sandbox, &["program.js", &datastore.url()]).ok();
    assert_eq!(
        output.stdout.replace("datastore_v3_writer_", ""),
        "1 true\nbusy 1\nfenced fenced fenced\nlost retaken fenced\n3\n"
    );
}
