//! Every command that people call, on each kind of storage, with little and with much to work on.
//!
//! Each runs once, so its time is rough. The requests, round trips and bytes do not depend on the load.

use std::sync::Arc;

use base::clock::SystemClock;
use commit_log::{Author, Data};
use datastore::Fence;
use store::Folder;
use testkit::{Backend, Cmd, Kind, Proxy, Sandbox, Tool};

use super::Effort;
use super::rig::{Cost, FAR, MB, NO_COMPACTION, check, filled};
use super::table::Line;
use super::table::Unit::{Bytes, Seconds};

const LOG: &str = "log/commits.db";

#[derive(Clone, Copy)]
struct Size {
    name: &'static str,
    database_bytes: u64,
    uploads: usize,
    versions: usize,
    chunks: usize,
    content_bytes: u64,
}

const SMALL: Size = Size {
    name: "small",
    database_bytes: MB / 10,
    uploads: 5,
    versions: 20,
    chunks: 2,
    content_bytes: 20_000,
};

pub fn on_every_store(effort: Effort) -> Vec<Line> {
    let large = Size {
        name: "large",
        database_bytes: effort.pick(1, 20, 200) * MB,
        uploads: effort.pick(10, 300, 1500),
        versions: effort.pick(50, 2000, 20_000),
        chunks: effort.pick(3, 60, 300),
        content_bytes: effort.pick(1, 20, 100) * MB,
    };
    let mut lines = Vec::new();
    for (kind, size) in Kind::ALL.into_iter().flat_map(|kind| [(kind, SMALL), (kind, large)]) {
        let sandbox = Sandbox::new();
        sandbox.set_env("SWAMP_SIDECAR_IDLE_MS", "3600000");
        let direct = sandbox.backend(kind);
        let (proxy, via) = (kind != Kind::Folder).then(|| direct.proxied()).unzip();
        let mut scene = Scene { store: via.unwrap_or(direct), proxy, size, lines, sandbox };
        scene.replica();
        scene.datastore();
        scene.commit_log();
        lines = scene.lines;
    }
    lines
}

struct Scene {
    store: Backend,
    proxy: Option<Proxy>,
    size: Size,
    lines: Vec<Line>,
    sandbox: Sandbox,
}

impl Scene {
    fn time(&mut self, what: &str, command: Cmd) {
        self.proxy.iter().for_each(|proxy| proxy.set_latency(FAR));
        self.proxy.as_ref().map(Proxy::take_traffic);
        let seconds = Cost::of(command).seconds;
        let place = self.proxy.as_ref().map_or("folder".into(), |proxy| {
            proxy.set_latency(Default::default());
            let traffic = proxy.take_traffic();
            let store = if self.store.kind == Kind::Gcs { "GCS" } else { "S3" };
            let (requests, bytes) = (traffic.requests.len(), Bytes.show(traffic.bytes() as f64));
            format!(
                "{store} at 50 ms: {requests} requests in {} round trips, {bytes}",
                traffic.round_trips(FAR)
            )
        });
        self.lines.push(Line::new(
            format!("{what}; {}; {place}", self.size.name),
            Seconds,
            seconds,
        ));
    }

    /// `words` may hold `URL`, which stands for that of `place`.
    fn run(&mut self, words: &str, place: &Backend) {
        let args =
            words.split(' ').map(|word| if word == "URL" { place.url() } else { word.into() });
        self.time(&format!("`{words}`"), self.sandbox.sidecar(args).on(place));
    }

    fn replica(&mut self) {
        let (replica, other) = (self.store.at("replica"), self.store.at("other"));
        let mut app = filled(&self.sandbox.path("app.db"), self.size.database_bytes);
        let mut daemon = self.sandbox.replicate(Tool::Ours, &app.path, &replica, NO_COMPACTION);
        for _ in 0..self.size.uploads {
            app.commit();
            daemon.ack();
        }
        app.commit();
        drop(filled(&self.sandbox.path("other.db"), self.size.database_bytes / 10));
        let (socket, config) = (daemon.control.path.clone(), daemon.config.clone());
        for (verb, rest) in [
            ("sync -wait", &["app.db"][..]),
            ("info", &[]),
            ("list", &[]),
            ("stop", &["app.db"]),
            ("start", &["app.db"]),
            ("register", &["-replica", &other.url(), "other.db"]),
            ("unregister", &["other.db"]),
        ] {
            let command = self.sandbox.sidecar(verb.split(' ')).arg("-socket").arg(&socket);
            self.time(&format!("`{verb}`"), command.args(rest));
        }
        for state in ["running", "stopped"] {
            let status = self.sandbox.sidecar(["status", "-config"]).arg(&config).on(&replica);
            self.time(&format!("`status -config`, `replicate` {state}"), status);
            let status = self.sandbox.sidecar(["status", "--db", "app.db"]);
            self.time(&format!("`status --db`, `replicate` {state}"), status);
            if daemon.is_running() {
                daemon.stop().assert_ok();
            }
        }
        for words in ["ltx URL", "ltx -level 9 URL", "verify --quick URL", "verify --db app.db URL"]
        {
            self.run(words, &replica);
        }
        self.run("restore -o restored.db URL", &replica);
        check(Tool::Ours, &app.path, &self.sandbox.path("restored.db"));
    }

    fn datastore(&mut self) {
        let datastore = self.store.at("plain");
        drop(filled(&self.sandbox.path("a/app.db"), self.size.database_bytes));
        let insert = |key| format!("INSERT INTO records(key, body) VALUES ('{key}', '')");
        self.sandbox.write_sql("a/app.db", &datastore, &insert(1)).ok();
        datastore.put("_control/lineage/000000000001/kept.json", "{}");
        self.sandbox.write_sql("b/app.db", &datastore, &insert(2)).ok();
        for words in [
            "status --db b/app.db --replica URL",
            "shutdown --db b/app.db",
            "status --db b/app.db",
            "status --replica URL",
            "verify --db b/app.db --replica URL",
            "lineage export 2 --replica URL",
            "lineage choose 2 --replica URL",
            "lineage drop 1 --replica URL",
            "lease release --replica URL",
        ] {
            self.run(words, &datastore);
        }
        testkit::assert_same_rows(self.sandbox.path("b/app.db"), self.sandbox.path("lineage-2.db"));
    }

    fn commit_log(&mut self) {
        let (datastore, Size { versions, chunks, content_bytes, .. }) =
            (self.store.at("log"), self.size);
        // Content this short needs no store.
        let unused = Arc::new(Folder::new(self.sandbox.path("unused")));
        let data = Data::new(self.sandbox.path(LOG), unused, SystemClock::shared());
        let author = Author { fence: Fence::FIRST, host: "bench".into(), pid: std::process::id() };
        let contents =
            (0..versions).map(|it| (format!("name-{}", it / 10), it.to_string().into_bytes()));
        let runtime = tokio::runtime::Runtime::new().expect("a runtime");
        runtime.block_on(data.put_many(&author, contents)).expect("the log is filled");
        let random = |bytes| {
            let mut content = vec![0; bytes as usize];
            fastrand::fill(&mut content);
            content
        };
        let command = |scene: &Self, words: &str| scene.sandbox.on_copy(words, LOG, &datastore);
        for chunk in 0..chunks {
            command(self, &format!("data put chunk-{chunk}")).stdin(random(20_000)).ok();
        }

        let content = self.sandbox.write_file("content", random(content_bytes));
        for (what, words) in [
            ("`data put` of new content", "data put content <content"),
            ("`data put` of the same again", "data put content <content"),
            ("`data get`", "data get content >got"),
            ("`data list`", "data list"),
            ("`data audit`", "data audit"),
            ("`verify` of a commit log", "verify"),
            ("`data delete`", "data delete content"),
            ("`data gc`", "data gc --older-than 1ms"),
            ("`data compact`", "data compact --keep 0"),
        ] {
            let script = format!("exec \"$0\" {words} --db {LOG} --replica \"$1\"");
            let shell = self.sandbox.command("sh").args(["-c", &script]);
            self.time(what, shell.arg(Tool::Ours.path()).arg(datastore.url()).on(&datastore));
        }
        let [put, got] =
            [content, self.sandbox.path("got")].map(|it| std::fs::read(it).expect("a file"));
        assert!(put == got, "`data get` gave other content");
    }
}
