//! The Prometheus rules in `packaging/`, held against what `replicate` exports.

use super::pages::Page;
use super::{confine, read};
use crate::support::*;

#[test]
fn the_rules_name_only_metrics_that_are_exported() {
    let sandbox = Sandbox::new();
    let page = Page::at("docs/monitoring.md");
    let config = &page.blocks.iter().find(|block| block.language == "yaml").unwrap().text;
    sandbox.write_file("config.yml", confine(&config.replace(":9090", ":0"), &sandbox));
    let mut app = App::open(sandbox.path("var/lib/app/app.db"));
    app.commit();
    let arguments = ["replicate", "-lease", "-lease-ttl", "1h", "-config", "config.yml"];
    let daemon = sandbox.sidecar(arguments).spawn();
    daemon.wait_for_log("/metrics");
    let log = daemon.log();
    let address = log.split("url=http://").nth(1).unwrap().split('/').next().unwrap();
    let mut metrics = String::new();
    wait_until("the database's metrics", || {
        let reply = http::request(address.parse().unwrap(), "GET", "/metrics", &[], b"");
        metrics = reply.unwrap().text();
        metrics.contains("litestream_db_size{")
    });

    let rules = read("packaging/alerts.yml");
    let expressions = rules.lines().filter_map(|line| line.trim_start().strip_prefix("expr: "));
    let words = expressions.flat_map(|expression| expression.split([' ', '(', ')']));
    let selectors: Vec<_> = words.filter(|word| word.starts_with("litestream_")).collect();
    // Every rule but the one for a process that is down has a metric of ours.
    assert_eq!(selectors.len(), rules.matches("- alert:").count() - 1);
    for selector in selectors {
        let is_selected = |line: &str| {
            line.strip_prefix(selector).is_some_and(|rest| rest.starts_with([' ', '{']))
        };
        assert!(metrics.lines().any(is_selected), "{selector} is not in {metrics}");
    }
}
