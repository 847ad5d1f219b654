//! A report on one screen: the verdict first, then a block for each copy and for the datastore.

use std::fmt::Display;
use std::time::Duration;

use base::{Txid, printable};
use daemon::config::format_duration;
use indicatif::DecimalBytes;
use supervisor::status::{
    CopyFacts, DatastoreFacts, LeaseFacts, LineageFacts, Report, Role, SidecarFacts,
};

use crate::output::whole_seconds;

/// Every line is escaped as it is added, since much of it comes from a bucket.
#[derive(Default)]
struct Screen(String);

impl Screen {
    fn line(&mut self, text: impl Display) {
        self.0 += printable(&text.to_string()).trim_end();
        self.0.push('\n');
    }

    fn field(&mut self, name: &str, value: impl Display) {
        self.line(format_args!("  {name:<11}{value}"));
    }
}

pub fn render(report: &Report) -> String {
    let mut screen = Screen::default();
    screen.line(match report {
        Report { healthy: false, .. } => "NOT HEALTHY",
        Report { copies, datastore: None, .. } if copies.is_empty() => {
            "No sidecar is running in the background. For `replicate`, use `status --db PATH`"
        }
        _ => "Healthy",
    });
    for problem in &report.problems {
        screen.field("problem", format_args!("{}: {}", problem.subject, problem.message));
        screen.field("to do", &problem.hint);
        screen.field("code", problem.code);
    }
    for facts in &report.copies {
        copy(&mut screen, facts, report.datastore.as_ref());
    }
    if let Some(facts) = &report.datastore {
        datastore(&mut screen, facts);
    }
    screen.0
}

fn copy(screen: &mut Screen, copy: &CopyFacts, datastore: Option<&DatastoreFacts>) {
    if copy.obstacle.is_some() || !(copy.exists || copy.sidecar.is_some()) {
        return kept_copies(screen, copy);
    }
    screen.line("");
    if let Some(facts) = &copy.replicate {
        screen.line(format_args!("Database {}", copy.db));
        let stopped = "not running; this is its last record, and `verify` checks the replica";
        screen.field("replicate", facts.pid.map_or(stopped.into(), |pid| format!("pid {pid}")));
        if let Some(lease) = &copy.lease {
            screen.field("role", lease.role.name());
            screen.field("holder", lease.holder.as_deref().unwrap_or("nobody"));
        }
        let validated = |at: Option<_>| at.map_or("not yet".into(), whole_seconds);
        if facts.replicas.is_empty() {
            screen.field("replica", &facts.replica);
            progress(screen, copy);
            screen.field("validated", validated(facts.validated_at));
        } else {
            screen.field("WAL", DecimalBytes(copy.wal_bytes));
        }
        for it in &facts.replicas {
            screen.line(format_args!("Replica {} at {}", it.name, it.replica));
            screen.field("replicated", or_dash(it.txid));
            screen.field("lag", or_dash(it.lag_seconds.map(|lag| format!("{lag:.1}s"))));
            screen.field("problem", it.problem.as_deref().unwrap_or("none"));
            screen.field("validated", validated(it.validated_at));
        }
        return kept_copies(screen, copy);
    }
    screen.line(format_args!("Copy {}", copy.db));
    match &copy.sidecar {
        Some(facts) => sidecar(screen, facts, copy.in_use),
        None => screen.field("sidecar", "not running; the next write starts one"),
    }
    screen.field("root", or_dash(copy.root.as_ref()));
    let mut lineages = datastore.into_iter().flat_map(|datastore| &datastore.lineages);
    let is_behind = lineages.find(|it| it.role == Role::Current).is_some_and(|current| {
        (Some(current.fence), current.head_txid) > (copy.lineage, copy.published_txid)
    });
    let behind = if is_behind { " (behind the datastore; `read` catches up)" } else { "" };
    screen.field("lineage", format_args!("{}{behind}", or_dash(copy.lineage)));
    progress(screen, copy);
    let verified = copy.verification.as_ref().map(|it| {
        let finding = if it.ok { "sound" } else { "BROKEN" };
        format!("{}: {finding} at {}", whole_seconds(it.checked_at), it.txid)
    });
    screen.field("verified", verified.as_deref().unwrap_or("not yet"));
    kept_copies(screen, copy);
}

fn kept_copies(screen: &mut Screen, copy: &CopyFacts) {
    for kept in &copy.kept_copies {
        screen.field("kept copy", format_args!("{kept} (may have commits that are nowhere else)"));
    }
}

fn progress(screen: &mut Screen, copy: &CopyFacts) {
    let changes = if copy.local_changes { " and later commits" } else { "" };
    screen.field("local", format_args!("{}{changes}", or_dash(copy.local_txid)));
    screen.field("replicated", or_dash(copy.replicated_txid));
    if copy.replicate.is_none() {
        screen.field("published", or_dash(copy.published_txid));
    }
    screen.field("lag", or_dash(copy.lag_seconds.map(|lag| format!("{lag:.1}s"))));
    screen.field("WAL", DecimalBytes(copy.wal_bytes));
    let error =
        copy.last_error.as_ref().map(|it| format!("{}: {}", whole_seconds(it.at), it.message));
    screen.field("last error", error.as_deref().unwrap_or("none"));
}

fn sidecar(screen: &mut Screen, sidecar: &SidecarFacts, in_use: bool) {
    let span = |seconds| format_duration(Duration::from_secs(seconds));
    let parts = [
        Some(format!("pid {}", or_dash(sidecar.pid))),
        sidecar.litestream_pid.map(|pid| format!("swamp's, with Litestream as pid {pid}")),
        sidecar.uptime_seconds.map(|seconds| format!("up {}", span(seconds))),
        (sidecar.ours && !sidecar.answers).then(|| "not answering".into()),
        match in_use {
            true => Some("in use".into()),
            false => sidecar.idle_seconds_left.map(|left| format!("idle exit in {}", span(left))),
        },
    ];
    screen.field("sidecar", parts.into_iter().flatten().collect::<Vec<_>>().join(", "));
    let (uid, hostname) = (or_dash(sidecar.uid), or_dash(sidecar.hostname.as_ref()));
    screen.field("owner", format_args!("uid {uid} on {hostname}"));
    let whose = if sidecar.ours { "ours" } else { "not ours" };
    screen.field("", format_args!("{whose}: {}", sidecar.why));
    if let Some(log) = &sidecar.log {
        screen.field("log", log);
    }
}

fn datastore(screen: &mut Screen, datastore: &DatastoreFacts) {
    if datastore.exists.is_none() {
        return;
    }
    screen.line("");
    let kind = if datastore.plain_replica { "Replica" } else { "Datastore" };
    screen.line(format_args!("{kind} {}", datastore.root));
    if let Some(newest) = &datastore.newest {
        let captured = whole_seconds(newest.captured_at);
        screen.field("newest", format_args!("TXID {}, captured {captured}", newest.txid));
    }
    if datastore.lease.is_some() || !datastore.plain_replica {
        screen.field("lease", datastore.lease.as_ref().map_or("never taken".into(), lease));
    }
    if datastore.plain_replica {
        return;
    }
    if datastore.waiting > 0 {
        screen.field("waiting", format!("{} in the queue for the lease", datastore.waiting));
    }
    screen.field("lineages", if datastore.lineages.is_empty() { "none" } else { "newest first" });
    let is_forked = datastore.lineages.iter().any(|it| it.role == Role::Fork);
    let is_on_chain = |it: &LineageFacts| matches!(it.role, Role::Current | Role::Ancestor);
    for (index, lineage) in datastore.lineages.iter().enumerate() {
        // The chain runs down the first column, and whatever is off it stands in the second.
        let (above, below) = datastore.lineages.split_at(index + 1);
        let passes = above.iter().any(is_on_chain) && below.iter().any(is_on_chain);
        let rail = if passes { "|" } else { " " };
        let node = match lineage.role {
            Role::Current => "@".into(),
            Role::Ancestor => "o".into(),
            _ => format!("{rail} x"),
        };
        screen.line(format_args!("    {node:<4}{} {}", lineage.fence, role(lineage.role)));
        for detail in details(lineage, &datastore.root, is_forked) {
            screen.line(format_args!("    {rail:<6}{detail}"));
        }
    }
}

fn lease(lease: &LeaseFacts) -> String {
    let holder = match (&lease.holder, lease.pid) {
        (Some(holder), Some(pid)) => format!("{holder} (pid {pid})"),
        _ => "an unknown writer".into(),
    };
    let (fence, renewed) = (lease.fence, or_dash(lease.renewed_at.map(whole_seconds)));
    match lease.state {
        "released" => format!("free; the last fence was {fence}"),
        "held" => format!("held by {holder} at fence {fence}, renewed {renewed}"),
        state => format!("free; {state} at fence {fence} by {holder}, last seen {renewed}"),
    }
}

fn role(role: Role) -> &'static str {
    match role {
        Role::Current => "current",
        Role::Ancestor => "ancestor",
        Role::Fork => "FORK: it has writes that the current lineage lacks",
        Role::Kept => "kept",
        Role::OtherRoot => "started under another root",
        Role::Unpublished => "not published",
        Role::Superseded => "superseded",
    }
}

fn details(lineage: &LineageFacts, root: &str, is_forked: bool) -> Vec<String> {
    let command = |verb| format!("swamp-sidecar lineage {verb} {} --replica URL", lineage.fence);
    let under = lineage.root.as_ref().filter(|it| *it != root).map(|it| format!(" under {it}"));
    let started = |by| format!("started by {by}{}", under.unwrap_or_default());
    let head = |(txid, at): (Txid, &String)| format!("head {txid}, published {at}");
    let is_a_side = is_forked && matches!(lineage.role, Role::Current | Role::Fork);
    let is_kept = lineage.role == Role::Kept;
    let details = [
        lineage.started_by.as_ref().map(started),
        lineage.head_txid.zip(lineage.published_at.as_ref()).map(head),
        lineage.unpublished_txid.map(|txid| format!("uploads up to {txid} were never published")),
        lineage
            .unpublished_txid
            .map(|_| format!("to get them:      {} --unpublished", command("export"))),
        (is_a_side || is_kept).then(|| format!("to look at it:    {}", command("export"))),
        is_a_side.then(|| format!("to go on from it: {}", command("choose"))),
        is_kept.then(|| format!("to delete it:     {}", command("drop"))),
    ];
    details.into_iter().flatten().collect()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
