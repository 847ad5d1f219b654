//! From a start to the first acknowledgement, and where that time goes.

use std::time::Instant;

use testkit::{Kind, Replicator};

use super::Effort;
use super::rig::{FAR, MB, Rig, TOOLS, interleaved};
use super::table::Unit::{Count, Seconds};
use super::table::{Line, medians};

/// A start is cut at the moments when requests reach the proxy.
const STEPS: [&str; 4] = [
    "… until the first request arrives",
    "… from there to the first upload",
    "… from there to the last upload",
    "… from there to the acknowledgement",
];

struct Profile {
    steps: [f64; STEPS.len()],
    requests: usize,
}

pub fn to_first_acknowledgement(effort: Effort) -> Vec<Line> {
    let samples = interleaved(effort.pick(1, 3, 15), |side| {
        let mut rig = Rig::new(TOOLS[side], Kind::Minio, MB);
        rig.proxy().set_latency(FAR);
        let (new, mut replicator) = start(&rig);
        replicator.stop().assert_ok();
        rig.app.commit();
        let (again, replicator) = start(&rig);
        rig.finish(replicator);
        [new, again]
    });
    let measures = [
        "Start to first acknowledgement, new replica of 1 MB; S3 at 50 ms",
        "The same on a restart, one commit later",
    ];
    let mut lines = Vec::new();
    for (index, measure) in measures.into_iter().enumerate() {
        let figure = |of: &dyn Fn(&Profile) -> f64| medians(&samples, |both| of(&both[index]));
        // Connecting, one listing to learn whose replica it is, and one upload.
        let floors = [2, 1, 0, 1].map(|trips| (FAR * trips).as_secs_f64());
        lines.push(
            Line::pair(measure, Seconds, figure(&|it| it.steps.iter().sum()))
                .floor(floors.iter().sum())
                .ratio_at_most(0.6),
        );
        for (at, step) in STEPS.into_iter().enumerate() {
            lines.push(Line::pair(step, Seconds, figure(&|it| it.steps[at])).floor(floors[at]));
        }
        lines.push(Line::pair("… requests", Count, figure(&|it| it.requests as f64)));
    }
    lines
}

fn start(rig: &Rig) -> (Profile, Replicator) {
    rig.proxy().take_traffic();
    let began = Instant::now();
    let replicator = rig.start("");
    let (acknowledged, requests) = (Instant::now(), rig.proxy().traffic().requests);
    // An upload that arrived less than a round trip ago was not waited for.
    let mut uploads =
        requests.iter().filter(|it| it.is_upload() && it.arrived + FAR <= acknowledged);
    let first = uploads.next().expect("an upload").arrived;
    let last = uploads.next_back().map_or(first, |upload| upload.arrived);
    let moments = [began, requests[0].arrived, first, last, acknowledged];
    let steps = std::array::from_fn(|at| (moments[at + 1] - moments[at]).as_secs_f64());
    (Profile { steps, requests: requests.len() }, replicator)
}
