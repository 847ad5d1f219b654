// Holds a write turn through `swamp-sidecar write --stdio`, and commits in this process.
//
//   deno run --allow-run=swamp-sidecar --allow-read --allow-write turn.ts DB REPLICA NOTE...

import { createInterface } from "node:readline";
import { DatabaseSync } from "node:sqlite";
import { Readable } from "node:stream";

const [path, replica, ...notes] = Deno.args;
if (notes.length === 0) {
  console.error("usage: turn.ts DB REPLICA NOTE...");
  Deno.exit(2);
}

const child = new Deno.Command("swamp-sidecar", {
  args: ["write", `--db=${path}`, `--replica=${replica}`, "--stdio"],
  stdin: "piped",
  stdout: "piped",
}).spawn();
const requests = child.stdin.getWriter();
const replies = createInterface({ input: Readable.from(child.stdout) })[Symbol.asyncIterator]();

/** The next line. Any line can be an error, such as a lost lease. */
async function reply() {
  const { done, value } = await replies.next();
  if (done) throw new Error("swamp-sidecar ended without a reply");
  const { error, ...answer } = JSON.parse(value);
  if (error) throw new Error(`${error.code}: ${error.message}`);
  return answer;
}

/** Resolves once every earlier commit is published. */
async function confirm(): Promise<string> {
  // If the child has gone, its last line says why.
  await requests.write(new TextEncoder().encode('{"op":"confirm"}\n')).catch(() => {});
  return (await reply()).txid;
}

async function commitNotes(fence: number) {
  const db = new DatabaseSync(path);
  try {
    // The sidecar takes the write lock for a moment when it checkpoints.
    db.exec("pragma busy_timeout = 5000");
    db.exec("create table if not exists notes(fence integer, note text)");
    for (const note of notes) {
      db.prepare("insert into notes values (?, ?)").run(fence, note);
      console.log(`${note}: acknowledged at ${await confirm()}`);
    }
  } finally {
    db.close();
  }
}

try {
  // Open the database only after `ready`: until then it may be missing or out of date.
  const { fence } = await reply();
  await commitNotes(fence);
  // The end of its input makes the child confirm once more, and release the lease.
  await requests.close();
  await reply();
} catch (error) {
  console.error(String(error));
  await requests.close().catch(() => {});
  Deno.exitCode = (await child.status).code || 1;
}
