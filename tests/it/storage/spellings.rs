//! One place, however its path is typed.

use std::path::PathBuf;

use crate::support::*;

/// A database, and a config with this `replica`.
struct Setup<'a> {
    sandbox: &'a Sandbox,
    place: Backend,
    db: PathBuf,
    config: PathBuf,
}

impl<'a> Setup<'a> {
    fn new(sandbox: &'a Sandbox, place: &Backend, replica: &str) -> Self {
        let db = sandbox.fresh_path(".db");
        App::open(&db).commit();
        let setup = Self { sandbox, place: place.clone(), db, config: sandbox.fresh_path(".yml") };
        setup.point_at(replica);
        setup
    }

    fn point_at(&self, replica: &str) {
        let config = format!("dbs: [{{path: {:?}, replica: {{{replica}}}}}]", self.db);
        self.sandbox.write_file(&self.config, config);
    }

    fn run(&self, tool: Tool, words: &str) -> Cmd {
        self.sandbox.tool(tool, words.split(' ')).arg("-config").arg(&self.config).on(&self.place)
    }

    fn replicate(&self, tool: Tool) -> Output {
        App::open(&self.db).commit();
        self.run(tool, "replicate -once").ok()
    }

    fn restore(&self, tool: Tool) -> (Output, PathBuf) {
        let output = self.sandbox.fresh_path(".restored");
        (self.run(tool, "restore").arg("-o").args([&output, &self.db]).run(), output)
    }

    #[track_caller]
    fn assert_restores(&self, tool: Tool) {
        let (output, restored) = self.restore(tool);
        output.assert_ok();
        assert_same_rows(&self.db, restored);
    }
}

fn in_bucket(place: &Backend, path: &str) -> String {
    let kind = match place.kind {
        Kind::Gcs => "gs".into(),
        _ => format!("s3, region: {REGION}, endpoint: '{}'", place.endpoint()),
    };
    format!("type: {kind}, bucket: {}, path: '{path}'", place.bucket)
}

/// Litestream adds tables of its own, so each program gets a database and a place to itself.
fn each_restores_the_other(kind: Kind, replica: impl Fn(&Backend) -> String) {
    let sandbox = Sandbox::new();
    for (writer, reader) in [(Tool::Ours, Tool::Litestream), (Tool::Litestream, Tool::Ours)] {
        let place = sandbox.backend(kind).with_prefix("");
        let setup = Setup::new(&sandbox, &place, &replica(&place));
        setup.replicate(writer);
        setup.assert_restores(reader);
        assert!(place.keys().iter().all(|key| key.ends_with(".ltx")), "{:?}", place.keys());
    }
}

#[test]
fn either_program_restores_the_others_bucket_replica_from_the_same_config() {
    for (kind, path) in [
        (Kind::Ministack, "/app"),
        (Kind::Ministack, "app/"),
        (Kind::Ministack, ""),
        (Kind::Gcs, "/app"),
        (Kind::Gcs, "app/"),
    ] {
        each_restores_the_other(kind, |place| in_bucket(place, path));
    }
}

#[test]
fn either_program_restores_the_others_folder_from_the_same_url() {
    for name in ["my backups", "my%20backups", "é (1)", "a(1)"] {
        each_restores_the_other(Kind::Folder, |place| {
            format!("url: 'file://{}/{name}'", place.bucket)
        });
    }
}

#[test]
fn the_members_of_a_directory_are_where_litestream_puts_them() {
    let sandbox = Sandbox::new();
    App::open(sandbox.path("dir/a b.db")).commit();
    for kind in [Kind::Folder, Kind::Ministack] {
        let folders = [Tool::Ours, Tool::Litestream].map(|tool| {
            let place = sandbox.backend(kind).with_prefix("");
            let replica = match kind {
                Kind::Folder => format!("url: 'file://{}/x y'", place.bucket),
                _ => in_bucket(&place, "/app/"),
            };
            let state = sandbox.fresh_path(".state");
            let entry =
                format!("dir: dir, pattern: '*.db', meta-dir: {state:?}, replica: {{{replica}}}");
            sandbox.write_file("c.yml", format!("dbs: [{{{entry}}}]"));
            sandbox.tool(tool, ["replicate", "-once", "-config", "c.yml"]).on(&place).ok();
            place.keys()[0].split_once(".db/").unwrap().0.to_owned()
        });
        assert_eq!(folders[0], folders[1]);
    }
}

/// These tidy a leading slash away, and MinIO refuses a doubled one and a dot.
#[test]
fn on_minio_and_garage_every_spelling_restores() {
    let sandbox = Sandbox::new();
    for (kind, path) in [
        (Kind::Minio, "/app"),
        (Kind::Minio, "app/"),
        (Kind::Minio, ""),
        (Kind::Minio, "."),
        (Kind::Garage, "/app/"),
        (Kind::Garage, ""),
    ] {
        let place = sandbox.backend(kind).with_prefix("");
        let setup = Setup::new(&sandbox, &place, &in_bucket(&place, path));
        setup.replicate(Tool::Ours);
        setup.replicate(Tool::Ours);
        setup.assert_restores(Tool::Ours);
        let tidy = place.with_prefix(path.trim_matches(['/', '.']));
        assert_eq!(tidy.ltx_keys(0).len() + tidy.ltx_keys(9).len(), place.keys().len(), "{path}");
    }
}

#[test]
fn a_replica_at_the_tidied_path_goes_on_and_one_at_each_spelling_is_refused() {
    let sandbox = Sandbox::new();
    for kind in [Kind::Folder, Kind::Ministack, Kind::Gcs] {
        let place = sandbox.backend(kind).with_prefix("");
        let [tidy, typed] = match kind {
            Kind::Folder => {
                ["path: '", "url: 'file://"].map(|key| format!("{key}{}/a b'", place.bucket))
            }
            _ => ["app", "/app"].map(|path| in_bucket(&place, path)),
        };
        let setup = Setup::new(&sandbox, &place, &tidy);
        setup.replicate(Tool::Ours);
        setup.point_at(&typed);
        setup.replicate(Tool::Ours).assert_says("Litestream would look for this replica in");
        setup.assert_restores(Tool::Ours);
        assert!(place.keys().iter().all(|key| key.starts_with("app/") || key.starts_with("a b/")));

        Setup::new(&sandbox, &place, &typed).replicate(Tool::Litestream);
        let before = place.sizes();
        setup.restore(Tool::Ours).0.assert_code(1).assert_says("could mean either");
        setup
            .run(Tool::Ours, "replicate -once")
            .run()
            .assert_code(1)
            .assert_says("could mean either");
        assert_eq!(place.sizes(), before);
        setup.point_at(&tidy);
        setup.assert_restores(Tool::Ours);
    }
}

#[test]
fn a_url_reads_what_a_config_stored_under_a_slash_and_a_reader_writes_nothing() {
    let sandbox = Sandbox::new();
    let (proxy, place) = sandbox.backend(Kind::Ministack).proxied();
    let setup = Setup::new(&sandbox, &place, &in_bucket(&place, "/data"));
    setup.restore(Tool::Ours).0.assert_code(1);
    assert_eq!(proxy.traffic().count(Request::is_write), 0);
    setup.replicate(Tool::Ours);
    assert_eq!(place.keys(), [""; 0]);
    sandbox.assert_restores(&setup.db, &place);
}
