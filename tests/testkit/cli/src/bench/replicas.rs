//! What a second replica costs, in good times and while it is down.

use std::time::Duration;

use serde_json::json;
use testkit::{Control, Daemon, Fault, Kind, PATIENCE, Proxy, Tool, When};

use super::Effort;
use super::rig::{MB, NO_COMPACTION, Rig, check, spin_until, timed, usage};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median};

const NEAR: Duration = Duration::from_millis(20);

/// A sidecar with the rig's replica, and perhaps a second on a service of its own.
struct Setup {
    daemon: Daemon,
    control: Control,
    second: (Proxy, testkit::Backend),
    rig: Rig,
}

impl Setup {
    fn start(bytes: u64, keys_of_second: Option<&str>) -> Self {
        let rig = Rig::new(Tool::Ours, Kind::Minio, bytes);
        let second = rig.sandbox.backend(Kind::Minio).proxied();
        let control = Control::new(rig.sandbox.fresh_path(".sock"));
        let mut replicas = vec![format!("{{name: first, url: {:?}}}", rig.replica.url())];
        let url = second.1.url();
        replicas
            .extend(keys_of_second.map(|keys| format!("{{name: second, url: {url:?}, {keys}}}")));
        let config = format!(
            "socket: {{enabled: true, path: {:?}}}\n{NO_COMPACTION}\ndbs: [{{path: {:?}, replicas: [{}]}}]",
            control.path,
            rig.app.path,
            replicas.join(", ")
        );
        rig.sandbox.write_file("config.yml", config);
        let daemon =
            rig.sandbox.sidecar(["replicate", "-config", "config.yml"]).on(&rig.replica).spawn();
        spin_until(|| control.try_ack(&rig.app.path, PATIENCE.as_secs()).is_ok());
        let setup = Self { daemon, control, second, rig };
        keys_of_second.inspect(|_| setup.sync_second());
        [setup.rig.proxy(), &setup.second.0].iter().for_each(|proxy| proxy.set_latency(NEAR));
        setup
    }

    fn sync_second(&self) {
        let request = json!({ "path": self.rig.app.path, "replica": "second" });
        spin_until(|| self.control.post("/sync", &request).status == 200);
    }

    /// The time and the CPU that one commit's acknowledgement takes.
    fn sync(&mut self) -> [f64; 2] {
        self.rig.app.commit();
        let before = usage(self.daemon.pid()).cpu;
        let seconds = timed(|| self.control.ack(&self.rig.app.path));
        [seconds, (usage(self.daemon.pid()).cpu - before).as_secs_f64()]
    }

    fn descriptors(&self) -> f64 {
        std::fs::read_dir(format!("/proc/{}/fd", self.daemon.pid())).expect("it runs").count()
            as f64
    }

    fn check(&self, replica: &testkit::Backend) {
        check(Tool::Ours, &self.rig.app.path, &self.rig.sandbox.restore(Tool::Ours, replica, &[]));
    }
}

/// Litestream has only one replica, so the floor is our own figure with one.
pub fn two_beside_one(effort: Effort) -> Vec<Line> {
    let bytes = effort.pick(1, 20, 100) * MB;
    let mut setups = [None, Some(""), Some("wait: false")].map(|keys| Setup::start(bytes, keys));
    let outage = setups[2].second.0.rule(When::any(), Fault::Swallow);
    let mut costs = [const { Vec::new() }; 3];
    for side in (0..effort.pick(5, 50, 200)).flat_map(|round| [0, 1, 2].map(|it| (it + round) % 3))
    {
        costs[side].push(setups[side].sync());
    }
    let [one, two, down] =
        costs.map(|costs| [0, 1].map(|it| median(costs.iter().map(|cost| cost[it]))));
    let peaks = setups.each_ref().map(|it| usage(it.daemon.pid()).peak_bytes as f64);
    let descriptors = setups.each_ref().map(Setup::descriptors);

    let (proxy, second) = &setups[2].second;
    proxy.take_traffic();
    outage.release();
    proxy.cut_connections();
    setups[2].sync_second();
    let caught_up = proxy.traffic().bytes() as f64;
    setups[2].check(second);
    setups[1].check(&setups[1].second.1);
    setups.iter().for_each(|it| it.check(&it.rig.replica));
    let size = Bytes.show(bytes as f64);
    vec![
        Line::new(
            format!(
                "Commit, then `/sync` with `wait`; {size}, two replicas beside one, S3 at 20 ms"
            ),
            Seconds,
            two[0],
        )
        .floor(one[0])
        .at_most(one[0] * 1.15),
        Line::new("… CPU", Seconds, two[1]).floor(one[1]),
        Line::new("… peak memory", Bytes, peaks[1]).floor(peaks[0]),
        Line::new("… open files", Count, descriptors[1]).floor(descriptors[0]),
        Line::new("… the second is down, and not waited for", Seconds, down[0])
            .floor(one[0])
            .at_most(one[0] * 1.15),
        Line::new("… bytes for it to catch up", Bytes, caught_up).at_most(bytes as f64 / 10.0),
    ]
}
