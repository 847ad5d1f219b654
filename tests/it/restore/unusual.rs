//! Databases whose schema needs the application's own code.

use rusqlite::functions::FunctionFlags;

use super::*;

/// Each is sound, and cannot be checked in full by another program.
const SCHEMAS: [&str; 9] = [
    "CREATE TABLE x (a); CREATE INDEX i ON x (lower(a))",
    "CREATE TABLE x (a); CREATE INDEX i ON x (a) WHERE lower(a) = 'é'",
    "CREATE TABLE x (a CHECK (lower(a) NOT LIKE 'É'))",
    "CREATE TABLE x (a); CREATE UNIQUE INDEX i ON x (\"shout\" (a))",
    "CREATE TABLE x (a, b NOT NULL AS (shout(a))); CREATE INDEX i ON x (b)",
    "CREATE TABLE x (a COLLATE backwards UNIQUE)",
    "CREATE TABLE x (a COLLATE backwards PRIMARY KEY) WITHOUT ROWID",
    "CREATE VIRTUAL TABLE x USING fts5 (a); PRAGMA writable_schema = on;
     UPDATE sqlite_schema SET sql = replace(sql, '(a)', '(a, tokenize = own)') WHERE name = 'x'",
    "CREATE VIRTUAL TABLE x USING fts5 (a); PRAGMA writable_schema = on;
     UPDATE sqlite_schema SET sql = replace(sql, 'fts5', 'vectors') WHERE name = 'x'",
];

fn application(db: &Path, schema: &str) -> App {
    let app = App::open(db);
    for (name, map) in
        [("lower", str::to_lowercase as fn(&str) -> String), ("shout", str::to_uppercase)]
    {
        let flags = FunctionFlags::SQLITE_DETERMINISTIC;
        let defined = app
            .connection
            .create_scalar_function(name, 1, flags, move |call| Ok(map(&call.get::<String>(0)?)));
        defined.unwrap();
    }
    app.connection.create_collation("backwards", |a, b| b.cmp(a)).unwrap();
    app.execute("CREATE TABLE plain (p, q); CREATE INDEX by_p ON plain (p); INSERT INTO plain VALUES (1, 2)");
    app.execute(schema);
    app.execute("INSERT INTO x (a) VALUES ('É'), ('a'), ('b'), ('c'), ('dÉ'), ('eÉ'), ('fÉ'), ('gÉ'), ('hÉ')");
    app
}

#[test]
fn what_needs_the_application_is_unchecked_and_damage_beside_it_is_still_found() {
    let sandbox = Sandbox::new();
    for schema in SCHEMAS {
        let (app, replica) =
            (application(&sandbox.fresh_path(".db"), schema), sandbox.backend(Kind::Folder));
        let verify = || {
            replicate_once(&sandbox, Tool::Ours, &app, &replica, &[]);
            sandbox.sidecar(["verify", "-json", &replica.url()]).run()
        };
        let restore = |depth| {
            restore(&sandbox, &replica, &sandbox.fresh_path(".db"), &["-integrity-check", depth])
        };
        assert_eq!(
            verify().assert_ok().json()[0]["restored"]["integrityChecked"],
            false,
            "{schema}"
        );
        restore("quick").ok();
        restore("full").ok().assert_says("could not be checked");

        app.execute(
            "PRAGMA writable_schema = on;
             UPDATE sqlite_schema SET sql = 'CREATE INDEX by_p ON plain (q)' WHERE name = 'by_p'",
        );
        verify().assert_code(1).assert_says("missing from index by_p");
        restore("full").run().assert_code(1).assert_says("missing from index by_p");
    }
}

#[test]
fn a_damaged_page_of_an_index_that_needs_the_application_is_found() {
    let sandbox = Sandbox::new();
    for schema in [SCHEMAS[0], SCHEMAS[3]] {
        let (app, replica) =
            (application(&sandbox.fresh_path(".db"), schema), sandbox.backend(Kind::Folder));
        let root = app.number("SELECT rootpage FROM sqlite_schema WHERE name = 'i'") as usize;
        let mut image = sqlite::image(&app.path);
        // The number of cells in the page.
        image[(root - 1) * 4096 + 4] -= 1;
        let damaged = sandbox.write_file(sandbox.fresh_path(".db"), image);
        sandbox.sidecar(["replicate", "-once"]).arg(damaged).arg(replica.url()).ok();
        sandbox
            .sidecar(["verify", &replica.url()])
            .run()
            .assert_code(1)
            .assert_says("replica_broken");
    }
}

#[test]
fn turns_work_on_such_a_database_also_from_files_with_no_digest() {
    let sandbox = Sandbox::new();
    for (number, schema) in [0, 3, 6, 8].map(|at| (at, SCHEMAS[at])) {
        let datastore = sandbox.backend(Kind::Folder);
        let [a, b] = ["a", "b"].map(|name| sandbox.path(format!("{name}{number}/db")));
        drop(application(&a, schema));
        sandbox.write_sql(&a, &datastore, "INSERT INTO plain VALUES (3, 4)").ok();
        sandbox.sidecar(["shutdown", "--db"]).arg(&a).ok();
        // As Litestream writes them, so that the restore falls back on SQLite's check.
        for key in datastore.keys().iter().filter(|key| key.ends_with(".ltx")) {
            let (header, pages, content) = ltx::decode(datastore.get(key).unwrap().into()).unwrap();
            let file = ltx::encode(&ltx::Header { digest: None, ..header }, &pages, &content);
            datastore.put(key, file.unwrap());
        }
        let sum = "SELECT sum(p) FROM plain";
        assert_eq!(sandbox.read_sql(&b, &datastore, sum).ok().stdout, "4\n");
        sandbox.write_sql(&b, &datastore, "INSERT INTO plain VALUES (5, 6)").ok();
        assert_eq!(sandbox.read_sql(&a, &datastore, sum).ok().stdout, "9\n");
        sandbox.on_copy("verify", &a, &datastore).ok();
    }
}
