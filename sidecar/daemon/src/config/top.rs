//! The top level of the config.

use std::collections::BTreeMap;
use std::time::Duration;

use base::{Error, Result, Secret};
use replica::maintain::Policy;

use super::database::{self, Entry, TopLevel};
use super::section::Section;
use super::warnings::Warnings;
use super::yaml::Node;
use super::{
    Config, DEFAULT_SOCKET, FinalSync, Heartbeat, LeaseSettings, LogFormat, Logging, Socket,
    format_duration, log_level,
};
use super::{keys, location};

/// Level 9 holds snapshots.
const LEVELS_MAX: usize = 8;

pub fn read(document: &Node, warnings: &Warnings) -> Result<Config> {
    let top = Section::root(document, warnings)?;
    let dbs = top.sections("dbs")?;
    location::check_defaults(&top)?;
    let top_level = TopLevel {
        policy: policy(&top, &dbs)?,
        allow_bury: top.flag("allow-bury")?.unwrap_or(false),
        top: &top,
        keys: keys::read(&top)?,
    };
    // Accepted and unused: compaction always checks that its inputs have no gap.
    top.flag("verify-compaction")?;
    let validation_interval = top.section("validation")?.duration("interval")?;
    Ok(Config {
        addr: top.value("addr", parse_address)?,
        mcp_addr: top.value("mcp-addr", parse_address)?,
        mcp_token: top.text("mcp-token")?.map(Secret::new),
        exec: top.text("exec")?,
        socket: socket(&top.section("socket")?)?,
        validation_interval: validation_interval.filter(|interval| !interval.is_zero()),
        heartbeat: heartbeat(&top)?,
        final_sync: final_sync(&top)?,
        logging: logging(&top.section("logging")?)?,
        keys: top_level.keys.clone(),
        lease: LeaseSettings {
            is_enabled: top.flag("lease")?.unwrap_or(false),
            ttl: top.duration("lease-ttl")?,
            take_over: top.flag("take-over")?.unwrap_or(false),
        },
        warden: None,
        entries: entries(&dbs, &top_level)?,
        warnings: Vec::new(),
    })
}

fn entries(dbs: &[Section], top_level: &TopLevel) -> Result<Vec<Entry>> {
    let mut numbers = BTreeMap::new();
    let read = |(db, number): (&Section, usize)| {
        let entry = database::read(db, number, top_level)?;
        if let Some(path) = entry.database().map(|database| &database.settings.db)
            && let Some(first) = numbers.insert(path.clone(), number)
        {
            return Err(db.mistake(format!(
                "database config #{number}: duplicate path {path:?} (already used by database \
                 config #{first}); each database can be listed only once"
            )));
        }
        Ok(entry)
    };
    dbs.iter().zip(1..).map(read).collect()
}

pub fn parse_address(text: &str) -> Result<String> {
    match text.rsplit_once(':') {
        Some((_, port)) if port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err(Error::usage(format!("must specify port for bind address: {text:?}"))),
    }
}

fn socket(section: &Section) -> Result<Option<Socket>> {
    let path = section.path("path")?;
    let mode = section.integer("permissions")?.unwrap_or(0o600);
    if mode > 0o777 {
        return Err(section.wrong("permissions", "expected an octal mode such as 0660"));
    }
    let enabled = section.flag("enabled")?;
    if enabled.is_none() && path.is_some() {
        section.warn("path", "there is no socket without `enabled: true`");
    }
    let path = path.unwrap_or_else(|| DEFAULT_SOCKET.into());
    Ok((enabled == Some(true)).then_some(Socket { path, mode }))
}

fn heartbeat(top: &Section) -> Result<Option<Heartbeat>> {
    let url = top.value("heartbeat-url", |text| {
        let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| Error::usage("heartbeat URL must be a valid HTTP or HTTPS URL"))
    })?;
    let interval = top.duration("heartbeat-interval")?.unwrap_or(Duration::from_mins(5));
    if interval < Duration::from_mins(1) {
        let got = format_duration(interval);
        let reason = format!("heartbeat interval must be at least 1 minute (got {got})");
        return Err(top.wrong("heartbeat-interval", reason));
    }
    Ok(url.map(|url| Heartbeat { url: Secret::new(url), interval }))
}

fn final_sync(top: &Section) -> Result<FinalSync> {
    let default = FinalSync::default();
    let interval = top.interval("shutdown-sync-interval", "shutdown sync interval")?;
    Ok(FinalSync {
        timeout: top.duration("shutdown-sync-timeout")?.unwrap_or(default.timeout),
        interval: interval.unwrap_or(default.interval),
    })
}

fn logging(section: &Section) -> Result<Logging> {
    let default = Logging::default();
    let level = section.text("level")?.map(|name| log_level(&name));
    if level == Some(None) {
        section.warn("level", "not one of trace, debug, info, warn and error; using info");
    }
    let format = section.value("type", |name| match name {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        "pretty" => Ok(LogFormat::Pretty),
        _ => Err(Error::usage(format!("expected text, json or pretty (got {name:?})"))),
    })?;
    Ok(Logging {
        level: level.flatten().unwrap_or(default.level),
        format: format.unwrap_or(default.format),
        stderr: section.flag("stderr")?.unwrap_or(default.stderr),
        source: section.flag("source")?.unwrap_or(default.source),
    })
}

fn policy(top: &Section, dbs: &[Section]) -> Result<Policy> {
    let default = Policy::default();
    let global = top.section("snapshot")?;
    let own = dbs.iter().map(|db| db.section("snapshot")).collect::<Result<Vec<_>>>()?;
    let interval = snapshot_setting("interval", &global, &own)?;
    let retention = snapshot_setting("retention", &global, &own)?;
    let check = top.interval("l0-retention-check-interval", "l0 retention check interval")?;
    let mut policy = default.clone();
    policy.levels = levels(top)?.unwrap_or(default.levels);
    policy.snapshot_interval = interval.unwrap_or(default.snapshot_interval);
    policy.snapshot_retention = retention.unwrap_or(default.snapshot_retention);
    policy.l0_retention = top.duration("l0-retention")?.unwrap_or(default.l0_retention);
    policy.l0_check_interval = check.unwrap_or(default.l0_check_interval);
    policy.delete = top.section("retention")?.flag("enabled")?.unwrap_or(default.delete);
    if policy.delete && policy.snapshot_retention < policy.snapshot_interval {
        let [retention, interval] =
            [policy.snapshot_retention, policy.snapshot_interval].map(format_duration);
        let reason = format!(
            "snapshot.retention ({retention}) is below snapshot.interval ({interval}); \
             history expires only when a new snapshot is written, so more is kept"
        );
        top.warn("snapshot", reason);
    }
    Ok(policy)
}

fn levels(top: &Section) -> Result<Option<Vec<Duration>>> {
    let levels = top.sections("levels")?;
    if levels.len() > LEVELS_MAX {
        return Err(top.wrong("levels", format!("at most {LEVELS_MAX} (got {})", levels.len())));
    }
    let interval = |level: &Section| {
        let missing = || level.wrong("interval", "compaction interval must be greater than 0");
        level.interval("interval", "compaction interval")?.ok_or_else(missing)
    };
    (!levels.is_empty()).then(|| levels.iter().map(interval).collect()).transpose()
}

/// There is one value for all: the top level's, or else the one that the databases agree on.
fn snapshot_setting(
    key: &'static str,
    global: &Section,
    own: &[Section],
) -> Result<Option<Duration>> {
    let what = format!("snapshot {key}");
    let fixed = global.interval(key, &what)?;
    let mut chosen = fixed;
    for section in own {
        let Some(value) = section.interval(key, &what)? else { continue };
        let first = *chosen.get_or_insert(value);
        if first == value {
            continue;
        }
        let [first, value] = [first, value].map(format_duration);
        if fixed.is_none() {
            let reason = format!("conflicting database {what}s: {first} and {value}");
            return Err(section.wrong(key, reason));
        }
        section.warn(key, format!("{value} is ignored; the top level's {first} holds for all"));
    }
    Ok(chosen)
}
