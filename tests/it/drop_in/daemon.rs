//! What an operator sees of a running `replicate`: logs, status, metrics and heartbeat.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};

use serde_json::Value;

use super::{configure, serve};
use crate::support::*;

fn scrape(addr: SocketAddr) -> String {
    http::request(addr, "GET", "/metrics", &[], b"").unwrap().ok().text()
}

pub(super) fn health(addr: SocketAddr) -> (u16, String) {
    let reply = http::request(addr, "GET", "/healthz", &[], b"").unwrap();
    (reply.status, reply.text())
}

pub(super) fn metrics_addr(daemon: &Daemon) -> SocketAddr {
    daemon.wait_for_log("/metrics");
    let log = daemon.log();
    log.split("/metrics").next().unwrap().rsplit("http://").next().unwrap().parse().unwrap()
}

fn metric(addr: SocketAddr, name: &str) -> f64 {
    let text = scrape(addr);
    let line = text.lines().find(|line| line.starts_with(&format!("litestream_{name}{{")));
    line.expect(name).rsplit(' ').next().unwrap().parse().unwrap()
}

/// Each series as its name and label names, and each `# TYPE` line.
fn shapes(text: &str) -> BTreeSet<String> {
    let ours = text.lines().filter(|line| line.contains("litestream_") && !line.contains("# HELP"));
    let shape = |line: &str| match line.rsplit_once('}') {
        Some((series, _)) => series.split('"').step_by(2).collect(),
        None => line.to_owned(),
    };
    ours.map(shape).collect()
}

#[test]
fn every_metric_of_litestreams_is_there_with_its_type_and_labels() {
    let [ours, theirs] = [Tool::Ours, Tool::Litestream].map(|tool| {
        let sandbox = Sandbox::new();
        let mut app = App::open(sandbox.path("a.db"));
        // Litestream does not say which port it got.
        let addr = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let settings = format!("    min-checkpoint-page-count: 1\naddr: '{addr}'");
        let daemon = sandbox.replicate(tool, "a.db", &sandbox.backend(Kind::S3), &settings);
        wait_until("metrics", || std::net::TcpStream::connect(addr).is_ok());
        app.step();
        let txid = daemon.ack();
        assert!(metric(addr, "txid") >= txid as f64);
        shapes(&scrape(addr))
    });
    assert!(theirs.len() > 20, "{theirs:?}");
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_stall_shows_everywhere_and_clears_by_itself() {
    let sandbox = Sandbox::new();
    let (proxy, via) = sandbox.backend(Kind::S3).proxied();
    let mut app = App::open(sandbox.path("a.db"));
    let dbs =
        format!("dbs: [{{path: a.db, replica: {{url: '{}', sync-interval: 50ms}}}}]", via.url());
    let control = configure(&sandbox, &format!("addr: 127.0.0.1:0\n{dbs}"));
    sandbox.write_file("no-socket.yml", dbs);
    let daemon = serve(&sandbox, Tool::Ours, &control);
    let addr = metrics_addr(&daemon);
    let status = |config| {
        let output = sandbox.sidecar(["status", "-json", "-config", config]).run();
        let row = output.json()[0].clone();
        output.assert_code(if row["status"] == "ok" { 0 } else { 1 });
        row
    };
    let both =
        || ["litestream.yml", "no-socket.yml"].map(|config| status(config)["status"].clone());
    app.step();
    control.ack(&sandbox.path("a.db"));
    assert_eq!(both(), ["ok", "ok"]);
    assert!(metric(addr, "last_ack_timestamp_seconds") > 0.0);
    assert_eq!(health(addr), (200, "ok\n".into()));

    let refusal = proxy.rule(When::upload(), Fault::Status(403));
    app.step();
    wait_until("the stall", || metric(addr, "replication_stalled") == 1.0);
    assert!(metric(addr, "replication_lag_seconds") > 0.0);
    assert_eq!(both(), ["error", "error"]);
    let (code, reasons) = health(addr);
    assert!(code == 503 && reasons.contains("a.db: lag ") && reasons.contains("403"), "{reasons}");
    assert!(status("litestream.yml")["reason"].as_str().unwrap().starts_with("lag "));
    sandbox.sidecar(["list", "-socket", "control.sock"]).ok().assert_says("[stalled]");
    assert!(control.try_ack(&sandbox.path("a.db"), 1).is_err());

    drop(refusal);
    wait_until("the recovery", || metric(addr, "replication_stalled") == 0.0);
    assert_eq!(both(), ["ok", "ok"]);
    assert_eq!(health(addr).0, 200);
    daemon.signal(Signal::SIGSTOP);
    assert!(status("litestream.yml")["reason"].as_str().unwrap().contains("no answer"));
}

#[test]
fn validation_finds_a_damaged_replica_and_repairs_it() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    let mut app = App::open(sandbox.path("a.db"));
    app.grow_to(200_000);
    let settings = "addr: 127.0.0.1:0\nvalidation: {interval: 100ms}";
    let daemon = sandbox.replicate(Tool::Ours, "a.db", &replica, settings);
    let addr = metrics_addr(&daemon);
    wait_until("a validation", || metric(addr, "last_verification_timestamp_seconds") > 0.0);

    let base = replica.ltx_keys(9).remove(0);
    let mut bytes = replica.get(&base).unwrap().to_vec();
    bytes[5000] ^= 1;
    replica.put(&base, &bytes);
    daemon.wait_for_log("replica repaired");
    wait_until("a pass", || metric(addr, "last_verification_failed") == 0.0);
    assert_eq!(metric(addr, "compaction_verify_error_count"), 1.0);
    sandbox.assert_restores("a.db", &replica);
}

#[test]
fn the_time_of_the_last_validation_survives_a_restart() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Folder);
    App::open(sandbox.path("a.db")).step();
    let start = |interval: &str| {
        let settings = format!("addr: 127.0.0.1:0\nvalidation: {{interval: {interval}}}");
        sandbox.replicate(Tool::Ours, "a.db", &replica, &settings)
    };
    let passed_at =
        |daemon: &Daemon| metric(metrics_addr(daemon), "last_verification_timestamp_seconds");
    // No daemon lives for a whole interval, and yet one validation follows another.
    let mut times = BTreeSet::new();
    wait_until("a second validation", || {
        let mut daemon = start("3s");
        std::thread::sleep(std::time::Duration::from_secs(1));
        daemon.stop().assert_ok();
        times.insert(passed_at(&start("24h")) as u64);
        times.remove(&0);
        times.len() == 2
    });
    assert!(times.last().unwrap() - times.first().unwrap() >= 3, "{times:?}");
}

#[test]
fn a_misconfiguration_is_logged_and_holds_the_heartbeat_back() {
    let sandbox = Sandbox::new();
    let monitor = TcpListener::bind("127.0.0.1:0").unwrap();
    monitor.set_nonblocking(true).unwrap();
    let yaml = format!(
        "logging: {{type: json, stderr: true}}\nheartbeat-url: http://{}/secret\nsnapshots: 1h\n\
         dbs: [{{path: a.db, replica: {{path: r}}}}]",
        monitor.local_addr().unwrap()
    );
    let control = configure(&sandbox, &yaml);
    let mut daemon = serve(&sandbox, Tool::Ours, &control);
    wait_until("a heartbeat to be due", || control.get("/info").json()["uptime_seconds"] != 0);
    assert!(monitor.accept().is_err());

    App::open(sandbox.path("a.db")).step();
    let (ping, _) = wait_for("a heartbeat", || monitor.accept().ok());
    ping.set_nonblocking(false).unwrap();
    assert_eq!(BufReader::new(ping).lines().next().unwrap().unwrap(), "GET /secret HTTP/1.1");
    daemon.wait_for_log("heartbeat ping failed");

    let output = daemon.stop();
    assert_eq!(output.assert_ok().stdout, "");
    assert!(!output.stderr.contains("secret"), "{output}");
    let lines = output.stderr.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    let warnings: String =
        lines.filter(|it| it["level"] == "WARN").map(|it| it.to_string()).collect();
    for words in ["line 4: unknown key", "nearest known key is \\\"snapshot\\\"", "does not exist"]
    {
        assert!(warnings.contains(words), "{words}: {output}");
    }
}
