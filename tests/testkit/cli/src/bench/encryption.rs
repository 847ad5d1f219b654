//! What encryption costs, beside the same work with none.

use testkit::keys::ONE;
use testkit::{Kind, Tool};

use super::Effort;
use super::rig::{Cost, MB, Rig, interleaved};
use super::syncs::{NEAR, warm_syncs};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, Unit, medians};

/// Side 0 is encrypted.
fn rig(side: usize, kind: Kind, bytes: u64) -> Rig {
    let rig = Rig::new(Tool::Ours, kind, bytes);
    if side == 0 {
        rig.sandbox.set_env("SWAMP_SIDECAR_AGE_IDENTITY", ONE.secret);
    }
    rig
}

fn beside_plain(measure: &str, unit: Unit, [encrypted, plain]: [f64; 2]) -> Line {
    Line::new(format!("{measure} (plain: {})", unit.show(plain)), unit, encrypted)
}

fn within(times: f64, measure: &str, unit: Unit, figures: [f64; 2]) -> Line {
    beside_plain(measure, unit, figures).at_most(times * figures[1])
}

pub fn acknowledgement(effort: Effort) -> Vec<Line> {
    let line = |(kind, place, rounds)| {
        let mut rigs = [0, 1].map(|side| rig(side, kind, MB));
        rigs.iter().filter(|_| kind != Kind::Folder).for_each(|it| it.proxy().set_latency(NEAR));
        let seconds = medians(&warm_syncs(&mut rigs, rounds), |cost| cost.seconds);
        within(
            1.15,
            &format!("Encrypted commit, then `/sync` with `wait`; {place}"),
            Seconds,
            seconds,
        )
    };
    let places = [
        (Kind::Folder, "folder", effort.pick(5, 200, 1000)),
        (Kind::Minio, "S3 at 20 ms", effort.pick(5, 50, 200)),
    ];
    places.map(line).into()
}

pub fn large_upload_and_restore(effort: Effort) -> Vec<Line> {
    let size = effort.pick(2, 157, 157) * MB;
    let mut lines = Vec::new();
    for (kind, place) in [(Kind::Folder, "folder"), (Kind::Minio, "S3")] {
        let costs = interleaved(effort.pick(1, 1, 5), |side| {
            let rig = rig(side, kind, size);
            [rig.upload(), rig.restore()]
        });
        for (index, what) in ["first upload", "restore"].into_iter().enumerate() {
            let figures = |of: fn(&Cost) -> f64| medians(&costs, |costs| of(&costs[index]));
            let measure = format!("Encrypted {what} of {}; {place}", Bytes.show(size as f64));
            lines.push(within(1.3, &measure, Seconds, figures(|cost| cost.seconds)));
            lines.push(beside_plain("… CPU", Seconds, figures(Cost::cpu)));
            // A few more buffers, of a size that does not depend on the database's.
            let peaks = figures(Cost::peak);
            lines.push(beside_plain("… peak memory", Bytes, peaks).at_most(peaks[1] + 10e6));
        }
    }
    lines
}
