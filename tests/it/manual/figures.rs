//! The chart shows the figures of the page that it stands on.

use super::repository;
use crate::support::*;

#[test]
fn the_chart_is_drawn_from_the_table_of_benchmarks() {
    let chart = Sandbox::new().command(repository().join("scripts/figures")).arg("benchmarks").ok();
    assert_snapshot("docs/images/benchmarks.svg", &chart.stdout);
}
