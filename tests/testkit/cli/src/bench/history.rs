//! What a datastore's history costs to store and to list.

use testkit::{Kind, Sandbox, Tool, sqlite};

use super::Effort;
use super::rig::{MB, filled};
use super::table::Line;
use super::table::Unit::{Count, Seconds};

const CHECKOUTS: [&str; 2] = ["a/app.db", "b/app.db"];

pub fn storage(effort: Effort) -> Vec<Line> {
    let (megabytes, turns) = effort.pick((1, 4), (20, 100), (20, 1000));
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Minio);
    let size = filled(&sandbox.path(CHECKOUTS[0]), megabytes * MB).size();
    let (mut random, mut halfway) = (fastrand::Rng::new(), sqlite::Rows::new());
    for turn in 0..turns {
        let (db, row) = (CHECKOUTS[turn % 2], sqlite::row(&mut random));
        let insert =
            format!("INSERT INTO records(key, body) VALUES ('{}', '{row}')", random.u64(..));
        sandbox.write_sql(db, &datastore, &insert).ok();
        if turn == turns / 2 {
            halfway = sqlite::rows(sandbox.path(db));
        }
    }
    for db in CHECKOUTS {
        sandbox.sidecar(["shutdown", "--db", db]).ok();
    }

    let listed =
        sandbox.sidecar(["history", "--json", "--replica", &datastore.url()]).on(&datastore).ok();
    let points = listed.json()["points"].as_array().expect("a list").clone();
    assert_eq!(points.len(), turns, "every turn is a point");
    let id = points[turns - 1 - turns / 2]["id"].as_str().expect("an id");
    sqlite::assert_rows(&halfway, sandbox.restore(Tool::Ours, &datastore, &["--at", id]));

    let sizes = datastore.sizes();
    let times = |prefix: &str| {
        let stored = sizes.iter().filter(|(key, _)| key.starts_with(prefix));
        stored.map(|(_, bytes)| *bytes as f64).sum::<f64>() / size as f64
    };
    let measure = format!(
        "A datastore after {turns} alternating one-row turns on {megabytes} MB: times the database, S3"
    );
    vec![
        Line::new(measure, Count, times("")).at_most(4.0),
        Line::new("… of which the history", Count, times("_history/")),
        Line::new("… time to list its points", Seconds, listed.elapsed.as_secs_f64()),
    ]
}
